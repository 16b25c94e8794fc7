"""What each command computes for one shard. A job is picklable, and may run on another machine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tdmjax.cohort.cohort import Cohort, output_values
from tdmjax.diagnostics.samples import scored_sample, shard_samples
from tdmjax.engine.cases import Cases, forecast_cases, whole_courses
from tdmjax.engine.covariates import misfits
from tdmjax.engine.histories import Histories, build_histories
from tdmjax.engine.run import run_methods
from tdmjax.evaluation.errors import scored_by_any
from tdmjax.evaluation.evaluate import tally
from tdmjax.evaluation.strata import Plan
from tdmjax.evaluation.tally import Tally
from tdmjax.methods.averaging import combine_models
from tdmjax.methods.base import Columns, Method
from tdmjax.methods.map import Estimation
from tdmjax.model.population import PopulationModel
from tdmjax.registry import CONVENTIONAL_ALL, FLATTENED, REFERENCES
from tdmjax.runner.tables import (
    describe_levels,
    describe_targets,
    identifiers,
    numbers,
    status_column,
    study_tables,
)
from tdmjax.runs import run_starts
from tdmjax.settings.groups import REGRESSION_COVARIATES, CaseOptions
from tdmjax.variants import SPREAD, VariantResult
from tdmjax.vocabulary import LEVEL, Status


class ShardResult(NamedTuple):
    """`counts` go to the manifest; a key "a/b" is nested there."""

    tables: dict[str, pa.Table]
    tally: Tally
    counts: Counter[str]


class Job(Protocol):
    def __call__(self, cohort: Cohort, device: Any) -> ShardResult: ...


class ModelMethods(NamedTuple):
    """A model, the methods that forecast from it, and what a manifest says of their training."""

    model: PopulationModel
    methods: Sequence[Method]
    learned: dict[str, dict[str, Any]]
    notices: list[str]


@dataclass(frozen=True)
class StudyJob:
    entries: Sequence[ModelMethods]
    schemes: Sequence[str]
    options: CaseOptions
    plan: Plan
    average_models: bool
    sampled_key: int = 0
    described_key: int = 0

    def __call__(self, cohort: Cohort, device: Any) -> ShardResult:
        cases = forecast_cases(cohort, self.options)
        counts = count_cases(cases)
        if not len(cases):
            return ShardResult({}, Tally(), counts)
        results: list[VariantResult] = []
        for entry in self.entries:
            histories = build_histories(cases, entry.model)
            results += (own := run_methods(histories, entry.methods, self.schemes, device))
            counts.update(count_misfits(histories))
            counts.update(count_unfitted(cases, own))
        if not results:  # no method runs under these schemes
            return ShardResult({}, Tally(), counts)
        if self.average_models:
            results += self._combined(results)
        strata = [by.column for by in self.plan.stratifiers]
        targets = describe_targets(cases, [*REGRESSION_COVARIATES, *strata])
        wanted = cases.is_of_output[cases.targets[1]]
        if not wanted.any():
            return ShardResult({}, Tally(), counts)
        if not wanted.all():
            targets = targets[wanted].reset_index(drop=True)
            results = [one.of_targets(wanted) for one in results]
        tables = study_tables(cases, targets, results, self._columns())
        tables |= shard_samples(cases, targets, results, self.sampled_key)
        scored = wanted.copy()
        scored[wanted] = scored_by_any(targets, results, self.plan.options)
        tables |= scored_sample(cases, scored, self.described_key)
        counts.update(count_scored(cases, scored))
        return ShardResult(tables, tally(targets, results, self.plan), counts)

    def _combined(self, results: list[VariantResult]) -> list[VariantResult]:
        """Models are combined only where they fitted the same levels by the same method."""
        groups: dict[tuple[str, str], list[VariantResult]] = {}
        for one in results:
            if one.variant.method in REFERENCES:
                groups.setdefault((one.variant.method, one.variant.levels), []).append(one)
        return [one for alike in groups.values() for one in combine_models(alike)]

    def _columns(self) -> Columns:
        """The same in every shard, whatever its cases turn out to give."""
        etas = (f"eta_{name}" for entry in self.entries for name in entry.model.etas)
        weights = ("weight", "model_weight") if self.average_models else ("weight",)
        per_fit = (*etas, "objective", *weights)
        always = Columns(per_fit, ("forecast", *SPREAD))
        declared = [always, *(method.columns for entry in self.entries for method in entry.methods)]
        return Columns(
            *(tuple(dict.fromkeys(sum(names, ()))) for names in zip(*declared, strict=True))
        )


@dataclass(frozen=True)
class FitJob:
    model: PopulationModel
    method: Method
    options: CaseOptions

    def __call__(self, cohort: Cohort, device: Any) -> ShardResult:
        cases = whole_courses(cohort, self.options).under(self.model)
        histories = build_histories(cases, self.model)
        (fit,) = run_methods(histories, [self.method], ["all"], device)
        case, level = cases.fitted_levels
        names = [*(f"eta_{name}" for name in self.model.etas), *self.method.columns.per_fit]
        parameters = identifiers(cases, cases.course) | _filled(fit.per_fit, names, len(cases))
        parameters |= {"n_levels": fit.n_levels, "status": status_column(fit.status)}
        predictions = describe_levels(cases, level)
        if column := self.model.output_column:
            record = cases.events.record[cases.levels.event[level]]
            predictions["output"] = pa.array(output_values(cohort, column)[record])
        predictions |= _filled(fit.per_level, self.method.columns.per_level, len(level))
        predictions["status"] = status_column(
            np.where(
                cases.levels.dosed[level] | cases.fits_undosed,
                fit.status[case],
                np.int8(Status.NO_DOSE),
            )
        )
        counts = count_misfits(histories)
        counts.update(f"fits/{Status(code).label}" for code in fit.status.tolist())
        counts.update({"levels_fitted": int(fit.n_levels.sum())})
        counts.update({"levels_not_fitted": len(level) - counts["levels_fitted"]})
        counts.update(_count_unusable(cases) | count_unfitted(cases, [fit]))
        tables = {"parameters": pa.table(parameters), "predictions": pa.table(predictions)}
        return ShardResult(tables, Tally(), counts)


def _filled(columns: dict[str, np.ndarray], names: Sequence[str], size: int) -> dict[str, pa.Array]:
    return {name: numbers(columns.get(name, np.full(size, np.nan))) for name in names}


def count_cases(cases: Cases) -> Counter[str]:
    """What a study uses of a shard, and what it does not."""
    studied = len(np.unique(cases.course))
    counts = {
        "cases": len(cases),
        "courses_forecast": studied,
        "levels_forecast": int(np.count_nonzero(cases.is_of_output[cases.targets[1]])),
        "left_out/courses_with_under_two_occasions": len(cases.cohort.courses) - studied,
    }
    if cases.options.output:
        counts["left_out/levels_of_other_outputs_fitted_only"] = int((~cases.is_of_output).sum())
    return Counter(counts | _count_unusable(cases))


def _count_unusable(cases: Cases) -> dict[str, int]:
    """The levels that no fit is given."""
    undosed = np.count_nonzero(cases.records.evid == LEVEL) - np.count_nonzero(
        cases.levels.dosed | cases.fits_undosed
    )
    counts = {"left_out/levels_before_any_dose": int(undosed)}
    if cases.options.censored == "drop":
        level = cases.fitted_levels[1]
        dropped = cases.levels.dosed[level] & ~cases.is_fittable[level]
        counts["left_out/censored_levels_not_fitted"] = int(np.count_nonzero(dropped))
    return counts


def count_unfitted(cases: Cases, results: Sequence[VariantResult]) -> dict[str, int]:
    """The levels that a MAP fit of all levels was given, and that no etas could explain."""
    maps = (Estimation.labels[0].method, FLATTENED, *REFERENCES)
    fit = next((x for x in results if x.variant.levels == "all" and x.variant.method in maps), None)
    if fit is None:
        return {}
    oldest = cases.oldest(fit.variant.method == CONVENTIONAL_ALL)
    given = np.append(0, np.cumsum(cases.is_fittable))
    ran = np.isin(fit.status, (Status.OK, Status.NO_USABLE_LEVEL))
    # Where each fit has the levels of the one before, the last has all that were left out.
    counted = ran & np.append(oldest[1:] != oldest[:-1], True) if len(cases.targets[0]) else ran
    unfitted = (given[cases.cut] - given[oldest] - fit.n_levels)[counted].sum()
    return {f"levels_with_no_likelihood/{fit.variant.model}": int(unfitted)}


def count_scored(cases: Cases, scored: np.ndarray) -> Counter[str]:
    """The levels of which any forecast was scored, and their courses."""
    courses = np.count_nonzero(run_starts(cases.course[cases.targets[0][scored]]))
    return Counter(courses_scored=int(courses), levels_scored=int(np.count_nonzero(scored)))


def count_misfits(histories: Histories) -> Counter[str]:
    counts = misfits((histories.cases, histories.terms))
    return Counter({f"{kind}/{histories.model.name}": count for kind, count in counts.items()})
