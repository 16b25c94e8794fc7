"""NM-TRAN's clock times and dates, as hours since each individual's first row."""

import re
from collections.abc import Mapping
from datetime import date

import numpy as np
import pyarrow as pa

from tdmjax.cohort.fields import Fields
from tdmjax.runs import latest, run_starts
from tdmjax.tables.account import Rows

_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_CLOCK = re.compile(r"(\d{0,6}):(\d\d?)(?::(\d\d?))?")


def with_clock_times(texts: Mapping[str, pa.DictionaryArray], values: Fields) -> Fields:
    """TIME and II, with hours in place of NaN where they are written as 8:30."""
    read: Fields = {}
    for name in ("TIME", "II"):
        if name in values and np.isnan(values[name]).any():
            hours = np.array([_hours(text) for text in texts[name].dictionary.to_pylist()])
            read[name] = np.where(
                np.isnan(values[name]), hours[texts[name].indices.to_numpy()], values[name]
            )
    return read


def _hours(text: str) -> float:
    found = _CLOCK.fullmatch(text)
    return (
        sum(int(part or 0) / 60**place for place, part in enumerate(found.groups()))
        if found
        else np.nan
    )


def elapsed_hours(
    texts: Mapping[str, pa.DictionaryArray], hours: np.ndarray, rows: Rows, last_2000s: int
) -> np.ndarray:
    """`hours` as they are, unless the file has a date or a clock time."""
    name = next((name for name in _ORDERS if name in texts), None)
    if name is not None:
        column = texts[name]
        days = np.array([_day(x, _ORDERS[name], last_2000s) for x in column.dictionary.to_pylist()])
        days = days[column.indices.to_numpy()]
        remedy = f"Write its parts in the order {_ORDERS[name]}, or label the column otherwise."
        rows.refuse(np.isnan(days), name, "{} is not a date", remedy, column.to_numpy(False))
        hours = hours + 24 * np.nan_to_num(days)
    elif not pa.compute.any(pa.compute.match_substring(texts["TIME"].dictionary, ":")).as_py():
        return hours
    return hours - hours[latest(run_starts(rows.course))]


def _day(text: str, order: str, last_2000s: int) -> float:
    """One number is a day, and two are a month and a day in a year without a leap day."""
    if re.fullmatch(r"-?\d{1,7}|\.?", text):
        return float(text.strip(".") or 0)
    parts = re.split(r"[^\d]", text)
    letters = order if len(parts) == 3 else order.replace("y", "")
    try:
        given = dict(zip(letters, map(int, parts), strict=True))
        year = given.get("y", 2001)
        year += 0 if year > 99 else 2000 if year <= last_2000s else 1900
        return date(year, given["m"], given["d"]).toordinal()
    except (ValueError, OverflowError):
        return np.nan
