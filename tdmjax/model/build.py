"""From the tables of a model file to a PopulationModel."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tdmjax.errors import InputError
from tdmjax.model import schema
from tdmjax.model.checks import line_problems, table_problems
from tdmjax.model.graph import Graph
from tdmjax.model.population import Carried, Monitoring, PopulationModel
from tdmjax.model.residual import observed, usual_error
from tdmjax.model.scope import Scope, declared_factor
from tdmjax.model.split import split
from tdmjax.model.structure import DISPOSITION_PARAMETERS, PARAMETERS, Structure
from tdmjax.model.system import (
    System,
    as_closed_form,
    as_equations,
    states_reaching,
    stays_positive,
)
from tdmjax.units import STANDARD_COVARIATES

# The power of time in the unit of each kind of parameter that has one.
_TIME_POWERS = {"CL": -1, "Q": -1, "KA": -1, "ALAG": 1, "D": 1, "R": -1}


def build_model(file: schema.ModelFile, text: str, source: str) -> PopulationModel:
    """The model, or an InputError that lists the problems of `source`."""
    if problems := list(schema.support_problems(file)):
        raise InputError.listing(source, problems)
    file, support = schema.as_random_effects(file)
    reader = _Reader(file)
    problems = list(table_problems(file))
    system = reader.system()
    problems += reader.problems
    if problems := problems or list(line_problems(reader.scope, system, reader.roots)):
        raise InputError.listing(source, problems)
    try:
        error, is_exact = usual_error(reader.scope, *system.observed)
        system = _in_fastest_form(reader, replace(system, variance=None) if is_exact else system)
        system, carried = _with_carried(reader.scope, system)
        term_program, structure = split(system)
    except InputError as problem:
        raise InputError.listing(source, problem.problems) from None
    programs, keys = [term_program, *(carried or ())[1:]], carried.keys if carried else ()
    covariates = (name for x in programs for name in x.inputs("covariate") if name not in keys)
    return PopulationModel(
        **file.model_dump(include=schema.PROSE),
        text=text,
        structure=structure,
        etas=tuple(x if x in file.parameters else x.removeprefix("eta_") for x in file.etas),
        omega=support.covariance()
        if support
        else schema.covariance_matrix(file.variances, file.etas),
        occasion_omega=schema.covariance_matrix(file.occasion_variances, file.etas),
        support=support,
        error=error,
        covariates=tuple(dict.fromkeys(covariates)),
        ranges=_ranges(file.covariates),
        units={
            name.upper(): table.unit
            for name, table in file.covariates.items()
            if table.unit and name.upper() not in STANDARD_COVARIATES
        },
        term_program=term_program,
        carried=carried,
        thetas=file.values,
        drug_units=file.units,
        monitoring=_monitoring(file),
        follows_nonmem=file.follows_nonmem,
        counts_implied_doses=not file.follows_nonmem,
        models_every_bolus=not file.follows_nonmem,
        interaction=file.estimation.interaction,
        laplace=file.estimation.laplace,
        output_column=(file.output_column or "DVID" * (len(file.outputs) > 1)).upper() or None,
        outputs=tuple(file.outputs),
        stays_positive=stays_positive(system, file.values),
        sampled=_sampled(file, structure),
    )


class _Reader:
    """Translates every formula of a file, and goes on past one that is wrong.

    Attributes
    ----------
    roots : the places that act whether or not a formula reads them.
    """

    def __init__(self, file: schema.ModelFile) -> None:
        self.file, self.scope = file, Scope(file)
        self.graph: Graph = self.scope.graph
        self.problems: list[str] = []
        self.roots = {"outputs", file.compartments[file.default_compartment - 1]}
        self.transit_rate: int | None = None

    def system(self) -> System:
        file, graph, hours = self.file, self.graph, self.file.units.hours
        for name, formula in file.parameters.items():
            try:
                self.scope.define(name, formula)
            except InputError as error:
                self.problems.append(f"[parameters] {name}: {error}")
        graph.allow_derived()
        # A line past the limit of operations has no value at all.
        for name in file.parameters:
            self.scope.defined.setdefault(name, graph.number(1))
        rates, initial = (self._by_compartment(title) for title in ("equations", "initial"))
        if (formula := file.dosing.transit_rate) is not None:
            self.transit_rate = graph.scaled(
                self._root("dosing", "transit_rate", formula), 1 / hours
            )
        prediction, variance = observed(self.scope, self._root)
        others = [x for x in range(1, len(file.compartments) + 1) if x != file.central]
        numbers = (file.central, *others[file.central - 1 :], *others[: file.central - 1])
        dosable = numbers if rates else range(1, file.central + 1)
        dosed = tuple(dict.fromkeys([file.default_compartment, *dosable]))
        parameters = dict(self._parameters())
        rates = {number: graph.scaled(node, 1 / hours) for number, node in rates.items()}
        return System(graph, numbers, dosed, parameters, prediction, variance, rates, initial)

    def _formula(self, place: str, title: str, key: str, formula: object) -> int:
        try:
            return self.scope.value(place, formula)
        except InputError as error:
            self.problems.append(f"[{title}] {key}: {error}")
            return self.graph.number(1)

    def _root(self, title: str, key: str, formula: object) -> int:
        return self._formula("outputs", title, key, formula)

    def _by_compartment(self, title: str) -> dict[int, int]:
        """In mg. A compartment's formulas act only if its amount does."""
        names, formulas = self.file.compartments, getattr(self.file, title)
        return {
            number: self.graph.scaled(
                self._formula(x, title, x, formulas[x]), self.file.units.milligrams
            )
            for number, x in enumerate(names, 1)
            if x in formulas
        }

    def _parameters(self) -> Iterator[tuple[str, int]]:
        """In L, mg and hours."""
        file, graph, lines = self.file, self.graph, self.scope.defined
        count = len(file.compartments) if file.equations else 2
        of_doses = [f"{kind}{number}" for kind in ("F", "ALAG") for number in range(1, count + 1)]
        own = [
            x for x in (*(() if file.equations else PARAMETERS), *of_doses) if x in file.parameters
        ]
        self.roots.update(own)
        named = {name: lines[name] for name in own}
        if file.equations:
            roles = {role: lines[name] for name, role in file.roles.items()}
            named |= {role: node for role, node in roles.items() if not graph.reads(node, "state")}
        for number, name in enumerate(file.compartments, 1):
            for kind, key in (("D", "duration"), ("R", "rate")):
                if name in (table := getattr(file.dosing, key)):
                    named[f"{kind}{number}"] = self._root("dosing", f"{key}.{name}", table[name])
        for name, node in named.items():
            kind = name.rstrip("0123456789")
            factor = file.units.hours ** _TIME_POWERS.get(kind, 0)
            yield name, graph.scaled(node, factor * (file.units.milligrams if kind == "R" else 1))


def _in_fastest_form(reader: _Reader, system: System) -> System:
    """Closed wherever it can be, and without the compartments that no level depends on."""
    file, graph = reader.file, system.graph
    if not system.rates:
        moving = [system.parameters.get(name) for name in (*DISPOSITION_PARAMETERS, "KA")]
        moves = any(node is not None and graph.reads(node, "time") for node in moving)
        if moves or file.dosing.transits or not file.closed_form:
            return as_equations(system, file.dosing.transits, reader.transit_rate)
        return system
    live = states_reaching(graph, system.rates, system.observed) | {file.central, system.dosed[0]}
    live |= states_reaching(graph, system.rates, [system.rates[number] for number in live])
    rates, initial = (
        {x: y for x, y in table.items() if x in live} for table in (system.rates, system.initial)
    )
    system = replace(
        system,
        numbers=tuple(filter(live.__contains__, system.numbers)),
        rates=rates,
        initial=initial,
    )
    return as_closed_form(system, file.values) if file.closed_form else system


def _with_carried(scope: Scope, system: System) -> tuple[System, Carried | None]:
    """Each `previous` as one more column: of the records if it reads any, or else a covariate."""
    graph, lines = system.graph, {}

    def closure(nodes: list[int]) -> dict[int, int]:
        found: dict[int, int] = {}
        while new := [x for x in graph.inputs(nodes, "previous") if x not in found]:
            found |= {node: scope.defined[graph[node].key] for node in new}
            nodes = [found[node] for node in new]
        return found

    if not (lines := closure(system.nodes())):
        return system, None
    columns = {}
    for node, line in lines.items():
        name = graph[node].key
        if graph.reads(line, "multiplier", "state", "time"):
            raise InputError(
                f"[parameters] {name}: previous({name}) needs a line that no eta, amount or TIME "
                "touches. Carry only data, such as AMT and RECORD_TIME."
            )
        of_records = any(graph.reads(x, "record") for x in closure([node]).values())
        columns[node] = graph.add("record" if of_records else "covariate", key=f"previous {name}")
    following = graph.with_inputs(graph.substituted(list(lines.values()), columns), "factor", 1)
    new = dict(zip(system.nodes(), graph.substituted(system.nodes(), columns), strict=True))
    keys = tuple(graph[node].key for node in columns.values())
    return system.mapped(new), Carried(keys, graph.program(following))


def _sampled(file: schema.ModelFile, structure: Structure) -> tuple[int, ...]:
    if file.sampled is not None:
        return tuple(file.sampled)
    return structure.prediction.inputs("state") if structure.prediction else (structure.central,)


def _monitoring(file: schema.ModelFile) -> Monitoring:
    table, units = file.monitoring, file.units
    factors = dict.fromkeys(("margin", "level"), units.milligrams_per_litre)
    factors |= {"dose": units.milligrams} | dict.fromkeys(("interval", "infusion"), units.hours)
    given = table.model_dump(exclude_none=True)
    usual = Monitoring(**{key: given[key] * factors[key] for key in given.keys() & factors})
    if table.trough is None:
        return usual
    low, high = (end * units.milligrams_per_litre for end in table.trough)
    return usual._replace(trough=(low, high), level=usual.level or (low + high) / 2)


def _ranges(covariates: Mapping[str, schema.CovariateTable]) -> dict[str, tuple[float, float]]:
    return {
        name.upper(): (table.range[0] * factor, table.range[1] * factor)
        for name, table in covariates.items()
        if table.range and (factor := declared_factor(name.upper(), table.unit))
    }
