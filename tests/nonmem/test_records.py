"""Estimates, data rules and refusals, none of which needs a fit."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tests.model.writing import individual
from tests.nonmem.streams import DATA, RECORDS, stream

TWO_ETAS = "CL=THETA(1)*EXP(ETA(1))\nV=THETA(2)*EXP(ETA(2))\nS1=V"


def loaded(**records):
    return tdmjax.load_model(stream(**records))


@pytest.mark.parametrize(
    ("omega", "expected"),
    [
        ("0.09 ; CL\n 0.16 FIX ; V", [0.09, 0, 0.16]),
        ("DIAGONAL(2) (0.3 SD) (.16)", [0.09, 0, 0.16]),
        ("(0.09)x2", [0.09, 0, 0.09]),
        ("BLOCK(2) 9E-2, 0.06 1.6D-1", [0.09, 0.06, 0.16]),
        ("BLOCK(2) SD CORRELATION 0.3 0.5 0.4", [0.09, 0.06, 0.16]),
        ("BLOCK(2) CHOLESKY 0.3 0.2 0.1", [0.09, 0.06, 0.05]),
        ("BLOCK(2) VALUES(0.09, 0.01)", [0.09, 0.01, 0.09]),
        ("BLOCK(1) 0.09\n$OMEGA BLOCK(1) SAME", [0.09, 0, 0.09]),
        ("0.09\n$OMEGA 0 FIXED", [0.09, 0, 0]),
    ],
)
def test_each_way_to_write_omega(omega, expected):
    assert_allclose(loaded(PK=TWO_ETAS, OMEGA=omega).omega[np.tril_indices(2)], expected)


@pytest.mark.parametrize(
    "theta", ["5 50", "(0,5,10) (50 FIX)", "(0 5) FIX\n$THETA (-INF, 5E1, INF)", "CL=(0,5) V=50"]
)
def test_each_way_to_write_theta(theta):
    assert individual(loaded(THETA=theta)) == {"CL": 5, "V": 50}


def test_final_estimates_beside_the_stream_replace_its_own():
    Path("run1.ext").write_text(
        "TABLE NO. 1\nITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OBJ\n"
        "0 5 50 .04 .09 9\n-1000000000 6 60 .01 .25 1\n-1000000001 1 1 1 1 0\n"
    )
    model = loaded()
    assert individual(model) == {"CL": 6, "V": 60}
    assert (model.omega.item(), model.error.proportional_sd) == pytest.approx((0.25, 0.1))


@pytest.mark.parametrize(
    ("code", "clearance"),
    [
        ("CL=-2**2+9", 5),
        ("CL=2**3**2/128", 4),
        ("CL=1/2*10", 5),
        ("cl = 2 &\n + 1.d0 ; remark", 3),
        ("CL=1\nIF(WT>60.AND..NOT.WT>=80)CL=CL+1", 2),
        ("IF (WT.LT.50.) THEN\nCL=1\nELSE IF (WT/=70) THEN\nCL=2\nELSE\nCL=3\nEND IF", 3),
        ("MU_1=LOG(THETA(1))\nCL=DEXP(MU_1)*MIN(WT,2,3)", 10),
    ],
)
def test_code_means_what_fortran_would(code, clearance):
    model = loaded(INPUT="ID TIME AMT DV WT", PK=f"{code}\nV=50*WT/70*EXP(ETA(1))\nS1=V")
    given = dict.fromkeys(model.covariates, 70)
    assert individual(model, **given)["CL"] == pytest.approx(clearance)


def test_abbreviations_are_replaced():
    code = "CL=THETA(CL)*EXP(ETA(CL))\nV=THETA(V)\nS1=V"
    model = loaded(
        ABBREVIATED="REPLACE THETA(CL,V)=THETA(1,2)\n$ABBR REPLACE ETA(CL)=ETA(1)", PK=code
    )
    assert individual(model, [np.log(2)]) == pytest.approx({"CL": 10, "V": 50})


FLAGGED = "ID,TIME,AMT,DV,FLAG\n1,0,1000,.,0\n1,1,.,16,1\n1,2,.,14,2\nC,3,.,9,0\n1,4,.,8,0\n"


@pytest.mark.parametrize(
    ("rules", "times"),
    [
        ("IGNORE=@", [0, 1, 2, 4]),
        ("IGN=@ IGN=(FLAG.EQ.1)", [0, 2, 4]),
        ("IGNORE=@ IGNORE=(FLAG.GT.1, TIME.EQN.4.0)", [0, 1]),
        ("IGNORE=@ ACCEPT=(FLAG==0)", [0, 4]),
    ],
)
def test_rows_are_chosen_as_data_says(rules, times):
    path = stream(FLAGGED, INPUT="ID TIME AMT DV FLAG", DATA=f"data.csv {rules}")
    assert tdmjax.check(path).cohort.events["time"].tolist() == times


def test_dates_clock_times_synonyms_and_dropped_columns():
    data = "7 x 12/31/1999 20:00 1000 .\n7 y 1/1/2000 8:30 . 6\n"
    events = tdmjax.check(
        stream(data, INPUT="ID SITE=DROP DATE=DROP TIME DOSE=AMT DV=CONC")
    ).cohort.events
    assert events["time"].tolist() == [0, 12.5]
    assert (events["amt"][0], events["dv"][1]) == (1000, 6)


def test_quotes_and_empty_rows_change_nothing():
    quoted = "".join('"' + line.replace(",", '","') + '"\r\n,,,\r\n' for line in DATA.split())
    clean = tdmjax.check(stream()).cohort.events.drop(columns="row")
    assert tdmjax.check(stream(quoted)).cohort.events.drop(columns="row").equals(clean)


def test_a_header_in_another_order_than_input_is_noted():
    checked = tdmjax.check(stream(DATA.replace("AMT,DV", "DV,AMT")))
    assert "in another order" in " ".join(checked.account.notes)


def test_an_id_that_returns_is_another_individual():
    data = "".join(f"{name},0,1000,.\n{name},1,.,16\n" for name in (1, 2, 1))
    assert len(tdmjax.check(stream(data)).cohort.courses) == 3


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ({"MIX": "NSPOP=2"}, r"\$MIX, line 13"),
        ({"PK": RECORDS["PK"] + "\nMTIME(1)=2"}, r"line 8.*MTIME"),
        ({"PK": RECORDS["PK"] + '\n" CALL MINE(CL)'}, r"line 8.*Fortran"),
        ({"PK": RECORDS["PK"] + "\nDO WHILE (CL.GT.1)\nCL=CL/2\nENDDO"}, "line 8"),
        ({"PK": "CL=THETA(3)\nV=1"}, r"line 5.*THETA"),
        ({"PK": "CL=WEIGHT\nV=1"}, r"line 5.*WEIGHT"),
        ({"PK": "V=1"}, "needs CL"),
        ({"PK": "CL=1\nV=" + "(" * 900 + "1" + ")" * 899}, "line 6"),
        ({"PK": "IF (TIME.GT.1) THEN\n" * 60 + "CL=1\n" + "ENDIF\n" * 60}, "50"),
        ({"PK": "CL=1\n" * 6000}, "5,000 lines"),
        ({"ERROR": "X=F"}, "does not set Y"),
        ({"SUBROUTINES": "ADVAN1 OTHER=mine.f90"}, r"line 4.*OTHER"),
        ({"OMEGA": "BLOCK(2) 1 2 1"}, r"\$OMEGA, line 10"),
        ({"DATA": "data.csv IGNORE=(DAY.EQ.1)"}, "line 3"),
    ],
)
def test_what_is_not_understood_is_refused_with_its_place(records, words):
    with pytest.raises(tdmjax.InputError, match=rf"(?s)run1\.mod.*{words}"):
        loaded(**records)


def test_text_where_data_needs_a_number_is_refused_with_its_line():
    with pytest.raises(tdmjax.InputError, match=r"(?s)data\.csv.* 4\b.*TIME"):
        tdmjax.fit(stream(DATA.replace("1,5,", "1,five,")), progress=False)
