"""One table of events, as users of NONMEM, Monolix and Pmetrics keep it."""

import numpy as np

from tdmjax.cohort.covariates import read_covariates
from tdmjax.cohort.draft import Draft, patients_of
from tdmjax.cohort.fields import Fields, dose_fields, flag_unread_routes, level_fields, skip_routes
from tdmjax.cohort.sheet import Sheet
from tdmjax.cohort.times import read_times


def read_events(sheet: Sheet) -> Draft:
    """Timestamps become hours since the first record of their course."""
    skip_routes(sheet)
    fields = {"TIME": _hours(sheet)} | dose_fields(sheet) | level_fields(sheet)
    if "EVID" in sheet:
        fields["EVID"] = sheet.numbers("EVID")
    else:
        sheet.account.note("There is no EVID, so doses and levels are told apart by AMT and DV.")
    if "RATE" not in sheet and "DUR" not in sheet:
        sheet.account.note("There is no RATE or DUR, so no dose is an infusion.")
    flag_unread_routes(sheet, fields)
    if sheet.layout.is_pmetrics:
        fields |= _pmetrics_codes(fields)
    rows = sheet.rows
    patients = patients_of(rows, sheet.labels("PATIENT")) if "PATIENT" in sheet else rows.ids
    return Draft(rows, patients, fields, read_covariates(sheet, sheet.layout.covariates))


def _hours(sheet: Sheet) -> np.ndarray:
    times, kind = read_times(sheet)
    if kind == "elapsed":
        return times
    first = np.full(len(sheet.rows.ids), np.inf)
    np.fmin.at(first, sheet.rows.course, times)
    return (times - first[sheet.rows.course]) / 3600


def _pmetrics_codes(fields: Fields) -> Fields:
    """OUT = -99 is a missing level, and ADDL = -1 is steady state."""
    missing = fields["DV"] == -99
    codes = {
        "DV": np.where(missing, np.nan, fields["DV"]),
        "MDV": np.where(missing, 1, fields.get("MDV", np.nan)),
    }
    if "ADDL" in fields:
        steady = fields["ADDL"] == -1
        codes["ADDL"] = np.where(steady, 0, fields["ADDL"])
        codes["SS"] = np.where(steady, 1, fields.get("SS", 0.0))
    return codes
