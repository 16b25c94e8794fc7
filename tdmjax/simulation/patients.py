"""Simulated patients: their covariates at the start, and how their kidneys then change."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter

from tdmjax.engine.covariates import impossible
from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.simulation.covariates import (
    OF_THE_RECORDS,
    column_of,
    further_covariates,
    typical_newborn_weight,
)
from tdmjax.simulation.schedule import GRID_HOURS, LONGEST_COURSE, RecordTimes
from tdmjax.variants import Arrays

WEEKS_PER_YEAR = 365.25 / 7
_MOST_DRAWS = 100

# The share of the paper's children under each age, and a sick child's median size at each age.
_AGE_QUANTILES = {
    0: 0.25,
    0.093: 0.31,
    0.187: 0.45,
    0.25: 0.6,
    0.373: 1,
    0.5: 2,
    0.75: 4.7,
    0.945: 12,
    1: 17.9,
}
_YEARS = (0.25, 0.6, 1, 2, 4.7, 12, 18)
_KILOGRAMS = (5.4, 7, 8.3, 10.3, 15, 33, 52)
_CENTIMETRES = (59, 66, 73, 84, 104, 145, 165)
_STEP = GRID_HOURS / 24
_DAYS = np.arange(0, LONGEST_COURSE / 24 + _STEP, _STEP)

# Calibrated to conventional MAP's bias and error in the paper: ln CL per day, and per root day.
_TREND = -0.047
_WANDER = 0.08
# Chosen beforehand.
_TREND_SD = 0.03
_LEVELS_OFF_DAYS = 14
_CREATININE_LAG_DAYS = 1.5
_CREATININE_SHARE = 0.7  # the rest of a change in clearance never shows in creatinine
_INJURED_SHARE = 0.3
_INJURY_DAYS = (1, 8)
_CLEARANCE_LEFT = (0.3, 0.6)


def population_of(model: PopulationModel) -> str:
    """The age group that a model's ranges point to, or else its covariates."""
    columns = set(map(column_of, model.covariates))
    youngest, oldest = model.ranges.get("AGE", (0, np.inf))
    newborn = model.ranges.get("PMA", (0, np.inf))[1] < 100 or oldest < 0.5
    if newborn or (youngest == 0 and {"GA", "PNA"} & columns):
        return "neonates"
    adult_renal = "CRCL" in columns or "cockcroft_gault" in model.text
    heavy = model.ranges.get("WT", (0, np.inf))[0] >= 30
    return "adults" if youngest >= 15 or heavy or (adult_renal and oldest > 25) else "children"


def draw_patients(rng: Generator, size: int, model: PopulationModel, population: str) -> Arrays:
    """`size` patients who are within the model's ranges, and to whom its formulas apply."""
    found: list[Arrays] = []
    further = further_covariates(model)
    for _ in range(_MOST_DRAWS):
        drawn = _draw(rng, max(size, 1000), population)
        drawn |= {name: draw(rng, drawn) for name, draw in further.items()}
        suits = _suits(model, drawn)
        found.append({name: values[suits] for name, values in drawn.items()})
        if sum(len(part["WT"]) for part in found) >= size:
            return {name: np.concatenate([part[name] for part in found])[:size] for name in drawn}
    raise InputError(
        f"model {model.name}: hardly any simulated {population} are within its ranges and get "
        "positive parameters. Choose another population, or check the ranges and formulas."
    )


def _suits(model: PopulationModel, patients: Arrays) -> np.ndarray:
    terms = model.terms(patients | dict.fromkeys(OF_THE_RECORDS, np.ones(1)), len(patients["WT"]))
    with np.errstate(all="ignore"):
        typical = model.structure.parameters(terms, np.ones(len(model.etas)), np)
    faults = [model.outside_population(patients), *impossible(model.structure, typical).values()]
    return ~np.logical_or.reduce(np.broadcast_arrays(*faults))


def _draw(rng: Generator, size: int, population: str) -> Arrays:
    def around(median: np.ndarray | float, log_sd: float) -> np.ndarray:
        return median * np.exp(log_sd * rng.standard_normal(size).clip(-3, 3))

    female = (rng.random(size) < 0.464).astype(float)
    own = _GROUPS[population](rng, female, around)
    weight, creatinine, age = own["WT"], own["SCR"], own["AGE"]
    gestation = own.get("GA", np.full(size, 40.0))
    # A measured clearance is what is excreted in a day, in mg, over the level: 14.4 gives mL/min.
    excreted = around(weight * np.interp(age, (0, 18, 90), (10, 22, 10)), 0.15)
    return own | {
        "FEMALE": female,
        "GA": gestation,
        "PNA": age * 365.25,
        "PMA": gestation + age * WEEKS_PER_YEAR,
        "CRCL": excreted / (14.4 * creatinine),
        "HD": np.zeros(size),
        "PF": around(200, 0.4),
    }


Around = Callable[[np.ndarray | float, float], np.ndarray]


def _neonates(rng: Generator, female: np.ndarray, around: Around) -> Arrays:
    gestation, days = rng.triangular(24, 37, 42, len(female)), around(8, 0.8).clip(1, 60)
    weeks = gestation + days / 7
    weight = around(typical_newborn_weight(weeks), 0.15)
    return {
        "AGE": days / 365.25,
        "GA": gestation,
        "WT": weight,
        "HT": around(34.5 * weight**0.31, 0.03),
        "SCR": around(np.interp(weeks, (24, 50), (0.8, 0.3)), 0.3),
    }


def _children(rng: Generator, female: np.ndarray, around: Around) -> Arrays:
    shares, years = zip(*_AGE_QUANTILES.items(), strict=True)
    age = np.exp(np.interp(rng.random(len(female)), shares, np.log(years)))
    build, height = around(1, 0.15), np.interp(age, _YEARS, _CENTIMETRES)
    return {
        "AGE": age,
        "WT": np.interp(age, _YEARS, _KILOGRAMS) * build,
        "HT": around(height * build**0.2, 0.02),
        "SCR": around(0.33 * (height / 84) ** 0.7, 0.55),
    }


def _adults(rng: Generator, female: np.ndarray, around: Around) -> Arrays:
    height = around(176 - 13 * female, 0.04)
    return {
        "AGE": rng.triangular(18, 65, 92, len(female)),
        "WT": around(27, 0.2) * (height / 100) ** 2,
        "HT": height,
        "SCR": around(1 - 0.2 * female, 0.35),
    }


_GROUPS = {"neonates": _neonates, "children": _children, "adults": _adults}


def draw_changes(
    rng: Generator, schedule: RecordTimes, drift: str
) -> tuple[np.ndarray, np.ndarray]:
    """At each record, the change in ln clearance and in ln true creatinine since the start."""
    clearance = _PATHS[drift](rng, len(schedule.interval))
    kept = np.exp(-_STEP / _CREATININE_LAG_DAYS)
    creatinine = -_CREATININE_SHARE * lfilter([0, 1 - kept], [1, -kept], clearance)
    return _at_records(clearance, schedule), _at_records(creatinine, schedule)


def _gradual(rng: Generator, size: int) -> np.ndarray:
    """An Ornstein-Uhlenbeck process from 0, with a constant push that differs between patients."""
    push = rng.normal(_TREND, _TREND_SD, (size, 1)) * _STEP
    moves = rng.normal(push, _WANDER * np.sqrt(_STEP), (size, len(_DAYS)))
    return lfilter([0, 1], [1, -np.exp(-_STEP / _LEVELS_OFF_DAYS)], moves)


def _injury(rng: Generator, size: int) -> np.ndarray:
    """A lasting fall, complete within one step of the grid."""
    injured = rng.random((size, 1)) < _INJURED_SHARE
    onset, left = rng.uniform(*_INJURY_DAYS, (size, 1)), rng.uniform(*_CLEARANCE_LEFT, (size, 1))
    return np.log(left) * (injured & (onset < _DAYS))


def _steady(rng: Generator, size: int) -> np.ndarray:
    return np.zeros((size, len(_DAYS)))


_PATHS = {"gradual": _gradual, "kidney-injury": _injury, "none": _steady}


def _at_records(paths: np.ndarray, schedule: RecordTimes) -> np.ndarray:
    position = schedule.patient * len(_DAYS) + schedule.time / GRID_HOURS
    return np.interp(position, np.arange(paths.size), paths.ravel())
