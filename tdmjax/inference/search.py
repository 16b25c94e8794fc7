"""When the nearest minimum may not be the best one, and where else to look.

An objective has rival minima where two different sets of etas explain the levels about equally
well. That takes a fold in the map from etas to predictions: a trough, for one, is lowered both by
a large volume, which dilutes, and by a small one, which empties fast.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.objective import LOWEST_CONCENTRATION
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_levels
from tdmjax.pk.small_algebra import dot

SCOUT_DISTANCE = 2.5


def n_starts(model: NumericModel) -> int:
    """Starts besides zero: both ways along each eta's axis."""
    return 2 * model.n_etas


def direction(start: Int[Array, ""], like: Float[Array, " eta"]) -> Float[Array, " eta"]:
    """The unit vector of one start; zero for -1."""
    axis = jnp.arange(len(like)).reshape((-1,) + (1,) * (like.ndim - 1))
    return jnp.where(axis == start // 2, 1.0 - 2 * (start % 2), jnp.zeros_like(like))


def scout(
    model: NumericModel, case: Case, zero: Float[Array, " eta"]
) -> Float[Array, "point level"]:
    """Predicted levels at zero, and then some way out toward each start."""

    def predict(start: Array) -> Array:
        return predict_levels(model, case, model.eta(SCOUT_DISTANCE * direction(start, zero)))

    return lax.map(predict, jnp.arange(-1, n_starts(model)))


def may_fold(scouted: Float[Array, "point level"], used: Bool[Array, " level"]) -> Bool[Array, ""]:
    """Whether the slope of any level's ln f turns much from one side of zero to the other."""
    logs = jnp.log(scouted + LOWEST_CONCENTRATION)
    above, below = logs[1::2] - logs[0], logs[0] - logs[2::2]
    return jnp.any(used & _turned(above, below), axis=0)


def _turned(above: Array, below: Array) -> Array:
    return dot(above, below) < 0.9 * jnp.sqrt(dot(above, above) * dot(below, below))
