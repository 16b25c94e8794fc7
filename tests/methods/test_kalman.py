import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tdmjax.engine.backend import call
from tdmjax.engine.packing import Packer, Tasks
from tdmjax.engine.run import run_methods
from tdmjax.inference.kalman.filter import first_checkpoint, run_filter, unpack_state
from tdmjax.methods.base import LOWER, UPPER
from tdmjax.methods.kalman import Kalman
from tdmjax.methods.population import Population
from tdmjax.pk.case import case_axes
from tdmjax.variants import Label
from tdmjax.vocabulary import Status
from tests import oracles
from tests.methods.kalman_cases import (
    CL,
    OMEGA_CL,
    V,
    course,
    dose,
    forecasts,
    histories,
    kalman,
    level,
    model,
    note,
    run,
)

LEVELS = (level(26, 30), level(35.5, 11), level(71.5, 19), level(107.5, 10))
DRIFTING = {"process_variance": 0.02, "trend": -0.05, "mean_reversion": 0.1}
Z95 = 1.6448536269514722
# A level then says next to nothing, and the state is left as time alone makes it.
DEAF = {"error_scale": 1e6}
LOG_ERROR = "log_sd = 0.2"
PRECISE = "proportional_sd = 0.1\nadditive_sd = 0.2"


def etas(outcome):
    return np.array([x for name, x in outcome.per_fit.items() if name.startswith("eta_")])


def clearance_variance(outcome):
    path = outcome.per_level
    return (np.log(path["clearance_upper"] / path["clearance"]) / Z95) ** 2


@pytest.mark.parametrize("timing", ["previous", "next"])
def test_with_nothing_random_it_is_the_population_forecast_through_every_kind_of_event(timing):
    parameters = 'CL = "WT / 20"\nV = "WT / 2"\nQ = 3\nV2 = 30\nKA = 0.8\nF1 = 0.7\nALAG1 = 0.5'
    oral = model(parameters, variances="", error=LOG_ERROR)
    rows = [
        dose(0, DUR=None, SS=1, II=12, WT=70),
        level(5, 20),
        dose(12, CMT=2, DUR=6, WT=80),
        dose(14, CMT=2, DUR=6),
        level(19, 30, WT=60),
        dose(40, DUR=None, EVID=4, ADDL=3, II=8),
        level(61, 10, WT=90),
    ]
    expected = run(Population(), [rows], oral, covariate_timing=timing)
    outcome = run(kalman(), [rows], oral, covariate_timing=timing)
    assert_allclose(forecasts(outcome), forecasts(expected), rtol=1e-8)


def test_variance_grows_with_the_time_since_the_first_dose_and_with_nothing_else():
    levels = [level(48, 10), level(72, 10)]
    courses = [
        course(*levels),
        course(note(-500), *map(note, np.arange(0.3, 70, 1.7)), *levels),
        course(*levels, dose(0, SS=1, II=12), dose(36, SS=1, II=24), doses=()),
        course(*levels, dose(0, DUR=30), dose(5, DUR=30), dose(40, EVID=4), doses=()),
    ]
    outcome = run(kalman(process_variance=0.03, **DEAF), courses, model(error=LOG_ERROR))
    assert_allclose(clearance_variance(outcome)[::2], OMEGA_CL + 2 * 0.03, rtol=1e-5)


def test_trend_and_mean_reversion_follow_the_ornstein_uhlenbeck_moments():
    method = kalman(process_variance=0.03, trend=-0.2, mean_reversion=0.5, prior_shift=0.1, **DEAF)
    outcome = run(method, [course(*LEVELS)], model(error=LOG_ERROR))
    kept = np.exp(-0.5 * np.array([26, 35.5, 71.5]) / 24)
    assert_allclose(outcome.per_level["clearance"][:3], CL * np.exp(0.1 - 0.4 * (1 - kept)))
    assert_allclose(clearance_variance(outcome)[:3], OMEGA_CL + 0.03 * (1 - kept**2))


def test_how_a_history_is_written_changes_nothing():
    creatinine = [note(0, SCR=1), note(50, SCR=2)]
    times = np.arange(-50.3, 107, 1.7)
    courses = [
        course(*creatinine, *LEVELS),
        course(*creatinine, *LEVELS, dose(0, ADDL=9, II=12), doses=()),
        course(*creatinine, *LEVELS, *map(note, times)),
        course(*creatinine, *LEVELS, *(note(t, SCR=1 + (t > 50)) for t in times[times > 0])),
    ]
    quantiles = run(kalman(**DRIFTING, marker_link=-0.3), courses).per_target["quantiles"]
    assert_allclose(quantiles, np.tile(quantiles[:, :2], len(courses)), rtol=1e-9)


def test_a_long_infusion_in_one_step_forecasts_like_hourly_ones():
    levels = [level(60, 28), level(130, 20)]
    courses = [[dose(0, AMT=12_000, DUR=150), *levels], [dose(0, AMT=80, ADDL=149, II=1), *levels]]
    quantiles = run(kalman(**DRIFTING), courses).per_target["quantiles"]
    assert_allclose(quantiles[:, 0], quantiles[:, 1], rtol=0.03)


def test_after_a_gap_of_unknown_length_the_drift_starts_anew_with_its_own_variance():
    def readmitted(end):
        first = [dose(0), level(30, 10), note(end)]
        return [*first, dose(0, EVID=4), level(24, 10), level(60, 10)]

    method = kalman(process_variance=0.03, trend=-0.1, gap_variance=0.2, **DEAF)
    outcome = run(method, [readmitted(31), readmitted(300)], model(error=LOG_ERROR))
    assert_allclose(outcome.per_level["clearance"][1::3], CL * np.exp(-0.1), rtol=1e-5)
    assert_allclose(clearance_variance(outcome)[1::3], OMEGA_CL + 0.2 + 0.03, rtol=1e-5)


def daily_troughs(clearance_left=1.0):
    """Levels without error, of a patient whose clearance changes at 72 hours."""
    rows = course(
        *(level(time, None) for time in np.arange(23.5, 192, 24)), doses=range(0, 192, 12)
    )

    def parameters(row):
        return {"CL": CL * (clearance_left if row["TIME"] >= 72 else 1), "V": V}

    values = iter(oracles.simulate(rows, parameters))
    return [row | {"DV": next(values)} if row["EVID"] == 0 else row for row in rows]


@pytest.mark.parametrize("time", [23.5, 71.5])
@pytest.mark.parametrize("factor", [10, 0.1, 100, 0.01])
def test_one_mistyped_level_is_set_aside(time, factor):
    clean = daily_troughs()
    mistyped = [row | {"DV": row["DV"] * factor} if row["TIME"] == time else row for row in clean]
    outcome = run(kalman(process_variance=0.005), [clean, mistyped], model(error=PRECISE))
    (right, wrong), at = forecasts(outcome).reshape(2, -1), int(time // 24)
    assert_allclose(wrong[at + 1 :], right[at + 1 :], rtol=0.05)
    if at:  # a first level has only the wide prior to be judged by, until the next
        assert_allclose(wrong[at], right[at], rtol=0.1)
        assert np.flatnonzero(outcome.per_level["mistyped"] > 0.5).tolist() == [8 + at]


@pytest.mark.parametrize("clearance_left", [0.3, 0.5, 2])
def test_a_sudden_change_is_followed(clearance_left):
    rows = daily_troughs(clearance_left)
    outcome = run(kalman(process_variance=0.02), [rows], model(error=PRECISE))
    assert_allclose(forecasts(outcome)[-2:], [row["DV"] for row in rows if "DV" in row][-2:], 0.1)


def test_a_level_that_a_shorter_lag_explains_is_used():
    """The expected values are the mode of the closed form, found by Nelder-Mead."""
    parameters, variances = (
        "CL = 5\nV = 50\nKA = 1.2\nALAG1 = 1",
        "CL = 0.09\nV = 0.09\nALAG1 = 0.25",
    )
    oral = model(parameters, variances, "proportional_sd = 0.15")

    def dosed(*levels):
        return [dose(0, DUR=None), *levels, level(12, 6.5), dose(24, DUR=None), level(24.9, 9.5)]

    early, later = level(0.9, 7.5), [level(1.5, 13), level(4, 14)]
    # A level of 0 is not used, and must not keep the next from shortening the lag.
    courses = [dosed(early, later[1]), dosed(level(0.9, 0), *later), dosed(*later)]
    outcome = run(kalman(), courses, oral)
    assert outcome.n_levels.tolist() == [3, 3, 3]
    assert_allclose(etas(outcome)[:, 0], [0.0777, 0.0034, -0.6387], atol=0.04)
    assert_allclose(forecasts(outcome)[0], 8.6106, rtol=0.03)
    assert_allclose(etas(outcome)[:, 1], etas(outcome)[:, 2], atol=0.01)


def test_a_level_outside_the_scheme_is_not_seen():
    courses = [course(level(26, peak), *LEVELS[1:]) for peak in (30, 60)]
    outcome = run(kalman(**DRIFTING), courses, scheme="trough")
    assert_array_equal(forecasts(outcome)[:2], forecasts(outcome)[2:])
    assert outcome.n_levels.tolist() == [1, 2, 1, 2]


def test_later_levels_and_other_patients_change_nothing():
    alone = run(kalman(**DRIFTING), [course(*LEVELS)])
    others = [course(*LEVELS[:2], level(71.5, 3), LEVELS[3]), course(level(5, 9), level(90, 9))]
    assert_allclose(forecasts(run(kalman(**DRIFTING), others))[0], forecasts(alone)[0], rtol=1e-12)


def test_a_model_with_no_eta_on_clearance_still_learns_its_drift():
    rows = course(level(71.5, 25), level(107.5, 10))
    outcome = run(kalman(process_variance=0.05), [rows], model(variances=""))
    assert outcome.per_level["clearance"][0] < 0.8 * CL


def test_a_later_occasions_effect_widens_the_interval_and_leaves_the_point_forecast():
    rows, occasions = course(level(35.5, 20), level(107.5, 10)), "\n[occasion_variances]\nCL = 0.04"
    varying = model(variances=occasions, error=LOG_ERROR)
    outcome = run(kalman(), [rows], varying)
    assert outcome.per_level["clearance"][0] < 0.9 * CL
    assert_allclose(forecasts(outcome), forecasts(run(Population(), [rows], varying)), rtol=1e-3)
    lower, upper = outcome.per_target["quantiles"][[LOWER, UPPER], 0]
    assert np.log(upper / lower) / (2 * Z95) > 0.35


def test_the_marker_acts_by_its_change_and_only_as_far_as_it_is_known():
    def with_creatinine(first, second):
        return course(*LEVELS, note(30, SCR=first), note(50, SCR=second))

    courses = [course(*LEVELS), with_creatinine(2, 2), with_creatinine(1, 4)]
    method, population = kalman(marker_link=-0.5, **DEAF), model(error=LOG_ERROR)
    clearance = run(method, courses, population).per_level["clearance"].reshape(3, 4)
    assert_allclose(clearance[:, :3], [[CL] * 3, [CL] * 3, [CL, CL, CL / 2]])
    late = [course(*LEVELS, note(0, SCR=1), note(80, SCR=value)) for value in (1, 4)]
    updated, frozen = (
        forecasts(run(method, late, population, covariates=mode)) for mode in ("updated", "frozen")
    )
    assert updated[3] > 1.5 * updated[1]
    assert frozen[3] == frozen[1]


def test_the_markers_step_begins_at_a_fifth_and_is_whole_at_a_half():
    ratios = [0.5, 1.2, (1.2 * 1.5) ** 0.5, 1.5, 5]
    courses = [course(*LEVELS, note(0, SCR=1), note(50, SCR=ratio)) for ratio in ratios]
    outcome = run(kalman(marker_step=-0.4, **DEAF), courses, model(error=LOG_ERROR))
    assert_allclose(outcome.per_level["clearance"][2::4], CL * np.exp([0, 0, -0.2, -0.4, -0.4]))


@pytest.mark.parametrize("value", [0, 1e-4, 1e4])
@pytest.mark.parametrize("error", ["proportional_sd = 0.15", "additive_sd = 2.0"])
def test_an_absurd_level_leaves_a_finite_forecast(error, value):
    rows = course(level(26, value), *LEVELS[1:])
    outcome = run(kalman(**DRIFTING), [rows], model(error=error))
    assert (outcome.status == Status.OK).all()
    assert np.isfinite(outcome.per_target["quantiles"]).all()


def test_a_case_with_no_level_that_has_a_likelihood_says_so():
    rows = course(level(35.5, 0), level(71.5, 19))
    outcome = run(kalman(), [rows], model(error=LOG_ERROR))
    assert outcome.status.tolist() == [Status.NO_USABLE_LEVEL]


def test_a_grid_of_process_variances_equals_separate_runs():
    swept = Kalman(kalman(**DRIFTING).fits, np.array([0.0, 0.1]))
    assert swept.labels == [Label("kalman", None, q) for q in (None, 0.0, 0.1)]
    results = run_methods(histories([course(*LEVELS)], model()), [swept], ["all"], jax.devices()[0])
    quantiles = [result.per_target["quantiles"] for result in results]
    for variant, q in enumerate([DRIFTING["process_variance"], 0.0, 0.1]):
        alone = run(kalman(**DRIFTING | {"process_variance": q}), [course(*LEVELS)])
        assert_allclose(quantiles[variant], alone.per_target["quantiles"], rtol=1e-10)


def last_state(method, population, case):
    settings = method.settings(case.fold)
    start = first_checkpoint(population, case.targets, settings)
    state = run_filter(population, case, settings, start)[0].belief
    last = jax.tree.map(lambda field: field[-1], case.levels.samples)
    return unpack_state(population, settings, state.mean, last), state.covariance


def test_one_cases_state_holds_the_amount_and_clearance_at_its_last_level():
    method, device = kalman(**DRIFTING, prior_shift=0.2, error_scale=0.01), jax.devices()[0]
    rows = course(level(35.5, 11), level(71.5, 19))
    packer = Packer(histories([rows], model()), device, method.needs.covariates)
    (batch,) = packer.batches(Tasks.under("all", np.arange(1)), method.needs)
    one = jax.tree.map(
        lambda axis, field: field if axis is None else np.asarray(field)[..., 0],
        case_axes(batch.case),
        batch.case,
        is_leaf=lambda axis: axis is None,
    )
    (amounts, parameters), covariance = call(last_state, device, method, batch.model, one)
    assert_allclose(amounts.body[0] / parameters["V"], 11, rtol=1e-3)
    assert_allclose(parameters["CL"], run(method, [rows]).per_level["clearance"][0])
    assert V / 2 < parameters["V"] < 2 * V
    assert np.linalg.eigvalsh(covariance).min() > 0


def test_a_marker_that_is_recorded_late_starts_from_its_own_first_value_in_any_batch():
    levels = [level(23.5, 10), level(59.5, 10), level(95.5, 10)]
    late = course(note(24, SCR=1.0), note(48, SCR=2.0), *levels)
    other = course(note(0, SCR=1.0), *levels, doses=range(0, 96, 6))
    method = kalman(process_variance=0.01, marker_link=-0.5)
    alone, together = (forecasts(run(method, x))[:2] for x in ([late], [late, other]))
    assert_allclose(together, alone, rtol=1e-9)
    assert alone[0] > 1.2 * forecasts(run(kalman(process_variance=0.01), [late]))[0]
