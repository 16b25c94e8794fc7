"""Forecasts from a Kalman filter in which clearance moves with time, and its training.

The settings maximise a prior times the likelihood of each level given the occasions before its
own. That is read from the method's own forecasts, so training compiles no second filter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from tdmjax.inference.kalman.filter import Readings, run_filter
from tdmjax.inference.kalman.observation import level_quantile, stabilise, unexplained
from tdmjax.inference.kalman.transition import FilterSettings
from tdmjax.inference.newton import Residuals, fisher_scoring
from tdmjax.methods import base
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.registry import KALMAN
from tdmjax.settings.commands import MethodSettings
from tdmjax.settings.groups import KalmanOptions
from tdmjax.variants import Label
from tdmjax.vocabulary import Status
from tdmjax.wording import grid_in_words, listed, training_in_words

_PATH = (
    "clearance",
    "clearance_lower",
    "clearance_upper",
    "innovation",
    "innovation_sd",
    "mistyped",
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kalman:
    """The median and quantiles of each future measured level, given all earlier ones.

    Attributes
    ----------
    fits : the fields of `FilterSettings`, for each fit of a cross-fitting.
    process_variances : further variants, each with this in place of the fit's own.
    """

    fits: Float[ArrayLike, "setting fit"]
    process_variances: Float[np.ndarray, " grid"] = field(default_factory=lambda: np.zeros(0))
    marker: str = field(default="SCR", metadata={"static": True})

    columns = base.Columns(per_level=_PATH)

    @property
    def labels(self) -> list[Label]:
        return [Label(KALMAN, process_variance=q) for q in (None, *self.process_variances.tolist())]

    @property
    def needs(self) -> base.Needs:
        return base.Needs(all_levels=True, covariates=(self.marker,), broadcasts=True)

    def settings(self, case: Case) -> FilterSettings:
        """Those of the fit that did not see this patient."""
        fits = jnp.asarray(self.fits)
        return FilterSettings(*fits[:, case.fold % fits.shape[1]])

    def __call__(self, model: NumericModel, case: Case) -> base.Forecast:
        settings = self.settings(case)
        own = jnp.asarray(settings.process_variance)
        grid = jnp.add.outer(self.process_variances, jnp.zeros_like(own))
        fields = lax.map(
            lambda q: _forecast(model, case, settings._replace(process_variance=q)),
            jnp.concatenate([own[None], grid]),
        )
        return base.Forecast(**fields | {"n_levels": fields["n_levels"][0]})


def _forecast(model: NumericModel, case: Case, settings: FilterSettings) -> dict[str, Any]:
    """The fields of a `Forecast`, for one variant."""
    state, readings = run_filter(model, case, settings)
    past = len(case.levels.used)
    before = jax.tree.map(lambda column: column[:past], readings)
    expected, sd = readings.expected[past:], readings.sd[past:]
    scores = base.QUANTILE_SCORES.reshape((-1,) + (1,) * sd.ndim)
    quantiles = jnp.maximum(level_quantile(model, expected, sd, settings.error_scale, scores), 0.0)
    n_levels = readings.used.sum(axis=0, dtype=jnp.int32)
    return {
        "level": quantiles[base.MEDIAN],
        "status": jnp.where(n_levels > 0, Status.OK, Status.NO_USABLE_LEVEL),
        "n_levels": n_levels,
        "quantiles": quantiles,
        "eta": state.mean[: len(model.cholesky)],
        # Training reads `expected` and `sd`. They are not among `columns`, so no table has them.
        "per_target": {"expected": expected, "sd": sd},
        "per_level": _path(before) | {"expected": jnp.where(before.used, before.expected, jnp.nan)},
    }


def _path(readings: Readings) -> dict[str, Array]:
    """Clearance (L/h) with its 90% interval, and how each level stood to its prediction.

    The innovation's SD is a multiple of the population model's residual SD.
    """
    median = jnp.exp(readings.log_clearance)
    factor = jnp.exp(base.QUANTILE_SCORES[base.UPPER] * readings.log_clearance_sd)
    clearance = median, median / factor, median * factor
    columns = (*clearance, readings.innovation, readings.sd, readings.mistyped)
    return dict(zip(_PATH, columns, strict=True))


class SettingPrior(NamedTuple):
    """A normal prior on a setting or, if it is `positive`, on its logarithm."""

    median: float
    sd: float
    positive: bool = False

    def at(self, z: float) -> float:
        """The setting z SDs from the median."""
        return self.median * np.exp(self.sd * z) if self.positive else self.median + self.sd * z


PRIORS = {
    "process_variance": SettingPrior(0.005, 1.2, positive=True),
    "trend": SettingPrior(0.0, 0.04),
    "mean_reversion": SettingPrior(0.05, 1.0, positive=True),
    "prior_shift": SettingPrior(0.0, 0.15),
    "volume_shift": SettingPrior(0.0, 0.15),
    "prior_scale": SettingPrior(1.0, 0.25, positive=True),
    "error_scale": SettingPrior(1.0, 0.25, positive=True),
    "marker_link": SettingPrior(0.0, 0.3),
    "marker_step": SettingPrior(0.0, 0.2),
    "gap_variance": SettingPrior(0.05, 1.2, positive=True),
}
FEW_PATIENTS = 30
_LINK = "marker_link:"


class _Evidence(NamedTuple):
    """Whose each training level is, and its residuals as a function of the settings."""

    patient: np.ndarray
    fold: np.ndarray
    marked: np.ndarray
    has_gap: np.ndarray
    residuals: Callable[[FilterSettings], Residuals]


@dataclass(frozen=True)
class KalmanLearner:
    """Fits those settings that `options` leaves open."""

    options: KalmanOptions
    process_variances: tuple[float, ...] = ()

    name = KALMAN
    most_patients = 1000
    schemes = ("all",)  # the settings describe the patients, whichever levels a forecast may use

    @property
    def needs(self) -> base.Needs:
        return base.Needs(
            all_levels=True, covariates=(self.options.kalman_marker,), broadcasts=True
        )

    def train(
        self,
        batches: Sequence[base.TrainingBatch],
        folds: Bool[np.ndarray, "fit fold"],
        run: base.KernelCaller,
    ) -> base.Learned:
        evidence = self._evidence(batches, len(folds), run)
        fits = [self._fit(evidence, included, run) for included in folds]
        return {name: np.array([fit[name] for fit in fits]) for name in fits[0]}

    def notices(self, learned: base.Learned) -> list[str]:
        patients = int(learned["patients"].min())
        few = patients < FEW_PATIENTS and self._free
        unmarked = patients and not learned["has_marker"].any()
        messages = {
            f"its settings rest on {patients} patients, and so stay near their priors.": few,
            "the fit of its settings did not converge, so it uses the best that were found.": (
                not learned["converged"].all()
            ),
            f"no patient that it trained on has a positive {_marker(learned)}, so no link to "
            "that marker was fitted. Name another with --kalman-marker.": unmarked,
        }
        return [f"kalman: {message}" for message, applies in messages.items() if applies]

    def summary(self, learned: base.Learned) -> dict[str, Any]:
        """Each setting, with one value for each fit."""
        values = dict(zip(FilterSettings._fields, self._table(learned).tolist(), strict=True))
        patients = learned["patients"].astype(int).tolist()
        return values | {"marker": _marker(learned), "given": [*self._given], "patients": patients}

    def method(self, learned: base.Learned) -> Kalman:
        grid = np.array(self.process_variances, np.float64)
        return Kalman(self._table(learned), grid, _marker(learned))

    @property
    def _given(self) -> dict[str, float]:
        values = {name: getattr(self.options, f"kalman_{name}") for name in PRIORS}
        given = {name: value for name, value in values.items() if value is not None}
        if "marker_link" in given:
            given.setdefault("marker_step", 0.0)
        if given.get("process_variance") == 0:
            given.setdefault("gap_variance", 0.0)
        return given

    @property
    def _free(self) -> list[str]:
        return [name for name in PRIORS if name not in self._given]

    def _settings(self, names: Sequence[str], z: Iterable[float]) -> FilterSettings:
        """With `names` at z SDs from their priors' medians, and the other free ones there."""
        scores = dict.fromkeys(self._free, 0.0) | dict(zip(names, z, strict=True))
        return FilterSettings(
            **{name: PRIORS[name].at(z) for name, z in scores.items()}, **self._given
        )

    def _table(self, learned: base.Learned) -> Float[np.ndarray, "setting fit"]:
        """What the user gives overrides a training, and what a training lacks is at its prior."""
        link = {"marker_link": learned[_LINK + _marker(learned)]}
        values = self._settings((), ())._asdict() | learned | link | self._given
        return np.array(
            [np.full(len(learned["patients"]), values[n]) for n in FilterSettings._fields]
        )

    def _evidence(
        self, batches: Sequence[base.TrainingBatch], n_fits: int, run: base.KernelCaller
    ) -> _Evidence:
        marker, places = self.options.kalman_marker, [_places(batch) for batch in batches]
        observed, cens = _gather(2, places, map(_levels, batches))

        @cache  # every fit starts from the same point
        def residuals(settings: FilterSettings) -> Residuals:
            method = Kalman(np.tile(np.array(settings)[:, None], n_fits), marker=marker)
            expected, sd = _gather(2, places, [_predictions(method, one, run) for one in batches])
            model = jax.device_get(batches[0].model)
            with np.errstate(all="ignore"):
                residual = (stabilise(model, observed, np) - expected) / sd
                outlier = unexplained(model, observed, expected, np).mistyped
                return np.stack([residual, np.log(sd), np.log(outlier), cens])

        patient, fold, marked, has_gap = _gather(4, places, map(_owners, batches)).astype(int)
        return _Evidence(patient, fold, marked, has_gap, residuals)

    def _fit(
        self, evidence: _Evidence, included: np.ndarray, run: base.KernelCaller
    ) -> dict[str, Any]:
        rows = np.flatnonzero(included[evidence.fold])
        has_gap = evidence.has_gap[rows].any()
        names = [name for name in self._free if has_gap or name != "gap_variance"]
        z, converged = np.zeros(len(names)), True
        if len(rows) and len(z):
            # Sums round alike in this order, whichever other patients share the batches.
            rows = rows[np.lexsort(evidence.residuals(self._settings(names, z))[:, rows])]
            z, converged = fisher_scoring(
                lambda z: evidence.residuals(self._settings(names, z))[:, rows], z, run
            )
        values = self._settings(names, z)._asdict()
        values[_LINK + self.options.kalman_marker] = values.pop("marker_link")
        return values | {
            "patients": float(len(np.unique(evidence.patient[rows]))),
            "has_marker": evidence.marked[rows].any(),
            "converged": converged,
        }


def build(model: PopulationModel, settings: MethodSettings) -> list[base.Learner]:
    return [KalmanLearner(settings.kalman, settings.values_of(KALMAN))]


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    settings = manifest["settings"]
    values = {name.replace("_", " "): settings.get(f"kalman_{name}") for name in PRIORS}
    given = [f"{name} {value:g}" for name, value in values.items() if value is not None]
    fixed = f", but for the fixed {listed(given)}" if given else ""
    grid = settings["process_variances"]
    swept = f" It was also run with a daily process variance of {grid_in_words(grid)}."
    return (
        "The kalman method forecast the median from an extended Kalman filter over all earlier "
        "levels, in which log clearance changed with time. Its settings were "
        f"{training_in_words(manifest, method)}{fixed}.{swept if grid else ''}"
    )


def _marker(learned: base.Learned) -> str:
    """A link means nothing without its marker, so the marker is part of the link's name."""
    return next(name.removeprefix(_LINK) for name in learned if name.startswith(_LINK))


def _places(batch: base.TrainingBatch) -> Bool[np.ndarray, "sample lane"]:
    """Each level counts once: as a target or, on a course's first occasion, as a fitted level."""
    levels = batch.case.levels
    opening = np.asarray(levels.used) & (np.asarray(levels.occasions_ago)[0] == 0)
    return np.concatenate([opening, ~np.isnan(batch.observed)]) & batch.active


def _gather(
    n_columns: int, places: Sequence[np.ndarray], batches: Iterable[Sequence[np.ndarray]]
) -> Float[np.ndarray, "column level"]:
    """Each batch's columns at its places, end to end."""
    parts = [
        [np.broadcast_to(column, place.shape)[place] for column in columns]
        for place, columns in zip(places, batches, strict=True)
    ]
    return np.concatenate([np.empty((n_columns, 0)), *parts], axis=1)


def _owners(batch: base.TrainingBatch) -> tuple[Any, ...]:
    """Each lane's patient and fold, and whether it has the marker and a gap of unknown length."""
    case = batch.case
    (marker,) = case.targets.covariates.values()
    gaps = False if case.steps.unknown_gap is None else np.any(case.steps.unknown_gap, axis=0)
    return batch.patient, np.asarray(case.fold), (np.asarray(marker) > 0).any(axis=0), gaps


def _levels(batch: base.TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
    """The value and the censoring of every level, and then of every target."""
    levels = batch.case.levels
    cens = np.zeros(levels.value.shape) if levels.cens is None else levels.cens
    return np.concatenate([levels.value, batch.observed]), np.concatenate([cens, batch.cens])


def _predictions(
    method: Kalman, batch: base.TrainingBatch, run: base.KernelCaller
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and SD on the stabilised scale of every level, and then of every target."""
    forecast = run(base.forecast_batch, method, batch.model, batch.case)
    path, targets = forecast.per_level, forecast.per_target
    expected = np.concatenate([path["expected"][0], targets["expected"][0]])
    return expected, np.concatenate([path["innovation_sd"][0], targets["sd"][0]])
