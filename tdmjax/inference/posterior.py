"""A case's posterior, as weighted nodes.

p(z | levels) is proportional to exp(-J(z) / 2), with J the conventional objective. Nodes start out
over the whole prior and are drawn in to the posterior's mean and covariance. Nothing looks for a
mode, so the frame that results spans a skewed posterior, and both peaks of one that has two.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.lattice import BLOCK, MARGIN, Frame, lattice_block
from tdmjax.inference.objective import level_deviances, without_impossible_levels
from tdmjax.model.population import Support
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_levels, typical_eta
from tdmjax.pk.small_algebra import dot, factorize, identity, total

_MOST_ROUNDS = 16
# Moments are trusted when the effective sample size is this share of the nodes.
_TRUSTED_SHARE = 1 / 6
_PILOT_MARGIN = 0.5


class Nodes(NamedTuple):
    """Random effects, and posterior probabilities that sum to 1 over the nodes."""

    eta: Float[Array, "eta node"]
    weight: Float[Array, " node"]


class Location(NamedTuple):
    """Where a posterior lies.

    Attributes
    ----------
    height : the largest log weight seen, to take off before exponentiating.
    rounds_left : how many more times the frame may move; 0 once it has settled.
    """

    frame: Frame
    height: Float[Array, ""]
    rounds_left: Int[Array, ""]


def posterior_nodes(
    model: NumericModel, case: Case, support: Support | None = None, count: int | None = None
) -> Nodes:
    """The posterior given the case's used levels, which with no such level is the prior.

    The nodes are the points of `support`, if the model has one. Otherwise `count` is a power of
    two from 32 to 32,768: by default 256 for one or two etas, and more for more. The axis of nodes
    comes before any axis of cases, and `simulate.concentrations` takes `eta` as it is.
    """
    model, case = with_full_likelihood(model, case)
    if support is None:
        frame = locate(model, case, prior_location(model, case)).frame
        z, log_weight = _weighed_lattice(model, case, frame, count or 4 * pilot_size(model), MARGIN)
        return Nodes(model.eta(z), jax.nn.softmax(log_weight, axis=0))
    eta, prior = (jnp.reshape(values, values.shape + (1,) * case.fold.ndim) for values in support)
    log_weight = jnp.log(prior) + _log_likelihood(model, case, predict_levels(model, case, eta))
    weight = jax.nn.softmax(log_weight, axis=0)
    return Nodes(jnp.broadcast_to(eta, (len(eta), *weight.shape)), weight)


def with_full_likelihood(model: NumericModel, case: Case) -> tuple[NumericModel, Case]:
    """The model with its ln(variance) term, and the case without levels that nothing explains."""
    typical = predict_levels(model, case, typical_eta(model, case))
    return replace(model, likelihood=jnp.ones(())), without_impossible_levels(model, case, typical)


def log_density(
    model: NumericModel, case: Case, z: Float[Array, "eta node"], levels: Float[Array, "level node"]
) -> Float[Array, " node"]:
    """-J(z) / 2, given the `levels` that z predicts."""
    return _log_likelihood(model, case, levels) - dot(z, z) / 2


def _log_likelihood(model: NumericModel, case: Case, levels: Array) -> Array:
    """A node so far out that the model breaks down there has no weight."""
    deviance = total(level_deviances(model, case, levels))
    return jnp.where(jnp.isnan(deviance), -jnp.inf, -deviance / 2)


def pilot_size(model: NumericModel) -> int:
    """Nodes enough for a mean and a covariance. It ignores how many occasions a batch spans."""
    dimensions = model.n_etas + 2 * len(model.occasion_etas)
    return 64 if dimensions <= 2 else 256 if dimensions <= 4 else 1024


def prior_location(model: NumericModel, case: Case) -> Location:
    zero = typical_eta(model, case)
    frame = Frame(zero, identity(zero) + zero, _free_axes(model, case))
    rounds = jnp.where(case.levels.used.any(axis=0), _MOST_ROUNDS, 0).astype(jnp.int32)
    return Location(frame, zero[0], rounds)


def locate(model: NumericModel, case: Case, start: Location) -> Location:
    """Move the frame to the posterior, in as many rounds as each case needs."""

    def one_round(old: Location) -> Location:
        z, log_weight = _weighed_lattice(model, case, old.frame, pilot_size(model), _PILOT_MARGIN)
        height, moving = log_weight.max(axis=0), old.rounds_left > 0
        weight, tempered = _tempered(log_weight - height, moving)
        new = Location(
            _matched(old.frame.free, z, weight), height, tempered * (old.rounds_left - 1)
        )
        return jax.tree.map(lambda a, b: jnp.where(moving, a, b), new, old)

    return lax.while_loop(lambda location: location.rounds_left.any(), one_round, start)


def _free_axes(model: NumericModel, case: Case) -> Bool[Array, " eta"]:
    """Etas that have a variance, leaving out those of occasions after the one forecast."""
    free = jnp.diag(model.cholesky).reshape((-1,) + (1,) * case.fold.ndim) > 0
    if case.targets.period is None or not model.occasion_etas:
        return jnp.broadcast_to(free, (len(free), *case.fold.shape))
    period = (np.arange(len(free)) - model.n_etas) // len(model.occasion_etas)
    return free & (period.reshape(free.shape) <= case.targets.period[-1])


def _weighed_lattice(
    model: NumericModel, case: Case, frame: Frame, count: int, margin: float
) -> tuple[Float[Array, "eta node"], Float[Array, " node"]]:
    def weigh(block: Int[Array, ""]) -> tuple[Array, Array]:
        z, log_volume = lattice_block(frame, block, margin)
        levels = predict_levels(model, case, model.eta(z))
        return z.swapaxes(0, 1), log_volume + log_density(model, case, z, levels)

    z, log_weight = (lax.collapse(v, 0, 2) for v in lax.map(weigh, jnp.arange(count // BLOCK)))
    return z.swapaxes(0, 1), log_weight


def _tempered(log_weight: Array, wanted: Array) -> tuple[Float[Array, " node"], Bool[Array, ""]]:
    """Weights raised to the largest power 1, 1/2, 1/4... that leaves enough nodes in play.

    They describe a distribution part of the way from the frame to the posterior. Also whether the
    power is below 1.
    """

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, power, too_few = state
        power = jnp.where(too_few, power / 2, power)
        weight = jnp.exp(power * log_weight)
        effective = total(weight) ** 2 / dot(weight, weight)
        return weight, power, wanted & (effective < _TRUSTED_SHARE * len(weight)) & (power > 1e-12)

    start = log_weight, jnp.full(wanted.shape, 2.0), wanted
    weight, power, _ = lax.while_loop(lambda state: state[2].any(), halve, start)
    return weight / total(weight), power < 1


def _matched(free: Array, z: Float[Array, "eta node"], weight: Float[Array, " node"]) -> Frame:
    """The frame with the nodes' mean, and the Cholesky factor of their covariance."""
    centre = (weight * z).sum(axis=1)
    offset = z - centre[:, None]
    covariance = (weight * offset[:, None] * offset).sum(axis=2)
    columns, pivots, _ = factorize(covariance + identity(centre) * jnp.where(free, 1e-12, 1.0))
    root = [
        jnp.sqrt(pivot)
        * jnp.concatenate([jnp.zeros_like(centre[:j]), jnp.ones_like(centre[:1]), below])
        for j, (below, pivot) in enumerate(zip(columns, pivots, strict=True))
    ]
    return Frame(centre, jnp.stack(root, axis=1), free)
