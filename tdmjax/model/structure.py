"""What compiled code knows of a model: its compartments, and programs with none of its data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tdmjax.model.program import Program

DISPOSITION_PARAMETERS = ("CL", "V", "Q", "V2", "Q3", "V3")
PARAMETERS = (*DISPOSITION_PARAMETERS, "KA")
PERIPHERALS = (("Q", "V2"), ("Q3", "V3"))
DOSE_PARAMETER = re.compile(r"(F|ALAG|D|R)([1-9]\d?)")
"""Bioavailability, lag, duration or rate, of the doses into one compartment."""
# The timeline must know how long a dose can go on arriving, so an individual's dose parameters are
# held within this factor of their typical values.
DOSE_PARAMETER_CAP = 50.0


class Equations(NamedTuple):
    """Differential equations in mg and hours, as programs of the `Structure.constants`.

    Attributes
    ----------
    rates : the derivative of each amount, from the amounts and the time.
    jacobian, pattern : the derivatives of those that are not always 0, and the row and column of
        each. The column after the last amount is that of time.
    initial : the amounts at the start of a course and at a reset.
    switches : the times at which a comparison with the time changes its answer.
    """

    rates: Program
    jacobian: Program
    pattern: tuple[tuple[int, int], ...]
    initial: Program | None
    switches: Program


@dataclass(frozen=True)
class Structure:
    """Models that differ only in their numbers have equal structures, and share a compilation.

    Attributes
    ----------
    numbers : the CMT of each amount, the central compartment first.
    dosed : the compartments that may be dosed, the default one first.
    dose_parameters : those of F1, ALAG1, D1, R1, F2 and so on that the model defines.
    random : the PK parameters that depend on any eta.
    names : the PK parameters, in the order of the program's results.
    program : from terms and multipliers to the PK parameters.
    constants : from the same to all that the three below need, besides amounts and time.
    equations : None where the amounts have a closed form.
    prediction : None where a level is the central amount over V.
    variance : of a level on its error scale; None where the error's SDs say all.
    record_terms : how many of the terms, at their end, come from records and not from covariates.
    """

    numbers: tuple[int, ...]
    dosed: tuple[int, ...]
    dose_parameters: frozenset[str]
    random: frozenset[str]
    names: tuple[str, ...]
    program: Program = field(repr=False)
    constants: Program | None = field(default=None, repr=False)
    equations: Equations | None = field(default=None, repr=False)
    prediction: Program | None = field(default=None, repr=False)
    variance: Program | None = field(default=None, repr=False)
    record_terms: int = 0

    @property
    def central(self) -> int:
        return self.numbers[0]

    @property
    def oral(self) -> bool:
        """Whether a dose goes by default into a depot."""
        return self.dosed[0] != self.central

    @property
    def compartments(self) -> int:
        """Not counting a depot."""
        return len(self.numbers) - self.oral

    @property
    def reads_time(self) -> bool:
        """Whether steps need to know when they begin."""
        programs = [self.program, *([self.equations.rates] if self.equations else [])]
        programs += filter(None, [self.equations and self.equations.initial])
        return any(program.inputs("time") or program.inputs("midpoint") for program in programs)

    def of_doses(self, kind: str) -> list[str]:
        """The dose parameters of one kind: F, ALAG, D or R."""
        return sorted(name for name in self.dose_parameters if name.rstrip("0123456789") == kind)

    def parameters(
        self,
        terms: Any,
        multipliers: Any,
        xp: Any,
        time: Any = 0.0,
        factors: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Every PK parameter, from `terms[i]` and `multipliers[j]` = exp(eta_j).

        They are arrays that broadcast together, and `xp` is numpy or jax.numpy. `time` is in hours
        since the course began, and `factors` may multiply CL and V.
        """
        read = inputs(terms, multipliers, factors) | {"time": lambda _: time}
        return dict(zip(self.names, self.program.run(read, xp), strict=True))


def inputs(terms: Any, multipliers: Any, factors: Mapping[str, Any] | None) -> dict[str, Any]:
    """What `Structure.program` and `constants` read."""
    return {
        "term": terms.__getitem__,
        "multiplier": multipliers.__getitem__,
        "factor": lambda name: (factors or {}).get(name, 1.0),
    }
