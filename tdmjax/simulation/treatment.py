"""A course of treatment run forward: measure each level, and adjust the dose after each occasion.

The engine is given doses of 1 mg. Each is scaled to what is prescribed when its turn comes, so
one pass through the simulator serves a history in which doses depend on earlier levels.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from tdmjax.pk.case import Amounts, Case, Samples, Steps
from tdmjax.pk.numeric_model import (
    NumericModel,
    Predicted,
    measured_level,
    on_error_scale,
    variance_of,
)
from tdmjax.pk.simulate import individual_parameters, predicted_level, walk

# The paper's doses stayed between about 20 and 100 mg/kg/day, from a start at 60.
_DOSE_LIMITS = (1 / 3, 5 / 3)
# How far from the usual half-life a clinician would believe a pair of levels.
_BELIEVED = 3.0
# After a trough, a dose changes by at most the first factor, and stays within the second of the
# starting dose.
_TROUGH_STEP, _TROUGH_LIMIT = 2.0, 4.0


class Prescription(NamedTuple):
    """Each patient's random effects, starting dose (mg) and interval (h)."""

    eta: Float[Array, "eta ..."]
    dose: Float[Array, "..."]
    interval: Float[Array, "..."]


class _DosingState(NamedTuple):
    """The dose before and since the latest level, that level, and the elimination rate assumed."""

    earlier_dose: Array
    dose: Array
    level: Array
    hours: Array
    elimination: Array


class _Draw(NamedTuple):
    """A sample, its random number, hours from the dose's middle, and its place in its occasion."""

    sample: Samples
    uniform: Array
    hours: Array
    second: Array
    last: Array


class Truth(NamedTuple):
    """What the patients' charts do not show.

    Attributes
    ----------
    clearance : the multiple of the model's.
    since_level : hours from the latest level to the start of the step.
    uniform : a uniform random number for each level's error.
    """

    prescription: Prescription
    clearance: Float[Array, "step ..."]
    since_level: Float[Array, "step ..."]
    uniform: Float[Array, "level ..."]


def treat(
    model: NumericModel, case: Case, adjustment: "DoseAdjustment", truth: Truth
) -> Float[Array, "level 3 ..."]:
    """At each level: the true concentration, the measured one, and the dose that follows."""
    prescription, kinetics = truth.prescription, model.kinetics
    multipliers = jnp.exp(prescription.eta[: len(model.cholesky)])

    def on_step(state: tuple[Amounts, _DosingState], row: tuple[Steps, Array, Array]) -> Any:
        (amounts, chart), (step, clearance, since_level) = state, row
        own = individual_parameters(model, multipliers, step, {"CL": clearance})
        return kinetics.advance(amounts, _as_prescribed(step, since_level, chart), own), chart

    def on_sample(state: tuple[Amounts, _DosingState], draw: _Draw) -> tuple[Any, Array]:
        amounts, chart = state
        true = predicted_level(
            model, amounts, individual_parameters(model, multipliers, draw.sample)
        )
        level = adjustment.measure(model, true, draw.uniform)
        chart = adjustment.review(chart, level, draw, prescription)
        return (amounts, chart), jnp.stack([true.mean, level, chart.dose])

    dose, ones = prescription.dose, jnp.ones_like(prescription.dose)
    chart = _DosingState(dose, dose, ones, ones, ones * jnp.log(2) / adjustment.half_life)
    start = kinetics.init(ones.shape), chart
    rows = case.steps, truth.clearance, truth.since_level
    draws = _draws(case, truth.uniform)
    return walk(start, rows, case.levels.samples.stop, draws, on_step, on_sample)[1]


class DoseAdjustment(NamedTuple):
    """How levels are measured, and how doses are adjusted to a `target` range of AUC24."""

    target: tuple[float, float]
    half_life: float
    error_scale: float

    def measure(self, model: NumericModel, true: Predicted, uniform: Array) -> Array:
        """The quantile `uniform` of the residual distribution, given that a level is positive."""
        centre, sd = (
            on_error_scale(model, true.mean),
            self.error_scale * variance_of(model, true) ** 0.5,
        )
        negative = ndtr((on_error_scale(model, 0 * true.mean) - centre) / sd)
        score = ndtri(negative + uniform * (1 - negative))
        # With no drug yet and no additive error, that is 0 / 0.
        return jnp.fmax(measured_level(model, true, score, self.error_scale), 1e-6)

    def review(
        self, chart: _DosingState, level: Array, draw: _Draw, prescription: Prescription
    ) -> _DosingState:
        """If the AUC24 is off target at the end of an occasion, aim for the middle of the range."""
        usual = jnp.log(2) / self.half_life
        slope = jnp.log(chart.level / level) / (draw.hours - chart.hours)
        slope = slope.clip(usual / _BELIEVED, usual * _BELIEVED)
        elimination = jnp.where(draw.second, slope, chart.elimination)
        auc = _bedside_auc(level, draw.hours, elimination, prescription.interval)
        low, high = self.target
        wanted = (chart.dose * (low + high) / 2 / auc).clip(
            *(prescription.dose * x for x in _DOSE_LIMITS)
        )
        change = draw.last & ((auc < low) | (auc > high))
        dose = jnp.where(change, rounded_to_digits(wanted, 2, jnp), chart.dose)
        return _DosingState(chart.dose, dose, level, draw.hours, elimination)


class TroughAdjustment(DoseAdjustment):
    """The `target` is a range of troughs. An occasion's last level is its trough."""

    def review(
        self, chart: _DosingState, level: Array, draw: _Draw, prescription: Prescription
    ) -> _DosingState:
        """If the trough is off target, scale the dose toward the middle of the range."""
        low, high = self.target
        wanted = chart.dose * ((low + high) / 2 / level).clip(1 / _TROUGH_STEP, _TROUGH_STEP)
        wanted = wanted.clip(prescription.dose / _TROUGH_LIMIT, prescription.dose * _TROUGH_LIMIT)
        change = draw.last & ((level < low) | (level > high))
        dose = jnp.where(change, rounded_to_digits(wanted, 2, jnp), chart.dose)
        return chart._replace(earlier_dose=chart.dose, dose=dose)


def rounded_to_digits(values: Any, digits: int, xp: Any) -> Any:
    """Positive `values` rounded to so many significant digits, by numpy or jax.numpy."""
    scale = 10.0 ** (digits - 1 - xp.floor(xp.log10(values)))
    return xp.round(values * scale) / scale


def _bedside_auc(level: Array, hours: Array, elimination: Array, interval: Array) -> Array:
    """AUC24 as a ward would reckon it: 24 times the mean of one exponential through the level."""
    decay = elimination * interval
    return 24 * level * jnp.exp(elimination * hours) * -jnp.expm1(-decay) / decay


def _as_prescribed(step: Steps, since_level: Array, chart: _DosingState) -> Steps:
    """A lagged dose that was given before the latest level keeps its size."""
    dose = jnp.where(step.since > since_level, chart.earlier_dose, chart.dose)
    others = tuple(_as_prescribed(other, since_level, chart) for other in step.overlapping)
    return step._replace(bolus=step.bolus * dose, rate=step.rate * dose, overlapping=others)


def _draws(case: Case, uniform: Array) -> _Draw:
    levels = case.levels
    changes = jnp.diff(levels.occasions_ago, axis=0) != 0
    return _Draw(
        levels.samples,
        uniform,
        levels.dose.since - levels.dose.duration / 2,
        second=jnp.pad(~changes, ((1, 0), (0, 0))),
        last=jnp.pad(changes, ((0, 1), (0, 0))),
    )
