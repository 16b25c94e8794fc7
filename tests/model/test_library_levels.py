"""Levels under the library's nonlinear and time-dependent models, against SciPy's solver."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.special import expit

import tdmjax

DOSES, SAMPLES = np.array([0.0, 12, 24, 36]), np.array([0.8, 3, 11.5, 14, 35, 39, 47])


def cohort_of(patients, amount, samples=SAMPLES, **dosing):
    """The same doses and levels for each patient."""
    rows = [{"TIME": time, "AMT": amount, **dosing} for time in DOSES]
    rows += [{"TIME": time, "DV": 1.0} for time in samples]
    rows.sort(key=lambda row: row["TIME"])
    return pd.DataFrame([{"ID": n} | row | own for n, own in enumerate(patients) for row in rows])


def typical_levels(cohort, name):
    """In mg/L, at every level but each patient's first, which a study does not forecast."""
    settings = {"levels": "all", "occasion_hours": 0, "bootstrap": 0}
    study = tdmjax.study(cohort, name, methods=["population"], **settings)
    return study.forecasts.query("method == 'population'")["forecast"].to_numpy()


def central_amounts(rates, size, amount, *, lag=0.0, hours=0.0, breaks=()):
    """At `SAMPLES`. The central amount is last but one, and a dose with no `hours` goes first."""
    starts = DOSES + lag
    edges = np.unique([0, *starts, *(starts + hours), *SAMPLES, *breaks])
    state, found = np.zeros(size), {}
    for begin, end in pairwise(edges):
        inflow = np.zeros(size)
        if hours:
            inflow[-2] = amount / hours * np.sum((starts <= begin) & (begin < starts + hours))
        else:
            state[0] += amount * (begin in starts)

        def slope(time, state, inflow=inflow):
            return rates(time, *state) + inflow

        state = solve_ivp(slope, (begin, end), state, "LSODA", rtol=1e-10, atol=1e-12).y[:, -1]
        found[end] = state[-2]
    return np.array([found[time] for time in SAMPLES])


def test_storset_measures_whole_blood_and_reads_its_columns_from_a_file(tmp_path):
    size = 9270 * 72 / (6680 + 216 * 72 / 1.8**2) / 60
    cl, v, q, v2 = 811 * size**0.75, 6290 * size, 1200 * size**0.75, 32100 * size

    def rates(_, depot, central, outer):
        exchange = q * (central / v - outer / v2)
        return [-1.01 * depot, 1.01 * depot - cl * central / v - exchange, exchange]

    plasma = 1000 * central_amounts(rates, 3, 4 * (1 - 0.67 * 15 / 50), lag=0.41) / v
    blood = plasma + 418 * 0.3 * plasma / (plasma + 3.8)
    patient = {"WT": 72, "HT": 180, "SEX": "M", "EXPR": 0, "PRED": 15, "DAY1": 0, "HCT [%]": 30}
    cohort_of([patient], 4).to_csv(tmp_path / "cohort.csv", index=False)
    assert_allclose(1000 * typical_levels(tmp_path / "cohort.csv", "storset2014"), blood[1:], 1e-6)


def test_woillard_absorbs_in_three_steps():
    def rates(_, first, second, third, central, outer):
        exchange = 79 * (central / 486 - outer / 271)
        chain = 3.34 * np.array([-first, first - second, second - third])
        return [*chain, 3.34 * third - 21.2 * central / 486 - exchange, exchange]

    cohort = cohort_of([{"EXPR": 0, "IR": 0, "HCT [fraction]": 0.35}], 5)
    expected = central_amounts(rates, 5, 5) / 486
    assert_allclose(typical_levels(cohort, "woillard2011"), expected[1:], rtol=5e-4)


def test_mccune_clearance_falls_at_6_and_36_hours_from_the_first_dose():
    lean = 42.92 * 1.8**2 * 72 / (30.93 * 1.8**2 + 72)
    flow, bulk = ((lean + share * (72 - lean)) / 70 for share in (0.509, 0.203))
    cl = 11.4 * flow**0.75 / (1 + (45.7 / (30 * 365.25 / 7 + 40)) ** 2.3)

    def rates(time, central, outer):
        exchange = 135.2 * flow**0.75 * (central / 13.9 - outer / 29.9) / bulk
        left = np.select([time < 6, time < 36], [1, 0.932], 0.919)
        return [-cl * left * central / (13.9 * bulk) - exchange, exchange]

    cohort = cohort_of([{"WT": 72, "HT": 180, "SEX": "M", "AGE": 30}], 60, DUR=2)
    cohort["TIME"] += 100
    expected = central_amounts(rates, 2, 60, hours=2, breaks=[6]) / (13.9 * bulk)
    assert_allclose(typical_levels(cohort, "mccune2014"), expected[1:], rtol=5e-4)


def voriconazole(weight, inhibited, ka, lag, q, hours=0.0, f=0.585, volumes=(1, 1), **own):
    """After 200 mg every 12 h. `q`, `volumes` and `own` are multiples of an adult's values."""
    w = weight / 70
    v, v2 = np.multiply(volumes, (79 * w, 103 * w))
    vmax, km, cl = (own.get(name, 1) for name in ("vmax", "km", "cl"))

    def rates(time, depot, central, outer):
        level, since = central / v, max(time - 1, 0)
        capacity = vmax * 114 * w**0.75 * (1 - inhibited * since / (since + 1.41))
        exchange = q * 15.5 * w**0.75 * (level - outer / v2)
        lost = cl * 6.16 * w**0.75 * level + capacity * level / (km * 1.15 + level)
        return [-ka * depot, ka * depot - lost - exchange, exchange]

    dosing = {"amount": 200, "hours": hours} if hours else {"amount": 200 * expit(f), "lag": lag}
    return central_amounts(rates, 3, breaks=[1], **dosing) / v


def test_friberg_saturates_and_inhibits_itself_in_each_age_group_and_by_either_route():
    child, adolescent = (25, expit(1.11), 1.19, 0.12, 1.637), (55, expit(1.5), 0.458, 0.12, 1.637)
    adult, poor = (80, expit(1.5), 100, 0.949, 1), (80, 1, 100, 0.949, 1)
    groups = [(7, 1, child), (14, 1, adolescent), (40, 0, adult), (40, 1, poor)]
    patients = [{"AGE": age, "PM": pm, "WT": own[0]} for age, pm, own in groups]
    infused = cohort_of(patients[:1], 200, ROUTE="IV", DUR=2).assign(ID=len(patients))
    cohort = pd.concat([cohort_of(patients, 200, ROUTE="PO"), infused])
    expected = np.array([*(voriconazole(*own) for *_, own in groups), voriconazole(*child, 2)])
    assert_allclose(typical_levels(cohort, "friberg2012"), expected[:, 1:].ravel(), rtol=1e-3)


def test_friberg_scales_its_etas_and_its_error_by_age_group():
    patients = [{"AGE": age, "PM": 0, "WT": 50} for age in (7, 14, 40)]
    cohort = cohort_of(patients, 200, samples=SAMPLES[1:]).assign(DV=lambda rows: 1.5 * rows.DV)
    fit = tdmjax.fit(cohort, "friberg2012")
    omega = tdmjax.load_model("friberg2012").omega
    for n, (_, fitted) in enumerate(fit.parameters.iterrows()):
        etas = fitted.filter(like="eta_").astype(float)
        eta = etas.rename(lambda name: name.removeprefix("eta_"))
        levels = voriconazole(
            50,
            inhibited=expit([1.11, 1.5, 1.5][n]),
            ka=[1.19 * np.exp(eta.KA), 0.458 * np.exp(eta.KA), 100][n],
            lag=[0.12, 0.12, 0.949][n],
            q=[1.637, 1.637, 1][n] * np.exp(eta.Q),
            vmax=np.exp([eta.VMAX, 0.208 * eta.KM, 0.584 * eta.KM][n]),
            km=np.exp(eta.KM),
            cl=np.exp([2.7, 2.7, 1][n] * eta.CL),
            f=0.585 + np.expm1(0.367 * [1.67, 1.67, 0.686][n] * eta.F / 0.686) / 0.367,
            volumes=np.exp([eta.V, eta.V2]),
        )[1:]
        assert_allclose(fit.predictions["ipred"].to_numpy().reshape(3, -1)[n], levels, rtol=1e-4)
        sd = 0.16 if n == 2 else 0.365 * np.exp(eta.error)
        deviance = ((np.log(levels / 1.5) / sd) ** 2 + 2 * np.log(sd)).sum()
        prior = eta @ np.linalg.solve(omega, eta)
        assert fitted["objective"] == pytest.approx(deviance + prior, abs=1e-3)


def test_infliximab_doses_and_levels_keep_the_cohorts_hours():
    cl, v, q, v2 = 0.3523, 3.406, 0.1469, 1.274  # L/day and L, at 65 kg
    days = np.array([1, 14, 56])
    system = np.array([[-(cl + q) / v, q / v2], [q / v, -q / v2]])
    expected = [325 * expm(system * day)[0, 0] / v for day in days[1:]]
    rows = {"TIME": [0, *24 * days], "AMT": [325, 0, 0, 0], "DV": [np.nan, 90, 20, 2]}
    cohort = pd.DataFrame(rows | {"ID": 1, "WT": 65, "ALB [g/L]": 41, "ADA": 0, "IMM": 0})
    assert_allclose(typical_levels(cohort, "fasanmade2011"), expected, rtol=1e-6)
