"""Standard errors that hold whatever the correlation within a patient.

This is the bias-reduced sandwich (CR2) with Satterthwaite's degrees of freedom, both due to Bell
and McCaffrey, applied after weighting by the fitted covariance. In coordinates where X'V^-1 X is
the identity, a unit's share H of it is its leverage, and its score is scaled by (I - H)^-1/2.
"""

import numpy as np
from jaxtyping import Float

_FULL_LEVERAGE = 1 - 1e-7
_SLIGHT_LEVERAGE = 0.01


def cluster_robust(
    products: Float[np.ndarray, "unit column column"], estimate: Float[np.ndarray, " term"]
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's standard error and degrees of freedom; NaN where one unit alone decides it.

    Parameters
    ----------
    products
        [X y]' V^-1 [X y] within each unit.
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
