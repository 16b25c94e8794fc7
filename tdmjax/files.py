"""Writing a file so that it appears whole or not at all, even after a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tdmjax.errors import InputError


@contextmanager
def temporary_for(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` if nothing fails and is removed otherwise."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".tdmjax-") as folder:
            yield Path(folder, path.name)
            replace_durably(Path(folder, path.name), path)
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"{path} cannot be written: {reason}. Give another place.") from None


def replace_durably(temporary: Path, path: Path) -> None:
    """Rename a file once it is on the disk. A rename may otherwise get there before the data."""
    sync_file(temporary)
    temporary.replace(path)
    sync_folder(path.parent)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Put the folder's list of names on the disk. Windows and some network drives cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: Any) -> None:
    """For a folder that we own, where an OSError is the caller's to explain."""
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_bytes(content)
    replace_durably(temporary, path)


def write_file(path: Path, content: bytes) -> None:
    """Write a file that the user has named."""
    with temporary_for(path) as temporary:
        temporary.write_bytes(content)


def from_home(path: Path) -> Path:
    """No shell expands a path from Python or a study file, and a folder named "~" is a trap."""
    return path.expanduser() if path.parts[:1] == ("~",) else path
