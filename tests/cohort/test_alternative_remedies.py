"""A message that offers several remedies is right in each. In the tables, `|` ends a line.

These are the alternatives that the other tests of remedies do not take.
"""

# ruff: noqa: E501

import io

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tdmjax.errors import InputError

STEADY, LISTED = {"interval_means_steady_state": True}, {"interval_means_steady_state": False}
DOSES, LEVELS = "id,time,dose,duration|1,0,500,1", "id,time,result|1,9,5"
HEAD = "ID,TIME,AMT,DV"

# fmt: off
# The source, words of its message, the remedy, and a column with its values once it is followed.
# A remedy is a replacement in the text, keys of the mapping, or a list of both.
ALTERNATIVES = [
    (f"{HEAD},II,X|1,0,5,,6,1|1,9,,2,,0", "true if such a dose", STEADY, "ss", [1, 0]),
    (f"{HEAD},II,X|1,0,5,,6,1|1,9,,2,,0", "false if every dose", LISTED, "ss", [0, 0]),
    *((f"{HEAD},II,X|1,0,5,,6,1|1,2,,2,,0", "not listed in 1 of", *x) for x in [
        ((",X", ",ADDL"), "addl", [1, 0]), ((",X", ",SS"), "ss", [1, 0]), (STEADY, "ss", [1, 0]), (LISTED, "ss", [0, 0])]),
    *((f"{HEAD},II,X|1,0,5,,6,0|1,6,5,,6,0|2,0,5,,6,1|2,2,,2,,0", "taken as a single one", *x) for x in [
        ((",X", ",ADDL"), "addl", [0, 0, 1, 0]), ((",X", ",SS"), "ss", [0, 0, 1, 0]), (STEADY, "ss", [1, 1, 1, 0]), (LISTED, "ss", [0] * 4)]),
    (f"{HEAD},FREQUENCY|1,0,5,,every shift|1,7,,8,", "Write it as q12h or", [("every shift", "q12h"), STEADY], "ii", [12, 0]),
    (f"{HEAD},EVID|1,5,5,,1|1,9,,1,0|1,0,,,2|1,1,7,,1", "EVID 3 or 4", (",,,2", ",,,3"), "time", [5, 9, 0, 1]),
    (f"{HEAD},CENS,LIMIT|1,0,5,,,|1,1,,4,1,3", "LIMIT empty", ("1,3", "1,"), "cens", [0, 1]),
    (f"{HEAD},CENS|1,0,5,,|1,1,,4,7", "-1 above it", ("7", "-1"), "cens", [0, -1]),
    (f"{HEAD},CENS|1,0,5,,|1,1,,4,7", "otherwise 0", ("7", "0"), "cens", [0, 0]),
    *((f"{HEAD},SS,II|1,0,5,,7,12", "SS: 7", ("7", f"{x}"), "ss", [x]) for x in (0, 1)),
    *((f"{HEAD},EVID|1,0,5,,1|1,1,{cells},7", "EVID: 7", ("7", f"{x}"), "evid", [1, x]) for x, cells in [(0, ",2"), (2, ","), (3, ","), (4, "5,")]),
    (f"{HEAD},MDV|1,0,5,,1|1,1,,2,7", "otherwise 0", ("7", "0"), "evid", [1, 0]),
    (f"{HEAD},RATE,DUR|1,0,6,,3,9", "give only one", (",3,", ",,"), "dur", [9]),
    (f"{HEAD}|1,2e9,5,", "Give hours, or a date", ("2e9", "2"), "time", [2]),
    (f"{HEAD},SEX,FEMALE|1,0,5,,F,0", "Correct one of them", ("F,0", "M,0"), "FEMALE", [0]),
    (f"{HEAD}|1,0,5,|1,1,,2|1,9,,7", "or a wrong time", ("1,9,", "1,0.5,"), "time", [0, 0.5, 1]),
    (f"{HEAD}|1,0,5,|1,1,,900", "units of AMT and DV", ("AMT", "AMT [g]"), "amt", [5000, 0]),
    (f"{HEAD}|1,0,5,|,1,,2", "Give every row its ID", ("|,1", "|1,1"), "time", [0, 1]),
    (f'{HEAD},X|1,0,5,,"a|1,1,,2,b', "or remove the mark", ('"', ""), "time", [0, 1]),
    (f"{HEAD}|1,0,5,|1,1", "Complete it", ("|1,1", "|1,1,,2"), "time", [0, 1]),
    ("ID,TIME,AMT|1,0,5", "no DV column", ("AMT|1,0,5", "AMT,DV|1,0,5,"), "amt", [5]),
    (f"{HEAD},DV|1,1,,2,3|1,0,5,,", "Remove or rename one", (",DV|1,1,,2,3|1,0,5,,", "|1,0,5,|1,1,,2"), "time", [0, 1]),
    ("ID,TIME,AMT [mg],DV|,h,g,mg/L|1,0,5,", "Remove one", (" [mg]", ""), "amt", [5000]),
    (f"{HEAD},RATE|1,0,5,,#DIV/0!", "Correct it or, if it stands", ("#DIV/0!", "2"), "rate", [2]),
    ({"doses": DOSES, "levels": LEVELS, "patients": "id,dob|1,2020-01-01"}, "Give dates in every table",
     [("1,0,500", "1,2024-01-01 08:00,500"), ("1,9,5", "1,2024-01-01 17:00,5")], "AGE", [4, 4]),
    ({"doses": "id,time,dose,duration|1,0,500,.", "levels": LEVELS}, "Give its duration", (".", "2"), "dur", [2, 0]),
    ({"doses": "id,time,end,dose|1,3,2,5", "levels": LEVELS}, "one of the two times", ("1,3,2", "1,1,2"), "dur", [1, 0]),
    ({"doses": "id,time,end,dose,duration|1,0,2,5,7", "levels": LEVELS}, "disagrees", ("0,2", "0,7"), "dur", [7, 0]),
]
# These are met only under a mapping, which comes first.
MAPPED = [
    ({"infusion_hours": 1}, {"doses": "id,time,dose,duration|1,0,500,.", "levels": LEVELS}, "Give the real duration", (".", "2"), "dur", [2, 0]),
    ({"time_zone": "America/New_York"}, f"{HEAD}|1,2024-03-10 01:00,5,|1,2024-03-10 02:30,,2", "Correct it, or add its offset", ("02:30", "03:30"), "clock", [0, 1.5]),
    ({"keep": {"DRUG": "vanc"}}, {"doses": "id,time,dose,dur,drug|1,0,500,1,vanco", "levels": LEVELS}, "any filters", {"keep": {"DRUG": "vanco"}}, "amt", [500, 0]),
    ({"keep": {"TEST": "a"}}, f"{HEAD},TEST|1,0,5,,|1,1,,2,a|1,2,,3,b", "under `drop` instead", {"keep": {}, "drop": {"TEST": "b"}}, "time", [0, 1]),
]
# fmt: on
CASES = [({}, *case) for case in ALTERNATIVES] + MAPPED


@pytest.fixture
def said(check, tables):
    """What `check` says of a source after these remedies, and the cohort if it passes."""

    def said(source, mapping, remedies=()):
        texts = {"": source} if isinstance(source, str) else source
        for remedy in remedies:
            if isinstance(remedy, dict):
                mapping = mapping | remedy
            else:
                texts = {name: text.replace(*remedy) for name, text in texts.items()}
        texts = {name: text.replace("|", "\n") + "\n" for name, text in texts.items()}
        try:
            found = check(texts.get("") or tables(**texts), mapping=mapping or None)
        except InputError as error:
            return str(error), None
        messages = found.problems["message"] + ". " + found.problems["remedy"]
        return "\n".join(messages), found.cohort if found.passed else None

    return said


@pytest.mark.parametrize(
    ("mapping", "source", "words", "remedy", "column", "values"), CASES, ids=[x[2] for x in CASES]
)
def test_an_alternative_gives_the_right_cohort(
    said, mapping, source, words, remedy, column, values
):
    assert words in said(source, mapping)[0]
    text, cohort = said(source, mapping, remedy if isinstance(remedy, list) else [remedy])
    assert cohort is not None and words not in text, text
    assert_allclose(cohort.events.join(cohort.covariates)[column], values, rtol=1e-3)


@pytest.mark.parametrize("column", ["AMT", "DV", "TIME", "WT", "SCR"])
def test_each_unit_that_is_offered_is_known(said, column):
    text = f"{HEAD},WT,SCR|1,0,5,,70,1|1,1,,2,70,1"
    refusal = said(text, {"units": {column: "bushel"}})[0]
    offered = refusal.partition("Use one of ")[2].partition(".")[0].split(", ")
    assert len(offered) > 1
    for unit in offered:
        assert "Use one of" not in said(text, {"units": {column: unit}})[0]


@pytest.mark.parametrize(
    ("before", "words", "after"),
    [
        (["mar.csv", "lab.csv"], "Rename them", ["doses.csv", "levels.csv"]),
        (["doses.csv"], "no levels table. Add one", ["doses.csv", "levels.csv"]),
        (["doses.csv", "levels.csv", "doses.txt"], "Remove one", ["doses.csv", "levels.csv"]),
    ],
)
def test_a_folder_is_read_once_its_files_are_as_advised(
    events, refusal, tmp_path, before, words, after
):
    def folder(names):
        for file in tmp_path.iterdir():
            file.unlink()
        for name, text in zip(names, [DOSES, LEVELS, DOSES], strict=False):
            (tmp_path / name).write_text(text.replace("|", "\n"))
        return tmp_path

    assert words in refusal(folder(before))
    assert events(folder(after))[["time", "amt"]].values.tolist() == [[0, 500], [9, 0]]


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_what_is_not_text_is_saved_in_another_format(events, refusal, tmp_path, suffix):
    assert "Parquet or xlsx" in refusal(b"ID,TIME,AMT,DV\n\x81\x8d,0,1,\n")
    table, path = pd.read_csv(io.StringIO(f"{HEAD}\n1,0,5,\n1,1,,2")), tmp_path / f"cohort{suffix}"
    (table.to_parquet if suffix == ".parquet" else table.to_excel)(path, index=False)
    assert events(path)["amt"].tolist() == [5, 0]


def test_the_rows_of_several_sheets_are_put_on_one(events, refusal, tmp_path):
    table = pd.DataFrame({"ID": [1, 2], "TIME": 0, "AMT": [100, 200], "DV": None})
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        for patient, rows in table.groupby("ID"):
            rows.to_excel(book, sheet_name=f"Site {patient}", index=False)
    assert "Put all rows on one" in refusal(path)
    table.to_excel(path, index=False)
    assert events(path)["amt"].tolist() == [100, 200]


def test_a_cleaned_cohort_is_written_as_parquet(check, events, tmp_path):
    with pytest.raises(InputError, match=r"neither \.parquet nor \.csv\. Choose one"):
        check(f"{HEAD}\n1,0,5,\n", out=tmp_path / "clean.txt")
    check(f"{HEAD}\n1,0,5,\n", out=tmp_path / "clean.parquet")
    assert events(tmp_path / "clean.parquet")["amt"].tolist() == [5]
