"""One method's batches, put back in the order of cases as a result for each variant."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from tdmjax.engine.packing import Batch
from tdmjax.engine.work import Work
from tdmjax.methods import base
from tdmjax.methods.base import Forecast
from tdmjax.runs import Index, spread
from tdmjax.variants import Arrays, Label, Variant, VariantResult
from tdmjax.vocabulary import Status


class Collector:
    """Gathers one method's batches. Every array is [variant, ...] and ends in a blank entry."""

    def __init__(self, work: Work, labels: Sequence[Label]) -> None:
        self.work, self.cases, self.labels = work, work.cases, labels
        self.model, cases, case = work.packer.histories.model, work.cases, work.tasks.case
        self.status = np.zeros((len(self.labels), len(case) + 1), np.int8)
        self.n_levels = np.zeros(len(case) + 1, np.int32)
        self.first_target = np.append(0, np.cumsum((cases.end - cases.cut)[case]))
        self.first_level = np.append(0, np.cumsum((cases.cut - cases.recent)[case]))
        self.per_fit: Arrays = {}
        self.per_level: Arrays = {}
        self.per_target = {
            "forecast": np.full((len(self.labels), self.first_target[-1] + 1), np.nan)
        }

    def store(self, batch: Batch, forecast: Forecast) -> np.ndarray:
        """A fit that failed keeps no number, unless it is the prior's, for lack of a level."""
        tasks, rows, count = batch.tasks, batch.rows, len(self.labels)

        def fetched(values: Any) -> np.ndarray:
            return np.asarray(values)[:count, ..., : len(tasks)]

        own = jax.tree.map(fetched, forecast._replace(n_levels=None, carried=None))  # type: ignore[arg-type]
        present = rows.targets.present[:, : len(tasks)]
        level, status = base.checked(own.level, own.status, present, np)
        self.status[:, tasks] = status
        self.n_levels[tasks] = np.asarray(forecast.n_levels)[: len(tasks)]
        eta = None if own.eta is None else own.eta[:, : len(self.model.etas)]
        failed = status != Status.OK
        per_fit = _blanked(
            {"eta": eta, **(own.per_fit or {})}, failed & (status != Status.NO_USABLE_LEVEL)
        )
        _scatter(self.per_fit, per_fit, len(self.n_levels), tasks, (slice(None),))

        slot, lane = np.nonzero(present)
        per_target = _blanked({"quantiles": own.quantiles, **(own.per_target or {})}, failed)
        where, size = self.first_target[tasks[lane]] + slot, self.first_target[-1] + 1
        _scatter(self.per_target, {"forecast": level} | per_target, size, where, (slot, lane))

        if own.per_level:
            place = (rows.level - self.cases.recent[batch.lanes])[:, : len(tasks)]
            slot, lane = np.nonzero(rows.levels.present[:, : len(tasks)] & (place >= 0))
            where, size = (
                self.first_level[tasks[lane]] + place[slot, lane],
                self.first_level[-1] + 1,
            )
            _scatter(self.per_level, own.per_level, size, where, (slot, lane))
        return (status == Status.UNFINISHED).any(axis=0)

    def results(self, scheme: str) -> Iterator[VariantResult]:
        cases, wanted = self.cases, self.work.status[scheme]
        task = np.where(wanted == Status.OK, self.work.task[scheme], -1)
        status = np.where(task >= 0, self.status.take(task, axis=1), wanted)
        target = _rows_of(self.first_target, task, cases.end - cases.cut)
        level = np.full(len(cases.levels.event), -1)
        if self.per_level:
            level[cases.fitted_levels[1]] = _rows_of(
                self.first_level, task, cases.cut - cases.recent
            )
        tables = ((self.per_target, target), (self.per_fit, task), (self.per_level, level))
        n_levels, (case, observed) = self.n_levels[task], cases.targets
        for row, label in enumerate(self.labels):
            per_target, per_fit, per_level = (
                {name: values[row].take(index, axis=-1) for name, values in columns.items()}
                for columns, index in tables
            )
            etas = zip(self.model.etas, per_fit.pop("eta", ()), strict=False)
            per_fit = {f"eta_{name}": values for name, values in etas} | per_fit
            if (quantiles := per_target.get("quantiles")) is not None:
                per_target |= base.spread_columns(quantiles, cases.levels.value[observed])
            variant = Variant(self.model.name, label.method, label.settings, scheme)
            yield VariantResult(
                variant, status[row], n_levels, case, per_target, per_fit, per_level
            )


def _rows_of(first: Index, task: Index, counts: Index) -> Index:
    """The rows that each case's task has in a table, in the order of cases; -1 for no task."""
    case, position = spread(counts)
    return np.where(task[case] >= 0, first[task[case]] + position, -1)


def _blanked(columns: Mapping[str, Any], failed: np.ndarray) -> Arrays:
    present = {name: values for name, values in columns.items() if values is not None}
    if not failed.any():
        return present
    aligned = partial(np.expand_dims, failed)
    return {
        k: np.where(aligned(tuple(range(1, x.ndim - 1))), np.nan, x) for k, x in present.items()
    }


def _scatter(
    columns: Arrays, new: Mapping[str, Any], size: int, where: Index, place: tuple
) -> None:
    for name, values in new.items():
        taken = values[..., *place]
        if name not in columns:
            columns[name] = np.full((*taken.shape[:-1], size), np.nan)
        columns[name][..., where] = taken
