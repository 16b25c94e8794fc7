import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pydantic import ValidationError

from tdmjax.errors import InputError
from tdmjax.evaluation.strata import STRATA_PATIENTS, make_plan
from tdmjax.settings.groups import EvaluationOptions
from tests.evaluation.grids import evaluated, long_form, simulated_grid, small_grid

ONE_VARIANT = "method == 'conventional' and levels == 'all'"


@pytest.mark.parametrize(
    "by", ["age:12,1,2,Lead-Time,OCCASION", ["AGE:1", "2", "12", "lead_time", "occasion"]]
)
def test_names_and_cut_points_are_read_however_the_commas_were_split(by):
    expected = {"AGE": (1, 2, 12), "lead_time": (), "occasion": ()}
    assert EvaluationOptions(by=by).cut_points == expected


@pytest.mark.parametrize("by", ["AGE:young", "AGE:nan", ":3", "AGE,age:3", "AGE,1,2"])
def test_malformed_strata_are_refused(by):
    with pytest.raises(ValidationError, match=r"AGE:1,2,12|twice"):
        EvaluationOptions(by=by)


def test_options_load_neither_jax_nor_pandas():
    code = "import sys, tdmjax.cli.app; sys.exit(len({'jax', 'pandas'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_strata_have_the_metrics_of_their_own_rows():
    grid = simulated_grid()
    grid.targets.loc[:9, "AGE"] = np.nan
    grid.targets.loc[10, "AGE"] = 4.0
    ok = long_form(grid).query(f"{ONE_VARIANT} and status == 'ok'")
    band = pd.cut(ok.AGE, [0, 1, 4, 200], right=False)
    groups = ok.assign(pe=100 * (ok.forecast / ok.observed - 1)).groupby(band, dropna=False)
    strata = evaluated(grid, by="AGE:1,4").strata.query(ONE_VARIANT)
    assert strata.stratum.tolist() == ["<1", "1 to <4", "4 or more", "missing"]
    assert_allclose(strata.rbias, groups.error.mean())
    assert_allclose(strata.mdpe, groups.pe.median())
    assert_allclose(strata.patients, groups.patient_key.nunique())


def test_text_and_few_numbers_make_a_stratum_for_each_value():
    columns = {"WARD": pd.Categorical(["icu", "a", None, "icu"]), "FEMALE": [1.0, 0, 0, 0]}
    strata = evaluated(small_grid([1] * 4, {"m": [2] * 4}, **columns), by="ward,sex").strata
    assert list(zip(strata.by, strata.stratum, strata.n, strict=True)) == [
        ("WARD", "a", 1),
        ("WARD", "icu", 2),
        ("WARD", "missing", 1),
        ("FEMALE", "0", 3),
        ("FEMALE", "1", 1),
    ]


def test_default_cuts_are_the_same_from_any_sample_with_the_smallest_keys():
    targets = simulated_grid(3000, methods=[("m", None)]).targets
    options = EvaluationOptions(by="WT")
    sample = targets[targets.patient_key <= np.unique(targets.patient_key)[STRATA_PATIENTS]]
    plan = make_plan(options, targets)
    assert plan == make_plan(options, sample)
    assert_allclose(plan.stratifiers[0].cuts, targets.WT.quantile([0.25, 0.5, 0.75]), rtol=0.06)


def test_every_unusable_column_is_named():
    targets = small_grid([1] * 200, {"m": [2] * 200}, WARD="a", BED=[*map(str, range(200))]).targets
    with pytest.raises(InputError, match=r"(?s)3 problems.*HT is not.*WARD holds text.*BED would"):
        make_plan(EvaluationOptions(by="HT,WARD:1,BED"), targets)


def test_lead_time_bands_have_the_bias_and_mean_lead_time_of_their_rows():
    grid = simulated_grid(200)
    ok = long_form(grid).query(f"{ONE_VARIANT} and status == 'ok'")
    groups = ok.groupby(pd.cut(ok.lead_time, [0, 24, 48, 72, 120, 1000], right=False))
    bands = evaluated(grid).lead_time.query(ONE_VARIANT)
    assert_allclose(bands[["rbias", "lead_time"]], groups[["error", "lead_time"]].mean())


def test_an_unknown_lead_time_is_counted_and_is_in_no_band():
    grid = small_grid([10] * 4, {"m": [12, 12, 15, 15]}, lead_time=[30, 40, np.nan, np.nan])
    result = evaluated(grid, by="lead_time")
    assert result.lead_time.band.tolist() == ["24 to <48", "missing"]
    assert result.strata.stratum.tolist() == ["24 to <48", "missing"]
    expected = [[35, 2, 200 / 11], [np.nan, 2, 40]]
    assert_allclose(result.lead_time[["lead_time", "n", "rbias"]], expected)
    assert "Levels whose lead time is unknown, and so in no band of it: 2." in result.notices
