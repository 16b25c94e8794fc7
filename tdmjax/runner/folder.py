"""The result folder, and the inputs that nothing written may replace or join.

Work goes on in a hidden part of the folder, and is moved into view when whole."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdmjax.cohort.read import input_tables
from tdmjax.errors import InputError
from tdmjax.files import replace_durably, sync_file, sync_folder, write_atomically
from tdmjax.model.population import PopulationModel
from tdmjax.settings.commands import CohortSettings, MethodSettings, OutputSettings
from tdmjax.tables.source import parquet_parts

MANIFEST = "manifest.json"
_WORK, _LOCK, _RUN, _MOVING = ".unfinished", "lock", "run.json", "moving.json"
# Looked for before a run begins. Every other name is checked when the result is moved into view.
_USUAL = ("forecasts.parquet", "metrics.parquet", "parameters.parquet", "report.html")
# Hashing copies its rows, so a DataFrame is hashed this many at a time.
_HASHED_ROWS = 2**15


@dataclass(frozen=True)
class Inputs:
    """The `source` of a cohort or of forecasts, and the files that the options name."""

    source: Any = None
    mapping: Any = None
    models: Sequence[Any] = ()
    trained: Path | None = None

    @classmethod
    def of(
        cls, source: Any, settings: CohortSettings, models: Sequence[PopulationModel]
    ) -> "Inputs":
        trained = settings.trained if isinstance(settings, MethodSettings) else None
        beside = [file for model in models if model.stream for file in model.stream.files]
        return cls(source, settings.reading.mapping, [*settings.model, *beside], trained)

    def paths(self) -> list[Path]:
        """Each file, or folder of Parquet files."""
        tables = [table for _, table in self._tables() if isinstance(table, Path)]
        models = [Path(model) for model in self.models if isinstance(model, str | os.PathLike)]
        # A folder may share its name with a model of the library.
        return [*filter(Path.is_file, models), *filter(Path.exists, tables)]

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each table and of the trained file, by its name."""
        hashes: dict[str, str] = {}
        for role, table in self._tables():
            if isinstance(table, pd.DataFrame):
                hashes[role] = _frame_hash(table)
                continue
            # The parts of a folder are named from it, so it must have a name, which "." is not.
            path = table.resolve() if table.name in ("", "..") else table
            for part in parquet_parts(path):
                name, digest = part.relative_to(path.parent).as_posix(), _file_hash(part)
                is_free = hashes.get(name, digest) == digest
                hashes[name if is_free else f"{len(hashes)} {name}"] = digest
        return hashes

    def _tables(self) -> list[tuple[str, Path | pd.DataFrame]]:
        tables = [] if self.source is None else input_tables(self.source, self.mapping)
        return tables + ([("trained", self.trained)] if self.trained else [])


class ResultFolder:
    """An earlier result stays until the new one is complete, and no other file is ever touched.

    Attributes
    ----------
    run : the JSON text that describes the run at work, to which its shards belong.
    """

    def __init__(self, path: Path, overwrite: bool, inputs: Sequence[Path] = ()) -> None:
        self.path, self.work, self.overwrite, self.inputs = path, path / _WORK, overwrite, inputs
        self.staged, self.shards, self.run = self.work / "result", self.work / "shards", ""
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a folder for the results.")
        self._require_free()

    def _require_free(self) -> None:
        ours = self._earlier_files()
        require_apart(self.path, ours, self.inputs)
        if (self.path / MANIFEST).exists() and not self.overwrite:
            raise InputError(
                f"{self.path} already holds a result. "
                "Choose another folder, or add --overwrite to replace it."
            )
        _require_room((self.path / name for name in _USUAL), ours)
        foreign = not any((self.work / name).exists() for name in (_LOCK, _RUN))
        _require_room([self.work] if foreign else [], ours)

    def _earlier_files(self) -> set[Path]:
        """The files of the result that is there, or of one that was stopped while being moved."""
        manifest = read_record(self.path / MANIFEST)
        if (self.path / MANIFEST).exists() and not _is_our_manifest(manifest):
            raise InputError(
                f"{self.path / MANIFEST} is not the manifest of a tdmjax result. "
                "Move it, or choose another folder."
            )
        names = manifest.get("files", []) + read_record(self.work / _MOVING).get("files", [])
        inside = (name for name in map(Path, names) if not name.anchor and ".." not in name.parts)
        return {self.path / name for name in inside}

    @contextmanager
    def working(self, run: Mapping[str, Any]) -> Iterator[None]:
        """Begin the `run` described, or go on with it. Finished shards outlive any failure."""
        try:
            with self._locked():
                try:
                    self._require_free()  # another run may have finished here since the first look
                    self._begin(json.dumps(run))
                    yield
                finally:
                    if not self._has_shards() and not (self.work / _MOVING).exists():
                        self._remove_work()
        except OSError as error:
            kept = "Finished shards are kept. " if self._has_shards() else ""
            raise InputError(
                f"{self.path} cannot be written: {error.strerror or error}. {kept}"
                "Make room, or give access, and run the same command again."
            ) from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The operating system holds the lock, and frees it however the process ends."""
        from filelock import FileLock, Timeout  # slow to import, and `--help` loads this module

        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by another run. Wait for it, or choose another folder."
            ) from None
        try:
            with lock:
                yield
        finally:
            with suppress(OSError):  # it stays if it holds shards
                self.work.rmdir()

    def _has_shards(self) -> bool:
        return any(self.shards.glob("*.json"))

    def _begin(self, run: str) -> None:
        wanted = json.loads(run)
        earlier = read_record(self.work / _RUN) if self._has_shards() else {}
        if earlier and earlier != wanted and not self.overwrite:
            changed = [name for name in wanted | earlier if wanted.get(name) != earlier.get(name)]
            raise InputError(
                f"{self.path} holds an unfinished run that differs in: {', '.join(changed)}. "
                "Restore them to resume it, add --overwrite to discard it, "
                "or choose another folder."
            )
        for stale in [self.staged] if earlier == wanted else [self.staged, self.shards]:
            shutil.rmtree(stale, ignore_errors=True)
        self.staged.mkdir()
        self.shards.mkdir(exist_ok=True)
        self.run = json.dumps(wanted, sort_keys=True)
        write_atomically(self.work / _RUN, run.encode())

    def _remove_work(self) -> None:
        """The lock goes last, since a new run may begin as soon as it has gone."""
        for folder in (self.staged, self.shards):
            shutil.rmtree(folder, ignore_errors=True)
        for file in [*self.work.glob(".*.tmp"), self.work / _RUN, self.work / _LOCK]:
            with suppress(OSError):  # on Windows, releasing the lock removes its file
                file.unlink()

    def stage_parts(self, name: str, parts: Sequence[Any]) -> None:
        """A table from its shards' files, which stay where they are in case of a failure."""
        target = self.staged / f"{name}.parquet"
        if len(parts) > 1:
            target.mkdir()
        for i, part in enumerate(parts):
            _put(part, target / f"part-{i:05}.parquet" if len(parts) > 1 else target)

    def publish(self, manifest: Mapping[str, Any]) -> None:
        """The old manifest goes first and the new one comes last: with one, a result is whole."""
        staged, earlier = _files_under(self.staged), self._earlier_files()
        names = sorted(file.relative_to(self.staged).as_posix() for file in staged)
        # Any other file in a table's folder would be read as a part of that table.
        tables = [table.name for table in self.staged.glob("*.parquet")]
        _require_room((self.path / name for name in [*tables, *names]), earlier)
        for file in staged:
            sync_file(file)
        listed = [*names, MANIFEST]
        (self.staged / MANIFEST).write_text(json.dumps({**manifest, "files": listed}, indent=2))
        old = [file.relative_to(self.path).as_posix() for file in earlier]
        write_atomically(self.work / _MOVING, json.dumps({"files": listed + old}).encode())
        self._remove_result(earlier)
        self._move_into_view(names)
        replace_durably(self.staged / MANIFEST, self.path / MANIFEST)
        (self.work / _MOVING).unlink()
        shutil.rmtree(self.shards)

    def _remove_result(self, files: set[Path]) -> None:
        (self.path / MANIFEST).unlink(missing_ok=True)
        sync_folder(self.path)
        for file in files:
            if file.is_file():
                file.unlink()
        for folder in {file.parent for file in files} - {self.path}:
            with suppress(OSError):  # it stays if the user has put something in it
                folder.rmdir()

    def _move_into_view(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staged / name).replace(self.path / name)
        for folder in {self.path, *((self.path / name).parent for name in names)}:
            sync_folder(folder)


def claim_output(settings: OutputSettings, inputs: Inputs) -> ResultFolder | None:
    """Raise InputError unless `out` may be written. A folder of results is returned."""
    if settings.out is None or settings.writes_file:
        require_new_file(settings.out, settings.overwrite, inputs)
        return None
    return ResultFolder(settings.out, settings.overwrite, inputs.paths())


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file is absent or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _is_our_manifest(record: Mapping[str, Any]) -> bool:
    """Many programs write a manifest.json that lists files."""
    match record:
        case {"format_version": int(), "versions": {"tdmjax": _}, "files": list(names)}:
            return all(isinstance(name, str) for name in names)
    return False


def _require_room(places: Iterable[Path], ours: set[Path]) -> None:
    for place in places:
        for file in _files_under(place):
            if file not in ours:
                raise InputError(
                    f"{file} is in the way, and is no result of ours. "
                    "Move it, or choose another folder."
                )


def _files_under(place: Path) -> list[Path]:
    return [file for file in [place, *place.rglob("*")] if file.is_file()]


def _put(source: Any, target: Path) -> None:
    if not isinstance(source, Path):
        target.write_bytes(source)
        return
    try:
        os.link(source, target)
    except OSError:  # network shares and FAT drives have no hard links
        shutil.copyfile(source, target)


def require_new_file(path: Path | None, overwrite: bool, inputs: Inputs) -> None:
    """Raise InputError if writing `path` would lose something, or alter what the command reads."""
    if path is None:
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file's name.")
    require_apart(path, [path], inputs.paths())
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or add --overwrite.")


def require_apart(out: Path, replaced: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise InputError if `out` lies in an input, or if one of the files `replaced` is one."""
    around = {_file_id(folder) for folder in [out, *out.resolve().parents] if folder.is_dir()}
    lost = {_file_id(file) for file in replaced if file.exists()}
    for path in inputs:
        if _file_id(path) in around:
            raise InputError(
                f"{out} is inside the input {path}, and would be read as part of it. "
                "Choose a place outside it."
            )
        if lost and any(_file_id(x) in lost for x in [path, *path.rglob("*")] if x.is_file()):
            raise InputError(f"Writing {out} would replace the input {path}. Choose another place.")


def _file_id(path: Path) -> tuple[int, int]:
    """The same for every spelling of a path, and for every link to its file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _frame_hash(frame: pd.DataFrame) -> str:
    digest = hashlib.sha256(repr(list(frame.columns)).encode())
    texts = {name: "str" for name, kind in frame.dtypes.items() if kind == np.dtype(object)}
    for start in range(0, len(frame), _HASHED_ROWS):
        rows = frame.iloc[start : start + _HASHED_ROWS].astype(texts)
        digest.update(pd.util.hash_pandas_object(rows).to_numpy().tobytes())
    return digest.hexdigest()
