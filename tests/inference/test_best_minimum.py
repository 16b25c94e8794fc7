"""Fits of random cases against a many-start search, and against the etas that were simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import tdmjax
from benchmarks import best_minimum
from benchmarks.best_minimum import FLAT_COEFS, MARGIN, excesses, random_cases, random_model
from tests.oracles import simulate

MODELS = {
    "le2014": lambda: [tdmjax.load_model("le2014")],
    "goti2018": lambda: [tdmjax.load_model("goti2018")],
    "random, one compartment": lambda: [random_model(n, 1, "summed-variances") for n in range(5)],
    "random, two": lambda: [random_model(n, 2, "summed-variances") for n in range(4)],
}


@pytest.mark.parametrize("name", MODELS)
def test_all_but_one_fit_in_a_thousand_reach_the_best_minimum(name):
    models = MODELS[name]()
    excess = np.hstack([excesses(one, 600 // len(models), seed) for seed, one in enumerate(models)])
    assert np.mean(excess <= MARGIN) >= 0.999


def test_reference_predictions_agree_with_the_matrix_exponential():
    model = tdmjax.load_model("goti2018")
    cases = random_cases(model, 10, seed=0)
    typical = model.structure.parameters(cases.terms, np.ones((3, 10)), np)
    rows = best_minimum.event_table(cases).fillna(0).query("OCC < 2")
    rows = rows.assign(EVID=(rows["AMT"] > 0) * 1, ADDL=rows["ADDL"].astype(int))
    for n, course in rows.groupby("ID"):
        own = {name: values[n] for name, values in typical.items()}
        expected = simulate(course.to_dict("records"), lambda _, own=own: own)
        assert_allclose(cases.predict(np.zeros((3, 10)))[cases.drawn[:, n], n], expected)


def test_reference_search_is_no_worse_than_scipy_from_many_starts():
    cases = random_cases(tdmjax.load_model("goti2018"), 6, seed=0)
    searched = best_minimum.searched_objectives(cases)
    starts = np.random.default_rng(0).normal(0, 3, (8, 3))
    for row, n in [(row, n) for row in (0, 4, 6) for n in range(6)]:

        def objective(z, case=cases.take([n]), coef=FLAT_COEFS[row]):  # noqa: B008
            return case.objective(z[:, None], coef)[0]

        best = min(minimize(objective, start).fun for start in starts)
        assert searched[row, n] == pytest.approx(best, abs=1e-5)


def test_each_coefficient_fitted_alone_reaches_the_best_minimum_too():
    cases = random_cases(tdmjax.load_model("goti2018"), 300, seed=1)
    cohort = best_minimum.event_table(cases).query("OCC != 2")
    fits = [tdmjax.fit(cohort, cases.model, flat_coef=coef).parameters for coef in FLAT_COEFS]
    excess = np.stack([fit["objective"] for fit in fits]) - best_minimum.searched_objectives(cases)
    assert np.mean(abs(excess) <= MARGIN) >= 0.999


@pytest.mark.parametrize("name", ["le2014", "goti2018", "hughes2024"])
def test_exact_levels_give_back_the_simulated_etas(name):
    assert best_minimum.recovery_error(tdmjax.load_model(name)) < 1e-3


def test_the_reference_search_is_kept_to_the_models_that_it_can_predict():
    judged = ["le2014", "smit2021", "li2006", "dvorchik2004"]
    others = ["voller2017", "germovsek2016", "fasanmade2011", "mccune2014", "storset2014"]
    assert [x for x in judged + others if best_minimum.has_oracle(tdmjax.load_model(x))] == judged


def test_no_restart_finds_a_lower_minimum_of_an_oral_model():
    excess = best_minimum.restart_excesses(tdmjax.load_model("voller2017"), 30, seed=0)
    assert len(excess) >= 30
    assert abs(excess).max() <= MARGIN
