"""Remedies that a command offers, each followed to the result that it promises."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tdmjax.cli import summaries
from tdmjax.errors import InputError
from tdmjax.model.load import parse_model
from tests.model.writing import model_text
from tests.oracles import dose, level, model_of, simulate, table

MODEL = model_of({"CL": 5, "V": 50}, {"CL": 0.09})
COURSE = [dose(0), level(6), level(30)]
COHORT = table({"a": COURSE})
QUICK = {"model": MODEL, "methods": "population", "levels": "all", "report": False}
FORECAST = 1000 / 50 * np.exp(-0.1 * 30)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def forecast(cohort=COHORT, **settings):
    return tdmjax.study(cohort, **QUICK | settings).forecasts["forecast"].item()


def with_clearance(formula, rest="", name="test"):
    return parse_model(model_text({"CL": formula}, rest=rest).replace('"test"', f'"{name}"'))


@pytest.mark.parametrize(
    ("cohort", "refused", "words", "remedy"),
    [
        (COHORT, {"average_models": True}, "or leave it out", {"average_models": None}),
        (COHORT, {"model": "le2014"}, "absent.*or choose another model", {"model": MODEL}),
        (
            COHORT.assign(X=[None, None, 5]),
            {"model": with_clearance("X")},
            "Fill in X, or choose another model",
            {"model": MODEL},
        ),
        (
            COHORT.assign(WT=70),
            {"model": with_clearance("5 - WT")},
            "Check the formula",
            {"model": with_clearance("75 - WT")},
        ),
        (
            COHORT.assign(WT=70),
            {"model": with_clearance("WT / 1000 - 65")},
            "and the units",
            {"model": with_clearance("WT / 1000 - 65", '[covariates]\nWT.unit = "g"')},
        ),
    ],
)
def test_a_refused_study_forecasts_once_it_is_mended(cohort, refused, words, remedy):
    with pytest.raises(InputError, match=words):
        forecast(cohort, **refused)
    assert forecast(cohort, **refused | remedy) == pytest.approx(FORECAST)


@pytest.mark.parametrize(
    ("lag", "refused", "words", "mended"),
    [
        (3, [dose(4, SS=1, II=2)], "List the doses", [dose(0), dose(2), dose(4)]),
        (
            0,
            [dose(0, DUR=20, ADDL=10_000, II=0.001)],
            "Check II and DUR",
            [dose(0, DUR=2, ADDL=1, II=2)],
        ),
    ],
)
def test_doses_that_cannot_be_simulated_are_rewritten(lag, refused, words, mended):
    model = model_of({"CL": 5, "V": 50, "ALAG1": lag})
    with pytest.raises(InputError, match=words):
        forecast(table({"a": [*refused, level(23), level(47)]}), model=model)
    course = [*mended, level(23), level(47)]
    expected = simulate(course, lambda _: {"CL": 5, "V": 50, "ALAG1": lag})[-1]
    assert forecast(table({"a": course}), model=model) == pytest.approx(expected)


def test_two_models_share_a_unit_and_one_converts_it():
    def models(formula, unit):
        declared = '[covariates]\nALB.unit = "{}"'.format
        return [
            with_clearance("ALB", declared("g/dL")),
            with_clearance(formula, declared(unit), "other"),
        ]

    cohort = COHORT.assign(ALB=5)
    with pytest.raises(InputError, match="one unit in both files, and convert it in the formulas"):
        forecast(cohort, model=models("ALB / 10", "umol/L"))
    result = tdmjax.study(cohort, **QUICK | {"model": models("(10 * ALB) / 10", "g/dL")})
    assert_allclose(result.forecasts["forecast"], [FORECAST] * 2)


def test_a_function_with_a_built_in_name_is_renamed():
    def population(model, case):
        return 7.0

    with pytest.raises(InputError, match="Rename your function"):
        forecast(methods=population)
    population.__name__ = "seven"
    assert forecast(methods=population) == 7


def test_each_column_that_is_offered_makes_strata():
    cohort = COHORT.assign(WT=70, WARD="ICU", BED=3)
    with pytest.raises(InputError, match="Choose from") as refusal:
        forecast(cohort, by="SITE")
    offered = str(refusal.value).partition("Choose from ")[2].rstrip(".").split(", ")
    assert {"WT", "WARD", "BED"} < set(offered)
    strata = tdmjax.study(cohort, **QUICK, by=offered).strata
    assert strata.groupby("by")["n"].sum().to_dict() == dict.fromkeys(offered, 1)


@pytest.mark.parametrize(
    ("taken", "out", "words"),
    [
        (None, "out", "already holds a result. Choose another folder"),
        ("out/manifest.json", "out", "not the manifest.*or choose another folder"),
        ("out/forecasts.parquet", "out", "in the way.*or choose another folder"),
        ("parts/notes.txt", "parts/out", "Choose a place outside it"),
    ],
)
def test_another_folder_takes_the_result(taken, out, words):
    Path("parts").mkdir()
    COHORT.to_parquet("parts/all.parquet")
    if taken:
        Path(taken).parent.mkdir(exist_ok=True)
        Path(taken).write_text("mine")
    else:
        forecast("parts", out=out)
    with pytest.raises(InputError, match=words):
        forecast("parts", out=out)
    assert forecast("parts", out="another") == pytest.approx(FORECAST)


def test_another_folder_serves_while_a_run_is_at_work_and_after_it_is_stopped():
    def sharded(**settings):
        return forecast(table({"a": COURSE, "b": COURSE[:2]}), shard_rows=3, **settings)

    def interrupt(stage, done, total):
        if stage == "Forecasting" and done:
            with pytest.raises(InputError, match=r"in use.*or choose another folder"):
                sharded(out="out")
            assert sharded(out="second") == pytest.approx(FORECAST)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sharded(out="out", progress=interrupt)
    with pytest.raises(InputError, match=r"unfinished run.*or choose another folder"):
        sharded(out="out", history="all")
    assert sharded(out="third", history="all") == pytest.approx(FORECAST)


def test_an_output_that_would_replace_the_input_goes_to_another_place():
    COHORT.to_csv("cohort.csv", index=False)
    with pytest.raises(InputError, match=r"replace the input.*Choose another place"):
        tdmjax.check("cohort.csv", out="cohort.csv", overwrite=True)
    tdmjax.check("cohort.csv", out="clean.csv")
    assert forecast("clean.csv") == pytest.approx(FORECAST)


@pytest.mark.parametrize(
    ("refused", "remedy"), [({"id": "b"}, {"id": "a"}), ({"scheme": "peak"}, {"scheme": "all"})]
)
def test_a_plot_with_nothing_to_forecast_takes_another_id_or_scheme(refused, remedy):
    cohort = table({"a": COURSE, "b": COURSE[:2]})
    settings = {"model": MODEL, "id": "a", "methods": "population"} | refused
    with pytest.raises(InputError, match="Choose another ID or --scheme"):
        tdmjax.plot_patient(cohort, **settings)
    assert tdmjax.plot_patient(cohort, **settings | remedy).axes


def test_a_cohort_with_one_occasion_is_fitted():
    cohort = table({"a": COURSE[:2]})
    with pytest.raises(InputError, match="or use `tdmjax fit`"):
        forecast(cohort)
    result = tdmjax.fit(cohort, MODEL)
    assert result.parameters["status"].item() == "ok"
    assert result.predictions["pred"].item() == pytest.approx(20 * np.exp(-0.6))


def test_an_optimiser_is_given_as_advised():
    optax = pytest.importorskip("optax")
    with pytest.raises(InputError, match=r"such as optax\.adam\(0\.05\)"):
        forecast(methods="conventional", optimizer="adam")
    found = forecast(methods="conventional", optimizer=optax.adam(0.05))
    assert found == pytest.approx(forecast(methods="conventional"), rel=0.01)


@pytest.mark.parametrize(("rule", "rmse"), [("limit", 0), ("half-limit", 2**0.5)])
def test_a_censored_level_is_scored_by_the_option_named(rule, rmse):
    rows = pd.DataFrame({"id": [1, 2], "observed": 4, "forecast": 4, "cens": [0, 1]})
    assert "see --censored-targets" in " ".join(
        tdmjax.score(rows, report=False).manifest["notices"]
    )
    result = tdmjax.score(rows, report=False, censored_targets=rule)
    assert "--censored-targets" not in " ".join(result.manifest["notices"])
    assert_allclose(result.metrics[["n", "rmse"]], [[2, rmse]])


ONE_REGIMEN = {"doses": 750, "intervals": 12, "infusion_hours": 1, "days": 0}
UNSAMPLED = table({"a": [dose(0, DUR=1, DV=np.nan)]})


def test_a_weight_is_added_for_doses_per_kilogram():
    settings = ONE_REGIMEN | {"doses": 10, "dose_unit": "mg/kg"}
    with pytest.raises(InputError, match=r"has no WT.*Add it"):
        tdmjax.regimens(UNSAMPLED, MODEL, **settings)
    best = tdmjax.regimens(UNSAMPLED.assign(WT=75), MODEL, **settings).best
    assert best["auc24_median"].item() == pytest.approx(1500 / 5, rel=0.01)


@pytest.mark.parametrize("target", ["target_auc24", "target_trough", "target_peak"])
def test_another_drug_is_given_its_own_target(target):
    def run(**settings):
        result = tdmjax.regimens(UNSAMPLED, MODEL, **ONE_REGIMEN, **settings)
        return " ".join(result.manifest["notices"]), result.best["probability"].item()

    notices, probability = run()
    assert f"--{target.replace('_', '-')}" in notices and probability < 0.5
    notices, probability = run(**{target: "0.001,10000"})
    assert "default target" not in notices and probability == pytest.approx(1, abs=1e-3)


def test_a_result_that_was_not_kept_is_written_with_out(capsys):
    def printed(**settings):
        summaries.study(tdmjax.study(COHORT, **QUICK | {"report": True}, **settings))
        return capsys.readouterr().out

    assert "Add --out FOLDER to keep the tables and the report" in printed()
    assert "Add --out" not in printed(out="kept")
    assert Path("kept/report.html").is_file()
    assert tdmjax.load_result("kept").forecasts["forecast"].item() == pytest.approx(FORECAST)
