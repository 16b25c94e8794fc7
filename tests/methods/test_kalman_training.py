import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import ValidationError
from scipy.optimize import minimize

from tdmjax.commands.simulate import simulate
from tdmjax.engine.kernels import call
from tdmjax.engine.packing import FOLDS
from tdmjax.engine.run import run_methods
from tdmjax.engine.training import train_learner
from tdmjax.inference.scoring import fisher_scoring
from tdmjax.methods.base import LOWER, UPPER
from tdmjax.methods.flattened import FlattenedMap
from tdmjax.methods.kalman_options import KalmanOptions
from tdmjax.methods.kalman_training import PRIORS, KalmanLearner
from tdmjax.model.load import load_model
from tests.methods.kalman_cases import course, forecasts, histories, level, model

LE2014 = load_model("le2014")


def train(cohort, cross_fit=False, **options):
    learner = KalmanLearner(KalmanOptions(**options))
    return learner, train_learner(learner, cohort, ["all"], jax.devices()[0], cross_fit)


def test_scoring_finds_the_minimum_that_scipy_finds():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 1.5 + 0.7 * x + rng.normal(0, 0.5, 300)

    def residuals(z):
        return np.stack([(y - z[0] - z[1] * x) * np.exp(-z[2]), np.full(300, z[2])])

    def deviance(z):
        return np.sum(residuals(z)[0] ** 2) + 600 * z[2] + z @ z

    def run(function, *arguments):
        return call(function, jax.devices()[0], *arguments)

    z, converged = fisher_scoring(residuals, np.zeros(3), run)
    assert converged
    assert_allclose(z, minimize(deviance, np.zeros(3)).x, atol=0.005)


def test_trained_on_drifting_patients_it_beats_map_on_others_and_its_intervals_cover():
    learner, learned = train(histories(simulate(500, seed=1), LE2014))
    assert learned["trend"] < -0.02
    others = histories(simulate(1000, seed=2), LE2014)
    methods = [learner.method(learned), FlattenedMap(np.ones(1))]
    outcomes = run_methods(others, methods, ["all"], jax.devices()[0])
    cases = others.cases
    observed = cases.cohort.events["dv"].to_numpy()[cases.levels.record[cases.targets[1]]]
    own, conventional = (200 * (f - observed) / (f + observed) for f in map(forecasts, outcomes))
    assert abs(own.mean()) < 3
    assert np.sqrt(np.mean(own**2)) < np.sqrt(np.mean(conventional**2)) - 3
    lower, upper = outcomes[0].per_target["quantiles"][0, [LOWER, UPPER]]
    assert 0.87 < np.mean((lower < observed) & (observed < upper)) < 0.93


def test_it_finds_a_shifted_population_and_does_not_count_the_models_creatinine_again():
    table = simulate(500, seed=3, drift="none", clearance_shift=0.7)
    _, learned = train(histories(table, LE2014))
    assert_allclose(np.exp(learned["prior_shift"]), 0.7, rtol=0.1)
    assert abs(learned["marker_link:SCR"]) < 0.2  # the model's own exponent is -0.431
    assert abs(learned["trend"]) < 0.015


def test_a_fit_does_not_depend_on_the_fold_that_it_forecasts():
    table = simulate(40, seed=4)
    cohort = histories(table, LE2014)
    courses = cohort.cases.cohort.courses
    held_out = table["ID"].astype(str).isin(courses["id"][courses["patient_key"] % FOLDS == 2])
    before = train(cohort, cross_fit=True)[1]
    for changed in (table.assign(DV=table["DV"] * (1 + held_out)), table[~held_out]):
        after = train(histories(changed, LE2014), cross_fit=True)[1]
        assert {name: values[2] for name, values in after.items()} == {
            name: values[2] for name, values in before.items()
        }
        assert after["trend"][0] != before["trend"][0]


def test_with_no_patients_the_settings_are_the_priors_medians():
    learner, learned = train(histories([course(level(35.5, 11))], model()), cross_fit=True)
    assert_array_equal(learner.method(learned).fits.T, [[p.median for p in PRIORS.values()]] * 5)
    assert "0 patients" in learner.notices(learned)[0]


def test_one_patient_moves_the_settings_little_and_an_absent_marker_is_reported():
    learner, learned = train(histories([course(level(35.5, 11), level(71.5, 19))], model()))
    for prior, (value,) in zip(PRIORS.values(), learner.method(learned).fits, strict=True):
        assert prior.at(-1) < value < prior.at(1)
    assert learned["marker_link:SCR"] == 0
    assert "positive SCR" in learner.notices(learned)[-1]


def test_given_settings_are_held_and_override_a_saved_training():
    cohort = histories(simulate(40, seed=4), LE2014)
    _, learned = train(cohort, kalman_trend=0.01, kalman_marker="wt")
    assert learned["trend"] == 0.01
    later = KalmanLearner(KalmanOptions(kalman_error_scale=0.5))
    described = later.describe(learned)
    assert (described["trend"], described["error_scale"]) == ([0.01], [0.5])
    assert later.method(learned).needs.covariates == ("WT",)


@pytest.mark.parametrize(
    "options",
    [{"kalman_process_variance": -1}, {"kalman_trend": np.nan}, {"process_variances": (-0.1,)}],
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(ValidationError):
        KalmanOptions(**options)
