"""The values of $THETA, $OMEGA and $SIGMA, and the final estimates of an .ext file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from lark import Token, Tree
from scipy.linalg import block_diag

from tdmjax.errors import InputError
from tdmjax.model.nonmem.records import Line, Record, Records, as_float, parse_values

MAX_THETAS, MAX_RANDOM = 500, 50
_NO_BOUND = 1e6
_WORDS = (
    *("FIXED", "BLOCK", "DIAGONAL", "SAME", "VALUES", "NAMES", "UNINT", "CHOLESKY"),
    *("STANDARD", "SD", "VARIANCE", "CORRELATION", "COVARIANCE"),
    *("NUMBERPOINTS", "NOABORT", "NOABORTFIRST", "ABORT"),
)


class Theta(NamedTuple):
    value: float
    lower: float = -np.inf
    upper: float = np.inf
    fixed: bool = False


class Block(NamedTuple):
    """A block of a covariance matrix. One that is the `same` repeats the block before it."""

    matrix: np.ndarray
    fixed: bool
    same: bool = False


@dataclass(frozen=True)
class Estimates:
    """`labels` has the number of each THETA, ETA or EPS that its record names, as in THETA(CL)."""

    thetas: list[Theta]
    omega: list[Block]
    sigma: list[Block]
    labels: dict[tuple[str, str], int] = field(default_factory=dict)


def matrix_of(blocks: list[Block]) -> np.ndarray:
    return block_diag(*(block.matrix for block in blocks)) if blocks else np.zeros((0, 0))


class _Item(NamedTuple):
    """Values with the words in or after their brackets, or a word with the brackets after it.

    A place left empty between commas is NaN.
    """

    line: Line
    head: str
    values: list[float]
    words: set[str]
    names: list[str]


def _items(record: Record) -> list[_Item]:
    items: list[_Item] = []
    labels: list[str] = []
    for part in parse_values(record).children:
        tokens = [
            x for x in (part.children if isinstance(part, Tree) else [part]) if isinstance(x, Token)
        ]
        line = record.line_at(tokens[0].start_pos or 0) if tokens else record.lines[0]
        names = [str(x) for x in tokens if x.type == "NAME"]
        takes_brackets = bool(items) and items[-1].head in (
            "BLOCK",
            "DIAGONAL",
            "SAME",
            "VALUES",
            "NAMES",
        )
        if isinstance(part, Token) and part.type == "LABEL":
            labels = [part.rstrip("= \t\n")]
        elif isinstance(part, Token) and names:
            items.append(_Item(line, _word(part, line), [], set(), []))
        elif (
            isinstance(part, Tree) and takes_brackets and not (items[-1].values or items[-1].names)
        ):
            items[-1] = items[-1]._replace(values=list(_values(tokens)), names=names)
        else:
            repeats = next((int(x[1:10]) for x in tokens if x.type == "REPEAT"), 1)
            item = _Item(line, "", list(_values(tokens)), {_word(x, line) for x in names}, labels)
            if not item.values or len(items) + repeats > MAX_RANDOM**2:
                raise line.error("it has no value in brackets, or far too many. Correct it.")
            items, labels = items + [item] * repeats, []
    return items


def _values(tokens: list[Token]) -> Iterator[float]:
    kinds = [x.type for x in tokens]
    for token, before in zip(tokens, ["COMMA", *kinds], strict=False):
        if token.type == "VALUE":
            yield as_float(token)
        elif token.type == before == "COMMA":
            yield np.nan


def _word(written: str, line: Line) -> str:
    for word in _WORDS:
        if word.startswith(written) and len(written) >= min(3, len(word)):
            return word
    raise line.error(f"the option {written[:20]} is not supported. Remove it.")


def _with_their_words(items: list[_Item]) -> list[_Item]:
    """Each value with the words that follow it. Those before the first value are the first's."""
    found: list[_Item] = []
    early: set[str] = set()
    for item in items:
        if not item.head:
            found.append(item._replace(words=item.words | early))
            early = set()
        elif found:
            found[-1] = found[-1]._replace(words=found[-1].words | {item.head})
        else:
            early.add(item.head)
    return found


def read_estimates(records: Records) -> Estimates:
    found = Estimates([], [], [])
    for record in records.named("THETA"):
        items, first = _items(record), len(found.thetas)
        for item in _with_their_words(items):
            found.thetas.append(_theta(item))
            found.labels.update({("THETA", name): len(found.thetas) for name in item.names})
        found.labels.update(_listed_names("THETA", items, first))
        if len(found.thetas) > MAX_THETAS:
            raise record.error(f"there are over {MAX_THETAS} thetas. Simplify the model.")
    for name, kind, blocks in (("OMEGA", "ETA", found.omega), ("SIGMA", "EPS", found.sigma)):
        for record in records.named(name):
            items, first = _items(record), len(matrix_of(blocks))
            labels = [label for item in items if not item.head for label in item.names]
            blocks += _blocks(record, items, blocks[-1] if blocks else None)
            if (size := len(matrix_of(blocks))) > MAX_RANDOM:
                raise record.error(f"it has over {MAX_RANDOM} rows in all. Simplify the model.")
            if len(labels) == size - first:
                found.labels.update({(kind, x): i for i, x in enumerate(labels, first + 1)})
            found.labels.update(_listed_names(kind, items, first))
    return found


def _listed_names(kind: str, items: list[_Item], first: int) -> dict[tuple[str, str], int]:
    names = [name for item in items if item.head == "NAMES" for name in item.names]
    return {(kind, name): number for number, name in enumerate(names, first + 1)}


def _theta(item: _Item) -> Theta:
    values = item.values if len(item.values) > 1 else [-np.inf, *item.values]
    if len(values) > 3 or item.words - {
        "FIXED",
        "UNINT",
        "NAMES",
        "ABORT",
        "NOABORT",
        "NOABORTFIRST",
    }:
        raise item.line.error("a theta is a value, or (lower, value, upper), and perhaps FIX.")
    lower, value, upper = [*values, np.inf][:3]
    lower, upper = lower if lower > -_NO_BOUND else -np.inf, upper if upper < _NO_BOUND else np.inf
    value = (lower + upper) / 2 if np.isnan(value) else value
    if not (lower <= value <= upper and np.isfinite(value)):
        raise item.line.error("a theta's value is not within its bounds. Correct it, or them.")
    return Theta(value, lower, upper, "FIXED" in item.words or lower == upper)


def _blocks(record: Record, items: list[_Item], before: Block | None) -> list[Block]:
    heads = {item.head: item.values for item in items if item.head}
    counts = {x: heads[x][0] for x in ("BLOCK", "SAME") if heads.get(x)}
    if not all(1 <= count <= MAX_RANDOM and count.is_integer() for count in counts.values()):
        raise record.error(f"a size is not a whole number from 1 to {MAX_RANDOM}. Correct it.")
    values = _with_their_words(items)
    if "SAME" in heads:
        if (
            before is None
            or values
            or counts.get("BLOCK", len(before.matrix)) != len(before.matrix)
        ):
            raise record.error("SAME takes no values, and needs a block of its size before it.")
        return [before._replace(same=True)] * int(counts.get("SAME", 1))
    if "BLOCK" not in heads:
        return [_block(x.line, [value], 1, x.words) for x in values for value in x.values]
    size, entries = int(counts.get("BLOCK", 0)), [value for x in values for value in x.values]
    if len(given := heads.get("VALUES", ())) == 2:
        entries += [given[int(i != j)] for i, j in zip(*np.tril_indices(size), strict=True)]
    return [_block(record.lines[0], entries, size, set(heads).union(*(x.words for x in values)))]


def _block(line: Line, entries: list[float], size: int, words: set[str]) -> Block:
    if (
        not size
        or len(entries) != size * (size + 1) // 2
        or not all(abs(x) < 1e50 for x in entries)
    ):
        raise line.error(f"a block of {size} needs {size * (size + 1) // 2} numbers. Correct it.")
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = entries
    if (np.diag(lower) < 0).any():
        raise line.error("a variance is negative. Correct it.")
    variances = np.diag(lower) ** (2 if words & {"SD", "STANDARD"} else 1)
    off = np.tril(lower, -1) * (
        np.sqrt(np.outer(variances, variances)) if "CORRELATION" in words else 1
    )
    matrix = lower @ lower.T if "CHOLESKY" in words else off + off.T + np.diag(variances)
    if np.linalg.eigvalsh(matrix).min() < -1e-12 * matrix.max():
        raise line.error("the block is not positive definite. Check its covariances.")
    return Block(matrix, "FIXED" in words)


def with_final_estimates(own: Estimates, ext: str, name: str) -> Estimates | None:
    """With the last final estimates of an .ext file, or None if its run reached none."""
    header, final = list[str](), None
    for line in ext.splitlines():
        cells = re.findall(r"\w+\(\d+,\d+\)|[^\s,]+", line)
        header = cells if cells[:1] == ["ITERATION"] else header
        final = dict(zip(header, cells, strict=False)) if cells[:1] == ["-1000000000"] else final
    if final is None:
        return None
    thetas = [f"THETA{number}" for number in range(1, len(own.thetas) + 1)]
    try:
        if sum(x.startswith("THETA") for x in final) != max(len(thetas), 1):
            raise KeyError
        values = [
            _with_value(theta, as_float(final[x]))
            for theta, x in zip(own.thetas, thetas, strict=True)
        ]
        omega, sigma = (
            list(_final_blocks(final, *x)) for x in (("OMEGA", own.omega), ("SIGMA", own.sigma))
        )
    except (KeyError, ValueError):
        raise InputError(
            f"{name} has other parameters than the stream, so it is of another run. Move it away "
            "to use the stream's own values."
        ) from None
    return replace(own, thetas=values, omega=omega, sigma=sigma)


def _with_value(theta: Theta, value: float) -> Theta:
    """An estimate on its bound may be rounded to beyond it."""
    return Theta(value, min(theta.lower, value), max(theta.upper, value), theta.fixed)


def _final_blocks(final: dict[str, str], name: str, blocks: list[Block]) -> Iterator[Block]:
    first = 1
    for block in blocks:
        rows = range(first, first := first + len(block.matrix))
        matrix = np.array(
            [[as_float(final[f"{name}({max(i, j)},{min(i, j)})"]) for j in rows] for i in rows]
        )
        yield block._replace(matrix=_definite(matrix))
    if f"{name}({max(first, 2)},{max(first, 2)})" in final:
        raise KeyError


def _definite(matrix: np.ndarray) -> np.ndarray:
    """Six digits can round a nearly singular block past singular, so its correlations shrink."""
    if not np.isfinite(matrix).all():
        raise ValueError
    sd = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1.0))
    lowest = np.linalg.eigvalsh(matrix / np.outer(sd, sd) + np.diag(np.diag(matrix) == 0)).min()
    if not -1e-4 < lowest < 1e-8:
        return matrix
    return np.where(np.eye(len(matrix), dtype=bool), matrix, matrix * (1 + lowest - 2e-8))
