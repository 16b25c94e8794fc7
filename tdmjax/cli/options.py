"""Command-line options made from the fields of a settings class, so that the two cannot differ."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

# Help lists options under the heading of the class that declares them, in this order.
_PANELS = {
    "ReadOptions": "Reading the cohort",
    "FitOptions": "Fitting and forecasting",
    "CaseOptions": "Fitting and forecasting",
    "EvaluationOptions": "Scoring",
    "KalmanOptions": "Kalman filter",
    "ShardOptions": "Large runs",
}


def with_options(kind: type[BaseModel]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn a command's `**settings` into one option for each field. Those not given are None."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        names = [name for name, field in kind.model_fields.items() if not field.exclude]
        order = [None, *_PANELS.values()]
        names.sort(key=lambda name: (order.index(_panel(kind, name)), name != "model"))
        parameters = [*own, *(_parameter(kind, name) for name in names)]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _panel(kind: type[BaseModel], name: str) -> str | None:
    declaring = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
    return _PANELS.get(declaring.__name__)


def _parameter(kind: type[BaseModel], name: str) -> inspect.Parameter:
    """Values stay text: the settings class parses them, and words every complaint alike."""
    field, flag = kind.model_fields[name], "--" + name.replace("_", "-")
    repeats = get_origin(field.annotation) is tuple and ... in get_args(field.annotation)
    is_switch = field.annotation is bool
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if is_switch and field.default else flag,
        help=(field.description or "") + _default(field),
        metavar=None if is_switch else _placeholder(field, repeats),
        show_default=False,
        rich_help_panel=_panel(kind, name),
    )
    given: Any = bool if is_switch else list[str] if repeats else str
    annotation = Annotated[given | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _placeholder(field: FieldInfo, repeats: bool) -> str:
    kinds = get_args(field.annotation) or (field.annotation,)
    kinds = tuple(get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in kinds)
    if get_origin(field.annotation) is Literal:
        return "WORD"
    if repeats or get_origin(field.annotation) is tuple:
        return "A,B"
    return "PATH" if Path in kinds else "N" if {int, float} & set(kinds) else "TEXT"


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, ()) or field.annotation is bool:
        return ""
    values = field.default if isinstance(field.default, tuple) else (field.default,)
    if get_origin(field.annotation) is Literal:
        others = [word for word in get_args(field.annotation) if word != field.default]
        return f" Default: {field.default}; or {', '.join(others)}."
    return f" Default: {', '.join(map(str, values))}."
