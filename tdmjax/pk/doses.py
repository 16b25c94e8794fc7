"""What a step's dose comes to for one patient, whichever way the amounts are then solved."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from tdmjax.pk.case import Parameters, Steps
from tdmjax.pk.events import by_compartment
from tdmjax.pk.kinetics import TIE_HOURS
from tdmjax.vocabulary import MODELLED_DURATION, MODELLED_RATE


class Input(NamedTuple):
    """mg at once, or mg/h for so many hours."""

    bolus: Array
    rate: Array
    duration: Array


def available(step: Steps, parameters: Parameters) -> Input:
    """After bioavailability. As in NONMEM, a rate that is given or modelled is kept."""
    if step.fixed_rate is None:
        return Input(step.bolus, step.rate, step.duration)
    share = by_compartment(parameters, "F", step.compartment, 1.0, jnp)
    bolus = step.bolus * share
    rate = jnp.where(step.fixed_rate, step.rate, step.rate * share)
    duration = jnp.where(step.fixed_rate, step.duration * share, step.duration)
    if step.modelled is None:
        return Input(bolus, rate, duration)
    own_rate, hours = (by_compartment(parameters, x, step.compartment, 0.0, jnp) for x in "RD")
    hours = jnp.where(step.modelled == MODELLED_DURATION, hours, 0.0)
    hours = jnp.where((step.modelled == MODELLED_RATE) & (own_rate > 0), bolus / own_rate, hours)
    gradual = hours > 10 * TIE_HOURS
    return Input(
        jnp.where(gradual, 0.0, bolus),
        jnp.where(gradual, bolus / hours, rate),
        jnp.where(gradual, hours, duration),
    )


def arrival(step: Steps, parameters: Parameters) -> tuple[Array, Array]:
    """The hours from the step's start to its dose's arrival, and whether that is in this step."""
    if step.opens is None:
        return -step.since, step.since == 0
    start = by_compartment(parameters, "ALAG", step.compartment, 0.0, jnp) - step.since
    return start, falls_within(start, step.span, step.opens)


def falls_within(hours: Array, span: Array, first: Array) -> Array:
    """Whether an instant belongs to this step. One on the border of two belongs to the earlier."""
    return (first | (hours > TIE_HOURS)) & (hours <= span + TIE_HOURS)
