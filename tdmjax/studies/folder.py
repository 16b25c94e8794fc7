"""The result folder. Work goes on in a hidden part of it, and is moved into view when whole."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tdmjax.drafts import draft_of
from tdmjax.errors import InputError

MANIFEST = "manifest.json"
_WORK, _MOVING = ".unfinished", "moving.json"
# Looked for before a run begins. Every other name is checked when the result is moved into view.
_USUAL = ("forecasts.parquet", "metrics.parquet", "parameters.parquet", "report.html")


class ResultFolder:
    """An earlier result stays until the new one is complete, and no other file is ever touched."""

    def __init__(self, path: Path, overwrite: bool, source: Any = None) -> None:
        self.path, self.work, self.overwrite = path, path / _WORK, overwrite
        self.staged, self.shards = self.work / "result", self.work / "shards"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a folder for the results.")
        self._ours = self._listed(path / MANIFEST) | self._listed(self.work / _MOVING)
        if (path / MANIFEST).exists() and not overwrite:
            raise InputError(
                f"{path} already holds a result. "
                "Choose another folder, or add --overwrite to replace it."
            )
        if isinstance(source, str | Path):
            resolved = Path(source).resolve()
            if resolved != path.resolve() and any(
                file.resolve().is_relative_to(resolved) for file in self._ours
            ):
                raise InputError(
                    f"Results in {path} would replace the input. Choose another folder."
                )
        self._require_room(path / name for name in _USUAL)

    def _listed(self, record: Path) -> set[Path]:
        try:
            names = json.loads(record.read_bytes())["files"] if record.exists() else []
            inside = [name for name in names if ".." not in Path(name).parts]
            return {self.path / name for name in inside if not Path(name).is_absolute()}
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{record} is not ours. Choose another folder.") from None

    def _require_room(self, places: Iterable[Path]) -> None:
        for place in places:
            for file in _files_under(place):
                if file not in self._ours:
                    raise InputError(
                        f"{file} is in the way, and is no result of ours. "
                        "Move it, or choose another folder."
                    )

    @contextmanager
    def working(self, run: Mapping[str, Any]) -> Iterator[None]:
        """Begin the `run` described, or go on with it. Finished shards outlive any failure."""
        try:
            self._begin(json.loads(json.dumps(run)))
            yield
        except OSError as error:
            kept = "Finished shards are kept. " * self._has_shards()
            raise InputError(
                f"{self.path} cannot be written: {error.strerror or error}. {kept}"
                "Make room, or give access, and run the same command again."
            ) from error
        finally:
            if not self._has_shards() and not (self.work / _MOVING).exists():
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
        for stale in [self.staged] if earlier == run else [self.staged, self.shards]:
            shutil.rmtree(stale, ignore_errors=True)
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

    def publish(self, manifest: Mapping[str, Any]) -> None:
        """The old manifest goes first and the new one comes last: with one, a result is whole."""
        names = [file.relative_to(self.staged).as_posix() for file in _files_under(self.staged)]
        names = [*sorted(names), MANIFEST]
        self._require_room(self.path / name for name in names)
        (self.staged / MANIFEST).write_text(json.dumps({**manifest, "files": names}, indent=2))
        old = [file.relative_to(self.path).as_posix() for file in self._ours]
        write_atomically(self.work / _MOVING, json.dumps({"files": names + old}).encode())
        for file in [self.path / MANIFEST, *self._ours]:
            if not file.is_dir() and file.exists():
                file.unlink()
        for folder in {file.parent for file in self._ours} - {self.path}:
            with suppress(OSError):  # it stays if the user has put something in it
                folder.rmdir()
        for name in names:
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staged / name).replace(self.path / name)
        shutil.rmtree(self.work)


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
    with draft_of(path) as draft:
        draft.write_bytes(content)


def from_home(path: Path) -> Path:
    """No shell expands a path from Python or a study file, and a folder named "~" is a trap."""
    return path.expanduser() if path.parts[:1] == ("~",) else path
