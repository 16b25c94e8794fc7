import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdmjax.evaluation.evaluate import evaluate_sweep
from tdmjax.evaluation.strata import make_plan
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.vocabulary import ABSENT, Status
from tests.evaluation.grids import (
    ForecastGrid,
    Variant,
    assert_same_tables,
    evaluated,
    long_form,
    named,
    simulated_grid,
    small_grid,
    sweep_tally_of,
)

PLAN = make_plan(EvaluationOptions())


def rms(values):
    return np.sqrt(np.mean(values**2, axis=0))


def flattened(coefficient):
    return Variant("a", "flattened", coefficient, "all")


def test_differences_use_only_the_levels_that_both_forecast():
    grid = simulated_grid(models=("a", "b"))
    rows = long_form(grid).query("status == 'ok' and model == 'b' and levels == 'peak'")
    own, reference = (rows[rows.method == m] for m in ("first-order", "conventional"))
    both = own.merge(reference, on=["target", "patient_key"])
    result = evaluated(grid)
    row = result.comparisons.query("model == 'b' and method == 'first-order'").iloc[1]
    assert (row.levels, row.n, row.patients) == ("peak", len(both), both.patient_key.nunique())
    assert row.rbias_diff == pytest.approx((both.error_x - both.error_y).mean())
    assert row.rrmse_diff == pytest.approx(rms(both.error_x) - rms(both.error_y))
    names = list(Variant._fields)
    assert result.comparisons[names].equals(result.metrics[names])


def test_a_constant_factor_has_a_difference_without_uncertainty():
    observed = np.random.default_rng(0).lognormal(2, 0.5, 30)
    forecasts = {"conventional": observed, "mine": 1.5 * observed}
    row = evaluated(small_grid(observed, forecasts)).comparisons.iloc[1]
    assert_allclose([row.rbias_diff_low, row.rbias_diff, row.rbias_diff_high], 40)


def test_identical_methods_get_the_same_resamples_and_tie():
    observed, forecast = np.random.default_rng(0).lognormal(2, 0.5, (2, 30))
    result = evaluated(small_grid(observed, {"conventional": forecast, "twin": forecast}))
    assert_allclose(result.comparisons.filter(like="_diff"), 0, atol=1e-10)
    assert result.ranking["rank"].tolist() == [1, 1]
    assert result.ranking.share_best.tolist() == [0.5, 0.5]
    assert (result.regression.query("term == 'twin'").p > 0.99).all()


def test_without_conventional_nothing_is_paired():
    comparisons = evaluated(small_grid([1, 2], {"mine": [2, 3]})).comparisons
    assert comparisons.n.tolist() == [0]
    assert comparisons.rbias_diff.isna().all()


def test_failing_on_the_hardest_levels_does_not_win_the_ranking():
    observed, hard = np.full(50, 10.0), np.arange(50) < 5
    forecasts = {"sturdy": np.where(hard, 40, 11), "fragile": np.where(hard, np.nan, 12)}
    result = evaluated(small_grid(observed, forecasts))
    assert result.metrics.sort_values("rrmse").method.tolist() == ["fragile", "sturdy"]
    assert result.ranking.method.tolist() == ["sturdy", "fragile"]
    assert result.ranking.n.tolist() == [45, 45]
    assert result.ranking.share_best.tolist() == [1, 0]
    assert_allclose(result.ranking.rrmse_diff, [0, 200 / 11 - 200 / 21])


def test_neither_first_order_nor_a_total_failure_shrinks_the_ranking():
    grid = simulated_grid(models=("a", "b"))
    broken = [v.model == "b" and v.method == "kalman" for v in grid.variants]
    grid.status[broken], grid.forecast[broken] = Status.TOO_FEW_TO_TRAIN, np.nan
    result = evaluated(grid)
    ok = long_form(grid).query("status == 'ok' and levels == 'all' and method != 'first-order'")
    wide = ok.fillna(0).pivot(index="target", columns=["model", "method", "flat_coef"]).error
    ranking = result.ranking.query("levels == 'all'")
    assert (ranking.n == len(wide.dropna())).all()
    assert_allclose(ranking.rrmse, np.sort(rms(wide.dropna().to_numpy(float))))
    assert ranking.share_best.sum() == pytest.approx(1)
    notices = " ".join(result.notices)
    assert "first-order is not ranked" in notices
    assert "kalman with b is not ranked" in notices


def test_a_sweep_in_several_grids_gives_the_numbers_of_a_study():
    grid = simulated_grid()
    grids = [
        ForecastGrid(
            grid.targets, grid.variants[at], grid.status[at], grid.forecast[at], grid.n_levels[at]
        )
        for at in (slice(0, 7), slice(7, None))
    ]
    sweep, study = named(evaluate_sweep(sweep_tally_of(iter(grids), PLAN), PLAN)), evaluated(grid)
    assert_same_tables(sweep, evaluate_sweep(sweep_tally_of([grid], PLAN), PLAN))
    for name, table in sweep.tables.items():
        assert_allclose(
            table.select_dtypes("number"), study.tables[name][table.select_dtypes("number").columns]
        )


def test_the_best_coefficient_is_scored_on_patients_who_did_not_choose_it():
    random = np.random.default_rng(0)
    observed = np.full(300, 10.0)
    forecast = observed * random.lognormal(0, 0.3, (50, 300))
    grid = small_grid(observed, {flattened(float(at)): row for at, row in enumerate(forecast)})
    result = named(evaluate_sweep(sweep_tally_of([grid], PLAN), PLAN))
    error, fold = (200 * (forecast - observed) / (forecast + observed)).T, np.arange(300) % 10
    held_out = np.concatenate([error[fold == k, rms(error[fold != k]).argmin()] for k in range(10)])
    best = result.best.iloc[0]
    assert best.flat_coef == rms(error).argmin()
    assert_allclose([best.apparent_rrmse, best.rrmse], [rms(error).min(), rms(held_out)])
    assert best.rrmse_low < best.rrmse < best.rrmse_high
    assert best.apparent_rrmse < best.rrmse
    assert result.comparisons.query("best_fixed").flat_coef.tolist() == [best.flat_coef]


def test_a_coefficient_that_often_fails_is_not_chosen():
    hard = np.arange(50) < 5
    forecasts = {
        flattened(0.01): np.where(hard, np.nan, 12),
        flattened(0.5): np.where(hard, 40, 11),
    }
    assert evaluated(small_grid(np.full(50, 10), forecasts)).best.flat_coef.tolist() == [0.5]


def test_process_variances_are_swept_like_coefficients():
    levels = {0.001: 14, 0.01: 11, 0.1: 7}
    forecasts = {Variant("a", "kalman", None, "all", q): [f] * 20 for q, f in levels.items()}
    best = evaluated(small_grid([10] * 20, forecasts)).best.iloc[0]
    assert (best.process_variance, best.candidates, best.at_edge) == (0.01, 3, False)


def test_each_method_is_also_paired_with_the_map_that_saw_the_same_levels():
    names = ["conventional", "conventional-all", "posterior", "weighted-flattened", "kalman"]
    names += ["mine on the last", "mine on all"]
    forecasts = np.random.default_rng(0).lognormal(2.3, 0.3, (7, 40))
    grid = small_grid([10] * 40, dict(zip(names, forecasts, strict=True)))
    grid.n_levels[[1, 4, 6], 30:] = 5
    grid.n_levels[5, 0] = 3  # a level that MAP found impossible
    table = evaluated(grid).comparisons.set_index("method").loc[names]
    rrmse, reference = rms((200 * (forecasts - 10) / (forecasts + 10)).T), [0, 1, 0, 1, 1, 0, 1]
    assert table.reference.tolist() == [names[at] for at in reference]
    assert_allclose(table.matched_rrmse_diff, rrmse - rrmse[reference], atol=1e-10)
    assert_allclose(table.rrmse_diff, rrmse - rrmse[0], atol=1e-10)
    assert table.more_levels.tolist() == [0, 0, 0, 0, 0, 1, 0]


def test_the_best_process_variance_is_paired_with_conventional_all():
    levels = {0.001: 14, 0.01: 11}
    forecasts = {Variant("a", "kalman", None, "all", q): [f] * 20 for q, f in levels.items()}
    forecasts[Variant("a", "conventional-all", 1.0, "all")] = [12] * 20
    (best,) = evaluated(small_grid([10] * 20, forecasts | {"conventional": [15] * 20})).best.iloc
    assert best.reference == "conventional-all"
    assert_allclose([best.matched_rrmse_diff, best.rrmse_diff], 200 / 21 - np.array([200 / 11, 40]))


def test_schemes_are_paired_with_all_on_the_same_forecasts():
    grid = simulated_grid(models=("a", "b"))
    rows = long_form(grid).query("status == 'ok' and model == 'b' and flat_coef == 0.5")
    own, whole = (rows[rows.levels == scheme] for scheme in ("peak", "all"))
    shared = own.merge(whole, on=["target", "patient_key"])
    (row,) = evaluated(grid).schemes.query("model == 'b' and flat_coef == 0.5").iloc
    for prefix, both in (("", shared), ("one_of_two_", shared.query("n_levels_y == 2"))):
        expected = {
            "n": len(both),
            "patients": both.patient_key.nunique(),
            "rbias_diff": (both.error_x - both.error_y).mean(),
            "rrmse_diff": rms(both.error_x) - rms(both.error_y),
            "absolute_diff": (both.error_x.abs() - both.error_y.abs()).mean(),
        }
        assert {name: row[prefix + name] for name in expected} == pytest.approx(expected)
        assert row[f"{prefix}rrmse_diff_low"] < expected["rrmse_diff"]


def test_without_the_scheme_all_no_scheme_is_paired():
    result = evaluated(simulated_grid(schemes=("peak", "trough")))
    assert result.schemes.empty
    assert set(result.regression.query("variable == 'levels'").reference) == {"peak"}


@pytest.mark.parametrize(
    ("lacks", "status", "cause"),
    [
        (lambda v: v.model == "b", Status.MISSING_COVARIATE, ", b lacks 50 (missing-covariate)"),
        (lambda v: v.model == "b", ABSENT, ", b lacks 50 (no forecast)"),
        (lambda v: v[:2] == ("a", "kalman"), Status.NOT_FINITE, "kalman with a lacks 50 (not-fin"),
    ],
)
def test_a_ranking_that_lost_levels_names_the_cause(lacks, status, cause):
    variants = [Variant(m, method, None, "all") for m in "ab" for method in ("posterior", "kalman")]
    grid = small_grid([10] * 80, {variant: [12] * 80 for variant in variants})
    rows = [lacks(variant) for variant in variants]
    grid.status[rows, :50], grid.forecast[rows, :50] = status, np.nan
    notice = evaluated(grid).notices[0]
    assert "rests on the 30 levels" in notice
    assert cause in notice
