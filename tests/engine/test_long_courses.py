"""What a long course leaves out, to be quick, changes no answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import tdmjax
from tdmjax.engine import horizon
from tests.oracles import dose, level, model_of, study, table

VARIANCES, BETWEEN, ERROR = {"CL": 0.1, "V": 0.05}, 0.04, 0.15
FIXED = {"trend": 0, "mean_reversion": 0.1, "prior_shift": 0, "volume_shift": 0, "prior_scale": 1}
FIXED |= {"error_scale": 1, "marker_link": 0, "process_variance": 0.01}
FILTER = {f"kalman_{name}": value for name, value in FIXED.items()}


def model(clearance=8.0, **more):
    return model_of({"CL": clearance, "V": 40}, VARIANCES, {"proportional_sd": ERROR}, **more)


def daily(days, typical, seed=0):
    """A bolus of 1000 mg each day, and a level 10 hours after it."""
    values = typical * np.random.default_rng(seed).lognormal(0, 0.3, days)
    rows = [[dose(24 * day, 1000), level(24 * day + 10, value)] for day, value in enumerate(values)]
    return table({"1": [row for pair in rows for row in pair]}), values


def scipy_forecast(clearance, values, fitted):
    """MAP with an effect for every day, each of which applies up to that day's level."""
    days = len(values)

    def levels(z):
        volume = 40 * np.exp(VARIANCES["V"] ** 0.5 * z[1])
        kappa = np.append(BETWEEN**0.5 * z[2:], 0)
        rates = clearance * np.exp(VARIANCES["CL"] ** 0.5 * z[0] + kappa) / volume
        amount, found = 0.0, []
        for rate in rates:
            amount = (amount * np.exp(-14 * rate) + 1000) * np.exp(-10 * rate)
            found.append(amount / volume)
        return np.array(found)

    def objective(z):
        f = levels(z)[fitted]
        return (((values[fitted] - f) / (ERROR * f)) ** 2 + 2 * np.log(f)).sum() + z @ z

    limits = {"bounds": [(-8, 8)] * (2 + days), "jac": "3-point", "tol": 1e-14}
    return levels(minimize(objective, np.zeros(2 + days), **limits).x)[-1]


@pytest.mark.parametrize("clearance, typical", [(8.0, 3.5), (2.0, 20.0), (8.0, 30.0)])
@pytest.mark.parametrize("method", ["conventional", "conventional-all"])
def test_thirty_occasion_effects_give_scipys_forecast(method, clearance, typical):
    cohort, values = daily(30, typical)
    varying = model(clearance, occasion_variances={"CL": BETWEEN})
    forecast = study(cohort, varying, [method], levels="all").forecasts["forecast"].iloc[-1]
    fitted = slice(None, 29) if method == "conventional-all" else [28]
    assert forecast == pytest.approx(scipy_forecast(clearance, values[:29], fitted), rel=1e-4)


def test_doses_of_which_nothing_is_left_change_no_forecast(monkeypatch):
    cohort, methods = daily(200, 3.5)[0], ["population", "conventional", "flattened"]
    starts, oldest = [], horizon.oldest_steps
    monkeypatch.setattr(
        "tdmjax.engine.packing.oldest_steps", lambda *x: starts.append(oldest(*x)) or starts[-1]
    )
    cut = study(cohort, model(), methods, levels="all").forecasts
    assert starts[0].max() > 200
    monkeypatch.setattr(horizon, "_DOSE_REACH", 1e9)
    whole = study(cohort, model(), methods, levels="all").forecasts
    assert starts[-1].max() == 0
    assert_allclose(cut["forecast"], whole["forecast"], rtol=1e-9)


def test_a_level_after_a_long_washout_is_still_explained_by_its_dose():
    early = [dose(0, 1000, ADDL=199, II=6), level(1300, 0.01), level(2300, 0.001), level(2400, 1)]
    fits = study(table({"1": early}), model(), ["conventional"], levels="all").fits
    assert list(fits["n_levels"]) == [1, 1]


@pytest.mark.parametrize("occasions", ["by level", "labelled", "recurring"])
def test_the_filter_forgets_occasions_and_resumes_without_changing_a_forecast(
    monkeypatch, occasions
):
    """Each case is compared with a pass from the course's start that keeps every occasion."""
    cohort = daily(7, 20.0)[0]
    day = cohort["TIME"] // 24
    labels = {
        "by level": {},
        "labelled": {"OCC": 1 + day},
        "recurring": {"OCC": (1 + day % 3).where(cohort["AMT"] > 0)},
    }
    cohort, varying = (
        cohort.assign(**labels[occasions]),
        model(2.0, occasion_variances={"CL": 0.04}),
    )
    resumed = study(cohort, varying, ["kalman"], levels="all", **FILTER).forecasts
    batches = tdmjax.engine.packing.Packer.batches
    monkeypatch.setattr("tdmjax.engine.packing.occasions_alive", lambda x: np.full(len(x.cases), 8))
    monkeypatch.setattr("tdmjax.engine.work.Carried.take", lambda *_: None)
    monkeypatch.setattr("tdmjax.engine.packing.Packer.batches", lambda *x: batches(*x[:3]))
    afresh = study(cohort, varying, ["kalman"], levels="all", **FILTER).forecasts
    pd.testing.assert_frame_equal(resumed, afresh, rtol=1e-9)
