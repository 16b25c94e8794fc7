"""The checks that every forecasting method must pass, the built-in ones included."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tdmjax.cohort.cohort import patient_keys
from tdmjax.commands.simulate import simulate
from tdmjax.commands.study import study
from tdmjax.engine.backend import compilations
from tdmjax.engine.packing import FOLDS
from tdmjax.methods.build import as_method
from tdmjax.units import STANDARD_COVARIATES
from tdmjax.variants import SETTINGS

_KEYS = ["id", "method", *SETTINGS, "levels", "target"]
_EVENTS = ("ID", "TIME", "EVID", "AMT", "RATE", "DUR", "ADDL", "II", "CMT", "DV")
# No later record changes these, but for the ages, which only follow the clock.
_FIXED = ("SEX", "FEMALE", "AGE", "PMA", "PNA", "GA")
_CROWD = 1100


def check_method(
    method: Any, model: Any = "le2014", *, learns: bool = False, **settings: Any
) -> None:
    """Raise AssertionError unless `method` gives forecasts that depend on each case's past alone.

    On a simulated cohort, it must forecast most levels, and nothing may change with the order of
    patients, with the others in the batch and the padding that they cause, or with a patient's
    later levels, samples, doses or covariates. Running it again must compile nothing.

    Parameters
    ----------
    method : a function, a `Method`, or the name of a built-in one.
    learns : whether it learns from other patients, and so may depend on who they are.
    **settings : passed to `study`.
    """
    method = as_method(method) if callable(method) else method
    settings = {"bootstrap": 0} | settings

    def forecasts(cohort: pd.DataFrame) -> pd.DataFrame:
        result = study(cohort, model, methods=[method], **settings)
        return result.forecasts.set_index(_KEYS)[["forecast", "lower", "upper", "occasion", "time"]]

    cohort = _cohort(model, method.needs.covariates if callable(method) else ())
    whole, compiled = forecasts(cohort), compilations()
    _require(whole["forecast"].notna().mean() > 0.5, "it fails on most of the cases")

    backward = cohort.iloc[np.argsort(-cohort["ID"].factorize()[0], kind="stable")]
    _require(_same(whole, forecasts(backward)), "the order of patients changes its forecasts")
    _require(compilations() == compiled, "it is compiled anew for a batch of the same shape")

    if not learns:
        patient = whole["occasion"].idxmax()[0]  # type: ignore[index]
        own = cohort[cohort["ID"] == patient]
        for others in (_in_triplicate(own), _crowd(own)):
            same = _same(whole.loc[[patient]], forecasts(pd.concat([own, others])))
            _require(same, "other cases or padding change its forecasts")

    # What a learner applies to one fold it learned from the others, which are left as they are.
    ids = whole.index.get_level_values("id")
    chosen = whole[patient_keys(ids.to_numpy(object)) % FOLDS == 0] if learns else whole
    for what, changed, earlier in _other_futures(cohort, chosen):
        _require(_same(earlier, forecasts(changed)), f"{what} changes an earlier forecast")


def _cohort(model: Any, wanted: Sequence[str]) -> pd.DataFrame:
    """Simulated patients, with invented values of any `wanted` covariate that they lack."""
    cohort = simulate(60, seed=1, model=model).astype({"ID": str})
    cohort = cohort.loc[:, ~cohort.columns.str.startswith("TRUE_")]
    lacking = sorted(set(wanted) - {*cohort, *STANDARD_COVARIATES, *_FIXED})
    values = np.random.default_rng(0).uniform(1, 2, len(cohort))
    return cohort.assign(**{name: 0.0 if name == "HD" else values for name in lacking})


def _in_triplicate(course: pd.DataFrame) -> pd.DataFrame:
    """Another patient with each level three times, for whose sake a batch needs more padding."""
    return course.loc[course.index.repeat(np.where(course["EVID"] == 0, 3, 1))].assign(ID="0")


def _crowd(course: pd.DataFrame) -> pd.DataFrame:
    """So many other patients that a CPU's batches are wide, and have the least padding."""
    copy = np.arange(_CROWD).repeat(len(course))
    return course.iloc[np.tile(np.arange(len(course)), _CROWD)].assign(ID=[f"0-{x}" for x in copy])


def _other_futures(
    cohort: pd.DataFrame, forecasts: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """What is changed, the cohort with that change, and those `forecasts` that precede it."""
    first = forecasts[forecasts["occasion"] == forecasts.groupby("id")["occasion"].transform("min")]
    later = cohort["TIME"] >= cohort["ID"].map(first.groupby("id")["time"].min()) - 1e-6
    yield "a later level", cohort.assign(DV=cohort["DV"].mask(later, 3 * cohort["DV"])), first

    # A case holds a whole occasion, so these records come soon enough to join the last one.
    own = cohort[cohort["ID"].isin(forecasts.index.get_level_values("id"))]
    last = own[own["EVID"] == 0].groupby("ID").tail(1)
    past = cohort[~(cohort["TIME"] > cohort["ID"].map(last.set_index("ID")["TIME"]))]
    sample = last.assign(TIME=last["TIME"] + 1)
    added = {
        "a later sample": [sample],
        "a later dose": [_dose_after(last, own), sample],
        "a later covariate": [_with_other_covariates(sample)],
    }
    for what, rows in added.items():
        yield what, pd.concat([past, *rows]).sort_values(["ID", "TIME"], kind="stable"), forecasts


def _dose_after(levels: pd.DataFrame, cohort: pd.DataFrame) -> pd.DataFrame:
    """Each patient's first dose again, half an hour after their level and with its covariates."""
    doses = cohort[cohort["EVID"] == 1].groupby("ID").head(1)
    described = [name for name in doses if name in _EVENTS and name not in ("ID", "TIME")]
    rows = levels.drop(columns=described).merge(doses[["ID", *described]], on="ID")
    return rows.assign(TIME=rows["TIME"] + 0.5)


def _with_other_covariates(rows: pd.DataFrame) -> pd.DataFrame:
    """Each is a tenth higher, or the opposite if it is 0 or 1."""
    values = rows.drop(columns=[*_EVENTS, *_FIXED], errors="ignore").astype(float)
    return rows.assign(**{n: 1 - x if x.isin([0, 1]).all() else 1.1 * x for n, x in values.items()})


def _same(part: pd.DataFrame, whole: pd.DataFrame) -> bool:
    return np.allclose(part, whole.reindex(part.index), rtol=1e-7, atol=1e-9, equal_nan=True)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"The method fails a check: {fault}.")
