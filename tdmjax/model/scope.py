"""What the names in a model file's formulas mean, in the units that the file declares."""

from collections import defaultdict
from collections.abc import Iterable

from tdmjax.errors import InputError
from tdmjax.model.formula import FUNCTIONS_OF_MANY, FUNCTIONS_OF_ONE, Translator, suggestion
from tdmjax.model.graph import Graph
from tdmjax.model.named_formulas import NAMED_FORMULAS
from tdmjax.model.schema import ModelFile
from tdmjax.model.structure import DOSE_PARAMETER, PARAMETERS
from tdmjax.units import STANDARD_COVARIATES, unit_factor
from tdmjax.vocabulary import AS_WRITTEN

_STANDARD = {*STANDARD_COVARIATES, "FEMALE"}
# What a formula may read of a record, with the powers of dose and of time in its unit.
RECORD_ITEMS = {
    **dict.fromkeys(("EVID", "MDV", "CMT", "DVID", "OCC", "SS", "ADDL", "NEW_COURSE"), (0, 0)),
    **dict.fromkeys(("DUR", "II", "RECORD_TIME"), (0, 1)),
    **{"AMT": (1, 0), "RATE": (1, -1)},
}
TIMES = ("TIME", "COHORT_TIME")


class Scope:
    """The formulas of a file, translated from top to bottom into one graph.

    Named formulas work in default units, so values are converted on the way in and out.

    Attributes
    ----------
    defined : the node of each line of `[parameters]`, and of `prediction` once there is one.
    uses : for each place that holds a formula, the names that it reads.
    """

    def __init__(self, file: ModelFile) -> None:
        self.graph, self.file = Graph(), file
        self.defined: dict[str, int] = {}
        self.uses: dict[str, set[str]] = defaultdict(set)
        self._units = {name.upper(): table.unit for name, table in file.covariates.items()}
        self._place = ""
        # For a node that is a bare covariate or a named formula's result: what it measures, and
        # the node that holds it in the default unit.
        self._measures: dict[int, tuple[str, int]] = {}

    def define(self, name: str, formula: object) -> None:
        """Add a line, multiplied by exp(eta) if it has one, and by any factor of the filter."""
        graph, etas = self.graph, self.file.etas
        try:
            value = self.value(name, formula)
        except InputError:
            self.defined[name] = graph.number(1)  # later lines are not blamed for this one
            raise
        if name in etas:
            value = graph.add("multiply", value, graph.add("multiplier", key=etas.index(name)))
        if role := self.file.roles.get(name):
            value = graph.add("multiply", value, graph.add("factor", key=role))
        self.defined[name] = value

    def value(self, place: str, formula: object) -> int:
        self._place = place
        if isinstance(formula, str):
            return Translator(self.graph, self._name, self._call, self._of_names).formula(formula)
        if isinstance(formula, int | float) and not isinstance(formula, bool):
            return self.graph.number(formula)
        raise InputError("not a formula. Give a number, or a formula in quotes.")

    def reached_from(self, places: Iterable[str]) -> set[str]:
        """These places, and every name that they read, directly or through others."""
        found, pending = set(), set(places)
        while pending:
            found |= pending
            pending = {name for place in pending for name in self.uses[place]} - found
        return found

    def _name(self, name: str) -> int:
        graph, file, column = self.graph, self.file, name.upper()
        if (node := self._own(name)) is not None:
            self.uses[self._place].add(name)
            return node
        self._check_is_column(name)
        if column in TIMES:
            return graph.scaled(self._hours(column), 1 / file.units.hours)
        if column in RECORD_ITEMS and not (file.follows_nonmem and column in self._units):
            return self._record_item(column)
        if file.follows_nonmem and not self._units.get(column):
            return graph.add("covariate", key=column + AS_WRITTEN)
        return self._in_declared_unit(column, graph.add("covariate", key=column), "convert")

    def _own(self, name: str) -> int | None:
        """The node of a name that the file itself defines."""
        graph, file = self.graph, self.file
        if name in self.defined:
            return self.defined[name]
        if name in file.thetas:
            return graph.add("theta", key=name)
        if name in file.etas and name not in file.parameters:
            return graph.add("log", graph.add("multiplier", key=file.etas.index(name)))
        if name in file.states:
            amount = graph.add("state", key=file.states.index(name) + 1)
            return graph.scaled(amount, 1 / file.units.milligrams)
        if name == "concentration" and file.states and "V" in self.defined:
            self.uses[name] |= {"V", file.states[file.central - 1]}
            return graph.scaled(self.concentration(), 1 / file.units.milligrams_per_litre)
        return None

    def concentration(self) -> int:
        """In the central compartment, in mg/L."""
        amount = self.graph.add("state", key=self.file.central)
        return self.graph.add("divide", amount, self.defined["V"])

    def _hours(self, name: str) -> int:
        """The input `time` counts from a course's first record."""
        graph, time = self.graph, self.graph.add("time")
        if name == "COHORT_TIME":
            return graph.add("add", time, graph.add("record", key="ORIGIN"))
        since = graph.add("subtract", time, graph.add("record", key="FIRST_DOSE"))
        return graph.add("maximum", since, graph.number(0))

    def _record_item(self, name: str) -> int:
        graph, units, (dose, time) = self.graph, self.file.units, RECORD_ITEMS[name]
        item = graph.add("record", key=name)
        value = graph.make("divide", item, graph.number(units.milligrams**dose * units.hours**time))
        # A negative rate is a code.
        is_code = graph.number(0) if name != "RATE" else graph.add("less", item, graph.number(0))
        return graph.make("where", is_code, item, value)

    def _of_names(self, function: str, names: list[str]) -> int:
        known = self.file.parameters if function == "previous" else self.file.etas
        for name in names:
            if name not in known:
                what = "a line of [parameters]" if function == "previous" else "in [variances]"
                raise InputError(f"{name} is not {what}. {suggestion(name, known)}")
        if function == "covariance":
            return self.graph.add("theta", key=",".join(sorted(names)))
        self.uses[self._place].update(names)
        return self.graph.add("previous", key=names[0])

    def _check_is_column(self, name: str) -> None:
        """A line may reuse a column's name, as in CRCL = "min(CRCL, 150)", but not by accident."""
        column, file = name.upper(), self.file
        namesakes = [
            x for x in (*file.parameters, *file.thetas, *file.states) if x.upper() == column
        ]
        is_parameter = column in PARAMETERS or DOSE_PARAMETER.fullmatch(column)
        if not namesakes or (namesakes == [self._place] and not is_parameter):
            return
        is_known = column in (*_STANDARD, *self._units) or name in (*RECORD_ITEMS, *TIMES)
        if is_known and column not in self.defined:
            return
        if name in namesakes:
            raise InputError(
                f"{name} is used before it is defined. Define it on an earlier line or, "
                "if it is a column of the cohort, list it under [covariates]."
            )
        raise InputError(f"{name} differs from the line {namesakes[0]} in case. Spell them alike.")

    def _call(self, function: str, arguments: list[int]) -> int:
        if function not in NAMED_FORMULAS:
            known = [*FUNCTIONS_OF_ONE, *FUNCTIONS_OF_MANY, *NAMED_FORMULAS]
            remedy = "The natural logarithm is log." if function == "ln" else ""
            raise InputError(
                f"{function} is not a function. {remedy or suggestion(function, known)}"
            )
        named = NAMED_FORMULAS[function]
        usage = f"{function}({', '.join(named.arguments)})"
        if len(arguments) != len(named.arguments):
            raise InputError(f"{function} takes {len(named.arguments)} arguments. Write {usage}.")
        pairs = zip(named.arguments, arguments, strict=True)
        value = self._expand(function, [self._in_default_unit(*pair, usage) for pair in pairs])
        return self._in_declared_unit(named.measures, value) if named.measures else value

    def _expand(self, function: str, arguments: list[int]) -> int:
        named = NAMED_FORMULAS[function]
        bound = dict(zip(named.arguments, arguments, strict=True))
        return Translator(self.graph, bound.__getitem__, self._expand, self._of_names).formula(
            named.formula
        )

    def _in_declared_unit(self, measure: str, default: int, operation: str = "divide") -> int:
        factor = declared_factor(measure, self._units.get(measure))
        value = default
        if factor and factor != 1:
            value = self.graph.add(operation, default, self.graph.number(factor))
        self._measures[value] = (measure, default)
        return value

    def _in_default_unit(self, expected: str, value: int, usage: str) -> int:
        measure, default = self._measures.get(value, ("", value))
        if measure == expected:
            return default
        if measure in _STANDARD:
            raise InputError(f"{measure} stands where {expected} belongs. Write {usage}.")
        unit = self._units.get(measure) or self._units.get(expected)
        if declared_factor(expected, unit) != 1:
            raise InputError(
                f"{usage} needs {expected} in {STANDARD_COVARIATES[expected].default}, and this "
                f"argument may be in {unit}. Pass {expected} itself, or drop the declared unit "
                "and convert in the formulas."
            )
        return value


def declared_factor(covariate: str, unit: str | None) -> float | None:
    """What turns `unit` into the covariate's default unit; None if it is not one of its units."""
    if unit is None or covariate not in STANDARD_COVARIATES:
        return 1.0
    return unit_factor(STANDARD_COVARIATES[covariate].factors, unit)
