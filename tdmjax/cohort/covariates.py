"""Reading covariates: their kind, their unit, and whether a human could have them."""

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.cohort.cells import Labels, is_among, is_number, is_text, written_numbers
from tdmjax.cohort.sheet import Sheet
from tdmjax.units import STANDARD_COVARIATES

Covariates = dict[str, np.ndarray | pd.Categorical]

TRUTH = {"true": 1.0, "false": 0.0}
YES_OR_NO = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}
_FEMALE = {"f": 1.0, "female": 1.0, "woman": 1.0, "m": 0.0, "male": 0.0, "man": 0.0}
_SEX_NOT_KNOWN = ["", "u", "unk", "unknown", "o", "other", "x"]
# One patient can pass these, but not half of a cohort: 30 umol/L is a child's usual creatinine.
_HIGHEST_MEDIAN = {"SCR": 15.0, "WT": 350.0}


def read_covariates(sheet: Sheet, names: list[str]) -> Covariates:
    """Each column as float64 in its default unit, or as categories. SEX as text gives FEMALE."""
    covariates: Covariates = {}
    for name in names:
        if (values := _read(sheet, name)) is not None:
            covariates[name] = values
    _refuse_height_in_inches(sheet, covariates)
    if isinstance(sex := covariates.get("SEX"), pd.Categorical):
        covariates["FEMALE"] = _female(sheet, sex, covariates.get("FEMALE"))
    elif sex is not None and "FEMALE" not in covariates:
        sheet.account.note(
            "SEX is a number, so FEMALE is not derived from it. To derive it, write M and F, or "
            'say in the mapping what the codes mean: [values] SEX = { 1 = "M", 2 = "F" }.'
        )
    return covariates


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
    known_as_text = sheet.decide(f"{name} is text", lambda: None)
    if not known_as_text and (numbers := sheet.plain_numbers(name)) is not None:
        sheet.decide(f"{name} is text", lambda: None if np.isnan(numbers).all() else False)
        return numbers
    labels = sheet.labels(name)
    if not sheet.decide(f"{name} is text", lambda: _is_mostly_text(labels)):
        return sheet.numbers_in(name, labels, TRUTH)
    return _sex(sheet, labels) if name == "SEX" else labels.categorical()


def _is_mostly_text(labels: Labels) -> bool | None:
    """None if the column is empty. A few words among numbers are errors, not categories."""
    rows = np.bincount(labels.codes, minlength=len(labels.texts))
    filled = rows[~is_among(labels.texts, [""])].sum()
    numeric = ~np.isnan(np.fmax(*(written_numbers(labels.texts, mark) for mark in ".,")))
    return (
        bool(rows[numeric | is_among(labels.texts, TRUTH)].sum() * 2 < filled) if filled else None
    )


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
    sheet.rows.refuse(given + female == 1, "FEMALE", "it contradicts SEX", "Correct one of them.")
    return np.fmax(given, female)


def _standard(sheet: Sheet, name: str) -> np.ndarray:
    quantity = STANDARD_COVARIATES[name]
    values = sheet.converted(name, sheet.numbers(name), quantity.factors)
    mend = sheet.decide(f"unit of {name}", lambda: _check_unit(sheet, name, values)) or 1.0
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


def _median(values: np.ndarray) -> float:
    """Of the positive values, since others are codes for missing; NaN if there are none."""
    positive = values[values > 0]
    return float(np.median(positive[:: len(positive) // 50_000 + 1])) if len(positive) else np.nan


def _check_unit(sheet: Sheet, name: str, values: np.ndarray) -> float | None:
    """Refuse a column whose median fits only another unit.

    The factor returned mends it, so that its rows can be checked for other faults.
    """
    quantity = STANDARD_COVARIATES[name]
    low, high = quantity.limits[0], _HIGHEST_MEDIAN.get(name, quantity.limits[1])
    median, stated = _median(values), sheet.factor(name, quantity.factors)
    if np.isnan(median):
        return None
    mends = {unit: factor / stated for unit, factor in quantity.factors.items()}
    likely = [unit for unit, mend in mends.items() if low <= median * mend <= high]
    if low <= median <= high or not likely:
        return 1.0
    unit = sheet.layout.unit(name) or quantity.default
    _refuse_unit(sheet, name, f"a median of {median / stated:.4g} {unit} is not plausible", likely)
    return mends[likely[0]]


def _refuse_height_in_inches(sheet: Sheet, covariates: Covariates) -> None:
    """An adult's height in inches is an infant's in cm, so only the weight gives it away."""

    def check() -> bool:
        height, weight = _median(covariates["HT"]), _median(covariates["WT"])
        if height < 90 and weight / (height / 100) ** 2 > 45:
            fault = f"a median of {height:.4g} cm does not go with {weight:.4g} kg"
            _refuse_unit(sheet, "HT", fault, ["in"])
        return True

    if "HT" in covariates and "WT" in covariates:
        sheet.decide("height fits weight", check)


def _refuse_unit(sheet: Sheet, name: str, fault: str, likely: list[str]) -> None:
    sheet.refuse_column(
        name,
        f"{fault}; the unit is probably {' or '.join(likely)}",
        f'Head the column "{name} [{likely[0]}]", or write [units] {name} = "{likely[0]}" in the '
        "mapping.",
    )
