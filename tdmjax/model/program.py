"""Straight-line programs: what formulas become, and their one evaluator for NumPy and JAX."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np


def _convert(covariate: np.ndarray, factor: float) -> np.ndarray:
    """Divide, so that 28 days stored in years are 28 again, to the last bit, in `AGE >= 28`."""
    value = covariate / factor
    rounded = np.round(value, 6)
    return np.where(abs(rounded - value) < 1e-15 * abs(value), rounded, value)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "convert": _convert,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
}
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
TESTS = {*COMPARISONS, "logical_and", "logical_or", "logical_not"}
_SPECIAL = {"gammaln", "digamma", "ndtr"}


class Operation(NamedTuple):
    """A NumPy function of earlier steps or, with no operands, the input of that kind and `key`."""

    operation: str
    operands: tuple[int, ...] = ()
    key: Any = None


@dataclass(frozen=True)
class Program:
    """Operations in the order they run, and the positions of those that are its results."""

    steps: tuple[Operation, ...]
    results: tuple[int, ...]

    @classmethod
    def needed_for(cls, steps: Sequence[Operation], results: Sequence[int]) -> "Program":
        """The steps that `results` need, in an order that does not depend on how they came."""
        position: dict[int, int] = {}
        pending = list(reversed(results))
        while pending:
            waiting = [i for i in steps[pending[-1]].operands if i not in position]
            if waiting:
                pending.extend(reversed(waiting))
            else:
                position.setdefault(pending.pop(), len(position))
        kept = [
            steps[old]._replace(operands=tuple(position[i] for i in steps[old].operands))
            for old in position
        ]
        return cls(tuple(kept), tuple(position[old] for old in results))

    def inputs(self, kind: str) -> tuple[Any, ...]:
        """The keys of the inputs of one kind, each once, in order of first use."""
        return tuple(dict.fromkeys(step.key for step in self.steps if step.operation == kind))

    def run(self, read: Mapping[str, Callable[[Any], Any]], xp: Any) -> list[Any]:
        """The results, where `read[kind](key)` supplies each input."""
        values: list[Any] = []
        for operation, operands, key in self.steps:
            arguments = [values[i] for i in operands]
            values.append(apply(operation, arguments, xp) if operands else read[operation](key))
        return [values[i] for i in self.results]


def apply(operation: str, arguments: list[Any], xp: Any) -> Any:
    """One operation. Tests give 0 or 1, and an undefined input never becomes an answer."""
    if operation in _ARITHMETIC:
        return _ARITHMETIC[operation](*arguments)
    if operation == "where":
        test, if_true, if_false = arguments
        return xp.where(xp.isnan(test), xp.nan, xp.where(test != 0, if_true, if_false))
    if operation in _SPECIAL:
        return getattr(
            import_module("scipy.special" if xp is np else "jax.scipy.special"), operation
        )(*arguments)
    value = getattr(xp, operation)(*arguments)
    if operation in TESTS:
        return xp.where(xp.isnan(arguments[0]) | xp.isnan(arguments[-1]), xp.nan, value)
    return value
