"""Writing a table as CSV or Parquet."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from tdmjax.errors import InputError
from tdmjax.files import temporary_for

# Where a spreadsheet could start a cell, then what would make it a formula (or, for #, a comment).
# Apostrophes already there get one more, so that reading can always take one away.
_START, _FORMULA = r"(^|[;\t\r\n])", r"([' ]*[=+\-@#])"

_UNGUARDED = re.compile(_START + _FORMULA)


def write_csv(frame: pd.DataFrame, path: Path | str, *, empty: str = "") -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    guarded = frame.set_axis([_guarded(name) for name in frame.columns], axis="columns")
    for position, kind in enumerate(frame.dtypes):
        if kind.kind not in "biufmM":
            guarded.isetitem(position, frame.iloc[:, position].astype(object).map(_guarded))
    guarded.to_csv(path, index=False, na_rep=empty, lineterminator="\r\n")


def _guarded(cell: Any) -> Any:
    return _UNGUARDED.sub(r"\1'\2", cell) if isinstance(cell, str) else cell


def without_formula_guard(texts: pa.Array) -> pa.Array:
    """Text as it was before `write_csv` guarded it."""
    if not pc.any(pc.match_substring(texts, "'")).as_py():
        return texts
    return pc.replace_substring_regex(texts, f"{_START}'{_FORMULA}", r"\1\2")


def write_table(chunks: Iterator[pd.DataFrame], out: Path) -> None:
    """Write Parquet or CSV, by the suffix of `out`, which appears only once it is complete."""
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"{out}: the format is not known. End the name in .parquet or .csv.")
    tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    with temporary_for(out) as temporary:
        first = next(tables)
        with _WRITERS[out.suffix.lower()](temporary, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _csv_writer(path: Path, schema: pa.Schema) -> csv.CSVWriter:
    plain = csv.WriteOptions(quoting_style="none", quoting_header="none")
    return csv.CSVWriter(path, schema, write_options=plain)


def _parquet_writer(path: Path, schema: pa.Schema) -> parquet.ParquetWriter:
    # True values are seldom repeated often enough to earn a dictionary.
    recorded = [name for name in schema.names if not name.startswith("TRUE_")]
    return parquet.ParquetWriter(path, schema, use_dictionary=recorded)


_WRITERS = {".csv": _csv_writer, ".parquet": _parquet_writer}
