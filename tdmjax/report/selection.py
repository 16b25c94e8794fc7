"""Which rows of a result a figure or a sentence is about."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tdmjax.display import Display
from tdmjax.errors import InputError
from tdmjax.evaluation.bootstrap import FEWEST_PATIENTS
from tdmjax.evaluation.metrics import METRICS
from tdmjax.evaluation.strata import MISSING
from tdmjax.registry import CONVENTIONAL, CONVENTIONAL_ALL, POPULATION
from tdmjax.runner.result import Result
from tdmjax.variants import SETTINGS, VARIANT, method_order, scheme_order, variant_name

# With more settings than this, a method is shown at its best one, and the rest as a curve.
_MOST_SETTINGS = 8


class NothingToShowError(InputError):
    """The result lacks what a figure is drawn from. The report then leaves that figure out."""


def table_of(result: Result, name: str) -> pd.DataFrame:
    if name not in result.names:
        raise NothingToShowError(
            f"This result has no table {name}. A `study` of this version has it, "
            "unless given --no-report."
        )
    return getattr(result, name)


def display_of(result: Result) -> Display:
    return Display.recorded_in(result.manifest)


def divided(rows: pd.DataFrame, size: float | np.ndarray, *names: str) -> pd.DataFrame:
    """With these columns in a unit of this size."""
    return rows.assign(**{name: rows[name] / size for name in names if name in rows})


def in_level_unit(metrics: pd.DataFrame, result: Result) -> pd.DataFrame:
    """With the metrics that are concentrations, and their intervals, in the drug's own unit."""
    own = [name for name, metric in METRICS.items() if metric.form is None]
    names = (name + end for name in own for end in ("", "_low", "_high"))
    return divided(metrics, display_of(result).levels.size, *names)


def stratum_names(strata: pd.DataFrame, result: Result) -> pd.DataFrame:
    """With each stratum's name as `row`. The table has its bands of lead time in hours."""
    unit = display_of(result).times

    def name(by: str, stratum: str) -> str:
        if by != "lead_time" or unit.size == 1 or stratum == MISSING.label:
            return f"{by} {stratum}"
        cuts = re.sub(r"\d[\d.e+]*", lambda cut: f"{float(cut[0]) / unit.size:.4g}", stratum)
        return unit.heading(f"{by} {cuts}")

    return strata.assign(row=list(map(name, strata["by"], strata["stratum"])))


def optional(result: Result, name: str) -> pd.DataFrame:
    """A table, or an empty one with the columns that name a variant."""
    return getattr(result, name) if name in result.names else pd.DataFrame(columns=VARIANT)


def some(rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NothingToShowError(f"This result has no {what} to show.")
    return rows


def where(rows: pd.DataFrame, **wanted: object) -> pd.DataFrame:
    """The rows that have these values. A value of None asks for nothing."""
    kept = np.ones(len(rows), bool)
    for name, value in wanted.items():
        if value is not None:
            kept &= rows[name].array == value
    return rows[kept]


def scored(result: Result) -> pd.DataFrame:
    metrics = table_of(result, "metrics")
    return some(metrics[metrics["n"] > 0], "scored forecast")


def main_scheme(result: Result) -> str:
    """`all`, or else the first scheme under which anything was scored."""
    return min(scored(result)["levels"].unique(), key=scheme_order)


def ranked_variants(result: Result) -> pd.DataFrame:
    """The main scheme's variants, best first: as ranked, or else by their own rRMSE."""
    scheme = main_scheme(result)
    ranking = where(optional(result, "ranking"), levels=scheme)
    return ranking if len(ranking) else where(scored(result), levels=scheme).sort_values("rrmse")


def focus(result: Result, model: str | None, levels: str | None = None) -> dict[str, str]:
    """The model and scheme asked for, which default to the leading model and the main scheme."""
    for name, value in (("model", model), ("levels", levels)):
        known = list(table_of(result, "metrics")[name].unique())
        if value is not None and value not in known:
            raise InputError(f'{name}: no "{value}" in this result. Choose from {known}.')
    return {"model": model or models_in_order(result)[0], "levels": levels or main_scheme(result)}


def models_in_order(result: Result) -> list[str]:
    """Best first, but for averages of models, which have one method only and so come last."""
    models = list(dict.fromkeys([*ranked_variants(result)["model"], *scored(result)["model"]]))
    real = result.manifest["models"] or models
    return sorted(models, key=lambda model: model not in real)


def named(rows: pd.DataFrame) -> pd.DataFrame:
    names = map(variant_name, rows["method"].tolist(), rows.filter(SETTINGS).to_numpy(float))
    return rows.assign(name=list(names))


def against_own_map(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows of `comparisons` or `best`, whose differences are from the MAP named in `reference`.

    That is the MAP that saw the same levels. `conventional-all` is itself shown against
    `conventional`, as is everything in a result that has no other reference.
    """
    on_all = (rows.get("reference") == CONVENTIONAL_ALL) & (rows["method"] != CONVENTIONAL_ALL)
    names = [name.removeprefix("matched_") for name in rows if name.startswith("matched_")]
    replaced = {name: rows[name].mask(on_all, rows[f"matched_{name}"]) for name in names}
    return rows.assign(**replaced, reference=np.where(on_all, CONVENTIONAL_ALL, CONVENTIONAL))


def matched(comparisons: pd.DataFrame) -> pd.DataFrame:
    """The variants that have a difference to show, each against its own MAP."""
    rows = against_own_map(comparisons)
    return rows[(rows["n"] > 0) & (rows["method"] != CONVENTIONAL)]


def with_differences(result: Result) -> pd.DataFrame:
    """`metrics`, with each variant's difference from its own MAP."""
    paired = matched(result.comparisons).drop(columns=["n", "patients"])
    return result.metrics.merge(paired, "left", VARIANT)


def one_of_two(result: Result) -> pd.DataFrame:
    """Rows of `schemes`, with the differences of the forecasts that fitted one level of two."""
    rows = table_of(result, "schemes")
    own = rows.filter(like="one_of_two_").rename(columns=lambda c: c.removeprefix("one_of_two_"))
    return rows.filter(VARIANT).join(own).query("n > 0")


def by_name(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Named rows, split by name, in the usual order of methods."""
    groups = (own for _, own in rows.groupby("name"))
    return sorted(groups, key=lambda own: method_order(own["method"].iloc[0]))


def at_best_settings(
    rows: pd.DataFrame, result: Result, most: int = _MOST_SETTINGS, levels: str | None = None
) -> pd.DataFrame:
    """`rows`, named, where a method with over `most` settings keeps its best under one scheme."""
    metrics = result.metrics
    keys = ["model", "method", *metrics.filter(SETTINGS)]
    grids = {key for key in _tuples(metrics, keys) if any(x is not None for x in key[2:])}
    sizes = Counter(key[:2] for key in grids)
    best = _tuples(where(result.best, levels=levels or main_scheme(result)), keys)
    hidden = {key for key in grids if sizes[key[:2]] > most}.difference(best)
    return named(rows[np.array([key not in hidden for key in _tuples(rows, keys)], bool)])


def one_for_each_method(result: Result, name: str, **chosen: str) -> pd.DataFrame:
    """The `chosen` rows of a table, with each method at its best setting under their scheme."""
    return at_best_settings(where(table_of(result, name), **chosen), result, 1, chosen["levels"])


def with_enough_patients(rows: pd.DataFrame, result: Result) -> pd.DataFrame:
    """An estimate from one or two patients has no interval, and would look the surest of all."""
    fewest = min(FEWEST_PATIENTS, result.metrics["patients"].max())
    return rows[rows.get("patients", rows["n"]) >= fewest]


def without_population(rows: pd.DataFrame) -> pd.DataFrame:
    """Its error would dwarf the rest, if there are any."""
    rest = rows[rows["method"] != POPULATION]
    return rest if len(rest) else rows


def _tuples(rows: pd.DataFrame, keys: list[str]) -> Iterator[tuple]:
    """Each row's values, with None for NaN, which would equal nothing."""
    return zip(*(rows[key].to_numpy(object, na_value=None) for key in keys), strict=True)
