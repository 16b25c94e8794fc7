"""What the engine and the methods may ask of a model's kinetics, however it is solved.

Nothing here loads JAX, since `check` builds timelines too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from tdmjax.model.population import Structure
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

UNDOSED = -1
PERIPHERALS = (("Q", "V2"), ("Q3", "V3"))

MOST_STEPS = 1_000_000
"""In one course. Each dose has a step for every event that comes while it may be going in."""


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
    """

    event: Index
    dose: Index
    since: np.ndarray
    span: np.ndarray
    opens: np.ndarray
    superposed: np.ndarray
    steady: np.ndarray


class Kinetics(Protocol):
    """Drug amounts over time. Only `linear` kinetics may add up the effects of separate doses."""

    linear: ClassVar[bool]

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

    linear: ClassVar[bool] = True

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
        return amounts.body[0] / parameters["V"]

    def time_constant(self, parameters: Mapping[str, np.ndarray]) -> np.ndarray | float:
        """The sum of those of all modes, which is Vss / CL + V2 / Q + V3 / Q3 + 1 / KA."""
        hours = parameters["V"] / parameters["CL"] + (1 / parameters["KA"] if self.oral else 0)
        for flow, size in PERIPHERALS[: self.compartments - 1]:
            hours = hours + parameters[size] * (1 / parameters["CL"] + 1 / parameters[flow])
        return hours


def kinetics_of(structure: Structure) -> Kinetics:
    return LinearKinetics(structure.compartments, structure.oral)
