"""Opening a table, whatever it is stored in."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tdmjax.cohort.findings import Findings
from tdmjax.cohort.mapping import TableMapping
from tdmjax.cohort.source import PLACE, HeaderScore, Source
from tdmjax.errors import InputError

PARQUET = (".parquet", ".pq", ".parq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_BATCH_ROWS = 1 << 17


def open_source(
    table: Path | pd.DataFrame,
    role: str,
    rules: TableMapping,
    score: HeaderScore,
    findings: Findings,
) -> Source:
    """Messages call a DataFrame by its `role`."""
    if isinstance(table, pd.DataFrame):
        return _open_frame(table, role, findings.first_place(role, "row"))
    with _explained(table.name):
        source = _open_path(table, rules, score, findings)

    def batches(positions: list[int]) -> Iterator[pa.Table]:
        with _explained(table.name):
            yield from source.batches(positions)

    return replace(source, batches=batches)


def parquet_parts(path: Path) -> list[Path]:
    """The file itself, or the Parquet files anywhere in a folder, in order of name."""
    if not path.is_dir():
        return [path]
    parts = sorted(part for part in path.rglob("*") if part.suffix.lower() in PARQUET)
    return [part for part in parts if part.is_file() and not part.name.startswith((".", "_"))]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        raise InputError(
            f"{name} cannot be read: {str(error)[:200]}. Check that it is whole, and that it is "
            "Parquet, xlsx or text in UTF-8."
        ) from None


def _open_path(path: Path, rules: TableMapping, score: HeaderScore, findings: Findings) -> Source:
    """The readers of text and workbooks load on demand, which a Parquet run never makes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir() or path.suffix.lower() in PARQUET:
        return _open_parquet(path, findings)
    if path.suffix.lower() in WORKBOOKS:
        from tdmjax.cohort.workbook import open_workbook

        name = f"{path.name} ({rules.sheet})" if rules.sheet else path.name
        return open_workbook(path, name, rules, score, findings.first_place(name, "row"))
    from tdmjax.cohort.text_file import open_text

    return open_text(path, rules, score, findings.first_place(path.name, "line"))


def _open_parquet(path: Path, findings: Findings) -> Source:
    parts = parquet_parts(path)
    if not parts:
        raise InputError(
            f"{path} holds neither Parquet files nor hospital tables named doses and levels. "
            'Rename them, or give each a file in the mapping: [doses] file = "mar.csv".'
        )
    names = [part.relative_to(path.parent).as_posix() for part in parts]
    first_places = [findings.first_place(name, "row") for name in names]
    schemas = [_schema(part, path) for part in parts]
    for name, other in zip(names, schemas, strict=True):
        if sorted(other.names) != sorted(schemas[0].names):
            raise InputError(f"{name} and {names[0]} have different columns. Make them the same.")
    schema = schemas[0]
    if any(other != schema for other in schemas):
        schema = pa.unify_schemas(schemas, promote_options="permissive")

    def batches(positions: list[int]) -> Iterator[pa.Table]:
        wanted = pa.schema([schema.field(position) for position in positions])
        for part, place in zip(parts, first_places, strict=True):
            for table in _part_batches(part, path, wanted):
                table = table.rename_columns([str(position) for position in positions])
                yield table.append_column(PLACE, pa.array(np.arange(len(table)) + (place + 1)))
                place += len(table)

    return Source(path.name, schema.names, batches)


def _partitions(part: Path, folder: Path) -> dict[str, str]:
    """The columns that folders named like `site=A` stand for."""
    folders = part.relative_to(folder).parts[:-1]
    return {name.partition("=")[0]: name.partition("=")[2] for name in folders if "=" in name}


def _schema(part: Path, folder: Path) -> pa.Schema:
    stored = pq.read_schema(part)
    added = [(name, pa.string()) for name in _partitions(part, folder) if name not in stored.names]
    return pa.schema([*stored, *added])


def _part_batches(part: Path, folder: Path, wanted: pa.Schema) -> Iterator[pa.Table]:
    with pq.ParquetFile(part, pre_buffer=False, buffer_size=1 << 20) as file:
        stored = [name for name in wanted.names if name in file.schema_arrow.names]
        for batch in file.iter_batches(_BATCH_ROWS, columns=stored, use_threads=False):
            columns = [
                batch[name]
                if name in stored
                else pa.repeat(_partitions(part, folder)[name], len(batch))
                for name in wanted.names
            ]
            yield pa.table(columns, schema=wanted)


def _open_frame(frame: pd.DataFrame, name: str, first_place: int) -> Source:
    if any(level is not None and level not in frame.columns for level in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)

    def batches(positions: list[int]) -> Iterator[pa.Table]:
        columns = {str(position): _as_arrow(frame.iloc[:, position]) for position in positions}
        yield pa.table(columns | {PLACE: np.arange(len(frame)) + first_place + 1})

    return Source(name, [str(column) for column in frame.columns], batches)


def _as_arrow(column: pd.Series) -> pa.Array:
    """A column of mixed Python objects, such as 12.4 beside "<5", is read as text."""
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array(column.astype("str"), from_pandas=True)
