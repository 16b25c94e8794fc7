"""Records that are valid in themselves but that one model cannot take. No JAX is needed."""

import numpy as np

from tdmjax.cohort.cohort import Cohort
from tdmjax.engine.cases import Cases, whole_courses
from tdmjax.engine.covariates import evaluate_terms, impossible
from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.pk.events import Records, by_compartment
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import (
    AS_WRITTEN,
    DOSE,
    EXTRAVASCULAR,
    LEVEL,
    MODELLED_DURATION,
    MODELLED_RATE,
    RESET_AND_DOSE,
    Status,
)


def require_covariates(cohort: Cohort, model: PopulationModel, source: str) -> None:
    """Raise InputError unless the cohort has every column that the model needs, as numbers."""
    model.require(list(cohort.covariates), source)
    numeric = cohort.covariates.select_dtypes("number")
    problems = [
        f"{_first_text(cohort, name)}, and the model {model.name} needs numbers there. Recode it."
        for name in model.covariates
        if name not in numeric
    ]
    if problems:
        raise InputError.listing(source, problems)


def _first_text(cohort: Cohort, name: str) -> str:
    column = cohort.covariates[name].dropna().astype(str)
    text = column[~column.str.fullmatch(r"[-+.\deE]+")]
    heading = name.removesuffix(AS_WRITTEN)
    if text.empty:
        return f"column {heading} is text"
    return f'row {cohort.events["row"].loc[text.index[0]]}, {heading}: "{text.iloc[0]}" is text'


def unsupported_records(cohort: Cohort, model: PopulationModel) -> list[tuple[int, str]]:
    """The position of each record that `model` cannot simulate, with the reason and remedy."""
    records, structure = (
        Records(*(cohort.events[x].to_numpy() for x in Records._fields)),
        model.structure,
    )
    evid, cmt, central = records.evid, records.cmt, structure.central
    layout = (
        f"CMT {structure.dosed[0]} for its depot and" if structure.oral else "no depot, and CMT"
    )
    layout = (
        f"The model {model.name} has {layout} {central} for its central compartment. Renumber it."
    )
    if structure.equations is None and structure.compartments > 1:
        layout += " A dose into a peripheral needs closed_form = false in the model."
    is_dose = (evid == DOSE) | (evid == RESET_AND_DOSE)
    checks = {
        f"CMT: a dose into this compartment is not supported. {layout}": (
            _is_other(cmt, structure.dosed) & is_dose
        ),
        f"ADM: the dose is extravascular, and the model {model.name} has no depot (no KA). Use a "
        'model with one, or leave the route out in the mapping: [routes] PO = "skip". To give it '
        'straight into the blood, write "central".': (cmt == EXTRAVASCULAR) & (not structure.oral),
        f"CMT: a level from this compartment is not supported. {layout}": (
            _is_other(cmt, model.sampled) & (evid == LEVEL) & bool(model.sampled)
        ),
        f"SS: steady state with a lag (ALAG of {model.name}) longer than II is not supported. "
        "List the doses, or use ADDL.": _lags_beyond_interval(cohort, model),
    }
    if (records.rate < 0).any():
        checks |= _unmodelled(records, model)
    if len(model.outputs) > 1 or ("DVID" in cohort.covariates and not model.follows_nonmem):
        checks |= _unknown_outputs(cohort, model)
    return [(int(at), text) for text, found in checks.items() for at in np.flatnonzero(found)]


def _is_other(cmt: np.ndarray, numbers: tuple[int, ...]) -> np.ndarray:
    return np.logical_and.reduce([cmt > 0, *(cmt != number for number in numbers)])


def _unmodelled(records: Records, model: PopulationModel) -> dict[str, np.ndarray]:
    into, kinds = (
        records.compartments(model.structure),
        {MODELLED_RATE: "rate", MODELLED_DURATION: "duration"},
    )
    return {
        f"RATE: {code} asks for a modelled {kind}, and the model {model.name} has none for this "
        "compartment. Give the rate in mg/h, or the length of the infusion in DUR.": (
            (records.rate == code)
            & ~np.isin(into, [int(x[1:]) for x in model.structure.of_doses(kind[0].upper())])
        )
        for code, kind in kinds.items()
    }


def _unknown_outputs(cohort: Cohort, model: PopulationModel) -> dict[str, np.ndarray]:
    dvid = np.nan_to_num(np.asarray(cohort.covariates.get("DVID", 1.0)), nan=1)
    known = ", ".join(f"{i} for {name}" for i, name in enumerate(model.outputs or ["its level"], 1))
    unknown = ~np.isin(dvid, np.arange(max(len(model.outputs), 1)) + 1)
    text = f"DVID: the model {model.name} has no such output. Write {known}."
    return {text: unknown & (cohort.events["evid"].to_numpy() == LEVEL)}


def _lags_beyond_interval(cohort: Cohort, model: PopulationModel) -> np.ndarray:
    if not model.structure.dose_parameters or not cohort.events["ss"].any():
        return np.zeros(0, bool)
    cases = whole_courses(cohort, CaseOptions())
    terms, records = evaluate_terms(cases, model), cases.records
    typical = terms.typical_at(cases.events.of_record)
    lag = by_compartment(typical, "ALAG", records.compartments(model.structure), 0.0, np)
    return (records.ss > 0) & (records.ii > 0) & (lag > records.ii)


def require_usable(cases: Cases, model: PopulationModel, source: str) -> None:
    """Raise InputError if the model applies to none of `cases`. To fail on some is a status."""
    terms = evaluate_terms(cases, model)
    if not len(cases) or (terms.status == Status.OK).any():
        return
    cohort = cases.cohort
    if (terms.status == Status.MISSING_COVARIATE).all():
        emptiest = cohort.covariates[list(model.covariates)].count().idxmin()
        raise InputError(
            f"{source}: no patient has every covariate that the model {model.name} needs in time "
            f"for a fit. Fill in {emptiest}, or choose another model."
        )
    case = np.argmax(terms.status == Status.INVALID_PARAMETER)
    events = np.arange(cases.first_event[case], cases.last_event[case] + 1)
    problems = []
    for name, bad in impossible(model.structure, terms.typical).items():
        for event in events[bad[terms.run[events]]][:1]:
            problems.append(
                f"row {cases.column_at('row', event)}, patient "
                f"{cohort.courses['id'].iloc[cases.course[case]]}: the formula for {name} in the "
                f"model {model.name} gives {terms.typical_at(event)[name]:.4g}, not a "
                "positive number, and no patient fares better. Check the formula and the units."
            )
    raise InputError.listing(source, problems)
