"""The best minimum at each of a list of flattening coefficients: continuation and multi-start.

Each pass of the loop simulates once. A case works through its own list of tasks and moves on as
soon as one converges, so that a batch waits for the largest *total* of iterations rather than for
the slowest case at every coefficient. `Chains` sets the order of the tasks.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from tdmjax.inference.map import starts
from tdmjax.inference.map.local import Descent, Fit, Problem, length_in_eta, no_minimum
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import typical_eta
from tdmjax.pk.small_algebra import fusion_barrier, row_at, with_row

# A later chain is abandoned once its Newton step lands this near the best minimum known.
_SAME_MINIMUM = 0.4
# It goes on to its next coefficient once a step this short lands above that minimum, by this much
# for each unit of the coefficient.
_NEARLY_CONVERGED, _CLEARLY_ABOVE = 0.05, 0.1
# Unless this share of a batch needs a search, those that do are left for a batch of their own.
_MOSTLY = 2 / 3


class _Search(NamedTuple):
    """`best` holds the objective and z at each coefficient, and `chains` how many are to run."""

    descent: Descent
    task: starts.Task
    chains: Int[Array, "..."]
    change: starts.BasinChange
    best: Float[Array, "coef objective_and_eta ..."]
    evaluations: Int[Array, "..."]


def fit_map(
    model: NumericModel,
    case: Case,
    flat_coefs: Any = 1.0,
    optimizer: optax.GradientTransformation | None = None,
    count: Any = None,
) -> Fit:
    """Minimise the objective at each of `flat_coefs`, which must be in descending order.

    For a single number, the result has no axis of coefficients. A fit that failed has NaN etas.
    With `count`, only the first so many are fitted, and the rest must repeat the last of those.

    The default optimiser is `damped_newton`. Whichever one takes the steps, convergence is judged
    by the length of Newton's step, and the same search for other minima is made.
    """
    if jnp.ndim(flat_coefs) == 0:
        return fit_map(model, case, jnp.reshape(flat_coefs, 1), optimizer).single()
    coefs, zero = jnp.asarray(flat_coefs, float), typical_eta(model, case)
    on_axes = starts.axis_predictions(model, case, zero)
    problem = Problem.of(model, case, jax.tree.map(lambda x: x[0], on_axes), coefs[-1], optimizer)
    used, unsolved = problem.case.levels.used, no_minimum(zero)
    none = jnp.zeros(case.fold.shape, jnp.int32)
    first = _Search(
        problem.start(zero),
        starts.Task(none, none, none),
        none + used.any(axis=0),
        starts.BasinChange(none, zero),
        jnp.broadcast_to(unsolved, (len(coefs), *unsolved.shape)),
        none,
    )
    last = jnp.int32((len(coefs) if count is None else count) - 1)
    chains = starts.Chains(model, coefs, last, problem.kinks)
    iteration = partial(
        _iteration, problem, coefs, chains, starts.Doubt.of(model, problem.case, on_axes)
    )
    found = lax.while_loop(partial(_goes_on, case.max_unfinished), iteration, first)
    return problem.fit(found.best, found.task.chain < found.chains, found.evaluations)


def _goes_on(max_unfinished: Array, search: _Search) -> Array:
    running, searches = search.task.chain < search.chains, search.chains > 1
    kinds = jnp.stack([running, running & ~searches, searches, search.chains > 0]).astype(jnp.int32)
    running, descending, searching, fitted = kinds.reshape(4, -1).sum(axis=1)
    waits = (max_unfinished > 0) & (searching < _MOSTLY * fitted)
    return jnp.where(waits, descending, running) > max_unfinished


def _iteration(
    problem: Problem, coefs: Array, chains: starts.Chains, doubt: starts.Doubt, search: _Search
) -> _Search:
    model, task, z = problem.model, search.task, search.descent.z
    flat_coef = row_at(coefs, task.coef)
    running, descent = task.chain < search.chains, search.descent
    if model.structure.equations:  # a solver takes no step for a NaN, so the rest need not wait
        descent = descent._replace(z=jnp.where(running, z, jnp.nan))
    iterate = problem.evaluate(descent, flat_coef, task.iteration == 0)
    found, known = iterate.minimum, row_at(search.best, task.coef)
    converged, failed = running & iterate.converged, task.iteration >= problem.stepper.patience
    kept = fusion_barrier(jnp.where(converged & (found[0] < known[0]), found, known))
    change = search.change.after(task, converged & (found[0] < known[0] - 1e-6), found[1:])
    best = with_row(search.best, task.coef, kept)

    met = (length_in_eta(model, found[1:] - known[1:]) < _SAME_MINIMUM) & (known[0] < jnp.inf)
    beaten = iterate.convex & (iterate.distance < _NEARLY_CONVERGED)
    beaten &= found[0] > known[0] + _CLEARLY_ABOVE * flat_coef
    some, much = doubt.at(model, problem.case, z, flat_coef, iterate)
    if problem.kinks is not None:
        met &= problem.kinks.same_cell(z, known[1:])
        much |= problem.kinks.count > 0
    wanted = jnp.where(failed | much, chains.all, chains.few * some)
    decides = running & (task.chain == 0) & (failed | converged)
    count = fusion_barrier(jnp.maximum(search.chains, wanted * decides))

    # A later chain that fails is given up, as if it had met the best minimum.
    done, met = fusion_barrier((converged | failed | beaten, met | failed))
    following = chains.after(task, count, done, met, change)
    following = fusion_barrier(jax.tree.map(partial(jnp.where, running), following, task))
    flat_coef = row_at(coefs, following.coef)
    descent = problem.step(search.descent, iterate, flat_coef, following.iteration == 1)
    start = chains.start(following.chain, count, kept[1:], best, change)
    descent = descent._replace(z=jnp.where(following.iteration == 0, start, descent.z))
    return _Search(descent, following, count, change, best, search.evaluations + running)
