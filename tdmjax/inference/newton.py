"""A damped Newton step as an Optax transformation, and Fisher scoring by such steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy.special import log_ndtr

from tdmjax.pk.small_algebra import dot, fusion_barrier, solve


class NewtonState(NamedTuple):
    """The last accepted point, the step tried from it, and the value that step must beat."""

    base: Float[Array, "n ..."]
    step: Float[Array, "n ..."]
    value: Float[Array, "..."]
    ceiling: Float[Array, "..."]
    radius: Float[Array, "..."]


def damped_newton(radius: float = 2.0) -> optax.GradientTransformationExtraArgs:
    """Newton's method with a trust radius, at one evaluation for each update.

    `update` takes the objective's `value` and `hessian` as extra arguments. A step is at most
    `radius` long. One that fails is shortened fourfold, and the radius with it; the radius
    doubles again as steps succeed. A step fails only if it ends above the higher of the last two
    accepted values (Grippo, Lampariello and Lucidi, 1986): flattened priors make narrow curved
    valleys, along which insisting on descent at every step would crawl.
    """

    def init(params: Any) -> NewtonState:
        unbeaten = jnp.full(params.shape[1:], jnp.inf)
        return NewtonState(
            params, jnp.zeros_like(params), unbeaten, unbeaten, jnp.full_like(unbeaten, radius)
        )

    def update(
        updates: Any, state: Any, params: Any = None, *, value: Array, hessian: Array, **_: Any
    ) -> tuple[Array, NewtonState]:
        newton = -solve(hessian, updates)[0]
        length = jnp.sqrt(dot(newton, newton))
        accepted = fusion_barrier((value < state.ceiling) & (length < jnp.inf))
        step = jnp.where(accepted, newton * jnp.minimum(1.0, state.radius / length), state.step / 4)
        step = fusion_barrier(step)
        base = jnp.where(accepted, params, state.base)
        before = jnp.where(state.value < jnp.inf, state.value, value + 1)
        taken = jnp.sqrt(dot(step, step))
        return base + step - params, NewtonState(
            base,
            step,
            jnp.where(accepted, value, state.value),
            jnp.where(accepted, jnp.maximum(value, before) + 1e-12, state.ceiling),
            jnp.where(accepted, jnp.maximum(state.radius, 2 * taken), 2 * taken),
        )

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


Residuals = Float[np.ndarray, "4 point observation"]
"""Four rows at each point: the standardised residual r; ln of the SD that standardised it; ln of
the density of an outlier there; and 1 or -1 if it is only known to lie below or above r, else 0.
"""

_MOST_ITERATIONS = 15
# The last step is taken, and promises less deviance than this: it is within a standard error.
_TOLERANCE = 1.0
_DIFFERENCE = 1e-5
_LOG_ROOT_TAU = np.log(2 * np.pi) / 2
_NEWTON = damped_newton(radius=4.0)


def fisher_scoring(
    residuals: Callable[[np.ndarray], Residuals], z: np.ndarray, run: Callable[..., Any]
) -> tuple[np.ndarray, bool]:
    """The z that minimises -2 ln likelihood + |z|^2, and whether the search converged.

    An observation is normal, or else an outlier with a density of its own, so the further out it
    lies, the less it moves the fit.
    Observations that have no residual at the start are left out. `run` compiles and calls.
    """
    usable = np.isfinite(residuals(z[None])).all(axis=(0, 1))
    state, step, earlier = run(_NEWTON.init, z), np.zeros_like(z), np.zeros_like(z)
    for _ in range(_MOST_ITERATIONS):
        value, gradient, hessian = _quadratic(lambda points: residuals(points)[..., usable], z)
        hessian, earlier = _with_secant_curvature(hessian, step, gradient - earlier), gradient
        step, state = run(_newton_step, z, state, value, gradient, hessian)
        z = z + step
        if value == state.value and gradient @ np.linalg.solve(hessian, gradient) / 2 < _TOLERANCE:
            return z, True
    return state.base, False


def _newton_step(z: Any, state: Any, value: Any, gradient: Any, hessian: Any) -> tuple[Any, Any]:
    return _NEWTON.update(gradient, state, z, value=value, hessian=hessian)


def _with_secant_curvature(hessian: np.ndarray, step: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """`hessian` with at least the curvature that the gradient's `turn` showed along the last step.

    Where the model is wrong, the expected curvature can be so low that the steps swing to and fro.
    """
    push = hessian @ step
    expected, seen = step @ push, step @ turn
    if not seen > expected > 0:
        return hessian
    return hessian + (seen - expected) / expected**2 * np.outer(push, push)


def _quadratic(
    residuals: Callable[[np.ndarray], Residuals], z: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The deviance, and its gradient and expected Hessian by finite differences."""
    around = residuals(z + _DIFFERENCE * np.eye(len(z) + 1, len(z), k=-1))
    here, moved = around[:, 0], around[:, 1:]
    residual, log_sd, log_outlier, side = here
    d_residual, d_log_sd, d_log_outlier, _ = (moved - here[:, None]) / _DIFFERENCE
    measured, log_pdf = side == 0, -(residual**2) / 2 - _LOG_ROOT_TAU
    log_normal = np.where(measured, log_pdf - log_sd, log_ndtr(side * residual))
    log_likelihood = np.logaddexp(log_normal, log_outlier)
    weight = np.exp(log_normal - log_likelihood)
    # Beyond a limit, the mean of the truncated normal stands in for the residual.
    mean = np.where(measured, residual, -side * np.exp(np.where(measured, 0, log_pdf - log_normal)))
    d_log_sd = d_log_sd * measured
    score = weight * (mean * d_residual + d_log_sd) - (1 - weight) * d_log_outlier
    d_mean = d_residual + residual * d_log_sd
    share = np.where(measured, 1, mean * (mean - residual))
    information = weight * (share * d_mean[:, None] * d_mean + 2 * d_log_sd[:, None] * d_log_sd)
    hessian = 2 * (information.sum(axis=2) + np.eye(len(z)))
    return z @ z - 2 * log_likelihood.sum(), 2 * (score.sum(axis=1) + z), hessian
