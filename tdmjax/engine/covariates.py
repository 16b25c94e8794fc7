"""Covariates and occasions between their records, and what a model makes of them.

Values are worked out for each event, so an implied dose has what a listed one would have.
"""

from dataclasses import dataclass

import numpy as np

from tdmjax.cohort.covariates import AGEING_PER_HOUR, advanced_age
from tdmjax.engine.cases import Cases
from tdmjax.engine.record_items import carried_values, record_item
from tdmjax.model.population import PopulationModel
from tdmjax.model.structure import Structure
from tdmjax.runs import Index, any_by, carried_forward, earliest, run_starts
from tdmjax.vocabulary import LEVEL, Status


def covariate_in_force(cases: Cases, name: str) -> np.ndarray:
    """A numeric covariate at every event; NaN until it is recorded, or if the cohort lacks it."""
    column = cases.cohort.covariates.get(name, np.full(len(cases.records.clock), np.nan))
    return in_force(cases, name, cases.events.from_records(np.asarray(column, float)))


def in_force(cases: Cases, name: str, recorded: np.ndarray) -> np.ndarray:
    """A column's value at every event, from the events that have it `recorded`.

    An empty cell takes the value before it. Under the timing `next` it takes the one after it,
    but never from beyond a level, whose fit and forecast may not know that value.
    """
    if not np.isnan(recorded).any():
        return recorded
    events = cases.events
    if name in AGEING_PER_HOUR:
        age = advanced_age(name, recorded, events.clock, events.opens_course)
        # An implied dose is written like the next row: if that gives an age, none was left empty.
        following = recorded[earliest(~(events.is_dose & ~events.is_written | cases.is_inert))]
        recorded = np.where(cases.is_inert | ~np.isnan(following), recorded, age)
    values = carried_forward(recorded, events.opens_course)
    if cases.options.covariate_timing == "previous":
        return values
    return values[earliest(~np.isnan(recorded) | events.is_level | events.closes_course)]


@dataclass(frozen=True)
class Terms:
    """A model's eta-free terms, evaluated once for each run of events with equal covariates.

    Attributes
    ----------
    values : [term, run].
    run : for each event, its column of `values`.
    typical : the PK parameters of each run at eta = 0.
    status : for each case, `OK` or why this model cannot be applied to it.
    outside : for each case, whether the patient is outside the model's population at the cut-off.
    """

    values: np.ndarray
    run: Index
    typical: dict[str, np.ndarray]
    status: Index
    outside: np.ndarray

    def typical_at(self, event: Index) -> dict[str, np.ndarray]:
        return {name: values[self.run[event]] for name, values in self.typical.items()}


def evaluate_terms(cases: Cases, model: PopulationModel) -> Terms:
    cases, events, structure = cases.under(model), cases.events, model.structure
    columns, known = {}, np.ones(len(cases), bool)
    for name in model.covariates:
        recorded, in_time = _carried_back(cases, name)
        columns[name], known = in_force(cases, name, recorded), known & in_time
    columns |= {x: in_force(cases, x, record_item(cases, model, x)) for x in model.record_items}
    columns |= {x: in_force(cases, x, y) for x, y in carried_values(cases, model, columns).items()}
    moving = [events.clock] if structure.program.inputs("time") else []
    changes = np.logical_or.reduce(
        [events.opens_course, *map(run_starts, [*columns.values(), *moving])]
    )
    run, distinct = np.cumsum(changes) - 1, np.flatnonzero(changes)
    values = model.terms({name: held[distinct] for name, held in columns.items()}, len(distinct))
    with np.errstate(all="ignore"):
        typical = structure.parameters(values, np.ones(len(model.etas)), np, events.clock[distinct])
    found = [np.zeros(len(distinct), bool), *impossible(structure, typical).values()]
    invalid = np.append(0, np.cumsum(np.logical_or.reduce(found)))
    valid = invalid[run[cases.last_event] + 1] == invalid[run[cases.first_event]]
    reasons = [Status.MISSING_COVARIATE, Status.INVALID_PARAMETER]
    status = np.select([~known, ~valid], reasons, Status.OK).astype(np.int8)
    return Terms(values, run, typical, status, _outside(cases, model))


def _carried_back(cases: Cases, name: str) -> tuple[np.ndarray, np.ndarray | bool]:
    """A covariate with each course's first value at its start, and which cases may know that."""
    events = cases.events
    recorded = events.from_records(cases.cohort.covariates[name].to_numpy())
    starts = np.flatnonzero(events.opens_course)
    if not np.isnan(recorded[starts]).any():
        return recorded, True
    first = earliest(~np.isnan(recorded) | events.closes_course)[starts]
    value, hours = recorded[first], events.clock[first]
    known = ~np.isnan(value[cases.course])
    known &= hours[cases.course] <= events.clock[cases.cutoff_event]
    if name in AGEING_PER_HOUR:
        value = np.maximum(value - AGEING_PER_HOUR[name] * (hours - events.clock[starts]), 0)
    recorded = recorded.copy()
    recorded[starts] = value
    return recorded, known


def impossible(structure: Structure, typical: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where each parameter is not a positive number. A dose's or an equation's may be 0."""
    may_be_zero = typical if structure.equations else structure.dose_parameters
    return {
        name: ~(np.isfinite(value) & ((value >= 0) if name in may_be_zero else (value > 0)))
        for name, value in typical.items()
    }


def _outside(cases: Cases, model: PopulationModel) -> np.ndarray:
    numeric = cases.cohort.covariates.select_dtypes("number")
    at_cutoff = {
        name: covariate_in_force(cases, name)[cases.cutoff_event]
        for name in model.ranges
        if name in numeric
    }
    return np.broadcast_to(model.outside_population(at_cutoff), len(cases))


def misfits(*fitted: tuple[Cases, Terms]) -> dict[str, int]:
    """How many courses have a case to which the model does not apply, or was not meant to."""
    course = np.concatenate([cases.course for cases, _ in fitted])
    status = np.concatenate([terms.status for _, terms in fitted])
    kinds = {
        "courses_outside_population": np.concatenate([terms.outside for _, terms in fitted]),
        "courses_missing_a_covariate": status == Status.MISSING_COVARIATE,
        "courses_with_an_invalid_parameter": status == Status.INVALID_PARAMETER,
    }
    return {kind: len(np.unique(course[found])) for kind, found in kinds.items()}


def iov_occasions(cases: Cases) -> tuple[Index, Index]:
    """The occasion at each event, and during the step that starts there.

    Where a course's doses have an OCC, each value is an occasion, and it holds between records as
    a covariate does. Elsewhere, the time up to a level belongs to that level's occasion.
    """
    events, level = cases.events, cases.levels.event
    own, has_level = np.zeros(len(events.clock), np.int64), np.zeros(len(events.clock), bool)
    own[level], has_level[level] = cases.levels.occasion_index, True
    at_event = own[earliest(has_level)]
    occ, course = _given_occasions(cases), cases.records.course[events.record]
    labelled = any_by(course, events.is_dose & ~np.isnan(occ), len(cases.cohort.courses))[course]
    if labelled.any():
        occ = in_force(cases, "OCC", occ)
        occ = occ[earliest(~np.isnan(occ))]
        at_event[labelled] = _ranks(occ[labelled], course[labelled])
    holds_on = labelled & (cases.options.covariate_timing == "previous")
    return at_event, np.where(holds_on, at_event, np.roll(at_event, -1))


def _given_occasions(cases: Cases) -> np.ndarray:
    """OCC at each event. A 0 stands for an empty cell, unless a level of the course has it.

    A sample that closes a course is on a new occasion.
    """
    occ, course = cases.cohort.events["occ"].to_numpy(), cases.records.course
    from_zero = any_by(
        course, (occ == 0) & (cases.records.evid == LEVEL), len(cases.cohort.courses)
    )
    events = cases.events
    given = events.from_records(np.where((occ == 0) & ~from_zero[course], np.nan, occ))
    if (is_new := events.is_level & ~events.is_written).any():
        highest = np.fmax.reduceat(occ, np.flatnonzero(run_starts(course)))
        given[is_new] = highest[course[events.record[is_new]]] + 1
    return given


def _ranks(occ: np.ndarray, course: Index) -> Index:
    """The place of each OCC among the values of its course."""
    offset = course.astype(np.int64) << 32
    values, rank = np.unique(offset + occ.astype(np.int64), return_inverse=True)
    return rank - np.searchsorted(values, offset)
