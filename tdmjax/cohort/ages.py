"""Deriving the ages that a cohort lacks from those that it has."""

import numpy as np

from tdmjax.cohort.account import Account
from tdmjax.cohort.covariates import Covariates
from tdmjax.runs import any_by

YEAR_DAYS = 365.25
TERM_WEEKS = 40
INFANCY_YEARS = 1


def derive_ages(covariates: Covariates, course: np.ndarray, account: Account) -> Covariates:
    """Fill AGE, PNA and PMA in the courses that have no value of them.

    PNA = 365.25 AGE, and PMA = GA + PNA / 7. Without GA, a patient past infancy is taken to
    have been born at 40 weeks; an infant, for whom prematurity matters, gets no PMA.
    """
    ages = dict(covariates)

    def fill(name: str, derived: np.ndarray, rule: str) -> None:
        if name in ages:
            lacking = ~any_by(course, ~np.isnan(ages[name]), course.max() + 1)[course]
            if not (lacking & ~np.isnan(derived)).any():
                return
            derived = np.where(lacking, derived, ages[name])
        ages[name] = derived
        account.note(f"Where it is not given, {name} is {rule}.")

    if "AGE" in covariates:
        fill("PNA", covariates["AGE"] * YEAR_DAYS, "derived from AGE")
    if "PNA" in covariates:
        fill("AGE", covariates["PNA"] / YEAR_DAYS, "derived from PNA")
    if "PNA" in ages and "GA" in ages:
        fill("PMA", _of_course(ages["GA"], course) + ages["PNA"] / 7, "GA + PNA / 7")
    if "PNA" in ages:
        at_term = ages["PNA"] / 7
        at_term += TERM_WEEKS
        at_term[ages["AGE"] < INFANCY_YEARS] = np.nan
        fill("PMA", at_term, "age + 40 weeks, past infancy")
    return ages


def _of_course(values: np.ndarray, course: np.ndarray) -> np.ndarray:
    """On every row, the course's first value: gestation is over before any record is made."""
    known = np.flatnonzero(~np.isnan(values))[::-1]
    first = np.full(course.max() + 1, np.nan)
    first[course[known]] = values[known]
    return first[course]
