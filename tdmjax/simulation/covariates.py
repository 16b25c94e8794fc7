"""The covariates of a simulated table, and the draws of those beyond size, age and kidneys."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.units import conversion
from tdmjax.variants import Arrays
from tdmjax.vocabulary import AS_WRITTEN

BASIC = ("WT", "HT", "AGE", "SCR", "FEMALE", "PMA", "GA", "PNA", "CRCL", "HD", "PF")
"""Drawn for every patient."""
OF_THE_RECORDS = ("ID", "OCC")
"""What a control stream reads as covariates, and the schedule decides."""
_USUAL = {"neonates": ("PMA", "GA", "PNA"), "children": ("PMA",), "adults": ("CRCL", "HD")}
Draw = Callable[[Generator, Arrays], np.ndarray]

# The share of patients for whom each is 1. DAY1 is then cleared after 24 hours.
_SHARES = {
    **{"EXPR": 0.2, "IR": 0.5, "DAY1": 1.0, "PM": 0.3},
    **{"ADA": 0.1, "IMM": 0.5, "CRRT": 0.15, "INF": 0.8},
}


def typical_newborn_weight(weeks: np.ndarray) -> np.ndarray:
    """In kg, at a postmenstrual age."""
    return np.interp(weeks, (24, 28, 34, 40, 50), (0.65, 1.05, 2.1, 3.3, 5.2))


def _normal(mean: float, sd: float) -> Draw:
    return lambda rng, basic: mean + sd * rng.standard_normal(len(basic["WT"])).clip(-3, 3)


def _birth_weight(rng: Generator, basic: Arrays) -> np.ndarray:
    """A newborn has kept its place on the growth chart."""
    build = basic["WT"] / typical_newborn_weight(basic["PMA"])
    build = np.where(basic["PMA"] < 52, build, _normal(1, 0.15)(rng, basic))
    return build * typical_newborn_weight(basic["GA"])


# Each measurement's unit, and its distribution in that unit.
_MEASURED: dict[str, tuple[str, Draw]] = {
    "HCT": ("%", _normal(33, 4.5)),
    "ALB": ("g/dL", _normal(3.9, 0.5)),
    "TEMP": ("°C", _normal(37.3, 0.6)),
    "PRED": ("mg/day", lambda rng, basic: rng.choice([5.0, 10, 15, 20], len(basic["WT"]))),
    "BW": ("kg", _birth_weight),
}


def column_of(covariate: str) -> str:
    """The column that a model's covariate is read from."""
    return covariate.removesuffix(AS_WRITTEN)


def further_covariates(model: PopulationModel) -> dict[str, Draw]:
    """How to draw each column that the model needs and that is not basic, in the model's unit."""
    names = [x for x in map(column_of, model.covariates) if x not in (*BASIC, *OF_THE_RECORDS)]
    draws = {name: _draw_of(model, name) for name in names}
    if unknown := [name for name, draw in draws.items() if draw is None]:
        place = " in the .units.toml file beside the stream" * (model.stream is not None)
        raise InputError(
            f"model {model.name}: {', '.join(unknown)} cannot be simulated. Give each a range to "
            f"be drawn from, as {unknown[0]} = {{ range = [low, high] }} under [covariates]{place}."
            f" Or put a number in its place in the formulas, or use only {', '.join(BASIC)}."
        )
    return {name: draw for name, draw in draws.items() if draw}


def _draw_of(model: PopulationModel, name: str) -> Draw | None:
    if factor := _factor(model, name):
        return lambda rng, basic: factor * _MEASURED[name][1](rng, basic)
    low, high = model.ranges.get(name, (-np.inf, np.inf))
    if np.isfinite(high - low):
        if low % 1 == high % 1 == 0 and name not in model.units:
            return lambda rng, basic: low + rng.integers(int(high - low) + 1, size=len(basic["WT"]))
        return lambda rng, basic: rng.uniform(low, high, len(basic["WT"]))
    if name in _SHARES:
        return lambda rng, basic: (rng.random(len(basic["WT"])) < _SHARES[name]).astype(float)
    return None


def _factor(model: PopulationModel, name: str) -> float | None:
    """From a known measurement's unit to the model's; None unless the model states a like unit."""
    if name not in _MEASURED or name not in model.units:
        return None
    ours, theirs = _MEASURED[name][0], model.units[name]
    # Scales of temperature differ by more than a factor.
    return (1.0 if theirs == ours else None) if name == "TEMP" else conversion(ours, theirs)


def recorded_covariates(model: PopulationModel, population: str) -> list[str]:
    """The covariates that the table holds: those usual at this age, and the model's own."""
    wanted = {*BASIC[:5], *_USUAL[population], *map(column_of, model.covariates)}
    return [name for name in BASIC if name in wanted] + list(further_covariates(model))


def stated_units(model: PopulationModel) -> Iterator[tuple[str, str]]:
    """Each column whose unit a reader could mistake, and the unit that it is in."""
    if model.drug_units.converts:
        yield from {"TIME": "h", "AMT": "mg", "DV": "mg/L"}.items()
    for name in further_covariates(model):
        if name in ("HCT", "ALB") and _factor(model, name):
            yield name, model.units[name]
