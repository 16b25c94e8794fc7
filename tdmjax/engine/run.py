"""Every case of a cohort through methods, in batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tdmjax.engine.batching import SIZINGS, blocks
from tdmjax.engine.histories import Histories
from tdmjax.engine.kernels import call, forecast_batch, forecast_only, place
from tdmjax.engine.outcome import Outcome
from tdmjax.engine.packing import Block, Packer
from tdmjax.methods.base import Method, Needs
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, numeric_model
from tdmjax.pk.ragged import Index
from tdmjax.status import Status

# A batch stops iterating when one case in this many is left; those are regrouped and run again.
_STRAGGLERS = 16


@dataclass(frozen=True)
class Batch:
    """A block on its device, under one scheme. Only `active` lanes hold a case of that scheme."""

    block: Block
    scheme: str
    active: np.ndarray
    model: NumericModel
    case: Case


def run_methods(
    histories: Histories,
    methods: Sequence[Method],
    schemes: Sequence[str],
    device: Any,
    lean: bool = False,
) -> list[Outcome]:
    """An outcome for each method and scheme. A `lean` one holds only forecasts and statuses."""
    outcomes = [
        Outcome(histories, method, scheme, lean)
        for method in methods
        for scheme in schemes
        if scheme in (method.needs.schemes or schemes)
    ]
    by_needs = defaultdict(list)
    for outcome in outcomes:
        needs = outcome.method.needs
        all_levels = needs.all_levels and histories.cases.options.history == "last"
        by_needs[Needs(all_levels, needs.covariates)].append(outcome)
    for needs, alike in by_needs.items():
        _run_alike(Packer(histories, needs), alike, device)
    return outcomes


def _run_alike(packer: Packer, outcomes: list[Outcome], device: Any) -> None:
    """Methods that need the same things share their batches."""
    schemes = list(dict.fromkeys(outcome.scheme for outcome in outcomes))
    usable = np.flatnonzero(np.logical_or.reduce([o.status[0] == Status.OK for o in outcomes]))
    for batch in batches(packer, usable, schemes, device):
        spare = batch.active.sum() // _STRAGGLERS if len(usable) > 4 * len(batch.active) else 0
        for outcome in outcomes:
            if outcome.scheme == batch.scheme:
                _run_batch(outcome, batch, device, spare)
    for outcome in outcomes:
        for batch in batches(packer, outcome.unfinished(), [outcome.scheme], device):
            _run_batch(outcome, batch, device, spare=0)
        outcome.finish()


def _run_batch(outcome: Outcome, batch: Batch, device: Any, spare: int) -> None:
    case = batch.case._replace(spare=np.int32(spare * outcome.method.needs.broadcasts))  # type: ignore[arg-type]
    kernel = forecast_only if outcome.lean else forecast_batch
    forecast = call(kernel, device, outcome.method, batch.model, case)
    outcome.store(batch.block, batch.active, forecast)


def batches(packer: Packer, chosen: Index, schemes: Sequence[str], device: Any) -> Iterator[Batch]:
    """The cases `chosen`, ready for a kernel, under each scheme of which they have a level."""
    cases, model = packer.cases, packer.histories.model
    has = {scheme: cases.has(scheme) for scheme in schemes}
    likelihood = cases.options.objective == "likelihood"
    for block in blocks(packer, chosen, schemes, SIZINGS[device.platform]):
        numeric = numeric_model(model, likelihood=likelihood, periods=block.shape.periods)
        numeric, case = place((numeric, block.case), device)
        for scheme in schemes:
            active = np.pad(has[scheme][block.chosen], (0, block.shape.lanes - len(block.chosen)))
            if active.any():
                levels = case.levels._replace(**packer.levels_under(block, scheme, active))
                yield Batch(block, scheme, active, numeric, case._replace(levels=levels))
