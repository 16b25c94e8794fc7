"""The result folder. Work goes on in a hidden part of it, and is moved into view when whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tdmjax.errors import InputError

MANIFEST = "manifest.json"
_WORK = ".unfinished"
_RESULTS = (MANIFEST, "report.html", "figures", "tables")
_TABLES = (
    "forecasts fits paths metrics comparisons best failures ranking strata lead_time regression "
    "parameters predictions regimens characteristics occasions vpc forecast_sample etas eta_bins"
)


class ResultFolder:
    """Nothing of an earlier result is touched until the new one is complete."""

    def __init__(self, path: Path, overwrite: bool, source: Any = None) -> None:
        self.path, self.work, self.overwrite = path, path / _WORK, overwrite
        self.staged, self.shards = self.work / "result", self.work / "shards"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a folder for the results.")
        self._earlier = self._earlier_files()
        if self._earlier and not overwrite:
            raise InputError(
                f"{path} already holds {self._earlier[0].name}. "
                "Choose another folder, or add --overwrite to replace that result."
            )
        if isinstance(source, str | Path) and any(
            Path(source).resolve().is_relative_to(file.resolve()) for file in self._earlier
        ):
            raise InputError(f"Results in {path} would replace the input. Choose another folder.")

    def _earlier_files(self) -> list[Path]:
        """The files that the manifest there lists, or without one, those with our names."""
        if not (self.path / MANIFEST).exists():
            names = [*_RESULTS, *(f"{table}.parquet" for table in _TABLES.split())]
            taken = [self.path / name for name in names if (self.path / name).exists()]
            if taken and not self.work.exists():
                raise InputError(
                    f"{taken[0]} is in the way, and is no result of ours. Choose another folder."
                )
            return []
        try:
            listed = {MANIFEST, *json.loads((self.path / MANIFEST).read_bytes())["files"]}
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path / MANIFEST} is not ours. Choose another folder."
            ) from None
        found = (file for file in self.path.iterdir() if file.name in listed)
        return sorted(found, key=lambda file: file.name != MANIFEST)

    @contextmanager
    def working(self, run: Mapping[str, Any]) -> Iterator[None]:
        """Begin the `run` described, or go on with it. Finished shards outlive any failure."""
        try:
            self._begin(json.loads(json.dumps(run)))
            yield
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written: {error.strerror or error}. Finished shards are "
                "kept. Make room, or give access, and run the same command again."
            ) from error
        finally:
            if not self._has_shards():
                shutil.rmtree(self.work, ignore_errors=True)

    def _has_shards(self) -> bool:
        return any(self.shards.glob("*.json"))

    def _begin(self, run: dict[str, Any]) -> None:
        record = self.work / "run.json"
        earlier = json.loads(record.read_bytes()) if self._has_shards() else {}
        if earlier and earlier != run and not self.overwrite:
            changed = ", ".join(name for name in run if run[name] != earlier.get(name))
            raise InputError(
                f"{self.path} holds an unfinished run that differs in: {changed}. Restore them to "
                "resume it, add --overwrite to discard it, or choose another folder."
            )
        shutil.rmtree(self.staged if earlier == run else self.work, ignore_errors=True)
        self.staged.mkdir(parents=True)
        self.shards.mkdir(exist_ok=True)
        write_atomically(record, json.dumps(run).encode())

    def stage_parts(self, name: str, parts: Sequence[Any]) -> None:
        """A table from its shards' files, which stay where they are in case of a failure."""
        target = self.staged / f"{name}.parquet"
        if len(parts) > 1:
            target.mkdir()
        for i, part in enumerate(parts):
            _put(part, target / f"part-{i:05}.parquet" if len(parts) > 1 else target)

    def publish(self, manifest: Mapping[str, Any]) -> dict[str, Any]:
        """The old manifest goes first and the new one comes last: with one, a result is whole."""
        files = sorted(self.staged.iterdir())
        complete = {**manifest, "files": [file.name for file in files]}
        write_atomically(self.work / MANIFEST, json.dumps(complete, indent=2).encode())
        for file in [*self._earlier, *(self.path / file.name for file in files)]:
            shutil.rmtree(file) if file.is_dir() else file.unlink(missing_ok=True)
        for file in [*files, self.work / MANIFEST]:
            file.replace(self.path / file.name)
        shutil.rmtree(self.work)
        return complete


def _put(source: Any, target: Path) -> None:
    if not isinstance(source, Path):
        target.write_bytes(source)
        return
    try:
        os.link(source, target)
    except OSError:  # network shares and FAT drives have no hard links
        shutil.copyfile(source, target)


def write_atomically(path: Path, content: Any) -> None:
    unfinished = path.with_name(f".{path.name}.tmp")
    unfinished.write_bytes(content)
    unfinished.replace(path)


def require_new_file(path: Path | None, overwrite: bool, source: Any) -> None:
    """Raise InputError if writing `path` would lose something."""
    if path is None or not path.exists():
        return
    if path.is_dir() or (isinstance(source, str | Path) and path.samefile(source)):
        raise InputError(f"{path} is a folder or the input itself. Give a new file's name.")
    if not overwrite:
        raise InputError(f"{path} already exists. Choose another name, or add --overwrite.")


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another.") from None
