"""Covariates between their records, and what a model makes of them. No JAX is needed."""

from dataclasses import dataclass

import numpy as np

from tdmjax.engine.cases import Cases
from tdmjax.model.population import DOSE_PARAMETERS, PopulationModel
from tdmjax.runs import Index, earliest, latest, run_starts
from tdmjax.status import Status


def carried_forward(values: np.ndarray, opens_course: np.ndarray) -> np.ndarray:
    """Each record's latest value within its course; NaN before the first."""
    missing = np.isnan(values)
    return values[latest(~missing | opens_course)] if missing.any() else values


@dataclass(frozen=True)
class Terms:
    """A model's eta-free terms, evaluated once for each run of records with equal covariates.

    Attributes
    ----------
    values : [term, run].
    run : for each record, its column of `values`.
    typical : the PK parameters of each run at eta = 0.
    status : for each case, `OK` or why this model cannot be applied to it.
    outside : for each case, whether the patient is outside the model's population at the cut-off.
    """

    values: np.ndarray
    run: Index
    typical: dict[str, np.ndarray]
    status: Index
    outside: np.ndarray


def evaluate_terms(cases: Cases, model: PopulationModel) -> Terms:
    """Before its first record a covariate takes that record's value, if the fit may know it."""
    opens, clock = run_starts(cases.records.course), cases.records.clock
    columns, known = {}, np.ones(len(cases), bool)
    for name in model.covariates:
        values = carried_forward(cases.cohort.covariates[name].to_numpy(), opens)
        if np.isnan(values[opens]).any():
            first = earliest(~np.isnan(values) | np.append(opens[1:], True))
            values, since = values[first], first[cases.course_record]
            known &= ~np.isnan(values[since]) & (clock[since] <= clock[cases.cutoff_record])
        columns[name] = values
    changes = np.logical_or.reduce([opens, *map(run_starts, columns.values())])
    run, distinct = np.cumsum(changes) - 1, np.flatnonzero(changes)
    columns = {name: values[distinct] for name, values in columns.items()}
    values = model.terms(columns, len(distinct))
    with np.errstate(all="ignore"):
        typical = model.structure.parameters(values, np.ones(len(model.etas)), np)
    invalid = np.append(0, np.cumsum(np.logical_or.reduce(list(impossible(typical).values()))))
    valid = invalid[run[cases.last_record] + 1] == invalid[run[cases.course_record]]
    reasons = [Status.MISSING_COVARIATE, Status.INVALID_PARAMETER]
    status = np.select([~known, ~valid], reasons, Status.OK).astype(np.int8)
    return Terms(values, run, typical, status, _outside(cases, model, opens))


def impossible(typical: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where each parameter is not a positive number. A lag or a bioavailability may be 0."""
    return {
        name: ~(np.isfinite(value) & ((value >= 0) if name in DOSE_PARAMETERS else (value > 0)))
        for name, value in typical.items()
    }


def _outside(cases: Cases, model: PopulationModel, opens: np.ndarray) -> np.ndarray:
    table = cases.cohort.covariates.select_dtypes("number")
    at_cutoff = {
        name: carried_forward(table[name].to_numpy(), opens)[cases.cutoff_record]
        for name in model.ranges
        if name in table
    }
    return np.broadcast_to(model.outside_population(at_cutoff), len(cases))


def misfits(cases: Cases, terms: Terms) -> dict[str, int]:
    """How many courses have a case to which the model does not apply, or was not meant to."""
    kinds = {
        "courses_outside_population": terms.outside,
        "courses_missing_a_covariate": terms.status == Status.MISSING_COVARIATE,
        "courses_with_an_invalid_parameter": terms.status == Status.INVALID_PARAMETER,
    }
    return {kind: len(np.unique(cases.course[found])) for kind, found in kinds.items()}
