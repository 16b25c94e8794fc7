"""Resamples of patients as one matrix product, and the 95% intervals that they give.

Percentiles of resamples are too narrow in two ways: a resample's variance lacks the factor
k / (k - 1) for k patients, and the error of that variance is ignored. Each limit is therefore moved
away from the estimate by sqrt(k / (k - 1)) t(k - 1) / z, which for a mean gives Student's interval.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri, stdtrit

from tdmjax.engine.backend import call, find_devices, place
from tdmjax.settings.groups import EvaluationOptions

_ROWS = 128
"""Sums are multiplied this many rows at a time, so that one compiled program serves them all."""

FEWEST_PATIENTS = 5
"""Fewer patients than this have too few distinct resamples for an interval."""

_Z = ndtri(0.975)

Limits = Float[np.ndarray, "2 row"]


class Scale(NamedTuple):
    """A `size` is positive and skewed, and a `share` a percentage of forecasts."""

    kind: Literal["plain", "size", "share"] = "plain"
    low: float = -np.inf
    high: float = np.inf


class Resamples:
    """Each resample draws as many units as there are, with replacement.

    Draw 0 is the cohort itself, so that an estimate and its interval come from one formula.
    """

    def __init__(self, units: int, options: EvaluationOptions) -> None:
        random = np.random.default_rng(options.seed)
        weights = np.ones((1 + options.bootstrap, units))
        for times_drawn in weights[1:]:
            times_drawn[:] = np.bincount(random.integers(units, size=units), minlength=units)
        self.draws = len(weights)
        self._device = find_devices("cpu")[0]  # the product is too small to be worth a transfer
        self._weights = place(weights.T, self._device)

    def totals(self, sums: Float[np.ndarray, "*shape unit"]) -> Float[np.ndarray, "*shape draw"]:
        """The total of each sum in each draw."""
        rows = sums.reshape(-1, sums.shape[-1])
        totals = np.empty((len(rows), self.draws))
        for start in range(0, len(rows), _ROWS):
            part = rows[start : start + _ROWS]
            padded = np.pad(part, ((0, _ROWS - len(part)), (0, 0)))
            product = call(_resampled, self._device, padded, self._weights)
            totals[start : start + _ROWS] = product[: len(part)]
        return totals.reshape(*sums.shape[:-1], self.draws)


def _resampled(sums: jax.Array, weights: jax.Array) -> jax.Array:
    return sums @ weights


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def with_intervals(
    statistics: dict[str, Float[np.ndarray, "row draw"]],
    n: Float[np.ndarray, "row unit"],
    scales: Mapping[str, Scale] | None = None,
) -> dict[str, np.ndarray]:
    """Columns `x`, `x_low` and `x_high` for each statistic, from `n` forecasts in each unit."""
    factor = _widening(n)
    columns: dict[str, np.ndarray] = {}
    for name, draws in statistics.items():
        estimate, percentiles = draws[:, 0].copy(), _percentiles(draws)
        limits = estimate + factor * (percentiles - estimate)
        scale = (scales or {}).get(name, Scale())
        if scale.kind == "size":
            limits = _on_log_scale(estimate, percentiles, factor, limits)
        if scale.kind == "share":
            limits = _at_least_binomial(estimate, limits, n.sum(axis=1))
        low, high = limits.clip(scale.low, scale.high)
        columns |= {name: estimate, f"{name}_low": low, f"{name}_high": high}
    return columns


def _percentiles(draws: Float[np.ndarray, "row draw"]) -> Limits:
    """The 2.5th and 97.5th percentiles over the resamples in which a statistic is defined."""
    if draws.shape[1] == 1:
        return np.full((2, len(draws)), np.nan)
    ordered = np.sort(draws[:, 1:], axis=1)
    last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, 0)
    position, row = np.outer([0.025, 0.975], last), np.arange(len(draws))
    below, above = (ordered[row, side(position).astype(int)] for side in (np.floor, np.ceil))
    return below + position % 1 * (above - below)


def _widening(n: Float[np.ndarray, "row unit"]) -> Float[np.ndarray, " row"]:
    """k is Kish's effective number of patients, which is lower where a few have most levels."""
    k = np.maximum(ratio(n.sum(axis=1) ** 2, (n**2).sum(axis=1)), 2)
    factor = np.sqrt(k / (k - 1)) * stdtrit(k - 1, 0.975) / _Z
    return np.where(np.count_nonzero(n, axis=1) >= FEWEST_PATIENTS, factor, np.nan)


def _on_log_scale(
    estimate: np.ndarray, percentiles: Limits, factor: np.ndarray, additive: Limits
) -> Limits:
    """A small cohort tends to lack the largest errors, so a size needs more room above it."""
    low, high = percentiles
    fold = ratio(high, low) ** (factor / 2)
    return np.where(factor * low > 0, [estimate / fold, estimate * fold], np.maximum(additive, 0))


def _at_least_binomial(percent: np.ndarray, limits: Limits, n: np.ndarray) -> Limits:
    """No narrower than Wilson's interval, since a share of 100% is the same in every resample."""
    share, prior = percent / 100, ratio(np.array(_Z**2), n)
    centre = share + prior / 2
    margin = np.sqrt(prior * np.maximum(share * (1 - share), 0) + prior**2 / 4)
    low, high = 100 * np.array([centre - margin, centre + margin]) / (1 + prior)
    return np.clip([np.minimum(limits[0], low), np.maximum(limits[1], high)], 0, 100)
