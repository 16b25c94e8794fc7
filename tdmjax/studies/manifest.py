"""The record of a run: enough to repeat it, with nothing that identifies a patient."""

import platform
import uuid
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tdmjax.model.population import PopulationModel
from tdmjax.studies.result import FORMAT_VERSION

_PACKAGES = ("tdmjax", "jax", "optax", "numpy", "pandas", "pyarrow")
# A run may be resumed with other values of these, since they change no number.
_INCIDENTAL = ("out", "overwrite", "report", "workers", "scheduler", "device", "shard_rows")


def begin_manifest(
    command: str,
    settings: BaseModel,
    inputs: Mapping[str, str],
    models: Sequence[PopulationModel] = (),
) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in settings if name not in ("out", "scheduler")}
    if models:
        plain["model"] = [model.name for model in models]
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {name: version(name) for name in _PACKAGES}
        | {"python": platform.python_version()},
        "settings": plain,
        "inputs": dict(inputs),
        "models": {model.name: model.text for model in models},
        "notices": [],
    }


def _plain(value: Any) -> Any:
    """A setting as JSON. A file keeps only its name, since a path can say who ran the study."""
    if hasattr(value, "update") and hasattr(value, "init"):
        return "an Optax optimiser"
    if callable(value):
        return getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return value.name if isinstance(value, Path) else str(value)


def identity_of(
    manifest: Mapping[str, Any], settings: BaseModel, shard_rows: int | None
) -> dict[str, Any]:
    """What must be the same for a run to be resumed. Of a user's code that cannot be known."""
    kept = {name: value for name, value in manifest["settings"].items() if name not in _INCIDENTAL}
    kept |= {name: manifest[name] for name in ("command", "inputs", "models", "versions")}
    code = [
        getattr(settings, "optimizer", None),
        *filter(callable, getattr(settings, "methods", ())),
    ]
    own = {"your own method or optimiser": uuid.uuid4().hex} if any(code) else {}
    return kept | {"shard_rows": shard_rows} | own


def nested(counts: Mapping[str, int]) -> dict[str, Any]:
    """Counts keyed "group/name", grouped."""
    grouped: dict[str, Any] = {}
    for key, count in counts.items():
        group, _, name = key.partition("/")
        grouped[group] = grouped.get(group, {}) | {name: count} if name else count
    return grouped
