"""From one graph to programs that run as seldom as they can.

*Terms* are what no eta touches, and are worked out on the host, once for each record. *Constants*
hold from one event to the next. Only what reads an amount or the time is left for a solver's loop.
"""

from collections.abc import Callable, Sequence

from tdmjax.model.graph import Graph
from tdmjax.model.program import COMPARISONS, Operation, Program
from tdmjax.model.structure import DOSE_PARAMETER, Equations, Structure
from tdmjax.model.system import System

_MOVING = ("state", "time", "midpoint")
_INDIVIDUAL = ("multiplier", "factor", *_MOVING)
# An amount can overshoot zero by rounding, where a root has no value and no slope.
_LEAST_BASE = 1e-100


def split(system: System) -> tuple[Program, Structure]:
    """The program of the terms, and the structure that combines them with the etas."""
    graph = system.graph
    system = system.mapped(dict(zip(system.nodes(), _with_multipliers(system), strict=True)))
    named, constants = dict(system.parameters), _Cut(graph, "constant", _is_constant(graph))
    is_plain = _is_concentration(system)
    equations = _equations(system, constants) if system.rates else None
    if equations is None:  # a factor moves CL or V alone, whatever else is written in them
        named = dict(zip(named, graph.with_inputs(list(named.values()), "factor", 1), strict=True))
        named |= {
            x: graph.add("multiply", named[x], graph.add("factor", key=x)) for x in ("CL", "V")
        }
    prediction = None if is_plain else constants.program([system.prediction])
    variance = None if system.variance is None else constants.program([system.variance])
    terms = _Terms(graph)
    programs = terms.program(list(named.values()), shared=False), terms.program(constants.outer)
    sources, (program, of_constants) = terms.in_order(programs)
    return graph.program(sources), Structure(
        system.numbers,
        system.dosed,
        dose_parameters=frozenset(filter(DOSE_PARAMETER.fullmatch, named)),
        random=frozenset(name for name, node in named.items() if graph.reads(node, "multiplier")),
        names=tuple(named),
        program=program,
        constants=of_constants if equations or prediction or variance else None,
        equations=equations,
        prediction=prediction,
        variance=variance,
        record_terms=sum(graph.reads(node, "record") for node in sources),
    )


def _with_multipliers(system: System) -> list[int]:
    """exp(a + eta) as exp(a) times a multiplier, which leaves no exponential to each step."""
    graph = system.graph

    def exponential(node: int) -> int:
        operation, operands, _ = graph[node]
        if operation == "add" and graph.reads(node, "multiplier") and _has_bare_eta(graph, node):
            return graph.make("multiply", *map(exponential, operands))
        return graph.make("exp", node)

    def rule(node: int, operands: Sequence[int]) -> int | None:
        return (
            exponential(operands[0])
            if graph[node].operation == "exp" and graph.reads(node, "multiplier")
            else None
        )

    return graph.rewritten(system.nodes(), rule)


def _has_bare_eta(graph: Graph, node: int, depth: int = 8) -> bool:
    operation, operands, _ = graph[node]
    if operation == "add" and depth:
        return any(_has_bare_eta(graph, operand, depth - 1) for operand in operands)
    return operation == "log" and graph[operands[0]].operation == "multiplier"


def _is_concentration(system: System) -> bool:
    operation, operands, _ = system.graph[system.prediction]
    volume = system.parameters.get("V")
    return operation == "divide" and operands == (system.state(system.numbers[0]), volume)


def _is_constant(graph: Graph) -> Callable[[int], bool]:
    return lambda node: not graph.reads(node, *_MOVING) and graph.constant(node) is None


class _Cut:
    """Makes programs in which the largest `is_outer` expressions are inputs of one `kind`.

    Attributes
    ----------
    outer : the node of each such input, by its key.
    """

    def __init__(self, graph: Graph, kind: str, is_outer: Callable[[int], bool]) -> None:
        self._graph, self._kind, self._is_outer = graph, kind, is_outer
        self.outer: list[int] = []

    def program(self, results: Sequence[int], shared: bool = True) -> Program:
        """Unless they are `shared`, each use of an expression is an input of its own."""
        steps = list(self._graph)

        def use(node: int) -> int:
            if not self._is_outer(node):
                return node
            steps.append(Operation(self._kind, key=node))
            return len(steps) - 1

        for node in self._graph.needed(results):
            steps[node] = steps[node]._replace(operands=tuple(map(use, steps[node].operands)))
        program = Program.needed_for(steps, [use(node) for node in results])
        numbered = (self._numbered(step, shared) for step in program.steps)
        return Program(tuple(numbered), program.results)

    def _numbered(self, step: Operation, shared: bool) -> Operation:
        if step.operation != self._kind:
            return step
        if shared and step.key in self.outer:
            return step._replace(key=self.outer.index(step.key))
        self.outer.append(step.key)
        return step._replace(key=len(self.outer) - 1)


class _Terms(_Cut):
    """No term reads both records and covariates, since a forecast may freeze only the second."""

    def __init__(self, graph: Graph) -> None:
        def is_term(node: int) -> bool:
            is_mixed = graph.reads(node, "record") and graph.reads(node, "covariate")
            return not (is_mixed or graph.reads(node, *_INDIVIDUAL))

        super().__init__(graph, "term", is_term)

    def in_order(self, programs: Sequence[Program]) -> tuple[list[int], list[Program]]:
        """The terms with those of records last, and `programs` with their keys to match."""
        order = sorted(
            range(len(self.outer)), key=lambda i: self._graph.reads(self.outer[i], "record")
        )
        place = {old: new for new, old in enumerate(order)}

        def moved(step: Operation) -> Operation:
            return step._replace(key=place[step.key]) if step.operation == "term" else step

        renumbered = [Program(tuple(map(moved, x.steps)), x.results) for x in programs]
        return [self.outer[i] for i in order], renumbered


def _equations(system: System, constants: _Cut) -> Equations:
    graph, zero = system.graph, system.graph.number(0)
    rates, switches = _with_switches(graph, [system.rates[number] for number in system.numbers])
    rates = _with_safe_roots(graph, rates)
    variables = [*map(system.state, system.numbers), graph.add("time")]
    jacobian = {
        (row, column): node
        for column, variable in enumerate(variables)
        for row, node in enumerate(graph.derivatives(rates, variable))
        if node != zero
    }
    initial = [system.initial.get(number, zero) for number in system.numbers]
    return Equations(
        constants.program(rates),
        constants.program(list(jacobian.values())),
        tuple(jacobian),
        constants.program(initial) if set(initial) != {zero} else None,
        constants.program(switches),
    )


def _with_switches(graph: Graph, rates: list[int]) -> tuple[list[int], list[int]]:
    """The solver stops at each switch, so a comparison can be made in the middle of its step."""
    time, zero, switches = graph.add("time"), graph.number(0), []

    def unclamped(node: int, operands: Sequence[int]) -> int | None:
        return operands[0] if graph[node].operation == "maximum" and operands[1] == zero else None

    def rule(node: int, _: Sequence[int]) -> int | None:
        operation, operands, _ = graph[node]
        if operation not in COMPARISONS or graph.reads(node, "state"):
            return None
        (gap,) = graph.rewritten([graph.make("subtract", *operands)], unclamped)
        (slope,) = graph.derivatives([gap], time)
        if slope == zero or graph.reads(slope, "time") or _has_step(graph, gap):
            return None
        (at_zero,) = graph.with_inputs([gap], "time", 0)
        switches.append(graph.make("negative", graph.make("divide", at_zero, slope)))
        return graph.substituted([node], {time: graph.add("midpoint")})[0]

    return graph.rewritten(rates, rule), list(dict.fromkeys(switches))


def _has_step(graph: Graph, node: int) -> bool:
    """Whether it jumps with time, which its slope does not show."""
    jumps = (*COMPARISONS, "trunc")
    return any(graph[x].operation in jumps and graph.reads(x, "time") for x in graph.needed([node]))


def _with_safe_roots(graph: Graph, rates: list[int]) -> list[int]:
    def rule(node: int, operands: Sequence[int]) -> int | None:
        operation = graph[node].operation
        if operation not in ("power", "sqrt") or not graph.reads(operands[0], "state", "time"):
            return None
        exponent = graph.constant(operands[-1])
        if exponent is not None and exponent.is_integer():
            return None
        base, least = operands[0], graph.number(_LEAST_BASE)
        # A base that is plainly negative is left alone: its exponent may be a whole number.
        is_trace = graph.make("less", graph.make("abs", base), graph.number(1e-9))
        safe = graph.make("where", is_trace, graph.make("maximum", base, least), base)
        return graph.make(operation, safe, *operands[1:])

    return graph.rewritten(rates, rule)
