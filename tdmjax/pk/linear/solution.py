"""Closed-form amounts in one to three compartments, with or without a depot, over one step.

The linear system falls apart into *modes*: weighted sums y of the amounts, each of which follows
the one-compartment equation dy/dt = input - rate y. So one formula serves every structure.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike
from numpy.polynomial.chebyshev import cheb2poly, chebfit, chebpts1

from tdmjax.model.structure import PERIPHERALS
from tdmjax.pk.case import Amounts, Parameters, Steps
from tdmjax.pk.doses import arrival, available, falls_within
from tdmjax.pk.small_algebra import fusion_barrier, reciprocal

# cos(arccos(x) / 3) is smooth in u = sqrt(2 + 2 x) - 1, and this polynomial is within 4e-15 of it.
_NODES = chebpts1(18)
_TRISECTION = cheb2poly(chebfit(_NODES, np.cos(2 / 3 * np.arccos((_NODES + 1) / 2)), 17))[::-1]


class Modes(NamedTuple):
    """The amounts in the body as modes, and that in the depot."""

    values: tuple[Array, ...]
    depot: Array | None


class Disposition(NamedTuple):
    """Rate constants (1/h): of each mode, to and from each peripheral, and of absorption."""

    rates: tuple[Array, ...]
    transfers: tuple[tuple[Array, Array], ...]
    absorption: Array | None


def no_drug(compartments: int, oral: bool, shape: tuple[int, ...]) -> Amounts:
    none = jnp.zeros(shape)
    return Amounts((none,) * compartments, none if oral else None)


def disposition(parameters: Parameters) -> Disposition:
    per_volume = reciprocal(parameters["V"])
    transfers = [
        (parameters[flow] * per_volume, parameters[flow] * reciprocal(parameters[size]))
        for flow, size in PERIPHERALS
        if flow in parameters
    ]
    if len(transfers) == 2:
        transfers[1] = (transfers[1][0], _apart_from(transfers[1][1], transfers[0][1]))
    solve = (_one_rate, _two_rates, _three_rates)[len(transfers)]
    rates = solve(parameters["CL"] * per_volume, *transfers)
    return Disposition(rates, tuple(transfers), parameters.get("KA"))


def _apart_from(rate: Array, other: Array) -> Array:
    """Two peripherals that return drug at the same rate have a mode with no central part."""
    return jnp.where(jnp.abs(rate - other) < 1e-7 * other, rate * (1 + 3e-7), rate)


def _one_rate(k10: Array) -> tuple[Array, ...]:
    return (k10,)


def _two_rates(k10: Array, transfer: tuple[Array, Array]) -> tuple[Array, ...]:
    k12, k21 = transfer
    fast = (k10 + k12 + k21 + jnp.sqrt((k10 + k12 - k21) ** 2 + 4 * k12 * k21)) / 2
    # The slow rate comes from the product of the roots, which does not cancel.
    return fast, k10 * k21 * reciprocal(fast)


def _three_rates(
    k10: Array, second: tuple[Array, Array], third: tuple[Array, Array]
) -> tuple[Array, ...]:
    """Roots of x^3 - a x^2 + b x - c: the largest by Viete's cosine, the others by deflation."""
    (k12, k21), (k13, k31) = second, third
    a = k10 + k12 + k13 + k21 + k31
    b = k10 * (k21 + k31) + k21 * k31 + k12 * k31 + k13 * k21
    c = k10 * k21 * k31
    radius = jnp.sqrt(a**2 - 3 * b) / 3
    cosine = (a**3 / 27 - a * b / 6 + c / 2) / radius**3
    fast = a / 3 + 2 * radius * _trisected(jnp.clip(cosine, -1 + 1e-15, 1))
    product = c / fast
    half_sum = (b - product) / (2 * fast)
    middle = half_sum + jnp.sqrt(half_sum**2 - product)
    return fast, middle, product / middle


@jax.custom_jvp
def _trisected(cosine: Array) -> Array:
    """cos(arccos(x) / 3), by a polynomial, since XLA computes those two one number at a time."""
    u = jnp.sqrt(2 + 2 * cosine) - 1
    return fusion_barrier(reduce(lambda value, term: value * u + term, _TRISECTION, 0 * u))


_trisected.defjvps(lambda tangent, result, _: tangent * reciprocal(12 * result**2 - 3))


def to_modes(system: Disposition, amounts: Amounts) -> Modes:
    """y = A1 + sum_j A_j kj1 / (kj1 - rate): the left eigenvectors."""
    central, *peripherals = amounts.body
    pairs = list(zip(peripherals, system.transfers, strict=True))
    values = (
        sum((amount * back * reciprocal(back - rate) for amount, (_, back) in pairs), central)
        for rate in system.rates
    )
    return Modes(tuple(values), amounts.depot)


def to_amounts(system: Disposition, modes: Modes) -> Amounts:
    """The inverse of `to_modes`, by the right eigenvectors (1, k1j / (kj1 - rate))."""
    shares = []
    for rate, value in zip(system.rates, modes.values, strict=True):
        gaps = [(out, back, reciprocal(back - rate)) for out, back in system.transfers]
        central = value * reciprocal(1.0 + sum(out * back * gap**2 for out, back, gap in gaps))
        shares.append([central, *(central * out * gap for out, _, gap in gaps)])
    return Amounts(
        tuple(sum(rest, first) for first, *rest in zip(*shares, strict=True)), modes.depot
    )


def add_bolus(modes: Modes, central: ArrayLike, depot: ArrayLike) -> Modes:
    return Modes(
        tuple(value + central for value in modes.values),
        None if modes.depot is None else modes.depot + depot,
    )


def evolve(
    system: Disposition, modes: Modes, hours: Array, central: ArrayLike = 0, depot: ArrayLike = 0
) -> Modes:
    """The state after `hours` of infusion at these rates (mg/h) into the two compartments.

    y(t) = R / k + (y(0) - R / k) exp(-k t), plus what the depot's excess over its own plateau
    releases. A zero duration changes nothing.
    """
    values = [
        _approach(value, central + depot, rate, hours)
        for value, rate in zip(modes.values, system.rates, strict=True)
    ]
    if modes.depot is None or system.absorption is None:
        return Modes(tuple(values), None)
    release = system.absorption * modes.depot - depot
    absorbed = (release * _convolution(rate, system.absorption, hours) for rate in system.rates)
    return Modes(
        tuple(value + more for value, more in zip(values, absorbed, strict=True)),
        _approach(modes.depot, depot, system.absorption, hours),
    )


def repeat_for_ever(system: Disposition, once: Modes, interval: Array) -> Modes:
    """The steady state of an input that leaves `once` after one `interval`: a geometric series."""
    values, depot = once
    if depot is not None and system.absorption is not None:
        depot = depot / -jnp.expm1(-system.absorption * interval)
        carried = evolve(system, Modes(tuple(0 * value for value in values), depot), interval)
        values = tuple(new + old for new, old in zip(values, carried.values, strict=True))
    lost = (-jnp.expm1(-rate * interval) for rate in system.rates)
    return Modes(tuple(value / share for value, share in zip(values, lost, strict=True)), depot)


def _approach(value: Array, inflow: ArrayLike, rate: Array, hours: Array) -> Array:
    remaining = jnp.exp(-rate * hours)
    if isinstance(inflow, int):  # a literal 0: XLA may not drop 0 / rate, which could be NaN
        return value * remaining
    return value * remaining + inflow * reciprocal(rate) * (1 - remaining)


def _convolution(rate: Array, absorption: Array, hours: Array) -> Array:
    """(exp(-k t) - exp(-ka t)) / (ka - k), by its series where the two rates nearly meet."""
    remaining = jnp.exp(-rate * hours)
    gap = (absorption - rate) * hours
    near = jnp.abs(gap) < 1e-3
    small = jnp.where(near, gap, 0.0)
    series = hours * remaining * (1 - small / 2 * (1 - small / 3 * (1 - small / 4)))
    exact = (remaining - jnp.exp(-absorption * hours)) / jnp.where(near, 1.0, absorption - rate)
    return jnp.where(near, series, exact)


def advance(amounts: Amounts, step: Steps, parameters: Parameters) -> Amounts:
    """One step, and then each of its overlapping doses."""
    amounts = _advance(amounts, step, parameters)
    for other, own in zip(step.overlapping, parameters.get("overlapping", ()), strict=True):
        amounts = _advance(amounts, other, {**parameters, **own})
    return amounts


def _advance(amounts: Amounts, step: Steps, parameters: Parameters) -> Amounts:
    """One dose: wait for the lag, give the dose, then let the rest of its time elapse."""
    system = disposition(parameters)
    moving = jax.tree.map(lambda amount: jnp.where(step.superposed, 0.0, amount), amounts)
    modes = _give_dose(system, to_modes(system, moving), step, parameters)
    if (steady := step.steady) is not None:
        repeated = repeat_for_ever(system, modes, jnp.where(steady, step.span, 1.0))
        modes = jax.tree.map(lambda a, b: jnp.where(steady, a, b), repeated, modes)
    return jax.tree.map(
        lambda new, held: jnp.where(step.superposed, new + held, new),
        to_amounts(system, modes),
        amounts,
    )


def _give_dose(system: Disposition, modes: Modes, step: Steps, parameters: Parameters) -> Modes:
    (bolus, rate, duration), (start, arrives) = (
        available(step, parameters),
        arrival(step, parameters),
    )
    left, span = duration - step.since, step.span
    if step.opens is not None:
        wait = _clip_moving(start, span, arrives)
        modes = evolve(system, modes, wait)
        bolus, left, span = jnp.where(arrives, bolus, 0.0), start + duration - wait, span - wait
    if step.opens is None and step.fixed_rate is None:
        running = _clip(left, span)
    else:
        running = _clip_moving(left, span, falls_within(left, span, arrives))
    modes = add_bolus(modes, *_routed(bolus, step))
    modes = evolve(system, modes, running, *_routed(rate, step))
    return evolve(system, modes, span - running)


def _routed(dose: Array, step: Steps) -> tuple[Array, Array | int]:
    """What goes to the central compartment, and what to the depot."""
    if step.compartment is None:
        return dose, 0
    return jnp.where(step.compartment == 1, 0.0, dose), jnp.where(step.compartment == 1, dose, 0.0)


def _clip(hours: Array, span: Array) -> Array:
    return jnp.where(hours > 0, jnp.where(hours < span, hours, span), 0.0)


def _clip_moving(hours: Array, span: Array, within: Array) -> Array:
    """`_clip` of an instant that an eta moves. The step that it is `within` has its derivative.

    On the border of two steps, plain clipping would lose the derivative in both.
    """
    moving = jnp.where(within, hours, jnp.where(hours > span, span, 0.0))
    return moving + jax.lax.stop_gradient(_clip(hours, span) - moving)
