"""A population model as compiled code sees it, with its prior and its residual error."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float
from numpy.random import Generator

from tdmjax.model.population import PopulationModel
from tdmjax.model.structure import Structure
from tdmjax.pk.kinetics import COARSE, FINE, Kinetics, kinetics_of
from tdmjax.pk.small_algebra import FEW_ETAS, dot


class Predicted(NamedTuple):
    """Levels in mg/L, and their variance on the error scale if the model's SDs do not give it."""

    mean: Float[Array, "*level"]
    variance: Float[Array, "*level"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NumericModel:
    """Models that differ only in their numbers share one compilation.

    The vector `eta` holds the model's `n_etas` random effects. With between-occasion variability
    it goes on with a deviation for each of `occasion_etas` on the first occasion, then on the
    second, and so on. Occasions beyond the last take those places again, and one before the first
    has no deviation.

    Attributes
    ----------
    cholesky : lower triangular, with eta = cholesky @ z for a standard normal z.
    likelihood : whether the objective has its ln(variance) term: 1 or 0.
    interaction : whether a MAP fit moves the residual variance with the etas.
    laplace : whether the marginal likelihood takes the exact Hessian, and not its expectation.
    tolerance : that of the solver, where the model has equations.
    """

    cholesky: Float[Array, "eta eta"]
    additive_sd: Float[Array, ""]
    proportional_sd: Float[Array, ""]
    log_sd: Float[Array, ""]
    likelihood: Float[Array, ""]
    structure: Structure = field(metadata={"static": True})
    error_form: str = field(metadata={"static": True})
    n_etas: int = field(metadata={"static": True})
    occasion_etas: tuple[int, ...] = field(metadata={"static": True})
    interaction: bool = field(default=True, metadata={"static": True})
    laplace: bool = field(default=False, metadata={"static": True})
    tolerance: float = field(default=FINE, metadata={"static": True})

    @property
    def kinetics(self) -> Kinetics:
        return kinetics_of(self.structure, self.tolerance)

    def coarse(self) -> "NumericModel":
        """For the many simulations of a search or an integral. A closed form stays exact."""
        return replace(self, tolerance=COARSE) if self.structure.equations else self

    def eta(self, z: Float[Array, "eta ..."]) -> Float[Array, "eta ..."]:
        """Random effects from their standardised form."""
        if len(z) > FEW_ETAS:
            return jnp.tensordot(self.cholesky, z, 1)
        columns = self.cholesky.T.reshape(self.cholesky.shape + (1,) * (z.ndim - 1))
        return dot(columns, z[:, None])


def numeric_model(
    model: PopulationModel, *, likelihood: bool = True, n_occasions: int = 1
) -> NumericModel:
    """`model` for cases that span at most `n_occasions` occasions."""
    varying = np.flatnonzero(np.diag(model.occasion_omega))
    between = model.omega if model.etas else np.zeros((1, 1))  # arrays may not be empty
    within = np.kron(np.eye(n_occasions), model.occasion_omega[np.ix_(varying, varying)])
    omega = np.zeros((len(between) + len(within),) * 2)
    omega[: len(between), : len(between)] = between
    omega[len(between) :, len(between) :] = within
    error = model.error
    numbers = (_cholesky(omega), error.additive_sd, error.proportional_sd, error.log_sd, likelihood)
    names = ("cholesky", "additive_sd", "proportional_sd", "log_sd", "likelihood")
    leaves: dict[str, Any] = {n: np.asarray(x, float) for n, x in zip(names, numbers, strict=True)}
    return NumericModel(
        **leaves,
        structure=model.structure,
        error_form=error.form,
        n_etas=len(between),
        occasion_etas=tuple(varying.tolist()),
        interaction=model.interaction,
        laplace=model.laplace,
    )


def draw_etas(
    model: PopulationModel, cholesky: Any, count: int, normal: Generator, discrete: Generator
) -> Float[np.ndarray, "eta count"]:
    """Random effects from the prior, with those of as many occasions as `cholesky` has."""
    eta = np.asarray(cholesky) @ normal.standard_normal((len(cholesky), count))
    if (support := model.support) is not None:
        points = discrete.choice(len(support.probability), count, p=support.probability)
        eta[: len(support.eta)] = support.eta[:, points]
    return eta


def _cholesky(omega: np.ndarray) -> np.ndarray:
    """The Cholesky factor, with a zero column where a variance is 0 or a correlation is 1."""
    factor = np.zeros_like(omega)
    for j in range(len(omega)):
        column = omega[j:, j] - factor[j:, :j] @ factor[j, :j]
        if column[0] > 1e-12 * omega[j, j]:
            factor[j:, j] = column / np.sqrt(column[0])
    return factor


def on_error_scale(model: NumericModel, concentration: Array) -> Array:
    """A concentration on the scale on which the error is normal: mg/L, or its logarithm."""
    return jnp.log(concentration) if model.error_form == "log" else concentration


def from_error_scale(model: NumericModel, value: Array) -> Array:
    return jnp.exp(value) if model.error_form == "log" else value


def variance(model: NumericModel, prediction: Array) -> Array:
    """The residual variance around `prediction`, on the error scale."""
    if model.error_form == "log":
        return jnp.broadcast_to(model.log_sd**2, prediction.shape)
    if model.error_form == "summed-sds":
        return (model.additive_sd + model.proportional_sd * prediction) ** 2
    return model.additive_sd**2 + (model.proportional_sd * prediction) ** 2


def variance_of(model: NumericModel, predicted: Predicted) -> Array:
    return variance(model, predicted.mean) if predicted.variance is None else predicted.variance


def measured_level(model: NumericModel, true: Predicted, score: Array, scale: float = 1.0) -> Array:
    """The level whose error lies at this standard normal `score`, its SD multiplied by `scale`."""
    error = score * scale * jnp.sqrt(variance_of(model, true))
    return from_error_scale(model, on_error_scale(model, true.mean) + error)


def deviance(model: NumericModel, predicted: Predicted, level: Array, cens: Array | None) -> Array:
    """Minus twice a level's log-likelihood, without the 2 pi: (y - f)^2 / v + ln v.

    A censored level gives -2 ln P(beyond the limit), which is Beal's M3 method.
    """
    residual = on_error_scale(model, level) - on_error_scale(model, predicted.mean)
    spread = variance_of(model, predicted)
    measured = residual**2 * (1 / spread) + model.likelihood * jnp.log(spread)
    if cens is None:
        return measured
    return jnp.where(cens == 0, measured, -2 * log_ndtr(cens * residual / jnp.sqrt(spread)))


def has_likelihood(model: NumericModel, typical: Predicted, level: Array) -> Array:
    """False for a level that no random effects can explain.

    That is one drawn before any drug arrives, unless the error has an additive part, and a level
    of 0 under log-normal error. Where a solver failed the level stays, so that its fit fails too.
    """
    spread = variance_of(model, typical)
    sound = jnp.isnan(typical.mean) | ((spread > 0) & (spread < jnp.inf))
    return sound & ~(typical.mean <= 0) & (level > 0) if model.error_form == "log" else sound
