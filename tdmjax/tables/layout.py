"""Opening a table, whatever it is stored in, and matching its headings to our names."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.errors import InputError
from tdmjax.tables.account import Account, Findings
from tdmjax.tables.cells import cell_text, normal_form
from tdmjax.tables.headings import (
    DATE_ORDERS,
    HOSPITAL,
    INTERVALS,
    KNOWN_COVARIATES,
    ROUTES,
    TIME_FORMAT,
    UNIT_COLUMNS,
    Vocabulary,
    ending_unit,
    name_and_unit,
    units_in,
)
from tdmjax.tables.mapping import Mapping, TableMapping
from tdmjax.tables.source import (
    PARQUET,
    PLACE,
    TOP_ROWS,
    HeaderScore,
    Source,
    open_parquet,
    typed_source,
)
from tdmjax.units import unit_factor

MOST_COLUMNS = 2000
END_DATE = "END_DATE"
_MONOLIX = {"EVENT_ID": "EVID", "OBSERVATION_ID": "DVID"}
# In brackets after a name, these say how a value was obtained and are no unit.
_METHOD = re.compile(
    r"(?i)c-?g|(cockcroft|ckd.?epi|mdrd|schwartz|jelliffe)[^/]*"
    r"|calc(ulated)?|estimated|measured|baseline|serum|plasma"
)
_ROW_NUMBERS = re.compile(r"|UNNAMED_\d+|__INDEX_LEVEL_\d+__")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class Layout:
    """A table whose columns have their names. The name of one that is not read starts with #.

    `units` is the row under the header, if that holds units. `unread` are covariates that keep
    their names but are left out of the batches.
    """

    source: Source
    rules: TableMapping
    mapping: Mapping
    vocabulary: Vocabulary
    names: list[str]
    units: list[str] = field(default_factory=list)
    unread: frozenset[str] = frozenset()

    def ours(self, heading: str) -> str | None:
        """The name of the column that the mapping refers to, by our name or by the file's."""
        name, written = _plain(heading), [_plain(x) for x in self.source.header]
        if name in self.names:
            return name
        return self.names[written.index(name)] if name in written else None

    def heading(self, name: str) -> str:
        """What the file calls a column."""
        return self.source.header[self.names.index(name)]

    def unit(self, name: str) -> str | None:
        """The unit that the mapping or else the table gives. A format such as hh:mm is none."""
        for heading, unit in self.rules.units.items():
            if name in (_plain(heading), self.ours(heading)):
                return unit
        stated = self.stated(name) if name in self.names else ""
        return stated if stated and not re.search(TIME_FORMAT, stated) else None

    def stated(self, name: str) -> str:
        """The unit or format in a column's heading, or else under it."""
        written, bracketed = name_and_unit(self.heading(name))
        below = self.units[self.names.index(name)] if self.units else ""
        if bracketed and not _METHOD.fullmatch(bracketed):
            return bracketed
        ending = ending_unit(written, name) if written != name else None
        return self.vocabulary.meaning(written)[1] or below or ending or ""

    @property
    def routes(self) -> list[str]:
        """The columns that give a dose's route, the one that decides first."""
        worded = [name for name in ROUTES if name in self.names]
        return [name for name in ("ADM", *worded[:1]) if name in self.names]

    @property
    def copies(self) -> dict[str, str]:
        """For each column that repeats the heading of one that is read, that one."""
        header = [heading.strip() for heading in self.source.header]
        firsts = [self.names[header.index(heading)] for heading in header]
        return {
            x: first
            for x, first in zip(self.names, firsts, strict=True)
            if x != first and first[0] != "#"
        }

    @property
    def c_column(self) -> str | None:
        """A column headed C that is not the first, where an index or a folder's column lands."""
        later = zip(self.names[1:], self.source.header[1:], strict=True)
        return next((name for name, heading in later if _plain(heading) == "C"), None)

    @property
    def is_pmetrics(self) -> bool:
        """Pmetrics alone calls the level OUT."""
        return "DV" in self.names and _plain(self.heading("DV")) == "OUT"

    @property
    def covariates(self) -> list[str]:
        """The columns that are read as covariates."""
        others = {*self.vocabulary.fields, *UNIT_COLUMNS.values(), *self.unread}
        others |= {END_DATE} if "END" in others else set()
        return [x for x in self.names if x not in others and x[0] != "#"]

    @property
    def filters(self) -> list[str]:
        """The columns that decide whether a row is read at all."""
        named = [self.ours(heading) for heading in [*self.rules.keep, *self.rules.drop]]
        return [self.names[0], *filter(None, [self.c_column, *named])]

    def batches(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The named columns, or all that are read, and those that filter rows."""
        read = [x for x in self.names if x[0] != "#" or self.source.is_typed_in]
        names = names or [x for x in [*read, *self.copies] if x not in self.unread]
        positions = sorted({self.names.index(name) for name in [*names, *self.filters]})
        for table in self.source.batches(positions):
            renamed = [self.names[i] for i in positions] + table.column_names[len(positions) :]
            yield table.rename_columns(renamed)


def open_layout(
    table: Path | pd.DataFrame,
    role: str,
    vocabulary: Vocabulary,
    mapping: Mapping,
    own: TableMapping,
    account: Account,
) -> Layout:
    """Open a table. The columns that its `own` part of the mapping names must be in it."""
    rules = own if own is mapping else mapping.for_table(own)
    known = {*vocabulary.fields, *vocabulary.aliases, *KNOWN_COVARIATES}
    known |= {_plain(heading) for heading in rules.columns.values()}

    def score(cells: Sequence[str]) -> int:
        return len(known & {_plain(cell) for cell in cells[:MOST_COLUMNS]})

    source = open_source(table, role, rules, score, account.findings)
    if not 0 < len(source.header) <= MOST_COLUMNS:
        count = f"{len(source.header):,} columns" if source.header else "nothing in it"
        raise InputError(
            f"{source.name} has {count}. Give a table of up to {MOST_COLUMNS:,} columns."
        )
    source = replace(source, header=[normal_form(heading) for heading in source.header])
    names = _names(source.header, rules, vocabulary)
    layout = Layout(source, rules, mapping, vocabulary, names, units_in(source.first_row, names))
    problems = [*_repeated(layout), *_two_units(layout), *unmatched(own, [layout])]
    if problems := [*problems, *_absent(layout, role)]:
        raise InputError.listing(source.name, problems)
    used = {*layout.filters[1:], *layout.copies} - {layout.c_column}
    for name, heading in zip(names, source.header, strict=True):
        if name[0] == "#" and name not in used and heading.strip():
            account.not_used(f"{source.name}: {heading}")
    return layout


def _plain(heading: str) -> str:
    return name_and_unit(normal_form(heading))[0]


def unmatched(rules: TableMapping, layouts: list[Layout]) -> Iterator[str]:
    """A problem for each column that the mapping names and none of the tables has."""
    written = {_plain(x) for layout in layouts for x in layout.source.header}
    for name, heading in rules.columns.items():
        if _plain(heading) not in written:
            yield (
                f'the mapping takes {name} from "{heading}", but there is no such column. '
                "Write our name on the left and the file's on the right."
            )
    units = [] if any("NAME" in layout.names for layout in layouts) else rules.units
    for heading in [*units, *rules.values, *rules.keep, *rules.drop, *rules.ignore, *rules.text]:
        if not any(layout.ours(heading) for layout in layouts):
            yield f'the mapping names "{heading}", but there is no such column. Correct the name.'


def _names(header: list[str], rules: TableMapping, vocabulary: Vocabulary) -> list[str]:
    written = [_plain(heading) for heading in header]
    mapped = {_plain(theirs): _plain(ours) for ours, theirs in rules.columns.items()}
    mapped = {theirs: ours for theirs, ours in mapped.items() if theirs in written}
    unread = {_plain(heading) for heading in rules.ignore} | set(mapped.values())
    unread |= {"C0", "C1", "C2", "C3"} if "OUT" in written else set()
    unread |= {"C"} if written[0] == "C" else set()
    free = [x for x in written if x not in unread and x not in mapped]
    taken = {*free, *mapped.values()}
    aliased = {x: name for x in free if (name := vocabulary.meaning(x)[0]) not in taken}
    # A database's event_id numbers its rows, whereas Monolix's EVENT ID is a code.
    coded = [x for x, heading in zip(written, header, strict=True) if "_" not in heading]
    for x in _MONOLIX.keys() & free & set(written if "OBSERVATION" in written else coded):
        if _MONOLIX[x] not in taken and "EVID" in vocabulary.fields:
            aliased[x] = _MONOLIX[x]
    present = taken | set(aliased.values())
    if "ID" not in present:
        aliased["PATIENT"] = "ID"
    if "TIME" in vocabulary.required and "TIME" not in present:
        aliased["DATE"] = "TIME"
    names = [mapped.get(x) or (aliased.get(x, x) if x in free else "") for x in written]
    names = _with_unit_columns(written, names)
    dates = {x: ours for x, ours in _date_headings(written, names).items() if x in free}
    names = [
        name if dates.get(x) in (None, *mapped.values()) else dates[x]
        for x, name in zip(written, names, strict=True)
    ]
    names = _each_once(header, names, rules)
    wanted = {*vocabulary.fields, *KNOWN_COVARIATES, *UNIT_COLUMNS.values(), *mapped.values()}
    wanted |= set(dates.values()) if "DATE" in vocabulary.fields else set()
    others = {
        x for x, count in Counter(names).items() if count == 1 and not _ROW_NUMBERS.fullmatch(x)
    }
    wanted |= others if vocabulary.open_ended else set()
    return [name if name in wanted else f"#{position}" for position, name in enumerate(names)]


def _date_headings(written: list[str], names: list[str]) -> dict[str, str]:
    """Beside a column `dose_time` that is TIME, `dose_date` is DATE."""
    dates = {"TIME": "DATE", "END": END_DATE}
    return {
        theirs.replace("TIME", "DATE") if "TIME" in theirs else f"{theirs}_DATE": dates[ours]
        for theirs, ours in zip(written, names, strict=True)
        if ours in dates and "DATE" not in theirs
    }


def _each_once(header: list[str], names: list[str], rules: TableMapping) -> list[str]:
    """No name for a heading's second copy, nor for `WT (lb)` if the mapping takes `WT (kg)`."""
    header = [heading.strip() for heading in header]
    chosen = {_plain(x): x for x in map(normal_form, rules.columns.values()) if x in header}
    return [
        name if header.index(x) == position and chosen.get(_plain(x), x) == x else ""
        for position, (x, name) in enumerate(zip(header, names, strict=True))
    ]


def _with_unit_columns(written: list[str], names: list[str]) -> list[str]:
    """Beside a column `weight` that is WT, `weight_units` or `weightu` is WT_UNIT."""
    units: dict[str, str] = {}
    for theirs, ours in zip(written, names, strict=True):
        name = "II" if ours in INTERVALS and "II" not in names else ours
        if name in UNIT_COLUMNS or (name and name != theirs):
            endings = ["_UNIT", "_UNITS", "_UOM", *(["U", "UNIT"] if name in UNIT_COLUMNS else [])]
            if f"{name}_UNIT" not in names:
                units |= {theirs + ending: f"{name}_UNIT" for ending in endings}
    return [units.get(name, name) for name in names]


def _repeated(layout: Layout) -> Iterator[str]:
    meanings = ["DATE" if name in DATE_ORDERS else name for name in layout.names]
    for name, count in Counter(meanings).items():
        if count > 1:
            pairs = zip(meanings, layout.source.header, strict=True)
            quoted = [f'"{heading}"' for x, heading in pairs if x == name]
            yield (
                f"{' and '.join(quoted)} could each be {name}. Remove one, or choose in the "
                f"mapping: columns = {{ {name} = {quoted[0]} }}."
            )


def _two_units(layout: Layout) -> Iterator[str]:
    for name, below in zip(layout.names, layout.units, strict=False):
        stated = layout.stated(name)
        if below and name in UNIT_COLUMNS and not unit_factor({stated: 1}, below):
            yield f'{name} is in "{stated}" by its heading and "{below}" below it. Remove one.'


def _absent(layout: Layout, role: str) -> Iterator[str]:
    section = f"{role}.columns" if role in HOSPITAL else "columns"
    listed = ", ".join(" ".join(heading.split())[:30] for heading in layout.source.header[:30])
    for name in layout.vocabulary.required:
        if name not in layout.names and not (name == "AMT" and {"RATE", "END"} <= {*layout.names}):
            yield (
                f"there is no {name} column among {listed}. Add one, or name it in the "
                f'mapping: [{section}] {name} = "its heading".'
                + " Values with no time belong in the patients table."
                * ((role, name) == ("covariates", "TIME"))
            )


def open_source(
    table: Path | pd.DataFrame,
    role: str,
    rules: TableMapping,
    score: HeaderScore,
    findings: Findings,
) -> Source:
    """Messages call a DataFrame by its `role`."""
    if isinstance(table, pd.DataFrame):
        return _open_frame(table, role, findings.first_place(role, "row"))
    with _explained(table.name):
        source = _open_path(table, rules, score, findings)

    def batches(positions: list[int]) -> Iterator[pa.Table]:
        with _explained(table.name):
            yield from source.batches(positions)

    return replace(source, batches=batches)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
        raise InputError(
            f"{name} cannot be read: {str(error)[:200]}. Check that it is whole, and that it is "
            "Parquet, xlsx or text in UTF-8."
        ) from None


def _open_path(path: Path, rules: TableMapping, score: HeaderScore, findings: Findings) -> Source:
    """The readers of text and workbooks load on demand, which a Parquet run never makes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir() or path.suffix.lower() in PARQUET:
        return open_parquet(path, findings)
    if path.suffix.lower() in WORKBOOKS:
        from tdmjax.tables.workbook import open_workbook

        name = f"{path.name} ({rules.sheet})" if rules.sheet else path.name
        return open_workbook(path, name, rules, score, findings.first_place(name, "row"))
    from tdmjax.tables.text_file import open_text

    return open_text(path, rules, score, findings.first_place(path.name, "line"))


def _open_frame(frame: pd.DataFrame, name: str, first_place: int) -> Source:
    """A named index comes after the columns, as it does in Parquet."""
    levels = [x for x in frame.index.names if x is not None and x not in frame.columns]
    columns = [column for _, column in frame.items()]
    columns += [frame.index.get_level_values(level).to_series() for level in levels]

    def batches(positions: list[int], rows: int = len(frame)) -> Iterator[pa.Table]:
        arrays = {str(i): _as_arrow(columns[i].iloc[:rows]) for i in positions}
        yield pa.table(arrays | {PLACE: np.arange(min(rows, len(frame))) + first_place + 1})

    top = next(batches(list(range(len(columns))), TOP_ROWS))
    return typed_source(name, [_heading(column.name) for column in columns], batches, top)


def _heading(label: object) -> str:
    """pandas reads a header and a row of units as pairs."""
    if not (isinstance(label, tuple) and len(label) == 2):
        return str(label)
    name, unit = map(str, label)
    return name if not unit or unit.startswith("Unnamed:") else f"{name} [{unit.strip('[]()')}]"


def _as_arrow(column: pd.Series) -> pa.Array:
    """Mixed Python objects, such as 12.4 beside "<5", are read as text.

    So are dates and times as objects, which Arrow would give the type and zone of the first.
    """
    kind = pd.api.types.infer_dtype(column) if column.dtype == object else None
    with suppress(pa.ArrowException, OverflowError, TypeError):
        if kind not in ("date", "datetime"):
            return pa.array(column, from_pandas=True)
    return pa.array(column.map(cell_text, na_action="ignore").astype("str"), from_pandas=True)
