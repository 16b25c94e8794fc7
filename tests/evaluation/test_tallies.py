import pickle
from dataclasses import replace

import numpy as np
import pytest

from tdmjax.evaluation.evaluate import evaluate, evaluate_sweep
from tdmjax.evaluation.strata import make_plan
from tdmjax.evaluation.tally import Tally
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.vocabulary import ABSENT, Status
from tests.evaluation.grids import (
    METHODS,
    assert_same_tables,
    evaluated,
    part_of,
    simulated_grid,
    sweep_tally_of,
    tally_of,
)


@pytest.mark.parametrize(
    ("patients", "shards", "medians"),
    [(40, 2, "auto"), (15, 20, "auto"), (5600, 4, "auto"), (5600, 3, "always")],
)
def test_shards_and_order_change_nothing_even_where_they_split_patients(patients, shards, medians):
    grid = simulated_grid(patients, methods=METHODS[1:4] + METHODS[5:])
    grid.targets.loc[::7, "SCR"] = np.nan
    plan = make_plan(EvaluationOptions(by="WT", bootstrap=50, medians=medians), grid.targets)
    order = np.random.default_rng(0).permutation(len(grid.targets))
    parts = [tally_of(part_of(grid, at), plan) for at in np.array_split(order, shards)]
    whole, merged = evaluate(tally_of(grid, plan), plan), evaluate(sum(parts, Tally()), plan)
    assert_same_tables(whole, merged)
    assert whole.notices == merged.notices


def test_a_method_that_fails_throughout_one_shard_is_ranked_on_the_others():
    grid = simulated_grid()
    grid.status[-2, :50], grid.forecast[-2, :50] = Status.MISSING_COVARIATE, np.nan
    plan = make_plan(EvaluationOptions())
    first, second = (tally_of(part_of(grid, at), plan) for at in (slice(50), slice(50, None)))
    assert_same_tables(evaluate(first + second, plan), evaluated(grid))


def test_a_reference_that_fails_throughout_one_shard_is_still_the_reference():
    grid = simulated_grid(methods=(*METHODS, ("conventional-all", 1.0)))
    rows = [v.method == "conventional" or v.levels == "all" for v in grid.variants]
    grid.status[rows, :50], grid.forecast[rows, :50] = Status.NOT_CONVERGED, np.nan
    plan = make_plan(EvaluationOptions())
    first, second = (tally_of(part_of(grid, at), plan) for at in (slice(50), slice(50, None)))
    assert_same_tables(evaluate(first + second, plan), evaluated(grid))


def test_the_order_of_variants_changes_nothing():
    grid = simulated_grid(methods=METHODS[:5])
    arrays = {name: getattr(grid, name)[::-1] for name in ("status", "forecast", "n_levels")}
    backward = replace(grid, variants=grid.variants[::-1], **arrays)
    assert_same_tables(evaluated(backward), evaluated(grid))


def test_targets_without_any_row_change_nothing():
    grid = simulated_grid()
    grid.status[:, :20], grid.forecast[:, :20] = ABSENT, np.nan
    assert_same_tables(evaluated(grid), evaluated(part_of(grid, slice(20, None))))


@pytest.mark.parametrize("patients", [30, 5100])
def test_a_tally_survives_a_file_and_a_pickle(patients, tmp_path):
    grid = simulated_grid(patients, methods=METHODS[2:])
    plan = make_plan(EvaluationOptions(by="occasion", bootstrap=20), grid.targets)
    first, second = (tally_of(part_of(grid, at), plan) for at in (slice(40), slice(40, None)))
    second.save(tmp_path / "shard.npz")
    restored = pickle.loads(pickle.dumps(first)) + Tally.load(tmp_path / "shard.npz")
    assert_same_tables(evaluate(restored, plan), evaluate(first + second, plan))


def test_no_forecasts_give_empty_tables_with_every_column(tmp_path):
    plan, grid = make_plan(EvaluationOptions()), simulated_grid()
    nothing, full = part_of(grid, slice(0)), evaluated(grid)
    tally_of(nothing, plan).save(tmp_path / "shard.npz")
    for name, table in evaluate(Tally.load(tmp_path / "shard.npz"), plan).tables.items():
        assert table.empty
        assert table.dtypes.equals(full.tables[name].dtypes)
    assert evaluate_sweep(sweep_tally_of([nothing], plan), plan).tables["metrics"].empty


@pytest.mark.parametrize("schemes", [["all"], ["all", "peak"]])
def test_a_study_in_which_everything_fails_still_counts_its_failures(schemes):
    grid = simulated_grid(schemes=schemes)
    grid.status[:], grid.forecast[:] = Status.MISSING_COVARIATE, np.nan
    result = evaluated(grid, by="AGE")
    assert (result.metrics.failed == len(grid.targets)).all()
    assert result.metrics.rrmse.isna().all()
    assert result.ranking.empty
    assert result.regression.empty


@pytest.mark.parametrize("seed", range(25))
def test_tiny_and_degenerate_cohorts_are_evaluated_and_every_row_is_counted(seed):
    random = np.random.default_rng(seed)
    methods = [METHODS[at] for at in random.permutation(6)[: random.integers(1, 4)]]
    grid = simulated_grid(
        random.integers(1, 8), seed, methods=methods, schemes=("all", "peak")[: 1 + seed % 2]
    )
    if seed % 3 == 0:  # no variation within a level
        grid.forecast[:] = np.where(
            grid.status == Status.OK, np.nanmax(grid.forecast, axis=0, initial=1), np.nan
        )
    if seed % 4 == 0:  # a single level for each patient
        grid = part_of(grid, np.flatnonzero(~grid.targets.patient_key.duplicated()))
    grid.targets.loc[random.random(len(grid.targets)) < 0.3, "WT"] = np.nan
    result = evaluated(grid, bootstrap=20, by="WT")
    counted = result.metrics[["n", "failed", "censored", "undefined"]].to_numpy().sum()
    assert counted == np.count_nonzero(grid.status != ABSENT)
    assert result.strata.n.sum() == result.metrics.n.sum()
    assert np.isfinite(result.regression[["estimate", "model_low"]].to_numpy()).all()
