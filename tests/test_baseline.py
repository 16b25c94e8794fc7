import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import adult_baseline, baseline, cohorts, nlmixr2
from benchmarks.measuring import read_cohort
from tdmjax.commands.simulate import simulate
from tdmjax.commands.study import study
from tdmjax.engine.cases import forecast_cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.run import run_methods
from tdmjax.methods.map import FlattenedMap
from tdmjax.model.load import load_model
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import ABSENT, SCHEMES

COEFS = [1.0, 0.125]
ETAS = ["eta_CL", "eta_V"]


# The baseline knows a trough only by the dose after it, which is enough when doses are on time.
@pytest.mark.parametrize(
    ("dose_times", "schemes"), [("irregular", ("all", "peak")), ("scheduled", SCHEMES)]
)
def test_baseline_and_engine_give_the_same_fits_and_forecasts(dose_times, schemes):
    events = simulate(60, seed=3, dose_times=dose_times)
    fits, forecasts, _ = baseline.run(baseline.prepare(events), COEFS, schemes)
    cases = forecast_cases(read_cohort(events)[0], CaseOptions())
    histories = build_histories(cases, load_model("le2014"))
    method = FlattenedMap(np.array(COEFS))
    results = run_methods(histories, [method], schemes, jax.devices("cpu")[0])
    assert len(results) == len(COEFS) * len(schemes)
    for result in results:
        variant = "levels == {levels!r} and flat_coef == {flat_coef}".format(
            **result.variant.columns()
        )
        own, has = fits.query(variant), result.status != ABSENT
        assert has.any()
        assert list(own["id"]) == list(cases.cohort.courses["id"].iloc[cases.course[has]])
        assert list(own["occasion"]) == list(cases.levels.occasion[cases.cut[has]])
        assert_allclose(own[ETAS].T, [result.per_fit[name][has] for name in ETAS], atol=1e-4)
        assert_allclose(own["objective"], result.per_fit["objective"][has], atol=1e-6)
        expected = result.forecast[has[result.case]]
        assert_allclose(forecasts.query(variant)["forecast"], expected, rtol=1e-4)


def test_an_absent_rscript_is_not_found(tmp_path):
    assert nlmixr2.find_rscript(tmp_path / "Rscript") is None


def test_nlmixr2_reaches_the_baselines_minimum():
    if nlmixr2.find_rscript() is None:
        pytest.skip("nlmixr2est is not installed")
    cases = baseline.prepare(simulate(10, seed=3))
    ours, theirs = (peer.run(cases, COEFS, ["all", "trough"]) for peer in (baseline, nlmixr2))
    pd.testing.assert_frame_equal(theirs.fits, ours.fits, rtol=0, atol=0.01)
    pd.testing.assert_frame_equal(theirs.forecasts, ours.forecasts, rtol=0.01)
    # Its optimiser stops early, but another covariate timing would move the typical fit too.
    assert (theirs.fits["objective"] - ours.fits["objective"]).abs().median() < 1e-6


def test_adult_baseline_and_engine_give_the_same_fits():
    events, keys = cohorts.adults(80, seed=3), ["id", "occasion", "flat_coef"]
    theirs = adult_baseline.run(adult_baseline.prepare(events), COEFS, ["all"]).fits
    options = {"methods": "conventional,flattened", "flat_coefs": COEFS[1:], "levels": "all"}
    both = study(events, "goti2018", bootstrap=0, **options).fits.merge(theirs, on=keys)
    assert len(both) == len(theirs)
    assert (both["objective_x"] < both["objective_y"] + 1e-6).all()
    assert (both["eta_CL_x"] - both["eta_CL_y"]).abs().quantile(0.98) < 1e-4
