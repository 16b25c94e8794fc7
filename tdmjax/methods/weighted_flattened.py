"""MAP forecasts with a weight between the levels and the prior, learned from other patients.

The objective is c (data term) + (1 - c) (prior term), equation 6 of Pham et al. (2026). That is the
flattened one with the coefficient (1 - c) / c, and c = 0.5 is conventional MAP.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tdmjax.inference.kalman.transition import is_gap, pass_time
from tdmjax.inference.map.search import fit_map
from tdmjax.methods import base
from tdmjax.methods.map import FlattenedMap, forecast_from
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case, Levels, Steps
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_levels, typical_eta, walk
from tdmjax.pk.small_algebra import dot, total
from tdmjax.registry import METHODS, WEIGHTED
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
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
NEEDS = base.Needs(all_levels=True, covariates=COVARIATES, broadcasts=True)
FEWEST_PATIENTS = 20
"""The fewest that a fit may expect to learn from, given the cohort's size and its share of it."""

# The squared bias counts this many times over, besides its share of the mean squared error.
_BIAS_PENALTY = 1.5
# Divided by the number of patients, as a prior would be, this draws the weight toward 0.5.
_SIZE_PENALTY = 8.0
# A level is taken for mistyped if it departs this many times from the patient's usual multiple
# of the population's prediction.
_MISTYPED = 5.0


def typical_levels(model: NumericModel, case: Case) -> Float[Array, "level ..."]:
    """The population's prediction of each level, in mg/L."""
    return predict_levels(model, case, typical_eta(model, case))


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
        hidden = jnp.tanh(dot(self.inner, inputs[:, None]))
        return LOG_ODDS[-1] * jnp.tanh(dot(self.direct, inputs) + dot(self.outer, hidden))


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
    log_odds = jax.tree.map(lambda array: array[..., None], network).log_odds(inputs)
    error = _interpolated(errors, log_odds)
    # The norm, unlike its square, holds the network at zero until the evidence outweighs it.
    size = jnp.sqrt(sum((array**2).sum() for array in network) + 1e-6)
    return (error**2).mean() + penalties.bias * error.mean() ** 2 + penalties.size * size


def _interpolated(errors: Float[Array, "weight batch"], log_odds: Array) -> Array:
    """The error between the weights that were tried, along straight lines."""
    passed = jnp.clip((log_odds - LOG_ODDS[:-1, None]) / np.diff(LOG_ODDS)[:, None], 0, 1)
    return errors[0] + dot(jnp.diff(errors, axis=0), passed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightedFlattened:
    """The method, once `WeightLearner` has trained it.

    Attributes
    ----------
    history : "last" if the fit may use only the preceding occasion. The weight sees earlier ones.
    """

    learned: base.Learned
    history: str = field(default="last", metadata={"static": True})

    labels = (Label(WEIGHTED),)
    needs = NEEDS
    columns = base.Columns(per_fit=("objective", "weight"))

    def __call__(self, model: NumericModel, case: Case) -> base.Forecast:
        own = {name: _own_fit(array, case.fold) for name, array in self.learned.items()}
        network = Network._make(own[name] for name in Network._fields)
        known = features(case, typical_levels(model, case))
        log_odds = network.log_odds(inputs(known, own["centre"], own["scale"]))
        case = to_fit(case, self.history, own["trained"])
        fit = fit_map(model, case, jnp.exp(-log_odds)[None])
        return forecast_from(model, case, fit)._replace(
            status=jnp.where(own["trained"], fit.status, Status.TOO_FEW_TO_TRAIN),
            per_fit={"objective": fit.objective, "weight": jax.nn.sigmoid(log_odds)[None]},
        )


def to_fit(case: Case, history: str, trained: Array | bool = True) -> Case:
    """`case` with only the levels that the fit may use."""
    allowed = True if history == "all" else case.levels.occasions_ago == 0
    return case._replace(levels=case.levels._replace(used=case.levels.used & allowed & trained))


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
    """Trains `WeightedFlattened`. `history` is the study's: "last" or "all"."""

    history: str = "last"

    name = WEIGHTED
    needs = NEEDS
    most_patients = 4000
    schemes = SCHEMES

    def train(
        self,
        batches: Sequence[base.TrainingBatch],
        folds: Bool[np.ndarray, "fit fold"],
        run: base.KernelCaller,
    ) -> base.Learned:
        # Counted over the cohort, so that no status depends on how patients fall into folds.
        cohort = {patient for batch in batches for patient in batch.patient[batch.active]}
        patients = len(cohort) * folds.sum() // folds.size
        if patients < FEWEST_PATIENTS:
            return _stacked([_neutral(patients, trained=False)] * len(folds))
        examples = _joined([_examples(batch, self.history, run) for batch in batches])
        chosen = folds[:, examples.fold] & examples.sound
        return _stacked([_fit(examples.take(own), run) for own in chosen])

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
        return WeightedFlattened(learned, self.history)


def build(model: PopulationModel, settings: MethodSettings) -> list[base.Learner]:
    return [WeightLearner(settings.cases.history)]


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


def _examples(batch: base.TrainingBatch, history: str, run: base.KernelCaller) -> _Examples:
    """The batch's levels that could be forecast at every one of `LOG_ODDS`."""
    case, observed = batch.case, batch.observed
    fitted = np.asarray(to_fit(case, history).levels.used)
    forecast, known, typical = run(_at_every_weight, batch.model, case, fitted)
    level, ok = forecast.level, (forecast.status == Status.OK).all(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = 2 * (level - observed) / (level + observed)
    # A forecast on the censored side of a limit is not known to be wrong.
    errors = np.where(batch.cens * errors < 0, 0.0, errors)
    target, lane = np.nonzero(ok & np.isfinite(errors).all(axis=0))
    # The tightest prior forecasts nearly as the population does.
    sound = _sound(batch, np.concatenate([typical, level[0]]))
    fold = np.asarray(case.fold)[lane]
    return _Examples(
        known[:, lane], errors[:, target, lane], batch.patient[lane], fold, sound[target, lane]
    )


def _at_every_weight(
    model: NumericModel, case: Case, fitted: Bool[Array, "level ..."]
) -> tuple[base.Forecast, Array, Array]:
    """Forecasts from the `fitted` levels; the features; the population's prediction of levels."""
    typical, sweep = typical_levels(model, case), FlattenedMap(jnp.exp(-LOG_ODDS))
    forecast = sweep(model, case._replace(levels=case.levels._replace(used=fitted)))
    return forecast, features(case, typical), typical


def _sound(batch: base.TrainingBatch, typical: Float[np.ndarray, "sample lane"]) -> np.ndarray:
    """For each target, whether neither it nor any level before it looks mistyped."""
    levels = batch.case.levels
    values = np.concatenate([np.where(levels.used, levels.value, np.nan), batch.observed])
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.ma.masked_invalid(np.log(values / typical))
    # The population counts as one more level, which settles which of two is the odd one.
    usual = np.ma.median(np.ma.vstack([ratio, np.zeros_like(batch.patient)]), axis=0)
    odd = (np.abs(ratio - usual) > np.log(_MISTYPED)).filled(False)
    past, targets = np.split(odd, [len(levels.used)])
    return ~targets & ~past.any(axis=0)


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
