"""`tdmjax simulate`: a cohort whose truth is known."""

import os
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError

from tdmjax.errors import InputError
from tdmjax.simulation.options import SimulationOptions
from tdmjax.simulation.table import simulate_chunks
from tdmjax.simulation.writing import write_table

MOST_PATIENTS = 100_000_000
MOST_RETURNED = 50_000
"""A cohort of more patients than this that goes to a file is not also kept in memory."""


def simulate(
    patients: int = 110,
    *,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Simulate a cohort under therapeutic drug monitoring; by default, one like the paper's.

    Parameters
    ----------
    patients, seed : the same two, with the same options, give the same cohort.
    out : a .parquet or .csv file to write.
    **options : the fields of `SimulationOptions`.

    Returns
    -------
    The event table, with the true values in columns named TRUE_*. When more than 50,000 patients
    are written to `out`, it has the columns and no rows.
    """
    settings = _checked(patients, seed, options)
    chunks = simulate_chunks(patients, seed, settings)
    if out is None:
        return pd.concat(chunks, ignore_index=True)
    kept: list[pd.DataFrame] = []

    def keeping() -> Iterator[pd.DataFrame]:
        for chunk in chunks:
            kept.append(chunk if patients <= MOST_RETURNED else chunk.iloc[[]])
            yield chunk

    write_table(keeping(), Path(out), settings.overwrite)
    return pd.concat(kept, ignore_index=True)


def _checked(patients: int, seed: int, options: dict[str, Any]) -> SimulationOptions:
    problems = []
    if not (isinstance(patients, Integral) and 1 <= patients <= MOST_PATIENTS):
        problems.append(f"patients: {patients!r}. Give a whole number, 1 to {MOST_PATIENTS:,}.")
    if not (isinstance(seed, Integral) and seed >= 0):
        problems.append(f"seed: {seed!r}. Give a whole number, 0 or more.")
    try:
        settings = SimulationOptions(**options)
    except ValidationError as error:
        problems += [f"{item['loc'][0]}: {item['msg']}." for item in error.errors()]
    if problems:
        raise InputError.listing("the simulation", problems)
    return settings
