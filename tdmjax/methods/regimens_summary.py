"""From weighted nodes to means, quantiles, the probability of a target, and the best candidate.

This is NumPy, whose sort is faster than any search that XLA can make over so many rows.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from tdmjax.methods.regimens_options import QUANTITIES, RegimenOptions

COLUMNS = (
    *(f"{name}{part}" for name in QUANTITIES for part in ("", "_median", "_lower", "_upper")),
    "probability",
)
# Scores that agree to this many decimals are tied. Equal daily doses differ only by rounding.
_DECIMALS = 9

Targets = Mapping[str, tuple[float, float]]


def summarise(
    parts: Float[np.ndarray, "part quantity case node"],
    weight: Float[np.ndarray, "case node"],
    doses: Float[np.ndarray, "case dose"],
    plan: RegimenOptions,
) -> Float[np.ndarray, "column case dose"]:
    """The `COLUMNS` of dose x the last part, plus the part before it if there is one.

    Without such a part, one sort serves every dose.
    """
    weight, tail = weight / weight.sum(axis=-1, keepdims=True), (1 - plan.coverage) / 2
    # A node so far out that the model fails there has no weight.
    *left, unit = np.where(weight > 0, parts, 0.0)
    shared = None if left else _statistics(unit, weight, tail)
    columns = []
    for dose in doses.T:
        values = sum(left, dose[:, None] * unit)
        statistics = _statistics(values, weight, tail) if shared is None else dose * shared
        probability = np.einsum("cn,cn->c", weight, _within(values, plan.targets))
        columns.append([*statistics, probability.clip(0, 1)])
    return np.moveaxis(np.array(columns), 0, -1)


def _statistics(values: np.ndarray, weight: np.ndarray, tail: float) -> np.ndarray:
    """Means and quantiles. A quantile is the least value with that much weight at or below it."""
    order = values.argsort(axis=-1)
    rows = weight.shape[-1] * np.arange(len(weight))[:, None]
    below = weight.take(order + rows).cumsum(axis=-1)
    ranks = np.stack([(below >= p - 1e-12).argmax(axis=-1) for p in (0.5, tail, 1 - tail)], axis=-1)
    quantiles = np.take_along_axis(values, np.take_along_axis(order, ranks, -1), -1)
    means = np.einsum("qcn,cn->qc", values, weight)
    return np.dstack([means, quantiles]).swapaxes(1, 2).reshape(-1, len(weight))


def _within(values: np.ndarray, targets: Targets) -> np.ndarray:
    named = dict(zip(QUANTITIES, values, strict=True))
    met = [
        (named[name] >= low * (1 - 1e-12)) & (named[name] <= high * (1 + 1e-12))
        for name, (low, high) in targets.items()
    ]
    return np.logical_and.reduce(met)


def best_candidates(
    steady: Float[np.ndarray, "column case candidate"],
    interval: Float[np.ndarray, " candidate"],
    targets: Targets,
) -> Int[np.ndarray, " case"]:
    """The candidate most likely to meet the targets.

    A tie goes to the one whose medians are nearest the middles of the windows, in widths of each
    window; then to the longest interval; and then to the first.
    """
    named = dict(zip(COLUMNS, steady, strict=True))
    distance = sum(
        np.abs(named[f"{name}_median"] - (low + high) / 2) / (high - low)
        for name, (low, high) in targets.items()
    )
    keys = np.broadcast_arrays(-interval, distance, -named["probability"])
    return np.lexsort(np.round(keys, _DECIMALS))[:, 0]
