"""The standard covariates, and the units they can be given in."""

from dataclasses import dataclass

_DAYS = {"day": 1.0, "week": 7.0, "month": 365.25 / 12, "year": 365.25}


@dataclass(frozen=True)
class Quantity:
    """`factors[unit]` turns a value in that unit into `default`; no human is outside `limits`."""

    default: str
    factors: dict[str, float]
    limits: tuple[float, float]


def _age(default: str, limits: tuple[float, float]) -> Quantity:
    return Quantity(default, {unit: days / _DAYS[default] for unit, days in _DAYS.items()}, limits)


STANDARD_COVARIATES = {
    "WT": Quantity("kg", {"kg": 1.0, "g": 1e-3, "lb": 0.45359237}, (0.2, 700)),
    "HT": Quantity("cm", {"cm": 1.0, "m": 100.0, "in": 2.54}, (15, 280)),
    "AGE": _age("year", (0, 125)),
    "SCR": Quantity("mg/dL", {"mg/dL": 1.0, "umol/L": 1 / 88.4}, (0.02, 40)),
    "PMA": _age("week", (20, 6600)),
    "GA": _age("week", (20, 46)),
    "PNA": _age("day", (0, 45700)),
}


def unit_factor(factors: dict[str, float], unit: str) -> float | None:
    """The factor of `unit`, however it is spelt, or None if `factors` does not have it."""
    return {_plain(name): factor for name, factor in factors.items()}.get(_plain(unit))


def _plain(unit: str) -> str:
    text = unit.casefold().replace(" ", "").replace("\N{GREEK SMALL LETTER MU}", "u")
    return text.replace("micro", "u").removesuffix("s")
