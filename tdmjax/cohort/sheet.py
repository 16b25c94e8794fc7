"""Rows of one table, read column by column into text and numbers."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.account import Account
from tdmjax.cohort.cells import (
    Labels,
    ambiguous,
    as_labels,
    is_among,
    plain_numbers,
    written_numbers,
)
from tdmjax.cohort.export import without_formula_guard
from tdmjax.cohort.findings import Rows
from tdmjax.cohort.layout import Layout
from tdmjax.cohort.source import CELLS, PLACE
from tdmjax.cohort.vocabulary import UNIT_COLUMNS
from tdmjax.errors import InputError
from tdmjax.units import STANDARD_COVARIATES, unit_factor

T = TypeVar("T")
_MISSING = [".", "-", "\N{EN DASH}", "\N{EM DASH}", "NA", "N/A", "#N/A", "NaN", "NULL", "<NA>"]
_SUMMARY = r"^(grand )?(totals?|sum|mean|average):?$"
_IDENTIFIERS = ("ID", "PATIENT")


class Sheet:
    """A cell that cannot be read becomes an error in the account, and counts as empty."""

    def __init__(self, layout: Layout, table: pa.Table, account: Account) -> None:
        self.layout, self.rules, self.account = layout, layout.rules, account
        self.decimal = layout.rules.decimal or layout.source.decimal
        self._hold(table)

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, name: str) -> bool:
        return name in self.table.column_names

    def leave_out(self, which: np.ndarray, reason: str) -> None:
        """Drop rows, and count them."""
        if which.any():
            self.account.leave_out(which, reason)
            self._hold(self.table.filter(~which))

    def decide(self, topic: str, choose: Callable[[], T]) -> T:
        """Choose once for all shards of this table; None leaves the choice to the next."""
        key = (self.layout.source.name, topic)
        if self.account.decided.get(key) is None:
            self.account.decided[key] = choose()
        return self.account.decided[key]

    def refuse_column(self, name: str, fault: str, remedy: str) -> None:
        """Make one error of a whole column."""
        findings, file = self.account.findings, self.layout.source.name
        if f"{name}: {fault}" not in findings.errors:
            findings.refuse_column(file, f"{name}: {fault}", remedy)

    def labels(self, name: str) -> Labels:
        """A column as text, recoded as the mapping says, with "" for each code for missing."""
        try:
            labels = as_labels(self.table[name])
        except pa.ArrowException:
            raise InputError(
                f"{self.layout.source.name}: {name} holds {self.table[name].type}, which cannot "
                "be read. Store it as text or numbers."
            ) from None
        texts = labels.texts
        if self.layout.source.is_typed_in:
            texts = without_formula_guard(texts)
        for old, new in self._recoding(name).items():
            texts = pc.if_else(is_among(labels.texts, [old]), new, texts)
        if name not in _IDENTIFIERS:
            texts = pc.if_else(is_among(texts, [*_MISSING, *self.rules.missing]), "", texts)
        return labels.renamed(texts)

    def plain_numbers(self, name: str) -> np.ndarray | None:
        """The column, if all of it is numbers that need no interpreting."""
        values = None if self._recoding(name) else plain_numbers(self.table[name], self.decimal)
        return None if values is None else self._usable(name, values)

    def numbers(self, name: str, words: Mapping[str, float] | None = None) -> np.ndarray:
        """A column as float64, NaN where empty. `words` may stand for numbers."""
        values = self.plain_numbers(name)
        return self.numbers_in(name, self.labels(name), words) if values is None else values

    def numbers_in(
        self, name: str, labels: Labels, words: Mapping[str, float] | None = None
    ) -> np.ndarray:
        """The numbers that the text of a column spells."""
        values = labels.spread(written_numbers(labels.texts, self.decimal))
        values = np.where(np.isnan(values), labels.looked_up(words or {}), values)
        self.rows.refuse(
            labels.spread(ambiguous(labels.texts, self.decimal)),
            name,
            "{} is ambiguous",
            'Remove the thousands separator, or set the mark in the mapping: decimal = ",".',
            labels,
        )
        remedy = "Correct it, or list it under `missing` in the mapping."
        if name in self.layout.covariates:
            remedy += " A whole column can be listed under `text` or `ignore`."
        unread = np.isnan(values) & ~labels.among(["", *(words or {})])
        self.rows.refuse(unread, name, "{} is not a number", remedy, labels)
        return self._usable(name, values)

    def factor(self, name: str, factors: dict[str, float], default: float = 1.0) -> float:
        """What converts a column from the unit that the mapping or its heading gives."""
        unit = self.layout.unit(name)
        factor = default if unit is None else unit_factor(factors, unit)
        if factor is None:
            self.refuse_column(name, f'"{unit}" is not one of its units', _units(name, factors))
        return factor or default

    def converted(
        self, name: str, values: np.ndarray, factors: dict[str, float], default: float = 1.0
    ) -> np.ndarray:
        """Values in the default unit: from each row's unit, or else from the column's."""
        factor = self.factor(name, factors, default)
        if (column := self._unit_column(name)) is None:
            return values if factor == 1 else values * factor
        units = self.labels(column)
        known: dict[str, Any] = {x: unit_factor(factors, x) for x in units.texts.to_pylist()}
        if self.layout.unit(name) or set(known) == {""}:
            known[""] = factor
        per_row = units.spread([known[unit] or np.nan for unit in units.texts.to_pylist()])
        per_row[values == 0] = 1.0
        unknown = np.isnan(per_row) & ~np.isnan(values)
        self.rows.refuse(unknown, name, "{} is not one of its units", _units(name, factors), units)
        return values * per_row

    def _hold(self, table: pa.Table) -> None:
        self.table = table
        self.ids = self.labels("ID")
        places = table[PLACE].to_numpy()
        self.rows = Rows(self.account.findings, places, self.ids.codes, self.ids.texts)

    def _unit_column(self, name: str) -> str | None:
        """A hospital table's UNIT belongs to its dose or level, or else to its one covariate."""
        if name in UNIT_COLUMNS and UNIT_COLUMNS[name] in self:
            return UNIT_COLUMNS[name]
        measured = [x for x in ("AMT", "DV") if x in self]
        measured = measured or [x for x in STANDARD_COVARIATES if x in self]
        has_units = "UNIT" in self and "UNIT" in self.layout.vocabulary.fields
        return "UNIT" if has_units and measured == [name] else None

    def _recoding(self, name: str) -> dict[str, str]:
        return next(
            (x for key, x in self.rules.values.items() if self.layout.ours(key) == name), {}
        )

    def _usable(self, name: str, values: np.ndarray) -> np.ndarray:
        unusable = (values > 1e100) | (values < -1e100)
        self.rows.refuse(unusable, name, "{} is too large", "Correct it.", values)
        for code in self.rules.missing if name != "TIME" else ():
            with suppress(ValueError):
                unusable |= values == float(code)
        return np.where(unusable, np.nan, values) if unusable.any() else values


def _units(name: str, factors: dict[str, float]) -> str:
    molar = " Molar units need molar_mass in the mapping." if name in ("DV", "LLOQ") else ""
    return f"Use one of {', '.join(list(factors)[:8])}.{molar}"


def read_sheet(layout: Layout, table: pa.Table, account: Account) -> Sheet:
    """The rows that are data and that the mapping's filters keep."""
    account.rows_read += len(table)
    sheet = Sheet(layout, _with_typed_nulls(table), account)
    if is_among(sheet.ids.texts, [""]).any():
        sheet.leave_out(_blank(sheet), "blank row")
    if layout.source.is_typed_in:
        sheet.leave_out(_comments(sheet), "comment")
        sheet.leave_out(sheet.ids.among([layout.heading("ID")]), "repeated header")
        sheet.leave_out(sheet.ids.matching(_SUMMARY), "total or mean below the table")
    _refuse_misfits(sheet)
    for heading, listed in layout.rules.keep.items():
        if name := layout.ours(heading):
            sheet.leave_out(~_holds(sheet, name, listed), f"{heading} is not one to keep")
    for heading, listed in layout.rules.drop.items():
        if name := layout.ours(heading):
            sheet.leave_out(_holds(sheet, name, listed), f"{heading} is one to drop")
    _refuse_unusable_ids(sheet)
    return sheet


def whole_sheet(layout: Layout, account: Account) -> Sheet:
    """All of a table at once."""
    empty = dict.fromkeys(layout.names, pa.array([], "str")) | {PLACE: pa.array([], "int64")}
    return read_sheet(layout, pa.concat_tables([*layout.batches()] or [pa.table(empty)]), account)


def _with_typed_nulls(table: pa.Table) -> pa.Table:
    """A column with nothing in it may have no type either."""
    for position, field in enumerate(table.schema):
        if pa.types.is_null(field.type) or field.type == pa.string_view():
            table = table.set_column(position, field.name, table[position].cast(pa.string()))
    return table


def _blank(sheet: Sheet) -> np.ndarray:
    blank = sheet.ids.among([""])
    rest = Sheet(sheet.layout, sheet.table.filter(blank), sheet.account)
    names = [
        x for x in sheet.layout.names if x in rest and not pa.types.is_nested(rest.table[x].type)
    ]
    blank[blank] = np.all([rest.labels(name).among([""]) for name in names], axis=0)
    return blank


def _comments(sheet: Sheet) -> np.ndarray:
    """NONMEM's rules: a first character, with @ for any letter, and a first column named C."""
    marks = sheet.rules.comment + "C" * (sheet.layout.source.header[0].strip().upper() == "C")
    if not marks:
        return np.zeros(len(sheet), bool)
    letters = "A-Z#" if "@" in marks else ""
    first = as_labels(sheet.table[sheet.layout.names[0]])
    return first.matching(f"^[{re.escape(marks)}{letters}]")


def _refuse_misfits(sheet: Sheet) -> None:
    if CELLS not in sheet:
        return
    cells, width = sheet.table[CELLS].to_numpy(), len(sheet.layout.names)
    fault = f"it has {{}} cells where the header has {width}"
    remedy = "Quote any cell that holds the separator, such as a number with a decimal comma."
    sheet.rows.refuse(cells > width, "the row", fault, remedy, cells)
    short = (cells > 0) & (cells < width)
    if sheet.rules.pad_short_rows:
        sheet.rows.count(short, "short row, padded with empty cells")
        return
    remedy = (
        "Complete it, or start it with # if it is a comment. If only empty last cells are left "
        "off, set pad_short_rows = true in the mapping."
    )
    sheet.rows.refuse(short, "the row", fault, remedy, cells)
    misfit = sheet.rows.places[cells > 0]
    # Their cells are out of place, so further errors about them would only mislead.
    for name in {*sheet.layout.names, "EVID"} if len(misfit) else ():
        refused = sheet.account.findings.refused
        refused[name] = np.append(refused.get(name, misfit), misfit)


def _holds(sheet: Sheet, name: str, listed: list[str]) -> np.ndarray:
    """Numbers match by value, so 2 is 2.0, except in identifiers."""
    labels = sheet.labels(name)
    if name in _IDENTIFIERS:
        return labels.among(listed)
    numbers = written_numbers(pa.array(listed, pa.string()), ".")
    same = np.isin(written_numbers(labels.texts, sheet.decimal), numbers)
    return labels.spread(same | is_among(labels.texts, listed))


def _refuse_unusable_ids(sheet: Sheet) -> None:
    if is_among(sheet.ids.texts, [""]).any():
        remedy = "Give every row its ID, or remove the row."
        sheet.rows.refuse(sheet.ids.among([""]), "ID", "it is empty", remedy)
    kind = sheet.table["ID"].type
    if pa.types.is_floating(kind):
        rounded = np.abs(sheet.table["ID"].to_numpy()) > (2**53 if kind == pa.float64() else 2**24)
    elif sheet.layout.source.is_typed_in:
        rounded = sheet.ids.matching(r"^\d[.,]\d+E\+[1-9]\d$")
    else:
        return
    remedy = "Export the identifiers as text, so that no digit is lost."
    sheet.rows.refuse(rounded, "ID", "{} has been rounded", remedy, sheet.ids)
