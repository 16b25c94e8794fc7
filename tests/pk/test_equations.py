"""Models of differential equations, against SciPy and against the closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import gamma

import tdmjax
from tdmjax.model.load import parse_model
from tdmjax.pk.ode.rosenbrock import attempt
from tests import ode_oracle
from tests.oracles import dose, level, other, study, table
from tests.pk.test_random_histories import AT_GIVEN_ETAS, ETAS, random_course

SATURABLE = """name = "saturable"
[parameters]
V = "XV"
KA = "XKA"
F1 = "XF1"
ALAG1 = "XALAG1 / 6"
ALAG2 = "XALAG2"
VMAX = "20 * XCL"
exchange = "XQ * (concentration - tissue / XV2)"
[equations]
depot = "-KA * depot"
central = "KA * depot - exchange - (2 + VMAX / (5 + concentration)) * concentration"
tissue = "exchange"
[variances]
VMAX = 0.2
ALAG1 = 0.2
KA = 0.2
[error]
proportional_sd = 0.2
"""
NAMES = ["CL", "V", "Q", "V2", "KA", "F1", "ALAG1", "ALAG2"]


def typical(model, courses, **settings):
    """The population's forecast of every level but each course's first."""
    return study(table(courses), model, ["population"], occasion_hours=0, **settings).forecasts


def written(*tables, error="proportional_sd = 0.2"):
    return parse_model("\n".join(['name = "test"', *tables, "[error]", error]))


@pytest.mark.parametrize("timing", ["previous", "next"])
def test_random_histories_agree_with_scipy(timing):
    """They have overlapping infusions, lags, resets, and steady states of every kind."""
    rng = np.random.default_rng(len(timing))
    courses = {str(n): random_course(rng, NAMES) for n in range(25)}

    def rates(_, amounts, x):
        depot, own, tissue = amounts[0], amounts[1] / x["XV"], amounts[2]
        exchange, vmax = x["XQ"] * (own - tissue / x["XV2"]), 20 * x["XCL"] * np.exp(x[ETAS[0]])
        cleared = (2 + vmax / (5 + own)) * own
        absorbed = x["XKA"] * np.exp(x[ETAS[2]]) * depot
        return -absorbed, absorbed - exchange - cleared, exchange

    def dosing(x):
        if x["CMT"] == 2:
            return 1, 1, x["XALAG2"], 0
        return 0, x["XF1"], x["XALAG1"] / 6 * np.exp(x[ETAS[1]]), 0

    result = study(
        table(courses),
        parse_model(SATURABLE),
        [AT_GIVEN_ETAS],
        occasion_hours=0,
        covariate_timing=timing,
    )
    for name, rows in result.forecasts.groupby("id", observed=True):
        expected = ode_oracle.simulate(
            courses.pop(name),
            rates,
            lambda y, x: y[1] / x["XV"],
            dosing,
            lambda _: np.zeros(3),
            timing,
        )
        assert_allclose(rows["forecast"], expected[1:], rtol=2e-5, atol=1e-7, err_msg=name)
    assert not courses


LINEAR = """[parameters]
CL = "4 * WT / 70"
V = 30
Q = 6
V2 = 40
KA = 0.8
ALAG1 = 0.4
[variances]
CL = 0.1
V = 0.1
KA = 0.3"""
AS_EQUATIONS = LINEAR.replace(
    "[variances]",
    """[equations]
depot = "-KA * depot"
central = "KA * depot - (CL + Q) * central / V + Q * outer / V2"
outer = "Q * (central / V - outer / V2)"
[variances]""",
)


def treated(patients=12):
    rng = np.random.default_rng(3)
    return table(
        {
            str(n): [
                dose(0, 500, SS=n % 2, II=12, ADDL=5, WT=rng.uniform(50, 90)),
                *(level(time, rng.uniform(6, 16)) for time in (2, 11, 35.5, 50, 59)),
            ]
            for n in range(patients)
        }
    )


def test_linear_equations_are_recognised_and_take_the_closed_form():
    assert written(AS_EQUATIONS).structure.equations is None
    assert written("closed_form = false", AS_EQUATIONS).structure.equations
    leaky = AS_EQUATIONS.replace('outer = "Q *', 'outer = "0.9 * Q *')
    assert written(leaky).structure.equations


def test_every_method_gives_a_linear_model_the_same_answer_as_equations_and_in_closed_form():
    fixed = dict.fromkeys(
        ("trend", "mean_reversion", "prior_shift", "volume_shift", "marker_link"), 0.1
    )
    fixed |= {"process_variance": 0.01, "prior_scale": 1, "error_scale": 1}
    settings = {f"kalman_{name}": value for name, value in fixed.items()}
    methods = ["population", "first-order", "conventional", "posterior", "kalman"]
    closed, solved = (
        study(treated(), written(*model), methods, history="all", **settings).forecasts
        for model in ([LINEAR], ["closed_form = false", AS_EQUATIONS])
    )
    assert closed["status"].tolist() == solved["status"].tolist()
    assert set(solved.query("method != 'first-order'")["status"]) == {"ok"}
    for method, rows in closed.groupby("method", observed=True):
        margin = {"conventional": 5e-4, "posterior": 2e-3}.get(method, 2e-5)  # the coarse solver
        assert_allclose(
            solved["forecast"][rows.index], rows["forecast"], rtol=margin, err_msg=method
        )


def test_the_solver_is_of_order_five():
    def error(steps):
        """Of y' = -t y^2, whose solution is 2 / (2 + t^2)."""
        y, h = jnp.ones(()), jnp.asarray(1 / steps)
        for t in np.arange(steps) / steps:
            jacobian = {(0, 0): -2 * t * y, (0, 1): -(y**2)}
            (y,), _ = attempt(lambda t, y: [-t * y[0] ** 2], jacobian, t, [y], h)
        return abs(y - 2 / 3)

    with jax.enable_x64(True):
        assert np.log2(error(8) / error(16)) == pytest.approx(5, abs=0.4)


def test_a_stiff_model_with_a_baseline_is_right():
    """Target-mediated disposition, whose binding is a million times as fast as its elimination."""
    model = written(
        """[parameters]
V = 3
binding = "1e4 * central * target - 10 * complex"
[equations]
central = "-0.01 * central - binding"
target = "0.5 - 0.1 * target - binding"
complex = "binding - 0.05 * complex"
[initial]
target = 5
[variances]"""
    )
    course = [dose(0, 30, ADDL=2, II=168), *map(level, (1, 24, 60, 167, 200, 400, 900))]

    def rates(_, y, __):
        binding = 1e4 * y[0] * y[1] - 10 * y[2]
        return -0.01 * y[0] - binding, 0.5 - 0.1 * y[1] - binding, binding - 0.05 * y[2]

    expected = ode_oracle.simulate(
        course,
        rates,
        lambda y, _: y[0] / 3,
        lambda _: (0, 1, 0, 0),
        lambda _: np.array([0, 5.0, 0]),
        method="Radau",
    )
    assert_allclose(typical(model, {"a": course})["forecast"], expected[1:], rtol=1e-4, atol=1e-9)


MICHAELIS_MENTEN = """[parameters]
V = 45
VMAX = 20
[equations]
central = "-VMAX * concentration / (4 + concentration)"
[variances]
VMAX = 0.04"""


def test_a_steady_state_is_right_near_saturation_and_has_a_status_beyond_it():
    daily = {"slow": 470, "none": 490}  # at most 480 mg can be eliminated in a day
    courses = {x: [dose(0, 0, RATE=mg / 24, SS=1), level(0), level(0)] for x, mg in daily.items()}
    rows = typical(written(MICHAELIS_MENTEN), courses).set_index("id")
    assert rows["forecast"]["slow"] == pytest.approx(4 * 470 / (480 - 470), rel=1e-5)
    assert rows["status"]["none"] == "not-finite"
    assert np.isnan(rows["forecast"]["none"])


def test_equations_that_blow_up_give_a_status_even_behind_a_guard():
    model = written(
        '[parameters]\nk = 0.01\n[equations]\ncentral = "k * central**2"',
        '[outputs]\nlevel = "central if central < 1e6 else 1"\n[variances]\nk = 1e-6',
    )
    cohort = table({"a": [dose(0, 10), level(5, 20), level(20, 20), level(40, 20)]})
    result = study(cohort, model, ["population", "conventional"], occasion_hours=0)
    assert result.forecasts["forecast"].isna().all()
    assert "ok" not in set(result.forecasts["status"])


def test_time_counts_from_the_first_dose_and_moves_whatever_the_records():
    model = written(
        '[parameters]\nCL = "WT / 14 * (1 if TIME < 6 else 0.5) * (1 + TIME / 50)"',
        "V = 30\n[variances]",
    )
    course = [other(-30, WT=70), dose(10, 600, DUR=2, ADDL=3, II=8), *map(level, (13, 33, 60))]
    busy = sorted([*course, *(other(t, WT=70) for t in (15, 17.5, 40))], key=lambda x: x["TIME"])

    def rates(time, y, _):
        return -5 * (1 if time < 16 else 0.5) * (1 + (time - 10) / 50) * y / 30

    expected = ode_oracle.simulate(
        course,
        rates,
        lambda y, _: y[0] / 30,
        lambda _: (0, 1, 0, 0),
        lambda _: np.zeros(1),
        switches=[16],
    )
    for covariates in ("updated", "frozen"):
        found = typical(model, {"a": course, "b": busy}, covariates=covariates)["forecast"]
        assert_allclose(found, np.tile(expected[1:], 2), rtol=1e-5)


@pytest.mark.parametrize("form", ["", "closed_form = false"])
@pytest.mark.parametrize("key", ["duration", "rate"])
def test_a_modelled_input_is_the_infusion_that_it_comes_to(form, key):
    lines = "[parameters]\nCL = 4\nV = 30\nKA = 1\nF1 = 0.8\nALAG1 = 0.5\n{}[variances]"
    modelled = lines.format(f"[dosing]\n{key} = {{ depot = {15 if key == 'duration' else 50} }}\n")
    given = {"DUR": 15} if key == "duration" else {"RATE": 50}

    def course(**how):
        doses = [dose(0, 1000, SS=1, II=12, ADDL=2, **how), dose(1, 200, CMT=2), dose(2, 90, DUR=1)]
        return {"a": [*doses, *map(level, (3, 10, 14, 30, 60))]}

    expected = typical(written(lines.format("")), course(**given))["forecast"]
    for how in ({}, {"RATE": -2 if key == "duration" else -1}):
        assert_allclose(
            typical(written(form, modelled), course(**how))["forecast"], expected, rtol=1e-5
        )


def test_transits_and_savics_formula_both_give_a_gamma_distribution_of_arrivals():
    shared = "[parameters]\nCL = 1e-9\nV = 1\nKA = 2\n"
    chain = written(shared, "[dosing]\ntransits = 3\n[variances]")
    savic = written(
        """[parameters]
V = 1
F1 = 0
amount = "AMT if AMT > 0 else previous(amount)"
dosed_at = "RECORD_TIME if AMT > 0 else previous(dosed_at)"
hours = "max(COHORT_TIME - dosed_at, 0)"
[equations]
central = "amount * 2 * (2 * hours)**3 * exp(-2 * hours - lgamma(4))"
[variances]"""
    )
    times = np.array([0.2, 1, 2, 5, 40, 49, 51])
    courses = {"a": [dose(0, 100, ADDL=1, II=48), *map(level, times)]}
    expected = 100 * sum(gamma.cdf(times - start, 4, scale=0.5) for start in (0, 48))
    for model in (chain, savic):
        found = typical(model, courses, covariates="frozen")["forecast"]
        assert_allclose(found, expected[1:], rtol=1e-5)


def test_a_model_in_other_units_is_the_same_model():
    plain = written(
        MICHAELIS_MENTEN.replace("V = 45", "V = 45\nALAG1 = 0.6"), error="additive_sd = 2"
    )
    scaled = MICHAELIS_MENTEN.replace("VMAX = 20", "VMAX = 0.48\nALAG1 = 0.025").replace(
        "(4 +", "(4000 +"
    )
    other_units = written(
        '[units]\ndose = "g"\nlevel = "ng/mL"\ntime = "day"', scaled, error="additive_sd = 2000"
    )
    cohort = table({"a": [dose(0, 400, ADDL=3, II=24), level(5, 9), level(70, 4)]}, DV_UNIT="mg/L")
    first, second = (tdmjax.fit(cohort, model).predictions for model in (plain, other_units))
    assert_allclose(second[["pred", "ipred"]], first[["pred", "ipred"]], rtol=1e-6)
