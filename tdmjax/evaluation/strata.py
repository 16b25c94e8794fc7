"""Strata, which all shards must agree on, and the metrics within them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tdmjax.display import DAY, USUAL, Display
from tdmjax.errors import InputError
from tdmjax.evaluation.bootstrap import Resamples
from tdmjax.evaluation.errors import Targets
from tdmjax.evaluation.metrics import (
    PAPER_TERMS,
    metric_columns,
    paper_columns,
    size_columns,
    sums_of,
)
from tdmjax.evaluation.tally import Grouping, Key, Tally, variant_table
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.variants import Variant, in_order

STRATA_PATIENTS = 1000
"""Default cut points come from this many patients, those with the smallest keys."""

_FEW_VALUES = 8
_MOST_STRATA = 100


class Stratum(NamedTuple):
    """Strata are listed by `start`, the least value that they hold, and then by `label`."""

    start: float
    label: str


MISSING = Stratum(math.inf, "missing")


@dataclass(frozen=True)
class Stratifier:
    """Parts targets by `column`: into bands at `cuts`, or with none, by its distinct values."""

    column: str
    cuts: tuple[float, ...] = ()

    def assign(self, targets: pd.DataFrame) -> tuple[Int[np.ndarray, " target"], list[Stratum]]:
        """The position of each target's stratum, and the strata."""
        values = targets[self.column]
        if self.cuts:
            positions = np.searchsorted(self.cuts, values.to_numpy(float), side="right")
            strata = self._bands()
        else:
            positions, distinct = pd.factorize(values)
            strata = [_single_value(value) for value in distinct]
        return np.where(values.isna(), len(strata), positions), [*strata, MISSING]

    def _bands(self) -> list[Stratum]:
        first, last = self.cuts[0], self.cuts[-1]
        between = [Stratum(low, f"{low:g} to <{high:g}") for low, high in pairwise(self.cuts)]
        return [Stratum(-math.inf, f"<{first:g}"), *between, Stratum(last, f"{last:g} or more")]


LEAD_TIME_BANDS = Stratifier("lead_time", (24.0, 48.0, 72.0, 120.0))
# Between the usual lead times, which are a quarter, a half, one or two of a long interval.
_SHARES_OF_INTERVAL = (0.375, 0.75, 1.5, 2.5)


def lead_time_bands(display: Display) -> Stratifier:
    """They follow from the model alone, and so are the same in every shard."""
    if not display.long_interval:
        return LEAD_TIME_BANDS
    days = (round(share * display.long_interval / DAY.size) for share in _SHARES_OF_INTERVAL)
    return Stratifier(LEAD_TIME_BANDS.column, tuple(DAY.size * cut for cut in days))


@dataclass(frozen=True)
class Plan:
    """Made once for a run, by `make_plan`, and given to every shard. Its margin is in mg/L."""

    options: EvaluationOptions
    bands: Stratifier
    stratifiers: tuple[Stratifier, ...] = ()


def make_plan(
    options: EvaluationOptions,
    sample: pd.DataFrame | None = None,
    unread: Sequence[str] = (),
    display: Display = USUAL,
) -> Plan:
    """Fix the margin of accuracy, the bands of lead time, and the strata of `options.by`.

    Parameters
    ----------
    sample : a table of targets, needed only with `options.by`. Only the `STRATA_PATIENTS` patients
        with the smallest keys are read, so any sample that holds them gives the same plan.
    unread : the cohort's other columns, which are offered in place of a name that is not found.
    """
    margin = display.margin if options.accuracy_absolute is None else options.accuracy_absolute
    options = options.model_copy(update={"accuracy_absolute": margin * display.levels.size})
    bands = lead_time_bands(display)
    if not options.by:
        return Plan(options, bands)
    if sample is None:
        raise ValueError("Strata need a sample of the targets.")
    rows = sampled_rows(sample)
    asked = {_column(name, rows): cuts for name, cuts in options.cut_points.items()}
    if problems := [text for name in asked if (text := _problem(name, asked[name], rows, unread))]:
        raise InputError.listing("--by", problems)
    cuts = {name: given or _default_cuts(rows[name], bands) for name, given in asked.items()}
    return Plan(options, bands, tuple(Stratifier(name, cuts[name]) for name in cuts))


def sampled_rows(targets: pd.DataFrame) -> pd.DataFrame:
    """The rows of the `STRATA_PATIENTS` patients with the smallest keys."""
    keys = targets["patient_key"]
    return targets[keys.isin(np.unique(keys)[:STRATA_PATIENTS])]


def _column(name: str, rows: pd.DataFrame) -> str:
    return "FEMALE" if name == "SEX" and "SEX" not in rows and "FEMALE" in rows else name


def _problem(
    name: str, cuts: tuple[float, ...], rows: pd.DataFrame, unread: Sequence[str]
) -> str | None:
    if name not in rows:
        known = ["occasion", "lead_time", *(column for column in rows if column.isupper()), *unread]
        return f"{name} is not a column. Choose from {', '.join(known)}."
    is_text = not pd.api.types.is_numeric_dtype(rows[name])
    if is_text and cuts:
        return f"{name} holds text. Give it without cut points."
    if (rows[name].nunique() if is_text else len(cuts)) > _MOST_STRATA:
        return f"{name} would make more than {_MOST_STRATA} strata. Use fewer groups."
    return None


def _default_cuts(values: pd.Series, bands: Stratifier) -> tuple[float, ...]:
    """The quartiles to three digits, unless there are few enough values to list each."""
    if values.name == bands.column:
        return bands.cuts
    if not pd.api.types.is_numeric_dtype(values) or values.nunique() <= _FEW_VALUES:
        return ()
    return tuple(sorted({float(f"{cut:.3g}") for cut in values.quantile([0.25, 0.5, 0.75])}))


def _single_value(value: object) -> Stratum:
    if isinstance(value, int | float | np.number):
        return Stratum(float(value), f"{value:.12g}")
    return Stratum(0.0, str(value))


class Strata:
    """A shard's targets, grouped by stratum and unit."""

    def __init__(self, targets: Targets, stratifier: Stratifier) -> None:
        self.column = stratifier.column
        self.position, self._strata = stratifier.assign(targets.table)
        units = targets.by_unit
        cell = self.position * units.groups + units.group
        self._grouping = Grouping(cell, len(self._strata) * units.groups)

    def sums(self, terms: list[np.ndarray]) -> Iterator[tuple[int, Stratum, np.ndarray]]:
        """The position, stratum and sums of each stratum in which the first term counts any."""
        sums = self._grouping.sum_each(terms).reshape(len(terms), len(self._strata), -1)
        for position in np.flatnonzero(sums[0].sum(axis=1)).tolist():
            yield position, self._strata[position], sums[:, position]


def strata_table(tally: Tally, plan: Plan, resamples: Resamples) -> pd.DataFrame:
    """Every metric of each variant in each stratum that `by` asks for."""
    columns = [stratifier.column for stratifier in plan.stratifiers]
    keys = tally.of_kind("strata")
    strata = sorted({key[2:] for key in keys}, key=lambda s: (columns.index(s[0]), s[1]))
    groups = [_by_variant([key for key in keys if key[2:] == stratum]) for stratum in strata]
    tables = [_stratum_table(tally, group, resamples) for group in groups or [[]]]
    return pd.concat(tables, ignore_index=True)


def _stratum_table(tally: Tally, keys: list[Key], resamples: Resamples) -> pd.DataFrame:
    names = {
        "by": pd.array([key[2] for key in keys], dtype="str"),
        "stratum": pd.array([key[3][1] for key in keys], dtype="str"),
    }
    columns = names | size_columns(tally, keys) | metric_columns(tally, keys, resamples)
    return variant_table([key[1] for key in keys], columns)


def lead_time_table(tally: Tally, resamples: Resamples) -> pd.DataFrame:
    """rBias and rRMSE of each variant in each band of lead time, and where that is missing."""
    keys = _by_variant(sorted(tally.of_kind("lead_time"), key=lambda key: key[2]))
    if all(key[2] == MISSING for key in keys):
        keys = []
    sums = sums_of(tally, keys, PAPER_TERMS)
    n = sums[:, 0].sum(axis=1)
    hours = [np.nan if key[2] == MISSING else tally.sums[key][PAPER_TERMS].sum() for key in keys]
    bands = {
        "band": pd.array([key[2][1] for key in keys], dtype="str"),
        "lead_time": np.array(hours) / n,
        "n": n.astype(int),
    }
    return variant_table([key[1] for key in keys], bands | paper_columns(sums, resamples))


def _by_variant(keys: list[Key]) -> list[Key]:
    place: dict[Variant, int] = {v: at for at, v in enumerate(in_order(key[1] for key in keys))}
    return sorted(keys, key=lambda key: place[key[1]])
