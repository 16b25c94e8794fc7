import itertools

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import tdmjax
from tdmjax import InputError, figures
from tdmjax.report.canvas import VERMILION, render


def drawn_text(figure, monkeypatch):
    """The box of each text that is really drawn."""
    boxes, draw = [], Text.draw

    def noting(text, renderer):
        if text.get_visible() and text.get_text():
            boxes.append((text.get_text(), text.get_window_extent(renderer)))
        draw(text, renderer)

    monkeypatch.setattr(Text, "draw", noting)
    FigureCanvasAgg(figure).draw()
    return boxes


def assert_legible(figure, monkeypatch):
    boxes, page = drawn_text(figure, monkeypatch), figure.bbox.padded(1)
    assert len(boxes) > 4
    assert [text for text, box in boxes if page.count_contains(box.corners()) < 4] == []
    pairs = itertools.combinations(boxes, 2)
    assert [(a, b) for (a, one), (b, other) in pairs if one.padded(-0.5).overlaps(other)] == []


@pytest.mark.parametrize("name", sorted(set(figures.__all__) - {"variance_curve"}))
def test_no_text_overlaps_or_leaves_the_figure(studied, name, monkeypatch):
    assert_legible(getattr(figures, name)(studied), monkeypatch)


@pytest.mark.parametrize("name", ["forest", "ranking", "agreement", "lead_time", "differences"])
def test_ten_models_with_long_names_stay_legible(forecasts, name, monkeypatch):
    methods = {"conventional": 0.3} | {
        f"a method with a very long name, number {i}": 0.2 for i in range(8)
    }
    table = forecasts(methods, lead_time=lambda rows: 3.0 * rows["id"])
    table = table.loc[table.index.repeat(10)].assign(
        model=[f"a population model of many words, {i}" for i in range(10)] * len(table)
    )
    assert_legible(getattr(figures, name)(tdmjax.score(table, bootstrap=20)), monkeypatch)


def test_the_forest_shows_the_metrics(studied):
    rbias, rrmse = figures.forest(studied, levels="peak").axes
    expected = studied.metrics.query("levels == 'peak'")
    assert np.concatenate([line.get_xdata() for line in rrmse.lines]).tolist() == [
        *expected["rrmse"]
    ]
    intervals = np.array(rbias.collections[1].get_segments())[:, :, 0]
    assert intervals.tolist() == expected[["rbias_low", "rbias_high"]].to_numpy().tolist()


def test_a_reopened_result_gives_the_saved_figure_and_changes_no_setting(studied):
    before = dict(mpl.rcParams.copy().find_all("svg|font|pdf"))
    figure = figures.vpc(tdmjax.load_result(studied.path))
    assert render(figure, "svg") == (studied.path / "figures" / "vpc.svg").read_bytes()
    assert dict(mpl.rcParams.find_all("svg|font|pdf")) == before
    assert figure.canvas.manager is None


def test_a_figure_that_cannot_be_drawn_says_why(studied, forecasts):
    with pytest.raises(InputError, match="no table vpc"):
        figures.vpc(tdmjax.score(forecasts({"x": 0.2})))
    with pytest.raises(InputError, match=r"Choose from .*le2014"):
        figures.forest(studied, model="le2015")


def test_a_notebook_can_show_a_result_and_its_figures(studied):
    assert "rrmse_high" in studied._repr_html_()
    assert "<svg" in figures.etas(studied)._repr_svg_()


@pytest.mark.parametrize("name", ["forest", "differences"])
def test_an_estimate_from_three_patients_is_not_drawn(forecasts, name):
    table = forecasts({"conventional": 0.3, "mine": 0.2, "rare": 2.0})
    table.loc[table.index[table["method"] == "rare"][9:], "forecast"] = np.nan
    figure = getattr(figures, name)(tdmjax.score(table, bootstrap=0))
    assert {text.get_text() for text in figure.axes[0].texts} - {"conventional"} == {"mine"}


def test_a_cohort_of_three_patients_is_still_drawn(forecasts):
    result = tdmjax.score(forecasts({"conventional": 0.3, "mine": 0.2}).query("id < 3"))
    assert len(figures.forest(result).axes[0].texts) == 2


def test_lead_times_of_months_do_not_shuffle_those_of_days(forecasts):
    hours = np.tile([12.0, 36.0, 2400.0], 360)
    table = forecasts(dict.fromkeys("abcdef", 0.3), lead_time=hours)
    table.loc[table["id"] < 2, "lead_time"] = 60.0  # a band of two patients
    axes = figures.lead_time(tdmjax.score(table, bootstrap=20)).axes[1]
    days = np.array([line.get_xdata() for line in axes.lines[1::2]])
    assert axes.get_xscale() == "log"
    assert days == pytest.approx(np.tile([0.5, 1.5, 100], (6, 1)), rel=0.15)


def test_levels_of_micrograms_leave_room_for_their_labels(forecasts, monkeypatch):
    table = forecasts({"conventional": 0.3, "mine": 0.2})
    table[["observed", "forecast"]] /= 50_000
    figure = figures.agreement(tdmjax.score(table, bootstrap=0))
    assert_legible(figure, monkeypatch)
    assert not figure.axes[1].get_yticklabels()


def test_differences_are_from_the_map_that_saw_the_same_levels(studied):
    rrmse = studied.metrics.query("levels == 'all'").set_index("method")["rrmse"]
    rbias_axes, rrmse_axes = figures.differences(studied).axes
    assert rbias_axes.texts[-1].get_text() == "kalman *"
    (drawn,) = (line.get_xdata() for line in rrmse_axes.lines if line.get_mfc() == VERMILION)
    assert drawn == pytest.approx([rrmse["kalman"] - rrmse["conventional-all"]])


@pytest.mark.parametrize(
    ("command", "name"),
    [("study", name) for name in ("forest", "differences", "ranking", "lead_time", "calibration")]
    + [("sweep", name) for name in ("coefficient_curve", "differences")],
)
def test_a_result_of_format_1_is_drawn(reference, command, name, monkeypatch):
    result = tdmjax.load_result(reference.parent / "released" / "2d23830" / command)
    assert_legible(getattr(figures, name)(result), monkeypatch)
