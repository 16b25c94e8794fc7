"""Which levels are troughs, and what is known of the time between levels."""

import numpy as np
import pytest

import tdmjax
from benchmarks.measuring import read_cohort
from tdmjax.engine.cases import whole_courses
from tdmjax.settings.groups import CaseOptions
from tdmjax.vocabulary import SCHEMES
from tests.oracles import dose, level, model_of, other, study, table

MODEL = model_of({"CL": "CLEARANCE", "V": 50}, {"CL": 0.09, "V": 0.04})


def doses(*times, **more):
    return [dose(time, **{"DUR": 1} | more) for time in times]


TWELVE_HOURLY = doses(0, 12, 24)
TROUGHS = {
    "next dose given": [*TWELVE_HOURLY, level(35.5), *doses(36)],
    "next dose held": [*TWELVE_HOURLY, level(35.5), *doses(48)],
    "next dose late": [*TWELVE_HOURLY, level(35.5), *doses(37)],
    "no further dose": [*TWELVE_HOURLY, level(35.5)],
    "dose overdue": [*TWELVE_HOURLY, level(37.5)],
    "after a held dose": [*TWELVE_HOURLY, *doses(48), level(59.5)],
    "after a late dose": [*TWELVE_HOURLY, *doses(36, 49.5), level(59.5)],
    "new interval": [*TWELVE_HOURLY, *doses(36, 44), level(51.5)],
    "doses charted in two rows": [*doses(0, 0.1, 12, 12.1, 24, 24.1), level(35.5)],
    "last of an ADDL": [dose(0, ADDL=2, II=12), level(35.5)],
    "at the time of an implied dose": [dose(0, ADDL=3, II=12), level(24)],
    "steady state": [dose(0, SS=1, II=12), level(11.5)],
    "at a steady-state dose": [dose(0, SS=1, II=12, DUR=1), level(0)],
    "just before an early dose": [*TWELVE_HOURLY, level(29.5), *doses(30)],
    "just before a reset at a known time": [*doses(0), level(5), *doses(5.5, EVID=4)],
    "extended infusions": [*doses(0, 8, 16, DUR=4), level(23.5)],
}
OTHERS = {
    "middle of the interval": [*TWELVE_HOURLY, level(30)],
    "middle, after making up for a late dose": [*TWELVE_HOURLY, *doses(42, 48), level(53.5)],
    "long after the last dose": [*TWELVE_HOURLY, level(70)],
    "only dose": [*doses(0), level(11.5)],
    "at the first dose": [dose(0), level(0), dose(12)],
    "before a change of bag": [*doses(0, 24, DUR=24), level(47.5), *doses(48, DUR=24)],
    "at a change of bag": [*doses(0, 24, DUR=24), level(48), *doses(48, DUR=24)],
    "between two bags": [*doses(0, DUR=23.7), level(23.8), *doses(24, DUR=24)],
    "before a bolus on top of an infusion": [*doses(0, DUR=48), level(20), dose(20.5)],
    "continuous at steady state": [dose(0, SS=1, II=12, DUR=12), level(11.5)],
    "constant steady state": [dose(0, 0, SS=1, RATE=40), level(0), *doses(0, DUR=24)],
    "before time restarts": [*doses(0), level(5), *doses(0, EVID=4)],
}


@pytest.fixture(scope="module")
def schemes():
    cases = whole_courses(read_cohort(table(TROUGHS | OTHERS))[0], CaseOptions())
    return dict(
        zip(cases.cohort.courses["id"], np.array(SCHEMES)[cases.levels.scheme], strict=True)
    )


@pytest.mark.parametrize("name", TROUGHS | OTHERS)
def test_trough_is_drawn_when_a_dose_is_due_or_just_before_one(schemes, name):
    assert schemes[name] == ("trough" if name in TROUGHS else "mid")


def test_lead_time_is_unknown_where_time_restarts():
    courses = {
        "restarts": [dose(0), level(5), dose(0, EVID=4), level(5)],
        "goes on": [dose(0), level(5), dose(700, EVID=4), level(705)],
    }
    rows = study(table(courses, CLEARANCE=5), MODEL, ["conventional"]).forecasts
    assert np.array_equal(rows["lead_time"], [np.nan, 700], equal_nan=True)


UNDOSED = {
    "no dose": [level(0, 20, CLEARANCE=5)],
    "no level": [other(-5), other(-2, CLEARANCE=5), dose(0)],
    "both": [level(0, 20, CLEARANCE=5), dose(1), level(12)],
    "plain": [dose(1, CLEARANCE=5), level(12)],
}
ADDITIVE = model_of({"CL": "CLEARANCE", "V": 50}, {"CL": 0.09, "V": 0.04}, {"additive_sd": 2})


def test_fit_leaves_out_a_level_before_any_dose_as_a_study_does():
    fit = tdmjax.fit(table(UNDOSED), ADDITIVE)
    assert list(fit.parameters["n_levels"]) == [0, 0, 1, 1]
    assert list(fit.parameters["status"]) == ["no-usable-level"] * 2 + ["ok"] * 2
    assert fit.parameters["objective"][2] == pytest.approx(fit.parameters["objective"][3])
    assert list(fit.predictions["status"]) == ["no-dose", "no-dose", "ok", "ok"]
    assert tdmjax.score(fit.predictions, bootstrap=0).metrics["n"][0] == 2


def test_regimens_refuse_a_course_whose_level_no_dose_explains():
    settings = {"doses": 500, "intervals": 12, "infusion_hours": 1, "days": 0}
    best = tdmjax.regimens(table(UNDOSED), ADDITIVE, **settings).best
    assert list(best["status"]) == ["no-dose", "ok", "ok", "ok"]
    assert list(best["n_levels"]) == [0, 0, 1, 1]
