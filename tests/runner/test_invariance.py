"""What must not change a forecast: other patients, batching, and the future."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tdmjax import registry
from tdmjax.engine.backend import SIZINGS, compilations
from tdmjax.engine.collecting import Collector
from tests.oracles import dose, level, study, table

KEYS = ["id", "method", "flat_coef", "levels", "target"]
METHODS = ["population", "first-order", "conventional", "flattened"]


def forecasts(cohort, model="le2014", **settings):
    rows = study(cohort, model, METHODS, **{"levels": "all,trough"} | settings).forecasts
    return rows.astype({"id": str, "status": str}).set_index(KEYS)


def assert_unchanged(rows, whole):
    whole = whole.reindex(rows.index)
    assert len(rows)
    assert list(rows["status"]) == list(whole["status"])
    assert_allclose(rows["forecast"], whole["forecast"], rtol=1e-9)


@pytest.fixture(scope="module")
def cohort():
    return tdmjax.simulate(120, seed=3).astype({"ID": str})


@pytest.fixture(scope="module")
def whole(cohort):
    return forecasts(cohort)


def test_order_of_patients_and_of_rows_changes_nothing(cohort, whole):
    place = np.random.default_rng(0).permutation(len(cohort))[
        cohort.groupby(["ID", "TIME"]).ngroup()
    ]
    rows = forecasts(cohort.iloc[np.argsort(place, kind="stable")])
    assert len(rows) == len(whole)
    assert_unchanged(rows, whole)


def test_patient_alone_gets_the_same_forecasts(cohort, whole):
    assert_unchanged(forecasts(cohort[cohort["ID"] == whole.index[0][0]]), whole)


def test_narrow_batches_which_rerun_their_slowest_cases_change_nothing(cohort, whole, monkeypatch):
    monkeypatch.setitem(SIZINGS, "cpu", replace(SIZINGS["cpu"], lanes=(32,)))
    monkeypatch.setattr("tdmjax.engine.work._WORTH_REGROUPING", 0)
    rerun, store = [], Collector.store

    def recording(*arguments):
        rerun.extend(np.flatnonzero(unfinished := store(*arguments)))
        return unfinished

    monkeypatch.setattr(Collector, "store", recording)
    rows = forecasts(cohort)
    assert len(rerun) > 5
    assert len(rows) == len(whole)
    assert_unchanged(rows, whole)


def test_broken_and_long_neighbours_get_a_status_and_change_no_one_else(cohort, whole):
    course = [dose(0, 150, DUR=1, ADDL=9, II=6), level(2), level(5), level(29)]
    courses = {
        "no levels": course[:1],
        "no weight": [record | {"WT": np.nan} for record in course],
        "newborn": [record | {"AGE": 0.001} for record in course],
        "absurd": [course[0], level(2, 1e-6), level(5, 5000), level(29)],
        "long": [dose(0, 150, DUR=1, ADDL=99, II=6), level(500), level(503), level(590)],
    }
    others = table(courses, WT=10, AGE=2, SCR=0.3).assign(RATE=np.nan)
    rows = forecasts(pd.concat([others, cohort]))
    assert_unchanged(rows.drop(list(courses)[1:], level="id"), whole)
    statuses = rows.query("method == 'conventional' and levels == 'all'")["status"].droplevel(
        KEYS[1:]
    )
    expected = ["missing-covariate", "invalid-parameter", "ok", "ok"]
    assert list(statuses[list(courses)[1:]]) == expected


@pytest.mark.parametrize("timing", ["previous", "next"])
@pytest.mark.parametrize("covariates", ["updated", "frozen"])
def test_later_levels_and_covariates_change_no_earlier_forecast(cohort, covariates, timing):
    settings = {"covariates": covariates, "covariate_timing": timing}
    before = forecasts(cohort, **settings)
    first = before[before["occasion"] == 2]
    first = first[first["time"] == first.groupby("id")["time"].transform("min")]
    drawn = first.groupby("id")["time"].first()
    cutoff = drawn - first.groupby("id")["lead_time"].first() + 1e-6
    horizon = cutoff if covariates == "frozen" else drawn
    changed, noise = cohort.copy(), np.random.default_rng(0).uniform(0.5, 2, len(cohort))
    changed["DV"] *= np.where(cohort["TIME"] > cohort["ID"].map(cutoff), noise, 1)
    for name in ("SCR", "WT"):
        changed[name] *= np.where(cohort["TIME"] > cohort["ID"].map(horizon), noise, 1)
    after = forecasts(changed, **settings)
    assert_unchanged(first, after)
    assert not np.allclose(after["forecast"], before["forecast"], equal_nan=True)


def test_other_numbers_and_longer_histories_compile_nothing(cohort, whole):
    forecasts(cohort[cohort["ID"] == whole.index[0][0]])  # the bootstrap of one patient
    compiled = compilations()
    longer = [dose(0, 150, DUR=1, ADDL=199, II=6), level(1100), level(1103), level(1190)]
    forecasts(cohort, "le2013", flat_coefs="0.01:0.9:6", objective="least-squares", half_life=9)
    forecasts(table({"1": longer}, WT=10, AGE=2, SCR=0.3))
    assert compilations() == compiled


# These three are checked beside their own tests, which have compiled them already.
@pytest.mark.parametrize(
    "method",
    [x for x in registry.METHODS if x not in ("posterior", "kalman", "weighted-flattened")],
)
def test_built_in_method_passes_the_shared_checks(method):
    tdmjax.check_method(method)
