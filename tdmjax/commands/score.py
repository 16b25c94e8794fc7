"""The `score` command."""

import os
from pathlib import Path
from typing import Any

from tdmjax.cohort.account import Account
from tdmjax.cohort.options import ReadOptions
from tdmjax.cohort.read import input_hashes
from tdmjax.commands.running import conclude, no_progress, reporter, result_folder, working
from tdmjax.errors import InputError
from tdmjax.evaluation.read import read_forecasts
from tdmjax.evaluation.score import score_forecasts
from tdmjax.evaluation.table import grids_from_table
from tdmjax.studies.folder import MANIFEST
from tdmjax.studies.manifest import begin_manifest
from tdmjax.studies.result import Result, load_result
from tdmjax.studies.samples import (
    SAMPLED_PATIENTS,
    highest_key,
    in_order_of_value,
    sample_forecasts,
)
from tdmjax.studies.settings import ScoreSettings, settings_from
from tdmjax.studies.shards import Progress


def score(forecasts: Any, *, progress: Progress = no_progress, **settings: Any) -> Result:
    """The metrics, comparisons and regression of a study, for any table of forecasts.

    `forecasts` is a path or a DataFrame with at least `id`, `observed` and `forecast`, or the
    folder of a study.
    """
    forecasts = _table_in(forecasts)
    checked = settings_from(ScoreSettings, settings)
    folder = result_folder(checked, forecasts)
    progress("Scoring", 0, None)
    evaluation, account = score_forecasts(forecasts, checked, checked.mapping)
    manifest = begin_manifest(
        "score", checked, input_hashes(forecasts, ReadOptions(mapping=checked.mapping))
    )
    manifest["counts"] = {"rows_read": account.rows_read, "left_out": dict(account.rows_left_out)}
    manifest["notices"] = evaluation.notices
    tables = evaluation.tables | (_sample(forecasts, checked, manifest) if checked.report else {})
    with working(folder, {"command": "score"}):
        return conclude(tables, manifest, folder, reporter(checked))


def _table_in(source: Any) -> Any:
    if not (isinstance(source, str | os.PathLike) and Path(source, MANIFEST).is_file()):
        return source
    if "forecasts" not in load_result(source).names:
        raise InputError(f"{source} holds a result without forecasts. Give the folder of a study.")
    return Path(source, "forecasts.parquet")


def _sample(source: Any, settings: ScoreSettings, manifest: dict[str, Any]) -> dict[str, Any]:
    """Some forecasts to draw, from the table's first shard so that no more of it is read again."""
    rows = next(read_forecasts(source, Account(), mapping=settings.mapping))
    key = highest_key(rows["patient_key"], SAMPLED_PATIENTS)
    grid = next(grids_from_table(rows[rows["patient_key"] <= key], Account()))
    manifest["sampled_patients"] = {"forecast_sample": grid.targets["patient_key"].nunique()}
    return {"forecast_sample": in_order_of_value(sample_forecasts(grid, key))}
