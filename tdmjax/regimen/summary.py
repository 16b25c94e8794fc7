"""From weighted nodes to means, quantiles, the probability of a target, and the result tables.

This is NumPy, whose sort is faster than any search that XLA can make over so many rows.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from tdmjax.engine.cases import Cases
from tdmjax.engine.covariates import covariate_in_force
from tdmjax.runner.tables import identifiers, numbers, status_column
from tdmjax.runs import Index
from tdmjax.settings.groups import QUANTITIES, RegimenOptions
from tdmjax.vocabulary import Status

COLUMNS = (
    *(f"{name}{part}" for name in QUANTITIES for part in ("", "_median", "_lower", "_upper")),
    "probability",
)
# Scores that agree to this many decimals are tied. Equal daily doses differ only by rounding.
_DECIMALS = 9
_BLOCK = 64

Windows = Mapping[str, tuple[float, float]]


def summarise(
    parts: Float[np.ndarray, "part quantity case node"],
    weight: Float[np.ndarray, "case node"],
    doses: Float[np.ndarray, "case dose"],
    candidates: RegimenOptions,
) -> Float[np.ndarray, "column case dose"]:
    """The `COLUMNS` of dose x the last part, plus the part before it if there is one.

    Without such a part, one sort serves every dose.
    """
    weight, tail = weight / weight.sum(axis=-1, keepdims=True), (1 - candidates.coverage) / 2
    # A node so far out that the model fails there has no weight.
    *left, unit = np.ascontiguousarray(np.where(weight > 0, parts, 0.0))
    shared = None if left else _statistics(unit, weight, tail)
    columns = []
    for dose in doses.T:
        values = sum(left, dose[:, None] * unit)
        statistics = _statistics(values, weight, tail) if shared is None else dose * shared
        probability = np.einsum("cn,cn->c", weight, _within(values, candidates.targets))
        columns.append([*statistics, probability.clip(0, 1)])
    return np.moveaxis(np.array(columns), 0, -1)


def _statistics(values: np.ndarray, weight: np.ndarray, tail: float) -> np.ndarray:
    """Means and quantiles. A quantile is the least value with that much weight at or below it."""
    order = _rising_order(values)
    ranks = _first_reaching(weight.take(order), np.array([0.5, tail, 1 - tail]) - 1e-12)
    quantiles = np.take_along_axis(values.reshape(len(values), -1), _at(order, ranks), -1)
    means = np.einsum("qcn,cn->qc", values, weight)
    by_case = np.dstack([means, quantiles.reshape(ranks.shape)])
    return by_case.swapaxes(1, 2).reshape(-1, len(weight))


def _at(order: Index, ranks: Index) -> Index:
    return np.take_along_axis(order, ranks, -1).reshape(len(order), -1)


def _first_reaching(weights: np.ndarray, shares: np.ndarray) -> Index:
    """Where the running total of each row reaches each share: first its block, then its place."""
    size = math.gcd(weights.shape[-1], _BLOCK)
    blocks = weights.reshape(*weights.shape[:-1], -1, size)
    sums = blocks @ np.ones(size)
    before = sums.cumsum(axis=-1) - sums
    block = (before[..., None, 1:] < shares[:, None]).sum(axis=-1)
    within = np.take_along_axis(blocks, block[..., None], -2).cumsum(axis=-1)
    wanted = shares - np.take_along_axis(before, block, -1)
    return block * size + (within[..., :-1] < wanted[..., None]).sum(axis=-1)


def _rising_order(values: Float[np.ndarray, "quantity case node"]) -> Index:
    """`argsort` of values that are not negative, as places in a flattened [case, node].

    Each value carries its place in its last bits, since a plain sort is several times as fast.
    Values that agree to nine digits may come in either order.
    """
    places = np.arange(values[0].size).reshape(values.shape[1:])
    mask = (1 << values[0].size.bit_length()) - 1
    keys = values.view(np.int64) & ~mask
    keys |= places
    keys.sort(axis=-1)
    keys &= mask
    return keys


def _within(values: np.ndarray, targets: Windows) -> np.ndarray:
    named = dict(zip(QUANTITIES, values, strict=True))
    met = [
        (named[name] >= low * (1 - 1e-12)) & (named[name] <= high * (1 + 1e-12))
        for name, (low, high) in targets.items()
    ]
    return np.logical_and.reduce(met)


def best_candidates(
    steady: Float[np.ndarray, "column case candidate"],
    interval: Float[np.ndarray, " candidate"],
    targets: Windows,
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


class Answers(NamedTuple):
    """For a shard's cases, filled in batch by batch. Horizon 0 is steady state, and d is day d.

    Attributes
    ----------
    doses : mg.
    waits : hours from the last record to the first dose.
    """

    doses: Float[np.ndarray, "case dose"]
    waits: Float[np.ndarray, "schedule case"]
    summary: Float[np.ndarray, "column case schedule dose horizon"]
    n_levels: Index
    status: Index


def last_weights(cases: Cases) -> np.ndarray:
    """Each course's last WT in kg, or NaN."""
    return covariate_in_force(cases, "WT")[cases.cutoff_event]


def regimen_tables(
    cases: Cases, candidates: RegimenOptions, answers: Answers
) -> dict[str, pa.Table]:
    """`best` repeats each course's row for its best candidate at steady state."""
    case, schedule, dose, day = np.indices(answers.summary.shape[1:], np.int32).reshape(4, -1)
    best, ok = _best_rows(candidates, answers), answers.status[case] == Status.OK
    candidate = _candidates(cases, candidates, answers, case, schedule, dose)
    summary = np.where(ok, answers.summary.reshape(len(COLUMNS), -1), np.nan)
    table = pa.table(
        identifiers(cases, case)
        | {name: numbers(values) for name, values in candidate.items()}
        | {"steady_state": day == 0, "day": pa.array(day, mask=day == 0)}
        | {name: numbers(values) for name, values in zip(COLUMNS, summary, strict=True)}
        | {"best": ok & (np.arange(len(day)) - day == best[case])}
        | {"n_levels": answers.n_levels[case], "status": status_column(answers.status[case])}
    )
    chosen = table.take(best).drop_columns(["steady_state", "day", "best"])
    named = {name: numbers(np.where(ok[best], x[best], np.nan)) for name, x in candidate.items()}
    columns = dict(zip(chosen.column_names, chosen.columns, strict=True))
    return {"regimens": table, "best": pa.table(columns | named)}


def _best_rows(candidates: RegimenOptions, answers: Answers) -> Index:
    n_cases = len(answers.status)
    interval = np.array(candidates.schedules)[:, 0].repeat(len(candidates.doses))
    steady = answers.summary[..., 0].reshape(len(COLUMNS), n_cases, len(interval))
    best = best_candidates(steady, interval, candidates.targets)
    return (np.arange(n_cases) * len(interval) + best) * (candidates.days + 1)


def _candidates(
    cases: Cases,
    candidates: RegimenOptions,
    answers: Answers,
    case: Index,
    schedule: Index,
    dose: Index,
) -> dict[str, np.ndarray]:
    interval, infusion = np.array(candidates.schedules).T
    now = cases.column_at("time", cases.cutoff_event)
    weight = 1.0 if candidates.dose_unit == "mg/kg" else last_weights(cases)[case]
    return {
        "dose": answers.doses[case, dose],
        "dose_per_kg": np.array(candidates.doses)[dose] / weight,
        "interval": interval[schedule],
        "infusion_hours": infusion[schedule],
        "start": (now + answers.waits)[schedule, case],
    }
