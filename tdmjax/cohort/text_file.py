"""Delimited text, as people and programs save it."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from charset_normalizer import from_bytes

from tdmjax.cohort.cells import evident_marks
from tdmjax.cohort.mapping import TableMapping
from tdmjax.cohort.source import CELLS, PLACE, HeaderScore, Source, find_header
from tdmjax.errors import InputError

_SAMPLE_BYTES = 4 << 20
_HEAD_CHARACTERS = 1 << 17
_EMPTY = ["", "."]


def open_text(path: Path, rules: TableMapping, score: HeaderScore, first_place: int) -> Source:
    """Only UTF-8 with a separator other than spaces streams; other text is held in memory."""
    encoding, sample = _decode_sample(path)
    head = sample[:_HEAD_CHARACTERS]
    separator, title_lines, header = _find_layout(head, rules, score)

    def stream() -> pa.NativeFile:
        if encoding == "utf_8" and separator != " ":
            return pa.input_stream(path)
        text = pa.input_stream(path).read().decode(encoding)
        return pa.BufferReader((_tabbed(text) if separator == " " else text).encode())

    delimiter = separator.replace(" ", "\t")
    lines = _Lines(path.name, stream, delimiter, title_lines, len(header), first_place)
    has_rows = any(sample.split("\n", title_lines)[title_lines:])
    batches = lines.batches if has_rows else lambda _: iter(())
    decimal = _decimal_mark(head.split("\n", title_lines)[-1], separator)
    return Source(path.name, header, batches, decimal, is_typed_in=True)


def _decode_sample(path: Path) -> tuple[str, str]:
    with pa.input_stream(path) as stream:
        sample = stream.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        sample = sample.rpartition(b"\n")[0] or sample
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if match is None:
        raise InputError(f"{path.name} is not text. Save it as CSV in UTF-8, Parquet or xlsx.")
    return match.encoding, str(match).replace("\r\n", "\n").replace("\r", "\n")


def _tabbed(text: str) -> str:
    """Runs of spaces as tabs, except before the unit in a header."""
    return re.sub(r"[ \t]+(?![ \t\[(])", "\t", re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", text))


def _find_layout(head: str, rules: TableMapping, score: HeaderScore) -> tuple[str, int, list[str]]:
    """The separator, the number of lines before the data, and the header."""
    candidates = []
    for separator in ",;\t| ":
        text = io.StringIO(_tabbed(head) if separator == " " else head)
        reader = csv.reader(text, delimiter=separator.replace(" ", "\t"))
        rows = [(reader.line_num, row) for _, row in zip(range(100), reader, strict=False)]
        if rules.header:
            fitting = sum(len(row) == len(rules.header) for _, row in rows)
            candidates.append(((fitting, 0), separator, 0, rules.header))
        elif rows:
            points, position, header = find_header((row for _, row in rows), score)
            rank = (points, len(header) * (separator != " "))
            candidates.append((rank, separator, rows[position][0], header))
    return max(candidates, key=lambda x: x[0], default=(0, ",", 0, []))[1:]


def _decimal_mark(data: str, separator: str) -> str | None:
    """The mark that the first rows use beyond doubt, or None."""
    marks = evident_marks(re.findall(rf'"[^"\n]*"|[^"\s{separator}]+', data))
    if len(marks) == 1:
        return marks.pop()
    return "." if separator == "," or (separator != ";" and not marks) else None


@dataclass(frozen=True)
class _Lines:
    """The lines below the header, read as text by Arrow."""

    name: str
    stream: Callable[[], pa.NativeFile]
    separator: str
    skipped: int
    width: int
    first_place: int

    def batches(self, positions: list[int]) -> Iterator[pa.Table]:
        """Arrow passes over lines of the wrong length; they are put back where they were."""
        misfits: deque[tuple[int, str]] = deque()
        line = self.skipped + 1
        for batch in self._reader(positions, misfits):
            lines = np.arange(line, line + len(batch) + len(misfits))
            if misfits:
                lines = np.setdiff1d(lines, [x for x, _ in misfits], True)[: len(batch)]
            if len(batch):
                line = int(lines[-1]) + 1
                table = self._placed(pa.table(batch), lines, np.zeros(len(batch), np.int32))
                passed = [misfits.popleft() for x, _ in list(misfits) if x < line]
                if passed:
                    table = pa.concat_tables([table, self._padded(passed, positions)]).sort_by(
                        PLACE
                    )
                yield table
        if misfits:
            yield self._padded(list(misfits), positions)

    def _reader(self, positions: list[int], misfits: deque) -> Iterator[pa.RecordBatch]:
        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            misfits.append((row.number, row.text))
            return "skip"

        names = [str(position) for position in range(self.width)]
        return pyarrow.csv.open_csv(
            self.stream(),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=4 << 20, skip_rows=self.skipped, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[position] for position in positions],
                null_values=_EMPTY,
                strings_can_be_null=True,
            ),
        )

    def _padded(self, misfits: list[tuple[int, str]], positions: list[int]) -> pa.Table:
        rows = [next(csv.reader([text], delimiter=self.separator), []) for _, text in misfits]
        columns = {
            str(i): pa.array(
                [row[i] if i < len(row) and row[i] not in _EMPTY else None for row in rows], "str"
            )
            for i in positions
        }
        fits = [len(row) >= self.width and not "".join(row[self.width :]).strip() for row in rows]
        cells = np.where(fits, 0, [len(row) for row in rows]).astype(np.int32)
        return self._placed(pa.table(columns), np.array([line for line, _ in misfits]), cells)

    def _placed(self, table: pa.Table, lines: np.ndarray, cells: np.ndarray) -> pa.Table:
        for column in table.columns:
            self._refuse_swallowed_lines(column.chunk(0), lines)
        table = table.append_column(PLACE, pa.array(lines + self.first_place))
        return table.append_column(CELLS, pa.array(cells))

    def _refuse_swallowed_lines(self, cells: pa.Array, lines: np.ndarray) -> None:
        """A quote that is never closed would hide the rows after it inside one cell."""
        if b"\n" not in cells.buffers()[2].to_pybytes():
            return
        row = rf"\n([^\n{self.separator}]*[{self.separator}]){{{min(self.width - 1, 1000)}}}"
        found = pc.index(pc.match_substring_regex(cells, row), True).as_py()
        if found >= 0:
            raise InputError(
                f"{self.name}, line {lines[found]}: a quotation mark opens a cell that runs over "
                "the rows below it. Close the quotation, or remove the mark."
            )
