"""The scale on which residual error has an SD of 1 at any concentration.

It is g(C), the integral of dC / SD(C): a logarithm where error is proportional, and a straight
line where it is additive. The filter takes measured levels to be normal on it.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.residual_error import variance


def to_even_scale(model: NumericModel, level: Any, xp: Any = jnp) -> Any:
    """g(level), up to a constant. With no additive error, a level of 0 has no finite value."""
    additive, proportional = _sds(model, xp)
    part = proportional * level
    rest = xp.sqrt(additive**2 + part**2) if model.error_form == "summed-variances" else additive
    return xp.log(part + rest) / proportional


def from_even_scale(model: NumericModel, value: Array) -> Array:
    """The level in mg/L, which an additive error may make negative."""
    additive, proportional = _sds(model, jnp)
    grown = jnp.exp(proportional * value)
    if model.error_form == "summed-variances":
        return (grown - additive**2 / grown) / (2 * proportional)
    return (grown - additive) / proportional


def expected_reading(
    model: NumericModel, concentration: Array, error_scale: Array | float
) -> Array:
    """The mean of g(measured level): g(C) + g''(C) v / 2, to second order in the error.

    Error that is symmetric in mg/L has a mean below 0 on a concave scale. Without that term the
    filter would take it for a higher clearance.
    """
    centre = to_even_scale(model, concentration)
    if model.error_form == "log":
        return centre
    sd_slope = model.proportional_sd
    if model.error_form == "summed-variances":
        sd_slope = sd_slope**2 * concentration / jnp.sqrt(variance(model, concentration))
    return centre - error_scale**2 * sd_slope / 2


def _sds(model: NumericModel, xp: Any) -> tuple[Any, Any]:
    """A purely additive error gets a trace of proportional error, so that one formula serves."""
    if model.error_form == "log":
        return 0.0, model.log_sd
    return model.additive_sd, xp.maximum(model.proportional_sd, 1e-5 * model.additive_sd)
