"""The algebra of normal distributions from which an extended Kalman filter is made."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from tdmjax.pk.small_algebra import dot, identity, stored

Slopes = Float[Array, "input output"]


class Belief(NamedTuple):
    """A normal distribution."""

    mean: Float[Array, " n"]
    covariance: Float[Array, "n n"]


def with_noise(belief: Belief, count: int) -> Belief:
    """`belief`, followed by `count` independent standard normal variables."""
    lanes = [(0, 0)] * (belief.mean.ndim - 1)
    mean = jnp.pad(belief.mean, [(0, count), *lanes])
    noise = identity(mean).at[:-count].set(0.0)
    return Belief(mean, jnp.pad(belief.covariance, [(0, count)] * 2 + lanes) + noise)


def linearise(function: Callable[[Array], Array], point: Array) -> tuple[Array, Slopes]:
    """The value of `function` at `point`, and its slopes there."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (point,), (jnp.broadcast_to(direction, point.shape),))

    return stored(jax.vmap(along, out_axes=(None, 0))(identity(point)))


def propagate(
    inputs: Belief, point: Array, value: Array, slopes: Slopes
) -> tuple[Belief, Float[Array, "input output"]]:
    """The outputs of the linear function through `point`, and their covariance with the inputs."""
    cross = stored(dot(inputs.covariance[:, :, None], slopes[:, None]))
    mean = value + dot(slopes, (inputs.mean - point)[:, None])
    return Belief(mean, dot(slopes[:, :, None], cross[:, None])), cross


def join(inputs: Belief, outputs: Belief, cross: Array, kept: int) -> Belief:
    """The first `kept` inputs, followed by the outputs."""
    upper = jnp.concatenate([inputs.covariance[:kept, :kept], cross[:kept]], axis=1)
    lower = jnp.concatenate([cross[:kept].swapaxes(0, 1), outputs.covariance], axis=1)
    mean = jnp.concatenate([inputs.mean[:kept], outputs.mean])
    return Belief(mean, jnp.concatenate([upper, lower]))


def condition_on_last(joint: Belief, pull: Array, shrink: Array) -> Belief:
    """m + c pull and P - c c' shrink, where c is each entry's covariance with the last.

    For a reading of the last entry with surprise e and variance S, pull is e / S and shrink 1 / S.
    """
    column = joint.covariance[-1]
    return Belief(joint.mean + column * pull, joint.covariance - column[:, None] * column * shrink)


def truncated(limit: Array, side: Array) -> tuple[Array, Array]:
    """The mean of a standard normal beyond `limit`, and the share of its variance that is lost.

    `side` is 1 for below the limit and -1 for above it.
    """
    hazard = norm.pdf(limit) / norm.cdf(side * limit)
    return -side * hazard, hazard * (hazard + side * limit)
