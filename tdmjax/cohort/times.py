"""A column of times: elapsed hours, clock times, dates or timestamps."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.cells import Labels, is_among, written_numbers
from tdmjax.cohort.dates import DAY, Stamps, clock_seconds, parse_stamps
from tdmjax.cohort.sheet import Sheet
from tdmjax.cohort.vocabulary import DATE_ORDERS
from tdmjax.runs import any_by
from tdmjax.units import HOURS

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPREADSHEET_DAYS = (36526, 54789)  # the years 2000 to 2049


class Times(NamedTuple):
    """Hours if `kind` is "elapsed". Otherwise seconds from 1970, which subtract exactly."""

    values: np.ndarray
    kind: Literal["elapsed", "no zone", "zoned"]


def read_times(sheet: Sheet, name: str = "TIME", bare_date: float | None = None) -> Times:
    """`bare_date` is the second of its day that a date with no time means; None refuses it."""
    column = sheet.table[name]
    if pa.types.is_timestamp(column.type):
        return _typed_stamps(sheet, name, column)
    if pa.types.is_duration(column.type):
        return Times(_seconds(column) / 3600, "elapsed")
    if (numbers := sheet.plain_numbers(name)) is not None:
        return _numbers(sheet, name, numbers)
    if (stamps := _iso_stamps(column)) is not None:
        return _typed_stamps(sheet, name, stamps)
    labels = sheet.labels(name)
    clock = clock_seconds(labels.texts)
    timed = ~np.isnan(clock) | ~np.isnan(written_numbers(labels.texts, sheet.decimal))
    if timed.sum() * 2 < np.sum(~is_among(labels.texts, [""])):
        return _written_stamps(sheet, name, labels, bare_date)
    hours = sheet.numbers_in(name, labels.renamed(pc.if_else(np.isnan(clock), labels.texts, "")))
    if np.isnan(clock).all():
        return _numbers(sheet, name, hours)
    return _clock_times(sheet, name, np.fmax(hours * 3600, labels.spread(clock)))


def read_hours(sheet: Sheet, name: str, default_unit: float) -> np.ndarray:
    """A length of time in hours: a number in the column's unit, `h:mm`, or a stored duration."""
    if pa.types.is_duration(sheet.table[name].type):
        return _seconds(sheet.table[name]) / 3600
    if (numbers := sheet.plain_numbers(name)) is not None:
        return sheet.converted(name, numbers, HOURS, default_unit)
    labels = sheet.labels(name)
    clock = clock_seconds(labels.texts)
    numbers = sheet.numbers_in(name, labels.renamed(pc.if_else(np.isnan(clock), labels.texts, "")))
    return np.fmax(sheet.converted(name, numbers, HOURS, default_unit), labels.spread(clock) / 3600)


def _seconds(column: pa.ChunkedArray) -> np.ndarray:
    ticks = column.cast(pa.int64())
    whole, part = np.divmod(ticks.fill_null(0).to_numpy(), int(_PER_SECOND[column.type.unit]))
    return np.where(
        ticks.is_null().to_numpy(), np.nan, whole + part / _PER_SECOND[column.type.unit]
    )


def _iso_stamps(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The fast way, for a column that is all ISO 8601 with a time and no zone."""
    if column.type not in (pa.string(), pa.large_string()):
        return None
    try:
        column[:100].cast(pa.timestamp("us"))
        has_times = (pc.min(pc.binary_length(column)).as_py() or 0) > len("2024-03-09")
        return column.cast(pa.timestamp("us")) if has_times else None
    except pa.ArrowInvalid:
        return None


def _typed_stamps(sheet: Sheet, name: str, column: pa.ChunkedArray) -> Times:
    seconds = _seconds(column)
    if name == "TIME" and len(seconds) > 2 and not np.any(seconds % DAY > 0):
        remedy = "If these are dates with no time, store them as dates."
        sheet.rows.flag(np.array([0]), "every time in the table is midnight", remedy)
    return Times(seconds, "zoned") if column.type.tz else _in_zone(sheet, name, seconds)


def _date_column(sheet: Sheet) -> str | None:
    return next((name for name in DATE_ORDERS if name in sheet), None)


def _numbers(sheet: Sheet, name: str, numbers: np.ndarray) -> Times:
    """Elapsed time or, beside a date column, the hour of the day."""
    hours, date = sheet.converted(name, numbers, HOURS), _date_column(sheet)
    if date and sheet.decide("hour of day", lambda: not np.any(hours > 24)):
        if date == "DATE" and not sheet.rules.date_order:
            _refuse_hours_beside_dates(sheet, name)
        return _clock_times(sheet, name, hours * 3600)
    if date:
        _refuse_clock_with_no_colon(sheet, name, numbers)
        sheet.account.not_used(f"{sheet.layout.source.name}: {sheet.layout.heading(date)}")
    first, last = _SPREADSHEET_DAYS
    suspect = np.any(hours[:1] > first) and not sheet.layout.unit(name)
    if suspect and np.nanmin(hours) > first and np.nanmax(hours) < last:
        remedy = f'Format it as dates, or give its unit in the mapping: [units] {name} = "day".'
        sheet.refuse_column(name, "the numbers look like a spreadsheet's dates", remedy)
    return Times(hours, "elapsed")


def _refuse_hours_beside_dates(sheet: Sheet, name: str) -> None:
    if sheet.plain_numbers("DATE") is None:
        sheet.refuse_column(
            name,
            "it could be elapsed hours, or the hour of the day in DATE",
            'In the mapping, set ignore = ["DATE"] for the first, or a date_order for the second.',
        )


def _refuse_clock_with_no_colon(sheet: Sheet, name: str, numbers: np.ndarray) -> None:
    known = numbers[~np.isnan(numbers)]
    fits = (known == np.floor(known)) & (known <= 2400) & (known % 100 < 60)
    if len(known) and fits.all() and np.median(known) >= 100:
        remedy = "Write 0830 as 08:30 or, if they are elapsed hours, remove the date column."
        sheet.refuse_column(name, "the numbers look like clock times with no colon", remedy)


def _clock_times(sheet: Sheet, name: str, seconds: np.ndarray) -> Times:
    date = _date_column(sheet)
    if date is None:
        _refuse_midnight_crossings(sheet, name, seconds)
        return Times(seconds / 3600, "elapsed")
    outside = (seconds < 0) | (seconds > DAY)
    remedy = "Give the time on that row's date."
    sheet.rows.refuse(outside, name, "{} h is not a time of day", remedy, seconds / 3600)
    if (day_numbers := sheet.plain_numbers(date)) is not None:
        compact = day_numbers > 1e6
        remedy = "Write it as 2024-03-09."
        sheet.rows.refuse(compact, date, "{} is not a day number", remedy, day_numbers)
        return Times(day_numbers * DAY + seconds, "no zone")
    labels = sheet.labels(date)
    days = _days(sheet, date, labels, parse_stamps(labels.texts))
    sheet.rows.refuse(np.isnan(days), name, f"its {date} cannot be used", "Give the date.")
    return _in_zone(sheet, name, days + seconds)


def _refuse_midnight_crossings(sheet: Sheet, name: str, seconds: np.ndarray) -> None:
    """Sorting times of day that have no date would shuffle the days together."""
    course = sheet.rows.course
    order = np.argsort(course, kind="stable")
    back = order[1:][(np.diff(seconds[order]) < 0) & (np.diff(course[order]) == 0)]
    past_a_day = any_by(course, seconds > DAY, len(sheet.rows.ids))
    remedy = "Add a DATE column, or count the hours on past 24:00."
    fault = "the clock time goes back and there is no date"
    sheet.rows.refuse(back[~past_a_day[course[back]]], name, fault, remedy)


def _written_stamps(sheet: Sheet, name: str, labels: Labels, bare_date: float | None) -> Times:
    stamps = parse_stamps(labels.texts)
    is_bare = labels.spread(stamps.is_bare_date)
    seconds = _days(sheet, name, labels, stamps)
    seconds += np.where(is_bare, bare_date or 0, labels.spread(stamps.clock))
    if bare_date is None:
        remedy = "Give the time, as in 2024-03-09 08:00."
        sheet.rows.refuse(is_bare, name, "{} has no time of day", remedy, labels)
    elif bare_date:
        sheet.rows.count(is_bare, "date with no time, taken as known from the end of that day")
    wrong = np.isnan(seconds) & ~labels.among([""])
    sheet.rows.refuse(wrong, name, "{} is not a time", "Write it as 2024-03-09 08:00.", labels)
    offset = labels.spread(stamps.offset)
    has_zone = ~np.isnan(offset)
    local = _in_zone(sheet, name, np.where(has_zone, np.nan, seconds))
    if not has_zone.any():
        return local
    if local.kind == "no zone":
        remedy = "Add its offset, or set time_zone in the mapping."
        fault = "{} has no time zone, though other rows have"
        sheet.rows.refuse(~np.isnan(local.values), name, fault, remedy, labels)
    return Times(np.where(has_zone, seconds - offset, local.values), "zoned")


def _days(sheet: Sheet, name: str, labels: Labels, stamps: Stamps) -> np.ndarray:
    """The start of each row's date. One that starts with a four-digit year needs no order."""
    declared = sheet.rules.date_order or DATE_ORDERS.get(name)
    year_first = np.asarray(pc.match_substring_regex(labels.texts, r"^\d{4}\D"))
    order = declared or _evident_order(sheet, name, labels, stamps, stamps.is_stamp & ~year_first)
    iso = stamps.days["ydm" if order == "ydm" else "ymd"]
    days = labels.spread(np.where(year_first, iso, stamps.days[order]))
    remedy = f"Write it as 2024-03-09, or check date_order in the mapping (here {order})."
    sheet.rows.refuse(
        np.isnan(days) & ~labels.among([""]), name, "{} is not a date", remedy, labels
    )
    return days


def _evident_order(
    sheet: Sheet, name: str, labels: Labels, stamps: Stamps, unsure: np.ndarray
) -> str:
    """The only order that fits the column, or the one that an earlier table showed."""
    days = {order: stamps.days[order][unsure] for order in ("dmy", "mdy", "ymd")}
    possible = ~np.all(np.isnan(list(days.values())), axis=0)
    fitting = [order for order in days if not np.isnan(days[order][possible]).any()]
    shown = sheet.account.decided.get(("", "date order"))
    if shown in fitting:
        return shown
    if len(fitting) == 1:
        sheet.account.decided["", "date order"] = fitting[0]
        sheet.account.note(f"The dates fit only the order {fitting[0]}.")
    elif not fitting or any(np.any((days[x] != days[fitting[0]])[possible]) for x in fitting):
        example = labels.texts.filter(unsure).filter(possible)[0].as_py()
        choices = " or ".join(f'"{order}"' for order in fitting or days)
        fault = "are ambiguous" if fitting else "do not all have the same order"
        remedy = f"Set date_order = {choices} in the mapping, or write them as 2024-03-09."
        sheet.refuse_column(name, f'dates such as "{example}" {fault}', remedy)
    return fitting[0] if fitting else "dmy"


def _in_zone(sheet: Sheet, name: str, seconds: np.ndarray) -> Times:
    """Wall-clock times as UTC, if the mapping declares their zone."""
    zone = sheet.rules.time_zone
    if zone is None:
        return Times(seconds, "no zone")
    whole = np.floor(seconds)
    local = pd.DatetimeIndex(whole.astype("M8[s]"))
    utc = local.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    sheet.rows.refuse(
        utc.isna() & local.notna(),
        name,
        f"that time is skipped or repeated when the clocks change in {zone}",
        "Correct it, or add its offset, as in 2024-11-03 01:30-04:00.",
    )
    return Times(np.where(utc.isna(), np.nan, utc.asi8 + (seconds - whole)), "zoned")
