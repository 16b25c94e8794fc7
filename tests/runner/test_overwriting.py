"""Whatever a command is told to overwrite, its inputs and other programs' files stay."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import tdmjax

QUICK = {"model": "le2014", "methods": "population", "report": False}
JOINED = {"join": {"file": "sites.csv"}}


@pytest.fixture(autouse=True)
def inputs(example, tmp_path, monkeypatch):
    """A working folder with every kind of input."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(example.parent / "hospital", "hospital")
    cohort = pd.read_csv(shutil.copy(example, "cohort.csv"))
    os.link("cohort.csv", "link.csv")
    Path("parts").mkdir()
    cohort.to_parquet("parts/all.parquet")
    cohort[["ID"]].drop_duplicates().assign(SITE="a").to_csv("sites.csv", index=False)
    Path("mapping.toml").write_text('[[join]]\nfile = "sites.csv"')
    Path("study.toml").write_text('cohort = "cohort.csv"\nmodel = "le2014"')
    for name in ("model.toml", "model.csv"):
        Path(name).write_text(tdmjax.load_model("le2014").text)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(message, command, *arguments, **settings):
    before = contents()
    with pytest.raises(tdmjax.InputError, match=message):
        command(*arguments, **settings)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "source", "settings", "out"),
    [
        (tdmjax.check, "cohort.csv", {}, "hospital/../cohort.csv"),
        (tdmjax.check, "cohort.csv", {}, "link.csv"),
        (tdmjax.check, "hospital", {}, "hospital/doses.csv"),
        (tdmjax.check, "hospital", {}, "hospital/patients.csv"),
        (tdmjax.check, {"doses": "hospital/doses.csv"}, {}, "hospital/doses.csv"),
        (tdmjax.check, "parts", {}, "parts/all.parquet"),
        (tdmjax.check, "parts", {}, "parts/new.parquet"),
        (tdmjax.train, "hospital", {"model": "le2014"}, "hospital/mapping.toml"),
        (tdmjax.train, "cohort.csv", {"model": "model.toml"}, "model.toml"),
        (tdmjax.train, "study.toml", {}, "study.toml"),
        (tdmjax.train, "study.toml", {}, "cohort.csv"),
        (tdmjax.train, "study.toml", {"mapping": "mapping.toml"}, "mapping.toml"),
        (tdmjax.train, "study.toml", {"mapping": "mapping.toml"}, "sites.csv"),
        (tdmjax.train, "study.toml", {"mapping": JOINED}, "sites.csv"),
        (tdmjax.simulate, 5, {"model": "model.csv"}, "model.csv"),
        (tdmjax.study, "parts", QUICK, "parts"),
        (tdmjax.study, "parts", QUICK, "parts/results"),
    ],
)
def test_no_input_is_replaced_or_added_to(command, source, settings, out):
    assert_refused("the input", command, source, **settings, out=out, overwrite=True)


def test_any_other_place_may_be_written_again():
    for overwrite in (False, True):
        assert tdmjax.check("hospital", out="hospital/clean.csv", overwrite=overwrite).passed
        assert tdmjax.check("parts", out="parts.parquet", overwrite=overwrite).passed
        for source, out in [("hospital", "hospital/results"), ("parts", "le2014")]:
            assert len(tdmjax.study(source, **QUICK, out=out, overwrite=overwrite).forecasts)


def test_a_result_never_replaces_its_own_input():
    tdmjax.study("cohort.csv", **QUICK, out="out")
    replacing = {"out": "out", "overwrite": True}
    assert_refused("replace the input", tdmjax.score, "out/forecasts.parquet", **replacing)
    assert_refused("replace the input", tdmjax.score, "out", **replacing)
    joined = QUICK | {"mapping": {"join": {"file": "out/fits.parquet"}}}
    assert_refused("replace the input", tdmjax.study, "cohort.csv", **joined, **replacing)
    assert len(tdmjax.score("out", out="out/scored", report=False).metrics)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("manifest.json", json.dumps({"files": ["labs.csv", "manifest.json"]})),
        ("manifest.json", json.dumps({"format_version": 1, "files": ["labs.csv"]})),
        ("manifest.json", "[]"),
        ("manifest.json", ""),
        ("forecasts.parquet", "mine"),
        ("fits.parquet", "mine"),
        ("fits.parquet/mine.parquet", "mine"),
        (".unfinished/result/notes.txt", "mine"),
    ],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_another_programs_file_is_refused_until_it_is_moved(name, text, overwrite):
    (file := Path("out", name)).parent.mkdir(parents=True)
    file.write_text(text)
    Path("out/labs.csv").write_text("labs")
    settings = QUICK | {"out": "out", "overwrite": overwrite, "shard_rows": 1000, "levels": "all"}
    with pytest.raises(tdmjax.InputError, match="Move it, or choose another folder"):
        tdmjax.study("cohort.csv", **settings)
    assert file.rename("moved").read_text() == text
    assert len(tdmjax.study("cohort.csv", **settings).fits)
    assert Path("out/labs.csv").read_text() == "labs"


def test_a_file_beside_a_result_is_not_replaced_with_it():
    tdmjax.sweep("cohort.csv", **QUICK, out="out")
    Path("out/forecasts.parquet").write_text("mine")
    assert_refused("in the way", tdmjax.study, "cohort.csv", **QUICK, out="out", overwrite=True)


@pytest.mark.parametrize(
    ("out", "message", "mended"),
    [
        ("parts", "is a folder. Give a file's name", {"out": "new.csv"}),
        ("sites.csv", "already exists. Choose another name", {"out": "new.csv"}),
        ("sites.csv", "or add --overwrite", {"out": "sites.csv", "overwrite": True}),
        ("new.txt", "End the name in .parquet or .csv", {"out": "new.parquet"}),
        ("sites.csv/new.csv", "cannot be written.*Give another place", {"out": "new/new.csv"}),
    ],
)
def test_the_remedies_for_a_file_work(out, message, mended):
    assert_refused(message, tdmjax.simulate, 5, out=out)
    tdmjax.simulate(5, **mended)
    assert len(tdmjax.check(mended["out"]).cohort.courses) == 5


def test_a_file_is_no_result_folder():
    assert_refused("Give a folder", tdmjax.study, "cohort.csv", **QUICK, out="sites.csv")
    assert len(tdmjax.study("cohort.csv", **QUICK, out="sites").forecasts)


def test_a_mistyped_input_is_corrected():
    assert_refused("Check the path", tdmjax.study, "cohrt.csv", **QUICK, out="out")
    assert len(tdmjax.study("cohort.csv", **QUICK, out="out").forecasts)
