"""From the names in the settings, and a user's own functions, to methods that are ready to run."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from numbers import Real
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdmjax.errors import InputError
from tdmjax.methods.base import QUANTILE_SCORES, Columns, Forecast, Learner, Method, Needs
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.registry import METHODS
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
from tdmjax.vocabulary import Status


def module_of(method: str) -> ModuleType:
    """The module of a built-in method.

    Its `build(model, settings)` gives the `Method`s or `Learner`s of those of its methods that the
    settings name. Its `describe(method, manifest)` gives a sentence for the report. It may have
    a `refusal(model)`.
    """
    return import_module(f"tdmjax.methods.{METHODS[method].module}")


def refusal(method: Any, model: PopulationModel) -> str | None:
    """Why a built-in method cannot run under this model, if it cannot."""
    module = module_of(method) if isinstance(method, str) else None
    return module.refusal(model) if module and hasattr(module, "refusal") else None


def applicable_methods(
    models: Sequence[PopulationModel], settings: MethodSettings
) -> tuple[tuple[Any, ...], list[str]]:
    """The methods that can run under some model, and a notice of each that cannot under one.

    A method that was asked for by name is refused.
    """
    reasons = {
        (x, model.name): refusal(x, model)
        for x in METHODS
        if x in settings.methods
        for model in models
    }
    refused = {pair: reason for pair, reason in reasons.items() if reason}
    usual = type(settings).model_fields["methods"].default
    for (name, model), reason in refused.items():
        if name not in usual or not all(x in settings.methods for x in usual):
            raise InputError(
                f"methods: {name} cannot run under {model}, since {reason}. Leave it out."
            )
    idle = {name for name, _ in refused if all((name, model.name) in refused for model in models)}
    kept = tuple(x for x in settings.methods if callable(x) or x not in idle)
    return kept, [
        f"{model}: {name} is left out, since {reason}." for (name, model), reason in refused.items()
    ]


def build_methods(
    model: PopulationModel, settings: MethodSettings
) -> tuple[list[Method], list[Learner]]:
    """Those that are ready to run, the user's own last, and those that must be trained first."""
    names = [name for name in METHODS if name in settings.methods and not refusal(name, model)]
    modules = dict.fromkeys(map(module_of, names))
    built = [one for module in modules for one in module.build(model, settings)]
    learners = [one for one in built if hasattr(one, "train")]
    return [one for one in built if not hasattr(one, "train")] + _own_methods(settings), learners


def _own_methods(settings: MethodSettings) -> list[Method]:
    methods = [as_method(given) for given in settings.methods if callable(given)]
    labels = [label for method in methods for label in method.labels]
    for label in labels:
        if label.method in METHODS or labels.count(label) > 1:
            raise InputError(
                f'methods: two are named "{label.method}". '
                "Rename your function, or use tdmjax.method(function, name=...)."
            )
    return methods


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OwnMethod:
    """Compiled once for each `run`, since a program fixes the variables that its function read."""

    function: Callable[[NumericModel, Case], Any] = field(metadata={"static": True})
    name: str = field(metadata={"static": True})
    needs: Needs = field(metadata={"static": True})
    run: str | None = field(default=None, metadata={"static": True})

    columns = Columns()

    @property
    def labels(self) -> list[Label]:
        return [Label(self.name)]

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        answer = self.function(model, case)
        is_pair = isinstance(answer, tuple) and len(answer) == 2
        level, quantiles = answer if is_pair else (answer, None)
        shape = case.targets.present.shape
        return Forecast(
            level=self._shaped(level, shape, "a forecast for each of case.targets"),
            status=jnp.array([Status.OK]),
            n_levels=case.levels.used.sum(),
            quantiles=None
            if quantiles is None
            else self._shaped(quantiles, (len(QUANTILE_SCORES), *shape), "[quantile, target]"),
        )

    def _shaped(self, answer: Any, shape: tuple[int, ...], wanted: str) -> jax.Array:
        numeric = isinstance(answer, jax.Array | np.ndarray | Real)
        if not numeric or jnp.shape(answer) not in (shape, ()):
            got = f"shape {jnp.shape(answer)}" if numeric else f"a {type(answer).__name__}"
            raise InputError(
                f"The method {self.name} returned {got}. "
                f"Return {wanted}, as an array of shape {shape}."
            )
        return jnp.broadcast_to(jnp.asarray(answer, float), shape)[None]


def method(
    function: Callable[[NumericModel, Case], Any],
    *,
    name: str | None = None,
    all_levels: bool = False,
    covariates: str | Sequence[str] = (),
) -> Method:
    """A forecasting method from `function(model, case)`, written with JAX for one case.

    The function returns a forecast (mg/L) for each of `case.targets`, or that and the quantiles
    of the measured level at `QUANTILE_SCORES`. NaN marks a case that it cannot forecast.

    Parameters
    ----------
    all_levels : give it every earlier level, whatever the study's `history` says.
    covariates : cohort columns to put in the case. One that the cohort lacks is NaN.
    """
    columns = [covariates] if isinstance(covariates, str) else covariates
    needs = Needs(all_levels, tuple(column.upper() for column in columns))
    return OwnMethod(function, name or getattr(function, "__name__", "own"), needs)


def as_method(given: Any) -> Method:
    """A user's function or `Method`, ready for one run."""
    own = given if hasattr(given, "labels") else method(given)
    if isinstance(own, OwnMethod):
        return replace(own, run=own.run or uuid.uuid4().hex)
    if jax.tree_util.all_leaves([own]):
        raise InputError(
            f"methods: JAX does not know the class {type(own).__name__}. "
            "Make it a frozen dataclass under @jax.tree_util.register_dataclass."
        )
    return own
