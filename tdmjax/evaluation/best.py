"""The best fixed setting of a method, and its cross-validated error."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tdmjax.evaluation.bootstrap import Resamples, ratio
from tdmjax.evaluation.comparisons import (
    PAIRED_TERMS,
    difference_columns,
    matched_columns,
    reference_of,
)
from tdmjax.evaluation.metrics import PAPER_TERMS, paper_columns, sums_of
from tdmjax.evaluation.tally import Tally, variant_table
from tdmjax.registry import CONVENTIONAL, REFERENCES
from tdmjax.variants import Variant

SETTING_FOLDS = 10
"""Divides the number of hashed units, so that a patient's fold is the same, hashed or not."""

LEAST_COVERAGE = 0.99
"""A setting that fails on the hard cases looks good, so it must forecast nearly as many as any."""


def best_table(tally: Tally, variants: list[Variant], resamples: Resamples) -> pd.DataFrame:
    """For each model, method and scheme with fixed settings, the one of lowest rRMSE."""
    curves = _curves(tally, variants)
    chosen, rrmse = [], np.empty(len(curves))
    held_out = np.zeros((len(curves), PAPER_TERMS + 2 * PAIRED_TERMS, tally.unit_count))
    for row, curve in enumerate(curves):
        sums = sums_of(tally, [("metrics", variant) for variant in curve], PAPER_TERMS)
        best = _lowest(sums.sum(axis=2))
        chosen.append(curve[best])
        rrmse[row] = np.sqrt(sums[best, 2].sum() / sums[best, 0].sum())
        held_out[row] = _held_out(tally, curve, sums, reference_of(tally, curve[best]))
    own, paired, matched = np.split(held_out, [PAPER_TERMS, PAPER_TERMS + PAIRED_TERMS], axis=1)
    columns = {
        "candidates": np.array([len(curve) for curve in curves], int),
        "at_edge": np.array(
            [v in (c[0], c[-1]) for v, c in zip(chosen, curves, strict=True)], bool
        ),
        "apparent_rrmse": rrmse,
        "n": own[:, 0].sum(axis=1).astype(int),
    }
    estimates = paper_columns(own, resamples) | difference_columns(paired, resamples)
    estimates |= matched_columns([reference_of(tally, v) for v in chosen], matched, resamples)
    return variant_table(chosen, columns | estimates)


def _held_out(
    tally: Tally, curve: list[Variant], sums: np.ndarray, reference: str | None
) -> Float[np.ndarray, "term unit"]:
    """Each fold's own and paired sums, at the setting that the other folds choose."""
    fold = (np.arange(tally.unit_count) if tally.units is None else tally.units) % SETTING_FOLDS
    held_out = np.zeros((PAPER_TERMS + 2 * PAIRED_TERMS, tally.unit_count))
    for inside in (fold == number for number in range(SETTING_FOLDS)):
        others = sums @ ~inside
        if others[:, 0].any():
            choice = _lowest(others)
            keys = [("paired", curve[choice], method) for method in (CONVENTIONAL, reference)]
            paired = sums_of(tally, keys, PAIRED_TERMS)
            held_out[:, inside] = np.concatenate([sums[choice], *paired])[:, inside]
    return held_out


def _curves(tally: Tally, variants: list[Variant]) -> list[list[Variant]]:
    """The variants that differ only in their setting and have any forecast scored."""
    curves: dict[tuple[str, str, str], list[Variant]] = {}
    for variant in variants:
        has_setting = any(value is not None for value in variant.settings)
        scored = tally.sums["metrics", variant][0].any()
        if has_setting and scored and variant.method not in REFERENCES:
            curves.setdefault((variant.model, variant.method, variant.levels), []).append(variant)
    return list(curves.values())


def _lowest(totals: Float[np.ndarray, "setting 3"]) -> int:
    n, _, square = totals.T
    eligible = n >= LEAST_COVERAGE * n.max()
    return int(np.argmin(np.where(eligible, ratio(square, n), np.inf).round(7)))
