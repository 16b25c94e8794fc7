"""The `check` command: every problem in a cohort, and what a study would use. It needs no JAX."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd

from tdmjax.cohort import read
from tdmjax.cohort.cohort import Cohort, cohort_shards, join_shards, write_cohort
from tdmjax.cohort.occasions import course_counts
from tdmjax.commands import with_keywords
from tdmjax.engine.cases import Cases, forecast_cases, whole_courses
from tdmjax.engine.compatibility import require_covariates, require_usable, unsupported_records
from tdmjax.engine.covariates import evaluate_terms, misfits
from tdmjax.engine.histories import build_histories
from tdmjax.errors import InputError
from tdmjax.model.load import ModelsArgument
from tdmjax.model.population import PopulationModel
from tdmjax.runner.folder import Inputs, claim_output
from tdmjax.runner.stream_conventions import suited
from tdmjax.runner.survey import account_for, load_models
from tdmjax.settings.base import read_study_file
from tdmjax.settings.commands import CheckSettings, StudySettings, settings_for
from tdmjax.settings.groups import CaseOptions, ReadOptions
from tdmjax.settings.keywords import CheckKeywords
from tdmjax.tables.account import Account, Finding
from tdmjax.vocabulary import SCHEMES

LISTED_PER_KIND = 10_000


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found.

    Attributes
    ----------
    problems
        `file row patient severity message remedy`, errors first. `patient` is the row's ID. Up
        to 10,000 of each kind are listed; `account.findings` counts them all.
    flow
        `step rows courses patients`: "read", each reason for leaving out, then "used".
    cohort
        The patients who are valid and meet the inclusion criteria. Any command takes it.
    usable
        Their `doses`, `levels`, `occasions`, `cases` and `levels_to_forecast`.
    account
        Notes, counts of flags, columns not used, and the patients set aside.
    passed
        Whether a study with the same options would start.
    models
        How many courses each model does not suit.
    """

    problems: pd.DataFrame
    flow: pd.DataFrame
    cohort: Cohort
    usable: dict[str, int]
    account: Account
    passed: bool
    models: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __repr__(self) -> str:
        verdict = "the cohort passes" if self.passed else "errors would stop a study"
        return f"<tdmjax check: {verdict}; {len(self.problems):,} rows of problems>"

    def _repr_html_(self) -> str:
        tables = (self.problems, self.flow, pd.DataFrame([self.usable]), self.models)
        shown = (
            x.astype(object).fillna("").to_html(index=False, max_rows=20) for x in tables if len(x)
        )
        return f"<p>{repr(self)[1:-1]}</p>{''.join(shown)}"


def check_cohort(
    source: read.CohortSource, options: ReadOptions | None = None, purpose: Account | None = None
) -> Check:
    """Only a source that cannot be read as a table with the required columns raises.

    `purpose` is an empty account that says which covariates are needed; by default, all are.
    """
    options = options or ReadOptions()
    parts, account = _read(source, options, purpose or Account(), skip_invalid=False)
    if account.set_aside and len(parts) > 1:
        # Only this slower way finds an invalid patient's courses in other shards.
        parts, account = _read(source, options, account, skip_invalid=True)
    findings = account.findings
    if any(len(x.courses) for x in parts) and all(map(read.lacks_doses, parts)):
        findings.refuse_column(read.source_name(source), *read.NO_DOSE)
    counts = pd.concat([course_counts(part, options.occasion_hours) for part in parts])
    usable = {name: int(counts[name].sum()) for name in ("doses", "levels", "occasions")}
    usable["cases"] = int((counts["occasions"] - 1).clip(lower=0).sum())
    usable["levels_to_forecast"] = usable["levels"] - int(counts["first_levels"].sum())
    passed = len(counts) > 0 and not findings.stop(options.skip_invalid)
    flow = account.flow()
    left_out = int(flow["patients"][1:-1].sum())
    cohort = replace(join_shards(parts), units=account.units, left_out=left_out)
    return Check(findings.table(), flow, cohort, usable, account, passed)


def _read(
    source: read.CohortSource, options: ReadOptions, purpose: Account, *, skip_invalid: bool
) -> tuple[list[Cohort], Account]:
    account = purpose.afresh(LISTED_PER_KIND)
    options = options.model_copy(update={"skip_invalid": skip_invalid})
    return list(read.valid_parts(source, options, account, read.ROWS_PER_SHARD)), account


@with_keywords(CheckSettings)
def check(
    cohort: read.CohortArgument, model: ModelsArgument = None, **options: Unpack[CheckKeywords]
) -> Check:
    """Every problem in the data, the counts for a flow diagram, and what a study would use.

    An invalid row does not raise: it is listed in `problems`, and `passed` is False. With `out`,
    a cohort that passes is written there as Parquet or as NONMEM's CSV.
    """
    declared = read_study_file(cohort)[1]
    study = [StudySettings.of(**declared)] if declared else []
    source, settings = settings_for(CheckSettings, cohort, {"model": model, **options})
    models = load_models(settings.model)
    source = read.as_source(source, settings.reading.mapping, models)
    claim_output(settings, Inputs.of(source, settings, models))
    found = check_cohort(source, settings.reading, account_for(models, settings, *study))
    if len(found.cohort.courses):
        models = suited(models, source, bool((found.cohort.events["rate"] < 0).any()))
        found = _against_models(found, models, settings.cases, read.source_name(source))
    if settings.out and found.passed:
        write_cohort(found.cohort, settings.out, any(x.drug_units.converts for x in models))
    return found


def _against_models(
    found: Check, models: Sequence[PopulationModel], options: CaseOptions, file: str
) -> Check:
    shards = list(cohort_shards(found.cohort, read.ROWS_PER_SHARD))
    parts = [_examine(shard, models, options, file) for shard in shards]
    if len(parts) > 1 and any(part.errors for part in parts):
        # A model may fit no patient of one shard, and still some of the cohort.
        parts = [_examine(found.cohort, models, options, file)]
    errors = parts[0].errors
    listed = pd.DataFrame(errors, columns=Finding._fields).astype(found.problems.dtypes)
    counts = [{"model": x} | _total(part.misfits[x] for part in parts) for x in parts[0].misfits]
    return replace(
        found,
        problems=pd.concat([listed, found.problems], ignore_index=True),
        usable=found.usable | _total(part.usable for part in parts),
        passed=found.passed and not errors,
        models=pd.DataFrame(counts),
    )


class _Examined(NamedTuple):
    """The cases of each scheme, and for each model either its errors or its `misfits`."""

    usable: dict[str, int]
    errors: list[Finding]
    misfits: dict[str, dict[str, int]]


def _examine(
    cohort: Cohort, models: Sequence[PopulationModel], options: CaseOptions, file: str
) -> _Examined:
    cases, whole = forecast_cases(cohort, options), whole_courses(cohort, options)
    found = _Examined({f"cases_with_a_{x}": int(cases.has(x).sum()) for x in SCHEMES[1:]}, [], {})
    for model in models:
        found.errors.extend(own := list(_model_errors(cases, model, file)))
        if not own:
            fitted = ((each, evaluate_terms(each, model)) for each in (cases, whole))
            found.misfits[model.name] = misfits(*fitted)
    return found


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return pd.DataFrame(counts).sum().to_dict()


def _model_errors(cases: Cases, model: PopulationModel, file: str) -> Iterator[Finding]:
    cohort = cases.cohort
    try:
        require_covariates(cohort, model, file)
        rows, ids = cohort.events["row"], np.asarray(cohort.courses["id"])[cases.records.course]
        for at, text in unsupported_records(cohort, model):
            yield _finding(file, int(rows.iloc[at]), ids[at], text)
        require_usable(cases, model, file)
        build_histories(cases, model)  # which refuses a course of too many steps
    except InputError as error:
        yield from (_finding(file, None, None, text) for text in error.problems)


def _finding(file: str, row: int | None, patient: str | None, text: str) -> Finding:
    message, _, remedy = text.partition(". ")
    return Finding(file, row, patient, "error", message, remedy)
