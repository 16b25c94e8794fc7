"""MAP estimates: conventional and flattened forecasts, and the fit of a whole course."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from tdmjax.inference.map.search import fit_map
from tdmjax.inference.objective import (
    information,
    marginal_deviance,
    scale_deviance,
    unit_deviance,
    without_impossible_levels,
)
from tdmjax.methods.base import Columns, Forecast, KernelCaller, Needs
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, Predicted
from tdmjax.pk.simulate import at_levels, predict_targets
from tdmjax.pk.small_algebra import dot, solve
from tdmjax.registry import CONVENTIONAL, CONVENTIONAL_ALL, FLATTENED
from tdmjax.settings.commands import MethodSettings
from tdmjax.variants import Label
from tdmjax.wording import grid_in_words

# Lists of up to this many coefficients are padded to it, and so share one compiled program.
_SHARED_COEFS = 10


@dataclass(frozen=True)
class FlattenedMap:
    """MAP forecasts with the prior term multiplied by each of `flat_coefs`, in descending order.

    Attributes
    ----------
    conventional : whether the first coefficient of 1 is reported as `conventional`.
    with_marginal : whether to add the marginal deviance at the coefficient 1, to weigh models by.
    all_levels : whether to fit every earlier level, which makes it `conventional-all`.
    """

    flat_coefs: Float[np.ndarray, " coef"]
    conventional: bool = True
    optimizer: optax.GradientTransformation | None = None
    with_marginal: bool = False
    all_levels: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(all_levels=self.all_levels, broadcasts=True, washes_out=True, staged=True)

    @property
    def labels(self) -> list[Label]:
        labels = [Label(FLATTENED, coef) for coef in self.flat_coefs.tolist()]
        if self.conventional and Label(FLATTENED, 1.0) in labels:
            name = CONVENTIONAL_ALL if self.all_levels else CONVENTIONAL
            labels[labels.index(Label(FLATTENED, 1.0))] = Label(name, 1.0)
        return labels

    @property
    def columns(self) -> Columns:
        return Columns(per_fit=("objective", "marginal") if self.with_marginal else ("objective",))

    def __call__(
        self, model: NumericModel, case: Case, run: KernelCaller, scale: Any = None
    ) -> Forecast:
        """`scale` multiplies each case's coefficients."""
        count = len(self.flat_coefs)
        coefs = self.flat_coefs[np.minimum(np.arange(max(count, _SHARED_COEFS)), count - 1)]
        scale = np.ones(len(case.fold)) if scale is None else scale
        grid = _Grid(coefs, np.int32(count), scale, self.optimizer, self.with_marginal)
        return run(map_forecasts, grid, model, case._replace(carried=None))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Grid:
    """The first `count` of `coefs`, times each case's `scale`."""

    coefs: Any
    count: Any
    scale: Any
    optimizer: optax.GradientTransformation | None = field(metadata={"static": True})
    with_marginal: bool = field(metadata={"static": True})


def map_forecasts(grid: _Grid, model: NumericModel, case: Case) -> Forecast:
    fit = fit_map(
        model.coarse(), case, grid.coefs[:, None] * grid.scale, grid.optimizer, grid.count
    )

    def forecast(row: Array, level: Array) -> Array:
        return level.at[row].set(predict_targets(model, case, fit.eta[row]))

    level = jnp.zeros((len(grid.coefs), *case.targets.time.shape))
    level = lax.fori_loop(jnp.zeros_like(grid.count), grid.count, forecast, level)
    per_fit = {"objective": fit.objective}
    if grid.with_marginal:
        at = (grid.coefs == 1).argmax()
        marginal = _marginal(model, case, fit.z[at])
        per_fit["marginal"] = jnp.full_like(fit.objective, jnp.nan).at[at].set(marginal)
    return Forecast(
        level, fit.status, fit.n_levels, eta=fit.eta[:, : model.n_etas], per_fit=per_fit
    )


def _marginal(model: NumericModel, case: Case, z: Array) -> Array:
    typical, fitted = _typical_and_fitted(model, case, model.eta(z))
    case = without_impossible_levels(model, case, typical)
    own = marginal_deviance(model, case, z, fitted, information(model, case, z))
    return own + scale_deviance(model, case)


def _typical_and_fitted(model: NumericModel, case: Case, eta: Array) -> list[Predicted]:
    """One compiled simulation serves both."""
    both = lax.map(lambda x: at_levels(model, case, x), jnp.stack([jnp.zeros_like(eta), eta]))
    return [jax.tree.map(itemgetter(row), both) for row in (0, 1)]


def build(model: PopulationModel, settings: MethodSettings) -> Iterator[FlattenedMap]:
    """`conventional` with the flattened ones, and `conventional-all` if named or needed."""
    names, conventional = settings.methods, CONVENTIONAL in settings.methods

    def fitting(coefs: list[float], conventional: bool, all_levels: bool) -> FlattenedMap:
        descending = np.array(sorted(coefs, reverse=True))
        return FlattenedMap(
            descending, conventional, settings.optimizer, settings.average_models, all_levels
        )

    flattened = settings.values_of(FLATTENED) if FLATTENED in names else ()
    if coefs := [*flattened, *([1.0] if conventional else [])]:
        yield fitting(coefs, conventional, all_levels=False)
    if CONVENTIONAL_ALL in names or (conventional and settings.on_all_levels()):
        yield fitting([1.0], conventional=True, all_levels=True)


def describe(method: str, manifest: Mapping[str, Any]) -> str:
    return {
        CONVENTIONAL: "The conventional method was maximum a posteriori (MAP) estimation.",
        CONVENTIONAL_ALL: "The conventional-all method was MAP on all earlier levels, and any "
        "method that saw them all was compared with it.",
        FLATTENED: "The flattened method multiplied the prior term of the MAP objective by "
        f"{grid_in_words(manifest['settings']['flat_coefs'])}, unsquared.",
    }[method]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimation:
    """What `fit` runs. It forecasts nothing.

    `prior_distance` is sqrt(eta' inv(Omega) eta): how many SDs the patient is from the typical one.
    `level_unit` is the model's, in mg/L: `ofv` is of levels in that unit, as NONMEM's is.
    """

    flat_coef: Any
    level_unit: Any
    etas: tuple[str, ...] = field(metadata={"static": True})
    optimizer: optax.GradientTransformation | None = field(default=None, metadata={"static": True})

    labels = (Label("fit"),)
    needs = Needs(broadcasts=True)

    @property
    def columns(self) -> Columns:
        errors = (f"se_{name}" for name in self.etas)
        per_fit = ("objective", "marginal", "ofv", "prior_distance", *errors)
        return Columns(per_fit=per_fit, per_level=("pred", "ipred"))

    def __call__(self, model: NumericModel, case: Case) -> Forecast:
        fit = fit_map(model, case, self.flat_coef, self.optimizer)
        pred, ipred = _typical_and_fitted(model, case, fit.eta)
        case = without_impossible_levels(model, case, pred)
        precision = information(model, case, fit.z, self.flat_coef)
        ofv = marginal_deviance(model, case, fit.z, ipred, precision)
        rows = model.cholesky[: len(self.etas)].reshape(-1, len(fit.z), *(1,) * case.fold.ndim)
        errors = [jnp.sqrt(dot(row, solve(precision, row + 0 * fit.z)[0])) for row in rows]
        ofv = jnp.where(self.flat_coef == 1, ofv, jnp.nan)
        values = [
            fit.objective,
            ofv + scale_deviance(model, case),
            ofv - unit_deviance(model, case, self.level_unit),
            jnp.sqrt(dot(fit.z, fit.z)),
            *errors,
        ]
        return Forecast(
            level=jnp.zeros_like(case.targets.time)[None],
            status=fit.status[None],
            n_levels=fit.n_levels,
            eta=fit.eta[None],
            per_fit={
                name: value[None] for name, value in zip(self.columns.per_fit, values, strict=True)
            },
            per_level={"pred": pred.mean[None], "ipred": ipred.mean[None]},
        )
