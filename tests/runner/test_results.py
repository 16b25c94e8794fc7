"""What a study writes, and what it refuses to destroy."""

import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax import figures
from tdmjax.registry import METHODS

QUICK = {"model": "le2014", "methods": "population", "report": False}
PROMISED = {
    "forecasts": "id patient occasion time observed lead_time model method flat_coef levels "
    "n_levels forecast lower upper status",
    "fits": "id occasion model method flat_coef levels eta_CL eta_V objective weight status "
    "k V AUC24",
    "metrics": "model method flat_coef levels n patients failed rbias rbias_low rbias_high rrmse "
    "rrmse_low rrmse_high",
    "comparisons": "model method flat_coef levels",
    "regression": "model response analysis term estimate low high p model_low model_high",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    tdmjax.demo(out, report=False)
    return out


@pytest.mark.parametrize("name", PROMISED)
def test_tables_have_their_documented_columns(folder, name):
    table = pd.read_parquet(folder / f"{name}.parquet")
    assert set(PROMISED[name].split()) <= set(table.columns)
    assert table["model"].dtype == "str"


def test_the_demo_runs_every_method_and_says_that_it_is_simulated(folder):
    result = tdmjax.load_result(folder)
    by_method = result.forecasts.query("status == 'ok'").groupby("method")
    assert by_method.ngroups == len(METHODS)
    assert set(by_method["lower"].count().loc[lambda n: n > 0].index) == {"posterior", "kalman"}
    assert set(by_method["flat_coef"].count().loc[lambda n: n > 0].index) == {
        "conventional",
        "conventional-all",
        "flattened",
    }
    assert "simulated" in result.manifest["notices"][0]
    assert result.forecasts.query("status != 'ok'")["forecast"].isna().all()


def test_metrics_follow_from_the_forecast_table(folder):
    result = tdmjax.load_result(folder)
    rows = result.forecasts.query("method == 'conventional' and levels == 'trough'")
    error = 200 * (rows["forecast"] - rows["observed"]) / (rows["forecast"] + rows["observed"])
    metrics = result.metrics.query("method == 'conventional' and levels == 'trough'").iloc[0]
    assert metrics["rbias"] == pytest.approx(error.mean())
    assert metrics["rrmse"] == pytest.approx(np.sqrt((error**2).mean()))


def test_scoring_our_own_forecasts_repeats_the_study(folder):
    scored, result = tdmjax.score(folder / "forecasts.parquet"), tdmjax.load_result(folder)
    for name in ("metrics", "comparisons", "regression"):
        assert_frame_equal(getattr(scored, name), getattr(result, name), rtol=1e-6, atol=1e-6)


def test_crps_of_a_normal_forecast_is_its_closed_form():
    from scipy.stats import norm

    from tdmjax.methods.base import crps

    z = np.linspace(-3, 3, 13)
    exact = 2 * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / np.sqrt(np.pi))
    quantiles = 10 + 2 * np.tile(tdmjax.QUANTILE_SCORES[:, None], len(z))
    np.testing.assert_allclose(crps(quantiles, 10 + 2 * z), exact, rtol=3e-3)


def test_the_manifest_holds_hashes_and_no_path(example, tmp_path):
    tdmjax.study(example, **QUICK, out=tmp_path)
    text = (tmp_path / "manifest.json").read_text()
    assert len(json.loads(text)["inputs"]["example.csv"]) == 64
    assert str(tmp_path) not in text
    assert str(example.parent) not in text


def test_a_result_is_replaced_only_when_asked_and_other_files_stay(example, tmp_path):
    tdmjax.study(example, **QUICK, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(tdmjax.InputError, match="--overwrite"):
        tdmjax.study(example, **QUICK, out=tmp_path)
    tdmjax.sweep(example, **QUICK, out=tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "forecasts.parquet").exists()


def test_a_result_never_reads_the_tables_of_the_one_that_replaced_it(example, tmp_path):
    first = tdmjax.study(example, **QUICK, out=tmp_path, levels="all")
    tdmjax.study(example, **QUICK, out=tmp_path, levels="trough", overwrite=True)
    assert list(first.metrics["levels"]) == ["all"]
    with pytest.raises(tdmjax.InputError, match="has been replaced"):
        first.read("forecasts")
    assert set(tdmjax.load_result(tmp_path).forecasts["levels"]) == {"trough"}


def test_a_result_never_reads_the_tables_of_one_that_differs_only_in_a_users_code(
    example, tmp_path
):
    settings = QUICK | {"out": tmp_path, "overwrite": True, "levels": "all"}
    first = tdmjax.study(example, **settings | {"methods": [lambda model, case: 10.0]})
    tdmjax.study(example, **settings | {"methods": [lambda model, case: 20.0]})
    with pytest.raises(tdmjax.InputError, match="has been replaced"):
        first.read("forecasts")


def test_a_later_format_is_opened_by_a_later_release(example, tmp_path, monkeypatch):
    written = tdmjax.study(example, **QUICK, out=tmp_path)
    metrics, later = written.metrics, written.manifest["format_version"] + 1
    (tmp_path / "manifest.json").write_text(
        json.dumps(written.manifest | {"format_version": later})
    )
    with pytest.raises(tdmjax.InputError, match=f"format {later}, from a later tdmjax. Upgrade"):
        tdmjax.load_result(tmp_path)
    monkeypatch.setattr("tdmjax.runner.result.FORMAT_VERSION", later)
    assert_frame_equal(tdmjax.load_result(tmp_path).metrics, metrics)


def test_the_tables_that_a_result_offers_are_there(folder):
    result = tdmjax.load_result(folder)
    with pytest.raises(AttributeError, match=r"no table metric\. It has") as refusal:
        _ = result.metric
    offered = str(refusal.value).partition("It has ")[2].rstrip(".").split(", ")
    assert set(offered) >= set(PROMISED)
    for name in offered:
        assert_frame_equal(getattr(result, name), pd.read_parquet(folder / f"{name}.parquet"))


def test_a_figure_is_drawn_with_the_report_and_a_model_of_the_result(example):
    with pytest.raises(tdmjax.InputError, match="unless given --no-report"):
        figures.vpc(tdmjax.study(example, **QUICK))
    result = tdmjax.study(example, **QUICK | {"report": True})
    assert figures.vpc(result).axes
    with pytest.raises(tdmjax.InputError, match=r"Choose from \['le2014'\]"):
        figures.forest(result, model="le2013")
    assert figures.forest(result, model="le2014").axes


def test_a_table_in_memory_is_filtered_like_one_on_disk(example):
    result = tdmjax.study(example, **QUICK)
    rows = result.read("metrics", columns=["levels"], filters=[("levels", "==", "peak")])
    assert rows.to_dict("list") == {"levels": ["peak"]}


def test_a_result_outlives_a_change_of_working_folder(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = tdmjax.study(example, **QUICK, out="result")
    monkeypatch.chdir("result")
    assert len(result.forecasts) == result.metrics["n"].sum()


def test_a_tilde_in_out_is_the_home_folder(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    tdmjax.study(example, **QUICK, out="~/result")
    assert (tmp_path / "home" / "result" / "manifest.json").exists()


def test_score_finds_the_forecasts_in_a_result_folder(example, tmp_path):
    studied = tdmjax.study(example, **QUICK, out=tmp_path / "study")
    assert_frame_equal(tdmjax.score(studied.path, report=False).metrics, studied.metrics)
    with pytest.raises(tdmjax.InputError, match="without forecasts"):
        tdmjax.score(tdmjax.sweep(example, **QUICK, out=tmp_path / "sweep").path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": "first-order", "levels": "peak"}, "Add --levels all"),
        ({"optimizer": "adam"}, "optimizer: give an Optax optimiser"),
    ],
)
def test_settings_that_cannot_run_are_refused(example, settings, message):
    with pytest.raises(tdmjax.InputError, match=message):
        tdmjax.study(example, **QUICK | settings)


def test_a_failed_run_leaves_the_earlier_result_whole(example, tmp_path):
    before = tdmjax.study(example, **QUICK, out=tmp_path).metrics
    with pytest.raises(tdmjax.InputError, match="nothing to forecast"):
        tdmjax.study(example, **QUICK, out=tmp_path, overwrite=True, occasion_hours=1e5)
    assert_frame_equal(tdmjax.load_result(tmp_path).metrics, before)


def test_methods_trained_on_one_cohort_apply_to_another(example, tmp_path):
    file, learned = tmp_path / "trained.json", "weighted-flattened,kalman"
    tdmjax.train(tdmjax.simulate(110, seed=3), "le2014", out=file)
    cohort = pd.read_csv(example)
    everyone = tdmjax.study(cohort, "le2014", methods=learned, trained=file)
    assert everyone.manifest["learned"]["le2014"]["kalman"]["origin"] == "file"
    few = tdmjax.study(cohort[cohort["ID"] <= 3], "le2014", methods=learned, trained=file).forecasts
    both = few.merge(everyone.forecasts, on=["id", "method", "levels", "target"])
    assert len(both) == len(few)
    assert (both["status_x"] == "ok").all()
    np.testing.assert_allclose(both["forecast_x"], both["forecast_y"], rtol=1e-7)
    with pytest.raises(tdmjax.InputError, match="trained for le2014"):
        tdmjax.study(cohort, "le2013", methods=learned, trained=file)
    with pytest.raises(tdmjax.InputError, match="not a file that"):
        tdmjax.study(cohort, "le2014", methods=learned, trained=example)
    assert any("add the method flattened" in text for text in everyone.manifest["notices"])
    file.write_text(file.read_text().replace('"centre"', '"center"'))
    with pytest.raises(tdmjax.InputError, match="or has changed"):
        tdmjax.study(cohort, "le2014", methods=learned, trained=file)


def test_a_study_file_declares_a_study(example, tmp_path):
    (tmp_path / "cohort.csv").write_bytes(example.read_bytes())
    (tmp_path / "own.toml").write_text(tdmjax.load_model("le2013").text)
    lines = 'cohort = "cohort.csv"\nmodel = ["own.toml", "le2014"]\nmethods = ["population"]\n'
    (file := tmp_path / "study.toml").write_text(lines + 'levels = ["all"]\noccasion-hours = 0')
    declared = tdmjax.study(file, levels="peak")
    given = {"methods": "population", "levels": "peak", "occasion_hours": 0}
    assert_frame_equal(declared.metrics, tdmjax.study(example, "le2013,le2014", **given).metrics)
    assert tdmjax.check(file).passed
    file.write_text(lines + "bootstraps = 10")
    with pytest.raises(
        tdmjax.InputError, match=r"bootstraps: no such setting\. Did you mean bootstrap"
    ):
        tdmjax.study(file)


def test_every_form_of_a_cohort_gives_the_same_estimates(example, tmp_path):
    hospital = example.parent / "hospital"
    expected = tdmjax.fit(hospital, "le2014").parameters
    assert (expected["status"] == "ok").all()
    for name in ("clean.csv", "clean.parquet"):
        tdmjax.check(hospital, out=tmp_path / name)
    table = pd.read_csv(tmp_path / "clean.csv", dtype={"ID": str, "PATIENT": str}, na_values=".")
    table.to_csv(tmp_path / "european.csv", sep=";", decimal=",", encoding="utf-16", index=False)
    table.rename(columns=str.lower).to_excel(tmp_path / "book.xlsx", index=False)
    for file in tmp_path.iterdir():
        assert_frame_equal(tdmjax.fit(file, "le2014").parameters, expected, rtol=1e-7)
