"""A simulated cohort as an event table, a chunk of patients at a time."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator

from tdmjax.cohort.cohort import Cohort
from tdmjax.engine.backend import find_devices
from tdmjax.engine.cases import whole_courses
from tdmjax.engine.histories import Histories, build_histories
from tdmjax.engine.packing import Batch
from tdmjax.engine.predict import simulate_levels
from tdmjax.errors import InputError
from tdmjax.model.load import load_model
from tdmjax.model.population import PopulationModel
from tdmjax.pk.numeric_model import draw_etas, numeric_model
from tdmjax.progress import Progress
from tdmjax.runs import latest, run_starts
from tdmjax.settings.groups import CaseOptions, SimulationOptions
from tdmjax.simulation.patients import (
    WEEKS_PER_YEAR,
    draw_changes,
    draw_patients,
    population_of,
    recorded_covariates,
)
from tdmjax.simulation.schedule import (
    MOST_OCCASIONS,
    DosingProtocol,
    Kind,
    RecordTimes,
    draw_schedule,
    protocol_for,
)
from tdmjax.simulation.treatment import (
    DoseAdjustment,
    Prescription,
    Truth,
    rounded_to_digits,
    treat,
)
from tdmjax.variants import Arrays
from tdmjax.vocabulary import DOSE, LEVEL, OTHER

CHUNK = 10_000
"""Patients simulated at once. Each chunk has its own random stream."""

_CREATININE_LOG_SD = 0.1
# A published residual error includes the change within patients that its model left out. Where
# that change is simulated, half of the residual variance is taken to remain.
_ERROR_BESIDE_DRIFT = 0.5**0.5
_DECIMALS = {"WT": 2, "AGE": 3, "SCR": 2, "PF": 0}
_EVID = np.array([{Kind.LEVEL: LEVEL, Kind.DOSE: DOSE}.get(kind, OTHER) for kind in Kind], np.int8)


def simulate_chunks(
    patients: int, seed: int, options: SimulationOptions, progress: Progress
) -> Iterator[pd.DataFrame]:
    """The event table, in pieces of whole patients."""
    model = load_model(options.model)
    for first in range(0, patients, CHUNK):
        progress("Simulating", first // CHUNK, -(-patients // CHUNK))
        rng = np.random.default_rng([seed, first])
        table = _simulate(rng, min(CHUNK, patients - first), model, options)
        table["ID"] += first
        yield table


def _simulate(
    rng: Generator, size: int, model: PopulationModel, options: SimulationOptions
) -> pd.DataFrame:
    population = population_of(model) if options.population == "auto" else options.population
    names, protocol = recorded_covariates(model, population), protocol_for(model, population)
    patients = draw_patients(rng, size, model, population)
    schedule = draw_schedule(rng, size, protocol, options.dose_times == "irregular")
    prescription = _prescription(rng, model, protocol, patients["WT"], schedule.interval)
    change, rise = draw_changes(rng, schedule, options.drift)
    clearance = options.clearance_shift * np.exp(change)
    rise += rng.normal(0, _CREATININE_LOG_SD, len(rise))
    recorded = _covariates({name: patients[name] for name in names}, schedule, rise)
    exact = options.drift == "none"
    # With drift, creatinine is an effect of clearance, and must not act on it a second time.
    acting = recorded if exact else recorded | _at_start(patients, schedule)
    covariates = {name: acting[name] for name in model.covariates}
    cases = whole_courses(_unit_doses(schedule, protocol, covariates), CaseOptions())
    histories = build_histories(cases, model, every_event=True)
    error_scale = 1.0 if exact else _ERROR_BESIDE_DRIFT
    adjustment = DoseAdjustment(protocol.target, protocol.half_life, error_scale)
    levels = _treated(rng, histories, adjustment, prescription, clearance)
    events, true_level = _events(schedule, protocol, prescription, levels)
    sex = pd.Categorical.from_codes(recorded.pop("FEMALE").astype(np.int8), ["M", "F"])
    truth = _truth(histories, np.asarray(prescription.eta), clearance)
    return pd.DataFrame(events | recorded | {"SEX": sex, "TRUE_CONC": true_level} | truth)


def _prescription(
    rng: Generator,
    model: PopulationModel,
    protocol: DosingProtocol,
    weight: np.ndarray,
    interval: np.ndarray,
) -> Prescription:
    cholesky = numeric_model(model, n_occasions=MOST_OCCASIONS).cholesky
    eta = draw_etas(model, cholesky, len(weight), rng, rng)
    dose = rounded_to_digits(protocol.daily_dose * weight * interval / 24, 2, np)
    return Prescription._make([eta, dose, interval])


def _covariates(patients: Arrays, schedule: RecordTimes, rise: np.ndarray) -> Arrays:
    """Ages and creatinine are renewed when creatinine is measured, and carried forward."""
    measured = (schedule.kind == Kind.CREATININE) | run_starts(schedule.patient)
    patient, days = schedule.patient[measured], schedule.time[measured] / 24
    ratio, source = np.exp(rise[measured]), np.cumsum(measured) - 1
    factors = {"SCR": ratio, "CRCL": 1 / ratio}
    growth = {"PNA": days, "PMA": days / 7, "AGE": days / 7 / WEEKS_PER_YEAR}
    renewed = {
        name: values[patient] * factors.get(name, 1) + growth.get(name, 0)
        for name, values in patients.items()
    }
    return {name: values.round(_DECIMALS.get(name, 1))[source] for name, values in renewed.items()}


def _at_start(patients: Arrays, schedule: RecordTimes) -> Arrays:
    return {name: patients[name][schedule.patient] for name in ("SCR", "CRCL")}


def _unit_doses(schedule: RecordTimes, protocol: DosingProtocol, covariates: Arrays) -> Cohort:
    amount = (schedule.kind == Kind.DOSE).astype(float)
    events = {
        "course": schedule.patient.astype(np.int32),
        "time": schedule.time,
        "clock": schedule.time,
        "evid": _EVID[schedule.kind],
        "amt": amount,
        "rate": _rate(amount, protocol),
    }
    events |= dict.fromkeys(("dur", "ii"), 0.0) | {"dv": np.nan, "occ": np.nan}
    events |= dict.fromkeys(("addl", "ss", "cmt", "cens"), np.int8(0))
    courses = pd.DataFrame({"patient_key": np.zeros(len(schedule.interval), np.uint64)})
    return Cohort(courses, pd.DataFrame(events, copy=False), pd.DataFrame(covariates, copy=False))


def _rate(amount: np.ndarray, protocol: DosingProtocol) -> np.ndarray:
    return amount / protocol.infusion if protocol.infusion else 0 * amount


def _treated(
    rng: Generator,
    histories: Histories,
    adjustment: DoseAdjustment,
    prescription: Prescription,
    clearance: np.ndarray,
) -> np.ndarray:
    """What `treat` gives at each level. No event is implied, so events and records agree."""
    if histories.terms.status.any():
        raise InputError(
            f"model {histories.model.name}: a parameter stops being positive as age or creatinine "
            "changes. Bound it in the formula with max()."
        )
    events, levels = histories.cases.events, histories.cases.levels
    since_level = events.clock - events.clock[latest(events.is_level | events.opens_course)]
    by_step = clearance[histories.start], since_level[histories.start]
    uniform = rng.random(len(events.clock))[levels.event]

    def inputs(batch: Batch) -> tuple[DoseAdjustment, Truth]:
        own = Prescription._make(values[..., batch.lanes] for values in prescription)
        return adjustment, Truth._make(
            [own, *map(batch.by_step, by_step), uniform[batch.rows.level]]
        )

    return simulate_levels(histories, treat, inputs, find_devices("cpu")[0])


def _events(
    schedule: RecordTimes, protocol: DosingProtocol, prescription: Prescription, levels: np.ndarray
) -> tuple[Arrays, np.ndarray]:
    """The NONMEM columns, and the true concentration at each level."""
    is_level, opens = schedule.kind == Kind.LEVEL, run_starts(schedule.patient)
    level, true, dose = np.full((3, len(opens)), np.nan)
    level[is_level], true[is_level] = rounded_to_digits(levels[:, 1], 4, np), levels[:, 0]
    dose[is_level], dose[opens] = levels[:, 2], prescription.dose
    amount = dose.round(6)[latest(is_level | opens)] * (schedule.kind == Kind.DOSE)
    return {
        "ID": schedule.patient + 1,
        "TIME": schedule.time,
        "EVID": _EVID[schedule.kind],
        "AMT": amount,
        "RATE": _rate(amount, protocol),
        "DV": level,
    }, true


def _truth(histories: Histories, eta: np.ndarray, clearance: np.ndarray) -> Arrays:
    """Clearance, volume and the random effects at every record."""
    model, patient = histories.model, histories.cases.records.course
    names = model.etas
    own = eta[: len(names), patient]
    effects = {f"TRUE_ETA_{name}": own[j].copy() for j, name in enumerate(names)}
    varying = numeric_model(model).occasion_etas
    for position, j in enumerate(varying):
        deviation = eta[len(names) + position :: len(varying)][histories.iov_occasion, patient]
        effects[f"TRUE_KAPPA_{names[j]}"] = deviation
        own[j] += deviation
    terms = histories.terms.values[:, histories.terms.run]
    true = model.structure.parameters(terms, np.exp(own), np)
    return {"TRUE_CL": true["CL"] * clearance, "TRUE_V": true["V"]} | effects
