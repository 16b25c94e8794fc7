"""What the names in a model's formulas mean: earlier lines, cohort columns and named formulas."""

from collections.abc import Collection, Mapping

from tdmjax.errors import InputError
from tdmjax.model.formula import FUNCTIONS_OF_MANY, FUNCTIONS_OF_ONE, Steps, Translator, suggestion
from tdmjax.model.named_formulas import NAMED_FORMULAS
from tdmjax.model.population import PARAMETERS
from tdmjax.units import STANDARD_COVARIATES, unit_factor

_STANDARD = {*STANDARD_COVARIATES, "FEMALE"}


class Scope:
    """The lines of `[parameters]`, translated from top to bottom into one list of steps.

    `lines` are the names that will be defined, and `units` the unit, if any, of each declared
    covariate. Named formulas work in default units, so values are converted on the way in and out.
    """

    def __init__(self, lines: Collection[str], units: Mapping[str, str | None]) -> None:
        self.steps = Steps()
        self.defined: dict[str, int] = {}
        self._lines = lines
        self._units = units
        self._line = ""
        # For a step that is a bare covariate or a named formula's result: what it measures, and
        # the step that holds it in the default unit.
        self._measures: dict[int, tuple[str, int]] = {}

    def define(self, name: str, formula: object, eta: int | None) -> None:
        """Add a line, multiplied by exp(eta) if it has one."""
        self._line = name
        try:
            self.defined[name] = self._translate(formula, eta)
        except InputError:
            self.defined[name] = -1  # later lines are still checked, and not blamed for this one
            raise

    def _translate(self, formula: object, eta: int | None) -> int:
        if isinstance(formula, str):
            value = Translator(self.steps, self._name, self._call).formula(formula)
        elif isinstance(formula, int | float) and not isinstance(formula, bool):
            value = self.steps.number(formula)
        else:
            raise InputError("not a formula. Give a number, or a formula in quotes.")
        if eta is None:
            return value
        return self.steps.add("multiply", value, self.steps.add("multiplier", key=eta))

    def _name(self, name: str) -> int:
        if name in self.defined:
            return self.defined[name]
        self._check_is_column(name)
        column = name.upper()
        return self._in_declared_unit(column, self.steps.add("covariate", key=column), "convert")

    def _check_is_column(self, name: str) -> None:
        """A line may reuse a column's name, as in CRCL = "min(CRCL, 150)", but not by accident."""
        column = name.upper()
        namesakes = [line for line in self._lines if line.upper() == column]
        if not namesakes or (namesakes == [self._line] and column not in PARAMETERS):
            return
        if (column in _STANDARD or column in self._units) and column not in self.defined:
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
        return Translator(self.steps, bound.__getitem__, self._expand).formula(named.formula)

    def _in_declared_unit(self, measure: str, default: int, operation: str = "divide") -> int:
        factor = declared_factor(measure, self._units.get(measure))
        value = default
        if factor and factor != 1:
            value = self.steps.add(operation, default, self.steps.number(factor))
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
