"""Numbers and lists as the report writes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

Row = Mapping[str, Any]


def number(value: float, form: str = ".1f") -> str:
    """Empty if unknown. What rounds to zero has no sign."""
    if pd.isna(value):
        return ""
    text = format(value, form)
    return (text if text.strip("+-0.") else text.lstrip("+-")).replace("-", "\N{MINUS SIGN}")


def significant(value: float) -> str:
    """Three significant digits, without an exponent."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def interval(row: Row, name: str, form: str = ".1f") -> str:
    low, high = (row.get(f"{name}_{end}".lstrip("_"), np.nan) for end in ("low", "high"))
    return "" if pd.isna(low) else f"{number(low, form)} to {number(high, form)}"


def stated(row: Row, name: str, unit: str = "%", form: str = ".1f") -> str:
    """An estimate in a sentence, as in "32.4% (95% CI 26.6 to 38.5)"."""
    limits = interval(row, name, form)
    return number(row[name], form) + unit + (f" (95% CI {limits})" if limits else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * bool(count != 1)}"


def listed(words: Sequence[str], most: int = 12, last: str = "and") -> str:
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} others"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
