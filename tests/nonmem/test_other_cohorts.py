"""A stream on a cohort that was not made for it."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.stats import gamma

import tdmjax
from tdmjax import InputError
from tests.nonmem.streams import DATA, RECORDS, TIMES, TYPICAL, fitted, stream
from tests.nonmem.test_kinetics import METABOLITE

COHORT = DATA.replace("DV", "CONC")
LOGGED = "Y=LOG(F)+EPS(1)"
BY_WEIGHT = {"INPUT": "ID TIME AMT DV WT", "PK": "CL=WT/14*EXP(ETA(1))\nV=50\nS1=V"}


def pred(cohort=COHORT, **records):
    Path("cohort.csv").write_text(cohort)
    return tdmjax.fit("cohort.csv", stream(**records), progress=False).predictions["pred"]


def test_a_modelled_duration_needs_no_rate_code_unless_the_cohort_has_them():
    code, running = RECORDS["PK"] + "\nD1=4", np.minimum(TIMES, 4)
    expected = 50 * (1 - np.exp(-0.1 * running)) * np.exp(-0.1 * (TIMES - running))
    assert_allclose(pred(PK=code), expected)
    coded = "ID,TIME,AMT,CONC,RATE\n1,0,1000,,0\n1,1,,9,\n2,0,1000,,-2\n2,1,,9,\n"
    assert_allclose(pred(coded, PK=code), [TYPICAL[0], expected[0]])
    assert "none uses D1" in " ".join(fitted(PK=code).manifest["notices"])


@pytest.mark.parametrize("doses", ["1,0,500,,1,24\n", "1,0,500,,,\n1,24,500,,,\n"])
def test_guarded_transit_code_absorbs_every_dose(doses):
    found = pred(
        f"ID,TIME,AMT,CONC,ADDL,II\n{doses}1,26,,5,,\n1,40,,3,,\n",
        SUBROUTINES="ADVAN6 TOL 6",
        MODEL="COMP=(CENTRAL)",
        PK="IF (AMT.GT.0) PODO=AMT\nIF (AMT.GT.0) TDOS=TIME\nF1=0\nS1=50\nN=3.3*EXP(ETA(1))",
        DES="X=2*(T-TDOS)\nINP=0\nIF (X.GT.0) INP=2*PODO*EXP(N*LOG(X)-X-GAMLN(N+1))\n"
        "DADT(1)=INP-A(1)/10",
    )

    def after(hours):
        return quad(lambda t: gamma.pdf(t, 4.3, 0, 0.5) * np.exp((t - hours) / 10), 0, hours)[0]

    assert_allclose(found, [10 * (after(t) + after(t - 24)) for t in (26, 40)], rtol=2e-5)


def test_a_unit_in_the_last_heading_is_not_lost_to_the_streams_rules():
    Path("cohort.csv").write_text("ID,TIME,AMT,DV [ng/mL]\n1,0,1000,.\n1,1,.,16000\n")
    result = tdmjax.fit("cohort.csv", stream(units='[units]\nlevel = "mg/L"'), progress=False)
    assert result.predictions["observed"].item() == 16


def test_a_blank_covariate_is_not_taken_for_zero():
    cohort = "ID,TIME,AMT,DV,WT\n1,0,1000,,70\n1,1,,16,\n1,5,,11,\n1,20,,3,\n"
    assert_allclose(pred(cohort, **BY_WEIGHT), TYPICAL)


def test_a_dv_that_may_be_a_logarithm_is_refused_until_it_is_named():
    with pytest.raises(InputError, match=r"name the file data\.csv.*head the column CONC"):
        pred(DATA, ERROR=LOGGED)
    assert_allclose(pred(ERROR=LOGGED), TYPICAL)
    assert_allclose(fitted(ERROR=LOGGED).predictions["observed"], np.exp([16, 11, 3]))


@pytest.mark.parametrize("mean", ["LOG10(F)", "LOG(F)/LOG(10)", "SQRT(F)"])
def test_a_prediction_on_another_scale_is_not_compared_with_plain_levels(mean):
    with pytest.raises(InputError, match=r"Write Y with LOG\(F\)"):
        pred(ERROR=f"Y={mean}+EPS(1)")


def test_a_covariate_in_an_unusual_unit_needs_the_streams_own_declared():
    cohort = "ID,TIME,AMT,DV,WT [g]\n1,0,1000,,70000\n1,1,,16,\n"
    with pytest.raises(InputError, match=r"WT.*is in g.*Declare the stream's unit"):
        pred(cohort, **BY_WEIGHT)
    assert_allclose(
        pred(cohort, units='[covariates]\nWT = { unit = "kg" }', **BY_WEIGHT), TYPICAL[0]
    )


def test_sex_in_words_needs_the_streams_numbers():
    records = {"INPUT": "ID TIME AMT DV SEX", "PK": "CL=5*SEX*EXP(ETA(1))\nV=50\nS1=V"}
    cohort = "ID,TIME,AMT,CONC,SEX\n1,0,1000,,M\n1,1,,16,M\n"
    with pytest.raises(InputError, match="Write the numbers"):
        pred(cohort, **records)
    assert_allclose(pred(cohort.replace(",M", ",1"), **records), TYPICAL[0])


def test_a_streams_female_is_derived_from_sex_in_words():
    records = {"INPUT": "ID TIME AMT DV FEMALE", "PK": "CL=5*FEMALE*EXP(ETA(1))\nV=50\nS1=V"}
    assert_allclose(pred("ID,TIME,AMT,CONC,SEX\n1,0,1000,,F\n1,1,,16,F\n", **records), TYPICAL[0])


def test_outputs_are_told_apart_by_any_comparison():
    error = "IPRED=A(2)/S2\nIF (FLAG.GT.2) IPRED=A(3)/S3\nY=IPRED*(1+EPS(1))"
    path = stream(**METABOLITE | {"INPUT": "ID TIME AMT DV FLAG", "ERROR": error})
    assert tdmjax.load_model(path).output_column == "FLAG"


def test_regimens_do_not_freeze_a_clearance_that_follows_the_records_time():
    path = stream(PK="CL=(5+TIME/99)*EXP(ETA(1))\nV=50\nS1=V")
    with pytest.raises(InputError, match="takes the time from each record"):
        tdmjax.regimens(path, doses=500, intervals=24, target_peak=(5, 15), progress=False)
