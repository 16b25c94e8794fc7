"""Exposure where the levels of separate doses do not add up, so that each dose is simulated.

A regimen is cut into *segments*, at every dose and at the end of every day. A segment is cut again
where a dose arrives and where it ends. Each of those pieces is smooth, and is sampled at Chebyshev
points, from which its area and its highest level follow.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from tdmjax.model.structure import DOSE_PARAMETER
from tdmjax.pk.case import Amounts, Parameters, Steps
from tdmjax.pk.doses import arrival, available
from tdmjax.pk.events import by_compartment
from tdmjax.pk.kinetics import FOREVER
from tdmjax.regimen.dosing import Schedule
from tdmjax.regimen.exposure import Patients, after_wait
from tdmjax.settings.groups import MOST_DAYS
from tdmjax.vocabulary import MODELLED_DURATION, MODELLED_RATE, ROUNDING_HOURS

# Hours. A piece is sampled this far inside its ends, where a bolus may make the level jump.
_INSIDE = 1e-5
_POINTS, _FINE_POINTS = 17, 129


def _piece_rules() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shares of a piece's length, the weights that give its area, and a matrix that interpolates.

    The shares are the cubes of the points, because a level changes fastest just after a corner.
    """
    points = chebyshev.chebpts2(_POINTS)
    to_series = np.linalg.inv(chebyshev.chebvander(points, _POINTS - 1))
    areas = chebyshev.chebval(1.0, chebyshev.chebint(to_series, lbnd=-1)) / 2
    fine = chebyshev.chebvander(chebyshev.chebpts2(_FINE_POINTS), _POINTS - 1) @ to_series
    place = (points + 1) / 2
    return place**3, areas * 3 * place**2, fine


_SHARES, _AREAS, _INTERPOLATION = _piece_rules()


class Regimen(NamedTuple):
    """Each case's `dose` in mg, and the hours that it must `wait` for the first."""

    schedule: Schedule
    dose: Float[Array, " case"]
    wait: Float[Array, " case"]


class Segment(NamedTuple):
    """From `begin` to `end` hours after the dose that has so many `before` it.

    `length` is the hours of all the segments, over which a filter's clearance drifts.
    """

    before: Any
    begin: Any
    end: Any
    length: Any = 0.0


class Exposure(NamedTuple):
    """The amounts and the `trough` at a segment's end, and the `peak` and `area` within it."""

    amounts: Amounts
    peak: Array
    trough: Array
    area: Array


def horizons(
    patients: Patients, regimen: Regimen, days: int, call: Callable[..., Any]
) -> Iterator[Float[np.ndarray, "quantity node case"]]:
    """Peak, trough and AUC24 at steady state, and then on each day.

    A level that rises for ever is infinite at steady state.
    """
    interval = float(regimen.schedule.interval)
    settled = Segment(np.ceil(24 * MOST_DAYS / interval), 0.0, interval)
    steady = call(
        over_segment, patients, regimen, settled, call(steady_state, patients, regimen, settled)
    )
    quantities = np.array([steady.peak, steady.trough, steady.area * 24 / interval])
    yield np.where(
        np.isnan(quantities) & np.isfinite(patients.values).all(axis=0), np.inf, quantities
    )
    if not days:
        return
    doses = int(np.ceil(24 * days / interval - ROUNDING_HOURS))
    edges = np.union1d(np.round(interval * np.arange(doses + 1), 9), 24.0 * np.arange(days + 1))
    amounts, parts = call(first_amounts, patients, regimen, edges[-1]), []
    of_dose, of_day = (
        (edges[:-1] / hours + ROUNDING_HOURS).astype(int) for hours in (interval, 24)
    )
    for (begin, end), before in zip(pairwise(edges), of_dose.astype(float), strict=True):
        segment = Segment(before, begin - before * interval, end - before * interval, edges[-1])
        amounts, *own = call(over_segment, patients, regimen, segment, amounts)
        parts.append(own)
    peak, trough, area = np.swapaxes(parts, 0, 1)
    for day in range(days):
        last = of_dose == of_dose[of_day == day][-1]
        yield np.array([peak[last].max(axis=0), trough[last][-1], area[of_day == day].sum(axis=0)])


def first_amounts(patients: Patients, regimen: Regimen, length: Array) -> Amounts:
    drift = patients.source.drift(*patients[1:])
    return after_wait(patients, regimen.wait, drift(regimen.wait + length, regimen.wait / 2))


def steady_state(patients: Patients, regimen: Regimen, segment: Segment) -> Amounts:
    """The amounts just before a dose that has been repeated for ever."""
    kinetics, interval = patients.model.kinetics, regimen.schedule.interval
    step, parameters = _dosing(
        patients, regimen._replace(dose=0 * regimen.dose), segment, 0.0, FOREVER
    )
    initial = kinetics.advance(patients.at()[0], step, parameters)
    return kinetics.advance(
        initial, *_dosing(patients, regimen, segment, 0.0, interval, steady=True)
    )


def over_segment(
    patients: Patients, regimen: Regimen, segment: Segment, amounts: Amounts
) -> Exposure:
    kinetics, zero = patients.model.kinetics, jnp.zeros_like(amounts.body[0])
    step, parameters = _dosing(patients, regimen, segment, 0.0, 0.0)
    start = arrival(step, parameters)[0] + zero
    end = (start + available(step, parameters).duration) % regimen.schedule.interval
    corners = [
        zero + segment.begin,
        jnp.minimum(start, end),
        jnp.maximum(start, end),
        zero + segment.end,
    ]
    edges = jnp.stack(corners).clip(segment.begin, segment.end)
    lengths = jnp.diff(edges, axis=0)
    inside = jnp.minimum(_INSIDE, lengths / 2)
    times = (edges[:-1] + inside)[:, None] + (lengths - 2 * inside)[:, None] * _SHARES[
        :, None, None
    ]
    times = jnp.concatenate([edges[:1], lax.collapse(times, 0, 2), edges[-1:]])
    target = jax.tree.map(lambda field: field[0], patients.case.targets)

    def to_next(state: tuple[Amounts, Array], span: tuple[Array, Array]) -> tuple[Any, Array]:
        (amounts, is_first), (begin, end) = state, span
        step, parameters = _dosing(
            patients, regimen, segment, begin, jnp.maximum(end - begin, 0), opens=is_first
        )
        amounts = kinetics.advance(amounts, step, parameters)
        sample = target._replace(time=_clock(patients, regimen, segment) + end)
        return (amounts, jnp.bool_(False)), kinetics.observe(amounts, patients.at(sample)[1])

    (amounts, _), levels = lax.scan(to_next, (amounts, segment.begin == 0), (times[:-1], times[1:]))
    pieces = levels[:-1].reshape(3, _POINTS, *zero.shape)
    fine = jnp.einsum("fp,kp...->kf...", _INTERPOLATION, pieces).max(axis=1)
    area = (jnp.einsum("p,kp...->k...", _AREAS, pieces) * lengths).sum(axis=0)
    return Exposure(amounts, jnp.where(lengths > 0, fine, -jnp.inf).max(axis=0), levels[-1], area)


def _clock(patients: Patients, regimen: Regimen, segment: Segment) -> Array:
    """The hours from the start of the course to the segment's dose."""
    return patients.case.targets.time[0] + regimen.wait + segment.before * regimen.schedule.interval


def _dosing(
    patients: Patients,
    regimen: Regimen,
    segment: Segment,
    since: Any,
    span: Any,
    *,
    opens: Any = True,
    steady: bool = False,
) -> tuple[Steps, Parameters]:
    """A step with the segment's dose and the one before it, which a lag may have kept back."""
    structure, (interval, infusion, to_depot) = patients.model.structure, regimen.schedule
    target = jax.tree.map(lambda field: field[0], patients.case.targets)
    into = (
        structure.central
        if to_depot is None
        else jnp.where(to_depot, structure.dosed[0], structure.central)
    )
    codes = {f"R{name[1:]}": MODELLED_RATE for name in structure.of_doses("R")}
    codes |= {f"R{name[1:]}": MODELLED_DURATION for name in structure.of_doses("D")}

    def of_dose(dose: Array, since: Any, opens: Any, superposed: bool) -> Steps:
        fields: dict[str, Any] = {
            **{"span": span, "since": since, "opens": opens, "superposed": superposed},
            "bolus": jnp.where(infusion > 0, 0.0, dose),
            "rate": dose / jnp.where(infusion > 0, infusion, jnp.inf),
            **{"duration": infusion, "steady": steady or None, "fixed_rate": False},
            "compartment": None if structure.dosed == (1,) else into,
            "modelled": by_compartment(codes, "R", into, 0, jnp) if codes else None,
            **{"dose_terms": target.terms, "dose_iov_occasion": target.iov_occasion},
        }
        return Steps(target.terms, target.covariates, **fields, iov_occasion=target.iov_occasion)

    earlier = of_dose(regimen.dose * (segment.before > 0), since + interval, False, True)
    step = of_dose(regimen.dose, since, opens, steady)._replace(
        time=_clock(patients, regimen, segment) + since,
        overlapping=(earlier,) if structure.dose_parameters - {*structure.of_doses("F")} else (),
    )
    middle = regimen.wait + (segment.before + 0.5) * interval
    drift = patients.source.drift(*patients[1:])(regimen.wait + segment.length, middle)
    parameters = patients.at(step, jnp.where(segment.length > 0, drift, 1.0))[1]
    others = [_held(own, regimen, into) for own in parameters.get("overlapping", ())]
    return step, _held(parameters, regimen, into) | {"overlapping": others}


def _held(parameters: Parameters, regimen: Regimen, into: Any) -> dict[str, Any]:
    """Each lag and input is held to an interval, so that only two doses are ever on their way."""
    held, interval = dict(parameters), regimen.schedule.interval
    slowest = regimen.dose * by_compartment(parameters, "F", into, 1.0, jnp) / interval
    for name, value in parameters.items():
        if (found := DOSE_PARAMETER.fullmatch(name)) and found[1] != "F":
            held[name] = (
                jnp.maximum(value, slowest) if found[1] == "R" else jnp.minimum(value, interval)
            )
    return held
