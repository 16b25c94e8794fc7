"""What one method computes for a shard, and the order in which its batches run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tdmjax.engine.backend import launch
from tdmjax.engine.packing import Batch, Packer, Tasks
from tdmjax.methods import base
from tdmjax.methods.base import Forecast, Method
from tdmjax.runs import Index, latest
from tdmjax.vocabulary import ABSENT, SCHEMES, Status

# A batch stops iterating when one case in this many is left; those are regrouped and run again.
_UNFINISHED_ONE_IN = 16
# They are so regrouped only if they fill this many batches.
_WORTH_REGROUPING = 3

Store = Callable[[Batch, Forecast], np.ndarray]
"""Takes a batch's forecast while it is on the device, and says which lanes are `UNFINISHED`."""


class Work:
    """What one method is to compute for a shard, or for the cases that are marked in `only`.

    A scheme that leaves out none of a case's levels shares that case's task with `all`.

    Attributes
    ----------
    status : for each scheme and case, `OK` if it is to be forecast, or else why not.
    task : for each scheme and case, its position in `tasks`, or -1.
    """

    def __init__(
        self, packer: Packer, method: Method, schemes: Sequence[str], only: Any = True
    ) -> None:
        self.packer, self.method, self.cases = packer, method, packer.cases
        cases, needs = self.cases, method.needs
        self.schemes = [scheme for scheme in schemes if scheme in (needs.schemes or schemes)]
        applies = packer.histories.terms.status if needs.uses_model else np.int8(Status.OK)
        self.status = {
            x: np.where(cases.has(x) & only, applies, np.int8(ABSENT)) for x in self.schemes
        }
        under = {scheme: self._computed_under(scheme) for scheme in self.schemes}
        wanted = np.zeros((len(SCHEMES) + 1, len(cases)), bool)
        for codes in under.values():
            wanted[codes, np.arange(len(cases))] = True
        scheme, case = np.nonzero(wanted[:-1])
        position = np.full(wanted.shape, -1)
        position[scheme, case] = np.arange(len(case))
        self.tasks = Tasks(case, scheme)
        self.task = {x: position[codes, np.arange(len(cases))] for x, codes in under.items()}

    def _computed_under(self, scheme: str) -> Index:
        """For each case, the scheme of its task, or -1 if it needs none."""
        cases, needs, code = self.cases, self.method.needs, SCHEMES.index(scheme)
        wanted = self.status[scheme] == Status.OK
        if needs.sequential:  # a case needs all that come before it
            last = np.searchsorted(cases.course, cases.course, side="right") - 1
            wanted = latest(wanted)[last] >= np.arange(len(cases))
        others = np.append(0, np.cumsum(cases.is_fittable & (cases.levels.scheme != code)))
        oldest = cases.oldest(any(x.all_levels for x in base.all_needs(self.method)))
        is_same = others[cases.cut] == others[oldest]
        return np.where(wanted, np.where(is_same, SCHEMES.index("all"), code), -1)

    def _previous_tasks(self) -> Index:
        """For each task, that of the case before it under the same scheme."""
        previous = np.zeros(len(self.tasks.case) + 1, np.int64)
        for task in self.task.values():
            previous[task] = np.roll(task, 1)
        return previous

    def run(self, store: Store) -> None:
        """Forecast every task. An iterative method's slowest are run again, together."""
        pending, needs = np.arange(len(self.tasks.case)), self.method.needs
        carried = carried_from_first_pass(self.packer, self.method, self.tasks)
        source = self._previous_tasks() if needs.sequential else pending
        sizing, has_solver = self.packer.sizing, self.packer.histories.model.structure.equations
        few = _WORTH_REGROUPING * (self.packer.lanes if has_solver else sizing.lanes[-1])
        for is_last in (False, False, True):
            finishes = is_last or len(pending) < few or not needs.broadcasts
            unfinished = [pending[:0]]
            for batch in self.packer.batches(self.tasks.take(pending), needs, needs.sequential):
                batch, first = batch._replace(tasks=pending[batch.tasks]), batch.lanes[0]
                limit: Any = np.int32(0 if finishes else len(batch.tasks) // _UNFINISHED_ONE_IN)
                case = batch.case._replace(max_unfinished=limit)
                if not needs.sequential or self.cases.recent[first] > self.cases.first[first]:
                    case = case._replace(carried=carried.take(source, batch))
                forecast = forecast_of(self.packer, self.method, batch._replace(case=case))
                if needs.sequential:
                    carried.keep(batch, forecast.carried)
                unfinished.append(batch.tasks[store(batch, forecast)[: len(batch.tasks)]])
            pending = np.concatenate(unfinished)


class Carried:
    """What batches have handed on, for each task."""

    def __init__(self, size: int) -> None:
        self._size, self._table = size, None

    def keep(self, batch: Batch, carried: Any) -> None:
        if carried is None:
            return
        new = jax.tree.map(np.asarray, carried)
        # Courses that hold other numbers of occasions come after those before them are done.
        if self._table is None or _leading(self._table) != _leading(new):
            self._table = jax.tree.map(
                lambda x: np.zeros((*x.shape[:-1], self._size), x.dtype), new
            )
        for column, values in zip(*map(jax.tree.leaves, (self._table, new)), strict=True):
            column[..., batch.tasks] = values[..., : len(batch.tasks)]

    def take(self, source: Index, batch: Batch) -> Any:
        """For each lane, what was kept of the `source` of its task."""
        tasks = source[np.pad(batch.tasks, (0, len(batch.lanes) - len(batch.tasks)), mode="edge")]
        return jax.tree.map(lambda column: column.take(tasks, axis=-1), self._table)


def _leading(arrays: Any) -> list[tuple[int, ...]]:
    return [x.shape[:-1] for x in jax.tree.leaves(arrays)]


def carried_from_first_pass(packer: Packer, method: Method, tasks: Tasks) -> Carried:
    carried = Carried(len(tasks.case))
    if first_pass := getattr(method, "first_pass", None):
        for batch in packer.batches(tasks, first_pass.needs):
            carried.keep(batch, forecast_of(packer, first_pass, batch).carried)
    return carried


def forecast_of(packer: Packer, method: Method, batch: Batch) -> Forecast:
    """One batch's forecast, which stays on the device."""

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        return launch(function, packer.device, *arguments)

    if method.needs.staged:
        return method(batch.model, batch.case, run)  # type: ignore[call-arg]
    return run(base.forecast_batch, method, batch.model, batch.case)
