"""The posterior distribution of each concentration to be forecast.

With a continuous prior the nodes are doubled until the answer stops moving. They are summed into a
histogram as they come and none is kept, so a hard case takes longer but no more memory.
"""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from scipy.special import ndtr

from tdmjax.inference import posterior
from tdmjax.inference.objective import LOWEST_CONCENTRATION
from tdmjax.inference.quantiles import Atoms, binned_quantiles, weighted_quantiles
from tdmjax.inference.regroup import while_due
from tdmjax.model.population import Support
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.simulate import simulate
from tdmjax.pk.small_algebra import dot, fusion_barrier, matrix_product, total

_BINS = 32
TOLERANCE = 0.005
"""Nodes are doubled until the estimated relative error of the mean is below this."""

_FEWEST_FOR_PEAKS = 2048


class Histogram(NamedTuple):
    """One histogram for each entry of the trailing axes.

    Attributes
    ----------
    sums : of w, w f and w f^2 in each bin, with w the weight and f the concentration. A variance
        v that is a formula adds w v.
    middle, spread : of ln f. Bins are narrow there and widen outward, so nothing falls outside.
    """

    sums: Float[Array, "moment bin ..."]
    middle: Float[Array, "..."]
    spread: Float[Array, "..."]

    @classmethod
    def empty(cls, model: NumericModel, shape: tuple[int, ...]) -> "Histogram":
        moments = 3 if model.structure.variance is None else 4
        return cls(jnp.zeros((moments, _BINS, *shape)), jnp.zeros(shape), jnp.zeros(shape))

    def add(
        self, weight: Float[Array, "node ..."], predicted: Predicted, first: Array
    ) -> "Histogram":
        """With these nodes too. The `first` ones decide where the bins lie."""
        level, *variance = jax.tree.leaves(predicted)
        logs = jnp.log(jnp.maximum(level, LOWEST_CONCENTRATION))
        middle, spread = lax.cond(first, lambda: _bulk(logs), lambda: (self.middle, self.spread))
        position = (logs - middle) * lax.rsqrt((logs - middle) ** 2 + 2 * spread**2 + 1e-12)
        chosen = jnp.minimum(((position + 1) * _BINS / 2).astype(jnp.int32), _BINS - 1)
        cell = chosen * middle.size + jnp.arange(middle.size).reshape(middle.shape)
        powers = jnp.stack(
            [weight, weight * level, weight * level**2, *(weight * x for x in variance)]
        )
        sums = self.sums.reshape(len(powers), -1).at[:, cell].add(powers, mode="promise_in_bounds")
        return Histogram(sums.reshape(self.sums.shape), middle, spread)

    def atoms(self) -> Atoms:
        weight, *powers = self.sums
        share = weight / weight.sum(axis=0)
        mean, square, *variance = (jnp.where(share > 0, power / weight, 1.0) for power in powers)
        return Atoms(share, mean, jnp.sqrt(jnp.maximum(square - mean**2, 0.0)), *variance)


def _bulk(logs: Float[Array, "node ..."]) -> tuple[Array, Array]:
    """The mean and mean deviation, after pulling in nodes at which next to no drug is left."""
    logs = jnp.maximum(logs, logs.max(axis=0) - 8)
    middle = logs.mean(axis=0)
    return middle, jnp.abs(logs - middle).mean(axis=0)


class Predictive(NamedTuple):
    """The true concentration at each target.

    Attributes
    ----------
    eta : the posterior mean.
    error : an estimate of the relative error of the mean concentration, usually too high.
    """

    atoms: Atoms
    quantiles: Float[Array, "quantile target ..."]
    eta: Float[Array, "eta ..."]
    error: Float[Array, "target ..."]


class _Sums(NamedTuple):
    """Sums over the nodes so far, with w the weight and f the target's concentration.

    Attributes
    ----------
    whole : of w, of w f, and of w z for each eta.
    half, quarter : the same over the first half and quarter of the nodes.
    lost : of w, over nodes that explain the levels but have no forecast, as where a solver fails.
    """

    whole: Float[Array, "moment target ..."]
    half: Float[Array, "moment target ..."]
    quarter: Float[Array, "moment target ..."]
    histogram: Histogram
    lost: Float[Array, "target ..."]


class _Refinement(NamedTuple):
    """Each target is refined for as long as it needs, so later ones cannot affect it."""

    location: posterior.Location
    sums: _Sums
    blocks: Int[Array, "target ..."]
    error: Float[Array, "target ..."]
    running: Bool[Array, "target ..."]


def discrete_predictive(
    model: NumericModel, case: Case, support: Support, scores: np.ndarray
) -> Predictive:
    """Exact, with an atom for each point of the support, and quantiles at these normal scores."""
    eta, weight = posterior.posterior_nodes(model, case, support)
    level, variance = _by_node(simulate(model, case.steps, case.targets, eta)[1])
    atoms = Atoms(weight[:, None], level, jnp.zeros_like(level), variance)
    quantiles = weighted_quantiles(level, atoms.weight, ndtr(scores))
    return Predictive(atoms, quantiles, (weight * eta).sum(axis=1), jnp.zeros_like(level[0]))


def continuous_predictive(model: NumericModel, case: Case, scores: np.ndarray) -> Predictive:
    """By integration, for a model and a case from `with_full_likelihood`."""
    start = posterior.prior_location(model, case)
    location = while_due(_unsettled, partial(posterior.locate, model), case, start)
    refinement = _unrefined(model, case, location)
    done = while_due(_least_refined, partial(_double, model), case, refinement)
    atoms, totals = done.sums.histogram.atoms(), done.sums.whole[:, 0]
    quantiles = binned_quantiles(atoms, scores, posterior.BLOCK * done.blocks)
    error = done.error + done.sums.lost / (done.sums.whole[0] + LOWEST_CONCENTRATION)
    return Predictive(atoms, quantiles, model.eta(totals[2:] / totals[0]), error)


def _unsettled(location: posterior.Location) -> Bool[Array, "..."]:
    return location.rounds_left > 0


def _unrefined(model: NumericModel, case: Case, location: posterior.Location) -> _Refinement:
    running = case.targets.present & case.levels.used.any(axis=0)
    moments = jnp.zeros((2 + len(model.cholesky), *running.shape))
    sums = _Sums(moments, moments, moments, Histogram.empty(model, running.shape), moments[0])
    blocks = jnp.zeros(running.shape, jnp.int32)
    return _Refinement(location, sums, blocks, moments[0], running)


def _least_refined(refinement: _Refinement) -> Bool[Array, "..."]:
    """Cases that go through the lattice together must have reached the same place in it."""
    blocks = jnp.where(refinement.running, refinement.blocks, posterior.MOST_NODES)
    return (refinement.running & (blocks == blocks.min())).any(axis=0)


def _double(model: NumericModel, case: Case, old: _Refinement) -> _Refinement:
    """Twice the nodes. One small change may be luck, so the one before it counts as well."""
    location = old.location

    def add_block(block: Array, sums: _Sums) -> _Sums:
        z, weight, level = _simulate(model, case, location, block)
        z = jnp.where(location.frame.free[:, None], z, 0.0)
        sound = jnp.isfinite(sum(jax.tree.leaves(level)))
        lost = total(jnp.where(old.running & ~sound, weight[:, None], 0.0))
        weight = jnp.where(old.running & sound, weight[:, None], 0.0)
        level = jax.tree.map(lambda x: jnp.where(sound, x, 1.0), level)
        sums = _add(sums, block, z, *fusion_barrier((weight, level)))
        return sums._replace(lost=sums.lost + lost)

    start = old.blocks.max()
    end = jnp.maximum(2 * start, _fewest_nodes(model) // posterior.BLOCK)
    sums = lax.fori_loop(start, end, add_block, old.sums)
    earlier = jnp.where(end > 2, _change(sums.quarter, sums.half), 0.0)
    error = jnp.maximum(_change(sums.half, sums.whole), earlier / 4)
    blocks = jnp.where(old.running, end, old.blocks)
    error = jnp.where(old.running, error, old.error)
    too_few = _may_have_peaks(location) & (end * posterior.BLOCK < _FEWEST_FOR_PEAKS)
    running = (
        old.running
        & ((error > TOLERANCE) | too_few)
        & (end * posterior.BLOCK < posterior.MOST_NODES)
    )
    return _Refinement(location, sums, blocks, error, running)


def _fewest_nodes(model: NumericModel) -> int:
    """With more than two axes, smaller lattices can agree with each other and yet be wrong."""
    return posterior.pilot_size(model) * (
        1 if posterior.pilot_size(model) == 2 * posterior.BLOCK else 4
    )


def _may_have_peaks(location: posterior.Location) -> Bool[Array, "..."]:
    """Whether the frame could not be drawn in all the way, or ended wider than the prior."""
    variances = (location.frame.root**2).sum(axis=1)
    return (location.power < 1) | (variances > 1.5).any(axis=0)


def _simulate(
    model: NumericModel, case: Case, location: posterior.Location, block: Array
) -> tuple[Float[Array, "eta node ..."], Float[Array, "node ..."], Predicted]:
    """One walk through the history gives both the nodes' weights and their forecasts."""
    z, prior = posterior.lattice_block(location.frame, block)
    samples = jax.tree.map(lambda *both: jnp.concatenate(both), case.levels.samples, case.targets)
    predicted, past = simulate(model, case.steps, samples, model.eta(z))[1], len(case.levels.used)
    levels, targets = (
        jax.tree.map(itemgetter(part), predicted) for part in (np.s_[:past], np.s_[past:])
    )
    weight = jnp.exp(
        fusion_barrier(prior + posterior.log_likelihood(model, case, fusion_barrier(levels)))
        - location.height
    )
    return z, weight, _by_node(targets)


def _by_node(targets: Predicted) -> Predicted:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), targets)


def _add(sums: _Sums, block: Array, z: Array, weight: Array, level: Predicted) -> _Sums:
    moments = [total(weight)[None], dot(weight, level.mean)[None], matrix_product(z, weight)]
    doubling = block & (block - 1) == 0
    return _Sums(
        sums.whole + jnp.concatenate(moments),
        jnp.where(doubling, sums.whole, sums.half),
        jnp.where(doubling, sums.half, sums.quarter),
        sums.histogram.add(weight, level, first=block == 0),
        sums.lost,
    )


def _change(half: Array, whole: Array) -> Float[Array, "target ..."]:
    """How far the second half of the nodes moved the mean, relative to it.

    Changes in the total weight and in the mean of z count for a quarter: they show a posterior
    that is not yet resolved even when the mean happens to stay put.
    """
    before, after = half[1:] / half[0], whole[1:] / whole[0]
    level = jnp.abs(before[0] - after[0]) / (after[0] + LOWEST_CONCENTRATION)
    shape = jnp.maximum(
        jnp.abs(before - after)[1:].max(axis=0), jnp.abs(2 * half[0] / whole[0] - 1)
    )
    return jnp.nan_to_num(jnp.maximum(level, shape / 4), nan=np.inf)
