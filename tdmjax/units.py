"""The standard covariates, and the units that any column can be given in."""

import math
import re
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
    "mg/mL": 1e3,
    "ug/dL": 1e-2,
    "ng/L": 1e-6,
    "pg/mL": 1e-6,
}

_PREFIXES = {"k": 1e3, "": 1.0, "d": 0.1, "c": 0.01, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
# The size and dimension of each part of a unit, in lower case.
_PARTS = {
    **{
        prefix + base: (size, base.removeprefix("i"))
        for prefix, size in _PREFIXES.items()
        for base in ("g", "l", "mol", "eq", "u", "iu", "m")
    },
    **{name: (days * 24, "h") for name, days in _DAYS.items()},
    **{name: (hours, "h") for name, hours in HOURS.items()},
    **{"mmhg": (1.0, "pressure"), "kpa": (7.50062, "pressure")},
    **{"percent": (0.01, "share"), "fraction": (1.0, "share")},
    **{"m2": (1.0, "area"), "1.73m2": (1.73, "area")},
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


@dataclass(frozen=True)
class DrugUnits:
    """The units in which a model is written, and a person reads its drug's numbers.

    Those of a control stream that declares none are empty, and nothing is converted for them.
    """

    dose: str = "mg"
    level: str = "mg/L"
    time: str = "h"

    @property
    def converts(self) -> bool:
        return (self.milligrams, self.milligrams_per_litre, self.hours) != (1, 1, 1)

    @property
    def milligrams(self) -> float:
        return unit_factor(MILLIGRAMS, self.dose) or 1.0

    @property
    def milligrams_per_litre(self) -> float:
        return unit_factor(MILLIGRAMS_PER_LITRE, self.level) or 1.0

    @property
    def hours(self) -> float:
        return unit_factor(HOURS, self.time) or 1.0


def unit_factor(factors: dict[str, float], unit: str) -> float | None:
    """The factor of `unit`, however it is spelt, or None if `factors` does not have it."""
    return {_plain(name): factor for name, factor in factors.items()}.get(_plain(unit))


def _plain(unit: str) -> str:
    text = unit.casefold().replace(" ", "").replace("\N{GREEK SMALL LETTER MU}", "u")
    parts = (part.removesuffix("s") for part in text.replace("micro", "u").split("/"))
    return "/".join(_SPELLINGS.get(part, part) for part in parts)


def conversion(unit: str, wanted: str) -> float | None:
    """What turns a value in `unit` into `wanted`; None if they may measure different things.

    Two remarks such as "0 or 1" and "yes/no" are no units, and convert by 1.
    """
    given, target = _measure(unit), _measure(wanted)
    if given and target:
        return float(f"{given[0] / target[0]:.14g}") if given[1] == target[1] else None
    if "\N{DEGREE SIGN}" in unit + wanted:
        return 1.0 if unit[-1:].upper() == wanted[-1:].upper() else None
    has_unit = any(_measure(part) for part in f"{unit}/{wanted}".split("/") if not part.isdigit())
    return 1.0 if _plain(unit) == _plain(wanted) or not has_unit else None


def is_unit(text: str) -> bool:
    """Whether the text is a unit whose size is known."""
    return _measure(text) is not None


def _measure(unit: str) -> tuple[float, list[str]] | None:
    """The size of a unit such as mL/min per 1.73 m2, and the dimension of each of its parts."""
    text = re.sub(r"\bper\b", "/", unit.casefold()).replace("\N{SUPERSCRIPT TWO}", "2")
    text = re.sub(r"/\s*s\b", "/sec", text.replace("^2", "2").replace("%", "percent"))
    parts = [_PARTS.get(part) for part in _plain(text).split("/")]
    if None in parts:
        return None
    sizes, dimensions = zip(*filter(None, parts), strict=True)
    return sizes[0] / math.prod(sizes[1:]), [dimensions[0], *sorted(dimensions[1:])]
