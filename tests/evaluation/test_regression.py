import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from statsmodels.formula.api import mixedlm

from benchmarks.regression import sums_of_rows
from tdmjax.evaluation.mixed_model import fit_random_intercept
from tests.evaluation.grids import (
    METHODS,
    Variant,
    evaluated,
    long_form,
    simulated_grid,
    small_grid,
)


def fit(response, predictors, group):
    rows = np.column_stack([np.ones(len(response)), *predictors, response])
    sums = sums_of_rows(rows, pd.factorize(np.asarray(group))[0])
    return fit_random_intercept(sums, range(len(predictors) + 1), len(predictors) + 1)


def statsmodels_fit(formula, rows):
    with warnings.catch_warnings(action="ignore"):
        return mixedlm(formula, rows, groups="patient_key").fit(method="powell", xtol=1e-10)


def unbalanced(patients, seed):
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), random.integers(1, 12, patients))
    x, z = random.normal(size=len(patient)), random.lognormal(size=patients)[patient]
    y = 2 * x - z + random.normal(size=patients)[patient] + random.normal(size=len(patient))
    return pd.DataFrame({"patient_key": patient, "x": x, "z": z, "y": y})


@pytest.mark.parametrize(
    ("name", "file", "response", "predictors", "group"),
    [
        ("sleepstudy_intercept", "sleepstudy", "Reaction", [], "Subject"),
        ("sleepstudy_days", "sleepstudy", "Reaction", ["Days"], "Subject"),
        ("dyestuff", "dyestuff", "Yield", [], "Batch"),
        ("dyestuff2", "dyestuff2", "Yield", [], "Batch"),
    ],
)
def test_fits_match_lme4(reference, name, file, response, predictors, group):
    data = pd.read_csv(reference / "lme4" / f"{file}.csv")
    answers = pd.read_csv(reference / "lme4" / "reference.csv").query("fit == @name")
    result = fit(data[response], [data[column] for column in predictors], data[group])
    own = {
        "theta": result.theta,
        "sigma": result.sigma,
        "intercept": result.estimate[0],
        "slope": result.estimate[-1],
        "reml_criterion": result.criterion,
        "group_variance": (result.theta * result.sigma) ** 2,
        "intercept_variance": result.model_se[0] ** 2,
    }
    answers = answers[answers.quantity.isin(own)]
    assert len(answers) >= 2
    assert_allclose([own[quantity] for quantity in answers.quantity], answers.value, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_unbalanced_fits_match_statsmodels(seed):
    rows = unbalanced(40, seed)
    own, other = fit(rows.y, [rows.x, rows.z], rows.patient_key), statsmodels_fit("y ~ x + z", rows)
    assert_allclose(own.estimate, other.fe_params, rtol=1e-5)
    assert_allclose([own.sigma**2, own.criterion], [other.scale, -2 * other.llf], rtol=1e-5)
    assert_allclose((own.theta * own.sigma) ** 2, other.cov_re.iloc[0, 0], rtol=1e-4)


@pytest.mark.parametrize("patients", [12, 250])
def test_standard_errors_match_the_formulas_on_full_matrices(patients):
    rows = unbalanced(patients, 0)
    own = fit(rows.y, [rows.x, rows.z], rows.patient_key)
    groups = list(rows.groupby("patient_key").indices.values())

    def inverse_root(blocks):
        return linalg.block_diag(*(linalg.inv(linalg.sqrtm(block)) for block in blocks))

    whiten = inverse_root(np.eye(len(at)) + own.theta**2 for at in groups)
    x, y = whiten @ np.column_stack([np.ones(len(rows)), rows.x, rows.z]), whiten @ rows.y
    annihilator = np.eye(len(y)) - x @ linalg.pinv(x)
    loading = linalg.pinv(x) @ inverse_root(annihilator[np.ix_(at, at)] for at in groups)
    scores = np.stack([loading[:, at] @ annihilator[at] for at in groups], axis=1)
    covariance = scores @ scores.swapaxes(1, 2)
    freedom = np.trace(covariance, axis1=1, axis2=2) ** 2 / (covariance**2).sum(axis=(1, 2))
    assert_allclose(own.model_se, own.sigma * np.sqrt(np.diag(linalg.inv(x.T @ x))))
    assert_allclose(own.robust_se, np.linalg.norm(scores @ y, axis=1))
    assert_allclose(own.robust_df, freedom)


def test_fifty_thousand_patients_match_the_analysis_of_variance():
    random = np.random.default_rng(0)
    y = random.normal(size=(50_000, 1)) + random.normal(size=(50_000, 3))
    own = fit(y.ravel(), [], np.repeat(np.arange(50_000), 3))
    within = y.var(axis=1, ddof=1).mean()
    between = y.mean(axis=1).var(ddof=1) - within / 3
    assert_allclose([own.sigma**2, (own.theta * own.sigma) ** 2], [within, between], rtol=1e-8)


def test_robust_intervals_cover_where_the_models_own_do_not():
    """Each simulated level is forecast ten times, with nearly the same error."""
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        patient = np.repeat(np.arange(110), random.integers(1, 6, 110))
        lead = random.gamma(2, 1, len(patient))
        error = random.normal(0, 20, 110)[patient] + random.normal(-3 * lead, 20 + 3 * lead)
        y = np.repeat(error, 10) + random.normal(0, 5, 10 * len(patient))
        own = fit(y, [np.repeat(lead, 10)], np.repeat(patient, 10))
        margins = [stats.t.ppf(0.975, own.robust_df[1]) * own.robust_se[1], 1.96 * own.model_se[1]]
        covered.append(abs(own.estimate[1] + 3) < margins)
    robust, model = np.mean(covered, axis=0)
    assert 0.92 <= robust <= 0.98
    assert model < 0.6


def forecasts_with(error):
    """Forecasts of a level of 10 that have this relative error."""
    return 10 * (200 + error) / (200 - error)


def test_slopes_are_what_statsmodels_fits_to_the_conventional_forecasts():
    grid = simulated_grid(80, models=("a", "b"))
    grid.targets["SCR"] = grid.targets.eval("SCR + lead_time / 50").mask(
        grid.targets.index % 9 == 0
    )
    grid.targets.loc[::11, "lead_time"] = np.nan
    result = evaluated(grid)
    rows = long_form(grid).query("model == 'b' and status == 'ok'")
    rows = rows.query("method == 'conventional' and levels == 'all'").assign(
        lead_time=lambda rows: rows.lead_time / 24,
        relative_error=lambda rows: rows.error,
        absolute_relative_error=lambda rows: rows.error.abs(),
    )
    table = result.regression.query("model == 'b' and forecasts == 'conventional, all levels'")
    fitted = table.variable.where(table.analysis == "unadjusted", "together")
    assert {"together", "lead_time", "AGE", "WT", "SCR"} == set(fitted)
    for (response, _), own in table.groupby(["response", fitted]):
        variables = list(own.variable.unique())
        complete = rows.dropna(subset=variables)
        other = statsmodels_fit(f"{response} ~ {' + '.join(variables)}", complete)
        assert_allclose(own.estimate, other.fe_params[1:], rtol=1e-4, atol=1e-6)
        assert (own.n == len(complete)).all()
        assert (own.patients == complete.patient_key.nunique()).all()
    for name in ("SCR", "lead_time"):
        lacking = f"Regression for b: {rows[name].isna().sum():,} levels lack {name}"
        assert any(lacking in text for text in result.notices)


def test_methods_and_schemes_are_mean_paired_differences():
    grid = simulated_grid(methods=(*METHODS, ("conventional-all", 1.0)))
    rows = long_form(grid).query("status == 'ok' and method != 'population'").fillna(0)
    table = evaluated(grid).regression.query("analysis == 'unadjusted'").set_index("term")

    def paired(own, reference, *shared):
        return rows.query(own).merge(rows.query(reference), on=["target", *shared])

    pairs = {
        "first-order": paired("method == 'first-order'", "method == 'conventional'", "levels"),
        "kalman": paired("method == 'kalman'", "method == 'conventional-all'", "levels"),
        "peak": paired("levels == 'peak'", "n_levels == 2", "method", "flat_coef"),
    }
    for term, both in pairs.items():
        expected = [both.error_x - both.error_y, both.error_x.abs() - both.error_y.abs()]
        assert_allclose(table.estimate[term], np.mean(expected, axis=1))
        assert (table.n[term] == len(both)).all()
    references = table.reference[list(pairs)].drop_duplicates().tolist()
    assert references == ["conventional", "conventional-all", "all (2 levels)"]


def test_with_one_level_each_a_paired_term_is_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(0, 20, (2, 7))
    forecasts = {"mine": forecasts_with(first), "conventional": forecasts_with(second)}
    row, test = (
        evaluated(small_grid([10] * 7, forecasts)).regression.iloc[0],
        stats.ttest_rel(first, second),
    )
    assert_allclose([row.low, row.high, row.p], [*test.confidence_interval(), test.pvalue])


def test_forecasting_only_the_hard_levels_is_not_held_against_a_method_or_a_scheme():
    hard = np.arange(80) % 2 == 0
    forecast = forecasts_with(np.random.default_rng(0).normal(40 * hard, 10))
    some = np.where(hard, forecast, np.nan)
    trough = Variant("a", "conventional", None, "trough")
    grid = small_grid(
        [10] * 80, {"conventional": forecast, "mine": some, trough: some}, np.arange(80) // 4
    )
    table = evaluated(grid).regression
    assert set(table.term) == {"mine", "trough"}
    assert_allclose(table[["estimate", "p"]], [[0, 1]] * 4, atol=1e-9)


def test_a_slope_is_not_taken_from_small_differences_between_one_persons_courses():
    """Age has no effect. Second courses, 0.1 years later, have errors that are 10 points higher."""
    random, patient = np.random.default_rng(0), np.repeat(np.arange(40), 4)
    later = np.tile([0, 0, 1, 1], 40)
    error = random.normal(0, 15, 40)[patient] + random.normal(10 * later, 20)
    age = random.uniform(0, 3, 40)[patient] + 0.1 * later
    one, many = (
        evaluated(
            small_grid([10] * 160, dict.fromkeys(names, forecasts_with(error)), patient, AGE=age)
        )
        .regression.query("term == 'AGE'")
        .iloc[0]
        for names in (["conventional"], ["conventional", *map(str, range(40))])
    )
    assert many.low < 0 < many.high
    assert many.estimate == pytest.approx(one.estimate)


def test_six_patients_earn_no_narrow_interval():
    covered = []
    for seed in range(60):
        grid = simulated_grid(6, seed, methods=METHODS[2:3], schemes=["all"])
        table = evaluated(grid, bootstrap=0, medians="never").regression.dropna(subset="p")
        assert (table.high - table.low > table.model_high - table.model_low).all()
        null = table.query("analysis == 'unadjusted' and term in ('AGE', 'WT', 'SCR')")
        covered += [*(null.p >= 0.05)]
    assert np.mean(covered) > 0.93


def test_terms_are_named_and_selected_by_the_robust_test():
    table = evaluated(simulated_grid(110)).regression.query("response == 'relative_error'")
    alone, together = (table[table.analysis == name] for name in ("unadjusted", "adjusted"))
    assert alone.term.tolist() == [
        *("first-order", "flattened 0.1", "flattened 0.5", "kalman"),
        *("peak", "lead_time", "AGE", "WT", "SCR"),
    ]
    assert set(alone.reference.dropna()) == {"conventional", "all (2 levels)"}
    assert set(together.variable) == set(alone.query("p < 0.05").variable)
    assert ((alone.low * alone.high > 0) == (alone.p < 0.05)).all()


@pytest.mark.parametrize("rows_each", [1, 2])
def test_no_variance_between_patients_gives_least_squares_and_a_notice(rows_each):
    random = np.random.default_rng(0)
    days, noise = random.uniform(1, 4, 40), random.normal(0, 10, 20)
    error = 3 * days + np.column_stack([noise, -noise]).ravel()
    forecasts = {"conventional": forecasts_with(error)}
    grid = small_grid([10] * 40, forecasts, np.arange(40) // rows_each, lead_time=24 * days)
    result = evaluated(grid)
    row = result.regression.iloc[0]
    assert (row.term, row.patient_sd) == ("lead_time", 0)
    assert row.estimate == pytest.approx(stats.linregress(days, error).slope)
    assert any("least squares" in notice for notice in result.notices)


def test_constant_and_collinear_terms_are_left_out_with_a_notice():
    grid = simulated_grid(110)
    grid.targets["AGE"], grid.targets["WT"] = 7.3, 3 + grid.targets.lead_time / 10
    result = evaluated(grid)
    assert "AGE" not in set(result.regression.term)
    assert set(result.regression.query("term == 'WT'").analysis) == {"unadjusted"}
    for name in ("AGE", "WT"):
        assert any(f'"{name}" is left out' in notice for notice in result.notices)


def test_a_term_that_one_patient_decides_has_no_robust_interval():
    grid = simulated_grid(30)
    grid.targets["AGE"] = (grid.targets.patient_key == grid.targets.patient_key[0]) * 1.0
    result = evaluated(grid)
    assert result.regression.query("term == 'AGE'").p.isna().all()
    assert any('"AGE" rests on one patient' in notice for notice in result.notices)
