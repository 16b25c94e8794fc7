"""Every case of a cohort through methods, in batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from tdmjax.engine.batching import SIZINGS, blocks
from tdmjax.engine.histories import Histories
from tdmjax.engine.kernels import call, forecast_only, place
from tdmjax.engine.outcome import Outcome
from tdmjax.engine.packing import Block, Packer
from tdmjax.methods.base import Forecast, Method, Needs, forecast_batch
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, numeric_model
from tdmjax.runs import Index
from tdmjax.schemes import SCHEMES
from tdmjax.status import Status

# A batch stops iterating when one case in this many is left; those are regrouped and run again.
_STRAGGLERS = 16
_WORTH_REGROUPING = 2000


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
        uses_model = needs.uses_model or not histories.terms.status.any()
        by_needs[Needs(all_levels, needs.covariates, uses_model=uses_model)].append(outcome)
    for needs, alike in by_needs.items():
        _run_alike(Packer(histories, needs), alike, device)
    return outcomes


def _run_alike(packer: Packer, outcomes: list[Outcome], device: Any) -> None:
    """Methods that need the same things share their batches."""
    schemes = list(dict.fromkeys(outcome.scheme for outcome in outcomes))
    usable = np.flatnonzero(np.logical_or.reduce([o.status[0] == Status.OK for o in outcomes]))
    for batch in batches(packer, usable, schemes, device):
        spare = batch.active.sum() // _STRAGGLERS if len(usable) > _WORTH_REGROUPING else 0
        for outcome in outcomes:
            if outcome.scheme == batch.scheme:
                forecast = _forecast(outcome, batch.model, batch.case, device, spare)
                outcome.store(batch.block, batch.active, forecast)
    for _, of_method in groupby(outcomes, lambda outcome: id(outcome.method)):
        _run_stragglers(packer, list(of_method), device)
    for outcome in outcomes:
        outcome.finish()


def _run_stragglers(packer: Packer, outcomes: list[Outcome], device: Any) -> None:
    """The cases that one method left unfinished are few, so all schemes share their batches."""
    unfinished = {SCHEMES.index(outcome.scheme): outcome.unfinished() for outcome in outcomes}
    schemes = np.repeat(list(unfinished), [len(cases) for cases in unfinished.values()])
    chosen = np.concatenate(list(unfinished.values()))
    for positions, block in blocks(packer, chosen, (), SIZINGS[device.platform]):
        model, case = _on_device(packer, block, device)
        scheme, active = block.padded(schemes[positions]), block.padded(positions >= 0)
        levels = case.levels._replace(**packer.levels_under(block, scheme, active))
        forecast = _forecast(outcomes[0], model, case._replace(levels=levels), device, spare=0)
        for code, outcome in zip(unfinished, outcomes, strict=True):
            outcome.store(block, active & (scheme == code), forecast)


def _forecast(
    outcome: Outcome, model: NumericModel, case: Case, device: Any, spare: int
) -> Forecast:
    spared: Any = np.int32(spare * outcome.method.needs.broadcasts)
    kernel = forecast_only if outcome.lean else forecast_batch
    return call(kernel, device, outcome.method, model, case._replace(spare=spared))


def batches(packer: Packer, chosen: Index, schemes: Sequence[str], device: Any) -> Iterator[Batch]:
    """The cases `chosen`, ready for a kernel, under each scheme of which they have a level."""
    has = {scheme: packer.cases.has(scheme) for scheme in schemes}
    for _, block in blocks(packer, chosen, schemes, SIZINGS[device.platform]):
        model, case = _on_device(packer, block, device)
        for scheme in schemes:
            if (active := block.padded(has[scheme][block.chosen])).any():
                fields = packer.levels_under(block, SCHEMES.index(scheme), active)
                yield Batch(
                    block,
                    scheme,
                    active,
                    model,
                    case._replace(levels=case.levels._replace(**fields)),
                )


def _on_device(packer: Packer, block: Block, device: Any) -> tuple[NumericModel, Case]:
    likelihood = packer.cases.options.objective == "likelihood"
    model = numeric_model(
        packer.histories.model, likelihood=likelihood, periods=block.shape.periods
    )
    return place((model, block.case), device)
