"""Arithmetic on runs of consecutive rows, such as the records of one course."""

import numpy as np
from jaxtyping import Bool, Int

Index = Int[np.ndarray, "..."]


def spread(counts: Index) -> tuple[Index, Index]:
    """One entry for each thing counted: its group, and its position in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def latest(marked: Bool[np.ndarray, " n"]) -> Index:
    """For each position, the last marked one at or before it; -1 before the first."""
    rows = np.flatnonzero(marked)
    return np.repeat(np.append(-1, rows), np.diff(rows, prepend=0, append=len(marked)))


def earliest(marked: Bool[np.ndarray, " n"]) -> Index:
    """For each position, the first marked one at or after it, or the last if there is none."""
    return len(marked) - 1 - np.maximum(latest(marked[::-1]), 0)[::-1]


def run_starts(group: np.ndarray) -> Bool[np.ndarray, " n"]:
    """Whether each entry is the first of its run of equal values."""
    first = np.ones(len(group), bool)
    np.not_equal(group[1:], group[:-1], out=first[1:])
    return first


def carried_forward(values: np.ndarray, opens_run: np.ndarray) -> np.ndarray:
    """Each entry's latest value within its run; NaN before the first."""
    missing = np.isnan(values)
    return values[latest(~missing | opens_run)] if missing.any() else values


def any_by(group: np.ndarray, marked: np.ndarray, groups: int) -> np.ndarray:
    """For each group, whether one of its rows is marked."""
    found = np.zeros(groups, bool)
    found[group[marked]] = True
    return found


def graded(sizes: Index, smallest: int, growth: int) -> Index:
    """The least of `smallest` times a power of `growth` that holds each size."""
    grades = smallest * growth ** np.arange(int(30 / np.log2(growth)), dtype=np.int64)
    return grades[np.searchsorted(grades, sizes)]
