"""Paired differences: from the MAP that saw the same levels, and of each scheme from `all`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tdmjax.evaluation.bootstrap import Resamples, ratio, with_intervals
from tdmjax.evaluation.errors import Errors, Targets
from tdmjax.evaluation.metrics import paper_statistics, size_columns, sums_of
from tdmjax.evaluation.tally import Key, Tally, variant_table
from tdmjax.registry import CONVENTIONAL, CONVENTIONAL_ALL, METHODS, ON_ALL_LEVELS
from tdmjax.variants import Variant, in_order

PAIRED_TERMS = 5
"""The count, then the sums of the relative error and its square: own, then the reference's."""
ONE_OF_TWO = "one_of_two"


class Summed(NamedTuple):
    """A variant's errors, the sums of their paper terms, and the patients that they come from.

    `n_levels` is how many levels were fitted for each target, or 0 where that is unknown.
    """

    variant: Variant
    errors: Errors
    n_levels: Int[np.ndarray, " target"]
    sums: Float[np.ndarray, "3 unit"]
    seen: np.ndarray


def may_see_all_levels(method: str) -> bool:
    """Whether a method is worth pairing with `conventional-all`."""
    return method in ON_ALL_LEVELS or method not in METHODS


def tally_pair(targets: Targets, own: Summed, reference: Summed) -> None:
    """Keep the sums of both over the targets that they share."""
    both = own.errors.scored & reference.errors.scored
    names = own.variant, reference.variant.method
    own_sums, reference_sums = _within(targets, own, both), _within(targets, reference, both)
    seen = own.seen if own_sums is own.sums else targets.seen(both)
    targets.keep(("paired", *names), np.concatenate([own_sums, reference_sums[1:]]), seen)
    if may_see_all_levels(own.variant.method):
        known = both & (own.n_levels > 0) & (reference.n_levels > 0)
        surplus = (own.n_levels - reference.n_levels)[known]
        targets.tally.counts["more_levels", *names] += int(np.count_nonzero(surplus > 0))
        targets.tally.counts["other_levels", *names] += int(np.count_nonzero(surplus))


def _within(targets: Targets, summed: Summed, both: np.ndarray) -> Float[np.ndarray, "3 unit"]:
    """Few targets are unpaired as a rule, so it is quicker to subtract them than to sum anew."""
    unpaired = np.flatnonzero(summed.errors.scored != both)
    if len(unpaired) == 0:
        return summed.sums
    unit, error = targets.by_unit.group[unpaired], summed.errors.relative[unpaired]
    removed = [np.bincount(unit, error**power, targets.by_unit.groups) for power in range(3)]
    return summed.sums - removed


def reference_of(tally: Tally, variant: Variant) -> str | None:
    """The MAP that saw the same levels as `variant`, or else whichever there is.

    A forecast table does not say what another's method saw, so the numbers of levels decide.
    """
    present = [m for m in (CONVENTIONAL, CONVENTIONAL_ALL) if ("paired", variant, m) in tally.sums]
    if variant.method in ON_ALL_LEVELS:
        return present[-1] if present else None
    return min(present, key=lambda m: tally.counts["other_levels", variant, m], default=None)


def comparison_table(
    tally: Tally, variants: Sequence[Variant], resamples: Resamples
) -> pd.DataFrame:
    """Each variant paired with `conventional`, and then with its `reference`."""
    references = [reference_of(tally, variant) for variant in variants]
    usual = [("paired", variant, CONVENTIONAL) for variant in variants]
    matched = [("paired", *names) for names in zip(variants, references, strict=True)]
    columns = size_columns(tally, usual)
    columns |= difference_columns(sums_of(tally, usual, PAIRED_TERMS), resamples)
    columns |= matched_columns(references, sums_of(tally, matched, PAIRED_TERMS), resamples)
    more = [tally.counts["more_levels", *key[1:]] for key in matched]
    return variant_table(variants, columns | {"more_levels": np.array(more, int)})


def difference_columns(sums: Float[np.ndarray, "row 5 unit"], resamples: Resamples) -> dict:
    """The variant's rBias and rRMSE minus the reference's, in percentage points."""
    totals = resamples.totals(sums)
    own, reference = paper_statistics(totals[:, :3]), paper_statistics(totals[:, [0, 3, 4]])
    differences = {f"{name}_diff": own[name] - reference[name] for name in own}
    return with_intervals(differences, sums[:, 0])


def matched_columns(
    references: Sequence[str | None], sums: Float[np.ndarray, "row 5 unit"], resamples: Resamples
) -> dict:
    """Each row's `reference`, and its differences from that."""
    paired = {"n": sums[:, 0].sum(axis=1).astype(int)} | difference_columns(sums, resamples)
    named = {f"matched_{name}": column for name, column in paired.items()}
    return {"reference": pd.array(references, dtype="str")} | named


def shared_targets(own: Summed, whole: Summed) -> dict[str, Bool[np.ndarray, " target"]]:
    """The targets that both scored, and those for which `own` fitted one level and `whole` two."""
    both = own.errors.scored & whole.errors.scored
    return {"any": both, ONE_OF_TWO: both & (own.n_levels == 1) & (whole.n_levels == 2)}


def tally_scheme(targets: Targets, own: Summed, whole: Summed) -> None:
    """Keep the sums that pair a variant with the same method under the scheme `all`."""
    for name, inside in shared_targets(own, whole).items():
        at = np.flatnonzero(inside)
        error, other = own.errors.relative[at], whole.errors.relative[at]
        terms = [np.ones(len(at)), error, error**2, other, other**2, np.abs(error) - np.abs(other)]
        targets.keep(
            ("schemes", own.variant, name), targets.by_unit.sum_at(at, terms), targets.seen(inside)
        )


def scheme_table(tally: Tally, resamples: Resamples) -> pd.DataFrame:
    """Each scheme against `all`: on every shared level, and where it fitted one level of two."""
    variants = in_order(key[1] for key in tally.of_kind("schemes"))
    shared, halved = (
        _differences(tally, [("schemes", variant, name) for variant in variants], resamples)
        for name in ("any", ONE_OF_TWO)
    )
    prefixed = {f"{ONE_OF_TWO}_{name}": column for name, column in halved.items()}
    return variant_table(variants, shared | prefixed)


def _differences(tally: Tally, keys: list[Key], resamples: Resamples) -> dict[str, np.ndarray]:
    sums = sums_of(tally, keys, PAIRED_TERMS + 1)
    n, size = resamples.totals(sums[:, [0, PAIRED_TERMS]]).swapaxes(0, 1)
    return (
        size_columns(tally, keys)
        | difference_columns(sums[:, :PAIRED_TERMS], resamples)
        | with_intervals({"absolute_diff": ratio(size, n)}, sums[:, 0])
    )
