"""Each refusal of a file names a remedy, and following it gives the right cohort."""

import io
import re

import pandas as pd
import pytest

GOOD = "ID,TIME,AMT,DV\n1,0,1250,\n1,26,,8\n"
NOTED = "ID,TIME,AMT,DV,X\n1,0,1250,,{}\n1,26,,8,{}\n"


def timed(header, dose, level):
    return f"ID,AMT,DV,{header}\n1,1250,,{dose}\n1,,8,{level}\n"


STAMPED = timed("TIME", "2024-03-09 08:00", "2024-03-10 10:00")
DATED = timed("DATE,TIME", "2024-03-09,8:00", "2024-03-10,10:00")

# The input, words of its refusal, and for each remedy the mended input or the keys of a mapping.
REMEDIES = [
    (b"ID,TIME,AMT,DV\n\x81\x8d,0,1,\n", "Save it as CSV in UTF-8", [GOOD]),
    ("", "Give a table of up to 2,000 columns", [GOOD]),
    (NOTED.format('"a', "b"), "Close the quotation", [NOTED.format('"a"', "b")]),
    (NOTED.format("1,5", 2), "Quote any cell", [NOTED.format('"1,5"', 2)]),
    (GOOD + "checked\n", "start it with #", [GOOD + "#checked\n"]),
    (GOOD.replace("1250,", "1250"), "pad_short_rows = true", [GOOD, {"pad_short_rows": True}]),
    (GOOD.replace("DV", "CP"), '[columns] DV = "its heading"', [{"columns": {"DV": "CP"}}]),
    (
        "ID,TIME,AMT,DV (ng/mL),DV (mg/L)\n1,0,1250,,\n1,26,,9000,8\n",
        'columns = { DV = "DV (ng/mL)" }',
        [GOOD, {"columns": {"DV": "DV (mg/L)"}}],
    ),
    (NOTED.format("", 9).replace("X", "DV"), "Remove or rename one", [NOTED.format("", 9)]),
    (
        "ID,TIME,AMT [mg],DV\n,h,g,mg/L\n1,0,1250,\n1,26,,8\n",
        'AMT is in "mg" by its heading and "g" below it',
        ["ID,TIME,AMT [mg],DV\n,h,,mg/L\n1,0,1250,\n1,26,,8\n"],
    ),
    (GOOD.replace("AMT", "AMT [mL]"), "Use one of mg, g", [GOOD.replace("AMT", "AMT [mg]")]),
    (GOOD.replace("DV", "DV [mmol/L]"), "need molar_mass", [{"molar_mass": 1}]),
    (GOOD.replace("1250", "1e200"), "is too large. Correct it", [GOOD]),
    (GOOD.replace(",,", ",?,"), "list it under `missing`", [GOOD, {"missing": "?"}]),
    ("ID\tTIME\tAMT [g]\tDV\n1\t0\t1.250\t\n1\t26\t\t8\n", 'decimal = "."', [{"decimal": "."}]),
    ('ID,TIME,AMT [g],DV\n1,0,"1,250",\n1,26,,8\n', 'decimal = ","', [{"decimal": ","}]),
    (GOOD.replace("1250", '"1,250.0"'), "Remove the thousands separator.\n", [GOOD]),
    (GOOD + ",30,,7\n", "Give every row its ID, or remove the row", [GOOD]),
    (GOOD.replace("\n1,", "\n1.2346E+05,"), "as text", [GOOD.replace("\n1,", "\n123456,")]),
    (
        timed("TIME", "03/09/2024 8:00", "03/10/2024 10:00"),
        'Set date_order = "dmy" or "mdy"',
        [STAMPED, {"date_order": "mdy"}],
    ),
    (timed("TIME", "13/03/2024 8:00", "03/14/2024 10:00"), "Write them as 2024-03-09", [STAMPED]),
    (
        timed("DAT1,TIME", "3/13/2024,8:00", "3/14/2024,10:00"),
        "check date_order in the mapping (here dmy)",
        [DATED, {"date_order": "mdy"}],
    ),
    (timed("TIME", "2024-03-09 08:00", "2024-03-10"), "has no time of day", [STAMPED]),
    (timed("TIME", "2024-03-09 08:00", "2024-03-09 34:00"), "is not a time", [STAMPED]),
    (timed("TIME", "13-Mar", "14-Mar"), "has no year", [STAMPED]),
    (
        timed("TIME", "2024-03-09 08:00Z", "2024-03-10 10:00"),
        "Add its offset, or set time_zone",
        [timed("TIME", "2024-03-09 08:00Z", "2024-03-10 11:00+01:00"), {"time_zone": "UTC"}],
    ),
    (
        timed("TIME", "23:00", "1:00"),
        "count the hours on",
        [DATED, timed("TIME", "23:00", "49:00")],
    ),
    (timed("TIME", 45360, 45386), '[units] TIME = "h"', [STAMPED, {"units": {"TIME": "h"}}]),
    (
        timed("DATE,TIME", "2024-03-09,0.25", "2024-03-10,0.3333"),
        "Format them as h:mm",
        [DATED],
    ),
    (
        timed("DATE,TIME", "2024-03-09,8", "2024-03-10,10"),
        "a date_order for the second",
        [{"date_order": "ymd"}],
    ),
    (
        timed("DATE,TIME", "2024-03-09,8", "2024-03-10,34"),
        'set ignore = ["DATE"] for the first',
        [{"ignore": "DATE"}],
    ),
    (
        timed("DAT1,TIME", "9.3.2024,0", "10.3.2024,26"),
        "Give the time on that row's date",
        [timed("DAT1,TIME", "9.3.2024,0", "10.3.2024,2"), {"ignore": "DAT1"}],
    ),
    (timed("DATE,TIME", "2024-03-09,8:00", "2024-03-10,0.41667"), "Format it as h:mm", [DATED]),
    (timed("DATE,TIME", "2024-03-09,0800", "2024-03-10,1000"), "Write 0830 as 08:30", [DATED]),
    (
        timed("DATE,TIME", "2024-03-09,800", "2024-03-10,826"),
        "remove the date",
        [timed("TIME", 800, 826)],
    ),
    (timed("TIME", "0800", "0826"), "as 830", [timed("TIME", 800, 826)]),
    (timed("TIME (h:mm)", 0, 1.083), "as the heading says", [timed("TIME (h:mm)", 0, "26:00")]),
    (timed("DATE,TIME", "1,2000-01-01 08:00", "2,2000-01-01 10:00"), "is not the one in", [DATED]),
    (timed("DATE,TIME", "2024-03-09,8:00", ",10:00"), "Give the date", [DATED]),
    (timed("DAT1,TIME", "28.02,8:00", "01.03,10:00"), "Give every date its year", [DATED]),
    (timed("DAT1,TIME", "31-12,8:00", "1-1,10:00"), "Give every date its year", [DATED]),
    (timed("DAT1,TIME", "12.1,8:00", "13.1,10:00"), '"12.1" is not a date', [DATED]),
    (timed("DATE,TIME", "1,8:00", "2024-03-10,10:00"), "Give every date its year", [DATED]),
    (
        timed("DATE,TIME", "2024-03-09,2025-06-01 08:00", "2024-03-10,2025-06-02 10:00"),
        "Keep only the time of day in TIME",
        [DATED, {"ignore": "DATE"}],
    ),
    (
        timed("DAY,TIME", "1,8:00", "2,10:00"),
        'set columns = { DATE = "DAY" }',
        [{"columns": {"DATE": "DAY"}}],
    ),
]


def assert_right(cohort):
    events = cohort.events
    assert events["time"][1] - events["time"][0] == pytest.approx(26)
    assert (events["amt"].tolist(), events["dv"][1]) == ([1250, 0], 8)


@pytest.mark.parametrize(("bad", "words", "remedies"), REMEDIES, ids=[x[1] for x in REMEDIES])
def test_the_remedy_for_a_file_works(read, refusal, bad, words, remedies):
    assert words in refusal(bad)
    for remedy in remedies:
        assert_right((read(bad, **remedy) if isinstance(remedy, dict) else read(remedy))[0])


def test_numbers_and_clocks_that_only_look_doubtful_can_be_declared(events, refusal):
    early = timed("DAT2,TIME", "2024-03-09,0.25", "2024-03-09,0.75")
    assert 'say so: [units] TIME = "h"' in refusal(early)
    assert events(early, units={"TIME": "h"})["time"][1] == 0.5
    admitted = timed("ADMIT_DATE,TIME", "2024-03-01,8:00", "2024-03-01,10:00")
    assert 'or ignore = ["ADMIT_DATE"]' in refusal(admitted)
    assert events(admitted, ignore="ADMIT_DATE")["time"].tolist() == [8, 10]


def test_an_offset_settles_a_repeated_hour(events, refusal):
    text, zone = timed("TIME", "2024-11-03 00:30", "2024-11-03 01:30"), "America/New_York"
    assert "add its offset" in refusal(text, time_zone=zone)
    assert events(text.replace("01:30", "01:30-05:00"), time_zone=zone)["time"][1] == 2


def test_a_covariate_with_a_word_can_be_text_or_ignored(read, refusal):
    text = NOTED.format(7, 7) + "1,30,,,ICU\n"
    assert "listed under `text` or `ignore`" in refusal(text)
    assert read(text, text="X")[0].covariates["X"].tolist() == ["7", "7", "ICU"]
    assert "X" not in read(text, ignore="X")[0].covariates


def test_a_mapping_that_names_no_column_can_be_corrected(read, refusal):
    text = GOOD.replace("DV", "CP")
    assert "our name on the left" in refusal(text, columns={"CP": "DV"})
    assert "Correct the name" in refusal(text, columns={"DV": "CP"}, units={"DOSE": "mg"})
    assert_right(read(text, columns={"DV": "CP"}, units={"AMT": "mg"})[0])


def test_an_invalid_patient_can_be_set_aside(read, refusal):
    assert "--skip-invalid" in refusal(GOOD + "2,0,x,\n")
    assert_right(read(GOOD + "2,0,x,\n", skip_invalid=True)[0])


def test_the_remedies_for_typed_tables_work(read, refusal, tmp_path):
    table = pd.DataFrame({"ID": 1, "TIME": [0, 26], "AMT": [1250, None], "DV": [None, 8]})
    assert "Store it as text or numbers" in refusal(table.assign(DV=[[], [8]]))
    assert "neither Parquet files nor hospital tables" in refusal(tmp_path)
    table[:1].drop(columns="DV").to_parquet(tmp_path / "0.parquet")
    table[1:].to_parquet(tmp_path / "1.parquet")
    assert "have different columns. Make them the same" in refusal(tmp_path)
    table[:1].to_parquet(tmp_path / "0.parquet")
    assert_right(read(tmp_path)[0])


def test_hospital_tables_of_other_names_are_named_in_the_mapping(read, refusal, tmp_path):
    (tmp_path / "mar.csv").write_text("ID,TIME,AMT,DUR\n1,0,1250,1\n")
    (tmp_path / "lab.csv").write_text("ID,TIME,DV\n1,26,8\n")
    assert '[doses] file = "mar.csv"' in refusal(tmp_path)
    assert_right(read(tmp_path, doses={"file": "mar.csv"}, levels={"file": "lab.csv"})[0])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("1,70\n1,71\n", "Keep one row for each ID"),
        ("001,70\n", "as text"),
        ("1.0,70\n", "as text"),
    ],
)
def test_the_remedies_for_a_join_work(read, refusal, tmp_path, rows, words):
    (tmp_path / "more.csv").write_text("ID,WT\n" + rows)
    assert "Add one: file =" in refusal(GOOD, join={})
    assert words in refusal(GOOD, join={"file": "more.csv"})
    (tmp_path / "more.csv").write_text("ID,WT\n2,70\n")
    assert read(GOOD, join={"file": "more.csv"})[1].findings.flags["ID is not in more.csv"] == 1
    (tmp_path / "more.csv").write_text("ID,WT\n1,70\n")
    assert read(GOOD, join={"file": "more.csv"})[0].covariates["WT"].tolist() == [70, 70]


def test_criteria_that_leave_no_course_can_be_widened(read, refusal):
    assert "Widen the criteria" in refusal(NOTED.format(4, 4), include="X>9")
    assert_right(read(NOTED.format(4, 4), include="X>3")[0])


def test_a_source_of_another_kind_is_given_as_a_dataframe(read, refusal):
    rows = [{"ID": 1, "TIME": 0, "AMT": 1250}, {"ID": 1, "TIME": 26, "DV": 8}]
    assert "Give a path or a DataFrame" in refusal(rows)
    assert_right(read(pd.DataFrame(rows))[0])


def test_a_file_that_is_absent_or_cut_short_is_read_once_it_is_whole(read, refusal, tmp_path):
    path = tmp_path / "cohort.parquet"
    assert "Check the path" in refusal(path)
    whole = pd.read_csv(io.StringIO(GOOD)).to_parquet()
    path.write_bytes(whole[:-20])
    assert "Check that it is whole" in refusal(path)
    path.write_bytes(whole)
    assert_right(read(path)[0])


def test_a_hospital_table_is_given_its_own_name(read, refusal, tables):
    extract = tables(doses="ID,TIME,AMT,DUR\n1,0,1250,1", levels="ID,TIME,DV\n1,26,8")
    weights = pd.DataFrame({"ID": [1], "WT": 80})
    assert re.search('"people" is not one of .*Rename it', refusal(extract | {"people": weights}))
    assert "belong in the patients table" in refusal(extract | {"covariates": weights})
    cohort, _ = read(extract | {"patients": weights})
    assert_right(cohort)
    assert cohort.covariates["WT"].tolist() == [80, 80]


def test_midnights_are_given_their_times_or_stored_as_dates(read):
    def remedies(source):
        return [x.remedy for x in read(source)[1].findings.listed if "midnight" in x.message]

    times = pd.to_datetime(["2024-03-09 08:00", "2024-03-10 10:00"])
    table = pd.DataFrame({"ID": 1, "TIME": times, "AMT": [1250, None], "DV": [None, 8]})
    assert "add their times" in remedies(table.assign(TIME=times.normalize()))[0]
    assert not remedies(table)
    assert_right(read(table)[0])
    extract = {"doses": table[:1].drop(columns="DV"), "levels": table[1:].drop(columns="AMT")}
    weights = pd.DataFrame({"ID": 1, "TIME": times[:1].normalize(), "WT": 70})
    assert "store them as dates" in remedies(extract | {"covariates": weights})[0]
    dated = extract | {"covariates": weights.assign(TIME=times[:1].date)}
    assert not remedies(dated)
    cohort, _ = read(dated)
    # A weight of unknown hour is known for certain only when its day ends.
    assert cohort.events["time"][cohort.covariates["WT"] == 70].iloc[0] == 16
