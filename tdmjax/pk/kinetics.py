"""What the engine and the methods may ask of a model's kinetics, however it is solved.

Nothing here loads JAX, since `check` builds timelines too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tdmjax.model.program import Program
from tdmjax.model.structure import PERIPHERALS, Equations, Structure
from tdmjax.pk.events import TICKS_PER_HOUR, Events, Records
from tdmjax.runs import Index

if TYPE_CHECKING:
    from jaxtyping import Array

    from tdmjax.pk.case import Amounts, Parameters, Steps


# A lagged dose that falls this close after a record counts as at that record, and precedes it.
# The timeline may round that much of a lag away, and gives the dose no later step.
TIE_HOURS = 2 / TICKS_PER_HOUR

FOREVER = 1e30
"""The span of a reset, in hours."""

FINE, COARSE = 1e-6, 3e-4
"""Tolerances of a solver. The second leaves a level within about 1e-4, at a third of the cost."""

UNDOSED = -1

MOST_STEPS = 1_000_000
"""In one course. Each dose has a step for every event that comes while it may be going in."""
MOST_OVERLAPPING = 32
"""Doses that may be going in at once, where they cannot be superposed."""


class TooManySteps(Exception):
    """The doses of the course that has this `record` overlap too much to simulate."""

    def __init__(self, record: int) -> None:
        self.record = record


class Timeline(NamedTuple):
    """The steps of many courses, end to end.

    Attributes
    ----------
    event : the event at which the step starts.
    dose : the event of its dose, or `UNDOSED`.
    since : hours from that dose to the start of the step.
    span : hours that the step lasts.
    opens : whether it is the first step of its dose.
    superposed : whether it only adds its dose.
    steady : whether it has been repeated for ever.
    overlapping : the same steps with further doses, where those cannot have steps of their own.
    """

    event: Index
    dose: Index
    since: np.ndarray
    span: np.ndarray
    opens: np.ndarray
    superposed: np.ndarray
    steady: np.ndarray
    overlapping: tuple["Timeline", ...] = ()


class Kinetics(Protocol):
    """Drug amounts over time. Only `linear` kinetics may add up the levels of separate doses."""

    @property
    def linear(self) -> bool: ...

    def timeline(
        self, records: Records, events: Events, reach: np.ndarray, inert: np.ndarray
    ) -> Timeline:
        """Every course as steps that `advance` can take. None begins at an `inert` event.

        `reach` bounds the hours until each record's dose is all in.
        """

    def init(self, shape: tuple[int, ...]) -> "Amounts":
        """No drug, in arrays of this shape."""

    def advance(self, amounts: "Amounts", step: "Steps", parameters: "Parameters") -> "Amounts":
        """The amounts at the end of one step, from those at its start."""

    def observe(self, amounts: "Amounts", parameters: "Parameters") -> "Array":
        """The concentration that a level measures, in mg/L."""

    def time_constant(self, parameters: Mapping[str, np.ndarray]) -> np.ndarray | float:
        """A bound on the hours in which drug that is in the body falls to 1/e of itself."""


@dataclass(frozen=True)
class LinearKinetics:
    """One to three compartments, with a depot if `oral`, in closed form and by superposition."""

    compartments: int
    oral: bool
    prediction: Program | None = None

    @property
    def linear(self) -> bool:
        return self.prediction is None

    def timeline(
        self, records: Records, events: Events, reach: np.ndarray, inert: np.ndarray
    ) -> Timeline:
        from tdmjax.pk.linear.timeline import build_timeline

        return build_timeline(records, events, reach, inert)

    def init(self, shape: tuple[int, ...]) -> "Amounts":
        from tdmjax.pk.linear.solution import no_drug

        return no_drug(self.compartments, self.oral, shape)

    def advance(self, amounts: "Amounts", step: "Steps", parameters: "Parameters") -> "Amounts":
        from tdmjax.pk.linear.solution import advance

        return advance(amounts, step, parameters)

    def observe(self, amounts: "Amounts", parameters: "Parameters") -> "Array":
        return _observed(self.prediction, by_number(self.numbers, amounts), parameters)

    @property
    def numbers(self) -> tuple[int, ...]:
        return (*range(1 + self.oral, 1 + self.oral + self.compartments), *[1][: self.oral])

    def time_constant(self, parameters: Mapping[str, np.ndarray]) -> np.ndarray | float:
        """The sum of those of all modes, which is Vss / CL + V2 / Q + V3 / Q3 + 1 / KA."""
        hours = parameters["V"] / parameters["CL"] + (1 / parameters["KA"] if self.oral else 0)
        for flow, size in PERIPHERALS[: self.compartments - 1]:
            hours = hours + parameters[size] * (1 / parameters["CL"] + 1 / parameters[flow])
        return hours


@dataclass(frozen=True)
class OdeKinetics:
    """Any number of compartments, by a solver with error control. Its fields are `Structure`'s.

    The `tolerance` is of each of the solver's steps, relative to the amounts.
    """

    numbers: tuple[int, ...]
    dosed: tuple[int, ...]
    equations: Equations
    prediction: Program | None
    tolerance: float

    linear: ClassVar[bool] = False

    @property
    def measured(self) -> tuple[int, ...]:
        """The compartments whose amounts a level may show."""
        return self.prediction.inputs("state") if self.prediction else self.numbers[:1]

    def timeline(
        self, records: Records, events: Events, reach: np.ndarray, inert: np.ndarray
    ) -> Timeline:
        from tdmjax.pk.ode.timeline import build_timeline

        return build_timeline(records, events, reach, inert, self.equations.initial is not None)

    def init(self, shape: tuple[int, ...]) -> "Amounts":
        from tdmjax.pk.linear.solution import no_drug

        return no_drug(len(self.numbers), False, shape)

    def advance(self, amounts: "Amounts", step: "Steps", parameters: "Parameters") -> "Amounts":
        from tdmjax.pk.ode.solution import advance

        return advance(self, amounts, step, parameters)

    def observe(self, amounts: "Amounts", parameters: "Parameters") -> "Array":
        return _observed(self.prediction, by_number(self.numbers, amounts), parameters)

    def time_constant(self, parameters: Mapping[str, np.ndarray]) -> np.ndarray | float:
        return np.inf


def kinetics_of(structure: Structure, tolerance: float = FINE) -> Kinetics:
    if structure.equations is None:
        return LinearKinetics(structure.compartments, structure.oral, structure.prediction)
    return OdeKinetics(
        structure.numbers, structure.dosed, structure.equations, structure.prediction, tolerance
    )


def by_number(numbers: tuple[int, ...], amounts: "Amounts") -> dict[Any, "Array"]:
    """Each amount by its CMT, the central one first."""
    return dict(zip(numbers, (*amounts.body, amounts.depot), strict=False))  # type: ignore[arg-type]


def evaluate(
    program: Program, parameters: "Parameters", moving: Mapping[Any, Any], xp: Any
) -> list[Any]:
    """A program of the `constants` among `parameters`. `moving` has the amounts, and any times."""
    times = {"time": parameters["time"]} | dict(moving)
    read = {"number": float, "constant": parameters["constants"].__getitem__, "state": moving.get}
    return program.run(read | {x: lambda _, x=x: times[x] for x in ("time", "midpoint")}, xp)


def _observed(
    prediction: Program | None, amounts: dict[Any, "Array"], parameters: "Parameters"
) -> "Array":
    central = next(iter(amounts.values()))
    if prediction is None:
        return central / parameters["V"]
    import jax.numpy as jnp

    # Where the solver has failed, a formula's guard against 0 must not make a number of it.
    return evaluate(prediction, parameters, amounts, jnp)[0] + 0 * central
