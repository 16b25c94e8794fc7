"""A column of times: elapsed hours, clock times, dates or timestamps."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.runs import any_by
from tdmjax.tables import dates
from tdmjax.tables.cells import Labels, as_labels, is_among, is_text, written_numbers
from tdmjax.tables.headings import plain_name
from tdmjax.tables.sheet import Sheet
from tdmjax.tables.source import TOP_ROWS
from tdmjax.units import HOURS

# Programs give a bare time of day their own first date: about 1900, or one of these.
_YEAR_1905, *_FIRST_DAYS = np.array(["1905", "1960", "1970"], "M8[s]").astype(float)
NO_COLON = (
    "the numbers look like clock times with no colon",
    "Write 0830 as 08:30 or, if they are elapsed hours, as 830 and remove the date column.",
)
_HOUR = 3600.0
_RESETS = (3, 4)
_DATE_HEADING = r"(^|_)DATE|(?<!UP)DATE(_|$)|DATUM|(^|_)DAY$"


class Times(NamedTuple):
    """Hours if `kind` is "elapsed". Otherwise seconds, which subtract exactly."""

    values: np.ndarray
    kind: Literal["elapsed", "no year", "no zone", "zoned"]


def read_times(sheet: Sheet, name: str = "TIME", bare_date: float | None = None) -> Times:
    """`bare_date` is the second of its day that a date with no time means; None refuses it."""
    column = sheet.table[name]
    if pa.types.is_timestamp(column.type):
        return _typed_stamps(sheet, name, column, bare_date)
    if pa.types.is_duration(column.type):
        return _clock_times(sheet, name, dates.stored_seconds(column), is_elapsed=True)
    if (numbers := sheet.plain_numbers(name)) is not None:
        return _numbers(sheet, name, sheet.converted(name, numbers, HOURS))
    if (stamps := _iso_stamps(column)) is not None:
        return _typed_stamps(sheet, name, stamps, bare_date)
    labels = sheet.labels(name)
    clock = dates.clock_seconds(labels.texts)
    numbers = written_numbers(labels.texts, sheet.decimal)
    timed = ~np.isnan(
        np.fmax.reduce([clock, numbers, dates.spelled_hours(labels.texts, sheet.decimal)])
    )
    if timed.sum() * 2 < np.sum(~is_among(labels.texts, [""])):
        return _written_stamps(sheet, name, labels, bare_date)
    hours, clock = dates.written_hours(sheet, name, labels, 1.0), labels.spread(clock)
    if np.isnan(clock).all():
        return _numbers(sheet, name, hours)
    if dates.date_column(sheet, name):
        fractions = np.isnan(clock) & (hours > 0) & (hours < 1)
        fault = "{} among clock times may be a spreadsheet's fraction of a day"
        sheet.rows.refuse(fractions, name, fault, "Format it as h:mm.", hours)
    return _clock_times(sheet, name, np.where(np.isnan(clock), hours * 3600, clock))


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


def _numbers(sheet: Sheet, name: str, hours: np.ndarray) -> Times:
    """Elapsed hours or, beside a date column, hours from that day's midnight as in NONMEM."""
    if date := dates.date_column(sheet, name):
        days = dates.read_days(sheet, date)
        unit = sheet.decide(
            f"{name} beside dates", lambda: unit_beside_dates(sheet, name, date, days)
        )
        if unit != dates.DAY:
            refuse_dotted_clock(sheet, name)
        if unit:
            seconds = np.round(hours * dates.DAY) if unit == dates.DAY else hours * unit
            return _on_dates(sheet, name, date, days, seconds)
        sheet.account.not_used(f"{sheet.layout.source.name}: {sheet.layout.heading(date)}")
    else:
        refuse_undated_hours(sheet, name)
    _refuse_spreadsheet_dates(sheet, name, hours)
    if (
        is_text((top := sheet.table[name][:TOP_ROWS]).type)
        and as_labels(top).matching(r"^0\d{3}$").any()
    ):
        sheet.refuse_column(name, *NO_COLON)
    return Times(hours, "elapsed")


def _refuse_spreadsheet_dates(sheet: Sheet, name: str, hours: np.ndarray) -> None:
    first, last = dates.SERIAL_DATES

    def all_in_range() -> bool:
        parts = (dates.read_hours(part, name, 1.0) for part in sheet.throughout([name]))
        return not any(np.any((x <= first) | (x >= last)) for x in parts)

    suspect = np.any(hours[:1] > first) and not sheet.layout.unit(name)
    if suspect and sheet.decide(f"{name} holds serials", all_in_range):
        remedy = (
            f'Format them as dates and times or, if they are hours, say so: [units] {name} = "h".'
        )
        sheet.refuse_column(name, "the numbers look like a spreadsheet's dates", remedy)


def _clock_times(sheet: Sheet, name: str, seconds: np.ndarray, is_elapsed: bool = False) -> Times:
    if date := dates.date_column(sheet, name):
        return _on_dates(sheet, name, date, dates.read_days(sheet, date), seconds)
    if not is_elapsed:
        refuse_undated_clock(sheet, name, seconds)
    return Times(seconds / 3600, "elapsed")


def _on_dates(sheet: Sheet, name: str, date: str, days: dates.Days, seconds: np.ndarray) -> Times:
    hours = seconds / 3600
    remedy = (
        "Give the time on that row's date or, if these are elapsed hours, set "
        f'ignore = ["{sheet.layout.heading(date)}"] in the mapping.'
    )
    outside = (hours < 0) | running_on(sheet, hours, days)
    sheet.rows.refuse(outside, name, "{} h is not a time of day", remedy, hours)
    undated = sheet.labels(date).among([""]) & ~np.isnan(seconds)
    sheet.rows.refuse(undated, name, f"its {date} is empty", "Give the date.")
    if not days.has_year[~np.isnan(days.seconds)].all():
        return Times(days.seconds + seconds, "no year")
    return _in_zone(sheet, name, days.seconds + seconds)


def _typed_stamps(
    sheet: Sheet, name: str, column: pa.ChunkedArray, bare_date: float | None
) -> Times:
    local = dates.stored_seconds(pc.local_timestamp(column) if column.type.tz else column)
    if not np.any(local % dates.DAY > 0) and _are_dates(sheet, name):
        days = sheet.labels(name)
        days = days.renamed(pc.utf8_slice_codeunits(days.texts, 0, len("2024-03-09")))
        return _written_stamps(sheet, name, days, bare_date)
    offset = local - dates.stored_seconds(column) if column.type.tz else None
    return _stamps(sheet, name, local, offset)


def _are_dates(sheet: Sheet, name: str) -> bool:
    """Whether midnights are dates with no time, which pandas cannot store in any other way."""

    def check() -> bool:
        parts = (part.labels(name) for part in sheet.throughout([name]))
        if name != "TIME" or not all(
            x.matching(r"^$|[t ]00:00(:00[.0]*)?($|[z+-])").all() for x in parts
        ):
            return False
        if re.search("DATE(?!_?TIME)", plain_name(sheet.layout.heading(name))):
            return True
        remedy = "If these are only dates, add their times or, for covariates, store them as dates."
        sheet.rows.flag(np.array([0]), "every time in the table is midnight", remedy)
        return False

    return len(sheet) > 0 and sheet.decide(f"{name} holds dates", check)


def _written_stamps(sheet: Sheet, name: str, labels: Labels, bare_date: float | None) -> Times:
    stamps = dates.parse_stamps(labels.texts)
    is_bare = labels.spread(stamps.is_bare_date)
    seconds = dates.calendar_days(sheet, name, labels, stamps)
    seconds += np.where(is_bare, bare_date or 0, labels.spread(stamps.clock))
    remedy = "Write it as 2024-03-09 08:00."
    sheet.rows.refuse(labels.spread(stamps.has_no_year), name, "{} has no year", remedy, labels)
    if bare_date is None:
        sheet.rows.refuse(is_bare, name, "{} has no time of day", remedy, labels)
    elif bare_date:
        sheet.rows.count(is_bare, "date with no time, taken as known from the end of that day")
    wrong = np.isnan(seconds) & ~labels.among([""])
    sheet.rows.refuse(wrong, name, "{} is not a time", remedy, labels)
    offset = labels.spread(stamps.offset)
    return _stamps(sheet, name, seconds, None if np.isnan(offset).all() else offset)


def _stamps(sheet: Sheet, name: str, local: np.ndarray, offset: np.ndarray | None) -> Times:
    """`local` is the time on the wall, and `offset` its lead on UTC where the row gives one."""
    date = dates.date_column(sheet, name)
    if name != "BIRTH" and _are_times_of_day(local, date):
        day_zero = sheet.decide(
            f"day zero of {name}", lambda: np.nanmin(local) // dates.DAY * dates.DAY
        )
        return _clock_times(sheet, name, np.round(local - day_zero))
    if date and name == "TIME":
        _refuse_other_dates(sheet, date, local)
    if offset is None:
        return _in_zone(sheet, name, local)
    has_zone = ~np.isnan(offset)
    rest = _in_zone(sheet, name, np.where(has_zone, np.nan, local))
    if rest.kind == "no zone":
        remedy = "Add its offset, or set time_zone in the mapping."
        fault = "it has no time zone, though other rows have"
        sheet.rows.refuse(~np.isnan(rest.values), name, fault, remedy)
    return Times(np.where(has_zone, local - offset, rest.values), "zoned")


def _are_times_of_day(local: np.ndarray, date: str | None) -> bool:
    """Whether the stamps' own date is only the one that a program gives to a bare time."""
    first, last = (extreme.reduce(local, initial=np.nan) for extreme in (np.fmin, np.fmax))
    on_a_first_day = any(day <= first and last <= day + dates.DAY for day in _FIRST_DAYS)
    return last < _YEAR_1905 or (on_a_first_day and date is not None)


def _refuse_other_dates(sheet: Sheet, date: str, local: np.ndarray) -> None:
    """A timestamp needs no date column, but must not contradict one."""
    days, heading = dates.read_days(sheet, date), sheet.layout.heading(date)
    # Day numbers have no origin, so they can only keep step with the timestamps of their ID.
    lead = pd.Series(local // dates.DAY * dates.DAY - days.seconds)
    out_of_step = lead > lead.groupby(sheet.rows.course).transform("min")
    elsewhere = (local < days.seconds) | (local > days.seconds + dates.DAY)
    sheet.rows.refuse(
        np.where(days.has_year, elsewhere, out_of_step),
        "TIME",
        f"its date is not the one in {heading}",
        f'Keep only the time of day in TIME, or set ignore = ["{heading}"] in the mapping.',
    )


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


class _Signs(NamedTuple):
    """Counts that tell what the numbers beside dates are. Those of a table's parts add up."""

    rows: int
    running_on: int
    over_one: int
    in_hundreds: int
    fractional: int
    unlike_hhmm: int
    courses_with_several_dates: int
    courses_that_restart: int
    of_which_never_zero: int


def unit_beside_dates(sheet: Sheet, name: str, date: str, days: dates.Days) -> float:
    """The seconds in one unit of the numbers beside the dates, or 0 if they are elapsed hours."""
    parts = sheet.throughout([name, date])
    counts = [
        _signs(part, dates.read_hours(part, name, 1.0), dates.read_days(part, date))
        for part in parts
    ]
    signs = _Signs(*np.sum(counts, axis=0))
    may_be_elapsed = date == "DATE" and "=" not in sheet.layout.heading(date)  # as in DATE=DROP
    if not days.has_year.any():
        runs_on = may_be_elapsed and signs.running_on and not signs.courses_that_restart
        return 0 if runs_on else _HOUR
    if not signs.unlike_hhmm and 2 * signs.in_hundreds > signs.rows:
        sheet.refuse_column(name, *NO_COLON)
        return 0
    if signs.fractional and not signs.over_one and not sheet.layout.unit(name):
        if days.is_serial.any():
            return dates.DAY
        remedy = f'Format them as h:mm or, if they are hours, say so: [units] {name} = "h".'
        sheet.refuse_column(name, "the numbers look like a spreadsheet's times of day", remedy)
        return 0
    return 0 if may_be_elapsed and _are_elapsed(sheet, name, signs) else _HOUR


def _are_elapsed(sheet: Sheet, name: str, signs: _Signs) -> bool:
    """Other programs than NONMEM keep a DATE beside elapsed hours."""
    if 2 * signs.of_which_never_zero > signs.courses_with_several_dates:
        return False
    has_all_records = "AMT" in sheet and "DV" in sheet
    if has_all_records and not signs.courses_with_several_dates:
        return True
    if signs.running_on and not signs.courses_that_restart:
        return True
    if not sheet.rules.date_order:
        sheet.refuse_column(
            name,
            "it could be elapsed hours, or the hour of the day in DATE",
            f'In the mapping, set ignore = ["{sheet.layout.heading("DATE")}"] for the first, or a '
            "date_order for the second.",
        )
    return False


def _signs(sheet: Sheet, hours: np.ndarray, days: dates.Days) -> _Signs:
    """A course's hours restart if no one starting time puts each of its rows on its own date.

    Elapsed hours do so too after a reset, but then they have been 0.
    """
    course, midnight = sheet.rows.course, days.seconds / 3600
    start = pd.Series(midnight - hours).groupby(course)
    by_course = pd.Series(midnight).groupby(course)
    several = by_course.max() > by_course.min()
    restarts = several & (start.max() - start.min() >= 24)
    return _Signs(
        rows=_count(~np.isnan(hours)),
        running_on=_count(running_on(sheet, hours, days)),
        over_one=_count(hours > 1),
        in_hundreds=_count(hours >= 100),
        fractional=_count(hours % 1 > 0),
        unlike_hhmm=_count((hours % 1 > 0) | (hours > 2400) | (hours % 100 >= 60)),
        courses_with_several_dates=_count(several),
        courses_that_restart=_count(restarts),
        of_which_never_zero=_count(restarts & (pd.Series(hours).groupby(course).min() > 0)),
    )


def _count(which: np.ndarray) -> int:
    return int(np.count_nonzero(which))


def running_on(sheet: Sheet, hours: np.ndarray, days: dates.Days) -> np.ndarray:
    """The rows that look like elapsed hours, as 24.5 for half past midnight does not.

    They are beyond the next day, or beyond 24 on a later date of a course that begins at 0.
    """
    if not np.any(hours > 24):
        return np.zeros(len(hours), bool)
    first = pd.DataFrame({"hours": hours, "day": days.seconds}).groupby(sheet.rows.course)
    lowest = first.transform("min")
    is_later = (lowest["hours"] <= 0) & (days.seconds > lowest["day"])
    return (hours > 48) | ((hours > 24) & is_later.to_numpy())


def refuse_dotted_clock(sheet: Sheet, name: str) -> None:
    """09.45 may be a quarter to ten. Decimal hours pass .59, or keep to quarters with no lead 0."""

    def is_dotted() -> bool:
        parts = [part.labels(name) for part in sheet.throughout([name])]
        fits = all(x.matching(r"^(([01]\d|2[0-4]|[1-9])[.,][0-5]\d)?$").all() for x in parts)
        quarters = r"^(([1-9]?\d[.,](25|50))|\d+[.,]00)?$"
        return fits and not all(x.matching(quarters).all() for x in parts)

    is_in_doubt = is_text(sheet.table[name].type) and not sheet.layout.unit(name)
    if is_in_doubt and sheet.decide(f"{name} is a dotted clock", is_dotted):
        remedy = f'Write 09.45 as 09:45 or, if they are hours, say so: [units] {name} = "h".'
        sheet.refuse_column(name, "the numbers look like clock times with a point", remedy)


def refuse_undated_hours(sheet: Sheet, name: str) -> None:
    """Hours that keep within a day and never start from 0, while an unread date moves on."""
    if name != "TIME" or "AMT" not in sheet or not (heading := _unread_date(sheet)):
        return
    date = sheet.layout.ours(heading) or ""

    def are_of_the_day() -> bool:
        suspects: list[bool] = []
        for part in sheet.throughout([name, date]):
            hours = pd.Series(dates.read_hours(part, name, 1.0)).groupby(part.rows.course)
            distinct = pd.Series(part.texts(date).categorical()).groupby(part.rows.course).nunique()
            # The levels of a hospital extract have their dates in another table.
            moves_on = distinct > (1 if "DV" in sheet else 0)
            suspects += list(((hours.min() > 0) & (hours.max() <= 24))[moves_on])
        return 2 * sum(suspects) > len(suspects)

    if sheet.decide(f"{name} holds hours of the day", are_of_the_day):
        _refuse_unread_date(sheet, name, heading)


def _refuse_unread_date(sheet: Sheet, name: str, heading: str) -> None:
    remedy = f'In the mapping, set columns = {{ DATE = "{heading}" }} or ignore = ["{heading}"].'
    sheet.refuse_column(name, f'these are times of day, and "{heading}" may be their date', remedy)


def refuse_undated_clock(sheet: Sheet, name: str, seconds: np.ndarray) -> None:
    """Times of day that have no date would shuffle the days together."""
    course, courses = sheet.rows.course, len(sheet.rows.ids)
    within_a_day = ~any_by(course, seconds > dates.DAY, courses)[course]
    order = np.argsort(course, kind="stable")
    back = order[1:][(np.diff(seconds[order]) < 0) & (np.diff(course[order]) == 0)]
    if len(back) and "EVID" in sheet:
        back = back[~np.isin(sheet.numbers("EVID")[back], _RESETS)]
    if (heading := _unread_date(sheet)) and np.any(
        within_a_day & ~any_by(course, seconds == 0, courses)[course]
    ):
        _refuse_unread_date(sheet, name, heading)
        return
    remedy = "Add a DATE column, or count the hours on past 24:00."
    fault = "the clock time goes back and there is no date"
    sheet.rows.refuse(back[within_a_day[back]], name, fault, remedy)


def _unread_date(sheet: Sheet) -> str | None:
    ignored = {plain_name(heading) for heading in sheet.rules.ignore}
    for heading in sheet.layout.source.header:
        name = plain_name(heading)
        if re.search(_DATE_HEADING, name) and "BIRTH" not in name and name not in ignored:
            return heading
    return None
