"""Training the learned methods, and the JSON file that keeps them, from which no code can run."""

import hashlib
import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tdmjax.cohort.cohort import courses_at
from tdmjax.engine.backend import call
from tdmjax.engine.cases import Cases, forecast_cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.packing import FOLDS, Packer
from tdmjax.engine.run import run_method
from tdmjax.errors import InputError
from tdmjax.methods.base import Learned, Learner, Training
from tdmjax.model.load import library_names, load_model
from tdmjax.model.population import PopulationModel
from tdmjax.model.schema import PROSE
from tdmjax.pk.numeric_model import numeric_model
from tdmjax.runner.manifest import without_partitions
from tdmjax.variants import VariantResult
from tdmjax.vocabulary import Status

FORMAT, VERSION = "tdmjax trained methods", 2
# Where patients have more cases than this on average, fewer patients are taken, but at least 50.
_MOST_CASES_EACH, _FEWEST_PATIENTS = 4, 50


def train_learner(
    learner: Learner, sample: Cases, model: PopulationModel, device: Any, cross_fit: bool
) -> Learned:
    """With `cross_fit`, fit i leaves out fold i, whose patients it will forecast."""
    keys, copies = sample.cohort.courses["patient_key"].to_numpy(), learner.copies
    patient = np.unique(keys, return_inverse=True)[1]
    cases_so_far = np.cumsum(np.bincount(patient[sample.course], minlength=len(keys)))
    within = np.count_nonzero(cases_so_far <= _MOST_CASES_EACH * learner.most_patients)
    kept = np.flatnonzero(patient < np.clip(within, _FEWEST_PATIENTS, learner.most_patients))
    cases = forecast_cases(courses_at(sample.cohort, np.tile(kept, copies)), sample.options)
    packer = Packer(build_histories(cases, model), device, learner.covariates, copies)
    own, levels = slice(len(cases) // copies), cases.levels
    # A method takes the settings that its `fold` points to, so each copy tries its own.
    fold, packer.fold = packer.fold[own], (cases.course // len(kept)).astype(np.int32)

    def forecast(method: Any, schemes: Sequence[str], only: Any = True) -> list[VariantResult]:
        return run_method(packer, method, schemes, only)

    training = Training(
        numeric_model(model),
        *(cases.first[own], cases.cut[own], cases.end[own], patient[kept][cases.course[own]], fold),
        applies=packer.histories.terms.status[own] == Status.OK,
        value=np.where(cases.is_fittable & cases.is_of_output, levels.value, np.nan),
        cens=levels.cens,
        scheme=levels.scheme,
        forecast=forecast,
        run=lambda function, *arguments: call(function, device, *arguments),
    )
    folds = ~np.eye(FOLDS, dtype=bool) if cross_fit else np.ones((1, FOLDS), bool)
    return learner.train(training, folds)


@dataclass(frozen=True)
class Trained:
    """`methods[model][method]` was learned from the `inputs` under the `settings`.

    Attributes
    ----------
    models : the text of each model. A file of format 1 has none but the library's.
    version : the format in which it was read.
    """

    methods: dict[str, dict[str, Learned]]
    etas: dict[str, list[str]]
    settings: dict[str, Any]
    inputs: dict[str, str]
    notices: list[str]
    models: dict[str, str]
    version: int = VERSION

    @property
    def covariates(self) -> set[str]:
        """Those that the learned numbers are about, each named after a colon in their key."""
        keys = (key for model in self.methods.values() for one in model.values() for key in one)
        return {key.partition(":")[2] for key in keys if ":" in key}

    def to_json(self) -> str:
        content = {name: value for name, value in vars(self).items() if name != "version"}
        heading = {"format": FORMAT, "version": VERSION, "sha256": _digest(content)}
        return json.dumps(heading | content, indent=1, default=_encoded)

    def of(self, model: PopulationModel, source: Path | None) -> dict[str, Learned]:
        """What was learned under this model, whatever it was called then."""
        for name in sorted(self.methods, key=lambda name: name != model.name):
            if self._was_trained_for(name, model):
                return self.methods[name]
        found = (
            f"another {model.name}, whose formulas or numbers differ from this model's"
            if model.name in self.methods
            else f"{', '.join(self.methods)}, not for this model {model.name}"
        )
        raise InputError(f"{source} was trained for {found}. Train it again with `tdmjax train`.")

    def _was_trained_for(self, name: str, model: PopulationModel) -> bool:
        if self.etas[name] != list(model.etas):
            return False
        if name in self.models:
            return _definition(self.models[name]) == _definition(model.text)
        return name == model.name


def _definition(text: str) -> dict[str, Any]:
    """A model's text without its layout, comments and description."""
    return {key: value for key, value in tomllib.loads(text).items() if key not in PROSE}


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Format 1 named its models, so only the text of one from the library is known."""
    library = [load_model(name) for name in document["etas"] if name in library_names()]
    models = {x.name: x.text for x in library if list(x.etas) == document["etas"][x.name]}
    return document | {"models": models, "inputs": without_partitions(document["inputs"])}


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
            return Trained(
                **(_from_format_1(document) if version == 1 else document), version=version
            )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its name.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        kind = None
    if kind != FORMAT:
        raise InputError(
            f"{path} is not a file that `tdmjax train` wrote, or has changed. Train it again."
        )
    raise InputError(f"{path} has version {version}, from a later tdmjax. Upgrade tdmjax.")
