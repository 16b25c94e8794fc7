"""The whole evaluation of a forecast table."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from tdmjax.cohort.account import Account
from tdmjax.evaluation.evaluate import Evaluation, evaluate
from tdmjax.evaluation.grid import ForecastGrid
from tdmjax.evaluation.options import EvaluationOptions
from tdmjax.evaluation.plan import make_plan, sampled_rows
from tdmjax.evaluation.read import ForecastSource, read_forecasts
from tdmjax.evaluation.reduction import tally
from tdmjax.evaluation.table import grids_from_table
from tdmjax.evaluation.tallies import Tally


def score_forecasts(
    source: ForecastSource, options: EvaluationOptions, mapping: Path | dict[str, Any] | None = None
) -> tuple[Evaluation, Account]:
    """The tables of a study for any forecast table, and what became of its rows.

    Parameters
    ----------
    source
        A file, a folder of Parquet parts or a DataFrame, with one row for each forecast.
    mapping
        As for a cohort: other names for columns, units, and codes for missing values.
    """

    def grids(account: Account) -> Iterator[ForecastGrid]:
        covariates = [name for name in options.cut_points if name.isupper()]
        for rows in read_forecasts(source, account, covariates, mapping):
            yield from grids_from_table(rows, account)

    sample = [sampled_rows(grid.targets) for grid in grids(Account())] if options.by else []
    plan, account = make_plan(options, pd.concat(sample) if sample else None), Account()
    evaluation = evaluate(sum((tally(grid, plan) for grid in grids(account)), Tally()), plan)
    return replace(evaluation, notices=_notices(account) + evaluation.notices), account


def _notices(account: Account) -> list[str]:
    unused = ", ".join(account.columns_not_used)
    return [
        *account.notes,
        *(f"Rows left out ({why}): {rows:,}." for why, rows in account.rows_left_out.items()),
        *(f"Rows in which {what}: {rows:,}." for what, rows in account.findings.flags.items()),
        *([f"Columns not used: {unused}."] if unused else []),
    ]
