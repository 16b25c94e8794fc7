"""The errors of one shard's forecasts, and counts of the forecasts that are in no metric."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from tdmjax.evaluation.tally import (
    Grouping,
    Key,
    PatientBlock,
    Tally,
    unit_count,
    unit_positions,
    units_of,
    variant_table,
)
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.variants import Variant, VariantResult
from tdmjax.vocabulary import Status

_FAILURES = [status for status in Status if status != Status.OK]


class Errors(NamedTuple):
    """One variant's errors. Each is zero wherever the forecast is not `scored`.

    Attributes
    ----------
    difference : f - y, in mg/L.
    relative : 100 (f - y) / ((f + y) / 2), the paper's relative error.
    """

    scored: Bool[np.ndarray, " target"]
    weight: Float[np.ndarray, " target"]
    difference: Float[np.ndarray, " target"]
    relative: Float[np.ndarray, " target"]

    @property
    def paper_terms(self) -> list[np.ndarray]:
        """What rBias and rRMSE need the sums of."""
        return [self.weight, self.relative, self.relative**2]


def scored_against(targets: pd.DataFrame, options: EvaluationOptions) -> np.ndarray:
    """Each level in mg/L, under the rule for censored ones. NaN where that rule omits it."""
    cens, observed = targets["cens"].to_numpy(), targets["observed"].to_numpy(float)
    if options.censored_targets == "half-limit":
        return np.where(cens > 0, observed / 2, observed)
    return np.where((cens != 0) & (options.censored_targets == "omit"), np.nan, observed)


def scored_by_any(
    table: pd.DataFrame, results: Iterable[VariantResult], options: EvaluationOptions
) -> Bool[np.ndarray, " target"]:
    """The targets of which some variant's forecast is scored."""
    observed = scored_against(table, options)
    highest = reduce(np.fmax, (result.forecast for result in results), np.nan * observed)
    return (observed >= 0) & has_error(highest, observed > 0)


def has_error(forecast: Any, positive_level: Any) -> Any:
    """The relative error needs a forecast of at least 0, and one of the two above 0."""
    return (forecast < np.inf) & ((forecast > 0) | ((forecast == 0) & positive_level))


def relative_error(forecast: Any, observed: Any) -> Any:
    """The paper's, in percent. It is 0 where both are."""
    return 200 * (forecast - observed) / (forecast + observed + np.finfo(float).tiny)


class Targets:
    """The targets of one shard, grouped by patient and by unit, with its tally so far."""

    def __init__(self, table: pd.DataFrame, options: EvaluationOptions) -> None:
        self.table, self.options = table, options
        keys = table["patient_key"].to_numpy(np.uint64)
        patients, patient = np.unique(keys, return_inverse=True)
        units = units_of(patients)
        self.by_patient = Grouping(patient, len(patients))
        self.by_unit = Grouping(unit_positions(patients, units)[patient], unit_count(units))
        self.per_patient: dict[Key, np.ndarray] = {}
        block = PatientBlock(patients, self.per_patient)
        self.tally = Tally(units, {}, Counter(), (block,), options.medians == "always")

        observed = scored_against(table, options)
        self.censored = table["cens"].to_numpy() != 0
        self.omitted = self.censored & (options.censored_targets == "omit")
        self.usable = observed >= 0
        self.observed = np.where(self.usable, observed, 0.0)
        self.positive = self.observed > 0
        self.percent_per_mg_l = 100 / np.where(self.positive, self.observed, np.inf)

    def scored(self, result: VariantResult) -> Bool[np.ndarray, " target"]:
        """The good forecasts whose relative error is defined."""
        ok = result.target_status == Status.OK.value
        return ok & self.usable & has_error(result.forecast, self.positive)

    def errors(self, scored: np.ndarray, forecast: np.ndarray) -> Errors:
        filled = np.where(scored, forecast, self.observed)
        relative = relative_error(filled, self.observed)
        return Errors(scored, scored.astype(float), filled - self.observed, relative)

    def seen(self, scored: Bool[np.ndarray, " target"]) -> np.ndarray:
        """Packed bits that say which patients have any of these targets."""
        seen = np.zeros(self.by_patient.groups, bool)
        seen[self.by_patient.group.take(np.flatnonzero(scored))] = True
        return np.packbits(seen)

    def keep(self, key: Key, sums: Float[np.ndarray, "term unit"], seen: np.ndarray) -> None:
        self.tally.sums[key] = sums
        self.per_patient["seen", *key] = seen


def tally_unscored(
    targets: Targets, variant: Variant, status: np.ndarray, scored: np.ndarray
) -> None:
    """Count the failures by status, and the good forecasts that could not be scored."""
    counts, ok = targets.tally.counts, status == Status.OK.value
    for code, count in enumerate(np.bincount(status[status > Status.OK.value]).tolist()):
        if count:
            counts["failed", variant, code] += count
    censored = int(np.count_nonzero(ok & targets.omitted))
    counts["censored", variant] += censored
    counts["undefined", variant] += int(np.count_nonzero(ok & ~scored)) - censored


def unscored_columns(tally: Tally, variants: list[Variant]) -> dict[str, np.ndarray]:
    counts = tally.counts
    columns = {
        "failed": [sum(counts["failed", v, status] for status in _FAILURES) for v in variants],
        "censored": [counts["censored", variant] for variant in variants],
        "undefined": [counts["undefined", variant] for variant in variants],
    }
    return {name: np.array(column, int) for name, column in columns.items()}


def failure_table(tally: Tally, variants: list[Variant]) -> pd.DataFrame:
    """One row for each variant and each status other than `ok` that it met."""
    keys = [("failed", variant, status) for variant in variants for status in _FAILURES]
    met = [key for key in keys if tally.counts[key]]
    columns = {
        "status": pd.array([key[2].label for key in met], dtype="str"),
        "n": np.array([tally.counts[key] for key in met], int),
    }
    return variant_table([key[1] for key in met], columns)


def unscored_notices(metrics: pd.DataFrame) -> list[str]:
    reasons = {
        "censored": "the level is censored (see --censored-targets)",
        "undefined": "the relative error is undefined: a value is negative, or both are zero",
    }
    return [
        f"Forecasts in no metric because {reason}: {metrics[column].sum():,}."
        for column, reason in reasons.items()
        if metrics[column].any()
    ]
