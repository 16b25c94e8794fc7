"""The `study`, `sweep` and `demo` commands."""

import os
from collections.abc import Callable
from typing import Unpack

from tdmjax.cohort.read import CohortArgument
from tdmjax.commands import reporter, with_keywords
from tdmjax.diagnostics.samples import SAMPLED_PATIENTS, SAMPLES, descriptive_tables, highest_key
from tdmjax.display import Display
from tdmjax.engine.cases import forecast_cases
from tdmjax.errors import InputError
from tdmjax.evaluation.evaluate import Evaluation, evaluate, evaluate_sweep
from tdmjax.evaluation.strata import Plan, make_plan
from tdmjax.evaluation.tally import Tally
from tdmjax.methods.first_order import FirstOrder
from tdmjax.model.load import ModelsArgument
from tdmjax.progress import Progress, showing
from tdmjax.registry import FLATTENED, REFERENCES, WEIGHTED
from tdmjax.runner.jobs import StudyJob
from tdmjax.runner.manifest import Conclusions, nested
from tdmjax.runner.result import Result, StoredTable, read_parts
from tdmjax.runner.run import Run, prepare_methods, running, training_record
from tdmjax.runner.sweep import SweepJob
from tdmjax.runner.tables import describe_targets
from tdmjax.settings.commands import DemoSettings, StudySettings, SweepSettings, settings_for
from tdmjax.settings.keywords import DemoKeywords, StudyKeywords, SweepKeywords


@with_keywords(StudySettings)
def study(
    cohort: CohortArgument,
    model: ModelsArgument = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[StudyKeywords],
) -> Result:
    """Forecast each next occasion by every method, then score and compare the forecasts.

    Parameters
    ----------
    cohort
        An event table as a path or a DataFrame, hospital tables as a folder or a dict of
        DataFrames, the `cohort` that `check` gave, a control stream with its data, or a TOML file
        that declares the whole study.

    Returns
    -------
    Result
        With the tables `metrics`, `comparisons`, `schemes`, `ranking`, `regression`, `forecasts`
        and others. It is written to `out` if that is given.
    """
    source, settings = settings_for(StudySettings, cohort, {"model": model, **options})
    with running("study", source, settings, progress) as run:
        return run.conclude(*_tables(run, StudyJob, evaluate), reporter(settings.report))


@with_keywords(SweepSettings)
def sweep(
    cohort: CohortArgument,
    model: ModelsArgument = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[SweepKeywords],
) -> Result:
    """rBias and rRMSE over a grid of `flat_coefs`, and the best of them, keeping no forecast.

    It takes the cohorts of `study`, and returns the tables `metrics`, `comparisons`, `best` and
    `failures`. With `process_variances`, the Kalman filter is swept as well.
    """
    source, settings = settings_for(SweepSettings, cohort, {"model": model, **options})
    with running("sweep", source, settings, progress) as run:
        return run.conclude(*_tables(run, SweepJob, evaluate_sweep), reporter(settings.report))


@with_keywords(DemoSettings)
def demo(
    out: str | os.PathLike[str] | None = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[DemoKeywords],
) -> Result:
    """Simulate a cohort like the paper's and run the whole study on it.

    The cohort is kept with the results, as the table `cohort`.
    """
    from tdmjax.commands.simulate import simulate  # slow to import, and no study needs it

    given = DemoSettings.of(out=out, **options)
    settings = StudySettings.of(model="le2014", **given.model_dump(exclude={"patients"}))
    with showing(progress) as progress:
        cohort = simulate(given.patients, seed=given.seed, progress=progress)
        with running("study", cohort, settings, progress) as run:
            tables, conclusions = _tables(run, StudyJob, evaluate)
            conclusions["notices"].insert(0, _NOTICE)
            return run.conclude(tables | {"cohort": cohort}, conclusions, reporter(settings.report))


def _tables(
    run: Run[StudySettings], kind: type[StudyJob], evaluator: Callable[[Tally, Plan], Evaluation]
) -> tuple[dict[str, StoredTable], Conclusions]:
    settings, notices = run.settings, _notices(run.settings)
    sample = run.sample(forecast_cases)
    targets = describe_targets(sample, list(sample.cohort.covariates))
    display = Display.recorded_in(run.manifest)
    plan = make_plan(settings.scoring, targets, run.survey.account.unread, display)
    entries = [prepare_methods(run, model, sample) for model in run.models]
    keys = sample.cohort.courses["patient_key"]
    highest = highest_key(keys, SAMPLED_PATIENTS), int(keys.max())
    finished = run.compute(
        kind(entries, settings.levels, settings.cases, plan, settings.average_models, *highest)
    )
    if not finished.tally.sums:
        raise _nothing_to_forecast(run, bool(finished.counts["cases"]))
    run.progress("Scoring", 0, None)
    evaluation = evaluator(finished.tally, plan)
    scored = finished.tally.count_patients(*finished.tally.of_kind("metrics"))
    conclusions = training_record(entries) | {
        "notices": [
            *notices,
            *(x for entry in entries for x in entry.notices),
            *evaluation.notices,
        ],
        "counts": nested(finished.counts) | {"patients_scored": scored},
        "on_all_levels": settings.on_all_levels(),
    }
    tables: dict[str, StoredTable] = {**evaluation.tables}
    tables |= {name: parts for name, parts in finished.parts.items() if name not in SAMPLES}
    if settings.report:
        run.progress("Reporting", 0, None)
        samples = {name: read_parts(x) for name, x in finished.parts.items() if name in SAMPLES}
        descriptive, conclusions["sampled_patients"] = descriptive_tables(
            sample, run.models, samples, settings.scoring.seed, run.device, display
        )
        tables |= descriptive
    return tables, conclusions


def _notices(settings: StudySettings) -> list[str]:
    """What the choice of methods implies. One that cannot work is refused."""
    methods, notices = settings.methods, []
    has_map = any(method in methods for method in REFERENCES)
    if settings.average_models and (len(settings.model) < 2 or not has_map):
        raise InputError(
            "average_models: it needs two models or more, and the method conventional. "
            "Add them, or leave it out."
        )
    if FirstOrder.labels[0].method in methods and "all" not in settings.levels:
        notices.append("first-order needs two levels, so it runs only under the scheme all.")
    if WEIGHTED in methods and FLATTENED not in methods:
        notices.append(
            "Judge the learned weight beside the best fixed coefficient: add the method flattened."
        )
    return notices


def _nothing_to_forecast(run: Run[StudySettings], has_cases: bool) -> InputError:
    name, schemes = run.survey.name, " or ".join(run.settings.levels)
    if has_cases:
        return InputError(
            f"{name} has no case for these methods under {schemes}. Add --levels all."
        )
    return InputError(
        f"{name} has no course with levels on two occasions, so there is nothing to forecast. "
        "Lower --occasion-hours (0 makes each level its own occasion), or use `tdmjax fit`."
    )


_NOTICE = (
    "This cohort is simulated, and was calibrated to give conventional MAP about the bias and "
    "error that Pham et al. (2026) report. It shows how a study works, and is no clinical evidence."
)
