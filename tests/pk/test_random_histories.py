"""Random dosing histories against a matrix-exponential simulator."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdmjax
from tests.oracles import dose, level, model_of, other, simulate, study, table

TYPICAL = {"CL": 4, "V": 30, "Q": 6, "V2": 40, "Q3": 1, "V3": 60, "KA": 0.8}
TYPICAL |= {"F1": 0.7, "F2": 1.2, "ALAG1": 1.0, "ALAG2": 0.5}
STRUCTURES = {
    "one compartment": ("CL V", ""),
    "two, with a lag and F that vary between patients": ("CL V Q V2 F1 ALAG1", "CL F1 ALAG1"),
    "three": ("CL V Q V2 Q3 V3", "V2"),
    "oral, with lags and F": ("CL V KA F1 F2 ALAG1 ALAG2", "KA"),
    "oral three, with a random lag": ("CL V Q V2 Q3 V3 KA F1 ALAG1", "ALAG1"),
}
ETAS = ("ETA_A", "ETA_B", "ETA_C")


def random_dose(rng, time, oral):
    record = dose(time, float(rng.integers(1, 20) * 100), CMT=rng.integers(1, 3) if oral else 1)
    hours, kind = rng.choice([0.5, 1, 2, 6, 12, 15, 30]), rng.integers(3)
    record |= [{}, {"RATE": record["AMT"] / hours}, {"DUR": hours}][kind]
    interval = rng.choice([6, 8, 12])
    if rng.random() < 0.3:
        record |= {"ADDL": rng.integers(1, 5), "II": interval}
    if rng.random() < 0.25:
        record |= {"SS": rng.integers(1, 3), "II": interval}
    elif rng.random() < 0.05:
        return dose(time, 0, RATE=40.0, SS=1, CMT=record["CMT"])
    return record


def random_parameters(rng, names):
    """On a coarse grid where they are times, so that lagged doses tie with records."""
    p = {name: TYPICAL[name] * np.exp(rng.normal(0, 0.6)) for name in names}
    p |= {name: rng.integers(0, 7) / 2 for name in names if name.startswith("ALAG")}
    if "Q3" in p and rng.random() < 0.2:
        p |= {"Q3": p["Q"], "V3": p["V2"]}
    if "KA" in p and rng.random() < 0.3:
        p["KA"] = p["CL"] / p["V"] * (1 + rng.choice([0, 1e-9, 1e-5, 1e-3]))
    return {f"X{name}": value for name, value in p.items()}


def random_course(rng, names):
    """It opens with a dose and a level, and every level follows a dose of its own episode."""
    oral, time = "KA" in names, 0.5
    course = [random_dose(rng, 0.0, oral), level(time)]
    for _ in range(rng.integers(4, 14)):
        time += rng.choice([0, 0.5, 1, 2, 6, 12, rng.uniform(0, 9)])
        kind = rng.random()
        if kind < 0.08:
            time = rng.choice([time, 0.0])
            restart = random_dose(rng, time, oral)
            course += [[restart | {"EVID": 4}], [other(time, EVID=3), restart]][rng.integers(2)]
            time += 0.5
        else:
            course.append(
                random_dose(rng, time, oral)
                if kind < 0.4
                else (level if kind > 0.5 else other)(time)
            )
    course.append(level(time + 3))
    covariates = {name: rng.normal(0, 0.5) * rng.integers(2) for name in ETAS}
    for position, record in enumerate(course):
        if position == 0 or rng.random() < 0.3:
            covariates |= random_parameters(rng, names)
        record |= covariates
    return course


def at_given_etas(model, case):
    eta = jnp.stack([case.targets.covariates[name][0] for name in ETAS])
    return tdmjax.predict_targets(model, case, eta[: len(model.cholesky)])


AT_GIVEN_ETAS = tdmjax.method(at_given_etas, covariates=ETAS)


@pytest.mark.parametrize("timing", ["previous", "next"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_random_histories_agree_with_the_matrix_exponential(structure, timing):
    names, random = (words.split() for words in STRUCTURES[structure])
    model = model_of({name: f"X{name}" for name in names}, dict.fromkeys(random, 0.2))
    rng = np.random.default_rng(len(names))
    courses = {str(n): random_course(rng, names) for n in range(60)}

    def parameters_at(record):
        etas = {name: record[column] for name, column in zip(model.etas, ETAS, strict=False)}
        return {name: record[f"X{name}"] * np.exp(etas.get(name, 0)) for name in names}

    result = study(
        table(courses), model, [AT_GIVEN_ETAS], occasion_hours=0, covariate_timing=timing
    )
    for name, rows in result.forecasts.groupby("id", observed=True):
        expected = simulate(courses.pop(name), parameters_at, timing)[1:]
        assert_allclose(rows["forecast"], expected, rtol=1e-6, atol=1e-9, err_msg=name)
    assert not courses
