"""What can be wrong with a model whose keys and types are right."""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tdmjax.model.formula import suggestion
from tdmjax.model.graph import Graph
from tdmjax.model.schema import (
    MISSING,
    CovariateTable,
    ErrorTable,
    ModelFile,
    eta_names,
    variance_problems,
)
from tdmjax.model.scope import Scope, declared_factor
from tdmjax.model.structure import DOSE_PARAMETER
from tdmjax.model.system import System
from tdmjax.units import HOURS, MILLIGRAMS, MILLIGRAMS_PER_LITRE, STANDARD_COVARIATES, unit_factor

MAX_ETAS = 50

_NEEDS = {
    "Q": ("V2",),
    "V2": ("Q",),
    "Q3": ("Q", "V3"),
    "V3": ("V2", "Q3"),
    "F2": ("KA",),
    "ALAG2": ("KA",),
}
_STRUCTURE = (
    "One compartment is CL and V, a second adds Q and V2, and a third Q3 and V3. KA adds a depot, "
    "which makes the central compartment CMT 2. F1, F2, ALAG1 and ALAG2 apply to doses by CMT."
)
# What other programs call PK parameters. Left unused, such a line was meant to have an effect.
_LOOKS_LIKE_A_PARAMETER = re.compile(
    r"CL|KA|V[CP]?\d?|QP?\d?|K\d\d|[FDRS]\d|F|FBIO|BIO|[AT]?LAG\d?|VMAX|KM", re.IGNORECASE
)


def table_problems(file: ModelFile) -> Iterator[str]:
    """The problems that show without reading a formula."""
    yield from _covariate_problems(file.covariates)
    yield from _name_problems(file)
    yield from () if file.equations else _structure_problems(file.parameters)
    yield from _compartment_problems(file)
    yield from _number_problems(file)
    yield from _eta_problems(file)
    yield from _output_problems(file)


def line_problems(scope: Scope, system: System, roots: Collection[str]) -> Iterator[str]:
    """What would have no effect, and parameters that no patient could have.

    `roots` are the places whose formulas the `system` is made of.
    """
    file, graph, reached = scope.file, scope.graph, scope.reached_from(roots)
    for name, node in system.parameters.items():
        if graph.reads(node, "state"):
            yield f"[parameters] {name}: it reads an amount, which needs [equations]. Write those."
        elif not file.equations or DOSE_PARAMETER.fullmatch(name):
            yield from _constant_problems(name, scope, node)
    for number, node in system.initial.items():
        if graph.reads(node, "state"):
            yield f"[initial] {file.states[number - 1]}: it reads an amount. Use parameters alone."
    if file.follows_nonmem:  # a stream's etas, thetas and compartments are known by their numbers
        return
    for name in [x for x in file.etas if x not in reached]:
        yield f"[variances] {name}: its eta reaches no PK parameter. Use {name}, or remove it."
    for title in ("parameters", "thetas", "equations"):
        for name in [x for x in getattr(file, title) if x not in {*reached, *file.etas}]:
            if (
                title == "parameters"
                and not file.equations
                and _LOOKS_LIKE_A_PARAMETER.fullmatch(name)
            ):
                yield f"[parameters] {name}: not a PK parameter, and no line uses it. {_STRUCTURE}"
            else:
                yield f"[{title}] {name}: it reaches no prediction or error. Use it, or remove it."


def _constant_problems(name: str, scope: Scope, node: int) -> Iterator[str]:
    graph: Graph = scope.graph
    if graph.reads(node, "covariate", "record", "previous", "time"):
        return
    read = dict.fromkeys(("multiplier", "factor"), lambda _: np.float64(1))
    read |= {"number": np.float64, "theta": lambda key: np.float64(scope.file.values[key])}
    with np.errstate(all="ignore"):
        (value,) = graph.program([node]).run(read, np)
    if not (0 < value < np.inf or (value == 0 and DOSE_PARAMETER.fullmatch(name))):
        yield f"[parameters] {name}: it comes to {value:g}. It must be a positive, finite number."


def _name_problems(file: ModelFile) -> Iterator[str]:
    seen = set() if file.equations else set(file.states)
    for title in ("thetas", "parameters", "equations"):
        for name in getattr(file, title):
            if not name.isidentifier():
                yield f"[{title}] {name!r}: not a name. Use a letter, then letters, digits or _."
            if name in seen:
                yield f"[{title}] {name}: a theta, line or compartment has this name. Rename one."
            seen.add(name)


def _compartment_problems(file: ModelFile) -> Iterator[str]:
    dosing, names = file.dosing, file.compartments
    dosable = names if file.equations else names[: file.central]
    places = {f"[dosing] {key}": getattr(dosing, key) for key in ("default", "central")}
    places |= {
        f"[dosing] {key}.{x}": x for key in ("duration", "rate") for x in getattr(dosing, key)
    }
    for place, name in (places | {f"[initial] {name}": name for name in file.initial}).items():
        if name is not None and name not in dosable:
            yield f"{place}: {name} is no compartment that takes drug. {suggestion(name, dosable)}"
    if not file.equations and (file.initial or dosing.default or dosing.central):
        yield "[initial], and default and central of [dosing], need [equations]. Remove them."
    if (dosing.transits or dosing.transit_rate) and (file.equations or "KA" not in file.parameters):
        yield "[dosing] transits: they lie behind a depot. Give KA, or write them as equations."
    if dosing.transit_rate and not dosing.transits:
        yield "[dosing] transit_rate: there are no transits. Give their number."
    for name in () if file.follows_nonmem else dosing.duration.keys() & dosing.rate:
        yield f"[dosing]: {name} has both a duration and a rate. Keep one."


def _number_problems(file: ModelFile) -> Iterator[str]:
    for name, theta in file.thetas.items():
        if not theta.lower <= theta.value <= theta.upper:
            yield f"[thetas] {name}: {theta.value:g} is outside its bounds. Move it, or them."
    kinds = {"dose": MILLIGRAMS, "level": MILLIGRAMS_PER_LITRE, "time": HOURS}
    for key, unit in file.declared.model_dump(exclude_none=True).items():
        if unit_factor(kinds[key], unit) is None:
            yield f"[units] {key}: {unit!r} is not one of its units. {suggestion(unit, kinds[key])}"
    if (trough := file.monitoring.trough) and trough[0] >= trough[1]:
        yield f"[monitoring] trough: the range {trough} holds no value. Write [lowest, highest]."


def _output_problems(file: ModelFile) -> Iterator[str]:
    errors = {
        title if table is not file.error else "error": table for title, table in file.errors.items()
    }
    for title, table in errors.items():
        yield from [f"error: {MISSING}"] if table is None else _error_problems(title, table)
    if file.error and "error" not in errors:
        yield "[error]: every output has an error of its own. Remove this table."
    if len({table.is_log for table in errors.values() if table}) > 1:
        yield "[outputs]: all errors are on the log scale, or none. Use proportional_sd for log_sd."
    has_default = [not x.prediction for x in file.outputs.values()] or [True]
    if any(has_default) and file.equations and "V" not in file.parameters:
        yield '[outputs]: no line V gives a concentration. Add it, or a formula: level = "A / VC".'


def _covariate_problems(covariates: Mapping[str, CovariateTable]) -> Iterator[str]:
    columns = [name.upper() for name in covariates]
    for name, table in covariates.items():
        column, place = name.upper(), f"[covariates] {name}"
        if name != column and columns.count(column) > 1:
            yield f"{place}: it is listed twice, in different letter case. Keep one."
        if declared_factor(column, table.unit) is None:
            remedy = suggestion(str(table.unit), STANDARD_COVARIATES[column].factors)
            yield f"{place}: {table.unit!r} is not a unit of {column}. {remedy}"
        if table.range and not table.range[0] <= table.range[1]:
            yield f"{place}: the range {table.range} holds no value. Write [lowest, highest]."


def _structure_problems(lines: Collection[str]) -> Iterator[str]:
    for name in ("CL", "V"):
        if name not in lines:
            aliases = [line for line in lines if line.upper() in (name, f"{name}1", f"{name}C")]
            remedy = f"Rename {aliases[0]} to {name}." if aliases else _STRUCTURE
            yield f"[parameters] {name}: missing. {remedy}"
    for name in lines:
        if absent := [other for other in _NEEDS.get(name, ()) if other not in lines]:
            yield f"[parameters] {name}: it needs {' and '.join(absent)}. {_STRUCTURE}"


def _eta_problems(file: ModelFile) -> Iterator[str]:
    tables = {"variances": file.variances, "occasion_variances": file.occasion_variances}
    if len(eta_names(*tables.values())) > MAX_ETAS:
        yield f"[variances]: over {MAX_ETAS} etas. Simplify the model."
        return
    for title, table in tables.items():
        for name in eta_names(table):
            if name not in file.parameters and not re.fullmatch(r"eta_\w+", name):
                remedy = suggestion(name, file.parameters)
                yield (
                    f"[{title}] {name}: not a line of [parameters]. {remedy} An eta that formulas "
                    "read is named eta_ and then its own name."
                )
            elif name not in file.parameters and name.removeprefix("eta_") in file.etas:
                yield f"[{title}] {name}: {name[4:]} has an eta of that name already. Rename it."
        yield from variance_problems(title, table)
    for key in [*file.estimation.fixed, *(key for keys in file.estimation.same for key in keys)]:
        if key not in file.variances | file.occasion_variances:
            remedy = suggestion(key, file.variances)
            yield f"[estimation]: {key} is no key of the variances. {remedy}"


def _error_problems(title: str, error: ErrorTable) -> Iterator[str]:
    plain = error.additive_sd or error.proportional_sd
    if error.variance:
        if plain or error.log_sd or error.form not in (None, "log"):
            yield f'[{title}] variance: it stands alone, or with form = "log". Remove the rest.'
    elif not plain and not error.log_sd:
        yield f"[{title}]: every SD is zero. Give additive_sd, proportional_sd or both, or log_sd."
    elif plain and error.log_sd:
        yield f"[{title}] log_sd: it stands alone. Remove it, or additive_sd and proportional_sd."
    elif error.form and (error.form == "log") != bool(error.log_sd):
        yield f'[{title}] form: "{error.form}" does not go with the SDs given. Remove it.'
