"""A control stream as the text of a model file, with the rules for its data. Start here."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tdmjax.errors import InputError
from tdmjax.model.nonmem import compartments as kinetics
from tdmjax.model.nonmem.abbreviations import Abbreviations
from tdmjax.model.nonmem.code import Code
from tdmjax.model.nonmem.data_rules import DataRules, read_data_rules
from tdmjax.model.nonmem.estimates import (
    Block,
    Estimates,
    matrix_of,
    read_estimates,
    with_final_estimates,
)
from tdmjax.model.nonmem.records import Records, read_records
from tdmjax.model.nonmem.residual import read_residual
from tdmjax.model.nonmem.writing import Writer, as_toml
from tdmjax.model.schema import ROLES
from tdmjax.model.structure import DOSE_PARAMETER, PARAMETERS
from tdmjax.model.system import states_reaching

# What a file beside the stream may say of it.
_DECLARED = (
    *("drug", "source", "population", "confirmation", "closed_form", "output_column"),
    *("units", "covariates", "monitoring"),
)
# Expectation-maximisation and sampling always have interaction, unless they are told not to.
_CLASSICAL = re.compile(r"0|1|ZER\w*|COND?\w*|HYB\w*")
_DATA = "covariate", "record"


@dataclass(frozen=True)
class Stream:
    """`text` is the model file that it comes to, and `files` are all that were read for that."""

    text: str
    data: DataRules
    notices: tuple[str, ...]
    files: tuple[Path, ...]


def read_stream(text: str, path: Path, final: bool = True) -> Stream:
    """With the `final` estimates of the .ext file beside it, if there is one."""
    try:
        return _stream(read_records(text), path, final)
    except InputError as error:
        raise InputError.listing(str(path), error.problems) from None


def _stream(records: Records, path: Path, final: bool) -> Stream:
    data, estimates = read_data_rules(records, path.parent), read_estimates(records)
    ext, beside = path.with_suffix(".ext"), path.with_suffix(".units.toml")
    found = (
        with_final_estimates(estimates, _read(ext), ext.name) if final and ext.is_file() else None
    )
    origin = f"the final estimates of {ext.name}" if found else f"the values written in {path.name}"
    if final and ext.is_file() and not found:
        origin += f", since {ext.name} has no final estimates"
    translation, declared = _Translation(records, data, found or estimates), _declared(beside)
    heading = {"name": path.stem, "notes": f"It has {origin}.", "conventions": "nonmem"}
    tables = heading | translation.tables()
    tables["estimation"] = _estimation(records) | translation.constraints()
    tables |= declared | {"covariates": tables["covariates"] | declared["covariates"]}
    notices = [f"it is applied with {origin}.", *translation.code.notices]
    files = (path, *filter(Path.is_file, (ext, beside)))
    return Stream(as_toml(tables), translation.data, tuple(notices), files)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}. Move it away.") from None


def _declared(path: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(_read(path)) if path.is_file() else {}
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path.name} is not valid TOML: {error}. Put text in quotes.") from None
    for key, value in tables.items():
        if key not in _DECLARED or (key == "covariates" and not isinstance(value, dict)):
            raise InputError(
                f"{path.name}: {key} cannot be declared so. Use {', '.join(_DECLARED)}."
            )
    return tables | {
        "covariates": {name.upper(): x for name, x in tables.get("covariates", {}).items()}
    }


def _estimation(records: Records) -> dict[str, bool]:
    """The options of the last $ESTIMATION. Each keeps its value from one record to the next."""
    method, chosen = "0" if records.named("ESTIMATION") else "", dict[str, bool]()
    for record in records.named("ESTIMATION"):
        for word, value in re.findall(r"([-\w]+)(?:\s*=\s*(\S+))?", record.text.upper()):
            method = (
                value.rstrip(",")
                if len(word) > 2 and "METHOD".startswith(word) and value
                else method
            )
            if word in ("-2LL", "-2LOGLIKELIHOOD") or (
                len(word) > 2 and "LIKELIHOOD".startswith(word)
            ):
                raise record.error(
                    f"{word} is not supported. Give Y as a level, with F_FLAG for M3."
                )
            for key, name in (("interaction", "INTERACTION"), ("laplace", "LAPLACIAN")):
                own = word.removeprefix("NO").replace("LAPLACE", "LAPLAC")
                if len(own) > 2 and name.startswith(own):
                    chosen[key] = not word.startswith("NO")
    is_classical = bool(_CLASSICAL.fullmatch(method))
    return {
        "interaction": chosen.get("interaction", not is_classical),
        "laplace": chosen.get("laplace", False),
    }


class _Translation:
    """Runs a stream's code, and keeps of it what a level depends on."""

    def __init__(self, records: Records, data: DataRules, estimates: Estimates) -> None:
        self.estimates, self.layout = estimates, kinetics.read_compartments(records)
        layout, abbreviations = self.layout, Abbreviations(records, data.items)
        self.code = code = Code(data.items, estimates, layout.names, abbreviations)
        graph, error = code.graph, records.required("ERROR")
        code.run(records.required("PK"))
        named = kinetics.closed_parameters(code, layout) if layout.is_closed else {}
        named |= {x: node for x, node in code.variables.items() if self._is_of_doses(x)}
        code.run(records.joined("DES"))
        rates = {} if layout.is_closed else kinetics.rates_of(code, layout)
        initial = {
            x: code.variables[f"A_0({x})"]
            for x in range(1, len(layout.names) + 1)
            if f"A_0({x})" in code.variables
        }
        self._before_error = len(graph)
        code.variables["F"] = graph.add("scaled")
        code.run(error)
        if "Y" not in code.lines:
            raise error.error("it does not set Y. Give a line such as Y = F + F * EPS(1).")
        graph.allow_derived()
        self.sampled = self._sampled(initial) if graph.reads(code.variables["Y"], "scaled") else []
        code.with_input(graph.add("scaled"), self._scaled())
        y, flag = code.variables["Y"], code.variables.get("F_FLAG", graph.number(0))
        (y, flag, *nodes), self.carriable = code.settled(
            [y, flag, *named.values(), *rates.values(), *initial.values()]
        )
        settled = iter(nodes)
        self.named: dict[str, int] = {name: next(settled) for name in named}
        self.rates, self.initial = ({x: next(settled) for x in table} for table in (rates, initial))
        self.residual = read_residual(
            graph, y, flag, estimates.sigma, self._values(), code.lines["Y"]
        )
        if self.initial and layout.is_closed:
            self.rates = kinetics.closed_rates(graph, layout, self.named)
        self._drop_idle_compartments()
        censoring = self.residual.censoring
        self.data = replace(
            data,
            is_logged=self.residual.is_logged,
            censoring=(censoring and graph.program(censoring)) or None,
        )

    def _is_of_doses(self, name: str) -> bool:
        found, layout = DOSE_PARAMETER.fullmatch(name), self.layout
        return bool(
            found and int(found[2]) <= (layout.observed if layout.is_closed else len(layout.names))
        )

    def _sampled(self, initial: dict[int, int]) -> list[int]:
        """The compartments for which F may be asked: those of which the stream shows it knows."""
        graph, layout, cmt = self.code.graph, self.layout, self.code.graph.add("record", key="CMT")
        tests = (
            graph[x].operands
            for x in graph.needed([self.code.variables["Y"]])
            if cmt in graph[x].operands
        )
        tested = {graph.constant(x) for operands in tests for x in operands}
        return [
            number
            for number in range(1, len(layout.names) + 1)
            if number in (layout.observed, *initial, *tested) or f"S{number}" in self.code.variables
        ]

    def _scaled(self) -> int:
        """F: the amount in the record's compartment, over that compartment's scale."""
        graph, layout = self.code.graph, self.layout

        def of(number: int) -> int:
            scale, amount = (
                kinetics.scale_of(self.code, layout, number),
                graph.add("state", key=number),
            )
            return amount if scale is None else graph.make("divide", amount, scale)

        value = of(layout.observed)
        for number in sorted({*self.sampled} - {layout.observed}):
            is_this = graph.make("equal", graph.add("record", key="CMT"), graph.number(number))
            value = graph.make("where", is_this, of(number), value)
        return value

    def _drop_idle_compartments(self) -> None:
        """One that only adds up an AUC, say, would have no steady state."""
        live = states_reaching(self.code.graph, self.rates, list(self.residual[:2]))
        self.rates = {
            x: node if x in live else self.code.graph.number(0) for x, node in self.rates.items()
        }
        self.initial = {x: node for x, node in self.initial.items() if x in live}

    def _values(self) -> dict[str, float]:
        values = {f"THETA{i}": x.value for i, x in enumerate(self.estimates.thetas, 1)}
        for name, blocks in (("OMEGA", self.estimates.omega), ("SIGMA", self.estimates.sigma)):
            values |= {
                f"{name}_{i + 1}_{j + 1}": x for (i, j), x in np.ndenumerate(matrix_of(blocks))
            }
        return values

    def _carried(self, results: list[int]) -> dict[str, int]:
        """The variables whose values from the record before reach `results`."""
        graph, carried = self.code.graph, dict[str, int]()
        while names := [
            graph[x].key for x in graph.inputs(results, "previous") if graph[x].key not in carried
        ]:
            for name in names:
                if name not in self.carriable:
                    raise self.code.unusable(name)
                carried[name] = self.carriable[name]
            results = [carried[name] for name in names]
        return carried

    def tables(self) -> dict[str, Any]:
        graph, layout, residual = self.code.graph, self.layout, self.residual
        inputs = {x: node for x, node in self.named.items() if re.fullmatch(r"[DR]\d+", x)}
        lines = {
            x: node
            for x, node in self.named.items()
            if x not in inputs and not (self.rates and x in PARAMETERS)
        }
        results = [*residual[:2], *self.rates.values(), *self.initial.values(), *inputs.values()]
        carried = self._carried([*results, *lines.values()])
        everything = [*results, *lines.values(), *carried.values()]
        covariates = [graph[x].key for x in graph.inputs(everything, "covariate")]
        if "DV" in covariates:
            raise self.code.unusable("DV")
        if any(graph.reads(node, "epsilon") for node in everything):
            raise layout.record.error("an EPS reaches the kinetics. Use it only in $ERROR.")
        writer = Writer(graph, layout.names)
        names = {name: writer.free_name(name) for name in carried}
        lines |= {names[x]: node for x, node in carried.items()}
        writer.write(results, lines, self._hints(), names)
        states, formula = writer.states, writer.formula
        dosing: dict[str, Any] = (
            {"default": states[layout.dosed], "central": states[layout.observed]}
            if self.rates
            else {}
        )
        for key, kind in (("duration", "D"), ("rate", "R")):
            own = {states[int(x[1:])]: formula(node) for x, node in inputs.items() if x[0] == kind}
            dosing |= {key: own} if own else {}
        column = self._output_column()
        return (
            {"sampled": self.sampled}
            | ({"output_column": column} if column else {})
            | {
                "covariates": {name: {} for name in covariates},
                "thetas": dict(self._thetas(everything)),
                "parameters": writer.lines,
                "equations": {states[x]: formula(node) for x, node in self.rates.items()},
                "initial": {states[x]: formula(node) for x, node in self.initial.items()},
                "dosing": dosing,
                "outputs": {"level": formula(residual.prediction)},
                "error": {"variance": formula(residual.variance)}
                | ({"form": "log"} if residual.is_logged else {}),
                "variances": {
                    key: value
                    for block in _by_block(self.estimates.omega)
                    for key, value in block.items()
                },
            }
        )

    def _hints(self) -> dict[int, str]:
        """A name for each value. Of several, that by which a filter finds CL or V comes first."""
        graph, last = self.code.graph, self.code.variables
        hints = {
            node: name if last[name] == node else f"{name}_0"
            for name, node in reversed(self.code.assigned)
            if graph[node].operands and not re.fullmatch(r"(DADT|A_0)\(.*", name)
        }
        roles = [x for names in ROLES.values() for x in names if x in last and self.rates]
        return hints | {last[name]: name for name in reversed(roles)}

    def _thetas(self, results: list[int]) -> Iterator[tuple[str, dict[str, Any]]]:
        graph, estimates = self.code.graph, self.estimates
        for number, theta in enumerate(estimates.thetas, 1):
            given = {
                key: x for key, x in theta._asdict().items() if x is not False and np.isfinite(x)
            }
            yield f"THETA{number}", given
        fixed = np.array([block.fixed for block in estimates.sigma for _ in block.matrix])
        read, sigma = (
            {graph[x].key for x in graph.inputs(results, "theta")},
            matrix_of(estimates.sigma),
        )
        for i, j in zip(*np.tril_indices(len(sigma)), strict=True):
            if (name := f"SIGMA_{i + 1}_{j + 1}") in read or i == j:
                entry = {"value": float(sigma[i, j])} | ({"lower": 0.0} if i == j else {})
                yield name, entry | ({"fixed": True} if fixed[i] or not sigma[i, j] else {})

    def _output_column(self) -> str | None:
        """The data item by which $ERROR chooses what is measured."""
        graph, prediction = self.code.graph, self.residual.prediction
        tested, others = set(), set()
        for node in graph.needed([prediction]):
            operation, operands, _ = graph[node]
            if node >= self._before_error and operation in ("equal", "not_equal"):
                tested |= {graph[x].key for x in operands if graph[x].operation in _DATA}
            elif operation == "where":
                first, second = ({*graph.inputs([x], "state")} for x in operands[1:])
                if first and second and first != second:
                    others |= {graph[x].key for y in _DATA for x in graph.inputs([operands[0]], y)}
        chosen = [x for x in ("DVID", "CMT") if x in tested | others]
        return next(iter(chosen + sorted(others - {"EVID", "MDV", "AMT", "RECORD_TIME"})), None)

    def constraints(self) -> dict[str, list]:
        """The variances that estimation leaves alone, and those that it keeps equal."""
        blocks, fixed, same = self.estimates.omega, list[str](), list[list[str]]()
        group: list[list[str]] = []
        for block, entries in zip(blocks, _by_block(blocks), strict=True):
            fixed += entries if block.fixed else []
            if not block.same:
                same += (group := [[] for _ in entries])
            for keys, key in zip(group, entries, strict=True):
                keys.append(key)
        return {
            key: x for key, x in (("fixed", fixed), ("same", [x for x in same if len(x) > 1])) if x
        }


def _by_block(blocks: list[Block]) -> Iterator[dict[str, float]]:
    """The entries of `[variances]`."""
    first = 1
    for block in blocks:
        yield {
            f"eta_{first + j}" + f",eta_{first + i}" * bool(i != j): float(block.matrix[i, j])
            for i, j in zip(*np.tril_indices(len(block.matrix)), strict=True)
            if i == j or block.matrix[i, j]
        }
        first += len(block.matrix)
