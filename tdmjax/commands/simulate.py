"""`tdmjax simulate`: a cohort whose truth is known."""

from collections.abc import Iterator
from typing import Unpack

import pandas as pd

from tdmjax.commands import with_keywords
from tdmjax.progress import Progress, showing
from tdmjax.runner.folder import Inputs, claim_output
from tdmjax.settings.commands import SimulateSettings
from tdmjax.settings.keywords import SimulateKeywords
from tdmjax.simulation.table import simulate_chunks
from tdmjax.tables.writing import write_table

MOST_RETURNED = 50_000
"""A cohort of more patients than this that goes to a file is not also kept in memory."""


@with_keywords(SimulateSettings)
def simulate(
    patients: int = 110,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[SimulateKeywords],
) -> pd.DataFrame:
    """Simulate a cohort under therapeutic drug monitoring; by default, one like the paper's.

    Returns
    -------
    The event table, with the true values in columns named TRUE_*. When more than 50,000 patients
    are written to `out`, it has the columns and no rows.
    """
    settings = SimulateSettings.of(patients=patients, **options)
    claim_output(settings, Inputs(models=[settings.simulation.model]))
    keeps, kept = settings.out is None or settings.patients <= MOST_RETURNED, []

    def chunks(progress: Progress) -> Iterator[pd.DataFrame]:
        for chunk in simulate_chunks(
            settings.patients, settings.seed, settings.simulation, progress
        ):
            kept.append(chunk if keeps else chunk.iloc[[]])
            yield chunk

    with showing(progress) as progress:
        if settings.out is None:
            return pd.concat(chunks(progress), ignore_index=True)
        write_table(chunks(progress), settings.out)
    return pd.concat(kept, ignore_index=True)
