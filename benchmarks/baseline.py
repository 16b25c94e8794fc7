"""The yardstick: MAP for the Le 2014 model alone, as an engineer would write it by hand in Numba.

Scalar Gauss-Newton with analytic derivatives, one case at a time, from eta = 0 to a step of 1e-6,
and then the forecast. It shares no code with tdmjax, so it is also a check on tdmjax's answers.
It reads tables like those of `tdmjax simulate`: sorted, with infusions given by RATE, covariates
on every row, and a dose before the first level.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import pandas as pd

OMEGA = np.array([[0.1681, 0.001968], [0.001968, 0.0144]])
PROPORTIONAL_SD, ADDITIVE_SD = 0.28, 1.0
OCCASION_HOURS, PEAK_WINDOW, TROUGH_WINDOW = 12.0, (0.5, 2.0), 1.0
TOLERANCE, MOST_EVALUATIONS = 1e-6, 1000

_PRECISION = np.linalg.inv(OMEGA)
_ROUNDING = 1e-9
_compiled = numba.njit(fastmath=True, error_model="numpy")


class Segments(NamedTuple):
    """Stretches of constant infusion: typical k x hours, and the typical plateau rate / k (mg)."""

    decay: np.ndarray
    plateau: np.ndarray


class Levels(NamedTuple):
    """Each level's mg/L, its typical volume (L), and the segment that begins with it."""

    value: np.ndarray
    volume: np.ndarray
    segment: np.ndarray


class Cases(NamedTuple):
    """A cohort ready to fit.

    Attributes
    ----------
    segment : the one that begins at each row of `events`.
    table : a row for each level: its `row` of `events`, `id`, `occasion` and `scheme`.
    bounds : [case, 4]: the course's first segment, the first level fitted, the first forecast,
        and the one after the last.
    """

    events: pd.DataFrame
    segments: Any
    segment: np.ndarray
    levels: Levels
    table: pd.DataFrame
    bounds: np.ndarray


class Result(NamedTuple):
    fits: pd.DataFrame
    forecasts: pd.DataFrame
    cpu_seconds: float


def _typical(events: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    weight, years, creatinine = events[["WT", "AGE", "SCR"]].to_numpy(float).T
    maturity = np.log(365.25 * years) / 7.7
    return 0.258 * weight**0.75 * (0.4 / creatinine) ** 0.431 * maturity**0.808, 0.644 * weight


def _decays(span: np.ndarray, rate: np.ndarray, cl: np.ndarray, v: np.ndarray) -> Segments:
    return Segments(span * cl / v, rate * v / cl)


def prepare(
    event_table: pd.DataFrame, typical: Callable = _typical, kind: Callable = _decays
) -> Cases:
    """A case for each occasion that has another after it. The previous covariate value holds.

    `typical` gives CL and V at each row, and `kind` the segments from hours, mg/h, CL and V.
    """
    events = event_table.filter(
        ["ID", "TIME", "EVID", "AMT", "RATE", "DV", "WT", "AGE", "SCR", "HD"]
    )
    events = events.assign(FEMALE=(event_table["SEX"] == "F").astype(int)).reset_index(drop=True)
    (clearance, volume), (span, rate, source, segment) = typical(events), _segments(events)
    segments = kind(span, rate, clearance[source], volume[source])
    table = _level_table(events)
    row = table["row"].to_numpy()
    levels = Levels(events["DV"].to_numpy()[row], volume[row], segment[row])
    opens = np.flatnonzero(~table.duplicated(["id", "occasion"]))
    edges = np.append(opens, len(table))
    followed = np.flatnonzero(table["occasion"].to_numpy()[opens[1:]] > 1)
    begin = segment[course_start(events)[row[opens[followed]]]]
    bounds = np.column_stack([begin, *(edges[followed + ahead] for ahead in range(3))])
    return Cases(events, segments, segment, levels, table, bounds)


def run(cases: Cases, coefs: Sequence[float], schemes: Sequence[str], loop: Any = None) -> Result:
    """Fits, forecasts, and the CPU seconds of the compiled loop alone."""
    parts, seconds, loop = [], 0.0, loop or _fit_all
    for scheme in schemes:
        used, bounds = under_scheme(cases, scheme)
        loop(cases.segments, cases.levels, used, bounds[:0], 1.0)  # compiles
        for coef in coefs:
            start = time.process_time()
            fits, forecasts = loop(cases.segments, cases.levels, used, bounds, float(coef))
            seconds += time.process_time() - start
            parts.append(tabulate(cases, bounds, coef, scheme, fits, forecasts))
    return Result(*joined(parts), seconds)


def under_scheme(cases: Cases, scheme: str) -> tuple[np.ndarray, np.ndarray]:
    """Which levels a fit may use, and the bounds of the cases that have one."""
    used = (cases.table["scheme"] == scheme).to_numpy() | (scheme == "all")
    seen = np.append(0, used.cumsum())
    return used, cases.bounds[seen[cases.bounds[:, 2]] > seen[cases.bounds[:, 1]]]


def ranges(start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """The integers from each `start` up to its `stop`, end to end."""
    counts = stop - start
    return np.repeat(stop - counts.cumsum(), counts) + np.arange(counts.sum())


def tabulate(
    cases: Cases,
    bounds: np.ndarray,
    coef: float,
    scheme: str,
    fits: np.ndarray,
    forecasts: np.ndarray,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables of one coefficient and scheme. As in tdmjax, `occasion` is the one forecast."""
    keys = cases.table[["id", "occasion"]].assign(flat_coef=float(coef), levels=scheme)
    targets = ranges(bounds[:, 2], bounds[:, 3])
    drawn = cases.events.iloc[cases.table["row"].to_numpy()[targets]]
    return (
        keys.iloc[bounds[:, 2]].assign(eta_CL=fits[:, 0], eta_V=fits[:, 1], objective=fits[:, 2]),
        keys.iloc[targets].assign(
            time=drawn["TIME"].to_numpy(), observed=drawn["DV"].to_numpy(), forecast=forecasts
        ),
    )


def joined(parts: list[tuple[pd.DataFrame, pd.DataFrame]]) -> list[pd.DataFrame]:
    return [pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True)]


def course_start(events: pd.DataFrame) -> np.ndarray:
    """For each row, the first row of its course."""
    return np.arange(len(events)) - events.groupby("ID").cumcount().to_numpy()


def _segments(events: pd.DataFrame) -> tuple[np.ndarray, ...]:
    """A segment from each row and infusion's end: hours, mg/h and row. Then each row's segment."""
    course, doses = course_start(events), events[events["EVID"] == 1]
    hours = np.append(events["TIME"], doses["TIME"] + doses["AMT"] / doses["RATE"])
    course = np.append(course, course[doses.index])
    order = np.lexsort((hours, course))
    change = pd.Series(np.append(events["RATE"].where(events["EVID"] == 1, 0), -doses["RATE"]))
    rate = change[order].groupby(course[order]).cumsum().to_numpy()
    written = order < len(events)
    span = np.diff(hours[order], append=0).clip(min=0)
    return span, rate, np.maximum.accumulate(order * written), np.flatnonzero(written)


def _level_table(events: pd.DataFrame) -> pd.DataFrame:
    levels, given = events[events["EVID"] == 0], events["TIME"].where(events["EVID"] == 1)
    ended = (given + events["AMT"] / events["RATE"]).groupby(events["ID"]).ffill()[levels.index]
    following = given.groupby(events["ID"]).bfill()[levels.index]
    peak = (levels["TIME"] - ended).between(PEAK_WINDOW[0] - _ROUNDING, PEAK_WINDOW[1] + _ROUNDING)
    trough = following - levels["TIME"] <= TROUGH_WINDOW + _ROUNDING
    first = ~levels["ID"].duplicated().to_numpy()
    return pd.DataFrame(
        {
            "row": levels.index,
            "id": levels["ID"].astype(str).to_numpy(),
            "occasion": _number_occasions(first, levels["TIME"].to_numpy(float)),
            "scheme": np.select([peak, trough], ["peak", "trough"], "mid"),
        }
    )


@numba.njit
def _number_occasions(first: np.ndarray, hours: np.ndarray) -> np.ndarray:
    occasions, number, opened = np.empty(len(hours), np.int64), 0, 0.0
    for i in range(len(hours)):
        if first[i] or hours[i] - opened > OCCASION_HOURS + _ROUNDING:
            number, opened = 1 if first[i] else number + 1, hours[i]
        occasions[i] = number
    return occasions


@_compiled
def _advance(
    segments: Segments, start: int, stop: int, ratio: float, amount: float, slope: float
) -> tuple[float, float]:
    """The amount and its derivative by ln k, where k is `ratio` times the typical value."""
    inverse = 1 / ratio
    for i in range(start, stop):
        decay, plateau = segments.decay[i] * ratio, segments.plateau[i] * inverse
        left, excess = math.exp(-decay), amount - plateau
        slope = (slope + plateau - excess * decay) * left - plateau
        amount = plateau + excess * left
    return amount, slope


@_compiled
def _evaluate(
    segments: Segments,
    levels: Levels,
    used: np.ndarray,
    case: np.ndarray,
    coef: float,
    cl: float,
    v: float,
) -> tuple[float, float, float, float, int]:
    """The objective at eta = (cl, v), the step from there, and the last amount and its segment."""
    h11, h12, h22 = coef * _PRECISION[0, 0], coef * _PRECISION[0, 1], coef * _PRECISION[1, 1]
    g1, g2 = h11 * cl + h12 * v, h12 * cl + h22 * v  # gradient and curvature are both halved
    objective, ratio, size = g1 * cl + g2 * v, math.exp(cl - v), math.exp(v)
    amount, slope, at = 0.0, 0.0, case[0]
    for j in range(case[1], case[2]):
        if used[j]:
            amount, slope = _advance(segments, at, levels.segment[j], ratio, amount, slope)
            at, volume = levels.segment[j], levels.volume[j] * size
            f = amount / volume
            residual, variance = levels.value[j] - f, ADDITIVE_SD**2 + (PROPORTIONAL_SD * f) ** 2
            misfit, widening = residual**2 / variance, PROPORTIONAL_SD**2 * f / variance
            objective += misfit + math.log(variance)
            gradient = widening * (1 - misfit) - residual / variance
            curvature = 1 / variance + 2 * widening**2
            by_cl = slope / volume
            by_v = -by_cl - f
            g1, g2 = g1 + gradient * by_cl, g2 + gradient * by_v
            h11 += curvature * by_cl**2
            h12 += curvature * by_cl * by_v
            h22 += curvature * by_v**2
    scale = 1 / (h11 * h22 - h12**2)
    return objective, (h12 * g2 - h22 * g1) * scale, (h12 * g1 - h11 * g2) * scale, amount, at


@_compiled
def _fit(
    segments: Segments, levels: Levels, used: np.ndarray, case: np.ndarray, coef: float
) -> tuple[float, float, float, float, int]:
    """Steps are at most 1 long, and are halved until the objective falls."""
    cl = v = 0.0
    objective, d_cl, d_v, amount, at = _evaluate(segments, levels, used, case, coef, cl, v)
    for _ in range(MOST_EVALUATIONS):
        length = max(abs(d_cl), abs(d_v))
        if length < TOLERANCE:
            break
        if length > 1:
            d_cl, d_v = d_cl / length, d_v / length
        trial = _evaluate(segments, levels, used, case, coef, cl + d_cl, v + d_v)
        if trial[0] <= objective:
            cl, v = cl + d_cl, v + d_v
            objective, d_cl, d_v, amount, at = trial
        else:
            d_cl, d_v = d_cl / 2, d_v / 2
    return cl, v, objective, amount, at


@_compiled
def _fit_all(
    segments: Segments, levels: Levels, used: np.ndarray, bounds: np.ndarray, coef: float
) -> tuple[np.ndarray, np.ndarray]:
    fits, forecasts = np.empty((len(bounds), 3)), np.empty((bounds[:, 3] - bounds[:, 2]).sum())
    target = 0
    for i, case in enumerate(bounds):
        cl, v, objective, amount, at = _fit(segments, levels, used, case, coef)
        fits[i, 0], fits[i, 1], fits[i, 2] = cl, v, objective
        ratio, size = math.exp(cl - v), math.exp(v)
        for j in range(case[2], case[3]):
            amount, _ = _advance(segments, at, levels.segment[j], ratio, amount, 0.0)
            at = levels.segment[j]
            forecasts[target] = amount / (levels.volume[j] * size)
            target += 1
    return fits, forecasts
