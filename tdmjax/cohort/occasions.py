"""A course's occasions and counts, and the inclusion criteria that it meets or fails as a whole."""

import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdmjax.cohort.cohort import Cohort
from tdmjax.errors import InputError
from tdmjax.runs import Index, any_by, latest, run_starts
from tdmjax.vocabulary import DOSE, LEVEL, RESET, RESET_AND_DOSE, ROUNDING_HOURS

NO_OCCASION = -1
_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_COUNTS = ("DOSES", "LEVELS", "OCCASIONS", "FIRST_LEVELS")


def number_occasions(cohort: Cohort, occasion_hours: float) -> np.ndarray:
    """The occasion of each level (evid 0), in the order of `cohort.events`.

    It is the OCC given, which reading has checked. Otherwise occasions count from 1, and a level
    starts a new one if it is more than `occasion_hours` after the current one's first, or if
    time has restarted. With 0 hours each level is its own. A level before any dose has
    `NO_OCCASION`, which no given OCC can equal.
    """
    events = cohort.events
    levels = np.flatnonzero(events["evid"].to_numpy() == LEVEL)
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
    owner, occasion = (
        course[evid == LEVEL][occasion != NO_OCCASION],
        occasion[occasion != NO_OCCASION],
    )
    first, courses = run_starts(owner), len(cohort.courses)
    counts = {
        "doses": np.bincount(course, addl + np.isin(evid, (1, 4)), courses).astype(int),
        "levels": np.bincount(owner, minlength=courses),
        "occasions": np.bincount(owner[first | run_starts(occasion)], minlength=courses),
        "first_levels": np.bincount(owner[occasion == occasion[latest(first)]], minlength=courses),
    }
    return pd.DataFrame(counts)


def last_doses(cohort: Cohort) -> Index:
    """For each level, the row of the dose record before it, or -1."""
    course, evid, clock, rate, dur, ss = (
        cohort.events[name].to_numpy() for name in ("course", "evid", "clock", "rate", "dur", "ss")
    )
    dose = np.flatnonzero((evid == DOSE) | (evid == RESET_AND_DOSE))
    episode = np.cumsum(run_starts(course) | (evid >= RESET), dtype=np.int32)
    gradual = (rate + dur > 0) & (ss == 0)
    position = dose_before(np.flatnonzero(evid == LEVEL), dose, gradual[dose], clock, episode)
    return np.append(dose, -1)[position]


def dose_before(
    level: Index, dose: Index, gradual: np.ndarray, clock: np.ndarray, episode: Index
) -> Index:
    """For each `level`, the position in `dose` of the last dose of its episode before it, or -1.

    Both index `clock` and `episode`. A level drawn as a `gradual` dose starts holds none of it, and
    so belongs to the dose before.
    """
    if not len(dose):
        return np.full(len(level), -1)
    position = np.searchsorted(dose, level) - 1
    position -= gradual[position] & (clock[dose[position]] == clock[level])
    found = (position >= 0) & (episode[dose[np.maximum(position, 0)]] == episode[level])
    return np.where(found, position, -1)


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


class Criterion(NamedTuple):
    """A covariate or a count, a comparison, and a value."""

    name: str
    comparison: str
    value: str

    def __str__(self) -> str:
        return "".join(self)


def parse_criteria(texts: tuple[str, ...]) -> list[Criterion]:
    """Each text is one comparison."""
    pattern = rf"\s*(\w+)\s*({'|'.join(_COMPARISONS)})\s*([^\s<>=].*)"
    parsed = {text: re.fullmatch(pattern, text) for text in texts}
    remedy = "Write one comparison, such as AGE>=0.25."
    if problems := [f'"{text}" cannot be read. {remedy}' for text, x in parsed.items() if not x]:
        raise InputError.listing("include", problems)
    return [Criterion(x[1].upper(), x[2], x[3].strip(" \"'")) for x in parsed.values() if x]


def failures(
    cohort: Cohort, criteria: list[Criterion], occasion_hours: float, unread: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Which courses fail each criterion. A covariate must be recorded, and always meet it."""
    counted = any(criterion.name in _COUNTS for criterion in criteria)
    counts = course_counts(cohort, occasion_hours).rename(columns=str.upper) if counted else {}
    course, courses = cohort.events["course"].to_numpy(), len(cohort.courses)
    failed = {}
    for criterion in criteria:
        if criterion.name in counts:
            failed[f"fails {criterion}"] = ~_meets(counts[criterion.name], criterion)
            continue
        values = _covariate(cohort, criterion, unread)
        known = values.notna().to_numpy()
        fails = any_by(course, known & ~_meets(values, criterion), courses)
        failed[f"has no {criterion.name}"] = ~any_by(course, known, courses)
        failed[f"fails {criterion}"] = fails
    return failed


def _covariate(cohort: Cohort, criterion: Criterion, unread: Sequence[str]) -> pd.Series:
    if criterion.name not in cohort.covariates:
        names = ", ".join([*cohort.covariates, *unread, *_COUNTS])
        raise InputError(
            f"include {criterion}: the cohort has no {criterion.name}. Use one of {names}."
        )
    return cohort.covariates[criterion.name]


def _meets(values: pd.Series, criterion: Criterion) -> np.ndarray:
    compare = _COMPARISONS[criterion.comparison]
    if values.isna().all():
        return np.zeros(len(values), bool)
    if isinstance(values.dtype, pd.CategoricalDtype):
        if compare not in (operator.eq, operator.ne):
            raise InputError(f"include {criterion}: {criterion.name} is text. Use == or !=.")
        meets = compare(values.cat.categories.str.lower(), criterion.value.lower())
        return meets[values.cat.codes]
    try:
        return compare(values.to_numpy(), float(criterion.value))
    except ValueError:
        raise InputError(
            f'include {criterion}: "{criterion.value}" is not a number. Give one comparison in '
            "each criterion, in the covariate's default unit."
        ) from None
