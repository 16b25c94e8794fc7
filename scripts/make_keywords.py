"""Write tdmjax/settings/keywords.py, from which a type checker learns each command's options."""

import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tdmjax.settings import commands, groups

PATH = Path(commands.__file__).with_name("keywords.py")
# Each command, with the options that its function names itself.
COMMANDS = {
    "Check": {"model"},
    "Fit": {"model"},
    "Train": {"model"},
    "Plot": {"model", "id"},
    "Study": {"model"},
    "Sweep": {"model"},
    "Regimen": {"model"},
    "Score": set(),
    "Demo": {"out"},
    "Simulate": {"patients"},
}
GROUPS = ("Shard", "Kalman", "Evaluation")
HEAD = '''"""Each command's keywords for a type checker, written by scripts/make_keywords.py."""

import os
from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from tdmjax.model.population import PopulationModel

File = str | os.PathLike[str]
'''


def accepted(annotation: Any) -> list[str]:
    """The types that a user may give for a field of this type."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return accepted(parts[0])
    if origin in (Union, UnionType):
        return [name for part in parts if part is not NoneType for name in accepted(part)]
    if origin is Literal:
        return [f"Literal{list(parts)}".replace("'", '"')]
    if origin is tuple:
        (item,) = accepted(parts[0])
        item = "str" if item.startswith("Literal") else item
        return (
            ["Any"]
            if item == "Any"
            else [*(["str", item] if ... in parts else ["str"]), f"Iterable[{item}]"]
        )
    names = {Path: "File", Any: "Any"}
    return [
        names.get(annotation)
        or re.sub(r"typing\.", "", str(annotation) if origin else annotation.__name__)
    ]


def keyword_types() -> dict[str, dict[str, str]]:
    """Those that several commands share, and then each command's."""

    def of(fields: dict[str, Any], own: Any = ()) -> dict[str, str]:
        kinds = {name: [*accepted(field.annotation), "None"] for name, field in fields.items()}
        return {name: " | ".join(dict.fromkeys(x)) for name, x in kinds.items() if name not in own}

    types = {}
    for command, own in COMMANDS.items():
        options = getattr(commands, f"{command}Settings").options()
        types[command] = of({name: option.field for name, option in options.items()}, own)
    shared = {"Cohort": {x: kind for x, kind in types["Check"].items() if x in types["Regimen"]}}
    shared |= {x: of(getattr(groups, f"{x}Options").model_fields) for x in GROUPS}
    return {f"{name}Keywords": fields for name, fields in (shared | types).items()}


def source() -> str:
    """Each class extends the earlier ones that it can, the largest first."""
    written: dict[str, dict[str, str]] = {}
    classes = []
    for name, types in keyword_types().items():
        bases, left = [], dict(types)
        for base, fields in sorted(written.items(), key=lambda one: -len(one[1])):
            if fields.items() <= left.items():
                bases.append(base)
                left = {key: kind for key, kind in left.items() if key not in fields}
        heading = f"class {name}({', '.join(bases or ['TypedDict'])}, total=False):"
        lines = [f"    {key}: {kind}" for key, kind in left.items()]
        classes.append("\n".join([heading, *(lines or ["    pass"])]))
        written[name] = types
    return "\n\n".join([HEAD, *(f"{text}\n" for text in classes)]).replace("Any | None", "Any")


if __name__ == "__main__":
    PATH.write_text(source(), "utf-8")
