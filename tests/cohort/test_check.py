"""Problems, flags, inclusion, the flow, and writing a cohort back out."""

import csv
import json
import subprocess
import sys

import pandas as pd
import pytest

import tdmjax
from tdmjax.cohort.cohort import write_cohort
from tdmjax.commands.check import check_cohort
from tdmjax.runner.folder import Inputs
from tdmjax.settings.groups import ReadOptions
from tdmjax.tables.writing import write_csv

COHORT = """ID,PATIENT,TIME,AMT,DV,AGE,HD,SEX
a1,ann,0,500,,5,0,F
a1,ann,2,,20,5,0,F
a1,ann,7,,9,5,0,F
a1,ann,30,,1,5,0,F
a2,ann,0,500,,6,0,F
a2,ann,2,,20,6,1,F
b1,bob,0,500,,0.1,0,M
c1,cyd,0,500,,9,0,M
c1,cyd,2,,20,9,0,M
d1,dan,0,-1,,9,0,M
d2,dan,0,500,,9,0,M
"""
CRITERIA = ("AGE >= 0.25", "hd==0", "FIRST_LEVELS>=2")


def test_the_flow_counts_each_step(read):
    cohort, account = read(COHORT, skip_invalid=True, include=CRITERIA)
    assert account.flow().to_numpy().tolist() == [
        ["read", 11, 6, 4],
        ["patient has an invalid row", 2, 2, 1],
        ["fails AGE>=0.25", 1, 1, 1],
        ["fails HD==0", 2, 1, 0],
        ["fails FIRST_LEVELS>=2", 2, 1, 1],
        ["used", 4, 1, 1],
    ]
    assert cohort.courses["id"].tolist() == ["a1"]
    assert account.set_aside == {"dan"}
    assert not any(name in json.dumps(account.summary()) for name in ("dan", "d1", "ann"))


def test_text_can_be_a_criterion(read):
    assert read(COHORT, skip_invalid=True, include=["SEX!=f"])[0].courses["id"].tolist() == [
        "b1",
        "c1",
    ]


@pytest.mark.parametrize(
    ("criterion", "words"),
    [
        ("AGE", "cannot be read"),
        ("WT>3", "has no WT"),
        ("AGE>3 and HD==0", "is not a number"),
        ("SEX>F", "is text"),
        ("AGE>99", "No course of cohort.csv is left"),
    ],
)
def test_an_unusable_criterion_is_refused(refusal, criterion, words):
    assert words in refusal(COHORT, skip_invalid=True, include=[criterion])


def test_check_lists_problems_and_says_what_a_study_would_use(tmp_path):
    (tmp_path / "c.csv").write_text(COHORT)
    result = check_cohort(tmp_path / "c.csv")
    assert result.problems.to_numpy().tolist() == [
        ["c.csv", 11, "d1", "error", "AMT: -1 is negative", "Give the dose in mg."]
    ]
    expected = {"doses": 4, "levels": 5, "occasions": 4, "cases": 1, "levels_to_forecast": 1}
    assert result.usable == expected
    assert not result.passed
    assert check_cohort(tmp_path / "c.csv", ReadOptions(skip_invalid=True)).passed


@pytest.mark.parametrize(
    ("rows", "line", "words"),
    [
        (["1,0,,5,,,", "1,1,1000,,,,"], 2, "before any dose"),
        (["1,0,1000,,1,,", "1,5,,18.8,,,", "1,9,,27,,,"], 4, "rises with no dose"),
        (["1,0,1000,,60,,"], 2, "30 hours or more"),
        (["1,0,1000,,0.0167,,"], 2, "about a minute"),
        (["1,0,1000,,1,,", "1,0,1000,,1,,"], 3, "second dose"),
        (["1,0,1000,,1,,", "1,5,,9,,,", "1,5,,9,,,"], 4, "second level"),
        (["1,0,1000,,1,3,12", "1,24,500,,1,,"], 2, "ADDL runs past"),
        (["1,0,1,,1,,", "1,5,,900,,,"], 3, "too high for the dose"),
        (["1,0,1000,,1,,", "1,5,,0,,,"], 3, "level of 0"),
        (["1,0,1000,,1,,", "2,0,1000,,1,,", "1,5,,9,,,"], 4, "comes back"),
    ],
)
def test_a_doubtful_record_is_flagged_and_kept(read, rows, line, words):
    cohort, account = read("\n".join(["ID,TIME,AMT,DV,DUR,ADDL,II", *rows]))
    (finding,) = account.findings.listed
    assert (finding.row, finding.severity) == (line, "warning")
    assert words in finding.message
    assert len(cohort.events) == len(rows)


def test_a_rise_after_an_implied_dose_is_not_flagged(read):
    text = "ID,TIME,AMT,DV,ADDL,II\n1,0,1000,,1,12\n1,1,,20,,\n1,23,,30,,\n"
    assert not read(text)[1].findings.flags


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_written_cohort_reads_back_the_same(read, assert_same, tmp_path, suffix):
    given = pd.DataFrame(
        {
            "ID": ["=1+1", "=1+1", "=1+1", "#7", "#7", "'-x", "NA"],
            "PATIENT": ["@p", "@p", "@p", "@p", "@p", "007", "NA"],
            "TIME": [5, 9.1, 0, 0, 1 / 3, 0, 0],
            "EVID": [1, 0, 4, 1, 0, 1, 2],
            "AMT": [100, 0, 50, 100, 0, 10, 0],
            "RATE": [50, 0, 0, 0, 0, 0, 0],
            "DUR": [0, 0, 2, 0, 0, 0, 0],
            "SS": [0, 0, 1, 0, 0, 0, 0],
            "II": [0, 0, 12, 0, 0, 0, 0],
            "DV": [None, "<4", None, None, 7.25, None, None],
            "OCC": [None, 3, None, None, None, None, None],
            "AGE": [3, None, 3, 0.5, 0.5, 40, None],
            "SEX": ["F", "F", "F", "F", "F", "male", None],
            "NOTE": ["a;=b", 'say "x", twice', None, "+1 day", "x", "x", "x"],
        }
    )
    cohort, _ = read(given)
    write_cohort(cohort, tmp_path / f"out{suffix}")
    assert_same(read(tmp_path / f"out{suffix}")[0], cohort)


def test_text_in_a_csv_cannot_become_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t=1", "a;=1", "plain"]
    frame = pd.DataFrame({"=name": texts, "kind": pd.Categorical(texts), "number": -1.5})
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    guarded = ["'=1+1", "'+1", "'-x", "'@SUM(A1)", "' =1", "\t'=1", "a;'=1", "plain"]
    assert header[0] == "'=name"
    assert rows == [[text, text, "-1.5"] for text in guarded]


def test_hashes_name_files_and_follow_content(tmp_path):
    (tmp_path / "c.csv").write_text("abc")
    abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert Inputs(tmp_path / "c.csv").hashes() == {"c.csv": abc}
    frame = pd.DataFrame({"ID": ["a", 1], "DV": [1.0, 2.0]})
    assert Inputs(frame).hashes() == Inputs(frame.copy()).hashes()
    assert Inputs(frame).hashes() != Inputs(frame.assign(DV=[2.0, 1.0])).hashes()


def test_checking_loads_no_jax():
    code = "import sys, tdmjax.commands.check; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_write_that_is_interrupted_leaves_no_cohort(read, tmp_path, monkeypatch):
    def cut_short(_, path, **__):
        path.write_text("ID,TIME,AMT,DV\n1,0,100,.\n")
        raise KeyboardInterrupt

    cohort, _ = read("ID,TIME,AMT,DV\n1,0,100,\n1,2,,5\n")
    monkeypatch.setattr(pd.DataFrame, "to_csv", cut_short)
    with pytest.raises(KeyboardInterrupt):
        write_cohort(cohort, tmp_path / "clean.csv")
    assert not (tmp_path / "clean.csv").exists()


def test_the_summary_tells_the_form_of_the_input_but_not_the_files_name(read):
    summary = read("ID,TIME,AMT,DV\n1,25/03/2024 8:00,100,\n")[1].summary()
    assert "The dates fit only the order dmy." in summary["notes"]
    assert "cohort.csv" not in json.dumps(summary)
    assert summary["form"] == "event table"
    doses = pd.DataFrame({"id": [1], "time": [0], "amount": [100]})
    levels = pd.DataFrame({"id": [1], "time": [2], "value": [5]})
    assert read({"doses": doses, "levels": levels})[1].summary()["form"] == "hospital tables"


@pytest.mark.parametrize("include", ["AGE>=1, WT<50", ["AGE>=1,WT<50"], ["AGE>=1", "WT<50"]])
def test_criteria_may_be_listed_or_joined_by_commas(read, include):
    table = "ID,TIME,AMT,DV,AGE,WT\na,0,100,,0.5,7\nb,0,100,,5,20\nc,0,100,,30,70\n"
    assert read(table, include=include)[0].courses["id"].tolist() == ["b"]


@pytest.mark.parametrize("weightless", [[], [1, 2, 3, 4, 5, 6, 7, 8], range(100)])
def test_a_check_against_a_model_does_not_depend_on_the_shards(example, monkeypatch, weightless):
    cohort = pd.read_csv(example)
    cohort.loc[cohort["ID"].isin(weightless), "WT"] = None
    whole = tdmjax.check(cohort, "le2014")
    monkeypatch.setattr("tdmjax.cohort.read.ROWS_PER_SHARD", 100)
    parted = tdmjax.check(cohort, "le2014")
    assert (parted.passed, parted.usable) == (len(weightless) < 100, whole.usable)
    pd.testing.assert_frame_equal(parted.problems, whole.problems)
    pd.testing.assert_frame_equal(parted.models, whole.models)
