"""Index arithmetic for flat arrays that hold groups of unequal size."""

import numpy as np
from jaxtyping import Bool, Int

Index = Int[np.ndarray, "..."]


def spread(counts: Index) -> tuple[Index, Index]:
    """One entry for each thing counted: its group, and its position in that group."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def latest(marked: Bool[np.ndarray, " n"]) -> Index:
    """For each position, the last marked one at or before it, or 0 if there is none."""
    return np.maximum.accumulate(np.arange(len(marked)) * marked)


def earliest(marked: Bool[np.ndarray, " n"]) -> Index:
    """For each position, the first marked one at or after it, or the last if there is none."""
    return len(marked) - 1 - latest(marked[::-1])[::-1]


def starts(group: np.ndarray) -> Bool[np.ndarray, " n"]:
    """Whether each entry is the first of its run of equal values."""
    first = np.ones(len(group), bool)
    np.not_equal(group[1:], group[:-1], out=first[1:])
    return first
