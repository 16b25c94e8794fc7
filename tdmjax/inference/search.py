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
from tdmjax.pk.small_algebra import dot, stored, total

SCOUT_DISTANCE = 2.5
# Set below the least values at which descent missed the best minimum in simulated cohorts.
_ENOUGH_BENDING = 0.9
_FAR_FROM_PRIOR = 1.4
_FAR_FROM_LEVEL = 2.5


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


def bending(scouted: Float[Array, "point level"], used: Bool[Array, " level"]) -> Float[Array, ""]:
    """The largest turn in the slope of a level's ln f from one side of zero to the other.

    It is the distance between the two directions: 0 for a plane, and 2 for a complete fold. Equal
    bends along two axes leave that direction alone, so the bends across the slope count as well.
    """
    logs = stored(jnp.log(scouted + LOWEST_CONCENTRATION))
    above, below = stored((logs[1::2] - logs[0], logs[0] - logs[2::2]))
    cosine = dot(above, below) / jnp.sqrt(dot(above, above) * dot(below, below) + 1e-300)
    slopes = stored((above + below) ** 2)
    steepness = total(slopes) + 1e-300
    across = 2 * dot(1 - slopes / steepness, jnp.abs(above - below)) / jnp.sqrt(steepness)
    turn = jnp.maximum(jnp.sqrt((2 - 2 * cosine).clip(0)), across)
    return jnp.where(used, turn, 0.0).max(axis=0)


def may_have_rival(
    model: NumericModel, case: Case, z: Float[Array, " eta"], predictions: Array, bend: Array
) -> Bool[Array, ""]:
    """Whether the minimum at `z` leaves room for a better one.

    A better one lies about as near to zero, so the map must bend enough within that distance. Or
    the minimum is a poor one: far from the prior, or far from a level. With more compartments,
    folds also run between the axes along which bending is measured, so less of it is enough.
    """
    eta, level = stored(model.eta(z)), case.levels.value
    misfit = (predictions > _FAR_FROM_LEVEL * level) | (level > _FAR_FROM_LEVEL * predictions)
    return stored(
        (bend * (jnp.sqrt(dot(z, z)) + 0.5) > _ENOUGH_BENDING / model.structure.compartments)
        | (dot(eta, eta) > _FAR_FROM_PRIOR**2)
        | (total(jnp.where(case.levels.used & misfit, 1.0, 0.0)) > 0)
    )
