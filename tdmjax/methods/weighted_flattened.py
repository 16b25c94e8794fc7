"""MAP forecasts with a weight between the levels and the prior, learned from other patients.

The objective is c (data term) + (1 - c) (prior term), equation 6 of Pham et al. (2026). That is the
flattened one with the coefficient (1 - c) / c, and c = 0.5 is conventional MAP.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tdmjax.inference.kalman.transition import is_gap, pass_time
from tdmjax.methods import base
from tdmjax.methods.map import FlattenedMap
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case, Levels, Steps
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_levels, typical_eta, walk
from tdmjax.pk.small_algebra import dot, total
from tdmjax.registry import METHODS, WEIGHTED
from tdmjax.runs import any_by, spread
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label, VariantResult
from tdmjax.vocabulary import SCHEMES, Status
from tdmjax.wording import training_in_words

COVARIATES = METHODS[WEIGHTED].covariates
FEATURES = (
    "residual",
    "residual_size",
    "residual_scatter",
    "previous_residual",
    "earlier_residual",
    "levels",
    "earlier_levels",
    "level",
    "hours_since_dose",
    "hours_of_treatment",
    "age",
    "body_weight",
    "creatinine",
    "creatinine_change",
)
LOG_ODDS = np.log(200) * np.array([-1, -0.6, -0.35, -0.15, 0, 0.15, 0.35, 0.6, 1])
"""ln(c / (1 - c)) of the weights whose errors training sees: coefficients from 200 to 0.005."""

STEPS, BATCH = 300, 512
_HIDDEN = 8
_LEARNING_RATE = 0.03
# A feature counts as at most this many SDs from its mean, which keeps extrapolation short.
_FARTHEST = 3.0
FEWEST_PATIENTS = 20
"""The fewest that a fit may expect to learn from, given the cohort's size and its share of it."""

# The squared bias counts this many times over, besides its share of the mean squared error.
_BIAS_PENALTY = 1.5
# Divided by the number of patients, as a prior would be, this draws the weight toward 0.5.
_SIZE_PENALTY = 8.0
# A level is taken for mistyped if it departs this many times from the patient's usual multiple
# of the population's prediction.
_MISTYPED = 5.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Features:
    """What the weight is chosen from, and each level's typical value. It forecasts nothing."""

    labels = (Label("features"),)
    needs = base.Needs(all_levels=True, covariates=COVARIATES, broadcasts=True, fits_etas=False)
    columns = base.Columns()

    def __call__(self, model: NumericModel, case: Case) -> base.Forecast:
        typical = predict_levels(model, case, typical_eta(model, case))
        known, none = features(case, typical), jnp.zeros_like(case.fold)
        return base.Forecast(
            level=jnp.zeros_like(case.targets.time)[None],
            status=none[None],
            n_levels=none,
            per_fit={"features": known[None]},
            per_level={"typical": typical[None]},
            carried=known,
        )


def features(case: Case, predicted: Float[Array, "level ..."]) -> Float[Array, "feature ..."]:
    """The `FEATURES` of a case, NaN where unknown.

    A residual is the relative difference between a level and its `predicted` typical value.
    Most features describe the latest occasion that has a level of the scheme.
    """
    levels = case.levels
    residuals = 2 * (levels.value - predicted) / (levels.value + predicted + 1e-30)
    latest = _latest(levels, levels.used)
    earlier = levels.used & ~latest
    previous = _latest(levels, earlier)
    residual = _mean(residuals, latest)
    age, weight, creatinine = (levels.samples.covariates[name] for name in COVARIATES)
    values = {
        "residual": residual,
        "residual_size": jnp.abs(residual),
        "residual_scatter": _mean(jnp.abs(residuals - residual), latest),
        "previous_residual": _mean(residuals, previous),
        "earlier_residual": _mean(residuals, earlier),
        "levels": jnp.log1p(total(latest.astype(float))),
        "earlier_levels": jnp.log1p(total(earlier.astype(float))),
        "level": jnp.log1p(_mean(levels.value, latest)),
        "hours_since_dose": jnp.log1p(_mean(levels.dose.since, latest)),
        "hours_of_treatment": jnp.log1p(_mean(_hours_of_treatment(case), latest)),
        "age": jnp.log1p(_mean(age, latest)),
        "body_weight": jnp.log(_mean(weight, latest)),
        "creatinine": jnp.log(_mean(creatinine, latest)),
        "creatinine_change": jnp.log(_mean(creatinine, latest) / _mean(creatinine, previous)),
    }
    return jnp.stack([values[name] for name in FEATURES])


def _hours_of_treatment(case: Case) -> Float[Array, "level ..."]:
    """From the first dose to each level; NaN once a gap of unknown length has passed."""

    def on_step(day: Array, step: Steps) -> Array:
        unknown = jnp.isnan(day) | is_gap(step)
        return jnp.where(unknown, jnp.nan, pass_time(day, step)[0])

    start, stops = jnp.zeros_like(case.steps.span[0]), case.levels.samples.stop
    return 24 * walk(start, case.steps, stops, None, on_step, lambda day, _: (day, day))[1]


def _latest(levels: Levels, among: Array) -> Array:
    """Those of `among` that are from the most recent occasion."""
    ago = jnp.where(among, levels.occasions_ago, jnp.inf)
    return among & (ago == ago.min(axis=0))


def _mean(values: Array, among: Array) -> Array:
    return total(jnp.where(among, values, 0.0)) / total(among.astype(float))


class Network(NamedTuple):
    """A straight line plus one tanh layer, on standardised features and a constant.

    Either kind of array may have a trailing axis of cases. With `direct` and `outer` at zero, the
    weight is 0.5.
    """

    direct: Float[Array, "input ..."]
    inner: Float[Array, "input hidden ..."]
    outer: Float[Array, "hidden ..."]

    def log_odds(self, inputs: Float[Array, "input ..."]) -> Float[Array, "..."]:
        """ln(c / (1 - c)), within the range of `LOG_ODDS`."""
        product = partial(jnp.einsum, "i...,i...->...")
        hidden = jnp.tanh(jnp.einsum("ih...,i...->h...", self.inner, inputs))
        return LOG_ODDS[-1] * jnp.tanh(product(self.direct, inputs) + product(self.outer, hidden))


class Penalties(NamedTuple):
    """The multiples of bias^2 and |network| that are added to the mean squared error."""

    bias: float
    size: float


def inputs(features: Any, centre: Any, scale: Any, xp: Any = jnp) -> Any:
    """A constant, then the features in SDs from their means. An unknown one is at its mean."""
    scores = xp.clip((features - centre) / scale, -_FARTHEST, _FARTHEST)
    return xp.concatenate([xp.ones_like(scores[:1]), xp.nan_to_num(scores)])


def untrained() -> Network:
    size = 1 + len(FEATURES)
    inner = np.random.default_rng(0).normal(0, size**-0.5, (size, _HIDDEN))
    return Network._make([np.zeros(size), inner, np.zeros(_HIDDEN)])


def train_network(
    inputs: Float[Array, "step input batch"],
    errors: Float[Array, "step weight batch"],
    penalties: Penalties,
) -> Network:
    """Adam over batches drawn beforehand, so that one compilation serves cohorts of every size."""
    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, STEPS))

    def step(state: tuple[Any, Any], batch: tuple[Array, Array]) -> tuple[Any, None]:
        network, memory = state
        updates, memory = optimizer.update(jax.grad(_loss)(network, *batch, penalties), memory)
        return (optax.apply_updates(network, updates), memory), None

    return lax.scan(step, (untrained(), optimizer.init(untrained())), (inputs, errors))[0][0]


def _loss(network: Network, inputs: Array, errors: Array, penalties: Penalties) -> Array:
    error = _interpolated(errors, network.log_odds(inputs))
    # The norm, unlike its square, holds the network at zero until the evidence outweighs it.
    size = jnp.sqrt(sum((array**2).sum() for array in network) + 1e-6)
    return (error**2).mean() + penalties.bias * error.mean() ** 2 + penalties.size * size


def _interpolated(errors: Float[Array, "weight batch"], log_odds: Array) -> Array:
    """The error between the weights that were tried, along straight lines."""
    passed = jnp.clip((log_odds - LOG_ODDS[:-1, None]) / np.diff(LOG_ODDS)[:, None], 0, 1)
    return errors[0] + dot(jnp.diff(errors, axis=0), passed)


@dataclass(frozen=True)
class WeightedFlattened:
    """The method, once `WeightLearner` has trained it.

    The weight sees all earlier levels, and the fit those that the study's `history` allows.
    """

    learned: base.Learned

    labels = (Label(WEIGHTED),)
    needs = base.Needs(broadcasts=True, washes_out=True, staged=True)
    columns = base.Columns(per_fit=("objective", "weight"))
    first_pass = Features()

    def __call__(self, model: NumericModel, case: Case, run: base.KernelCaller) -> base.Forecast:
        coef, trained = map(np.asarray, run(_coefficients, self.learned, case.carried, case.fold))
        forecast = FlattenedMap(np.ones(1))(model, case, run, scale=coef)
        return forecast._replace(
            status=np.where(trained, forecast.status, Status.TOO_FEW_TO_TRAIN),  # type: ignore[arg-type]
            n_levels=trained * np.asarray(forecast.n_levels),
            per_fit={**(forecast.per_fit or {}), "weight": 1 / (1 + coef[None])},
        )


def _coefficients(learned: base.Learned, features: Array, fold: Array) -> tuple[Array, Array]:
    """Each case's flattening coefficient, and whether its fit could be trained."""
    own = {name: _own_fit(array, fold) for name, array in learned.items()}
    network = Network._make(own[name] for name in Network._fields)
    log_odds = network.log_odds(inputs(features, own["centre"], own["scale"]))
    return jnp.exp(-log_odds), own["trained"]


def _own_fit(by_fit: ArrayLike, fold: Array) -> Array:
    """The numbers of the fit that left out this fold, with any axis of cases last."""
    return jnp.take(jnp.moveaxis(by_fit, 0, -1), fold, axis=-1, mode="wrap")


class _Examples(NamedTuple):
    """One for each level forecast under each scheme, with its relative error at `LOG_ODDS`.

    It is `sound` unless that level, or one before it, looks mistyped.
    """

    features: Float[np.ndarray, "feature example"]
    errors: Float[np.ndarray, "weight example"]
    patient: Int[np.ndarray, " example"]
    fold: Int[np.ndarray, " example"]
    sound: Bool[np.ndarray, " example"]

    def take(self, chosen: np.ndarray) -> "_Examples":
        return _Examples._make(field[..., chosen] for field in self)


@dataclass(frozen=True)
class WeightLearner:
    """Trains `WeightedFlattened`."""

    name = WEIGHTED
    covariates = COVARIATES
    most_patients, copies = 4000, 1

    def train(self, training: base.Training, folds: Bool[np.ndarray, "fit fold"]) -> base.Learned:
        # Counted over the cohort, so that no status depends on how patients fall into folds.
        patients = len(np.unique(training.patient[training.applies])) * folds.sum() // folds.size
        if patients < FEWEST_PATIENTS:
            return _stacked([_neutral(patients, trained=False)] * len(folds))
        known = training.forecast(Features(), SCHEMES)
        swept = training.forecast(FlattenedMap(np.exp(-LOG_ODDS)), SCHEMES)
        typical, count = known[0].per_level["typical"], len(LOG_ODDS)
        parts = (
            _examples(training, own, swept[i * count : (i + 1) * count], typical)
            for i, own in enumerate(known)
        )
        examples = _joined(list(parts))
        chosen = folds[:, examples.fold] & examples.sound
        return _stacked([_fit(examples.take(own), training.run) for own in chosen])

    def notices(self, learned: base.Learned) -> list[str]:
        if learned["trained"].all():
            return []
        return [
            f"{WEIGHTED} needs at least {FEWEST_PATIENTS} patients with a second occasion to learn "
            f"from, besides those it forecasts, and had {learned['patients'].min():.0f}. Its "
            f"forecasts have the status {Status.TOO_FEW_TO_TRAIN.label}. Train it on a larger "
            "cohort with tdmjax train."
        ]

    def summary(self, learned: base.Learned) -> dict[str, Any]:
        return {"training_patients": learned["patients"].astype(int).tolist()}

    def method(self, learned: base.Learned) -> WeightedFlattened:
        return WeightedFlattened(learned)


def build(model: PopulationModel, settings: MethodSettings) -> list[base.Learner]:
    return [WeightLearner()]


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    return (
        "The weighted-flattened method balanced levels and prior by a weight that a small neural "
        "network chose for each case from all earlier levels. It is an analogue of the unpublished "
        f"learner of Pham et al. (2026), and was {training_in_words(manifest, method)}."
    )


def _neutral(patients: int, trained: bool = True) -> base.Learned:
    """A fit that gives every case the weight 0.5."""
    network = untrained()._asdict()
    scaling = {"centre": np.zeros(len(FEATURES)), "scale": np.ones(len(FEATURES))}
    return network | scaling | {"trained": np.array(trained), "patients": np.array(float(patients))}


def _stacked(fits: list[base.Learned]) -> base.Learned:
    return {name: np.stack([fit[name] for fit in fits]) for name in fits[0]}


def _examples(
    training: base.Training, known: VariantResult, swept: list[VariantResult], typical: np.ndarray
) -> _Examples:
    """The levels that could be forecast under one scheme at every one of `LOG_ODDS`."""
    case, position = spread(training.end - training.cut)
    target, level = training.cut[case] + position, np.array([one.forecast for one in swept])
    observed = training.value[target]
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = 2 * (level - observed) / (level + observed)
    # A forecast on the censored side of a limit is not known to be wrong.
    errors = np.where(training.cens[target] * errors < 0, 0.0, errors)
    scheme = known.variant.levels
    used = (training.scheme == SCHEMES.index(scheme)) | (scheme == "all")
    # The tightest prior forecasts nearly as the population does.
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = (
            np.log(np.where(used, training.value / typical, np.nan)),
            np.log(observed / level[0]),
        )
    columns = (
        known.per_fit["features"][:, case],
        errors,
        training.patient[case],
        training.fold[case],
    )
    return _Examples(*columns, _sound(training, case, *ratios)).take(
        np.flatnonzero(np.isfinite(errors).all(axis=0))
    )


def _sound(
    training: base.Training, case: np.ndarray, of_levels: np.ndarray, of_targets: np.ndarray
) -> np.ndarray:
    """For each target, whether neither it nor any level before it looks mistyped.

    Each has its ln(measured / typical). The population counts as one more level of every case,
    which settles which of two is the odd one.
    """
    cases, (past, position) = len(training.cut), spread(training.cut - training.first)
    ratio = np.concatenate(
        [of_levels[training.first[past] + position], of_targets, np.zeros(cases)]
    )
    ratio, owner = (
        np.where(np.isfinite(ratio), ratio, np.nan),
        np.concatenate([past, case, np.arange(cases)]),
    )
    order, count = np.lexsort((ratio, owner)), np.bincount(owner[~np.isnan(ratio)])
    start = np.searchsorted(owner[order], np.arange(cases))
    usual = (ratio[order[start + (count - 1) // 2]] + ratio[order[start + count // 2]]) / 2
    odd = np.abs(ratio - usual[owner]) > np.log(_MISTYPED)
    return ~odd[len(past) : -cases] & ~any_by(past, odd[: len(past)], cases)[case]


def _joined(parts: list[_Examples]) -> _Examples:
    """In an order that depends on neither the patients' names nor how cases were batched."""
    examples = _Examples._make(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))
    return examples.take(np.lexsort(np.round([*examples.errors, *examples.features], 6)))


def _fit(examples: _Examples, run: base.KernelCaller) -> base.Learned:
    patients = len(np.unique(examples.patient))
    if not patients:
        return _neutral(0)
    scaling = _scaling(examples.features)
    table = inputs(examples.features, scaling["centre"][:, None], scaling["scale"][:, None], np)
    # One order, repeated: each batch makes up for the last, so the order hardly matters.
    draws = np.resize(np.random.default_rng(0).permutation(len(examples.patient)), (STEPS, BATCH))
    batches = (values[:, draws].swapaxes(0, 1) for values in (table, examples.errors))
    network = run(train_network, *batches, Penalties(_BIAS_PENALTY, _SIZE_PENALTY / patients))
    return _neutral(patients) | network._asdict() | scaling


def _scaling(features: Float[np.ndarray, "feature example"]) -> base.Learned:
    """Means and SDs. A feature that never varied here gets a scale that silences it elsewhere."""
    known = np.ma.masked_invalid(features)
    sd = known.std(axis=1).filled(0)
    return {"centre": known.mean(axis=1).filled(0), "scale": np.where(sd > 1e-9, sd, 1e30)}
