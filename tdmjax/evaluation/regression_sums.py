"""The sums behind the regression, taken from the wide form without building its design matrix.

Each column of the design is either an indicator that depends on the variant (its method, its
scheme) or a number that depends on the target (lead time, a covariate). So it is enough to count
each target's rows under each indicator, and to sum their responses.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np

from tdmjax.evaluation.grid import Variant
from tdmjax.evaluation.options import REGRESSION_COVARIATES
from tdmjax.evaluation.shard import Errors, Shard

Column = tuple
"""A variable, and for `method` and `levels` also the category that the column indicates."""

INTERCEPT = ("intercept",)
RESPONSES = (("relative_error",), ("absolute_relative_error",))
NUMBERS = ("lead_time", *REGRESSION_COVARIATES)
MOST_LEVELS = 4
"""Fits on at least this many levels share a term."""


class RegressionSums:
    """Gathers a shard's variants, and keeps per-unit cross-products and per-patient sums.

    Targets are kept apart by which numbers they have, so that each analysis can use every row
    that is complete for its own variables.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._numbers = _numbers(shard)
        self._patterns = list(_patterns(self._numbers))
        # By model and indicator: each target's count of rows, and the sums of their responses.
        self._margins: dict[str, dict[Column, np.ndarray]] = defaultdict(
            lambda: defaultdict(lambda: np.zeros((3, len(shard.targets))))
        )
        self._squares: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(shard.targets)))

    def add(self, variant: Variant, errors: Errors, n_levels: np.ndarray) -> None:
        if variant.method == "population" or not errors.scored.any():
            return
        method = ("method", variant.method, variant.flat_coef, variant.process_variance)
        margins = self._margins[variant.model]
        rows = np.array([errors.weight, errors.relative, np.abs(errors.relative)])
        margins[method] += rows
        self._squares[variant.model] += errors.relative**2
        for scheme, part in _schemes(variant.levels, n_levels, errors.scored, rows):
            margins[scheme] += part
            self._keep_product(variant.model, method, scheme, part[0])

    def finish(self) -> None:
        for model, margins in self._margins.items():
            total = np.sum([margins[column] for column in margins if column[0] == "levels"], axis=0)
            numbers = {(name,): np.nan_to_num(values) for name, values in self._numbers.items()}
            for indicator, (count, *responses) in (margins | {INTERCEPT: total}).items():
                self._keep_sum(model, indicator, count)
                self._keep_product(model, indicator, indicator, count)
                for column, values in numbers.items():
                    self._keep_product(model, indicator, column, count * values)
                for response, values in zip(RESPONSES, responses, strict=True):
                    self._keep_product(model, indicator, response, values)
            self._keep_numbers(model, numbers, total)

    def _keep_numbers(self, model: str, numbers: dict, total: np.ndarray) -> None:
        count, *responses = total
        for column, values in numbers.items():
            self._keep_sum(model, column, count * values)
        for first, second in combinations_with_replacement(numbers, 2):
            self._keep_product(model, first, second, count * numbers[first] * numbers[second])
        for response, summed in zip(RESPONSES, responses, strict=True):
            self._keep_sum(model, response, summed)
            self._keep_product(model, response, response, self._squares[model])
            for column, values in numbers.items():
                self._keep_product(model, column, response, summed * values)

    def _keep_product(self, model: str, first: Column, second: Column, values: np.ndarray) -> None:
        for known, part in self._by_pattern(values):
            key = ("product", model, known, first, second)
            self._shard.tally.sums[key] = self._shard.by_unit.sum(part)[None]

    def _keep_sum(self, model: str, column: Column, values: np.ndarray) -> None:
        for known, part in self._by_pattern(values):
            sums = self._shard.by_patient.sum(part)
            if column == INTERCEPT or len(column) > 1:  # counts, which mostly fit in a byte
                sums = sums.astype(np.min_scalar_type(int(sums.max())))
            self._shard.per_patient["sum", model, known, column] = sums

    def _by_pattern(self, values: np.ndarray) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
        for known, inside in self._patterns:
            yield known, values * inside if len(self._patterns) > 1 else values


def _numbers(shard: Shard) -> dict[str, np.ndarray]:
    """Lead time in days, and the covariates that the targets have."""
    numbers = {
        name: shard.targets[name].to_numpy(float) for name in NUMBERS if name in shard.targets
    }
    return numbers | {"lead_time": numbers["lead_time"] / 24}


def _patterns(numbers: dict[str, np.ndarray]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Each set of numbers that some targets have, with those targets."""
    bits = 1 << np.arange(len(numbers))
    pattern = bits @ ~np.isnan(list(numbers.values()))
    for code in np.flatnonzero(np.bincount(pattern)):
        known = tuple(name for name, bit in zip(numbers, bits, strict=True) if code & bit)
        yield known, (pattern == code).astype(float)


def _schemes(
    levels: str, n_levels: np.ndarray, scored: np.ndarray, rows: np.ndarray
) -> Iterator[tuple[Column, np.ndarray]]:
    """The rows of each scheme term: `all` is parted by the number of levels, 0 where unknown."""
    if levels != "all":
        yield ("levels", levels, 0), rows
        return
    clipped = np.clip(n_levels, 0, MOST_LEVELS)
    for count in range(MOST_LEVELS + 1):
        if (inside := scored & (clipped == count)).any():
            yield ("levels", levels, count), rows * inside.astype(float)
