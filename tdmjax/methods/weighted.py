"""Learning the weight of `weighted-flattened` from other patients' next levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tdmjax.methods.base import forecast_batch
from tdmjax.methods.learning import Learned, Lesson, Runner
from tdmjax.methods.weighted_features import FEATURES, features
from tdmjax.methods.weighted_flattened import NAME, NEEDS, WeightedFlattened
from tdmjax.methods.weighted_network import (
    BATCH,
    LOG_ODDS,
    STEPS,
    Penalties,
    inputs,
    train_network,
    untrained,
)
from tdmjax.status import Status

FEWEST_PATIENTS = 20
"""With fewer than this to learn from, a fit is not trained."""

# The squared bias counts this many times over, besides its share of the mean squared error.
_BIAS_PENALTY = 1.5
# Divided by the number of patients, as a prior would be, this draws the weight toward 0.5.
_SIZE_PENALTY = 8.0


class _Examples(NamedTuple):
    """One for each level forecast under each scheme, with its relative error at `LOG_ODDS`."""

    features: Float[np.ndarray, "feature example"]
    errors: Float[np.ndarray, "weight example"]
    patient: Int[np.ndarray, " example"]
    fold: Int[np.ndarray, " example"]
    time: Float[np.ndarray, " example"]

    def take(self, chosen: np.ndarray) -> "_Examples":
        return _Examples._make(field[..., chosen] for field in self)


@dataclass(frozen=True)
class WeightLearner:
    """Trains `WeightedFlattened`. `history` is the study's: "last" or "all"."""

    history: str = "last"

    name = NAME
    needs = NEEDS
    most_patients = 4000

    def training_schemes(self, schemes: Sequence[str]) -> Sequence[str]:
        return schemes

    def train(
        self, lessons: Sequence[Lesson], folds: Bool[np.ndarray, "fit fold"], run: Runner
    ) -> Learned:
        if not lessons:
            return _stacked([_constant(0.0, trained=False)] * len(folds))
        fixed = [self.method(_stacked([_constant(odds)] * len(folds))) for odds in LOG_ODDS]
        examples = _joined([_examples(lesson, fixed, run) for lesson in lessons])
        return _stacked([_fit(examples.take(own[examples.fold]), run) for own in folds])

    def notices(self, learned: Learned) -> list[str]:
        if learned["trained"].all():
            return []
        return [
            f"{NAME} needs at least {FEWEST_PATIENTS} patients with a second occasion to learn "
            f"from, besides those it forecasts, and had {learned['patients'].min():.0f}. Forecasts "
            f"without that have the status {Status.TOO_FEW_TO_TRAIN.label}. Train it on a larger "
            "cohort with tdmjax train."
        ]

    def describe(self, learned: Learned) -> dict[str, Any]:
        return {"training_patients": learned["patients"].astype(int).tolist()}

    def method(self, learned: Learned) -> WeightedFlattened:
        return WeightedFlattened(learned, self.history)


def _constant(log_odds: float, trained: bool = True, patients: int = 0) -> Learned:
    """A fit that gives every case one weight. It runs in the same compiled program as any other."""
    network = untrained()._asdict()
    network["direct"][0] = np.arctanh(np.clip(log_odds / LOG_ODDS[-1], -1 + 1e-9, 1 - 1e-9))
    scaling = {"centre": np.zeros(len(FEATURES)), "scale": np.ones(len(FEATURES))}
    return network | scaling | {"trained": np.array(trained), "patients": np.array(float(patients))}


def _stacked(fits: list[Learned]) -> Learned:
    return {name: np.stack([fit[name] for fit in fits]) for name in fits[0]}


def _examples(lesson: Lesson, fixed: list[WeightedFlattened], run: Runner) -> _Examples:
    """The lesson's levels that could be forecast at every one of the `fixed` weights."""
    model, case, observed = lesson.model, lesson.case, lesson.observed
    forecasts = [run(forecast_batch, method, model, case) for method in fixed]
    level = np.concatenate([forecast.level for forecast in forecasts])
    ok = np.all([forecast.status == Status.OK for forecast in forecasts], axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = 2 * (level - observed) / (level + observed)
    target, lane = np.nonzero(ok & np.isfinite(errors).all(axis=0))
    return _Examples(
        run(features, model, case)[:, lane],
        errors[:, target, lane],
        lesson.patient[lane],
        np.asarray(case.fold)[lane],
        np.asarray(case.targets.time)[target, lane],
    )


def _joined(parts: list[_Examples]) -> _Examples:
    """In an order that does not depend on how cases were batched, and so on who else is there."""
    examples = _Examples._make(np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))
    ties = np.round([examples.features[0], examples.errors[0]], 6)
    return examples.take(np.lexsort((*ties, examples.time, examples.patient)))


def _fit(examples: _Examples, run: Runner) -> Learned:
    patients = len(np.unique(examples.patient))
    if patients < FEWEST_PATIENTS:
        return _constant(0.0, trained=False, patients=patients)
    scaling = _scaling(examples.features)
    table = inputs(examples.features, scaling["centre"][:, None], scaling["scale"][:, None], np)
    draws = np.random.default_rng(0).permutation(STEPS * BATCH).reshape(STEPS, BATCH)
    draws = draws * len(examples.patient) // draws.size  # every example equally often
    batches = (values[:, draws].swapaxes(0, 1) for values in (table, examples.errors))
    network = run(train_network, *batches, Penalties(_BIAS_PENALTY, _SIZE_PENALTY / patients))
    return _constant(0.0, patients=patients) | network._asdict() | scaling


def _scaling(features: Float[np.ndarray, "feature example"]) -> Learned:
    """Means and SDs. A feature that never varied here gets a scale that silences it elsewhere."""
    known = np.ma.masked_invalid(features)
    sd = known.std(axis=1).filled(0)
    return {"centre": known.mean(axis=1).filled(0), "scale": np.where(sd > 1e-9, sd, 1e30)}
