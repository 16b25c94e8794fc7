"""Every problem in a cohort, and what a study would use."""

from dataclasses import dataclass

import pandas as pd

from tdmjax.cohort.account import Account
from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.findings import Findings
from tdmjax.cohort.occasions import course_counts
from tdmjax.cohort.options import DEFAULT_OPTIONS, ReadOptions
from tdmjax.cohort.read import ROWS_PER_SHARD, CohortSource, valid_parts
from tdmjax.cohort.shards import join_shards

LISTED_PER_KIND = 10_000


@dataclass(frozen=True)
class CheckResult:
    """What `check_cohort` found.

    Attributes
    ----------
    problems
        `file row patient severity message remedy`, errors first. `patient` is the row's ID. Up
        to 10,000 of each kind are listed; `account.findings` counts them all.
    flow
        `step rows courses patients`: "read", each reason for leaving out, then "used".
    cohort
        The patients who are valid and meet the inclusion criteria.
    usable
        Their `doses`, `levels`, `occasions`, `cases` and `levels_to_forecast`.
    account
        Notes, counts of flags, columns not used, and the patients set aside.
    passed
        Whether a study with the same options would start.
    """

    problems: pd.DataFrame
    flow: pd.DataFrame
    cohort: Cohort
    usable: dict[str, int]
    account: Account
    passed: bool


def check_cohort(source: CohortSource, options: ReadOptions = DEFAULT_OPTIONS) -> CheckResult:
    """Only a source that cannot be read as a table with the required columns raises."""
    parts, account = _read(source, options, skip_invalid=False)
    if account.set_aside and len(parts) > 1:
        # Only this slower way finds an invalid patient's courses in other shards.
        parts, account = _read(source, options, skip_invalid=True)
    findings = account.findings
    counts = pd.concat([course_counts(part, options.occasion_hours) for part in parts])
    usable = {name: int(counts[name].sum()) for name in ("doses", "levels", "occasions")}
    usable["cases"] = int((counts["occasions"] - 1).clip(lower=0).sum())
    usable["levels_to_forecast"] = usable["levels"] - int(counts["first_levels"].sum())
    passed = len(counts) > 0 and not findings.stop(options.skip_invalid)
    return CheckResult(
        findings.table(), account.flow(), join_shards(parts), usable, account, passed
    )


def _read(
    source: CohortSource, options: ReadOptions, *, skip_invalid: bool
) -> tuple[list[Cohort], Account]:
    account = Account(Findings(LISTED_PER_KIND))
    options = options.model_copy(update={"skip_invalid": skip_invalid})
    return list(valid_parts(source, options, account, ROWS_PER_SHARD)), account
