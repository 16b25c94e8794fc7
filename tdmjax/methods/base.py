"""What every forecasting method is, and what one that learns from other patients is besides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import ndtri

from tdmjax.pk.case import Case, case_axes
from tdmjax.pk.numeric_model import NumericModel
from tdmjax.variants import Label, VariantResult
from tdmjax.vocabulary import Status

QUANTILE_SCORES = 1.6448536269514722 * np.array([-1.5, -1, -0.5, 0, 0.5, 1, 1.5])
"""A distribution is reported by its quantiles at these standard normal scores."""
LOWER, MEDIAN, UPPER = 1, 3, 5
"""The positions of the 5%, 50% and 95% points among them."""
Learned = dict[str, np.ndarray]
"""Trained numbers. Every array has a leading axis of fits, and a case uses fit `fold % fits`."""


class Needs(NamedTuple):
    """What a method asks of the engine.

    Attributes
    ----------
    all_levels : every earlier level, whatever the study's `history` says.
    covariates : those to put in the case. They are NaN until first recorded.
    schemes : the only schemes under which it can run, or None for any.
    uses_model : False if it needs none of the model's parameters, and so none of its covariates.
    broadcasts : True asks for whole batches, with a trailing axis of cases, in place of one case.
        That is faster on a CPU than the layout that `jax.vmap` chooses.
    fits_etas : False if it never moves an eta from 0, and so needs no room for occasion effects.
    washes_out : True if it can do without doses of which nothing is left by its first level.
    sequential : True if it can go on from the `carried` that it left at a course's previous
        cut-off. A case then holds only the steps and levels since that.
    staged : True if it is not compiled whole, but is called with a `KernelCaller` besides, and
        runs programs that other methods may share. Its arrays may have spare rows of variants.
    """

    all_levels: bool = False
    covariates: tuple[str, ...] = ()
    schemes: tuple[str, ...] | None = None
    uses_model: bool = True
    broadcasts: bool = False
    fits_etas: bool = True
    washes_out: bool = False
    sequential: bool = False
    staged: bool = False


class Columns(NamedTuple):
    """The names in a method's `per_fit`, `per_target` and `per_level`."""

    per_fit: tuple[str, ...] = ()
    per_target: tuple[str, ...] = ()
    per_level: tuple[str, ...] = ()


class Forecast(NamedTuple):
    """A method's answer for one case, with a leading axis over its variants.

    Attributes
    ----------
    level : the point forecast in mg/L.
    status : `Status` codes.
    n_levels : how many levels were fitted.
    quantiles : of the future measured level, at `QUANTILE_SCORES`.
    eta : the estimated random effects.
    per_fit, per_target, per_level : further columns for the tables of fits, of forecasts and of
        fitted levels.
    carried : any arrays, for the `Case.carried` of a later batch.
    """

    level: Float[Array, "variant target ..."]
    status: Int[Array, "variant ..."]
    n_levels: Int[Array, "..."]
    quantiles: Float[Array, "variant quantile target ..."] | None = None
    eta: Float[Array, "variant eta ..."] | None = None
    per_fit: Mapping[str, Float[Array, "variant ..."]] | None = None
    per_target: Mapping[str, Float[Array, "variant target ..."]] | None = None
    per_level: Mapping[str, Float[Array, "variant level ..."]] | None = None
    carried: Any = None


class Method(Protocol):
    """A pytree whose leaves are its numbers, so that changing them compiles nothing anew.

    It may have a `first_pass`: another method, with its own needs, whose `carried` it is given.
    """

    @property
    def labels(self) -> Sequence[Label]: ...

    @property
    def needs(self) -> Needs: ...

    @property
    def columns(self) -> Columns: ...

    def __call__(self, model: NumericModel, case: Case) -> Forecast: ...


def all_needs(method: Method) -> list[Needs]:
    """Its own, and those of its first pass."""
    return [each.needs for each in (method, getattr(method, "first_pass", None)) if each]


def forecast_batch(method: Method, model: NumericModel, batch: Case) -> Forecast:
    """A method over a batch, whose last axis runs over cases."""
    if method.needs.broadcasts:
        return method(model, batch)
    return jax.vmap(lambda case: method(model, case), (case_axes(batch),), -1)(batch)


def checked(level: Any, status: Any, present: Any, xp: Any) -> tuple[Any, Any]:
    """A forecast that is not a number gets a status, and one that failed gets no number."""
    unsound = (present & ~(xp.isfinite(level) & (level > -1e-9))).any(axis=1)
    status = xp.where((status == Status.OK) & unsound, Status.NOT_FINITE, status)
    return xp.where((status == Status.OK)[:, None], xp.maximum(level, 0.0), xp.nan), status


class Training(NamedTuple):
    """The cases to learn from, with the levels that followed them.

    Attributes
    ----------
    first, cut, end : a course's first level, and those from `cut` to `end` are to be forecast.
    patient : a number for each patient, from 0.
    applies : whether the model can be applied to the case.
    value : mg/L, or the limit where censored; NaN if no fit may be given it.
    cens : 1 below the limit, -1 above it, otherwise 0.
    forecast : runs a method under some schemes, for all cases or for those that are marked.
        There the learner's `copies` of the cases follow each other, and a case's `fold` is the
        number of its copy.
    run : its results are NumPy arrays.
    """

    model: NumericModel
    first: Int[np.ndarray, " case"]
    cut: Int[np.ndarray, " case"]
    end: Int[np.ndarray, " case"]
    patient: Int[np.ndarray, " case"]
    fold: Int[np.ndarray, " case"]
    applies: Bool[np.ndarray, " case"]
    value: Float[np.ndarray, " level"]
    cens: Int[np.ndarray, " level"]
    scheme: Int[np.ndarray, " level"]
    forecast: Callable[..., list[VariantResult]]
    run: "KernelCaller"


class KernelCaller(Protocol):
    """Compiles a module-level function once, and runs it in double precision."""

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any: ...


class Learner(Protocol):
    """A method that has yet to be trained.

    Attributes
    ----------
    most_patients : training sees at most this many, chosen by a hash of their identifiers, and
        fewer where courses are long.
    copies : how many trials of its settings it runs side by side.
    covariates : those that the methods that it runs in training need.
    """

    @property
    def name(self) -> str: ...

    @property
    def covariates(self) -> Sequence[str]: ...

    @property
    def most_patients(self) -> int: ...

    @property
    def copies(self) -> int: ...

    def train(self, training: Training, folds: Bool[np.ndarray, "fit fold"]) -> Learned:
        """One fit for each row of `folds`, from the patients of those folds and from no others.

        It chooses its own schemes, so that no forecast depends on which a study asks for.
        """

    def notices(self, learned: Learned) -> list[str]:
        """What a user should know of this training, such as that it had too few patients."""

    def summary(self, learned: Learned) -> dict[str, Any]:
        """The learned settings worth reporting, as plain numbers for the manifest."""

    def method(self, learned: Learned) -> Any: ...


def spread_columns(quantiles: np.ndarray, observed: np.ndarray) -> dict[str, np.ndarray]:
    """What is scored of a forecast distribution."""
    return {"lower": quantiles[LOWER], "upper": quantiles[UPPER], "crps": crps(quantiles, observed)}


def crps(quantiles: np.ndarray, observed: np.ndarray, points: int = 40) -> np.ndarray:
    """The continuous ranked probability score: twice the pinball loss, averaged over quantiles.

    Between and beyond `QUANTILE_SCORES` the quantile is linear in the normal score, which is
    exact for a normal distribution.
    """
    probability = (np.arange(points) + 0.5) / points
    position = (ndtri(probability) - QUANTILE_SCORES[0]) / np.diff(QUANTILE_SCORES)[0]
    below = np.clip(position.astype(int), 0, len(QUANTILE_SCORES) - 2)
    score = np.zeros_like(observed)
    for p, i, share in zip(probability, below, position - below, strict=True):
        error = observed - quantiles[i] - share * (quantiles[i + 1] - quantiles[i])
        score += np.maximum(p * error, (p - 1) * error)
    return 2 * score / points
