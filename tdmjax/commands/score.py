"""The `score` command: the whole evaluation of a forecast table."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from tdmjax.commands import reporter, with_keywords
from tdmjax.diagnostics import samples
from tdmjax.display import USUAL, Display
from tdmjax.engine.backend import seconds_spent
from tdmjax.errors import InputError
from tdmjax.evaluation.evaluate import Evaluation, evaluate, tally
from tdmjax.evaluation.forecast_table import ForecastSource, read_forecasts, results_from_table
from tdmjax.evaluation.strata import make_plan, sampled_rows
from tdmjax.evaluation.tally import Tally
from tdmjax.progress import Progress, showing
from tdmjax.runner.folder import MANIFEST, Inputs, claim_output
from tdmjax.runner.manifest import begin_manifest
from tdmjax.runner.result import Result, load_result
from tdmjax.runner.run import conclude, working
from tdmjax.settings.commands import ScoreSettings
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.settings.keywords import ScoreKeywords
from tdmjax.tables.account import Account
from tdmjax.variants import VariantResult


@with_keywords(ScoreSettings)
def score(
    forecasts: ForecastSource,
    *,
    progress: Progress | bool | None = None,
    **options: Unpack[ScoreKeywords],
) -> Result:
    """The metrics, comparisons and regression of a study, for any table of forecasts.

    `forecasts` is a path or a DataFrame with at least `id`, `observed` and `forecast`, or the
    folder of a study, whose units, default margin and bands of lead time then hold.
    """
    (forecasts, display), settings = _table_in(forecasts), ScoreSettings.of(**options)
    inputs, began = Inputs(forecasts, settings.mapping), seconds_spent()
    folder = claim_output(settings, inputs)
    with showing(progress) as progress:
        progress("Scoring", 0, None)
        evaluation, account = score_forecasts(
            forecasts, settings.scoring, settings.mapping, display
        )
        manifest = begin_manifest("score", settings, inputs.hashes(), display=display) | {
            "counts": {"rows_read": account.rows_read, "left_out": dict(account.rows_left_out)},
            "notices": evaluation.notices,
        }
        tables = evaluation.tables
        if settings.report:
            tables["forecast_sample"], patients = _sample(forecasts, settings.mapping)
            manifest["sampled_patients"] = {"forecast_sample": patients}
        with working(folder, {"command": "score"}):
            return conclude(tables, manifest, folder, began, reporter(settings.report))


def _table_in(source: Any) -> tuple[Any, Display]:
    if not (isinstance(source, str | os.PathLike) and Path(source, MANIFEST).is_file()):
        return source, USUAL
    if "forecasts" not in (result := load_result(source)).names:
        raise InputError(f"{source} holds a result without forecasts. Give the folder of a study.")
    return Path(source, "forecasts.parquet"), Display.recorded_in(result.manifest)


def _sample(source: ForecastSource, mapping: Any) -> tuple[pd.DataFrame, int]:
    """Some forecasts to draw, and their patients, from the first shard so that no more is read."""
    rows = next(read_forecasts(source, Account(), mapping=mapping))
    key = samples.highest_key(rows["patient_key"], samples.SAMPLED_PATIENTS)
    targets, results = next(results_from_table(rows[rows["patient_key"] <= key], Account()))
    sample = samples.in_order_of_value(samples.sample_forecasts(targets, results, key))
    return sample, targets["patient_key"].nunique()


def score_forecasts(
    source: ForecastSource,
    options: EvaluationOptions,
    mapping: Path | dict[str, Any] | None = None,
    display: Display = USUAL,
) -> tuple[Evaluation, Account]:
    """The tables of a study for any forecast table, and what became of its rows.

    Parameters
    ----------
    source
        A file, a folder of Parquet parts or a DataFrame, with one row for each forecast.
    mapping
        As for a cohort: other names for columns, units, and codes for missing values.
    """

    def parts(account: Account) -> Iterator[tuple[pd.DataFrame, list[VariantResult]]]:
        covariates = [name for name in options.cut_points if name.isupper()]
        for rows in read_forecasts(source, account, covariates, mapping):
            yield from results_from_table(rows, account)

    sample = [sampled_rows(targets) for targets, _ in parts(Account())] if options.by else []
    plan = make_plan(options, pd.concat(sample) if sample else None, display=display)
    account = Account()
    evaluation = evaluate(sum((tally(*part, plan) for part in parts(account)), Tally()), plan)
    return evaluation._replace(notices=_notices(account) + evaluation.notices), account


def _notices(account: Account) -> list[str]:
    unused = ", ".join(account.columns_not_used)
    return [
        *account.notes,
        *(f"Rows left out ({why}): {rows:,}." for why, rows in account.rows_left_out.items()),
        *(f"Rows in which {what}: {rows:,}." for what, rows in account.findings.flags.items()),
        *([f"Columns not used: {unused}."] if unused else []),
    ]
