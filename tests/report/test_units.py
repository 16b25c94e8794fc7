"""Tables stay in hours and mg/L, and what a person reads is in the drug's own units."""

import html
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tdmjax
from tdmjax.cli import summaries
from tdmjax.display import Display
from tdmjax.evaluation.strata import lead_time_bands
from tdmjax.model.load import parse_model
from tdmjax.report.methods_text import methods_text
from tdmjax.report.page import write_report

MODEL = """
name = "drug"
{}
[parameters]
CL = 0.3
V = 5
[variances]
CL = 0.1
[error]
proportional_sd = 0.2
"""
ANTIBODY = MODEL.format("""
[units]
dose = "ug"
level = "ng/mL"
time = "day"
[monitoring]
margin = 1.5
interval = 56
""")
STREAM = """$PROBLEM two outputs
$INPUT ID TIME AMT DV DVID
$DATA data.csv IGNORE=@
$SUBROUTINES ADVAN6 TOL=6
$MODEL COMP=CENTRAL
$PK
K = THETA(1) * EXP(ETA(1))
$DES
DADT(1) = -K * A(1) * A(1) / (1 + A(1))
$ERROR
Y = A(1) / 5 * (1 + EPS(1))
IF (DVID.EQ.2) Y = A(1) + EPS(2)
$THETA 0.06
$OMEGA 0.1
$SIGMA 0.04 1
$ESTIMATION METHOD=1 INTERACTION
"""
QUICK = {"methods": "population", "levels": "all", "bootstrap": 20}


def cohort(patients=12):
    """350 every 56 days, and a trough before each dose after the first."""
    rng, rows = np.random.default_rng(0), []
    for id in range(1, patients + 1):
        for day in range(0, 225, 56):
            rows += [(id, day, 0, round(rng.lognormal(1, 0.5), 2))] if day else []
            rows.append((id, day, 350, np.nan))
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])


IN_DAYS = cohort().rename(columns={"TIME": "TIME [day]", "AMT": "AMT [ug]", "DV": "DV [ng/mL]"})


def page(result):
    """The text of the report and of its figures."""
    files = [result.path / "report.html", *(result.path / "figures").iterdir()]
    return html.unescape(re.sub(r"base64,[^\"]*", "", "".join(x.read_text("utf-8") for x in files)))


@pytest.fixture(scope="module")
def antibody(tmp_path_factory):
    out = tmp_path_factory.mktemp("antibody")
    return tdmjax.study(IN_DAYS, parse_model(ANTIBODY), by="lead_time", out=out, **QUICK)


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    folder, first = tmp_path_factory.mktemp("stream"), cohort().assign(DVID=1)
    second = first[first["AMT"] == 0].assign(DVID=2, DV=12)
    rows = pd.concat([second, first]).sort_values(["ID", "TIME"], kind="stable")
    rows.fillna(0).to_csv(folder / "data.csv", index=False)
    (folder / "run1.mod").write_text(STREAM)
    return folder / "run1.mod"


@pytest.mark.parametrize(
    ("tables", "margin", "days"),
    [
        ("", 2.5, [1, 2, 3, 5]),
        ("[monitoring]\nmargin = 0.5\ninterval = 24", 0.5, [1, 2, 3, 5]),
        ('[units]\nlevel = "ng/mL"', 0, [1, 2, 3, 5]),
        ("[monitoring]\ninterval = 1344", 2.5, [21, 42, 84, 140]),
        ('[units]\ntime = "day"\n[monitoring]\ninterval = 1', 0, [1, 2, 3, 5]),
        ('[units]\ntime = "day"', 0, [10, 21, 42, 70]),
    ],
)
def test_the_default_margin_and_bands_follow_the_model(tables, margin, days):
    display = Display.of(parse_model(MODEL.format(tables)))
    assert display.margin == margin
    assert [cut / 24 for cut in lead_time_bands(display).cuts] == days


def test_an_interval_is_told_in_its_largest_whole_unit():
    told = [Display(time="days").every(hours) for hours in (12, 24, 72, 168, 1344)]
    assert told == ["every 12 h", "every day", "every 3 days", "every week", "every 8 weeks"]
    assert Display().every(168) == "every 168 h"


def test_the_report_is_in_the_drugs_units_and_the_tables_are_not(antibody):
    text, errors = page(antibody), antibody.forecasts.eval("forecast - observed")
    assert antibody.forecasts["observed"].max() < 0.02
    assert set(antibody.lead_time["band"]) == {"1008 to <2016"}
    assert "mg/L" not in text
    assert f">{1000 * np.sqrt((errors**2).mean()):.3g}<" in text
    for words in ("within 1.5 ng/mL or 20%", "every 8 weeks", "lead_time 42 to <84 (days)"):
        assert words in text
    dose = antibody.characteristics.set_index("characteristic")["median"]
    assert dose["Dose at the first occasion (ug)"] == pytest.approx(350)


def test_figures_draw_the_numbers_that_their_labels_promise(antibody):
    (vpc,), (lead, _) = tdmjax.figures.vpc(antibody).axes, tdmjax.figures.lead_time(antibody).axes
    time, median = vpc.lines[2].get_xydata()[0]
    assert (time, median) == pytest.approx((56, cohort()["DV"].median()), rel=0.05)
    assert lead.lines[1].get_xdata() == pytest.approx([56])
    doses, levels = tdmjax.figures.occasions(antibody).axes
    assert (doses.get_ylabel(), levels.get_ylabel()) == ("Dose (ug)", "Level (ng/mL)")
    assert doses.get_ylim()[1] > 350 and levels.get_ylim()[1] > 3


@pytest.mark.parametrize("typed", [None, 0.7])
def test_scoring_a_folder_takes_the_margin_in_its_unit(antibody, typed):
    scored = tdmjax.score(antibody.path, accuracy_absolute=typed, report=False, bootstrap=0)
    rows, margin = antibody.forecasts, typed or 1.5
    error = (rows["forecast"] - rows["observed"]).abs()
    accurate = (error < margin / 1000) | (error < 0.2 * rows["observed"])
    assert scored.manifest["settings"]["accuracy_absolute"] == margin
    assert scored.metrics["accuracy"].item() == pytest.approx(100 * accurate.mean())
    assert list(scored.lead_time["band"]) == list(antibody.lead_time["band"])
    assert typed or antibody.metrics["accuracy"].item() == scored.metrics["accuracy"].item()


def test_a_slope_on_lead_time_is_shown_per_week(antibody, forecasts, tmp_path):
    table = forecasts({"conventional": 0.3}, lead_time=np.arange(180.0) * 10)
    scored = tdmjax.score(table, bootstrap=0)
    scored.manifest["display"] = antibody.manifest["display"]
    write_report(scored, tmp_path)
    text = page(SimpleNamespace(path=tmp_path))
    daily = scored.regression.query("term == 'lead_time'").iloc[0]
    assert daily["unit"] == "day"
    assert re.search(rf"lead time, per week</td><td[^>]*>.?{abs(7 * daily['estimate']):.2f} ", text)


def test_a_result_that_records_no_units_reads_in_milligrams_per_litre(antibody, tmp_path):
    shutil.copytree(antibody.path, old := tmp_path / "old")
    manifest = {k: x for k, x in antibody.manifest.items() if k not in ("display", "conventions")}
    (old / "manifest.json").write_text(json.dumps(manifest))
    result = tdmjax.load_result(old)
    assert tdmjax.figures.agreement(result).axes[0].get_xlabel() == "Observed (mg/L)"
    assert "earlier value held." in methods_text(result)[0]


def test_a_plot_is_in_the_drugs_units():
    figure = tdmjax.plot_patient(IN_DAYS, parse_model(ANTIBODY), 1, methods="population")
    _, levels, clearance = figure.axes
    assert [axes.get_ylabel() for axes in figure.axes] == ["ug", "ng/mL", "L/day"]
    assert clearance.get_xlabel() == "Time from the first record (days)"
    assert clearance.lines[0].get_ydata() == pytest.approx(0.3)
    assert levels.lines[0].get_ydata().max() == pytest.approx(350 / 5, rel=0.05)


def test_a_regimen_is_printed_in_the_drugs_units(antibody):
    display = Display.recorded_in(antibody.manifest)
    row = {"dose": 0.35, "infusion_hours": 2.0, "interval": 1344.0}
    assert summaries._candidate(row, display) == "350 ug over 2 h every 8 weeks"
    row = {"trough": 5.3e-4, "trough_lower": 2.1e-4, "trough_upper": 1.25e-3}
    assert summaries._exposure(row, "trough", display.levels) == "0.53 (0.21, 1.25)"


def test_the_report_of_a_stream_claims_no_unit_and_says_what_was_done(stream, tmp_path):
    text = page(tdmjax.study(stream, out=tmp_path, **QUICK))
    assert not re.search(r"mg/|\(h\)|\(days\)", text)
    for words in ("no absolute margin", "later value held", "those with DVID=1 were forecast"):
        assert words in text


def test_a_model_with_no_clearance_is_plotted_without_that_panel(stream):
    _, levels = tdmjax.plot_patient(stream, id=1, methods="population").axes
    assert (levels.get_xlabel(), levels.get_ylabel()) == ("Time from the first record", "")


def test_a_plot_passes_over_an_occasion_that_has_only_another_output(stream, tmp_path):
    rows = pd.read_csv(stream.with_name("data.csv")).query("ID == 1")
    rows.query("TIME < 224 or DVID == 2").to_csv(data := tmp_path / "data.csv", index=False)
    _, levels = tdmjax.plot_patient(data, stream, 1, methods="population").axes
    assert levels.lines[1].get_xdata().max() == pytest.approx(168)
    assert levels.lines[0].get_ydata().max() < 100  # the other output is five times this one


def test_the_summary_of_a_streams_fit_has_the_total_objective(stream, capsys):
    result = tdmjax.fit(stream)
    summaries.fit(result)
    assert f"constant: {result.parameters['ofv'].sum():.3f}" in capsys.readouterr().out
    result.parameters.loc[0, "status"] = "not-converged"
    summaries.fit(result.holding({"parameters": result.parameters}))
    assert "ofv" not in capsys.readouterr().out


def test_a_stream_is_shown_as_its_model_file(stream):
    shown = tdmjax.models(stream).set_index(["section", "key"])["value"]
    assert shown["model", "conventions"] == "nonmem"
    assert len(shown["equations"]) == 1
