"""Delimited text, as people and programs save it."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from charset_normalizer import from_bytes

from tdmjax.errors import InputError
from tdmjax.tables.mapping import TableMapping
from tdmjax.tables.source import CELLS, PLACE, HeaderScore, Source, decimal_mark, find_header

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK_BYTES = 1 << 20
_HEAD_CHARACTERS = 1 << 17
_FEWEST_ROWS = 1 << 16
_EMPTY = ["", "."]


def open_text(path: Path, rules: TableMapping, score: HeaderScore, first_place: int) -> Source:
    """Text streams, unless spaces separate its cells."""
    encoding = _encoding(path)
    with io.TextIOWrapper(pa.input_stream(path), encoding) as file:
        head = file.read(_HEAD_CHARACTERS).removeprefix("\N{BYTE ORDER MARK}")
    separator, title_lines, header = _find_layout(head, rules, score)

    def stream() -> pa.NativeFile:
        decoded = pa.transcoding_input_stream(pa.input_stream(path), encoding, "utf_8")
        if separator != " ":
            return decoded
        return pa.BufferReader(_tabbed(decoded.read().decode("utf_8_sig")).encode())

    delimiter = separator.replace(" ", "\t")
    lines = _Lines(path.name, stream, delimiter, title_lines, len(header), first_place)
    data = "".join(head.split("\n", title_lines)[title_lines:])
    batches = lines.batches if data else lambda _: iter(())
    line = data.partition("\n")[0]
    first_row = next(csv.reader([_tabbed(line) if separator == " " else line], delimiter=delimiter))
    decimal = decimal_mark(re.findall(rf'"[^"\n]*"|[^"\s{separator}]+', data), None)
    decimal = decimal or ("." if separator == "," else None)
    place = first_place + title_lines + 1
    return Source(path.name, header, batches, first_row, place, decimal, is_typed_in=True)


def _encoding(path: Path) -> str:
    """The first of the encodings that fits. How natural the text looks in it plays no part."""
    fitting = from_bytes(_beyond_ascii(path), cp_isolation=_ENCODINGS, threshold=np.inf)
    if not fitting:
        raise InputError(f"{path.name} is not text. Save it as CSV in UTF-8, Parquet or xlsx.")
    return min((match.encoding for match in fitting), key=_ENCODINGS.index)


def _beyond_ascii(path: Path) -> bytes:
    """The first block that can tell encodings apart, up to the end of a character."""
    with pa.input_stream(path) as stream:
        blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
        while not block[-1:].isascii() and (more := stream.read(2)):
            block += more
    return block


def _tabbed(text: str) -> str:
    """Runs of spaces as tabs, except before the unit in a header."""
    trimmed = re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", text)
    return re.sub(r"[ \t]+(?![ \t\[(])|(?<=[\])#])[ \t]+", "\t", trimmed)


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


@dataclass
class _Lines:
    """The lines below the header, read as text by Arrow."""

    name: str
    stream: Callable[[], pa.NativeFile]
    separator: str
    skipped: int
    width: int
    first_place: int
    checked: bool = False

    def batches(self, positions: list[int]) -> Iterator[pa.Table]:
        """A block of a wide file has few rows, so blocks are joined."""
        held: list[pa.Table] = []
        last = self.skipped
        for block in self._blocks(positions):
            held.append(block)
            last = block[PLACE][-1].as_py() - self.first_place
            if sum(map(len, held)) >= _FEWEST_ROWS:
                yield pa.concat_tables(held)
                held = []
        if len(positions) < self.width and last < self._line_count:
            self._refuse_swallowed_anywhere()
        if held:
            yield pa.concat_tables(held)

    @cached_property
    def _line_count(self) -> int:
        """It is above the number of rows only where a cell runs over several lines."""
        count, end = 0, b"\n"
        with self.stream() as stream:
            while block := stream.read(_BLOCK_BYTES):
                count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                end = block[-1:]
        return count + (end != b"\n")

    def _refuse_swallowed_anywhere(self) -> None:
        """The open quotation may be in a column that was not asked for."""
        if not self.checked:
            deque(self._blocks(list(range(self.width))), maxlen=0)
            self.checked = True

    def _blocks(self, positions: list[int]) -> Iterator[pa.Table]:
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
