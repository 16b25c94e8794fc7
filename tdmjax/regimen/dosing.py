"""A dose repeated at a fixed interval, as steps of the simulator."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from tdmjax.pk.case import Amounts, Parameters, Steps
from tdmjax.pk.events import by_compartment
from tdmjax.pk.kinetics import TIE_HOURS
from tdmjax.pk.linear.solution import advance

# This many halvings place a peak within a second in a day's interval.
_HALVINGS = 16


class Schedule(NamedTuple):
    """Hours between doses, and hours that each runs: 0 for a bolus, and at most the interval.

    `to_depot` is None for a model without a depot.
    """

    interval: Any
    infusion: Any
    to_depot: Any = None


def after_dose(
    amounts: Amounts,
    parameters: Parameters,
    schedule: Schedule,
    hours: ArrayLike,
    dose: ArrayLike = 1.0,
    previous: ArrayLike = 1.0,
    steady: bool = False,
) -> Amounts:
    """The amounts `hours` after `dose` mg, from those just before it.

    With a lag, some of the `previous` dose (mg) may be yet to arrive.
    """
    given = [dose, previous] if _lags(parameters) else [dose]
    parameters = _with_lag_held(parameters, schedule)
    for doses_ago, size in enumerate(given):
        step = _step(parameters, schedule, size, doses_ago, hours, steady)
        amounts = advance(amounts, step, parameters)
    return amounts


def steady_state(empty: Amounts, parameters: Parameters, schedule: Schedule) -> Amounts:
    """The amounts just before a dose of 1 mg that has been repeated for ever."""
    return after_dose(empty, parameters, schedule, schedule.interval, steady=True)


def peak_time(steady: Amounts, parameters: Parameters, schedule: Schedule) -> Array:
    """Hours from a dose to the highest concentration at steady state.

    That is when the infusion ends or, through a depot, when the curve next stops rising.
    """
    lag = _lag(parameters, schedule) + jnp.zeros_like(steady.body[0])
    if schedule.to_depot is None:
        return lag + schedule.infusion

    def central(hours: Array) -> Array:
        return after_dose(steady, parameters, schedule, hours).body[0]

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        rising = jax.jvp(central, (middle,), (jnp.ones_like(middle),))[1] > 0
        return jnp.where(rising, middle, low), jnp.where(rising, high, middle)

    low, high = lax.fori_loop(
        0, _HALVINGS, halve, (lag + schedule.infusion, lag + schedule.interval)
    )
    return jnp.where(schedule.to_depot, (low + high) / 2, lag + schedule.infusion)


def area(
    before: Amounts,
    after: Amounts,
    parameters: Parameters,
    schedule: Schedule,
    hours: ArrayLike,
    dose: ArrayLike,
    previous: ArrayLike,
) -> Array:
    """The AUC (mg h/L) over the hours of `after_dose`: the drug eliminated, divided by CL."""
    lag, interval = _lag(parameters, schedule), schedule.interval

    def arrived(since: Any) -> Array:
        running = (since - lag) / jnp.where(schedule.infusion > 0, schedule.infusion, 1.0)
        return jnp.where(schedule.infusion > 0, jnp.clip(running, 0, 1), lag <= since + TIE_HOURS)

    given = dose * arrived(hours) + previous * (arrived(interval + hours) - arrived(interval))
    kept = sum(jax.tree.leaves(after)) - sum(jax.tree.leaves(before))
    return (given * _bioavailability(parameters, schedule) - kept) / parameters["CL"]


def steady_auc24(parameters: Parameters, schedule: Schedule) -> Array:
    """F x the daily dose / CL, for doses of 1 mg."""
    return _bioavailability(parameters, schedule) * 24 / (schedule.interval * parameters["CL"])


def _step(
    parameters: Parameters, schedule: Schedule, dose: Any, doses_ago: int, hours: Any, steady: bool
) -> Steps:
    infused = schedule.infusion > 0
    fields: dict[str, Any] = {
        "span": hours,
        "since": doses_ago * schedule.interval,
        "bolus": jnp.where(infused, 0.0, dose),
        "rate": dose / jnp.where(infused, schedule.infusion, jnp.inf),
        "duration": schedule.infusion,
        "superposed": doses_ago > 0,
        "steady": steady or None,
        "compartment": _compartment(schedule),
        "fixed_rate": False if parameters.keys() & {"F1", "F2"} else None,
        "opens": doses_ago == 0 if _lags(parameters) else None,
    }
    return Steps((), {}, **fields)


def _compartment(schedule: Schedule) -> Array | None:
    return None if schedule.to_depot is None else jnp.where(schedule.to_depot, 1, 2)


def _bioavailability(parameters: Parameters, schedule: Schedule) -> Array:
    return by_compartment(parameters, "F", _compartment(schedule), 1.0, jnp)


def _lag(parameters: Parameters, schedule: Schedule) -> Array:
    return by_compartment(
        _with_lag_held(parameters, schedule), "ALAG", _compartment(schedule), 0.0, jnp
    )


def _lags(parameters: Parameters) -> set[str]:
    return parameters.keys() & {"ALAG1", "ALAG2"}


def _with_lag_held(parameters: Parameters, schedule: Schedule) -> Parameters:
    """To one interval, so that no more than two doses are ever on their way."""
    held = {name: jnp.minimum(parameters[name], schedule.interval) for name in _lags(parameters)}
    return {**parameters, **held}
