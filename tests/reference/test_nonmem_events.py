"""Steady states, implied doses, resets, ties and changing covariates, against NONMEM."""

import numpy as np
import pandas as pd
import pytest

import tdmjax
from tdmjax.model.load import parse_model
from tests.oracles import dose, level, model_of, study, table

ORAL = model_of(
    {"CL": "1.1 * (WT / 70)**0.75", "V": 20, "KA": 1.5, "F2": "BIOAV", "ALAG2": "LAGT"},
    error={"additive_sd": 1},
)
SCENARIOS = {"dosing": 29, "ss_lag": 16, "time_varying": 1}


def scenarios(reference, name):
    """A file of scenarios as a cohort. Its levels have no measured value, so each is given 1."""
    rows = pd.read_csv(reference / "events" / f"{name}.csv").drop(columns="CL", errors="ignore")
    absent = {"WT": 70, "BIOAV": 1, "LAGT": 0, "SS": 0, "RATE": 0, "DUR2": 0}
    rows = rows.assign(**{name: value for name, value in absent.items() if name not in rows})
    return rows.assign(ID=name + rows["ID"].astype(str), DV=np.where(rows["EVID"] == 0, 1, np.nan))


def with_durations(rows):
    return rows.assign(DUR=rows["DUR2"].where(rows["RATE"] == -2))


@pytest.fixture(scope="module")
def predicted(reference):
    rows = with_durations(pd.concat(scenarios(reference, name) for name in SCENARIOS))
    ours = tdmjax.fit(rows, ORAL, covariate_timing="next").predictions
    return ours.assign(nonmem=rows.loc[rows["EVID"] == 0, "CP"].to_numpy() / 1000)


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_dosing_scenario_agrees_with_nonmem(predicted, agree, name):
    rows = predicted[predicted["id"].str.startswith(name)]
    assert rows["id"].nunique() == SCENARIOS[name]
    agree(rows["pred"], rows["nonmem"], rtol=6e-5, atol=1e-12)


def test_equations_with_a_modelled_duration_agree_on_every_scenario(reference, agree):
    rows = pd.concat(scenarios(reference, name) for name in SCENARIOS)
    text = f'closed_form = false\n{ORAL.text}\n[dosing]\nduration = {{ central = "DUR2" }}'
    rows["DUR2"] = rows["DUR2"].where(rows["RATE"] == -2, 0)
    ours = tdmjax.fit(rows, parse_model(text), covariate_timing="next").predictions
    agree(ours["pred"], rows.loc[rows["EVID"] == 0, "CP"] / 1000, rtol=2e-4, atol=1e-7)


def test_modelled_duration_without_dur_is_refused_by_name(reference):
    with pytest.raises(tdmjax.InputError, match=r"RATE.*DUR"):
        tdmjax.fit(scenarios(reference, "dosing"), ORAL)


def test_steady_state_with_a_lag_beyond_the_interval_is_refused_by_name(reference):
    rows = with_durations(scenarios(reference, "ss_lag_over_ii"))
    for _, scenario in rows.groupby("ID"):
        with pytest.raises(tdmjax.InputError, match=r"row \d+, SS: steady state with a lag"):
            tdmjax.fit(scenario, ORAL)


def test_ties_with_implied_doses_agree_with_nonmem(reference, agree):
    rows = pd.read_csv(reference / "ferx_anchors" / "addl_ties.csv")
    rows["DV"] = rows["PRED"].where(rows["EVID"] == 0)
    ours = tdmjax.fit(rows, model_of({"CL": "0.5 * X", "V": 10}), covariate_timing="next")
    agree(ours.predictions["pred"], rows["DV"].dropna(), rtol=1e-12)


def forecast_every_level(course, parameters):
    """A first level, which no study forecasts, is added."""
    cohort = table({"1": [course[0], course[0] | level(0.1, AMT=0), *course[1:]]})
    settings = {"occasion_hours": 0, "covariate_timing": "next"}
    return study(cohort, model_of(parameters), ["population"], **settings).forecasts["forecast"]


def test_covariate_on_a_record_of_its_own_agrees_with_nonmem(reference, agree):
    rows = pd.read_csv(reference / "ferx_anchors" / "evid2_covariate.csv")
    course = rows.drop(columns="ID").rename(columns={"PRED": "DV"}).to_dict("records")
    parameters = {"CL": "10 * (WT / 70)**0.75", "V": 50, "Q": 15, "V2": 100}
    agree(forecast_every_level(course, parameters), rows["PRED"].dropna(), rtol=1e-9)


@pytest.mark.parametrize("name", ["iv2", "oral2", "iv3", "oral3"])
def test_central_amounts_agree_with_nonmem(reference, agree, name):
    rows = pd.read_csv(reference / "ferx_anchors" / "amounts.csv").query("MODEL == @name")
    parameters = {
        "2": {"CL": 2, "V": 10, "Q": 1, "V2": 20},
        "3": {"CL": 5, "V": 10, "Q": 2, "V2": 20, "Q3": 1.5, "V3": 30},
    }[name[-1]] | ({"KA": 1} if name.startswith("oral") else {})
    course = [dose(0, 100), *map(level, rows["TIME"])]
    agree(10 * forecast_every_level(course, parameters), rows["CENTRAL"], rtol=1e-7)
