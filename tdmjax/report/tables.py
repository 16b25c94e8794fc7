"""Result tables as the page shows them: rounded, with each interval beside its estimate."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tdmjax.display import DAY, Unit
from tdmjax.evaluation.metrics import METRICS, PAPER_METRICS
from tdmjax.report.selection import against_own_map, divided, named, where
from tdmjax.wording import Row, interval, number, significant

MOST_ROWS = 150


class Cell(NamedTuple):
    """`aside` is set in lighter type."""

    text: str
    aside: str = ""


class Column(NamedTuple):
    heading: str
    cell: Callable[[Row], Cell]
    is_number: bool = True


class Table(NamedTuple):
    """`groups` are rows under a subheading. `file` holds the whole of it, under tables/."""

    caption: str
    columns: Sequence[Column]
    groups: dict[str, list[list[Cell]]]
    file: str | None
    folded: bool
    omitted: int


def tabulate(
    caption: str,
    rows: pd.DataFrame,
    columns: Sequence[Column],
    file: str | None = None,
    group: Callable[[Row], str] = lambda _: "",
    folded: bool = False,
) -> Table | None:
    """None if there is no row. A column with nothing in it is left off."""
    records = rows.head(MOST_ROWS).to_dict("records")
    cells = [(column, [column.cell(row) for row in records]) for column in columns]
    filled = [(column, own) for column, own in cells if any(cell.text for cell in own)]
    groups: dict[str, list[list[Cell]]] = {}
    for i, row in enumerate(records):
        groups.setdefault(group(row), []).append([own[i] for _, own in filled])
    kept, omitted = [column for column, _ in filled], len(rows) - len(records)
    return Table(caption, kept, groups, file, folded, omitted) if records else None


def words(heading: str, name: str) -> Column:
    return Column(heading, lambda row: Cell("" if pd.isna(row[name]) else str(row[name])), False)


def figure(heading: str, name: str, form: str | None = ",.0f") -> Column:
    """With no `form`, significant digits, since a drug's levels may be of any size."""

    def cell(row: Row) -> Cell:
        value = row.get(name, float("nan"))
        return Cell("" if pd.isna(value) else number(value, form) if form else significant(value))

    return Column(heading, cell)


def estimate(heading: str, name: str, form: str = ".1f") -> Column:
    def cell(row: Row) -> Cell:
        return Cell(number(row.get(name, float("nan")), form), interval(row, name, form))

    return Column(heading, cell)


METHOD, LEVELS = words("Method", "name"), figure("Levels", "n")
ERRORS = [estimate(METRICS[name].heading, name, METRICS[name].form or "") for name in PAPER_METRICS]
DIFFERENCES = (
    estimate("Δ rBias, points", "rbias_diff", "+.1f"),
    estimate("Δ rRMSE, points", "rrmse_diff", "+.1f"),
)
AGAINST = words("Against", "reference")


def other_metrics(level_unit: str) -> list[Column]:
    unit = level_unit and f", {level_unit}"
    return [
        figure(metric.heading + ("" if metric.form else unit), name, metric.form)
        for name, metric in METRICS.items()
        if name not in PAPER_METRICS
    ]


def by_scheme(row: Row) -> str:
    return f"{row['levels']} levels fitted"


def characteristics(rows: pd.DataFrame, caption: str) -> Table | None:
    def name(row: Row) -> Cell:
        is_category = pd.notna(row["category"])
        return Cell(f"\N{EM SPACE}{row['category']}" if is_category else row["characteristic"])

    def value(row: Row) -> Cell:
        if pd.isna(row["n"]):
            return Cell("")
        if pd.isna(row["median"]):
            return Cell(f"{row['count']:,}", f"{row['percent']:.1f}%")
        return Cell(
            significant(row["median"]), f"{significant(row['q1'])} to {significant(row['q3'])}"
        )

    columns = [
        Column("Characteristic", name, False),
        Column("Median (quartiles), or count (%)", value),
        figure("Of", "n"),
    ]
    heads = rows.dropna(subset="category").drop_duplicates("characteristic")
    rows = pd.concat([heads[["section", "characteristic"]], rows]).sort_index(kind="stable")
    return tabulate(caption, rows, columns, "characteristics", lambda row: row["section"])


def flow(manifest: Mapping[str, Any]) -> pd.DataFrame:
    """From what was read to what was scored, in the whole cohort."""
    cohort, counts = manifest["cohort"], manifest["counts"]
    steps = {"Read": cohort["read"]}
    steps |= {f"Left out: {why}": sizes for why, sizes in cohort["left_out"].items()}
    steps["Used"] = cohort["used"]
    for what, count in counts["left_out"].items():
        if count:
            kind = "courses" if what.startswith("courses") else "rows"
            steps[f"Of these, {what.replace('_', ' ')}"] = {kind: count}
    for step in ("forecast", "scored"):
        kinds = {"patients": "patients", "courses": "courses", "rows": "levels"}
        steps[f"Levels {step}"] = {key: counts.get(f"{kind}_{step}") for key, kind in kinds.items()}
    table = pd.DataFrame(
        list(steps.values()), columns=["patients", "courses", "rows"], dtype="Int64"
    )
    return table.assign(step=list(steps))[["step", *table.columns]]


def models(manifest: Mapping[str, Any]) -> Table | None:
    counts = {
        "Outside its population": "courses_outside_population",
        "Missing a covariate": "courses_missing_a_covariate",
        "Invalid parameter": "courses_with_an_invalid_parameter",
    }
    rows = [
        tomllib.loads(text)
        | {key: manifest["counts"].get(key, {}).get(name) for key in counts.values()}
        for name, text in manifest["models"].items()
    ]
    table = pd.DataFrame(rows, columns=["name", "source", "population", *counts.values()])
    columns = [words(name.capitalize(), name) for name in ("name", "source", "population")]
    columns += [figure(heading, key) for heading, key in counts.items()]
    return tabulate("The models, and how many courses each does not suit.", table, columns)


def per_lead_time(rows: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    """Rows of `regression`, whose slopes on lead time are per day, with those per `unit`."""
    is_lead_time = rows["variable"] == "lead_time"
    rows = divided(rows, np.where(is_lead_time, DAY.size / unit.size, 1), "estimate", "low", "high")
    return rows.assign(unit=rows["unit"].mask(is_lead_time, unit.name or "unit of time"))


def regression(rows: pd.DataFrame, response: str, caption: str, folded: bool) -> Table | None:
    """The layout of the paper's Tables 2 and 3, with the robust intervals."""
    rows, keys = where(rows, response=response), ["variable", "term"]
    # A paired difference is its own adjusted value.
    own = where(rows[rows["reference"].isna()], analysis="adjusted")
    both = where(rows, analysis="unadjusted").merge(own, "left", keys, suffixes=("", "_adjusted"))
    analyses = [*_analysis("Unadjusted", ""), *_analysis("Adjusted", "_adjusted")]
    columns = [Column("Term", _term, False), *analyses]
    return tabulate(caption, both, columns, "regression", _variable, folded)


def _term(row: Row) -> Cell:
    names = {"lead_time": "lead time", "AGE": "age", "WT": "weight", "SCR": "creatinine"}
    unit = "" if pd.isna(row["unit"]) else f", per {row['unit']}"
    return Cell(f"{names.get(row['term'], row['term'])}{unit}")


def _variable(row: Row) -> str:
    if pd.isna(row["reference"]):
        return f"Continuous terms, for {row['forecasts']}"
    return f"{row['variable'].capitalize()}, paired with {row['reference']}"


def _analysis(heading: str, suffix: str) -> list[Column]:
    def value(row: Row) -> Cell:
        limits = interval({end: row[end + suffix] for end in ("low", "high")}, "", "+.2f")
        return Cell(number(row["estimate" + suffix], "+.2f"), limits)

    def p(row: Row) -> Cell:
        return Cell("<0.001" if row["p" + suffix] < 0.001 else number(row["p" + suffix], ".3f"))

    return [Column(heading, value), Column("p", p)]


def failures(rows: pd.DataFrame) -> Table | None:
    """Summed over schemes and settings, so that hundreds of coefficients make one row."""
    keys = ["method", "status"]
    summed = rows.groupby(["model", *keys], sort=False, as_index=False)["n"].sum()
    columns = [words("Method", "method"), words("Reason", "status"), figure("Forecasts", "n")]
    caption = "Forecasts that failed, summed over schemes and settings. None of them is scored."
    return tabulate(
        caption, summed, columns, "failures", lambda row: row["model"], len(summed) > 15
    )


def best(rows: pd.DataFrame, folded: bool) -> Table | None:
    def setting(row: Row) -> Cell:
        return Cell(row["name"], "end of grid" if row["at_edge"] else "")

    chosen = [words("Fitted", "levels"), Column("Best setting", setting, False)]
    columns = [*chosen, *ERRORS, DIFFERENCES[1], AGAINST]
    caption = (
        "The best fixed setting. Errors are cross-validated, and Δ is paired with the MAP that saw "
        "the same levels."
    )
    rows = named(against_own_map(rows[rows["candidates"] > 1]))
    return tabulate(caption, rows, columns, "best", lambda row: row["model"], folded)
