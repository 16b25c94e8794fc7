"""What a stream predicts, against matrix exponentials, SciPy's solver and worked values."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import norm

import tdmjax
from tests.nonmem.streams import LEVELS, TIMES, TYPICAL, amounts, fitted, pred, stream

ONE, TWO = {(1, 0): 0.1}, {(1, 0): 0.1, (1, 2): 0.2, (2, 1): 0.25}
THREE = TWO | {(1, 3): 0.04, (3, 1): 0.02}
ROOTS = np.sort(np.roots([1, -0.55, 0.025]))[::-1]
AOB = (ROOTS[0] - 0.25) / (0.25 - ROOTS[1])
CUBIC = np.sort(-np.linalg.eigvals([[-0.34, 0.25, 0.02], [0.2, -0.25, 0], [0.04, 0, -0.02]]))
EXPONENTS = "ALPHA={:.15f};BETA={:.15f}"


def oral(constants):
    return {(1, 2): 1.5} | {(a + 1, b and b + 1): k for (a, b), k in constants.items()}


@pytest.mark.parametrize(
    ("routine", "lines", "constants"),
    [
        ("ADVAN1", "K=0.1", ONE),
        ("ADVAN2 TRANS2", "CL=5;V=50", oral(ONE)),
        ("ADVAN3 TRANS1", "K=0.1;K12=0.2;K21=0.25", TWO),
        ("ADVAN3 TRANS3", "CL=5;V=50;Q=10;VSS=90", TWO),
        ("ADVAN3 TRANS4", "CL=5;V1=50;Q=10;V2=40", TWO),
        ("ADVAN3 TRANS5", EXPONENTS.format(*ROOTS) + f";AOB={AOB:.15f}", TWO),
        ("ADVAN4 TRANS6", EXPONENTS.format(*ROOTS) + ";K32=0.25", oral(TWO)),
        ("ADVAN=ADVAN4, TRANS=TRANS4", "CL=5;V2=50;Q=10;V3=40", oral(TWO)),
        ("ADVAN11 TRANS4", "CL=5;V1=50;Q2=10;V2=40;Q3=2;V3=100", THREE),
        ("ADVAN11 TRANS6", (EXPONENTS + ";GAMMA={:.15f};K21=.25;K31=.02").format(*CUBIC), THREE),
        ("ADVAN12", "K=.1;K23=.2;K32=.25;K24=.04;K42=.02", oral(THREE)),
    ],
)
def test_each_closed_form_under_each_parameterisation(routine, lines, constants):
    central = 1 if (1, 0) in constants else 2
    code = f"{lines};KA=1.5;S{central}=50*EXP(ETA(1))".replace(";", "\n")
    expected = amounts(constants, 4)[:, central] / 50
    assert_allclose(pred(SUBROUTINES=routine, PK=code), expected, rtol=1e-9)
    assert tdmjax.load_model("run1.mod").structure.equations is None


@pytest.mark.parametrize(
    ("routine", "lines", "equations"),
    [
        ("ADVAN5", "K12=1.5\nK2T0=.1\nK23=.2\nK32=.25", None),
        (
            "ADVAN13 TOL=9",
            "KA=1.5",
            "DADT(1)=-KA*A(1)\nDADT(2)=KA*A(1)-.3*A(2)+A(3)/4\nDADT(3)=.2*A(2)-A(3)/4",
        ),
    ],
)
def test_a_linear_general_model_takes_the_closed_form(routine, lines, equations):
    found = pred(
        SUBROUTINES=routine,
        MODEL="COMP=(DEPOT) COMP=(CENTRAL) COMP=(TISSUE)",
        PK=lines + "\nS2=50*EXP(ETA(1))",
        DES=equations,
    )
    assert_allclose(found, amounts(oral(TWO), 3)[:, 2] / 50, rtol=1e-9)
    assert tdmjax.load_model("run1.mod").structure.equations is None


def test_michaelis_menten_elimination_agrees_with_its_implicit_solution():
    found = pred(SUBROUTINES="ADVAN10", PK="VM=60*EXP(ETA(1))\nKM=200\nS1=50")
    left = [
        brentq(lambda a, t=t: 1000 - a + 200 * np.log(1000 / a) - 60 * t, 1e-9, 1000) for t in TIMES
    ]
    assert_allclose(found, np.array(left) / 50, rtol=2e-5)


METABOLITE = {
    "INPUT": "ID TIME AMT DV CMT",
    "SUBROUTINES": "ADVAN6 TOL=6",
    "MODEL": "COMP(GUT,DEFDOSE) COMP(PARENT,DEFOBS) COMP(METAB)",
    "PK": "VM=THETA(1)*20*EXP(ETA(1))\nS2=THETA(2)\nS3=30",
    "DES": "C=A(2)/S2\nDADT(1)=-A(1)\nDADT(2)=A(1)-VM*C/(5+C)\nDADT(3)=VM*C/(5+C)-0.2*A(3)",
    "ERROR": "IF (CMT.EQ.2) THEN\nY=F*(1+EPS(1))\nELSE\nY=F+EPS(2)\nENDIF",
    "SIGMA": "0.04 0.5",
}
BOTH = "1,0,1000,.,1\n1,1,.,12,2\n1,1,.,1,3\n1,5,.,14,2\n1,5,.,6,3\n1,20,.,1,2\n1,20,.,5,3\n"


def parent_and_metabolite(eta):
    def rates(_, a):
        formed = 100 * np.exp(eta) * a[1] / (250 + a[1])
        return -a[0], a[0] - formed, formed - 0.2 * a[2]

    solved = solve_ivp(rates, (0, 20), [1000, 0, 0], "LSODA", TIMES, rtol=1e-10, atol=1e-10)
    return (solved.y[1:].T / [50, 30]).ravel()


def test_a_parent_and_its_metabolite_are_fitted_together_with_their_own_errors():
    def objective(eta):
        mean = parent_and_metabolite(eta)
        variance = np.where(np.arange(6) % 2, 0.5, 0.04 * mean**2)
        return (
            np.log(variance) + (mean - [12, 1, 14, 6, 1, 5]) ** 2 / variance
        ).sum() + eta**2 / 0.09

    result = fitted(BOTH, **METABOLITE)
    assert_allclose(result.predictions["pred"], parent_and_metabolite(0), rtol=2e-5)
    mode = minimize_scalar(objective, bounds=(-1, 1), options={"xatol": 1e-7}).x
    assert result.parameters["eta_1"].item() == pytest.approx(mode, abs=1e-4)


@pytest.mark.parametrize(("output", "first"), [(None, 2), ("3", 3)])
def test_a_study_forecasts_one_output(output, first):
    options = {"methods": "population", "levels": "all", "occasion_hours": 1, "output": output}
    result = tdmjax.study(stream(BOTH, **METABOLITE), **options, report=False, progress=False)
    assert_allclose(result.forecasts["forecast"], parent_and_metabolite(0)[first::2], rtol=2e-4)


def test_a_method_whose_mathematics_does_not_carry_over_refuses_by_name():
    with pytest.raises(tdmjax.InputError, match=r"kalman.*one residual error"):
        tdmjax.study(stream(BOTH, **METABOLITE), methods="kalman", progress=False)


@pytest.mark.parametrize(("rate", "line"), [(-2, "D1=4"), (-1, "R1=125")])
def test_a_modelled_input_with_a_lag_and_a_fraction(rate, line):
    data = f"1,0,1000,.,{rate}\n1,1,.,16,.\n1,5,.,11,.\n1,20,.,3,.\n"
    code = f"CL=5*EXP(ETA(1))\nV=50\nS1=V\nF1=0.5\nALAG1=0.5\n{line}"
    running = np.minimum(TIMES - 0.5, 4)
    expected = 25 * (1 - np.exp(-0.1 * running)) * np.exp(-0.1 * (TIMES - 0.5 - running))
    assert_allclose(pred(data, INPUT="ID TIME AMT DV RATE", PK=code), expected, rtol=1e-9)


def test_a_value_is_kept_from_the_record_that_set_it():
    code = "IF (NEWIND.NE.2) LAST=0\nIF (AMT.GT.0) LAST=AMT\nCL=5*EXP(ETA(1))\nV=50\nS1=V*LAST/1000"
    data = "1,0,1000,.\n1,1,.,16\n1,2,500,.\n1,5,.,11\n"
    expected = [20 * np.exp(-0.1), 2 * (20 * np.exp(-0.5) + 10 * np.exp(-0.3))]
    assert_allclose(pred(data, PK=code), expected, rtol=1e-9)


def test_between_two_records_the_later_ones_covariate_holds():
    data = "1,0,1000,.,70\n1,1,.,16,70\n1,5,.,11,140\n"
    found = pred(data, INPUT="ID TIME AMT DV WT", PK="CL=WT/14*EXP(ETA(1))\nV=50\nS1=V")
    assert_allclose(found, 20 * np.exp([-0.1, -0.9]), rtol=1e-9)


def mode_of(deviances):
    def objective(eta):
        return deviances(20 * np.exp(-0.1 * np.exp(eta) * TIMES)).sum() + eta**2 / 0.09

    return minimize_scalar(objective, bounds=(-2, 2), options={"xatol": 1e-9}).x


def test_a_log_transformed_dv_is_reported_on_its_natural_scale():
    rows = "".join(f"1,{t},.,{np.log(y):.12f}\n" for t, y in zip(TIMES, LEVELS, strict=True))
    error = "IPRED=-5\nIF (F.GT.0) IPRED=LOG(F)\nW=THETA(3)\nY=IPRED+W*EPS(1)"
    result = fitted("1,0,1000,.\n" + rows, ERROR=error, THETA="5 50 .2", SIGMA="1 FIX")
    assert_allclose(result.predictions[["observed", "pred"]].T, [LEVELS, TYPICAL], rtol=1e-9)
    mode = mode_of(lambda f: np.log(LEVELS / f) ** 2 / 0.04)
    assert result.parameters["eta_1"].item() == pytest.approx(mode, abs=1e-6)


@pytest.mark.parametrize("test", ["DV.LT.LLOQ", "BLQ.EQ.1"])
def test_m3_takes_the_chance_of_lying_below_the_limit(test):
    error = (
        f"LLOQ=2\nW=SQRT(.25+.04*F**2)\nIF ({test}) THEN\nF_FLAG=1\nY=PHI((LLOQ-F)/W)\n"
        "ELSE\nF_FLAG=0\nY=F+W*EPS(1)\nENDIF"
    )
    data = "1,0,1000,.,0\n1,1,.,16,0\n1,5,.,11,0\n1,20,.,0,1\n"
    result = fitted(data, INPUT="ID TIME AMT DV BLQ", ERROR=error, SIGMA="1 FIX")

    def deviances(f):
        sd = np.sqrt(0.25 + 0.04 * f**2)
        return -2 * np.append(norm.logpdf(LEVELS, f, sd)[:2], norm.logcdf(2, f, sd)[2])

    assert result.parameters["eta_1"].item() == pytest.approx(mode_of(deviances), abs=1e-6)


def test_without_interaction_the_variance_is_that_of_the_typical_patient():
    found = fitted(ESTIMATION="METHOD=COND").parameters["eta_1"].item()
    mode = mode_of(lambda f: (LEVELS - f) ** 2 / (0.2 * TYPICAL) ** 2)
    assert found == pytest.approx(mode, abs=1e-6)


def test_declared_units_change_the_tables_but_not_the_objective():
    plain = fitted()
    declared = fitted(units='[units]\ndose = "ug"\nlevel = "ng/mL"\ntime = "day"')
    assert_allclose(declared.predictions[["time", "pred"]].T, [24 * TIMES, TYPICAL / 1000])
    assert_allclose(declared.parameters[["eta_1", "ofv"]], plain.parameters[["eta_1", "ofv"]], 1e-6)


def test_an_ordinary_cohort_is_read_by_its_headings_and_units():
    Path("cohort.csv").write_text(
        "id;weight_ratio;dv [ug/mL];amt [g];time\nA;2;;1;0\nA;2;16;;1\nA;2;11;;5\nA;2;3;;20\n"
    )
    code = "CL=2.5*WEIGHT_RATIO*EXP(ETA(1))\nV=50\nS1=V/1000"
    records = {"INPUT": "ID TIME AMT DV WEIGHT_RATIO", "PK": code}
    with pytest.raises(tdmjax.InputError, match=r"run1\.units\.toml"):
        tdmjax.fit("cohort.csv", stream(**records), progress=False)
    model = stream(units='[units]\ndose = "mg"\nlevel = "ng/mL"', **records)
    found = tdmjax.fit("cohort.csv", model, progress=False).predictions
    assert_allclose(found[["observed", "pred"]].T, [LEVELS, TYPICAL], rtol=1e-9)


def test_the_model_file_of_a_stream_predicts_the_same():
    found = pred(BOTH, **METABOLITE)
    Path("run1.toml").write_text(tdmjax.load_model("run1.mod").text)
    Path("cohort.csv").write_text("ID,TIME,AMT,DV,CMT\n" + BOTH)
    again = tdmjax.fit("cohort.csv", "run1.toml", progress=False).predictions["pred"]
    assert_allclose(again, found, rtol=1e-12)
