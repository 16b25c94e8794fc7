"""Dosing histories cut into steps that all have one form, so that one loop can simulate them.

A step runs from one event to the next, and holds at most one dose. A second dose that is active
over the same hours gets a *superposed* step, whose drug is added to the amounts without moving
them on in time. A steady-state record gets superposed steps for the doses of one earlier interval,
and a reset is a step so long that no drug outlasts it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tdmjax.pk.events import Events, Records, last_of_episode, to_ticks
from tdmjax.pk.kinetics import FOREVER, MOST_STEPS, UNDOSED, Timeline, TooManySteps
from tdmjax.runs import Index, spread

# An infusion at constant steady state is one that began this many hours ago and is still running.
LONG_AGO = 1e6


def build_timeline(
    records: Records, events: Events, reach: np.ndarray, inert: np.ndarray
) -> Timeline:
    """`Kinetics.timeline`. With no step at an inert event, an empty row changes nothing."""
    if not inert.any():
        return _timeline(records, events, reach)
    timeline, kept = _timeline(records, events.only(~inert), reach), np.flatnonzero(~inert)
    return timeline._replace(
        event=kept[timeline.event], dose=np.append(kept, UNDOSED)[timeline.dose]
    )


def _timeline(records: Records, events: Events, reach: np.ndarray) -> Timeline:
    resets = np.flatnonzero(events.empties & ~events.opens_course)
    earlier = _earlier_doses(records, events, reach)
    parts = [
        steps_at(resets, span=FOREVER),
        _constant_infusions(records, events),
        _repeated_intervals(records, events, earlier),
        _elapsing_steps(records, events, reach, earlier),
    ]
    return in_order(parts)


def _require_few_steps(events: Events, dose: Index, counts: Index) -> None:
    if counts.sum() > MOST_STEPS:
        course = np.cumsum(events.opens_course)[dose]
        over = np.bincount(course, counts)[course] > MOST_STEPS
        if over.any():
            raise TooManySteps(int(events.source[dose[np.argmax(counts * over)]]))


def steps_at(event: Index, **fields: np.ndarray | float) -> Timeline:
    idle = {"dose": UNDOSED, "since": 0.0, "opens": False, "superposed": False, "steady": False}
    filled = {name: np.broadcast_to(value, len(event)) for name, value in (idle | fields).items()}
    return Timeline(event, **filled)  # type: ignore[arg-type]


def in_order(parts: list[Timeline]) -> Timeline:
    """Parts merged by event; within an event, the earlier part comes first."""
    filled = [part for part in parts if len(part.event)] or parts[:1]
    joined = filled[0] if len(filled) == 1 else _by_column(lambda *x: np.hstack(x), *filled)
    if (joined.event[1:] >= joined.event[:-1]).all():
        return joined
    order = np.argsort(joined.event, kind="stable")
    return _by_column(lambda column: column.take(order), joined)


def _by_column(function: Callable, *timelines: Timeline) -> Timeline:
    return Timeline(*map(function, *(timeline[:-1] for timeline in timelines)))


def _constant_infusions(records: Records, events: Events) -> Timeline:
    event = events.of_record[(records.ss > 0) & (records.ii == 0)]
    return steps_at(event, dose=event, since=LONG_AGO, span=1.0, superposed=True, steady=True)


class _EarlierDoses(NamedTuple):
    """The doses that a steady-state `record` implies, 1, 2, ... `intervals` before itself."""

    record: Index
    intervals: Index


def _earlier_doses(records: Records, events: Events, reach: np.ndarray) -> _EarlierDoses:
    steady = np.flatnonzero((records.ss > 0) & (records.ii > 0))
    counts = np.maximum(np.ceil(reach[steady] / records.ii[steady]), 1).astype(np.int64)
    _require_few_steps(events, events.of_record[steady], counts)
    group, position = spread(counts)
    return _EarlierDoses(steady[group], position + 1)


def _repeated_intervals(records: Records, events: Events, earlier: _EarlierDoses) -> Timeline:
    interval = records.ii[earlier.record]
    return steps_at(
        events.of_record[earlier.record],
        dose=events.of_record[earlier.record],
        since=(earlier.intervals - 1) * interval,
        span=interval,
        opens=earlier.intervals == 1,
        superposed=True,
        steady=True,
    )


def _elapsing_steps(
    records: Records, events: Events, reach: np.ndarray, earlier: _EarlierDoses
) -> Timeline:
    span = np.append(np.diff(events.clock), 0.0)
    span[:-1][events.opens_course[1:]] = 0.0
    given = np.flatnonzero(events.is_dose)
    given = given[records.amt[events.source[given]] > 0]
    ago = earlier.intervals * records.ii[earlier.record]
    dosed = in_order(
        [
            _while_active(events, span, reach, given, np.zeros(len(given))),
            _while_active(events, span, reach, events.of_record[earlier.record], ago),
        ]
    )
    idle = span > 0
    idle[dosed.event] = False
    superposed = np.diff(dosed.event, prepend=-1) == 0
    return in_order(
        [dosed._replace(superposed=superposed), steps_at(np.flatnonzero(idle), span=span[idle])]
    )


def _while_active(
    events: Events, span: np.ndarray, reach: np.ndarray, first: Index, ago: np.ndarray
) -> Timeline:
    """A step for each event from `first` on, while the dose given `ago` hours earlier goes in."""
    left = to_ticks(reach[events.source[first]] - ago)
    until, end = events.tick[first] + left, first + ((left > 0) | (ago == 0))
    # Most doses are in by the next event, and only the others need a search.
    longer = np.flatnonzero(events.tick.take(first + 1, mode="clip") < until)
    end[longer] = np.searchsorted(events.tick, until[longer])
    counts = np.minimum(end, last_of_episode(events, first)) - first
    _require_few_steps(events, first, counts)
    group, position = spread(counts)
    first, ago = first[group], ago[group]
    event = first + position
    return steps_at(
        event,
        dose=first,
        since=events.clock[event] - events.clock[first] + ago,
        span=span[event],
        opens=(position == 0) & (ago == 0),
    )
