"""The default cohort resembles the paper's Table 1, and conventional MAP fares as it did there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import baseline
from tdmjax.commands.simulate import simulate

QUARTILES = [0.25, 0.5, 0.75]


@pytest.fixture(scope="module")
def cohort():
    return simulate(4000, seed=11)


def test_covariates_have_the_papers_quartiles(cohort):
    first = cohort.groupby("ID").first()
    paper = {"AGE": (0.6, 2, 4.7), "WT": (7, 10, 15), "SCR": (0.22, 0.34, 0.49)}
    for name, quartiles in paper.items():
        assert_allclose(first[name].quantile(QUARTILES), quartiles, rtol=0.1)
    assert (first.SEX == "M").mean() == pytest.approx(0.536, abs=0.03)


def test_treatment_starts_at_60_mg_per_kg_mostly_every_6_hours():
    doses = simulate(2000, dose_times="scheduled").query("EVID == 1")
    second = doses.groupby("ID").nth(1)
    assert (second.TIME == 6).mean() == pytest.approx(0.827, abs=0.03)
    assert_allclose(second.AMT * 24 / second.TIME / second.WT, 60, rtol=0.05)
    assert (doses.AMT == doses.RATE).all()
    assert (doses.groupby("ID").TIME.diff().groupby(doses.ID).nunique() == 1).all()


def test_levels_are_drawn_as_in_the_paper(cohort):
    levels = baseline.prepare(cohort).table.set_index("row")
    assert len(levels) / 4000 == pytest.approx(568 / 110, rel=0.05)
    counts = levels.groupby(["id", "occasion"]).size().unstack()
    assert (counts[1] == 2).all() and counts[2].isin([1, 2]).all()
    assert cohort.TIME[levels.index].min() > 24
    after = cohort.TIME - cohort.TIME.where(cohort.EVID == 1).ffill()
    medians = after[levels.index].groupby(levels.scheme).median()
    assert_allclose(medians[["peak", "mid", "trough"]], [2, 4.72, 5.5], rtol=0.05)


def test_adjustment_brings_more_patients_within_the_target():
    doses = simulate(2000, drift="none", dose_times="scheduled").query("EVID == 1")
    auc = 24 * doses.AMT / doses.groupby("ID").TIME.diff() / doses.TRUE_CL
    within = auc.dropna().between(400, 600).groupby(doses.ID)
    assert within.last().mean() > within.first().mean() + 0.05


def test_conventional_map_has_about_the_papers_bias_and_error(cohort):
    levels = baseline.run(baseline.prepare(cohort), [1], ["all"]).forecasts
    errors = 200 * (levels.forecast - levels.observed) / (levels.forecast + levels.observed)
    assert errors.mean() == pytest.approx(-15, abs=2)
    assert 35 < np.sqrt((errors**2).mean()) < 40
