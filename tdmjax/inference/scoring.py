"""Fisher scoring for a few parameters of a normal likelihood, each with a standard normal prior."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from tdmjax.inference.newton import damped_newton

Residuals = Float[np.ndarray, "2 observation"]
"""Each observation's standardised residual r, and the logarithm of the SD that standardised it."""

_MOST_ITERATIONS = 15
# The last step is taken, and promises less deviance than this: it is within a standard error.
_TOLERANCE = 1.0
_DIFFERENCE = 1e-5
# Beyond this many SDs a residual's cost grows as its logarithm, so that a typing error cannot
# decide the fit.
_WILD = 4.0
_NEWTON = damped_newton(radius=4.0)


def fisher_scoring(
    residuals: Callable[[np.ndarray], Residuals], z: np.ndarray, run: Callable[..., Any]
) -> tuple[np.ndarray, bool]:
    """The z that minimises sum(r^2 + 2 ln SD) + |z|^2, and whether the search converged.

    Observations that have no residual at the start are left out. `run` compiles and calls.
    """
    usable = np.isfinite(residuals(z)).all(axis=0)
    state, step, earlier = run(_NEWTON.init, z), np.zeros_like(z), np.zeros_like(z)
    for _ in range(_MOST_ITERATIONS):
        value, gradient, hessian = _quadratic(lambda z: residuals(z)[:, usable], z)
        hessian, earlier = _stiffened(hessian, step, gradient - earlier), gradient
        step, state = run(_newton_step, z, state, value, gradient, hessian)
        z = z + step
        if value == state.value and gradient @ np.linalg.solve(hessian, gradient) / 2 < _TOLERANCE:
            return z, True
    return state.base, False


def _newton_step(z: Any, state: Any, value: Any, gradient: Any, hessian: Any) -> tuple[Any, Any]:
    return _NEWTON.update(gradient, state, z, value=value, hessian=hessian)


def _stiffened(hessian: np.ndarray, step: np.ndarray, turn: np.ndarray) -> np.ndarray:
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
    here = residuals(z)
    moved = np.stack([residuals(z + step) for step in _DIFFERENCE * np.eye(len(z))], axis=1)
    (residual, log_sd), (d_residual, d_log_sd) = here, (moved - here[:, None]) / _DIFFERENCE
    weight = 1 / np.maximum((residual / _WILD) ** 2, 1)
    value = np.sum(weight * residual**2 - _WILD**2 * np.log(weight) + 2 * log_sd) + z @ z
    gradient = 2 * ((d_residual * weight * residual + d_log_sd).sum(axis=1) + z)
    d_mean = d_residual + residual * d_log_sd
    information = (d_mean[:, None] * d_mean * weight + 2 * d_log_sd[:, None] * d_log_sd).sum(axis=2)
    return value, gradient, 2 * (information + np.eye(len(z)))
