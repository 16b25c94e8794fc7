"""Matching a table's headings to the names that tdmjax uses."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from tdmjax.cohort.account import Account
from tdmjax.cohort.files import open_source
from tdmjax.cohort.mapping import Mapping, TableMapping
from tdmjax.cohort.source import Source
from tdmjax.cohort.vocabulary import (
    DATE_ORDERS,
    HOSPITAL,
    KNOWN_COVARIATES,
    UNIT_COLUMNS,
    Vocabulary,
    name_and_unit,
    plain_name,
)
from tdmjax.errors import InputError

MOST_COLUMNS = 2000
_ROW_NUMBERS = re.compile(r"|UNNAMED_\d+|__INDEX_LEVEL_\d+__")


@dataclass(frozen=True)
class Layout:
    """A table whose columns have their names. The name of one that is not read starts with #."""

    source: Source
    rules: TableMapping
    mapping: Mapping
    vocabulary: Vocabulary
    names: list[str]

    def ours(self, heading: str) -> str | None:
        """The name of the column that the mapping refers to, by our name or by the file's."""
        name, written = plain_name(heading), [plain_name(x) for x in self.source.header]
        if name in self.names:
            return name
        return self.names[written.index(name)] if name in written else None

    def heading(self, name: str) -> str:
        """What the file calls a column."""
        return self.source.header[self.names.index(name)]

    def unit(self, name: str) -> str | None:
        """The unit that the mapping or else the heading gives."""
        for heading, unit in self.rules.units.items():
            if name in (plain_name(heading), self.ours(heading)):
                return unit
        if name not in self.names:
            return None
        written, bracketed = name_and_unit(self.heading(name))
        return self.vocabulary.meaning(written)[1] if bracketed is None else bracketed

    @property
    def is_pmetrics(self) -> bool:
        """Pmetrics alone calls the level OUT."""
        return "DV" in self.names and plain_name(self.heading("DV")) == "OUT"

    @property
    def covariates(self) -> list[str]:
        """The columns that are read as covariates."""
        others = {*self.vocabulary.fields, *UNIT_COLUMNS.values()}
        return [x for x in self.names if x not in others and x[0] != "#"]

    @property
    def filters(self) -> list[str]:
        """The columns that decide whether a row is read at all."""
        named = [self.ours(heading) for heading in [*self.rules.keep, *self.rules.drop]]
        return [*self.names[: self.source.is_typed_in], *filter(None, named)]

    def batches(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The named columns, or all that are read, and those that filter rows."""
        names = names or [x for x in self.names if x[0] != "#" or self.source.is_typed_in]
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
    known |= {plain_name(heading) for heading in rules.columns.values()}

    def score(cells: Sequence[str]) -> int:
        return len(known & {plain_name(cell) for cell in cells[:MOST_COLUMNS]})

    source = open_source(table, role, rules, score, account.findings)
    if not 0 < len(source.header) <= MOST_COLUMNS:
        count = f"{len(source.header):,} columns" if source.header else "nothing in it"
        raise InputError(
            f"{source.name} has {count}. Give a table of up to {MOST_COLUMNS:,} columns."
        )
    layout = Layout(source, rules, mapping, vocabulary, _names(source.header, rules, vocabulary))
    if problems := [*_repeated(layout), *unmatched(own, [layout]), *_absent(layout, role)]:
        raise InputError.listing(source.name, problems)
    for name, heading in zip(layout.names, source.header, strict=True):
        if name[0] == "#" and name not in layout.filters[source.is_typed_in :] and heading.strip():
            account.not_used(f"{source.name}: {heading}")
    return layout


def unmatched(rules: TableMapping, layouts: list[Layout]) -> Iterator[str]:
    """A problem for each column that the mapping names and none of the tables has."""
    written = {plain_name(x) for layout in layouts for x in layout.source.header}
    for name, heading in rules.columns.items():
        if plain_name(heading) not in written:
            yield (
                f'the mapping takes {name} from "{heading}", but there is no such column. '
                "Write our name on the left and the file's on the right."
            )
    units = [] if any("NAME" in layout.names for layout in layouts) else rules.units
    for heading in [*units, *rules.values, *rules.keep, *rules.drop, *rules.ignore, *rules.text]:
        if not any(layout.ours(heading) for layout in layouts):
            yield f'the mapping names "{heading}", but there is no such column. Correct the name.'


def _names(header: list[str], rules: TableMapping, vocabulary: Vocabulary) -> list[str]:
    written = [plain_name(heading) for heading in header]
    mapped = {plain_name(theirs): plain_name(ours) for ours, theirs in rules.columns.items()}
    mapped = {theirs: ours for theirs, ours in mapped.items() if theirs in written}
    unread = {plain_name(heading) for heading in rules.ignore} | set(mapped.values())
    unread |= {"C0", "C1", "C2", "C3"} if "OUT" in written else set()
    unread |= {"C"} if written[0] == "C" else set()
    free = [x for x in written if x not in unread and x not in mapped]
    taken = {*free, *mapped.values()}
    aliased = {x: name for x in free if (name := vocabulary.meaning(x)[0]) not in taken}
    present = taken | set(aliased.values())
    if "ID" not in present:
        aliased["PATIENT"] = "ID"
    if "TIME" in vocabulary.required and "TIME" not in present:
        aliased["DATE"] = "TIME"
    names = [mapped.get(x) or (aliased.get(x, x) if x in free else "") for x in written]
    names = _with_unit_columns(written, names)
    wanted = {*vocabulary.fields, *KNOWN_COVARIATES, *UNIT_COLUMNS.values(), *mapped.values()}
    return [
        name
        if name in wanted or (vocabulary.open_ended and not _ROW_NUMBERS.fullmatch(name))
        else f"#{position}"
        for position, name in enumerate(names)
    ]


def _with_unit_columns(written: list[str], names: list[str]) -> list[str]:
    """Beside a column `weight` that is WT, `weight_units` is WT_UNIT."""
    units = {
        f"{theirs}_{ending}": UNIT_COLUMNS[ours]
        for theirs, ours in zip(written, names, strict=True)
        for ending in ("UNIT", "UNITS", "UOM")
        if ours in UNIT_COLUMNS
    }
    return [units.get(name, name) for name in names]


def _repeated(layout: Layout) -> Iterator[str]:
    meanings = ["DATE" if name in DATE_ORDERS else name for name in layout.names]
    for name, count in Counter(meanings).items():
        if count > 1:
            pairs = zip(meanings, layout.source.header, strict=True)
            headings = " and ".join(f'"{heading}"' for x, heading in pairs if x == name)
            yield f"{headings} could each be {name}. Remove one, or choose in the mapping."


def _absent(layout: Layout, role: str) -> Iterator[str]:
    section = f"{role}.columns" if role in HOSPITAL else "columns"
    headings = ", ".join(" ".join(heading.split())[:30] for heading in layout.source.header[:30])
    for name in layout.vocabulary.required:
        if name not in layout.names and not (name == "AMT" and {"RATE", "END"} <= {*layout.names}):
            yield (
                f"there is no {name} column among {headings}. Add one, or name it in the "
                f'mapping: [{section}] {name} = "its heading".'
                + " Values with no time belong in the patients table."
                * ((role, name) == ("covariates", "TIME"))
            )
