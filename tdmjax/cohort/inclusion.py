"""Inclusion criteria, such as `AGE>=0.25`, which a course meets or fails as a whole."""

import operator
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.occasions import course_counts
from tdmjax.errors import InputError
from tdmjax.runs import any_by

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
    "=": operator.eq,
}
_COUNTS = ("DOSES", "LEVELS", "OCCASIONS", "FIRST_LEVELS")


class Criterion(NamedTuple):
    """A covariate or a count, a comparison, and a value."""

    name: str
    comparison: str
    value: str

    def __str__(self) -> str:
        return "".join(self)


def parse_criteria(texts: tuple[str, ...]) -> list[Criterion]:
    """Each text is one comparison."""
    pattern = rf"\s*(\w+)\s*({'|'.join(_COMPARISONS)})\s*([^\s<>=].*)"
    parsed = {text: re.fullmatch(pattern, text) for text in texts}
    remedy = "Write one comparison, such as AGE>=0.25."
    if problems := [f'"{text}" cannot be read. {remedy}' for text, x in parsed.items() if not x]:
        raise InputError.listing("include", problems)
    return [Criterion(x[1].upper(), x[2], x[3].strip(" \"'")) for x in parsed.values() if x]


def failures(
    cohort: Cohort, criteria: list[Criterion], occasion_hours: float
) -> dict[str, np.ndarray]:
    """Which courses fail each criterion. A covariate must be recorded, and always meet it."""
    counted = any(criterion.name in _COUNTS for criterion in criteria)
    counts = course_counts(cohort, occasion_hours).rename(columns=str.upper) if counted else {}
    course, courses = cohort.events["course"].to_numpy(), len(cohort.courses)
    failed = {}
    for criterion in criteria:
        if criterion.name in counts:
            failed[f"fails {criterion}"] = ~_meets(counts[criterion.name], criterion)
            continue
        values = _covariate(cohort, criterion)
        known = values.notna().to_numpy()
        fails = any_by(course, known & ~_meets(values, criterion), courses)
        failed[f"has no {criterion.name}"] = ~any_by(course, known, courses)
        failed[f"fails {criterion}"] = fails
    return failed


def _covariate(cohort: Cohort, criterion: Criterion) -> pd.Series:
    if criterion.name not in cohort.covariates:
        names = ", ".join([*cohort.covariates, *_COUNTS])
        raise InputError(
            f"include {criterion}: the cohort has no {criterion.name}. Use one of {names}."
        )
    return cohort.covariates[criterion.name]


def _meets(values: pd.Series, criterion: Criterion) -> np.ndarray:
    compare = _COMPARISONS[criterion.comparison]
    if values.isna().all():
        return np.zeros(len(values), bool)
    if isinstance(values.dtype, pd.CategoricalDtype):
        if compare not in (operator.eq, operator.ne):
            raise InputError(f"include {criterion}: {criterion.name} is text. Use == or !=.")
        meets = compare(values.cat.categories.str.lower(), criterion.value.lower())
        return meets[values.cat.codes]
    try:
        return compare(values.to_numpy(), float(criterion.value))
    except ValueError:
        raise InputError(
            f'include {criterion}: "{criterion.value}" is not a number. Give one comparison in '
            "each criterion, in the covariate's default unit."
        ) from None
