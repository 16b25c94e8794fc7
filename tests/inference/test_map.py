"""MAP estimates against worked examples and SciPy.

Unless a test says otherwise: one compartment, CL 5 L/h, V 50 L, and a bolus of 1000 mg at 0 h.
"""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import tdmjax
from tests.oracles import deviances, dose, level, model_of, other, simulate, study, table

BASE = {"CL": 5, "V": 50}
PROPORTIONAL = {"proportional_sd": 0.2}
COMBINED = {"additive_sd": 3.4, "proportional_sd": 0.227}
COURSE = [dose(0, DUR=1, ADDL=5, II=12), level(2, 24), level(11, 5), level(50, 33), level(59, 14)]


def two_etas(error=PROPORTIONAL, clearance=0.09, volume=0.0):
    """Models of one structure, which therefore compile once for each form of error."""
    return model_of(BASE, {"CL": clearance, "V": volume}, error)


def fit_one(course, model, **settings):
    return tdmjax.fit(table({"1": course}), model, **settings).parameters.iloc[0]


def scipy_fit(course, variances, error, weights=1.0, **options):
    """The etas of CL and V, and the objective."""
    levels = [record for record in course if record["EVID"] == 0]
    observed, cens = (np.array([one.get(key, 0) for one in levels]) for key in ("DV", "CENS"))

    def objective(eta):
        predicted = simulate(course, lambda _: {"CL": 5 * np.exp(eta[0]), "V": 50 * np.exp(eta[1])})
        data = weights * deviances(error, predicted, observed, cens, **options)
        return data.sum() + (eta**2 / variances).sum()

    found = minimize(objective, np.zeros(2), jac="3-point")
    return [*found.x, found.fun]


def estimates(fit):
    return fit[["eta_CL", "eta_V", "objective"]].to_numpy(float)


@pytest.mark.parametrize(
    ("objective", "eta"), [("likelihood", -0.33429), ("least-squares", -0.35392)]
)
def test_objective_has_the_log_variance_term_unless_told_otherwise(objective, eta):
    fit = fit_one([dose(0), level(12, 10)], two_etas(), objective=objective)
    assert fit["eta_CL"] == pytest.approx(eta, abs=1e-5)


def test_eta_of_zero_variance_stays_exactly_zero():
    fit = fit_one(COURSE, two_etas())
    assert (fit["eta_V"], fit["se_V"], fit["status"]) == (0, 0, "ok")


@pytest.mark.parametrize(
    ("flat_coef", "eta"), [(1, -0.280707), (0.25, -0.364919), (0.125, -0.384125), (0, -0.405465)]
)
def test_coefficient_multiplies_the_prior_term_unsquared(flat_coef, eta):
    fit = fit_one([dose(0), level(0, 30)], two_etas({"log_sd": 0.2}, 0, 0.09), flat_coef=flat_coef)
    assert fit["eta_V"] == pytest.approx(eta, abs=1e-6)


def test_no_prior_and_more_etas_than_levels_reproduces_the_level():
    model = two_etas({"log_sd": 0.2}, 0.09, 0.04)
    cohort = table({str(y): [dose(0), level(6, y)] for y in (2, 8, 15, 40)})
    rows = tdmjax.fit(cohort, model, flat_coef=0).predictions
    assert_allclose(rows["ipred"], rows["observed"], rtol=1e-5)


@pytest.mark.parametrize(
    ("time", "eta", "objective"),
    [(10, -0.91716, 3.4244), (9.5, -1.00114, 4.0730)],
    ids=["zero is a maximum", "descent from zero ends in the wrong valley"],
)
def test_best_minimum_is_found_rather_than_the_nearest(time, eta, objective):
    fit = fit_one([dose(0), level(time, 4)], two_etas({"log_sd": 0.1}, 0, 0.25))
    assert fit["eta_V"] == pytest.approx(eta, abs=1e-5)
    assert fit["objective"] - np.log(0.1**2) == pytest.approx(objective, abs=1e-4)


def test_eta_five_sds_out_is_not_clipped_and_shows_its_distance():
    fit = fit_one([dose(0), level(0, 200)], two_etas({"log_sd": 0.2}, 0, 0.09))
    assert fit["eta_V"] == pytest.approx(-1.594097, abs=1e-6)
    assert fit["prior_distance"] == pytest.approx(1.594097 / 0.3, abs=1e-5)


@pytest.mark.parametrize(("form", "sd"), [("summed-variances", 4.811863), ("summed-sds", 6.805)])
def test_combined_error_adds_variances_or_sds_as_the_model_says(form, sd):
    fit = fit_one([dose(0, 750), level(0, 15)], two_etas(COMBINED | {"form": form}, 0, 0))
    assert np.exp(fit["objective"] / 2) == pytest.approx(sd, abs=1e-6)


@pytest.mark.parametrize(
    "error",
    [
        PROPORTIONAL,
        {"additive_sd": 2},
        COMBINED,
        COMBINED | {"form": "summed-sds"},
        {"log_sd": 0.2},
    ],
    ids=["proportional", "additive", "combined", "summed SDs", "log"],
)
def test_every_error_model_agrees_with_scipy(error):
    fit = fit_one(COURSE, two_etas(error, 0.09, 0.04))
    assert_allclose(estimates(fit), scipy_fit(COURSE, [0.09, 0.04], error), atol=1e-5)


def test_half_life_halves_the_weight_of_older_levels():
    fit = fit_one(COURSE, two_etas(volume=0.04), half_life=24)
    weights = 0.5 ** (np.array([57, 48, 9, 0]) / 24)
    assert_allclose(
        estimates(fit), scipy_fit(COURSE, [0.09, 0.04], PROPORTIONAL, weights), atol=1e-5
    )


@pytest.mark.parametrize(
    ("amount", "cens", "expected"), [(300, 1, 3.682043), (300, -1, 0.345508), (2250, 1, 1609.217)]
)
def test_censored_level_adds_the_probability_of_its_tail(amount, cens, expected):
    fit = fit_one([dose(0, amount), level(0, 5, CENS=cens)], two_etas({"additive_sd": 1}, 0, 0))
    assert fit["objective"] == pytest.approx(expected, rel=2e-6)


def test_censored_levels_are_fitted_by_their_likelihood_or_dropped():
    course = [*COURSE[:2], level(11, 5, CENS=1), level(50, 30, CENS=-1), COURSE[-1]]
    model = two_etas(volume=0.04)
    kept, dropped = (fit_one(course, model, censored=how) for how in ("likelihood", "drop"))
    without = scipy_fit([*course[:2], course[-1]], [0.09, 0.04], PROPORTIONAL)
    assert (kept["n_levels"], dropped["n_levels"]) == (4, 2)
    assert_allclose(estimates(kept), scipy_fit(course, [0.09, 0.04], PROPORTIONAL), atol=1e-5)
    assert_allclose(estimates(dropped), without, atol=1e-5)


@pytest.mark.parametrize(
    ("error", "impossible"),
    [(PROPORTIONAL, level(-1, 3)), ({"log_sd": 0.2}, level(-1, 3)), ({"log_sd": 0.2}, level(1, 0))],
    ids=["before any dose", "before any dose, log error", "zero, log error"],
)
def test_level_with_no_likelihood_is_left_out_and_counted(error, impossible):
    cohort = table({"with": [impossible, *COURSE], "without": COURSE})
    result = tdmjax.fit(cohort, two_etas(error, volume=0.04))
    first, second = (fit for _, fit in result.parameters.iterrows())
    assert_allclose(estimates(first), estimates(second), atol=1e-9)
    assert result.manifest["counts"]["levels_not_fitted"] == 1


def test_ignored_level_adds_no_residual():
    cohort = table({"with": [*COURSE, level(5, 999, MDV=1)], "without": COURSE}, MDV=None)
    first, second = (fit for _, fit in tdmjax.fit(cohort, two_etas()).parameters.iterrows())
    assert_allclose(estimates(first), estimates(second), atol=1e-9)


def test_patients_without_levels_or_doses_keep_their_row_and_the_prior():
    courses = {"doses": [dose(0)], "b": COURSE, "levels": [level(1)], "neither": [other(0)]}
    fits = tdmjax.fit(table(courses), two_etas()).parameters.set_index("id")
    assert list(fits["status"]) == ["no-usable-level", "ok", *["no-usable-level"] * 2]
    assert_allclose(fits.drop("b")[["eta_CL", "se_CL"]], [[0, 0.3]] * 3)
    assert_allclose(estimates(fits.loc["b"]), estimates(fit_one(COURSE, two_etas())))


def test_cohort_with_no_level_at_all_gets_the_prior():
    result = tdmjax.fit(table({"1": [dose(0)]}, DV=None), two_etas())
    assert list(result.parameters["eta_CL"]) == [0]
    assert result.predictions.empty


def test_twelve_etas_keep_their_order():
    """Factors of V share what a level at the dose's own time says, in proportion to variance."""
    variances = {f"factor{n}": 0.01 * (1 + 5 * n % 12) for n in range(12)}
    parameters = dict.fromkeys(variances, 1) | {"CL": 5, "V": " * ".join(["50", *variances])}
    fit = fit_one([dose(0), level(0, 30)], model_of(parameters, variances, {"log_sd": 0.2}))
    shares = np.array([*variances.values()]) / (sum(variances.values()) + 0.2**2)
    assert_allclose(
        fit[[f"eta_{name}" for name in variances]].to_numpy(float), -np.log(1.5) * shares
    )


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_other_optax_optimisers_reach_the_same_estimate(optimizer):
    cohort = table({"1": COURSE, "2": [dose(0), level(9.5, 4)], "3": [dose(0), level(3, 40)]})
    model = two_etas({"log_sd": 0.1}, 0.04, 0.25)
    newton, theirs = (tdmjax.fit(cohort, model, optimizer=one) for one in (None, optimizer))
    assert_allclose(estimates(theirs.parameters), estimates(newton.parameters), atol=1e-4)


def test_random_lag_absorption_and_bioavailability_agree_with_scipy():
    typical, variances = (
        BASE | {"KA": 1, "F1": 0.8, "ALAG1": 1},
        {"KA": 0.2, "F1": 0.1, "ALAG1": 0.1},
    )
    course = [
        dose(0, SS=1, II=12, ADDL=1),
        level(2, 19),
        level(3, 24),
        level(12.5, 9),
        level(14, 21),
    ]
    error = {"log_sd": 0.1}

    def objective(eta):
        own = {name: typical[name] * np.exp(one) for name, one in zip(variances, eta, strict=True)}
        predicted = simulate(course, lambda _: typical | own)
        return deviances(error, predicted, [19, 24, 9, 21]).sum() + eta**2 @ [5, 10, 10]

    fit = fit_one(course, model_of(typical, variances, error))
    expected = minimize(objective, np.zeros(3), jac="3-point").x
    assert_allclose(fit[[f"eta_{name}" for name in variances]].to_numpy(float), expected, atol=1e-5)


@pytest.mark.parametrize("labelled", [True, False], ids=["OCC on every row", "no OCC"])
def test_occasion_effects_are_fitted_and_are_zero_in_the_forecast(labelled):
    course = [
        *(dose(0, OCC=1), level(2, 19, OCC=1), level(11, 9, OCC=1)),
        *(dose(24, OCC=2), level(30, 7, OCC=2)),
        *(dose(48, OCC=3), level(56, 10, OCC=3)),
    ]

    def predict(eta, first, second):
        # Without OCC, an occasion begins at the last level of the one before.
        bounds = [24, 48] if labelled else [11, 30]
        own = eta + np.array([first, second, 0])
        return simulate(
            course, lambda r: BASE | {"CL": 5 * np.exp(own[np.digitize(r["TIME"], bounds)])}
        )

    def objective(x):
        return deviances(PROPORTIONAL, predict(*x)[:3], [19, 9, 7]).sum() + x**2 @ [10, 25, 25]

    expected = minimize(objective, np.zeros(3), jac="3-point")
    cohort = table({"1": course}).drop(columns=[] if labelled else "OCC")
    model = model_of(BASE, {"CL": 0.1}, occasion_variances={"CL": 0.04})
    result = study(cohort, model, ["conventional"], history="all")
    assert result.fits["eta_CL"].iloc[-1] == pytest.approx(expected.x[0], abs=1e-5)
    assert result.fits["objective"].iloc[-1] == pytest.approx(expected.fun, abs=1e-7)
    assert result.forecasts["forecast"].iloc[-1] == pytest.approx(predict(*expected.x)[3], rel=1e-5)
