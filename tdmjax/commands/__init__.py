"""The public functions, one for each command."""

import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

from tdmjax.settings.base import Option, Settings

Command = TypeVar("Command", bound=Callable[..., Any])

_PROGRESS = (
    "Called with a stage's name, the shards done in it, and how many there are. By default, long "
    "work shows its progress in the terminal, the notebook or standard error. False hides it."
)


def with_keywords(kind: type[Settings]) -> Callable[[Command], Command]:
    """Spell out a function's `**options` in its signature and its help, from their definitions."""

    def decorate(command: Any) -> Any:
        signature, options = inspect.signature(command), kind.options()
        *own, rest = signature.parameters.values()
        types = get_args(rest.annotation)[0].__annotations__
        keywords = [
            rest.replace(
                name=name,
                kind=rest.KEYWORD_ONLY,
                default=x.default,
                annotation=types.get(name, Any),
            )
            for name, x in options.items()
            if name not in signature.parameters
        ]
        command.__signature__ = signature.replace(parameters=[*own, *keywords])
        texts = {name: _help(option) for name, option in options.items()}
        texts |= {"progress": _PROGRESS} if "progress" in signature.parameters else {}
        listed = (
            f"{name}\n{textwrap.indent(textwrap.fill(x, 90), '    ')}" for name, x in texts.items()
        )
        command.__doc__ = "\n".join(
            [inspect.getdoc(command) or "", "", "Options", "-------", *listed]
        )
        return command

    return decorate


def _help(option: Option) -> str:
    return f"{option.field.description}{option.default_in_words()}"


def reporter(wanted: bool) -> Callable[[Any, Path], None] | None:
    """Only a run that writes a report waits for matplotlib to load."""

    def write(result: Any, folder: Path) -> None:
        from tdmjax.report.page import write_report

        write_report(result, folder)

    return write if wanted else None
