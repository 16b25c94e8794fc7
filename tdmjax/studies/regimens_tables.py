"""The tables `regimens` and `best` of one shard."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from tdmjax.engine.cases import Cases
from tdmjax.methods.regimens_options import RegimenOptions
from tdmjax.methods.regimens_summary import COLUMNS, best_candidates
from tdmjax.runs import Index
from tdmjax.status import Status
from tdmjax.studies.regimens_cases import last_weights
from tdmjax.studies.tables import identifiers, numbers, status_column


class Answers(NamedTuple):
    """For a shard's cases, filled in batch by batch. Horizon 0 is steady state, and d is day d.

    Attributes
    ----------
    doses : mg.
    waits : hours from the last record to the first dose.
    """

    doses: Float[np.ndarray, "case dose"]
    waits: Float[np.ndarray, "schedule case"]
    summary: Float[np.ndarray, "column case schedule dose horizon"]
    n_levels: Index
    status: Index


def regimen_tables(cases: Cases, plan: RegimenOptions, answers: Answers) -> dict[str, pa.Table]:
    """`best` repeats each course's row for its best candidate at steady state."""
    case, schedule, dose, day = np.indices(answers.summary.shape[1:], np.int32).reshape(4, -1)
    best, ok = _best_rows(plan, answers), answers.status[case] == Status.OK
    candidate = _candidates(cases, plan, answers, case, schedule, dose)
    summary = np.where(ok, answers.summary.reshape(len(COLUMNS), -1), np.nan)
    table = pa.table(
        identifiers(cases, case)
        | {name: numbers(values) for name, values in candidate.items()}
        | {"steady_state": day == 0, "day": pa.array(day, mask=day == 0)}
        | {name: numbers(values) for name, values in zip(COLUMNS, summary, strict=True)}
        | {"best": ok & (np.arange(len(day)) - day == best[case])}
        | {"n_levels": answers.n_levels[case], "status": status_column(answers.status[case])}
    )
    chosen = table.take(best).drop_columns(["steady_state", "day", "best"])
    named = {name: numbers(np.where(ok[best], x[best], np.nan)) for name, x in candidate.items()}
    columns = dict(zip(chosen.column_names, chosen.columns, strict=True))
    return {"regimens": table, "best": pa.table(columns | named)}


def _best_rows(plan: RegimenOptions, answers: Answers) -> Index:
    n_cases, interval = len(answers.status), np.array(plan.schedules)[:, 0].repeat(len(plan.doses))
    steady = answers.summary[..., 0].reshape(len(COLUMNS), n_cases, len(interval))
    best = best_candidates(steady, interval, plan.targets)
    return (np.arange(n_cases) * len(interval) + best) * (plan.days + 1)


def _candidates(
    cases: Cases, plan: RegimenOptions, answers: Answers, case: Index, schedule: Index, dose: Index
) -> dict[str, np.ndarray]:
    interval, infusion = np.array(plan.schedules).T
    now = cases.cohort.events["time"].to_numpy()[cases.cutoff_record]
    weight = 1.0 if plan.dose_unit == "mg/kg" else last_weights(cases)[case]
    return {
        "dose": answers.doses[case, dose],
        "dose_per_kg": np.array(plan.doses)[dose] / weight,
        "interval": interval[schedule],
        "infusion_hours": infusion[schedule],
        "start": (now + answers.waits)[schedule, case],
    }
