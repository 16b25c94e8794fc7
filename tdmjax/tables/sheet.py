"""Rows of one table, read column by column into text and numbers, in the units stated."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.errors import InputError
from tdmjax.tables.account import Account, Rows
from tdmjax.tables.cells import (
    MISSING,
    SPREADSHEET_ERRORS,
    UNCALCULATED,
    Labels,
    ambiguous,
    as_labels,
    is_among,
    plain_numbers,
    written_numbers,
)
from tdmjax.tables.headings import INTERVALS, KNOWN_COVARIATES, ROUTES, UNIT_COLUMNS, UNIT_ENDINGS
from tdmjax.tables.layout import Layout
from tdmjax.tables.row_rules import IDENTIFIERS, apply_row_rules
from tdmjax.tables.source import PLACE
from tdmjax.tables.writing import without_formula_guard
from tdmjax.units import STANDARD_COVARIATES, conversion, unit_factor

T = TypeVar("T")
# In these an empty cell has a meaning, such as a bolus, so #N/A cannot stand for one.
_OF_A_DOSE = ("AMT", "RATE", "DUR", "END", "ADDL", "II", "SS", "CMT", "ADM", *ROUTES)
_OF_A_LEVEL = ("MDV", "CENS", "BLQ")


class Sheet:
    """A cell that cannot be read becomes an error in the account, and counts as empty."""

    table: pa.Table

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

    def empty(self, which: np.ndarray, names: list[str]) -> None:
        """Empty these rows of these columns."""
        for name in [x for x in names if x in self and which.any()]:
            column = self.table[name]
            emptied = pc.if_else(which, pa.scalar(None, column.type), column)
            self.table = self.table.set_column(self.table.column_names.index(name), name, emptied)

    def filled(self, name: str) -> np.ndarray:
        """Which rows hold something other than 0; none, if there is no such column."""
        if name not in self or pa.types.is_nested(self.table[name].type):
            return np.zeros(len(self), bool)
        return ~self.texts(name).matching(r"^[0.,]*$")

    def decide(self, topic: str, choose: Callable[[], T]) -> T:
        """Choose once for all shards of this table; None leaves the choice to the next."""
        key = (self.layout.source.name, topic)
        if self.account.decided.get(key) is None:
            self.account.decided[key] = choose()
        return self.account.decided[key]

    def throughout(self, names: list[str]) -> Iterator["Sheet"]:
        """`trial_sheets` of these columns, with their units."""
        scratch = Account(self.account.findings.scratch(), decided=dict(self.account.decided))
        units = [x for x in map(UNIT_COLUMNS.get, names) if x and x in self]
        return trial_sheets(self.layout, ["ID", *names, *units], scratch)

    def refuse_column(self, name: str, fault: str, remedy: str) -> None:
        """Make one error of a whole column."""
        findings, file = self.account.findings, self.layout.source.name
        if f"{name}: {fault}" not in findings.errors:
            findings.refuse_column(file, f"{name}: {fault}", remedy)

    def labels(self, name: str) -> Labels:
        """A column as text, recoded as the mapping says, with "" for each code for missing."""
        labels = self.texts(name)
        if name in IDENTIFIERS or not is_among(labels.texts, SPREADSHEET_ERRORS).any():
            return labels
        if name in (*self.layout.vocabulary.fields, *KNOWN_COVARIATES, *_OF_A_DOSE):
            self.refuse_errors(name, labels, self._may_be_unavailable(name))
        return labels.renamed(pc.if_else(is_among(labels.texts, ["#N/A"]), "", labels.texts))

    def refuse_errors(self, name: str, labels: Labels, may_be_unavailable: np.ndarray) -> None:
        """A spreadsheet's errors, except #N/A in the rows where it can only mean "no value"."""
        fault = "the formula has never been calculated"
        remedy = "Open the workbook in a spreadsheet program, recalculate it and save it."
        self.rows.refuse(labels.among([UNCALCULATED]), name, fault, remedy)
        wrong = labels.among(SPREADSHEET_ERRORS) & ~(labels.among(["#N/A"]) & may_be_unavailable)
        remedy = (
            "Correct it or, if it stands for an empty cell, list it under `missing` in the mapping."
        )
        self.rows.refuse(
            wrong, name, "{} is not a number but a spreadsheet's error", remedy, labels
        )

    def texts(self, name: str) -> Labels:
        """As `labels`, with a spreadsheet's errors left as they are written."""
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
        if name not in IDENTIFIERS:
            texts = pc.if_else(is_among(texts, [*MISSING, *self.rules.missing]), "", texts)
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
        self._refuse_ambiguous(name, labels)
        remedy = "Correct it, or list it under `missing` in the mapping."
        if name in self.layout.covariates:
            remedy += " A whole column can be listed under `text` or `ignore`."
        unread = np.isnan(values) & ~labels.among(["", *(words or {})])
        self.rows.refuse(unread, name, "{} is not a number", remedy, labels)
        return self._usable(name, values)

    def factor(self, name: str, factors: dict[str, float], default: float = 1.0) -> float:
        """What converts a column from the unit that the mapping or its heading gives."""
        unit = self.layout.unit(name) or self._own_unit(name) or None
        factor = default if unit is None else unit_factor(factors, unit)
        if unit and factor != 1 and not self.states_unit(name):
            self.account.note(f"{name} states no unit, so it is in the stream's: {unit}.")
        if factor is None:
            self.refuse_column(name, f'"{unit}" is not one of its units', _units(name, factors))
        return factor or default

    def _own_unit(self, name: str) -> str | None:
        """That of a control stream, which is empty if it declares none."""
        own = self.account.drug_units
        units = {"TIME": own.time, "AMT": own.dose, "DV": own.level}
        return units.get(name) if self.account.takes_own_units else None

    def states_unit(self, name: str) -> bool:
        return bool(self.layout.unit(name) or self._unit_column(name))

    def common_factor(self, name: str, factors: dict[str, float]) -> float:
        """As `factor`, or by the column of units; NaN if its rows differ."""
        factor, column = self.factor(name, factors), f"{name}_UNIT"
        if column not in self or name not in self:
            return factor

        def of_rows() -> float:
            parts = (part.labels(column).texts.to_pylist() for part in self.throughout([name]))
            found = {x for units in parts for unit in units if (x := unit_factor(factors, unit))}
            return np.nan if len(found) > 1 else next(iter(found), factor)

        return self.decide(f"unit of {name}", of_rows)

    def converted(
        self, name: str, values: np.ndarray, factors: dict[str, float], default: float = 1.0
    ) -> np.ndarray:
        """Values in the default unit: from each row's unit, or else from the column's."""
        converted = self._converted(name, values, factors, default)
        if self._own_unit(name) == "" and (np.abs(converted - values) > 0).any():
            self.refuse_column(
                name,
                "it states a unit, and the control stream does not",
                "Declare the stream's [units] beside it, as in run1.units.toml for run1.mod.",
            )
        return converted

    def _converted(
        self, name: str, values: np.ndarray, factors: dict[str, float], default: float
    ) -> np.ndarray:
        factor = self.factor(name, factors, default)
        if name in self.layout.names and self.layout.stated(name) and not self.layout.unit(name):
            fault = f"{{}} is not written as {self.layout.stated(name)}"
            self.rows.refuse(
                np.abs(values) > 0, name, fault, "Write it as the heading says.", values
            )
        column = self._unit_column(name)
        if np.isnan(factor) and not (column and self.filled(column).any()):
            fault = "{} has no unit, and the rows differ in the unit of TIME or AMT"
            remedy = f'State it in the heading, as in "{name} [{next(iter(factors))}]".'
            self.rows.refuse(values > 0, name, fault, remedy, values)
            return values
        if column is None:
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
        self.ids = self.texts("ID")
        places = table[PLACE].to_numpy()
        self.rows = Rows(self.account.findings, places, self.ids.codes, self.ids.texts)

    def _refuse_ambiguous(self, name: str, labels: Labels) -> None:
        doubtful = ambiguous(labels.texts, self.decimal)
        for mark in [".", ",", None] if doubtful.any() else []:
            remedy = "Remove the thousands separator."
            which = doubtful
            if mark:
                remedy += f' If it is a decimal mark, set decimal = "{mark}" in the mapping.'
                which = doubtful & ~ambiguous(labels.texts, mark)
            self.rows.refuse(labels.spread(which), name, "{} is ambiguous", remedy, labels)

    def _may_be_unavailable(self, name: str) -> np.ndarray:
        if name not in (*_OF_A_DOSE, *_OF_A_LEVEL):
            return np.full(len(self), name not in ("TIME", "EVID"))
        level, dose = (
            self.texts(x).matching("[1-9]") if x in self else np.zeros(len(self), bool)
            for x in ("DV", "AMT")
        )
        return level & ~dose if name in _OF_A_DOSE else ~level

    def _unit_column(self, name: str) -> str | None:
        """A hospital table's UNIT belongs to its dose or level, or else to its one covariate."""
        if (own := UNIT_COLUMNS.get("II" if name in INTERVALS else name)) and own in self:
            return own
        measured = [x for x in ("AMT", "DV") if x in self]
        measured = measured or [x for x in STANDARD_COVARIATES if x in self]
        has_units = "UNIT" in self and "UNIT" in self.layout.vocabulary.fields
        return "UNIT" if has_units and measured == [name] else None

    def _recoding(self, name: str) -> dict[str, str]:
        recodings = (x for key, x in self.rules.values.items() if self.layout.ours(key) == name)
        return next(recodings, {})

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
    if layout.units:
        sheet.leave_out(sheet.rows.places == layout.source.first_place, "row of units")
    if is_among(sheet.ids.texts, ["", *SPREADSHEET_ERRORS]).any():
        sheet.leave_out(_blank(sheet), "blank row")
    apply_row_rules(sheet)
    return sheet


def trial_sheets(layout: Layout, names: list[str] | None, scratch: Account) -> Iterator[Sheet]:
    """These columns of a whole table, in parts that do not depend on the size of a shard."""
    for batch in layout.batches(names):
        scratch.findings.refused.clear()
        yield read_sheet(layout, batch, scratch)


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
    """A formula that is filled down past the last row leaves an error in a row with no ID."""
    nothing = ["", *SPREADSHEET_ERRORS]
    blank = sheet.ids.among(nothing)
    rest = Sheet(sheet.layout, sheet.table.filter(blank), sheet.account)
    names = [
        x for x in sheet.layout.names if x in rest and not pa.types.is_nested(rest.table[x].type)
    ]
    blank[blank] = np.all([rest.texts(name).among(nothing) for name in names], axis=0)
    return blank


def refuse_unit_clash(sheet: Sheet, name: str, factors: dict[str, float]) -> None:
    """A row's unit must not contradict the heading's. The mapping may correct a heading."""
    if name not in sheet or name not in sheet.layout.names:
        return
    headed = sheet.layout.stated(name)
    if (factor := unit_factor(factors, headed)) is None:
        return
    if sheet.factor(name, factors) != factor:
        unit = sheet.layout.unit(name)
        sheet.account.note(f"{name} is read in the mapping's {unit}, not its heading's {headed}.")
    elif any(column.endswith("UNIT") for column in sheet.table.column_names):
        ones = np.where(sheet.labels(name).matching("[1-9]"), 1.0, np.nan)
        sheet.rows.refuse(
            np.abs(sheet.converted(name, ones, factors) / factor - 1) > 1e-9,
            name,
            f"the row's unit is not the heading's {headed}",
            "Take the unit out of the heading, or correct the row.",
        )


def unit_column(sheet: Sheet, name: str) -> str | None:
    """The column that gives the unit of a covariate other than the standard ones."""
    columns = [f"{name}_{ending}" for ending in UNIT_ENDINGS]
    if "UNIT" in sheet.layout.vocabulary.fields and "NAME" in sheet.layout.vocabulary.fields:
        columns += (
            ["UNIT"] if name not in sheet.layout.names or [name] == sheet.layout.covariates else []
        )
    return next((column for column in columns if column in sheet), None)


def in_one_unit(sheet: Sheet, name: str, values: np.ndarray) -> np.ndarray:
    """A covariate that is not standard, in the model's unit or else in the table's usual one."""
    account, own, column = sheet.account, sheet.layout.unit(name), unit_column(sheet, name)
    rows = sheet.labels(column) if column else None
    count = dict if rows is None else partial(label_counts, rows, ~np.isnan(values))
    stated = account.in_whole_table(f"units of {name}", count)
    usual = own or max(sorted(stated), key=stated.__getitem__, default=None)
    if usual is None:
        if name in account.must_state:
            remedy = (
                f'Head the column with its unit, such as "{name} [{account.wanted_units[name]}]".'
            )
            sheet.refuse_column(name, "the models want it in different units", remedy)
        return values
    wanted = account.units.setdefault(name, account.wanted_units.get(name, usual))
    if wanted != usual and conversion(usual, wanted) not in (None, 1):
        account.note(f"{name} is converted from {usual} to {wanted}.")
    remedy = f"Convert the values and write {wanted}. If they are in {wanted} already, "
    remedy += f'say so in the mapping: [units] {name} = "{wanted}".'
    if own and conversion(own, wanted) is None:
        sheet.refuse_column(name, f'"{own}" cannot be converted to {wanted}', remedy)
        return values
    if rows is None:
        return values * conversion(usual, wanted)
    unstated = usual if own or len(stated) == 1 else None
    units = [unit or unstated for unit in rows.texts.to_pylist()]
    factors = rows.spread([(unit and conversion(unit, wanted)) or np.nan for unit in units])
    remedy = f"Give the value in {wanted}, and write that as its unit."
    fault = f"the unit {{}} cannot be converted to {wanted}"
    sheet.rows.refuse(np.isnan(factors) & ~np.isnan(values), name, fault, remedy, rows)
    return values * factors


def label_counts(labels: Labels, which: np.ndarray) -> dict[str, int]:
    """How many of these rows hold each text but the empty one."""
    counts = np.bincount(labels.codes[which], minlength=len(labels.texts)).tolist()
    return {x: n for x, n in zip(labels.texts.to_pylist(), counts, strict=True) if x and n}
