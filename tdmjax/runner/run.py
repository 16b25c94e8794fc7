"""What the commands that compute have in common: prepare, run the shards, write the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import pandas as pd

from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.read import as_source
from tdmjax.engine.backend import SIZINGS, find_devices, seconds_spent, standard_settings
from tdmjax.engine.cases import Cases, timed_for
from tdmjax.engine.compatibility import require_usable
from tdmjax.engine.outputs import with_output
from tdmjax.methods.base import Learned, Learner
from tdmjax.methods.build import applicable_methods, build_methods
from tdmjax.model.population import PopulationModel
from tdmjax.progress import Progress, showing
from tdmjax.runner.folder import Inputs, ResultFolder, claim_output
from tdmjax.runner.jobs import Job, ModelMethods
from tdmjax.runner.manifest import (
    Conclusions,
    Manifest,
    begin_manifest,
    identity_of,
    without_named_patients,
)
from tdmjax.runner.result import Result, StoredTable, load_result
from tdmjax.runner.shards import Finished, run_shards
from tdmjax.runner.stream_conventions import suited
from tdmjax.runner.survey import Survey, load_models, survey
from tdmjax.runner.training import read_trained, train_learner
from tdmjax.settings.commands import MethodSettings, RunSettings
from tdmjax.settings.groups import CaseOptions
from tdmjax.wording import counted

Reporter = Callable[[Result, Path], None]
S = TypeVar("S", bound=RunSettings)
S_co = TypeVar("S_co", bound=RunSettings, covariant=True)


@dataclass(frozen=True)
class Run(Generic[S_co]):
    """A command under way, whose cohort has been read and found valid.

    Attributes
    ----------
    manifest : what is known before the work. It never changes; `conclude` adds the rest.
    began : what `seconds_spent` gave at the start.
    """

    settings: S_co
    models: Sequence[PopulationModel]
    survey: Survey
    device: Any
    folder: ResultFolder | None
    manifest: Manifest
    progress: Progress
    began: dict[str, float]

    def compute(self, job: Job) -> Finished:
        sharding, device = self.settings.sharding, self.settings.cases.device
        return run_shards(job, self.survey, sharding, device, self.folder, self.progress)

    def sample(self, kind: Callable[[Cohort, CaseOptions], Cases]) -> Cases:
        """The cases of the survey's sample, if every model applies to some of them."""
        cases = kind(self.survey.sample, self.settings.cases)
        for model in self.models:
            require_usable(cases, model, self.survey.name)
        return cases

    def conclude(
        self,
        tables: Mapping[str, StoredTable],
        conclusions: Conclusions,
        report: Reporter | None = None,
    ) -> Result:
        notices = [*self.manifest["notices"], *conclusions.get("notices", ())]
        conclusions = conclusions | {"notices": notices}
        return conclude(tables, self.manifest | conclusions, self.folder, self.began, report)


@contextmanager
def running(
    command: str, given: Any, settings: S, progress: Progress | bool | None
) -> Iterator[Run[S]]:
    began = seconds_spent()
    models = load_models(settings.model)
    source = as_source(given, settings.reading.mapping, models)
    inputs = Inputs.of(source, settings, models)
    folder, device = claim_output(settings, inputs), find_devices(settings.cases.device)[0]
    shard_rows = settings.sharding.shard_rows or SIZINGS[device.platform].shard_rows
    with showing(progress) as progress:
        progress("Reading", 0, None)
        trained = getattr(settings, "trained", None)
        markers = read_trained(trained).covariates if trained else ()
        surveyed = survey(source, models, settings, shard_rows, markers)
        models = suited(models, source, surveyed.has_rate_codes)
        settings, notices = _for_models(settings, models)
        if isinstance(given, Cohort) and given.left_out:
            surveyed.account.note(
                f"`check` had already left out {counted(given.left_out, 'patient')}."
            )
        if "output" in settings.options():
            chosen = with_output(settings.cases, models, surveyed.sample)
            settings = settings.model_copy(update={"cases": chosen})
            notices += (
                [f"Levels with {chosen.output} are forecast, and all are fitted."]
                if chosen.output
                else []
            )
        manifest = begin_manifest(command, settings, inputs.hashes(), models)
        manifest["notices"] = notices
        manifest["device"] = "a Dask cluster" if settings.sharding.scheduler else device.device_kind
        manifest["cohort"] = surveyed.account.summary()
        manifest = without_named_patients(manifest, surveyed.sample.courses)
        identity = identity_of(manifest, settings.reading, shard_rows)
        with working(folder, identity), standard_settings():
            yield Run(settings, models, surveyed, device, folder, manifest, progress, began)


def _for_models(settings: S, models: Sequence[PopulationModel]) -> tuple[S, list[str]]:
    """The settings with what the models decide, and what a result should say of these models."""
    notices = [f"{model.name}: {text}" for model in models for text in model.notices]
    changes: dict[str, Any] = {"cases": timed_for(models, settings.cases)}
    if isinstance(settings, MethodSettings) and "methods" in settings.options():
        changes["methods"], left_out = applicable_methods(models, settings)
        notices += left_out
    return settings.model_copy(update=changes), notices


def working(folder: ResultFolder | None, identity: Mapping[str, Any]) -> AbstractContextManager:
    return folder.working(identity) if folder else nullcontext()


def prepare_methods(
    run: Run[MethodSettings], model: PopulationModel, sample: Cases, only: Learner | None = None
) -> ModelMethods:
    """`model` with the run's methods, the learned ones trained on `sample` or read from a file."""
    ready, learners = ([], [only]) if only else build_methods(model, run.settings)
    saved, notices, same_cohort = _from_file(run, model)
    methods, described = list(ready), {}
    for learner in learners:
        learned = saved.get(learner.name) or train_on(run, learner, model, sample, cross_fit=True)
        methods.append(learner.method(learned))
        notices += learner.notices(learned)
        origin: dict[str, Any] = {"origin": "cross-fitted"}
        if learner.name in saved:
            origin = {"origin": "file", "same_cohort": same_cohort}
        described[learner.name] = origin | learner.summary(learned)
    return ModelMethods(model, methods, described, [f"{model.name}: {text}" for text in notices])


def train_on(
    run: Run, learner: Learner, model: PopulationModel, sample: Cases, *, cross_fit: bool
) -> Learned:
    run.progress(f"Training {learner.name} for {model.name}", 0, None)
    return train_learner(learner, sample, model, run.device, cross_fit)


def _from_file(
    run: Run[MethodSettings], model: PopulationModel
) -> tuple[dict[str, Learned], list[str], bool]:
    """What a `trained` file holds for this model, notices, and whether it knew this cohort."""
    if (path := run.settings.trained) is None:
        return {}, [], False
    trained, notices = read_trained(path), []
    if trained.version == 1:
        notices.append(
            f"{path.name} is of format 1, which names its model without its text, so a change to "
            "that model since cannot be seen. Train it again to record the text."
        )
    if same_cohort := set(trained.inputs.values()) <= set(run.manifest["inputs"].values()):
        notices.append(f"{path.name} was trained on this very cohort, which flatters it.")
    for name, value in trained.settings.items():
        if value != run.manifest["settings"].get(name, value):
            notices.append(f"{path.name} was trained with {name} = {value}.")
    return trained.of(model, path), notices, same_cohort


def training_record(entries: Sequence[ModelMethods]) -> Conclusions:
    learned = {entry.model.name: entry.learned for entry in entries if entry.learned}
    return {"learned": learned} if learned else {}


def conclude(
    tables: Mapping[str, StoredTable],
    manifest: Manifest,
    folder: ResultFolder | None,
    began: dict[str, float],
    report: Reporter | None = None,
) -> Result:
    """The result, written with its `report` if there is a folder for it."""

    def timed() -> Manifest:
        return manifest | {"seconds": {k: round(x, 3) for k, x in seconds_spent(began).items()}}

    if folder is None:
        return Result(tables, timed())
    tables = {name: table() if callable(table) else table for name, table in tables.items()}
    short = {name: table for name, table in tables.items() if isinstance(table, pd.DataFrame)}
    for name, table in tables.items():
        if isinstance(table, pd.DataFrame):
            table.to_parquet(folder.staged / f"{name}.parquet", index=False)
        elif not callable(table):
            folder.stage_parts(name, table)
    if report:
        report(Result(tables, manifest), folder.staged)
    folder.publish(timed())
    return load_result(folder.path).holding(short)
