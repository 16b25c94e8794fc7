from math import exp, log, sqrt

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdmjax.commands.models import models
from tdmjax.errors import InputError
from tdmjax.model.load import library_names, load_model
from tests.model.writing import individual, model_text

MAN = {"AGE": 60, "WT": 72, "HT": 180, "SCR": 1.0, "FEMALE": 0}  # Cockcroft-Gault: 80 mL/min
MAN_FFM = 9270 * 72 / (6680 + 216 * 72 / 1.8**2)
GIRL = {"AGE": 2, "PMA": 144, "WT": 12, "HT": 86, "SCR": 0.35, "FEMALE": 1}
GIRL_FFM = 9270 * 12 / (8780 + 244 * 12 / 0.86**2)
NEONATE = {"WT": 1.5, "PMA": 31, "GA": 30, "PNA": 7, "SCR": 0.8}

# Patient, then CL, V and the rest, from the published equations. 22.53 umol/L is the normal
# creatinine at 2 years, whose four digits set the tolerance.
TYPICAL = [
    (
        "smit2021",
        GIRL,
        [2.12 * (12 / 22.1) ** 0.745 * 1.0148, 4.8326, 1.55 * (12 / 22.1) ** 0.599, 6.6787],
    ),
    ("smit2021", GIRL | {"WT": 22.1, "HT": 150}, [2.544, 8.9, 1.55, 12.3]),
    (
        "kloprogge2019",
        GIRL,
        [
            4.84 * (12 / 70) ** 0.632 / (1 + (50.2 / 144) ** 3.52) * (22.53 / 30.94) ** 0.692342,
            6.84,
            3.85 * (12 / 70) ** 0.75,
            6.48,
        ],
    ),
    (
        "frymoyer2014",
        NEONATE,
        [0.345 * (15 / 29) ** 0.75 * 1.25**0.267 / (1 + (34.8 / 31) ** 4.53), 0.90517],
    ),
    (
        "dao2020",
        NEONATE,
        [0.273 * 1.5**0.438 * (54 / 70.72) ** 0.473 / (1 + (46.4 / 31) ** 3.54), 0.942],
    ),
    ("capparelli2001", NEONATE | {"GA": 28}, [0.0598335, 0.798867, 0.0501, 0.400633]),
    (
        "colin2019",
        {"WT": 3.5, "PMA": 52, "SCR": 0.5},
        [
            5.31
            * 0.05**0.75
            / (1 + (46.4 / 52) ** 2.89)
            / (1 + 61.6**-2.24)
            * exp(-0.649 * (0.5 - exp(-1.228 + 6.27 * exp(-3.11)))),
            2.145,
            3.22 * 0.05**0.75,
            2.085,
        ],
    ),
    ("goti2018", MAN | {"AGE": 70, "WT": 70, "SCR": 0.6, "HD": 0}, [2.858633, 58.4, 6.5, 38.4]),
    ("goti2018", MAN | {"SCR": 0.4, "HD": 1}, [4.5 * 1.25**0.8 * 0.7, 30.0343, 6.5, 38.4]),
    ("thomson2009", MAN, [3.634644, 48.6, 2.28, 52.704]),
    ("buelga2005", MAN | {"FEMALE": 1}, [4.4064, 70.56]),
    ("roberts2011", {"WT": 80, "CRCL": 50}, [2.29, 122.4]),
    (
        "hughes2024",
        MAN,
        [5.0627 * (0.8 * MAN_FFM / 72) ** 0.8509, 0.919129 * MAN_FFM, 6.2402, 0.843129 * MAN_FFM],
    ),
    (
        "hennig2013",
        MAN,
        [
            9.4 * (MAN_FFM / 70) ** 0.952 * 0.58 * (84 / 88.4) ** 0.222,
            25.1 * MAN_FFM / 70,
            1.5 * (MAN_FFM / 70) ** 0.952,
            MAN_FFM / 7,
        ],
    ),
    (
        "hennig2013",
        GIRL,
        [
            8.1 * (GIRL_FFM / 70) ** 0.952 * 1.336 * (22.53 / 30.94) ** 0.222,
            20.1 * GIRL_FFM / 70,
            1.5 * (GIRL_FFM / 70) ** 0.952,
            GIRL_FFM / 7,
        ],
    ),
    (
        "fuchs2014",
        NEONATE,
        [
            0.089 * (150 / 217) ** 0.75 * 0.78 * 1.324,
            0.695731,
            0.157 * (150 / 217) ** 0.75,
            0.387097,
        ],
    ),
    ("xuan2004", MAN, [3.76, 20.16, 1.85472, 26.12282]),
    ("burdet2015", {"WT": 39, "CRCL": 164, "PF": 338}, [4.3 * 2**0.7, 15.9 / sqrt(2), 12.1, 21.4]),
    (
        "storset2014",
        MAN | {"EXPR": 1, "PRED": 35, "DAY1": 1, "HCT": 0.3},
        [
            1054.3 * (MAN_FFM / 60) ** 0.75,
            6290 * MAN_FFM / 60,
            1200 * (MAN_FFM / 60) ** 0.75,
            535 * MAN_FFM,
            *(1.01, 0.665 * 0.82 * 2.68, 0.41),
        ],
    ),
    ("woillard2011", {"HCT": 28, "EXPR": 1, "IR": 1}, [42.4 * 1.25**1.14, 140.94, 79, 271, 5.1102]),
    ("woillard2011", {"HCT": 35, "EXPR": 0, "IR": 0}, [21.2, 486, 79, 271, 3.34]),
    (
        "mccune2014",  # her fat-free mass is 8.7327 kg, and her age 144.36 weeks from conception
        GIRL,
        [
            11.4 * (10.3957 / 70) ** 0.75 / (1 + (45.7 / 144.36) ** 2.3),
            14.873 * 9.3959 / 70,
            135.2 * (10.3957 / 70) ** 0.75,
            31.993 * 9.3959 / 70,
        ],
    ),
    (
        "voller2017",
        {"PNA": 14.5, "BW": 1.59, "WT": 1.7},
        [0.00909 * 1.533 * 0.631, 2.38 * 0.691, 50, 0.594],
    ),
    (
        "germovsek2016",
        NEONATE,
        [
            6.20684
            * (3 / 140) ** 0.632
            / (1 + (55.4 / 31) ** 3.33)
            * (7 / 8.70302)
            * (78.1672 / 70.72) ** 0.129934,
            0.567866,
            2.15099 * (3 / 140) ** 0.75,
            0.453236,
            0.270697 * (3 / 140) ** 0.75,
            3.169136,
        ],
    ),
    (
        "fasanmade2011",
        {"WT": 65, "ALB": 4.1, "ADA": 0, "IMM": 1},
        [0.3523 * 0.863 / 24, 3.406, 0.1469 / 24, 1.274],
    ),
    (
        "fasanmade2011",
        {"WT": 32.5, "ALB": 2.05, "ADA": 1, "IMM": 0},
        [0.17615 * 2**1.168 * 1.291 / 24, 1.703 * 2**0.233, 0.07345 / 24, 0.637 * 2**0.588],
    ),
    ("li2006", {"CRCL": 166, "AGE": 70, "WT": 35}, [14.6 * 2**0.28, 10.8 / 2**0.99, 18.6, 12.6]),
    ("an2023", MAN | {"CRRT": 0}, [0.526 + 80 / 72 * 58.164 / 27, 10.72, 12, 7.52]),
    ("an2023", MAN | {"CRRT": 1}, [2.166, 10.72, 12, 7.52]),
    (
        "an2023",  # her lean weight of 28 kg is raised to 30
        MAN | {"FEMALE": 1, "WT": 40, "HT": 140, "CRRT": 0},
        [0.526 + 0.85 * 80 / 72 * 30 / 27, 5.95556, 12, 7.52],
    ),
    (
        "dvorchik2004",
        {"CRCL": 41.2, "TEMP": 38.2, "FEMALE": 1, "WT": 85.1, "INF": 1, "HD": 0},
        [0.552, 4.8, 4.053, 6.92484],
    ),
    (
        "dvorchik2004",
        {"CRCL": 10, "TEMP": 36.7, "FEMALE": 0, "WT": 75.1, "INF": 0, "HD": 1},
        [0.199, 4.8, 3.46, 3.13],
    ),
]


def exact(cv):
    """The SD of eta that gives a log-normal parameter this CV."""
    return sqrt(log(1 + cv**2))


# The SDs of the etas as the sources print them, their correlations, and the residual SDs in mg/L.
VARIABILITY = {
    "le2013": ([sqrt(0.125), sqrt(0.031)], [0], (0, 0.293, 0)),
    "le2014": ([0.41, 0.12], [0.04], (1, 0.28, 0)),
    "smit2021": ([exact(0.287), exact(1.10)], [-0.339], (0, 0, 0.281)),
    "kloprogge2019": ([0.4758, 1.3614], [0.535], (0, 0, 0.243)),
    "frymoyer2014": ([0.216, 0.109], [0], (1.3, 0.205, 0)),
    "dao2020": ([0.226], [], (1.98, 0.236, 0)),
    "capparelli2001": ([0.32, 0.16], [0.25], (3.4, 0.14, 0)),
    "colin2019": ([exact(0.279), exact(0.273), exact(0.979)], [0] * 3, (1.23, 0.215, 0)),
    "goti2018": ([0.398, 0.816, 0.571], [0] * 3, (3.4, 0.227, 0)),
    "thomson2009": ([0.27, 0.15, 0.49, 1.30], [0] * 6, (1.6, 0.15, 0)),
    "buelga2005": ([0.2816, 0.3715], [0.2312], (3.52, 0, 0)),
    "roberts2011": ([exact(0.389), exact(0.374)], [0], (2.4, 0.199, 0)),
    "hughes2024": ([0.2175, 0.1795, 0.7967], [0.069, 0.077, 0.969], (0.001, 0.1334, 0)),
    "hennig2013": ([0.259, 0.152, 0.418, 0.585], [0.658, 0.711, 0, 0.475, 0, 0], (0, 0.204, 0)),
    "fuchs2014": ([exact(0.28), exact(0.18)], [0.87], (0.1, 0.18, 0)),
    "xuan2004": (np.sqrt([0.084, 0.003, 0.398, 0.342]), [0] * 6, (0.23, 0.237, 0)),
    "burdet2015": (
        np.sqrt([0.1, 0.05, 0.08, 0.2]),
        [0.141, -0.671, 0.071, 0.063, 0.2, 0.024],
        (0.2, 0.1, 0),
    ),
    "storset2014": (
        np.sqrt([0.148, 0.256, 0.334, 0.281]),
        [0.43, 0.62, 0, 0, 0, 0],
        (0, 0.149, 0),
    ),
    "woillard2011": (list(map(exact, [0.24, 0.28, 0.31, 0.54, 0.6])), [0] * 10, (71e-5, 0.113, 0)),
    "mccune2014": (
        np.sqrt([0.0459, 0.152, 0.814, 0.00932]),
        [0.206, 0.352, 0.556, 0.276, -0.245, 0.792],
        (0.027, 0.0387, 0),
    ),
    # Its residual SD is a formula, which test_library_levels.py checks.
    "friberg2012": (
        [1.36, 0.239, 0.435, 0.136, 0.424, 0.769, 0.898, 0.686, 0.456],
        [0.81] + [0] * 35,
        (0, 0, 0),
    ),
    "voller2017": (np.sqrt([0.0898, 0.0504]), [0], (0, sqrt(0.0258), 0)),
    "germovsek2016": (
        np.sqrt([0.175278, 0.112362, 0.131759, 0.177214]),
        [0.826] + [0] * 5,
        (sqrt(0.0164023), sqrt(0.036033), 0),
    ),
    "fasanmade2011": (np.sqrt([0.0942, 0.0159, 0.306]), [0] * 3, (0.371, 0.292, 0)),
    "li2006": (np.sqrt([0.118, 0.143, 0.290, 0.102]), [0] * 6, (0.469, 0.188, 0)),
    "an2023": (list(map(exact, [0.299, 0.654, 0.173])), [0] * 3, (6.44, 0.224, 0)),
    "dvorchik2004": ([0.306, 0.567, 0.652, 0.191], [0] * 6, (2.07, 0, 0)),
}
# The SDs of the etas between occasions.
OCCASIONS = {
    "storset2014": {"F1": exact(0.23), "KA": exact(1.2)},
    "mccune2014": {"CL": 0.113, "V": 0.224},
    "germovsek2016": {"CL": sqrt(0.0140684)},
    "fasanmade2011": {"CL": sqrt(0.0335)},
}


def typical(name, patient):
    return list(individual(load_model(name), **patient).values())


@pytest.mark.parametrize(("name", "patient", "expected"), TYPICAL)
def test_typical_patient_follows_the_published_equations(name, patient, expected):
    assert_allclose(typical(name, patient), expected, rtol=2e-4)


@pytest.mark.parametrize(
    ("weight", "creatinine", "days", "le2014", "le2013"),
    [
        (10, 0.34, 730, [1.3727, 6.440], [1.3362, 6.360]),
        (22, 0.37, 2226.5, [2.7127, 14.168], [2.7350, 13.992]),
        (6, 0.30, 150, [0.7912, 3.864], [0.7253, 3.816]),
    ],
)
def test_le_models_reproduce_their_check_values(weight, creatinine, days, le2014, le2013):
    patient = {"WT": weight, "SCR": creatinine, "AGE": days / 365.25}
    assert_allclose(typical("le2014", patient), le2014, atol=5e-5)
    assert_allclose(typical("le2013", patient), le2013, atol=5e-5)


def test_colin_reproduces_the_example_in_its_abstract():
    patient = {"WT": 70, "SCR": 0.83, "PMA": 35 * 52 + 40}
    assert_allclose(typical("colin2019", patient), [4.10, 42.9, 3.22, 41.7], atol=5e-3)


def test_capparelli_reproduces_the_example_in_its_abstract():
    cl, v, _, v2 = typical("capparelli2001", {"WT": 1.8, "SCR": 0.6, "PNA": 27, "GA": 33.5})
    assert cl / 1.8 == pytest.approx(0.066, abs=5e-4)
    assert (v + v2) / 1.8 == pytest.approx(0.79, abs=0.01)


@pytest.mark.parametrize("name", library_names())
def test_variability_is_on_the_scale_that_the_sources_print(name):
    model, (sds, correlations, residual) = load_model(name), VARIABILITY[name]
    varying = np.diag(model.omega) > 0
    omega = model.omega[np.ix_(varying, varying)]
    sd = np.sqrt(np.diag(omega))
    assert_allclose(sd, sds, atol=5e-4)
    assert_allclose(
        (omega / np.outer(sd, sd))[np.triu_indices(len(sd), 1)], correlations, atol=1e-3
    )
    by_occasion = [OCCASIONS.get(name, {}).get(eta, 0) for eta in model.etas]
    assert_allclose(np.sqrt(model.occasion_omega), np.diag(by_occasion), atol=5e-5)
    error = model.error
    assert_allclose([error.additive_sd, error.proportional_sd, error.log_sd], residual, rtol=5e-5)
    assert (model.error.form == "summed-sds") == (name in ("xuan2004", "burdet2015"))


def test_an_eta_on_an_intermediate_reaches_the_lines_below_it():
    model = load_model("xuan2004")
    doubled = individual(model, np.log([1, 2, 3, 5]), **MAN)
    assert_allclose(list(doubled.values()), [3.76, 40.32, 1.85472 * 6, 26.12282 * 6 / 5], rtol=1e-6)


@pytest.mark.parametrize("name", library_names())
def test_library_model_says_where_it_comes_from(name):
    model = load_model(name)
    assert model.name == name
    assert all([model.drug, model.source, model.population, model.confirmation, model.notes])


@pytest.mark.parametrize("name", library_names())
def test_a_usual_regimen_is_said_not_to_be_the_papers(name):
    model = load_model(name)
    assert ("conventional practice" in model.notes) == any(model.monitoring)


def test_a_model_is_found_by_name_by_path_or_as_itself(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(model_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    model = load_model(path)
    assert model.name == load_model(str(path)).name == "test"
    assert load_model(model) is model
    assert load_model("Le2014").name == "le2014"


def test_a_mistyped_name_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean thomson2009"):
        load_model("thompson2009")


def test_what_is_not_a_text_file_is_refused(tmp_path):
    (tmp_path / "wide.toml").write_text(model_text(), encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_model(tmp_path / "wide.toml")
    with pytest.raises(InputError, match="cannot be read"):
        load_model(tmp_path)


def test_models_lists_the_library():
    table = models().set_index("name")
    assert set(table.index) == set(VARIABILITY)
    assert table.loc["goti2018", "covariates"] == "AGE FEMALE HD SCR WT"


def test_models_shows_every_entry_of_one_model():
    shown = models("le2014").set_index(["section", "key"])["value"]
    assert shown["parameters", "V"] == "0.644 * WT"
    assert shown["variances", "CL,V"] == "0.001968"
    assert shown["covariates", "AGE"] == "unit day, range [90, 7670]"
    assert "neonates" in shown["model", "notes"]
