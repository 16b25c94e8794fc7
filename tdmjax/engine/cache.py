"""Compiled programs on disk, so that a second run neither traces nor compiles them.

JAX's own cache is found by a program's text, and so only after tracing. This one is found by the
package's source and the shapes of the arguments, which holds for the package's own kernels alone.
So only the command line uses it.
"""

import hashlib
import json
import os
import pickle
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from tdmjax.errors import InputError
from tdmjax.files import write_file

_folder: Path | None = None


def keep_compiled_programs() -> None:
    """By default in a folder that only this user can write to, since what is there is run."""
    global _folder
    # Once loaded, JAX may use its own cache, and a program that came from there cannot be saved.
    if "jax" in sys.modules:
        return
    named = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if named is not None:
        if named and "://" not in named:  # JAX serves a bucket itself
            _folder = Path(os.environ.pop("JAX_COMPILATION_CACHE_DIR"))
        return
    folder = platformdirs.user_cache_path("tdmjax", appauthor=False)
    with suppress(OSError):  # a read-only home costs only the time to compile
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        if not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid():
            _folder = folder


def cached(name: str, signature: Any, device: Any, build: Callable[[], Any]) -> Any:
    """The program that `build` compiles, from the disk if it is there and whole."""
    if _folder is None:
        return build()
    import jax
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    key = [_environment(), device.client.platform_version, device.device_kind, device.id, signature]
    digest = hashlib.sha256(json.dumps(key, default=_described).encode()).hexdigest()
    path = _folder / f"{name}-{digest}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            if b"lapack_" in stored:  # JAX loads LAPACK only when it lowers a call of it
                jax.jit(jax.lax.linalg.cholesky).lower(jax.ShapeDtypeStruct((1, 1), float))
            code, inputs, outputs = pickle.loads(stored[32:])
            return deserialize_and_load(code, inputs, outputs, device.client, [device])
    program = build()
    # A user's own function may have no name to be pickled by, and its program is then not kept.
    with suppress(InputError, pickle.PicklingError, AttributeError):
        content = pickle.dumps(serialize(program))
        write_file(path, hashlib.sha256(content).digest() + content)
    return program


@cache
def _environment() -> list[Any]:
    """All else that decides a program's code. A home folder may serve several kinds of CPU."""
    import jax
    import jaxlib
    import numpy as np
    import optax

    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    processor = platform.machine(), np.show_config(mode="dicts")["SIMD Extensions"]
    versions = jax.__version__, jaxlib.__version__, optax.__version__, platform.python_version()
    return [source.hexdigest(), processor, versions, os.environ.get("XLA_FLAGS")]


def _described(value: Any) -> Any:
    """What JSON lacks, in a form that is the same in every process."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, frozenset):
        return sorted(value)
    return vars(value) if hasattr(value, "__dataclass_fields__") else repr(value)
