"""A control stream cut into its records, and the grammar of their code and numbers."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lark import Lark, Tree, UnexpectedInput

from tdmjax.errors import InputError

MAX_LINES, MAX_LINE_LENGTH, MAX_NESTING = 5_000, 2_000, 50

_READ = "PROBLEM INPUT DATA SUBROUTINES MODEL PK DES ERROR THETA OMEGA SIGMA ESTIMATION ABBREVIATED"
# These change neither the model nor its data.
_IDLE = "TABLE COVARIANCE SCATTERPLOT SIZES TOL SIMULATION WARNINGS ETAS PHIS NONPARAMETRIC DESIGN"
_SPELLINGS = {
    **{"INFILE": "DATA", "SUBS": "SUBROUTINES", "ESTM": "ESTIMATION", "ESTIMATE": "ESTIMATION"},
    **{"COVR": "COVARIANCE", "SIML": "SIMULATION", "SIMULATE": "SIMULATION", "THTA": "THETA"},
    **{"THETAS": "THETA", "OMEGAS": "OMEGA", "SIGMAS": "SIGMA", "INPT": "INPUT", "TABLES": "TABLE"},
}
_REMEDIES = {
    "MIX": "a mixture is not supported. Give each subpopulation a stream of its own.",
    "PRED": "a model without compartments is not supported. Write it with $PK and $ERROR.",
    "PRIOR": "a prior on the population is not supported. Remove it and its values.",
    "MSFI": "that file cannot be read. Write the values in $THETA, $OMEGA and $SIGMA.",
}

_GRAMMAR = r"""
statement: assignment | "IF" "(" test ")" (assignment | exit) -> if_line | exit
    | "IF" "(" test ")" "THEN" -> if_then | ("ELSEIF" | "ELSE" "IF") "(" test ")" "THEN" -> else_if
    | "ELSE" -> otherwise | ("ENDIF" | "END" "IF") -> end_if
assignment: NAME ["(" (NUMBER | NAME) ")"] "=" sum
exit: "EXIT" NUMBER*
?test: all | test ".OR." all -> logical_or
?all: negation | all ".AND." negation -> logical_and
?negation: relation | ".NOT." negation -> logical_not
?relation: sum | sum RELATION sum
?sum: product | sum "+" product -> add | sum "-" product -> subtract
?product: signed | product "*" signed -> multiply | product "/" signed -> divide
?signed: power | "-" signed -> negative | "+" signed -> positive
?power: atom | atom "**" signed -> power
?atom: NUMBER -> number | NAME -> name | NAME "(" sum ("," sum)* ")" -> call | "(" test ")"

values: (item | ",")*
?item: VALUE | LABEL | NAME | group
group: "(" (VALUE | NAME | COMMA)* ")" [REPEAT]

RELATION: /\.(EQN?|NEN?|LT|LE|GT|GE)\./ | "==" | "/=" | "<=" | ">=" | "<" | ">"
NUMBER: /(\d+(\.(?![A-Z]{2,3}\.)\d*)?|\.\d+)([ED][-+]?\d+)?/
VALUE.2: /[-+]?((\d+\.?\d*|\.\d+)([ED][-+]?\d+)?|INF(INITY)?\b)/
LABEL.3: /[A-Z]\w*\s*=/
REPEAT.3: /X\s*\d+\b/
NAME: /[A-Z][A-Z0-9_]*/
COMMA: ","
%ignore /\s+/
"""


class Line(NamedTuple):
    """A line of a record, without its comment."""

    record: str
    number: int
    text: str

    def error(self, problem: str) -> InputError:
        return InputError(f"${self.record}, line {self.number}: {problem}")

    @property
    def quoted(self) -> str:
        return '"' + "".join(x if x.isprintable() else " " for x in self.text.strip()[:60]) + '"'


class Record(NamedTuple):
    """Its first line is what follows its name."""

    name: str
    lines: list[Line]

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)

    def line_at(self, position: int) -> Line:
        """The line that holds this character of `text`."""
        return self.lines[self.text.count("\n", 0, max(position, 0))]

    def error(self, problem: str) -> InputError:
        return self.lines[0].error(problem)


class Records(list[Record]):
    def named(self, name: str) -> list[Record]:
        return [record for record in self if record.name == name]

    def joined(self, name: str) -> Record | None:
        """A record that is given again goes on where it stopped."""
        lines = [line for record in self.named(name) for line in record.lines]
        return Record(name, lines) if lines else None

    def required(self, name: str) -> Record:
        if (record := self.joined(name)) is None:
            raise InputError(f"it has no ${name} record. Give a whole control stream.")
        return record


def read_records(text: str) -> Records:
    records, lines = Records(), re.split(r"\r\n?|\n", text.rstrip("\x1a\r\n "))
    if len(lines) > MAX_LINES:
        raise InputError(f"it has over {MAX_LINES:,} lines. Is it a control stream?")
    for number, whole in enumerate(lines, 1):
        written = whole.partition(";")[0]
        if opening := re.match(r"\s*\$([A-Za-z]*)", written):
            name, written = _record_name(opening[1].upper(), number), written[opening.end() :]
            records.append(Record(name, []))
        if records:
            records[-1].lines.append(Line(records[-1].name, number, written))
        elif written.strip():
            raise InputError(
                f"line {number}: text stands before the first record. Put a ; before it."
            )
    for record in records.named("PROBLEM")[1:]:
        raise record.error("a second problem is not supported. Keep one in each stream.")
    return records


def _record_name(written: str, number: int) -> str:
    for spelling, name in ({x: x for x in (*_READ.split(), *_IDLE.split())} | _SPELLINGS).items():
        if spelling.startswith(written) and (len(written) >= 3 or written == spelling):
            return name
    known = next((x for x in _REMEDIES if written.startswith(x)), "")
    remedy = _REMEDIES.get(known, "this record is not supported. Remove it, or correct its name.")
    raise Line(written[:20], number, "").error(remedy)


def statements(record: Record) -> Iterator[Line]:
    """The lines of code in upper case, each joined with those that continue it."""
    held: Line | None = None
    for line in record.lines:
        text = line.text.strip().upper()
        held = (
            line._replace(text=text)
            if held is None
            else held._replace(text=held.text[:-1] + " " + text.lstrip("&"))
        )
        if len(held.text) > MAX_LINE_LENGTH:
            raise held.error(f"it is over {MAX_LINE_LENGTH:,} characters long. Split it.")
        if not held.text.endswith("&"):
            yield from [held] if held.text else []
            held = None
    if held is not None:
        raise held.error("it ends in &, but nothing follows. Remove that.")


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=["statement", "values"])


def parse_statement(line: Line) -> Tree | None:
    """None if the line is no assignment, IF or EXIT."""
    try:
        return _parser().parse(line.text, "statement")
    except UnexpectedInput:
        return None


def parse_values(record: Record) -> Tree:
    try:
        return _parser().parse(record.text.upper(), "values")
    except UnexpectedInput as error:
        line = record.line_at(error.pos_in_stream or 0)
        raise line.error(
            f"{line.quoted} cannot be read. Write values such as (0, 1.5) FIX."
        ) from None


def as_float(text: str) -> float:
    """Fortran writes an exponent with D too."""
    return float(text.upper().replace("D", "E"))
