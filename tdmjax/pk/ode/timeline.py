"""Dosing histories as steps that each hold every dose that is under way.

Equations cannot add up the effects of separate doses. So the steps that linear kinetics would
superpose become the `overlapping` doses of one step.
"""

from typing import Any

import numpy as np

from tdmjax.pk.events import Events, Records
from tdmjax.pk.kinetics import FOREVER, MOST_OVERLAPPING, UNDOSED, Timeline, TooManySteps
from tdmjax.pk.linear import timeline as linear
from tdmjax.runs import graded, latest, run_starts

# A constant infusion is repeated in spans of this many hours until its steady state is reached.
_CYCLE_HOURS = 24.0


def build_timeline(
    records: Records, events: Events, reach: np.ndarray, inert: np.ndarray, has_initial: bool
) -> Timeline:
    """`Kinetics.timeline`. With initial amounts, every course begins with a reset."""
    steps = linear.build_timeline(records, events, reach, inert)
    if has_initial:
        steps = linear.in_order(
            [linear.steps_at(np.flatnonzero(events.opens_course), span=FOREVER), steps]
        )
    steps = steps._replace(span=np.where(steps.since == linear.LONG_AGO, _CYCLE_HOURS, steps.span))
    opens = run_starts(steps.event) | run_starts(steps.steady) | run_starts(steps.span == FOREVER)
    if opens.all():
        return steps
    group = np.cumsum(opens) - 1
    # The newest dose comes first, which is the one whose lag puts a kink before the next level.
    order = np.lexsort((-steps.dose, steps.since, group))
    place = np.arange(len(group)) - latest(opens)
    if place.max() >= MOST_OVERLAPPING:
        raise TooManySteps(int(events.source[steps.dose[place.argmax()]]))
    shared = Timeline(*(column[opens] for column in steps[:-1]))

    def at(slot: int) -> Timeline:
        rows, own = order[place == slot], {"dose": UNDOSED, "since": 0.0, "opens": False}
        columns: dict[str, Any] = {
            name: np.full(len(shared.event), blank) for name, blank in own.items()
        }
        for name, column in columns.items():
            column[group[rows]] = getattr(steps, name)[rows]
        return shared._replace(**columns, superposed=shared.steady | (slot > 0))

    slots = int(graded(place.max() + 1, 1, 2))
    return at(0)._replace(overlapping=tuple(map(at, range(1, slots))))
