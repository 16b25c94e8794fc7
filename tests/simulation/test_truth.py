"""The true values are those of the model, and explain the levels."""

from itertools import pairwise

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import solve_ivp

from tdmjax.commands.simulate import simulate
from tdmjax.errors import InputError
from tdmjax.model.load import library_names, load_model
from tdmjax.simulation.schedule import protocol_for


def write_model(folder, parameters, more=""):
    path = folder / "model.toml"
    path.write_text(
        f'name = "own"\n[parameters]\n{parameters}\n'
        f"[variances]\nCL = 0.09\n[error]\nlog_sd = 0.2\n{more}"
    )
    return path


def le2014_clearance(rows):
    maturity = (np.log(365.25 * rows.AGE) / 7.7) ** 0.808
    return 0.258 * rows.WT**0.75 * (0.4 / rows.SCR) ** 0.431 * maturity * np.exp(rows.TRUE_ETA_CL)


def integrated(rows):
    """One patient's concentration at each row, from the doses and true parameters written."""
    doses, times = rows[rows.EVID == 1], rows.TIME.to_numpy()
    ends = doses.TIME + doses.AMT / doses.RATE
    edges, amounts = np.union1d(times, ends), [0.0]
    for start, stop in pairwise(edges):
        k = (rows.TRUE_CL / rows.TRUE_V)[times <= start].iloc[-1]
        rate = doses.RATE[(start >= doses.TIME) & (start < ends)].sum()
        path = solve_ivp(
            lambda _, a, k, rate: rate - k * a,
            (start, stop),
            amounts[-1:],
            args=(k, rate),
            rtol=1e-9,
        )
        amounts.append(path.y[0, -1])
    return np.interp(times, edges, amounts) / rows.TRUE_V


@pytest.mark.parametrize("drift", ["gradual", "none", "kidney-injury"])
def test_true_levels_solve_the_differential_equation_under_the_doses_written(drift):
    cohort = simulate(4, seed=2, drift=drift, clearance_shift=0.7)
    assert cohort[cohort.EVID == 1].groupby("ID").AMT.nunique().max() > 1
    for _, rows in cohort.groupby("ID"):
        assert_allclose(rows.TRUE_CONC[rows.EVID == 0], integrated(rows)[rows.EVID == 0], rtol=1e-6)


def test_an_oral_dose_that_lags_past_an_adjustment_keeps_its_size(tmp_path):
    model = write_model(tmp_path, 'CL = "0.05 * WT"\nV = "WT"\nKA = 1.5\nF1 = 0.8\nALAG1 = 9')
    for _, rows in simulate(10, model=model, drift="none").groupby("ID"):
        doses, levels = rows[rows.EVID == 1], rows[rows.EVID == 0]
        k, volume = (rows.TRUE_CL / rows.TRUE_V).iloc[0], rows.TRUE_V.iloc[0]
        hours = (np.subtract.outer(levels.TIME.to_numpy(), doses.TIME.to_numpy()) - 9).clip(0)
        bateman = (np.exp(-k * hours) - np.exp(-1.5 * hours)) * 1.5 / (1.5 - k)
        assert_allclose(levels.TRUE_CONC, 0.8 * bateman @ doses.AMT / volume, rtol=1e-8)


@pytest.mark.parametrize("shift", [1, 0.6])
def test_without_drift_clearance_is_the_models_at_the_recorded_covariates(shift):
    cohort = simulate(50, drift="none", clearance_shift=shift)
    assert_allclose(cohort.TRUE_CL, shift * le2014_clearance(cohort), rtol=1e-12)
    assert_allclose(cohort.TRUE_V, 0.644 * cohort.WT * np.exp(cohort.TRUE_ETA_V), rtol=1e-12)


def test_without_drift_etas_and_errors_have_the_models_distribution():
    cohort = simulate(4000, drift="none")
    etas = cohort.groupby("ID")[["TRUE_ETA_CL", "TRUE_ETA_V"]].first()
    assert_allclose(etas.var(), [0.1681, 0.0144], rtol=0.07)
    levels = cohort[cohort.EVID == 0]
    sd = np.hypot(1, 0.28 * levels.TRUE_CONC)
    ranks = stats.truncnorm.cdf(levels.DV, -levels.TRUE_CONC / sd, np.inf, levels.TRUE_CONC, sd)
    assert stats.kstest(ranks, "uniform").pvalue > 0.01


def test_each_occasion_has_its_own_deviation(tmp_path):
    parameters, occasions = 'CL = "0.1 * WT"\nV = "0.7 * WT"', "[occasion_variances]\nCL = 0.04"
    cohort = simulate(1000, model=write_model(tmp_path, parameters, occasions), drift="none")
    effects = np.exp(cohort.TRUE_ETA_CL + cohort.TRUE_KAPPA_CL)
    assert_allclose(cohort.TRUE_CL, 0.1 * cohort.WT * effects)
    levels = cohort[cohort.EVID == 0]
    opens = ~(levels.groupby("ID").TIME.diff() < 12)
    assert (opens == (levels.TRUE_KAPPA_CL.diff() != 0)).all()
    assert levels.TRUE_KAPPA_CL[opens].var() == pytest.approx(0.04, rel=0.1)
    rows = cohort[cohort.ID == 1]
    # An occasion's deviation acts from the last level of the occasion before.
    acting = rows.assign(TRUE_CL=rows.TRUE_CL.shift(-1).ffill())
    assert_allclose(rows.TRUE_CONC[rows.EVID == 0], integrated(acting)[rows.EVID == 0], rtol=1e-6)


def changes_by(cohort, hours):
    rows = cohort[cohort.groupby("ID").TIME.transform("max") > hours]
    logs = np.log(rows[hours >= rows.TIME].set_index("ID")[["TRUE_CL", "SCR"]]).groupby("ID")
    return logs.last() - logs.first()


def test_clearance_drifts_down_and_creatinine_follows_late():
    cohort = simulate(2000)
    early, late = changes_by(cohort, 36), changes_by(cohort, 240)
    assert late.TRUE_CL.mean() < early.TRUE_CL.mean() < 0
    assert late.TRUE_CL.corr(late.SCR) < -0.5
    shown = [-change.SCR.mean() / change.TRUE_CL.mean() for change in (early, late)]
    assert shown[0] < shown[1] / 2


def test_kidney_injury_strikes_some_patients_and_spares_the_rest():
    left = np.exp(changes_by(simulate(2000, drift="kidney-injury"), 216).TRUE_CL)
    injured = left < 0.9
    assert injured.mean() == pytest.approx(0.3, abs=0.05)
    assert left[injured].between(0.29, 0.62).all()
    assert_allclose(left[~injured], 1, atol=0.03)


@pytest.mark.parametrize(
    ("name", "population"),
    [
        ("frymoyer2014", "neonates"),
        ("fuchs2014", "neonates"),
        ("smit2021", "children"),
        ("goti2018", "adults"),
        ("burdet2015", "adults"),
    ],
)
def test_patients_and_doses_suit_the_model(name, population):
    model, cohort = load_model(name), simulate(200, model=name, drift="none")
    first = cohort.groupby("ID").first()
    youngest, oldest = {"neonates": (0, 0.25), "children": (1, 18), "adults": (18, 95)}[population]
    assert first.AGE.between(youngest, oldest).all()
    assert not model.outside_population(first.select_dtypes("number").to_dict("series")).any()
    assert (cohort.DV[cohort.EVID == 0] > 0).all()
    doses = cohort[cohort.EVID == 1]
    auc = 24 * doses.AMT / doses.groupby("ID").TIME.diff() / doses.TRUE_CL
    low, high = protocol_for(model, population).target
    assert 0.8 * low < auc.groupby(doses.ID).last().median() < 1.2 * high


@pytest.mark.parametrize("name", library_names())
def test_every_library_model_can_be_simulated(name):
    cohort = simulate(20, model=name)
    assert (cohort.loc[cohort.EVID == 0, ["DV", "TRUE_CONC", "TRUE_CL"]] > 0).all(axis=None)
    assert set(load_model(name).covariates) - {"FEMALE"} <= set(cohort)


@pytest.mark.parametrize(
    ("refused", "words", "mended", "expected"),
    [
        ("ALBUMIN / 10", "ALBUMIN cannot be simulated", "35 / 10", lambda rows: 3.5),
        ("ALBUMIN / 10", "or use only WT", "WT / 10", lambda rows: rows.WT / 10),
        ("-WT", "check the ranges and formulas", "WT", lambda rows: rows.WT),
        (
            "1 - SCR",
            "Bound it in the formula with max",
            "max(1 - SCR, 0.1)",
            lambda rows: np.maximum(1 - rows.SCR, 0.1),
        ),
    ],
)
def test_a_formula_that_cannot_be_simulated_is_mended(tmp_path, refused, words, mended, expected):
    def simulated(formula):
        model = write_model(tmp_path, f'CL = "{formula}"\nV = "0.7 * WT"')
        return simulate(200, model=model, drift="none")

    with pytest.raises(InputError, match=words):
        simulated(refused)
    cohort = simulated(mended)
    assert_allclose(cohort.TRUE_CL, expected(cohort) * np.exp(cohort.TRUE_ETA_CL))


def test_a_population_outside_the_models_ranges_is_refused_and_another_serves():
    with pytest.raises(InputError, match=r"hardly any simulated adults.*Choose another population"):
        simulate(20, model="frymoyer2014", population="adults")
    assert simulate(20, model="frymoyer2014", population="neonates").AGE.max() < 0.5


def test_a_discrete_prior_gives_each_patient_one_whole_point_as_often_as_its_weight(tmp_path):
    weights, points = np.array([0.2, 0.7, 0.1]), np.array([[0.05, 0.9], [0.1, 0.5], [0.3, 0.7]])
    (model := tmp_path / "model.toml").write_text(
        f'name = "own"\n[support]\nprobability = {weights.tolist()}\n'
        f"cl = {points[:, 0].tolist()}\nv = {points[:, 1].tolist()}\n"
        '[parameters]\nCL = "cl * WT"\nV = "v * WT"\n[error]\nlog_sd = 0.2'
    )
    cohort = simulate(2000, model=model, drift="none")
    per_kg = cohort[["TRUE_CL", "TRUE_V"]].div(cohort.WT, axis="index")
    at_point = np.isclose(per_kg.to_numpy()[:, None], points, rtol=1e-12, atol=0).all(axis=2)
    counts = pd.DataFrame(at_point).groupby(cohort.ID).all().sum()
    assert counts.sum() == 2000
    assert stats.chisquare(counts, 2000 * weights).pvalue > 0.01
    etas = cohort[["TRUE_ETA_cl", "TRUE_ETA_v"]]
    assert_allclose(etas, np.log(per_kg) - weights @ np.log(points), atol=1e-12)
    for first in cohort.ID.to_numpy()[at_point.argmax(axis=0)]:
        rows = cohort[first == cohort.ID]
        assert_allclose(rows.TRUE_CONC[rows.EVID == 0], integrated(rows)[rows.EVID == 0], rtol=1e-6)


def test_simulating_leaves_jax_in_single_precision():
    simulate(2)
    assert not jax.config.jax_enable_x64
