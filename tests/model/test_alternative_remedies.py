"""The alternatives that the messages about a model file offer beside their first remedy."""

import re

import pytest
from numpy.testing import assert_allclose

from tdmjax.errors import InputError
from tdmjax.model.load import load_model, parse_model
from tests.model.writing import individual, model_text

SUPPORT = "[support]\nprobability = [0.5, 0.5]\nk = [0.05, 0.2]"
BOTH = "CL = 0.09\nV = 0.04\n"
PLAIN = model_text()
# A model's text, words of its refusal, and the text with the remedy followed. It has a CL of 5.
REWRITTEN = [
    (model_text({"x": 1}, "x = 0.1"), "Use x, or remove it", PLAIN),
    (model_text(error="additive_sd = 1\nlog_sd = 0.2"), "stands alone. Remove it", PLAIN),
    *(
        (model_text(error=""), "or both, or log_sd", model_text(error=f"{name} = 0.2"))
        for name in ("additive_sd", "proportional_sd", "log_sd")
    ),
    (
        model_text({"CL": "k * 50"}, "CL = 0.1", rest=SUPPORT),
        "takes the place of variances. Remove it",
        model_text({"k": 0.1, "CL": "k * 50"}, "CL = 0.1"),
    ),
    (
        model_text({"CL": "5 # L/h"}),
        "Move the # outside the quotes",
        model_text({"CL": "5"}).replace('"5"', '"5" # L/h'),
    ),
    (model_text({"CL": True}), "or a formula in quotes", model_text({"CL": "10 / 2"})),
    (PLAIN.replace("CL = 5", "CL = 10 / 2"), "in straight quotes", model_text({"CL": "10 / 2"})),
    (model_text({"V": None}), "V: missing. One compartment is CL and V", PLAIN),
]


@pytest.mark.parametrize(("bad", "words", "mended"), REWRITTEN, ids=[x[1] for x in REWRITTEN])
def test_an_alternative_gives_the_model(bad, words, mended):
    with pytest.raises(InputError, match=re.escape(words)):
        parse_model(bad)
    assert individual(parse_model(mended))["CL"] == pytest.approx(5)


def test_a_correlation_is_rewritten_as_a_covariance():
    with pytest.raises(InputError, match="covariances, not correlations"):
        parse_model(model_text(variances=BOTH + '"CL,V" = 0.5'))
    omega = parse_model(model_text(variances=BOTH + f'"CL,V" = {0.5 * 0.3 * 0.2}')).omega
    assert_allclose(omega, [[0.09, 0.03], [0.03, 0.04]])


def offered(refused, *arguments):
    with pytest.raises(InputError, match="Choose from") as refusal:
        refused(*arguments)
    return str(refusal.value).partition("Choose from ")[2].rstrip(".").split(", ")


def test_each_model_that_is_offered_loads():
    for name in offered(load_model, "zzz"):
        assert load_model(name).name == name


@pytest.mark.parametrize("column", ["WT", "AGE", "SCR", "HT"])
def test_each_unit_that_is_offered_can_be_declared(column):
    def declaring(unit):
        rest = f'[covariates]\n{column} = {{ unit = "{unit}" }}'
        return parse_model(model_text({"CL": column}, rest=rest))

    for unit in offered(declaring, "zzz"):
        assert individual(declaring(unit), **{column: 1})["CL"] > 0
