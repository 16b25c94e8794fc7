"""`conventional-all`: when it runs, what it fits, and what is measured against it."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tdmjax.methods.build import build_methods
from tdmjax.report.answer import answer
from tdmjax.settings.commands import StudySettings


def mean_level(model, case):
    return (case.levels.value * case.levels.used).sum() / case.levels.used.sum()


ON_ALL = tdmjax.method(mean_level, name="mean of all", all_levels=True)


@pytest.mark.parametrize(
    ("methods", "history", "runs"),
    [
        ("all", "last", True),
        ("conventional,kalman", "last", True),
        ("conventional,weighted-flattened", "last", True),
        (["conventional", ON_ALL], "last", True),
        ("conventional-all", "last", True),
        ("conventional-all", "all", True),
        ("all", "all", False),
        ("flattened,kalman", "last", False),
        (["conventional", "flattened", "posterior", mean_level], "last", False),
    ],
)
def test_it_runs_if_named_or_beside_conventional_and_a_method_on_all_levels(methods, history, runs):
    settings = StudySettings.of(model="le2014", methods=methods, history=history)
    chosen = build_methods(tdmjax.load_model("le2014"), settings)[0]
    names = [label.method for method in chosen for label in method.labels]
    assert names.count("conventional-all") == runs


@pytest.fixture(scope="module")
def settings():
    methods = ["population", "conventional", ON_ALL, mean_level]
    return {"model": "le2014", "methods": methods, "levels": "all,trough", "bootstrap": 50}


@pytest.fixture(scope="module")
def studied(example, settings):
    return tdmjax.study(example, **settings)


def test_it_is_conventional_with_the_whole_history(example, studied):
    whole = tdmjax.study(example, "le2014", methods="conventional", levels="all", history="all")
    own = studied.forecasts.query("method == 'conventional-all' and levels == 'all'")
    columns = ["flat_coef", "n_levels", "forecast"]
    assert_allclose(own[columns], whole.forecasts[columns], rtol=1e-6)


def test_own_methods_get_the_map_that_saw_their_levels(studied):
    references = studied.comparisons.groupby("method")["reference"].unique().map(list)
    assert references["mean of all"] == ["conventional-all"]
    assert references["mean_level"] == ["conventional"]


def test_scoring_the_forecasts_gives_the_tables_of_the_study(studied):
    scored = tdmjax.score(studied.forecasts, bootstrap=50)
    for name in ("metrics", "comparisons", "schemes", "ranking", "lead_time", "regression"):
        pd.testing.assert_frame_equal(scored.read(name), studied.read(name), atol=1e-8)


def test_a_sweep_pairs_every_method_as_the_study_does(example, settings, studied):
    swept = tdmjax.sweep(example, **settings)
    pd.testing.assert_frame_equal(swept.comparisons, studied.comparisons, atol=1e-8)


def test_a_leader_on_all_levels_without_a_map_is_said_to_have_seen_more(example):
    def poor(model, case):
        return 1000.0

    def headline(*more):
        methods = [ON_ALL, poor, *more]
        return answer(tdmjax.study(example, "le2014", methods=methods, levels="all")).headline

    assert "saw more levels" in headline()
    assert "saw more levels" not in headline("conventional-all")


def test_what_a_sweep_passes_over_for_its_gaps_is_ranked_by_a_study(example, tmp_path):
    cohort = pd.read_csv(example).assign(SIZE=lambda rows: rows["WT"].where(rows["ID"] % 2 == 0))
    text = tdmjax.load_model("le2014").text.replace('"le2014"', '"ours"')
    (ours := tmp_path / "ours.toml").write_text(text.replace("WT", "SIZE"), "utf-8")
    settings = {"model": ["le2014", ours], "methods": "flattened", "levels": "all", "report": False}
    advice = answer(tdmjax.sweep(cohort, **settings)).paragraphs[-1]
    assert "flattened with ours. A study ranks all of them" in advice
    ranking = tdmjax.study(cohort, **settings).ranking
    assert set(ranking["model"]) == {"le2014", "ours"}
    assert ranking["n"].nunique() == 1
