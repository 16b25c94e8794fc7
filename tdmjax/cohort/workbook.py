"""Sheets of a spreadsheet, read as the text that a CSV of them would hold."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from tdmjax.cohort.cells import evident_marks
from tdmjax.cohort.mapping import TableMapping
from tdmjax.cohort.source import PLACE, TITLE_ROWS, HeaderScore, Source, find_header
from tdmjax.errors import InputError


def sheet_names(path: Path) -> list[str]:
    """In the workbook's order."""
    return _workbook(path).sheet_names


def open_workbook(
    path: Path, name: str, rules: TableMapping, score: HeaderScore, first_place: int
) -> Source:
    """The sheet that the mapping names, or else the only one that has the columns."""
    sheets = {title: _rows(path, title) for title in _titles(path, rules.sheet)}
    headers = {
        title: find_header(([str(x) for x in row] for row in rows[:TITLE_ROWS]), score)
        for title, rows in sheets.items()
    }
    best = max(points for points, _, _ in headers.values())
    title, *others = [title for title in sheets if headers[title][0] == best]
    if others and best:
        raise InputError(
            f"{name} has the columns on several sheets: {', '.join([title, *others])}. "
            f'Put all rows on one, or choose with sheet = "{title}" in the mapping.'
        )
    skipped, header = (
        (0, rules.header) if rules.header else (headers[title][1] + 1, headers[title][2])
    )
    rows = sheets[title][skipped:]

    def batches(positions: list[int]) -> Iterator[pa.Table]:
        columns = {
            str(i): _texts([row[i] if i < len(row) else "" for row in rows]) for i in positions
        }
        yield pa.table(columns | {PLACE: np.arange(len(rows)) + first_place + skipped + 1})

    marks = evident_marks(cell for row in rows for cell in row if isinstance(cell, str))
    decimal = "." if "," not in marks else "," if len(marks) == 1 else None
    return Source(name, header, batches, decimal, is_typed_in=True)


def _workbook(path: Path) -> CalamineWorkbook:
    try:
        return CalamineWorkbook.from_path(path)
    except (CalamineError, OSError) as error:
        raise InputError(f"{path.name} cannot be read as a workbook: {error}") from None


def _titles(path: Path, wanted: str | None) -> list[str]:
    titles = sheet_names(path)
    chosen = [title for title in titles if wanted is None or title.lower() == wanted.lower()]
    if not chosen:
        raise InputError(f'{path.name} has no sheet "{wanted}". It has {", ".join(titles)}.')
    return chosen


def _rows(path: Path, title: str) -> list[list]:
    try:
        sheet = _workbook(path).get_sheet_by_name(title, load_merged_cells=False)
        return sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f'{path.name}: sheet "{title}" cannot be read: {error}') from None


def _texts(cells: list) -> pa.Array:
    # A workbook cannot tell midnight from a bare date, so the rest of the column decides.
    if any(isinstance(cell, datetime) for cell in cells):
        cells = [datetime.combine(x, time()) if type(x) is date else x for x in cells]
    return pa.array([None if cell in ("", ".") else _text(cell) for cell in cells], pa.string())


def _text(cell: object) -> str:
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, float):
        # A true number is never in doubt, and a fourth decimal keeps it from looking like 1.250.
        return re.sub(r"\.\d{3}$", r"\g<0>0", str(cell).removesuffix(".0"))
    return str(cell)
