"""MAP estimates for a whole list of flattening coefficients, in one loop.

Each pass of the loop simulates once. A case works through its own list of tasks and moves on as
soon as one converges, so that a batch waits for the largest *total* of iterations rather than for
the slowest case at every coefficient. The tasks form *chains*, in which each coefficient starts
from its neighbour's solution:

- Chain 0 starts at zero and runs from the largest coefficient to the smallest.
- Where `search.may_have_rival` says so, three rings of chains start far out. Two run the other way,
  from around zero and from around the best minimum, and the third runs down from the conventional
  coefficient. Each chain ends when it meets the best minimum known.
- A last chain retraces the best minima upward. A valley that the others fell into only at a small
  coefficient is often the best at larger ones too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference import search
from tdmjax.inference.objective import (
    Quadratic,
    data_term,
    sensitivities,
    with_prior,
    without_impossible_levels,
)
from tdmjax.inference.optimizers import Stepper, stepper
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import typical_eta
from tdmjax.pk.small_algebra import dot, solve, stored, total
from tdmjax.status import Status

# A fit has converged when Newton's step would move the etas by less than this. The step is then
# taken too, which leaves an error about a hundred times smaller.
TOLERANCE = 3e-5
# A later chain is abandoned once its Newton step lands this near the best minimum known.
_SAME_MINIMUM = 0.03
_AROUND_BEST, _FALLING, _RETRACE = 2, 3, 4


class Fit(NamedTuple):
    """The best minimum at each coefficient. `z` is eta in standardised form.

    `evaluations` counts the simulations with derivatives that all of them took together.
    """

    eta: Float[Array, "coef eta"]
    z: Float[Array, "coef eta"]
    objective: Float[Array, " coef"]
    status: Int[Array, " coef"]
    n_levels: Int[Array, ""]
    evaluations: Int[Array, ""]


class _Task(NamedTuple):
    chain: Int[Array, ""]
    coef: Int[Array, ""]
    iteration: Int[Array, ""]


class _Memory(NamedTuple):
    """The last point evaluated, and the second derivatives of ln f learned so far."""

    z: Float[Array, " eta"]
    slopes: Float[Array, "level eta"]
    bends: Float[Array, "level eta eta"]


class _State(NamedTuple):
    z: Float[Array, " eta"]
    task: _Task
    memory: _Memory
    optimizer: Any
    chains: Int[Array, ""]
    best: Float[Array, "coef objective_and_eta"]
    evaluations: Int[Array, ""]


def fit_map(
    model: NumericModel,
    case: Case,
    flat_coefs: Any = 1.0,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """Minimise the objective at each of `flat_coefs`, which must be in descending order.

    For a single number, the result has no axis of coefficients. A fit that failed has NaN etas.

    The default optimiser is `damped_newton`. Whichever one takes the steps, convergence is judged
    by the length of Newton's step, and the same search for rival minima is made.
    """
    if jnp.ndim(flat_coefs) == 0:
        *single, n_levels, evaluations = fit_map(model, case, jnp.reshape(flat_coefs, 1), optimizer)
        return Fit._make([*(field[0] for field in single), n_levels, evaluations])
    flat_coefs, zero = jnp.asarray(flat_coefs, float), typical_eta(model, case)
    scouted = search.scout(model, case, zero)
    case = without_impossible_levels(model, case, scouted[0])
    coefs = jnp.expand_dims(flat_coefs, range(flat_coefs.ndim, zero.ndim))
    coefs = jnp.broadcast_to(coefs, (len(flat_coefs), *zero.shape[1:]))
    steps = stepper(optimizer, model, case)
    n_levels = total(case.levels.used.astype(jnp.int32))
    bend = search.bending(scouted, case.levels.used)
    state = lax.while_loop(
        lambda state: jnp.sum(state.task.chain < state.chains) > case.spare,
        lambda state: _iterate(model, case, coefs, steps, bend, state),
        _first_state(case, zero, coefs, steps, jnp.minimum(n_levels, 1)),
    )
    objective, z = jnp.where(n_levels > 0, state.best[:, 0], 0.0), state.best[:, 1:]
    status = jnp.select(
        [n_levels == 0, state.task.chain < state.chains, jnp.isinf(objective)],
        [Status.NO_USABLE_LEVEL, Status.UNFINISHED, Status.NOT_CONVERGED],
        Status.OK,
    )
    z = jnp.where(jnp.isinf(objective)[:, None], jnp.nan, z)
    eta = jnp.moveaxis(model.eta(jnp.moveaxis(z, 1, 0)), 0, 1)
    return Fit(eta, z, objective, status, n_levels, state.evaluations)


def _all_chains(model: NumericModel, coefs: Array) -> Array:
    """A lone coefficient needs the first ring, and the second if it flattens the prior."""
    if len(coefs) > 1:
        return jnp.int32(2 + (3 - _skips_ring(model, coefs)) * search.n_starts(model))
    return 1 + search.n_starts(model) * (1 + (coefs[0] < 1).astype(jnp.int32))


def _skips_ring(model: NumericModel, coefs: Array) -> bool:
    """With one compartment, the ring around the best minimum adds too little to pay for."""
    return model.structure.compartments == 1 and len(coefs) > 1


def _ring(model: NumericModel, coefs: Array, chain: Array) -> Array:
    """The ring that a chain is in, from 1. Chain 0 and the last chain are rings of their own."""
    ring = -(-chain // search.n_starts(model))
    return ring + (ring >= _AROUND_BEST) * _skips_ring(model, coefs)


def _first_state(case: Case, zero: Array, coefs: Array, steps: Stepper, chains: Array) -> _State:
    slopes = jnp.zeros((len(case.levels.used), *zero.shape))
    memory = _Memory(zero, slopes, slopes[:, :, None] * zero)
    unsolved = jnp.concatenate([jnp.full_like(zero[:1], jnp.inf), zero])
    best = jnp.broadcast_to(unsolved, (len(coefs), *unsolved.shape))
    none = jnp.zeros_like(chains, jnp.int32)
    return _State(
        zero, _Task(none, none, none), memory, steps.init(zero), none + chains, best, none
    )


def _iterate(
    model: NumericModel, case: Case, coefs: Array, steps: Stepper, bend: Array, state: _State
) -> _State:
    z, task = state.z, state.task
    predictions, slopes = sensitivities(model, case, z)
    memory = _learn_bends(state.memory, z, slopes, forget=task.iteration == 0)
    data = data_term(model, case, predictions, slopes, memory.bends)

    here = with_prior(data, z, _at(coefs, task.coef))
    step, convex = solve(here.hessian, -here.gradient)
    found = stored(
        jnp.concatenate(stored([(here.value + dot(here.gradient, step) / 2)[None], z + step]))
    )
    known = _at(state.best, task.coef)
    running = task.chain < state.chains
    converged = running & _within(model, step, TOLERANCE)
    best = _put(state.best, task.coef, jnp.where(converged & (found[0] < known[0]), found, known))

    met = _within(model, found[1:] - known[1:], _SAME_MINIMUM) & (known[0] < jnp.inf)
    failed = task.iteration >= steps.patience
    rivalled = ~convex | search.may_have_rival(model, case, z, predictions, bend)
    doubtful = running & (failed | (converged & rivalled))
    following = _next_task(model, coefs, task, converged | failed, met & (task.chain > 0))
    following = stored(jax.tree.map(lambda new, old: jnp.where(running, new, old), following, task))

    z, optimizer = _move(model, coefs, steps, state, data, following, known[1:])
    chains = jnp.where(doubtful, _all_chains(model, coefs), state.chains)
    return _State(z, following, memory, optimizer, chains, best, state.evaluations + running)


def _learn_bends(memory: _Memory, z: Array, slopes: Array, forget: Array) -> _Memory:
    """Symmetric rank-one update of each level's Hessian of ln f, from the change in its slope.

    This gives Newton's rate of convergence at the price of first derivatives. Leaving these
    terms out, as Gauss-Newton does, converges slowly under a flat prior or a large residual.
    """
    moved = z - memory.z
    surprise = slopes - memory.slopes - dot(memory.bends.swapaxes(0, 1), moved[:, None, None])
    surprise = stored(surprise)
    by_eta = surprise.swapaxes(0, 1)
    overlap = dot(by_eta, moved[:, None])
    sound = overlap**2 > 1e-3 * dot(by_eta, by_eta) * dot(moved, moved) + 1e-30
    scale = stored(jnp.where(sound, 1 / overlap, 0.0))[:, None, None]
    bends = memory.bends + scale * surprise[:, :, None] * surprise[:, None]
    return _Memory(z, slopes, stored(jnp.where(forget | jnp.isnan(bends), 0.0, bends)))


def _next_task(model: NumericModel, coefs: Array, task: _Task, done: Array, met: Array) -> _Task:
    """`iteration` is 0 at the start of a chain, and 1 at the start of its later tasks."""

    def rises(chain: Array) -> Array:
        return (chain > 0) & (_ring(model, coefs, chain) != _FALLING)

    retracing = _ring(model, coefs, task.chain) == _RETRACE
    done, met = done | (met & retracing), met & ~retracing
    neighbour = task.coef + jnp.where(rises(task.chain), -1, 1)
    ended = met | (done & ((neighbour < 0) | (neighbour >= len(coefs))))
    conventional = jnp.minimum(total((coefs > 1).astype(jnp.int32)), len(coefs) - 1)
    first = jnp.where(rises(task.chain + 1), len(coefs) - 1, conventional)
    return _Task(
        task.chain + ended,
        jnp.where(ended, first, jnp.where(done, neighbour, task.coef)),
        jnp.where(ended, 0, jnp.where(done, 1, task.iteration + 1)),
    )


def _move(
    model: NumericModel,
    coefs: Array,
    steps: Stepper,
    state: _State,
    data: Quadratic,
    task: _Task,
    known: Array,
) -> tuple[Array, Any]:
    """The next point to evaluate. A new coefficient's first step needs no new simulation."""
    flat_coef = _at(coefs, task.coef)
    optimizer = jax.tree.map(
        lambda fresh, old: jnp.where(task.iteration == 1, fresh, old),
        steps.init(state.z),
        state.optimizer,
    )
    update, optimizer = steps.update(
        with_prior(data, state.z, flat_coef), optimizer, state.z, flat_coef
    )
    start = _start(model, coefs, task.chain, known, flattest=state.best[-1, 1:])
    return jnp.where(task.iteration == 0, start, state.z + update), optimizer


def _start(model: NumericModel, coefs: Array, chain: Array, known: Array, flattest: Array) -> Array:
    """Where a later chain begins, from the best minimum here and that at the last coefficient."""
    ring = _ring(model, coefs, chain)
    distance = jnp.maximum(jnp.sqrt(dot(known, known)), search.SCOUT_DISTANCE)
    away = distance * search.direction((chain - 1) % search.n_starts(model), known)
    centre = jnp.where((ring == _AROUND_BEST) | (ring == _RETRACE), flattest, 0.0)
    return centre + jnp.where(ring == _RETRACE, 0.0, away)


def _within(model: NumericModel, step: Array, tolerance: float) -> Bool[Array, ""]:
    in_eta = stored(model.eta(step))
    return stored(dot(in_eta, in_eta) < tolerance**2)


def _places(table: Array, row: Array) -> Array:
    """Where each case's own row lies in the flattened table, which XLA then need not transpose."""
    size = table[0].size
    return row * size + jnp.arange(size, dtype=jnp.int32).reshape(table.shape[1:])


def _at(table: Array, row: Array) -> Array:
    return stored(table.ravel().at[_places(table, row)].get(mode="promise_in_bounds"))


def _put(table: Array, row: Array, entry: Array) -> Array:
    places = table.ravel().at[_places(table, row)]
    return places.set(entry, mode="promise_in_bounds", unique_indices=True).reshape(table.shape)
