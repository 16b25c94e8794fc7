"""Which levels each case fits and forecasts. Nothing here depends on the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.occasions import NO_OCCASION, number_occasions
from tdmjax.engine.outputs import is_chosen
from tdmjax.engine.timing import time_levels
from tdmjax.model.population import PopulationModel
from tdmjax.pk.events import Events, Records, expand, with_closing_samples
from tdmjax.runs import Index, carried_forward, earliest, latest, run_starts, spread
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import OTHER, SCHEMES

# Hours from the last record of an open course to its target.
_MOMENT = 1e-3
_NEW_OCCASION = NO_OCCASION - 1


@dataclass(frozen=True)
class LevelTable:
    """Every level of a cohort that a case can use, in order.

    Attributes
    ----------
    value, cens : mg/L, or NaN for a sample that is not measured; and its censoring.
    occasion_index : its occasion, counted from 0 within the course.
    The fields after it are those of `Timing`.
    """

    event: Index
    course: Index
    value: np.ndarray
    cens: np.ndarray
    occasion: Index
    occasion_index: Index
    dose: Index
    interval: np.ndarray
    repeated: np.ndarray
    next_dose: Index
    scheme: Index

    @property
    def dosed(self) -> np.ndarray:
        """Whether any drug had been given. No other level is fitted or forecast."""
        return self.occasion != NO_OCCASION


@dataclass(frozen=True)
class Cases:
    """Cases as ranges of `levels`.

    A course's levels begin at `first`. Those of the fitted occasion run from `recent` to `cut`,
    and those to be forecast from `cut` to `end`. With `fits_undosed`, a level needs no dose.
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
    fits_undosed: bool = False

    def under(self, model: PopulationModel) -> "Cases":
        """With the rules that this model sets, unless the options have set them."""
        options = timed_for([model], self.options)
        fits_undosed = model.follows_nonmem or model.has_baseline
        if (options, fits_undosed) == (self.options, self.fits_undosed):
            return self
        return replace(self, options=options, fits_undosed=fits_undosed)

    def __len__(self) -> int:
        return len(self.course)

    @cached_property
    def is_fittable(self) -> np.ndarray:
        """Whether each level is one that a fit may be given."""
        kept = (self.levels.cens == 0) | (self.options.censored != "drop")
        return (self.levels.dosed | self.fits_undosed) & ~np.isnan(self.levels.value) & kept

    @cached_property
    def is_of_output(self) -> np.ndarray:
        """Whether each level is of the quantity that is forecast and described."""
        return is_chosen(self.cohort, self.options)[self.events.record[self.levels.event]]

    @cached_property
    def is_inert(self) -> np.ndarray:
        """Whether each event is a row that is no dose, level or reset, and changes no covariate."""
        opens = run_starts(self.records.course)
        closes = np.append(opens[1:], True)
        rows = np.flatnonzero((self.records.evid == OTHER) & ~opens & ~closes)
        for _, column in self.cohort.covariates.select_dtypes("number").items():
            if not len(rows):
                break
            values = column.to_numpy()
            same = values[rows] == carried_forward(values, opens)[rows - 1]
            if self.options.covariate_timing == "next":
                same &= values[rows] == values[earliest(~np.isnan(values) | closes)[rows + 1]]
            rows = rows[same | np.isnan(values[rows])]
        inert = np.zeros(len(self.events.clock), bool)
        inert[self.events.of_record[rows]] = True
        return inert

    @cached_property
    def first_event(self) -> Index:
        """The first event of each case's course."""
        return np.flatnonzero(self.events.opens_course)[self.course]

    @cached_property
    def cutoff_event(self) -> Index:
        """The event of the last level that may be fitted."""
        return self._event_before(self.cut)

    @cached_property
    def last_event(self) -> Index:
        """The last event whose covariates the forecast may use."""
        frozen = self.options.covariates == "frozen"
        return self.cutoff_event if frozen else self._event_before(self.end)

    def _event_before(self, level: Index) -> Index:
        """That of the level before. With no level to fit, nothing of the course is too late."""
        dosed = np.append(0, np.cumsum(self.levels.dosed))
        last = np.flatnonzero(self.events.closes_course)[self.course]
        fits = (level > self.first) & ((dosed[level] > dosed[self.first]) | (self.end > self.cut))
        return np.where(fits, np.append(self.levels.event, 0)[level - 1], last)

    def column_at(self, name: str, event: Index) -> np.ndarray:
        """A column of the cohort's events, such as `time` or `row`, at these events' records."""
        return self.cohort.events[name].to_numpy()[self.events.record[event]]

    @cached_property
    def targets(self) -> tuple[Index, Index]:
        """For every level to be forecast: its case, and its row of `levels`."""
        case, position = spread(self.end - self.cut)
        return case, self.cut[case] + position

    @cached_property
    def fitted_levels(self) -> tuple[Index, Index]:
        """For every level of a fitted occasion: its case, and its row of `levels`."""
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


def timed_for(models: Sequence[PopulationModel], options: CaseOptions) -> CaseOptions:
    """With NONMEM's covariate timing, if all these take records as it does and none was asked."""
    if "covariate_timing" in options.model_fields_set or any(
        x.counts_implied_doses for x in models
    ):
        return options
    return options.model_copy(update={"covariate_timing": "next"})


def forecast_cases(cohort: Cohort, options: CaseOptions) -> Cases:
    """A case for each occasion that has another after it. Levels before any dose are left out."""
    records, events, levels = _tabulate(cohort, options, keep_undosed=False)
    course = levels.course
    opens_course = run_starts(course)
    bounds = np.append(
        np.flatnonzero(opens_course | run_starts(levels.occasion_index)), len(course)
    )
    followed = np.flatnonzero(~np.append(opens_course, True)[bounds[1:]])
    recent, cut, end = bounds[followed], bounds[followed + 1], bounds[followed + 2]
    first = latest(opens_course)[recent]
    return Cases(cohort, options, records, events, levels, course[recent], first, recent, cut, end)


def whole_courses(cohort: Cohort, options: CaseOptions) -> Cases:
    """A case for each course, which fits all of its levels and forecasts none."""
    return _by_course(cohort, options, ())


def open_courses(cohort: Cohort, options: CaseOptions) -> Cases:
    """A case for each course, whose cut-off is its last record and whose target is a moment later.

    Both are unmeasured samples on a new occasion. The steps between them hold the doses that are
    still under way.
    """
    cases = _by_course(cohort, options, (0.0, _MOMENT))
    return replace(cases, cut=cases.end - 1)


def _by_course(cohort: Cohort, options: CaseOptions, closing: Sequence[float]) -> Cases:
    records, events, levels = _tabulate(cohort, options, True, closing)
    course = np.arange(len(cohort.courses))
    bounds = np.searchsorted(levels.course, np.append(course, len(course)))
    first, end = bounds[:-1], bounds[1:]
    return Cases(cohort, options, records, events, levels, course, first, first, end, end)


def _tabulate(
    cohort: Cohort, options: CaseOptions, keep_undosed: bool, closing: Sequence[float] = ()
) -> tuple[Records, Events, LevelTable]:
    records = Records(*(cohort.events[name].to_numpy() for name in Records._fields))
    events = with_closing_samples(expand(records), closing) if closing else expand(records)
    event = np.flatnonzero(events.is_level)
    written = events.is_written[event]
    occasion = np.full(len(event), _NEW_OCCASION)
    occasion[written] = number_occasions(cohort, options.occasion_hours)
    if not keep_undosed:
        event, written, occasion = (x[occasion != NO_OCCASION] for x in (event, written, occasion))
    course, value, cens = (
        cohort.events[name].to_numpy()[events.record[event]] for name in ("course", "dv", "cens")
    )
    opens_course = run_starts(course)
    count = np.cumsum(opens_course | run_starts(occasion))
    measured = np.where(written, value, np.nan), cens * written
    occasions = occasion, count - count[latest(opens_course)]
    timing = time_levels(records, events, event, options)
    return records, events, LevelTable(event, course, *measured, *occasions, *timing)
