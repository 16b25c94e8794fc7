"""Amounts under differential equations over one step, with each case at its own step size.

The solver lands on every instant at which a dose arrives or ends, or the equations switch. Those
instants keep their derivatives in the etas, and the sizes of the other steps have none.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from tdmjax.model.structure import Equations
from tdmjax.pk import doses
from tdmjax.pk.case import Amounts, Parameters, Steps
from tdmjax.pk.kinetics import FOREVER, TIE_HOURS, OdeKinetics, evaluate
from tdmjax.pk.ode.rosenbrock import ORDER, Sparse, Vector, attempt
from tdmjax.pk.ode.steady_state import repeated
from tdmjax.pk.small_algebra import fusion_barrier

MOST_ATTEMPTS = 2_000
"""Between two events. Past that the amounts are NaN."""

# An amount is held to the tolerance down to this share of its highest since the last event.
_MEASURED_DOWN_TO, _OTHERS_DOWN_TO = 1e-4, 0.3
# An amount that starts from nothing has no relative error, and is judged against the dose.
_SHARE_OF_DOSE, _TRACE = 1e-7, 1e-15
# Hours. Equations that read the time may hold a short pulse, which a long step would pass over.
_FIRST_STEP, _FIRST_STEP_IN_TIME = 0.5, 0.02


class _Dose(NamedTuple):
    """Its start and end are in hours from the start of the step.

    The amount `written` is before bioavailability, which is 0 where formulas give the dose.
    """

    start: Array
    end: Array
    arrives: Array
    bolus: Array
    rate: Array
    compartment: Array | None
    written: Array


class _Progress(NamedTuple):
    """`waiting` says for each dose whether its bolus is yet to be given."""

    t: Array
    h: Array
    y: Vector
    highest: Vector
    waiting: Sequence[Array]


def advance(
    kinetics: OdeKinetics, amounts: Amounts, step: Steps, parameters: Parameters
) -> Amounts:
    """One step. A steady state is added to what is there, as NONMEM does for any model."""
    held, equations = list(amounts.body), kinetics.equations
    initial = [0.0] * len(held)
    if equations.initial:
        initial = evaluate(equations.initial, parameters, {}, jnp)
    resets = step.span == FOREVER
    solve = partial(_integrate, kinetics, parameters, _doses(step, parameters))
    if step.steady is None:
        new = solve(held, jnp.where(resets, 0.0, step.span))
    else:
        start = [jnp.where(step.steady, a, b) for a, b in zip(initial, held, strict=True)]
        span, moving = jnp.where(resets, 0.0, step.span), {"midpoint": parameters["time"]}

        def jacobian(y: Vector) -> Sparse:
            own = moving | dict(zip(kinetics.numbers, y, strict=True))
            entries = evaluate(equations.jacobian, parameters, own, jnp)
            return dict(zip(equations.pattern, entries, strict=True))

        new = repeated(solve, jacobian, start, span, step.steady, kinetics.tolerance)
        new = [
            jnp.where(step.steady, a + b - c, a) for a, b, c in zip(new, held, initial, strict=True)
        ]
    return Amounts(tuple(jnp.where(resets, a, b) for a, b in zip(initial, new, strict=True)), None)


def _doses(step: Steps, parameters: Parameters) -> list[_Dose]:
    def dose(step: Steps, own: Parameters) -> _Dose:
        (start, arrives), given = doses.arrival(step, own), doses.available(step, own)
        written = step.bolus + step.rate * jnp.minimum(step.duration, step.span)
        return _Dose(start, start + given.duration, arrives, *given[:2], step.compartment, written)

    others = zip(step.overlapping, parameters.get("overlapping", ()), strict=True)
    return fusion_barrier([dose(step, parameters), *(dose(*pair) for pair in others)])


def _integrate(
    kinetics: OdeKinetics,
    parameters: Parameters,
    given: list[_Dose],
    y: Vector,
    span: Array,
    wanted: Any = True,
) -> Vector:
    """The amounts after `span` hours, in the cases in which that is `wanted`."""
    span = jnp.where(wanted, span, 0.0)
    equations, began = kinetics.equations, parameters["time"]
    switches = [x - began for x in evaluate(equations.switches, parameters, {}, jnp)]
    instants = [*switches, *(instant for dose in given for instant in (dose.start, dose.end))]
    sizes = [dose.written for dose in given]
    sizes += [
        jnp.abs(y[kinetics.numbers.index(x)]) for x in {kinetics.numbers[0], kinetics.dosed[0]}
    ]
    floor = fusion_barrier(lax.stop_gradient(_SHARE_OF_DOSE * sum(sizes) + _TRACE))

    def one_attempt(counted: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
        count, (t, h, y, highest, waiting) = counted
        now = t + TIE_HOURS
        due = [is_waiting & (x.start <= now) for x, is_waiting in zip(given, waiting, strict=True)]
        y = _added(
            kinetics,
            y,
            given,
            [jnp.where(x, dose.bolus, 0.0) for x, dose in zip(due, given, strict=True)],
        )
        flows = [jnp.where((x.start <= now) & (x.end > now), x.rate, 0.0) for x in given]
        until = reduce(
            lambda soonest, x: jnp.where((x > now) & (x < soonest - TIE_HOURS), x, soonest),
            instants,
            span,
        )
        running, lands = t < span, 1.1 * h >= until - t
        y, size = fusion_barrier((y, jnp.where(lands & running, until - t, h)))
        inflows = [
            x if isinstance(x, int) else fusion_barrier(x)
            for x in _added(kinetics, [0] * len(y), given, flows)
        ]

        def read(program: Any, hours: Array, amounts: Vector) -> Vector:
            # A branch is chosen at the midpoint, and may have no value at the very instant of its
            # switch, as ln(time since the dose) has none.
            margin = jnp.minimum(TIE_HOURS / 8, size / 4)
            inside = jnp.clip(hours, t + margin, t + size - margin)
            moving = {"time": began + inside, "midpoint": began + t + size / 2}
            return evaluate(
                program, parameters, moving | dict(zip(kinetics.numbers, amounts, strict=True)), jnp
            )

        def rates(hours: Array, amounts: Vector) -> Vector:
            return [
                a + b for a, b in zip(read(equations.rates, hours, amounts), inflows, strict=True)
            ]

        jacobian = dict(zip(equations.pattern, read(equations.jacobian, t, y), strict=True))
        new, errors = attempt(rates, jacobian, t, y, size)
        highest = lax.stop_gradient(
            [jnp.maximum(a, jnp.abs(b)) for a, b in zip(highest, y, strict=True)]
        )
        error = fusion_barrier(lax.stop_gradient(_error(kinetics, new, errors, highest, floor)))
        accepted = running & (error <= 1)
        following = _next_size(h, lax.stop_gradient(size), error)
        # No step is short enough where the equations have no value.
        failed = running & ~accepted & ((following < 1e-13) | (count >= MOST_ATTEMPTS))
        t = jnp.where(accepted, jnp.where(lands, until, t + size), jnp.where(failed, jnp.nan, t))
        y = [jnp.where(accepted, a, b) for a, b in zip(new, y, strict=True)]
        waiting = [a & ~b for a, b in zip(waiting, due, strict=True)]
        return count + 1, _Progress(t, following, y, highest, waiting)

    zero = jnp.zeros_like(y[0])
    first = _FIRST_STEP_IN_TIME if _reads_time(equations) else _FIRST_STEP
    unsound = lax.stop_gradient(0 * (sum(y) + sum(x.bolus + x.rate + x.end for x in given)))
    waiting = [jnp.broadcast_to(dose.arrives & wanted, zero.shape) for dose in given]
    start = _Progress(zero + unsound, zero + first, list(y), [zero] * len(y), waiting)
    _, end = lax.while_loop(lambda x: (x[1].t < span).any(), one_attempt, (jnp.int32(0), start))
    late = [jnp.where(x, dose.bolus, 0.0) for x, dose in zip(end.waiting, given, strict=True)]
    return [jnp.where(jnp.isnan(end.t), jnp.nan, x) for x in _added(kinetics, end.y, given, late)]


def _reads_time(equations: Equations) -> bool:
    return bool(equations.rates.inputs("time"))


def _added(kinetics: OdeKinetics, y: Vector, given: list[_Dose], sizes: Vector) -> Vector:
    """`y` with each dose's size added in its compartment."""

    def share(number: int, dose: _Dose, size: Array) -> Any:
        if dose.compartment is None:
            return size if number == 1 else 0
        return jnp.where(dose.compartment == number, size, 0.0) if number in kinetics.dosed else 0

    pairs = list(zip(given, sizes, strict=True))
    return [
        sum((share(number, *pair) for pair in pairs), value)
        for number, value in zip(kinetics.numbers, y, strict=True)
    ]


def _error(kinetics: OdeKinetics, y: Vector, errors: Vector, highest: Vector, floor: Any) -> Array:
    """The largest, as a multiple of what is allowed. It is infinite where an amount is NaN."""
    shares = [
        _MEASURED_DOWN_TO if x in kinetics.measured else _OTHERS_DOWN_TO for x in kinetics.numbers
    ]
    ratios = (
        jnp.abs(error) / (jnp.abs(value) + share * top + floor)
        for value, error, share, top in zip(y, errors, shares, highest, strict=True)
    )
    largest = reduce(jnp.maximum, ratios) * (1 / kinetics.tolerance)
    return jnp.where(jnp.isnan(largest), jnp.inf, largest)


def _next_size(wanted: Array, taken: Array, error: Array) -> Array:
    """A step that was cut short to land on an instant says little against the size `wanted`."""
    factor = jnp.clip(0.9 * jnp.exp(jnp.log(error + 1e-10) * (-1 / ORDER)), 0.1, 6.0)
    return jnp.where(
        (error <= 1) & (taken < wanted), jnp.maximum(wanted, taken * factor), taken * factor
    )
