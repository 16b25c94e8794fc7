"""The tables and keys of a model file, and the types of their values."""

import tomllib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tdmjax.errors import InputError
from tdmjax.model.formula import suggestion

MAX_LINES = 200

Finite = Annotated[float, Field(allow_inf_nan=False)]
Spread = Annotated[Finite, Field(ge=0)]
Positive = Annotated[Finite, Field(gt=0)]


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
