"""What formulas read of the records themselves, and the values that they carry between records.

In a stream's own data only written records have these. Otherwise every event has them, so
that an implied dose is like a listed one.
"""

from collections.abc import Mapping

import numpy as np

from tdmjax.engine.cases import Cases
from tdmjax.model.population import PopulationModel
from tdmjax.runs import earliest, latest, run_starts
from tdmjax.vocabulary import DOSE, LEVEL

# These describe a dose, and are 0 at a sample that closes a course.
_OF_A_DOSE = ("AMT", "RATE", "DUR", "II", "SS", "ADDL")


def record_item(cases: Cases, model: PopulationModel, name: str) -> np.ndarray:
    """At every event, in mg and hours; NaN at an event that does not have its own."""
    records, events = cases.records, cases.events
    if name == "FIRST_DOSE":
        first = earliest(events.is_dose | events.closes_course)[latest(events.opens_course)]
        return events.clock[first]
    origin = (records.time - records.clock)[events.record]
    evid = np.where(events.is_written, records.evid[events.record], DOSE * events.is_dose)
    is_added = events.is_level & ~events.is_written
    match name:
        case "ORIGIN":
            return origin
        case "RECORD_TIME":
            values = np.where(events.is_written, records.time[events.record], origin + events.clock)
        case "NEW_COURSE":
            values = events.opens_course
        case "EVID" | "MDV":
            values = evid if name == "EVID" else evid != LEVEL
        case "CMT":
            own = records.compartments(model.structure)[events.source]
            values = np.where(is_added, model.structure.central, own)
        case "DVID":
            own = np.asarray(cases.cohort.covariates.get("DVID", np.ones(len(records.time))))
            values = np.where(is_added, 1, np.nan_to_num(own, nan=1)[events.source])
        case "OCC":
            occ = cases.cohort.events["occ"].to_numpy()
            given = latest(~np.isnan(occ) | run_starts(records.course))
            values = np.nan_to_num(occ[given])[events.record]
        case _:
            assert name in _OF_A_DOSE
            values = getattr(records, name.lower())[events.source] * events.is_dose
    has_own = events.is_written | is_added | model.counts_implied_doses
    return np.where(has_own, values, np.nan)


def carried_values(
    cases: Cases, model: PopulationModel, columns: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Each `previous` of the model, laid out like `record_item`. It is 0 at a course's start.

    All courses go through their records together.
    """
    if model.carried is None:
        return {}
    events, (keys, program) = cases.events, model.carried
    rows = np.flatnonzero(events.is_written | events.is_level | model.counts_implied_doses)
    continues = np.append(~events.opens_course[rows], False)
    values = np.full((len(keys), len(events.clock)), np.nan)
    read = {name: columns[name] for name in {step.key for step in program.steps} & columns.keys()}
    place = np.flatnonzero(~continues[:-1])
    previous = np.zeros((len(keys), len(place)))
    while len(place):
        values[:, rows[place]] = previous
        known = {name: column[rows[place]] for name, column in read.items()}
        following = model.evaluate(program, known | dict(zip(keys, previous, strict=True)))
        going = continues[place + 1]
        previous = np.array([np.broadcast_to(x, len(place))[going] for x in following])
        place = place[going] + 1
    return dict(zip(keys, values, strict=True))
