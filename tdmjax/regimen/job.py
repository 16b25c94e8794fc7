"""What `regimens` computes for one shard, and when a new regimen may start."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdmjax.cohort.cohort import Cohort
from tdmjax.engine.backend import call
from tdmjax.engine.cases import Cases, open_courses
from tdmjax.engine.histories import Histories, build_histories
from tdmjax.engine.packing import REPLICATE_LANES, Batch, Packer, Tasks
from tdmjax.errors import InputError
from tdmjax.evaluation.tally import Tally
from tdmjax.inference.posterior import MOST_NODES
from tdmjax.model.population import PopulationModel
from tdmjax.pk.events import hours_to_enter
from tdmjax.pk.kinetics import kinetics_of
from tdmjax.regimen import exposure, stepped
from tdmjax.regimen.dosing import Schedule
from tdmjax.regimen.summary import COLUMNS, Answers, last_weights, regimen_tables, summarise
from tdmjax.runner.jobs import ShardResult, count_misfits
from tdmjax.runs import any_by, latest, run_starts
from tdmjax.settings.groups import CaseOptions, RegimenOptions
from tdmjax.vocabulary import DOSE, LEVEL, RESET, RESET_AND_DOSE, ROUNDING_HOURS, Status

# A day needs a sort for every dose, and so gets one node in this many.
_THINNING = 4
# A case with a smaller effective sample size is run again with the most nodes, and then given up.
_FEWEST_EFFECTIVE = 200
# Where every dose is simulated, the nodes are resampled to this many.
_STEPPED_NODES = 512


@dataclass(frozen=True)
class RegimensJob:
    """`candidates` has every default filled in."""

    model: PopulationModel
    source: exposure.StateModel
    candidates: RegimenOptions
    options: CaseOptions

    def __call__(self, cohort: Cohort, device: Any) -> ShardResult:
        histories = build_histories(open_courses(cohort, self.options), self.model)
        self._require_short_lags(histories)
        answers, needs = self._blank(histories), self.source.needs
        packer = Packer(histories, device, needs.covariates)
        thorough = replace(self, source=replace(self.source, count=MOST_NODES))
        for job, due in ((self, Status.OK), (thorough, Status.POOR_INTEGRATION)):
            tasks = Tasks.under("all", np.flatnonzero(answers.status == due))
            for batch in packer.batches(tasks, needs, lanes=REPLICATE_LANES):
                job._fill(answers, batch, device)
        tables = regimen_tables(histories.cases, self.candidates, answers)
        return ShardResult(tables, Tally(), _counts(cohort, histories, answers))

    def _require_short_lags(self, histories: Histories) -> None:
        structure = self.model.structure
        into = structure.central if self.candidates.route == "iv" else structure.dosed[0]
        for name, what in ((f"ALAG{into}", "lag"), (f"D{into}", "input")):
            hours = np.max(np.nan_to_num(histories.terms.typical.get(name, 0.0), posinf=0))
            if hours >= min(self.candidates.intervals):
                raise InputError(
                    f"intervals: {name} of the model {self.model.name} reaches {hours:g} h, and "
                    f"every interval must be longer than the {what}. Leave out the shorter ones."
                )

    def _blank(self, histories: Histories) -> Answers:
        cases, candidates = histories.cases, self.candidates
        scale = last_weights(cases) if candidates.dose_unit == "mg/kg" else np.ones(len(cases))
        shape = len(COLUMNS), len(cases), len(candidates.schedules), len(candidates.doses)
        reasons = np.array([Status.NO_DOSE, Status.MISSING_COVARIATE], np.int8)
        return Answers(
            np.outer(scale, candidates.doses),
            waits(histories, np.array(candidates.schedules)[:, 0]),
            np.full((*shape, candidates.days + 1), np.nan),
            np.zeros(len(cases), np.int32),
            np.select(
                [_levels_without_dose(cases), np.isnan(scale)], reasons, histories.terms.status
            ),
        )

    def _fill(self, answers: Answers, batch: Batch, device: Any) -> None:
        chosen, model, case = batch.lanes[: len(batch.tasks)], batch.model.coarse(), batch.case
        values, weight, n_levels = call(exposure.present_states, device, self.source, model, case)
        patients = exposure.Patients(self.source, model, case, values)
        fill = self._by_scaling if scales_with_dose(self.model) else self._dose_by_dose
        fill(answers, batch, patients, weight, device)
        answers.status[chosen] = self._status(weight.T[: len(chosen)], answers.summary[:, chosen])
        answers.n_levels[chosen] = n_levels[: len(chosen)]

    def _by_scaling(
        self,
        answers: Answers,
        batch: Batch,
        patients: exposure.Patients,
        weight: np.ndarray,
        device: Any,
    ) -> None:
        chosen = batch.lanes[: len(batch.tasks)]
        weight = weight.T[: len(chosen)].copy()
        for i, schedule in enumerate(self._schedules()):
            wait = batch.padded(answers.waits[i, chosen])
            for day, parts in enumerate(self._horizons(patients, schedule, wait, device)):
                answers.summary[:, :, i, :, day][:, chosen] = summarise(
                    parts[:, :, : len(chosen)],
                    weight[:, : parts.shape[-1]],
                    answers.doses[chosen],
                    self.candidates,
                )

    def _dose_by_dose(
        self,
        answers: Answers,
        batch: Batch,
        patients: exposure.Patients,
        weight: np.ndarray,
        device: Any,
    ) -> None:
        chosen, ones = batch.lanes[: len(batch.tasks)], np.ones((len(batch.tasks), 1))
        if not self.source.exact:
            patients, weight = _resampled(patients, weight)

        def run(function: Any, *arguments: Any) -> Any:
            return call(function, device, *arguments)

        for i, schedule in enumerate(self._schedules()):
            for j, doses in enumerate(answers.doses[chosen].T):
                padded: list[Any] = [batch.padded(x) for x in (doses, answers.waits[i, chosen])]
                regimen = stepped.Regimen(schedule, *padded)
                for day, own in enumerate(
                    stepped.horizons(patients, regimen, self.candidates.days, run)
                ):
                    parts = np.maximum(own, 0).swapaxes(1, 2)[None, :, : len(chosen)]
                    summary = summarise(parts, weight.T[: len(chosen)], ones, self.candidates)
                    answers.summary[:, chosen, i, j, day] = summary[..., 0]

    def _schedules(self) -> list[Schedule]:
        to_depot = np.bool_(self.candidates.route == "oral") if self.model.structure.oral else None
        return [Schedule(*hours, to_depot) for hours in self.candidates.schedules]

    def _horizons(
        self, patients: exposure.Patients, schedule: Schedule, wait: np.ndarray, device: Any
    ) -> Iterator[np.ndarray]:
        """The exposure at steady state, and then on each day."""
        steady, peak_hours = call(exposure.steady_exposure, device, patients, schedule)
        yield steady
        few = slice(None if self.source.exact else self.source.count // _THINNING)
        patients = patients._replace(values=patients.values[:, few].copy())
        for day in range(1, self.candidates.days + 1):
            yield call(
                exposure.day_exposure, device, patients, schedule, wait, day, peak_hours[few]
            )

    def _status(self, weight: np.ndarray, summary: np.ndarray) -> np.ndarray:
        poor = ((weight**2).sum(axis=1) * _FEWEST_EFFECTIVE > 1) & (not self.source.exact)
        broken = np.isnan(summary).any(axis=(0, 2, 3, 4)) | np.isinf(summary[..., 1:]).any(
            axis=(0, 2, 3, 4)
        )
        return np.select([poor, broken], [Status.POOR_INTEGRATION, Status.NOT_FINITE], Status.OK)


def scales_with_dose(model: PopulationModel) -> bool:
    """Whether one simulation of a dose of 1 mg serves every dose of a schedule."""
    structure = model.structure
    is_plain = not (structure.of_doses("D") or structure.of_doses("R") or structure.reads_time)
    return is_plain and kinetics_of(structure).linear


def _resampled(
    patients: exposure.Patients, weight: np.ndarray
) -> tuple[exposure.Patients, np.ndarray]:
    """Nodes of equal weight, at even steps through the order of the drug that they leave.

    Exposure follows that order closely, so few such nodes give its quantiles well.
    """
    values, model = np.asarray(patients.values), patients.model
    central = len(model.cholesky) + isinstance(patients.source, exposure.KalmanStates)
    order = np.lexsort((values[0], np.nan_to_num(values[central])), axis=0)
    below = np.take_along_axis(np.nan_to_num(weight), order, 0).cumsum(axis=0)
    shares = (np.arange(_STEPPED_NODES) + 0.5) / _STEPPED_NODES
    ranks = np.transpose([np.searchsorted(own, shares) for own in below.T]).clip(max=len(order) - 1)
    kept: Any = np.take_along_axis(values, np.take_along_axis(order, ranks, 0)[None], 1)
    return patients._replace(values=kept), np.full(ranks.shape, 1 / _STEPPED_NODES)


def _counts(cohort: Cohort, histories: Histories, answers: Answers) -> Counter[str]:
    ok = answers.status == Status.OK
    counts, fitted = count_misfits(histories), answers.n_levels[ok]
    counts.update(f"fits/{Status(code).label}" for code in answers.status.tolist())
    counts["courses_from_the_prior_alone"] = int((fitted == 0).sum())
    likeliest = answers.summary[COLUMNS.index("probability"), ok, ..., 0].max(axis=(1, 2))
    counts["courses_unlikely_to_meet_the_target"] = int((likeliest < 0.5).sum())
    counts["levels_fitted"] = int(fitted.sum())
    counts["left_out/levels_not_fitted"] = int(
        (cohort.events["evid"] == LEVEL).sum() - fitted.sum()
    )
    counts["left_out/doses_after_the_last_record"] = int(doses_not_yet_due(cohort).sum())
    return counts


def doses_not_yet_due(cohort: Cohort) -> np.ndarray:
    """For each record, how many doses of its ADDL fall after the course's last record."""
    course, clock, addl, ii, evid, ss = (
        cohort.events[name].to_numpy() for name in ("course", "clock", "addl", "ii", "evid", "ss")
    )
    last = np.searchsorted(course, course, side="right") - 1
    due = np.floor((clock[last] - clock + ROUNDING_HOURS) / np.where(ii > 0, ii, np.inf))
    standing = latest((evid >= RESET) | (ss == 1))[last] <= np.arange(len(course))
    return (np.maximum(addl - due, 0) * standing).astype(addl.dtype)


def waits(histories: Histories, intervals: np.ndarray) -> np.ndarray:
    """Hours from the last record to the first new dose, [interval, case].

    That is one interval after the last dose began, but not before the last record, nor before
    every recorded dose has gone in, with its typical lag.
    """
    records, events = histories.cases.records, histories.cases.events
    episodes = np.flatnonzero(events.empties | events.opens_course)
    current = np.append(run_starts(records.course[events.record[episodes]])[1:], True)
    given = np.where(events.is_dose & (records.amt[events.source] > 0), events.clock, np.nan)
    began = np.fmax.reduceat(given, episodes)[current]
    typical = histories.terms.typical_at(events.of_record)
    hours = hours_to_enter(records, typical, histories.model)
    ended = np.fmax.reduceat(given + hours[events.source], episodes)[current]
    now = events.clock[histories.cases.cutoff_event]
    return np.fmax(np.fmax(began + intervals[:, None], ended) - now, 0.0)


def _levels_without_dose(cases: Cases) -> np.ndarray:
    """Whether each course has a measured level but no dose, so that its drug is unexplained."""
    events, courses = cases.cohort.events, len(cases)
    course, measured = events["course"].to_numpy(), events["dv"].notna().to_numpy()
    dosed = any_by(course, events["evid"].isin([DOSE, RESET_AND_DOSE]).to_numpy(), courses)
    return any_by(course, measured, courses) & ~dosed
