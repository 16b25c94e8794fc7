"""Estimates and forecasts against NONMEM's and PsN's published output."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tests.oracles import model_of, study

THOMSON = model_of(
    {
        "CL": "2.99 * (1 + 0.0154 * (16.66667 * CRCL - 66))",
        "V": "0.675 * WT",
        "Q": 2.28,
        "V2": "0.732 * WT",
    },
    {"CL": 0.0729, "V": 0.0225, "Q": 0.2401, "V2": 1.69, "CL,V": 0.01},
    {"additive_sd": 1.6, "proportional_sd": 0.15},
)
# For each run: its data, predictions and estimates, and its model with the etas in NONMEM's order.
RUNS = {
    "pheno": (
        ("pheno/data", "pheno/nonmem_pred", "pheno/nonmem_eta"),
        {
            "CL": "0.0046955492245309973 * WGT",
            "V": "0.98425823566343795 * WGT * (1 + 0.15892002033409747 * (APGR < 5))",
        },
        {"CL": 0.029350766821801447, "V": 0.027906027070174970},
        0.013240960318445150,
    ),
    "run402": (
        ("bauer_tutorial/run402_data",) * 2 + ("bauer_tutorial/run402_eta",),
        {"V": 9.760346, "CL": 3.876825, "V2": 30.81783, "Q": 8.773851},
        {"V": 0.01486943, "CL": 0.01997162, "V2": 0.02918796, "Q": 0.02318324},
        0.008841256,
    ),
    "run504": (
        ("bauer_tutorial/run504_data",) * 2 + ("bauer_tutorial/run504_eta",),
        {
            "CL": "3.03133 * (WT / 70)**0.659784 * (AGE / 50)**-0.534065 * 0.903881**SEX",
            "V": "32.3836 * (WT / 70)**1.32152 * (AGE / 50)**0.0522963 * 0.946765**SEX",
        },
        {"CL": 0.0307203, "V": 0.0466091, "CL,V": 0.001479},
        0.0502577,
    ),
}


@pytest.fixture(scope="module")
def proseval(reference):
    """Our forecasts, and PsN's rows for the first level that each fit had not seen."""
    folder = reference / "vanco_proseval"
    settings = {"history": "all", "occasion_hours": 0, "covariate_timing": "next"}
    result = study(folder / "data.csv", THOMSON, ["population", "conventional"], **settings)
    rows = pd.read_csv(folder / "proseval.csv")
    return result.forecasts, rows[rows["EVID"] == 2].groupby(["ID", "OBS"]).head(1)


@pytest.mark.parametrize(("method", "column"), [("conventional", "IPRED"), ("population", "PRED")])
def test_all_forty_forecasts_agree_with_psn_proseval(proseval, agree, method, column):
    forecasts, psn = proseval
    ours = forecasts[forecasts["method"] == method]
    assert len(psn) == 40
    assert_allclose(ours["time"], psn["TIME"])
    agree(ours["forecast"], psn[column], rtol=2e-4)


@pytest.fixture(scope="module", params=RUNS)
def run(request, reference):
    """Our fit, NONMEM's predictions and estimates, and the etas' names."""
    files, parameters, variances, residual = RUNS[request.param]
    data, predictions, estimates = (pd.read_csv(reference / f"{name}.csv") for name in files)
    model = model_of(parameters, variances, {"proportional_sd": np.sqrt(residual)})
    result = tdmjax.fit(reference / f"{files[0]}.csv", model, covariate_timing="next")
    return result, predictions[data["EVID"] == 0], estimates, list(parameters)


def test_etas_agree_with_nonmem(run, agree):
    result, _, nonmem, names = run
    agree(
        result.parameters[[f"eta_{name}" for name in names]], nonmem.filter(like="ETA"), atol=1e-4
    )


def test_marginal_deviance_is_nonmems_individual_objective(run, agree):
    result, _, nonmem, _ = run
    agree(result.parameters["marginal"], nonmem["OBJ"], atol=1e-4)


def test_standard_errors_are_nonmems(run, agree):
    result, _, nonmem, names = run
    diagonal = nonmem[[f"ETC{n}{n}" for n in range(1, len(names) + 1)]]
    agree(result.parameters[[f"se_{name}" for name in names]], np.sqrt(diagonal), atol=1e-5)


def test_predictions_agree_with_nonmem(run, agree):
    result, nonmem, _, _ = run
    agree(result.predictions[["pred", "ipred"]], nonmem[["PRED", "IPRED"]], rtol=6e-5)
