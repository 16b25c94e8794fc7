"""The `train` command."""

from typing import Unpack

from tdmjax.cohort.read import CohortArgument
from tdmjax.commands import with_keywords
from tdmjax.engine.cases import forecast_cases
from tdmjax.files import write_file
from tdmjax.methods.build import build_methods
from tdmjax.model.load import ModelsArgument
from tdmjax.progress import Progress
from tdmjax.runner.folder import Inputs, require_new_file
from tdmjax.runner.run import running, train_on
from tdmjax.runner.training import Trained
from tdmjax.settings.commands import TrainSettings, settings_for
from tdmjax.settings.keywords import TrainKeywords

# A study that applies the file says so if it differs in any of these.
_RECORDED = ("history", "covariates", "covariate_timing", "objective")


@with_keywords(TrainSettings)
def train(
    cohort: CohortArgument,
    model: ModelsArgument = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[TrainKeywords],
) -> Trained:
    """Train the learned methods on a whole cohort, and save them to `out` for use on another.

    Give that file to `study` or `sweep` as `trained`.
    """
    source, settings = settings_for(TrainSettings, cohort, {"model": model, **options})
    if source is not cohort:  # the study file is an input too
        require_new_file(settings.out, overwrite=True, inputs=Inputs(cohort))
    with running("train", source, settings, progress) as run:
        sample = run.sample(forecast_cases)
        trained = Trained(
            methods={each.name: {} for each in run.models},
            etas={each.name: list(each.etas) for each in run.models},
            settings={name: getattr(settings.cases, name) for name in _RECORDED},
            inputs=run.manifest["inputs"],
            notices=[],
            models=run.manifest["models"],
        )
        for each in run.models:
            for learner in build_methods(each, settings)[1]:
                learned = train_on(run, learner, each, sample, cross_fit=False)
                trained.methods[each.name][learner.name] = learned
                trained.notices.extend(f"{each.name}: {text}" for text in learner.notices(learned))
    if settings.out:
        # Training is slow, and another run may have written the file meanwhile.
        require_new_file(settings.out, settings.overwrite, Inputs())
        write_file(settings.out, trained.to_json().encode())
    return trained
