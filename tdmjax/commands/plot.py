"""The `plot` command."""

from typing import Any, Unpack

import numpy as np
from matplotlib.figure import Figure

from tdmjax.cohort.cohort import courses_at
from tdmjax.cohort.read import CohortArgument
from tdmjax.commands import with_keywords
from tdmjax.diagnostics.patient_curves import course_curves
from tdmjax.display import Display
from tdmjax.engine.cases import Cases, forecast_cases
from tdmjax.errors import InputError
from tdmjax.files import write_file
from tdmjax.model.load import ModelArgument
from tdmjax.progress import Progress
from tdmjax.report.canvas import render
from tdmjax.report.patient import patient_figure
from tdmjax.runner.run import Run, prepare_methods, running
from tdmjax.runs import any_by
from tdmjax.settings.commands import PlotSettings, settings_for
from tdmjax.settings.keywords import PlotKeywords


@with_keywords(PlotSettings)
def plot_patient(
    cohort: CohortArgument,
    model: ModelArgument | None = None,
    id: Any = None,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[PlotKeywords],
) -> Figure:
    """One course: its doses and levels, each method's forecast from the cut-off, and clearance.

    Give the whole cohort, from which the learned methods learn as they do in a study.
    """
    id = id.item() if isinstance(id, np.generic) else id
    source, settings = settings_for(PlotSettings, cohort, {"model": model, "id": id, **options})
    with running("plot", source, settings, progress) as run:
        own = _cases_of(run, settings.id.strip())
        case = _chosen_case(own, settings)
        sample = forecast_cases(run.survey.sample, settings.cases)
        entry = prepare_methods(run, run.models[0], sample)
        run.progress("Drawing", 0, None)
        course = course_curves(own, case, entry.model, entry.methods, settings.scheme, run.device)
        figure = patient_figure(course, Display.recorded_in(run.manifest))
    if settings.out:
        write_file(settings.out, render(figure, settings.out.suffix.lower()[1:]))
    return figure


def _cases_of(run: Run[PlotSettings], id: str) -> Cases:
    for shard in run.survey.shards():
        if len(found := np.flatnonzero(shard.courses["id"] == id)):
            return forecast_cases(courses_at(shard, found), run.settings.cases)
    raise InputError(
        f'id: {run.survey.name} has no course "{id}" that a study would use. '
        "Give an ID as the results spell it."
    )


def _chosen_case(own: Cases, settings: PlotSettings) -> int:
    (case, level), occasions = own.targets, own.levels.occasion[own.cut]
    usable = own.has(settings.scheme) & any_by(case, own.is_of_output[level], len(own))
    if not usable.any():
        raise InputError(
            f'id: "{settings.id}" has no occasion to forecast from {settings.scheme} levels of an '
            "earlier one. Choose another ID or --scheme, or lower --occasion-hours."
        )
    wanted = usable if settings.occasion is None else usable & (occasions == settings.occasion)
    if not wanted.any():
        choices = ", ".join(map(str, occasions[usable]))
        raise InputError(f"occasion: {settings.occasion} is not forecast. Choose from {choices}.")
    return int(np.flatnonzero(wanted)[-1])
