"""Which occasions' random effects a case needs, so that a long course does not carry them all."""

import numpy as np

from tdmjax.engine.histories import Histories
from tdmjax.pk.kinetics import kinetics_of
from tdmjax.runs import Index, run_starts

# An occasion's effect reaches a level through the drug that is left of it, and moves a fit by the
# square of that share. After this many of the typical patient's time constants, about 29
# half-lives, that is under 1 in 2,000 even for a patient who clears the drug five times as slowly.
_TIME_CONSTANTS = 20.0
_FEWEST_EARLIER = 4


def oldest_occasions(histories: Histories, level: Index) -> Index:
    """For each case, the first occasion whose effects still reach its first fitted `level`."""
    cases, terms, occasion = histories.cases, histories.terms, histories.iov_occasion
    later = np.flatnonzero(level > cases.first)
    oldest = np.zeros(len(cases), np.int64)
    if occasion is None or not len(later):
        return oldest
    events, event = cases.events, cases.levels.event[level[later]]
    with np.errstate(all="ignore"):
        hours = kinetics_of(histories.model.structure).time_constant(terms.typical)
        passed = (
            np.diff(events.clock, prepend=0)
            / np.broadcast_to(hours, len(terms.values[0]))[terms.run]
        )
    elapsed = np.cumsum(np.nan_to_num(passed).clip(0, _TIME_CONSTANTS))
    horizon = np.searchsorted(elapsed, elapsed[event] - _TIME_CONSTANTS) - 1
    horizon = np.maximum(horizon, cases.first_event[later])
    last = cases.levels.event[cases.end[later] - 1]
    # An OCC may come back, so the oldest is the lowest of all that follow the horizon.
    ranges = np.column_stack([horizon, last + 1]).ravel()
    lowest = np.minimum.reduceat(np.append(occasion, 0), ranges)[::2]
    oldest[later] = np.minimum(lowest, occasion[event] - _FEWEST_EARLIER).clip(0)
    return oldest


def occasions_alive(histories: Histories) -> Index:
    """For each case, the most occasions that its course needs at once between two levels.

    A filter holds the drug amounts, and so can forget an occasion once nothing more comes of it.
    """
    cases, occasion = histories.cases, histories.iov_occasion
    assert occasion is not None
    levels, during = cases.levels, histories.fields["iov_occasion"]
    of_dose = occasion.take(histories.dose, mode="clip")
    # A dose keeps the F and lag of its own occasion.
    needed = np.minimum(during, of_dose) if histories.model.structure.dose_parameters else during
    opens = np.searchsorted(histories.start, np.flatnonzero(cases.events.opens_course))
    begin = np.where(run_starts(levels.course), opens[levels.course], np.roll(histories.stop, 1))
    legs, own = np.column_stack([begin, histories.stop]).ravel(), occasion[levels.event]
    lowest, highest = (
        extreme(own, np.where(histories.stop > begin, extreme.reduceat(values, legs)[::2], own))
        for extreme, values in ((np.minimum, needed), (np.maximum, during))
    )
    # An OCC may come back, so a leg needs all from the lowest to come to the highest so far.
    offset = levels.course * (occasion.max() + 1)
    lowest = np.minimum.accumulate((lowest + offset)[::-1])[::-1]
    alive = np.ones(len(cases.cohort.courses), np.int64)
    np.maximum.at(alive, levels.course, np.maximum.accumulate(highest + offset) - lowest + 1)
    return alive[cases.course]
