"""A cohort after reading: valid, in fixed units, and in the order its events take effect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from tdmjax.errors import InputError
from tdmjax.files import temporary_for
from tdmjax.runs import run_starts, spread
from tdmjax.tables.writing import write_csv
from tdmjax.vocabulary import AS_WRITTEN, EXTRAVASCULAR, INTRAVENOUS

STATED_UNITS = {"TIME": "TIME [h]", "AMT": "AMT [mg]", "DV": "DV [mg/L]"}


@dataclass(frozen=True, repr=False)
class Cohort:
    """Whole courses of treatment: all of a study's, or one shard of them.

    Attributes
    ----------
    courses : one row per course: `id` and `patient` (text), and `patient_key` (uint64), a hash of
        `patient` that is the same on every machine.
    events : one row per record, grouped by course in the order of `courses`. No record is both a
        dose and a level. Every column is always present and backed by NumPy.

        ======== ======= ==============================================================
        course   int32   row of `courses`
        row      int64   line or row of the source, for messages
        time     float64 hours, as results report them
        clock    float64 hours since the course's first record; never runs backward,
                         even where `time` restarts at a reset
        evid     int8    0 level, 1 dose, 2 other (also an ignored level), 3 reset,
                         4 reset and dose
        amt      float64 mg; 0 where there is no dose
        rate     float64 mg/h where the rate was given, -1 or -2 where it is modelled, or 0
        dur      float64 hours where only the duration was given, otherwise 0
        addl     int32   further doses
        ii       float64 hours between them
        ss       int8    0, 1 or 2
        cmt      int8    as numbered, 0 where none was given, or the code of a route
        dv       float64 mg/L where `evid` is 0 (the limit, if censored), otherwise NaN
        cens     int8    1 below the limit, -1 above it, otherwise 0
        occ      float64 the given occasion, a whole number; NaN where none was given
        ======== ======= ==============================================================
    covariates : one row per record of `events`; upper-case names; NaN where nothing was recorded,
        for nothing is carried within a course. Numeric columns are float64, the standard ones in
        their default units. Text columns are categorical and serve only to stratify. Boolean
        ones are 0/1 columns that only the description of the cohort reads.
    units : of a cohort that `check` gives: the stated unit of each covariate that is not standard.
    left_out : how many patients that check left out.
    """

    courses: pd.DataFrame
    events: pd.DataFrame
    covariates: pd.DataFrame
    units: Mapping[str, str] = field(default_factory=dict)
    left_out: int = 0

    def __repr__(self) -> str:
        return f"<tdmjax cohort: {len(self.courses):,} courses, {len(self.events):,} records>"


def patient_keys(patients: np.ndarray) -> np.ndarray:
    """The `patient_key` of each identifier. Folds and resamples follow from it."""
    return pd.util.hash_array(patients, categorize=False)


def shard_starts(starts: np.ndarray, rows_per_shard: int) -> np.ndarray:
    """The courses that begin a shard, given the row at which each course starts."""
    return np.flatnonzero(run_starts(starts // rows_per_shard))


def cohort_shards(cohort: Cohort, rows_per_shard: int) -> Iterator[Cohort]:
    """Shards of about `rows_per_shard` records."""
    starts = np.flatnonzero(run_starts(cohort.events["course"].to_numpy()))
    firsts, bounds = shard_starts(starts, rows_per_shard), np.append(starts, len(cohort.events))
    for first, end in pairwise([*firsts.tolist(), len(starts)]):
        rows, courses = slice(bounds[first], bounds[end]), cohort.courses.iloc[first:end]
        views = courses, cohort.events.iloc[rows], cohort.covariates.iloc[rows]
        courses, events, covariates = (view.reset_index(drop=True) for view in views)
        yield Cohort(courses, events.assign(course=events["course"] - first), covariates)


def courses_at(cohort: Cohort, chosen: np.ndarray) -> Cohort:
    """The courses at these positions, in this order."""
    first, end = np.searchsorted(cohort.events["course"], np.array([chosen, chosen + 1], np.int32))
    course, position = spread(end - first)
    rows = first[course] + position
    return Cohort(
        cohort.courses.take(chosen).reset_index(drop=True),
        cohort.events.take(rows).reset_index(drop=True).assign(course=course.astype(np.int32)),
        cohort.covariates.take(rows).reset_index(drop=True),
    )


def join_shards(shards: list[Cohort]) -> Cohort:
    """One cohort of all the shards, in order."""
    if len(shards) == 1:
        return shards[0]
    offsets = np.cumsum([0, *(len(shard.courses) for shard in shards[:-1])], dtype=np.int32)
    events = pd.concat([shard.events for shard in shards], ignore_index=True)
    events["course"] += np.repeat(offsets, [len(shard.events) for shard in shards])
    courses = pd.concat([shard.courses for shard in shards], ignore_index=True)
    return Cohort(courses, events, stack_covariates([shard.covariates for shard in shards]))


def stack_covariates(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """One below the other. Text stays categorical even where their categories differ."""
    stacked = pd.concat(frames, ignore_index=True)
    mixed = [x for x, kind in stacked.dtypes.items() if kind.kind == "O" and kind != "category"]
    return stacked.astype(dict.fromkeys(mixed, "str")).astype(dict.fromkeys(mixed, "category"))


def write_cohort(cohort: Cohort, path: Path | str, labelled: bool = False) -> None:
    """Write the event table as Parquet or as NONMEM's CSV, and state its units if `labelled`."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".parquet", ".csv"):
        raise InputError(f"{path} ends in neither .parquet nor .csv. Choose one of them.")
    table = labelled_event_table(cohort) if labelled else event_table(cohort)
    with temporary_for(path) as temporary:  # a CSV cut short would pass for a smaller cohort
        if suffix == ".csv":
            write_csv(table, temporary, empty=".")
        else:
            table.to_parquet(temporary, index=False)


def _routes(events: pd.DataFrame) -> pd.Series:
    """A dose's ADM: its route, or 1 for the first compartment. One with a CMT needs none."""
    names = {INTRAVENOUS: "IV", EXTRAVASCULAR: "extravascular", 0: "1"}
    return events["CMT"].map(names).where(events["EVID"].isin([1, 4]))


def event_table(cohort: Cohort) -> pd.DataFrame:
    """The cohort in NONMEM's vocabulary. An optional column that says nothing is left off.

    A dose given by its duration has RATE -2, NONMEM's sign to take the duration from `D1 = DUR`.
    """
    events = cohort.events.drop(columns=["course", "row", "clock"]).rename(columns=str.upper)
    courses = cohort.courses.take(cohort.events["course"]).reset_index(drop=True)
    events.insert(0, "ID", courses["id"])
    events["RATE"] = np.where(events["DUR"] > 0, -2, events["RATE"])
    events["MDV"] = (events["EVID"] != 0).astype(np.int8)
    if not cohort.courses["id"].equals(cohort.courses["patient"]):
        events["PATIENT"] = courses["patient"]
    if (events["CMT"] < 0).any() or "ROUTE" in cohort.covariates:
        events["ADM"], events["CMT"] = _routes(events), events["CMT"].clip(lower=0)
    silent = [x for x in ("DUR", "II", "SS", "CMT", "CENS") if not events[x].any()]
    # Beside an interval, an ADDL of 0 says that no dose is left unlisted.
    silent += ["ADDL"] if "II" in silent else []
    silent += ["OCC"] if events["OCC"].isna().all() else []
    headings = {name: f"{name} [{unit}]" for name, unit in cohort.units.items()}
    covariates = cohort.covariates.rename(columns=headings)
    return pd.concat([events.drop(columns=silent), covariates], axis="columns")


def labelled_event_table(cohort: Cohort) -> pd.DataFrame:
    """`event_table` with its units stated, whatever a model would take them for."""
    return event_table(cohort).rename(columns=STATED_UNITS)


def output_values(cohort: Cohort, column: str) -> np.ndarray:
    """For each record, the number that says what it measures."""
    if column == "CMT":
        return cohort.events["cmt"].to_numpy(float)
    own = cohort.covariates.get(column + AS_WRITTEN, cohort.covariates.get(column, 1.0))
    own = own if np.issubdtype(np.asarray(own).dtype, np.number) else 1.0
    return np.nan_to_num(np.broadcast_to(own, len(cohort.events)).astype(float), nan=1)
