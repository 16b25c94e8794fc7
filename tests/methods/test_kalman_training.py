import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydantic import ValidationError
from scipy.optimize import minimize
from scipy.stats import norm

from tdmjax.commands.simulate import simulate
from tdmjax.engine.backend import call
from tdmjax.engine.packing import FOLDS
from tdmjax.engine.run import run_methods
from tdmjax.inference.newton import fisher_scoring
from tdmjax.methods.base import LOWER, UPPER
from tdmjax.methods.kalman import PRIORS, KalmanLearner
from tdmjax.methods.map import FlattenedMap
from tdmjax.model.load import load_model
from tdmjax.runner.training import train_learner
from tdmjax.settings.groups import KalmanOptions
from tests import oracles
from tests.methods.kalman_cases import course, dose, forecasts, histories, level, model

LE2014 = load_model("le2014")


def train(cohort, cross_fit=False, **options):
    learner = KalmanLearner(KalmanOptions(**options))
    return learner, train_learner(learner, cohort.cases, cohort.model, jax.devices()[0], cross_fit)


@pytest.mark.parametrize("limit, tolerance", [(-np.inf, 0.005), (1.0, 0.01)])
def test_scoring_finds_scipys_minimum_despite_outliers_and_censoring(limit, tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = 1.5 + 0.7 * x + rng.normal(0, 0.5, 300) + 20 * (np.arange(300) < 3)
    below, y, outlier = y < limit, np.maximum(y, limit), 1e-3

    def residuals(points):
        z = points.T[..., None]
        residual = (y - z[0] - z[1] * x) * np.exp(-z[2])
        return np.stack(np.broadcast_arrays(residual, z[2], np.log(outlier), below))

    def deviance(z):
        normal = norm(z[0] + z[1] * x, np.exp(z[2]))
        return z @ z - 2 * np.log(np.where(below, normal.cdf(y), normal.pdf(y)) + outlier).sum()

    def run(function, *arguments):
        return call(function, jax.devices()[0], *arguments)

    z, converged = fisher_scoring(residuals, np.zeros(3), run)
    assert converged
    assert_allclose(z, minimize(deviance, np.zeros(3)).x, atol=tolerance)


def test_trained_on_drifting_patients_it_beats_map_on_others_and_its_intervals_cover():
    learner, learned = train(histories(simulate(500, seed=1), LE2014))
    assert learned["trend"] < -0.02
    others = histories(simulate(1000, seed=2), LE2014)
    methods = [learner.method(learned), FlattenedMap(np.ones(1))]
    outcomes = run_methods(others, methods, ["all"], jax.devices()[0])
    cases = others.cases
    observed = cases.levels.value[cases.targets[1]]
    own, conventional = (200 * (f - observed) / (f + observed) for f in map(forecasts, outcomes))
    assert abs(own.mean()) < 3
    assert np.sqrt(np.mean(own**2)) < np.sqrt(np.mean(conventional**2)) - 3
    lower, upper = outcomes[0].per_target["quantiles"][[LOWER, UPPER]]
    assert 0.87 < np.mean((lower < observed) & (observed < upper)) < 0.93


def test_it_finds_a_shifted_population_and_does_not_count_the_models_creatinine_again():
    table = simulate(500, seed=3, drift="none", clearance_shift=0.7)
    _, learned = train(histories(table, LE2014))
    assert_allclose(np.exp(learned["prior_shift"]), 0.7, rtol=0.1)
    assert abs(learned["marker_link:SCR"]) < 0.2  # the model's own exponent is -0.431
    assert abs(learned["trend"]) < 0.015


def others_forecasts(table, patient):
    cohort = histories(table, LE2014)
    learner, learned = train(cohort, cross_fit=True)
    (outcome,) = run_methods(cohort, [learner.method(learned)], ["all"], jax.devices()[0])
    ids = cohort.cases.cohort.courses["id"].to_numpy()[cohort.cases.course[cohort.cases.targets[0]]]
    return forecasts(outcome)[ids != str(patient)]


@pytest.mark.parametrize("position, factor", [(0, 10), (0, 0.1), (2, 10), (2, 0.1), (2, 100)])
def test_a_mistyped_level_hardly_moves_other_patients(position, factor):
    table = simulate(40, seed=4)
    levels = table[table["EVID"] == 0]
    patient = levels["ID"].mode()[0]
    mistyped = table.copy()
    mistyped.loc[levels.index[levels["ID"] == patient][position], "DV"] *= factor
    assert_allclose(*(others_forecasts(one, patient) for one in (mistyped, table)), rtol=0.03)


def test_censored_levels_leave_the_settings_unbiased():
    table = simulate(500, seed=3, drift="none")
    below = table["DV"] < 10
    censored = table.assign(DV=table["DV"].mask(below, 10), CENS=below.astype(int))
    assert below.sum() > 0.2 * table["DV"].count()
    _, learned = train(histories(censored, LE2014))
    assert abs(learned["prior_shift"]) < 0.06
    assert abs(learned["trend"]) < 0.015


def test_a_change_across_a_hidden_gap_is_not_taken_for_drift():
    rng = np.random.default_rng(0)

    def admission(clearance, evid):
        rows = [dose(0, EVID=evid), level(3, 0), level(14, 0), dose(24), level(36, 0)]
        values = iter(oracles.simulate(rows, lambda _: {"CL": clearance, "V": 40}))
        noise = iter(rng.lognormal(0, 0.2, 3))
        return [row | {"DV": next(values) * next(noise)} if "DV" in row else row for row in rows]

    clearances = 4 * rng.lognormal(0, 0.3, (150, 1)) * rng.lognormal(0, [0, 0.4], (150, 2))
    courses = [admission(first, 1) + admission(second, 4) for first, second in clearances]
    _, learned = train(histories(courses, model(error="log_sd = 0.2")))
    assert learned["process_variance"] < 0.01
    assert_allclose(learned["gap_variance"], 0.4**2, rtol=0.3)


def test_a_training_that_lacks_a_setting_gets_its_priors_median():
    learner, learned = train(histories([course(level(35.5, 11))], model()))
    del learned["gap_variance"]
    assert learner.summary(learned)["gap_variance"] == [PRIORS["gap_variance"].median]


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
    described = later.summary(learned)
    assert (described["trend"], described["error_scale"]) == ([0.01], [0.5])
    assert later.method(learned).needs.covariates == ("WT",)


@pytest.mark.parametrize(
    "options",
    [{"kalman_process_variance": -1}, {"kalman_trend": np.nan}, {"process_variances": (-0.1,)}],
)
def test_impossible_settings_are_refused(options):
    with pytest.raises(ValidationError):
        KalmanOptions(**options)
