"""Where each level lies in its dosing interval: the dose before it, and peak, mid or trough."""

from typing import NamedTuple

import numpy as np

from tdmjax.cohort.occasions import dose_before
from tdmjax.pk.events import (
    TICKS_PER_HOUR,
    Events,
    Records,
    infusion_hours,
    last_of_episode,
    to_ticks,
)
from tdmjax.runs import Index
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import ROUNDING_HOURS, SCHEMES

# A pause of less than a tenth of an infusion's length is a change of bag, not a dosing interval.
BAG_CHANGE = 1.1
# Rows that start this many hours apart, or less, are parts of one dose.
_SAME_DOSE = 0.5
# A dose that is not given counts as due until this share of the next interval has passed.
_OVERDUE = 0.25
# Intervals that differ by no more than this share are those of one regimen.
_SAME_INTERVAL = 0.15


class Timing(NamedTuple):
    """For each level, with times in hours.

    Attributes
    ----------
    dose : the event of the dose before it, or -1.
    interval : from the dose before that one, or its II at steady state; infinite for a first dose.
    repeated : whether one of the two intervals before was about as long; NaN if there is none.
    next_dose : the event of the dose after `dose`, or -1.
    scheme : `peak`, `mid` or `trough`, as a position in `SCHEMES`.
    """

    dose: Index
    interval: np.ndarray
    repeated: np.ndarray
    next_dose: Index
    scheme: Index


class _Doses:
    """Dose events in order. Position -1 is a dose of no course."""

    def __init__(self, records: Records, events: Events, event: Index) -> None:
        self.event, self._records, self._events = np.append(event, -1), records, events
        self._episode = np.append(events.episode[event], -1)
        self.clock = events.clock[self.event]

    def field(self, values: np.ndarray, position: Index) -> np.ndarray:
        """A column of the records, at these doses."""
        return values[self._events.source[self.event[position]]]

    def within(self, position: Index, event: Index) -> np.ndarray:
        """Whether no reset, steady state or new course parts each dose from its `event`."""
        return self._episode[position] == self._events.episode[event]

    def intervals(self, position: Index) -> list[np.ndarray]:
        """The interval that ends at each dose, and the two before; NaN where there is none."""
        earlier = [np.maximum(position - back, -1) for back in range(4)]
        known = [(one >= 0) & self.within(one, self.event[position]) for one in earlier]
        return [
            np.where(known[i + 1], self.clock[earlier[i]] - self.clock[earlier[i + 1]], np.nan)
            for i in range(3)
        ]


def time_levels(records: Records, events: Events, level: Index, options: CaseOptions) -> Timing:
    """The timing of the levels at these events."""
    doses = _Doses(records, events, np.flatnonzero(events.is_dose))
    duration, clock = infusion_hours(records), events.clock[level]
    dose = doses.event[:-1]
    gradual = ((duration > 0) & (records.ss == 0))[events.source[dose]]
    position = dose_before(level, dose, gradual, events.clock, events.episode)
    dosed, steady = position >= 0, doses.field(records.ss, position) > 0
    steady &= events.is_written[doses.event[position]]

    since, hours = clock - doses.clock[position], doses.field(duration, position)
    ii, (first, last) = doses.field(records.ii, position), options.peak_window
    peak = (
        dosed & (since - hours >= first - ROUNDING_HOURS) & (since - hours <= last + ROUNDING_HOURS)
    )
    continuous = steady & (BAG_CHANGE * hours >= ii) & (since <= BAG_CHANGE * hours)
    trough = _is_trough(records, events, dose, level, options.trough_window)
    codes = [SCHEMES.index(name) for name in ("peak", "trough", "mid")]

    interval, *earlier = doses.intervals(position)
    difference = np.fmin(
        *(np.abs(one / np.maximum(interval, ROUNDING_HOURS) - 1) for one in earlier)
    )
    repeated = np.where(np.isnan(difference), np.nan, difference <= _SAME_INTERVAL)
    return Timing(
        dose=doses.event[position],
        interval=np.where(steady, ii, np.where(np.isnan(interval), np.inf, interval)),
        repeated=np.where(steady, 1.0, repeated),
        next_dose=np.where(doses.within(position + 1, level), doses.event[position + 1], -1),
        scheme=np.select([peak, trough & ~continuous], codes[:2], codes[2]),
    )


def _is_trough(
    records: Records, events: Events, dose: Index, level: Index, window: float
) -> np.ndarray:
    """Whether each level was drawn just before a dose or when one was due, and in no infusion."""
    if not len(dose):
        return np.zeros(len(level), bool)
    start, tick = events.tick[dose], events.tick[level]
    lasts = to_ticks(BAG_CHANGE * infusion_hours(records))[events.source[dose]]
    end = np.minimum(start + lasts, events.tick[last_of_episode(events, dose)])
    running_until = np.append(-1, np.maximum.accumulate(end))
    following = np.searchsorted(start, tick)  # a dose at the level's own time follows it
    after = np.append(dose, -1)[following]
    just_before = (after >= 0) & (events.time_axis[after] == events.time_axis[level])
    just_before &= events.clock[after] - events.clock[level] <= window + ROUNDING_HOURS

    apart = np.diff(start, prepend=0) > _SAME_DOSE * TICKS_PER_HOUR
    separate = (apart & (start > running_until[:-1])) | np.diff(events.episode[dose], prepend=-1)
    doses = _Doses(records, events, dose[separate > 0])
    position = np.searchsorted(start[separate > 0], tick) - 1
    due = doses.within(position, level) & _is_due(
        records, doses, position, events.clock[level], window
    )
    # A first dose ends no interval, unless a steady state says that others came before it.
    has_interval = doses.within(position, level) | (records.ss[events.source[after]] > 0)
    return (due | (just_before & has_interval)) & (tick > running_until[following])


def _is_due(
    records: Records, doses: _Doses, position: Index, clock: np.ndarray, window: float
) -> np.ndarray:
    """Whether the regimen in force calls for the next dose at about this time.

    Only earlier doses decide it. High troughs are why doses are held, so a rule that asked whether
    the dose was given would choose troughs by their value.
    """
    last, second, third = doses.intervals(position)
    median = np.maximum(np.minimum(last, second), np.minimum(np.maximum(last, second), third))
    usual = np.where(np.isnan(third), np.where(np.isnan(second), last, second), median)
    ii, addl, ss = (
        doses.field(field, position) for field in (records.ii, records.addl, records.ss)
    )
    # The II beside an ADDL is left to the doses that it implies, so that listing them is the same.
    stated = (ii > 0) & ((addl == 0) | (ss > 0))
    # An odd last interval may be a new regimen, or a dose off the old schedule. If it only made
    # up for the interval before, it is neither.
    odd = ~stated & (np.abs(last - usual) > window / 2)
    odd &= ~(np.abs(last + second - 2 * usual) <= window)
    intervals = [
        np.where(stated, ii, usual),
        np.where(odd, last, np.nan),
        np.where(odd & (np.abs(last - usual) < _OVERDUE * usual), 2 * usual - last, np.nan),
    ]
    since = clock - doses.clock[position]
    return np.logical_or.reduce(
        [
            (since >= hours - window - ROUNDING_HOURS) & (since <= hours * (1 + _OVERDUE))
            for hours in intervals
        ]
    )
