"""Every course's dosing history under one model, as flat arrays from which batches are cut."""

from dataclasses import dataclass

import numpy as np

from tdmjax.engine.cases import Cases
from tdmjax.engine.covariates import Terms, evaluate_terms, iov_occasions
from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.model.structure import DOSE_PARAMETER_CAP
from tdmjax.pk.events import Events, Records, hours_to_enter, infusion_hours, modelled_input
from tdmjax.pk.kinetics import (
    FOREVER,
    MOST_OVERLAPPING,
    MOST_STEPS,
    Timeline,
    TooManySteps,
    kinetics_of,
)
from tdmjax.runs import Index, earliest, latest, run_starts


@dataclass(frozen=True)
class Histories:
    """The cases of a cohort under one model.

    Attributes
    ----------
    fields : the fields of `Steps` that no cut-off changes. Each ends in a step of padding.
    event, dose : for each step, the events that give its covariates and its dose.
    overlapping : the `fields` and `dose` of each further dose that a step may hold.
    start : for each step, the event at which it starts.
    begin : for each case, its first step.
    stop : for each level, the step before which it is drawn.
    iov_occasion : for each event, the occasion whose random effects apply, if the model has any.
    n_occasions : for each case, how many of those occasions it spans.
    """

    cases: Cases
    model: PopulationModel
    terms: Terms
    fields: dict[str, np.ndarray]
    event: Index
    dose: Index
    overlapping: tuple[tuple[dict[str, np.ndarray], Index], ...]
    start: Index
    begin: Index
    stop: Index
    iov_occasion: Index | None
    n_occasions: Index


def build_histories(cases: Cases, model: PopulationModel, every_event: bool = False) -> Histories:
    """With `every_event`, a step begins even at a row that changes nothing that the model reads."""
    cases, records, events = cases.under(model), cases.records, cases.events
    terms = evaluate_terms(cases, model)
    iov_occasion, step_occasion = (
        iov_occasions(cases) if model.occasion_omega.any() else (None, None)
    )
    # Under the timing `next`, a step has the covariates of the event that follows its first.
    ahead = cases.options.covariate_timing == "next"
    timeline = _timeline(cases, model, terms, step_occasion, cases.is_inert & (not every_event))
    resets = timeline.span == FOREVER if model.has_baseline else np.False_
    event = timeline.event + (ahead & ~timeline.steady & ~resets)
    fields, *overlapping = (
        _step_fields(records, events, part, model) for part in (timeline, *timeline.overlapping)
    )
    if model.structure.reads_time:
        fields["time"] = _with_zero(events.clock[timeline.event])
    if iov_occasion is not None and step_occasion is not None:
        during = np.where(
            timeline.steady, iov_occasion[timeline.event], step_occasion[timeline.event]
        )
        fields["iov_occasion"] = _with_zero(during)
    beyond = len(events.clock)  # a batch clips every event to the last that its case may see
    described_at = _described_at(cases, model, terms)
    dose, *doses = (
        np.append(np.where(part.dose < 0, event, described_at[part.dose]), beyond)
        for part in (timeline, *timeline.overlapping)
    )
    # A level on a course's first record comes after the step that sets the initial amounts.
    opening = resets & events.opens_course[timeline.event] if model.has_baseline else 0
    return Histories(
        cases,
        model,
        terms,
        fields,
        event=np.append(event, beyond),
        dose=dose,
        overlapping=tuple(zip(overlapping, doses, strict=True)),
        start=timeline.event,
        begin=np.searchsorted(timeline.event, cases.first_event),
        stop=np.searchsorted(timeline.event - opening, cases.levels.event),
        iov_occasion=iov_occasion,
        n_occasions=_occasions_spanned(cases, iov_occasion),
    )


def _timeline(
    cases: Cases,
    model: PopulationModel,
    terms: Terms,
    step_occasion: Index | None,
    inert: np.ndarray,
) -> Timeline:
    if inert.any():
        ahead = cases.options.covariate_timing == "next"
        inert = inert & ~run_starts(np.roll(terms.run, -ahead))
        inert &= step_occasion is None or ~run_starts(step_occasion)
    try:
        reach = _reach(cases, model, terms)
        return kinetics_of(model.structure).timeline(cases.records, cases.events, reach, inert)
    except TooManySteps as error:
        cohort, record = cases.cohort, error.record
        limit = f"the course would take over {MOST_STEPS:,} steps to simulate"
        if model.structure.equations:
            limit += f", or over {MOST_OVERLAPPING} doses in one step"
        raise InputError(
            f"row {cohort.events['row'].iloc[record]}, patient "
            f"{cohort.courses['id'].iloc[cases.records.course[record]]}: so many doses are going "
            f"in at once that {limit}. Check "
            "II and DUR, or write a continuous infusion as one row for each rate."
        ) from None


def _described_at(cases: Cases, model: PopulationModel, terms: Terms) -> Index:
    """For each dose, the event whose covariates give its F and lag: itself, as a rule.

    Files for NONMEM may give these on dose rows alone, with 0 on the others. An implied dose takes
    them from its ADDL row where one has been 0 at every level, up to the first after that dose.
    """
    events = cases.events
    own, parent = np.arange(len(events.clock)), events.of_record[events.source]
    inherits = np.zeros(len(own), bool)
    for name in model.structure.dose_parameters:
        positive = terms.typical[name][terms.run] > 0
        if not positive.all():
            next_level = earliest(events.is_level | events.closes_course)
            seen = latest(positive & events.is_level)[next_level]
            inherits |= positive[parent] & (seen < latest(events.opens_course))
    return np.where(inherits, parent, own)


def _occasions_spanned(cases: Cases, iov_occasion: Index | None) -> Index:
    if iov_occasion is None:
        return np.ones(len(cases), np.int64)
    events = cases.events
    offset = np.cumsum(events.opens_course) * (iov_occasion.max() + 1)
    highest = np.maximum.accumulate(iov_occasion + offset) - offset
    last_level = np.append(cases.levels.event, 0)[cases.end - 1]
    return np.where(cases.end > cases.first, highest[last_level], 0) + 1


def _reach(cases: Cases, model: PopulationModel, terms: Terms) -> np.ndarray:
    """For each record, the most hours that its dose can take to go in."""
    structure, highest = model.structure, {}
    for name in structure.dose_parameters:
        # The course's highest is a bound whichever record's covariates a cut-off leaves in force.
        values = np.nan_to_num(terms.typical[name], posinf=0)
        cap, starts = (
            DOSE_PARAMETER_CAP if name in structure.random else 1,
            terms.run[cases.events.opens_course],
        )
        if name.startswith("R"):  # the lowest rate takes longest
            values = np.minimum.reduceat(np.where(values > 0, values, np.inf), starts) / cap
        else:
            values = np.maximum.reduceat(values, starts) * cap
        # F counts as at least 1, because `first-order` gives each dose as it was charted.
        highest[name] = np.maximum(values, 1 if name.startswith("F") else 0)[cases.records.course]
    if not highest:
        return infusion_hours(cases.records)
    return hours_to_enter(cases.records, highest, model)


def _step_fields(
    records: Records, events: Events, timeline: Timeline, model: PopulationModel
) -> dict[str, np.ndarray]:
    hours, structure = infusion_hours(records), model.structure
    by_dose = {
        "bolus": np.where(hours == 0, records.amt, 0.0),
        "rate": np.divide(records.amt, hours, out=np.maximum(records.rate, 0), where=hours > 0),
        "duration": np.where((records.ss > 0) & (records.ii == 0), FOREVER, hours),
    }
    by_step = {"span": timeline.span, "since": timeline.since, "superposed": timeline.superposed}
    if timeline.steady.any():
        by_step["steady"] = timeline.steady
    if events.restarts.any():
        by_step["unknown_gap"] = (timeline.span == FOREVER) & events.restarts[timeline.event]
    if structure.dosed != (1,):
        into = records.compartments(structure)
        if structure.equations is None or (into[records.amt + records.rate > 0] != 1).any():
            by_dose["compartment"] = into
    if is_modelled := bool(structure.of_doses("D") or structure.of_doses("R")):
        by_dose["modelled"] = modelled_input(records, model)
    if is_modelled or structure.of_doses("F"):
        by_dose["fixed_rate"] = records.rate > 0
    if is_modelled or structure.of_doses("ALAG"):
        by_step["opens"] = timeline.opens
    dose = np.append(events.source, -1)[np.append(timeline.dose, -1)]
    padded = {name: _with_zero(values) for name, values in by_step.items()}
    return padded | {name: _with_zero(values)[dose] for name, values in by_dose.items()}


def _with_zero(values: np.ndarray) -> np.ndarray:
    return np.append(values, np.zeros(1, values.dtype))
