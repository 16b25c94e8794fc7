"""What a stream's Y says: a prediction, its variance, its scale and any limit of the assay."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tdmjax.model.graph import Graph
from tdmjax.model.nonmem.code import RANDOM
from tdmjax.model.nonmem.estimates import Block
from tdmjax.model.nonmem.records import Line
from tdmjax.model.system import probe

_NOT_M3 = (
    "with F_FLAG, Y must be the chance of lying beyond a limit, PHI((LIMIT - IPRED) / SD), with "
    "the IPRED and SD of a measured level. Other likelihoods are not supported."
)


class Residual(NamedTuple):
    """`prediction` is on the natural scale, even where DV `is_logged`.

    Attributes
    ----------
    censoring : a row's CENS and its limit on the scale of DV, if the stream has M3.
    """

    prediction: int
    variance: int
    is_logged: bool
    censoring: list[int] | None


def read_residual(
    graph: Graph, y: int, flag: int, sigma: list[Block], values: Mapping[str, float], line: Line
) -> Residual:
    """As in NONMEM, the variance is that of Y to first order in the epsilons."""
    has_m3 = graph.constant(flag) != 0
    measured = _measured(graph, y) if has_m3 else y
    epsilons = {graph[node].key: node for node in graph.inputs([measured], "epsilon")}
    slopes = [graph.derivatives([measured], node)[0] for node in epsilons.values()]
    mean, *slopes = graph.with_inputs([measured, *slopes], "epsilon", 0)
    slope, first, parts = dict(zip(epsilons, slopes, strict=True)), 1, []
    for block in sigma:
        own, first = (
            [x for x in slope if 0 <= x - first < len(block.matrix)],
            first + len(block.matrix),
        )
        for i, j in ((i, j) for i in own for j in own if j <= i):
            product = graph.scaled(graph.make("multiply", slope[i], slope[j]), 1 if i == j else 2)
            parts.append(graph.make("multiply", product, graph.add("theta", key=f"SIGMA_{i}_{j}")))
    variance = graph.total(parts)
    if graph.constant(variance) == 0:
        raise line.error("Y has no residual error. Give it an EPS.")
    censoring = _censoring(graph, y, flag, mean, variance, values, line) if has_m3 else None
    is_logged = _is_logarithm(graph, mean)
    return Residual(
        _exponential(graph, mean) if is_logged else mean, variance, is_logged, censoring
    )


def _measured(graph: Graph, y: int) -> int:
    """Y without the branches that have no epsilon."""

    def rule(node: int, operands: tuple[int, ...]) -> int | None:
        if graph[node].operation != "where":
            return None
        kept = [branch for branch in operands[1:] if graph.reads(branch, "epsilon")]
        return kept[0] if len(kept) == 1 else None

    return graph.rewritten([y], rule)[0]  # type: ignore[arg-type]


def _censoring(
    graph: Graph,
    y: int,
    flag: int,
    mean: int,
    variance: int,
    values: Mapping[str, float],
    line: Line,
) -> list[int]:
    """The side and limit are read from the form of each PHI, and then tested by their numbers."""
    zero, found = graph.number(0), dict[int, tuple[int, ...]]()
    for node in graph.needed([y]):
        operation, operands, _ = graph[node]
        if operation == "where" and not graph.reads(operands[0], *RANDOM):
            pairs = zip(*(found.get(branch, (zero, zero)) for branch in operands[1:]), strict=True)
            found[node] = tuple(graph.make("where", operands[0], *pair) for pair in pairs)
        elif operation == "ndtr":
            found[node] = _limit(graph, operands[0], line)
        elif not graph.reads(node, "epsilon") and (
            inner := [x for x in operands if found.get(x, (zero,))[0] != zero]
        ):
            side, limit = found[inner[-1]]
            is_complement = operation == "subtract" and inner[-1] == operands[1]
            found[node] = graph.scaled(side, -1 if is_complement else 1), limit
    side, limit = found.get(y, (zero, zero))
    score = graph.make("divide", graph.make("subtract", limit, mean), graph.make("sqrt", variance))
    expected = graph.make("ndtr", graph.make("multiply", side, score))
    flags, sides, given, wanted = probe(
        graph, [flag, side, *graph.with_inputs([y], "epsilon", 0), expected], values
    )
    is_m3 = (flags == 1) & (sides != 0)
    is_sound = is_m3.any() and not (flags > 1).any() and np.abs(given - wanted)[is_m3].max() < 1e-4
    if not is_sound or graph.reads(flag, *RANDOM, "previous") or graph.reads(limit, "previous"):
        raise line.error(_NOT_M3)
    # A row that is flagged, but is no case of M3, gets a code that the reader refuses.
    side = graph.make("where", graph.make("equal", side, zero), graph.number(2), side)
    return [graph.make("where", flag, side, zero), limit]


def _limit(graph: Graph, score: int, line: Line) -> tuple[int, int]:
    operation, operands, _ = graph[score]
    if operation == "divide" and graph[operands[0]].operation == "subtract":
        left, right = graph[operands[0]].operands
        if graph.reads(left, *RANDOM) != graph.reads(right, *RANDOM):
            return (
                (graph.number(-1), right) if graph.reads(left, *RANDOM) else (graph.number(1), left)
            )
    raise line.error(_NOT_M3)


def _is_logarithm(graph: Graph, mean: int) -> bool:
    """Whether every amount reaches the prediction through a logarithm."""
    logged: set[int] = set()
    for node in graph.needed([mean]):
        operation, operands, _ = graph[node]
        moving = [x for x in operands[operation == "where" :] if graph.reads(x, "state")]
        is_linear = operation in ("where", "add", "subtract", "multiply", "maximum")
        if operation == "log" or (is_linear and logged.issuperset(moving)):
            logged.add(node)
    has_log = any(graph[x].operation == "log" and graph.reads(x, "state") for x in logged)
    return has_log and mean in logged


def _exponential(graph: Graph, mean: int, depth: int = 6) -> int:
    operation, operands, _ = graph[mean]
    if operation != "where" or not depth:
        return graph.make("exp", mean)
    return graph.make(
        "where", operands[0], *(_exponential(graph, x, depth - 1) for x in operands[1:])
    )
