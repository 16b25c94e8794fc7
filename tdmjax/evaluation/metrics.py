"""The metrics: what is summed for each forecast f of a level y, and the formulas on those sums."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tdmjax.evaluation.bootstrap import Resamples, Scale, ratio, with_intervals
from tdmjax.evaluation.errors import Errors, Targets
from tdmjax.evaluation.tally import Key, Tally, unit_positions
from tdmjax.variants import Arrays, VariantResult

_SLACK = 1e-9
"""Keeps an error that is on a margin in decimals, such as 8.4 for 7, on it in binary too."""


def percentage_errors(targets: Targets, errors: Errors) -> Float[np.ndarray, " target"]:
    """PE = 100 (f - y) / y, and zero where y is."""
    return errors.difference * targets.percent_per_mg_l


class _Cells(NamedTuple):
    """What the terms are made of: a variant's errors at a shard's targets."""

    targets: Targets
    errors: Errors
    columns: Arrays
    percentage: np.ndarray
    has_percentage: np.ndarray

    def within(self, percent: float) -> np.ndarray:
        return self.has_percentage & (np.abs(self.percentage) <= percent + _SLACK)

    def accurate(self) -> np.ndarray:
        options = self.targets.options
        near = np.abs(self.errors.difference) < (options.accuracy_absolute or 0) * (1 - _SLACK)
        return (self.errors.scored & near) | self.within(options.accuracy_relative - 2 * _SLACK)

    def measured(self, known: np.ndarray) -> np.ndarray:
        """A censored level has no value to cover, under any rule."""
        return self.errors.scored & ~self.targets.censored & known

    def covered(self) -> np.ndarray:
        level = self.targets.observed
        return self.measured((self.columns["lower"] <= level) & (level <= self.columns["upper"]))


# What is summed over forecasts, after the paper's terms. Each is 0 where nothing is scored.
_TERMS: dict[str, Callable[[_Cells], np.ndarray]] = {
    "n_percentage": lambda x: x.has_percentage,
    "percentage": lambda x: x.percentage,
    "absolute_percentage": lambda x: np.abs(x.percentage),
    "square": lambda x: x.errors.difference**2,
    "observed": lambda x: x.targets.observed * x.errors.weight,
    "within_20": lambda x: x.within(20),
    "within_30": lambda x: x.within(30),
    "accurate": _Cells.accurate,
}
# These need a forecast distribution.
_SPREAD_TERMS: dict[str, Callable[[_Cells], np.ndarray]] = {
    "n_interval": lambda x: x.measured(x.columns["lower"] <= x.columns["upper"]),
    "covered": _Cells.covered,
    "n_crps": lambda x: x.measured(np.isfinite(x.columns["crps"])),
    "crps": lambda x: np.where(x.measured(np.isfinite(x.columns["crps"])), x.columns["crps"], 0.0),
}
_TERM_NAMES = ("n", "relative", "relative_square", *_TERMS, *_SPREAD_TERMS)


class Metric(NamedTuple):
    """A column of the metrics table.

    Attributes
    ----------
    heading, form : how the report shows it. A metric with no `form` is in the unit of levels.
    formula : from the total of each term. A median has none.
    scale : how its interval is formed.
    """

    heading: str
    form: str | None
    formula: Callable[[Arrays], np.ndarray] | None
    scale: Scale = Scale()


def _mean(term: str, count: str = "n", times: float = 1) -> Callable[[Arrays], np.ndarray]:
    return lambda totals: times * ratio(totals[term], totals[count])


def _root_mean(term: str) -> Callable[[Arrays], np.ndarray]:
    return lambda totals: np.sqrt(ratio(np.maximum(totals[term], 0), totals["n"]))


def _nrmse(totals: Arrays) -> np.ndarray:
    return 100 * ratio(_root_mean("square")(totals), _mean("observed")(totals))


_SIZE, _SHARE = Scale("size"), Scale("share")
METRICS = {
    "rbias": Metric("rBias, %", "+.1f", _mean("relative"), Scale(low=-200, high=200)),
    "rrmse": Metric("rRMSE, %", ".1f", _root_mean("relative_square"), Scale("size", 0, 200)),
    "mpe": Metric("MPE, %", "+.1f", _mean("percentage", "n_percentage"), Scale(low=-100)),
    "mape": Metric("MAPE, %", ".1f", _mean("absolute_percentage", "n_percentage"), _SIZE),
    "rmse": Metric("RMSE", None, _root_mean("square"), _SIZE),
    "nrmse": Metric("nRMSE, %", ".1f", _nrmse, _SIZE),
    "f20": Metric("F20, %", ".1f", _mean("within_20", "n_percentage", 100), _SHARE),
    "f30": Metric("F30, %", ".1f", _mean("within_30", "n_percentage", 100), _SHARE),
    "accuracy": Metric("Accuracy, %", ".1f", _mean("accurate", times=100), _SHARE),
    "coverage": Metric("Coverage, %", ".1f", _mean("covered", "n_interval", 100), _SHARE),
    "crps": Metric("CRPS", None, _mean("crps", "n_crps"), _SIZE),
    "mdpe": Metric("MDPE, %", "+.1f", None),
    "mdape": Metric("MDAPE, %", ".1f", None),
}
PAPER_METRICS, PAPER_TERMS = ("rbias", "rrmse"), 3
SCALES = {name: metric.scale for name, metric in METRICS.items()}


def other_terms(targets: Targets, errors: Errors, result: VariantResult) -> list[np.ndarray]:
    """The terms that follow `Errors.paper_terms`."""
    percentage = percentage_errors(targets, errors), errors.scored & targets.positive
    cells = _Cells(targets, errors, result.per_target, *percentage)
    terms = _TERMS | _SPREAD_TERMS if "lower" in result.per_target else _TERMS
    return [term(cells) for term in terms.values()]


def _statistics(totals: Float[np.ndarray, "row term draw"], names: Iterable[str]) -> Arrays:
    by_term = dict(zip(_TERM_NAMES, totals.swapaxes(0, 1), strict=False))
    return {name: formula(by_term) for name in names if (formula := METRICS[name].formula)}


def paper_statistics(totals: Float[np.ndarray, "row 3 draw"]) -> dict[str, np.ndarray]:
    """rBias and rRMSE: the mean and the root mean square of the relative error."""
    return _statistics(totals, PAPER_METRICS)


def sums_of(tally: Tally, keys: Sequence[Key], terms: int) -> Float[np.ndarray, "row term unit"]:
    """The first `terms` sums of each key; those that it lacks are zero."""
    sums = np.zeros((len(keys), terms, tally.unit_count))
    for row, key in zip(sums, keys, strict=True):
        if (held := tally.sums.get(key)) is not None:
            row[: len(held)] = held[:terms]
    return sums


def size_columns(tally: Tally, keys: Sequence[Key]) -> dict[str, np.ndarray]:
    """`n`, the forecasts scored, and the `patients` that they belong to."""
    return {
        "n": sums_of(tally, keys, 1).sum(axis=(1, 2)).astype(int),
        "patients": np.array([tally.count_patients(key) for key in keys], int),
    }


def paper_columns(sums: Float[np.ndarray, "row 3 unit"], resamples: Resamples) -> dict:
    """rBias and rRMSE with their intervals."""
    return with_intervals(paper_statistics(resamples.totals(sums)), sums[:, 0], SCALES)


def metric_columns(tally: Tally, keys: Sequence[Key], resamples: Resamples) -> dict:
    """Every metric with its interval."""
    sums = sums_of(tally, keys, len(_TERM_NAMES))
    means = with_intervals(_statistics(resamples.totals(sums), METRICS), sums[:, 0], SCALES)
    return means | median_columns(tally, keys, resamples)


def median_columns(tally: Tally, keys: Sequence[Key], resamples: Resamples) -> dict:
    """The medians of PE and of its size, with intervals; NaN where the errors were not kept.

    The interval is Woodruff's. The share of errors below the median is a ratio of sums, so it is
    resampled like any other, and its limits are read back through the errors' quantiles.
    """
    unit_of_patient = unit_positions(tally.patients, tally.units)
    kept = [_kept_errors(tally, key, unit_of_patient) for key in keys]
    sizes = [(np.abs(errors), unit) for errors, unit in kept]
    return {
        name + end: column
        for name, samples in (("mdpe", kept), ("mdape", sizes))
        for end, column in zip(
            ("", "_low", "_high"), _medians(samples, tally.unit_count, resamples), strict=True
        )
    }


def _kept_errors(tally: Tally, key: Key, unit_of_patient: np.ndarray) -> tuple[np.ndarray, ...]:
    errors = [values for _, values in tally.pieces(("errors", *key))]
    units = [unit_of_patient[at][owners] for at, owners in tally.pieces(("owners", *key))]
    return np.concatenate([np.empty(0), *errors]), np.concatenate([np.empty(0, int), *units])


def _medians(samples: list, units: int, resamples: Resamples) -> np.ndarray:
    """Rows of medians, lower limits and upper limits."""
    sums = np.reshape([_counts_below(e, unit, units) for e, unit in samples], (-1, 2, units))
    n, below = resamples.totals(sums).swapaxes(0, 1)
    share, low, high = with_intervals({"share": ratio(below, n)}, sums[:, 0]).values()
    # A resample with more errors below the median has a lower median.
    levels = np.column_stack([0 * share, share - high, share - low]) + 0.5
    rows = [_quantiles(errors, at) for (errors, _), at in zip(samples, levels, strict=True)]
    return np.reshape(rows, (-1, 3)).T


def _counts_below(errors: np.ndarray, unit: np.ndarray, units: int) -> list[np.ndarray]:
    """Each unit's errors, and those below the median; one on the median counts half."""
    below = (1 - np.sign(errors - _quantiles(errors, np.array(0.5)))) / 2
    return [np.bincount(unit, minlength=units), np.bincount(unit, below, minlength=units)]


def _quantiles(errors: np.ndarray, levels: np.ndarray) -> np.ndarray:
    if len(errors) == 0:
        return np.full_like(levels, np.nan)
    places = np.arange(len(errors))
    return np.where(
        np.isnan(levels), np.nan, np.interp(levels * places[-1], places, np.sort(errors))
    )
