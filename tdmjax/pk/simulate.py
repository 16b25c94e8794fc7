"""Concentrations along a case's history, for given random effects."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from tdmjax.model.structure import DOSE_PARAMETER_CAP, inputs
from tdmjax.pk.case import Amounts, Case, Parameters, Samples, Steps
from tdmjax.pk.kinetics import by_number, evaluate
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.small_algebra import FEW_ETAS, fusion_barrier, preaccumulated, row_at

State = TypeVar("State")
Step = TypeVar("Step")
"""`Steps`, or any other arrays with a row for each step."""

STRIDE = ContextVar("stride", default=1)
"""Steps in each turn of the loop. The engine raises it for a GPU, where a turn is costly."""
_FEW_OCCASIONS = 4


def walk(
    state: State,
    steps: Step,
    stops: Int[Array, " sample"],
    samples: Any,
    on_step: Callable[[State, Step], State],
    on_sample: Callable[[State, Any], tuple[State, Any]],
) -> tuple[State, Any]:
    """Carry `state` through the steps, pausing at each stop for one of `samples`.

    The loop runs to a traced length, so one compilation serves histories of any length. That
    rules out reverse-mode derivatives; forward mode is the cheaper one for a few etas anyway.
    """

    def one_leg(carry: tuple[State, Array], leg: tuple[Array, Any]) -> tuple[Any, Any]:
        (state, begin), (stop, sample) = carry, leg
        state, reading = on_sample(walk_between(state, steps, begin, stop, on_step), sample)
        return (state, stop), reading

    (state, _), readings = lax.scan(one_leg, (state, jnp.zeros((), stops.dtype)), (stops, samples))
    return state, readings


def walk_between(
    state: State, steps: Step, begin: Array, stop: Array, on_step: Callable[[State, Step], State]
) -> State:
    """Carry `state` through the steps from `begin` up to `stop`."""

    def one_step(index: Array, state: State) -> State:
        return on_step(state, jax.tree.map(lambda field: _row(field, index), steps))

    def one_stride(turn: Array, state: State) -> State:
        for offset in range(stride):
            index = begin + turn * stride + offset
            state = jax.tree.map(partial(jnp.where, index < stop), one_step(index, state), state)
        return state

    if (stride := STRIDE.get()) == 1:
        return lax.fori_loop(begin, stop, one_step, state)
    return lax.fori_loop(
        jnp.zeros_like(stop), (stop - begin + stride - 1) // stride, one_stride, state
    )


def _row(field: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(field, index, keepdims=False, allow_negative_indices=False)


def individual_parameters(
    model: NumericModel,
    multipliers: Float[Array, "eta ..."],
    at: Steps | Samples,
    factors: Mapping[str, Any] | None = None,
) -> Parameters:
    """PK parameters during one step or at one sample, given `multipliers` = exp(eta).

    `factors` may multiply CL and V.
    """
    structure, own = model.structure, _on(model, multipliers, at.iov_occasion)
    time = 0.0 if at.time is None else at.time
    parameters = structure.parameters(at.terms, own, jnp, time, factors)
    if structure.constants and (structure.equations or isinstance(at, Samples)):
        constants = structure.constants.run(inputs(at.terms, own, factors), jnp)
        parameters |= {"constants": fusion_barrier(constants), "time": time}
    if isinstance(at, Samples):
        return parameters
    if at.overlapping:
        parameters["overlapping"] = [_of_dose(model, multipliers, x, time) for x in at.overlapping]
    return parameters | _of_dose(model, multipliers, at, time)


def _of_dose(model: NumericModel, multipliers: Array, step: Steps, time: Any) -> dict[str, Array]:
    """The dose parameters, as they were when the step's dose was given."""
    if step.dose_terms is None:
        return {}
    structure, given_at = model.structure, time - step.since
    own, typical = (
        structure.parameters(step.dose_terms, values, jnp, given_at)
        for values in (_on(model, multipliers, step.dose_iov_occasion), [1.0] * model.n_etas)
    )
    return {
        name: jnp.maximum(own[name], typical[name] / DOSE_PARAMETER_CAP)
        if name.startswith("R")
        else jnp.minimum(own[name], DOSE_PARAMETER_CAP * typical[name])
        for name in sorted(structure.dose_parameters)
    }


def predicted_level(model: NumericModel, amounts: Amounts, parameters: Parameters) -> Predicted:
    """What a level would be, from the amounts and the parameters at its sample."""
    mean, structure = model.kinetics.observe(amounts, parameters), model.structure
    if structure.variance is None:
        return Predicted(mean)
    moving = by_number(structure.numbers, amounts)
    return Predicted(mean, evaluate(structure.variance, parameters, moving, jnp)[0] + 0 * mean)


def _on(model: NumericModel, multipliers: Array, iov_occasion: Array | None) -> list[Array]:
    """Each eta's multiplier on one occasion."""
    combined = [multipliers[j] for j in range(model.n_etas)]
    for position, j in enumerate(model.occasion_etas):
        by_occasion = multipliers[model.n_etas + position :: len(model.occasion_etas)]
        combined[j] = combined[j] * _of_occasion(by_occasion, jnp.asarray(iov_occasion))
    return combined


def _of_occasion(multipliers: Array, occasion: Array) -> Array:
    place, count = jnp.maximum(occasion, 0) % len(multipliers), len(multipliers)
    if count > _FEW_OCCASIONS:
        shape = jnp.broadcast_shapes(multipliers.shape[1:], place.shape)
        extra = range(1, 2 + len(shape) - multipliers.ndim)
        own = row_at(jnp.broadcast_to(jnp.expand_dims(multipliers, extra), (count, *shape)), place)
    else:
        own = jnp.asarray(sum(jnp.where(place == i, multipliers[i], 0.0) for i in range(count)))
    return jnp.where(occasion < 0, 1.0, own)


def advance_individual(
    model: NumericModel, multipliers: Array, old: Amounts, step: Steps
) -> Amounts:
    advance = model.kinetics.advance
    if len(multipliers) > FEW_ETAS and (model.occasion_etas or not model.structure.equations):
        advance = preaccumulated(advance)
    return advance(old, step, individual_parameters(model, multipliers, step))


def concentrations(
    model: NumericModel, steps: Steps, samples: Samples, eta: Float[Array, "eta ..."]
) -> Float[Array, "sample ..."]:
    """The concentration (mg/L) at each sample."""
    return simulate(model, steps, samples, eta)[1].mean


def simulate(
    model: NumericModel, steps: Steps, samples: Samples, eta: Float[Array, "eta ..."]
) -> tuple[Amounts, Predicted]:
    """The amounts at the last sample, and what is predicted at each."""
    multipliers = jnp.exp(eta)

    def on_sample(amounts: Amounts, sample: Samples) -> tuple[Amounts, Predicted]:
        parameters = individual_parameters(model, multipliers, sample)
        return amounts, predicted_level(model, amounts, parameters)

    amounts = model.kinetics.init(jnp.broadcast_shapes(eta.shape[1:], steps.span.shape[1:]))
    on_step = partial(advance_individual, model, multipliers)
    return walk(amounts, steps, samples.stop, samples, on_step, on_sample)


def at_levels(model: NumericModel, case: Case, eta: Array) -> Predicted:
    """What is predicted of each of the case's measured levels."""
    return simulate(model, case.steps, case.levels.samples, eta)[1]


def predict_levels(model: NumericModel, case: Case, eta: Array) -> Float[Array, "level ..."]:
    """The concentration (mg/L) at each of the case's measured levels."""
    return concentrations(model, case.steps, case.levels.samples, eta)


def predict_targets(model: NumericModel, case: Case, eta: Array) -> Float[Array, "target ..."]:
    """The concentration (mg/L) at each time to be forecast."""
    return concentrations(model, case.steps, case.targets, eta)


def typical_eta(model: NumericModel, case: Case) -> Float[Array, "eta ..."]:
    """Random effects of zero."""
    return jnp.zeros((len(model.cholesky), *case.fold.shape))
