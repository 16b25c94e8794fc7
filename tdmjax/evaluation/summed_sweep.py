"""The tally of a sweep whose errors were summed on the device.

One variant, the *reference*, comes back whole. As a rule every other has the same statuses and is
scored on the same levels, so all that it needs of its own is two sums. Where one differs, that
case comes back too.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Float

from tdmjax.evaluation.errors import Targets, tally_unscored
from tdmjax.evaluation.tally import Tally
from tdmjax.registry import CONVENTIONAL
from tdmjax.variants import Variant, VariantResult


def tally_summed(
    targets: Targets,
    reference: VariantResult,
    sums: dict[Variant, Float[np.ndarray, "2 unit"]],
    differing: dict[Variant, VariantResult],
) -> None:
    """Add the variants whose relative errors, and their squares, have these `sums`.

    A `differing` result holds its own forecasts wherever it differs from the reference in status
    or in what is scored, and the reference's elsewhere.
    """
    tally, usual = targets.tally, targets.scored(reference)
    is_paired = reference.variant.method == CONVENTIONAL
    count, seen = targets.by_unit.sum(usual.astype(float)), targets.seen(usual)
    unscored = [
        (key, n) for key, n in tally.counts.items() if key[1:2] == (reference.variant,) and n
    ]
    for variant, own in sums.items():
        if variant not in differing:
            tally.counts.update({(key[0], variant, *key[2:]): n for key, n in unscored})
            targets.keep(("metrics", variant), np.vstack([count, own]), seen)
            paired_seen = seen
        else:
            result = differing[variant]
            scored = targets.scored(result)
            tally_unscored(targets, variant, result.target_status, scored)
            own = np.vstack([targets.by_unit.sum(scored.astype(float)), own])
            targets.keep(("metrics", variant), own, targets.seen(scored))
            paired_seen = targets.seen(scored & usual)
            own_only = targets.errors(scored & ~usual, result.forecast).paper_terms
            other_only = targets.errors(usual & ~scored, reference.forecast).paper_terms
            tally.sums["unpaired", variant] = targets.by_unit.sum_each(own_only + other_only[1:])
        if is_paired:
            targets.per_patient["seen", "paired", variant, CONVENTIONAL] = paired_seen
            tally.counts["to_pair", variant, reference.variant] = 1


def with_pairs(tally: Tally) -> Tally:
    """With the paired sums, which are the two variants' own less those that they do not share."""
    sums = dict(tally.sums)
    for _, variant, reference in (key for key in tally.counts if key[0] == "to_pair"):
        both = np.vstack([sums["metrics", variant], sums["metrics", reference][1:]])
        sums["paired", variant, CONVENTIONAL] = both - sums.get(("unpaired", variant), 0)
    return replace(tally, sums=sums)
