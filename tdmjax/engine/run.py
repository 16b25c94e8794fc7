"""Every case of a shard through methods. Start here."""

from collections.abc import Sequence
from typing import Any

from tdmjax.engine.collecting import Collector
from tdmjax.engine.histories import Histories
from tdmjax.engine.packing import Packer
from tdmjax.engine.work import Work
from tdmjax.methods import base
from tdmjax.methods.base import Method, Needs
from tdmjax.variants import VariantResult


def packer_for(histories: Histories, methods: Sequence[Method], device: Any) -> Packer:
    """With the covariates of all `methods`."""
    needs: list[Needs] = [each for method in methods for each in base.all_needs(method)]
    return Packer(histories, device, [name for each in needs for name in each.covariates])


def run_method(
    packer: Packer, method: Method, schemes: Sequence[str], only: Any = True
) -> list[VariantResult]:
    """A result for each scheme and variant."""
    collector = Collector(work := Work(packer, method, schemes, only), method.labels)
    work.run(collector.store)
    return [result for scheme in work.schemes for result in collector.results(scheme)]


def run_methods(
    histories: Histories, methods: Sequence[Method], schemes: Sequence[str], device: Any
) -> list[VariantResult]:
    packer = packer_for(histories, methods, device)
    return [result for method in methods for result in run_method(packer, method, schemes)]
