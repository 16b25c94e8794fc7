"""A column is held to what a command will do with it, at any shard size."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tdmjax.cohort.cohort import join_shards
from tdmjax.errors import InputError
from tdmjax.model.load import parse_model
from tdmjax.runner.survey import load_models, survey
from tdmjax.settings.commands import StudySettings
from tdmjax.units import conversion
from tests.model.writing import model_text

ALBUMIN = 'CL = "ALB"\n[covariates]\nALB = { unit = "g/dL" }'


def table(header, *cells):
    return "\n".join([f"ID,TIME,AMT,DV,{header}", *(f"{i},0,1,,{x}" for i, x in enumerate(cells))])


def surveyed(tmp_path, text, rows=1000, model="fuchs2014", **settings):
    (tmp_path / "c.csv").write_text(text)
    checked = StudySettings.of(model=model, **{"methods": "conventional"} | settings)
    return survey(tmp_path / "c.csv", load_models([model]), checked, rows)


@pytest.mark.parametrize(
    ("name", "cells", "left"),
    [
        ("SCR", [95, 30, 80], None),
        ("WT [stone]", [11], None),
        ("WT", [70, 0, "x"], [70, np.nan, np.nan]),
        ("HD", [0, 2], [0, np.nan]),
    ],
)
def test_a_fault_stops_only_what_uses_the_column(check, name, cells, left):
    text, column = table(name, *cells), name.split()[0]
    found = check(text, "CL = 5")
    assert found.passed
    if left is None:
        assert column not in found.cohort.covariates
        assert f"Nothing here needs {column}" in found.account.notes[-1]
    else:
        assert_allclose(found.cohort.covariates[column], left)
        assert (
            found.account.findings.flags[f"unusable {column}, left empty"] == np.isnan(left).sum()
        )
    assert not check(text, f'CL = "1 + {column}"').passed
    assert not check(text, "CL = 5", include=f"{column}>=0").passed
    assert not check(text).passed


@pytest.mark.parametrize(
    "settings",
    [
        {"by": "SCR"},
        {"methods": "kalman"},
        {"methods": "weighted-flattened"},
        {"methods": [tdmjax.method(lambda model, case: 0, covariates="scr")]},
    ],
)
def test_an_option_or_a_method_can_need_a_column(tmp_path, settings):
    text = table("GA,PNA,WT,SCR", "30,5,2,95")
    assert "SCR" not in surveyed(tmp_path, text).sample.covariates
    with pytest.raises(InputError, match="SCR: a median of 95"):
        surveyed(tmp_path, text, **settings)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("WARD", [7, 7, 7, "ICU", "ICU", 7, 7]),
        ("WARD", ["ICU", 7, 7, 7, 7, 7, 7]),
        ("SCR", [30, 31, 0.5, 0.4, 0.6, 0.5, 0.3]),
        ("SCR", [0.5, 0.4, 30, 31, 35, 50, 44]),
        ("HT", [0.5, 0.5, 45, 44, 46, 41, 43]),
        ("ALB,ALB_UNIT", ["4,g/dL", "4,g/dL", *["30,g/L"] * 5]),
    ],
)
def test_no_shard_decides_what_a_column_means(tmp_path, assert_same, name, cells):
    text = table(f"GA,PNA,WT,{name}", *(f"30,5,2,{cell}" for cell in cells))
    whole, parts = surveyed(tmp_path, text), surveyed(tmp_path, text, 2)
    assert parts.n_shards == 4
    assert_same(join_shards(list(parts.shards())), whole.sample)
    assert parts.account.summary() == whole.account.summary()


def test_the_usual_analyte_is_that_of_the_whole_table(tmp_path):
    rows = (f"{i},0,9,,,30,5,2\n{i},2,,5,{1 + (i > 0)},,," for i in range(4))
    text = "\n".join(["ID,TIME,AMT,DV,DVID,GA,PNA,WT", *rows])
    assert surveyed(tmp_path, text, 2, skip_invalid=True).account.set_aside == {"0"}


@pytest.mark.parametrize(
    ("unit", "wanted", "factor"),
    [
        ("g/L", "g/dL", 0.1),
        ("mg/dl", "g/L", 0.01),
        ("L/h", "mL/min", 1000 / 60),
        ("mL/s", "mL/min", 60),
        ("\N{MICRO SIGN}mol/L", "mmol/L", 1e-3),
        ("kPa", "mmHg", 7.50062),
        ("%", "fraction", 0.01),
        ("IU/L", "U/L", 1),
        ("hours", "days", 1 / 24),
        ("ml/min/1.73m\N{SUPERSCRIPT TWO}", "mL/min per 1.73 m2", 1),
        ("0/1", "0 or 1", 1),
        ("10^9/L", "10^9/l", 1),
        ("mL/min", "mL/min per 1.73 m2", None),
        ("umol/L", "mg/dL", None),
        ("10^3/uL", "10^9/L", None),
        ("serum", "g/dL", None),
    ],
)
def test_conversions(unit, wanted, factor):
    assert conversion(unit, wanted) == pytest.approx(factor)


def test_a_covariate_reaches_the_model_in_the_models_unit(check, tables, tmp_path):
    extract = tables(doses="id,time,dose\n0,0,1\n", levels="id,time,result\n0,1,1\n")
    (tmp_path / "join.csv").write_text("ID,ALB (g/L)\n0,40\n")
    for source, mapping in [
        (table("ALB [g/L]", 40), None),
        (table("ALB", 40), {"units": {"ALB": "g/L"}}),
        (table("ALB", 4), None),
        (table("ALB,ALB_UNIT", "40,g/L", "4,g/dL"), None),
        (table("X", 1), {"join": {"file": "join.csv"}}),
        (extract | tables(covariates="id,time,test,result,unit\n0,0,alb,40,g/L\n"), None),
        (extract | tables(covariates="id,time,alb,unit\n0,0,40,g/L\n"), None),
        (extract | tables(patients="id,alb [g/L]\n0,40\n"), None),
    ]:
        found = check(source, ALBUMIN, mapping=mapping)
        assert found.passed
        assert_allclose(found.cohort.covariates["ALB"].max(), 4)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_written_cohort_keeps_its_units(check, tmp_path, suffix):
    check(table("ALB,ALB_UNIT", "40,g/L", "4,g/dL", "40,g/L"), out=tmp_path / f"out{suffix}")
    assert_allclose(check(tmp_path / f"out{suffix}", ALBUMIN).cohort.covariates["ALB"], [4] * 3)


def test_a_unit_that_does_not_convert_is_refused_until_it_is_stated(check):
    assert '"g%" cannot be converted' in check(table("ALB (g%)", 4), ALBUMIN).problems.message[0]
    assert check(table("ALB (g%)", 4), ALBUMIN, mapping={"units": {"ALB": "g/dL"}}).passed
    assert not check(table("ALB,ALB_UNIT", "600,umol/L"), ALBUMIN).passed


def test_a_method_in_brackets_is_no_unit(check):
    assert check(table("ALB (serum)", 4), ALBUMIN).cohort.covariates["ALB"][0] == 4


@pytest.mark.parametrize(
    ("header", "cells"), [("albumin,albumin_unit", "40,g/L"), ("alb_g_per_l", "40")]
)
def test_a_mapped_column_keeps_its_unit(check, header, cells):
    mapping = {"columns": {"ALB": header.split(",")[0]}}
    assert check(table(header, cells), ALBUMIN, mapping=mapping).cohort.covariates["ALB"][0] == 4


def test_each_model_gets_a_column_in_its_own_unit():
    models = [
        parse_model(
            model_text({"CL": cl}, rest=f'[covariates]\nHCT = {{ unit = "{unit}" }}').replace(
                "test", name
            )
        )
        for name, cl, unit in (("a", "HCT * 10", "fraction"), ("b", "HCT / 10", "%"))
    ]
    cohort = pd.DataFrame({"ID": 1, "TIME": [0, 1, 20], "AMT": [500, 0, 0], "DV": [None, 9, 2]})
    options = {"methods": "population", "levels": "all", "progress": False}
    with pytest.raises(InputError, match=r"HCT.*different units. Head the column"):
        tdmjax.study(cohort.assign(HCT=40), models, **options)
    found = tdmjax.study(cohort.assign(**{"HCT [%]": 40}), models, **options).forecasts
    assert found["forecast"].tolist() == pytest.approx([10 * np.exp(-4 / 50 * 20)] * 2)


def test_two_models_must_want_a_column_in_one_unit(tmp_path):
    cohort = pd.DataFrame(
        {"ID": [1], "TIME": 0, "AMT": 1, "DV": None, "CRCL": 90, "PF": 200, "WT": 70}
    )
    with pytest.raises(InputError, match="State one unit in both files"):
        tdmjax.check(cohort, "roberts2011,burdet2015")
    text = tdmjax.load_model("roberts2011").text.replace('"mL/min per 1.73 m2"', '"mL/min"')
    (tmp_path / "m.toml").write_text(text)
    assert tdmjax.check(cohort, [tmp_path / "m.toml", "burdet2015"]).passed


@pytest.mark.parametrize(
    ("header", "cells", "passes"),
    [
        ("AGE,SCR", "2,31", False),
        ("PNA,SCR", "20,15", False),
        ("PMA,SCR", "44,15", False),
        ("WT,SCR", "12,25", False),
        ("AGE,SCR", "2,6", True),
        ("AGE,SCR", "15,16", True),
        ("AGE,SCR", "50,22", True),
    ],
)
def test_a_creatinine_must_be_possible_at_that_age(check, header, cells, passes):
    usual = cells.split(",")[0] + ",0.4"
    text = table(header, usual, usual, cells)
    assert check(text).passed == passes
    assert check(text, "CL = 5").cohort.covariates["SCR"].count() == 2 + passes


def test_a_weight_is_held_against_the_age(check):
    assert not check(table("PNA,WT", "3,1.2", "3,2", "3,650")).passed
    flags = check(table("AGE,WT", "30,70", "30,13", "2,28", "2,12")).account.findings.flags
    assert flags["weight unusual for age"] == 2


@pytest.mark.parametrize("patients", ["id,dob\n1,2020-01-01\n", "id,age\n1,3\n1,4\n"])
def test_an_age_that_nothing_needs_stops_nothing_in_the_patients_table(check, tables, patients):
    extract = tables(doses="id,time,dose\n1,0,1\n", levels="id,time,dv\n1,1,1\n", patients=patients)
    assert check(extract, "CL = 5").passed
    assert not check(extract, 'CL = "AGE"').passed


def test_a_creatinine_meets_the_age_from_another_table(refusal, tables):
    extract = tables(
        doses="id,time,dose\n1,0,1\n",
        levels="id,time,result\n1,1,1\n",
        covariates="id,time,scr\n1,-5,31\n1,5,0.3\n1,9,0.3\n",
        patients="id,age\n1,2\n",
    )
    assert "covariates, row 1, ID 1, SCR: 31 mg/dL is not possible" in refusal(extract)


def test_a_cohort_with_no_dose_stops(check, tmp_path):
    text = "ID,TIME,AMT,DV,TEST,GA,PNA,WT\n1,0,9,,,30,5,2\n1,2,,5,gent,,,\n1,2,,7,other,,,\n"
    keep = {"keep": {"TEST": "gent"}}
    assert not check(text, mapping=keep, skip_invalid=True).passed
    with pytest.raises(InputError, match="no dose is left"):
        surveyed(tmp_path, text, mapping=keep)
    assert check(text, mapping={"drop": {"TEST": "other"}}).passed


def test_all_records_that_a_model_cannot_take_are_counted_and_check_lists_them(tmp_path):
    with pytest.raises(InputError, match=r"(?s)has 80 problems.*and 30 more.*problems` in Python"):
        surveyed(tmp_path, table("GA,PNA,WT,CMT", *["30,5,2,3"] * 80))
    problems = tdmjax.check(tmp_path / "c.csv", "fuchs2014").problems
    assert problems.query("severity == 'error'")["row"].tolist() == list(range(2, 82))
