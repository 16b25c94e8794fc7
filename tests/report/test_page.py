import base64
import html
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import tdmjax
from tdmjax.report.answer import answer
from tdmjax.report.methods_text import methods_text
from tdmjax.report.page import sections


def page(result):
    return (result.path / "report.html").read_text("utf-8")


def headings(result):
    return re.findall("<h2>(.*?)</h2>", page(result))


def svg_text(path):
    return [node.text for node in ElementTree.parse(path).iterfind(".//{*}text")]


def test_the_page_holds_each_saved_figure_and_asks_for_nothing_else(studied):
    links = re.findall(r'(?:src|href)="([^"#][^"]*)"', page(studied))
    embedded = {base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")) for link in links}
    files = list((studied.path / "figures").iterdir())
    assert embedded == {file.read_bytes() for file in files}
    assert {file.stem for file in files} == set(tdmjax.figures.__all__) - {
        "ranking",
        "variance_curve",
    }


def test_nothing_that_is_shared_holds_an_identifier(studied):
    shared = [
        studied.path / "report.html",
        *studied.path.glob("figures/*"),
        *studied.path.glob("tables/*"),
    ]
    for file in shared:
        assert not re.search("SECRET|MRN|987,?654,?0|dc:date", file.read_text("utf-8")), file.name
    for name in ("forecast_sample", "characteristics", "occasions", "etas", "vpc"):
        assert not {"id", "patient", "patient_key"} & set(studied.read(name))


def test_csv_tables_hold_the_numbers_of_the_result(studied):
    saved = pd.read_csv(studied.path / "tables" / "metrics.csv")
    assert saved["rrmse"].to_numpy() == pytest.approx(
        studied.metrics["rrmse"].to_numpy(), rel=1e-12
    )


def test_the_learned_weight_comes_with_the_best_fixed_coefficient(studied):
    (sentence,) = (text for text in answer(studied).paragraphs if "learned weight" in text)
    coefficient = studied.best.query("levels == 'all'")["flat_coef"].item()
    assert f"best fixed coefficient ({coefficient:g})" in sentence


def test_a_clear_winner_is_named_with_its_lead(forecasts):
    result = tdmjax.score(forecasts({"conventional": 0.4, "mine": 0.1}))
    found, rrmse = answer(result), result.metrics.set_index("method")["rrmse"]
    assert found.headline == "The mine method forecast best."
    assert f"is {rrmse['conventional'] - rrmse['mine']:.1f} points" in found.paragraphs[0]


def test_methods_that_are_equally_good_are_not_told_apart(forecasts):
    found = answer(tdmjax.score(forecasts({"conventional": 0.3, "mine": 0.3, "poor": 0.9})))
    assert "not clearly the best" in found.headline
    assert re.match(
        r"These data cannot tell it apart from (conventional|mine)\.", found.paragraphs[1]
    )


def test_without_resamples_no_winner_is_declared(forecasts, tmp_path):
    result = tdmjax.score(forecasts({"conventional": 0.4, "mine": 0.1}), bootstrap=0, out=tmp_path)
    assert "may be chance" in page(result)
    assert "forecast best" not in page(result)
    assert "95% CI" not in page(result)


def test_a_bare_table_gets_only_the_sections_it_can_fill(forecasts, tmp_path):
    result = tdmjax.score(forecasts({"x": 0.2}).drop(columns="method"), out=tmp_path)
    assert headings(result) == ["Forecast error", "Agreement", "Failures", "Methods"]


def test_a_table_with_no_scored_forecast_still_gets_a_report(forecasts, tmp_path):
    result = tdmjax.score(forecasts({"x": 0.2}, status="not-converged"), out=tmp_path)
    assert "No forecast could be scored" in page(result)
    assert headings(result) == ["Failures", "Methods"]


@pytest.mark.parametrize("name", ["<b>x</b> & {{ 1 }}", r"$\no{$ cost", "=1+1", "_万古霉素"])
def test_a_name_stays_text_in_page_figure_and_table(forecasts, tmp_path, name):
    result = tdmjax.score(forecasts({"conventional": 0.3, name: 0.1}), out=tmp_path)
    assert html.escape(name) in page(result)
    assert "<b>x" not in page(result)
    assert name in svg_text(tmp_path / "figures" / "forest.svg")
    assert "\n=" not in (tmp_path / "tables" / "metrics.csv").read_text("utf-8").replace(",", "\n")


def test_hundreds_of_coefficients_make_a_curve_and_one_row(cohort, tmp_path):
    result = tdmjax.sweep(cohort, "le2014", flat_coefs="0,0.001:10:200", levels="all", out=tmp_path)
    rows = [text for text in svg_text(tmp_path / "figures" / "forest.svg") if "flattened" in text]
    assert rows == [f"flattened {result.best['flat_coef'].item():.3g}"]
    assert len(tdmjax.figures.coefficient_curve(result).axes[1].lines[0].get_xdata()) == 202


def test_the_methods_paragraph_follows_the_settings(cohort, studied):
    settings = {"history": "all", "covariates": "frozen", "objective": "least-squares", "seed": 7}
    result = tdmjax.study(cohort, "le2014", methods="conventional", levels="all", **settings)
    changed, usual = " ".join(methods_text(result)), " ".join(methods_text(studied))
    for phrase in ("all earlier occasions", "held at the last", "omitted the logarithm", "seed 7"):
        assert phrase in changed
        assert phrase not in usual
    assert "Kalman" in usual
    assert "Kalman" not in changed


def test_no_report_means_no_matplotlib(forecasts, tmp_path):
    forecasts({"x": 0.2}).to_csv(tmp_path / "in.csv", index=False)
    code = (
        "import sys, tdmjax; tdmjax.study, tdmjax.score('in.csv', out='out', report=False);"
        "sys.exit('matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".parquet", ".json"}


def test_the_methods_paragraph_says_what_was_read_and_what_gave_no_forecast(studied):
    result = tdmjax.load_result(studied.path)
    result.manifest["settings"]["include"] = ["AGE>=0.25"]
    result.metrics.loc[result.metrics["method"] == "weighted-flattened", "n"] = 0
    text = " ".join(methods_text(result))
    assert "a prepared event table" in text
    assert "included if it met AGE>=0.25." in text
    assert "No forecast of weighted-flattened could be scored." in text
    assert "neural network" not in text


def test_the_answer_says_when_it_rests_on_fewer_levels_than_the_leader_forecast(forecasts):
    table = forecasts({"conventional": 0.4, "mine": 0.1})
    assert "ranking rests" not in answer(tdmjax.score(table)).paragraphs[0]
    table.loc[:9, "forecast"] = None
    lead = answer(tdmjax.score(table)).paragraphs[0]
    assert "on 170 levels" in lead
    assert "rests on the 170 of 180 levels" in lead


def test_a_leading_filter_is_measured_against_map_on_the_same_levels(studied):
    found, rrmse = (
        answer(studied),
        studied.ranking.query("levels == 'all'").groupby("method")["rrmse"].min(),
    )
    assert found.headline.startswith("The kalman method with le2014, trained on this cohort, ")
    lead = rrmse["conventional-all"] - rrmse["kalman"]
    assert re.search(
        rf"is {lead:.1f} points \(.*\) under that of conventional-all", found.paragraphs[0]
    )
    assert "weighted-flattened and kalman methods were trained on this cohort" in page(studied)


def test_a_lead_that_came_from_more_levels_is_no_win_until_map_has_them_too(forecasts):
    table = forecasts({"conventional": 0.4, "mine": 0.2, "conventional-all": 0.1})
    table["n_levels"] = table["method"].map({"conventional": 2}).fillna(4)
    found = answer(tdmjax.score(table[table["method"] != "conventional-all"]))
    assert found.headline.endswith("but saw more levels than the others.")
    assert "add the method conventional-all" in found.paragraphs[1]
    found = answer(tdmjax.score(table))
    assert found.headline == "The conventional-all method forecast best."
    assert "levels (mine) are measured against conventional-all" in found.paragraphs[2]


def test_a_coefficient_that_leads_only_in_hindsight_is_not_called_best(forecasts):
    """All 301 variants are equally good, so the leader's margin is chance."""
    table = forecasts(dict.fromkeys(["conventional", *map(str, range(300))], 0.3))
    coefficient = pd.to_numeric(table["method"], errors="coerce")
    table = table.assign(method=table["method"].where(coefficient.isna(), "flattened"))
    result = tdmjax.score(table.assign(flat_coef=coefficient), medians="never")
    assert result.ranking.query("method == 'conventional'")["rrmse_diff_low"].item() > 0
    assert "not clearly the best" in answer(result).headline
    assert "At one setting or another, the method came first" in answer(result).paragraphs[1]


@pytest.mark.parametrize("sd", [0.4, 0.01])
def test_the_answer_names_the_model_that_cut_the_ranking(forecasts, sd):
    lacking = forecasts({"conventional": sd}, model="b", status="ok")
    lacking.loc[:89, "status"] = "missing-covariate"
    table = pd.concat([forecasts({"conventional": 0.1}, model="a", status="ok"), lacking])
    lead = answer(tdmjax.score(table)).paragraphs[0]
    assert "Of the rest, b lacks 90 (missing-covariate)." in lead


def test_one_level_against_two_is_in_the_answer_and_the_tables(studied):
    (row,) = studied.schemes.query("method == 'conventional' and levels == 'peak'").iloc
    sentence = answer(studied).paragraphs[-1].replace("\N{MINUS SIGN}", "-")
    assert f"by {row['one_of_two_rrmse_diff']:+.1f} points" in sentence
    assert "One level or two" in headings(studied)
    assert len(pd.read_csv(studied.path / "tables" / "schemes.csv")) == len(studied.schemes)


def test_levels_without_a_lead_time_are_counted_under_its_figure(forecasts, tmp_path):
    table = forecasts({"x": 0.2}, lead_time=lambda rows: 3.0 * rows["id"].where(rows["id"] >= 10))
    result = tdmjax.score(table, out=tmp_path)
    assert "for want of a lead time: 30 levels" in page(result)
    drawn = tdmjax.figures.lead_time(result).axes[0].lines[1].get_xdata()
    assert drawn[0] == pytest.approx(3 * 12.5 / 24)


def test_errors_of_micrograms_do_not_round_to_zero(forecasts, tmp_path):
    table = forecasts({"x": 0.2}, observed=0.002, forecast=0.00323)
    text = page(tdmjax.score(table, accuracy_absolute=0.001, out=tmp_path))
    assert ">0.00123<" in text
    assert "within 0.001 mg/L or 20%" in text


def test_a_paired_difference_is_not_repeated_as_adjusted(studied):
    (table,) = (t for t in sections(studied)["Regression"][1:] if "of relative" in t.caption)
    assert "method" in set(studied.regression.query("analysis == 'adjusted'")["variable"])
    rows = table.groups["Method, paired with conventional"]
    assert not any(cell.text for row in rows for cell in row[3:])


def test_the_page_says_when_one_level_cannot_be_compared_with_two(forecasts, tmp_path):
    one = forecasts({"conventional": 0.3}, n_levels=1, time=np.arange(180.0))
    table = pd.concat([one.assign(levels="all"), one.assign(levels="trough")])
    assert "cannot be compared with two" in page(tdmjax.score(table, out=tmp_path))
