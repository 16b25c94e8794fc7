"""How much of a long course still bears on a case, so that the rest costs nothing.

Time is counted in the typical patient's time constants, of which one is 1.44 half-lives or more.
"""

import numpy as np

from tdmjax.engine.histories import Histories
from tdmjax.pk.kinetics import kinetics_of
from tdmjax.runs import Index, run_starts

# By then a patient who clears the drug ten times as slowly has two billionths of a dose left.
_DOSE_REACH = 200.0
# An occasion's effect reaches a level through the drug that is left of it, and moves a fit by the
# square of that share: under 1 in 2,000 for a patient who clears the drug five times as slowly.
_OCCASION_REACH = 20.0
_FEWEST_EARLIER = 4


def _event_before(histories: Histories, case: Index, event: Index, reach: float) -> Index:
    """The last event of each case's course that is `reach` before its `event`, or the first."""
    cases, terms = histories.cases, histories.terms
    with np.errstate(all="ignore"):
        hours = kinetics_of(histories.model.structure).time_constant(terms.typical)
        hours = np.broadcast_to(hours, terms.run[-1] + 1)[terms.run]
        passed = np.diff(cases.events.clock, prepend=0) / np.maximum(hours, np.roll(hours, 1))
    elapsed = np.cumsum(np.where(passed > 0, np.minimum(passed, reach), 0.0))
    return np.maximum(np.searchsorted(elapsed, elapsed[event] - reach) - 1, cases.first_event[case])


def oldest_steps(histories: Histories, level: Index) -> Index:
    """For each case, the first step whose drug still reaches its first fitted `level`."""
    cases, oldest = histories.cases, histories.begin.copy()
    later = np.flatnonzero(level > cases.first)
    # Counted back from a dose, so that a level after a long washout keeps what explains it.
    dose = np.maximum(cases.levels.dose[level[later]], cases.first_event[later])
    horizon = _event_before(histories, later, dose, _DOSE_REACH)
    start = histories.start[np.searchsorted(histories.start, horizon, side="right") - 1]
    is_cut = (horizon > cases.first_event[later]) & (start < dose)
    oldest[later] = np.maximum(oldest[later], np.searchsorted(histories.start, start) * is_cut)
    return oldest


def oldest_occasions(histories: Histories, level: Index) -> Index:
    """For each case, the first occasion whose effects still reach its first fitted `level`."""
    cases, occasion = histories.cases, histories.iov_occasion
    later, oldest = np.flatnonzero(level > cases.first), np.zeros(len(cases), np.int64)
    if occasion is None or not len(later):
        return oldest
    event, last = (cases.levels.event[x[later]] for x in (level, cases.end - 1))
    horizon = _event_before(histories, later, event, _OCCASION_REACH)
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
