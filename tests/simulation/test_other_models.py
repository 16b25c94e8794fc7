"""Cohorts under a model's own regimen, covariates and units, and the models that are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import tdmjax
from tdmjax.commands.simulate import simulate
from tdmjax.errors import InputError

REGIMEN = "[monitoring]\ndose = 5\ninterval = 12\n"
STREAM = """$PROBLEM
$INPUT ID TIME AMT RATE DV WT SEX APGR OCC
$DATA absent.csv
$SUBROUTINES ADVAN1 TRANS2
$PK
CL = THETA(1) * WT * 0.8**SEX * APGR / 10 * (1 + OCC / 10) * (1 + ID / 100) * EXP(ETA(1))
V = THETA(2) * WT
D1 = 0.1
S1 = V / 1000
$ERROR
Y = F * (1 + EPS(1))
$THETA 2 1
$OMEGA 0 FIX
$SIGMA 0.01
"""
DECLARED = """[units]
dose = "mg"
level = "ng/mL"
time = "day"
[covariates]
SEX = { range = [0, 1] }
APGR = { range = [5, 10] }
"""


@pytest.fixture
def model_file(tmp_path):
    def write(tables="", parameters='CL = "0.1 * WT"\nV = "0.7 * WT"'):
        start = f'name = "own"\n[parameters]\n{parameters}\n[variances]\n[error]\nlog_sd = 0.2\n'
        (path := tmp_path / "model.toml").write_text(start + tables)
        return path

    return write


def assert_read_back_as_simulated(cohort, model):
    """With no etas, the population's forecasts are the true levels."""
    rows = tdmjax.study(cohort, model, methods=["population"], levels="all", bootstrap=0).forecasts
    rows = rows.query("method == 'population'").assign(ID=lambda x: x["id"].astype(int))
    levels = cohort[cohort.EVID == 0].merge(rows, left_on=["ID", "TIME"], right_on=["ID", "time"])
    assert len(levels) == len(rows) > 0
    assert_allclose(levels.forecast, levels.TRUE_CONC, rtol=1e-8)
    assert_allclose(levels.observed, levels.DV)


def test_infliximab_is_given_every_eight_weeks_and_adjusted_by_its_troughs():
    cohort = simulate(200, model="fasanmade2011", drift="none", dose_times="scheduled")
    doses, levels = cohort[cohort.EVID == 1], cohort[cohort.EVID == 0]
    assert_allclose(doses.groupby("ID").TIME.diff().dropna(), 56 * 24)
    assert_allclose(doses.AMT / doses.RATE, 2)
    assert_allclose((doses.AMT / doses.WT).groupby(doses.ID).first(), 5, rtol=0.05)
    assert (-levels.TIME % (56 * 24)).between(0.04, 1).all()
    given = cohort.AMT.where(cohort.EVID == 1).groupby(cohort.ID)
    before, after = given.ffill()[levels.index], given.bfill()[levels.index]
    first = given.transform("first")[levels.index]
    wanted = (before * (5 / levels.DV).clip(0.5, 2)).clip(first / 4, first * 4)
    adjusted = levels.index.isin(levels.groupby("ID").tail(1).index)
    expected = wanted.where(~levels.DV.between(3, 7), before)
    assert_allclose(after[~adjusted], expected[~adjusted], rtol=0.05)
    assert cohort.AGE.min() >= 6


@pytest.mark.parametrize(("interval", "infusion"), [(2, 0), (7.5, 1), (12, 12), (36, 0.5)])
def test_any_interval_has_troughs_and_no_range_leaves_the_dose_alone(
    model_file, interval, infusion
):
    model = model_file(f"[monitoring]\ndose = 5\ninterval = {interval}\ninfusion = {infusion}")
    cohort = simulate(10, model=model, drift="none", dose_times="scheduled")
    doses, levels = cohort[cohort.EVID == 1], cohort[cohort.EVID == 0]
    assert_allclose(doses.groupby("ID").TIME.diff().dropna(), interval, atol=0.01)
    assert_allclose(doses.RATE * infusion, doses.AMT * bool(infusion))
    assert (doses.groupby("ID").AMT.nunique() == 1).all()
    assert (levels.groupby("ID").TIME.last() / interval % 1 > 0.8).all()
    for number, rows in levels.groupby("ID"):
        own, k = doses[number == doses.ID], 1 / 7
        since = np.subtract.outer(rows.TIME.to_numpy(), own.TIME.to_numpy())
        ran = since.clip(0, infusion)
        left = -np.expm1(-k * ran) / (k * infusion) if infusion else since > 0
        amounts = (left * np.exp(-k * (since - ran).clip(0))) @ own.AMT
        assert_allclose(rows.TRUE_CONC, amounts / (0.7 * rows.WT), rtol=1e-8)


def test_a_table_states_its_units_where_the_model_has_others(model_file):
    model = model_file('[units]\nlevel = "ng/mL"\ntime = "day"', 'CL = "2 * WT"\nV = "WT"')
    cohort = simulate(5, model=model, drift="none")
    assert_allclose(cohort.TRUE_CL, 2 * cohort.WT / 24)
    assert_read_back_as_simulated(cohort, model)


def test_tacrolimus_patients_have_plausible_covariates_in_a_unit_that_another_model_can_read():
    cohort = simulate(300, model="storset2014", drift="none")
    first = cohort.groupby("ID").first()
    assert first.HCT.between(0.19, 0.47).all() and set(cohort.HCT_UNIT) == {"fraction"}
    assert first.EXPR.mean() == pytest.approx(0.2, abs=0.07)
    assert ((cohort.TIME < 24) == cohort.DAY1).all()
    assert 5 < 1000 * cohort[cohort.EVID == 0].groupby("ID").DV.last().median() < 15


def test_a_newborn_weighed_less_at_birth():
    first = simulate(200, model="voller2017").groupby("ID").first()
    assert (first.BW / first.WT).between(0.55, 1.01).all()


def test_an_unknown_covariate_is_drawn_from_its_range(model_file):
    parameters = 'CL = "0.1 * WT * BILI**-0.1 * GRADE * ALB / 40"\nV = "0.7 * WT"'
    with pytest.raises(InputError, match=r"BILI, GRADE, ALB cannot be simulated.*range"):
        simulate(5, model=model_file("", parameters))
    ranges = '[covariates]\nBILI = { unit = "mg/dL", range = [1, 3] }\nGRADE.range = [1, 3]\n'
    cohort = simulate(300, model=model_file(ranges + 'ALB.unit = "g/L"', parameters), drift="none")
    assert set(cohort.GRADE) == {1, 2, 3}
    assert cohort.BILI.between(1, 3).all() and cohort.BILI.nunique() > 100
    assert cohort.ALB.median() == pytest.approx(39, abs=2)
    assert_allclose(cohort.TRUE_CL, cohort.eval("0.1 * WT * BILI**-0.1 * GRADE * ALB / 40"))


def test_a_stream_gets_its_columns_as_written_and_reads_them_back(tmp_path):
    (stream := tmp_path / "run1.mod").write_text(STREAM)
    with pytest.raises(InputError, match=r"SEX, APGR cannot be simulated.*units\.toml"):
        simulate(5, model=stream)
    (tmp_path / "run1.units.toml").write_text(DECLARED)
    cohort = simulate(12, model=stream, drift="none", out=tmp_path / "cohort.csv")
    daily = cohort.eval("2 * WT * 0.8**SEX * APGR / 10 * (1 + OCC / 10) * (1 + ID / 100)")
    assert_allclose(cohort.TRUE_CL, daily / 24)
    assert set(cohort.SEX) == {0, 1} and set(cohort.RATE[cohort.EVID == 1]) == {-2}
    levels = cohort[cohort.EVID == 0]
    opens = ~(levels.groupby("ID").TIME.diff() < 12)
    assert_allclose(levels.OCC, opens.groupby(levels.ID).cumsum())
    assert_read_back_as_simulated(cohort, stream)


def test_saturable_levels_follow_the_doses_written_and_the_drift(model_file):
    tables = '[equations]\ncentral = "-VMAX * concentration / (4 + concentration)"\n'
    model = model_file(tables + REGIMEN + "trough = [10, 20]", 'VMAX = "0.7 * WT"\nV = "0.7 * WT"')
    cohort = simulate(3, model=model)
    assert "TRUE_CL" not in cohort and cohort.AMT.nunique() > 4
    for _, rows in cohort.groupby("ID"):
        level, levels = 0.0, [0.0]
        for row, end in zip(rows.itertuples(), rows.TIME[1:], strict=False):
            level = solve_ivp(
                lambda _, c, factor=row.TRUE_CL_FACTOR: -factor * c / (4 + c),
                (row.TIME, end),
                [level + row.AMT / row.TRUE_V],
                rtol=1e-9,
            ).y[0, -1]
            levels.append(level)
        assert_allclose(rows.TRUE_CONC[rows.EVID == 0], np.array(levels)[rows.EVID == 0], rtol=1e-3)


def test_a_shift_acts_on_rate_constants_that_have_a_closed_form(model_file):
    tables = '[equations]\nbody = "-k * body"\n[outputs]\nlevel = "body / 9"'
    shifted = simulate(3, model=model_file(tables, "k = 0.1"), drift="none", clearance_shift=2)
    assert set(shifted.TRUE_CL_FACTOR) == {2} and not {"TRUE_CL", "TRUE_V"} & set(shifted)
    assert_read_back_as_simulated(shifted, model_file(tables, "k = 0.2"))


def test_other_equations_with_no_clearance_are_simulated_only_without_drift(model_file):
    tables = '[equations]\nbody = "-k * body**2"\n[outputs]\nlevel = "body / 9"'
    model = model_file(tables + "\n" + REGIMEN, "k = 0.001")
    with pytest.raises(InputError, match=r"no line CL, VMAX or VM.*--drift none"):
        simulate(1, model=model)
    rows, amount, levels = simulate(1, model=model, drift="none"), 0.0, [0.0]
    for dose, hours in zip(rows.AMT, np.diff(rows.TIME), strict=False):
        amount = 1 / (1 / (amount + dose) + 0.001 * hours)
        levels.append(amount / 9)
    assert_allclose(rows.TRUE_CONC[rows.EVID == 0], np.array(levels)[rows.EVID == 0], rtol=1e-3)


@pytest.mark.parametrize(
    ("tables", "line", "words", "mended"),
    [
        ("", 'F1 = "1 / (1 + AMT / 900)"', "read AMT", ("", 'F1 = "0.5 * (EVID == 1)"')),
        (
            "[dosing]\nrate.central = 50",
            "",
            "Give a duration",
            ("[dosing]\nduration.central = 3", ""),
        ),
        ("[monitoring]\ntrough = [1, 2]", "", "dose, for each kg, and interval", (REGIMEN, "")),
        (
            '[outputs]\nlevel = "sqrt(concentration - 15)"',
            "",
            "not numbers.*Check the formulas",
            ('[outputs]\nlevel = "sqrt(concentration)"', ""),
        ),
    ],
)
def test_a_refusal_has_a_remedy_that_works(model_file, tables, line, words, mended):
    def simulated(tables, line):
        return simulate(5, model=model_file(tables, f'CL = "0.1 * WT"\nV = "0.7 * WT"\n{line}'))

    with pytest.raises(InputError, match=words):
        simulated(tables, line)
    assert (simulated(*mended).query("EVID == 0").TRUE_CONC > 0).all()
