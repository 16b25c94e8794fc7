"""Grouping a course's levels into occasions."""

import numpy as np
import pandas as pd

from tdmjax.cohort.cohort import Cohort
from tdmjax.runs import latest, run_starts

NO_OCCASION = -1
# Differences of decimal times carry rounding error: 16.1 - 4.1 is more than 12.
ROUNDING_HOURS = 1e-9


def number_occasions(cohort: Cohort, occasion_hours: float) -> np.ndarray:
    """The occasion of each level (evid 0), in the order of `cohort.events`.

    It is the OCC given, which reading has checked. Otherwise occasions count from 1, and a level
    starts a new one if it is more than `occasion_hours` after the current one's first, or if
    time has restarted. With 0 hours each level is its own. A level before any dose has
    `NO_OCCASION`, which no given OCC can equal.
    """
    events = cohort.events
    levels = np.flatnonzero(events["evid"].to_numpy() == 0)
    dosed = last_doses(cohort) >= 0
    course, time, clock, given = (
        events[name].to_numpy()[levels[dosed]] for name in ("course", "time", "clock", "occ")
    )
    first = run_starts(course)
    opens = np.cumsum(_opens_occasion(first, clock, clock - time, occasion_hours))
    occasions = np.full(len(levels), NO_OCCASION)
    occasions[dosed] = np.where(np.isnan(given), opens - opens[latest(first)] + 1, given)
    return occasions


def course_counts(cohort: Cohort, occasion_hours: float) -> pd.DataFrame:
    """For each course: `doses`, `levels`, `occasions`, and `first_levels` of the first occasion.

    Implied doses count; levels before any dose do not.
    """
    course, evid, addl = (cohort.events[name].to_numpy() for name in ("course", "evid", "addl"))
    occasion = number_occasions(cohort, occasion_hours)
    owner, occasion = course[evid == 0][occasion != NO_OCCASION], occasion[occasion != NO_OCCASION]
    first, courses = run_starts(owner), len(cohort.courses)
    counts = {
        "doses": np.bincount(course, addl + np.isin(evid, (1, 4)), courses).astype(int),
        "levels": np.bincount(owner, minlength=courses),
        "occasions": np.bincount(owner[first | run_starts(occasion)], minlength=courses),
        "first_levels": np.bincount(owner[occasion == occasion[latest(first)]], minlength=courses),
    }
    return pd.DataFrame(counts)


def last_doses(cohort: Cohort) -> np.ndarray:
    """For each level, the row of the last dose record before it.

    It is -1 if no drug has gone in since the course began or was last reset, which includes a
    level at the very instant at which the first infusion starts.
    """
    course, evid, clock, rate, dur, ss = (
        cohort.events[name].to_numpy() for name in ("course", "evid", "clock", "rate", "dur", "ss")
    )
    others = np.flatnonzero((evid != 1) & (evid != 4))
    # The last dose before each other record is the row before its unbroken run of them.
    dose = others[latest(run_starts(others - np.arange(len(others))))] - 1
    empties = np.flatnonzero(run_starts(course) | (evid >= 3))
    emptied = empties[np.searchsorted(empties, others, side="right") - 1]
    dry = dose < emptied
    instant = np.flatnonzero(~dry & (clock[others] == clock[dose]))
    start = dose[instant]
    before = np.searchsorted(others, start) - 1
    is_first = (start == emptied[instant]) | ((others[before] == start - 1) & dry[before])
    dry[instant] = is_first & (rate[start] + dur[start] > 0) & (ss[start] == 0)
    return np.where(dry, -1, dose)[evid[others] == 0]


def _opens_occasion(
    first: np.ndarray, clock: np.ndarray, origin: np.ndarray, hours: float
) -> np.ndarray:
    """Which levels open an occasion. All courses step through their levels together."""
    if hours == 0:
        return np.ones(len(clock), bool)
    opens = first | (np.diff(origin, prepend=0) > 1e3 * ROUNDING_HOURS)
    continues = np.append(~opens, False)
    level = np.flatnonzero(opens)
    opened = clock[level]
    while (going := continues[level + 1]).any():
        level, opened = level[going] + 1, opened[going]
        opens[level] = clock[level] - opened > hours + ROUNDING_HOURS
        opened = np.where(opens[level], clock[level], opened)
    return opens
