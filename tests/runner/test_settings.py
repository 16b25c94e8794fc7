"""Settings in any letter case, and the remedies that their refusals offer."""

from typing import Literal, get_args, get_origin

import jax
import numpy as np
import pandas as pd
import pytest

import tdmjax
from tdmjax import InputError
from tdmjax.settings import commands as kinds
from tdmjax.settings.base import read_study_file
from tdmjax.settings.commands import PlotSettings, StudySettings, settings_for

KINDS = [
    *(kinds.CheckSettings, kinds.FitSettings, kinds.TrainSettings, StudySettings),
    *(kinds.SweepSettings, kinds.RegimenSettings, kinds.ScoreSettings),
    *(PlotSettings, kinds.SimulateSettings),
]


@pytest.mark.parametrize("kind", KINDS)
def test_every_word_of_every_command_is_known_in_capitals(kind):
    required = {
        name: "le2014" for name, option in kind.options().items() if option.field.is_required()
    }
    words = [
        (name, word)
        for name, option in kind.options().items()
        for part in (option.field.annotation, *get_args(option.field.annotation))
        if get_origin(part) is Literal
        for word in get_args(part)
    ]
    assert words
    for name, word in words:
        for spelling in (word.upper(), word.title().replace("-", "_")):
            read = kind.of(**required | {name: spelling}).keywords()[name]
            assert read in (word, (word,))


def test_a_study_file_may_be_in_capitals(tmp_path):
    (path := tmp_path / "study.TOML").write_text(
        'Cohort = "Cohort.csv"\nMODEL = "LE2014"\nHISTORY = "ALL"\nby = "age"\n'
        'methods = ["Conventional_All", "KALMAN", "kalman"]\nlevels = "ALL,Trough"\n'
    )
    cohort, settings = settings_for(StudySettings, path, {})
    assert cohort == tmp_path / "Cohort.csv"
    assert (settings.cases.history, settings.levels) == ("all", ("all", "trough"))
    assert settings.methods == ("conventional-all", "kalman")
    assert list(settings.scoring.cut_points) == ["AGE"]


@pytest.mark.parametrize(
    ("refused", "message", "mended"),
    [
        ({"flat_coefs": "1:10"}, "such as 0.001:10:64", {"flat_coefs": "0.001:10:64"}),
        ({"flat_coefs": "1:0.1:5"}, "0 < LOW < HIGH", {"flat_coefs": "0.1:1:5"}),
        ({"methods": "map"}, "choose from .* conventional-all", {"methods": "conventional-all"}),
        ({"histroy": "all"}, "Did you mean history", {"history": "all"}),
        ({"zzz": 1}, "Remove it", {}),
        ({"history": "some"}, "'last' or 'all', not some", {"history": "last"}),
        ({"peak_window": "2,0.5"}, "such as 0.5,2", {"peak_window": "0.5,2"}),
        ({"by": "AGE:young"}, "Write it as AGE:1,2,12", {"by": "AGE:1,2,12"}),
        ({"by": "AGE,age:3"}, "Name each column once", {"by": "age:3"}),
    ],
)
def test_the_remedy_for_a_refused_setting_works(refused, message, mended):
    with pytest.raises(InputError, match=message):
        StudySettings.of(model="le2014", **refused)
    assert StudySettings.of(model="le2014", **mended).keywords().keys() >= {"model", *mended}


def test_a_study_file_that_names_no_cohort_works_once_it_does(tmp_path):
    (path := tmp_path / "study.toml").write_text("")
    with pytest.raises(InputError, match=r'Add a line such as cohort = "cohort\.csv"'):
        read_study_file(path)
    path.write_text('cohort = "cohort.csv"')
    assert read_study_file(path) == (tmp_path / "cohort.csv", {})


def kalman(model, case):
    return 10.0


def each_target(model, case):
    return 10 + 0 * case.targets.time


COHORT = pd.DataFrame(
    [
        (patient, time, amount, level, "a", 20, 5, 0.4)
        for patient in range(2)
        for time, amount, level in [(0, 300, np.nan), (5, 0, 12), (20, 0, 2)]
    ],
    columns=["ID", "TIME", "AMT", "DV", "WARD", "WT", "AGE", "SCR"],
)
BOTH = {"average_models": True, "model": "le2014,le2013", "methods": "conventional"}


@pytest.mark.parametrize(
    ("refused", "message", "remedy"),
    [
        ({"levels": "peak"}, "Add --levels all", {"levels": "peak,all"}),
        ({"occasion_hours": 48}, "Lower --occasion-hours", {"occasion_hours": 0}),
        ({"by": "SITE"}, "Choose from .*WARD", {"by": "ward"}),
        ({"by": "WARD:1"}, "without cut points", {"by": "WARD"}),
        ({"by": f"WT:{str(list(range(200)))[1:-1]}"}, "Use fewer groups", {"by": "WT:10"}),
        ({"average_models": True}, "two models or more, and the method conventional", BOTH),
        ({"model": "le2014,le2014.toml"}, "Change `name`", {"model": "le2014,renamed.toml"}),
        ({"methods": lambda model, case: [1, 2, 3]}, "Return a forecast", {"methods": each_target}),
        ({"methods": kalman}, "name=", {"methods": tdmjax.method(kalman, name="mine")}),
    ],
)
def test_the_remedy_for_a_refused_study_works(refused, message, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = tdmjax.load_model("le2014").text
    (tmp_path / "le2014.toml").write_text(text, "utf-8")
    (tmp_path / "renamed.toml").write_text(text.replace('"le2014"', '"ours"'), "utf-8")
    settings = {"model": "le2014", "methods": "population", "levels": "all", "report": False}
    with pytest.raises(InputError, match=message):
        tdmjax.study(COHORT, **settings | refused)
    assert (tdmjax.study(COHORT, **settings | refused | remedy).metrics["n"] == 2).all()


def test_strata_that_a_sweep_refuses_come_from_a_study():
    with pytest.raises(InputError, match="Use study"):
        tdmjax.sweep(COHORT, "le2014", methods="population", by="WARD")
    assert len(tdmjax.study(COHORT, "le2014", methods="population", by="WARD").strata)


@pytest.mark.parametrize(
    ("settings", "words", "remedy"),
    [
        (
            {"methods": "weighted-flattened"},
            "add the method flattened",
            {"methods": "weighted-flattened,flattened"},
        ),
        (
            {"methods": "kalman", "kalman_marker": "CRP"},
            "Name another with --kalman-marker",
            {"kalman_marker": "SCR"},
        ),
    ],
)
def test_a_notice_ends_when_its_advice_is_taken(settings, words, remedy):
    def notices(settings):
        result = tdmjax.study(
            COHORT.assign(CRP=0), "le2014", levels="all", report=False, **settings
        )
        return " ".join(result.manifest["notices"])

    assert words in notices(settings)
    assert words not in notices(settings | remedy)


def test_without_a_gpu_the_cpu_serves(monkeypatch):
    def only_cpu(backend=None):
        if backend == "gpu":
            raise RuntimeError("Unknown backend")
        return jax.devices("cpu")

    monkeypatch.setattr(jax, "local_devices", only_cpu)
    settings = {"methods": "population", "levels": "all", "report": False}
    with pytest.raises(InputError, match="use --device cpu"):
        tdmjax.study(COHORT, "le2014", **settings, device="gpu")
    assert tdmjax.study(COHORT, "le2014", **settings, device="cpu").metrics["n"].item() == 2
