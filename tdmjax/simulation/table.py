"""A simulated cohort as an event table, a chunk of patients at a time."""

from collections.abc import Iterator
from typing import Any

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
from tdmjax.pk.events import MODELLED_DURATION
from tdmjax.pk.numeric_model import draw_etas, numeric_model
from tdmjax.progress import Progress
from tdmjax.runs import earliest, latest, run_starts
from tdmjax.settings.groups import CaseOptions, SimulationOptions
from tdmjax.simulation.covariates import BASIC, column_of, recorded_covariates, stated_units
from tdmjax.simulation.limits import physical_parameters, refuse_unsuited
from tdmjax.simulation.patients import WEEKS_PER_YEAR, draw_changes, draw_patients, population_of
from tdmjax.simulation.schedule import (
    MOST_OCCASIONS,
    DosingProtocol,
    Kind,
    RecordTimes,
    draw_schedule,
    has_own_duration,
    protocol_for,
)
from tdmjax.simulation.treatment import (
    DoseAdjustment,
    Prescription,
    TroughAdjustment,
    Truth,
    rounded_to_digits,
    treat,
)
from tdmjax.variants import Arrays
from tdmjax.vocabulary import AS_WRITTEN, DOSE, LEVEL, OTHER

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
    refuse_unsuited(model, options)
    for first in range(0, patients, CHUNK):
        progress("Simulating", first // CHUNK, -(-patients // CHUNK))
        rng = np.random.default_rng([seed, first])
        yield _simulate(rng, np.arange(first, min(first + CHUNK, patients)) + 1, model, options)


def _simulate(
    rng: Generator, ids: np.ndarray, model: PopulationModel, options: SimulationOptions
) -> pd.DataFrame:
    population = population_of(model) if options.population == "auto" else options.population
    names, protocol = recorded_covariates(model, population), protocol_for(model, population)
    patients = draw_patients(rng, len(ids), model, population)
    routine = draw_schedule(rng, len(ids), protocol, options.dose_times == "irregular")
    schedule = routine.stretched(protocol.stretch)
    prescription = _prescription(rng, model, protocol, patients["WT"], schedule.interval)
    change, rise = draw_changes(rng, routine, options.drift)
    clearance = options.clearance_shift * np.exp(change)
    rise += rng.normal(0, _CREATININE_LOG_SD, len(rise))
    recorded = _covariates({name: patients[name] for name in names}, schedule, rise)
    exact = options.drift == "none"
    # With drift, creatinine is an effect of clearance, and must not act on it a second time.
    acting = recorded if exact else recorded | _at_start(patients, schedule)
    planned = {"ID": ids[schedule.patient], "TIME": schedule.time, "EVID": _EVID[schedule.kind]}
    reads_occasion = "OCC" in {*model.record_items, *map(column_of, model.covariates)}
    occasions = {"OCC": _occasions(schedule)} if reads_occasion else {}
    cohort = _unit_doses(model, schedule, protocol, acting | planned | occasions)
    histories = build_histories(whole_courses(cohort, CaseOptions()), model, every_event=True)
    kind = TroughAdjustment if protocol.by_troughs else DoseAdjustment
    adjustment = kind(protocol.target, protocol.half_life, 1.0 if exact else _ERROR_BESIDE_DRIFT)
    levels = _treated(rng, histories, adjustment, prescription, clearance)
    amount, level, true_level = _doses_and_levels(schedule, prescription, levels)
    events = planned | {"AMT": amount, "RATE": _rate(model, amount, protocol), "DV": level}
    truth = {"TRUE_CONC": true_level} | _truth(histories, np.asarray(prescription.eta), clearance)
    table = pd.DataFrame(events | occasions | _with_sex(model, recorded) | truth)
    for name, unit in stated_units(model):
        table[f"{name}_UNIT"] = pd.Categorical.from_codes(np.zeros(len(table), np.int8), [unit])
    return table


def _with_sex(model: PopulationModel, recorded: Arrays) -> dict[str, Any]:
    """SEX as M or F in place of FEMALE, unless the model reads a number by either name."""
    if "SEX" in recorded or "FEMALE" + AS_WRITTEN in model.covariates:
        return dict(recorded)
    sex = pd.Categorical.from_codes(recorded["FEMALE"].astype(np.int8), ["M", "F"])
    return {name: values for name, values in recorded.items() if name != "FEMALE"} | {"SEX": sex}


def _occasions(schedule: RecordTimes) -> np.ndarray:
    """The occasion, from 1, of the next level. Past a patient's last level it stays the same."""
    is_level, opens = schedule.kind == Kind.LEVEL, run_starts(schedule.patient)
    # The levels of one occasion follow the same dose.
    begins = np.zeros(len(opens), bool)
    begins[is_level] = run_starts(np.cumsum(schedule.kind == Kind.DOSE)[is_level])
    begun = np.cumsum(begins)
    return (begun - begun[latest(opens)])[earliest(is_level | np.roll(opens, -1))]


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
    recorded = {name: _as_charted(name, values)[source] for name, values in renewed.items()}
    if "DAY1" in recorded:
        recorded["DAY1"] *= schedule.time < 24
    return recorded


def _as_charted(name: str, values: np.ndarray) -> np.ndarray:
    if name in BASIC:
        return values.round(_DECIMALS.get(name, 1))
    rounded = np.sign(values) * rounded_to_digits(np.where(values == 0, 1, abs(values)), 3, np)
    return np.where(values % 1 == 0, values, rounded)


def _at_start(patients: Arrays, schedule: RecordTimes) -> Arrays:
    return {name: patients[name][schedule.patient] for name in ("SCR", "CRCL")}


def _unit_doses(
    model: PopulationModel, schedule: RecordTimes, protocol: DosingProtocol, columns: Arrays
) -> Cohort:
    amount = (schedule.kind == Kind.DOSE).astype(float)
    covariates = {name: np.asarray(columns[column_of(name)], float) for name in model.covariates}
    events = {
        "course": schedule.patient.astype(np.int32),
        "time": schedule.time,
        "clock": schedule.time,
        "evid": _EVID[schedule.kind],
        "amt": amount,
        "rate": _rate(model, amount, protocol),
    }
    events |= dict.fromkeys(("dur", "ii"), 0.0) | {
        "dv": np.nan,
        "occ": 1.0 * columns.get("OCC", np.nan),
    }
    events |= dict.fromkeys(("addl", "ss", "cmt", "cens"), np.int8(0))
    courses = pd.DataFrame({"patient_key": np.zeros(len(schedule.interval), np.uint64)})
    return Cohort(courses, pd.DataFrame(events, copy=False), pd.DataFrame(covariates, copy=False))


def _rate(model: PopulationModel, amount: np.ndarray, protocol: DosingProtocol) -> np.ndarray:
    if model.follows_nonmem and has_own_duration(model):
        return np.where(amount > 0, MODELLED_DURATION, 0.0)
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

    treated = simulate_levels(histories, treat, inputs, find_devices("cpu")[0])
    if not np.isfinite(treated[:, 0]).all():
        raise InputError(
            f"model {histories.model.name}: some simulated levels are not numbers, because a "
            "formula has no value or the solver failed. Check the formulas over the whole range "
            "of the etas, and that [monitoring] has a regimen that suits the drug."
        )
    return treated


def _doses_and_levels(
    schedule: RecordTimes, prescription: Prescription, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At every record: AMT, DV, and the true concentration."""
    is_level, opens = schedule.kind == Kind.LEVEL, run_starts(schedule.patient)
    level, true, dose = np.full((3, len(opens)), np.nan)
    level[is_level], true[is_level] = rounded_to_digits(levels[:, 1], 4, np), levels[:, 0]
    dose[is_level], dose[opens] = levels[:, 2], prescription.dose
    dose = np.where(dose < 1e-3, dose.round(15), dose.round(6))
    return dose[latest(is_level | opens)] * (schedule.kind == Kind.DOSE), level, true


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
    true = model.structure.parameters(terms, np.exp(own), np, histories.cases.events.clock)
    physical = physical_parameters(model)
    sizes = {"TRUE_CL": true["CL"] * clearance} if "CL" in physical else {}
    sizes = sizes or {"TRUE_CL_FACTOR": clearance}
    return sizes | ({"TRUE_V": true["V"]} if "V" in physical else {}) | effects
