"""The yardstick for two compartments: MAP for Goti 2018 alone, written by hand in Numba.

It is the loop of `baseline.py` with three etas. Rate constants are worked out again only where a
covariate changes, and it makes one descent, with no search for other minima. A *dual* is a value
followed by its derivatives in the three etas.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import pandas as pd

from benchmarks import baseline
from benchmarks.baseline import MOST_EVALUATIONS, TOLERANCE, Cases, Levels, Result

VARIANCES = np.array([0.1584, 0.6659, 0.326])
PROPORTIONAL_SD, ADDITIVE_SD = 0.227, 3.4
FLOW, PERIPHERAL = 6.5, 38.4

_compiled = numba.njit(fastmath=True, error_model="numpy")
Dual = tuple[float, float, float, float]


class Segments(NamedTuple):
    """Stretches of constant infusion, in hours and mg/h, with the typical CL and V."""

    span: np.ndarray
    rate: np.ndarray
    clearance: np.ndarray
    volume: np.ndarray


def typical(events: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    weight, age, creatinine, female, hd = events[["WT", "AGE", "SCR", "FEMALE", "HD"]].to_numpy().T
    creatinine = np.where(age > 65, np.maximum(creatinine, 1), creatinine)
    crcl = np.minimum((140 - age) * weight / (72 * creatinine) * 0.85**female, 150)
    return 4.5 * (crcl / 120) ** 0.8 * 0.7**hd, 58.4 * weight / 70 * 0.5**hd


def prepare(event_table: pd.DataFrame) -> Cases:
    return baseline.prepare(event_table, typical, Segments)


def run(cases: Cases, coefs: Sequence[float], schemes: Sequence[str]) -> Result:
    return baseline.run(cases, coefs, schemes, _fit_all)


@_compiled
def _sum(a: Dual, b: Dual, times: float = 1.0) -> Dual:
    return a[0] + times * b[0], a[1] + times * b[1], a[2] + times * b[2], a[3] + times * b[3]


@_compiled
def _chain(value: float, slope: float, a: Dual) -> Dual:
    return value, slope * a[1], slope * a[2], slope * a[3]


@_compiled
def _product(a: Dual, b: Dual) -> Dual:
    return _sum(_chain(a[0] * b[0], b[0], a), _chain(0.0, a[0], b))


@_compiled
def _mode(segments: Segments, start: int, stop: int, rate: Dual) -> tuple[Dual, Dual]:
    """The share that these segments leave of an amount, and what they leave of their own input."""
    inverse, kept, hours, amount, slope = 1 / rate[0], 1.0, 0.0, 0.0, 0.0
    for i in range(start, stop):
        span, plateau = segments.span[i], segments.rate[i] * inverse
        left, excess = math.exp(-rate[0] * span), amount - plateau
        slope = (slope + plateau * inverse - excess * span) * left - plateau * inverse
        amount, kept, hours = plateau + excess * left, kept * left, hours + span
    return _chain(kept, -hours * kept, rate), _chain(amount, slope, rate)


@_compiled
def _advance(
    segments: Segments, start: int, stop: int, factors: tuple, central: Dual, peripheral: Dual
) -> tuple[Dual, Dual]:
    """The two amounts after these segments, by Sylvester's formula for each run of equal CL."""
    while start < stop:
        clearance, volume, end = segments.clearance[start], segments.volume[start], start + 1
        while end < stop and (segments.clearance[end], segments.volume[end]) == (clearance, volume):
            end += 1
        out, back = FLOW / (volume * factors[1]), FLOW / (PERIPHERAL * factors[2])
        lost = out * clearance * factors[0] / FLOW
        k10, k12, k21 = (lost, lost, -lost, 0.0), (out, 0.0, -out, 0.0), (back, 0.0, 0.0, -back)
        total = _sum(_sum(k10, k12), k21)
        square = _sum(_product(total, total), _product(k10, k21), -4.0)
        root = math.sqrt(square[0])
        gap, inverse = _chain(root, 0.5 / root, square), _chain(1 / root, -0.5 / root**3, square)
        slow = _sum(_chain(total[0] / 2, 0.5, total), gap, -0.5)
        kept, gained = _mode(segments, start, end, slow)
        fast_kept, fast_gained = _mode(segments, start, end, _sum(slow, gap))
        apart = _product(_sum(fast_kept, kept, -1.0), inverse)
        gained_apart = _product(_sum(fast_gained, gained, -1.0), inverse)
        leaving = _sum(_sum(k10, k12), slow, -1.0)
        first = _sum(_product(leaving, central), _product(k21, peripheral), -1.0)
        second = _sum(_product(_sum(k21, slow, -1.0), peripheral), _product(k12, central), -1.0)
        central = _sum(_sum(_product(kept, central), _product(apart, first)), gained)
        central = _sum(central, _product(gained_apart, leaving))
        peripheral = _sum(_product(kept, peripheral), _product(apart, second))
        peripheral, start = _sum(peripheral, _product(gained_apart, k12), -1.0), end
    return central, peripheral


@_compiled
def _evaluate(
    segments: Segments, levels: Levels, used: np.ndarray, case: np.ndarray, coef: float, eta: tuple
) -> tuple[float, tuple, Dual, Dual, int]:
    """The objective at `eta`, the step from there, and the last amounts and their segment."""
    h11, h22, h33 = coef / VARIANCES[0], coef / VARIANCES[1], coef / VARIANCES[2]
    g1, g2, g3, h12, h13, h23 = h11 * eta[0], h22 * eta[1], h33 * eta[2], 0.0, 0.0, 0.0
    objective, at = g1 * eta[0] + g2 * eta[1] + g3 * eta[2], case[0]
    factors = math.exp(eta[0]), math.exp(eta[1]), math.exp(eta[2])
    central = peripheral = (0.0, 0.0, 0.0, 0.0)
    for j in range(case[1], case[2]):
        if used[j]:
            stop, inverse = levels.segment[j], 1 / (levels.volume[j] * factors[1])
            central, peripheral = _advance(segments, at, stop, factors, central, peripheral)
            at, (f, d1, d2, d3) = stop, _product(central, (inverse, 0.0, -inverse, 0.0))
            residual, variance = levels.value[j] - f, ADDITIVE_SD**2 + (PROPORTIONAL_SD * f) ** 2
            misfit, widening = residual**2 / variance, PROPORTIONAL_SD**2 * f / variance
            objective += misfit + math.log(variance)
            slope = widening * (1 - misfit) - residual / variance
            bend = 1 / variance + 2 * widening**2
            g1, g2, g3 = g1 + slope * d1, g2 + slope * d2, g3 + slope * d3
            h11, h22, h33 = h11 + bend * d1**2, h22 + bend * d2**2, h33 + bend * d3**2
            h12, h13, h23 = h12 + bend * d1 * d2, h13 + bend * d1 * d3, h23 + bend * d2 * d3
    c11, c12, c13 = h22 * h33 - h23**2, h13 * h23 - h12 * h33, h12 * h23 - h13 * h22
    c22, c23, c33 = h11 * h33 - h13**2, h12 * h13 - h11 * h23, h11 * h22 - h12**2
    scale = -1 / (h11 * c11 + h12 * c12 + h13 * c13)
    step = (
        scale * (c11 * g1 + c12 * g2 + c13 * g3),
        scale * (c12 * g1 + c22 * g2 + c23 * g3),
        scale * (c13 * g1 + c23 * g2 + c33 * g3),
    )
    return objective, step, central, peripheral, at


@_compiled
def _fit(
    segments: Segments, levels: Levels, used: np.ndarray, case: np.ndarray, coef: float
) -> tuple[tuple, tuple]:
    """Steps are at most 1 long, and are halved until the objective falls."""
    eta, share = (0.0, 0.0, 0.0), 1.0
    best = _evaluate(segments, levels, used, case, coef, eta)
    for _ in range(MOST_EVALUATIONS):
        step = best[1]
        length = max(abs(step[0]), abs(step[1]), abs(step[2]))
        share = min(share, 1 / length)
        if share * length < TOLERANCE:
            break
        moved = eta[0] + share * step[0], eta[1] + share * step[1], eta[2] + share * step[2]
        trial = _evaluate(segments, levels, used, case, coef, moved)
        if trial[0] <= best[0]:
            eta, best, share = moved, trial, 1.0
        else:
            share /= 2
    return eta, best


@_compiled
def _fit_all(
    segments: Segments, levels: Levels, used: np.ndarray, bounds: np.ndarray, coef: float
) -> tuple[np.ndarray, np.ndarray]:
    fits, forecasts = np.empty((len(bounds), 3)), np.empty((bounds[:, 3] - bounds[:, 2]).sum())
    target = 0
    for i, case in enumerate(bounds):
        eta, (objective, _, central, peripheral, at) = _fit(segments, levels, used, case, coef)
        fits[i, 0], fits[i, 1], fits[i, 2] = eta[0], eta[1], objective
        factors = math.exp(eta[0]), math.exp(eta[1]), math.exp(eta[2])
        for j in range(case[2], case[3]):
            stop = levels.segment[j]
            central, peripheral = _advance(segments, at, stop, factors, central, peripheral)
            at, forecasts[target] = stop, central[0] / (levels.volume[j] * factors[1])
            target += 1
    return fits, forecasts


@_compiled
def concentrations(segments: Segments, levels: Levels, begin: np.ndarray, eta: np.ndarray) -> list:
    """At each level, from its course's first segment `begin` and its etas [level, eta]."""
    values, at, none = [], 0, (0.0, 0.0, 0.0, 0.0)
    central = peripheral = none
    for j, stop in enumerate(levels.segment):
        if j == 0 or begin[j] != begin[j - 1]:
            at, central, peripheral = begin[j], none, none
        factors = math.exp(eta[j, 0]), math.exp(eta[j, 1]), math.exp(eta[j, 2])
        central, peripheral = _advance(segments, at, stop, factors, central, peripheral)
        at = stop
        values.append(central[0] / (levels.volume[j] * factors[1]))
    return values
