"""The checks that every forecasting method must pass, the built-in ones included."""

from typing import Any

import numpy as np
import pandas as pd

from tdmjax.commands.simulate import simulate
from tdmjax.commands.study import study
from tdmjax.engine.kernels import compilations

_KEYS = ["id", "method", "flat_coef", "process_variance", "levels", "target"]


def check_method(
    method: Any, model: Any = "le2014", *, learns: bool = False, **settings: Any
) -> None:
    """Raise AssertionError unless `method` gives forecasts that depend on each case's past alone.

    On a simulated cohort, it must forecast most levels, and nothing may change with the order of
    patients, with the others in the batch and the padding that they cause, or with a patient's
    later levels. Running it again must compile nothing.

    Parameters
    ----------
    method : a function, a `Method`, or the name of a built-in one.
    learns : whether it learns from other patients, and so may depend on who they are.
    **settings : passed to `study`.
    """

    def forecasts(cohort: pd.DataFrame) -> pd.DataFrame:
        result = study(cohort, model, methods=[method], bootstrap=0, **settings)
        return result.forecasts.set_index(_KEYS)[["forecast", "lower", "upper", "occasion"]]

    cohort = simulate(60, seed=1, model=model)
    whole, compiled = forecasts(cohort), compilations()
    _require(whole["forecast"].notna().mean() > 0.5, "it fails on most of the cases")

    backward = cohort.iloc[np.argsort(-cohort["ID"].factorize()[0], kind="stable")]
    _require(_same(forecasts(backward), whole), "the order of patients changes its forecasts")
    _require(compilations() == compiled, "it is compiled anew for a batch of the same shape")

    patient = whole["occasion"].idxmax()[0]  # type: ignore[index]
    own = cohort["ID"].astype(str) == patient
    changed = cohort.copy()
    changed.loc[cohort.index[own & (cohort["EVID"] == 0)][-1], "DV"] *= 3
    unchanged = _same(forecasts(changed).loc[[patient]], whole)
    _require(unchanged, "a patient's last level changes an earlier forecast")
    if not learns:
        padded = forecasts(pd.concat([cohort[own], _in_triplicate(cohort[own])])).loc[[patient]]
        _require(_same(padded, whole), "other cases or padding change its forecasts")


def _in_triplicate(course: pd.DataFrame) -> pd.DataFrame:
    """Another patient with each level three times, for whose sake a batch needs more padding."""
    return course.loc[course.index.repeat(np.where(course["EVID"] == 0, 3, 1))].assign(ID=0)


def _same(part: pd.DataFrame, whole: pd.DataFrame) -> bool:
    return np.allclose(part, whole.reindex(part.index), rtol=1e-7, atol=1e-9, equal_nan=True)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"The method fails a check: {fault}.")
