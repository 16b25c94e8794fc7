"""Peak, trough and AUC24 of a new regimen, at each node of a patient's state.

The kinetics are linear. So each quantity is what the recorded doses leave, plus the dose times
what doses of 1 mg give, and one simulation serves every dose of a schedule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from tdmjax.methods.regimens_states import Source, States
from tdmjax.pk.case import Case, Samples, Steps
from tdmjax.pk.compartments import Amounts, Parameters
from tdmjax.pk.dosing import advance
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.regimen import Schedule, after_dose, area, peak_time, steady_auc24, steady_state
from tdmjax.pk.simulate import walk_between

_ROUNDING = 1e-9


class Patients(NamedTuple):
    """A batch of cases, with `values` of their `States`."""

    source: Source
    model: NumericModel
    case: Case
    values: Float[Array, "value node case"]

    def at(self, record: Steps | Samples | None = None) -> tuple[Amounts, Parameters]:
        """Amounts now, and parameters under the covariates of `record`: by default the last."""
        record = record or jax.tree.map(lambda field: field[0], self.case.targets)
        return self.source.unpack(self.model, self.case, self.values, record)


class _Progress(NamedTuple):
    """After so many `doses`: the amounts just before the next, and the AUC since the first."""

    doses: Array
    amounts: Amounts
    auc: Array


def present_states(source: Source, model: NumericModel, case: Case) -> States:
    return source(model, case)


def steady_exposure(
    patients: Patients, schedule: Schedule
) -> tuple[Float[Array, "1 quantity case node"], Float[Array, "node case"]]:
    """Peak, trough and AUC24 at steady state for doses of 1 mg, and the hours to that peak."""
    amounts, parameters = patients.at()
    trough = steady_state(jax.tree.map(jnp.zeros_like, amounts), parameters, schedule)
    hours = peak_time(trough, parameters, schedule)
    peak = after_dose(trough, parameters, schedule, hours)
    levels = (state.body[0] / parameters["V"] for state in (peak, trough))
    return _by_case(*levels, steady_auc24(parameters, schedule))[None], hours


def day_exposure(
    patients: Patients, schedule: Schedule, wait: Array, day: Array, peak_hours: Array
) -> Float[Array, "2 quantity case node"]:
    """Each quantity on a `day`, from 1, of a regimen that starts `wait` hours from now.

    It comes in two parts: from the recorded doses, and from new ones of 1 mg. The peak and trough
    are those of the last dose that begins before the day ends. As in the filter, all the time
    until then is one leg, and CL is constant between two doses, at its value midway.
    """
    interval, parameters = schedule.interval, patients.at()[1]
    first, last = (
        jnp.floor(hours / interval + nudge).astype(int)
        for hours, nudge in ((24.0 * (day - 1), _ROUNDING), (24 * day, -_ROUNDING))
    )
    length = wait + (last + 1) * interval
    drift = patients.source.drift(*patients[1:])
    dose = jnp.array([0.0, 1.0])[:, None, None]

    def later(old: _Progress, hours: Any) -> _Progress:
        now = _scaled(parameters, drift(length, wait + (old.doses + 0.5) * interval))
        dosing = now, schedule, hours, dose, dose * (old.doses > 0)
        amounts = after_dose(old.amounts, *dosing)
        return _Progress(old.doses + 1, amounts, old.auc + area(old.amounts, amounts, *dosing))

    def up_to(doses: Array, progress: _Progress) -> _Progress:
        return lax.while_loop(lambda p: p.doses < doses, lambda p: later(p, interval), progress)

    left = jax.tree.map(
        lambda a: a * (1 - dose), _after_wait(patients, wait, drift(length, wait / 2))
    )
    opening = up_to(first, _Progress(jnp.zeros_like(first), left, jnp.zeros_like(left.body[0])))
    closing = up_to(last, opening)
    peak, trough, end = _each(
        lambda hours: later(closing, hours), peak_hours, interval, 24 * day - last * interval
    )
    auc = end.auc - later(opening, 24 * (day - 1) - first * interval).auc
    return _by_case(*(state.amounts.body[0] / parameters["V"] for state in (peak, trough)), auc)


def _after_wait(patients: Patients, wait: Array, factor: Array | float) -> Amounts:
    """The steps from the last record to the target, stretched: doses under way run their course."""

    def on_step(amounts: Amounts, step: Steps) -> Amounts:
        stretched = step._replace(span=jnp.where(step.span > 0, wait, 0.0))
        return advance(amounts, stretched, _scaled(patients.at(step)[1], factor))

    case = patients.case
    begin, stop = case.levels.samples.stop[-1], case.targets.stop[0]
    return walk_between(patients.at()[0], case.steps, begin, stop, on_step)


def _each(function: Callable[[Array], _Progress], *hours: Any) -> list[_Progress]:
    """`function` at several times, compiled once."""
    stacked = lax.map(function, jnp.stack(jnp.broadcast_arrays(*hours)))
    return [jax.tree.map(lambda field, i=i: field[i], stacked) for i in range(len(hours))]


def _scaled(parameters: Parameters, factor: Array | float) -> Parameters:
    return {**parameters, "CL": parameters["CL"] * factor}


def _by_case(*quantities: Array) -> Array:
    """With the nodes last, where NumPy sorts them fastest."""
    return jnp.maximum(jnp.stack(jnp.broadcast_arrays(*quantities), -3), 0.0).swapaxes(-1, -2)
