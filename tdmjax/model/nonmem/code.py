"""A stream's code run once, on nodes of a graph in place of numbers.

Both sides of an IF are run, and an assignment there becomes a choice between the new value and the
old. A variable that has no value yet has the one that the record before left, as in NONMEM.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lark import Token, Tree
from lark.visitors import Transformer_NonRecursive

from tdmjax.errors import InputError
from tdmjax.model.graph import Graph
from tdmjax.model.nonmem.abbreviations import Abbreviations
from tdmjax.model.nonmem.data_rules import RELATIONS
from tdmjax.model.nonmem.estimates import Estimates, matrix_of
from tdmjax.model.nonmem.records import (
    MAX_NESTING,
    Line,
    Record,
    as_float,
    parse_statement,
    statements,
)

RANDOM = ("eta", "epsilon", "state", "time")
"""The inputs that differ between two evaluations of one record."""

_RECORD_ITEMS = {"TIME": "RECORD_TIME"} | {
    name: name for name in ("AMT", "RATE", "II", "SS", "ADDL", "EVID", "MDV", "CMT", "DVID")
}
# Their values while NONMEM evaluates its objective.
_FLAGS = {"ICALL": 2, "COMACT": 0, "NPDE_MODE": 0, "IREP": 1, "NPROB": 1, "IPROB": 1}
_FUNCTIONS = {
    **{name: name.lower() for name in ("EXP", "LOG", "LOG10", "SQRT", "ABS", "SIN", "COS", "TANH")},
    **{"INT": "trunc", "PHI": "ndtr", "GAMLN": "gammaln", "ALOG": "log"},
}
_SMALLEST = 2.8e-103
# Each protected function, with the function that it guards and the bound on its argument.
_PROTECTED = {
    "PLOG": ("log", "maximum", _SMALLEST),
    "PLOG10": ("log10", "maximum", _SMALLEST),
    "PSQRT": ("sqrt", "maximum", 0),
    "PEXP": ("exp", "minimum", 100),
    "PNP": ("positive", "maximum", _SMALLEST),
    "PNG": ("positive", "maximum", 0),
    "PHE": ("positive", "minimum", 100),
}
_ARRAYS = {"A_0": "A_0", "A_INITIAL": "A_0", "DADT": "DADT", "COM": "COM"}
_UNSUPPORTED = re.compile(
    r"MTIME|MTDIFF|[TX]SCALE|I_SS|A_U\w*|YLO|YUP|CTLO|CTUP|CORRL2|SKIP_|AP_\d+_\d+"
)
# Lines that only raise the solver's limit of steps, or say when NONMEM may skip a call.
_IDLE = re.compile(
    r'"\s*(FIRST|MAIN|LAST|COMMON\s*/PRCOMG/.*|INTEGER\s+(IDUM|IMAX).*|(IMAX|MXSTE?P\w*)\s*=\s*\d+'
    r"|USE\s+PRDATA\s*,\s*ONLY\s*:\s*(MXSTE?P|IMAX)[\w=> ]*|!.*|)"
    r"|\(\s*(EVERY|NON\W?EVENT|ADDITIONAL|LAGGED)[A-Z ]*\)|CALLFL\s*=\s*-[12]|COMRES\s*=\s*-1"
    r"|INCLUDE\s+\S*NONMEM_RESERVED_GENERAL"
)
_ONLY_OBSERVATIONS = re.compile(
    r"\(\s*(ONLY\s+OBS\w*|OBS\w*(\s+EVENTS?)?(\s+ONLY)?)\s*\)|CALLFL\s*=\s*0"
)


class _Block(NamedTuple):
    """An IF that is open: the variables `before` it, and each arm's test with those that it leaves.

    An ELSE has the test None. The last arm's variables are still being set.
    """

    opened: Line
    before: dict[str, int]
    arms: list[tuple[int | None, dict[str, int]]]


class Code(Transformer_NonRecursive):
    """The variables of a stream, as its records are run in order.

    Attributes
    ----------
    variables : the latest value of each. An element of an array is named as in `DADT(1)`.
    assigned : every assignment, in order.
    lines : where each variable was last assigned.
    notices : what a user should know of this reading.
    """

    def __init__(
        self,
        items: Mapping[str, str],
        estimates: Estimates,
        compartments: Sequence[str],
        abbreviations: Abbreviations,
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.variables: dict[str, int] = {}
        self.assigned: list[tuple[str, int]] = []
        self.lines: dict[str, Line] = {}
        self.notices: list[str] = []
        self._items, self._abbreviations, self._labels = (
            items,
            abbreviations,
            dict(estimates.labels),
        )
        self._labels |= {("A", name): number for number, name in enumerate(compartments, 1)}
        etas, epsilons = len(matrix_of(estimates.omega)), len(matrix_of(estimates.sigma))
        self._sizes = {
            "THETA": len(estimates.thetas),
            "ETA": etas,
            "EPS": epsilons,
            "A": len(compartments),
        }
        self._line, self._blocks = Line("PK", 0, ""), list[_Block]()
        self._first_read: dict[str, Line] = {}

    def run(self, record: Record | None) -> None:
        for written in statements(record) if record else ():
            self._line = line = self._abbreviations.expanded(written)
            only_observed = line.record == "ERROR" and _ONLY_OBSERVATIONS.fullmatch(line.text)
            if _IDLE.fullmatch(line.text) or only_observed:
                continue
            tree = None if line.text.startswith("CALLFL") else parse_statement(line)
            if tree is None and self._is_reached():
                kind = "verbatim Fortran" if line.text.startswith('"') else "this statement"
                raise line.error(
                    f"{line.quoted}: {kind} is not supported. Code may have assignments and IF."
                )
            try:
                if tree is not None:
                    self._statement(str(tree.data), tree.children)
            except InputError as error:
                raise line.error(str(error)) from None
        if self._blocks:
            raise self._blocks[-1].opened.error("this IF has no ENDIF. Add one.")

    def _is_reached(self) -> bool:
        """False in an arm that never runs, such as one for simulation alone."""
        for block in self._blocks:
            *earlier, own = (1 if x is None else self.graph.constant(x) for x, _ in block.arms)
            if own == 0 or any(earlier):
                return False
        return True

    def _statement(self, kind: str, parts: list[Any]) -> None:
        if kind in ("if_line", "if_then"):
            if len(self._blocks) >= MAX_NESTING:
                raise InputError(f"IF blocks are over {MAX_NESTING} deep. Simplify them.")
            self._blocks.append(_Block(self._line, self.variables, []))
        elif kind != "statement":
            is_open = self._blocks and (
                self._blocks[-1].arms[-1][0] is not None or kind == "end_if"
            )
            if not is_open:
                raise InputError("no IF ... THEN is open here. Correct the block.")
        if kind not in ("statement", "end_if"):
            self.variables = dict(self._blocks[-1].before)
            test = None if kind == "otherwise" else self._value(parts[0])
            self._blocks[-1].arms.append((test, self.variables))
        if kind in ("statement", "if_line") and self._is_reached():
            self._simple(parts[-1])
        if kind in ("if_line", "end_if"):
            self._close(self._blocks.pop())

    def _close(self, block: _Block) -> None:
        self.variables = before = block.before
        changed = (x for _, own in block.arms for x, node in own.items() if node != before.get(x))
        for name in list(dict.fromkeys(changed)):
            unset = self._data(name) if name in self._items else self.graph.add("unset", key=name)
            value = old = before.get(name, unset)
            for test, own in reversed(block.arms):
                new = own.get(name, old)
                value = new if test is None else self.graph.make("where", test, new, value)
            self._assign(name, value)

    def _assign(self, name: str, value: int) -> None:
        self.variables[name] = value
        self.assigned.append((name, value))

    def _simple(self, tree: Any) -> None:
        if tree.data == "exit":
            self.notices.append(f"the EXIT on line {self._line.number} does not limit a fit here.")
            return
        name, index, formula = tree.children
        if _UNSUPPORTED.fullmatch(name) or (index is not None and name not in _ARRAYS):
            raise InputError(f"setting {name} is not supported. Write the model without it.")
        if index is not None:
            label = self._labels.get(("A", index), index if index.type == "NUMBER" else None)
            number = self._on_name(index) if label is None else self._on_number(label)
            name = f"{_ARRAYS[name]}({self._index('A' if name != 'COM' else name, number)})"
        name = self._items.get(name, str(name))
        self._assign(name, self._value(formula))
        self.lines[name] = self._line

    def _value(self, tree: Any) -> int:
        for call in tree.find_data("call"):
            array = {"ERR": "EPS", "DADT": "A", "A_0": "A"}.get(call.children[0], call.children[0])
            if (label := call.children[1]).data == "name" and (
                number := self._labels.get((array, label.children[0]))
            ):
                call.children[1] = Tree("number", [str(number)])
        return self.transform(tree)

    def _call_userfunc(self, tree: Tree, new_children: Any = None) -> int:
        """Lark would wrap an InputError in one of its own."""
        handler: Callable[..., int] | None = getattr(self, f"_on_{tree.data}", None)
        return handler(*new_children) if handler else self.graph.make(str(tree.data), *new_children)

    def _on_number(self, text: str | int) -> int:
        return self.graph.number(as_float(str(text)))

    def _on_relation(self, left: int, relation: Token, right: int) -> int:
        graph, operation = self.graph, RELATIONS[relation]
        if (
            left == self._newind()
            and graph.constant(right) == 0
            and operation in ("equal", "not_equal")
        ):
            right = graph.number(1)  # each course is read as if it were the file's first
        return graph.make(operation, left, right)

    def _newind(self) -> int:
        graph = self.graph
        return graph.make("subtract", graph.number(2), graph.add("record", key="NEW_COURSE"))

    def _on_name(self, written: str) -> int:
        graph, name = self.graph, self._items.get(written, str(written))
        if name in self.variables:
            return self.variables[name]
        if name in self._items or name in ("EVID", "MDV"):
            return self._data(name)
        if name in _FLAGS:
            return graph.number(_FLAGS[name])
        if name == "NEWIND":
            return self._newind()
        if name == "A_0FLG":
            resets = graph.make("greater", self._data("EVID"), graph.number(2))
            return graph.make("logical_or", graph.add("record", key="NEW_COURSE"), resets)
        if name == "T" and self._line.record != "PK":
            return graph.add("time")
        self._first_read.setdefault(name, self._line)
        return graph.add("previous", key=name)

    def _data(self, name: str) -> int:
        if name in _RECORD_ITEMS:
            return self.graph.add("record", key=_RECORD_ITEMS[name])
        self._first_read.setdefault(name, self._line)
        return self.graph.add("covariate", key=name)

    def _on_call(self, written: str, *arguments: int) -> int:
        graph, name, first, count = self.graph, str(written), arguments[0], len(arguments)
        name = (
            name[1:]
            if name[0] == "D" and name[1:] in (*_FUNCTIONS, "MOD", "MIN1", "MAX1")
            else name
        )
        if self._abbreviations.protects and name != "EXP" and f"P{name}" in _PROTECTED:
            name = f"P{name}"
        if name in _FUNCTIONS and count == 1:
            return graph.make(_FUNCTIONS[name], first)
        if name in _PROTECTED and count == 1:
            function, bound, limit = _PROTECTED[name]
            return graph.make(function, graph.make(bound, first, graph.number(limit)))
        match name, count:
            case "MIN" | "MAX" | "MIN1" | "MAX1", _ if count > 1:
                return graph.fold("minimum" if name[:3] == "MIN" else "maximum", arguments)
            case "MOD", 2:
                whole = graph.make("trunc", graph.make("divide", *arguments))
                return graph.make("subtract", first, graph.make("multiply", whole, arguments[1]))
            case "TAN", 1:
                return graph.make("divide", graph.make("sin", first), graph.make("cos", first))
            case "PZR" | "PDZ", 1:
                safe = graph.make(
                    "where",
                    graph.make("equal", first, graph.number(0)),
                    graph.number(_SMALLEST),
                    first,
                )
                return safe if name == "PZR" else graph.make("divide", graph.number(1), safe)
            case "THETA", 1:
                return graph.add("theta", key=f"THETA{self._index(name, first)}")
            case "ETA" | "EPS" | "ERR", 1:
                kind = "ETA" if name == "ETA" else "EPS"
                return graph.add(
                    "eta" if kind == "ETA" else "epsilon", key=self._index(kind, first)
                )
            case "OMEGA" | "SIGMA", 1 | 2:
                rows = [
                    self._index("ETA" if name == "OMEGA" else "EPS", x)
                    for x in (first, arguments[-1])
                ]
                return graph.add("theta", key=f"{name}_{max(rows)}_{min(rows)}")
            case "A", 1 if (
                self._line.record != "PK" and graph.constant(first) != self._sizes["A"] + 1
            ):
                return graph.add("state", key=self._index(name, first))
            case "DADT" | "A_0" | "COM", 1:
                return self._on_name(
                    f"{name}({self._index('A' if name != 'COM' else name, first)})"
                )
        return self._on_name(f"{name[:20]}(...)")

    def _index(self, array: str, node: int) -> int:
        number, size = self.graph.constant(node), self._sizes.get(array, 99)
        if number is None or not (number.is_integer() and 1 <= number <= size):
            remedy = (
                f"Give a number from 1 to {size}." if size else "Give it a value in its record."
            )
            raise InputError(f"there is no such element of {array}. {remedy}")
        return int(number)

    def with_input(self, node: int, value: int) -> None:
        """Put `value` in the place of an input, in every variable."""
        self._replace({node: value}, [])

    def _replace(self, replacements: Mapping[int, int], results: list[int]) -> list[int]:
        nodes = self.graph.substituted(
            [*results, *(node for _, node in self.assigned)], replacements
        )
        names = (name for name, _ in self.assigned)
        self.assigned = list(zip(names, nodes[len(results) :], strict=True))
        self.variables |= dict(self.assigned)
        return nodes[: len(results)]

    def settled(self, results: list[int]) -> tuple[list[int], dict[str, int]]:
        """`results` with every value from an earlier record resolved, and the variables so carried.

        NONMEM sets a random variable to 0 where no condition gives it a value.
        """
        graph, random = self.graph, self._random_variables()
        unset = {
            node: graph.number(0)
            if name in random or (name.endswith(")") and name[:3] != "COM") or name == "F_FLAG"
            else graph.add("previous", key=name)
            for node in graph.inputs([node for _, node in self.assigned], "unset")
            for name in [graph[node].key]
        }
        results = self._replace(unset, results)
        return results, {name: node for name, node in self.variables.items() if name not in random}

    def _random_variables(self) -> set[str]:
        graph = self.graph
        random = {
            name for name, node in self.variables.items() if graph.reads(node, "scaled", *RANDOM)
        }
        carried = {
            name: {graph[x].key for x in graph.inputs([node], "previous")}
            for name, node in self.variables.items()
            if graph.reads(node, "previous")
        }
        while more := {name for name, read in carried.items() if read & random} - random:
            random |= more
        return random

    def unusable(self, name: str) -> InputError:
        """The error for a name that the prediction reads, but that has no value there."""
        line = self._first_read.get(name) or self.lines[name]
        if name == "DV":
            return line.error(
                "a prediction or its error reads DV, which a forecast cannot know. Use IPRED."
            )
        if name == "A(...)":
            return line.error(
                "an amount in $PK, or of the output compartment, is not supported. Use $DES."
            )
        if name in self.variables:
            return line.error(
                f"{name} is read before it is set, and its value from the record before depends on "
                "an eta or an amount. That is not supported. Set it first."
            )
        return line.error(
            f"{name} is not defined, or not supported. Define it, or add it to $INPUT."
        )
