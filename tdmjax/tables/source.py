"""A table as it is stored, before its columns mean anything: a DataFrame or Parquet files."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from tdmjax.errors import InputError
from tdmjax.tables.account import Findings
from tdmjax.tables.cells import evident_marks, is_text, widened

PLACE = "#place"
CELLS = "#cells"
TITLE_ROWS = 100
TOP_ROWS = 1000
COLUMNS_AT_ONCE = 8
"""Each column that is being read takes megabytes, so a wide table is looked over in groups."""

# How many of a row's cells are names of columns that are looked for.
HeaderScore = Callable[[Sequence[str]], int]
Batches = Callable[[list[int]], Iterator[pa.Table]]
PARQUET = (".parquet", ".pq", ".parq")
_BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class Source:
    """`batches(positions)` yields those columns, named by position, and each row's `PLACE`.

    A text file adds `CELLS`: the number of cells of a line that has too few or too many, else 0.

    Attributes
    ----------
    first_row, first_place : the row under the header as text, and its place.
    decimal : the decimal mark of text cells, or None if the table leaves it in doubt.
    is_typed_in : tells a text file or workbook from a table that a program made.
    merged : for a column's position, the places of the rows that a cell above is merged over.
    is_partitioned : whether folders such as `adjustment=ICU` have parted rows that stood together.
    """

    name: str
    header: list[str]
    batches: Batches
    first_row: list[str]
    first_place: int
    decimal: str | None
    is_typed_in: bool = False
    merged: dict[int, list[int]] = field(default_factory=dict)
    is_partitioned: bool = False


def typed_source(name: str, header: list[str], batches: Batches, top: pa.Table) -> Source:
    """A table whose columns have types. `top` is its first rows, as `batches` gives them."""
    if not top:
        return Source(name, header, batches, [], 0, ".")
    columns, places = top.drop_columns(PLACE).columns, top[PLACE]
    texts = [x for column in columns if is_text(column.type) for x in column.to_pylist() if x]
    first_row = [str(column[0]) if column[0].is_valid else "" for column in columns]
    return Source(name, header, batches, first_row, places[0].as_py(), decimal_mark(texts, "."))


def decimal_mark(texts: Iterable[str], default: str | None) -> str | None:
    """The mark that these cells use beyond doubt, `default` if none does, and None if both do."""
    marks = evident_marks(texts)
    return None if len(marks) > 1 else marks.pop() if marks else default


def find_header(rows: Iterable[Sequence[str]], score: HeaderScore) -> tuple[int, int, list[str]]:
    """The score, position and cells of the first row that looks most like the header."""
    scored = [
        (score(cells), position, list(cells))
        for position, cells in enumerate(islice(rows, TITLE_ROWS))
        if any(cells)
    ]
    return max(scored, key=lambda row: row[0], default=(0, 0, []))


class _Part(NamedTuple):
    """One file. `keys` are the columns that its folders give, and `ranges` those of its index."""

    path: Path
    types: dict[str, pa.DataType]
    keys: dict[str, str | None]
    ranges: dict[str, range]


def parquet_parts(path: Path) -> list[Path]:
    """The file itself, or the Parquet files that Arrow finds in a folder, part-2 before part-10."""
    if not path.is_dir():
        return [path]
    folder = path.resolve()
    found = ds.dataset(folder, schema=pa.schema([]), format="parquet").files
    parts = [path / Path(x).relative_to(folder) for x in found if Path(x).suffix.lower() in PARQUET]
    return sorted(parts, key=lambda x: (re.sub(r"\d+", lambda n: n[0].zfill(20), x.as_posix()), x))


def open_parquet(path: Path, findings: Findings) -> Source:
    """The parts may store a column in different types, but must have the same columns."""
    parts = [_part(part, path) for part in parquet_parts(path)]
    if not parts:
        raise InputError(
            f"{path} holds neither Parquet files nor hospital tables named doses and levels. "
            'Rename them, or give each a file in the mapping: [doses] file = "mar.csv".'
        )
    names = [part.path.relative_to(path.parent).as_posix() for part in parts]
    first_places = [findings.first_place(name, "row") for name in names]
    for name, part in zip(names, parts, strict=True):
        if set(part.types) != set(parts[0].types):
            raise InputError(f"{name} and {names[0]} have different columns. Make them the same.")
    fields = [_common_field(name, {x.types[name] for x in parts}) for name in parts[0].types]

    def batches(positions: list[int], rows: int = _BATCH_ROWS) -> Iterator[pa.Table]:
        for part, place in zip(parts, first_places, strict=True):
            for table in _batches(part, [fields[position] for position in positions], rows):
                table = table.rename_columns([str(position) for position in positions])
                yield table.append_column(PLACE, pa.array(np.arange(len(table)) + (place + 1)))
                place += len(table)

    everything = list(range(len(fields)))
    groups = (everything[i : i + COLUMNS_AT_ONCE] for i in everything[::COLUMNS_AT_ONCE])
    tops = [top for group in groups for top in islice(batches(group, TOP_ROWS), 1)]
    rows = min(map(len, tops), default=0)  # a batch of some types ends where its row group does
    columns = {name: top[name][:rows] for top in tops for name in top.column_names}
    source = typed_source(path.name, list(parts[0].types), batches, pa.table(columns))
    return replace(source, is_partitioned=bool(parts[0].keys))


def _part(path: Path, folder: Path) -> _Part:
    with pq.ParquetFile(path) as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
    types = {x.name: x.type for x in schema if not x.name.startswith("__index_level_")}
    keys = {k: v for k, v in _hive_keys(path.relative_to(folder)).items() if k not in types}
    # pandas stores an index of evenly spaced numbers, such as IDs, as metadata alone.
    indexes = [
        x for x in (schema.pandas_metadata or {}).get("index_columns", []) if type(x) is dict
    ]
    ranges = {x["name"]: range(x["start"], x["stop"], x["step"]) for x in indexes if x["name"]}
    ranges = {name: x for name, x in ranges.items() if len(x) == rows and name not in types}
    types |= dict.fromkeys(keys, pa.string()) | dict.fromkeys(ranges, pa.int64())
    return _Part(path, types, keys, ranges)


def _hive_keys(path: Path) -> dict[str, str | None]:
    """The columns that folders named like `site=A` stand for, as text so that 007 is not 7."""
    names = [unquote(folder.partition("=")[0]) for folder in path.parent.parts if "=" in folder]
    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    return ds.get_partition_keys(hive.parse(path.as_posix()))


def _common_field(name: str, types: set[pa.DataType]) -> pa.Field:
    """Text, where one part has 12.4 as a number and another has "<5"."""
    try:
        schemas = [pa.schema({name: kind}) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowTypeError:
        return pa.field(name, pa.string())


def _batches(part: _Part, fields: list[pa.Field], rows: int) -> Iterator[pa.Table]:
    stored = [x.name for x in fields if x.name not in part.keys | part.ranges]
    start = 0
    with pq.ParquetFile(part.path, pre_buffer=False, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(rows, columns=stored, use_threads=False):
            columns = [_column(part, batch, start, field) for field in fields]
            yield pa.table(columns, schema=pa.schema(fields))
            start += len(batch)


def _column(part: _Part, batch: pa.RecordBatch, start: int, field: pa.Field) -> pa.Array:
    if field.name in part.keys:
        return pa.repeat(pa.scalar(part.keys[field.name], pa.string()), len(batch))
    if field.name in part.ranges:
        return pa.array(part.ranges[field.name][start : start + len(batch)], pa.int64())
    column = batch[field.name]
    return column if column.type == field.type else widened(column)
