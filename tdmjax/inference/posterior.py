"""A case's posterior, as weighted nodes on a lattice over its standardised random effects z.

Point i is frac(phi(i) g + shift), where phi reverses the binary digits of i, so that the first 2^m
points are a whole lattice for every m (Hickernell, Hong, L'Ecuyer and Lemieux, 2000). The logit
takes the unit cube to all of space. Its tails are heavier than any posterior's, so the integrand
fades out smoothly at the faces of the cube, and on such integrands a lattice converges fast.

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
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.objective import level_deviances, without_impossible_levels
from tdmjax.model.population import Support
from tdmjax.pk.case import Amounts, Case
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.simulate import at_levels, simulate, typical_eta
from tdmjax.pk.small_algebra import (
    dot,
    factorize,
    fusion_barrier,
    identity,
    matrix_product,
    total,
    weighted_outer,
)

BLOCK = 32
"""Nodes simulated at once, which keeps a batch of cases within a CPU's cache."""

MARGIN = 1.8
"""Generous, because the tails of a narrow posterior are often as wide as the prior's."""

_DIGITS = 15
MOST_NODES = 2**_DIGITS
# g = (1, a, a^2, ...). This a came from a search for the smallest worst-case error (the criterion
# P2) over 2 to 8 dimensions and 32 to 32,768 points.
_MULTIPLIER = 9691
_UNIT_SD = np.sqrt(3) / np.pi  # the scale of a logistic whose SD is 1
_MOST_ROUNDS = 60
# Moments are trusted when the effective sample size is this share of the nodes.
_TRUSTED_SHARE = 1 / 6
_PILOT_MARGIN = 0.5
# So many occasions before that of the first fitted level still have free axes.
_EARLIER_OCCASIONS = 2


class Frame(NamedTuple):
    """Where a case's nodes lie: z = centre + root @ x, for logistic x.

    Attributes
    ----------
    free : the axes that the frame is fitted along.
    remote : those on which the posterior is nearly the prior, from which their nodes then come.
        Each free axis makes the weights less even, and these do not. On all others z is 0.
    """

    centre: Float[Array, "eta ..."]
    root: Float[Array, "eta eta ..."]
    free: Bool[Array, "eta ..."]
    remote: Bool[Array, "eta ..."] | None = None


def lattice_block(
    frame: Frame, block: Int[Array, "..."], margin: float = MARGIN
) -> tuple[Float[Array, "eta node ..."], Float[Array, "node ..."]]:
    """One block of nodes z, and the log of each one's prior probability, up to a constant.

    The nodes spread wider than the frame, by a `margin` that the axes share.
    """
    cube = _unit_points(block * BLOCK + jnp.arange(BLOCK), len(frame.free))
    cube = jnp.expand_dims(cube, range(2, 1 + frame.free.ndim))
    free = frame.free[:, None]
    scale = _UNIT_SD + margin / jnp.maximum(total(frame.free.astype(float)), 3)
    x = jnp.where(free, scale * jnp.log(cube / (1 - cube)), 0.0)
    z = frame.centre[:, None] + matrix_product(frame.root, x)
    log_prior = -total(jnp.where(free, jnp.log(4 * cube * (1 - cube)), 0.0)) - dot(z, z) / 2
    if frame.remote is not None:
        z = jnp.where(frame.remote[:, None], fusion_barrier(ndtri(cube)), z)
    return z, log_prior


def _unit_points(index: Int[Array, "node ..."], dimensions: int) -> Float[Array, "eta node ..."]:
    place = np.arange(_DIGITS)[:, None]
    mirrored = ((index >> place & 1) * 0.5 ** (place + 1)).sum(axis=0)
    generator = np.array([pow(_MULTIPLIER, axis, MOST_NODES) for axis in range(dimensions)])
    # A third of the way between points at every size, so that none comes close to a face.
    shift = (7 * np.arange(dimensions) ** 2 + 1 / 3) / BLOCK
    return (generator[:, None] * mirrored + shift[:, None]) % 1


class Nodes(NamedTuple):
    """Random effects, and posterior probabilities that sum to 1 over the nodes."""

    eta: Float[Array, "eta node ..."]
    weight: Float[Array, "node ..."]


class Location(NamedTuple):
    """Where a posterior lies.

    Attributes
    ----------
    power : the frame fits prior x likelihood^power, which at 1 is the posterior.
    height : the largest log weight seen, to take off before exponentiating.
    rounds_left : how many more times the frame may move; 0 once it has settled.
    """

    frame: Frame
    power: Float[Array, "..."]
    height: Float[Array, "..."]
    rounds_left: Int[Array, "..."]


def posterior_nodes(
    model: NumericModel, case: Case, support: Support | None = None, count: int | None = None
) -> Nodes:
    """The posterior given the case's used levels, which with no such level is the prior.

    The nodes are the points of `support`, if the model has one. Otherwise `count` is a power of
    two from 32 to 32,768: by default 256 for one or two etas, and more for more. The axis of nodes
    comes before any axis of cases, and `simulate.concentrations` takes `eta` as it is.
    """
    return nodes_and_amounts(model, case, support, count)[0]


def nodes_and_amounts(
    model: NumericModel, case: Case, support: Support | None, count: int | None
) -> tuple[Nodes, Amounts]:
    """`posterior_nodes`, and the amounts that each node leaves at the last level."""
    model, case = with_full_likelihood(model, case)
    if support is None:
        frame = locate(model, case, prior_location(model, case)).frame
        z, prior, data, amounts = _weighed_lattice(
            model, case, frame, count or 4 * pilot_size(model), MARGIN
        )
        return Nodes(model.eta(z), jax.nn.softmax(prior + data, axis=0)), amounts
    eta, prior = (jnp.reshape(values, values.shape + (1,) * case.fold.ndim) for values in support)
    amounts, levels = simulate(model, case.steps, case.levels.samples, eta)
    weight = jax.nn.softmax(jnp.log(prior) + log_likelihood(model, case, levels), axis=0)
    return Nodes(jnp.broadcast_to(eta, (len(eta), *weight.shape)), weight), amounts


def with_full_likelihood(model: NumericModel, case: Case) -> tuple[NumericModel, Case]:
    """The model with its ln(variance) term, and the case without levels that nothing explains."""
    model = replace(model, likelihood=jnp.ones(()), interaction=True)
    typical = at_levels(model, case, typical_eta(model, case))
    return model, without_impossible_levels(model, case, typical)


def log_likelihood(model: NumericModel, case: Case, levels: Predicted) -> Array:
    """Of nodes that predict these `levels`. One so far out that the model fails has none."""
    deviance = total(fusion_barrier(level_deviances(model, case, levels)))
    return jnp.where(jnp.isnan(deviance), -jnp.inf, -deviance / 2)


def pilot_size(model: NumericModel) -> int:
    """Nodes enough for a mean and a covariance. It ignores how many occasions a batch spans."""
    dimensions = model.n_etas + 2 * len(model.occasion_etas)
    return 64 if dimensions <= 2 else 256 if dimensions <= 4 else 1024


def prior_location(model: NumericModel, case: Case) -> Location:
    zero = typical_eta(model, case)
    frame = Frame(zero, identity(zero) + zero, *_axes(model, case))
    rounds = jnp.where(case.levels.used.any(axis=0), _MOST_ROUNDS, 0).astype(jnp.int32)
    return Location(frame, zero[0], zero[0], rounds)


def locate(model: NumericModel, case: Case, start: Location) -> Location:
    """Move the frame toward the posterior, for as long as enough of its nodes stay in play.

    Where one frame cannot fit closely, as over two narrow peaks, it stays wide.
    """

    def one_round(old: Location) -> Location:
        z, prior, data, _ = _weighed_lattice(
            model, case, old.frame, pilot_size(model), _PILOT_MARGIN
        )
        weight, power, sound = _tempered(prior, data, old.power, old.rounds_left > 0)
        new = _matched(old.frame, z, weight), power, (prior + data).max(axis=0)
        kept = jax.tree.map(lambda a, b: jnp.where(sound, a, b), new, old[:3])
        return Location._make([*kept, (sound & (power < 1)) * (old.rounds_left - 1)])

    return lax.while_loop(lambda location: location.rounds_left.any(), one_round, start)


def _axes(model: NumericModel, case: Case) -> tuple[Array, Array | None]:
    """`Frame.free` and `remote`. An occasion after the one forecast is neither."""
    varies = jnp.diag(model.cholesky).reshape((-1,) + (1,) * case.fold.ndim) > 0
    if case.targets.iov_occasion is None or case.levels.samples.iov_occasion is None:
        return jnp.broadcast_to(varies, (len(varies), *case.fold.shape)), None
    occasion = (np.arange(len(varies)) - model.n_etas) // len(model.occasion_etas)
    occasion, last = occasion.reshape(varies.shape), case.targets.iov_occasion[-1]
    first = jnp.where(case.levels.used, case.levels.samples.iov_occasion, last).min(axis=0)
    is_remote = (occasion >= 0) & (occasion < first - _EARLIER_OCCASIONS)
    return varies & (occasion <= last) & ~is_remote, varies & is_remote


def _weighed_lattice(
    model: NumericModel, case: Case, frame: Frame, count: int, margin: float
) -> tuple[
    Float[Array, "eta node ..."], Float[Array, "node ..."], Float[Array, "node ..."], Amounts
]:
    """Nodes z, the logarithms of their prior weight and of their likelihood, and their amounts."""

    def weigh(block: Int[Array, "..."]) -> tuple[Array, Array, Array, Amounts]:
        z, prior = lattice_block(frame, block, margin)
        amounts, levels = simulate(model, case.steps, case.levels.samples, model.eta(z))
        return z.swapaxes(0, 1), prior, log_likelihood(model, case, levels), amounts

    blocks = lax.map(weigh, jnp.arange(count // BLOCK))
    z, prior, data, amounts = jax.tree.map(lambda values: lax.collapse(values, 0, 2), blocks)
    return z.swapaxes(0, 1), prior, data, amounts


def _tempered(prior: Array, data: Array, reached: Array, wanted: Array) -> tuple[Array, ...]:
    """Weights with the likelihood raised to a power, that power, and whether they can be trusted.

    The power is 1 if that leaves enough nodes in play. Otherwise it goes a half, a quarter, and so
    on, of the way to 1 from the power already `reached`.
    """

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, stride, _, trying = state
        stride = jnp.where(trying, stride / 2, stride)
        weight = jax.nn.softmax(prior + (1 - (1 - stride) * (1 - reached)) * data, axis=0)
        sound = wanted & (dot(weight, weight) * _TRUSTED_SHARE * len(weight) < 1)
        return weight, stride, sound, wanted & ~sound & (stride > reached / 64 + 1e-12)

    start: tuple[Array, ...] = prior, jnp.full(wanted.shape, 2.0), wanted, wanted
    weight, stride, sound, _ = lax.while_loop(lambda state: state[3].any(), halve, start)
    return weight, 1 - (1 - stride) * (1 - reached), sound


def _matched(
    old: Frame, z: Float[Array, "eta node ..."], weight: Float[Array, "node ..."]
) -> Frame:
    """The frame with the nodes' mean, and the Cholesky factor of their covariance."""
    z = jnp.where(old.free[:, None], z, 0.0)
    centre = (weight * z).sum(axis=1)
    covariance = weighted_outer(weight, (z - centre[:, None]).swapaxes(0, 1))
    lower, pivots = factorize(covariance + identity(centre) * jnp.where(old.free, 1e-12, 1.0))
    return old._replace(centre=centre, root=lower * jnp.sqrt(pivots))
