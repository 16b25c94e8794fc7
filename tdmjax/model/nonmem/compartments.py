"""What $SUBROUTINES and $MODEL say, and the kinetics that a stream's variables then give."""

import re
from typing import NamedTuple

from tdmjax.model.graph import Graph
from tdmjax.model.nonmem.code import Code
from tdmjax.model.nonmem.records import Record, Records
from tdmjax.model.schema import MAX_STATES
from tdmjax.model.structure import PERIPHERALS
from tdmjax.model.system import System, as_equations, first_order_rates

# For each ADVAN in closed form: its compartments besides a depot, and whether it has one.
_CLOSED = {1: (1, False), 2: (1, True), 3: (2, False), 4: (2, True), 11: (3, False), 12: (3, True)}
_SATURABLE, _LINEAR, _EQUATIONS = 10, (5, 7), (6, 8, 9, 13, 14, 15)
_TRANS = {1: (1, 2), 2: (1, 3, 4, 5, 6), 3: (1, 4, 6)}
_ATTRIBUTES = (
    "DEFDOSE",
    "DEFOBSERVATION",
    "NOOFF",
    "NODOSE",
    "INITIALOFF",
    "EQUILIBRIUM",
    "EXCLUDE",
)


class Compartments(NamedTuple):
    """`names` are in the order of CMT; `dosed` and `observed` are the default ones."""

    advan: int
    trans: int
    names: list[str]
    dosed: int
    observed: int
    record: Record

    @property
    def is_closed(self) -> bool:
        return self.advan in _CLOSED


def read_compartments(records: Records) -> Compartments:
    record, chosen = records.required("SUBROUTINES"), {"ADVAN": 0, "TRANS": 1}
    text = re.sub(r"\s*=\s*|(?<=TOL)\s+(?=\d)", "=", record.text.upper())
    for option in re.findall(r"[^\s,]+", text):
        if found := re.fullmatch(r"(?:SUB\w*=)?(?:\w+=)??(ADVAN|TRANS)=?(\d{1,2})", option):
            chosen[found[1]] = int(found[2])
        elif not re.fullmatch(r"(A|SS|SSA)?TOLC?=?\d+|SS=?(SS)?\d+|DP|DOUBLE", option):
            raise record.error(
                f"{option[:30]} is not supported. Give an ADVAN, a TRANS and any TOL."
            )
    advan, trans = chosen.values()
    if advan not in (*_CLOSED, _SATURABLE, *_LINEAR, *_EQUATIONS):
        raise record.error("it names no ADVAN from 1 to 15. Give one.")
    count, oral = _CLOSED.get(advan, (1, False))
    if trans not in (_TRANS[count] if advan in _CLOSED else (1,)):
        raise record.error(f"ADVAN{advan} has no TRANS{trans}. Correct it.")
    if (advan in _EQUATIONS) != bool(records.named("DES")):
        raise record.error(
            "$DES goes with ADVAN6, 8, 9 and 13 to 15, and only with those. Correct one."
        )
    if advan in (*_LINEAR, *_EQUATIONS):
        return Compartments(advan, trans, *_model(records.required("MODEL")), record)
    names = ["DEPOT", "CENTRAL", "PERIPHERAL", "PERIPHERAL2"][1 - oral : count + 1]
    return Compartments(advan, trans, names, 1, 1 + oral, record)


def _model(record: Record) -> tuple[list[str], int, int]:
    names, count, marked = list[str](), 0, dict[str, list[int]]()
    options = r"""([A-Z]+)(?:\s*=?\s*\(([^()]*)\)|\s*=\s*("[^"]*"|'[^']*'|\w+))?|[^\s,]+"""
    for option in re.finditer(options, record.text.upper()):
        word, value, line = (
            option[1] or "",
            option[2] or option[3] or "",
            record.line_at(option.start()),
        )
        if len(word) > 2 and "COMPARTMENT".startswith(word):
            parts = [x.strip("'\"") for x in re.findall(r""""[^"]*"|'[^']*'|[^\s,]+""", value)]
            attributes = [
                next((x for x in _ATTRIBUTES if len(part) > 3 and x.startswith(part)), None)
                for part in parts
            ]
            if None in attributes[1:] or {"EQUILIBRIUM", "EXCLUDE"} & set(attributes):
                raise line.error(
                    f"{line.quoted} has an attribute that is not supported. Remove it."
                )
            names.append(parts[0] if parts and attributes[0] is None else "")
            for attribute in filter(None, attributes):
                marked.setdefault(attribute, []).append(len(names))
        elif re.fullmatch(r"NC(OM\w*|M)", word) and re.fullmatch(r"\d{1,4}", value):
            count = int(value)
        elif not (word.startswith("NPAR") or (word.startswith("NEQ") and value == "0")):
            raise line.error(
                f"{option[0][:30]} is not supported. List each compartment as COMP=(NAME)."
            )
    if not 0 < max(count, len(names)) <= MAX_STATES:
        raise record.error(f"it must have from 1 to {MAX_STATES} compartments. Correct it.")
    names += [""] * (count - len(names))
    dosable = [x for x in range(1, len(names) + 1) if x not in marked.get("NODOSE", ())] or [1]
    dosed, observed = (
        marked.get(attribute, [names.index(name) + 1 if name in names else first])[0]
        for attribute, name, first in (
            ("DEFDOSE", "DEPOT", dosable[0]),
            ("DEFOBSERVATION", "CENTRAL", 1),
        )
    )
    if set(marked.get("INITIALOFF", ())) - {dosed}:
        raise record.error("a compartment that starts off is not supported. Remove INITIALOFF.")
    return names, dosed, observed


def scale_of(code: Code, compartments: Compartments, number: int) -> int | None:
    own = code.variables.get(f"S{number}")
    return code.variables.get("SC") if own is None and number == compartments.observed else own


def closed_parameters(code: Code, compartments: Compartments) -> dict[str, int]:
    """CL, V and the other parameters of a model file, from those of any TRANS."""
    (count, oral), graph, trans = _CLOSED[compartments.advan], code.graph, compartments.trans
    central, read = compartments.observed, _Reader(code, compartments)
    others = range(central + 1, central + count)
    named = {"KA": read("KA")} if oral else {}
    if trans in (2, 3, 4):
        named |= {"CL": read("CL"), "V": read(*["V", f"V{central}"][:: -1 if trans == 4 else 1])}
        for number, (flow, size) in zip(others, PERIPHERALS, strict=False):
            named[flow] = read(f"Q{number}" if count == 3 else "Q")
            named[size] = (
                graph.make("subtract", read("VSS"), named["V"])
                if trans == 3
                else read(f"V{number}")
            )
        return named
    if trans == 1:
        elimination = read("K", f"K{central}0", f"K{central}T0")
        transfers = [(read(f"K{central}{x}"), read(f"K{x}{central}")) for x in others]
    else:
        elimination, transfers = _from_exponents(
            graph, read, [f"K{x}{central}" for x in others], trans
        )
    # Rate constants need no volume, so the one that gives a concentration is taken.
    volumes = [code.variables.get(name) for name in (f"V{central}", "VC", "V")]
    volume = next(
        x
        for x in (*volumes, scale_of(code, compartments, central), graph.number(1))
        if x is not None
    )
    named |= {"CL": graph.make("multiply", elimination, volume), "V": volume}
    for (out, back), (flow, size) in zip(transfers, PERIPHERALS, strict=False):
        named[flow] = graph.make("multiply", out, volume)
        named[size] = graph.make("divide", named[flow], back)
    return named


class _Reader(NamedTuple):
    code: Code
    compartments: Compartments

    def __call__(self, *names: str) -> int:
        """The first of these variables that $PK sets."""
        for name in names:
            if name in self.code.variables:
                return self.code.variables[name]
        advan, trans = self.compartments[:2]
        raise self.compartments.record.error(
            f"ADVAN{advan} TRANS{trans} needs {names[0]}. Set it in $PK."
        )


def _from_exponents(
    graph: Graph, read: _Reader, returns: list[str], trans: int
) -> tuple[int, list[tuple[int, int]]]:
    """The rate constants of TRANS5 and 6, from the roots of the characteristic polynomial p.

    k10 is the product of the roots over that of the kj1, and k1j is -p(kj1) over the derivative
    at kj1 of x times the product of (kj1 - x), up to sign.
    """
    make, roots = graph.make, [read(x) for x in ("ALPHA", "BETA", "GAMMA")[: len(returns) + 1]]
    if trans == 5:
        weighted = make("add", make("multiply", read("AOB"), roots[1]), roots[0])
        backs = [make("divide", weighted, make("add", read("AOB"), graph.number(1)))]
    else:
        backs = [read(name) for name in returns]
    transfers = []
    for place, back in enumerate(backs):
        above = graph.fold("multiply", [make("subtract", root, back) for root in roots])
        gaps = [make("subtract", other, back) for other in backs[:place] + backs[place + 1 :]]
        transfers.append(
            (make("negative", make("divide", above, graph.fold("multiply", [back, *gaps]))), back)
        )
    return make("divide", graph.fold("multiply", roots), graph.fold("multiply", backs)), transfers


def closed_rates(graph: Graph, compartments: Compartments, named: dict[str, int]) -> dict[int, int]:
    """The equations of a closed form, which initial amounts need."""
    numbers = sorted(range(1, len(compartments.names) + 1), key=lambda x: x < compartments.observed)
    return dict(
        sorted(as_equations(System(graph, tuple(numbers), (1,), named, 0, None)).rates.items())
    )


def rates_of(code: Code, compartments: Compartments) -> dict[int, int]:
    """The derivative of each amount, for an ADVAN that has no closed form here."""
    graph, numbers = code.graph, tuple(range(1, len(compartments.names) + 1))
    if compartments.advan == _SATURABLE:
        read, amount = _Reader(code, compartments), graph.add("state", key=1)
        constant = graph.make("divide", read("VM"), graph.make("add", read("KM"), amount))
        return first_order_rates(graph, numbers, [(1, 0, constant)])
    if compartments.advan in _LINEAR:
        flows = [
            (*ends, node)
            for name, node in code.variables.items()
            if (ends := _ends(code, name, len(numbers)))
        ]
        return first_order_rates(graph, numbers, flows)
    return {x: code.variables.get(f"DADT({x})", graph.number(0)) for x in numbers}


def _ends(code: Code, name: str, count: int) -> tuple[int, int] | None:
    """The source and destination of a rate constant such as K12 or K1T2, if the name is one."""
    if found := re.fullmatch(r"K(\d{1,3})T(\d{1,3})", name):
        readings = [found.groups()]
    elif re.fullmatch(r"K\d{2,4}", name):
        readings = [(name[1:cut], name[cut:]) for cut in range(2, len(name))]
    else:
        return None
    pairs = {(int(a), int(b)) for a, b in readings if b == "0" or b[0] != "0"}
    pairs = {(a, b) for a, b in pairs if 1 <= a <= count and b <= count + 1 and a != b}
    if len(pairs) > 1:
        raise code.lines[name].error(f"{name} could join either of two pairs. Write it as K1T12.")
    return pairs.pop() if pairs else None
