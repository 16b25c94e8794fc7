"""A data file read as its control stream says, with NONMEM's meaning.

Columns are known by their places, an empty cell is 0, and the rows take effect in the order of the
file. Each run of rows with one ID is an individual.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.courses import steps_back, with_clock
from tdmjax.cohort.covariates import Covariates
from tdmjax.cohort.fields import Fields
from tdmjax.cohort.records import Draft, settle_records
from tdmjax.cohort.stream_times import elapsed_hours, with_clock_times
from tdmjax.errors import InputError
from tdmjax.model.nonmem.data_rules import DATES, RESERVED, DataRules
from tdmjax.model.nonmem.records import as_float
from tdmjax.model.population import PopulationModel
from tdmjax.runs import run_starts
from tdmjax.tables.account import Account, Rows
from tdmjax.units import STANDARD_COVARIATES
from tdmjax.vocabulary import AS_WRITTEN, DOSE, LEVEL, OTHER, RESET

_FORTRAN_NUMBER = re.compile(r"(?i)([-+]?(?:\d+\.?\d*|\.\d+))(?:[ED]([-+]?\d+)|([-+]\d+))?")
_SEPARATOR = r"[ ]*[,\t][ ]*|[ ]+"
_OPENING = 200_000


@dataclass(frozen=True)
class StreamData:
    """A file, and the model of the stream whose rules it is read by."""

    path: Path
    model: PopulationModel

    @property
    def rules(self) -> DataRules:
        return self.model.stream.data


def is_laid_out_for(path: Path, rules: DataRules) -> bool:
    """Whether the file has the name of the stream's own, or a header that is its $INPUT.

    An ordinary cohort can have that header by chance. It gives itself away by a unit in a
    heading, or by leaving a covariate blank, which NONMEM would take for 0.
    """
    if path.name == rules.path.name:
        return path.suffix.lower() not in (".parquet", ".xlsx")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(_OPENING).upper().replace('"', "").lstrip("#@").splitlines() or [""]
    mark = next((x for x in ",\t" if x in lines[0]), None)
    header, *rows = ([cell.strip() for cell in line.split(mark)] for line in lines)
    pairs = list(zip(rules.columns, header, strict=False))
    if len(pairs) < len(rules.columns) or not all(x.dropped or y in x.names for x, y in pairs):
        return False
    cells = {
        x.names[0]: [row[i] for row in rows[:-1] if row[i:]]
        for i, (x, _) in enumerate(pairs)
        if not x.dropped
    }
    if not rules.conditions and any("" in own for x, own in cells.items() if x not in RESERVED):
        return False
    is_plain = any(name == "DV" and "DV" in column.names for column, name in pairs)
    if rules.is_logged and is_plain and not any(x.startswith("-") for x in cells["DV"]):
        raise InputError(
            f"{path.name}, DV: the stream's DV is a logarithm, and this one may or may not be. "
            f"If it is, name the file {rules.path.name}, as in $DATA. If not, head the column CONC."
        )
    return True


class _Cells:
    """The lines of a file that hold data, cut into cells."""

    def __init__(self, source: StreamData, account: Account) -> None:
        try:
            text = source.path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(
                f"{source.path} cannot be read: {error.strerror}. It is the $DATA of "
                f"{source.model.name}. Put it there, or give the data as the cohort and the stream "
                "as --model."
            ) from None
        rules, marks = source.rules, re.escape(source.rules.comments).replace("@", "@A-Za-z#")
        text = text if '"' in rules.comments else text.replace('"', "")
        whole = pa.array([text.rstrip("\x1a\n")], pa.large_string())
        lines = pc.utf8_trim(pc.split_pattern(whole, "\n").values, " ")
        _note_another_order(lines[0].as_py(), source, account)
        is_comment = np.array(pc.match_substring_regex(lines, rf"^[{marks}]"))
        is_comment[0] |= source.path.name != rules.path.name
        is_blank = np.array(pc.match_substring_regex(lines, r"^[\s,]*$"))
        account.rows_read += int(np.count_nonzero(~is_blank))
        account.leave_out(is_comment & ~is_blank, "header or comment, by $DATA")
        self.numbers = np.flatnonzero(~is_comment & ~is_blank)
        if rules.records is not None:
            account.leave_out(
                np.ones_like(self.numbers[rules.records :]), "beyond RECORDS of $DATA"
            )
            self.numbers = self.numbers[: rules.records]
        lines = lines.take(self.numbers)
        has_spaces = pc.any(pc.match_substring_regex(lines, r"[ \t]")).as_py()
        cells = (
            pc.split_pattern_regex(lines, _SEPARATOR)
            if has_spaces
            else pc.split_pattern(lines, ",")
        )
        offsets = cells.offsets.to_numpy()
        self._values, self._first, self._counts = cells.values, offsets[:-1], np.diff(offsets)

    def keep(self, rows: np.ndarray) -> None:
        self.numbers, self._first, self._counts = (
            x[rows] for x in (self.numbers, self._first, self._counts)
        )

    def column(self, place: int) -> pa.DictionaryArray:
        """A line that ends early has empty cells."""
        cells = self._values.take(pa.array(self._first + place, mask=place >= self._counts))
        return cells.fill_null("").dictionary_encode()


def _note_another_order(header: str, source: StreamData, account: Account) -> None:
    """It is no error, since a stream may swap two columns on purpose."""
    names = re.split(_SEPARATOR, header.lstrip("#@").upper())
    listed = [column.names[0] if column.names else "" for column in source.rules.columns]
    if names != listed and sorted(names) == sorted(listed):
        account.note(
            f"The header of {source.path.name} has the names of $INPUT in another order. Columns "
            "are taken by their places, as NONMEM takes them."
        )


def _numbers(cells: pa.DictionaryArray, null: str) -> np.ndarray:
    """NaN where a cell is no number."""
    texts = cells.dictionary
    texts = pc.if_else(
        pc.is_in(texts, pa.array(["", "."], texts.type)), pa.scalar(null, texts.type), texts
    )
    try:
        values = texts.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        values = np.array([_number(text) for text in texts.to_pylist()], float)
    return np.where(np.isfinite(values), values, np.nan)[cells.indices.to_numpy()]


def _number(text: str) -> float:
    found = _FORTRAN_NUMBER.fullmatch(text)
    if found is None:
        return 0.0 if text in ("+", "-") else np.nan
    return float(f"{found[1]}e{found[2] or found[3] or 0}")


def _apply_conditions(cells: _Cells, source: StreamData, account: Account) -> None:
    """A row that one condition leaves out is not read by the next, so it may hold text there."""
    rules, met = source.rules, np.zeros(len(cells.numbers), bool)
    for condition in rules.conditions:
        column = cells.column(condition.column)
        if condition.numeric:
            values = _numbers(column, rules.null)
            for line in cells.numbers[np.isnan(values) & ~met][:1]:
                raise InputError(
                    f"{source.path.name}, line {line + 1}, {condition.written}: $DATA compares it "
                    "as a number, but it is text. Correct it, or IGNORE such rows first."
                )
            own = getattr(np, condition.operation)(values, as_float(condition.value))
        else:
            is_equal = np.array(pc.equal(column.dictionary, condition.value))[
                column.indices.to_numpy()
            ]
            own = is_equal == (condition.operation == "equal")
        if not rules.accepts:
            account.leave_out(own & ~met, f"IGNORE on {condition.written}, by $DATA")
        met |= own
    if rules.accepts:
        account.leave_out(~met, "not in ACCEPT of $DATA")
    cells.keep(met if rules.accepts else ~met)


def read_stream_data(source: StreamData, account: Account) -> Draft:
    rules, name, cells = source.rules, source.path.name, _Cells(source, account)
    _apply_conditions(cells, source, account)
    if not len(cells.numbers):
        raise InputError(f"{name} has no rows of data left. Check IGNORE and ACCEPT in $DATA.")
    account.note(f"{name} is read by the $INPUT and $DATA of {source.model.name}.")
    places = {
        x.names[0]: i
        for i, x in enumerate(rules.columns)
        if x.names and (not x.dropped or x.names[0] in DATES)
    }
    texts = {item: cells.column(place) for item, place in places.items()}
    values = {
        item: _numbers(column, rules.null) for item, column in texts.items() if item not in DATES
    }
    values |= with_clock_times(texts, values)
    course, ids = _individuals(values["ID"])
    rows = Rows(
        account.findings,
        account.findings.first_place(name, "line") + cells.numbers + 1,
        course,
        ids,
    )
    for item, column in values.items():
        remedy = f"Correct it, or write {item}=DROP in $INPUT. A header needs IGNORE=@ in $DATA."
        if (unread := np.isnan(column)).any():
            rows.refuse(unread, item, "{} is not a number", remedy, texts[item].to_numpy(False))
            column[unread] = 0
    values["TIME"] = elapsed_hours(texts, values["TIME"], rows, rules.last_2000s)
    draft = Draft(rows, ids, _fields(source, values, rows, account), _covariates(rules, values))
    draft = settle_records(draft, any_sign=True)
    back = steps_back(draft.fields["time"], rows.course)
    remedy = "List an individual's rows in order of time, or mark a restart with EVID 3 or 4."
    rows.refuse(
        back[draft.fields["evid"][back] < RESET], "TIME", "{} runs backward", remedy, values["TIME"]
    )
    return with_clock(draft)


def _individuals(id: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """Each row's individual, and their names. An ID that comes back is numbered, as in 7/2."""
    opens, seen, names = run_starts(np.nan_to_num(id)), Counter[str](), []
    for value in np.nan_to_num(id[opens]).tolist():
        seen[name := f"{value:.15g}"] += 1
        names.append(name if seen[name] == 1 else f"{name}/{seen[name]}")
    return np.cumsum(opens, dtype=np.int32) - 1, pa.array(names, pa.string())


def _fields(source: StreamData, values: Fields, rows: Rows, account: Account) -> Fields:
    """NONMEM's own data items, in mg, mg/L and hours if the stream's units are declared."""
    model, rules, zero = source.model, source.rules, np.zeros(len(rows.course))
    units = model.drug_units
    fields = {
        name: values.get(name, zero).copy()
        for name in ("TIME", "AMT", "RATE", "II", "ADDL", "SS", "CMT", "DV")
    }
    is_dose = (fields["AMT"] != 0) | (fields["RATE"] != 0) | (fields["SS"] != 0)
    mdv = values.get("MDV", zero)
    fields["EVID"] = evid = values.get("EVID", np.select([is_dose, mdv != 0], [DOSE, OTHER], LEVEL))
    fields["MDV"] = np.where(evid == LEVEL, np.where(mdv == 100, 1, mdv), 1)
    is_level = fields["MDV"] == 0
    remedy = "Switching a compartment off is not supported. Leave such rows out with IGNORE."
    rows.refuse(fields["CMT"] < 0, "CMT", "{} is negative", remedy, fields["CMT"])
    if rules.censoring:
        known = values | {"RECORD_TIME": values["TIME"], "EVID": evid, "MDV": fields["MDV"]}
        side, limit = (x + zero for x in model.evaluate(rules.censoring, known))
        fields["CENS"], fields["DV"] = side * is_level, np.where(side != 0, limit, fields["DV"])
    if rules.is_logged:
        account.note("DV is read as the logarithm of a level, as the stream's Y is.")
        remedy = "The stream's Y is a logarithm, so give ln(level)."
        rows.refuse(is_level & (fields["DV"] > 50), "DV", "{} is too large", remedy, fields["DV"])
        fields["DV"] = np.exp(np.minimum(fields["DV"], 50))
    fields["DV"] = np.where(is_level, fields["DV"] * units.milligrams_per_litre, np.nan)
    fields["AMT"] *= units.milligrams
    fields["RATE"] *= np.where(fields["RATE"] > 0, units.milligrams / units.hours, 1)
    return (
        fields
        | {name: fields[name] * units.hours for name in ("TIME", "II")}
        | _occasions(values, is_level, rows)
    )


def _occasions(values: Fields, is_level: np.ndarray, rows: Rows) -> Fields:
    """To NONMEM an OCC is any column, so it is taken only if it numbers the levels in order."""
    occ = values.get("OCC", np.full(len(is_level), -1))
    is_sound = (occ >= 0).all() and (occ < 2**31).all() and not (occ % 1).any()
    return (
        {"OCC": occ}
        if is_sound and not len(steps_back(occ[is_level], rows.course[is_level]))
        else {}
    )


def _covariates(rules: DataRules, values: Fields) -> Covariates:
    """A standard name is kept for strata and other models only if its values fit its usual unit."""
    covariates: Covariates = {"ID" + AS_WRITTEN: values["ID"]}
    for name, first in rules.items.items():
        if first in RESERVED or first in DATES:
            continue
        low, high = (
            STANDARD_COVARIATES[name].limits if name in STANDARD_COVARIATES else (-np.inf, np.inf)
        )
        covariates[name + AS_WRITTEN] = column = values[first]
        if name not in ("OCC", "DUR") and low <= column.min() and column.max() <= high:
            covariates[name] = column
    return covariates
