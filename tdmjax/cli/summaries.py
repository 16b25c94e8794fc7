"""What each command prints when it is done.

The report's modules are imported where they are used, since `--help` and `check` load no JAX.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from math import floor, isnan, log10
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tdmjax.display import Display, Unit
from tdmjax.registry import CONVENTIONAL_ALL, FLATTENED, POPULATION, WEIGHTED
from tdmjax.vocabulary import Status
from tdmjax.wording import counted, grouped_notices

_LISTED_PROBLEMS = 100
_LISTED_PLACES = 3
_LISTED_COURSES = 10
_STATED = (
    "history covariates covariate_timing objective occasion_hours half_life flat_coef "
    "bootstrap seed"
)


def _console() -> Console:
    """Markup is off, so that users' text stays text. A pipe gets room for whole rows."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 120
    return console


def _table(headings: Sequence[str], words: int, title: str | None = None) -> Table:
    """The first `words` columns hold text, and the rest numbers."""
    table = Table(
        box=box.SIMPLE_HEAD,
        title=title,
        title_justify="left",
        pad_edge=False,
        collapse_padding=True,
    )
    for i, heading in enumerate(headings):
        table.add_column(heading, justify="left" if i < words else "right", overflow="fold")
    return table


def _estimate(row: Mapping[str, Any], name: str, sign: str = "") -> str:
    value, low, high = (row.get(name + part, float("nan")) for part in ("", "_low", "_high"))
    interval = "" if isnan(low) else f" ({low:{sign}z.1f}, {high:{sign}z.1f})"
    return "" if isnan(value) else f"{value:{sign}z.1f}{interval}"


def _opening(console: Console, manifest: Mapping[str, Any]) -> None:
    settings, counts = manifest["settings"], manifest["counts"]
    if cohort := manifest.get("cohort"):
        read, used = cohort["read"], cohort["used"]
        console.print(
            f"Read {read['patients']:,} patients in {read['rows']:,} rows, and kept "
            f"{used['patients']:,} in {used['rows']:,}."
        )
    if "levels_scored" in counts:
        console.print(
            f"Scored {counts['patients_scored']:,} of them, on {counts['levels_scored']:,} of the "
            f"{counts['levels_forecast']:,} levels to forecast."
        )
    stated = [name for name in _STATED.split() if settings.get(name) is not None]
    console.print(
        "Settings: " + ", ".join(f"{name.replace('_', '-')} {settings[name]}" for name in stated)
    )


def _closing(console: Console, result: Any) -> None:
    manifest = result.manifest
    cohort = manifest.get("cohort", {})
    lines = [
        f"{counted(x['rows'], 'row')} left out: {why}."
        for why, x in cohort.get("left_out", {}).items()
        if x["rows"]
    ]
    lines += [f"{count:,} flagged: {what}." for what, count in cohort.get("flags", {}).items()]
    for group, counts in manifest["counts"].items():
        # A table that is scored has no cohort, and its notices already give these counts.
        if cohort and isinstance(counts, dict) and group != "fits":
            lines += [
                f"{group} ({name}): {n:,}.".replace("_", " ").capitalize()
                for name, n in counts.items()
                if n
            ]
    notices = grouped_notices(manifest["notices"], manifest["models"])
    _bullets(console, [*cohort.get("notes", ()), *lines, *notices])
    if result.path:
        report = result.path / "report.html"
        console.print(
            f"Results are in {result.path}" + (f"; open {report}" if report.exists() else ""),
            soft_wrap=True,
        )
    else:
        console.print("Nothing was written. Add --out FOLDER to keep the tables and the report.")


def _bullets(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(f"- {line}", soft_wrap=True)


def study(result: Any) -> None:
    from tdmjax.report.selection import named

    console = _console()
    _opening(console, result.manifest)
    _metrics(console, result)
    _schemes(console, named(result.schemes))
    if (result.metrics["method"] == WEIGHTED).any():
        _best_settings(console, result.best[result.best["method"] == FLATTENED])
    _answer(console, result)
    _closing(console, result)


def sweep(result: Any) -> None:
    console = _console()
    _opening(console, result.manifest)
    _best_settings(console, result.best)
    _answer(console, result)
    _closing(console, result)


def _metrics(console: Console, result: Any) -> None:
    from tdmjax.report.selection import named, with_differences

    joined = named(with_differences(result))
    headings = ["levels", "method", "n", "failed", "rBias %", "rRMSE %", "difference from MAP"]
    for model, metrics in joined.groupby("model", sort=False):
        table = _table(headings, 2, f"\n{model}, with 95% intervals")
        for scheme, rows in metrics.groupby("levels", sort=False):
            for i, row in enumerate(rows.to_dict("records")):
                sizes = (f"{row['n']:,}", f"{row['failed']:,}")
                scores = (_estimate(row, "rbias", "+"), _estimate(row, "rrmse"))
                name = row["name"] + (" *" if row["reference"] == CONVENTIONAL_ALL else "")
                table.add_row("" if i else scheme, name, *sizes, *scores, _difference(row))
            table.add_section()
        console.print(table)
    if (joined["reference"] == CONVENTIONAL_ALL).any():
        console.print(f"* Sees all earlier levels, so its MAP is {CONVENTIONAL_ALL}.")


def _difference(row: Mapping[str, Any], prefix: str = "") -> str:
    return _estimate(row, f"{prefix}rrmse_diff", "+")


def _schemes(console: Console, schemes: Any) -> None:
    """The table `schemes` has every method. Here each model has conventional, or else its first."""
    rows = schemes[(schemes["n"] > 0) & (schemes["method"] != POPULATION)]
    rows = rows[rows["name"] == rows.groupby("model")["name"].transform("first")]
    if rows.empty:
        return
    pairings = ["n", "difference from all", "n", "one level against two"]
    headings = ["model", "method", "levels", *pairings]
    table = _table(headings, 3, "\nrRMSE of each scheme, paired on the same forecasts")
    for row in rows.to_dict("records"):
        cells = ((f"{row[p + 'n']:,}", _difference(row, p)) for p in ("", "one_of_two_"))
        table.add_row(row["model"], row["name"], row["levels"], *chain(*cells))
    console.print(table)


def _best_settings(console: Console, best: Any) -> None:
    from tdmjax.report.selection import against_own_map, named

    if best.empty:
        return
    headings = ["model", "levels", "best", "against", "rRMSE %", "difference"]
    table = _table(headings, 4, "\nThe best fixed setting, cross-validated, with 95% intervals")
    for row in named(against_own_map(best)).to_dict("records"):
        name = row["name"] + (" (end of grid)" if row["at_edge"] else "")
        scores = (_estimate(row, "rrmse"), _difference(row))
        table.add_row(row["model"], row["levels"], name, row["reference"], *scores)
    console.print(table)


def _answer(console: Console, result: Any) -> None:
    """The report's opening, with a minus sign that any terminal can show."""
    from tdmjax.report.answer import answer

    headline, paragraphs = answer(result)
    for text, style in [(headline, "bold"), *((text, None) for text in paragraphs)]:
        console.print(text.replace("\N{MINUS SIGN}", "-"), style=style, soft_wrap=True, end="\n\n")


def _fits(counts: Mapping[str, Any]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts["fits"].items())


def fit(result: Any) -> None:
    console, counts = _console(), result.manifest["counts"]
    _opening(console, result.manifest)
    console.print(
        f"Fits: {_fits(counts)}. Levels: {counts['levels_fitted']:,} fitted, "
        f"{counts['levels_not_fitted']:,} not."
    )
    if (ofv := _total_ofv(result)) is not None:
        console.print(f"Objective function value (ofv), without its constant: {ofv:.3f}")
    _closing(console, result)


def _total_ofv(result: Any) -> float | None:
    """That of a control stream, unless a fit failed or was flattened."""
    (conventions,) = result.manifest["conventions"].values()
    if not conventions["nonmem"]:
        return None
    fits = result.read("parameters", columns=["ofv", "status"])
    fits = fits[fits["status"] != Status.NO_USABLE_LEVEL.label]
    is_known = (fits["status"] == Status.OK.label) & fits["ofv"].notna()
    return float(fits["ofv"].sum()) if len(fits) and is_known.all() else None


def _candidate(row: Mapping[str, Any], display: Display) -> str:
    over = f" over {display.infusion(row['infusion_hours'])}" if row["infusion_hours"] > 0 else ""
    return f"{display.doses.stated(row['dose'])}{over} {display.every(row['interval'])}"


def _exposure(row: Mapping[str, Any], name: str, unit: Unit) -> str:
    """With one decimal, or as many as give the median two digits."""
    median, low, high = (row[name + part] / unit.size for part in ("", "_lower", "_upper"))
    decimals = min(1 - floor(log10(median)), 6) if 0 < median < 1 else 1
    return f"{median:,.{decimals}f} ({low:,.{decimals}f}, {high:,.{decimals}f})"


def regimens(result: Any) -> None:
    console, settings = _console(), result.manifest["settings"]
    _opening(console, result.manifest)
    names = {"peak": "peak", "trough": "trough", "auc24": "AUC24"}
    display = Display.recorded_in(result.manifest)
    area = display.levels._replace(name=display.level.replace("/", " h/"))
    units = {"peak": display.levels, "trough": display.levels, "auc24": area}
    windows = {name: settings[f"target_{name}"] for name in names}
    target = " and ".join(
        units[name].after(f"{names[name]} {w[0]:g} to {w[1]:g}") for name, w in windows.items() if w
    )
    title = f"\nLikeliest to give {target} at steady state, by {settings['method']}"
    coverage = f"({100 * settings['coverage']:g}%)"
    ranges = [f"{units[name].after(label)} {coverage}" for name, label in names.items()]
    table = _table(["id", "candidate", "levels", "probability", *ranges], 2, title)
    for row in result.read("best", parts=1).head(_LISTED_COURSES).to_dict("records"):
        if row["status"] != "ok":
            table.add_row(row["id"], row["status"])
            continue
        table.add_row(
            row["id"],
            _candidate(row, display),
            str(row["n_levels"]),
            f"{row['probability']:.2f}",
            *(_exposure(row, name, unit) for name, unit in units.items()),
        )
    console.print(table)
    counts = result.manifest["counts"]
    console.print(
        f"The table best has every course: {_fits(counts)}. "
        f"{counts['courses_from_the_prior_alone']:,} have no level, and rest on the prior. "
        f"For {counts['courses_unlikely_to_meet_the_target']:,}, no candidate has a probability "
        "of a half.",
        soft_wrap=True,
    )
    _closing(console, result)


def train(trained: Any) -> None:
    console = _console()
    for model, methods in trained.methods.items():
        console.print(f"Trained {' and '.join(methods)} for {model}.")
    _bullets(console, trained.notices)


def _problem_lines(problems: Any) -> Iterator[str]:
    """Of the rows that share a fault, whatever their cells hold, only the first are listed."""
    from tdmjax.commands.check import LISTED_PER_KIND

    rows = problems.astype(object).fillna("")
    fault = rows["message"].str.replace(r'"[^"]*"|-?\d[\d.,e+-]*', "", regex=True)
    kinds = rows.groupby([rows["severity"], rows["file"], fault], sort=False)
    for _, alike in islice(kinds, _LISTED_PROBLEMS):
        for row in alike.head(_LISTED_PLACES).itertuples():
            place = [row.file, row.row and f"row {row.row}", row.patient and f"ID {row.patient}"]
            yield f"{row.severity}: {', '.join(filter(None, place))}, {row.message}. {row.remedy}"
        if len(alike) > _LISTED_PLACES:
            least = "at least " if len(alike) >= LISTED_PER_KIND else ""
            yield f"  and {least}{len(alike) - _LISTED_PLACES:,} more rows like these."
    if kinds.ngroups > _LISTED_PROBLEMS or (kinds.size() > _LISTED_PLACES).any():
        capped = kinds.size().max() >= LISTED_PER_KIND
        listed = f"the first {LISTED_PER_KIND:,} of each kind" if capped else "them all"
        yield f"`tdmjax.check(...).problems` in Python lists {listed}."


def check(result: Any) -> None:
    console = _console()
    for line in _problem_lines(result.problems):
        console.print(line, soft_wrap=True)
    for frame in (result.flow, result.models):
        table = _table([name.replace("_", " ") for name in frame], 1)
        for name, *counts in frame.itertuples(index=False):
            table.add_row(name, *(f"{count:,}" for count in counts))
        console.print(table if len(frame) else "")
    summary = result.account.summary()
    flags = (f"{count:,} flagged: {what}." for what, count in summary["flags"].items())
    unused = (f"Column not used: {name}." for name in summary["columns_not_used"])
    _bullets(console, [*summary["notes"], *flags, *unused])
    usable = (f"{name.replace('_', ' ')} {count:,}" for name, count in result.usable.items())
    console.print(f"In the valid patients: {', '.join(usable)}.")
    console.print("The cohort passes." if result.passed else "The errors above would stop a study.")


def models(library: Any) -> None:
    names = ["name", "drug", "compartments", "kinetics", "levels", "covariates", "population"]
    table = _table(names, len(names))
    for row in library[names].itertuples(index=False):
        table.add_row(*map(str, row))
    _console().print(table)
