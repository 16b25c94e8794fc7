"""The MAP objective, and its quadratic approximation around a point.

J(z) = sum_j w_j deviance_j(f_j) + flat_coef |z|^2, where eta = cholesky @ z, so that |z|^2 is
eta' inv(Omega) eta. Derivatives go through u = ln f, in which predictions are nearly linear.
A variance that is a formula has a ln v of its own for each level, in a second set of *rows*.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tdmjax.inference.kinks import has_random_lag, log_lags
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import (
    NumericModel,
    Predicted,
    deviance,
    has_likelihood,
    on_error_scale,
    variance_of,
)
from tdmjax.pk.simulate import at_levels
from tdmjax.pk.small_algebra import dot, factorize, fusion_barrier, identity, total, weighted_outer

# Keeps logarithms and their derivatives finite where all the drug has gone.
LOWEST_CONCENTRATION = 1e-30
# With a coefficient of 0, directions that no level informs would have no curvature at all.
_LOWEST_CURVATURE = 1e-6
# In SDs of the prior, for the central differences of a gradient.
_DIFFERENCE = 1e-3


class Quadratic(NamedTuple):
    """A function's value, gradient and Hessian in z."""

    value: Float[Array, "..."]
    gradient: Float[Array, "eta ..."]
    hessian: Float[Array, "eta eta ..."]


def without_impossible_levels(model: NumericModel, case: Case, typical: Predicted) -> Case:
    """`case` with levels that have no likelihood marked as unused, given `typical` predictions.

    A positive level that the typical patient's dose has not reached is evidence of a shorter lag.
    Without interaction, each level also keeps its typical variance.
    """
    levels, fixed = case.levels, None if model.interaction else variance_of(model, typical)
    if has_random_lag(model) and model.interaction:
        movable = (log_lags(model, case)[1] != 0).any(axis=1) & (levels.dose.since > 0)
        typical = jax.tree.map(lambda x: jnp.where(movable & (levels.value > 0), 1.0, x), typical)
    used = levels.used & has_likelihood(model, typical, levels.value)
    value, fixed = jax.tree.map(lambda x: jnp.where(used, x, 1.0), (levels.value, fixed))
    return case._replace(levels=levels._replace(used=used, value=value, variance=fixed))


def level_deviances(model: NumericModel, case: Case, predicted: Predicted) -> Array:
    """Each level's weighted share of the data term; 0 for a level that is not used.

    `predicted` may have further axes after that of levels, such as one of integration nodes.
    """

    def aligned(field: Array) -> Array:
        return jnp.expand_dims(field, range(1, 1 + predicted.mean.ndim - field.ndim))

    levels = case.levels
    value, cens, used, weight, fixed = jax.tree.map(
        aligned, (levels.value, levels.cens, levels.used, levels.weight, levels.variance)
    )
    own = Predicted(
        predicted.mean + LOWEST_CONCENTRATION, predicted.variance if fixed is None else fixed
    )
    own = jax.tree.map(lambda x: jnp.where(used, x, 1.0), own)
    return jnp.where(used, weight * deviance(model, own, value, cens), 0.0)


def count_rows(model: NumericModel, case: Case) -> int:
    return len(case.levels.used) * (2 if _moves_variance(model) else 1)


def _moves_variance(model: NumericModel) -> bool:
    return model.structure.variance is not None and model.interaction


def _log_argument(model: NumericModel, case: Case, predictions: Array) -> Array:
    """The f of u = ln f. A lag can bring a prediction down to 0, so there the level is added.

    A formula may go below 0, where u becomes an inverse hyperbolic sine.
    """
    if has_random_lag(model):
        predictions = predictions + jnp.abs(case.levels.value) + model.additive_sd
    if model.structure.prediction is None or model.error_form == "log":
        return predictions
    return jnp.sqrt(predictions**2 + (case.levels.value / 20) ** 2 + LOWEST_CONCENTRATION**2)


def sensitivities(
    model: NumericModel, case: Case, z: Float[Array, "eta ..."]
) -> tuple[Predicted, Float[Array, "row eta ..."]]:
    """The predicted levels, and d ln f / dz followed by any d ln v / dz."""
    eta = model.eta(z)

    def along(column: Array) -> tuple[Predicted, Predicted]:
        direction = jnp.broadcast_to(column.reshape((-1,) + (1,) * (z.ndim - 1)), z.shape)
        return jax.jvp(lambda eta: at_levels(model, case, eta), (eta,), (direction,))

    def relative(slopes: Array, size: Array) -> Array:
        inverse = 1 / (size + LOWEST_CONCENTRATION)
        return jnp.where(case.levels.used[:, None], slopes * inverse[:, None], 0.0)

    predicted, slopes = jax.vmap(along, in_axes=1, out_axes=(None, 1))(model.cholesky)
    jacobian = relative(slopes.mean, _log_argument(model, case, predicted.mean))
    if _moves_variance(model):
        assert slopes.variance is not None and predicted.variance is not None
        jacobian = jnp.concatenate([jacobian, relative(slopes.variance, predicted.variance)])
    return predicted, fusion_barrier(jacobian)


def data_term(
    model: NumericModel,
    case: Case,
    predicted: Predicted,
    jacobian: Float[Array, "row eta ..."],
    hessians: Float[Array, "row eta eta ..."] | None,
) -> Quadratic:
    """The sum over levels, from the first and second derivatives of each row.

    Without `hessians`, the curvature is Gauss-Newton's, and is never negative.
    """

    def in_mean(function: Callable[[Predicted], Any], at: Predicted) -> tuple[Any, Any]:
        size = _log_argument(model, case, at.mean)
        return jax.jvp(lambda f: function(at._replace(mean=f)), (at.mean,), (size,))

    def in_variance(function: Callable[[Predicted], Any], at: Predicted) -> tuple[Any, Any]:
        return jax.jvp(lambda v: function(at._replace(variance=v)), (at.variance,), (at.variance,))

    deviances = partial(level_deviances, model, case)
    (values, first), (_, second) = in_mean(partial(in_mean, deviances), predicted)
    if _moves_variance(model):
        (_, own), (_, curve) = in_variance(partial(in_variance, deviances), predicted)
        # Where a level is met exactly, only the expected curvature in ln v is not 0.
        curve = jnp.maximum(curve, 1.0) if hessians is None else curve
        first, second = jnp.concatenate([first, own]), jnp.concatenate([second, curve])
    values, first, second = fusion_barrier((values, first, second))
    if hessians is None:
        hessian = weighted_outer(jnp.maximum(second, 0.0), jacobian)
    else:
        outer = second[:, None, None] * jacobian[:, :, None] * jacobian[:, None]
        hessian = total(fusion_barrier(outer + first[:, None, None] * hessians))
    if _moves_variance(model) and hessians is not None:
        mixed = fusion_barrier(in_variance(partial(in_mean, deviances), predicted)[1][1])
        of_mean, of_variance = jnp.split(jacobian, 2)
        cross = fusion_barrier(
            dot(mixed[:, None, None], of_mean[:, :, None] * of_variance[:, None])
        )
        hessian = hessian + cross + cross.swapaxes(0, 1)
    return fusion_barrier(Quadratic(total(values), dot(first[:, None], jacobian), hessian))


def with_prior(data: Quadratic, z: Float[Array, "eta ..."], flat_coef: Array) -> Quadratic:
    """The whole objective."""
    return Quadratic(
        data.value + flat_coef * dot(z, z),
        data.gradient + 2 * flat_coef * z,
        data.hessian + (2 * flat_coef + _LOWEST_CURVATURE) * identity(z),
    )


def information(
    model: NumericModel, case: Case, z: Float[Array, "eta ..."], flat_coef: Array | float = 1.0
) -> Float[Array, "eta eta ..."]:
    """The expected half-Hessian at z, whose inverse is NONMEM's covariance of the estimate.

    H = flat_coef I + sum_j w_j (g g' / v + h h' / (2 v^2)), with g and h the derivatives of the
    prediction and of its variance v.
    """
    if model.laplace:
        return _observed_information(model, case, z) + flat_coef * identity(z)
    levels, (predicted, jacobian) = case.levels, sensitivities(model, case, z)
    own = (
        predicted.mean + LOWEST_CONCENTRATION,
        predicted.variance if model.interaction else levels.variance,
    )
    mean, free = jax.tree.map(lambda x: jnp.where(levels.used, x, 1.0), own)
    (_, spread), (g, h) = jax.jvp(
        lambda f: (on_error_scale(model, f), variance_of(model, Predicted(f, free))),
        (mean,),
        (_log_argument(model, case, mean),),
    )
    weight = levels.weight * (g**2 / spread + model.likelihood * (h / spread) ** 2 / 2)
    if _moves_variance(model):
        weight = jnp.concatenate([weight, levels.weight * model.likelihood / 2])
    return weighted_outer(weight, jacobian) + flat_coef * identity(z)


def _observed_information(model: NumericModel, case: Case, z: Array) -> Array:
    """Half the Hessian of the data term, which Laplace's method takes for its expectation."""

    def gradient(shift: Array) -> Array:
        return data_term(model, case, *sensitivities(model, case, z + shift), None).gradient

    shifts = _DIFFERENCE * identity(z)
    above, below = jnp.split(lax.map(gradient, jnp.concatenate([shifts, -shifts])), 2)
    return (above - below + (above - below).swapaxes(0, 1)) / (8 * _DIFFERENCE)


def marginal_deviance(
    model: NumericModel,
    case: Case,
    z: Float[Array, "eta ..."],
    predicted: Predicted,
    information: Float[Array, "eta eta ..."],
) -> Float[Array, "..."]:
    """Minus twice the log marginal likelihood of the levels, by Laplace's method at the mode.

    J + ln det Omega + ln det H, as NONMEM reports it. J has its ln(variance) term even after a fit
    by least squares, or the model with the largest error would always win.
    """
    deviances = level_deviances(replace(model, likelihood=jnp.ones(())), case, predicted)
    return total(deviances) + dot(z, z) + total(jnp.log(factorize(information)[1]))


def scale_deviance(model: NumericModel, case: Case) -> Float[Array, "..."]:
    """2 ln y for each level under log-normal error, which makes it comparable with other forms."""
    is_log = model.error_form == "log"
    return _of_measured(case, on_error_scale(model, case.levels.value) if is_log else 0.0)


def unit_deviance(model: NumericModel, case: Case, unit: float) -> Float[Array, "..."]:
    """What a deviance of levels in mg/L has over that of levels in a `unit` of so many mg/L."""
    return _of_measured(case, 0.0 if model.error_form == "log" else jnp.log(unit))


def _of_measured(case: Case, log_jacobian: Array | float) -> Float[Array, "..."]:
    levels = case.levels
    measured = levels.used if levels.cens is None else levels.used & (levels.cens == 0)
    return 2 * total(jnp.where(measured, levels.weight * log_jacobian, 0.0))
