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

HOURS = {"h": 1.0, "min": 1 / 60, "sec": 1 / 3600, "day": 24.0, "week": 168.0}
MILLIGRAMS = {"mg": 1.0, "g": 1e3, "ug": 1e-3, "ng": 1e-6}
MILLIGRAMS_PER_HOUR = {
    f"{mass}/{time}": milligrams / hours
    for mass, milligrams in MILLIGRAMS.items()
    for time, hours in HOURS.items()
}
MILLIGRAMS_PER_LITRE = {
    "mg/L": 1.0,
    "ug/mL": 1.0,
    "ng/mL": 1e-3,
    "ug/L": 1e-3,
    "mg/dL": 10.0,
    "g/L": 1e3,
}

_SPELLINGS = {
    **dict.fromkeys(["hr", "hour"], "h"),
    **dict.fromkeys(["y", "yr"], "year"),
    **dict.fromkeys(["inch", "inche"], "in"),
    **dict.fromkeys(["mcg", "ugram"], "ug"),
    **dict.fromkeys(["gm", "gram"], "g"),
    "second": "sec",
    "minute": "min",
    "d": "day",
    "wk": "week",
    "mo": "month",
    "milligram": "mg",
    "kilogram": "kg",
    "pound": "lb",
    "mcmol": "umol",
}


def unit_factor(factors: dict[str, float], unit: str) -> float | None:
    """The factor of `unit`, however it is spelt, or None if `factors` does not have it."""
    return {_plain(name): factor for name, factor in factors.items()}.get(_plain(unit))


def _plain(unit: str) -> str:
    text = unit.casefold().replace(" ", "").replace("\N{GREEK SMALL LETTER MU}", "u")
    parts = (part.removesuffix("s") for part in text.replace("micro", "u").split("/"))
    return "/".join(_SPELLINGS.get(part, part) for part in parts)
