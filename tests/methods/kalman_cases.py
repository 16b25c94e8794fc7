"""Small cohorts and models for the Kalman filter's tests, and a way to run it on them."""

import jax
import numpy as np
import pandas as pd

from benchmarks.measuring import read_cohort
from tdmjax.engine.cases import forecast_cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.run import run_methods
from tdmjax.inference.kalman.transition import FilterSettings
from tdmjax.methods.kalman import Kalman
from tdmjax.model.load import parse_model
from tdmjax.settings.groups import CaseOptions

CL, V, OMEGA_CL, OMEGA_V = 4.0, 40.0, 0.09, 0.04
ONE_COMPARTMENT = f"CL = {CL}\nV = {V}"
VARIANCES = f"CL = {OMEGA_CL}\nV = {OMEGA_V}"
COMBINED = "proportional_sd = 0.15\nadditive_sd = 1.0"


def model(parameters=ONE_COMPARTMENT, variances=VARIANCES, error=COMBINED):
    text = f'name = "test"\n[parameters]\n{parameters}\n[variances]\n{variances}\n[error]\n{error}'
    return parse_model(text, "test")


def dose(time, **columns):
    return {"TIME": time, "EVID": 1, "AMT": 1000.0, "DUR": 1.0} | columns


def level(time, value, **columns):
    return {"TIME": time, "EVID": 0, "DV": value} | columns


def note(time, **columns):
    return {"TIME": time, "EVID": 2} | columns


def course(*rows, doses=range(0, 120, 12)):
    """Rows among 1000 mg infusions of an hour."""
    return sorted([*rows, *map(dose, doses)], key=lambda row: row["TIME"])


def histories(courses, population, **options):
    if not isinstance(courses, pd.DataFrame):
        rows = [{"ID": str(i)} | row for i, own in enumerate(courses) for row in own]
        courses = pd.DataFrame(rows)
    return build_histories(
        forecast_cases(read_cohort(courses)[0], CaseOptions(**options)), population
    )


def kalman(**settings):
    return Kalman(np.array(FilterSettings(**settings), float)[:, None])


def run(method, courses, population=None, scheme="all", **options):
    cohort = histories(courses, population or model(), **options)
    return run_methods(cohort, [method], [scheme], jax.devices()[0])[0]


def forecasts(outcome):
    return outcome.per_target["forecast"]
