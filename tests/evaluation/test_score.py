from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.measuring import read_cohort
from tdmjax.commands.score import score_forecasts
from tdmjax.errors import InputError
from tdmjax.evaluation import forecast_table
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.tables.account import Account
from tests.evaluation.grids import assert_same_tables, evaluated, long_form, named, simulated_grid

OPTIONS = {"by": "WT,occasion", "bootstrap": 50}


def scored(source, mapping=None, **options):
    return named(score_forecasts(source, EvaluationOptions(**options), mapping)[0])


def written(tmp_path, text):
    path = tmp_path / "forecasts.csv"
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def study():
    """The tables of a grid whose patients have a cohort's keys, and its forecast table."""
    grid = simulated_grid(40, models=("a", "b"))
    names = pd.Series(pd.factorize(grid.targets.patient_key)[0]).map("{:03}".format)
    events = pd.DataFrame({"ID": names.unique(), "TIME": 0, "AMT": 100, "DV": np.nan})
    keys = read_cohort(events)[0].courses.set_index("id").patient_key
    targets = grid.targets.assign(
        patient_key=names.map(keys),
        patient=names,
        id=names + "-" + (grid.targets.index % 2).astype(str),
        cens=(grid.targets.index % 17 == 0) * 1,
    )
    grid = replace(grid, targets=targets)
    return evaluated(grid, **OPTIONS), long_form(grid).drop(columns=["patient_key", "error"])


def test_a_shuffled_forecast_table_gives_the_tables_of_its_grid(study):
    expected, forecasts = study
    assert_same_tables(scored(forecasts.sample(frac=1, random_state=0), **OPTIONS), expected)


def test_csv_in_capitals_and_without_target_numbers_gives_the_same(study, tmp_path):
    expected, forecasts = study
    text = forecasts.drop(columns="target").rename(columns=str.upper).to_csv(index=False)
    assert_same_tables(scored(written(tmp_path, text), **OPTIONS), expected)


@pytest.mark.parametrize(("split", "shards"), [("occasion", 1), ("model", 1), ("course", 2)])
def test_parts_stream_only_where_they_share_no_course(study, split, shards, tmp_path, monkeypatch):
    expected, forecasts = study
    for name, part in forecasts.groupby(forecasts.get(split, forecasts.id.str[-1])):
        part.to_parquet(tmp_path / f"{name}.parquet", index=False)
    monkeypatch.setattr(forecast_table, "_ROWS_PER_SHARD", 10)
    monkeypatch.setattr(forecast_table, "_GRID_CELLS", 1000)
    assert len(list(forecast_table.read_forecasts(tmp_path, Account()))) == shards
    assert_same_tables(scored(tmp_path, **OPTIONS), expected)


def test_three_columns_are_enough():
    frame = pd.DataFrame({"Id": ["007", "7", "NA"], "Observed": 10, "Forecast": [12, 12, None]})
    result = scored(frame)
    row = result.metrics.iloc[0]
    assert (row.method, row.levels, row.n, row.patients, row.failed) == ("external", "all", 2, 2, 1)
    assert row.rbias == pytest.approx(200 / 11)
    assert result.failures.status.tolist() == ["not-finite"]
    assert result.lead_time.empty


def test_a_nonmem_table_is_scored_on_its_observations(tmp_path):
    text = """TABLE NO.  1
 ID          TIME        MDV         PRED        IPRED       DV          ETA1
  1.0000E+00  0.0000E+00  1.0000E+00  0.0000E+00  0.0000E+00  0.0000E+00  0.1
  1.0000E+00  2.0000E+00  0.0000E+00  5.0000E+00  1.2000E+01  1.0000E+01  0.1
  2.0000E+00  2.0000E+00  0.0000E+00  5.0000E+00  2.2000E+01  2.0000E+01  0.1
"""
    result = scored(written(tmp_path, text))
    assert_allclose(result.metrics[["n", "patients", "mpe"]], [[2, 2, 15]])
    notices = " ".join(result.notices)
    assert all(part in notices for part in ("column IPRED", "MDV marks no observation): 1", "ETA1"))


def test_unknown_statuses_fail_and_rows_without_a_level_are_counted(tmp_path):
    text = "id,dv,ipred,status\n1,10,12,OK\n2,10,9,diverged\n3,9,,Not Converged\n4,,5,\n5,9,inf,\n"
    result = scored(written(tmp_path, text))
    assert_allclose(result.metrics[["n", "failed", "mpe"]], [[1, 3, 20]])
    assert result.failures.status.tolist() == ["not-converged", "not-finite", "failed"]
    notices = " ".join(result.notices)
    assert "count as failed" in notices
    assert "diverged" not in notices
    assert "(no observed level): 1" in notices


def test_repeated_levels_are_each_scored_and_paired():
    methods = ["Conventional"] * 2 + ["mine"] * 2
    frame = pd.DataFrame({"id": 1, "observed": 10, "forecast": [10, 10, 12, 12], "method": methods})
    result = scored(frame)
    assert result.comparisons.n.tolist() == [2, 2]
    assert result.comparisons.rbias_diff[1] == pytest.approx(200 / 11)
    assert any("scored again: 2" in notice for notice in result.notices)


def test_rows_that_disagree_on_a_lead_time_are_counted():
    rows = {"id": 1, "observed": 10, "forecast": 12, "method": list("abc")}
    notices = scored(pd.DataFrame(rows | {"lead_time": [24, 24.001, 48]})).notices
    assert [text[-2:] for text in notices if "lead_time differs" in text] == ["1."]


def test_units_in_headings_and_a_mapping_are_honoured():
    columns = {"DV [ng/mL]": 1000.0, "mine": 3000.0, "SCR [umol/L]": [44.2, 176.8]}
    frame = pd.DataFrame({"id": [1, 2], "time": ["2024-01-01 08:00"] * 2} | columns)
    result = scored(frame, {"columns": {"forecast": "mine"}}, by="SCR:1")
    assert result.metrics.rmse[0] == pytest.approx(2)
    assert result.strata.stratum.tolist() == ["<1", "1 or more"]


def test_every_bad_cell_is_named_with_its_line(tmp_path):
    text = (
        "id,observed,forecast,cens,lower,upper\n"
        "1,ten,12,0,1,2\n2,10,high,0,1,2\n3,10,12,2,1,2\n4,10,12,0,3,2\n,10,12,0,1,2\n"
    )
    with pytest.raises(InputError, match=r"forecasts\.csv has 5 problems") as caught:
        scored(written(tmp_path, text))
    lines = str(caught.value).splitlines()[1:]
    for number, column in enumerate(["OBSERVED", "FORECAST", "CENS", "LOWER", "ID"]):
        assert f"line {number + 2}" in lines[number]
        assert f"{column}:" in lines[number]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,observed\n1,2\n", "no column named FORECAST"),
        ("id,forecast\n1,2\n", "no OBSERVED column"),
        ("id,observed,forecast\n", "no forecast to score"),
        ("id,observed,forecast,mdv\n1,2,3,1\n", "no forecast to score; 1 left out"),
    ],
)
def test_an_unusable_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        scored(written(tmp_path, text))


def test_a_setting_that_varies_by_row_is_refused():
    rows = np.arange(forecast_table.MOST_VARIANTS + 1)
    frame = pd.DataFrame({"id": rows, "observed": 1, "forecast": 2, "flat_coef": rows})
    with pytest.raises(InputError, match=r"10,001 combinations.*Leave empty"):
        scored(frame)
    assert scored(frame.assign(flat_coef=None), bootstrap=10).metrics.n[0] == len(rows)


def test_a_nonmem_table_may_repeat_its_columns_and_its_header(tmp_path):
    header = "TABLE NO.  1\n ID TIME DV MDV IPRED DV PRED\n"
    rows = [
        f" {i} 2 {dv} 0 {ipred} {dv} 11\n"
        for i, dv, ipred in [(1, 10, 12), (2, 20, 18), (3, 15, 15)]
    ]
    path = written(tmp_path, header + rows[0] + header + "".join(rows[1:]))
    errors = np.array([200 / 11, -200 / 19, 0])
    expected = [[3, errors.mean(), np.sqrt(np.mean(errors**2))]]
    for mapping in (None, {"columns": {"OBSERVED": "DV"}}):
        assert_allclose(scored(path, mapping).metrics[["n", "rbias", "rrmse"]], expected)


PROSEVAL = """ID,TIME,DV,IPRED,EVID,MDV,OBS
1,0,0,0,1,1,1
1,11,10,10,0,0,1
1,20,0,5,2,1,1
1,35,15,10,2,1,1
1,59,12,50,2,1,1
1,0,0,0,1,1,2
1,11,10,11,0,0,2
1,20,0,5,2,1,2
1,35,15,14,0,0,2
1,59,12,18,2,1,2
"""


@pytest.mark.parametrize("mapping", [None, {"columns": {"OBSERVED": "DV"}}])
def test_proseval_is_scored_on_the_next_level_of_each_fit(tmp_path, mapping):
    result = scored(written(tmp_path, PROSEVAL), mapping)
    assert_allclose(result.metrics[["n", "rbias", "rrmse"]], [[2, 0, 40]], atol=1e-9)


def test_psns_own_results_give_their_published_error(reference):
    metrics = scored(reference / "vanco_proseval" / "proseval.csv").metrics
    assert_allclose(metrics[["n", "mpe"]], [[40, 9.1659]], rtol=1e-5)


def test_forecasts_marked_evid_2_are_scored_as_the_notice_says(tmp_path):
    path = written(tmp_path, "ID,DV,IPRED,EVID,MDV\n1,10,10,0,0\n1,10,12,2,1\n")
    assert "keep = { EVID = 2 }" in " ".join(scored(path).notices)
    mapping = {"keep": {"EVID": 2}, "ignore": ["EVID", "MDV"]}
    assert scored(path, mapping).metrics.mpe[0] == pytest.approx(20)


def test_forecasts_are_alike_in_every_container(tmp_path):
    text = (
        "C;id;time;method;dv;pred;lead_time\n;;h;;ng/mL;ng/mL;\n"
        ";1;12,0;conventional;1000;1100;1 day\nC;1;12;mine;1000;9;24\n"
        ";1;12;mine;1000;\uff11\uff13\uff10\uff10;24\n"
    )
    (tmp_path / "f.csv").write_text(text, "utf-8")
    frame = pd.read_csv(tmp_path / "f.csv", sep=";", dtype=str)
    frame.to_parquet(tmp_path / "f.parquet")
    frame.to_excel(tmp_path / "f.xlsx", index=False)
    for source in [frame, *tmp_path.iterdir()]:
        result = scored(source, bootstrap=10)
        assert_allclose(result.metrics.rmse, [0.1, 0.3])
        assert result.comparisons.n.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("bad", "words", "mended"),
    [
        ("id,dv,mine\n1,10,12", "Name the forecasts so", "id,dv,forecast\n1,10,12"),
        ("id,dv,pred,mdv\n1,10,12,1", "Check the file", "id,dv,pred,mdv\n1,10,12,0"),
        ("id,dv,pred,cens\n1,10,12,2", "otherwise 0", "id,dv,pred,cens\n1,10,12,0"),
        ("id,dv,pred,lower,upper\n1,10,12,9,3", "Swap", "id,dv,pred,lower,upper\n1,10,12,3,9"),
        ("id,dv,obs,pred\n1,10,7,12", 'OBSERVED = "dv"', {"columns": {"OBSERVED": "dv"}}),
    ],
)
def test_the_remedy_for_a_forecast_table_works(tmp_path, bad, words, mended):
    with pytest.raises(InputError, match=words):
        scored(written(tmp_path, bad))
    text, mapping = (bad, mended) if isinstance(mended, dict) else (mended, None)
    assert scored(written(tmp_path, text), mapping).metrics.mpe[0] == pytest.approx(20)


def test_forecasts_of_another_kind_are_given_as_a_dataframe():
    rows = [{"id": 1, "observed": 10, "forecast": 12}]
    with pytest.raises(InputError, match="Give a path or a DataFrame"):
        scored(rows)
    assert scored(pd.DataFrame(rows)).metrics.mpe[0] == pytest.approx(20)


def test_levels_at_one_time_of_day_are_told_apart_by_their_dates():
    rows = {"id": 1, "time": "8:00", "observed": 10, "forecast": 12, "date": [1, 2]}
    assert not any("scored again" in notice for notice in scored(pd.DataFrame(rows)).notices)
