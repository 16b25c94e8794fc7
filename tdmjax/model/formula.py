"""The formula language: which syntax is allowed to become operations."""

import ast
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from tdmjax.errors import InputError
from tdmjax.model.graph import Graph

MAX_LENGTH = 2_000
MAX_DEPTH = 100

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Not: "logical_not",
}
FUNCTIONS_OF_ONE = {
    **{
        name: name for name in ("exp", "log", "log10", "sqrt", "abs", "sin", "cos", "tanh", "trunc")
    },
    **{"lgamma": "gammaln", "phi": "ndtr"},
}
FUNCTIONS_OF_NAMES = {"previous": 1, "covariance": 2}
FUNCTIONS_OF_MANY = {"min": "minimum", "max": "maximum"}
_LANGUAGE = (
    "Formulas have numbers, names, + - * / **, comparisons, and, or, not, 'a if test else b', "
    "and functions with their arguments in order."
)


@dataclass(frozen=True)
class Translator:
    """Turns formulas into nodes. The three functions resolve what the language does not define."""

    steps: Graph
    name: Callable[[str], int]
    call: Callable[[str, list[int]], int]
    of_names: Callable[[str, list[str]], int]

    def formula(self, text: str) -> int:
        return self._node(_parse(text), depth=1)

    def _node(self, node: ast.expr, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise InputError(f"it is over {MAX_DEPTH} operations deep. Split it into lines.")

        def walk(*nodes: ast.expr) -> list[int]:
            return [self._node(child, depth + 1) for child in nodes]

        match node:
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                return self.steps.number(value)
            case ast.Name(name):
                return self.name(name)
            case ast.UnaryOp(op, operand):
                return self.steps.add(_operation(op), *walk(operand))
            case ast.BinOp(left, op, right):
                return self.steps.add(_operation(op), *walk(left, right))
            case ast.BoolOp(op, values):
                return self.steps.fold(_operation(op), walk(*values))
            case ast.Compare(left, ops, others):
                return self._comparison(ops, walk(left, *others))
            case ast.IfExp(test, if_true, if_false):
                return self.steps.add("where", *walk(test, if_true, if_false))
            case ast.Call(ast.Name(function), arguments, []) if function in FUNCTIONS_OF_NAMES:
                names = [x.id for x in arguments if isinstance(x, ast.Name)]
                if not len(names) == len(arguments) == FUNCTIONS_OF_NAMES[function]:
                    usage = ", ".join(["NAME"] * FUNCTIONS_OF_NAMES[function])
                    raise InputError(f"{function} takes names alone. Write {function}({usage}).")
                return self.of_names(function, names)
            case ast.Call(ast.Name(function), arguments, []):
                return self._call(function.lower(), walk(*arguments))
            case ast.Tuple():
                raise InputError("a comma stands outside a function. Write decimals with a point.")
        raise InputError(
            f"the part from character {node.col_offset + 1} is not allowed. {_LANGUAGE}"
        )

    def _comparison(self, operators: list[ast.cmpop], operands: list[int]) -> int:
        links = zip(operators, pairwise(operands), strict=True)
        tests = [self.steps.add(_operation(op), *pair) for op, pair in links]
        return self.steps.fold("logical_and", tests)

    def _call(self, function: str, arguments: list[int]) -> int:
        if function in FUNCTIONS_OF_ONE:
            if len(arguments) != 1:
                raise InputError(f"{function} takes one argument. Write {function}(x).")
            return self.steps.add(FUNCTIONS_OF_ONE[function], *arguments)
        if function in FUNCTIONS_OF_MANY:
            if len(arguments) < 2:
                raise InputError(f"{function} takes two or more arguments. Write {function}(a, b).")
            return self.steps.fold(FUNCTIONS_OF_MANY[function], arguments)
        return self.call(function, arguments)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest of `choices`, if one is near, and another listing them."""
    known = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), known, n=1)
    guess = f"Did you mean {known[nearest[0]]}? " if nearest else ""
    return f"{guess}Choose from {', '.join(known.values())}."


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise InputError(f"it is over {MAX_LENGTH:,} characters long. Split it into lines.")
    if "#" in text:  # it would hide the rest of a formula that spans several lines
        raise InputError("a formula cannot hold a comment. Move the # outside the quotes.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "too deep, or not text"
        raise InputError(f"it cannot be read ({reason}). {_LANGUAGE}") from None


def _operation(operator: ast.AST) -> str:
    if isinstance(operator, ast.BitXor):
        raise InputError("^ is not a power here. Write **, as in WT**0.75.")
    if type(operator) not in _OPERATORS:
        raise InputError(f"it has an operator that is not allowed. {_LANGUAGE}")
    return _OPERATORS[type(operator)]
