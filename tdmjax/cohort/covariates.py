"""Covariates: their kind, their unit, whether a human could have them, and how ages advance."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.runs import carried_forward, latest, run_starts
from tdmjax.tables.account import Account, Rows
from tdmjax.tables.cells import Labels, is_among, is_number, is_text, written_numbers
from tdmjax.tables.sheet import Sheet, in_one_unit, label_counts, refuse_unit_clash, unit_column
from tdmjax.units import STANDARD_COVARIATES, unit_factor
from tdmjax.vocabulary import AS_WRITTEN

Covariates = dict[str, np.ndarray | pd.Categorical]

TRUTH = {"true": 1.0, "false": 0.0}
YES_OR_NO = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}
_FEMALE = {"f": 1.0, "female": 1.0, "woman": 1.0, "m": 0.0, "male": 0.0, "man": 0.0}
_SEX_NOT_KNOWN = ["", "u", "unk", "unknown", "o", "other", "x"]
# One patient can pass these, but not half of a cohort: 30 umol/L is a child's usual creatinine.
_HIGHEST_MEDIAN = {"SCR": 15.0, "WT": 350.0}
_AGES = {"AGE", "PNA", "PMA", "GA"}
YEAR_DAYS = 365.25
TERM_WEEKS = 40
INFANCY_YEARS = 1
AGEING_PER_HOUR = {"AGE": 1 / (24 * YEAR_DAYS), "PNA": 1 / 24, "PMA": 1 / 168}
"""What an hour adds to each age, in its default unit."""


def with_sources(names: Iterable[str]) -> frozenset[str]:
    """These covariates, and those that they may be derived from."""
    needed = set(names)
    needed |= {"SEX"} if needed & {"FEMALE", "FEMALE" + AS_WRITTEN} else set()
    needed |= _AGES if "PMA" in needed else set()
    needed |= {"AGE", "PNA"} if needed & {"AGE", "PNA"} else set()
    return frozenset(needed)


def is_needed(sheet: Sheet, name: str) -> bool:
    """Whether a fault in this covariate could change a result."""
    return sheet.account.needed is None or name in sheet.account.needed


def read_covariates(sheet: Sheet, names: list[str]) -> Covariates:
    """Each column as float64 in its default unit, or as categories. SEX as text gives FEMALE."""
    covariates: Covariates = {}
    of_units = {unit_column(sheet, name) for name in names}
    for name in [name for name in names if name not in of_units]:
        values = _read(sheet, name) if is_needed(sheet, name) else read_unneeded(sheet, name, _read)
        if values is not None:
            covariates[name] = values
    covariates |= as_written(sheet, names)
    if isinstance(sex := covariates.get("SEX"), pd.Categorical):
        covariates["FEMALE"] = _female(sheet, sex, covariates.get("FEMALE"))
        if "FEMALE" + AS_WRITTEN in (sheet.account.needed or ()):
            covariates["FEMALE" + AS_WRITTEN] = covariates["FEMALE"]
    elif sex is not None and "FEMALE" not in covariates:
        sheet.account.note(
            "SEX is a number, so FEMALE is not derived from it. To derive it, write M and F, or "
            'say in the mapping what the codes mean: [values] SEX = { 1 = "M", 2 = "F" }.'
        )
    return covariates


def as_written(sheet: Sheet, names: Iterable[str]) -> Covariates:
    """A copy of each of these columns that a control stream reads, with nothing done to it."""
    copies: Covariates = {}
    for name in names:
        if name + AS_WRITTEN not in (sheet.account.needed or ()) or name + AS_WRITTEN in sheet:
            continue
        if name == "SEX" and sheet.labels(name).among(list(_FEMALE)).any():
            remedy = "Write the numbers by which the stream knows the sexes."
            sheet.refuse_column(name, "it is in words, and a stream needs numbers", remedy)
            continue
        copies[name + AS_WRITTEN] = values = sheet.numbers(name, TRUTH)
        if fault := _unit_fault(sheet, name, values):
            remedy = f"Declare the stream's unit of {name} in its .units.toml, under [covariates]."
            sheet.refuse_column(name, f"{fault}, and a stream takes it as written", remedy)
    return copies


def _unit_fault(sheet: Sheet, name: str, values: np.ndarray) -> str | None:
    """Why a stream that declares no unit for this column may well want another."""
    column = unit_column(sheet, name) or (
        "UNIT" in sheet and "NAME" in sheet.layout.names and "UNIT"
    )
    stated = [*label_counts(sheet.labels(column), ~np.isnan(values))] if column else []
    if len(stated) > 1:
        return "its rows differ in unit"
    unit, standard = sheet.layout.unit(name) or "".join(stated), STANDARD_COVARIATES.get(name)
    is_unusual = unit and standard and unit_factor(standard.factors, unit) not in (None, 1)
    return f"it is in {unit}" if is_unusual else None


def flag_left_empty(rows: Rows, which: np.ndarray, name: str) -> None:
    """Tell of cells that would be errors if their column were needed."""
    remedy = "Nothing here needs it. Correct it before a model or an option does."
    rows.flag(which, f"unusable {name}, left empty", remedy)


def _trial(sheet: Sheet) -> Sheet:
    """A view of the sheet whose errors are kept apart from the cohort's."""
    trial, findings = copy(sheet), sheet.account.findings.scratch()
    trial.account = replace(sheet.account, findings=findings)
    trial.rows = replace(sheet.rows, findings=findings)
    return trial


def read_unneeded(sheet: Sheet, name: str, read: Callable[[Sheet, str], Any]) -> Any:
    """What would be an error is left out instead: a cell with a flag, a column with a note."""
    trial = _trial(sheet)
    found = trial.account.findings
    values = read(trial, name)
    if found.spoils_all:
        fault = next(x.message for x in found.listed if x.row is None)
        sheet.account.note(f"{fault}. Nothing here needs {name}, so it is left out.")
        return None
    if values is not None and found.refused:
        faulty = np.isin(sheet.rows.places, np.concatenate(list(found.refused.values())))
        flag_left_empty(sheet.rows, faulty, name)
        values = values.copy()
        values[faulty] = np.nan
    return values


def _read(sheet: Sheet, name: str) -> np.ndarray | pd.Categorical | None:
    kind = sheet.table[name].type
    if name in STANDARD_COVARIATES:
        return _standard(sheet, name)
    if name in ("FEMALE", "HD"):
        return _indicator(sheet, name)
    if not (is_number(kind) or is_text(kind) or pa.types.is_dictionary(kind)):
        sheet.account.not_used(f"{sheet.layout.source.name}: {name}")
        return None
    if name in [sheet.layout.ours(heading) for heading in sheet.rules.text]:
        return sheet.labels(name).categorical()
    numbers = sheet.plain_numbers(name)
    cells = sheet.account.in_whole_table(f"kind of {name}", lambda: _kinds(sheet, name, numbers))
    # A few words among numbers that are to be used are errors, not categories.
    if cells["words"] <= (cells["numbers"] if is_needed(sheet, name) else 0):
        numbers = sheet.numbers(name, TRUTH) if numbers is None else numbers
        return in_one_unit(sheet, name, numbers)
    if cells["words"] <= cells["numbers"]:
        sheet.account.note(f"{name} has words among its numbers, so it is read as text.")
    labels = sheet.labels(name)
    return _sex(sheet, labels) if name == "SEX" else labels.categorical()


def _kinds(sheet: Sheet, name: str, numbers: np.ndarray | None) -> dict[str, int]:
    if numbers is not None:
        return {"numbers": int(np.count_nonzero(~np.isnan(numbers))), "words": 0}
    labels = sheet.labels(name)
    rows = np.bincount(labels.codes, minlength=len(labels.texts))
    numeric = ~np.isnan(np.fmax(*(written_numbers(labels.texts, mark) for mark in ".,")))
    numeric |= is_among(labels.texts, TRUTH)
    worded = ~numeric & ~is_among(labels.texts, [""])
    return {"numbers": int(rows[numeric].sum()), "words": int(rows[worded].sum())}


def _indicator(sheet: Sheet, name: str) -> np.ndarray:
    values = sheet.numbers(name, YES_OR_NO)
    wrong = (values != 0) & (values != 1) & ~np.isnan(values)
    sheet.rows.refuse(wrong, name, "{} is neither 0 nor 1", "Write 1 for yes and 0 for no.", values)
    return values


def _sex(sheet: Sheet, labels: Labels) -> pd.Categorical:
    distinct = Labels(np.arange(len(labels.texts)), labels.texts)
    female = distinct.looked_up(_FEMALE)
    wrong = np.isnan(female) & ~distinct.among(_SEX_NOT_KNOWN)
    if wrong.any():
        remedy = 'Write M or F, or translate it in the mapping: [values] SEX = { W = "F" }.'
        sheet.rows.refuse(labels.spread(wrong), "SEX", "{} is neither M nor F", remedy, labels)
    codes = labels.spread(np.nan_to_num(1 - female, nan=-1).astype(np.int8))
    return pd.Categorical.from_codes(codes, ["F", "M"], validate=False)


def _female(sheet: Sheet, sex: pd.Categorical, given: np.ndarray | None) -> np.ndarray:
    meanings = [_FEMALE.get(label.lower(), np.nan) for label in sex.categories]
    female = np.array([*meanings, np.nan])[sex.codes]
    if given is None:
        return female
    clash = given + female == 1
    if is_needed(sheet, "FEMALE"):
        sheet.rows.refuse(clash, "FEMALE", "it contradicts SEX", "Correct one of them.")
    else:
        flag_left_empty(sheet.rows, clash, "FEMALE")
    return np.where(clash, np.nan, np.fmax(given, female))


def _standard(sheet: Sheet, name: str) -> np.ndarray:
    quantity = STANDARD_COVARIATES[name]
    values = sheet.converted(name, sheet.numbers(name), quantity.factors)
    refuse_unit_clash(sheet, name, quantity.factors)
    median = _median(sheet.account.in_whole_table(f"sizes of {name}", lambda: _sizes(values)))
    mend = _check_unit(sheet, name, median) * _check_height(sheet, name, median)
    values = values if mend == 1 else values * mend
    low, high = quantity.limits
    sheet.rows.refuse(
        (values < low) | (values > high),
        name,
        f"{{}} {quantity.default} is outside {low:g} to {high:g}",
        "Correct it, or leave it empty; list a code such as -99 under `missing` in the mapping.",
        values,
    )
    return values


def _sizes(values: np.ndarray) -> dict[float, int]:
    """How many values there are of each size, to 0.1%. Those not above 0 are codes for missing."""
    positive = values[values > 0]
    starts = np.flatnonzero(run_starts(positive))
    steps = np.rint(np.log(positive[starts]) * 1e3).astype(int)
    lowest = steps.min(initial=0)
    counts = np.bincount(steps - lowest, np.diff(starts, append=len(positive)))
    found = np.flatnonzero(counts)
    sizes = np.exp((found + lowest) / 1e3)
    return dict(zip(sizes.tolist(), counts[found].astype(int).tolist(), strict=True))


def _median(counts: Mapping[float, int]) -> float:
    sizes = sorted(counts)
    below = np.cumsum([counts[size] for size in sizes])
    return float(f"{sizes[np.searchsorted(below, below[-1] / 2)]:.3g}") if sizes else np.nan


def _check_unit(sheet: Sheet, name: str, median: float) -> float:
    """Refuse a column whose median fits only another unit.

    The factor returned mends it, so that its rows can be checked for other faults.
    """
    quantity = STANDARD_COVARIATES[name]
    low, high = quantity.limits[0], _HIGHEST_MEDIAN.get(name, quantity.limits[1])
    stated = sheet.factor(name, quantity.factors)
    mends = {unit: factor / stated for unit, factor in quantity.factors.items()}
    likely = [unit for unit, mend in mends.items() if low <= median * mend <= high]
    if low <= median <= high or not likely:
        return 1.0
    unit = sheet.layout.unit(name) or quantity.default
    _refuse_unit(sheet, name, f"a median of {median / stated:.3g} {unit} is not plausible", likely)
    return mends[likely[0]]


def _check_height(sheet: Sheet, name: str, height: float) -> float:
    """An adult's height in inches is an infant's in cm, so only the weight gives it away."""
    if name != "HT" or "WT" not in sheet:
        return 1.0
    trial = _trial(sheet)
    weights = trial.converted("WT", trial.numbers("WT"), STANDARD_COVARIATES["WT"].factors)
    weight = _median(sheet.account.in_whole_table("WT beside HT", lambda: _sizes(weights)))
    if not (
        15 <= height < 90 and weight / (height / 100) ** 2 > 45 and weight < _HIGHEST_MEDIAN["WT"]
    ):
        return 1.0
    _refuse_unit(sheet, "HT", f"a median of {height:g} cm does not go with {weight:g} kg", ["in"])
    return STANDARD_COVARIATES["HT"].factors["in"]


def _refuse_unit(sheet: Sheet, name: str, fault: str, likely: list[str]) -> None:
    sheet.refuse_column(
        name,
        f"{fault}; the unit is probably {' or '.join(likely)}",
        f'Head the column "{name} [{likely[0]}]", or write [units] {name} = "{likely[0]}" in the '
        "mapping.",
    )


def advanced_age(name: str, age: np.ndarray, clock: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """The age as written, or else the course's last written one plus the time since."""
    written = latest(~np.isnan(age) | opens)
    return age[written] + AGEING_PER_HOUR[name] * (clock - clock[written])


def derive_ages(
    covariates: Covariates, course: np.ndarray, clock: np.ndarray, account: Account
) -> Covariates:
    """Fill AGE, PNA and PMA from each other, in each course up to its first written value.

    PNA = 365.25 AGE, and PMA = GA + PNA / 7. Without GA, a patient past infancy is taken to
    have been born at 40 weeks; an infant, for whom prematurity matters, gets no PMA.
    """
    ages, opens = dict(covariates), run_starts(course)

    def fill(name: str, derived: np.ndarray, rule: str) -> None:
        if name in ages:
            lacking = np.isnan(carried_forward(ages[name], opens))
            if not (lacking & ~np.isnan(derived)).any():
                return
            derived = np.where(lacking, derived, ages[name])
        ages[name] = derived
        account.note(f"Until it is given, {name} is {rule}.")

    if "AGE" in covariates:
        fill("PNA", covariates["AGE"] * YEAR_DAYS, "derived from AGE")
    if "PNA" in covariates:
        fill("AGE", covariates["PNA"] / YEAR_DAYS, "derived from PNA")
    if "PNA" in ages:
        gestation = np.where(ages["AGE"] >= INFANCY_YEARS, TERM_WEEKS, np.nan)
        days, rule = ages["PNA"], "age + 40 weeks, past infancy"
        if "GA" in ages:
            known = carried_forward(ages["GA"], opens)
            gestation = np.where(np.isnan(known), gestation, known)
            learned = ~np.isnan(known) & (opens | np.isnan(np.roll(known, 1)))
            days = np.where(learned, advanced_age("PNA", days, clock, opens), days)
            rule = f"GA + PNA / 7, or without GA {rule}"
        fill("PMA", gestation + days / 7, rule)
    return ages
