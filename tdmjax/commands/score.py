"""The `score` command."""

from typing import Any

from tdmjax.cohort.options import ReadOptions
from tdmjax.cohort.read import input_hashes
from tdmjax.commands.running import conclude, no_progress, result_folder, working
from tdmjax.evaluation.score import score_forecasts
from tdmjax.studies.manifest import begin_manifest
from tdmjax.studies.result import Result
from tdmjax.studies.settings import ScoreSettings, settings_from
from tdmjax.studies.shards import Progress


def score(forecasts: Any, *, progress: Progress = no_progress, **settings: Any) -> Result:
    """The metrics, comparisons and regression of a study, for any table of forecasts.

    `forecasts` is a path or a DataFrame with at least `id`, `observed` and `forecast`.
    """
    checked = settings_from(ScoreSettings, settings)
    folder = result_folder(checked, forecasts)
    progress("Scoring", 0, None)
    evaluation, account = score_forecasts(forecasts, checked, checked.mapping)
    manifest = begin_manifest(
        "score", checked, input_hashes(forecasts, ReadOptions(mapping=checked.mapping))
    )
    manifest["counts"] = {"rows_read": account.rows_read, "left_out": dict(account.rows_left_out)}
    manifest["notices"] = evaluation.notices
    with working(folder, {"command": "score"}):
        return conclude(evaluation.tables, manifest, folder)
