"""The columns of an event table that a run has no use for, and so never holds."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.cohort.covariates import Covariates, read_covariates
from tdmjax.tables import headings
from tdmjax.tables.account import Account
from tdmjax.tables.layout import Layout
from tdmjax.tables.sheet import read_sheet
from tdmjax.tables.source import COLUMNS_AT_ONCE, TOP_ROWS

DRUGS = ("DRUG", "DRUG_NAME", "ANALYTE", "EXTRT", "PCTEST")
# These say what a record means, or that it must be refused, whatever the model.
_ABOUT_RECORDS = {"ACTION", "END", "UNIT", "PERIOD", *DRUGS, *headings.INTERVALS, *headings.ROUTES}
_UNIT_ENDING = re.compile(f"_({'|'.join(headings.UNIT_ENDINGS)})$")


def without_unused(layout: Layout, account: Account) -> Layout:
    """The layout that reads only the covariates which `account` keeps, and lists the others."""
    # In a row of merged cells, any column can show that it is a record of its own.
    if account.kept is None or layout.source.merged:
        return layout
    aliases = headings.HOSPITAL["doses"].aliases
    kept = {*account.kept, *headings.KNOWN_COVARIATES, *_ABOUT_RECORDS, *layout.filters[1:]}
    unused = [
        name
        for name in layout.covariates
        if not {name, _UNIT_ENDING.sub("", name)} & kept and aliases.get(name) not in _ABOUT_RECORDS
    ]
    if account.indicators is None:
        sought = unused if account.keeps_indicators else []
        groups = (sought[i : i + COLUMNS_AT_ONCE] for i in range(0, len(sought), COLUMNS_AT_ONCE))
        account.indicators = {x for group in groups for x in _indicators(layout, group, account)}
    account.unread = [name for name in unused if name not in account.indicators]
    for name in account.unread:
        account.not_used(f"{layout.source.name}: {layout.heading(name)}")
    return replace(layout, unread=frozenset(account.unread))


def _indicators(layout: Layout, names: list[str], account: Account) -> list[str]:
    """Those that hold nothing but 0 and 1. The first rows rule out most of the others."""
    scratch = Account(account.findings.scratch(), needed=frozenset())

    def among(table: pa.Table, names: list[str]) -> list[str]:
        scratch.findings.refused.clear()
        if not names or not len(sheet := read_sheet(layout, table, scratch)):
            return names
        columns = read_covariates(sheet, names)
        return [name for name in names if _is_indicator(columns.get(name))]

    for batch in layout.batches(["ID", *names]):
        if not (names := among(batch[TOP_ROWS:], among(batch[:TOP_ROWS], names))):
            break
    return names


def _is_indicator(values: object) -> bool:
    return isinstance(values, np.ndarray) and bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def as_booleans(covariates: Covariates, account: Account) -> dict[str, pd.arrays.BooleanArray]:
    """The indicators that are only described. Being no numbers, they begin no step of a history."""
    return {
        name: pd.arrays.BooleanArray(values == 1, np.isnan(values))
        for name, values in covariates.items()
        if name in (account.indicators or ()) and _is_indicator(values)
    }
