"""The tables and keys of a model file, and the prior that they describe."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tdmjax.errors import InputError
from tdmjax.model.formula import suggestion
from tdmjax.model.population import Support
from tdmjax.model.structure import PERIPHERALS
from tdmjax.units import DrugUnits

MAX_LINES, MAX_STATES = 1_000, 30

Finite = Annotated[float, Field(allow_inf_nan=False)]
Spread = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Finite, Field(gt=0)]
_SMALLEST_EIGENVALUE = 1e-10  # of the correlation matrix; below it the inverse is mostly rounding
_PROBABILITY = "probability"
# The lines that may stand for clearance and for the central volume in a model of equations.
ROLES = {"CL": ("CL", "VMAX", "VM"), "V": ("V", "VC", "V1", "V2")}
Range = Annotated[list[Spread], Field(min_length=2, max_length=2)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class CovariateTable(_Table):
    unit: str | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None


class ThetaTable(_Table):
    """A named population parameter."""

    value: Finite
    lower: float = -np.inf
    upper: float = np.inf
    fixed: bool = False


class UnitsTable(_Table):
    dose: str | None = None
    level: str | None = None
    time: str | None = None


class DosingTable(_Table):
    """Where doses go and how. `duration` and `rate` have a formula for each compartment named."""

    default: str | None = None
    central: str | None = None
    transits: Annotated[int, Field(ge=0, le=20)] = 0
    transit_rate: Any = None
    duration: dict[str, Any] = {}
    rate: dict[str, Any] = {}


class MonitoringTable(_Table):
    """What is usual for the drug, in the file's units."""

    margin: Spread | None = None
    trough: Range | None = None
    level: Positive | None = None
    dose: Positive | None = None
    interval: Positive | None = None
    infusion: Spread | None = None


class EstimationTable(_Table):
    """NONMEM's choices of objective. `fixed` lists keys of the tables of variances."""

    interaction: bool = True
    laplace: bool = False
    fixed: list[str] = []
    same: list[list[str]] = []


def _spread_or_formula(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) else check(value)


ErrorSize = Annotated[Spread, WrapValidator(_spread_or_formula)]


class ErrorTable(_Table):
    additive_sd: ErrorSize = 0.0
    proportional_sd: ErrorSize = 0.0
    log_sd: ErrorSize = 0.0
    variance: ErrorSize = 0.0
    form: Literal["summed-variances", "summed-sds", "log"] | None = None

    @property
    def is_log(self) -> bool:
        return self.form == "log" or bool(self.log_sd)


class OutputTable(ErrorTable):
    """A measured quantity. Without an error of its own it has that of `[error]`."""

    prediction: Any = None


PROSE = {"name", "drug", "source", "population", "confirmation", "notes"}
"""The keys of a model file that change no number."""


def _as_table(key: str) -> Any:
    """A plain value stands for a table with that one key."""
    return lambda value: value if isinstance(value, dict) else {key: value}


class ModelFile(_Table):
    name: Annotated[str, Field(min_length=1)]
    drug: str = ""
    source: str = ""
    population: str = ""
    confirmation: str = ""
    notes: str = ""
    conventions: Literal["tdmjax", "nonmem"] = "tdmjax"
    closed_form: bool = True
    output_column: str | None = None
    sampled: list[int] | None = None
    declared: UnitsTable = Field(UnitsTable(), alias="units")
    covariates: dict[str, CovariateTable] = {}
    thetas: dict[str, Annotated[ThetaTable, BeforeValidator(_as_table("value"))]] = {}
    parameters: Annotated[dict[str, Any], Field(max_length=MAX_LINES)]
    variances: dict[str, Finite]
    occasion_variances: dict[str, Finite] = {}
    support: dict[str, list[Positive]] | None = None
    equations: Annotated[dict[str, Any], Field(max_length=MAX_STATES)] = {}
    initial: dict[str, Any] = {}
    dosing: DosingTable = DosingTable()
    outputs: dict[str, Annotated[OutputTable, BeforeValidator(_as_table("prediction"))]] = {}
    error: ErrorTable | None = None
    estimation: EstimationTable = EstimationTable()
    monitoring: MonitoringTable = MonitoringTable()

    @property
    def follows_nonmem(self) -> bool:
        return self.conventions == "nonmem"

    @cached_property
    def units(self) -> DrugUnits:
        usual = DrugUnits("", "", "") if self.follows_nonmem else DrugUnits()
        return DrugUnits(**vars(usual) | self.declared.model_dump(exclude_none=True))

    @cached_property
    def etas(self) -> tuple[str, ...]:
        return eta_names(self.variances, self.occasion_variances)

    @cached_property
    def values(self) -> dict[str, float]:
        """Of each theta, and of each covariance of two etas, whose names are in rising order."""
        omega, etas = covariance_matrix(self.variances, self.etas), list(enumerate(self.etas))
        pairs = {f"{a},{b}": float(omega[i, j]) for i, a in etas for j, b in etas if a <= b}
        return pairs | {name: theta.value for name, theta in self.thetas.items()}

    @cached_property
    def compartments(self) -> list[str]:
        """Their names, in the order of CMT."""
        if self.equations:
            return list(self.equations)
        flows = (flow in self.parameters for flow, _ in PERIPHERALS)
        present = ["KA" in self.parameters, True, *flows]
        names = ("depot", "central", "peripheral", "peripheral2")
        return [name for name, is_there in zip(names, present, strict=True) if is_there]

    @property
    def states(self) -> list[str]:
        """The compartments that formulas can read. Elsewhere such a name is a cohort's column."""
        return self.compartments if self.equations or self.outputs else []

    @property
    def central(self) -> int:
        return self._number(self.dosing.central or "central")

    @property
    def default_compartment(self) -> int:
        return self._number(self.dosing.default)

    def _number(self, name: str | None) -> int:
        return self.compartments.index(name) + 1 if name in self.compartments else 1

    @cached_property
    def roles(self) -> dict[str, str]:
        """For the lines that a filter or a simulated drift may scale: CL or V."""
        if not self.equations:
            return {"CL": "CL", "V": "V"}
        lines = {name.upper(): name for name in sorted(self.parameters, reverse=True)}
        found = {role: [lines[x] for x in names if x in lines] for role, names in ROLES.items()}
        return {names[0]: role for role, names in found.items() if names}

    @cached_property
    def errors(self) -> dict[str, ErrorTable | None]:
        """That of each output, by the title of the table that gives it."""
        own = {
            name: x.model_fields_set != {"prediction"} and x.model_fields_set
            for name, x in self.outputs.items()
        }
        tables = {
            f"outputs.{name}": x if own[name] else self.error for name, x in self.outputs.items()
        }
        return tables or {"error": self.error}


_TABLES: dict[str, type[_Table]] = {
    "covariates": CovariateTable,
    "thetas": ThetaTable,
    "units": UnitsTable,
    "dosing": DosingTable,
    "outputs": OutputTable,
    "error": ErrorTable,
    "estimation": EstimationTable,
    "monitoring": MonitoringTable,
}
MISSING = "missing. A model needs name, [parameters], [variances] and [error]."


def read_tables(text: str, source: str) -> ModelFile:
    """The tables of a model file, or an InputError with every key that is wrong."""
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = 'Put formulas, text and pairs such as "CL,V" in straight quotes, each key once.'
        raise InputError.listing(source, [f"it is not valid TOML: {error}. {remedy}"]) from None
    if "support" in tables:
        tables.setdefault("variances", {})
    try:
        return ModelFile.model_validate(tables)
    except ValidationError as error:
        raise InputError.listing(source, [_explain(found) for found in error.errors()]) from None


def _explain(found: Any) -> str:
    first, *rest = map(str, found["loc"])
    place = f"[{first}] {'.'.join(rest)}" if rest else first
    match found["type"]:
        case "extra_forbidden":
            table = _TABLES[first] if rest else ModelFile
            keys = [field.alias or name for name, field in table.model_fields.items()]
            return f"{place}: unknown key. {suggestion(found['loc'][-1], keys)}"
        case "missing":
            return f"{place}: missing. Give it a number." if rest else f"{place}: {MISSING}"
        case "model_type" if rest:
            return (
                f'{place}: not a table. Write {rest[0]} = {{ unit = "...", range = [low, high] }}.'
            )
        case "model_type" | "dict_type":
            return f"{place}: not a table. Write [{first}] on a line, with its keys below."
        case "too_long" if not rest:
            return f"[{first}]: over {found['ctx']['max_length']:,} lines. Simplify the model."
    return f"{place}: {found['msg']}."


def eta_names(*tables: Mapping[str, float]) -> tuple[str, ...]:
    """The names that have a variance in any table, in the order written."""
    return tuple(dict.fromkeys(key for table in tables for key in table if "," not in key))


def covariance_matrix(table: Mapping[str, float], etas: Sequence[str]) -> np.ndarray:
    """The symmetric [eta, eta] matrix of a sound table, with 0 for whatever it does not list."""
    matrix = np.zeros((len(etas), len(etas)))
    for key, value in table.items():
        names = _names(key)
        row, column = etas.index(names[0]), etas.index(names[-1])
        matrix[row, column] = matrix[column, row] = value
    return matrix


def variance_problems(title: str, table: Mapping[str, float]) -> list[str]:
    """Whatever keeps `table` from being a covariance matrix."""
    problems = [f"[{title}] {key}: {problem}" for key, problem in _entry_problems(table)]
    if problems or _is_definite(covariance_matrix(table, eta_names(table))):
        return problems
    return [
        f"[{title}]: the matrix is not positive definite, so no etas can have these covariances. "
        "Check that they are covariances, not correlations."
    ]


def _names(key: str) -> list[str]:
    return [name.strip() for name in key.split(",")] if "," in key else [key]


def _entry_problems(table: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    seen = set()
    for key, value in table.items():
        names = _names(key)
        if len(names) == 1:
            if value < 0:
                yield key, f"{value:g} is negative. Give the variance of eta, the square of its SD."
        elif len(names) > 2 or names[0] == names[1] or not all(name in table for name in names):
            yield key, 'a covariance joins two names that have variances here, as in "CL,V".'
        elif frozenset(names) in seen:
            yield key, "this covariance is given twice. Keep one."
        elif value and not all(table[name] for name in names):
            yield key, "an eta of variance 0 has no covariance. Remove this line."
        seen.add(frozenset(names))


def _is_definite(matrix: np.ndarray) -> bool:
    varying = np.flatnonzero(np.diag(matrix))
    sd = np.sqrt(np.diag(matrix)[varying])
    with np.errstate(over="ignore"):
        correlation = matrix[np.ix_(varying, varying)] / sd / sd[:, None]
    return bool((np.linalg.eigvalsh(correlation.clip(-2, 2)) > _SMALLEST_EIGENVALUE).all())


def support_problems(file: ModelFile) -> Iterator[str]:
    """Whatever keeps `[support]` from being the model's whole prior."""
    if file.support is None:
        return
    if file.variances or file.occasion_variances:
        yield "[support]: it takes the place of variances. Remove it, or the tables of variances."
    probabilities = file.support.get(_PROBABILITY)
    if probabilities is None or len(file.support) < 2:
        yield "[support]: give probability = [...], and a list of as many values for each name."
        return
    if abs(sum(probabilities) - 1) > 0.011:
        yield f"[support] probability: they sum to {sum(probabilities):g}. They must sum to 1."
    for name, values in file.support.items():
        if len(values) != len(probabilities):
            counts = f"{len(values)} values for {len(probabilities)} probabilities"
            yield f"[support] {name}: {counts}. Give one value for each point."
        if name in file.parameters:
            yield f"[support] {name}: it is also a line of [parameters]. Keep one."


def as_random_effects(file: ModelFile) -> tuple[ModelFile, Support | None]:
    """Each name of a sound `[support]` as a first line: its geometric mean, times exp(eta)."""
    if file.support is None:
        return file, None
    values = {name: column for name, column in file.support.items() if name != _PROBABILITY}
    probability = np.divide(file.support[_PROBABILITY], sum(file.support[_PROBABILITY]))
    logs = np.log(list(values.values()))
    centre = logs @ probability
    lines = dict(zip(values, np.exp(centre).tolist(), strict=True))
    tables = {"parameters": lines | file.parameters, "variances": dict.fromkeys(values, 0.0)}
    return file.model_copy(update=tables), Support(logs - centre[:, None], probability)
