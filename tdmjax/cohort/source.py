"""A table as it is stored, before its columns mean anything."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

PLACE = "#place"
CELLS = "#cells"
TITLE_ROWS = 100

# How many of a row's cells are names of columns that are looked for.
HeaderScore = Callable[[Sequence[str]], int]


@dataclass(frozen=True)
class Source:
    """`batches(positions)` yields those columns, named by position, and each row's `PLACE`.

    A text file adds `CELLS`: the number of cells of a line that has too few or too many, else 0.
    `decimal` is the decimal mark, or None if the file leaves it in doubt. `is_typed_in` tells a
    text file or workbook, which may hold comments, from a table that a program made.
    """

    name: str
    header: list[str]
    batches: Callable[[list[int]], Iterator[pa.Table]]
    decimal: str | None = "."
    is_typed_in: bool = False


def find_header(rows: Iterable[Sequence[str]], score: HeaderScore) -> tuple[int, int, list[str]]:
    """The score, position and cells of the first row that looks most like the header."""
    scored = [
        (score(cells), position, list(cells))
        for position, cells in enumerate(islice(rows, TITLE_ROWS))
        if any(cells)
    ]
    return max(scored, key=lambda row: row[0], default=(0, 0, []))
