"""Trained methods as a JSON file: plain numbers, from which no code can run."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tdmjax.errors import InputError
from tdmjax.methods.learning import Learned
from tdmjax.model.population import PopulationModel

FORMAT, VERSION = "tdmjax trained methods", 1


@dataclass(frozen=True)
class Trained:
    """`methods[model][method]` was learned from the `inputs` under the `settings`."""

    methods: dict[str, dict[str, Learned]]
    etas: dict[str, list[str]]
    settings: dict[str, Any]
    inputs: dict[str, str]
    notices: list[str]

    def to_json(self) -> str:
        heading = {"format": FORMAT, "version": VERSION, "sha256": _digest(vars(self))}
        return json.dumps(heading | vars(self), indent=1, default=_encoded)

    def of(self, model: PopulationModel, source: Path | None) -> dict[str, Learned]:
        if self.etas.get(model.name) != list(model.etas):
            raise InputError(
                f"{source} was trained for {', '.join(self.etas)}, not for this model "
                f"{model.name}. Train it again with `tdmjax train`."
            )
        return self.methods[model.name]


def _digest(content: dict[str, Any]) -> str:
    """Numbers that were lost or changed would otherwise give wrong forecasts without a word."""
    text = json.dumps(content, sort_keys=True, default=_encoded)
    return hashlib.sha256(text.encode()).hexdigest()


def _encoded(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}


def _decoded(entry: dict[str, Any]) -> Any:
    if entry.keys() != {"dtype", "shape", "values"}:
        return entry
    return np.array(entry["values"], float).astype(entry["dtype"]).reshape(entry["shape"])


def read_trained(path: Path) -> Trained:
    try:
        document = json.loads(path.read_bytes(), object_hook=_decoded)
        kind, version = document.pop("format"), document.pop("version")
        if kind == FORMAT and version <= VERSION:
            if document.pop("sha256") != _digest(document):
                raise ValueError("changed since it was written")
            return Trained(**document)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its name.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        kind = None
    if kind != FORMAT:
        raise InputError(
            f"{path} is not a file that `tdmjax train` wrote, or has changed. Train it again."
        )
    raise InputError(f"{path} has version {version}, from a later tdmjax. Upgrade tdmjax.")
