"""When the nearest minimum may not be the best one, and from where else to start.

An objective has several local minima where two different sets of etas explain the levels about
equally well. That takes a fold in the map from etas to predictions: a trough, for one, is lowered
both by a large volume, which dilutes, and by a small one, which empties fast.

Fits form *chains*, in which each coefficient starts from its neighbour's solution:

- Chain 0 starts at zero and runs from the largest coefficient to the smallest. Often that is all.
- Where there is some `Doubt`, a set of chains starts far out around zero and runs the other way.
  Each chain ends when it meets the best minimum known.
- Where there is much, another set starts around the best minimum, and a third runs down from the
  conventional coefficient.
- With an eta on the lag, each set also has a start behind each of the `Kinks`.
- A last chain goes back up from the last `BasinChange`. A basin that the others fell into only at
  a small coefficient is often the best at larger ones too.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.kinks import Kinks
from tdmjax.inference.map.local import Iterate
from tdmjax.inference.objective import LOWEST_CONCENTRATION, level_deviances
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.simulate import at_levels
from tdmjax.pk.small_algebra import dot, fusion_barrier, total

START_DISTANCE = 2.5
# Starts lie as far out as the best minimum known, unless that has run off this many SDs.
_TOO_FAR = 15.0
# Chosen on simulated cohorts, where the default coefficients then missed under 2 minima in 10,000.
_SOME_DOUBT, _MUCH_DOUBT = 0.7, 2.5
_FAR_FROM_PRIOR = 1.4
_FAR_FROM_LEVEL = 2.5
# The deviance of a level that the etas have no freedom left to explain, as a rule.
_USUAL_MISFIT = 1.5
_FEW_LEVELS = 8
_AROUND_BEST, _FALLING, _RETRACE = 2, 3, 4
# Following a basin to the next coefficient takes fewer iterations than this.
_SAME_BASIN_ITERATIONS = 4


def n_starts(model: NumericModel) -> int:
    """Starts besides zero: both ways along each eta's axis."""
    return 2 * model.n_etas


def direction(start: Int[Array, "..."], like: Float[Array, "eta ..."]) -> Float[Array, "eta ..."]:
    """The unit vector of one start; zero for -1."""
    axis = jnp.arange(len(like)).reshape((-1,) + (1,) * (like.ndim - 1))
    return jnp.where(axis == start // 2, 1.0 - 2 * (start % 2), jnp.zeros_like(like))


def axis_predictions(model: NumericModel, case: Case, zero: Float[Array, "eta ..."]) -> Predicted:
    """The levels at zero, and then some way out toward each start, along a leading axis."""

    def predict(start: Array) -> Predicted:
        return at_levels(model, case, model.eta(START_DISTANCE * direction(start, zero)))

    return lax.map(predict, jnp.arange(-1, n_starts(model)))


def nonlinearity(
    on_axes: Float[Array, "point level ..."], used: Bool[Array, "level ..."]
) -> Float[Array, "..."]:
    """The largest turn in the slope of a level's ln f from one side of zero to the other.

    It is the distance between the two directions: 0 for a plane, and 2 for a complete fold. Equal
    curvature along two axes leaves that direction alone, so that across the gradient counts too.
    """
    logs = fusion_barrier(jnp.log(jnp.abs(on_axes) + LOWEST_CONCENTRATION))
    above, below = fusion_barrier((logs[1::2] - logs[0], logs[0] - logs[2::2]))
    cosine = dot(above, below) / jnp.sqrt(dot(above, above) * dot(below, below) + 1e-300)
    jacobian = fusion_barrier((above + below) ** 2)
    steepness = total(jacobian) + 1e-300
    across = 2 * dot(1 - jacobian / steepness, jnp.abs(above - below)) / jnp.sqrt(steepness)
    turn = jnp.maximum(jnp.sqrt((2 - 2 * cosine).clip(0)), across)
    return jnp.where(used, jnp.nan_to_num(turn, nan=1.0), 0.0).max(axis=0)


class Doubt(NamedTuple):
    """What decides whether a minimum leaves room for a better one.

    Attributes
    ----------
    departure : the `nonlinearity` of the predictions.
    floor : the data term if every level were predicted exactly.
    misfit : how far above that a good conventional fit of so many levels is.
    share : 1, or less with many levels, whose misfits and occasion effects add up by chance.
    """

    departure: Float[Array, "..."]
    floor: Float[Array, "..."]
    misfit: Float[Array, "..."]
    share: Float[Array, "..."]

    @classmethod
    def of(cls, model: NumericModel, case: Case, on_axes: Predicted) -> "Doubt":
        levels, least = case.levels, None
        if on_axes.variance is not None:  # it may fall with the prediction, or by an eta of its own
            fallen = jnp.fmin((levels.value / on_axes.mean[0]) ** 2, 1.0).clip(1e-4)
            least = on_axes.variance[0] * (1.0 if model.error_form == "log" else fallen)
        exact = level_deviances(model, case, Predicted(levels.value, least))
        exact = exact if levels.cens is None else jnp.where(levels.cens == 0, exact, 0.0)
        count = total(levels.used.astype(float))
        misfit, share = (
            _USUAL_MISFIT * jnp.maximum(count - 2, 0),
            jnp.minimum(_FEW_LEVELS / count, 1.0),
        )
        return cls(nonlinearity(on_axes.mean, levels.used), total(exact), misfit, share)

    def at(
        self, model: NumericModel, case: Case, z: Array, flat_coef: Array, iterate: Iterate
    ) -> tuple[Bool[Array, "..."], Bool[Array, "..."]]:
        """Whether there is some doubt of the minimum at `z`, and whether there is much.

        A better one can gain no more than the data term's excess over its floor, which bounds its
        distance from zero. There must be a fold within that reach, or else the minimum is a poor
        one: far from the prior, or far from a level.
        """
        excess = (iterate.data.value - self.floor) / jnp.maximum(flat_coef, 1e-9) - self.misfit
        eta, level, predicted = fusion_barrier(model.eta(z)), case.levels.value, iterate.predictions

        def size(effects: Array) -> Array:
            between = dot(effects[: model.n_etas], effects[: model.n_etas])
            return between + self.share * (dot(effects, effects) - between)

        turn = self.departure * jnp.sqrt(size(z) + self.share * jnp.maximum(excess, 0.0))
        misfit = (predicted > _FAR_FROM_LEVEL * level) | (level > _FAR_FROM_LEVEL * predicted)
        misfits = self.share * total(1.0 * (case.levels.used & misfit))
        poor = (size(eta) > _FAR_FROM_PRIOR**2) | (misfits >= 0.5)
        return fusion_barrier((poor | (turn > _SOME_DOUBT), ~iterate.convex | (turn > _MUCH_DOUBT)))


class Task(NamedTuple):
    """`iteration` is 0 at the start of a chain, and 1 at the start of its later coefficients."""

    chain: Int[Array, "..."]
    coef: Int[Array, "..."]
    iteration: Int[Array, "..."]


class BasinChange(NamedTuple):
    """The smallest coefficient at which a best minimum may lie in another basin than the last."""

    coef: Int[Array, "..."]
    z: Float[Array, "eta ..."]

    def after(self, task: Task, improved: Array, z: Array) -> "BasinChange":
        changed = improved & (task.iteration >= _SAME_BASIN_ITERATIONS) & (task.coef >= self.coef)
        return fusion_barrier(
            BasinChange(jnp.where(changed, task.coef, self.coef), jnp.where(changed, z, self.z))
        )


class Chains:
    """The chains for a list of coefficients in descending order, which ends at position `last`.

    Attributes
    ----------
    few, all : how many there are in a search of one set, and in a full search.
    """

    def __init__(
        self, model: NumericModel, coefs: Float[Array, "coef ..."], last: Any, kinks: Kinks | None
    ) -> None:
        self._axes, self._last, self._kinks = n_starts(model), last, kinks
        self._starts = self._axes + (0 if kinks is None else kinks.count)
        self._conventional = jnp.minimum(total((coefs > 1).astype(jnp.int32)), last)
        # A lone coefficient has no way to fall, and nothing to retrace.
        sets = jnp.where(last > 0, _FALLING, _AROUND_BEST)
        self.few, self.all = (jnp.int32(1 + n * self._starts + (last > 0)) for n in (1, sets))

    def after(self, task: Task, count: Array, done: Array, met: Array, change: BasinChange) -> Task:
        """What follows an iteration that may be `done`, or have `met` the best minimum known."""
        start_set, next_set = (self._start_set(task.chain + i, count) for i in (0, 1))
        done = done | (met & (start_set == _RETRACE))
        neighbour = task.coef + jnp.where((start_set == 0) | (start_set == _FALLING), 1, -1)
        beyond = (neighbour < 0) | (neighbour > self._last)
        done, ended = fusion_barrier(
            (done, (met & (start_set > 0) & (start_set < _RETRACE)) | (done & beyond))
        )
        first = jnp.where(next_set == _FALLING, self._conventional, self._last)
        first = jnp.where(next_set == _RETRACE, change.coef, first)
        return Task(
            task.chain + ended,
            jnp.where(ended, first, jnp.where(done, neighbour, task.coef)),
            jnp.where(ended, 0, jnp.where(done, 1, task.iteration + 1)),
        )

    def start(
        self, chain: Array, count: Array, known: Array, best: Array, change: BasinChange
    ) -> Array:
        """Where a later chain begins, from the best minimum `known` here and the `best` of all."""
        start_set = self._start_set(chain, count)
        distance = jnp.sqrt(dot(known, known))
        distance = jnp.where(
            distance > _TOO_FAR, START_DISTANCE, jnp.maximum(distance, START_DISTANCE)
        )
        which = fusion_barrier((chain - 1) % self._starts)
        flattest = lax.dynamic_index_in_dim(best, self._last, keepdims=False)[1:]
        start = jnp.where(start_set == _AROUND_BEST, flattest, 0.0)
        start += distance * fusion_barrier(direction(which, known))
        if self._kinks is not None:
            behind = self._kinks.behind(which - self._axes, known)
            start = self._kinks.feasible(jnp.where(which < self._axes, start, behind))
        return jnp.where(start_set == _RETRACE, change.z, start)

    def _start_set(self, chain: Array, count: Array) -> Array:
        """The set that a chain is in, from 1. Chain 0 and the last are sets of their own."""
        retraces = (self._last > 0) & (chain > 0) & (chain == count - 1)
        return fusion_barrier(jnp.where(retraces, _RETRACE, -(-chain // self._starts)))
