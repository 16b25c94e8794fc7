"""A graph written out as the formulas of a model file."""

import json
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tdmjax.model.formula import FUNCTIONS_OF_MANY, FUNCTIONS_OF_ONE
from tdmjax.model.graph import Graph

_ATOM = 9
# Each operator's form, and how tightly it binds.
_OPERATORS = {
    "where": ("{1} if {0} else {2}", 0),
    "logical_or": ("{} or {}", 1),
    "logical_and": ("{} and {}", 2),
    "logical_not": ("not {}", 3),
    **{"less": ("{} < {}", 4), "less_equal": ("{} <= {}", 4), "equal": ("{} == {}", 4)},
    **{"greater": ("{} > {}", 4), "greater_equal": ("{} >= {}", 4), "not_equal": ("{} != {}", 4)},
    **{"add": ("{} + {}", 5), "subtract": ("{} - {}", 5)},
    **{"multiply": ("{} * {}", 6), "divide": ("{} / {}", 6)},
    "negative": ("-{}", 7),
    "power": ("{}**{}", 8),
}
_FUNCTIONS = {operation: name for name, operation in (FUNCTIONS_OF_ONE | FUNCTIONS_OF_MANY).items()}
_LONGEST = 120


class _Text(NamedTuple):
    text: str
    binding: int = _ATOM


class Writer:
    """Makes a line of each node that has a name, is used twice, or has grown long.

    Attributes
    ----------
    lines : the `[parameters]`, in an order in which each can be evaluated.
    states : the name of each compartment, by its number.
    """

    def __init__(self, graph: Graph, compartments: list[str]) -> None:
        self._graph, self._texts = graph, dict[int, _Text]()
        self._taken = {*keyword.kwlist, "concentration", "prediction", "outputs"}
        self.states = {i: self.free_name(x or f"a{i}") for i, x in enumerate(compartments, 1)}
        self.lines: dict[str, str] = {}

    def free_name(self, wanted: str) -> str:
        stem = "_".join(re.findall(r"[a-z0-9]+", wanted.lower()))
        stem = stem if stem[:1].isalpha() and not stem.startswith("eta_") else f"x{stem}"
        names = (stem if n == 1 else f"{stem}_{n}" for n in range(1, len(self._taken) + 2))
        self._taken.add(name := next(x for x in names if x not in self._taken))
        return name

    def write(
        self,
        results: Iterable[int],
        lines: Mapping[str, int],
        hints: Mapping[int, str],
        carried: Mapping[str, str],
    ) -> None:
        """`lines` must have these names, and other nodes take the `hints`.

        `carried` gives the line that each `previous` reads.
        """
        graph, results = self._graph, list(results)
        needed = graph.needed([*results, *lines.values()])
        uses = Counter([*results, *(x for node in needed for x in graph[node].operands)])
        for node in needed:
            self._texts[node] = own = self._formula(node, carried)
            names = [name for name, line in lines.items() if line == node]
            is_worth_a_line = node in hints or uses[node] > 1 or len(own.text) > _LONGEST
            is_named_theta = graph[node].operation == "theta" and node in hints
            if not names and ((graph[node].operands and is_worth_a_line) or is_named_theta):
                names = [self.free_name(hints.get(node, "x"))]
            self.lines |= dict.fromkeys(names, own.text)
            is_volume = names == ["V"] and graph.constant(node) is None
            if names and (graph[node].operands or is_volume or is_named_theta):
                self.lines |= dict.fromkeys(names[1:], names[0])
                self._texts[node] = _Text(names[0])

    def formula(self, node: int) -> str:
        return self._texts[node].text

    def _formula(self, node: int, carried: Mapping[str, str]) -> _Text:
        operation, operands, key = self._graph[node]
        parts = [self._texts[x] for x in operands]
        if operation in _FUNCTIONS:
            return _Text(f"{_FUNCTIONS[operation]}({', '.join(x.text for x in parts)})")
        if operation in _OPERATORS:
            form, binding = _OPERATORS[operation]
            # Only a sum or a product may go without brackets around a like one, on its left.
            least = [binding + (place > 0 or binding not in (5, 6)) for place in range(len(parts))]
            texts = (
                x.text if x.binding >= y else f"({x.text})"
                for x, y in zip(parts, least, strict=True)
            )
            return _Text(form.format(*texts), binding)
        match operation:
            case "number":
                return _Text(repr(key + 0.0).removesuffix(".0"), _ATOM if key >= 0 else 7)
            case "theta" if key.startswith("OMEGA"):
                return _Text("covariance(eta_{}, eta_{})".format(*key.split("_")[1:]))
            case "previous":
                return _Text(f"previous({carried[key]})")
        return _Text(
            {"eta": f"eta_{key}", "state": self.states.get(key), "time": "COHORT_TIME"}.get(
                operation
            )
            or key
        )


def as_toml(tables: Mapping[str, Any]) -> str:
    """Plain keys first, and then each table that is not empty."""
    plain = {key: value for key, value in tables.items() if not isinstance(value, dict)}
    parts = [_entries(plain)]
    parts += [
        f"[{key}]\n{_entries(x)}"
        for key, x in tables.items()
        if key not in plain and (x or key in ("parameters", "variances"))
    ]
    return "\n".join(parts)


def _entries(table: Mapping[str, Any]) -> str:
    return "".join(f"{_entry(*pair)}\n" for pair in table.items())


def _entry(key: str, value: Any) -> str:
    key = key if re.fullmatch(r"[A-Za-z0-9_]+", key) else json.dumps(key, ensure_ascii=False)
    if isinstance(value, dict):
        return f"{key} = {{ {', '.join(_entry(*pair) for pair in value.items())} }}".replace(
            "{  }", "{}"
        )
    return (
        f"{key} = {json.dumps(value, ensure_ascii=False, default=str).replace('Infinity', 'inf')}"
    )
