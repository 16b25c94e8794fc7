"""Real cohorts, which have no published answer: they must run, and every row be accounted for."""

import pandas as pd
import pytest

from tests.oracles import study

ADULT_MODELS = ["goti2018", "thomson2009", "buelga2005", "colin2019", "hughes2024"]


@pytest.fixture(scope="module")
def mimic(reference):
    folder = reference / "vanco_mimic_demo"
    join = {"file": str(folder / "admissions.csv"), "columns": {"PATIENT": "subject_id"}}
    mapping = {"columns": {"HD": "RRT"}, "join": [join]}
    methods = ["population", "conventional"]
    result = study(folder / "data.csv", ADULT_MODELS, methods, mapping=mapping, average_models=True)
    return result, pd.read_csv(folder / "data.csv", dtype={"ID": str})


def test_only_admissions_without_height_fail_and_only_where_it_is_needed(mimic):
    result, data = mimic
    rows = result.forecasts
    lacking = rows["id"].isin(data.loc[data["HT"].isna(), "ID"]) & (rows["model"] == "hughes2024")
    assert lacking.any()
    assert set(rows.loc[lacking, "status"]) == {"missing-covariate"}
    assert set(rows.loc[~lacking, "status"]) == {"ok"}
    assert (rows.loc[~lacking, "forecast"] > 0).all()


def test_models_are_ranked_on_the_levels_that_all_five_forecast(mimic):
    result, _ = mimic
    rows = result.forecasts.query("model == 'hughes2024' and method == 'conventional'")
    assert set(result.ranking["model"]) >= set(ADULT_MODELS)
    assert set(result.ranking["n"]) == {(rows["status"] == "ok").sum()}


def test_admissions_of_one_person_count_as_one_patient(mimic):
    result, _ = mimic
    rows, metrics = result.forecasts, result.metrics.query("model == 'thomson2009'")
    assert set(metrics["patients"]) == {rows["patient"].nunique()}
    assert rows["patient"].nunique() < rows["id"].nunique()


def test_fitting_real_levels_improves_on_the_thomson_models_own_forecast(mimic):
    rrmse = mimic[0].metrics.query("model == 'thomson2009'").set_index("method")["rrmse"]
    assert rrmse["conventional"] < rrmse["population"]
