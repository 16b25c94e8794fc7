"""A method's answers gathered from its batches, back in the order of the cases."""

from collections.abc import Mapping

import numpy as np

from tdmjax.engine.histories import Histories
from tdmjax.engine.packing import Block
from tdmjax.methods.base import Forecast, Method
from tdmjax.runs import Index
from tdmjax.status import ABSENT, Status

Columns = dict[str, np.ndarray]


class Outcome:
    """One method under one scheme, over a cohort. Every array's last axis is the long one.

    Attributes
    ----------
    status : [variant, case]; `ABSENT` where the case has no level of the scheme.
    per_fit : [variant, case] columns, and `eta` [variant, eta, case].
    per_target : [variant, target] columns, among them `forecast`, and `quantiles`
        [variant, quantile, target].
    per_level : [variant, level] columns, from the first case that fits each level.
    """

    def __init__(self, histories: Histories, method: Method, scheme: str, lean: bool) -> None:
        self.lean = lean
        self.cases, self.model = histories.cases, histories.model
        self.method, self.scheme, self.labels = method, scheme, method.labels
        applies = histories.terms.status if method.needs.uses_model else np.int8(Status.OK)
        status = np.where(self.cases.has(scheme), applies, np.int8(ABSENT))
        self.status = np.tile(status, (len(self.labels), 1))
        self.n_levels = np.zeros(len(self.cases), np.int32)
        self.per_fit: Columns = {}
        self.per_target = {"forecast": np.full((len(self.labels), self._targets), np.nan)}
        self.per_level: Columns = {}

    @property
    def _targets(self) -> int:
        return len(self.cases.targets[0])

    def store(self, block: Block, active: np.ndarray, forecast: Forecast) -> None:
        cases, lanes = self.cases, np.flatnonzero(active)
        chosen = block.chosen[lanes]
        self.status[:, chosen] = np.asarray(forecast.status)[:, lanes]
        self.n_levels[chosen] = np.asarray(forecast.n_levels)[lanes]
        eta = None if forecast.eta is None else forecast.eta[:, : len(self.model.etas)]
        per_fit = {"eta": eta, **(forecast.per_fit or {})}
        _scatter(self.per_fit, per_fit, len(cases), chosen, (lanes,))

        slot, lane = np.nonzero(np.asarray(block.case.targets.present) & active)
        target = cases.first_target[block.chosen[lane]] + slot
        per_target = {"forecast": forecast.level, "quantiles": forecast.quantiles}
        per_target |= forecast.per_target or {}
        _scatter(self.per_target, per_target, self._targets, target, (slot, lane))

        if forecast.per_level:
            slot, lane = np.nonzero(np.asarray(block.case.levels.samples.present) & active)
            own = block.levels[slot, lane] >= cases.recent[block.chosen[lane]]
            place = (slot[own], lane[own])
            size = len(cases.levels.record)
            _scatter(self.per_level, forecast.per_level, size, block.levels[place], place)

    def unfinished(self) -> Index:
        return np.flatnonzero((self.status == Status.UNFINISHED).any(axis=0))

    def finish(self) -> None:
        """Give a status to any forecast that is not a number, and no number to any that failed."""
        case = self.cases.targets[0]
        ok = self.status == Status.OK
        forecast = self.per_target["forecast"]
        variant, target = np.nonzero(ok[:, case] & ~(np.isfinite(forecast) & (forecast > -1e-9)))
        self.status[variant, case[target]] = Status.NOT_FINITE
        np.maximum(forecast, 0.0, out=forecast)
        failed = self.status > Status.OK
        # A fit with no level to go by is the prior, whose etas of 0 are worth keeping.
        _blank(self.per_fit, failed & (self.status != Status.NO_USABLE_LEVEL))
        _blank(self.per_target, failed[:, case])


def _scatter(
    columns: Columns, new: Mapping[str, object], size: int, where: Index, place: tuple[Index, ...]
) -> None:
    for name, values in new.items():
        if values is not None:
            taken = np.asarray(values)[..., *place]  # type: ignore[arg-type]
            if name not in columns:
                columns[name] = np.full((*taken.shape[:-1], size), np.nan)
            columns[name][..., where] = taken


def _blank(columns: Columns, failed: np.ndarray) -> None:
    variant, position = np.nonzero(failed)
    for values in columns.values():
        values[variant, ..., position] = np.nan
