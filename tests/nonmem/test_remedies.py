"""Each refusal of a stream or its data, and then the same with its remedy followed."""

from pathlib import Path

import pytest

import tdmjax
from tests.model.writing import individual
from tests.nonmem.streams import DATA, RECORDS, stream

PK = RECORDS["PK"]
GENERAL = {"SUBROUTINES": "ADVAN6", "MODEL": "COMP=(CENTRAL)", "DES": "DADT(1)=-CL/V*A(1)"}
LABELLED = PK.replace("THETA(1)", "THETA(CL)")
FLAGGED = {"INPUT": "ID TIME AMT DV FLAG"}


def after(line):
    return {"PK": f"{PK}\n{line}"}


def data(options):
    return FLAGGED | {"DATA": f"data.csv {options}"}


STREAMS = [
    (
        "Write 4, or 4 TO 7",
        {"ABBREVIATED": "REPLACE THETA(CL,V)=THETA(1 UPTO 2)", "PK": LABELLED},
        {"ABBREVIATED": "REPLACE THETA(CL,V)=THETA(1 TO 2)", "PK": LABELLED},
    ),
    ("a number for each label", {"ABBREVIATED": "REPLACE THETA(CL,V,Q)=THETA(1,2)"}, {}),
    ("Define it, or add it to $INPUT", after("V=V*FLAG**0"), after("FLAG=1\nV=V*FLAG**0")),
    ("no ENDIF. Add one", after("IF (V.GT.99) THEN\nV=1"), after("IF (V.GT.99) THEN\nV=1\nENDIF")),
    ("no IF ... THEN is open", after("ELSE"), {}),
    ("Write the model without it", after("MTIME(1)=2"), {}),
    ("Give a number from 1 to 2", after("V=THETA(3)"), after("V=THETA(2)")),
    ("Use IPRED", {"ERROR": "Y=F+DV*EPS(1)"}, {"ERROR": "IPRED=F\nY=F+IPRED*EPS(1)"}),
    (
        "Use $DES",
        GENERAL | after("CL=CL/(1+A(1))"),
        GENERAL | {"DES": "DADT(1)=-CL/(1+A(1))/V*A(1)"},
    ),
    ("Set it first", after("X=X+ETA(1)\nV=V+X"), after("X=0\nX=X+ETA(1)\nV=V+X")),
    ("no ADVAN from 1 to 15", {"SUBROUTINES": "TRANS2"}, {}),
    ("has no TRANS4", {"SUBROUTINES": "ADVAN1 TRANS4"}, {}),
    ("$DES goes with", GENERAL | {"SUBROUTINES": "ADVAN5"}, GENERAL),
    ("from 1 to 30 compartments", GENERAL | {"MODEL": "NCOMP=31"}, GENERAL | {"MODEL": "NCOMP=1"}),
    (
        "Remove INITIALOFF",
        GENERAL | {"MODEL": "COMP=(CENTRAL) COMP=(U INITIALOFF)"},
        GENERAL | {"MODEL": "COMP=(CENTRAL) COMP=(U)"},
    ),
    ("attribute that is not", GENERAL | {"MODEL": "COMP=(CENTRAL EXCLUDE)"}, GENERAL),
    ("as COMP=(NAME)", GENERAL | {"MODEL": "CENTRAL"}, GENERAL),
    (
        "needs KA. Set it in $PK",
        {"SUBROUTINES": "ADVAN2 TRANS2"},
        {"SUBROUTINES": "ADVAN2 TRANS2"} | after("KA=1\nS2=V"),
    ),
    ("Give the data's path", {"DATA": ""}, {}),
    ("such as (FLAG.EQ.1)", data("IGNORE=(FLAG)"), data("IGNORE=(FLAG.EQ.1)")),
    (
        "Part tests with commas",
        data("IGNORE=(FLAG.EQ.1.OR.FLAG.EQ.2)"),
        data("IGNORE=(FLAG.EQ.1,FLAG.EQ.2)"),
    ),
    ("Use one of the two", data("IGNORE=(FLAG=1) ACCEPT=(FLAG=2)"), data("ACCEPT=(FLAG=2)")),
    ("Remove it, and prepare", data("TRANSLATE=(TIME/24)"), data("")),
    ("Label that column", {"INPUT": "ID TIME AMT CONC"}, {"INPUT": "ID TIME AMT CONC=DV"}),
    ("Write CONT=DROP", {"INPUT": "ID TIME AMT DV CONT"}, {"INPUT": "ID TIME AMT DV CONT=DROP"}),
    ("labels two columns", {"INPUT": "ID TIME AMT DV TIME"}, {"INPUT": "ID TIME AMT DV TIME=DROP"}),
    ("(lower, value, upper)", {"THETA": "(0,5,9,9) 50"}, {"THETA": "(0,5,9) 50"}),
    ("within its bounds", {"THETA": "(6,5) 50"}, {"THETA": "(4,5) 50"}),
    ("needs 3 numbers", {"OMEGA": "BLOCK(2) .09 .1"}, {"OMEGA": "BLOCK(2) .09 0 .1"}),
    ("a variance is negative", {"OMEGA": "-.09"}, {}),
    ("Check its covariances", {"OMEGA": "BLOCK(2) .09 .1 .1"}, {"OMEGA": "BLOCK(2) .09 .01 .1"}),
    (
        "a block of its size before",
        {"OMEGA": "BLOCK(1) SAME"},
        {"OMEGA": "BLOCK(1) .09\n$OMEGA BLOCK(1) SAME"},
    ),
    ("Remove it and its values", {"PRIOR": "NWPRI"}, {}),
    ("Write the values in", {"MSFI": "run0.msf", "THETA": None}, {}),
    ("or correct its name", {"THETA": None, "TEHTA": "5 50"}, {}),
    ("Keep one in each stream", {"ESTIMATION": "\n$PROBLEM again"}, {}),
    ("nothing follows", after("V=V &"), after("V=V")),
    ("Give a whole control stream", {"ERROR": None}, {}),
    ("Split it", after("V=V" + "+0" * 1100), after("V=V" + "+0" * 550 + "\nV=V" + "+0" * 550)),
    ("Give it an EPS", {"ERROR": "Y=F"}, {"ERROR": "Y=F+EPS(1)"}),
    ("such as Y = F + F * EPS(1)", {"ERROR": "X=F"}, {"ERROR": "X=F\nY = F + F * EPS(1)"}),
    ("Put text in quotes", {"units": "drug = none"}, {"units": 'drug = "none"'}),
    ("cannot be declared so", {"units": 'dose = "mg"'}, {"units": '[units]\ndose = "mg"'}),
]
TEXT = "1,0,1000,.,a\n1,1,.,16,0\n"
SWITCHED = "1,0,1000,.,1\n1,1,.,16,1\n1,2,.,.,-1\n"
DATED = "1,0,1000,.,30/1/2020\n1,1,.,16,30/1/2020\n"
FILES = [
    ("in order of time", {"data": "1,5,1000,.\n1,1,.,16\n"}, {"data": "1,0,1000,.\n1,1,.,16\n"}),
    (
        "write FLAG=DROP",
        FLAGGED | {"data": TEXT},
        {"data": TEXT, "INPUT": "ID TIME AMT DV FLAG=DROP"},
    ),
    ("needs IGNORE=@", {"DATA": "data.csv"}, {}),
    (
        "IGNORE such rows first",
        data("IGNORE=(FLAG.GT.1)") | {"data": TEXT.replace(",a", ",0") + "1,2,.,9,a"},
        data("IGNORE=(FLAG.EQ.a,FLAG.GT.1)") | {"data": TEXT.replace(",a", ",0") + "1,2,.,9,a"},
    ),
    (
        "Leave such rows out",
        {"data": SWITCHED, "INPUT": "ID TIME AMT DV CMT"},
        {"data": SWITCHED, "INPUT": "ID TIME AMT DV CMT", "DATA": "data.csv IGNORE=(CMT.LT.0)"},
    ),
    (
        "give ln(level)",
        {"data": "1,0,1000,.\n1,1,.,60\n", "ERROR": "Y=LOG(F)+EPS(1)"},
        {"data": "1,0,1000,.\n1,1,.,4.09\n", "ERROR": "Y=LOG(F)+EPS(1)"},
    ),
    ("Check IGNORE and ACCEPT", {"DATA": "data.csv IGNORE=@ ACCEPT=(ID.EQ.2)"}, {}),
    ("Put it there", {"DATA": "absent.csv"}, {}),
    (
        "label the column otherwise",
        {"data": DATED, "INPUT": "ID TIME AMT DV DATE=DROP"},
        {"data": DATED, "INPUT": "ID TIME AMT DV DAT1=DROP"},
    ),
]


def refused(read, words, records):
    with pytest.raises(tdmjax.InputError) as refusal:
        read(stream(**records))
    assert words in str(refusal.value)


@pytest.mark.parametrize(("words", "faulty", "mended"), STREAMS, ids=[x[0] for x in STREAMS])
def test_a_stream_that_is_mended_as_advised_has_its_clearance(words, faulty, mended):
    refused(tdmjax.load_model, words, faulty)
    model = tdmjax.load_model(stream(**mended))
    assert model.structure.equations or individual(model)["CL"] == pytest.approx(5)


@pytest.mark.parametrize(("words", "faulty", "mended"), FILES, ids=[x[0] for x in FILES])
def test_data_that_are_mended_as_advised_keep_their_dose(words, faulty, mended):
    refused(lambda path: tdmjax.fit(path, progress=False), words, faulty)
    checked = tdmjax.check(stream(**mended))
    assert checked.passed
    assert checked.cohort.events["amt"].sum() == 1000


def test_the_estimates_of_another_run_are_moved_away():
    ext = Path("run1.ext")
    ext.write_text("TABLE\nITERATION THETA1 OBJ\n-1000000000 6 1\n")
    refused(tdmjax.load_model, "Move it away", {})
    ext.rename("other.ext")
    assert individual(tdmjax.load_model("run1.mod"))["CL"] == 5


def test_data_that_are_elsewhere_are_given_as_the_cohort():
    Path("mine.csv").write_text(DATA)
    assert tdmjax.check("mine.csv", stream(DATA="absent.csv IGNORE=@")).usable["levels"] == 3
