"""Forecasts that carry the whole posterior through the prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tdmjax.inference.posterior import with_full_likelihood
from tdmjax.inference.predictive import Predictive, continuous_predictive, discrete_predictive
from tdmjax.inference.quantiles import measured_quantiles
from tdmjax.methods import base
from tdmjax.model.population import PopulationModel, Support
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.small_algebra import dot, total
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
from tdmjax.vocabulary import Status

# A forecast is withheld if, after the last node, its estimated relative error is above this.
POOR_ERROR = 0.02
# A larger support gets no column for each of its points.
_MOST_COLUMNS = 20
_TRUE_COLUMNS = ("true_lower", "true_median", "true_upper")
_TRUE_SCORES = base.QUANTILE_SCORES[[base.LOWER, base.MEDIAN, base.UPPER]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """The posterior mean of each level, with quantiles of the true and of the measured level.

    Attributes
    ----------
    support : the points of a discrete prior, or None for the model's normal one.
    """

    support: Support | None = None

    labels = (Label("posterior"),)
    needs = base.Needs(broadcasts=True, washes_out=True)

    @property
    def columns(self) -> base.Columns:
        return base.Columns(("integration_error", *self._probability_columns), _TRUE_COLUMNS)

    @property
    def _probability_columns(self) -> list[str]:
        points = 0 if self.support is None else len(self.support.probability)
        return [f"probability_{i + 1}" for i in range(points) if points <= _MOST_COLUMNS]

    def __call__(self, model: NumericModel, case: Case) -> base.Forecast:
        model, case = with_full_likelihood(model.coarse(), case)
        if self.support is None:
            return _forecast(model, case, continuous_predictive(model, case, _TRUE_SCORES), {})
        result = discrete_predictive(model, case, self.support, _TRUE_SCORES)
        columns = zip(self._probability_columns, result.atoms.weight[:, 0], strict=False)
        return _forecast(model, case, result, dict(columns))


def build(model: PopulationModel, settings: MethodSettings) -> list[base.Method]:
    return [Posterior(model.support)]


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    return "The posterior method forecast the mean over each case's full posterior."


def _forecast(
    model: NumericModel, case: Case, result: Predictive, columns: dict[str, Array]
) -> base.Forecast:
    n_levels, error = total(case.levels.used.astype(jnp.int32)), result.error.max(axis=0)
    reasons = {Status.NO_USABLE_LEVEL: n_levels == 0, Status.POOR_INTEGRATION: error > POOR_ERROR}
    per_fit = {"integration_error": error, **columns}
    return base.Forecast(
        level=dot(result.atoms.weight, result.atoms.mean)[None],
        status=jnp.select(list(reasons.values()), list(reasons), Status.OK)[None],
        n_levels=n_levels,
        quantiles=measured_quantiles(model, result.atoms, base.QUANTILE_SCORES)[None],
        eta=jnp.where(n_levels > 0, result.eta, 0.0)[None],
        per_fit={name: value[None] for name, value in per_fit.items()},
        per_target=dict(zip(_TRUE_COLUMNS, result.quantiles[:, None], strict=True)),
    )
