"""The `models` command: the library, or one model in full."""

import tomllib
from collections.abc import Iterator

import pandas as pd

from tdmjax.model.load import ModelArgument, library_names, load_model
from tdmjax.model.population import PopulationModel


def models(name: ModelArgument | None = None) -> pd.DataFrame:
    """The library, a row for each model, or the model `name` in full.

    One model, from the library, a file or a control stream, comes as `section`, `key` and `value`,
    all text, with a row for each entry of its model file.
    """
    if name is None:
        return pd.DataFrame([_summary(load_model(each)) for each in library_names()])
    return pd.DataFrame(_entries(load_model(name)), columns=["section", "key", "value"])


def _summary(model: PopulationModel) -> dict[str, object]:
    return {
        "name": model.name,
        "drug": model.drug,
        "compartments": model.structure.compartments,
        "kinetics": "equations" if model.structure.equations else "closed form",
        "levels": model.drug_units.level,
        "etas": " ".join(model.etas),
        "covariates": " ".join(sorted(model.covariates)),
        "population": model.population,
        "source": model.source,
        "confirmation": model.confirmation,
    }


def _entries(model: PopulationModel) -> Iterator[tuple[str, str, str]]:
    for section, content in tomllib.loads(model.text).items():
        if isinstance(content, dict):
            yield from ((section, key, _text(value)) for key, value in content.items())
        else:
            yield "model", section, _text(content)


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
