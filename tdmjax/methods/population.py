"""The population model's own forecast, which sees no level."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tdmjax.methods.base import Columns, Forecast, Method, Needs
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.pk.simulate import predict_targets, typical_eta
from tdmjax.registry import POPULATION
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
from tdmjax.vocabulary import Status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Population:
    """The typical patient with this patient's covariates and doses."""

    labels = (Label(POPULATION),)
    needs = Needs(broadcasts=True, fits_etas=False, washes_out=True)
    columns = Columns()

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        eta = typical_eta(model, case)
        return Forecast(
            level=predict_targets(model, case, eta)[None],
            status=jnp.full_like(case.fold, Status.OK)[None],
            n_levels=jnp.zeros_like(case.fold),
            eta=eta[None],
        )


def build(model: PopulationModel, settings: MethodSettings) -> list[Method]:
    return [Population()]


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    return "The population method used the typical parameters and no level."
