"""The MAP objective, and its quadratic approximation around a point.

J(z) = sum_j w_j deviance_j(f_j) + flat_coef |z|^2, where eta = cholesky @ z, so that |z|^2 is
eta' inv(Omega) eta. Derivatives go through u = ln f, in which predictions are nearly linear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tdmjax.inference.kinks import has_random_lag, log_lags
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, deviance, has_likelihood, on_error_scale, variance
from tdmjax.pk.simulate import predict_levels
from tdmjax.pk.small_algebra import dot, factorize, fusion_barrier, identity, total, weighted_outer

# Keeps logarithms and their derivatives finite where all the drug has gone.
LOWEST_CONCENTRATION = 1e-30
# With a coefficient of 0, directions that no level informs would have no curvature at all.
_LOWEST_CURVATURE = 1e-6


class Quadratic(NamedTuple):
    """A function's value, gradient and Hessian in z."""

    value: Float[Array, "..."]
    gradient: Float[Array, "eta ..."]
    hessian: Float[Array, "eta eta ..."]


def without_impossible_levels(model: NumericModel, case: Case, typical: Array) -> Case:
    """`case` with levels that have no likelihood marked as unused, given `typical` predictions.

    A positive level that the typical patient's dose has not reached is evidence of a shorter lag.
    """
    if has_random_lag(model):
        movable = (log_lags(model, case)[1] != 0).any(axis=1) & (case.levels.dose.since > 0)
        typical = jnp.where(movable & (case.levels.value > 0), 1.0, typical)
    used = case.levels.used & has_likelihood(model, typical, case.levels.value)
    levels = case.levels._replace(used=used, value=jnp.where(used, case.levels.value, 1.0))
    return case._replace(levels=levels)


def level_deviances(model: NumericModel, case: Case, predictions: Array) -> Array:
    """Each level's weighted share of the data term; 0 for a level that is not used.

    `predictions` may have further axes after that of levels, such as one of integration nodes.
    """

    def aligned(field: Array) -> Array:
        return jnp.expand_dims(field, range(1, 1 + predictions.ndim - field.ndim))

    levels = case.levels
    value, cens, used, weight = jax.tree.map(
        aligned, (levels.value, levels.cens, levels.used, levels.weight)
    )
    predictions = jnp.where(used, predictions + LOWEST_CONCENTRATION, 1.0)
    return jnp.where(used, weight * deviance(model, predictions, value, cens), 0.0)


def _log_argument(model: NumericModel, case: Case, predictions: Array) -> Array:
    """The f of u = ln f. A lag can bring a prediction down to 0, so there the level is added."""
    return (
        predictions + case.levels.value + model.additive_sd
        if has_random_lag(model)
        else predictions
    )


def sensitivities(
    model: NumericModel, case: Case, z: Float[Array, "eta ..."]
) -> tuple[Float[Array, "level ..."], Float[Array, "level eta ..."]]:
    """The predicted levels f, and d ln f / dz."""
    eta = model.eta(z)

    def along(column: Array) -> tuple[Array, Array]:
        direction = jnp.broadcast_to(column.reshape((-1,) + (1,) * (z.ndim - 1)), z.shape)
        return jax.jvp(lambda eta: predict_levels(model, case, eta), (eta,), (direction,))

    predictions, jacobian = jax.vmap(along, in_axes=1, out_axes=(None, 1))(model.cholesky)
    inverse = 1 / (_log_argument(model, case, predictions) + LOWEST_CONCENTRATION)
    return predictions, fusion_barrier(
        jnp.where(case.levels.used[:, None], jacobian * inverse[:, None], 0.0)
    )


def data_term(
    model: NumericModel,
    case: Case,
    predictions: Float[Array, "level ..."],
    jacobian: Float[Array, "level eta ..."],
    hessians: Float[Array, "level eta eta ..."] | None,
) -> Quadratic:
    """The sum over levels, from the first and second derivatives of each one's ln f.

    Without `hessians`, the curvature is Gauss-Newton's, and is never negative.
    """

    def in_log(function: Callable[[Array], Any], predictions: Array) -> tuple[Any, Any]:
        return jax.jvp(function, (predictions,), (_log_argument(model, case, predictions),))

    def with_first(predictions: Array) -> tuple[Array, Array]:
        return in_log(lambda f: level_deviances(model, case, f), predictions)

    (values, first), (_, second) = in_log(with_first, predictions)
    values, first, second = fusion_barrier((values, first, second))
    if hessians is None:
        hessian = weighted_outer(jnp.maximum(second, 0.0), jacobian)
    else:
        outer = second[:, None, None] * jacobian[:, :, None] * jacobian[:, None]
        hessian = total(fusion_barrier(outer + first[:, None, None] * hessians))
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
    predictions, jacobian = sensitivities(model, case, z)
    predictions = jnp.where(case.levels.used, predictions + LOWEST_CONCENTRATION, 1.0)
    (_, spread), (g, h) = jax.jvp(
        lambda f: (on_error_scale(model, f), variance(model, f)),
        (predictions,),
        (_log_argument(model, case, predictions),),
    )
    weight = case.levels.weight * (g**2 / spread + model.likelihood * (h / spread) ** 2 / 2)
    return weighted_outer(weight, jacobian) + flat_coef * identity(z)


def marginal_deviance(
    model: NumericModel,
    case: Case,
    z: Float[Array, "eta ..."],
    predictions: Float[Array, "level ..."],
    information: Float[Array, "eta eta ..."],
) -> Float[Array, "..."]:
    """Minus twice the log marginal likelihood of the levels, by Laplace's method at the mode.

    J + ln det Omega + ln det H, as NONMEM reports it. Log-normal error gains 2 ln y for each
    level, the Jacobian that makes it comparable with the other forms. J has its ln(variance)
    term even after a fit by least squares, or the model with the largest error would always win.
    """
    deviances = level_deviances(replace(model, likelihood=jnp.ones(())), case, predictions)
    _, pivots = factorize(information)
    levels = case.levels
    measured = levels.used if levels.cens is None else levels.used & (levels.cens == 0)
    jacobian = on_error_scale(model, levels.value) if model.error_form == "log" else 0.0
    return (
        total(deviances)
        + dot(z, z)
        + total(jnp.log(pivots))
        + 2 * total(jnp.where(measured, levels.weight * jacobian, 0.0))
    )
