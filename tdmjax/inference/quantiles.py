"""Quantiles of weighted values, without sorting, which XLA does slowly on a CPU."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.special import logit, ndtr

from tdmjax.inference.objective import LOWEST_CONCENTRATION
from tdmjax.pk.numeric_model import NumericModel, Predicted, from_error_scale, variance_of
from tdmjax.pk.small_algebra import dot, total

# The search for a quantile ends with a Newton step from this near, in log odds.
_NEAR = 0.05
_MOST_STEPS = 60
_WINDOW = np.linspace(-28, 28, 9)  # in normal scores, once divided by the number of nodes
# The log odds of Phi(x) as a x + b x^3 + c x^5, fitted here. It is within 0.00006 of Phi, and one
# exponential gives both it and the density.
_NORMAL_LOG_ODDS = (1.594942, 0.074206, -0.000744)


class Atoms(NamedTuple):
    """A true concentration (mg/L) as a mixture of narrow parts, whose weights sum to 1.

    `variance` is that of the residual error, as in `Predicted`.
    """

    weight: Float[Array, "atom ..."]
    mean: Float[Array, "atom ..."]
    sd: Float[Array, "atom ..."]
    variance: Float[Array, "atom ..."] | None = None


class _Search(NamedTuple):
    quantile: Array
    low: Array
    high: Array
    searching: Array
    steps: Array


def weighted_quantiles(
    values: Float[Array, "node ..."], weights: Float[Array, "node ..."], probabilities: np.ndarray
) -> Float[Array, "quantile ..."]:
    """For each probability, the smallest value with at least that much weight at or below it.

    The weights sum to 1 along the leading axis, and broadcast against the values. Each pass halves
    a bracket and then moves its ends onto values, so about log2(nodes) passes find the answer.
    """
    wanted = _leading(probabilities, values) - 1e-12
    values, weights = values[:, None], weights[:, None]
    low = jnp.where(weights > 0, values, jnp.inf).min(axis=0) + 0 * wanted
    high = jnp.where(weights > 0, values, -jnp.inf).max(axis=0) + 0 * wanted

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        below = values <= jnp.where(middle < high, middle, low)
        enough = total(jnp.where(below, weights, 0.0)) >= wanted
        under = jnp.where(below, values, low).max(axis=0)
        over = jnp.where(values > under, values, high).min(axis=0)
        return jnp.where(enough, low, over), jnp.where(enough, under, high)

    return lax.while_loop(lambda bracket: jnp.any(bracket[0] < bracket[1]), halve, (low, high))[1]


def binned_quantiles(
    atoms: Atoms, scores: np.ndarray, nodes: Int[Array, "..."]
) -> Float[Array, "quantile ..."]:
    """Quantiles at these normal scores, of atoms in rising order that sum up so many `nodes`.

    Few nodes make a ragged distribution function. So each answer is a geometric mean of quantiles
    at scores on either side, which leaves those of a log-normal distribution as they are.
    """
    offsets = _leading(_WINDOW, atoms.weight)[:, None] / nodes
    probabilities = _normal(_leading(scores, atoms.weight) + offsets)[0]
    return jnp.exp(jnp.log(_evenly_spread(atoms, probabilities)).mean(axis=0))


def _evenly_spread(atoms: Atoms, wanted: Array) -> Array:
    """Quantiles if each atom is uniform, with its own mean and SD."""

    def pass_atom(state: tuple[Array, Array], atom: Atoms) -> tuple[tuple[Array, Array], None]:
        before, quantile = state
        inside = atom.mean + np.sqrt(12) * atom.sd * ((wanted - before) / atom.weight - 0.5)
        return (before + atom.weight, jnp.where(before < wanted, inside, quantile)), None

    none = jnp.zeros_like(atoms.weight[0])
    return jnp.maximum(lax.scan(pass_atom, (none, none + wanted), atoms)[0][1], 0.0)


def measured_quantiles(
    model: NumericModel, atoms: Atoms, scores: np.ndarray
) -> Float[Array, "quantile ..."]:
    """Quantiles of a level measured with the model's error, at these standard normal scores.

    An additive error can reach below zero, where no assay does; such a quantile is 0.
    """
    true = atoms.mean + LOWEST_CONCENTRATION
    centre, within = true, atoms.sd**2
    if model.error_form == "log":
        within = jnp.log1p(within / true**2)
        centre = jnp.log(true) - within / 2
    sd = jnp.sqrt(variance_of(model, Predicted(true, atoms.variance)) + within)
    quantiles = _mixture_quantiles(atoms.weight, centre, sd, scores)
    return jnp.maximum(from_error_scale(model, quantiles), 0.0)


def _mixture_quantiles(weight: Array, centre: Array, sd: Array, scores: np.ndarray) -> Array:
    """Solve sum_i w_i Phi((q - centre_i) / sd_i) = Phi(score), by Newton's method in a bracket.

    Both sides are taken as log odds, in which a distribution function is nearly straight.
    """
    score, wanted = _leading(scores, centre), _leading(logit(ndtr(scores)), centre)
    mean = dot(weight, centre)
    spread = jnp.sqrt(dot(weight, sd**2 + (centre - mean) ** 2))
    parts = weight, centre, 1 / sd

    def step(old: _Search) -> _Search:
        below, density = _distribution(parts, old.quantile)
        miss = wanted - jnp.log(below / (1 - below))
        low = jnp.where(miss > 0, old.quantile, old.low)
        high = jnp.where(miss > 0, old.high, old.quantile)
        newton, far = old.quantile + miss * below * (1 - below) / density, ~(jnp.abs(miss) < _NEAR)
        fallback = jnp.where(far, (low + high) / 2, old.quantile)
        moved = jnp.where((newton >= low) & (newton <= high), newton, fallback)
        quantile = jnp.where(old.searching, moved, old.quantile)
        return _Search(quantile, low, high, old.searching & far, old.steps + 1)

    # Cantelli's inequality bounds a quantile of any distribution by its mean and SD.
    low, high = mean - spread * np.exp(-wanted / 2), mean + spread * np.exp(wanted / 2)
    start = _Search(mean + score * spread, low, high, low < high, jnp.int32(0))
    return lax.while_loop(lambda s: s.searching.any() & (s.steps < _MOST_STEPS), step, start)[0]


def _distribution(parts: tuple[Array, Array, Array], at: Array) -> tuple[Array, Array]:
    """The mixture's distribution function and density."""

    def add(sums: tuple[Array, Array], part: tuple[Array, Array, Array]) -> tuple[Any, None]:
        weight, centre, sharpness = part
        below, density = _normal((at - centre) * sharpness)
        return (sums[0] + weight * below, sums[1] + weight * sharpness * density), None

    return lax.scan(add, (jnp.zeros_like(at),) * 2, parts)[0]


def _normal(x: Array) -> tuple[Array, Array]:
    """Phi(x) and its derivative."""
    (a, b, c), x = _NORMAL_LOG_ODDS, jnp.clip(x, -7.0, 7.0)
    below = 1 / (1 + jnp.exp(-x * (a + x**2 * (b + x**2 * c))))
    return below, below * (1 - below) * (a + x**2 * (3 * b + x**2 * 5 * c))


def _leading(numbers: np.ndarray, like: Array) -> np.ndarray:
    """`numbers` along the leading axis of an array shaped like `like`."""
    return np.reshape(numbers, (-1,) + (1,) * (like.ndim - 1))
