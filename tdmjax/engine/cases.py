"""Which levels each case fits and forecasts. Nothing here depends on the model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.occasions import NO_OCCASION, number_occasions
from tdmjax.engine.options import CaseOptions
from tdmjax.pk.events import Events, Records, expand, infusion_hours
from tdmjax.runs import Index, latest, run_starts, spread
from tdmjax.schemes import SCHEMES

_ROUNDING = 1e-9


@dataclass(frozen=True)
class LevelTable:
    """Every level of a cohort that a case can use, in order.

    Attributes
    ----------
    period : its occasion, counted from 0 within the course.
    dose : the event of the dose before it, or -1.
    scheme : `peak`, `mid` or `trough`, as a position in `SCHEMES`.
    """

    record: Index
    occasion: Index
    period: Index
    dose: Index
    scheme: Index


@dataclass(frozen=True)
class Cases:
    """Cases as ranges of `levels`.

    A course's levels begin at `first`. Those of the fitted occasion run from `recent` to `cut`,
    and those to be forecast from `cut` to `end`.
    """

    cohort: Cohort
    options: CaseOptions
    records: Records
    events: Events
    levels: LevelTable
    course: Index
    first: Index
    recent: Index
    cut: Index
    end: Index

    def __len__(self) -> int:
        return len(self.course)

    @cached_property
    def course_record(self) -> Index:
        """The first record of each case's course."""
        return np.flatnonzero(run_starts(self.records.course))[self.course]

    @cached_property
    def cutoff_record(self) -> Index:
        """The record of the last level that may be fitted."""
        return self._record_before(self.cut)

    @cached_property
    def last_record(self) -> Index:
        """The last record whose covariates the forecast may use."""
        frozen = self.options.covariates == "frozen"
        return self.cutoff_record if frozen else self._record_before(self.end)

    def _record_before(self, level: Index) -> Index:
        return np.where(level > self.first, self.level_record(level - 1), self.course_record)

    def level_record(self, level: Index) -> Index:
        """The record of each level. An index out of range gives some record, not an error."""
        return self._padded_records.take(level, mode="clip")

    @cached_property
    def _padded_records(self) -> Index:
        return np.append(self.levels.record, 0)

    @cached_property
    def targets(self) -> tuple[Index, Index]:
        """For every level to be forecast: its case, and its row of `levels`."""
        case, position = spread(self.end - self.cut)
        return case, self.cut[case] + position

    @cached_property
    def fitted_levels(self) -> tuple[Index, Index]:
        """The same for the levels of every case's fitted occasion."""
        case, position = spread(self.cut - self.recent)
        return case, self.recent[case] + position

    @cached_property
    def first_target(self) -> Index:
        """Where each case's levels begin among `targets`."""
        counts = self.end - self.cut
        return np.cumsum(counts) - counts

    def oldest(self, all_levels: bool = False) -> Index:
        """The first level that each fit may use."""
        return self.first if all_levels or self.options.history == "all" else self.recent

    def has(self, scheme: str) -> np.ndarray:
        """Whether each case has a level of this scheme to fit."""
        if scheme == "all":
            return np.ones(len(self), bool)
        seen = np.append(0, np.cumsum(self.levels.scheme == SCHEMES.index(scheme)))
        return seen[self.cut] > seen[self.oldest()]


def forecast_cases(cohort: Cohort, options: CaseOptions) -> Cases:
    """A case for each occasion that has another after it. Levels before any dose are left out."""
    records, events, levels = _tabulate(cohort, options, keep_undosed=False)
    course = records.course[levels.record]
    opens_course = run_starts(course)
    bounds = np.append(np.flatnonzero(opens_course | run_starts(levels.period)), len(course))
    followed = np.flatnonzero(~np.append(opens_course, True)[bounds[1:]])
    recent, cut, end = bounds[followed], bounds[followed + 1], bounds[followed + 2]
    first = latest(opens_course)[recent]
    return Cases(cohort, options, records, events, levels, course[recent], first, recent, cut, end)


def whole_courses(cohort: Cohort, options: CaseOptions) -> Cases:
    """A case for each course, which fits all of its levels and forecasts none."""
    records, events, levels = _tabulate(cohort, options, keep_undosed=True)
    course = np.arange(len(cohort.courses))
    bounds = np.searchsorted(records.course[levels.record], np.append(course, len(course)))
    first, end = bounds[:-1], bounds[1:]
    return Cases(cohort, options, records, events, levels, course, first, first, end, end)


def _tabulate(
    cohort: Cohort, options: CaseOptions, keep_undosed: bool
) -> tuple[Records, Events, LevelTable]:
    records = Records(*(cohort.events[name].to_numpy() for name in Records._fields))
    events = expand(records)
    record = np.flatnonzero(records.evid == 0)
    occasion = number_occasions(cohort, options.occasion_hours)
    if not keep_undosed:
        record, occasion = record[occasion != NO_OCCASION], occasion[occasion != NO_OCCASION]
    opens_course = run_starts(records.course[record])
    count = np.cumsum(opens_course | run_starts(occasion))
    dose, scheme = _place_in_interval(records, events, events.of_record[record], options)
    return (
        records,
        events,
        LevelTable(record, occasion, count - count[latest(opens_course)], dose, scheme),
    )


def _place_in_interval(
    records: Records, events: Events, level: Index, options: CaseOptions
) -> tuple[Index, Index]:
    """The dose before each level, and whether that makes it a peak, a mid or a trough."""
    doses = np.concatenate([[-1], np.flatnonzero(events.is_dose), [-1]])
    position = np.searchsorted(doses[1:-1], level)
    clock, course, duration = events.clock, records.course[events.record], infusion_hours(records)

    def in_course(dose: Index) -> np.ndarray:
        return (dose >= 0) & (course[dose] == course[level])

    # A level drawn as an infusion starts holds none of it, so it belongs to the dose before.
    dose = doses[position]
    starting = (clock[dose] == clock[level]) & (duration[events.source[dose]] > 0)
    position -= starting & in_course(dose) & (records.ss[events.source[dose]] == 0)
    dose, following = doses[position], doses[position + 1]
    after = clock[level] - clock[dose] - duration[events.source[dose]]
    earliest, latest_peak = options.peak_window
    peak = in_course(dose) & (after >= earliest - _ROUNDING) & (after <= latest_peak + _ROUNDING)
    due = np.where(in_course(following), clock[following], np.inf)
    # A steady state says when the next dose is due, even where none is recorded.
    repeat = clock[dose] + np.where(records.ss > 0, records.ii, 0.0)[events.source[dose]]
    repeats = in_course(dose) & (repeat > clock[dose]) & (repeat >= clock[level] - _ROUNDING)
    due = np.where(repeats, np.minimum(due, repeat), due)
    trough = due - clock[level] <= options.trough_window + _ROUNDING
    codes = [SCHEMES.index(name) for name in ("peak", "trough", "mid")]
    return np.where(in_course(dose), dose, -1), np.select([peak, trough], codes[:2], codes[2])
