"""Each refusal of the wider model file, and the same file with its remedy followed."""

import re
from pathlib import Path

import pytest

from tdmjax.errors import InputError
from tdmjax.model.load import parse_model
from tests.model.writing import individual, model_text

PLAIN, ORAL = model_text(), model_text({"KA": 1})
SOLVED = PLAIN + '\n[equations]\ncentral = "-CL * concentration"'
DOSING, BY_THETA = "\n[dosing]\n", model_text({"CL": "TVCL"}) + "\n[thetas]\nTVCL = "
TWO = '\n[outputs.a]\n{}\n[outputs.b]\nprediction = "2 * concentration"\n{}'
NO_ERROR = PLAIN.partition("[error]")[0]
NO_VOLUME = model_text({"V": None, "VD": 50}) + '\n[equations]\ncentral = "-CL / VD * central"'
CASES = [
    ("need [equations]. Remove them", PLAIN + "\n[initial]\ncentral = 1", PLAIN),
    ("Give KA", PLAIN + DOSING + "transits = 2", ORAL + DOSING + "transits = 2"),
    (
        "Give their number",
        ORAL + DOSING + "transit_rate = 2",
        ORAL + DOSING + "transit_rate = 2\ntransits = 1",
    ),
    (
        "Keep one",
        ORAL + DOSING + "duration.depot = 1\nrate.depot = 9",
        ORAL + DOSING + "rate.depot = 9",
    ),
    (
        "[lowest, highest]",
        PLAIN + "\n[monitoring]\ntrough = [9, 5]",
        PLAIN + "\n[monitoring]\ntrough = [5, 9]",
    ),
    (
        "Remove this table",
        PLAIN + TWO.format(*["additive_sd = 1"] * 2),
        NO_ERROR + TWO.format(*["additive_sd = 1"] * 2),
    ),
    (
        "proportional_sd for log_sd",
        NO_ERROR + TWO.format("additive_sd = 1", "log_sd = 0.2"),
        NO_ERROR + TWO.format("additive_sd = 1", "proportional_sd = 0.2"),
    ),
    ("Add it, or a formula", NO_VOLUME, NO_VOLUME + '\n[outputs]\nlevel = "central / VD"'),
    (
        "Use parameters alone",
        SOLVED + '\n[initial]\ncentral = "central"',
        SOLVED + '\n[initial]\ncentral = "V"',
    ),
    (
        "Move it, or them",
        BY_THETA + "{ value = 5, lower = 6 }",
        BY_THETA + "{ value = 5, lower = 4 }",
    ),
    (
        "Remove the rest",
        PLAIN + '\nvariance = "prediction"',
        model_text(error='variance = "prediction"'),
    ),
    (
        "Use it, or remove it",
        model_text({"half": 2.5}),
        model_text({"half": 2.5, "CL": "2 * half"}),
    ),
    ("Rename one", model_text({"tv": 5, "CL": "tv"}) + "\n[thetas]\ntv = 5", BY_THETA + "5"),
]


@pytest.mark.parametrize(("words", "faulty", "mended"), CASES, ids=[x[0] for x in CASES])
def test_a_file_that_is_mended_as_advised_has_its_rate_of_elimination(words, faulty, mended):
    with pytest.raises(InputError, match=re.escape(words)):
        parse_model(faulty)
    parameters = individual(parse_model(mended))
    assert parameters["CL"] / parameters["V"] == pytest.approx(0.1)


def test_every_example_of_the_manual_is_a_model():
    manual = (Path(__file__).parents[2] / "docs" / "equations.md").read_text(encoding="utf-8")
    examples = re.findall(r"```toml\n(name = .*?)```", manual, re.DOTALL)
    assert len({parse_model(text).name for text in examples}) == len(examples) > 1
