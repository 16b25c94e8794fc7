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
from jaxtyping import Array, ArrayLike, Bool, Float

from tdmjax.inference.kalman.filter import Readings, first_checkpoint, run_filter
from tdmjax.inference.kalman.observation import level_quantile, stabilise, unexplained
from tdmjax.inference.kalman.transition import FilterSettings
from tdmjax.inference.newton import Residuals, fisher_scoring
from tdmjax.methods import base
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case, Samples
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.registry import KALMAN
from tdmjax.runs import run_starts, spread
from tdmjax.settings.commands import MethodSettings
from tdmjax.settings.groups import KalmanOptions
from tdmjax.variants import Label, VariantResult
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
        return base.Needs(True, (self.marker,), broadcasts=True, sequential=True, staged=True)

    def settings(self, fold: Array) -> FilterSettings:
        """Those of the fit that did not see this patient."""
        fits = jnp.asarray(self.fits)
        return FilterSettings(*fits[:, fold % fits.shape[1]])

    def __call__(self, model: NumericModel, case: Case, run: base.KernelCaller) -> base.Forecast:
        """One compiled program serves any number of fits and variants."""
        own, parts = np.asarray(self.fits)[:, case.fold % np.shape(self.fits)[1]], []
        for row, variance in enumerate([own[0], *self.process_variances]):
            settings = np.vstack([np.full_like(own[0], variance), own[1:]])
            start = (
                case.carried[row] if case.carried else run(_start, settings, model, case.targets)
            )
            parts.append(run(kalman_forecast, settings, model, case._replace(carried=start)))
        fields, checkpoints = zip(*parts, strict=True)
        stacked = jax.tree.map(lambda *rows: np.array([*map(np.asarray, rows)]), *fields)
        return base.Forecast(**stacked | {"n_levels": stacked["n_levels"][0]}, carried=checkpoints)


def _start(settings: Float[Array, "setting ..."], model: NumericModel, samples: Samples) -> Any:
    return first_checkpoint(model, samples, FilterSettings(*settings))


def kalman_forecast(table: Float[Array, "setting ..."], model: NumericModel, case: Case) -> Any:
    """The fields of a `Forecast`, without their axis of variants, and the checkpoint."""
    settings, past = FilterSettings(*table), len(case.levels.used)
    checkpoint, readings = run_filter(model, case, settings, case.carried)
    before = jax.tree.map(lambda column: column[:past], readings)
    expected, sd = readings.expected[past:], readings.sd[past:]
    scores = base.QUANTILE_SCORES.reshape((-1,) + (1,) * sd.ndim)
    quantiles = jnp.maximum(level_quantile(model, expected, sd, settings.error_scale, scores), 0.0)
    (marker,), gaps = case.targets.covariates.values(), case.steps.unknown_gap
    # Training reads the columns that are not among `Kalman.columns`, and no table has them.
    seen = {"marked": (marker > 0).any(axis=0), "has_gap": gaps is not None and gaps.any(axis=0)}
    fields = {
        "level": quantiles[base.MEDIAN],
        "status": jnp.where(checkpoint.n_levels > 0, Status.OK, Status.NO_USABLE_LEVEL),
        "n_levels": checkpoint.n_levels,
        "quantiles": quantiles,
        "eta": checkpoint.belief.mean[: model.n_etas],
        "per_fit": {name: jnp.broadcast_to(x, case.fold.shape) for name, x in seen.items()},
        "per_target": {"expected": expected, "sd": sd},
        "per_level": _path(before) | {"expected": jnp.where(before.used, before.expected, jnp.nan)},
    }
    return fields, checkpoint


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


class _Trials(Kalman):
    """The filter with a trial of its settings for each copy of the cohort, and no spare column."""

    def __call__(self, model: NumericModel, case: Case, run: base.KernelCaller) -> base.Forecast:
        forecast = super().__call__(model, case, run)
        path = {name: (forecast.per_level or {})[name] for name in ("expected", "innovation_sd")}
        return forecast._replace(quantiles=None, eta=None, per_level=path)


class _Evidence:
    """Each level once: as a target or, on a course's first occasion, as a fitted level.

    The settings describe the patients, whichever levels a forecast may use, so all are fitted.

    Attributes
    ----------
    case : that of each level.
    of_cases : for each case, whether it is `marked` and whether it `has_gap`.
    """

    def __init__(self, training: base.Training, marker: str, start: FilterSettings) -> None:
        self._training, self._marker = training, marker
        opening = np.flatnonzero(run_starts(training.first))
        owner, position = spread((training.cut - training.first)[opening])
        self._opening = training.first[opening[owner]] + position
        case, position = spread(training.end - training.cut)
        self._level = np.append(self._opening, training.cut[case] + position)
        self.case = np.append(opening[owner], case)
        self.of_cases = self._filtered([start], np.ones(len(training.cut), bool)).per_fit

    def _filtered(self, settings: Sequence[FilterSettings], only: np.ndarray) -> VariantResult:
        copies = np.arange(KalmanLearner.copies)[:, None] < len(settings)
        method = _Trials(np.array(settings).T, marker=self._marker)
        return self._training.forecast(method, ["all"], (copies & only).ravel())[0]

    def residuals(self, settings: Sequence[FilterSettings], only: np.ndarray) -> Residuals:
        """Under each of `settings`. They are NaN but for the cases that are marked in `only`."""
        training, model, result = (
            self._training,
            self._training.model,
            self._filtered(settings, only),
        )

        def by_copy(values: np.ndarray) -> np.ndarray:
            return values.reshape(KalmanLearner.copies, -1)[: len(settings)]

        expected, sd = (
            np.hstack(
                [by_copy(result.per_level[x])[:, self._opening], by_copy(result.per_target[y])]
            )
            for x, y in (("expected", "expected"), ("innovation_sd", "sd"))
        )
        observed, cens = training.value[self._level], training.cens[self._level]
        with np.errstate(all="ignore"):
            residual = (stabilise(model, observed, np) - expected) / sd
            outlier = unexplained(model, observed, expected, np).mistyped
            return np.stack([residual, np.log(sd), np.log(outlier), cens + np.zeros_like(sd)])


@dataclass(frozen=True)
class KalmanLearner:
    """Fits those settings that `options` leaves open."""

    options: KalmanOptions
    process_variances: tuple[float, ...] = ()

    name = KALMAN
    most_patients = 1000
    copies = len(PRIORS) + 1  # a point, and a step from it in each setting

    @property
    def covariates(self) -> tuple[str, ...]:
        return (self.options.kalman_marker,)

    def train(self, training: base.Training, folds: Bool[np.ndarray, "fit fold"]) -> base.Learned:
        evidence = _Evidence(training, self.options.kalman_marker, self._settings((), ()))

        @cache
        def at_start(*settings: FilterSettings) -> Residuals:
            return evidence.residuals(settings, training.applies)

        fits = [self._fit(training, evidence, included, at_start) for included in folds]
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

    def _fit(
        self,
        training: base.Training,
        evidence: _Evidence,
        included: np.ndarray,
        at_start: Callable[..., Residuals],
    ) -> dict[str, Any]:
        """Every fit starts from the same point, so they share the runs `at_start`."""
        own = included[training.fold] & training.applies
        rows = np.flatnonzero(own[evidence.case])
        marked, has_gap = (
            own.any() and evidence.of_cases[name][: len(own)][own].any()
            for name in ("marked", "has_gap")
        )
        names = [name for name in self._free if has_gap or name != "gap_variance"]

        def residuals(points: np.ndarray) -> Residuals:
            settings = [self._settings(names, z) for z in points]
            found = evidence.residuals(settings, own) if points[0].any() else at_start(*settings)
            return found[..., rows]

        z, converged = np.zeros(len(names)), True
        if len(rows) and len(z):
            # Sums round alike in this order, whichever other patients share the batches.
            rows = rows[np.lexsort(residuals(z[None])[:, 0])]
            z, converged = fisher_scoring(residuals, z, training.run)
        values = self._settings(names, z)._asdict()
        values[_LINK + self.options.kalman_marker] = values.pop("marker_link")
        return values | {
            "patients": float(len(np.unique(training.patient[own]))),
            "has_marker": marked,
            "converged": converged,
        }


def build(model: PopulationModel, settings: MethodSettings) -> list[base.Learner]:
    return [KalmanLearner(settings.kalman, settings.values_of(KALMAN))]


def refusal(model: PopulationModel) -> str | None:
    structure = model.structure
    if not model.error.has_sds:
        return "its filter needs one residual error whose SD follows the level alone"
    if "CL" not in structure.names:
        return "its filter lets clearance drift, and no line is named CL, VMAX or VM"
    if not model.stays_positive:
        return "its filter holds the logarithm of each amount, and one can be negative"
    if structure.equations and structure.random.intersection(structure.of_doses("ALAG")):
        return "its filter takes back a dose whose lag has changed, which needs linear kinetics"
    return None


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
