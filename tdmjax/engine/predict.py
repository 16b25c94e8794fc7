"""Concentrations other than forecasts of measured levels: at any times, or simulated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tdmjax.engine.backend import call
from tdmjax.engine.histories import Histories
from tdmjax.engine.packing import Batch, Packer, Tasks
from tdmjax.engine.run import packer_for
from tdmjax.engine.work import carried_from_first_pass, forecast_of
from tdmjax.methods.base import Forecast, Method, Needs
from tdmjax.pk.case import Case, Samples, Steps
from tdmjax.pk.kinetics import FOREVER
from tdmjax.vocabulary import Status

KernelInputs = Callable[[Batch], Sequence[Any]]
"""The further arguments of a kernel for one batch, each with a last axis of lanes."""


def predict_at(
    histories: Histories,
    method: Method,
    scheme: str,
    case: int,
    times: Float[np.ndarray, " time"],
    device: Any,
) -> Forecast:
    """What `method` would forecast if the only target of one case were at each of `times`.

    They are hours since the course began, up to its last target. Each has the covariates of the
    step that it falls in. The last axis of the forecast runs over them. Each time has a lane of an
    ordinary batch, so every method has a curve, from the program that a study compiles.
    """
    packer, parts = packer_for(histories, [method], device), []
    tasks = Tasks.under(scheme, np.full(len(times), case))
    carried = carried_from_first_pass(packer, method, tasks)
    for batch in packer.batches(tasks, method.needs):
        cut_short = _until(histories, batch, batch.padded(times[batch.tasks]))
        cut_short = cut_short._replace(carried=carried.take(np.arange(len(times)), batch))
        forecast = forecast_of(packer, method, batch._replace(case=cut_short))
        parts.append(jax.tree.map(partial(_first_lanes, len(batch.tasks)), forecast))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *parts)


def _first_lanes(count: int, values: Any) -> np.ndarray:
    return np.asarray(values)[..., :count]


def _until(histories: Histories, batch: Batch, times: np.ndarray) -> Case:
    """The batch's cases with their histories cut off at `times`, and their targets there."""
    steps, targets = jax.tree.map(np.asarray, (batch.case.steps, batch.case.targets))
    hours_left = times - batch.by_step(histories.cases.events.clock[histories.start])
    elapses = (steps.span < FOREVER) & (True if steps.steady is None else ~steps.steady)
    kept = (hours_left > 0) & batch.by_step(np.arange(len(histories.event)) < len(histories.start))
    span = np.where(elapses, np.minimum(steps.span, hours_left), steps.span)

    def cut(part: Steps) -> Steps:
        """A step keeps its covariates, but does nothing once its dose and span are 0."""
        part, moving = part._replace(span=span), histories.fields.keys() - {"iov_occasion", "time"}
        return part._replace(**{x: getattr(part, x) * kept for x in moving})

    steps = cut(steps)._replace(overlapping=tuple(map(cut, steps.overlapping)))
    last = len(kept) - 1 - kept[::-1].argmax(axis=0)

    def at_last(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values[last, np.arange(len(last))], targets.time.shape)

    terms, *known = jax.tree.map(at_last, (steps.terms, steps.covariates, steps.iov_occasion))
    # What is measured, and how, is as on the record of a target of the output that is forecast.
    cases, case = histories.cases, batch.lanes[0]
    target = cases.is_of_output[cases.cut[case] : cases.end[case]].argmax()
    frozen = len(terms) - histories.model.structure.record_terms
    terms = terms[:frozen] + tuple(
        np.broadcast_to(x[target], x.shape) for x in targets.terms[frozen:]
    )
    stop = np.full_like(targets.stop, targets.stop[-1])
    present = np.broadcast_to(np.arange(len(stop))[:, None] == 0, targets.time.shape)
    samples = Samples._make([stop, present, np.broadcast_to(times, present.shape), terms, *known])
    return batch.case._replace(steps=steps, targets=samples)


def simulate_levels(
    histories: Histories,
    kernel: Callable[..., Any],
    inputs: KernelInputs,
    device: Any,
    lanes: int | None = None,
) -> Float[np.ndarray, "level value"]:
    """`kernel(model, batch, *inputs)` over whole courses, which gives [level, value, lane].

    A level is NaN where the model cannot be applied to its course.
    """
    usable = np.flatnonzero(histories.terms.status == Status.OK)
    packer, levels = Packer(histories, device), np.empty((len(histories.cases.levels.event), 0))
    for batch in packer.batches(Tasks.under("all", usable), Needs(), lanes=lanes):
        simulated = call(kernel, device, batch.model, batch.case, *inputs(batch))
        if not levels.shape[1]:
            levels = np.full((len(levels), simulated.shape[1]), np.nan)
        slot, lane = np.nonzero(batch.rows.levels.present[:, : len(batch.tasks)])
        levels[batch.rows.level[slot, lane]] = simulated[slot, :, lane]
    return levels
