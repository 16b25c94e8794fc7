"""The record of a run: enough to repeat it, with nothing that identifies a patient."""

import hashlib
import json
import platform
import re
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import Any, NotRequired, TypedDict

import pandas as pd

from tdmjax.cohort.occasions import Criterion, parse_criteria
from tdmjax.display import USUAL, Display
from tdmjax.engine.cases import timed_for
from tdmjax.model.population import PopulationModel
from tdmjax.settings.base import Settings
from tdmjax.settings.groups import CaseOptions, ReadOptions
from tdmjax.tables.account import CohortRecord
from tdmjax.units import STANDARD_COVARIATES

FORMAT_VERSION = 1

_PACKAGES = ("tdmjax", "jax", "optax", "numpy", "pandas", "pyarrow")
# A run may be resumed with other values of these, since they change no number.
_INCIDENTAL = ("out", "overwrite", "report", "workers", "scheduler", "device", "shard_rows")
WITHHELD = "(withheld)"

_SECTIONS = ("doses", "levels", "covariates", "patients", "join")
_BY_COLUMN = ("keep", "drop", "values")
# The keys of a mapping that name columns, units and conventions. Any other text may quote a cell.
_DESCRIPTIVE = (
    *("columns", "header", "ignore", "text", "units", "decimal", "date_order", "time_zone"),
    *("routes", "given", "not_given", "stopped"),
)
_NEVER_IDENTIFY = {
    *(*STANDARD_COVARIATES, "SEX", "FEMALE", "HD"),
    *("DOSES", "LEVELS", "OCCASIONS", "FIRST_LEVELS"),
}
_FEWEST_PATIENTS = 5
"""A value that this many patients share is a category, and not an identifier."""


class Conclusions(TypedDict, total=False):
    """What a manifest gains once the work is done. docs/results.md defines each key."""

    notices: list[str]
    counts: dict[str, Any]
    learned: dict[str, dict[str, dict[str, Any]]]
    on_all_levels: list[str]
    sampled_patients: dict[str, int]


class Manifest(Conclusions):
    """The content of manifest.json."""

    format_version: int
    command: str
    versions: dict[str, str]
    settings: dict[str, Any]
    inputs: dict[str, str]
    models: dict[str, str]
    display: NotRequired[dict[str, Any]]
    conventions: NotRequired[dict[str, dict[str, Any]]]
    own_code: NotRequired[str]
    device: NotRequired[str]
    cohort: NotRequired[CohortRecord]
    files: NotRequired[list[str]]
    seconds: NotRequired[dict[str, float]]


def begin_manifest(
    command: str,
    settings: Settings,
    inputs: Mapping[str, str],
    models: Sequence[PopulationModel] = (),
    display: Display = USUAL,
) -> Manifest:
    """`display` is that of the first model, if there is one."""
    display = Display.of(models[0]) if models else display
    given = settings.keywords()
    plain = {name: _plain(x) for name, x in given.items() if name not in ("out", "scheduler")}
    if models:
        plain["model"] = [model.name for model in models]
    if "accuracy_absolute" in plain and plain["accuracy_absolute"] is None:
        plain["accuracy_absolute"] = display.margin
    if isinstance(plain.get("mapping"), dict):
        plain["mapping"] = without_values(plain["mapping"])
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "command": command,
        "versions": {name: version(name) for name in _PACKAGES}
        | {"python": platform.python_version()},
        "settings": plain,
        "inputs": without_partitions(inputs),
        "models": {model.name: model.text for model in models},
        "display": asdict(display),
        "notices": [],
    }
    if cases := getattr(settings, "cases", None):
        manifest["conventions"] = {model.name: _conventions(model, cases) for model in models}
    # Nothing shows whether a user's code has changed, so no two runs with it count as the same.
    if given.get("optimizer") is not None or any(map(callable, given.get("methods", ()))):
        manifest["own_code"] = uuid.uuid4().hex
    return manifest


def _conventions(model: PopulationModel, cases: CaseOptions) -> dict[str, Any]:
    """What may differ between the models of one run."""
    return {
        "nonmem": model.follows_nonmem,
        "interaction": model.interaction,
        "covariate_timing": timed_for([model], cases).covariate_timing,
    }


def _plain(value: Any) -> Any:
    """A setting as JSON. A file keeps only its name, since a path can say who ran the study."""
    if hasattr(value, "update") and hasattr(value, "init"):
        return "an Optax optimiser"
    if callable(value):
        return getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return value.name if isinstance(value, Path) else str(value)


def identity_of(
    manifest: Mapping[str, Any], reading: ReadOptions, shard_rows: int
) -> dict[str, Any]:
    """What must be the same for a run to be resumed, the values that a manifest withholds too."""
    kept = {name: value for name, value in manifest["settings"].items() if name not in _INCIDENTAL}
    kept |= {name: _digest(getattr(reading, name)) for name in ("mapping", "include")}
    kept |= {name: manifest[name] for name in ("command", "inputs", "models", "versions")}
    own = {"your own method or optimiser": manifest["own_code"]} if "own_code" in manifest else {}
    return kept | {"shard_rows": shard_rows} | own


def _digest(setting: Any) -> str:
    """Kept out of the manifest, since a short identifier can be found again from its hash."""
    return hashlib.sha256(json.dumps(_plain(setting), sort_keys=True).encode()).hexdigest()


def nested(counts: Mapping[str, int]) -> dict[str, Any]:
    """Counts keyed "group/name", grouped."""
    grouped: dict[str, Any] = {}
    for key, count in counts.items():
        group, _, name = key.partition("/")
        grouped[group] = grouped.get(group, {}) | {name: count} if name else count
    return grouped


def without_values(mapping: Any) -> Any:
    """A mapping that was given inline, without the values of any cells that it quotes."""
    if isinstance(mapping, list):
        return [without_values(table) for table in mapping]
    if not isinstance(mapping, dict):
        return WITHHELD
    return {key: _mapping_entry(key, value) for key, value in mapping.items()}


def _mapping_entry(key: str, value: Any) -> Any:
    if value is None or key in _DESCRIPTIVE:
        return value
    if key in _SECTIONS:
        return without_values(value)
    if key in _BY_COLUMN and isinstance(value, dict):
        return dict.fromkeys(value, WITHHELD)
    if key == "file":
        return PureWindowsPath(value).name  # it takes either kind of slash
    return value if isinstance(value, int | float) and key != "missing" else WITHHELD


def without_partitions(hashes: Mapping[str, str]) -> dict[str, str]:
    """One hash for each folder of Parquet files, whose parts may be named after patients."""
    by_input: dict[str, dict[str, str]] = defaultdict(dict)
    for name, digest in hashes.items():
        whole, _, part = name.partition("/")
        by_input[whole][part] = digest
    return {name: parts.get("") or _hash_of(parts) for name, parts in by_input.items()}


def _hash_of(parts: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def without_named_patients(manifest: Manifest, courses: pd.DataFrame) -> Manifest:
    """The manifest without any criterion's value, file's name or cell that points to a patient.

    `courses` are those of the cohort, or of a sample of it.
    """
    settings, cohort = manifest["settings"], manifest["cohort"]
    criteria = _withheld_criteria(settings["include"], cohort)
    steps = {f"fails {parse_criteria((text,))[0]}": f"fails {x}" for text, x in criteria.items()}
    files = withheld_file_names(manifest["inputs"], courses)
    cohort = cohort | {
        "left_out": {steps.get(step, step): n for step, n in cohort["left_out"].items()},
        "notes": [re.sub(r'"[^"]*"', _unless_date_or_code, note) for note in cohort["notes"]],
    }
    return manifest | {
        "settings": settings | {"include": [criteria.get(x, x) for x in settings["include"]]},
        "inputs": {files.get(name, name): digest for name, digest in manifest["inputs"].items()},
        "cohort": _renamed(cohort, files),
    }


def _unless_date_or_code(quoted: re.Match[str]) -> str:
    """A note may quote a cell as an example, such as a date of birth that it cannot read."""
    return WITHHELD if sum(map(str.isdigit, quoted[0])) >= 4 else quoted[0]


def _withheld_criteria(texts: Sequence[str], cohort: Mapping[str, Any]) -> dict[str, str]:
    """Each is numbered, so that the steps of the flow stay apart."""
    parsed = {text: parse_criteria((text,))[0] for text in texts}
    named = [text for text, criterion in parsed.items() if _may_identify(criterion, cohort)]
    return {x: str(parsed[x]._replace(value=f"(withheld {i})")) for i, x in enumerate(named, 1)}


def _may_identify(criterion: Criterion, cohort: Mapping[str, Any]) -> bool:
    if criterion.name in _NEVER_IDENTIFY or criterion.comparison[0] in "<>":
        return False
    failing = cohort["left_out"].get(f"fails {criterion}", {})
    sharing = failing if criterion.comparison == "!=" else cohort["used"]
    return sharing.get("patients", 0) < _FEWEST_PATIENTS


def withheld_file_names(inputs: Mapping[str, str], courses: pd.DataFrame) -> dict[str, str]:
    """New names for the files of a few patients that are named after one of them."""
    if courses["patient"].nunique() >= _FEWEST_PATIENTS:
        return {}
    # Any name may hold one or two characters by chance.
    ids = {name.lower() for name in (*courses["id"], *courses["patient"]) if len(name) > 2}
    named = [name for name in inputs if any(id in Path(name).stem.lower() for id in ids)]
    return {name: f"(withheld {i}){Path(name).suffix}" for i, name in enumerate(named, 1)}


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_renamed(key, names): _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    if isinstance(value, str):
        for old, new in names.items():
            value = value.replace(old, new)
    return value
