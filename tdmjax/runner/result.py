"""What a command returns: its tables as DataFrames, and the manifest of the run."""

import html
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tdmjax.errors import InputError
from tdmjax.files import from_home
from tdmjax.runner.folder import MANIFEST
from tdmjax.runner.manifest import FORMAT_VERSION, Manifest

Parts = Sequence[Path | pa.Buffer]
StoredTable: TypeAlias = pd.DataFrame | Parts | Callable[[], pd.DataFrame]


class Result:
    """Each table is an attribute, such as `metrics` or `forecasts`. A long one is read when used.

    Attributes
    ----------
    manifest : settings, versions, input hashes, notices, and counts of what was left out and why.
    path : the folder that holds the result, if it was written.
    """

    def __init__(
        self, tables: Mapping[str, StoredTable], manifest: Manifest, path: Path | None = None
    ) -> None:
        self._tables, self.manifest, self.path = dict(tables), manifest, path
        self._as_loaded = json.dumps(manifest) if path else None

    @property
    def names(self) -> list[str]:
        """The tables that there are."""
        return list(self._tables)

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name.startswith("_") or name not in self._tables:
            known = ", ".join(vars(self).get("_tables", ()))
            raise AttributeError(f"This result has no table {name}. It has {known}.")
        setattr(self, name, table := self.read(name))
        return table

    def holding(self, tables: Mapping[str, pd.DataFrame]) -> "Result":
        """This result with these tables in memory, where they outlive its folder."""
        return Result({**self._tables, **tables}, self.manifest, self.path)

    def read(self, name: str, *, parts: int | None = None, **options: Any) -> pd.DataFrame:
        """A table, or its first `parts` shards, with pyarrow's `columns` and `filters`."""
        table = self._tables[name]
        if callable(table):
            table = self._tables[name] = table()
        if isinstance(table, pd.DataFrame):
            if not options:
                return table
            table = [pa.py_buffer(table.to_parquet(index=False))]
        elif self.path and json.dumps(_read_manifest(self.path)) != self._as_loaded:
            raise InputError(f"The result in {self.path} has been replaced since. Load it again.")
        return read_parts(table[:parts], **options)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._tables]

    def __repr__(self) -> str:
        return f"<tdmjax {self.manifest['command']} result: {', '.join(self._tables)}>"

    def _repr_html_(self) -> str:
        name = next((x for x in ("metrics", "best") if x in self._tables), self.names[0])
        table = self.read(name, parts=1).dropna(axis="columns", how="all")
        table = table.loc[:, :"rrmse_high"] if "rrmse_high" in table else table
        shown = table.to_html(index=False, max_rows=40, float_format="{:.4g}".format, na_rep="")
        return f"<p>{html.escape(repr(self)[1:-1])}</p>{shown}"


def read_parts(parts: Parts, **options: Any) -> pd.DataFrame:
    files = (part if isinstance(part, Path) else pa.BufferReader(part) for part in parts)
    return pa.concat_tables(pq.read_table(file, **options) for file in files).to_pandas()


def load_result(folder: str | os.PathLike[str]) -> Result:
    """Open the result that a command wrote to `folder`."""
    path = from_home(Path(folder)).absolute()
    manifest = _read_manifest(path)
    tables: dict[str, list[Path]] = {}
    for file in (Path(name) for name in manifest["files"] if name.endswith(".parquet")):
        tables.setdefault(Path(file.parts[0]).stem, []).append(path / file)
    return Result(tables, manifest, path)


def _read_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, _ = manifest["format_version"], manifest["files"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} holds no finished result: it has no readable {MANIFEST}."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has result format {version}, from a later tdmjax. Upgrade it.")
    return manifest
