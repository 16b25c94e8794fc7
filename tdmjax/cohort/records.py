"""Records that have been read, what each one is, and the rules that it must meet on its own."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.covariates import Covariates
from tdmjax.cohort.fields import Fields
from tdmjax.runs import any_by, latest, run_starts
from tdmjax.tables.account import Rows
from tdmjax.tables.cells import Labels, is_among
from tdmjax.vocabulary import (
    DOSE,
    EXTRAVASCULAR,
    INTRAVENOUS,
    LEVEL,
    MODELLED_DURATION,
    MODELLED_RATE,
    OTHER,
    RESET,
    RESET_AND_DOSE,
)

MOST_ADDL = 10_000

# name: lowest, highest, what an empty cell means, remedy
_CODES = {
    "EVID": (0, 4, -1, "Use 0 for a level, 1 a dose, 2 other, 3 a reset or 4 a reset and dose."),
    "MDV": (0, 1, -1, "Use 1 for a level to ignore, otherwise 0."),
    "SS": (0, 2, 0, "Use 1 to replace the state with the steady state, 2 to add it, or 0."),
    "CMT": (INTRAVENOUS, 127, 0, "Give the number of a compartment."),
    "CENS": (-1, 1, 0, "Use 1 below the limit, -1 above it, otherwise 0."),
    "ADDL": (0, MOST_ADDL, 0, f"Give the number of further doses, at most {MOST_ADDL:,}."),
    "OCC": (0, 2**31 - 1, -1, "Number the occasions with whole numbers from 0 or 1."),
}
# Codes that mean 1 here. NONMEM's SS 3 only starts its iteration elsewhere, and neither its MDV 101
# nor Monolix's MDV 2 is fitted.
_LIKE_ONE = {"SS": [3], "MDV": [2, 101]}


@dataclass(frozen=True)
class Draft:
    """`patients` holds the person of each of `rows.ids`; the rest has a value for each record.

    `weights` is the number of rows of the input that each record stands for, if not one each.
    """

    rows: Rows
    patients: pa.Array
    fields: Fields
    covariates: Covariates
    weights: np.ndarray | None = None

    def take(self, records: np.ndarray) -> "Draft":
        """These records, in this order."""
        return Draft(
            replace(self.rows, places=self.rows.places[records], course=self.rows.course[records]),
            self.patients,
            {name: values[records] for name, values in self.fields.items()},
            {name: values[records] for name, values in self.covariates.items()},
            None if self.weights is None else self.weights[records],
        )

    def with_copies(self, records: np.ndarray, before: np.ndarray) -> tuple["Draft", np.ndarray]:
        """Insert a copy of each record, with no covariates; return where the copies stand.

        `before` holds the record that each copy precedes, in ascending order.
        """
        draft = self.take(np.insert(np.arange(len(self.rows.course)), before, records))
        copies = before + np.arange(len(before))
        for values in draft.covariates.values():
            values[copies] = np.nan
        weights = np.ones(len(draft.rows.course), int) if draft.weights is None else draft.weights
        weights[copies] = 0
        return replace(draft, weights=weights), copies

    def split(self, opens: np.ndarray, *, same_patient: bool) -> "Draft":
        """A course from each record that `opens` one. The records are grouped by ID."""
        owner, findings = self.rows.course[opens], self.rows.findings
        old_ids, patients = self.rows.ids.take(owner), self.patients.take(owner)
        ids = _numbered(old_ids, np.arange(len(owner)) - latest(run_starts(owner)) + 1)
        if findings.invalid_ids:
            pairs = zip(old_ids.to_pylist(), ids.to_pylist(), strict=True)
            findings.invalid_ids.update([new for old, new in pairs if old in findings.invalid_ids])
        if not same_patient:
            patients = pc.if_else(pc.equal(patients, old_ids), ids, patients)
        rows = replace(self.rows, course=np.cumsum(opens, dtype=np.int32) - 1, ids=ids)
        return replace(self, rows=rows, patients=patients)


def _numbered(ids: pa.Array, nth: np.ndarray) -> pa.Array:
    """0071, then 0071/2, with more slashes if another patient is already called that."""
    mark, numbers = "/", pa.array(nth).cast(pa.string())
    while True:
        named = pc.if_else(nth > 1, pc.binary_join_element_wise(ids, numbers, mark), ids)
        if pc.count_distinct(named).as_py() == len(named):
            return named
        mark += "/"


def hours_since_first(rows: Rows, seconds: np.ndarray) -> np.ndarray:
    """Timestamps as hours since the earliest of their ID."""
    first = np.full(len(rows.ids), np.inf)
    np.fmin.at(first, rows.course, seconds)
    return (seconds - first[rows.course]) / 3600


def patients_of(rows: Rows, given: Labels) -> pa.Array:
    """The PATIENT that the rows of each ID agree on; the ID itself where they give none."""
    codes = np.full(len(rows.ids), -1, np.int32)
    stated = ~given.spread(is_among(given.texts, [""]))
    known = slice(None) if stated.all() else stated
    codes[rows.course[known][::-1]] = given.codes[known][::-1]
    remedy = "An ID is one course of one person, so give each person's course its own ID."
    differs = stated & (given.codes != codes[rows.course])
    rows.refuse(differs, "PATIENT", "{} differs from earlier rows of this ID", remedy, given)
    everyone = pa.concat_arrays([given.texts, rows.ids])
    return everyone.take(np.where(codes < 0, len(given.texts) + np.arange(len(codes)), codes))


def settle_records(draft: Draft, any_sign: bool = False) -> Draft:
    """Check NONMEM's columns, and turn them into the columns of `Cohort.events`.

    A negative level is taken for a code, unless levels may have `any_sign`.
    """
    draft = _levels_split_from_doses(draft)
    rows, fields = draft.rows, draft.fields
    codes = {name: _code(rows, fields, name) for name in _CODES}
    doses = _doses(rows, fields, codes)
    evid = _kinds(rows, fields, codes, doses)
    _clear_other_rows(rows, doses, evid)
    is_level = evid == LEVEL
    events = {
        "time": _times(rows, fields["TIME"]),
        "evid": evid,
        **doses,
        "cmt": _compartments(rows, codes["CMT"], evid),
        "dv": _levels(rows, fields["DV"], is_level, any_sign),
        "cens": codes["CENS"] * is_level,
        "occ": fields.get("OCC", np.full(len(evid), np.nan)),
    }
    if "backward" in fields:
        events["backward"] = fields["backward"] & (doses["addl"] > 0)
    return replace(draft, fields=events)


def clear_records(events: Fields, records: np.ndarray, evid: int) -> None:
    """Make these records hold no dose and no level."""
    for name in ("amt", "rate", "dur", "addl", "ii", "ss", "cmt", "cens"):
        events[name][records] = 0
    events["dv"][records], events["evid"][records] = np.nan, evid


def _compartments(rows: Rows, cmt: np.ndarray, evid: np.ndarray) -> np.ndarray:
    """Only a dose has a route. A level is of the central compartment."""
    if (named := cmt < 0).any():
        remedy = "Write central, or set MDV to 1."
        in_depot = (cmt == EXTRAVASCULAR) & (evid == LEVEL)
        rows.refuse(in_depot, "CMT", "a level from the depot is not supported", remedy)
        cmt[named & (evid != DOSE) & (evid != RESET_AND_DOSE)] = 0
    return cmt


def _levels_split_from_doses(draft: Draft) -> Draft:
    """A row that is both, as Monolix allows, becomes a level and then a dose."""
    fields = draft.fields
    both = (fields["AMT"] > 0) & (fields["DV"] > 0)
    if not both.any():
        return draft
    mdv, evid = fields.get("MDV", np.nan), fields.get("EVID", np.nan)
    meant = both & (np.isnan(evid) & (mdv != 1) | (evid == DOSE) & (mdv == 0))
    _refuse_dose_on_every_row(draft, meant & np.isnan(evid))
    remedy = "If it is a level, give it a row of its own."
    draft.rows.flag(both & ~meant & (evid != LEVEL), "DV on a dose row is not used", remedy)
    draft.rows.count(meant, "row with a dose and a level, the level taken first")
    source = np.repeat(np.arange(len(both)), meant + 1)
    split, level = draft.take(source), np.flatnonzero(np.diff(source) == 0)
    for name in {"AMT", "RATE", "DUR", "ADDL", "II", "SS", "CMT", "EVID"} & set(fields):
        split.fields[name][level] = 0
    weights = np.ones(len(source), np.int8) if split.weights is None else split.weights
    weights[level] = 0
    return replace(split, weights=weights)


def _refuse_dose_on_every_row(draft: Draft, inferred: np.ndarray) -> None:
    """Tables such as R's Theoph repeat the subject's one dose beside each level."""
    course, courses = draft.rows.course, len(draft.rows.ids)
    is_both = (draft.fields["AMT"] > 0) & ~np.isnan(draft.fields["DV"])
    throughout = ~any_by(course, ~is_both, courses) & (np.bincount(course, minlength=courses) > 1)
    draft.rows.refuse(
        inferred & throughout[course],
        "AMT",
        "every row of this ID has a dose and a level",
        "Keep AMT only where a dose was given or, if each row is a dose, add EVID 1 and MDV 0.",
    )


def _code(rows: Rows, fields: Fields, name: str) -> np.ndarray:
    low, high, empty, remedy = _CODES[name]
    kind = np.int8 if high <= 127 else np.int32
    if name not in fields:
        return np.full(len(rows.places), empty, kind)
    values = fields[name]
    with np.errstate(invalid="ignore"):
        codes: np.ndarray = values.astype(kind)
    unusable = (codes != values) | (codes < low) | (codes > high)
    if unusable.any():
        like_one = np.isin(values, _LIKE_ONE.get(name, []))
        refused = unusable & ~like_one & ~np.isnan(values)
        rows.refuse(refused, name, "{} is not supported", remedy, values)
        codes[unusable], codes[like_one] = empty, 1
    return codes


def _times(rows: Rows, time: np.ndarray) -> np.ndarray:
    """An unusable time borrows its neighbour's, so that it is the cause of no further error."""
    unusable = ~(np.abs(time) < 1e9)
    if not unusable.any():
        return time
    rows.refuse(np.isnan(time), "TIME", "it is empty", "Give every row its time.")
    rows.refuse(unusable, "TIME", "{} is too large", "Give hours, or a date and time.", time)
    return np.append(time, 0)[latest(~unusable)]


def _size(rows: Rows, fields: Fields, name: str, remedy: str) -> np.ndarray:
    if name not in fields:
        return np.zeros(len(rows.places))
    rows.refuse(fields[name] < 0, name, "{} is negative", remedy, fields[name])
    return np.fmax(fields[name], 0)


def _doses(rows: Rows, fields: Fields, codes: Fields) -> Fields:
    amt = _size(rows, fields, "AMT", "Give the dose in mg.")
    dur = _size(rows, fields, "DUR", "Give the infusion length in hours.")
    ii = _size(rows, fields, "II", "Give the hours between doses.")
    rate = _rates(rows, fields, amt, dur)
    addl, ss = codes["ADDL"], codes["SS"]
    if addl.any() or ss.any():
        remedy = "Give the hours between doses."
        rows.refuse((addl > 0) & (amt > 0) & (ii == 0), "II", "ADDL needs an interval", remedy)
        rows.refuse((ss > 0) & (amt > 0) & (ii == 0), "II", "SS needs an interval", remedy)
    return {"amt": amt, "rate": rate, "dur": dur, "addl": addl, "ii": ii, "ss": ss}


def _rates(rows: Rows, fields: Fields, amt: np.ndarray, dur: np.ndarray) -> np.ndarray:
    """Also clears `dur` where the rate is given, once the two are seen to agree."""
    if "RATE" not in fields:
        return np.zeros(len(amt))
    given = fields["RATE"]
    if (negative := given < 0).any():
        rows.refuse(
            negative & (given != MODELLED_RATE) & (given != MODELLED_DURATION),
            "RATE",
            "{} is negative",
            "Give the rate in mg/h, -1 for a modelled rate, or -2 for a modelled duration.",
            given,
        )
    rate = np.fmax(given, 0)
    if negative.any():
        is_modelled = (given == MODELLED_RATE) | (given == MODELLED_DURATION) & ~(dur > 0)
        rate = np.where(is_modelled & (amt > 0), given, rate)
        dur[rate < 0] = 0
    if "DUR" in fields:
        both = (rate > 0) & (dur > 0)
        # Rounding a duration to a minute or a rate to three digits is no disagreement.
        apart = both & (amt > 0) & (np.abs(rate * dur - amt) > 0.01 * amt + rate / 120)
        rows.refuse(apart, "DUR", "{} h is not AMT / RATE", "Correct one, or give only one.", dur)
        dur[both] = 0
    return rate


def _kinds(rows: Rows, fields: Fields, codes: Fields, doses: Fields) -> np.ndarray:
    """The EVID of each record: as given or inferred, with an ignored level counted as other."""
    evid, mdv = codes["EVID"], codes["MDV"]
    gives = doses["amt"] > 0
    if doses["ss"].any():
        gives |= (doses["ss"] > 0) & (doses["rate"] > 0) & (doses["ii"] == 0) & (doses["addl"] == 0)
    if (unstated := evid < 0).any():
        is_level = ~gives & (~np.isnan(fields["DV"]) | (mdv == 0))
        described = (
            (doses["rate"] > 0) | (doses["dur"] > 0) | (doses["addl"] > 0) | (doses["ss"] > 0)
        )
        # A row that describes a dose is one, so that a missing AMT is an error and no lost dose.
        dosing = gives | (described & ~is_level & np.isnan(fields["AMT"]))
        evid = np.where(unstated, np.int8(OTHER) - dosing - np.int8(2) * is_level, evid)
    is_dose = (evid == DOSE) | (evid == RESET_AND_DOSE)
    remedy = "Set EVID to 1 if it is a dose, or else leave AMT empty."
    stray = (doses["amt"] > 0) & ~is_dose
    rows.refuse(stray & (evid != OTHER), "EVID", "{} does not go with an AMT", remedy, evid)
    rows.flag(stray & (evid == OTHER), "AMT on a row with EVID 2 is not given", remedy)
    if (empty := is_dose & ~gives).any():
        _check_empty_doses(rows, fields, doses, empty)
        evid[empty] = np.where(evid[empty] == DOSE, OTHER, RESET)
    if (ignored := (evid == LEVEL) & (mdv == 1)).any():
        rows.count(ignored, "level marked as missing or ignored, not fitted or forecast")
        evid[ignored] = OTHER
    return evid


def _check_empty_doses(rows: Rows, fields: Fields, doses: Fields, empty: np.ndarray) -> None:
    remedy = "Give the dose in mg. A constant infusion at steady state has SS=1, II=0 and a RATE."
    described = (doses["rate"] + doses["dur"] + doses["ss"] > 0) | (fields["AMT"] != 0)
    rows.refuse(empty & described, "AMT", "the dose has no amount", remedy)
    rows.flag(empty & ~described, "dose of 0 mg", "Remove the row, or give the amount.")


def _clear_other_rows(rows: Rows, doses: Fields, evid: np.ndarray) -> None:
    """Files often repeat RATE or II on every row, which means nothing where there is no dose."""
    is_dose = (evid == DOSE) | (evid == RESET_AND_DOSE)
    described = (doses["addl"] > 0) | (doses["ss"] > 0)
    remedy = "If it is a dose, give its AMT."
    rows.flag(described & ~is_dose, "ADDL or SS on a row with no dose is not used", remedy)
    rows.flag(
        (doses["rate"] > 0) & (evid == OTHER), "RATE on a row with no dose is not used", remedy
    )
    for values in doses.values():
        if (stray := (values != 0) & ~is_dose).any():
            values[stray] = 0


def _levels(rows: Rows, dv: np.ndarray, is_level: np.ndarray, any_sign: bool) -> np.ndarray:
    levels = np.flatnonzero(is_level)
    given = dv[levels]
    remedy = "Give the level, or set MDV to 1."
    rows.refuse(levels[np.isnan(given)], "DV", "the level is empty", remedy)
    remedy = "Correct it, set MDV to 1, or list the code under `missing` in the mapping."
    rows.refuse(levels[(given < 0) & (not any_sign)], "DV", "{} is negative", remedy, dv)
    kept = np.full(len(dv), np.nan)
    kept[levels] = given
    return kept
