"""A sweep's sums, which are formed on the device, against a study's."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.methods.map import FlattenedMap
from tdmjax.vocabulary import Status


@pytest.fixture(scope="module")
def cohort():
    """With censored levels, a level of zero and a patient without a weight."""
    table = tdmjax.simulate(150, seed=4)
    low = table["DV"] < 5
    table = table.assign(CENS=low.astype(int), DV=table["DV"].mask(low, 5.0))
    table.loc[table["ID"] == 7, "WT"] = np.nan
    return table


def assert_same_tables(cohort, **options):
    options = {"flat_coefs": [0.01, 0.1, 0.5], "bootstrap": 50} | options
    sweep = tdmjax.sweep(cohort, "le2014", **options)
    study = tdmjax.study(cohort, "le2014", **{"methods": "conventional,flattened"} | options)
    for name in ("metrics", "comparisons", "best", "failures"):
        own = getattr(sweep, name)
        assert_frame_equal(own, getattr(study, name)[own.columns], rtol=1e-9, atol=1e-9)
    assert sweep.manifest["counts"] == study.manifest["counts"]
    return sweep


@pytest.mark.parametrize(
    "options",
    [{}, {"levels": "peak,trough"}, {"shard_rows": 2000}, {"censored_targets": "half-limit"}],
)
def test_a_sweep_gives_a_studys_tables(cohort, options):
    assert assert_same_tables(cohort, **options).failures["n"].sum() > 0


@pytest.mark.parametrize("shard_rows", [None, 2000])
def test_fits_that_fail_at_some_coefficients_are_counted_and_unpaired(
    cohort, monkeypatch, shard_rows
):
    forecast = FlattenedMap.__call__

    def failing(method, model, case, run):
        whole, level = forecast(method, model, case, run), np.asarray(case.levels.value)[0]
        status = np.array(whole.status)
        status[0, (level > 20) & (level < 22)] = status[2, level > 30] = Status.NOT_CONVERGED
        return whole._replace(status=status)

    monkeypatch.setattr(FlattenedMap, "__call__", failing)
    failures = assert_same_tables(cohort, shard_rows=shard_rows).failures
    assert set(failures.query("status == 'not-converged'")["flat_coef"]) == {1.0, 0.1}


def test_the_manifest_divides_the_time(example):
    seconds = tdmjax.sweep(example, "le2014", workers=1).manifest["seconds"]
    assert list(seconds) == ["total", "compiling", "kernels"]
    assert 0 < seconds["kernels"] < seconds["total"] - seconds["compiling"]
