"""A damped Newton step, as an Optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from tdmjax.pk.small_algebra import dot, solve, stored


class NewtonState(NamedTuple):
    """The last accepted point, the step tried from it, and the value that step must beat."""

    base: Float[Array, " n"]
    step: Float[Array, " n"]
    value: Float[Array, ""]
    ceiling: Float[Array, ""]
    radius: Float[Array, ""]


def damped_newton(radius: float = 2.0) -> optax.GradientTransformationExtraArgs:
    """Newton's method with a trust radius, at one evaluation for each update.

    `update` takes the objective's `value` and `hessian` as extra arguments. A step is at most
    `radius` long. One that fails is shortened fourfold, and the radius with it; the radius
    doubles again as steps succeed. A step fails only if it ends above the higher of the last two
    accepted values (Grippo, Lampariello and Lucidi, 1986): flattened priors make narrow curved
    valleys, along which insisting on descent at every step would crawl.
    """

    def init(params: Any) -> NewtonState:
        unbeaten = jnp.full(params.shape[1:], jnp.inf)
        return NewtonState(
            params, jnp.zeros_like(params), unbeaten, unbeaten, jnp.full_like(unbeaten, radius)
        )

    def update(
        updates: Any, state: Any, params: Any = None, *, value: Array, hessian: Array, **_: Any
    ) -> tuple[Array, NewtonState]:
        newton = -solve(hessian, updates)[0]
        length = jnp.sqrt(dot(newton, newton))
        accepted = stored((value < state.ceiling) & (length < jnp.inf))
        step = jnp.where(accepted, newton * jnp.minimum(1.0, state.radius / length), state.step / 4)
        step = stored(step)
        base = jnp.where(accepted, params, state.base)
        before = jnp.where(state.value < jnp.inf, state.value, value + 1)
        taken = jnp.sqrt(dot(step, step))
        return base + step - params, NewtonState(
            base,
            step,
            jnp.where(accepted, value, state.value),
            jnp.where(accepted, jnp.maximum(value, before) + 1e-12, state.ceiling),
            jnp.where(accepted, jnp.maximum(state.radius, 2 * taken), 2 * taken),
        )

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
