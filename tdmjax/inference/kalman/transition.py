"""How the filter's state moves from one sample to the next.

ln CL(t) = ln CL_model(t, eta) + d(t), where the *deviation* is

    d(t) = prior_shift + link(marker(t) / first marker) + x(t),
    dx = (trend - mean_reversion x) dt + sqrt(process_variance) dW,

with t in days since the first dose and x(0) = 0. After a gap of unknown length, t starts again and
x is drawn anew, with mean 0 and `gap_variance`. A *leg* is the time from one sample to the next.

The state is the vector (etas, deviation of ln CL, ln of each amount). A leg's *inputs* are the
state at its start and the shocks of that deviation.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tdmjax.inference.kalman.observation import expected_reading
from tdmjax.pk.case import Amounts, Case, Parameters, Samples, Steps
from tdmjax.pk.events import by_compartment
from tdmjax.pk.kinetics import FOREVER, TIE_HOURS
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import individual_parameters, walk, walk_between
from tdmjax.pk.small_algebra import fusion_barrier

SHOCKS = 2
"""How many standard normal variables decide the drift over one leg."""

# One normal variable stands for the random drift between a leg's ends, as if all of it were in
# step. Drug averages over it, which leaves a share of that variance: 0.54 where the half-life is
# far longer than the leg, and 0.64 where it is far shorter.
_BRIDGE_SHARE = 0.6
# A marker's small changes are mostly noise, and a large rise means injury, so one slope cannot
# serve both. Creatinine at 1.5 times its first value is the usual definition of kidney injury.
_STEP_BEGINS, _STEP_ENDS = math.log(1.2), math.log(1.5)
_SLOWEST_REVERSION = 1e-6
_INSTANT = 1e-12  # days
TRACE = 1e-9
"""Added to amounts, in mg, so that an empty compartment has a logarithm."""
CENTRAL, LOG_CLEARANCE, READING = 1, -2, -1
"""Positions among the outputs of `transition`. The reading is last, for `condition_on_last`."""


class FilterSettings(NamedTuple):
    """The filter's settings. The defaults leave the population model as it is.

    Attributes
    ----------
    process_variance, trend, mean_reversion : of x, each per day.
    prior_shift, volume_shift : added to ln CL and to ln V.
    prior_scale, error_scale : multiply the SDs of the etas, and of the residual error.
    marker_link : the slope on ln marker, beyond any that the model's own formula has.
    marker_step : what a clear rise of the marker adds to ln CL, beyond that slope.
    gap_variance : of x after a gap of unknown length.
    """

    process_variance: Array | float = 0.0
    trend: Array | float = 0.0
    mean_reversion: Array | float = 0.0
    prior_shift: Array | float = 0.0
    volume_shift: Array | float = 0.0
    prior_scale: Array | float = 1.0
    error_scale: Array | float = 1.0
    marker_link: Array | float = 0.0
    marker_step: Array | float = 0.0
    gap_variance: Array | float = 0.0


class Moment(NamedTuple):
    """How far a course has come.

    Attributes
    ----------
    day : days since the first dose, or the first after the latest gap.
    gaps : how many gaps of unknown length have passed.
    first_marker : the marker's first value from the course's first dose on; NaN if none yet.
    occasion : the highest whose random effects have applied; None if the model has none.
    """

    day: Array
    gaps: Array
    first_marker: Array
    occasion: Array | None


def first_moment(samples: Samples) -> Moment:
    """That of a course's start."""
    zero = jnp.zeros_like(samples.time[0])
    occasion = None if samples.iov_occasion is None else jnp.zeros_like(samples.iov_occasion[0])
    return Moment(zero, zero, zero + jnp.nan, occasion)


def moments(steps: Steps, samples: Samples, start: Moment) -> Moment:
    """The moment of each sample. Records before the first dose start no clock."""

    def reached(moment: Moment, occasion: Array | None) -> Moment:
        return moment._replace(occasion=jax.tree.map(jnp.maximum, moment.occasion, occasion))

    def on_step(moment: Moment, step: Steps) -> Moment:
        waiting = jnp.isnan(moment.first_marker) | ((moment.day == 0) & (moment.gaps == 0))
        # A step of padding has the covariates of the case's last record.
        waiting &= (step.span > 0) | (step.bolus > 0) | (step.rate > 0)
        first_marker = jnp.where(waiting, _marker(step), moment.first_marker)
        day, gaps = pass_time(moment.day, step)[0], moment.gaps + is_gap(step)
        return reached(Moment(day, gaps, first_marker, moment.occasion), step.iov_occasion)

    def on_sample(moment: Moment, occasion: Array | None) -> tuple[Moment, Moment]:
        return (reached(moment, occasion),) * 2

    return walk(start, steps, samples.stop, samples.iov_occasion, on_step, on_sample)[1]


def pass_time(day: Array, step: Steps) -> tuple[Array, Array]:
    """The day at the end of a step, and at its middle. It stays 0 until a dose is given."""
    timeless = (step.span == FOREVER) | (False if step.steady is None else step.steady)
    day = jnp.where(is_gap(step), 0.0, day)
    # Even a dose whose step takes no time must start the clock.
    day = jnp.maximum(day, _INSTANT * ((step.bolus > 0) | (step.rate > 0)))
    days = jnp.where(timeless | (day == 0), 0.0, step.span / 24)
    end = day + jnp.where(step.superposed, 0.0, days)
    return end, end - days / 2


def is_gap(step: Steps) -> Array | bool:
    """Whether the step hides a gap of unknown length."""
    return False if step.unknown_gap is None else step.unknown_gap


def known_deviation(settings: FilterSettings, at: Steps | Samples, first_marker: Array) -> Array:
    """The part of the deviation that is not random."""
    change = fusion_barrier(jnp.log(fusion_barrier(_marker(at) / first_marker)))
    change = jnp.where(jnp.isnan(change), 0.0, change)
    risen = jnp.clip((change - _STEP_BEGINS) * (1 / (_STEP_ENDS - _STEP_BEGINS)), 0.0, 1.0)
    return settings.prior_shift + settings.marker_link * change + settings.marker_step * risen


def _marker(at: Steps | Samples) -> Array:
    (value,) = at.covariates.values()
    return jnp.where(value > 0, value, jnp.nan)


def drift_path(
    settings: FilterSettings, start: Array, shocks: Array, length: Array, days: Array
) -> Array:
    """x at `days` into a leg of `length` days, from its `start` and two standard normal `shocks`.

    The first shock decides where the leg ends, and the path is its mean given that end. The
    second adds the bridge, which vanishes at both ends. So the variance that x gains depends on
    the time elapsed alone, however many records there are.
    """
    rate = jnp.maximum(settings.mean_reversion, _SLOWEST_REVERSION)
    days = fusion_barrier(jnp.clip(days, 0.0, length))
    kept, still_kept = jnp.exp(-rate * days), jnp.exp(-rate * (length - days))
    so_far, to_come, whole = (1 - share**2 for share in (kept, still_kept, kept * still_kept))
    unit = settings.process_variance / (2 * rate * jnp.maximum(whole, 1e-30))
    bridge = jnp.sqrt(jnp.maximum(_BRIDGE_SHARE * unit * so_far * to_come, 0.0))
    mean = kept * start + settings.trend * (1 - kept) / rate
    ramp, bridge = fusion_barrier((jnp.sqrt(unit) * so_far * still_kept, bridge))
    return mean + ramp * shocks[0] + bridge * shocks[1]


class Leg(NamedTuple):
    """The steps from `begin` to a sample, and the level there, which is NaN if it is not used.

    Attributes
    ----------
    after_gap : whether it holds a gap of unknown length. Its days then count from that gap.
    occasion_before : the `Moment.occasion` at its start.
    known_before, known_after : the deviation's known part at the two ends.
    """

    begin: Int[Array, "*leg"]
    after_gap: Bool[Array, "..."]
    first_day: Array
    occasion_before: Array | None
    end: Moment
    known_before: Array
    known_after: Array
    sample: Samples
    level: Array
    cens: Array | None


def legs_of(case: Case, settings: FilterSettings, start: Moment, known_at_start: Array) -> Leg:
    """A leg for each level, and then for each target, which is a level that was not measured."""

    def before(ends: Array, first: Array | float) -> Array:
        return jnp.roll(ends, 1, axis=0).at[0].set(first)

    levels, unseen = case.levels, jnp.full_like(case.targets.time, jnp.nan)
    samples = jax.tree.map(lambda *parts: jnp.concatenate(parts), levels.samples, case.targets)
    ends = moments(case.steps, samples, start)
    known = known_deviation(settings, samples, ends.first_marker)
    after_gap = ends.gaps > before(ends.gaps, start.gaps)
    return Leg(
        before(samples.stop, 0),
        after_gap,
        jnp.where(after_gap, 0.0, before(ends.day, start.day)),
        jax.tree.map(before, ends.occasion, start.occasion),
        ends,
        before(known, known_at_start),
        known,
        samples,
        jnp.concatenate([jnp.where(levels.used, levels.value, jnp.nan), unseen]),
        None if levels.cens is None else jnp.concatenate([levels.cens, jnp.zeros_like(unseen)]),
    )


def transition(
    model: NumericModel,
    steps: Steps,
    settings: FilterSettings,
    leg: Leg,
    eta_before: Array,
    inputs: Array,
) -> Float[Array, "output ..."]:
    """At the leg's end: the deviation, ln of each amount, ln CL, and the stabilised level.

    `eta_before` is where the leg before was linearised.
    """
    eta, deviation, amounts = split_state(model, inputs[:-SHOCKS])
    multipliers, length = jnp.exp(eta), leg.end.day - leg.first_day
    path = partial(drift_path, settings, deviation - leg.known_before, inputs[-SHOCKS:], length)
    deviation = leg.known_after + path(length)
    parameters = drifted_parameters(model, settings, multipliers, deviation, leg.sample)

    def on_step(state: tuple[Amounts, Array], step: Steps) -> tuple[Amounts, Array]:
        day, middle = pass_time(state[1], step)
        now = known_deviation(settings, step, leg.end.first_marker) + path(middle - leg.first_day)
        own = drifted_parameters(model, settings, multipliers, now, step)
        if not random_lags(model):
            return model.kinetics.advance(state[0], step, own), day
        before = individual_parameters(model, jnp.exp(eta_before), step)
        hours = 24 * (2 * middle - day - leg.first_day)
        return _advance_with_new_lag(model, state[0], step, own, before, hours), day

    amounts, _ = walk_between((amounts, leg.first_day), steps, leg.begin, leg.sample.stop, on_step)
    level = model.kinetics.observe(jax.tree.map(lambda x: x + TRACE, amounts), parameters)
    expected = expected_reading(model, level, settings.error_scale)
    return jnp.stack([deviation, *log_amounts(amounts), jnp.log(parameters["CL"]), expected])


def count_outputs(model: NumericModel) -> int:
    """How many values `transition` returns."""
    return len(jax.tree.leaves(model.kinetics.init(()))) + 3


def random_lags(model: NumericModel) -> list[str]:
    """The names of the lags that depend on an eta."""
    return [name for name in model.structure.of_doses("ALAG") if name in model.structure.random]


def _advance_with_new_lag(
    model: NumericModel,
    amounts: Amounts,
    step: Steps,
    parameters: Parameters,
    before: Parameters,
    hours: Array,
) -> Amounts:
    """`advance` for a step that starts `hours` into the leg, whose dose must arrive exactly once.

    The amounts at the leg's start hold that dose or lack it, by its lag `before`. If they hold
    it, the lag may not grow past that start. If they lack it, the leg's first step gives it from
    its own record on, since the lag may have shrunk.
    """
    waited = step.since - hours
    earlier = (waited > TIE_HOURS) & (True if step.steady is None else ~step.steady)
    held = earlier & (
        by_compartment(before, "ALAG", step.compartment, 0.0, jnp) <= waited + TIE_HOURS
    )
    lags = {
        name: jnp.where(held, jnp.minimum(parameters[name], waited), parameters[name])
        for name in model.structure.of_doses("ALAG")
    }
    lacking = earlier & ~held & (hours < TIE_HOURS) & (step.span > 0)
    always = jnp.ones_like(lacking)
    whole = step._replace(
        since=0 * step.since,
        span=step.since + step.span,
        opens=always,
        superposed=always,
        steady=None,
    )
    for part, dosed in ((step, ~lacking), (whole, lacking)):
        own = part._replace(bolus=part.bolus * dosed, rate=part.rate * dosed)
        amounts = model.kinetics.advance(amounts, own, {**parameters, **lags})
    return amounts


def split_state(model: NumericModel, state: Array) -> tuple[Array, Array, Amounts]:
    """The etas, the deviation of ln CL, and the amounts in mg."""
    n_etas, layout = len(model.cholesky), jax.tree.structure(model.kinetics.init(()))
    amounts = jnp.maximum(jnp.exp(state[n_etas + 1 :]) - TRACE, 0.0)
    return state[:n_etas], state[n_etas], jax.tree.unflatten(layout, list(amounts))


def log_amounts(amounts: Amounts) -> list[Array]:
    return [jnp.log(jnp.maximum(amount, 0.0) + TRACE) for amount in jax.tree.leaves(amounts)]


def drifted_parameters(
    model: NumericModel, settings: FilterSettings, multipliers: Array, deviation: Array, at: Any
) -> Parameters:
    """The PK parameters at a step or a sample, with the filter's departures from the model."""
    factors = {"CL": jnp.exp(deviation), "V": jnp.exp(settings.volume_shift)}
    return individual_parameters(model, multipliers, at, factors)
