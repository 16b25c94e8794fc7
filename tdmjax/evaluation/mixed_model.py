"""Linear regression with a random intercept for each patient, and its robust standard errors.

With y = X beta + b + e and g = var(b) / var(e), a patient with n rows whose columns [X y] sum to s
contributes [X y]'[X y] - g s s' / (1 + n g) to the weighted cross-products. Their blocks are
A = X'V^-1 X and the residual sum of squares r, and over N rows and p terms the criterion is

    sum of ln(1 + n g) + ln det A + (N - p) (1 + ln(2 pi r / (N - p))).

Robust errors come from the bias-reduced sandwich (CR2) with Satterthwaite's degrees of freedom,
both due to Bell and McCaffrey, applied after weighting by the fitted covariance. In coordinates
where X'V^-1 X is the identity, a unit's share H of it is its leverage, and its score is scaled by
(I - H)^-1/2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

_RATIOS = np.concatenate([[0.0], np.logspace(-6, 6, 25)])
_FLAT = 1e-7
_COLLINEAR = 1e-10
"""A column is redundant if those before it leave less than this share of its sum of squares."""
_FULL_LEVERAGE = 1 - 1e-7
_SLIGHT_LEVERAGE = 0.01


@dataclass(frozen=True)
class ClusteredSums:
    """All that the model needs of a table whose first column is the intercept.

    Attributes
    ----------
    products : the cross-products of the columns within each unit. Units hold whole patients.
    sums : the sums of the columns for each patient, who has at least one row.
    """

    products: Float[np.ndarray, "unit column column"]
    sums: Float[np.ndarray, "column patient"]
    unit: Int[np.ndarray, " patient"]

    @cached_property
    def total(self) -> Float[np.ndarray, "column column"]:
        return self.products.sum(axis=0)

    @cached_property
    def by_size(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct n, how many patients have it, and the sum of their s s'."""
        sizes, size, counts = np.unique(self.sums[0], return_inverse=True, return_counts=True)
        return sizes, counts, products_within(self.sums, size, len(sizes))

    def independent(self, columns: Sequence[int]) -> list[int]:
        """Those of `columns` that are not linear combinations of the ones before them."""
        left, kept = self.total[np.ix_(columns, columns)], []
        for at, column in enumerate(columns):
            if left[at, at] > _COLLINEAR * self.total[column, column]:
                left = left - np.outer(left[at], left[at]) / left[at, at]
                kept.append(column)
        return kept


@dataclass(frozen=True)
class MixedFit:
    """A fitted model. `theta` is the between-patient SD as a multiple of the residual `sigma`."""

    estimate: Float[np.ndarray, " term"]
    model_se: Float[np.ndarray, " term"]
    robust_se: Float[np.ndarray, " term"]
    robust_df: Float[np.ndarray, " term"]
    theta: float
    sigma: float
    criterion: float


def fit_random_intercept(data: ClusteredSums, terms: Sequence[int], response: int) -> MixedFit:
    """Regress one column on others, all of which must be linearly independent."""
    columns = [*terms, response]
    profile = _Profile(data, columns)
    variance_ratio = profile.best_ratio()
    inverse, estimate, residual = profile.solve(np.array(variance_ratio))
    variance = residual / profile.freedom
    robust = cluster_robust(_weighted_products(data, columns, variance_ratio), estimate)
    return MixedFit(
        estimate,
        np.sqrt(variance * np.diag(inverse)),
        *robust,
        theta=float(np.sqrt(variance_ratio)),
        sigma=float(np.sqrt(variance)),
        criterion=profile.criterion(variance_ratio),
    )


class _Profile:
    """The criterion as a function of g alone. Its cost does not grow with the patients."""

    def __init__(self, data: ClusteredSums, columns: list[int]) -> None:
        self._sizes, self._counts, outer = data.by_size
        self._outer, self._total = _select(outer, columns), _select(data.total, columns)
        self.freedom = data.total[0, 0] - (len(columns) - 1)

    def solve(self, ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse of A, beta and r, for one g or several."""
        shrinkage = ratio[..., None] / (1 + ratio[..., None] * self._sizes)
        products = self._total - np.tensordot(shrinkage, self._outer, 1)
        inverse, moment = np.linalg.inv(products[..., :-1, :-1]), products[..., :-1, -1]
        estimate = (inverse @ moment[..., None])[..., 0]
        return inverse, estimate, products[..., -1, -1] - np.vecdot(estimate, moment)

    def criterion(self, ratio: float) -> float:
        inverse, _, residual = self.solve(np.array(ratio))
        determinants = self._counts @ np.log1p(ratio * self._sizes) - np.linalg.slogdet(inverse)[1]
        return float(
            determinants + self.freedom * (1 + np.log(2 * np.pi * residual / self.freedom))
        )

    def slope(self, ratio: float | np.ndarray) -> np.ndarray:
        """The derivative of the criterion, whose root can be found to full precision."""
        ratio = np.asarray(ratio)
        inverse, estimate, residual = self.solve(ratio)
        weight = 1 / (1 + ratio[..., None] * self._sizes)
        fall = np.tensordot(weight**2, self._outer, 1)
        contrast = np.concatenate([-estimate, np.ones((*ratio.shape, 1))], axis=-1)
        residual_fall = np.vecdot(contrast, (fall @ contrast[..., None])[..., 0])
        determinant_fall = (inverse * fall[..., :-1, :-1]).sum(axis=(-2, -1))
        rise = weight @ (self._counts * self._sizes)
        return rise - determinant_fall - self.freedom * residual_fall / residual

    def best_ratio(self) -> float:
        """The lowest of all local minima; zero where the data cannot tell one g from another."""
        from scipy.optimize import brentq  # slow to import, and only a regression needs it

        slopes = self.slope(_RATIOS)
        if np.abs(slopes).max() < _FLAT * self.freedom:
            return 0.0
        falling = slopes < 0
        turns = np.flatnonzero(falling[:-1] & ~falling[1:])
        roots = [brentq(self.slope, *_RATIOS[at : at + 2], xtol=1e-14, rtol=1e-11) for at in turns]
        ends = [end for end, holds in ((0.0, ~falling[0]), (_RATIOS[-1], falling[-1])) if holds]
        return float(min(ends + roots, key=self.criterion))


def _weighted_products(data: ClusteredSums, columns: list[int], ratio: float) -> np.ndarray:
    """[X y]' V^-1 [X y] within each unit."""
    shrunk = data.sums[columns]
    shrunk *= np.sqrt(ratio / (1 + ratio * data.sums[0]))
    return _select(data.products, columns) - products_within(shrunk, data.unit, len(data.products))


def products_within(columns: np.ndarray, group: np.ndarray, groups: int) -> np.ndarray:
    """The cross-products of the columns within each group.

    Groups of equal size are multiplied together, so that the loop is over few distinct sizes.
    """
    order = np.argsort(group.astype(np.min_scalar_type(groups)), kind="stable")
    sizes = np.bincount(group, minlength=groups)
    starts, products = np.cumsum(sizes) - sizes, np.empty((groups, len(columns), len(columns)))
    for size in np.unique(sizes):
        alike = np.flatnonzero(sizes == size)
        blocks = columns[:, order[starts[alike, None] + np.arange(size)]].swapaxes(0, 1)
        products[alike] = blocks @ blocks.swapaxes(1, 2)
    return products


def _select(products: np.ndarray, columns: list[int]) -> np.ndarray:
    return products.take(columns, axis=-2).take(columns, axis=-1)


def cluster_robust(
    products: Float[np.ndarray, "unit column column"], estimate: Float[np.ndarray, " term"]
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's standard error and degrees of freedom; NaN where one unit alone decides it.

    Parameters
    ----------
    products : [X y]' V^-1 [X y] within each unit.
    """
    information = products[:, :-1, :-1]
    whiten = np.linalg.inv(np.linalg.cholesky(information.sum(axis=0)))
    leverage = whiten @ information @ whiten.T
    score = (products[:, :-1, -1] - information @ estimate) @ whiten.T
    loading = _inverse_root(leverage) @ whiten
    se = np.sqrt((np.einsum("uk,ukt->ut", score, loading) ** 2).sum(axis=0))
    mean, mean_square = _moments(leverage, loading)
    # Under the fitted model the estimated variance is unbiased, unless a unit has full leverage.
    known = mean > 0.5 * (whiten**2).sum(axis=0)
    freedom = mean**2 / np.where(known, mean_square, np.nan)
    return np.where(known, se, np.nan), freedom


def _inverse_root(leverage: Float[np.ndarray, "unit term term"]) -> np.ndarray:
    """(I - H)^-1/2, and zero in any direction where H is 1.

    Where leverage is slight, as with many patients, a short series is within 3e-9 and much faster.
    """
    identity = np.eye(leverage.shape[-1])
    root = identity + leverage @ (identity / 2 + leverage @ (3 / 8 * identity + 5 / 16 * leverage))
    heavy = np.linalg.matrix_norm(leverage) > _SLIGHT_LEVERAGE
    values, vectors = np.linalg.eigh(leverage[heavy])
    scale = 1 / np.sqrt(np.where(values < _FULL_LEVERAGE, 1 - values, np.inf))
    root[heavy] = (vectors * scale[:, None]) @ vectors.swapaxes(1, 2)
    return root


def _moments(leverage: np.ndarray, loading: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """tr(G) and tr(G G) for each term, where G is the covariance of the units' scaled scores."""
    spill = leverage @ loading
    own, lost = np.einsum("ukt,ukt->ut", loading, spill), np.einsum("ukt,ukt->ut", spill, spill)
    by_term = np.ascontiguousarray(spill.transpose(2, 1, 0))
    shared = ((by_term @ by_term.swapaxes(1, 2)) ** 2).sum(axis=(1, 2))
    return (own - lost).sum(axis=0), (own**2 - 2 * own * lost).sum(axis=0) + shared
