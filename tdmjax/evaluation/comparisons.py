"""Paired differences from `conventional`, on the levels that both forecast."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tdmjax.evaluation.bootstrap import Resamples, with_intervals
from tdmjax.evaluation.grid import Variant
from tdmjax.evaluation.metrics import paper_statistics
from tdmjax.evaluation.shard import Errors, Shard

REFERENCE_METHOD = "conventional"

PAIRED_TERMS = 5
"""The count, then the sums of the relative error and its square: own, then the reference's."""


class Summed(NamedTuple):
    """A variant's errors, the sums of their paper terms, and the patients that they come from."""

    errors: Errors
    sums: Float[np.ndarray, "3 unit"]
    seen: np.ndarray


def tally_pair(shard: Shard, variant: Variant, own: Summed, reference: Summed) -> None:
    """Keep the sums of both over the targets that they share."""
    both = own.errors.scored & reference.errors.scored
    own_sums, reference_sums = _within(shard, own, both), _within(shard, reference, both)
    seen = own.seen if own_sums is own.sums else shard.seen(both)
    shard.keep(("paired", variant), np.concatenate([own_sums, reference_sums[1:]]), seen)


def _within(shard: Shard, summed: Summed, both: np.ndarray) -> Float[np.ndarray, "3 unit"]:
    """Few targets are unpaired as a rule, so it is quicker to subtract them than to sum anew."""
    unpaired = np.flatnonzero(summed.errors.scored != both)
    if len(unpaired) == 0:
        return summed.sums
    unit, error = shard.by_unit.group[unpaired], summed.errors.relative[unpaired]
    removed = [np.bincount(unit, error**power, shard.by_unit.groups) for power in range(3)]
    return summed.sums - removed


def difference_columns(sums: Float[np.ndarray, "row 5 unit"], resamples: Resamples) -> dict:
    """The variant's rBias and rRMSE less the reference's, in percentage points."""
    totals = resamples.totals(sums)
    own, reference = paper_statistics(totals[:, :3]), paper_statistics(totals[:, [0, 3, 4]])
    differences = {f"{name}_diff": own[name] - reference[name] for name in own}
    return with_intervals(differences, sums[:, 0])
