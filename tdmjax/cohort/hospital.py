"""Merging hospital tables into courses of treatment."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.account import Account
from tdmjax.cohort.ages import YEAR_DAYS
from tdmjax.cohort.cells import as_labels
from tdmjax.cohort.covariates import read_covariates
from tdmjax.cohort.dates import DAY
from tdmjax.cohort.draft import Draft, patients_of
from tdmjax.cohort.findings import Rows
from tdmjax.cohort.hospital_tables import Piece, read_doses, read_levels, read_measurements
from tdmjax.cohort.layout import Layout
from tdmjax.cohort.mapping import Mapping
from tdmjax.cohort.records import DOSE, LEVEL, OTHER
from tdmjax.cohort.shards import stack_covariates
from tdmjax.cohort.sheet import Sheet, whole_sheet
from tdmjax.cohort.side_table import SideTable, side_table
from tdmjax.cohort.source import PLACE
from tdmjax.cohort.times import read_times
from tdmjax.errors import InputError
from tdmjax.runs import any_by, latest, run_starts

_UNTREATED = "patient has no dose or level"
_BIRTH = "#birth"


def read_hospital(
    layouts: dict[str, Layout], joins: list[SideTable], mapping: Mapping, account: Account
) -> Draft:
    """At one time, covariates come first, then levels, then doses."""
    account.form = "hospital tables"
    sheets = {role: whole_sheet(layout, account) for role, layout in layouts.items()}
    pieces = [read_doses(sheets["doses"]), read_levels(sheets["levels"])]
    pieces += read_measurements(sheets["covariates"]) if "covariates" in sheets else []
    _refuse_ids_written_otherwise(sheets)
    per_hour = _ticks_per_hour(pieces, account)
    draft = _merged(pieces, account)
    for table in joins:
        draft = table.added_to(draft)
    if "patients" in sheets:
        draft = _with_patients(draft, sheets["patients"], per_hour)
    draft = _in_courses(draft, mapping, per_hour, account)
    evid, time = draft.fields["EVID"], draft.fields["TIME"]
    tied = (evid[:-1] == LEVEL) & (evid[1:] == DOSE) & (time[:-1] == time[1:])
    draft.rows.count(
        tied & ~run_starts(draft.rows.course)[1:],
        "level at the time of a dose, taken as drawn before it",
    )
    return draft


def _refuse_ids_written_otherwise(sheets: dict[str, Sheet]) -> None:
    """A table that stores IDs as numbers turns 0071 into 71, which would match no dose."""

    def bare(ids: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(ids, r"^0*(\d+)(\.0)?$", r"\1")

    dosed = sheets["doses"].ids.texts
    for sheet in sheets.values():
        ids = sheet.ids
        lost = pc.and_not(pc.is_in(bare(ids.texts), bare(dosed)), pc.is_in(ids.texts, dosed))
        if pc.any(lost).as_py():
            example = ids.texts.filter(lost)[0].as_py()
            fault = f'"{example}" matches the doses only if leading zeros or ".0" are ignored'
            sheet.refuse_column("ID", fault, "Export identifiers as text, alike in every table.")


def _ticks_per_hour(pieces: list[Piece], account: Account) -> int:
    """All tables must tell time in one way."""
    kinds = {x.time_kind: x.file for x in pieces if x.records["TIME"].notna().any()}
    if len(kinds) > 1:
        account.findings.refuse_column(
            pieces[0].file,
            "TIME: the tables differ: "
            + ", ".join(f"{kind} in {file}" for kind, file in kinds.items()),
            "Use dates and times in all. If only some have a zone, set time_zone in the mapping.",
        )
    return 1 if set(kinds) <= {"elapsed"} else 3600


def _merged(pieces: list[Piece], account: Account) -> Draft:
    """All records of the IDs that have a dose or a level, in order of ID and time."""
    records = pd.concat([piece.records for piece in pieces], ignore_index=True)
    covariates = stack_covariates([piece.covariates for piece in pieces])
    ids, evid = as_labels(pa.array(records["ID"])), records["EVID"].to_numpy()
    treated = any_by(ids.codes, evid != OTHER, len(ids.texts))
    if not np.any(evid == DOSE):
        raise InputError(f"{pieces[0].file} has no dose that was given. Check it and any filters.")
    account.leave_out(~treated[ids.codes], _UNTREATED)
    rows = Rows(account.findings, records[PLACE].to_numpy(), ids.codes, ids.texts)
    patients = rows.ids
    if "PATIENT" in records:
        patients = patients_of(rows, as_labels(pa.array(records["PATIENT"])))
    fields = {x: records[x].to_numpy() for x in records if x not in ("ID", "PATIENT", PLACE)}
    draft = Draft(
        rows,
        patients,
        fields,
        {x: covariates[x].values for x in covariates},
        np.ones(len(evid), int),
    )
    order = np.lexsort((np.choose(evid.astype(int), [1, 2, 0]), fields["TIME"], ids.codes))
    draft = draft.take(order[treated[ids.codes[order]]])
    course = (np.cumsum(treated, dtype=np.int32) - 1)[draft.rows.course]
    rows = replace(draft.rows, course=course, ids=ids.texts.filter(treated))
    return replace(draft, rows=rows, patients=patients.filter(treated))


def _with_patients(draft: Draft, sheet: Sheet, per_hour: int) -> Draft:
    covariates = read_covariates(sheet, sheet.layout.covariates)
    if "BIRTH" in sheet:
        births = read_times(sheet, "BIRTH", bare_date=0)
        covariates[_BIRTH] = births.values
        if (per_hour == 1 or births.kind == "elapsed") and not np.isnan(births.values).all():
            remedy = "Give dates in every table, or AGE in place of the date of birth."
            sheet.refuse_column("BIRTH", "an age needs dates, not elapsed hours", remedy)
    table = side_table(sheet, covariates, "PATIENT" in sheet)
    found, first_course = np.unique(table.positions(draft), return_index=True)
    sheet.account.leave_out(~np.isin(sheet.rows.course, found), _UNTREATED)
    # In the flow, a patient's rows go the way of their first dose or level.
    treating = np.flatnonzero(draft.fields["EVID"] != OTHER)
    first = treating[run_starts(draft.rows.course[treating])][first_course[found >= 0]]
    weights = np.ones(len(draft.rows.course), int)
    weights[first] += np.bincount(sheet.rows.course)[found[found >= 0]]
    return _with_age(table.added_to(replace(draft, weights=weights)))


def _with_age(draft: Draft) -> Draft:
    """AGE on every record, from the date of birth where there is one."""
    covariates = dict(draft.covariates)
    births = covariates.pop(_BIRTH, None)
    if births is not None and not draft.rows.findings.spoils_all:
        age = (draft.fields["TIME"] - births) / (DAY * YEAR_DAYS)
        fault = "it makes the patient {} years old at this row"
        draft.rows.refuse(
            (age < 0) | (age > 125),
            "BIRTH",
            fault,
            "Correct the date of birth, with four digits for the year.",
            age,
        )
        covariates["AGE"] = np.where(np.isnan(age), covariates.get("AGE", np.nan), age)
    return replace(draft, covariates=covariates)


def _in_courses(draft: Draft, mapping: Mapping, per_hour: int, account: Account) -> Draft:
    """Split each ID at long gaps, and count timestamps from each course's first dose."""
    fields, owner = draft.fields, draft.rows.course
    hours = fields["TIME"] / per_hour
    treating = np.flatnonzero(fields["EVID"] != OTHER)
    opening = treating[_opens_course(draft, treating, hours, mapping.course_gap_hours)]
    course = _courses_of_records(owner, treating, opening)
    old = hours < hours[opening][course] - mapping.lookback_hours
    account.leave_out(old, "covariate older than lookback_hours")
    if per_hour != 1:
        fields = fields | {
            "TIME": (fields["TIME"] - _origins(draft, course, opening)[course]) / per_hour
        }
    nth = np.arange(len(opening)) - latest(run_starts(owner[opening])) + 1
    ids = _course_ids(draft.rows.ids.take(owner[opening]), nth)
    covariates = _carried_over(draft, hours, course, old, mapping.lookback_hours)
    rows = replace(draft.rows, course=course, ids=ids)
    split = Draft(rows, draft.patients.take(owner[opening]), fields, covariates, draft.weights)
    return split.take(np.flatnonzero(~old))


def _opens_course(draft: Draft, treating: np.ndarray, hours: np.ndarray, gap: float) -> np.ndarray:
    """Which doses and levels come more than `gap` hours after the end of all earlier ones."""
    amt, rate, dur, addl, ii = (
        np.nan_to_num(draft.fields.get(name, np.zeros(len(hours)))[treating])
        for name in ("AMT", "RATE", "DUR", "ADDL", "II")
    )
    start, owner = hours[treating], draft.rows.course[treating]
    end = start + addl * ii + np.divide(amt, rate, out=dur, where=rate > 0)
    ended = pd.Series(end).groupby(owner).cummax().to_numpy()
    return run_starts(owner) | (start > np.roll(ended, 1) + gap)


def _courses_of_records(owner: np.ndarray, treating: np.ndarray, opening: np.ndarray) -> np.ndarray:
    """A covariate goes with its ID's next dose or level or, if none follows, with the last."""
    after = np.searchsorted(treating, np.arange(len(owner))).clip(max=len(treating) - 1)
    anchor = treating[after - (owner[treating[after]] != owner)]
    return (np.searchsorted(opening, anchor, side="right") - 1).astype(np.int32)


def _origins(draft: Draft, course: np.ndarray, opening: np.ndarray) -> np.ndarray:
    origins = draft.fields["TIME"][opening]
    doses = np.flatnonzero(draft.fields["EVID"] == DOSE)
    first = doses[run_starts(course[doses])]
    origins[course[first]] = draft.fields["TIME"][first]
    return origins


def _course_ids(ids: pa.Array, nth: np.ndarray) -> pa.Array:
    """0071, then 0071/2, with more slashes if another patient is already called that."""
    mark, numbers = "/", pa.array(nth).cast(pa.string())
    while True:
        named = pc.if_else(nth > 1, pc.binary_join_element_wise(ids, numbers, mark), ids)
        if pc.count_distinct(named).as_py() == len(named):
            return named
        mark += "/"


def _carried_over(
    draft: Draft, hours: np.ndarray, course: np.ndarray, old: np.ndarray, lookback: float
) -> dict:
    """A later course opens with the last values of the earlier ones, if they are recent enough."""
    owner, kept = draft.rows.course, np.flatnonzero(~old)
    first = kept[run_starts(course[kept])]
    covariates = {}
    for name, values in draft.covariates.items():
        last = latest(pd.notna(values))[first]
        recent = (last >= 0) & (owner[last] == owner[first]) & (course[last] != course[first])
        recent &= hours[first] - hours[last] <= lookback
        covariates[name] = values.copy()
        covariates[name][first[recent]] = values[last[recent]]
    return covariates
