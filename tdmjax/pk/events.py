"""Written records and the doses that they imply, in the order in which they take effect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tdmjax.model.population import PopulationModel
from tdmjax.model.structure import DOSE_PARAMETER, Structure
from tdmjax.runs import Index, run_starts, spread
from tdmjax.vocabulary import (
    DOSE,
    INTRAVENOUS,
    LEVEL,
    MODELLED_DURATION,
    MODELLED_RATE,
    RESET,
    RESET_AND_DOSE,
)

# Times are compared as whole ticks, so that 0.3 + 7.9 and 8.2 are the same instant.
TICKS_PER_HOUR = 10_000_000


class Records(NamedTuple):
    """Columns of `Cohort.events`, for many courses end to end."""

    course: np.ndarray
    time: np.ndarray
    clock: np.ndarray
    evid: np.ndarray
    amt: np.ndarray
    rate: np.ndarray
    dur: np.ndarray
    addl: np.ndarray
    ii: np.ndarray
    ss: np.ndarray
    cmt: np.ndarray

    def compartments(self, structure: Structure) -> np.ndarray:
        """The CMT of each record: by its number, its route, or else the model's default."""
        is_central = (self.cmt == INTRAVENOUS) | ((self.cmt == 0) & (self.evid == LEVEL))
        default = np.where(is_central, np.int8(structure.central), np.int8(structure.dosed[0]))
        return np.where(self.cmt > 0, self.cmt, default)


@dataclass(frozen=True)
class Events:
    """Records together with what they imply: further doses, and any samples that close a course.

    Attributes
    ----------
    source : the record itself, or the one that implies the event.
    record : the latest written record, which is the event itself unless it is implied.
    tick : the time on one axis along which all courses lie end to end.
    empties : whether the event is a reset or a steady state that replaces what went before.
    restarts : whether time restarts here, which hides how long after the last event it is.
    of_record : for each written record, its event.
    """

    source: Index
    record: Index
    clock: np.ndarray
    tick: Index
    is_dose: np.ndarray
    is_level: np.ndarray
    empties: np.ndarray
    opens_course: np.ndarray
    restarts: np.ndarray
    of_record: Index

    @cached_property
    def closes_course(self) -> np.ndarray:
        return np.append(self.opens_course[1:], True)

    @cached_property
    def is_written(self) -> np.ndarray:
        return run_starts(self.record)

    @cached_property
    def episode(self) -> Index:
        """A number shared by events that no reset, steady state or new course parts."""
        return np.cumsum(self.empties | self.opens_course, dtype=np.int32)

    @cached_property
    def time_axis(self) -> Index:
        """A number shared by events between which the hours are known."""
        return np.cumsum(self.restarts | self.opens_course, dtype=np.int32)

    def from_records(self, values: np.ndarray) -> np.ndarray:
        """A column of the records, with NaN at each implied event."""
        if len(values) == len(self.record):
            return values
        return np.where(self.is_written, values[self.record], np.nan)

    def only(self, kept: np.ndarray) -> "Events":
        """These events. A record whose own is left out has the one before it."""
        *columns, of_record = self.columns()
        rows, place = np.flatnonzero(kept), np.cumsum(kept) - 1
        return Events(*[*(column[rows] for column in columns), place[of_record]])

    def columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]


def to_ticks(hours: np.ndarray) -> Index:
    return np.rint(hours * TICKS_PER_HOUR).astype(np.int64)


def expand(records: Records) -> Events:
    """Put each implied dose in its place: before any record written for the same time."""
    opens = run_starts(records.course)
    empties = (records.evid >= RESET) | (records.ss == 1)
    is_dose = (records.evid == DOSE) | (records.evid == RESET_AND_DOSE)
    tick = _one_axis(records.clock, opens)
    own = np.arange(len(tick))
    restarts = np.append(False, records.time[1:] < records.time[:-1]) & ~opens
    kinds = is_dose, records.evid == LEVEL, empties, opens, restarts
    written = Events(own, own, records.clock, tick, *kinds, own)
    return _with_implied_doses(written, records) if records.addl.any() else written


def _one_axis(clock: np.ndarray, opens: np.ndarray) -> Index:
    gaps = np.diff(to_ticks(clock), prepend=0)
    gaps[opens] = 1
    return np.cumsum(gaps)


def last_of_episode(events: Events, which: Index) -> Index:
    """The event that cancels what `which` began: the next to empty, or the course's last."""
    ends = np.flatnonzero(events.empties | events.closes_course)
    last = np.append(ends.repeat(np.diff(ends, prepend=0)), ends[-1])
    closes = np.flatnonzero(events.closes_course)
    last[closes] = closes
    return last[which]


def _with_implied_doses(written: Events, records: Records) -> Events:
    parents = np.flatnonzero(records.addl)
    room = written.tick[last_of_episode(written, parents)] - written.tick[parents]
    fitting = ((room + 0.5) / (records.ii[parents] * TICKS_PER_HOUR)).astype(np.int64)
    group, position = spread(np.minimum(records.addl[parents], fitting))
    delay = (position + 1) * records.ii[parents][group]
    parent = parents[group]
    tick = written.tick[parent] + np.clip(to_ticks(delay), 1, room[group])
    order = np.argsort(tick, kind="stable")
    parent, tick, delay = parent[order], tick[order], delay[order]
    before = np.searchsorted(written.tick, tick)
    clock = np.minimum(written.clock[parent] + delay, written.clock[before])
    return _inserted(written, before, parent, clock, tick, is_dose=True)


def with_closing_samples(events: Events, hours: Sequence[float]) -> Events:
    """Unmeasured samples so many `hours`, in rising order, after each course's last record."""
    room = to_ticks(np.array(hours[-1])) * (np.cumsum(events.opens_course) - 1)
    events = replace(events, tick=events.tick + room)
    closes = np.flatnonzero(events.closes_course)
    last, delay = closes.repeat(len(hours)), np.tile(hours, len(closes))
    times = events.clock[last] + delay, events.tick[last] + to_ticks(delay)
    return _inserted(events, last + 1, events.source[last], *times, is_dose=False)


def _inserted(
    events: Events, before: Index, source: Index, clock: np.ndarray, tick: Index, is_dose: bool
) -> Events:
    """With implied doses or samples, each in front of the event at its position in `before`."""
    kinds = is_dose, not is_dose, False, False, False
    new: tuple[Any, ...] = source, events.record[before - 1], clock, tick, *kinds
    merged = (np.insert(old, before, x) for old, x in zip(events.columns(), new, strict=False))
    moved = np.cumsum(np.bincount(before, minlength=len(events.tick)))
    return Events(*[*merged, events.of_record + moved[events.of_record]])


def infusion_hours(records: Records) -> np.ndarray:
    """How long each record's dose runs, before any bioavailability. A bolus takes no time."""
    with np.errstate(divide="ignore", invalid="ignore"):  # a masked division is far slower
        return np.where(records.rate > 0, records.amt / records.rate, records.dur)


def modelled_input(records: Records, model: PopulationModel) -> np.ndarray:
    """For each record, the code of RATE that leaves its rate or duration to the model, or 0.

    In data made for NONMEM the record must ask for that. Otherwise any bolus gets it.
    """
    codes = np.minimum(records.rate, 0).astype(np.int8)
    if model.models_every_bolus:
        is_bolus, into = (
            (records.rate == 0) & (records.dur == 0),
            records.compartments(model.structure),
        )
        for kind, code in (("D", MODELLED_DURATION), ("R", MODELLED_RATE)):
            codes[
                is_bolus & np.isin(into, [int(x[1:]) for x in model.structure.of_doses(kind)])
            ] = code
    return codes


def hours_to_enter(
    records: Records, parameters: Mapping[str, np.ndarray], model: PopulationModel
) -> np.ndarray:
    """From each record to when all its dose is in. F stretches an infusion of a given rate."""
    into, modelled = records.compartments(model.structure), modelled_input(records, model)
    share = by_compartment(parameters, "F", into, 1.0, np)
    hours = infusion_hours(records) * np.where(records.rate > 0, share, 1.0)
    if modelled.any():
        rate, duration = (by_compartment(parameters, kind, into, 0.0, np) for kind in "RD")
        at_rate = records.amt * share / np.where(rate > 0, rate, np.inf)
        hours = np.select([modelled == MODELLED_RATE, modelled < 0], [at_rate, duration], hours)
    return by_compartment(parameters, "ALAG", into, 0.0, np) + hours


def by_compartment(values: Any, kind: str, compartment: Any, absent: float, xp: Any) -> Any:
    """F, ALAG, D or R of the compartment that a dose enters. With None, there is only the first."""
    if compartment is None:
        return values.get(f"{kind}1", absent)
    chosen = absent
    for name, value in values.items():
        if (found := DOSE_PARAMETER.fullmatch(name)) and found[1] == kind:
            chosen = xp.where(compartment == int(found[2]), value, chosen)
    return chosen
