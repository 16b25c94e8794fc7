"""What $INPUT and $DATA say of a stream's data file."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tdmjax.model.nonmem.records import Record, Records
from tdmjax.model.program import Program

RESERVED = (
    "ID",
    "L1",
    "TIME",
    "DV",
    "MDV",
    "EVID",
    "AMT",
    "RATE",
    "SS",
    "II",
    "ADDL",
    "CMT",
    "PCMT",
)
DATES = ("DATE", "DAT1", "DAT2", "DAT3")
RELATIONS = {
    **dict.fromkeys((".EQ.", ".EQN.", "==", "="), "equal"),
    **dict.fromkeys((".NE.", ".NEN.", "/="), "not_equal"),
    **dict.fromkeys((".LE.", "<="), "less_equal"),
    **dict.fromkeys((".GE.", ">="), "greater_equal"),
    **dict.fromkeys((".LT.", "<"), "less"),
    **dict.fromkeys((".GT.", ">"), "greater"),
}
_UNSUPPORTED = ("L2", "CONT", "RAW_", "MRG_", "RPT_", "REPL_")
_IDLE = (
    "WIDE",
    "NOWIDE",
    "CHECKOUT",
    "CHECKDATA",
    "REWIND",
    "NOREWIND",
    "LRECL",
    "BLANKOK",
    "NOOPEN",
)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_OPTION = re.compile(
    rf"([A-Za-z]\w*)(?:\s*=?\s*(\([^)]*\)|{_QUOTED})|\s*=\s*(\S+?),?(?!\S))?|[^\s,]\S*"
)
_CONDITION = re.compile(
    rf"(?i)\s*(\w+)\s*({'|'.join(map(re.escape, RELATIONS))}|\s)\s*({_QUOTED}|[^\s,]+)\s*"
)


class Column(NamedTuple):
    """`names` are its label and any synonym, a reserved one first."""

    names: tuple[str, ...]
    dropped: bool


class Condition(NamedTuple):
    """A test of one column. NONMEM compares text unless the test is `numeric`."""

    column: int
    operation: str
    value: str
    numeric: bool
    written: str


@dataclass(frozen=True)
class DataRules:
    """How to read the stream's data.

    Attributes
    ----------
    comments : the characters that mark a line to be left out. An @ stands for any letter.
    conditions, accepts : a row that meets any of them is left out, or else only such are kept.
    records : how many rows to read, if not all.
    null : what an empty cell means.
    last_2000s : the highest two-digit year that is in the 2000s.
    is_logged : whether DV is the logarithm of a level.
    censoring : from a row's data to its CENS and its limit on the scale of DV, if there is M3.
    """

    path: Path
    columns: tuple[Column, ...]
    comments: str = "#"
    conditions: tuple[Condition, ...] = ()
    accepts: bool = False
    records: int | None = None
    null: str = "0"
    last_2000s: int = 50
    is_logged: bool = False
    censoring: Program | None = field(default=None, repr=False)

    @property
    def items(self) -> dict[str, str]:
        """For each name that code may use, the first name of its column."""
        return {name: x.names[0] for x in self.columns if not x.dropped for name in x.names}


def read_data_rules(records: Records, folder: Path) -> DataRules:
    columns, data = _columns(records.required("INPUT")), records.required("DATA")
    file = re.match(rf"\s*({_QUOTED}|[^\s,]+)", data.text)
    if file is None or "\0" in file[1]:
        raise data.error("it names no file. Give the data's path first.")
    rules: dict = {"comments": "", "conditions": ()}
    for option in _OPTION.finditer(data.text, file.end()):
        name, value = (option[1] or "").upper(), option[2] or option[3] or ""
        line, unquoted = data.line_at(option.start()), value.strip("'\"") or value[1:2]
        word = next(
            (
                x
                for x in ("IGNORE", "ACCEPT", "RECORDS", "NULL", "LAST20", *_IDLE)
                if len(name) > 2 and x.startswith(name)
            ),
            None,
        )
        if word in ("IGNORE", "ACCEPT") and value.startswith("("):
            if rules.setdefault("accepts", word == "ACCEPT") != (word == "ACCEPT"):
                raise line.error("IGNORE and ACCEPT both have conditions. Use one of the two.")
            own = Record("DATA", [line])
            rules["conditions"] += tuple(
                _condition(x, columns, own) for x in value[1:-1].split(",")
            )
        elif word == "IGNORE" and len(unquoted) == 1:
            rules["comments"] += unquoted
        elif word == "NULL" and re.fullmatch(r"[.\d ]", unquoted):
            rules["null"] = unquoted if unquoted.isdigit() else "0"
        elif word in ("RECORDS", "LAST20") and re.fullmatch(r"-?\d{1,9}", value):
            rules["records" if word == "RECORDS" else "last_2000s"] = int(value)
        elif word not in _IDLE:
            raise line.error(
                f"the option {option[0][:40]} is not supported. Remove it, and prepare the file so."
            )
    rules["comments"] = rules["comments"] or "#"
    written = file[1].strip("'\"")
    return DataRules(
        folder / (PureWindowsPath(written).as_posix() if "\\" in written else written),
        columns,
        **rules,
    )


def _columns(record: Record) -> tuple[Column, ...]:
    columns: list[Column] = []
    for entry in re.finditer(r"[^\s,=]+(?:\s*=\s*[^\s,]*)?|=", record.text.upper()):
        labels, line = [x.strip() for x in entry[0].split("=")], record.line_at(entry.start())
        if not all(re.fullmatch(r"[A-Z][A-Z0-9_]*", label) for label in labels):
            raise line.error(f"{entry[0][:30]!r} is not a label. Write NAME, or NAME=SYNONYM.")
        names = ["ID" if x == "L1" else x for x in labels if x not in ("DROP", "SKIP")]
        column = Column(
            tuple(sorted(names, key=lambda x: x not in (*RESERVED, *DATES))),
            len(names) < len(labels),
        )
        for name in () if column.dropped else names:
            if name in _UNSUPPORTED:
                raise line.error(
                    f"the data item {name} is not supported. Write {name}=DROP if it is idle."
                )
            if any(name in other.names and not other.dropped for other in columns):
                raise line.error(f"{name} labels two columns. Rename one, or DROP it.")
        columns.append(column)
    for name in ("ID", "TIME", "DV"):
        if not any(name in x.names and not x.dropped for x in columns):
            raise record.error(f"there is no {name}. Label that column.")
    return tuple(columns)


def _condition(text: str, columns: tuple[Column, ...], record: Record) -> Condition:
    found = _CONDITION.fullmatch(text)
    named = [i for i, column in enumerate(columns) if found and found[1].upper() in column.names]
    if found is None or not named:
        raise record.error(
            f"({text.strip()[:40]}) tests no column of $INPUT. Write a test such as (FLAG.EQ.1)."
        )
    relation, value = found[2].upper().strip() or "=", found[3].strip("'\"")
    numeric = relation in (".EQN.", ".NEN.") or RELATIONS[relation] not in ("equal", "not_equal")
    if not re.fullmatch(
        r"(?i)[-+]?(\d+\.?\d*|\.\d+)([ED][-+]?\d+)?" if numeric else r"(?i)(?!.*\.(AND|OR)\.).*",
        value,
    ):
        raise record.error(
            f"({text.strip()[:40]}) is not one test against a value. Part tests with commas."
        )
    # The value may be a patient's, and this text goes into the manifest.
    return Condition(named[0], RELATIONS[relation], value, numeric, found[1].upper())
