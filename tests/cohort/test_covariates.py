import numpy as np
import pytest
from numpy.testing import assert_allclose


def table(header, *cells):
    return "\n".join([f"ID,TIME,AMT,DV,{header}", *(f"{i},0,1,,{x}" for i, x in enumerate(cells))])


@pytest.mark.parametrize(
    ("heading", "cell", "expected"),
    [
        ("SCR [umol/L]", 88.4, 1),
        ("SCR (\N{MICRO SIGN}mol/l)", 44.2, 0.5),
        ("SCR [micromol/L]", 88.4, 1),
        ("WT [g]", 1500, 1.5),
        ("WT [lbs]", 100, 45.359237),
        ("HT [inches]", 70, 177.8),
        ("AGE [months]", 18, 1.5),
        ("CRCL [mL/min]", 80, 80),
    ],
)
def test_standard_covariates_are_converted_once(read, heading, cell, expected):
    assert_allclose(read(table(heading, cell))[0].covariates[heading.split()[0]], expected)


@pytest.mark.parametrize(
    ("header", "cells", "words"),
    [
        ("SCR", [88, 70, 120], '"SCR [umol/L]"'),
        ("SCR", [25, 31, 38], '"SCR [umol/L]"'),
        ("SCR [umol/L]", [0.8, 1.1], '"SCR [mg/dL]"'),
        ("WT", [1500, 3200], '"WT [g]"'),
        ("HT", [1.7, 1.8], '"HT [m]"'),
        ("HT,WT", ["69,80", "64,60"], '"HT [in]"'),
        ("WT [stone]", [11], '"stone" is not one of its units'),
    ],
)
def test_a_column_in_another_unit_is_one_problem_that_no_option_skips(
    refusal, header, cells, words
):
    message = refusal(table(header, *cells), skip_invalid=True)
    assert words in message
    assert "has 1 problem" in message


@pytest.mark.parametrize(
    ("header", "cells", "words"),
    [
        ("WT", [70, 80, 0], "WT: 0 kg is outside 0.2 to 700"),
        ("SCR", [1, 2, 88], "SCR: 88 mg/dL is outside"),
        ("WT", [70, 80, "7O"], 'WT: "7O" is not a number'),
        ("CRCL", [70, 80, "7O"], 'CRCL: "7O" is not a number'),
        ("SEX", ["M", "F", "W"], 'SEX: "W" is neither'),
        ("FEMALE", [0, 1, 2], "FEMALE: 2 is neither"),
        ("SEX,FEMALE", ["M,0", "F,1", "M,1"], "FEMALE: it contradicts SEX"),
    ],
)
def test_a_wrong_cell_is_named_by_its_line(refusal, header, cells, words):
    assert f"line 4, ID 2, {words}" in refusal(table(header, *cells))


def test_declared_codes_are_missing_and_nothing_is_filled(read):
    found = read(table("WT", 70, -99, "?", ""), missing=[-99, "?"])[0].covariates
    assert_allclose(found["WT"], [70, np.nan, np.nan, np.nan])


def test_a_mixed_column_can_be_declared_text_or_ignored(read):
    text = table("BED", 1, 2, "2b")
    assert read(text, text=["bed"])[0].covariates["BED"].tolist() == ["1", "2", "2b"]
    assert read(text, ignore=["bed"])[1].columns_not_used == ["cohort.csv: BED"]


def test_numeric_sex_gives_female_only_once_its_codes_are_declared(read):
    found = read(table("SEX", 1, 2))[0].covariates
    assert found.to_dict("list") == {"SEX": [1, 2]}
    found = read(table("SEX", 1, 2), values={"SEX": {"1": "M", "2": "F"}})[0].covariates
    assert found["FEMALE"].tolist() == [0, 1]


def test_a_ward_called_unit_and_a_dose_group_are_plain_covariates(read):
    cohort, _ = read(table("UNIT,DOSE,WT", "ICU,500,70"))
    assert cohort.covariates.iloc[0].tolist() == ["ICU", 500, 70]
    assert cohort.events["amt"].tolist() == [1]


def test_ages_are_derived_where_absent(read):
    found = read(table("AGE,PNA,GA,PMA", "2,,,", ",14,30,", "0.5,,,", "0.5,,,55"))[0].covariates
    assert_allclose(found["PNA"], [730.5, 14, 182.625, 182.625])
    assert_allclose(found["AGE"], [2, 14 / 365.25, 0.5, 0.5])
    assert_allclose(found["PMA"], [730.5 / 7 + 40, 32, np.nan, 55])
