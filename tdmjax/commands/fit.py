"""The `fit` command."""

from typing import Unpack

import numpy as np

from tdmjax.cohort.read import CohortArgument
from tdmjax.commands import with_keywords
from tdmjax.engine.cases import whole_courses
from tdmjax.methods.map import Estimation
from tdmjax.model.load import ModelArgument
from tdmjax.progress import Progress
from tdmjax.runner.jobs import FitJob
from tdmjax.runner.manifest import nested
from tdmjax.runner.result import Result
from tdmjax.runner.run import running
from tdmjax.settings.commands import FitSettings, settings_for
from tdmjax.settings.keywords import FitKeywords


@with_keywords(FitSettings)
def fit(
    cohort: CohortArgument,
    model: ModelArgument | None = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[FitKeywords],
) -> Result:
    """MAP estimates from all of each course's levels: the tables `parameters` and `predictions`."""
    source, settings = settings_for(FitSettings, cohort, {"model": model, **options})
    with running("fit", source, settings, progress) as run:
        run.sample(whole_courses)
        (fitted,) = run.models
        unit = np.asarray(fitted.drug_units.milligrams_per_litre)
        method = Estimation(np.asarray(settings.flat_coef), unit, fitted.etas, settings.optimizer)
        finished = run.compute(FitJob(fitted, method, settings.cases))
        return run.conclude(finished.parts, {"counts": nested(finished.counts)})
