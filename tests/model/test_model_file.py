import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tdmjax.errors import InputError
from tdmjax.model.checks import MAX_ETAS
from tdmjax.model.formula import MAX_DEPTH, MAX_LENGTH
from tdmjax.model.load import load_model, parse_model
from tdmjax.model.schema import MAX_LINES
from tests.model.writing import individual, model_text, model_with, value_of

BOTH = "CL = 0.09\nV = 0.04\n"
REFUSALS = [
    ({"rest": 'sorce = "x"'}, "sorce: unknown key. Did you mean source?"),
    ({"rest": '[covariates]\nWT = { units = "kg" }'}, "[covariates] WT.units: unknown key"),
    ({"rest": '[covariates]\nWT = "kg"'}, "[covariates] WT: not a table"),
    ({"rest": '[covariates]\nWT = { unit = "stone" }'}, "'stone' is not a unit of WT"),
    ({"rest": "[covariates]\nWT = { range = [9, 1] }"}, "holds no value"),
    ({"rest": "[covariates]\nWT = {}\nwt = {}"}, "listed twice"),
    ({"rest": "[occasion_variances]\nKA = 0.1"}, "[occasion_variances] KA: not a line"),
    (
        {"parameters": {"CL": "expp(1)"}},
        "[parameters] CL: expp is not a function. Did you mean exp?",
    ),
    ({"parameters": {"CL": "ln(WT)"}}, "The natural logarithm is log"),
    ({"parameters": {"CL": "log(WT, 10)"}}, "log takes one argument"),
    ({"parameters": {"CL": "min(WT)"}}, "min takes two or more"),
    ({"parameters": {"CL": "bmi(WT)"}}, "Write bmi(WT, HT)"),
    ({"parameters": {"CL": "WT^0.75"}}, "Write **"),
    ({"parameters": {"CL": "0,5 * WT"}}, "decimals with a point"),
    ({"parameters": {"CL": "1 # base\n + WT"}}, "cannot hold a comment"),
    ({"parameters": {"CL": "2 * size", "size": "WT"}}, "size is used before it is defined"),
    ({"parameters": {"CL": "2 * CL"}}, "CL is used before it is defined"),
    ({"parameters": {"size": "WT", "CL": "SIZE"}}, "SIZE differs from the line size in case"),
    ({"parameters": {"CL": True}}, "[parameters] CL: not a formula"),
    ({"parameters": {"CL": "1 - 2"}}, "[parameters] CL: it comes to -1"),
    ({"parameters": {"V": "9**9**9"}}, "[parameters] V: it comes to inf"),
    ({"parameters": {"V": None, "V1": 50}}, "Rename V1 to V"),
    ({"parameters": {"Q": 1}}, "[parameters] Q: it needs V2"),
    ({"parameters": {"Q3": 1, "V3": 1}}, "[parameters] Q3: it needs Q"),
    ({"parameters": {"F2": 1}}, "[parameters] F2: it needs KA"),
    ({"parameters": {"ALAG2": 1}}, "[parameters] ALAG2: it needs KA"),
    ({"parameters": {"Ka": 1}}, "[parameters] Ka: not a PK parameter"),
    ({"parameters": {"KA": 1, "TLAG": 1}}, "[parameters] TLAG: not a PK parameter"),
    ({"parameters": {"x": 1}, "variances": "x = 0.1"}, "its eta reaches no PK parameter"),
    ({"variances": "CLL = 0.1"}, "[variances] CLL: not a line of [parameters]. Did you mean CL?"),
    ({"variances": "CL = -0.1"}, "-0.1 is negative"),
    ({"variances": "CL = nan"}, "[variances] CL: Input should be a finite number"),
    ({"variances": 'CL = "30%"'}, "[variances] CL: Input should be a valid number"),
    ({"variances": BOTH + '"CL,V" = 0.5'}, "not positive definite"),
    ({"variances": BOTH + '"CL,V" = 0.06'}, "not positive definite"),
    ({"variances": BOTH + '"CL,V" = 0.01\n"V, CL" = 0.01'}, "given twice"),
    ({"variances": BOTH + "CL,V = 0.01"}, "not valid TOML"),
    ({"variances": 'CL = 0.1\n"CL,V" = 0.01'}, "two names that have variances"),
    ({"variances": 'CL = 0.1\nV = 0\n"CL,V" = 0.01'}, "variance 0 has no covariance"),
    ({"error": "additive_sd = 0\nproportional_sd = 0"}, "every SD is zero"),
    ({"error": "additive_sd = 1\nlog_sd = 0.2"}, "log_sd: it stands alone"),
    ({"error": "additive_sd = -1"}, "[error] additive_sd"),
    ({"error": "proportional = 0.2"}, "Did you mean proportional_sd?"),
    ({"error": 'additive_sd = 1\nform = "log"'}, "does not go with"),
]


@pytest.mark.parametrize(("tables", "message"), REFUSALS)
def test_a_mistake_is_refused_with_its_place_or_remedy(tables, message):
    with pytest.raises(InputError, match=re.escape(message)):
        model_with(**tables)


def lines(**parameters):
    return {"parameters": parameters}


def declared(text):
    return {"rest": f"[covariates]\n{text}"}


# Each of REFUSALS, in order, with its remedy followed.
MENDED = [
    {"rest": 'source = "x"'},
    declared('WT = { unit = "kg" }'),
    declared('WT = { unit = "kg", range = [1, 9] }'),
    declared('WT = { unit = "lb" }'),
    declared("WT = { range = [1, 9] }"),
    declared("WT = {}"),
    {"rest": "[occasion_variances]\nCL = 0.1"},
    *(lines(CL=x) for x in ("exp(1)", "log(WT)", "log10(WT)", "min(WT, 70)", "bmi(WT, HT)")),
    *(lines(CL=x) for x in ("WT**0.75", "0.5 * WT", "1\n + WT")),
    lines(size="WT", CL="2 * size"),
    lines(x="CL", CL="2 * x") | declared("CL = {}"),
    lines(size="WT", CL="size"),
    *(lines(CL=1), lines(CL="2 - 1"), lines(V="9**2"), lines(V=50)),
    *(lines(Q=1, V2=1), lines(Q=1, V2=1, Q3=1, V3=1), lines(KA=1, F2=1), lines(KA=1, ALAG2=1)),
    *(lines(KA=1), lines(KA=1, ALAG1=1)),
    lines(x=1, CL="5 * x") | {"variances": "x = 0.1"},
    *({"variances": f"CL = {x}"} for x in (0.1, 0.1, 0.1, 0.09)),
    *({"variances": BOTH + f'"CL,V" = {x}'} for x in (0.03, 0.05, 0.01, 0.01, 0.01)),
    {"variances": "CL = 0.1\nV = 0"},
    *({"error": x} for x in ("additive_sd = 1\nproportional_sd = 0.1", "log_sd = 0.2")),
    *({"error": x} for x in ("additive_sd = 1", "proportional_sd = 0.2", "additive_sd = 1")),
]


def test_each_remedy_gives_a_model():
    for (_, message), mended in zip(REFUSALS, MENDED, strict=True):
        assert model_with(**mended).name == "test", message


def etas(count):
    names = [f"x{i}" for i in range(count)]
    parameters = dict.fromkeys(names, 1) | {"CL": f"5 * max({', '.join(names)})"}
    return model_text(parameters, "\n".join(f"{name} = 0.1" for name in names))


def clearance(formula, rest="", **earlier):
    return model_text(earlier | {"CL": formula}, rest=rest)


def chained(count, formula):
    lines = {f"x{i}": f"{formula} + x{i - 1}" if i else formula for i in range(count)}
    return model_text(lines | {"CL": f"5 + 0 * x{count - 1}"})


PLAIN = model_text()
ONES, EGFR = "+".join("1" * (MAX_DEPTH // 2 + 1)), "ckd_epi_2021(AGE, SCR, FEMALE)"
MICROMOLAR = '[covariates]\nSCR = { unit = "umol/L" }'
CRCL = "cockcroft_gault(60, 72, {}, 0) / 16"
POINTS = """name = "test"
parameters = { V = 50, CL = "k * V" }
error = { log_sd = 0.15 }
[support]
probability = [0.5, 0.5]
k = [0.05, 0.2]
"""
# A model's text, words of its refusal, and texts that follow its remedies. Each has a CL of 5.
REWRITTEN = [
    (clearance("5", **{'"a b"': 5}), "Use a letter, then", [clearance("a_b", a_b=5)]),
    (clearance("1e999"), "one of ordinary size", [clearance("5e0")]),
    (clearance("[5][0]"), "is not allowed. Formulas have", [clearance("5 if WT else 1")]),
    (clearance("11 // 2"), "operator that is not allowed", [clearance("10 / 2")]),
    (clearance("WT < 90 ? 5 : 6"), "cannot be read", [clearance("5 if WT < 90 else 6")]),
    (clearance("zzz(25)"), "Choose from", [clearance("sqrt(25)")]),
    (clearance("bmi(HT, WT) / 5"), "Write bmi(WT, HT)", [clearance("bmi(WT, HT) / 5")]),
    (
        clearance(f"5 + 0 * ({ONES}+{ONES})"),
        "deep. Split it into lines",
        [clearance("5 + 0 * (a + b)", a=ONES, b=ONES)],
    ),
    (
        clearance(f"2.{'0' * (MAX_LENGTH - 9)} + 3.{'0' * 9}"),
        "long. Split it into lines",
        [clearance(f"a + 3.{'0' * 9}", a=f"2.{'0' * (MAX_LENGTH - 9)}")],
    ),
    (
        clearance(CRCL.format("max(SCR, 60)"), MICROMOLAR),
        "Pass SCR itself, or drop the declared unit",
        [clearance(CRCL.format("SCR"), MICROMOLAR), clearance(CRCL.format("max(SCR, 60 / 88.4)"))],
    ),
    (chained(990, EGFR), "operations. Simplify it", [chained(1, "bmi(WT, HT)")]),
    (chained(MAX_LINES, 1), "lines. Simplify the model", [chained(MAX_LINES - 2, 1)]),
    (etas(MAX_ETAS + 1), "etas. Simplify the model", [etas(MAX_ETAS)]),
    (PLAIN.replace("[variances]", ""), "A model needs name, [parameters]", [PLAIN]),
    (
        model_text(rest="covariates = 1"),
        "Write [covariates] on a",
        [model_text(rest="[covariates]")],
    ),
    (POINTS.replace("0.5", "50"), "must sum to 1", [POINTS]),
    (POINTS.replace("probability", "weight"), "give probability = [...]", [POINTS]),
    (POINTS.replace(", 0.2]", "]"), "one value for each point", [POINTS]),
    (POINTS.replace("V = 50", "V = 50, k = 0.1"), "also a line of [parameters]", [POINTS]),
    (POINTS + "[variances]\nV = 0.1", "Remove it, or the tables of variances", [POINTS]),
]


@pytest.mark.parametrize(("bad", "words", "mended"), REWRITTEN, ids=[x[1] for x in REWRITTEN])
def test_a_model_that_is_rewritten_as_advised_has_its_clearance(bad, words, mended):
    with pytest.raises(InputError, match=re.escape(words)):
        parse_model(bad)
    for text in mended:
        assert individual(parse_model(text), WT=81, HT=180, SCR=1)["CL"] == pytest.approx(5)


def test_what_is_no_model_is_replaced_as_advised(tmp_path):
    text = load_model("le2014").text
    (good := tmp_path / "good.toml").write_text(text, "utf-8")
    (tmp_path / "wide.toml").write_text(text, "utf-16")
    (tmp_path / "cohort.csv").write_text("1,0,500,\n" * 30_000)
    for bad, words, mended in [
        ({"name": "le2014"}, "Give a library name, or the path", "le2014"),
        ("lee2014", "Did you mean le2014", "le2014"),
        (tmp_path / "wide.toml", "Save it as UTF-8", good),
        (tmp_path, "Give a model file", good),
        (tmp_path / "cohort.csv", "Is it a model file", good),
    ]:
        with pytest.raises(InputError, match=words):
            load_model(bad)
        assert load_model(mended).text == text


def test_problems_are_listed_together_and_none_is_blamed_on_another():
    with pytest.raises(InputError, match=r"test\.toml has 3 problems"):
        model_with({"x": "WT^2", "CL": "bmi(x, HT)", "Q": 1}, error="")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data())
def test_a_damaged_file_is_a_model_or_a_clear_error(data):
    lines = load_model("goti2018").text.splitlines()
    row = data.draw(st.sampled_from([i for i, line in enumerate(lines) if " = " in line]))
    key, value = lines[row].split(" = ", 1)
    keys = st.sampled_from([key, f"{key}.x", '""', '"CL,V"', '"V,"', "KA", "form", "error", "wt"])
    numbers = ["0", "-1", "1e308", "5e-324", "inf", "nan", "9" * 400]
    values = st.sampled_from([value, *numbers, "true", "[]", "{}", "''", "2020-01-01"])
    lines[row] = f"{data.draw(keys)} = {data.draw(values)}"
    try:
        model = parse_model("\n".join(lines))
    except InputError as error:
        assert str(error).startswith("the model has")
    else:
        assert np.isfinite(model.omega).all()


def test_models_of_the_usual_form_have_equal_structures():
    reordered = model_with({"w": "WT / 70", "V": "w", "CL": "w"}, BOTH)
    others = [load_model(name) for name in ("le2014", "frymoyer2014", "roberts2011")]
    assert len({model.structure for model in [reordered, *others]}) == 1
    assert len({load_model(n).structure for n in ("goti2018", "colin2019", "hughes2024")}) == 1
    assert load_model("dao2020").structure != reordered.structure


def test_a_model_of_the_usual_form_has_one_term_for_each_parameter():
    terms = load_model("le2014").terms({"WT": np.arange(1, 40_001), "SCR": 0.4, "AGE": 6}, 40_000)
    assert terms.shape == (2, 40_000)
    assert_allclose(terms[1], 0.644 * np.arange(1, 40_001))


def test_the_names_present_decide_the_structure():
    lines = {"Q": 1, "V2": 2, "Q3": 3, "V3": "2 * V2", "KA": 5, "F2": 0.5, "ALAG1": 0}
    structure = model_with(lines, "V2 = 0.1\nF2 = 0.1").structure
    assert (structure.compartments, structure.oral) == (3, True)
    assert structure.dose_parameters == {"F2", "ALAG1"}
    assert structure.random == {"V2", "V3", "F2"}


def test_jax_differentiates_the_same_program():
    model = model_with(
        {"odds": 3, "F1": "min(odds / (1 + odds), 0.9) if odds > 1 else 0"}, "odds = 1"
    )
    terms = model.terms({}, 1)[:, 0]

    def bioavailability(eta):
        return model.structure.parameters(jnp.asarray(terms), jnp.exp(eta), jnp)["F1"]

    with jax.enable_x64(True):
        value, slope = jax.jit(jax.value_and_grad(bioavailability))(jnp.zeros(1))
        assert_allclose([value, slope[0]], [0.75, 0.75 * 0.25], rtol=1e-14)


def test_etas_keep_their_order_even_with_zero_variance():
    names = [f"x{i}" for i in range(12, 0, -1)]
    lines = dict.fromkeys(sorted(names), 1) | {"CL": "+".join(names)}
    model = model_with(lines, "\n".join(f"{name} = {i}" for i, name in enumerate(names)))
    assert model.etas == tuple(names)
    assert_array_equal(model.omega, np.diag(range(12)))


def test_an_eta_that_varies_only_between_occasions_comes_last():
    model = model_with(
        variances="V = 0.1", rest='[occasion_variances]\nCL = 0.04\nV = 0.02\n"V,CL" = 0.01'
    )
    assert model.etas == ("V", "CL")
    assert_array_equal(model.omega, [[0.1, 0], [0, 0]])
    assert_array_equal(model.occasion_omega, [[0.02, 0.01], [0.01, 0.04]])


def test_a_model_needs_neither_covariates_nor_etas():
    model = model_with()
    assert (model.covariates, model.etas, model.omega.shape) == ((), (), (0, 0))
    assert individual(model) == {"CL": 5, "V": 50}


def test_a_line_may_take_the_name_of_the_column_it_reads():
    model = model_with({"CRCL": "min(crcl, 150)", "wt": "WT / 70", "CL": "CRCL * wt", "V": "WT"})
    assert individual(model, CRCL=200, WT=140) == {"CL": 300, "V": 140}


def test_a_covariate_that_has_only_a_range_is_not_needed():
    model = model_with({"CL": "wt"}, rest="[covariates]\nAGE = { range = [1, 2] }")
    assert model.covariates == ("WT",)


@pytest.mark.parametrize(
    ("place", "tables"),
    [
        (r"\[parameters\] size", {"parameters": {"size": "HT", "tall": "size > 2"}}),
        (r"\[thetas\] KM", {"rest": "[thetas]\nKM = 2"}),
        (r"\[equations\] auc", {"rest": '[equations]\ncentral = "-CL * central"\nauc = "central"'}),
        (r"\[variances\] eta_1", {"variances": "eta_1 = 0.1"}),
    ],
)
def test_a_line_that_reaches_nothing_is_refused(place, tables):
    with pytest.raises(InputError, match=f"{place}: .*reaches no"):
        model_with(**tables)


def test_a_threshold_survives_the_trip_through_the_default_unit():
    model = model_with({"CL": "AGE"}, rest='[covariates]\nage = { unit = "day" }')
    days = np.arange(1.0, 40_000)
    assert_array_equal(model.terms({"AGE": days * (1 / 365.25)}, len(days))[0], days)
    assert value_of("SCR", '[covariates]\nSCR = { unit = "umol/L" }', SCR=1) == 88.4


def test_population_ranges_are_in_the_declared_unit():
    ages = np.array([0.1, 90 * (1 / 365.25), 20, 22, np.nan])
    outside = load_model("le2014").outside_population({"AGE": ages})
    assert outside.tolist() == [True, False, False, True, False]
    assert load_model("le2014").outside_population({"WT": ages}).tolist() == [False] * 5


def test_absent_columns_are_named_with_the_model_and_a_remedy():
    model = load_model("goti2018")
    model.require(["age", "WT", "SCR", "FEMALE", "HD"], "cohort.csv")
    with pytest.raises(InputError, match=r"(?s)cohort.csv has 2.*FEMALE.*goti2018.*SEX.*column HD"):
        model.require(["AGE", "WT", "SCR"], "cohort.csv")


def test_a_formula_that_reads_the_id_is_not_told_that_the_column_is_absent():
    with pytest.raises(InputError, match=r"column ID: .* only covariates\. Copy it"):
        model_with({"CL": "5 + ID / 100"}).require(["WT"], "cohort.csv")


def test_a_model_can_be_sent_to_another_process():
    model = load_model("xuan2004")
    assert pickle.loads(pickle.dumps(model)).structure == model.structure
