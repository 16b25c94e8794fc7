"""The operations of a model as a graph, and the algebra that is done on it before anything runs.

A *node* is a position in the graph. Equal expressions are the same node, and every node comes
after its operands.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from tdmjax.errors import InputError
from tdmjax.model.program import TESTS, Operation, Program, apply

MAX_STEPS = 20_000
"""In what a user writes. Derivatives and rewriting may add more."""
_MAX_DERIVED_STEPS = 1_000_000


class Graph(list[Operation]):
    """`add` records an operation as written, and `make` simplifies it first."""

    def __init__(self) -> None:
        self._left = MAX_STEPS
        self._nodes: dict[Operation, int] = {}
        self._kinds: list[frozenset[str]] = []

    def add(self, operation: str, *operands: int, key: object = None) -> int:
        step = Operation(operation, operands, key)
        self._left -= 1
        if self._left < 0:
            raise InputError(f"the model has over {MAX_STEPS:,} operations. Simplify it.")
        if step not in self._nodes:
            self._nodes[step] = len(self)
            self.append(step)
            kinds = [self._kinds[i] for i in operands] or [frozenset([operation])]
            self._kinds.append(frozenset.union(*kinds))
        return self._nodes[step]

    def allow_derived(self) -> None:
        self._left = _MAX_DERIVED_STEPS

    def number(self, value: float) -> int:
        if not abs(value) <= sys.float_info.max:
            raise InputError("a number is not finite. Give one of ordinary size.")
        return self.add("number", key=float(value))

    def fold(self, operation: str, operands: Iterable[int]) -> int:
        return reduce(lambda left, right: self.add(operation, left, right), operands)

    def total(self, operands: Iterable[int]) -> int:
        return reduce(lambda left, right: self.make("add", left, right), operands, self.number(0))

    def scaled(self, node: int, factor: float) -> int:
        return self.make("multiply", node, self.number(factor))

    def constant(self, node: int) -> float | None:
        return self[node].key if self[node].operation == "number" else None

    def reads(self, node: int, *kinds: str) -> bool:
        """Whether the node depends on an input of any of these kinds."""
        return not self._kinds[node].isdisjoint(kinds)

    def needed(self, results: Iterable[int]) -> list[int]:
        """These nodes and all that they depend on, each after its operands."""
        found = set(results)
        for node in range(max(found, default=-1), -1, -1):
            if node in found:
                found.update(self[node].operands)
        return sorted(found)

    def inputs(self, results: Iterable[int], kind: str) -> list[int]:
        return [node for node in self.needed(results) if self[node].operation == kind]

    def program(self, results: Sequence[int]) -> Program:
        return Program.needed_for(self, results)

    def make(self, operation: str, *operands: int) -> int:
        """The operation, without what a 0, a 1 or a known test makes needless."""
        values = [self.constant(node) for node in operands]
        if None not in values:
            with np.errstate(all="ignore"):
                value = float(apply(operation, list(np.array(values)), np))
            if math.isfinite(value):
                return self.number(value)
        first, last = operands[0], operands[-1]
        match operation, *values:
            case ("add", 0, _) | ("multiply", 1, _) | ("multiply", _, 0) | ("where", 0, _, _):
                return last
            case ("add" | "subtract", _, 0) | ("multiply" | "divide" | "power", _, 1):
                return first
            case ("multiply" | "divide" | "logical_and", 0, _) | ("positive", _):
                return first
            case "logical_and", _, 0:
                return last
            case "subtract", 0, _:
                return self.add("negative", last)
            case "where", test, _, _ if test is not None or operands[1] == last:
                return operands[1]
            case "multiply", _, _ if (
                self[first][:1] == ("divide",) and self[first].operands[1] == last
            ):
                return self[first].operands[0]
            case "divide", _, _ if (
                self[last][:1] == ("divide",) and self[last].operands[0] == first
            ):
                return self[last].operands[1]
            case "exp", _ if self[first].operation == "log":
                return self[first].operands[0]
        return self.add(operation, *operands)

    def rewritten(
        self, results: Sequence[int], rule: Callable[[int, Sequence[int]], int | None]
    ) -> list[int]:
        """`results`, after `rule` has seen each node with its new operands, and may replace it."""
        new: dict[int, int] = {}
        for node in self.needed(results):
            step = self[node]
            operands = tuple(new[i] for i in step.operands)
            if (replacement := rule(node, operands)) is None:
                is_same = operands == step.operands
                replacement = node if is_same else self.make(step.operation, *operands)
            new[node] = replacement
        return [new[node] for node in results]

    def substituted(self, results: Sequence[int], replacements: Mapping[int, int]) -> list[int]:
        return self.rewritten(results, lambda node, _: replacements.get(node))

    def with_inputs(self, results: Sequence[int], kind: str, value: float) -> list[int]:
        """`results` with every input of one kind at this value."""
        return self.substituted(
            results, dict.fromkeys(self.inputs(results, kind), self.number(value))
        )

    def derivatives(self, results: Sequence[int], variable: int) -> list[int]:
        """Of each result in `variable`. One that is always 0 is the number 0."""
        zero, slopes = self.number(0), {variable: self.number(1)}
        for node in self.needed(results):
            operation, operands, _ = self[node]
            changes = [slopes.get(i, zero) for i in operands]
            if node == variable or operation in (*TESTS, "trunc") or set(changes) <= {zero}:
                continue
            if operation in ("where", "minimum", "maximum"):
                order = "less" if operation == "minimum" else "greater"
                test = operands[0] if operation == "where" else self.make(order, *operands)
                slopes[node] = self.make("where", test, *changes[-2:])
            else:
                pairs = zip(self._partials(node), changes, strict=True)
                slopes[node] = self.total(self.make("multiply", *pair) for pair in pairs)
        return [slopes.get(node, zero) for node in results]

    def _partials(self, node: int) -> list[int]:
        """The derivative of a node in each of its operands."""
        operation, operands, _ = self[node]
        x, y, one, make = operands[0], operands[-1], self.number(1), self.make
        match operation:
            case "add" | "subtract":
                return [one, self.number(1 if operation == "add" else -1)]
            case "positive" | "negative":
                return [self.number(1 if operation == "positive" else -1)]
            case "multiply":
                return [y, x]
            case "divide":
                return [make("divide", one, y), make("negative", make("divide", node, y))]
            case "power":
                lower = make("power", x, make("subtract", y, one))
                return [make("multiply", y, lower), make("multiply", node, make("log", x))]
            case "exp":
                return [node]
            case "log" | "log10":
                return [
                    make("divide", self.number(1 if operation == "log" else math.log10(math.e)), x)
                ]
            case "sqrt":
                return [make("divide", self.number(0.5), node)]
            case "abs":
                return [make("where", make("less", x, self.number(0)), self.number(-1), one)]
            case "sin":
                return [make("cos", x)]
            case "cos":
                return [make("negative", make("sin", x))]
            case "tanh":
                return [make("subtract", one, make("multiply", node, node))]
            case "gammaln":
                return [make("digamma", x)]
            case "ndtr":
                density = make("exp", self.scaled(make("multiply", x, x), -0.5))
                return [self.scaled(density, math.tau**-0.5)]
        raise AssertionError(operation)
