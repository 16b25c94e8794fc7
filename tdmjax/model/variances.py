"""The covariance matrix of the etas, from a table of variances and covariances."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

_SMALLEST_EIGENVALUE = 1e-10  # of the correlation matrix; below it the inverse is mostly rounding


def eta_names(*tables: Mapping[str, float]) -> tuple[str, ...]:
    """The names that have a variance in any table, in the order written."""
    return tuple(dict.fromkeys(key for table in tables for key in table if "," not in key))


def covariance_matrix(table: Mapping[str, float], etas: Sequence[str]) -> np.ndarray:
    """The symmetric [eta, eta] matrix of a sound table, with 0 for whatever it does not list."""
    matrix = np.zeros((len(etas), len(etas)))
    for key, value in table.items():
        names = _names(key)
        row, column = etas.index(names[0]), etas.index(names[-1])
        matrix[row, column] = matrix[column, row] = value
    return matrix


def variance_problems(title: str, table: Mapping[str, float]) -> list[str]:
    """Whatever keeps `table` from being a covariance matrix."""
    problems = [f"[{title}] {key}: {problem}" for key, problem in _entry_problems(table)]
    if problems or _is_definite(covariance_matrix(table, eta_names(table))):
        return problems
    return [
        f"[{title}]: the matrix is not positive definite, so no etas can have these covariances. "
        "Check that they are covariances, not correlations."
    ]


def _names(key: str) -> list[str]:
    return [name.strip() for name in key.split(",")] if "," in key else [key]


def _entry_problems(table: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    seen = set()
    for key, value in table.items():
        names = _names(key)
        if len(names) == 1:
            if value < 0:
                yield key, f"{value:g} is negative. Give the variance of eta, the square of its SD."
        elif len(names) > 2 or names[0] == names[1] or not all(name in table for name in names):
            yield key, 'a covariance joins two names that have variances here, as in "CL,V".'
        elif frozenset(names) in seen:
            yield key, "this covariance is given twice. Keep one."
        elif value and not all(table[name] for name in names):
            yield key, "an eta of variance 0 has no covariance. Remove this line."
        seen.add(frozenset(names))


def _is_definite(matrix: np.ndarray) -> bool:
    varying = np.flatnonzero(np.diag(matrix))
    sd = np.sqrt(np.diag(matrix)[varying])
    with np.errstate(over="ignore"):
        correlation = matrix[np.ix_(varying, varying)] / sd / sd[:, None]
    return bool((np.linalg.eigvalsh(correlation.clip(-2, 2)) > _SMALLEST_EIGENVALUE).all())
