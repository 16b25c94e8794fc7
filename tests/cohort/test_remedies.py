"""Each message is met, and then its remedy is followed. In the tables, `|` ends a line."""

# ruff: noqa: E501

import pytest

import tdmjax
from tdmjax.errors import InputError

EXTRACT = {"doses": "id,time,dose,duration|1,0,500,1", "levels": "id,time,result|1,9,5"}
DATED = {
    "doses": "id,time,dose,duration|1,2024-03-09 08:00,500,1",
    "levels": "id,time,result|1,2024-03-09 17:00,5",
}


@pytest.fixture
def follow(check, tables):
    """A remedy replaces one text by another, or is a dict of settings or else of mapping keys."""

    def said(source, change=("", ""), lines=None, **settings):
        if isinstance(source, str):
            source = source.replace(*change).replace("|", "\n") + "\n"
        else:
            source = tables(**{x: t.replace(*change).replace("|", "\n") for x, t in source.items()})
        try:
            found = check(source, lines, **settings)
        except InputError as error:
            return False, str(error)
        return found.passed, "\n".join(found.problems["message"] + ". " + found.problems["remedy"])

    def follow(source, words, remedies, **settings):
        assert words in said(source, **settings)[1]
        for remedy in remedies:
            mended = {"mapping": remedy} if isinstance(remedy, dict) else {"change": remedy}
            passed, text = said(source, **settings | mended)
            assert passed and words not in text, (remedy, text)

    return follow


# fmt: off
EVENTS = [
    ("", "1,0,-5,", "AMT: -5 is negative", [("-5", "5")]),
    ("", "1,,5,", "TIME: it is empty", [("1,,", "1,0,")]),
    ("", "1,2e9,5,", "TIME: 2000000000 is too large", [("2e9", "2024-03-09 08:00")]),
    ("", "1,0,5,|1,2e6,,1", "more than 1,000,000 hours", [("TIME", "TIME [sec]")]),
    ("ADDL,II", "1,0,5,,1e4,1|" * 9 + "1,1,5,,1e4,1", "100,000 records", [("1,1,5", "2,1,5")]),
    ("ADDL,II", "1,0,5,,2e4,1", "at most 10,000", [("2e4", "20")]),
    ("DUR", "1,0,5,,-1", "DUR: -1 is negative", [("-1", "1")]),
    ("II,SS", "1,0,5,,-1,0", "II: -1 is negative", [("-1", "1")]),
    ("ADDL,II", "1,0,5,,2,.", "ADDL needs an interval", [(".", "12")]),
    ("SS,II", "1,0,5,,1,.", "SS needs an interval", [(".", "12")]),
    ("SS,II", "1,0,5,,7,12", "SS: 7", [("7", "2")]),
    ("EVID", "1,0,5,,7", "EVID: 7", [("7", "1")]),
    ("MDV", "1,0,5,,7", "MDV: 7", [("7", "1")]),
    ("OCC", "1,0,5,,1.5", "OCC: 1.5", [("1.5", "1")]),
    ("RATE,DUR", "1,0,5,,-3,.", "RATE: -3", [("-3", "5"), ("-3,.", ".,1")]),
    ("RATE,DUR", "1,0,6,,3,9", "is not AMT / RATE", [("9", "2"), ("9", ".")]),
    ("EVID", "1,0,5,,1|1,1,7,2,0", "does not go with", [("7,2,0", "7,,1"), ("7", "")]),
    ("EVID", "1,0,5,,1|1,1,7,,2", "EVID 2 is not given", [(",2", ",1"), ("7", "")]),
    ("RATE,SS", "1,0,.,,5,0", "has no amount", [(".", "5"), ("5,0", "5,1")]),
    ("EVID", "1,0,5,,1|1,1,0,,1", "dose of 0 mg", [("|1,1,0,,1", ""), ("1,0,,", "1,5,,")]),
    ("EVID", "1,0,5,7,1", "DV on a dose row", [("7,1", ",1|1,1,,7,0")]),
    ("ADDL,II", "1,0,5,,,|1,1,0,,2,6", "on a row with no dose", [("1,1,0", "1,1,5")]),
    ("RATE", "1,0,5,,|1,1,0,,2", "RATE on a row with no dose", [("1,1,0", "1,1,5")]),
    ("MDV", "1,0,5,,1|1,1,,.,0", "the level is empty", [(".", "2"), (".,0", ".,1")]),
    ("MDV", "1,0,5,,1|1,1,,-9,0", "-9 is negative", [("-9", "9"), ("9,0", "9,1")]),
    ("", "1,0,5,|1,1,,-9", "-9 is negative", [{"missing": [-9]}]),
    ("LLOQ", "1,0,5,,|1,1,,BLQ,.", "no limit", [("BLQ", "<5"), (".", "5"), {"lloq": 5}]),
    ("BLQ,LLOQ", "1,0,5,,,|1,1,,,7,2", "BLQ: 7", [("7", "1")]),
    ("CENS", "1,0,5,,|1,1,,2,7", "CENS: 7", [("7", "1")]),
    ("CENS", "1,0,5,,|1,1,,<2,-1", "contradicts the sign", [("-1", "1")]),
    ("CENS,LIMIT", "1,0,5,,,|1,1,,4,1,3", "LIMIT", [("3", "0")]),
    ("DVID", "1,0,5,,|1,1,,2,a|1,2,,1,b", "another drug", [{"keep": {"DVID": "a"}}, {"drop": {"DVID": "b"}}]),
    ("CMT", "1,0,5,,-2", "CMT: -2", [("-2", "2")]),
    ("CMT", "1,0,5,,A1", "neither depot nor central", [{"values": {"CMT": {"A1": "depot"}}}]),
    ("CMT,MDV", "1,0,5,,,|1,1,,2,gut,0", "from the depot", [("gut", "central"), ("t,0", "t,1")]),
    ("CMT,ADM", "1,0,5,,2,PO", "contradicts CMT", [(",2,", ",1,"), {"routes": {"PO": 2}}]),
    ("ADM", "1,0,5,,1|1,1,5,,2", "no compartment", [{"routes": {"2": x}} for x in ("central", "depot", "skip")]),
    ("ROUTE,DUR", "1,0,5,,IVPB,.", "has no duration", [(".", "1"), ("DUR|1,0,5,,IVPB,.", "RATE|1,0,5,,IVPB,5")]),
    ("II,X", "1,0,5,,6,0|1,9,,2,,0", "not listed", [(",X", ",ADDL"), (",X", ",SS")]),
    ("EVID", "1,9,5,,1|1,2,,1,0|1,0,5,,4", "runs backward", [("9,5,,1|1,2,,1,0", "2,,1,0|1,9,5,,1")]),
    ("EVID,X", "1,0,5,,1,1|1,9,,1,0,1|1,0,7,,1,2", "it restarts", [
        ("7,,1", "7,,4"), (",X", ",OCC"), ("1,0,7", "2,0,7"), ("9,,1,0,1|1,0,7,,1,2", "0,7,,1,2|1,9,,1,0,1")]),
    ("EVID", "1,5,5,,1|1,9,,1,0|1,0,7,,1", "been sorted", [("7,,1", "7,,4"), ("1,0,7", "2,0,7")]),
    ("", "1,0,5,|2,0,5,|1,9,7,", "the same course", [("1,9", "3,9")]),
    ("EVID", "1,0,5,,1|1,2,,1,0|2,0,5,,1|1,0,7,,1|1,3,,1,0", "its time restarted", [("7,,1", "7,,4")]),
    ("", "1,0,5,|1,900,5,", "between admissions", [("1,900", "2,900"), {"course_gap_hours": 336}]),
    ("OCC", "1,0,5,,|1,1,,2,7|1,2,,1,.", "has no occasion", [(".", "7"), ("7", ".")]),
    ("OCC", "1,0,5,,|1,1,,2,7|1,2,,1,3", "3 runs backward", [("7", "1")]),
    ("PATIENT", "1,0,5,,a|1,1,5,,b", "differs from earlier", [("1,1,5", "2,1,5")]),
    ("STATUS", "1,0,5,,Given|1,6,5,,Held", "is marked", [("|1,6,5,,Held", ""), {"drop": {"STATUS": "Held"}}, {"ignore": "STATUS"}]),
    ("END_TIME", "1,0,5,,2", "an end but no duration", [("END_TIME", "DUR"), {"ignore": "END_TIME"}]),
    ("UNIT", "1,0,5,,g", "in which AMT is read", [("AMT", "AMT [g]"), ("UNIT", "AMT_UNIT")]),
    ("UNIT", "1,0,5,,mg|1,1,,2,ng/mL", "in which DV is read", [("DV", "DV [ng/mL]"), ("UNIT", "DV_UNIT")]),
    ("HD", "1,0,5,,7", "neither 0 nor 1", [("7", "1")]),
    ("SEX", "1,0,5,,W", "neither M nor F", [("W", "F"), {"values": {"SEX": {"W": "F"}}}]),
    ("SEX,FEMALE", "1,0,5,,F,0", "contradicts SEX", [("F,0", "F,1")]),
    ("WT", "1,0,5,,70|1,1,5,,-99", "is outside", [("-99", "71"), ("-99", ""), {"missing": [-99]}]),
    ("SCR", "1,0,5,,88", "not plausible", [("SCR", "SCR [umol/L]"), {"units": {"SCR": "umol/L"}}]),
    ("SCR [umol/L]", "1,0,5,,0.8", "not plausible", [("umol/L", "mg/dL"), {"units": {"SCR": "mg/dL"}}]),
    ("HT,WT", "1,0,5,,69,80", "does not go with", [("HT", "HT [in]"), {"units": {"HT": "in"}}]),
    ("WT [kg],WT_UNIT", "1,0,5,,99,lb", "not the heading's", [(" [kg]", ""), ("lb", "kg")]),
    ("DUR [h],DUR_UNIT", "1,0,5,,9,min", "not the heading's", [(" [h]", "")]),
    ("AGE,SCR,X", "1,0,5,,2,.3,mg/dL|1,1,5,,2,.3,mg/dL|1,2,5,,2,31,umol/L", "not possible", [("31", "0.35"), (",X", ",SCR_UNIT")]),
    ("AGE,SCR,X", "1,0,5,,50,1,mg/dL|1,1,5,,50,1,mg/dL|1,2,5,,50,31,umol/L", "above 20", [("31", "0.35"), (",X", ",SCR_UNIT")]),
    ("PNA,WT,X", "1,0,5,,2,1,kg|1,1,5,,2,1,kg|1,2,5,,2,650,g", "not possible", [("650", "0.65"), (",X", ",WT_UNIT")]),
    ("AGE,WT", "1,0,5,,30,13", "unusual for age", [("AGE", "AGE [month]")]),
    ("AGE,WT", "1,0,5,,2,28", "unusual for age", [("WT", "WT [lb]")]),
    ("", "1,0,,2|1,1,5,", "before any dose", [("1,0,,2", "1,-1,5,|1,0,,2")]),
    ("DUR", "1,0,5,,0.01", "about a minute", [("0.01", "1")]),
    ("DUR", "1,0,5,,60", "30 hours or more", [("DUR", "DUR [min]")]),
    ("", "1,0,6e4,", "above 50 g", [("AMT", "AMT [ug]")]),
    ("ADDL,II", "1,0,5,,3,12|1,24,5,,,", "runs past", [(",3,", ",1,")]),
    ("", "1,0,5,|1,1,,0", "level of 0", [(",,0", ",,<5")]),
    ("", "1,0,5,|1,1,,2|1,9,,7", "level rises", [("|1,9", "|1,5,5,|1,9")]),
    ("", "1,0,5,|1,1,,900", "too high for the dose", [("DV", "DV [ng/mL]")]),
    ("", "1,0,5,|1,0,7,", "second dose", [("|1,0,7,", "")]),
    ("", "1,1,,2", "no dose is left", [("1,1,,2", "1,0,5,|1,1,,2")]),
]
TABLES = [
    ({"levels": "id,time,result|01,9,5"}, "leading zeros", [("01", "1")]),
    ({"levels": "id,time,result|1,.,5"}, "TIME: it is empty", [(".", "9")]),
    ({"levels": "id,time,result|1,9,lost"}, "not a number", [("lost", "5")]),
    ({"levels": DATED["levels"]}, "tables differ", [("1,0,500", "1,2024-03-09 08:00,500")]),
    (DATED | {"levels": "id,time,result|1,2024-03-09 17:00Z,5"}, "tables differ", [{"time_zone": "UTC"}]),
    ({"doses": "id,time,dose,action|1,0,5,Held"}, "no dose that was given", [("Held", "Given")]),
    ({"doses": "id,time,dose,action|1,0,5,Given|1,1,5,Hung|1,2,5,Held"}, "no declared meaning", [{x: "Hung"} for x in ("given", "not_given", "stopped")]),
    ({"doses": "id,time,dose,drug|1,0,5,a|1,1,5,b"}, "another drug", [{"keep": {"drug": "a"}}]),
    ({"doses": "id,time,dose,duration|1,0,5,."}, "taken as a bolus", [(".", "0"), {"infusion_hours": 1}]),
    ({"doses": "id,time,dose,duration,route|1,0,5,.,IVPB"}, "has no duration", [(".", "0"), {"infusion_hours": 1}]),
    ({"doses": "id,time,dose,duration|1,0,5,0.01"}, "about a minute", [{"infusion_hours": 1}]),
    ({"doses": "id,time,end,dose|1,3,2,5"}, "before the start", [("3,2", "3,4")]),
    ({"doses": "id,time,end,dose,duration|1,0,2,5,7"}, "disagrees", [("7", "2")]),
    (DATED | {"doses": "id,time,end,dose|1,2024-03-09 08:00,7,5"}, "not written like TIME", [(",7,", ",2024-03-09 09:00,")]),
    ({"covariates": "id,time,name,value|1,0,.,70"}, "NAME: it is empty", [(".", "WT")]),
    ({"covariates": "id,time,name,value" + "".join(f"|1,0,X{i},1" for i in range(101))}, "more than 100", [{"covariates": {"keep": {"NAME": ["X1"]}}}]),
    ({"patients": "id,dob|1,2020-01-01"}, "an age needs dates", [("dob|1,2020-01-01", "age|1,4")]),
    (DATED | {"patients": "id,dob|1,2060-01-01"}, "years old", [("2060", "1960")]),
]
SETTINGS = [
    ({"include": "AGE"}, "cannot be read", {"include": "AGE>=0.25"}),
    ({"include": "WT>3"}, "Use one of AGE", {"include": "AGE>3"}),
    ({"include": "SEX>F"}, "Use == or !=", {"include": "SEX==F"}),
    ({"include": "AGE>3y"}, "not a number", {"include": "AGE>3"}),
    ({"mapping": {"lloqq": 1}}, "no such key", {"mapping": {"lloq": 1}}),
    ({"mapping": {"time_zone": "NY"}}, "not a time zone", {"mapping": {"time_zone": "America/New_York"}}),
    ({"mapping": {"given": "x", "stopped": "X"}}, "Keep it in one", {"mapping": {"given": "x"}}),
    ({"mapping": {"keep": {"SEX": "M"}}}, "any filters", {"mapping": {"keep": {"SEX": "F"}}}),
]
UNDER_A_MODEL = [
    ("CMT", "1,0,5,,2", "CL = 5", "a dose into this compartment", [(",2", ",1")]),
    ("CMT", "1,0,5,,1|1,1,,7,1", "CL = 5\nKA = 1", "a level from this", [("7,1", "7,2")]),
    ("SS,II", "1,0,5,,1,2", "CL = 5\nALAG1 = 3", "longer than II", [("SS", "ADDL")]),
    ("X", "1,0,5,,hi", 'CL = "X"', "needs numbers", [("hi", "2")]),
    ("X", "1,0,5,,2", 'CL = "Z"', "absent", [(",X", ",Z")]),
    ("X", "1,0,5,,F", 'CL = "1 + FEMALE"', "Add SEX", [(",X", ",SEX")]),
    ("X", "1,0,5,,.|1,1,,2,|1,20,,1,", 'CL = "X"', "Fill in X", [(".", "2")]),
    ("X", "1,0,5,,-2|1,1,,2,|1,20,,1,", 'CL = "X"', "not a positive", [("-2", "2")]),
    ("WT", "1,0,5,,70|1,1,5,,-7", "CL = 5", "left empty", [("-7", "71")]),
    ("X,X_UNIT", "1,0,5,,600,umol/L", 'CL = "X"\n[covariates]\nX.unit = "g/L"', "cannot be converted", [("600,umol/L", "40,g/L")]),
    ("X [umol/L]", "1,0,5,,600", 'CL = "X"\n[covariates]\nX.unit = "g/L"', "cannot be converted", [("umol/L]|1,0,5,,600", "g/L]|1,0,5,,40")]),
]
# fmt: on


def table(header, rows):
    return f"ID,TIME,AMT,DV,{header}".strip(",") + f"|{rows}"


@pytest.mark.parametrize(("header", "rows", "words", "remedies"), EVENTS)
def test_in_an_event_table(follow, header, rows, words, remedies):
    follow(table(header, rows), words, remedies)


@pytest.mark.parametrize(("changed", "words", "remedies"), TABLES, ids=[x[1] for x in TABLES])
def test_in_hospital_tables(follow, changed, words, remedies):
    follow(EXTRACT | changed, words, remedies)


@pytest.mark.parametrize(("header", "rows", "lines", "words", "remedies"), UNDER_A_MODEL)
def test_under_a_model(follow, header, rows, lines, words, remedies):
    follow(table(header, rows), words, remedies, lines=lines)


@pytest.mark.parametrize(("wrong", "words", "mended"), SETTINGS)
def test_in_the_settings(check, wrong, words, mended):
    text = "ID,TIME,AMT,DV,AGE,SEX\n1,0,5,,4,F\n"
    with pytest.raises(InputError, match=words):
        check(text, **wrong)
    assert check(text, **mended).passed


def test_a_frequency_at_steady_state_is_written_out(follow):
    mapping = {"interval_means_steady_state": True}
    follow(table("FREQUENCY", "1,0,5,,4"), "not an interval", [("4", "q6h")], mapping=mapping)


def test_in_a_folder(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text.replace("|", "\n"))

    def refused(words):
        with pytest.raises(InputError, match=words):
            tdmjax.check(tmp_path)

    write("doses.csv", EXTRACT["doses"])
    write("labs.csv", EXTRACT["levels"])
    refused("there is no levels table")
    write("mapping.TOML", "[levels]|file = labs.csv")
    refused("cannot be read as a TOML mapping")
    write("mapping.TOML", 'date_order = "DMY"|[levels]|file = "labs.csv"')
    assert tdmjax.check(tmp_path).passed
    write("doses.tsv", "")
    refused("has both")
    write("mapping.TOML", '[levels]|file = "labs.csv"|[doses]|file = "doses.csv"')
    with pytest.raises(InputError, match="Choose one of them"):
        tdmjax.check(tmp_path, out=tmp_path / "clean.txt")
    assert tdmjax.check(tmp_path, out=tmp_path / "clean.csv").passed


# fmt: off
LACKING = [
    ("SEX", "Formulas see sex as FEMALE", "FEMALE", "SEX", "F", 1),
    ("FEMALE", "or FEMALE as 0 or 1", "FEMALE", "FEMALE", 1, 1),
    ("HD", "1 on haemodialysis", "HD", "HD", 1, 1),
    ("CRCL", "measured creatinine clearance", "CRCL", "CRCL", 90, 90),
    ("PMA", "Add it in weeks", "PMA", "PMA", 40 + 52.18 * 4, 248.72),
    ("ID", "Copy it into a column of another name", "HOURS", "HOURS", 3, 3),
]
# fmt: on


@pytest.mark.parametrize(("lacking", "words", "used", "column", "cell", "value"), LACKING)
def test_a_column_that_a_model_lacks_is_added(check, lacking, words, used, column, cell, value):
    text = "ID,TIME,AMT,DV,{}\n1,3,5,,{}\n"
    assert words in check(text.format("X", 0), f'CL = "1 + {lacking}"').problems.to_csv()
    found = check(text.format(column, cell), f'CL = "1 + {used}"')
    assert found.passed
    assert found.cohort.covariates[used].item() == pytest.approx(value)


def test_a_coded_sex_gives_female_once_it_is_spelled_out(check):
    text = "ID,TIME,AMT,DV,SEX\n1,0,5,,{}\n2,0,5,,{}\n"
    assert '[values] SEX = { 1 = "M", 2 = "F" }' in " ".join(check(text.format(1, 2)).account.notes)
    mapping = {"values": {"SEX": {"1": "M", "2": "F"}}}
    for found in (check(text.format("M", "F")), check(text.format(1, 2), mapping=mapping)):
        assert found.cohort.covariates["FEMALE"].tolist() == [0, 1]
