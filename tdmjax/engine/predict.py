"""Concentrations other than forecasts of measured levels: at any times, or simulated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tdmjax.engine.backend import SIZINGS, Sizing, call
from tdmjax.engine.histories import Histories
from tdmjax.engine.packing import Block, Packer, blocks
from tdmjax.engine.run import on_device
from tdmjax.methods.base import Forecast, Method, Needs, forecast_batch
from tdmjax.pk.case import Case, Samples
from tdmjax.pk.kinetics import FOREVER
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.vocabulary import SCHEMES, Status

KernelInputs = Callable[[NumericModel, Block], Sequence[Any]]
"""The further arguments of a kernel for one block, each with a last axis of lanes."""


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
    packer, parts = Packer(histories, method.needs), []
    for positions, block in blocks(packer, np.full(len(times), case), (), SIZINGS[device.platform]):
        block = block._replace(case=_until(histories, block, block.padded(times[positions])))
        model, batch = on_device(packer, block, device)
        batch = packer.under(batch, block, SCHEMES.index(scheme), block.padded(positions >= 0))
        forecast = call(forecast_batch, device, method, model, batch)
        parts.append(
            jax.tree.map(partial(np.take, indices=range(len(positions)), axis=-1), forecast)
        )
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *parts)


def _until(histories: Histories, block: Block, times: np.ndarray) -> Case:
    """The block's cases with their histories cut off at `times`, and their targets there."""
    steps: Any = block.case.steps
    hours_left = times - block.by_step(histories.cases.events.clock[histories.start])
    elapses = (steps.span < FOREVER) & (True if steps.steady is None else ~steps.steady)
    kept = (hours_left > 0) & block.by_step(np.arange(len(histories.event)) < len(histories.start))
    steps = steps._replace(span=np.where(elapses, np.minimum(steps.span, hours_left), steps.span))
    # A step keeps its covariates, but does nothing once its dose and span are 0.
    moving = [x for x in histories.fields if x != "iov_occasion"]
    steps = steps._replace(**{x: getattr(steps, x) * kept for x in moving})
    last, targets = len(kept) - 1 - kept[::-1].argmax(axis=0), block.case.targets

    def at_last(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values[last, np.arange(len(last))], targets.time.shape)

    known = jax.tree.map(at_last, (steps.terms, steps.covariates, steps.iov_occasion))
    stop = np.full_like(targets.stop, targets.stop[-1])
    present = np.broadcast_to(np.arange(len(stop))[:, None] == 0, targets.time.shape)
    samples = Samples._make([stop, present, np.broadcast_to(times, present.shape), *known])
    return block.case._replace(steps=steps, targets=samples)


def simulate_levels(
    histories: Histories,
    kernel: Callable[..., Any],
    inputs: KernelInputs,
    sizing: Sizing,
    device: Any,
) -> Float[np.ndarray, "level value"]:
    """`kernel(model, batch, *inputs)` over whole courses, which gives [level, value, lane].

    A level is NaN where the model cannot be applied to its course.
    """
    usable = np.flatnonzero(histories.terms.status == Status.OK)
    packer, levels = Packer(histories, Needs()), np.empty((len(histories.cases.levels.event), 0))
    for _, block in blocks(packer, usable, (), sizing):
        model, case = on_device(packer, block, device)
        simulated = call(kernel, device, model, case, *inputs(model, block))
        if not levels.shape[1]:
            levels = np.full((len(levels), simulated.shape[1]), np.nan)
        slot, lane = np.nonzero(
            np.asarray(block.case.levels.samples.present)[:, : len(block.chosen)]
        )
        levels[block.levels[slot, lane]] = simulated[slot, :, lane]
    return levels
