import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdmjax.errors import InputError
from tdmjax.model.formula import MAX_DEPTH, MAX_LENGTH
from tdmjax.model.schema import MAX_LINES
from tests.model.writing import individual, model_with, value_of

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

OF_TWO = {
    "({} + {})": operator.add,
    "({} - {})": operator.sub,
    "({} * {})": operator.mul,
    "({} / (1 + abs({})))": lambda a, b: a / (1 + abs(b)),
    "({} < {})": operator.lt,
    "({} >= {})": operator.ge,
    "({} == {})": operator.eq,
    "({} and {})": lambda a, b: bool(a and b),
    "({} or not {})": lambda a, b: bool(a or not b),
    "min({}, {})": min,
    "MAX({}, 2, {})": lambda a, b: max(a, 2, b),
    "(-{} if {} else 7)": lambda a, b: -a if b else 7,
    "(1 < {} <= {})": lambda a, b: 1 < a <= b,
    "(sqrt(abs({})) + +{})": lambda a, b: math.sqrt(abs(a)) + b,
}


def combine(pattern, left, right):
    return pattern.format(left[0], right[0]), float(OF_TWO[pattern](left[1], right[1]))


# Formulas paired with their values in plain Python, where WT is 3 and the eta doubles r to 8.
formulas = st.recursive(
    st.sampled_from([("WT", 3.0), ("wt", 3.0), ("r", 8.0)])
    | st.floats(0, 100).map(lambda number: (repr(abs(number)), number)),
    lambda inner: st.builds(combine, st.sampled_from(list(OF_TWO)), inner, inner),
    max_leaves=12,
)
TOKENS = (
    "WT CL x 0 1 9 1e308 . , ( ) [ ] { } + - * ** / // % ^ < == = := if else and not in is for "
    "lambda : ' \" \\ # exp log min bmi True None 1j f'{1}' __class__ await \n \0 é"
)


@seeded
@given(formulas)
def test_formula_has_the_value_of_its_arithmetic_wherever_the_eta_falls(example):
    formula, expected = example
    model = model_with({"r": 4, "CL": f"{formula} * ONE", "V": "r"}, "r = 0.1")
    assert individual(model, [math.log(2)], WT=3, ONE=1)["CL"] == pytest.approx(expected)


@seeded
@given(
    st.text(max_size=30) | st.lists(st.sampled_from(TOKENS.split(" ")), max_size=8).map(" ".join)
)
def test_any_text_is_a_formula_or_a_clear_error(text):
    try:
        model = model_with({"CL": text})
    except InputError as error:
        assert str(error).startswith("test.toml has")
    else:
        assert model.terms(dict.fromkeys(model.covariates, 2.0), 3).shape == (2, 3)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-2**2", -4),
        ("2**3**2", 512),
        ("2**-1", 0.5),
        ("1 / 2", 0.5),
        ("8 - 2 - 1", 5),
        ("(2 > 1) + (3 > 1) - (1 != 1)", 2),
        ("log(exp(2)) + log10(1000)", 5),
        ("\n  1 +\n  2", 3),
        ("log(0) if 0 else 3", 3),
        ("9**9**9", math.inf),
        ("1 / 0", math.inf),
    ],
)
def test_formula_follows_ordinary_notation(formula, expected):
    assert value_of(formula) == pytest.approx(expected)


@pytest.mark.parametrize(
    "formula", ["{} > 1", "not {}", "1 and {}", "min({}, 1)", "max(1, {})", "1 if {} else 2"]
)
@pytest.mark.parametrize("undefined", ["HT", "log(-1)", "(-8)**0.5"])
def test_an_undefined_value_never_becomes_an_answer(formula, undefined):
    assert np.isnan(value_of(formula.format(undefined), HT=np.nan))


@pytest.mark.parametrize("formula", ["HT**0", "1**HT", "HT if 0 else 1"])
def test_a_missing_covariate_is_not_absorbed(formula):
    assert np.isnan(value_of(formula, HT=np.nan))


@pytest.mark.parametrize(
    "formula",
    [
        "open({path}, 'w')",
        "__import__('pathlib').Path({path}).touch()",
        "[open({path}, 'w') for x in (1,)]",
        "(lambda: open({path}, 'w'))()",
        "exp(x=open({path}, 'w'))",
        "WT.tofile({path})",
    ],
)
def test_a_formula_runs_no_code(formula, tmp_path):
    with pytest.raises(InputError):
        value_of(formula.format(path=repr(str(tmp_path / "ran"))), WT=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("1" + " " * MAX_LENGTH, "characters long"),
        ("1" + "+1" * MAX_DEPTH, "operations deep"),
        ("-" * (MAX_LENGTH - 1) + "1", "deep"),
        ("(" * 900 + "1" + ")" * 900, "cannot be read"),
        ("9" * 400, "not finite"),
        ("1e999", "not finite"),
    ],
    ids=["long", "deep", "signs", "brackets", "digits", "exponent"],
)
def test_a_formula_past_the_limits_is_refused(formula, message):
    with pytest.raises(InputError, match=message):
        value_of(formula)


@pytest.mark.parametrize(
    ("lines", "formula", "message"),
    [
        (MAX_LINES, "1", "over 1,000 lines"),
        (990, "ckd_epi_2021(AGE, SCR, FEMALE)", "over 20,000 operations"),
        (100, "1" * 2000, "over 200,000 characters"),
    ],
    ids=["lines", "operations", "characters"],
)
def test_a_model_past_the_limits_is_refused(lines, formula, message):
    with pytest.raises(InputError, match=message):
        model_with({f"x{i}": formula for i in range(lines)})


@pytest.mark.parametrize("variances", ["", "x0 = 0.1"])
def test_intermediates_are_shared_rather_than_copied(variances):
    doublings = {f"x{i + 1}": f"x{i} + x{i}" for i in range(190)}
    model = model_with({"x0": "WT", **doublings, "CL": "x190"}, variances)
    assert individual(model, WT=3)["CL"] == 3 * 2.0**190
