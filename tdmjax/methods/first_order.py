"""The Sawchuk-Zaske equations: one compartment, from two levels and no prior."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tdmjax.methods.base import Columns, Forecast, Method, Needs
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Amounts, Case, LastDose, Levels, Steps
from tdmjax.pk.kinetics import LinearKinetics
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import walk
from tdmjax.pk.small_algebra import dot, total
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
from tdmjax.vocabulary import ROUNDING_HOURS, Status

# Charted amounts this close are the same dose.
_SAME_DOSE = 0.01
# By the usual rule, a level within a tenth of its steady state has reached it.
_STEADY_WITHIN = 0.1


class _Line(NamedTuple):
    """ln C = intercept - k t, with t in hours since the start of the dose before each level."""

    intercept: Array
    k: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirstOrder:
    """k and V from the preceding occasion's levels, at steady state unless after a first dose.

    The forecast starts from the last of those levels and adds the doses really given after it.
    A trough drawn before the dose counts as one drawn an interval later. More than two levels are
    joined by least squares on ln C, and any drawn during an infusion are passed over. The
    steady state is checked: with that k and V, the doses really given must reproduce the levels.
    """

    labels = (Label("first-order"),)
    needs = Needs(schemes=("all",), uses_model=False, broadcasts=True, fits_etas=False)
    columns = Columns(per_fit=("k", "V", "AUC24"))

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        levels = case.levels
        recent = levels.used & (levels.occasions_ago == 0)
        measured = recent & (levels.value > 0) & (True if levels.cens is None else levels.cens == 0)
        used = measured & (levels.dose.since >= levels.dose.duration - ROUNDING_HOURS)
        line = _fit_line(levels, used)
        dose = jax.tree.map(lambda field: _last(field, used), levels.dose)
        volume = _volume(line, dose)
        amount = volume * jnp.exp(line.intercept - line.k * dose.since)
        level, accumulated, oral = _forecast(
            model.structure.central, case, used, amount, line.k, volume
        )
        assumed = jnp.exp(line.intercept - line.k * levels.dose.since)
        unsteady = (used & (jnp.abs(accumulated / assumed - 1) > _STEADY_WITHIN)).any(0)
        falls = line.k > 1e-9
        count = total(used.astype(jnp.int32))
        changed = jnp.abs(levels.dose.amount - dose.amount) > _SAME_DOSE * dose.amount
        reasons = {
            Status.NEEDS_TWO_LEVELS: recent.sum(0) < 2,
            Status.CENSORED_LEVEL: measured.sum(0) < 2,
            Status.NOT_INTRAVENOUS: (used & levels.dose.to_depot).any(0) | oral,
            Status.LEVEL_DURING_INFUSION: count < 2,
            Status.IRREGULAR_DOSING: (used & changed).any(0)
            | (dose.duration >= dose.interval)
            | ~dose.regular
            | (falls & unsteady),
            Status.LEVELS_NOT_FALLING: ~falls,
        }
        daily = jnp.where(jnp.isinf(dose.interval), jnp.nan, 24 * dose.amount / dose.interval)
        columns = {"k": line.k, "V": volume, "AUC24": daily / (line.k * volume)}
        return Forecast(
            level=level[None],
            status=jnp.select(list(reasons.values()), list(reasons), Status.OK)[None],
            n_levels=count,
            per_fit={name: value[None] for name, value in columns.items()},
        )


def build(model: PopulationModel, settings: MethodSettings) -> list[Method]:
    return [FirstOrder()]


def refusal(model: PopulationModel) -> str | None:
    return "one line cannot join levels of several outputs" if model.output_column else None


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    return "The first-order method used the Sawchuk-Zaske equations."


def _fit_line(levels: Levels, used: Array) -> _Line:
    share = used / used.sum(0)
    hours, logs = levels.dose.since, jnp.log(jnp.where(used, levels.value, 1.0))
    mean_hours, mean_log = dot(share, hours), dot(share, logs)
    centred = hours - mean_hours
    k = -dot(share * centred, logs - mean_log) / dot(share * centred, centred)
    return _Line(mean_log + k * mean_hours, k)


def _volume(line: _Line, dose: LastDose) -> Array:
    """V = (D / T) (1 - exp(-k T)) / (k (Cmax - Cmin exp(-k T))), with Cmin = 0 on a first dose."""
    highest = jnp.exp(line.intercept - line.k * dose.duration)
    lowest = jnp.exp(line.intercept - line.k * dose.interval)
    exponent = line.k * dose.duration
    kept = jnp.where(exponent > 0, -jnp.expm1(-exponent) / exponent, 1.0)
    return dose.amount * kept / (highest - lowest * jnp.exp(-exponent))


def _last(field: Array, used: Array) -> Array:
    position = len(used) - 1 - used[::-1].argmax(0)
    return jnp.take_along_axis(field, position[None], 0)[0]


def _forecast(
    central: int, case: Case, used: Array, amount: Array, k: Array, volume: Array
) -> tuple[Array, Array, Array]:
    """The forecasts, the levels that the doses alone would give, and whether a dose was oral.

    Two amounts are carried side by side. The first restarts from `amount` at each used level.
    """
    kinetics, parameters = LinearKinetics(1, oral=False), {"CL": k * volume, "V": volume}

    def on_step(state: tuple[Amounts, Array], step: Steps) -> tuple[Amounts, Array]:
        amounts, oral = state
        for dose in (step, *step.overlapping):
            into = 1 if dose.compartment is None else dose.compartment
            is_charted = True if dose.modelled is None else dose.modelled == 0
            oral |= (dose.bolus + dose.rate > 0) & ~jnp.logical_and(into == central, is_charted)
            as_given = dose._replace(compartment=None, fixed_rate=None, overlapping=())
            amounts = kinetics.advance(amounts, as_given, parameters)
        return amounts, oral

    def on_sample(
        state: tuple[Amounts, Array], restart: Array
    ) -> tuple[tuple[Amounts, Array], Array]:
        (own,) = state[0].body
        amounts = Amounts((own.at[0].set(jnp.where(restart, amount, own[0])),), None)
        return (amounts, state[1] & ~restart), kinetics.observe(amounts, parameters)

    stops = jnp.concatenate([case.levels.samples.stop, case.targets.stop])
    restarts = jnp.concatenate([used, jnp.zeros_like(case.targets.present)])
    state = kinetics.init((2, *amount.shape)), jnp.zeros_like(amount, bool)
    state, readings = walk(state, case.steps, stops, restarts, on_step, on_sample)
    return readings[len(used) :, 0], readings[: len(used), 1], state[1]
