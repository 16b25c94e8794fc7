"""A user's own function, run as a method."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tests.oracles import dose, level, model_of, other, study, table

MODEL = model_of({"CL": 5, "V": 50}, {"CL": 0.09, "V": 0.04})
COURSE = [dose(0, ADDL=9, II=12), level(2, 20), level(11, 8), level(50, 30), level(95, 13)]
COHORT = table({"a": COURSE, "b": [dose(0), level(3, 12), level(20, 4)]})


def mean_level(model, case):
    return jnp.mean(case.levels.value, where=case.levels.used)


def own_map(model, case):
    return tdmjax.predict_targets(model, case, tdmjax.fit_map(model, case).eta)


def test_own_function_is_batched_and_scored():
    result = study(COHORT, MODEL, [mean_level])
    forecast, observed = np.array([14, 30, 12]), np.array([30, 13, 4])
    assert_allclose(result.forecasts["forecast"], forecast)
    assert list(result.metrics["method"]) == ["mean_level"]
    rbias = 200 * np.mean((forecast - observed) / (forecast + observed))
    assert result.metrics["rbias"][0] == pytest.approx(rbias)


def test_own_map_equals_the_built_in_one_and_is_compared_with_it():
    result = study(COHORT, MODEL, ["conventional", own_map])
    assert_allclose(*result.forecasts["forecast"].to_numpy().reshape(2, 3), rtol=1e-9)
    assert "own_map" in set(result.comparisons["method"])


def test_method_can_ask_for_every_earlier_level():
    result = study(COHORT, MODEL, [tdmjax.method(mean_level, all_levels=True, name="mean")])
    assert_allclose(result.forecasts["forecast"], [14, 58 / 3, 12])


@pytest.mark.parametrize(("covariates", "expected"), [("updated", 7), ("frozen", 3)])
def test_method_sees_a_covariate_only_as_far_as_the_settings_allow(covariates, expected):
    course = [dose(0, CRP=3), level(3), other(9, CRP=7), level(20), other(21, CRP=99)]
    method = tdmjax.method(lambda _, case: case.targets.covariates["CRP"], covariates=["crp"])
    result = study(table({"1": course}), MODEL, [method], covariates=covariates)
    assert list(result.forecasts["forecast"]) == [expected]


def test_one_covariate_needs_no_list():
    assert tdmjax.method(mean_level, covariates="scr").needs.covariates == ("SCR",)


def test_quantiles_give_the_central_ninety_percent():
    def normal(model, case):
        return 10.0, 10 + 2 * tdmjax.QUANTILE_SCORES[:, None] + 0 * case.targets.time

    rows = study(COHORT, MODEL, [normal]).forecasts
    assert_allclose(rows[["lower", "upper"]], [[10 - 3.289707, 10 + 3.289707]] * 3, atol=1e-6)


def test_case_that_a_method_cannot_forecast_keeps_its_row_and_is_counted():
    def from_two(model, case):
        return jnp.where(case.levels.used.sum() > 1, 10.0, jnp.nan)

    result = study(COHORT, MODEL, [from_two])
    assert list(result.forecasts["status"]) == ["ok", "not-finite", "not-finite"]
    assert list(result.metrics.loc[0, ["n", "failed"]]) == [1, 2]


@pytest.mark.parametrize("answer", [None, np.ones(7), {"level": 1.0}, (1.0, 2.0, 3.0)])
def test_answer_of_the_wrong_shape_is_refused(answer):
    with pytest.raises(tdmjax.InputError, match=r"a forecast for each of case\.targets"):
        study(COHORT, MODEL, [lambda model, case: answer])


def test_name_of_a_built_in_method_is_refused():
    with pytest.raises(tdmjax.InputError, match='two are named "conventional"'):
        study(COHORT, MODEL, [tdmjax.method(mean_level, name="conventional")])


def test_checks_pass_a_sound_method():
    tdmjax.check_method(mean_level)


def test_checks_catch_a_method_that_fails_throughout():
    with pytest.raises(AssertionError, match="fails on most"):
        tdmjax.check_method(lambda model, case: jnp.nan)


def test_checks_catch_a_method_that_reads_padding():
    with pytest.raises(AssertionError, match="padding"):
        tdmjax.check_method(lambda model, case: case.levels.value.mean())
