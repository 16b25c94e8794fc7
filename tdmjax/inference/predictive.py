"""The posterior distribution of each concentration to be forecast.

With a continuous prior the nodes are doubled until the answer stops moving. They are summed into a
histogram as they come and none is kept, so a hard case takes longer but no more memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.lattice import BLOCK, MOST_NODES, lattice_block
from tdmjax.inference.objective import LOWEST_CONCENTRATION
from tdmjax.inference.posterior import Location, locate, log_density, pilot_size
from tdmjax.inference.quantiles import Atoms
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import concentrations
from tdmjax.pk.small_algebra import dot, total

TOLERANCE = 0.005
"""Nodes are doubled until the estimated relative error of the mean is below this."""

_BINS = 32


class Predictive(NamedTuple):
    """Each target is refined for as long as it needs, whatever the later ones need.

    Attributes
    ----------
    eta : the posterior mean.
    error : an estimate of the relative error of the mean concentration, usually too high.
    unfinished : whether the integration gave up, as `Case.spare` allows.
    """

    atoms: Atoms
    eta: Float[Array, " eta"]
    error: Float[Array, " target"]
    unfinished: Bool[Array, ""]


class _Sums(NamedTuple):
    """Sums over the nodes so far, with w the weight and f the target's concentration.

    Attributes
    ----------
    moments : of w, of w f, and of w z for each eta.
    histogram : of w, w f and w f^2 in each bin, for each target and case.
    middle, spread : of ln f over the first block, which place the bins.
    """

    moments: Float[Array, "moment target"]
    histogram: Float[Array, "cell 3"]
    middle: Float[Array, " target"]
    spread: Float[Array, " target"]


class _Progress(NamedTuple):
    blocks: Int[Array, ""]
    sums: _Sums
    change: Float[Array, " target"]
    error: Float[Array, " target"]
    running: Bool[Array, " target"]


def predictive(model: NumericModel, case: Case) -> Predictive:
    """Integrate over the posterior, for a model and a case from `with_full_likelihood`."""
    location = locate(model, case)

    def unfinished(progress: _Progress) -> Array:
        waiting = location.waiting | progress.running.any(axis=0)
        early = progress.blocks * BLOCK < _fewest_nodes(model)
        return progress.running.any() & (early | (waiting.sum() > case.spare))

    done = lax.while_loop(
        unfinished, lambda now: _double(model, case, location, now), _no_progress(case, location)
    )
    weight, _, *z = done.sums.moments[:, 0]
    waiting = location.waiting | done.running.any(axis=0)
    return Predictive(_atoms(done.sums), model.eta(jnp.stack(z) / weight), done.error, waiting)


def _fewest_nodes(model: NumericModel) -> int:
    """With more than two axes, smaller lattices can agree with each other and yet be wrong."""
    return pilot_size(model) * (1 if pilot_size(model) == 2 * BLOCK else 4)


def _no_progress(case: Case, location: Location) -> _Progress:
    running = case.targets.present & case.levels.used.any(axis=0) & ~location.waiting
    zero = jnp.zeros(running.shape)
    moments = jnp.zeros((2 + len(location.frame.free), *zero.shape))
    sums = _Sums(moments, jnp.zeros((_BINS * zero.size, 3)), zero, zero)
    return _Progress(jnp.int32(0), sums, zero, zero, running)


def _double(model: NumericModel, case: Case, location: Location, old: _Progress) -> _Progress:
    """Twice the nodes. One small change may be luck, so the one before it counts as well."""

    def add_block(block: Array, sums: _Sums) -> _Sums:
        z, weight, level = _simulate(model, case, location, block)
        weight = jnp.where(old.running & jnp.isfinite(level), weight[:, None], 0.0)
        return _add(sums, z, weight, jnp.where(jnp.isfinite(level), level, 1.0), block == 0)

    blocks = jnp.maximum(2 * old.blocks, 1)
    sums = lax.fori_loop(old.blocks, blocks, add_block, old.sums)
    change = jnp.where(old.blocks > 0, _change(old.sums.moments, sums.moments), 0.0)
    error = jnp.where(old.running, jnp.maximum(change, old.change / 4), old.error)
    enough = (blocks * BLOCK >= _fewest_nodes(model)) & (error < TOLERANCE)
    return _Progress(
        blocks, sums, change, error, old.running & ~enough & (blocks * BLOCK < MOST_NODES)
    )


def _simulate(
    model: NumericModel, case: Case, location: Location, block: Array
) -> tuple[Float[Array, "eta node"], Float[Array, " node"], Float[Array, "node target"]]:
    """One walk through the history gives both the nodes' weights and their forecasts."""
    z, log_volume = lattice_block(location.frame, block)
    samples = jax.tree.map(lambda *both: jnp.concatenate(both), case.levels.samples, case.targets)
    predictions = concentrations(model, case.steps, samples, model.eta(z))
    levels, targets = jnp.split(predictions, [len(case.levels.used)])
    weight = jnp.exp(log_volume + log_density(model, case, z, levels) - location.height)
    return z, weight, targets.swapaxes(0, 1)


def _add(sums: _Sums, z: Array, weight: Array, level: Array, first: Array) -> _Sums:
    logs = jnp.log(jnp.maximum(level, LOWEST_CONCENTRATION))
    middle, spread = lax.cond(first, lambda: _bulk(logs), lambda: (sums.middle, sums.spread))
    # Bins are narrow in the bulk and widen outward, so that no node falls outside.
    position = (logs - middle) * lax.rsqrt((logs - middle) ** 2 + (2 * spread) ** 2 + 1e-12)
    own_bins = _BINS * jnp.arange(middle.size, dtype=jnp.int32).reshape(middle.shape)
    cell = own_bins + jnp.minimum(((position + 1) * _BINS / 2).astype(jnp.int32), _BINS - 1)
    powers = jnp.stack([weight, weight * level, weight * level**2], axis=-1)
    histogram = sums.histogram.at[cell].add(powers, mode="promise_in_bounds")
    moments = [total(weight), dot(weight, level), *(dot(weight, axis[:, None]) for axis in z)]
    return _Sums(sums.moments + jnp.stack(moments), histogram, middle, spread)


def _bulk(logs: Float[Array, "node target"]) -> tuple[Array, Array]:
    middle = logs.mean(axis=0)
    return middle, jnp.abs(logs - middle).mean(axis=0)


def _change(half: Array, whole: Array) -> Float[Array, " target"]:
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


def _atoms(sums: _Sums) -> Atoms:
    by_bin = sums.histogram.reshape((*sums.middle.shape, _BINS, 3))
    weight, first, second = jnp.moveaxis(by_bin, (-1, -2), (0, 1))
    share = weight / sums.moments[0]
    mean, square = (jnp.where(share > 0, power / weight, 1.0) for power in (first, second))
    return Atoms(share, mean, jnp.sqrt(jnp.maximum(square - mean**2, 0.0)))
