"""From a library name or a model file to a PopulationModel."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tdmjax.errors import InputError
from tdmjax.model import population, schema
from tdmjax.model.build import build_model
from tdmjax.model.formula import suggestion

_LIBRARY = Path(__file__).with_name("library")
MAX_CHARACTERS = 200_000
STREAMS = (".mod", ".ctl", ".nmctl", ".con", ".ctr")
_OPENS_A_STREAM = re.compile(r"(?im)^[ \t]*\$PRO")


ModelArgument: TypeAlias = str | os.PathLike[str] | population.PopulationModel
"""A library name, a model file, a control stream, or a loaded model."""
ModelsArgument: TypeAlias = ModelArgument | Sequence[ModelArgument] | None


def library_names() -> list[str]:
    """The names of the built-in models, in alphabetical order."""
    return sorted(path.stem for path in _LIBRARY.glob("*.toml"))


def load_model(
    model: str | os.PathLike[str] | population.PopulationModel,
) -> population.PopulationModel:
    """The model with this library name, in any letter case, or in this file."""
    if isinstance(model, population.PopulationModel):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model: a {type(model).__name__} is not a model. "
            "Give a library name, or the path of a model file."
        )
    if isinstance(model, str) and model.lower() in library_names():
        return parse_model(_read(_LIBRARY / f"{model.lower()}.toml"), model)
    text = _read(Path(model))
    if is_stream(model) or (Path(model).suffix.lower() != ".toml" and _OPENS_A_STREAM.search(text)):
        return _from_stream(text, Path(model))
    return parse_model(text, str(model))


def is_stream(path: object) -> bool:
    """Whether this is the name of a control stream."""
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in STREAMS


def _from_stream(text: str, path: Path) -> population.PopulationModel:
    from tdmjax.model.nonmem.stream import read_stream  # Lark takes time to load

    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS:,} characters. Is it a control stream?")
    stream = read_stream(text, path)
    model = parse_model(stream.text, f"{path}, as a model file,")
    return replace(model, notices=stream.notices, stream=stream)


def _read(path: Path) -> str:
    try:
        # A stream's comments may be in any encoding, and its code is ASCII.
        errors = "replace" if is_stream(path) else "strict"
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            return file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        remedy = suggestion(path.stem, library_names())
        raise InputError(f"{path} is neither a file nor a library model. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a model file.") from None


def parse_model(text: str, source: str = "the model") -> population.PopulationModel:
    """The model that `text` describes, or an InputError that lists the problems of `source`."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source} is over {MAX_CHARACTERS:,} characters. Is it a model file?")
    return build_model(schema.read_tables(text, source), text, source)
