"""An iterated extended Kalman filter through the PK simulator, for any model.

The state is the vector (etas, deviation of ln CL, ln of each amount); see `tdmjax.inference.drift`
for the deviation. Each leg of the history is a function of the state at its start and of two
shocks. The filter linearises that function, conditions on the level at the leg's end, and
linearises again where that leads. Every round conditions the *prior*, so a level counts once.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.belief import (
    Belief,
    condition_on_last,
    join,
    linearise,
    propagate,
    truncated,
    with_noise,
)
from tdmjax.inference.drift import (
    SHOCKS,
    Moment,
    Settings,
    known_deviation,
    moments,
    pass_time,
    wander,
)
from tdmjax.inference.even_scale import expected_reading, to_even_scale
from tdmjax.pk.case import Case, Samples, Steps
from tdmjax.pk.compartments import Amounts, Parameters
from tdmjax.pk.dosing import advance
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.residual_error import has_likelihood
from tdmjax.pk.simulate import empty_body, individual_parameters, walk_between
from tdmjax.pk.small_algebra import dot

ROUNDS = 3
OUTLIER = 5.0
"""A level further than this many SDs from its prediction moves the state as one that far would."""

_TRACE = 1e-9  # mg, added to amounts so that an empty compartment has a logarithm
# Positions among a leg's outputs. The reading is last, for `condition_on_last`.
_CENTRAL, _LOG_CLEARANCE, _READING = 1, -2, -1


class Readings(NamedTuple):
    """What the filter makes of each sample.

    Attributes
    ----------
    log_clearance, log_clearance_sd : of CL in L/h, after the level is seen.
    expected, sd : of the measured level on the even scale, before it is seen.
    innovation : (level - expected) / sd; NaN unless the level was used and not censored.
    """

    log_clearance: Float[Array, " sample"]
    log_clearance_sd: Float[Array, " sample"]
    expected: Float[Array, " sample"]
    sd: Float[Array, " sample"]
    innovation: Float[Array, " sample"]
    used: Bool[Array, " sample"]


class _Leg(NamedTuple):
    """The steps from `begin` to a sample, and the level there, which is NaN if it is not used.

    `known_before` and `known_after` are the deviation's known part at the two ends.
    """

    begin: Int[Array, ""]
    first_day: Array
    end: Moment
    known_before: Array
    known_after: Array
    sample: Samples
    level: Array
    cens: Array | None


def run_filter(model: NumericModel, case: Case, settings: Settings) -> tuple[Belief, Readings]:
    """The state at the case's last level, and the readings of its levels and then its targets.

    The case must hold one covariate, the marker. `unpack_state` reads a draw of the state.
    """
    legs, n_levels = _legs(case, settings), len(case.levels.used)

    def one_leg(beliefs: tuple[Belief, Belief], numbered: tuple[Array, _Leg]) -> tuple[Any, Any]:
        (belief, at_last_level), (number, leg) = beliefs, numbered
        belief, readings = _filter_leg(model, case.steps, settings, belief, leg)
        return (belief, _select(number < n_levels, belief, at_last_level)), readings

    prior = _prior(model, settings, case.fold.shape)
    (_, belief), readings = lax.scan(one_leg, (prior, prior), (jnp.arange(len(legs.begin)), legs))
    return belief, readings


def unpack_state(
    model: NumericModel, settings: Settings, state: Float[Array, " n"], at: Steps | Samples
) -> tuple[Amounts, Parameters]:
    """The amounts (mg) in a state, and its PK parameters under the covariates of `at`."""
    eta, deviation, amounts = _split(model, state)
    return amounts, _parameters(model, settings, jnp.exp(eta), deviation, at)


def _split(model: NumericModel, state: Array) -> tuple[Array, Array, Amounts]:
    n_etas, layout = len(model.cholesky), jax.tree.structure(empty_body(model, ()))
    amounts = jnp.maximum(jnp.exp(state[n_etas + 1 :]) - _TRACE, 0.0)
    return state[:n_etas], state[n_etas], jax.tree.unflatten(layout, list(amounts))


def _logarithms(amounts: Amounts) -> list[Array]:
    return [jnp.log(jnp.maximum(amount, 0.0) + _TRACE) for amount in jax.tree.leaves(amounts)]


def _parameters(
    model: NumericModel, settings: Settings, multipliers: Array, deviation: Array, at: Any
) -> Parameters:
    parameters = individual_parameters(model, multipliers, at)
    clearance = parameters["CL"] * jnp.exp(deviation)
    return {**parameters, "CL": clearance, "V": parameters["V"] * jnp.exp(settings.volume_shift)}


def _prior(model: NumericModel, settings: Settings, shape: tuple[int, ...]) -> Belief:
    zero = jnp.zeros(shape)
    rest = [zero + settings.prior_shift, *_logarithms(empty_body(model, shape))]
    omega = jnp.pad(model.cholesky @ model.cholesky.T, (0, len(rest)))
    covariance = omega.reshape(omega.shape + (1,) * len(shape)) * (zero + settings.prior_scale**2)
    return Belief(jnp.stack([zero] * len(model.cholesky) + rest), covariance)


def _legs(case: Case, settings: Settings) -> _Leg:
    """A target is a level that was not measured."""

    def before(ends: Array, first: Array | float) -> Array:
        return jnp.roll(ends, 1, axis=0).at[0].set(first)

    levels, unseen = case.levels, jnp.full_like(case.targets.time, jnp.nan)
    samples = jax.tree.map(lambda *parts: jnp.concatenate(parts), levels.samples, case.targets)
    ends = moments(case.steps, samples)
    known = known_deviation(settings, samples, ends.first_marker)
    return _Leg(
        before(samples.stop, 0),
        before(ends.day, 0),
        ends,
        before(known, settings.prior_shift),
        known,
        samples,
        jnp.concatenate([jnp.where(levels.used, levels.value, jnp.nan), unseen]),
        None if levels.cens is None else jnp.concatenate([levels.cens, jnp.zeros_like(unseen)]),
    )


def _travel(
    model: NumericModel, steps: Steps, settings: Settings, leg: _Leg, inputs: Array
) -> Array:
    """From the state and the shocks, at the leg's end: the deviation, ln amounts, ln CL, level."""
    eta, deviation, amounts = _split(model, inputs[:-SHOCKS])
    multipliers, length = jnp.exp(eta), leg.end.day - leg.first_day
    path = partial(wander, settings, deviation - leg.known_before, inputs[-SHOCKS:], length)
    deviation = leg.known_after + path(length)
    parameters = _parameters(model, settings, multipliers, deviation, leg.sample)

    def on_step(state: tuple[Amounts, Array], step: Steps) -> tuple[Amounts, Array]:
        day, middle = pass_time(state[1], step)
        now = known_deviation(settings, step, leg.end.first_marker) + path(middle - leg.first_day)
        return advance(state[0], step, _parameters(model, settings, multipliers, now, step)), day

    amounts, _ = walk_between((amounts, leg.first_day), steps, leg.begin, leg.sample.stop, on_step)
    level = (amounts.body[0] + _TRACE) / parameters["V"]
    expected = expected_reading(model, level, settings.error_scale)
    return jnp.stack([deviation, *_logarithms(amounts), jnp.log(parameters["CL"]), expected])


def _filter_leg(
    model: NumericModel, steps: Steps, settings: Settings, start: Belief, leg: _Leg
) -> tuple[Belief, Readings]:
    inputs, n_etas = with_noise(start, SHOCKS), len(model.cholesky)

    def one_round(_: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        value, slopes = linearise(partial(_travel, model, steps, settings, leg), carry[0])
        outputs, cross = propagate(inputs, carry[0], value, slopes)
        of_level, pull, shrink = _compare(model, settings, leg, outputs, value[_CENTRAL])
        joint = condition_on_last(join(inputs, outputs, cross, n_etas), pull, shrink)
        step = inputs.mean + cross[:, _READING] * pull - carry[0]
        # A long extrapolation of the drug amount is not to be trusted.
        point = carry[0] + step / jnp.maximum(jnp.abs(dot(slopes[:, _CENTRAL], step)), 1.0)
        return point, _conclude(joint, of_level)

    nothing = jnp.full_like(leg.level, jnp.nan)
    skipped = start, Readings._make([*[nothing] * 5, jnp.zeros_like(nothing, bool)])
    rounds = jnp.where(jnp.isnan(leg.level), leg.sample.present, ROUNDS).max()
    _, result = lax.fori_loop(0, rounds, one_round, (inputs.mean, skipped))
    return _select(leg.sample.present, result, skipped)


def _compare(
    model: NumericModel, settings: Settings, leg: _Leg, outputs: Belief, log_central: Array
) -> tuple[tuple[Array, ...], Array, Array]:
    """The fields of `Readings` that describe the level, and the factors of `condition_on_last`."""
    expected, reading = outputs.mean[_READING], to_even_scale(model, leg.level)
    sd = jnp.sqrt(outputs.covariance[_READING, _READING] + settings.error_scale**2)
    has_drug = (log_central > math.log(2 * _TRACE)).astype(float)
    used = jnp.isfinite(reading) & has_likelihood(model, has_drug, leg.level)
    innovation = jnp.where(used, (reading - expected) / sd, jnp.nan)
    shift, share = jnp.clip(innovation, -OUTLIER, OUTLIER), 1.0
    if leg.cens is not None:
        beyond = (*truncated(shift, leg.cens), jnp.nan)
        shift, share, innovation = _select(leg.cens == 0, (shift, share, innovation), beyond)
    pull, shrink = _select(used, (shift / sd, share / sd**2), (0.0, 0.0))
    return (expected, sd, innovation, used), pull, shrink


def _conclude(joint: Belief, of_level: tuple[Array, ...]) -> tuple[Belief, Readings]:
    at = _LOG_CLEARANCE
    sd = jnp.sqrt(jnp.maximum(joint.covariance[at, at], 0.0))
    state = Belief(joint.mean[:at], joint.covariance[:at, :at])
    return state, Readings(joint.mean[at], sd, *of_level)


def _select(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)
