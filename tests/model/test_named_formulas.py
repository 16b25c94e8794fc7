import numpy as np
import pytest

from tdmjax.errors import InputError
from tdmjax.model.named_formulas import NAMED_FORMULAS
from tests.model.writing import value_of

OTHER_UNITS = """[covariates]
AGE = { unit = "days" }
WT = { unit = "g" }
HT = { unit = "m" }
SCR = { unit = "µmol/L" }
GA = { unit = "day" }
CREAT = { unit = "umol/L" }"""
PATIENT = {"AGE": 60, "WT": 72, "HT": 180, "SCR": 1.0, "FEMALE": 0, "GA": 30}


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("cockcroft_gault(60, 72, 1, 0)", 80),
        ("cockcroft_gault(60, 72, 1, 1)", 68),
        ("bedside_schwartz(100, 0.5)", 82.6),
        ("schwartz_1976(0.5, 50, 0.5, 0, 30)", 33),
        ("schwartz_1976(0.5, 50, 0.5, 0, 40)", 45),
        ("schwartz_1976(15, 50, 0.5, 1, 40)", 55),
        ("schwartz_1976(15, 50, 0.5, 0, 40)", 70),
        ("ckd_epi_2021(50, 1.8, 0)", 142 * 2**-1.2 * 0.9938**50),
        ("ckd_epi_2021(50, 0.45, 0)", 142 * 2**0.302 * 0.9938**50),
        ("ckd_epi_2021(50, 0.35, 1)", 142 * 2**0.241 * 0.9938**50 * 1.012),
        ("ckd_epi_2009(50, 1.4, 1)", 141 * 2**-1.209 * 0.993**50 * 1.018),
        ("ckd_epi_2009(50, 0.35, 1)", 141 * 2**0.329 * 0.993**50 * 1.018),
        ("ckd_epi_2009(50, 0.45, 0)", 141 * 2**0.411 * 0.993**50),
        ("88.4 * normal_creatinine(2, 0)", 22.53),
        ("88.4 * normal_creatinine(16, 0)", 64.907),
        ("88.4 * normal_creatinine(16, 1)", 60.072),
        ("88.4 * normal_creatinine(40, 0)", 84),
        ("88.4 * normal_creatinine(40, 1)", 69.5),
        ("bmi(81, 180)", 25),
        ("fat_free_mass(81, 180, 0)", 62.158),
        ("fat_free_mass(81, 180, 1)", 50.462),
        ("child_fat_free_mass(13.4, 81, 180, 0)", 62.158 * 0.94),
        ("child_fat_free_mass(7.1, 81, 180, 1)", 50.462 * 1.055),
        ("ideal_weight(177.8, 0)", 73),
        ("ideal_weight(177.8, 1)", 68.5),
        ("adjusted_weight(123, 177.8, 0)", 93),
        ("bsa_mosteller(80, 180)", 2),
        ("bsa_du_bois(80, 180)", 1.9964),
        ("bsa_haycock(80, 180)", 2.0066),
    ],
)
def test_named_formula_gives_its_worked_example(call, expected):
    assert value_of(call) == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize("name", NAMED_FORMULAS)
def test_declared_units_change_only_the_unit_of_a_weight_or_creatinine_returned(name):
    call = f"{name}({', '.join(NAMED_FORMULAS[name].arguments)})"
    factor = {"WT": 1000, "SCR": 88.4, None: 1}[NAMED_FORMULAS[name].measures]
    expected = factor * value_of(call, **PATIENT)
    assert value_of(call, OTHER_UNITS, **PATIENT) == pytest.approx(expected, rel=1e-12)


def test_one_named_formula_feeds_another_under_any_units():
    call = "cockcroft_gault(AGE, ideal_weight(HT, FEMALE), SCR, FEMALE)"
    patient = PATIENT | {"HT": 177.8}
    assert value_of(call, OTHER_UNITS, **patient) == pytest.approx(80 * 73 / 72)


@pytest.mark.parametrize("creatinine", ["max(SCR, 60)", "SCR / 88.4", "CREAT"])
def test_an_argument_of_doubtful_unit_is_refused(creatinine):
    with pytest.raises(InputError, match="needs SCR in mg/dL"):
        value_of(f"cockcroft_gault(AGE, WT, {creatinine}, FEMALE)", OTHER_UNITS)


def test_swapped_arguments_are_refused():
    with pytest.raises(InputError, match=r"HT stands where WT belongs. Write bmi\(WT, HT\)"):
        value_of("bmi(HT, WT)")


def test_unknown_sex_gives_no_clearance():
    assert np.isnan(value_of("cockcroft_gault(60, 72, 1, FEMALE)", FEMALE=np.nan))
