"""Counts of the forecasts that are in no metric, and why."""

import numpy as np
import pandas as pd

from tdmjax.evaluation.grid import Variant
from tdmjax.evaluation.shard import Shard
from tdmjax.evaluation.tallies import Tally
from tdmjax.evaluation.variants import variant_table
from tdmjax.status import Status

_FAILURES = [status for status in Status if status != Status.OK]


def tally_unscored(shard: Shard, variant: Variant, status: np.ndarray, scored: np.ndarray) -> None:
    """Count the failures by status, and the good forecasts that could not be scored."""
    counts, ok = shard.tally.counts, status == Status.OK.value
    for code, count in enumerate(np.bincount(status[status > Status.OK.value]).tolist()):
        if count:
            counts["failed", variant, code] += count
    censored = int(np.count_nonzero(ok & shard.omitted))
    counts["censored", variant] += censored
    counts["undefined", variant] += int(np.count_nonzero(ok & ~scored)) - censored


def unscored_columns(tally: Tally, variants: list[Variant]) -> dict[str, np.ndarray]:
    counts = tally.counts
    columns = {
        "failed": [sum(counts["failed", v, status] for status in _FAILURES) for v in variants],
        "censored": [counts["censored", variant] for variant in variants],
        "undefined": [counts["undefined", variant] for variant in variants],
    }
    return {name: np.array(column, int) for name, column in columns.items()}


def failure_table(tally: Tally, variants: list[Variant]) -> pd.DataFrame:
    """One row for each variant and each status other than `ok` that it met."""
    keys = [("failed", variant, status) for variant in variants for status in _FAILURES]
    met = [key for key in keys if tally.counts[key]]
    columns = {
        "status": pd.array([key[2].label for key in met], dtype="str"),
        "n": np.array([tally.counts[key] for key in met], int),
    }
    return variant_table([key[1] for key in met], columns)


def unscored_notices(metrics: pd.DataFrame) -> list[str]:
    reasons = {
        "censored": "the level is censored (see --censored-targets)",
        "undefined": "the relative error is undefined: a value is negative, or both are zero",
    }
    return [
        f"Forecasts in no metric because {reason}: {metrics[column].sum():,}."
        for column, reason in reasons.items()
        if metrics[column].any()
    ]
