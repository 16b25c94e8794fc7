"""The tables and keys of a model file, and the prior that they describe."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tdmjax.errors import InputError
from tdmjax.model.formula import suggestion
from tdmjax.model.population import Support

MAX_LINES = 200

Finite = Annotated[float, Field(allow_inf_nan=False)]
Spread = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Finite, Field(gt=0)]
_SMALLEST_EIGENVALUE = 1e-10  # of the correlation matrix; below it the inverse is mostly rounding
_PROBABILITY = "probability"


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class CovariateTable(_Table):
    unit: str | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None


class ErrorTable(_Table):
    additive_sd: Spread = 0.0
    proportional_sd: Spread = 0.0
    log_sd: Spread = 0.0
    form: Literal["summed-variances", "summed-sds", "log"] | None = None


PROSE = {"name", "drug", "source", "population", "confirmation", "notes"}
"""The keys of a model file that change no number."""


class ModelFile(_Table):
    name: Annotated[str, Field(min_length=1)]
    drug: str = ""
    source: str = ""
    population: str = ""
    confirmation: str = ""
    notes: str = ""
    covariates: dict[str, CovariateTable] = {}
    parameters: Annotated[dict[str, Any], Field(max_length=MAX_LINES)]
    variances: dict[str, Finite]
    occasion_variances: dict[str, Finite] = {}
    support: dict[str, list[Positive]] | None = None
    error: ErrorTable


_TABLES: dict[str, type[_Table]] = {"covariates": CovariateTable, "error": ErrorTable}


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
            return f"{place}: unknown key. {suggestion(found['loc'][-1], table.model_fields)}"
        case "missing":
            return f"{place}: missing. A model needs name, [parameters], [variances] and [error]."
        case "model_type" if rest:
            return (
                f'{place}: not a table. Write {rest[0]} = {{ unit = "...", range = [low, high] }}.'
            )
        case "model_type" | "dict_type":
            return f"{place}: not a table. Write [{first}] on a line, with its keys below."
        case "too_long" if first == "parameters":
            return f"[parameters]: over {MAX_LINES} lines. Simplify the model."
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
