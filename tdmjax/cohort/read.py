"""Reading a cohort in shards."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from tdmjax.cohort import event_table
from tdmjax.cohort.cohort import (
    Cohort,
    cohort_shards,
    courses_at,
    labelled_event_table,
    patient_keys,
)
from tdmjax.cohort.courses import check_courses, refuse_if_mostly_unlisted
from tdmjax.cohort.covariates import derive_ages
from tdmjax.cohort.hospital import read_hospital
from tdmjax.cohort.hospital_tables import Tables, find_tables, open_tables
from tdmjax.cohort.occasions import failures, parse_criteria
from tdmjax.cohort.records import Draft
from tdmjax.cohort.side_table import read_join
from tdmjax.cohort.stream_data import StreamData, is_laid_out_for, read_stream_data
from tdmjax.cohort.unused import as_booleans, without_unused
from tdmjax.cohort.warnings import check_against_age, flag_warnings
from tdmjax.errors import InputError
from tdmjax.model.load import is_stream, load_model
from tdmjax.model.population import PopulationModel
from tdmjax.runs import run_starts
from tdmjax.settings.groups import ReadOptions
from tdmjax.tables.account import INVALID, ROWS_PER_FILE, Account, Findings
from tdmjax.tables.headings import EVENTS
from tdmjax.tables.layout import open_layout
from tdmjax.tables.mapping import load_mapping, mapping_path
from tdmjax.tables.sheet import read_sheet

CohortSource: TypeAlias = str | os.PathLike | pd.DataFrame | dict[str, Any] | StreamData
CohortArgument: TypeAlias = CohortSource | Cohort
"""What a command takes: a source, a TOML study file, or the cohort that `check` gave."""

ROWS_PER_SHARD = 500_000
NO_DOSE = (
    "no dose is left, so every prediction would be 0",
    "Check AMT and EVID. If `keep` took the doses, list the unwanted rows under `drop` instead.",
)
_EVENT_COLUMNS = "time clock evid amt rate dur addl ii ss cmt dv cens occ".split()  # noqa: SIM905


def as_source(given: Any, mapping: Any, models: Sequence[PopulationModel]) -> CohortSource:
    """What a command is to read.

    A control stream brings its data, and reads any other file that is laid out like those. A
    checked cohort is read again as a table, since other models make other demands of it.
    """
    if isinstance(given, Cohort) and mapping is not None:
        raise InputError("mapping: a checked cohort has had its mapping applied. Leave it out.")
    if isinstance(given, Cohort):
        return labelled_event_table(given)
    if is_stream(given):
        if mapping is not None:
            raise InputError("mapping: a stream reads its data by $INPUT and $DATA. Leave it out.")
        own = load_model(given)
        return StreamData(own.stream.data.path, own)
    if mapping is None and isinstance(given, str | os.PathLike) and Path(given).is_file():
        for model in models:
            if model.stream and is_laid_out_for(Path(given), model.stream.data):
                return StreamData(Path(given), model)
    return given


def read_shards(
    source: CohortSource,
    options: ReadOptions,
    account: Account,
    *,
    rows_per_shard: int = ROWS_PER_SHARD,
) -> Iterator[Cohort]:
    """The cohort in shards of whole courses, none of them empty.

    An event table streams if the rows of each ID stand together; other sources are grouped in
    memory. The problems of all shards are raised as one InputError at the end, and no shard
    follows the first problem. `account` is complete only once the shards have run out.
    """
    findings, used = account.findings, False
    for cohort in valid_parts(source, options, account, rows_per_shard):
        used |= len(cohort.courses) > 0
        if not findings.stop(options.skip_invalid):
            yield from cohort_shards(cohort, rows_per_shard)
    if findings.stop(options.skip_invalid) or (
        findings.errors and not used and not options.include
    ):
        raise findings.error(source_name(source))
    if not used:
        left_out = account.summary()["left_out"].items()
        reasons = ", ".join(f"{step} ({x['courses']:,})" for step, x in left_out if x["courses"])
        raise InputError(
            f"No course of {source_name(source)} is left: {reasons}. Widen the criteria."
        )


def valid_parts(
    source: CohortSource, options: ReadOptions, account: Account, rows_per_shard: int
) -> Iterator[Cohort]:
    """The courses that are valid and included, in parts as they are read. No row raises."""
    criteria = parse_criteria(options.include)
    parts = _parts(source, options, account, rows_per_shard)
    ahead = deque(islice(parts, 2 if options.skip_invalid else 1))
    elsewhere = (
        _invalid_patients(source, options, account, rows_per_shard) if len(ahead) > 1 else set()
    )
    while part := ahead.popleft() if ahead else next(parts, None):
        cohort, rows = part
        patients = cohort.courses["patient"]
        invalid = _among(patients, _invalid_in(cohort, account.findings))
        invalid |= _among(patients, elsewhere)
        account.set_aside.update(patients[invalid])
        steps = {INVALID: invalid} | failures(
            cohort, criteria, options.occasion_hours, account.unread
        )
        keep = account.screen(cohort.courses["patient_key"].to_numpy(), rows, steps)
        yield cohort if keep.all() else courses_at(cohort, np.flatnonzero(keep))
    refuse_if_mostly_unlisted(account, source_name(source))


def _parts(
    source: CohortSource, options: ReadOptions, account: Account, rows_per_shard: int
) -> Iterator[tuple[Cohort, np.ndarray]]:
    drafts = _drafts(source, options, account, rows_per_shard)
    while True:
        with np.errstate(over="ignore", invalid="ignore"):  # An absurd cell is an error already.
            if (draft := next(drafts, None)) is None:
                return
            part = _finished(draft, account)
        yield part


def _invalid_patients(
    source: CohortSource, options: ReadOptions, account: Account, rows_per_shard: int
) -> set[str]:
    """A pass of its own, since a patient's invalid course may come shards after a valid one."""
    scratch, invalid = account.afresh(), set()
    for cohort, _ in _parts(source, options, scratch, rows_per_shard):
        invalid |= _invalid_in(cohort, scratch.findings)
    return invalid


def _invalid_in(cohort: Cohort, findings: Findings) -> set[str]:
    return set(cohort.courses["patient"][_among(cohort.courses["id"], findings.invalid_ids)])


def _among(names: pd.Series, chosen: set[str]) -> np.ndarray:
    """Takes time in proportion to the shard, however many have been chosen from other shards."""
    if not chosen:
        return np.zeros(len(names), bool)
    return np.array([name in chosen for name in names.tolist()], bool)


def _drafts(
    source: CohortSource, options: ReadOptions, account: Account, rows_per_shard: int
) -> Iterator[Draft]:
    if isinstance(source, StreamData):
        yield read_stream_data(source, account)
        return
    given, name = _checked(source), source_name(source)
    mapping = load_mapping(options.mapping, given)
    joins = [read_join(own, mapping, account.aside()) for own in mapping.join]
    tables = find_tables(given, mapping)
    if tables or isinstance(given, dict):
        yield read_hospital(open_tables(tables, name, mapping, account), joins, mapping, account)
        return
    layout = event_table.keeping_other_records(
        open_layout(given, name, EVENTS, mapping, mapping, account)
    )
    layout, is_empty = without_unused(layout, account), True
    for table in event_table.table_shards(layout, rows_per_shard, account):
        if account.totals is None and len(table) >= rows_per_shard:
            account.totals = event_table.count_whole_table(layout, table.schema, account)
        account.findings.refused.clear()
        event_table.leave_out_others(sheet := read_sheet(layout, table, account))
        if len(sheet):
            is_empty = False
            yield event_table.read_events(sheet, joins)
    if is_empty:
        reasons = "".join(f"; {rows:,} left out: {x}" for x, rows in account.rows_left_out.items())
        raise InputError(f"{name} has no rows of data{reasons}. Check the file and any filters.")


def _finished(draft: Draft, account: Account) -> tuple[Cohort, np.ndarray]:
    """The checked cohort, and the number of rows of the input in each course."""
    check_courses(draft)
    check_against_age(draft, account.needed)
    rows = draft.rows
    patients = pd.array(draft.patients, "str")
    keys = patient_keys(patients.to_numpy(object))
    courses = {"id": pd.array(rows.ids, "str"), "patient": patients, "patient_key": keys}
    events = {"course": rows.course, "row": rows.places & (ROWS_PER_FILE - 1)}
    events |= {name: draft.fields[name] for name in _EVENT_COLUMNS}
    covariates = derive_ages(draft.covariates, rows.course, events["clock"], account)
    covariates |= as_booleans(covariates, account)
    cohort = Cohort(
        pd.DataFrame(courses, copy=False),
        pd.DataFrame(events, copy=False),
        pd.DataFrame(covariates, index=pd.RangeIndex(len(rows.course)), copy=False),
    )
    flag_warnings(cohort, rows, account.output_column)
    starts = np.flatnonzero(run_starts(rows.course))
    if draft.weights is None:
        return cohort, np.diff(starts, append=len(rows.course))
    return cohort, np.add.reduceat(draft.weights, starts, dtype=int)


def _checked(source: object) -> Path | pd.DataFrame | Tables:
    if isinstance(source, dict):
        return {str(role).lower(): _table(table) for role, table in source.items()}
    return _table(source)


def _table(table: object) -> Path | pd.DataFrame:
    if isinstance(table, str | os.PathLike):
        return Path(table)
    if isinstance(table, pd.DataFrame):
        return table
    raise InputError(
        f"A cohort cannot be read from a {type(table).__name__}. Give a path or a DataFrame, "
        "or a check's `cohort`."
    )


def lacks_doses(cohort: Cohort) -> bool:
    """Whether there is nothing to simulate."""
    return not (cohort.events["amt"].any() or cohort.events["rate"].any())


def source_name(source: CohortSource) -> str:
    """What messages call the cohort."""
    source = source.path if isinstance(source, StreamData) else source
    return (Path(source).name or str(source)) if isinstance(source, str | os.PathLike) else "cohort"


def input_tables(source: CohortSource, mapping: Any) -> list[tuple[str, Path | pd.DataFrame]]:
    """Each file or DataFrame that reading depends on, after its role."""
    if isinstance(source, StreamData):
        return [("cohort", source.path)]
    given = _checked(source)
    rules = load_mapping(mapping, given)
    tables = find_tables(given, rules) or (given if isinstance(given, dict) else {"cohort": given})
    joined = [("join", rules.folder / join.file) for join in rules.join if join.file]
    file = mapping_path(mapping, given)
    return [*tables.items(), *([("mapping", file)] if file else []), *joined]
