"""One course of treatment, with each method's forecast as a curve."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float

from tdmjax.engine.cases import Cases
from tdmjax.engine.histories import Histories, build_histories
from tdmjax.engine.predict import predict_at
from tdmjax.engine.run import run_methods
from tdmjax.methods.base import LOWER, UPPER, Columns, Forecast, Method, Needs
from tdmjax.model.population import PopulationModel
from tdmjax.model.schema import read_tables
from tdmjax.pk.case import Case
from tdmjax.pk.events import infusion_hours
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_targets, typical_eta
from tdmjax.registry import METHODS
from tdmjax.variants import Label, Variant, VariantResult
from tdmjax.vocabulary import SCHEMES, Status

_POINTS = 300
# Hours. A curve is sampled this long either side of a dose, so that a bolus makes a sharp step.
_INSTANT = 1e-4


class Curve(NamedTuple):
    """`forecast` has `time`, `level` and perhaps `lower` and `upper`; `fit` has the first two.

    `roles` says of each of the course's levels whether it is fitted, forecast or earlier.
    """

    variant: Variant
    status: Status
    forecast: pd.DataFrame
    fit: pd.DataFrame | None
    roles: np.ndarray


class Course(NamedTuple):
    """Times are hours from the course's first record.

    Attributes
    ----------
    restarts : the times at which the file's clock restarts, after a gap of unknown length.
    doses : `time`, `amount` (mg), and the `hours` that each runs.
    levels : `time`, `level` (mg/L) and `censored`.
    typical : `time` and the population's `clearance` (L/h), which is NaN if the model has none.
    filtered : `time`, and the Kalman filter's `clearance` with `clearance_lower` and `_upper`.
    eliminating : the model's line that stands for clearance, such as CL or VMAX.
    """

    cutoff: float
    restarts: np.ndarray
    doses: pd.DataFrame
    levels: pd.DataFrame
    curves: list[Curve]
    typical: pd.DataFrame
    filtered: pd.DataFrame | None
    eliminating: str


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _AtEstimate:
    """The prediction at one vector of random effects."""

    eta: Float[ArrayLike, " eta"]

    labels, needs, columns = (Label("estimate"),), Needs(broadcasts=True), Columns()

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        eta = typical_eta(model, case).at[: jnp.size(self.eta)].add(jnp.reshape(self.eta, (-1, 1)))
        return Forecast(predict_targets(model, case, eta)[None], 0 * case.fold[None], 0 * case.fold)


def course_curves(
    own: Cases,
    case: int,
    model: PopulationModel,
    methods: Sequence[Method],
    scheme: str,
    device: Any,
) -> Course:
    """One `case` of a single course."""
    histories, events = build_histories(own, model), own.events
    cutoff, end = events.clock[own.levels.event[[own.cut[case] - 1, own.end[case] - 1]]]
    times, curves, filtered = _times(own, cutoff, end), [], None
    for method in methods:
        results = run_methods(histories, [method], [scheme], device)
        dense = predict_at(histories, method, scheme, case, times, device) if results else None
        for row, result in enumerate(results):
            forecast = _forecast(own, case, result, times, dense, row)
            fit, roles = _fit(histories, case, result, device), _roles(own, case, method, scheme)
            curves.append(Curve(result.variant, Status(result.status[case]), forecast, fit, roles))
        if results and "clearance" in results[0].per_level:
            path = pd.DataFrame(results[0].per_level).assign(time=events.clock[own.levels.event])
            filtered = path[: own.cut[case]]
    restarts = events.clock[events.restarts & (events.clock <= end)]
    doses, typical = _doses(own).query("time <= @end"), _typical(histories, case)
    lines = {role: line for line, role in read_tables(model.text, model.name).roles.items()}
    levels, eliminating = _levels(own, case), lines.get("CL", "")
    return Course(cutoff, restarts, doses, levels, curves, typical, filtered, eliminating)


def _doses(own: Cases) -> pd.DataFrame:
    source = own.events.source[own.events.is_dose]
    time, hours = own.events.clock[own.events.is_dose], infusion_hours(own.records)[source]
    return pd.DataFrame({"time": time, "amount": own.records.amt[source], "hours": hours})


def _times(own: Cases, begin: float, end: float) -> np.ndarray:
    """An even grid between the two, with the corners that doses make."""
    doses = _doses(own)
    corners = [doses["time"] - _INSTANT, doses["time"] + doses["hours"] + _INSTANT]
    times = np.unique(np.concatenate([np.linspace(begin + _INSTANT, end, _POINTS), *corners]))
    return np.append(times[(times > begin) & (times < end)], end + _INSTANT * (end == begin))


def _forecast(
    own: Cases, case: int, result: VariantResult, times: np.ndarray, dense: Any, row: int
) -> pd.DataFrame:
    """The forecasts of the case's own levels, and between them variant `row` of the `dense` one."""
    (owner, level), is_shown = own.targets, own.is_of_output[own.targets[1]]
    names = {"forecast": "level", "lower": "lower", "upper": "upper"}
    columns = {names[name]: x for name, x in result.per_target.items() if name in names}
    exact = pd.DataFrame({"time": own.events.clock[own.levels.event[level]]} | columns)[
        (owner == case) & is_shown
    ]
    between = {"time": times, "level": dense.level[row, 0]}
    if dense.quantiles is not None:
        between |= {
            "lower": dense.quantiles[row, LOWER, 0],
            "upper": dense.quantiles[row, UPPER, 0],
        }
    shown = (dense.status[row] == Status.OK) & (result.status[case] == Status.OK)
    shown &= ~np.isin(times, exact["time"])
    return pd.concat([pd.DataFrame(between)[shown], exact]).sort_values("time", kind="stable")


def _fit(
    histories: Histories, case: int, result: VariantResult, device: Any
) -> pd.DataFrame | None:
    """The curve up to the cut-off, of a method that forecasts from one vector of random effects.

    Results keep no between-occasion effects to draw it with.
    """
    own, model = histories.cases, histories.model
    etas = [result.per_fit.get(f"eta_{name}") for name in model.etas]
    is_point = "lower" not in result.per_target and all(eta is not None for eta in etas)
    if not is_point or model.occasion_omega.any() or result.status[case] != Status.OK:
        return None
    times = _times(own, 0, own.events.clock[own.cutoff_event[case]])
    estimate = _AtEstimate(np.array([eta[case] for eta in etas if eta is not None]))
    level = predict_at(histories, estimate, "all", case, times, device).level[0, 0]
    return pd.DataFrame({"time": times, "level": level})


def _levels(own: Cases, case: int) -> pd.DataFrame:
    time, levels = own.events.clock[own.levels.event], own.levels
    columns = {"time": time, "level": levels.value, "censored": levels.cens != 0}
    return pd.DataFrame(columns)[: own.end[case]][own.is_of_output[: own.end[case]]]


def _roles(own: Cases, case: int, method: Method, scheme: str) -> np.ndarray:
    level, name = np.flatnonzero(own.is_of_output[: own.end[case]]), method.labels[0].method
    fits = METHODS[name].fits if name in METHODS else None
    oldest = {"none": own.cut, "recent": own.recent, "history": own.oldest()}.get(
        fits or "", own.oldest(method.needs.all_levels)
    )
    suits = (own.levels.scheme[level] == SCHEMES.index(scheme)) | (scheme == "all")
    fitted = suits & (level >= oldest[case])
    return np.select([level >= own.cut[case], fitted], ["forecast", "fitted"], "earlier")


def _typical(histories: Histories, case: int) -> pd.DataFrame:
    own = histories.cases
    event = np.arange(own.levels.event[own.end[case] - 1] + 1)
    known = np.minimum(event + (own.options.covariate_timing == "next"), own.last_event[case])
    clearance = histories.terms.typical_at(known).get("CL", np.nan)
    return pd.DataFrame({"time": own.events.clock[event], "clearance": clearance})
