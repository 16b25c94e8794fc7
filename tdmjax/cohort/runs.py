"""Arithmetic on runs of consecutive rows, such as the records of one course."""

import numpy as np


def run_starts(labels: np.ndarray) -> np.ndarray:
    """True at the first row and wherever the label differs from the one before."""
    starts = np.ones(len(labels), bool)
    np.not_equal(labels[1:], labels[:-1], out=starts[1:])
    return starts


def latest(marked: np.ndarray) -> np.ndarray:
    """For each row, the last marked row at or before it; -1 before the first."""
    rows = np.flatnonzero(marked)
    return np.repeat(np.append(-1, rows), np.diff(rows, prepend=0, append=len(marked)))


def any_by(group: np.ndarray, marked: np.ndarray, groups: int) -> np.ndarray:
    """For each group, whether one of its rows is marked."""
    found = np.zeros(groups, bool)
    found[group[marked]] = True
    return found
