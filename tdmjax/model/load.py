"""From a library name or a model file to a PopulationModel."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from tdmjax.errors import InputError
from tdmjax.model import population, schema
from tdmjax.model.checks import line_problems, table_problems
from tdmjax.model.formula import Scope, declared_factor, suggestion
from tdmjax.model.program import Operation, Program
from tdmjax.units import STANDARD_COVARIATES

_LIBRARY = Path(__file__).with_name("library")
MAX_CHARACTERS = 50_000


ModelArgument: TypeAlias = str | os.PathLike[str] | population.PopulationModel
"""A library name, a model file, or a loaded model."""
ModelsArgument: TypeAlias = ModelArgument | Sequence[ModelArgument] | None


def library_names() -> list[str]:
    """The names of the built-in models, in alphabetical order."""
    return sorted(path.stem for path in _LIBRARY.glob("*.toml"))


def load_model(
    model: str | os.PathLike[str] | population.PopulationModel,
) -> population.PopulationModel:
    """The model with this library name, in any letter case, or in this file."""
    if isinstance(model, population.PopulationModel):
        return model
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model: a {type(model).__name__} is not a model. "
            "Give a library name, or the path of a model file."
        )
    if isinstance(model, str) and model.lower() in library_names():
        return parse_model(_read(_LIBRARY / f"{model.lower()}.toml"), model)
    return parse_model(_read(Path(model)), str(model))


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        remedy = suggestion(path.stem, library_names())
        raise InputError(f"{path} is neither a file nor a library model. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a model file.") from None


def parse_model(text: str, source: str = "the model") -> population.PopulationModel:
    """The model that `text` describes, or an InputError that lists the problems of `source`."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source} is over {MAX_CHARACTERS:,} characters. Is it a model file?")
    file = schema.read_tables(text, source)
    if problems := list(schema.support_problems(file)):
        raise InputError.listing(source, problems)
    file, support = schema.as_random_effects(file)
    etas = schema.eta_names(file.variances, file.occasion_variances)
    scope, formula_problems = _translate(file, etas)
    problems = [*table_problems(file), *formula_problems]
    if problems := problems or list(line_problems(scope.steps, scope.defined, etas)):
        raise InputError.listing(source, problems)
    term_program, structure = split(scope.steps, scope.defined)
    return population.PopulationModel(
        **file.model_dump(include=schema.PROSE),
        text=text,
        structure=structure,
        etas=etas,
        omega=support.covariance() if support else schema.covariance_matrix(file.variances, etas),
        occasion_omega=schema.covariance_matrix(file.occasion_variances, etas),
        support=support,
        error=_residual_error(file.error),
        covariates=term_program.inputs("covariate"),
        ranges=_ranges(file.covariates),
        units={
            name.upper(): table.unit
            for name, table in file.covariates.items()
            if table.unit and name.upper() not in STANDARD_COVARIATES
        },
        term_program=term_program,
    )


def _translate(file: schema.ModelFile, etas: Sequence[str]) -> tuple[Scope, list[str]]:
    scope = Scope(file.parameters, {name.upper(): t.unit for name, t in file.covariates.items()})
    problems = []
    for name, formula in file.parameters.items():
        try:
            scope.define(name, formula, etas.index(name) if name in etas else None)
        except InputError as error:
            problems.append(f"[parameters] {name}: {error}")
    return scope, problems


def _residual_error(table: schema.ErrorTable) -> population.ResidualError:
    form = table.form or ("log" if table.log_sd else "summed-variances")
    return population.ResidualError(table.additive_sd, table.proportional_sd, table.log_sd, form)


def _ranges(covariates: Mapping[str, schema.CovariateTable]) -> dict[str, tuple[float, float]]:
    return {
        name.upper(): (table.range[0] * factor, table.range[1] * factor)
        for name, table in covariates.items()
        if table.range and (factor := declared_factor(name.upper(), table.unit))
    }


def split(
    steps: Sequence[Operation], lines: Mapping[str, int]
) -> tuple[Program, population.Structure]:
    """The program of the terms, and the structure that combines them with the etas."""
    names = tuple(name for name in population.PARAMETERS if name in lines)
    whole = Program.needed_for(steps, [lines[name] for name in names])
    random = _touched_by_etas(whole)
    terms, residual = _cut(whole, random)
    return terms, population.Structure(
        compartments=sum(name in names for name in population.DISPOSITION_PARAMETERS) // 2,
        oral="KA" in names,
        dose_parameters=frozenset(names) & frozenset(population.DOSE_PARAMETERS),
        random=frozenset(n for n, i in zip(names, whole.results, strict=True) if i in random),
        names=names,
        program=residual,
    )


def _touched_by_etas(program: Program) -> set[int]:
    touched: set[int] = set()
    for position, step in enumerate(program.steps):
        if step.operation == "multiplier" or touched.intersection(step.operands):
            touched.add(position)
    return touched


def _cut(whole: Program, random: set[int]) -> tuple[Program, Program]:
    """Each use of an eta-free step is its own term, so that sharing one changes no structure."""
    steps = list(whole.steps)

    def use(position: int) -> int:
        if position in random:
            return position
        steps.append(Operation("term", key=position))
        return len(steps) - 1

    for position in random:
        steps[position] = steps[position]._replace(
            operands=tuple(map(use, steps[position].operands))
        )
    residual = Program.needed_for(steps, [use(position) for position in whole.results])
    return _number_terms(whole, residual)


def _number_terms(whole: Program, residual: Program) -> tuple[Program, Program]:
    sources: list[int] = []
    steps = list(residual.steps)
    for position, step in enumerate(steps):
        if step.operation == "term":
            steps[position] = Operation("term", key=len(sources))
            sources.append(step.key)
    return Program.needed_for(whole.steps, sources), Program(tuple(steps), residual.results)
