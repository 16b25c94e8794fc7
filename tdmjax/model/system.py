"""A model's compartments as nodes of its graph, in closed form or as differential equations.

Each form can be turned into the other: a closed form whose parameters move with time needs the
equations, and equations that are linear and mammillary run far faster in closed form.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from tdmjax.model.graph import Graph
from tdmjax.model.structure import PARAMETERS, PERIPHERALS

_PROBES = 8


@dataclass(frozen=True)
class System:
    """In mg and hours. An amount is the input `state`, whose key is its CMT.

    Attributes
    ----------
    numbers, dosed : as in `Structure`.
    parameters : the PK parameters by name.
    rates, initial : by CMT; `rates` is empty for a closed form.
    prediction, variance : of a level, the variance on its error scale.
    """

    graph: Graph
    numbers: tuple[int, ...]
    dosed: tuple[int, ...]
    parameters: Mapping[str, int]
    prediction: int
    variance: int | None
    rates: Mapping[int, int] = field(default_factory=dict)
    initial: Mapping[int, int] = field(default_factory=dict)

    def state(self, number: int) -> int:
        return self.graph.add("state", key=number)

    @property
    def observed(self) -> list[int]:
        return [self.prediction] + ([] if self.variance is None else [self.variance])

    def nodes(self) -> list[int]:
        tables = self.parameters, self.rates, self.initial
        return [*self.observed, *(node for table in tables for node in table.values())]

    def mapped(self, new: Mapping[int, int]) -> "System":
        """With other nodes in place of its own."""
        return replace(
            self,
            parameters={name: new[node] for name, node in self.parameters.items()},
            prediction=new[self.prediction],
            variance=None if self.variance is None else new[self.variance],
            rates={number: new[node] for number, node in self.rates.items()},
            initial={number: new[node] for number, node in self.initial.items()},
        )


def states_reaching(graph: Graph, rates: Mapping[int, int], results: list[int]) -> set[int]:
    """The compartments on whose amounts `results` depend, directly or through others."""
    found: set[int] = set()
    while new := {graph[node].key for node in graph.inputs(results, "state")} - found:
        found |= new
        results = [rates[number] for number in new if number in rates]
    return found


def as_equations(system: System, transits: int = 0, transit_rate: int | None = None) -> System:
    """A closed form as equations, with so many `transits` between its depot and the blood."""
    graph, named, central = system.graph, system.parameters, system.numbers[0]
    chain = [1, *range(len(system.numbers) + 1, len(system.numbers) + 1 + transits)]
    flows = [(central, 0, graph.make("divide", named["CL"], named["V"]))]
    for number, (flow, size) in enumerate(PERIPHERALS, central + 1):
        if flow in named:
            flows.append((central, number, graph.make("divide", named[flow], named["V"])))
            flows.append((number, central, graph.make("divide", named[flow], named[size])))
    if "KA" in named:
        passage = named["KA"] if transit_rate is None else transit_rate
        flows += [(*pair, passage) for pair in pairwise(chain)]
        flows.append((chain[-1], central, named["KA"]))
    numbers = (*system.numbers, *chain[1:])
    return replace(system, numbers=numbers, rates=first_order_rates(graph, numbers, flows))


def first_order_rates(
    graph: Graph, numbers: tuple[int, ...], flows: list[tuple[int, int, int]]
) -> dict[int, int]:
    """From each flow's source, destination and rate constant. A destination of 0 is the outside."""
    rates = dict.fromkeys(numbers, graph.number(0))
    for source, destination, constant in flows:
        moved = graph.make("multiply", constant, graph.add("state", key=source))
        rates[source] = graph.make("subtract", rates[source], moved)
        if destination in rates:
            rates[destination] = graph.make("add", rates[destination], moved)
    return rates


def as_closed_form(system: System, values: Mapping[str, float]) -> System:
    """The closed form of equations that have one, or else the system as it is.

    `values` are those of the population parameters.
    """
    graph, central, zero = system.graph, system.numbers[0], system.graph.number(0)
    order = sorted(system.numbers)
    peripherals = order[central:]
    is_usual = order == list(range(1, len(order) + 1)) and central <= 2 and len(peripherals) <= 2
    rates = [system.rates[number] for number in order]
    if not is_usual or system.dosed[0] != 1 or set(system.initial.values()) - {zero}:
        return system
    slope = {
        (row, column): node
        for column in order
        for row, node in zip(order, graph.derivatives(rates, system.state(column)), strict=True)
    }
    linked = {(x, x) for x in order} | {(central, x) for x in order}
    linked |= {(x, central) for x in peripherals}
    has_switch = any(
        graph[node].operation == "where" and graph.reads(graph[node].operands[0], "state", "time")
        for node in graph.needed(rates)
    )
    if has_switch or linked != {pair for pair, node in slope.items() if node != zero}:
        return system
    if any(graph.reads(node, "state", "time") for node in slope.values()):
        return system
    inflow = [slope[central, x] for x in order if x != central]
    outflow = [graph.make("negative", slope[x, x]) for x in order if x != central]
    elimination = graph.make("negative", graph.total(slope[x, central] for x in order))
    empty = graph.with_inputs(rates, "state", 0)
    if any(graph.reads(node, "time") for node in empty):
        return system
    found = probe(graph, [elimination, *inflow, *outflow, *empty], values)
    arrives, leaves = np.split(found[1 : -len(empty)], 2)
    is_sound = (found[: -len(empty)] > 0).any(axis=1).all() and not found[-len(empty) :].any()
    if not (is_sound and np.allclose(arrives, leaves, rtol=1e-12, atol=0, equal_nan=True)):
        return system
    named = dict(_closed_parameters(system, slope, elimination))
    doses = {name: node for name, node in system.parameters.items() if name not in PARAMETERS}
    numbers = (central, *peripherals, *order[: central - 1])
    dosed = tuple(order[:central])
    return replace(
        system, numbers=numbers, dosed=dosed, parameters=named | doses, rates={}, initial={}
    )


def _closed_parameters(
    system: System, slope: Mapping[tuple[int, int], int], elimination: int
) -> Iterator[tuple[str, int]]:
    """Only the rate constants matter, so where the model names no volume, any will do."""
    graph, central = system.graph, system.numbers[0]
    volume = system.parameters.get("V", graph.number(1))
    volume = graph.number(1) if graph.reads(volume, "state", "time") else volume
    yield from {"CL": graph.make("multiply", elimination, volume), "V": volume}.items()
    for number, (flow, size) in enumerate(PERIPHERALS, central + 1):
        if (number, central) in slope:
            yield flow, (cleared := graph.make("multiply", slope[number, central], volume))
            yield size, graph.make("divide", cleared, slope[central, number])
    if central == 2:
        yield "KA", slope[2, 1]


def stays_positive(system: System, values: Mapping[str, float]) -> bool:
    """Whether no compartment loses anything while it is empty."""
    graph = system.graph
    empty = [
        graph.substituted([node], {system.state(x): graph.number(0)})[0]
        for x, node in system.rates.items()
    ]
    if not empty:
        return True
    return bool(
        (probe(graph, [*empty, *system.initial.values()], values, is_small=True) >= 0).all()
    )


def probe(
    graph: Graph, results: list[int], values: Mapping[str, float], is_small: bool = False
) -> np.ndarray:
    """`results` at random inputs, [result, probe], to test an identity that algebra would miss.

    Data take the numbers that the formulas mention, so that every branch has its turn. An
    identity that holds only near the typical patient `is_small`, and keeps data positive.
    """
    program, rng = graph.program(results), np.random.default_rng(0)
    mentioned = [
        0,
        1,
        *(x + nudge for x in program.inputs("number") for nudge in (0, 0, -0.5, 0.5)),
    ]
    count = _PROBES * (
        1 + 64 * (not is_small and any(x.operation == "where" for x in program.steps))
    )

    def positive(_: object) -> np.ndarray:
        return rng.lognormal(0, 0.5, count)

    def data(_: object) -> np.ndarray:
        return np.where(np.arange(count) < _PROBES, positive(_), rng.choice(mentioned, count))

    read: dict[str, Callable] = {
        step.operation: positive for step in program.steps if not step.operands
    }
    read |= {"number": np.float64, "theta": lambda name: np.float64(values[name])}
    read |= dict.fromkeys(("covariate", "record"), data)
    with np.errstate(all="ignore"):
        found = np.array([np.broadcast_to(x, count) for x in program.run(read, np)])
    return found[:, np.isfinite(found).all(axis=0)]
