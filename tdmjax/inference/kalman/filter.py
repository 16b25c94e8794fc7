"""An iterated extended Kalman filter through the PK simulator, for any model.

The filter linearises each leg of the history (`transition.py`), conditions on the
level at its end, and linearises again where that leads. Every round conditions the *prior*, so a
level counts once.

It keeps two beliefs: that the latest level was correct, and that it was mistyped. The next level
reweighs them, and the four outcomes are merged back into two by their moments. That is the
second-order generalised pseudo-Bayesian filter. Both beliefs share one linearisation.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.kalman.gaussian import (
    Gaussian,
    Linearisation,
    Mixture,
    condition_on_last,
    linearise,
    merged,
    pair,
    propagate,
    redrawn,
    truncated,
    with_noise,
)
from tdmjax.inference.kalman.observation import REPEATED, residual_sd, stabilise, unexplained
from tdmjax.inference.kalman.transition import (
    CENTRAL,
    LOG_CLEARANCE,
    READING,
    SHOCKS,
    TRACE,
    FilterSettings,
    Leg,
    Moment,
    count_outputs,
    drifted_parameters,
    first_moment,
    legs_of,
    log_amounts,
    random_lags,
    split_state,
    transition,
)
from tdmjax.pk.case import Amounts, Case, Parameters, Samples, Steps
from tdmjax.pk.numeric_model import NumericModel, Predicted, has_likelihood
from tdmjax.pk.simulate import individual_parameters
from tdmjax.pk.small_algebra import dot, fusion_barrier, total

ROUNDS = 3
OUTLIER = 5.0
"""A level further than this many SDs from its prediction moves the state as one that far would."""

# The lags that are tried, in SDs from their mean, and the CV that the other etas give a level.
_LAG_SCORES = np.linspace(-5, 3, 33)
_OTHER_CV = 0.3


class Readings(NamedTuple):
    """What the filter makes of each sample.

    Attributes
    ----------
    log_clearance, log_clearance_sd : of CL in L/h, after the level is seen.
    expected, sd : of the measured level on the stabilised scale, before it is seen.
    innovation : (level - expected) / sd; NaN unless the level was used and not censored.
    mistyped : the probability of that, given the levels up to this one; NaN unless it was used.
    """

    log_clearance: Float[Array, "sample ..."]
    log_clearance_sd: Float[Array, "sample ..."]
    expected: Float[Array, "sample ..."]
    sd: Float[Array, "sample ..."]
    innovation: Float[Array, "sample ..."]
    mistyped: Float[Array, "sample ..."]
    used: Bool[Array, "sample ..."]


class _State(NamedTuple):
    """The two beliefs, and the etas at which the latest leg was linearised."""

    beliefs: Mixture
    eta: Float[Array, "eta ..."]


class _Update(NamedTuple):
    """What a level does to each belief.

    Attributes
    ----------
    correct, mistyped : the probability of the belief and of that verdict on the level. Sum: 1.
    pull, shrink : the factors of `condition_on_last`, if the level is correct.
    """

    correct: Float[Array, "belief ..."]
    mistyped: Float[Array, "belief ..."]
    pull: Float[Array, "belief ..."]
    shrink: Float[Array, "belief ..."]
    used: Bool[Array, "..."]


class Checkpoint(NamedTuple):
    """All that the filter keeps of a course up to a level, from which it can go on.

    Attributes
    ----------
    known : the known part of the deviation of ln CL.
    n_levels : how many have been used.
    """

    state: _State
    moment: Moment
    known: Float[Array, "..."]
    n_levels: Int[Array, "..."]

    @property
    def belief(self) -> Gaussian:
        """`unpack_state` reads a draw of it."""
        return merged(self.state.beliefs)


def first_checkpoint(model: NumericModel, samples: Samples, settings: FilterSettings) -> Checkpoint:
    """That of the start of the courses that have these samples."""
    start = first_moment(samples)
    none = jnp.zeros(start.day.shape, jnp.int32)
    return Checkpoint(
        _prior(model, settings, none.shape), start, start.day + settings.prior_shift, none
    )


def run_filter(
    model: NumericModel, case: Case, settings: FilterSettings, start: Checkpoint
) -> tuple[Checkpoint, Readings]:
    """From `start` to the case's last level, with the readings of its levels and then its targets.

    The case must hold one covariate, the marker.
    """
    legs, last = legs_of(case, settings, start.moment, start.known), len(case.levels.used) - 1

    def one_leg(carry: tuple[_State, _State], numbered: tuple[Array, Leg]) -> tuple[Any, Any]:
        (state, at_last_level), (number, leg) = carry, numbered
        filtered = partial(_filter_leg, model, case.steps, settings, state, leg)
        state, readings = lax.cond(leg.sample.present.any(), filtered, lambda: _skipped(state))
        return (state, lax.cond(number == last, lambda: state, lambda: at_last_level)), readings

    numbered = jnp.arange(len(legs.begin)), legs
    (_, state), readings = lax.scan(one_leg, (start.state, start.state), numbered)
    moment, known = jax.tree.map(lambda field: field[last], (legs.end, legs.known_after))
    n_levels = start.n_levels + total(readings.used.astype(jnp.int32))
    return Checkpoint(state, moment, known, n_levels), readings


def unpack_state(
    model: NumericModel, settings: FilterSettings, state: Float[Array, "n ..."], at: Steps | Samples
) -> tuple[Amounts, Parameters]:
    """The amounts (mg) in a state, and its PK parameters under the covariates of `at`."""
    eta, deviation, amounts = split_state(model, state)
    return amounts, drifted_parameters(model, settings, jnp.exp(eta), deviation, at)


def _prior(model: NumericModel, settings: FilterSettings, shape: tuple[int, ...]) -> _State:
    zero = jnp.zeros(shape)
    eta = [zero] * len(model.cholesky)
    rest = [zero + settings.prior_shift, *log_amounts(model.kinetics.init(shape))]
    omega = jnp.pad(model.cholesky @ model.cholesky.T, (0, len(rest)))
    covariance = omega.reshape(omega.shape + (1,) * len(shape)) * (zero + settings.prior_scale**2)
    belief = Gaussian(jnp.stack(eta + rest), covariance)
    return _State(Mixture(pair(belief, belief), jnp.stack([zero + 1, zero])), jnp.stack(eta))


def _skipped(state: _State) -> tuple[_State, Readings]:
    nothing = jnp.full_like(state.eta[0], jnp.nan)
    return state, Readings._make([*[nothing] * 6, jnp.zeros_like(nothing, bool)])


def _filter_leg(
    model: NumericModel, steps: Steps, settings: FilterSettings, start: _State, leg: Leg
) -> tuple[_State, Readings]:
    (parts, weight), n_etas = start.beliefs, len(model.cholesky)
    if steps.unknown_gap is not None:
        anew = redrawn(parts, n_etas, leg.known_before, settings.gap_variance)
        parts = _select(leg.after_gap, anew, parts)
    if leg.occasion_before is not None:
        parts = _with_new_occasions(model, settings, leg, parts)
    inputs = Mixture(with_noise(parts, SHOCKS), weight)
    function = partial(transition, model, steps, settings, leg, start.eta)
    line, update = _iterate(model, settings, leg, inputs, function)
    joint = Mixture(propagate(inputs.parts, line, n_etas), weight)
    after = _select(update.used, _updated(joint.parts, update), joint)
    at = LOG_CLEARANCE
    beliefs = Mixture(
        Gaussian(after.parts.mean[:at], after.parts.covariance[:at, :at]), after.weight
    )
    readings = _readings(model, settings, leg, merged(joint), after, update.used)
    result = _State(beliefs, line.point[:n_etas]), readings
    return _select(leg.sample.present, result, _skipped(start))


def _with_new_occasions(
    model: NumericModel, settings: FilterSettings, leg: Leg, parts: Gaussian
) -> Gaussian:
    """Each occasion that begins in the leg takes the place of one that no longer has any effect."""
    each, prior = len(model.occasion_etas), _prior(model, settings, leg.level.shape).beliefs.parts
    places = (len(model.cholesky) - model.n_etas) // each
    place = (np.arange(len(parts.mean), dtype=np.int32) - model.n_etas) // each
    place = place.reshape((-1,) + (1,) * (parts.mean.ndim - 1))
    before, reached = jnp.asarray(leg.occasion_before), jnp.asarray(leg.end.occasion)
    new = (place >= 0) & (place < places) & ((place - before - 1) % places < reached - before)
    covariance = jnp.where(new[:, None] | new, prior.covariance, parts.covariance)
    return Gaussian(jnp.where(new, 0.0, parts.mean), covariance)


def _iterate(
    model: NumericModel,
    settings: FilterSettings,
    leg: Leg,
    inputs: Mixture,
    function: Callable[[Array], Array],
) -> tuple[Linearisation, _Update]:
    """The leg linearised near the mean of its inputs given its level, and that level's update."""

    def one_round(point: Array) -> tuple[Array, Linearisation, _Update]:
        line = linearise(function, point)
        jacobian = line.jacobian[:, READING, None]
        cross = fusion_barrier(dot(inputs.parts.covariance, jacobian[:, None]))
        offset = inputs.parts.mean - point[:, None]
        expected, variance = line.value[READING] + dot(jacobian, offset), dot(jacobian, cross)
        has_drug = ~(line.value[CENTRAL] <= math.log(2 * TRACE))
        sd = jnp.sqrt(variance + settings.error_scale**2)
        update = fusion_barrier(
            _weigh(model, leg, inputs.weight, *fusion_barrier((expected, sd)), has_drug)
        )
        moves = offset * (update.correct + update.mistyped) + cross * update.correct * update.pull
        step = moves[:, 0] + moves[:, 1]
        # A long extrapolation of the drug amount is not to be trusted.
        change = jnp.abs(dot(line.jacobian[:, CENTRAL], step))
        return point + step / jnp.maximum(change, 1.0), line, update

    def again(_: Array, last: tuple[Array, Linearisation, _Update]) -> Any:
        (point, line, update), new = last, one_round(last[0])
        if not random_lags(model):
            return new
        # A step that makes the lag too long for any drug to have arrived is halved.
        return _select(update.used & ~new[2].used, ((point + line.point) / 2, line, update), new)

    point = _starting_point(model, settings, leg, merged(inputs), function)
    none = jnp.zeros_like(inputs.weight)
    value = jnp.zeros((count_outputs(model), *leg.level.shape))
    line = Linearisation(point, value, point[:, None] * value)
    unused = _Update(none, none, none, none, jnp.zeros_like(leg.level, bool))
    rounds = jnp.where(jnp.isnan(leg.level).all(), 1, ROUNDS)
    return lax.fori_loop(0, rounds, again, (point, line, unused))[1:]


def _starting_point(
    model: NumericModel,
    settings: FilterSettings,
    leg: Leg,
    inputs: Gaussian,
    function: Callable[[Array], Array],
) -> Array:
    """The mean of the inputs or, if a lag has an eta, the best of a range of lags.

    Until a dose arrives a level has no slope on its lag, so no round could find a shorter one.
    """
    if not random_lags(model):
        return inputs.mean

    def lag(point: Array) -> Array:
        parameters = individual_parameters(model, jnp.exp(point[: len(model.cholesky)]), leg.sample)
        return sum(parameters[name] for name in random_lags(model)) + 0 * point[0]

    jacobian = linearise(lag, inputs.mean).jacobian
    direction = dot(inputs.covariance, jacobian[:, None])
    direction /= jnp.sqrt(jnp.maximum(dot(jacobian, direction), 1e-30))
    others = _OTHER_CV * leg.level / residual_sd(model, leg.level)

    def deviance(score: Array) -> Array:
        error = stabilise(model, leg.level) - function(inputs.mean + score * direction)[READING]
        if leg.cens is not None:
            error = jnp.where(leg.cens * error > 0, 0.0, error)
        return score**2 + jnp.nan_to_num(error**2 / (settings.error_scale**2 + others**2), posinf=0)

    best = jnp.asarray(_LAG_SCORES)[lax.map(deviance, _LAG_SCORES).argmin(axis=0)]
    return inputs.mean + best * direction


def _weigh(
    model: NumericModel, leg: Leg, weight: Array, expected: Array, sd: Array, has_drug: Array
) -> _Update:
    """The update of beliefs that have these weights, and predict this mean and SD of the level."""
    reading = stabilise(model, leg.level)
    used = jnp.isfinite(reading) & has_likelihood(
        model, Predicted(has_drug.astype(float)), leg.level
    )
    innovation = (reading - expected) / sd
    shift = jnp.clip(innovation, -OUTLIER, OUTLIER)
    shift, share, density = _given_level(leg.cens, shift, innovation, sd)
    changed, mistyped = unexplained(model, leg.level, expected)
    correct, mistyped = weight * (density + changed), (weight * mistyped).at[1].multiply(REPEATED)
    evidence = total(correct + mistyped)
    if_used = correct / evidence, mistyped / evidence, shift / sd, share / sd**2
    return _Update._make([*_select(used, if_used, (weight, 0.0, 0.0, 0.0)), used])


def _given_level(cens: Array | None, shift: Array, innovation: Array, sd: Array) -> Any:
    """The mean of the innovation, the share of its variance that is lost, and the likelihood."""
    measured = shift, 1.0, norm.pdf(innovation) / sd
    if cens is None:
        return measured
    return _select(cens == 0, measured, (*truncated(shift, cens), norm.cdf(cens * innovation)))


def _updated(joint: Gaussian, update: _Update) -> Mixture:
    """The beliefs that this level is correct and that it is mistyped, whatever came before."""
    correct = Mixture(condition_on_last(joint, update.pull, update.shrink), update.correct)
    mistyped = Mixture(joint, update.mistyped)
    weight = jnp.stack([total(update.correct), total(update.mistyped)])
    return Mixture(pair(merged(correct), merged(mistyped)), weight)


def _readings(
    model: NumericModel,
    settings: FilterSettings,
    leg: Leg,
    before: Gaussian,
    after: Mixture,
    used: Array,
) -> Readings:
    expected, at = before.mean[READING], LOG_CLEARANCE
    sd = jnp.sqrt(before.covariance[READING, READING] + settings.error_scale**2)
    measured = used if leg.cens is None else used & (leg.cens == 0)
    innovation = jnp.where(measured, (stabilise(model, leg.level) - expected) / sd, jnp.nan)
    mean, covariance = merged(after)
    clearance = mean[at], jnp.sqrt(jnp.maximum(covariance[at, at], 0.0))
    mistyped = jnp.where(used, after.weight[1], jnp.nan)
    return Readings(*clearance, expected, sd, innovation, mistyped, used)


def _select(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)
