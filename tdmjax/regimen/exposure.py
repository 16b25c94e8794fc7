"""What is known of a patient at the last record, and the exposure of a new regimen from there.

The cases are those of `open_courses`, and what is known is held as weighted nodes. Arrays
end in an axis of nodes and then one of cases. The first quarter of the nodes of a continuous
distribution cover it too, more coarsely.

Where the kinetics are linear, each quantity is what the recorded doses leave, plus the dose times
what doses of 1 mg give, and one simulation serves every dose of a schedule. `stepped.py` serves
the other models.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.special import ndtri

from tdmjax.inference.kalman.filter import first_checkpoint, run_filter, unpack_state
from tdmjax.inference.kalman.transition import SHOCKS, drift_path, known_deviation, moments
from tdmjax.inference.posterior import nodes_and_amounts, with_full_likelihood
from tdmjax.methods.base import Needs
from tdmjax.methods.kalman import Kalman
from tdmjax.model.population import Support
from tdmjax.pk.case import Amounts, Case, Parameters, Samples, Steps
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import individual_parameters, walk_between
from tdmjax.regimen.dosing import Schedule, after_dose, area, peak_time, steady_auc24, steady_state
from tdmjax.vocabulary import ROUNDING_HOURS

_JITTER = 1e-10  # the covariance is singular where an amount follows from the etas alone
_SOBOL_AXES = 64  # scrambling depends on the number of axes, so more are drawn than are needed

Drift = Callable[[Array, Array], Array | float]
"""From a leg's length and a time in it, in hours after the last record: the factor on CL."""


class States(NamedTuple):
    """`values` are read by the source that made them. Weights sum to 1 over the nodes."""

    values: Float[Array, "value node case"]
    weight: Float[Array, "node case"]
    n_levels: Int[Array, " case"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PosteriorStates:
    """The etas' posterior: `count` nodes, or the points of a discrete prior."""

    support: Support | None
    count: int = field(metadata={"static": True})

    needs = Needs(all_levels=True, broadcasts=True)

    @property
    def exact(self) -> bool:
        return self.support is not None

    def __call__(self, model: NumericModel, case: Case) -> States:
        (eta, weight), amounts = nodes_and_amounts(model, case, self.support, self.count)
        values = jnp.concatenate([jnp.exp(eta), jnp.stack(jax.tree.leaves(amounts))])
        return States(values, weight, with_full_likelihood(model, case)[1].levels.used.sum(axis=0))

    def unpack(
        self, model: NumericModel, case: Case, values: Array, at: Steps | Samples, factor: Any
    ) -> tuple[Amounts, Parameters]:
        """The amounts at the last record, and the parameters at `at`, with a `factor` on CL."""
        multipliers, amounts = jnp.split(values, [len(model.cholesky)])
        layout = jax.tree.structure(model.kinetics.init(()))
        return jax.tree.unflatten(layout, amounts), individual_parameters(
            model, multipliers, at, {"CL": factor}
        )

    def drift(self, model: NumericModel, case: Case, values: Array) -> Drift:
        return lambda length, hours: 1.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KalmanStates:
    """`count` draws of the filter's state. Each ends in x and the shocks of `drift_path`."""

    method: Kalman
    count: int = field(metadata={"static": True})

    exact = False

    @property
    def needs(self) -> Needs:
        return self.method.needs

    def __call__(self, model: NumericModel, case: Case) -> States:
        settings, now = self.method.settings(case.fold), len(model.cholesky)
        start = first_checkpoint(model, case.targets, settings)
        last = run_filter(model, case, settings, start)[0]
        belief = last.belief
        # The etas of occasions come last, since their number depends on the batch.
        order = np.r_[: model.n_etas, now : len(belief.mean), model.n_etas : now]
        covariance = jnp.moveaxis(belief.covariance[order][:, order], -1, 0)
        root = jnp.linalg.cholesky(covariance + _JITTER * np.eye(len(order)))[:, order.argsort()]
        shocks, z = np.split(_normal_points(SHOCKS + len(order), self.count), [SHOCKS])
        state = belief.mean[:, None] + jnp.einsum("cij,jn->inc", root, z)
        first_marker = moments(case.steps, case.targets, start.moment).first_marker
        x = state[now] - known_deviation(settings, case.targets, first_marker)[0]
        values = jnp.concatenate([state, x[None], shocks[..., None] + jnp.zeros_like(x)])
        return States(values, jnp.full_like(x, 1 / self.count), last.n_levels)

    def unpack(
        self, model: NumericModel, case: Case, values: Array, at: Steps | Samples, factor: Any
    ) -> tuple[Amounts, Parameters]:
        state = values[: -1 - SHOCKS].at[len(model.cholesky)].add(jnp.log(factor))
        return unpack_state(model, self.method.settings(case.fold), state, at)

    def drift(self, model: NumericModel, case: Case, values: Array) -> Drift:
        settings, x, shocks = self.method.settings(case.fold), values[-1 - SHOCKS], values[-SHOCKS:]
        return lambda length, hours: jnp.exp(
            drift_path(settings, x, shocks, length / 24, hours / 24) - x
        )


StateModel = PosteriorStates | KalmanStates


def _normal_points(axes: int, count: int) -> Float[np.ndarray, "axis node"]:
    """Standard normal scores of a scrambled Sobol sequence, the same in every run."""
    from scipy.stats import qmc  # slow to import, and only `kalman` needs it

    return ndtri(qmc.Sobol(max(axes, _SOBOL_AXES), seed=0).random(count).T[:axes])


class Patients(NamedTuple):
    """A batch of cases, with `values` of their `States`."""

    source: StateModel
    model: NumericModel
    case: Case
    values: Float[Array, "value node case"]

    def at(
        self, record: Steps | Samples | None = None, factor: Any = 1.0
    ) -> tuple[Amounts, Parameters]:
        """Amounts now, and parameters under the covariates of `record`: by default the last."""
        record = record or jax.tree.map(lambda field: field[0], self.case.targets)
        return self.source.unpack(self.model, self.case, self.values, record, factor)


class _Dosed(NamedTuple):
    """After so many `doses`: the amounts just before the next, and the AUC since the first."""

    doses: Array
    amounts: Amounts
    auc: Array


def present_states(source: StateModel, model: NumericModel, case: Case) -> States:
    return source(model, case)


def steady_exposure(
    patients: Patients, schedule: Schedule
) -> tuple[Float[Array, "1 quantity case node"], Float[Array, "node case"]]:
    """Peak, trough and AUC24 at steady state for doses of 1 mg, and the hours to that peak."""
    amounts, parameters = patients.at()
    trough = steady_state(jax.tree.map(jnp.zeros_like, amounts), parameters, schedule)
    hours = peak_time(trough, parameters, schedule)
    peak = after_dose(trough, parameters, schedule, hours)
    levels = (patients.model.kinetics.observe(state, parameters) for state in (peak, trough))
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
        for hours, nudge in ((24.0 * (day - 1), ROUNDING_HOURS), (24 * day, -ROUNDING_HOURS))
    )
    length = wait + (last + 1) * interval
    drift = patients.source.drift(*patients[1:])
    dose = jnp.array([0.0, 1.0])[:, None, None]

    def later(old: _Dosed, hours: Any) -> _Dosed:
        now = _scaled(parameters, drift(length, wait + (old.doses + 0.5) * interval))
        dosing = now, schedule, hours, dose, dose * (old.doses > 0)
        amounts = after_dose(old.amounts, *dosing)
        return _Dosed(old.doses + 1, amounts, old.auc + area(old.amounts, amounts, *dosing))

    def up_to(doses: Array, progress: _Dosed) -> _Dosed:
        return lax.while_loop(lambda p: p.doses < doses, lambda p: later(p, interval), progress)

    left = jax.tree.map(
        lambda a: a * (1 - dose), after_wait(patients, wait, drift(length, wait / 2))
    )
    opening = up_to(first, _Dosed(jnp.zeros_like(first), left, jnp.zeros_like(left.body[0])))
    closing = up_to(last, opening)
    peak, trough, end = _each(
        lambda hours: later(closing, hours), peak_hours, interval, 24 * day - last * interval
    )
    auc = end.auc - later(opening, 24 * (day - 1) - first * interval).auc
    levels = (patients.model.kinetics.observe(x.amounts, parameters) for x in (peak, trough))
    return _by_case(*levels, auc)


def after_wait(patients: Patients, wait: Array, factor: Array | float) -> Amounts:
    """The steps from the last record to the target, stretched: doses under way run their course."""

    def on_step(amounts: Amounts, step: Steps) -> Amounts:
        span = jnp.where(step.span > 0, wait, 0.0)
        others = tuple(other._replace(span=span) for other in step.overlapping)
        stretched = step._replace(span=span, overlapping=others)
        return patients.model.kinetics.advance(amounts, stretched, patients.at(step, factor)[1])

    case = patients.case
    begin, stop = case.levels.samples.stop[-1], case.targets.stop[0]
    return walk_between(patients.at()[0], case.steps, begin, stop, on_step)


def _each(function: Callable[[Array], _Dosed], *hours: Any) -> list[_Dosed]:
    """`function` at several times, compiled once."""
    stacked = lax.map(function, jnp.stack(jnp.broadcast_arrays(*hours)))
    return [jax.tree.map(lambda field, i=i: field[i], stacked) for i in range(len(hours))]


def _scaled(parameters: Parameters, factor: Array | float) -> Parameters:
    return {**parameters, "CL": parameters["CL"] * factor}


def _by_case(*quantities: Array) -> Array:
    """With the nodes last, where NumPy sorts them fastest."""
    return jnp.maximum(jnp.stack(jnp.broadcast_arrays(*quantities), -3), 0.0).swapaxes(-1, -2)
