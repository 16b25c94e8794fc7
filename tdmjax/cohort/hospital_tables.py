"""Finding and reading each table of a hospital extract."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.covariates import YES_OR_NO, Covariates, read_covariates
from tdmjax.cohort.fields import (
    BELOW_LIMIT,
    Fields,
    dose_fields,
    level_fields,
    output_numbers,
    pushed,
    read_compartments,
    refuse_infusions,
    refuse_mixtures,
    skip_routes,
)
from tdmjax.cohort.warnings import SHORTEST_INFUSION
from tdmjax.errors import InputError
from tdmjax.tables.account import Account
from tdmjax.tables.cells import Labels
from tdmjax.tables.dates import DAY
from tdmjax.tables.headings import HOSPITAL, name_and_unit
from tdmjax.tables.layout import WORKBOOKS, Layout, open_layout, unmatched
from tdmjax.tables.mapping import Mapping, TableMapping
from tdmjax.tables.sheet import Sheet
from tdmjax.tables.source import PARQUET, PLACE
from tdmjax.tables.times import Times, read_times
from tdmjax.units import STANDARD_COVARIATES
from tdmjax.vocabulary import DOSE, EXTRAVASCULAR, INTRAVENOUS, LEVEL, OTHER

MOST_NAMES = 100
_SUFFIXES = {"", ".csv", ".tsv", ".txt", ".csv.gz", *PARQUET, *WORKBOOKS}

Tables = dict[str, Path | pd.DataFrame]


class Piece(NamedTuple):
    """The records of one table, a row of `records` for each row of `covariates`."""

    file: str
    time_kind: str
    records: pd.DataFrame
    covariates: pd.DataFrame


def find_tables(source: Path | pd.DataFrame | Tables, mapping: Mapping) -> Tables:
    """The hospital tables by role; none if the source is an event table."""
    if isinstance(source, pd.DataFrame):
        return {}
    named = {role: own.file for role in HOSPITAL if (own := getattr(mapping, role)) and own.file}
    files: Tables = {role: mapping.folder / file for role, file in named.items()}
    if isinstance(source, dict):
        return files | source
    if source.is_dir():
        return {x: path for x in HOSPITAL if x not in files and (path := _file(source, x))} | files
    if source.suffix.lower() in WORKBOOKS and source.is_file():
        from tdmjax.tables.workbook import sheet_names

        titles = [title.lower() for title in sheet_names(source)]
        sheets = [
            x for x in HOSPITAL if x in titles or ((own := getattr(mapping, x)) and own.sheet)
        ]
        return dict.fromkeys(sheets, source) | files if "doses" in sheets else {}
    return {}


def _file(folder: Path, role: str) -> Path | None:
    names = {role + suffix for suffix in _SUFFIXES}
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names)
    if len(found) > 1:
        listed = " and ".join(path.name for path in found)
        raise InputError(
            f"{folder} has both {listed}. Remove one, or name its file in the mapping."
        )
    return found[0] if found else None


def open_tables(tables: Tables, name: str, mapping: Mapping, account: Account) -> dict[str, Layout]:
    """Open every table, and raise the problems of all their headers together."""
    problems = [
        f'"{x}" is not one of {", ".join(HOSPITAL)}. Rename it.'
        for x in tables
        if x not in HOSPITAL
    ]
    problems += [
        f'there is no {role} table. Add one, or name it in the mapping: [{role}] file = "...".'
        for role in HOSPITAL
        if role not in tables and (role in ("doses", "levels") or getattr(mapping, role))
    ]
    layouts = {}
    for role in [role for role in HOSPITAL if role in tables]:
        own, table = getattr(mapping, role) or TableMapping(), tables[role]
        if isinstance(table, Path) and table.name == name and not own.sheet:
            own = TableMapping(**own.model_dump(exclude_unset=True), sheet=role)
        try:
            layouts[role] = open_layout(table, role, HOSPITAL[role], mapping, own, account)
        except InputError as error:
            problems.append(str(error).replace("\n", "\n  "))
    if problems := problems or list(unmatched(mapping, list(layouts.values()))):
        raise InputError.listing(name, problems)
    return layouts


def _piece(sheet: Sheet, evid: int, times: Times, fields: Fields, covariates: Covariates) -> Piece:
    who = {"ID": sheet.ids, **({"PATIENT": sheet.labels("PATIENT")} if "PATIENT" in sheet else {})}
    texts = {name: pd.array(x.texts.take(x.codes), "str") for name, x in who.items()}
    sheet.rows.refuse(np.isnan(times.values), "TIME", "it is empty", "Give every row its time.")
    records = pd.DataFrame(
        texts | {PLACE: sheet.rows.places, "TIME": times.values, "EVID": float(evid)} | fields
    )
    frame = pd.DataFrame(covariates, index=records.index)
    return Piece(sheet.layout.source.name, times.kind, records, frame)


def read_doses(sheet: Sheet) -> Piece:
    """The doses that were given, each as long as its infusion really ran."""
    skip_routes(sheet, np.ones(len(sheet), bool))
    stops = _apply_actions(sheet)
    if "DRUG" in sheet:
        refuse_mixtures(sheet, "DRUG", np.ones(len(sheet), bool))
    times, fields = read_times(sheet), dose_fields(sheet)
    per_hour = 1 if times.kind == "elapsed" else 3600
    nothing = np.full(len(sheet), np.nan)
    fields = {"AMT": nothing, "RATE": nothing, "DUR": nothing} | fields
    if "END" in sheet:
        fields |= _until_end(sheet, times, fields, per_hour)
    fields |= _with_declared_length(sheet, fields, stops)
    if "CMT" not in sheet:
        fields["CMT"] = _infusions_by_vein(sheet, fields)
    if stops.any():
        fields |= _cut_short(sheet, times.values / per_hour, fields, stops)
    piece = _piece(sheet, DOSE, times, fields, read_covariates(sheet, sheet.layout.covariates))
    piece.records.loc[stops, ["AMT", "RATE", "DUR", "EVID"]] = [0, 0, 0, OTHER]
    return piece


def _apply_actions(sheet: Sheet) -> np.ndarray:
    """Leave out what was not given; return which of the remaining rows stop an infusion."""
    if "ACTION" not in sheet:
        return np.zeros(len(sheet), bool)
    known, actions = sheet.layout.mapping.actions, sheet.labels("ACTION")
    meaning = actions.spread([known.get(x.lower(), "") for x in actions.texts.to_pylist()])
    remedy = "List it under given, not_given or stopped in the mapping."
    sheet.rows.refuse(meaning == "", "ACTION", "{} has no declared meaning", remedy, actions)
    sheet.leave_out(meaning == "not_given", "dose not given")
    return meaning[meaning != "not_given"] == "stopped"


def _until_end(sheet: Sheet, starts: Times, fields: Fields, per_hour: int) -> Fields:
    """The length from END and, for a continuous infusion with only a rate, the amount."""
    ends = read_times(sheet, "END")
    length = (ends.values - starts.values) / per_hour
    if ends.kind != starts.kind and not np.isnan(ends.values).all():
        sheet.refuse_column("END", "it is not written like TIME", "Write both in the same way.")
        return {}
    sheet.rows.refuse(length < 0, "END", "it is before the start", "Correct one of the two times.")
    apart = np.abs(length - fields["DUR"]) > 1 / 60
    sheet.rows.refuse(apart, "END", "it disagrees with the duration", "Correct one of them.")
    length = np.where(length >= 0, length, fields["DUR"])
    amount = np.where(np.isnan(fields["AMT"]), fields["RATE"] * length, fields["AMT"])
    return {"DUR": length, "AMT": amount}


def _lengths(fields: Fields) -> np.ndarray:
    return np.divide(
        fields["AMT"], fields["RATE"], out=fields["DUR"].copy(), where=fields["RATE"] > 0
    )


def _with_declared_length(sheet: Sheet, fields: Fields, stops: np.ndarray) -> Fields:
    length, declared = _lengths(fields), sheet.layout.mapping.infusion_hours
    infusible = ~stops & (fields.get("CMT", 0) != EXTRAVASCULAR) & ~pushed(sheet)
    absent = np.isnan(length) & np.isnan(fields["RATE"]) & infusible
    if declared is None:
        remedy = "Give its duration (0 for a bolus), or set infusion_hours in the mapping."
        refuse_infusions(sheet, np.isnan(length) & ~(fields["RATE"] < 0) & infusible, remedy)
        sheet.rows.flag(absent, "dose with no duration, taken as a bolus", remedy)
        return {}
    replaced = absent | (length > 0) & (length < SHORTEST_INFUSION) & infusible
    remedy = "Give the real duration, if it is known."
    sheet.rows.flag(replaced, "duration absent or false, taken from infusion_hours", remedy)
    return {
        "DUR": np.where(replaced, declared, fields["DUR"]),
        "RATE": np.where(replaced, np.nan, fields["RATE"]),
    }


def _infusions_by_vein(sheet: Sheet, fields: Fields) -> np.ndarray:
    """A chart's infusion with no route is intravenous, whereas NONMEM's enters the depot."""
    cmt = fields.get("CMT", np.zeros(len(sheet)))
    unplaced = (cmt == 0) & (_lengths(fields) >= SHORTEST_INFUSION)
    for name in sheet.layout.routes:
        unplaced &= sheet.labels(name).among([""])
    return np.where(unplaced, INTRAVENOUS, cmt)


def _cut_short(sheet: Sheet, hours: np.ndarray, fields: Fields, stops: np.ndarray) -> Fields:
    """An infusion that is stopped has delivered its share of the dose.

    A stop at the very time of a start belongs to the bag before.
    """
    course = sheet.rows.course
    order = np.lexsort((~stops, hours, course))
    order = order[(stops | (fields.get("CMT", 0) != EXTRAVASCULAR))[order]]
    dose, stop = order[:-1], order[1:]
    ran, length = hours[stop] - hours[dose], _lengths(fields)[dose]
    cut = stops[stop] & ~stops[dose] & (course[dose] == course[stop]) & (ran < length - 1e-6)
    sheet.rows.count(cut, "infusion stopped early, its amount reduced")
    share = np.ones(len(hours))
    share[dose[cut]] = ran[cut] / length[cut]
    return {"AMT": fields["AMT"] * share, "DUR": fields["DUR"] * share}


def _leave_out_unreported(sheet: Sheet, name: str, words: list[str]) -> None:
    """Text with no digit, such as "cancelled", is no result. Text with one is an error."""
    results = sheet.labels(name)
    unreported = ~results.matching(r"\d") & ~results.among(words)
    if "BLQ" in sheet:
        unreported &= sheet.numbers("BLQ", YES_OR_NO) != 1
    if "CENS" in sheet:
        unreported &= sheet.labels("CENS").among(["", "0", "none"])
    remedy = "If the sample was measured, give its value."
    sheet.rows.flag(unreported & ~results.among([""]), "result is not a number, left out", remedy)
    sheet.leave_out(unreported, "no numeric result")


def read_levels(sheet: Sheet) -> Piece:
    """The levels that have a result."""
    _leave_out_unreported(sheet, "DV", BELOW_LIMIT)
    fields = level_fields(sheet) | ({"CMT": read_compartments(sheet)} if "CMT" in sheet else {})
    covariates = read_covariates(sheet, sheet.layout.covariates) | output_numbers(sheet)
    return _piece(sheet, LEVEL, read_times(sheet), fields, covariates)


def read_measurements(sheet: Sheet) -> list[Piece]:
    """Covariates with times: a column for each, or a row for each with its NAME and VALUE."""
    if "NAME" not in sheet or "VALUE" not in sheet:
        covariates = read_covariates(sheet, sheet.layout.covariates)
        return [_piece(sheet, OTHER, read_times(sheet, bare_date=DAY), {}, covariates)]
    for name in sheet.layout.covariates:
        sheet.account.not_used(f"{sheet.layout.source.name}: {sheet.layout.heading(name)}")
    names, units = _names_and_units(sheet)
    if len(names.texts) > MOST_NAMES:
        raise InputError(
            f"{sheet.layout.source.name} names more than {MOST_NAMES} covariates. Choose among "
            'them in the mapping: [covariates.keep] NAME = ["SCR", "WT"].'
        )
    sheet.rows.refuse(names.among([""]), "NAME", "it is empty", "Name the covariate.")
    times = read_times(sheet, bare_date=DAY)
    return [
        _named(sheet, times, units, name or "VALUE", names.codes == code)
        for code, name in enumerate(names.texts.to_pylist())
    ]


def _names_and_units(sheet: Sheet) -> tuple[Labels, pa.Array]:
    """Each row's covariate and unit. With no UNIT, a name such as `Weight (lb)` gives both."""
    labels, names, named_units = sheet.labels("NAME"), [], []
    for written, bracketed in map(name_and_unit, labels.texts.to_pylist()):
        name, ending = sheet.layout.vocabulary.meaning(written)
        names.append(name)
        named_units.append(bracketed or ending or "")
    units = pa.array(named_units, pa.string()).take(labels.codes)
    if "UNIT" in sheet:
        given = sheet.labels("UNIT")
        units = pc.if_else(given.among([""]), units, given.texts.take(given.codes))
    return labels.renamed(pa.array(names, pa.string())), units


def _named(whole: Sheet, times: Times, units: pa.Array, name: str, rows: np.ndarray) -> Piece:
    """The rows of one covariate, read as if it had a column of its own."""
    kept = {x: whole.table[x] for x in ("ID", "PATIENT", PLACE) if x in whole}
    table = pa.table(kept | {"UNIT": units, name: whole.table["VALUE"]}).filter(rows)
    sheet = Sheet(whole.layout, table, whole.account)
    if name in STANDARD_COVARIATES:
        _leave_out_unreported(sheet, name, [])
    values = times.values[np.searchsorted(whole.rows.places, sheet.rows.places)]
    return _piece(sheet, OTHER, Times(values, times.kind), {}, read_covariates(sheet, [name]))
