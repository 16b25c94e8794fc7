"""Forecasts that carry the whole posterior through the prediction."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array
from scipy.special import ndtr

from tdmjax.inference.posterior import posterior_nodes, with_full_likelihood
from tdmjax.inference.predictive import Predictive, predictive
from tdmjax.inference.quantiles import (
    Atoms,
    binned_quantiles,
    measured_quantiles,
    weighted_quantiles,
)
from tdmjax.methods.base import (
    LOWER,
    MEDIAN,
    QUANTILE_SCORES,
    UPPER,
    Columns,
    Forecast,
    Label,
    Needs,
)
from tdmjax.model.population import PopulationModel, Support
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_targets
from tdmjax.pk.small_algebra import dot, total
from tdmjax.status import Status

# A forecast is withheld if, after the last node, its estimated relative error is above this.
POOR_ERROR = 0.02
# A larger support gets no column for each of its points.
_MOST_COLUMNS = 20
_TRUE_COLUMNS = ("true_lower", "true_median", "true_upper")
_TRUE_PROBABILITIES = ndtr(QUANTILE_SCORES[[LOWER, MEDIAN, UPPER]])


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
    needs = Needs()

    @property
    def columns(self) -> Columns:
        return Columns(("integration_error", *self._probability_columns), _TRUE_COLUMNS)

    @property
    def _probability_columns(self) -> list[str]:
        points = 0 if self.support is None else len(self.support.probability)
        return [f"probability_{i + 1}" for i in range(points) if points <= _MOST_COLUMNS]

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        model, case = with_full_likelihood(model, case)
        if self.support is None:
            result = predictive(model, case)
            return _forecast(
                model, case, result, binned_quantiles(result.atoms, _TRUE_PROBABILITIES), {}
            )
        eta, weight = posterior_nodes(model, case, self.support)
        level = predict_targets(model, case, eta).swapaxes(0, 1)
        atoms = Atoms(weight[:, None], level, jnp.zeros_like(level))
        exact = Predictive(
            atoms, (weight * eta).sum(axis=1), atoms.sd[0], jnp.zeros_like(case.fold, bool)
        )
        true = weighted_quantiles(level, atoms.weight, _TRUE_PROBABILITIES)
        columns = {name: weight[i] for i, name in enumerate(self._probability_columns)}
        return _forecast(model, case, exact, true, columns)


def posterior_method(model: PopulationModel) -> Posterior:
    """The method for this model's prior, discrete or continuous."""
    return Posterior(model.support)


def _forecast(
    model: NumericModel, case: Case, result: Predictive, true: Array, per_fit: dict[str, Array]
) -> Forecast:
    n_levels, error = total(case.levels.used.astype(jnp.int32)), result.error.max(axis=0)
    status = jnp.select(
        [n_levels == 0, result.unfinished, error > POOR_ERROR],
        [Status.NO_USABLE_LEVEL, Status.UNFINISHED, Status.POOR_INTEGRATION],
        Status.OK,
    )
    return Forecast(
        level=dot(result.atoms.weight, result.atoms.mean)[None],
        status=status[None],
        n_levels=n_levels,
        quantiles=measured_quantiles(model, result.atoms, QUANTILE_SCORES)[None],
        eta=jnp.where(n_levels > 0, result.eta, 0.0)[None],
        per_fit={
            name: value[None] for name, value in ({"integration_error": error} | per_fit).items()
        },
        per_target=dict(zip(_TRUE_COLUMNS, true[:, None], strict=True)),
    )
