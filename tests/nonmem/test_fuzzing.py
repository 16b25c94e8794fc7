"""Seeded streams, damaged or made at random: each is a right model or a clear error."""

import math
import random
import re
from pathlib import Path

import pytest

import tdmjax
from tests.model.writing import individual
from tests.nonmem.streams import stream, text_of
from tests.nonmem.test_kinetics import METABOLITE

BUSY = {
    "INPUT": "ID DAT2=DROP TIME AMT RATE CONC=DV WT OCC BLQ",
    "DATA": "'data.csv' IGNORE=# IGNORE=(WT.LT.3,OCC.EQ.9) RECORDS=100",
    "SUBROUTINES": "ADVAN4 TRANS4",
    "ABBREVIATED": "REPLACE ETA(OCC_CL)=ETA(3,4)",
    "PK": "IF (NEWIND.LE.1) LAST=0\nIF (AMT.GT.0) THEN\nLAST=TIME\nELSEIF (WT>2) THEN\nX=1\nENDIF\n"
    "CL=THETA(1)*(WT/70)**.75*EXP(ETA(1)+ETA(OCC_CL))\nV2=THETA(2)+ETA(2)\nQ=2\nV3=30\n"
    "KA=1+LAST/100\nD1=2\nALAG1=.5\nS2=V2/1000",
    "ERROR": "W=SQRT(SIGMA(1,1)+F**2/25)\nF_FLAG=0\nY=F+W*EPS(1)\n"
    "IF (BLQ.EQ.1) THEN\nF_FLAG=1\nY=PHI((2-F)/W)\nENDIF",
    "OMEGA": "BLOCK(2) CORR .1 .2 .1\n$OMEGA BLOCK(1) .02\n$OMEGA BLOCK SAME",
    "SIGMA": "1 FIX",
}
GENERAL = {
    "SUBROUTINES": "ADVAN7",
    "MODEL": "NCOMP=3 COMP=(A DEFDOSE) COMP=(B) COMP=(C DEFOBS)",
    "PK": "K12=THETA(1)\nK23=K12\nK30=EXP(ETA(1))\nS3=THETA(2)\nA_0(3)=1",
    "ERROR": "Y=LOG(F+1E-9)+ERR(1)",
}
STREAMS = [re.findall(r"\w+|\*\*|[\s\S]", text_of(**x)) for x in ({}, METABOLITE, BUSY, GENERAL)]
ODD = ["0", "-1", "99", "1E999", "1E-999", "9" * 400, "()", "\0", "é", "&", ";", "T", "A(9)", "INF"]


def damaged(rng):
    tokens = list(rng.choice(STREAMS))
    for _ in range(rng.choice([1, 1, 2, 4])):
        place, other = rng.randrange(len(tokens)), rng.choice(rng.choice([*STREAMS, ODD, ODD]))
        tokens[place : place + rng.choice([0, 1, 1, 1, 5])] = rng.choice([[], [other], [other]])
    return "".join(tokens)


def refusal(text):
    Path("run1.mod").write_text(text)
    try:
        tdmjax.load_model("run1.mod")
    except tdmjax.InputError as error:
        return str(error)
    return None


def test_a_damaged_stream_is_a_model_or_an_error_that_names_it():
    assert not any(refusal("".join(tokens)) for tokens in STREAMS)
    rng = random.Random(14)
    refusals = [refusal(damaged(rng)) for _ in range(1500)]
    assert all("run1.mod" in message for message in filter(None, refusals))
    assert 100 < refusals.count(None) < 1000


def expression(rng, depth=3):
    """Text that Fortran and Python read alike. Brackets are rare, so that precedence is tested."""
    if depth == 0:
        return rng.choice(["WT", "X", "CL", "2.", ".5", "3"])
    a, b = (expression(rng, rng.randrange(depth)) for _ in "ab")
    forms = ["{}+{}", "{}-{}", "{}*{}", "{}/(1+ABS({}))", "(-{}+{})", "MAX({},{})"]
    return rng.choice([*forms, "SQRT(ABS({}))**.5*{}", "{}/WT**2/3.*{}"]).format(a, b)


def statements(rng, depth=2):
    """The same lines for NONMEM and for Python."""
    for _ in range(rng.randint(1, 3)):
        if depth == 0 or rng.random() < 0.6:
            yield (f"{rng.choice(['X', 'CL'])}={expression(rng)}",) * 2
            continue
        test = f"{expression(rng, 1)} > {expression(rng, 1)}+.123 or WT < 1 and X > 0"
        written = test.replace(">", ".GT.").replace("or", ".OR.").replace("and", ".AND.")
        for opening in ((f"IF ({written}) THEN", f"if {test}:"), ("ELSE", "else:")):
            yield opening
            yield from ((theirs, " " + ours) for theirs, ours in statements(rng, depth - 1))
        yield "ENDIF", ""


def test_random_code_computes_what_python_does():
    rng = random.Random(15)
    for _ in range(100):
        theirs, ours = ("\n".join(x) for x in zip(*statements(rng), strict=True))
        code = f"X=1\nCL=2\n{theirs}\nCL=WT+ABS(CL+X)\nV=EXP(ETA(1))\nS1=V"
        model = tdmjax.load_model(stream(INPUT="ID TIME AMT DV WT", PK=code))
        for weight in (0.7, 2.9):
            names = {"WT": weight, "X": 1, "CL": 2, "ABS": abs, "MAX": max, "SQRT": math.sqrt}
            exec(ours, names)
            found = individual(model, **dict.fromkeys(model.covariates, weight))["CL"]
            assert found == pytest.approx(weight + abs(names["CL"] + names["X"])), code
