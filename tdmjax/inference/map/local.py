"""The descent from one starting point to the nearest minimum, by any Optax optimiser."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.kinks import Kinks, find_kinks, has_random_lag
from tdmjax.inference.newton import damped_newton
from tdmjax.inference.objective import (
    Quadratic,
    count_rows,
    data_term,
    sensitivities,
    with_prior,
    without_impossible_levels,
)
from tdmjax.pk.case import Case, case_axes
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.simulate import at_levels, typical_eta
from tdmjax.pk.small_algebra import FEW_ETAS, MOST_ETAS, dot, fusion_barrier, solve, total
from tdmjax.vocabulary import Status

# A fit has converged when Newton's step would move the etas by less than this. The step is then
# taken too, which leaves an error about a hundred times smaller.
TOLERANCE = 3e-5

# With no prior, etas can run off to a plateau on which steps are small. That is no minimum.
_RUN_OFF = 20.0
# With more second derivatives than this, over all levels, learning them costs more than it saves.
_MOST_CURVATURES = 10_000


class Fit(NamedTuple):
    """The minimum at each coefficient. `z` is eta in standardised form.

    `eta` and `z` are [coef, eta], and the next two [coef]; a single fit has no axis of
    coefficients. `evaluations` counts the simulations with derivatives that all of them took
    together.
    """

    eta: Float[Array, "*etas"]
    z: Float[Array, "*etas"]
    objective: Float[Array, "*fits"]
    status: Int[Array, "*fits"]
    n_levels: Int[Array, "..."]
    evaluations: Int[Array, "..."]

    def single(self) -> "Fit":
        """The fit at the first coefficient, without their axis."""
        return Fit._make([*(field[0] for field in self[:4]), self.n_levels, self.evaluations])


class Curvature(NamedTuple):
    """The last point evaluated, and the second derivatives of ln f learned so far."""

    z: Float[Array, "eta ..."]
    jacobian: Float[Array, "row eta ..."]
    hessians: Float[Array, "row eta eta ..."]


class Descent(NamedTuple):
    """The point to evaluate next, and what was learned on the way to it."""

    z: Float[Array, "eta ..."]
    curvature: Curvature | None
    optimizer: Any


class Iterate(NamedTuple):
    """What one simulation shows of the objective around a point.

    Attributes
    ----------
    minimum : the objective, and then z, where Newton's step lands.
    distance : the length of that step in eta.
    converged : whether that step is within `TOLERANCE`, whichever optimiser takes the steps.
    """

    predictions: Float[Array, "level ..."]
    data: Quadratic
    curvature: Curvature | None
    minimum: Float[Array, "objective_and_eta ..."]
    distance: Float[Array, "..."]
    converged: Bool[Array, "..."]
    convex: Bool[Array, "..."]


class Stepper(NamedTuple):
    """An optimiser over a case or a batch, and how many iterations it may spend on one fit."""

    init: Callable[[Array], Any]
    update: Callable[[Quadratic, Any, Array, Array], tuple[Array, Any]]
    patience: int


class Problem(NamedTuple):
    """What stays the same from one iteration to the next."""

    model: NumericModel
    case: Case
    stepper: Stepper
    kinks: Kinks | None

    @classmethod
    def of(
        cls,
        model: NumericModel,
        case: Case,
        typical: Predicted,
        flattest: Array,
        optimizer: optax.GradientTransformation | None,
    ) -> "Problem":
        """From the `typical` predictions of the levels, for coefficients down to `flattest`."""
        case = without_impossible_levels(model, case, typical)
        kinks = find_kinks(model, case, flattest) if has_random_lag(model) else None
        return cls(model, case, _stepper(optimizer, model, case), kinks)

    def start(self, z: Array) -> Descent:
        jacobian, curvature = jnp.zeros((count_rows(self.model, self.case), *z.shape)), None
        if len(z) <= FEW_ETAS or (
            len(z) <= MOST_ETAS and len(jacobian) * len(z) ** 2 < _MOST_CURVATURES
        ):
            curvature = Curvature(z, jacobian, jacobian[:, :, None] * jnp.zeros_like(z))
        feasible = z if self.kinks is None else self.kinks.feasible(z)
        return Descent(feasible, curvature, self.stepper.init(z))

    def evaluate(self, descent: Descent, flat_coef: Array, forget: Array) -> Iterate:
        """One simulation. With `forget`, the last point was unrelated to this one."""
        model, z = self.model, descent.z
        predictions, jacobian = sensitivities(model, self.case, z)
        curvature = descent.curvature and _sr1_update(descent.curvature, z, jacobian, forget)
        hessians = None if curvature is None else curvature.hessians
        data = data_term(model, self.case, predictions, jacobian, hessians)
        here = self._objective(data, z, flat_coef)
        step, convex = solve(here.hessian, -here.gradient)
        taken = self._in_cell(z, step)
        lowest = here.value + dot(here.gradient, taken) / 2
        minimum = fusion_barrier(jnp.concatenate(fusion_barrier([lowest[None], z + taken])))
        distance = length_in_eta(model, step)
        # A solver's error makes the objective slightly rough.
        tolerance = max(TOLERANCE, 3 * model.tolerance)
        converged = fusion_barrier((distance < tolerance) & (length_in_eta(model, z) < _RUN_OFF))
        return Iterate(predictions.mean, data, curvature, minimum, distance, converged, convex)

    def step(self, descent: Descent, iterate: Iterate, flat_coef: Array, afresh: Array) -> Descent:
        """The optimiser's next point. It may start `afresh` at another coefficient at no cost."""
        z = descent.z
        state = jax.tree.map(partial(jnp.where, afresh), self.stepper.init(z), descent.optimizer)
        objective = self._objective(iterate.data, z, flat_coef)
        update, state = self.stepper.update(objective, state, z, flat_coef)
        return Descent(z + self._in_cell(z, update), iterate.curvature, state)

    def fit(self, minima: Array, unfinished: Array, evaluations: Array) -> Fit:
        """From the objective, infinite where none was found, and z at each coefficient."""
        n_levels = total(self.case.levels.used.astype(jnp.int32))
        objective, z = jnp.where(n_levels > 0, minima[:, 0], 0.0), minima[:, 1:]
        status = jnp.select(
            [n_levels == 0, unfinished, jnp.isinf(objective)],
            [Status.NO_USABLE_LEVEL, Status.UNFINISHED, Status.NOT_CONVERGED],
            Status.OK,
        ).astype(jnp.int8)
        z = jnp.where(jnp.isinf(objective)[:, None], jnp.nan, z)
        eta = jnp.moveaxis(self.model.eta(jnp.moveaxis(z, 1, 0)), 0, 1)
        return Fit(eta, z, objective, status, n_levels, evaluations)

    def _objective(self, data: Quadratic, z: Array, flat_coef: Array) -> Quadratic:
        whole = with_prior(data, z, flat_coef)
        if self.kinks is None:
            return whole
        return Quadratic(whole.value, *self.kinks.held(z, whole.gradient, whole.hessian))

    def _in_cell(self, z: Array, step: Array) -> Array:
        return step if self.kinks is None else self.kinks.truncated(z, step)


def local_fit(
    model: NumericModel,
    case: Case,
    start: Float[Array, "eta ..."],
    flat_coef: Any = 1.0,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """The minimum that descent reaches from `start`, with no search for a better one.

    `start` is in standardised form, like `Fit.z`. The result has no axis of coefficients.
    """
    zero, coef = typical_eta(model, case), jnp.full(case.fold.shape, flat_coef, float)
    problem = Problem.of(model, case, at_levels(model, case, zero), coef, optimizer)

    def running(state: tuple[Descent, Array, Array]) -> Array:
        _, minimum, count = state
        unsolved = jnp.isinf(minimum[0]) & problem.case.levels.used.any(axis=0)
        return unsolved & (count <= problem.stepper.patience)

    def iteration(state: tuple[Descent, Array, Array]) -> tuple[Descent, Array, Array]:
        descent, minimum, count = state
        iterate = problem.evaluate(descent, coef, forget=count == 0)
        minimum = jnp.where(running(state) & iterate.converged, iterate.minimum, minimum)
        return problem.step(descent, iterate, coef, count == 0), minimum, count + running(state)

    first = problem.start(start), no_minimum(zero), jnp.zeros(coef.shape, jnp.int32)
    _, minimum, count = lax.while_loop(lambda state: running(state).any(), iteration, first)
    return problem.fit(minimum[None], jnp.bool_(False), count).single()


def no_minimum(zero: Array) -> Array:
    """The objective and z before any minimum is found."""
    return jnp.concatenate([jnp.full_like(zero[:1], jnp.inf), zero])


def length_in_eta(model: NumericModel, step: Array) -> Float[Array, "..."]:
    in_eta = fusion_barrier(model.eta(step))
    return jnp.sqrt(dot(in_eta, in_eta))


def _sr1_update(curvature: Curvature, z: Array, jacobian: Array, forget: Array) -> Curvature:
    """Symmetric rank-one update of each level's Hessian of ln f, from the change in its slope.

    This gives Newton's rate of convergence at the price of first derivatives. Leaving these
    terms out, as Gauss-Newton does, converges slowly under a flat prior or a large residual.
    """
    moved = z - curvature.z
    secant_residual = (
        jacobian - curvature.jacobian - dot(curvature.hessians.swapaxes(0, 1), moved[:, None, None])
    )
    secant_residual = fusion_barrier(secant_residual)
    by_eta = secant_residual.swapaxes(0, 1)
    overlap = dot(by_eta, moved[:, None])
    sound = overlap**2 > 1e-3 * dot(by_eta, by_eta) * dot(moved, moved) + 1e-30
    scale = fusion_barrier(jnp.where(sound, 1 / overlap, 0.0))[:, None, None]
    hessians = curvature.hessians + scale * secant_residual[:, :, None] * secant_residual[:, None]
    return Curvature(
        z, jacobian, fusion_barrier(jnp.where(forget | jnp.isnan(hessians), 0.0, hessians))
    )


def _stepper(
    optimizer: optax.GradientTransformation | None, model: NumericModel, case: Case
) -> Stepper:
    """`damped_newton` if `optimizer` is None."""
    chosen = damped_newton() if optimizer is None else optax.with_extra_args_support(optimizer)

    def update(case: Case, at: Quadratic, state: Any, z: Array, flat_coef: Array) -> Any:
        value_fn = _differentiable_objective(model, case, flat_coef)
        extras = {"value": at.value, "grad": at.gradient, "hessian": at.hessian}
        return chosen.update(at.gradient, state, z, value_fn=value_fn, **extras)

    init, patience = chosen.init, 100 if optimizer is None else 20_000
    # Optimisers other than ours would take a batch for one long vector of parameters.
    if optimizer is not None and case.fold.ndim:
        init = jax.vmap(init, -1, -1)
        update = jax.vmap(update, (case_axes(case), -1, -1, -1, -1), -1)
    return Stepper(init, lambda *arguments: update(case, *arguments), patience)


def _differentiable_objective(
    model: NumericModel, case: Case, flat_coef: Array
) -> Callable[[Array], Array]:
    """The objective for line searches, whose `jax.grad` cannot go back through the simulator."""

    def objective(z: Array, hessian: Any = None) -> Array:  # line searches pass on every extra
        at = jax.lax.stop_gradient(z)
        predictions, jacobian = sensitivities(model, case, at)
        local = with_prior(data_term(model, case, predictions, jacobian, None), at, flat_coef)
        return local.value + local.gradient @ (z - at)

    return objective
