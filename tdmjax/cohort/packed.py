"""A shard in about a third of its memory, for the wait between its checking and its use."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tdmjax.cohort.cohort import Cohort
from tdmjax.runs import run_starts


class _Runs(NamedTuple):
    """A column as each run's value and length, or with no `lengths`, as it was."""

    values: Any
    lengths: np.ndarray | None = None

    @classmethod
    def of(cls, column: pd.Series) -> "_Runs":
        if not isinstance(column.dtype, np.dtype):
            return cls(column.array)
        values = column.to_numpy()
        opens = run_starts(values.view(f"u{values.itemsize}"))  # as bits, NaN equals NaN
        if 2 * np.count_nonzero(opens) > len(values):
            return cls(values)
        starts = np.flatnonzero(opens)
        return cls(values[starts], np.diff(starts, append=len(values)).astype(np.int32))

    def expanded(self) -> Any:
        return self.values if self.lengths is None else self.values.repeat(self.lengths)


class Packed:
    """Most columns seldom change from one record to the next, so they are run-length encoded."""

    def __init__(self, shard: Cohort) -> None:
        self._courses, self._index = shard.courses, shard.events.index
        self._frames = [
            {name: _Runs.of(column) for name, column in frame.items()}
            for frame in (shard.events, shard.covariates)
        ]
        arrays = (x for frame in self._frames for runs in frame.values() for x in runs)
        self.nbytes = sum(array.nbytes for array in arrays if array is not None)

    def unpacked(self) -> Cohort:
        events, covariates = (
            pd.DataFrame({x: runs.expanded() for x, runs in frame.items()}, self._index, copy=False)
            for frame in self._frames
        )
        return Cohort(self._courses, events, covariates)
