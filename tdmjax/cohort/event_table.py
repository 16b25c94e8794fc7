"""One table of events, as users of NONMEM, Monolix, Pmetrics and nlmixr2 keep it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.admissions import counted_from, flag_long_gaps, in_admissions, with_side_table
from tdmjax.cohort.cohort import shard_starts
from tdmjax.cohort.courses import in_effect_order, refuse_unlisted_doses, with_clock
from tdmjax.cohort.covariates import as_written, read_covariates
from tdmjax.cohort.fields import (
    Fields,
    dose_fields,
    level_fields,
    output_numbers,
    refuse_infusions,
    skip_routes,
)
from tdmjax.cohort.pmetrics import in_pmetrics_order, pmetrics_codes
from tdmjax.cohort.records import Draft, hours_since_first, patients_of, settle_records
from tdmjax.cohort.side_table import SideTable
from tdmjax.cohort.unused import DRUGS
from tdmjax.runs import run_starts
from tdmjax.tables import headings
from tdmjax.tables.account import Account
from tdmjax.tables.cells import as_labels, is_number
from tdmjax.tables.layout import Layout
from tdmjax.tables.sheet import Sheet, trial_sheets
from tdmjax.tables.source import PLACE
from tdmjax.tables.times import read_times
from tdmjax.units import MILLIGRAMS, MILLIGRAMS_PER_LITRE, STANDARD_COVARIATES, unit_factor

# What a column holds on the rows that it does not describe: an analyte on doses, a route on levels.
_UNDESCRIBED = {"DVID": ["", "0"], "ADM": [""]} | {name: [""] for name in headings.ROUTES}
# Units that no factor turns into mg or mg/L. Other text may name a ward.
_OTHER_UNITS = {
    "AMT": r"g ?/ ?(kg|m\^?2)|^(ml|.?mol|iu|units?|tab(let)?s?)(/kg)?$",
    "DV": r"mol ?/|u ?/ ?m?l$|^[un\x{b5}]m$",
}


def keeping_other_records(layout: Layout) -> Layout:
    """To `keep` one analyte leaves the doses, and to keep one route leaves the levels."""
    keep = {
        heading: [*listed, *_UNDESCRIBED.get(layout.ours(heading) or "", [])]
        for heading, listed in layout.rules.keep.items()
    }
    return replace(layout, rules=layout.rules.model_copy(update={"keep": keep}))


def leave_out_others(sheet: Sheet) -> None:
    """The rows that the mapping excludes, and that `keeping_other_records` let through."""
    mapping = sheet.layout.mapping
    if "skip" in mapping.routes.values():
        skip_routes(sheet, sheet.filled("AMT"))
    for heading, listed in mapping.keep.items():
        name = sheet.layout.ours(heading) or ""
        if others := [text for text in _UNDESCRIBED.get(name, []) if text not in listed]:
            is_dose = sheet.filled("AMT")
            has_result = ~is_dose & sheet.filled("DV")
            unwanted = sheet.labels(name).among(others) & (
                has_result if name == "DVID" else is_dose
            )
            sheet.leave_out(unwanted, f"{heading} is not one to keep")


def count_whole_table(layout: Layout, schema: pa.Schema, account: Account) -> dict[str, Counter]:
    """A pass of its own, so that what a column means does not depend on where the shards end."""
    scratch = replace(account.afresh(), findings=account.findings.scratch())
    # A column that is stored as numbers, with no unit to settle, means the same in every shard.
    settled = [
        name
        for name in layout.covariates
        if name not in STANDARD_COVARIATES and is_number(schema.field(name).type)
    ]
    has_units = any(name.endswith(tuple(headings.UNIT_ENDINGS)) for name in layout.names)
    covariates = [name for name in layout.covariates if has_units or name not in settled]
    needs_all = "DVID" in layout.names or layout.mapping.keep or layout.mapping.routes
    names = [
        "ID",
        *covariates,
        *(name for name in headings.UNIT_COLUMNS.values() if name in layout.names),
    ]
    if not (needs_all or covariates):
        return {}
    for sheet in trial_sheets(layout, None if needs_all else names, scratch):
        leave_out_others(sheet)
        if len(sheet):
            read_covariates(sheet, covariates)
            if "DVID" in sheet:
                level_fields(sheet)
    return scratch.counted


def read_events(sheet: Sheet, joins: list[SideTable]) -> Draft:
    """Timestamps become hours since the first record of their course."""
    layout = sheet.layout
    draft, is_elapsed = _records(sheet)
    is_person = headings.plain_name(layout.heading("ID")) in headings.PERSON_IDS
    draft = in_effect_order(draft, may_restart=is_elapsed, may_reuse_ids=not is_person)
    for table in joins:
        draft = with_side_table(draft, table)
    draft = with_clock(in_pmetrics_order(draft) if layout.is_pmetrics else draft)
    if is_person or layout.mapping.course_gap_hours:
        whole, draft = draft, in_admissions(draft, layout.mapping, sheet.account)
        if not is_elapsed and draft is not whole:
            draft = counted_from(draft, np.ones(len(draft.rows.course), bool))
    else:
        flag_long_gaps(draft)
    refuse_unlisted_doses(draft, sheet)
    return draft


def _records(sheet: Sheet) -> tuple[Draft, bool]:
    """The records in the order of the file, and whether their times were written as hours."""
    rows, (times, kind) = sheet.rows, read_times(sheet)
    hours = times if kind == "elapsed" else hours_since_first(rows, times)
    patients = patients_of(rows, sheet.labels("PATIENT")) if "PATIENT" in sheet else rows.ids
    fields = {"TIME": hours} | _fields(sheet)
    covariates = read_covariates(sheet, sheet.layout.covariates) | output_numbers(sheet)
    covariates |= as_written(sheet, [name for name in headings.EVENTS.fields if name in sheet])
    draft = Draft(rows, patients, fields, covariates)
    return settle_records(draft), kind == "elapsed"


def _fields(sheet: Sheet) -> Fields:
    fields = dose_fields(sheet) | level_fields(sheet)
    refuse_contradictions(sheet, fields)
    if "EVID" in sheet:
        fields |= _event_codes(sheet.numbers("EVID"), fields)
    else:
        sheet.account.note("There is no EVID, so doses and levels are told apart by AMT and DV.")
    if "RATE" not in sheet and "DUR" not in sheet:
        sheet.account.note("There is no RATE or DUR, so no dose is an infusion.")
    if sheet.layout.routes:
        length = np.fmax(fields.get("RATE", np.nan), fields.get("DUR", np.nan))
        refuse_infusions(sheet, ~(length > 0) & (fields["AMT"] > 0), "Give its DUR or RATE.")
    return fields | pmetrics_codes(fields) if sheet.layout.is_pmetrics else fields


def _event_codes(evid: np.ndarray, fields: Fields) -> Fields:
    """In rxode2's older data, 101 is a bolus into compartment 1, and 201 into compartment 2."""
    if not (evid > 100).any():
        return {"EVID": evid}
    is_bolus = (evid > 100) & (evid < 10_000) & (evid % 100 == 1)
    cmt = fields.get("CMT", 0.0)
    return {
        "EVID": np.where(is_bolus, 1, evid),
        "CMT": np.where(is_bolus & (cmt >= 0), evid // 100, cmt),
    }


def table_shards(layout: Layout, rows_per_shard: int, account: Account) -> Iterator[pa.Table]:
    """Stream a table if each ID's rows stand together; otherwise yield all of it as one."""
    batches: Iterator[pa.Table] = (batch for batch in layout.batches() if len(batch))
    held: list[pa.Table] = []
    while sum(map(len, held)) <= rows_per_shard and (batch := next(batches, None)) is not None:
        held.append(batch)
    if account.cuts is None:
        is_large = sum(map(len, held)) > rows_per_shard
        account.cuts = _cuts(layout, rows_per_shard, account) if is_large else np.array([])
    cuts = account.cuts
    batches, held = chain(held, batches), []
    for batch in batches:
        places = batch[PLACE].to_numpy()
        inside = np.searchsorted(places, cuts[(cuts >= places[0]) & (cuts <= places[-1])])
        for start, end in pairwise([0, *inside]):
            yield pa.concat_tables([*held, batch[start:end]])
            held = []
        held.append(batch[inside[-1] if len(inside) else 0 :])
    if held:
        table = pa.concat_tables(held)
        yield _grouped(table) if layout.source.is_partitioned and not len(cuts) else table


def _grouped(table: pa.Table) -> pa.Table:
    """An ID that is in several partitions has not come back as another person."""
    ids = as_labels(table["ID"]).codes
    return table.take(np.argsort(ids, kind="stable")) if np.any(ids[1:] < ids[:-1]) else table


def _cuts(layout: Layout, rows_per_shard: int, account: Account) -> np.ndarray:
    """The places at which shards after the first begin; none if an ID ever comes back.

    It takes a pass over the IDs, for a shard once yielded cannot be taken back.
    """
    ids, places, positions, rows, last = [], [], [], 0, None
    for sheet in filter(len, trial_sheets(layout, ["ID"], Account(account.findings.scratch()))):
        starts = np.flatnonzero(run_starts(sheet.ids.codes))
        if len(starts) > len(sheet.ids.texts):
            return np.array([])
        continued = int(sheet.ids[0] == last)
        ids.append(sheet.ids.texts[continued:])
        places.append(sheet.rows.places[starts[continued:]])
        positions.append(starts[continued:] + rows)
        rows, last = rows + len(sheet), sheet.ids[-1]
    if not ids or pc.count_distinct(pa.chunked_array(ids)).as_py() < sum(map(len, ids)):
        return np.array([])
    return np.concatenate(places)[shard_starts(np.concatenate(positions), rows_per_shard)[1:]]


def refuse_contradictions(sheet: Sheet, fields: Fields) -> None:
    """Refuse the rows where an action, end, unit or drug contradicts what would be simulated."""
    is_dose, aliases = fields["AMT"] > 0, headings.HOSPITAL["doses"].aliases
    for name in sheet.layout.covariates:
        if pa.types.is_nested(sheet.table[name].type):
            continue
        otherwise = f'If it means something else, list "{name}" under `ignore` in the mapping.'
        match aliases.get(name, name):
            case "ACTION":
                _refuse_withheld(sheet, name, is_dose, otherwise)
            case "END" if "DUR" not in sheet and "RATE" not in sheet:
                ended = is_dose & ~sheet.labels(name).among(["", "0"])
                remedy = f"Give the length of the infusion in DUR. {otherwise}"
                sheet.rows.refuse(ended, name, "the dose has an end but no duration", remedy)
            case "UNIT":
                _refuse_other_unit(sheet, name, "AMT", is_dose, MILLIGRAMS)
                _refuse_other_unit(sheet, name, "DV", fields["DV"] > 0, MILLIGRAMS_PER_LITRE)
            case meaning if meaning in DRUGS:
                _refuse_second_drug(sheet, name, is_dose, otherwise)
                is_level = (fields["DV"] > 0) & (fields.get("MDV", 0) != 1)
                _refuse_second_drug(sheet, name, is_level, otherwise)


def _refuse_withheld(sheet: Sheet, name: str, is_dose: np.ndarray, otherwise: str) -> None:
    """STATUS or ACTION may describe something else, so only known words count in them."""
    meanings, actions = sheet.layout.mapping.actions, sheet.labels(name)
    withheld = actions.among([word for word in meanings if meanings[word] == "not_given"])
    remedy = f"Remove the row, or list that word under `drop` in the mapping. {otherwise}"
    if name not in ("STATUS", "ACTION"):
        given = [word for word in meanings if meanings[word] == "given"]
        withheld = ~actions.among([*given, "", "1", "y", "true"])
        remedy += " If the dose was given, list the word under `given`."
    sheet.rows.refuse(is_dose & withheld, name, "the dose is marked {}", remedy, actions)


def _refuse_second_drug(sheet: Sheet, name: str, rows: np.ndarray, otherwise: str) -> None:
    """Numbers, or words that differ only between IDs, may be a covariate such as a formulation."""
    drugs = sheet.labels(name)
    drugs = drugs.renamed(pc.utf8_lower(drugs.texts))
    named = np.flatnonzero(rows & drugs.matching(r"\pL"))
    first = pd.Series(drugs.codes[named]).groupby(sheet.rows.course[named]).transform("first")
    fault = "{} is another drug or analyte than this ID's first"
    remedy = f"List the unwanted ones under `drop` in the mapping. {otherwise}"
    sheet.rows.refuse(named[drugs.codes[named] != first], name, fault, remedy, drugs)


def _refuse_other_unit(
    sheet: Sheet, name: str, measured: str, rows: np.ndarray, factors: dict[str, float]
) -> None:
    units, own = sheet.labels(name), headings.UNIT_COLUMNS[measured]
    read_as = unit_factor(factors, sheet.layout.unit(measured) or next(iter(factors)))
    stated = [unit_factor(factors, unit) for unit in units.texts.to_pylist()]
    differs = units.spread([factor not in (None, read_as) for factor in stated])
    if own not in sheet:
        fault = f"{{}} is not the unit in which {measured} is read"
        remedy = f"State that unit in the heading of {measured}, or in a column {own}."
        sheet.rows.refuse(rows & differs, name, fault, remedy, units)
        foreign = units.matching(_OTHER_UNITS[measured]) & (read_as is not None)
        remedy = f"Give {measured} in {next(iter(factors))}, and write that as its unit."
        sheet.rows.refuse(rows & foreign, name, fault, remedy, units)
