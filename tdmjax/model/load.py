"""Find a model: in the library, or in a user's file."""

import os
from pathlib import Path

from tdmjax.errors import InputError
from tdmjax.model.build import MAX_CHARACTERS, parse_model
from tdmjax.model.formula import suggestion
from tdmjax.model.population import PopulationModel

_LIBRARY = Path(__file__).with_name("library")


def library_names() -> list[str]:
    """The names of the built-in models, in alphabetical order."""
    return sorted(path.stem for path in _LIBRARY.glob("*.toml"))


def load_model(model: str | os.PathLike[str] | PopulationModel) -> PopulationModel:
    """The model with this library name, in any letter case, or in this file."""
    if isinstance(model, PopulationModel):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model: a {type(model).__name__} is not a model. "
            "Give a library name, or the path of a model file."
        )
    if isinstance(model, str) and model.lower() in library_names():
        return parse_model(_read(_LIBRARY / f"{model.lower()}.toml"), model)
    return parse_model(_read(Path(model)), str(model))


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        remedy = suggestion(path.stem, library_names())
        raise InputError(f"{path} is neither a file nor a library model. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a model file.") from None
