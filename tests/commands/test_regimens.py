"""`regimens` against a worked example, a matrix exponential and brute-force integration."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import simpson
from scipy.special import ndtri
from typer.testing import CliRunner

import tdmjax
from tdmjax.cli.app import app
from tdmjax.engine.backend import compilations
from tdmjax.model.load import parse_model
from tests.oracles import deviances, dose, level, model_of, other, simulate, table

QUANTITIES = ["peak", "trough", "auc24"]
THREE_RATES = """name = "three-rates"
support = { probability = [0.25, 0.50, 0.25], k = [0.08, 0.10, 0.12] }
parameters = { V = 20, CL = "k * V" }
error = { log_sd = 0.15 }
"""
ERROR = {"proportional_sd": 0.15, "additive_sd": 1.0}
PLAIN = parse_model("""name = "plain"
drug = "Vancomycin"
parameters = { CL = "4 * (WT / 70)", V = 40 }
variances = { CL = 0.09, V = 0.04 }
error = { proportional_sd = 0.15, additive_sd = 1.0 }
""")
TREATED = [
    *(dose(time, DUR=1) for time in (0, 12, 24)),
    level(26, 31.0),
    level(35.5, 16.0),
    dose(36, DUR=1),
]
ONE_REGIMEN = {"doses": 750, "intervals": 12, "infusion_hours": 1}
STATIC = {"error_scale": 1, "prior_scale": 1} | dict.fromkeys(
    ["process_variance", "trend", "mean_reversion", "prior_shift", "volume_shift", "marker_link"], 0
)


def worked_example(*more, **settings):
    cohort = table({"a": [dose(0, 100), level(12, 1.45), *more]})
    candidates = {"doses": [50, 100], "intervals": [12, 24], "infusion_hours": 0, "days": 0}
    return tdmjax.regimens(cohort, parse_model(THREE_RATES), **candidates | settings)


def by_filter(course, **settings):
    given = {f"kalman_{name}": value for name, value in (STATIC | settings).items()}
    cohort = table({"a": course}, WT=70)
    return tdmjax.regimens(cohort, PLAIN, method="kalman", **ONE_REGIMEN, **given).regimens


def test_the_worked_example_gives_its_troughs():
    rows = worked_example(coverage=0.95).regimens.set_index(["dose", "interval"])
    daily, twice = rows.loc[100, 24], rows.loc[50, 12]
    points = ["trough_lower", "trough_median", "trough_upper"]
    assert_allclose([daily.trough, twice.trough], [0.492290, 1.063099], atol=5e-7)
    assert_allclose(daily[points].tolist(), [0.2974, 0.4988, 0.8590], atol=5e-5)
    assert_allclose(twice[points].tolist(), [0.7762, 1.078, 1.551], rtol=5e-4)
    assert daily.peak == pytest.approx(daily.trough + 100 / 20)


@pytest.mark.parametrize(
    ("target", "probability"),
    [
        ({"target_trough": "0.8,0.9"}, 0.071340),
        ({"target_peak": (5.4, 5.6)}, 0.768618),
        ({"target_auc24": "40-45"}, 0.160043),
        ({"target_auc24": (40, 50), "target_trough": (0.4, 1)}, 0.768618),
    ],
)
def test_a_target_has_the_posterior_probability_of_the_rates_that_meet_it(target, probability):
    best = worked_example(doses=100, intervals=24, **target).best
    assert best["probability"].item() == pytest.approx(probability, abs=5e-7)


def test_a_tie_goes_to_the_middle_of_the_window_and_then_to_the_longer_interval():
    def best(window):
        result = worked_example(target_auc24=window)
        marked = result.regimens.query("best")[["dose", "interval"]]
        assert marked.to_numpy().tolist() == result.best[["dose", "interval"]].to_numpy().tolist()
        return marked.iloc[0].tolist()

    assert best((40, 65)) == [100, 24]  # 50 every 12 h has the same AUC24
    assert best((1, 60)) == [50, 24]
    assert best((400, 600)) == [100, 12]  # none can reach it


def concentrations(course, parameters, times):
    """A sample at the time of a dose is drawn before it."""
    doses = [record for record in course if record["EVID"] != 0]
    merged = sorted([*map(level, times), *doses], key=lambda record: record["TIME"])
    return simulate(merged, lambda _: parameters)


def exposure(course, parameters, row, cmt):
    """Peak, trough and AUC24 of a row, by sampling the curve finely."""
    new = {"DUR": row.infusion_hours, "CMT": cmt, "II": row.interval}
    steady = [dose(0, row.dose, SS=1, **new), dose(row.interval, row.dose, ADDL=9, **new)]
    peak = parameters[f"ALAG{cmt}"] + row.infusion_hours
    for width in (4, 0.08) * (cmt == 1):
        hours = peak + np.linspace(-width, width, 101).clip(-peak)
        peak = hours[concentrations(steady, parameters, hours).argmax()]
    if row.steady_state:
        records, last, begin, end = steady, 0, 0, row.interval
    else:
        times = row.start + row.interval * np.arange(np.ceil(24 * row.day / row.interval))
        records = [*course, *(dose(time, row.dose, **new) for time in times)]
        last, begin, end = times[-1], row.start + 24 * (row.day - 1), row.start + 24 * row.day
    # Gauss's rule on half hours, since the curve has its corners and jumps only at their ends.
    nodes, weights = np.polynomial.legendre.leggauss(2)
    fine = np.add.outer(np.arange(begin, end, 0.5), (nodes + 1) / 4)
    auc = (concentrations(records, parameters, fine.ravel()).reshape(-1, 2) @ weights).sum() / 4
    ends = [concentrations(records, parameters, [last + t])[0] for t in (peak, row.interval)]
    return [*ends, auc * 24 / (end - begin)]


ORAL = {"V": 30, "Q": 6, "V2": 50, "KA": 0.9, "F1": 0.7, "F2": 0.9, "ALAG1": 1.5, "ALAG2": 0.5}
TWO_POINTS = parse_model(f"""name = "two-points"
support = {{ probability = [0.4, 0.6], CL = [3.0, 5.0] }}
parameters = {{ {", ".join(f"{name} = {value}" for name, value in ORAL.items())} }}
error = {{ proportional_sd = 0.15, additive_sd = 1.0 }}
""")


@pytest.mark.parametrize(
    ("route", "interval", "infusion", "last_doses", "start"),
    [
        ("oral", 18, 0, [dose(12, CMT=1)], 30),  # the last dose is still in its lag
        ("oral", 36, 1, [dose(12, CMT=2, DUR=2), other(13)], 48),
        ("iv", 8, 0, [dose(12, CMT=2, DUR=20), dose(13, CMT=1)], 32.5),  # two are under way
        ("iv", 12, 12, [dose(12, CMT=1), other(40)], 40),  # each new dose runs into the next
    ],
)
def test_two_compartments_with_a_depot_and_lags_match_a_matrix_exponential(
    route, interval, infusion, last_doses, start
):
    course = [dose(0, CMT=1), level(6, 9.0, CMT=2), *last_doses]
    settings = {"doses": 600, "intervals": interval, "infusion_hours": infusion, "route": route}
    rows = tdmjax.regimens(table({"a": course}), TWO_POINTS, days=2, **settings).regimens
    points = [ORAL | {"CL": clearance} for clearance in (3.0, 5.0)]
    predicted = np.ravel([concentrations(course, point, [6]) for point in points])
    weight = [0.4, 0.6] * np.exp(-deviances(ERROR, predicted, 9.0) / 2)
    assert (rows["start"] == start).all()
    for row in rows.itertuples():
        exact = [exposure(course, point, row, 1 if route == "oral" else 2) for point in points]
        found = [getattr(row, name) for name in QUANTITIES]
        assert_allclose(found, np.average(exact, 0, weight), rtol=2e-4)


def curve(doses, times, rates, shares):
    """Concentrations from infusions of an hour, (time, mg), as a sum of exponentials."""
    return sum(
        amount * share / k * np.expm1(k * np.clip(times - at, 0, 1)) * np.exp(-k * (times - at))
        for at, amount in doses
        for k, share in zip(rates, shares, strict=True)
    )


def brute_force(course, peripheral=None, scale=1):
    """Weights on a grid of etas, and there each quantity at steady state and on day 1.

    `scale` multiplies every SD.
    """
    z = np.stack(np.meshgrid(*[np.linspace(-6, 6, 201)] * 2)).reshape(2, -1, 1)
    z = z + np.random.default_rng(0).uniform(-0.03, 0.03, z.shape)  # AUC must not come in steps
    clearance, volume = 4 * np.exp(0.3 * scale * z[0]), 40 * np.exp(0.2 * scale * z[1])
    modes = [clearance / volume], [1 / volume]
    if peripheral:
        out, back = peripheral[0] / volume, peripheral[0] / peripheral[1]
        total = clearance / volume + out + back
        gap = np.sqrt(total**2 - 4 * back * clearance / volume)
        rates = [(total + gap) / 2, (total - gap) / 2]
        modes = rates, [abs(rate - back) / gap / volume for rate in rates]
    given = [(record["TIME"], record["AMT"]) for record in course if record["EVID"] == 1]
    seen = np.array([[r["TIME"], r["DV"]] for r in course if r["EVID"] == 0]).reshape(-1, 2).T
    error = {name: scale * sd for name, sd in ERROR.items()}
    deviance = deviances(error, curve(given, seen[0], *modes), seen[1]).sum(axis=1)
    weight = np.exp(-(deviance + (z**2).sum(axis=(0, 2))) / 2)
    steady = curve([(-12 * n, 750) for n in range(60)], np.array([1, 12]), *modes)
    times = np.arange(48, 72.5, 0.5)
    day = curve([*given, (48, 750), (60, 750)], times, *modes)
    horizons = [*steady.T, 1500 / clearance[:, 0]], [day[:, 26], day[:, 48], simpson(day, x=times)]
    return weight / weight.sum(), horizons


def assert_summarises(row, weight, quantities, mean, quantile, probability):
    for name, values in zip(QUANTITIES, quantities, strict=True):
        points = np.quantile(values, [0.05, 0.5, 0.95], weights=weight, method="inverted_cdf")
        assert_allclose(row[name], weight @ values, rtol=mean)
        found = [row[name + part] for part in ("_lower", "_median", "_upper")]
        assert_allclose(found, points, rtol=quantile)
    inside = (quantities[2] >= 400) & (quantities[2] <= 600)
    assert_allclose(row["probability"], weight @ inside, atol=probability)


@pytest.mark.parametrize("course", [TREATED, [r for r in TREATED if r["EVID"]]])
def test_a_continuous_posterior_or_prior_matches_brute_force(course):
    cohort = table({"a": course, "b": TREATED}, WT=70)
    result = tdmjax.regimens(cohort, PLAIN, **ONE_REGIMEN)
    weight, (steady, day) = brute_force(course)
    assert_summarises(result.regimens.iloc[0], weight, steady, 0.001, 0.01, 0.01)
    assert_summarises(result.regimens.iloc[1], weight, day, 0.001, 0.03, 0.02)
    assert result.manifest["counts"]["courses_from_the_prior_alone"] == (course is not TREATED)


def test_a_two_compartment_posterior_matches_brute_force():
    model = parse_model(PLAIN.text.replace("V = 40", "V = 40, Q = 8, V2 = 20"))
    rows = tdmjax.regimens(table({"a": TREATED}, WT=70), model, days=0, **ONE_REGIMEN).regimens
    weight, (steady, _) = brute_force(TREATED, peripheral=(8, 20))
    assert_summarises(rows.iloc[0], weight, steady, 0.001, 0.01, 0.01)


@pytest.mark.parametrize(("scale", "linearisation"), [(1, 0.06), (0.2, 0.005)])
def test_the_filter_without_drift_tends_to_the_static_posterior(scale, linearisation):
    """The levels' distances from their typical values shrink with the SDs."""
    typical = simulate(TREATED, lambda _: {"CL": 4, "V": 40})
    seen = typical + scale * ([31.0, 16.0] - typical)
    course = [*TREATED[:3], *map(level, (26, 35.5), seen), TREATED[5]]
    rows = by_filter(course, prior_scale=scale, error_scale=scale)
    weight, horizons = brute_force(course, scale=scale)
    for i, quantities in enumerate(horizons):
        assert_summarises(rows.iloc[i], weight, quantities, linearisation, linearisation, 0.04)


def test_the_filter_carries_drift_into_the_days_as_a_fine_random_walk_does():
    settings = {"process_variance": 0.02, "trend": -0.05, "mean_reversion": 0.2, "prior_shift": 0.1}
    rows = by_filter([*TREATED[:3], other(30, DV=np.nan)], prior_scale=0, **settings)
    rng, step = np.random.default_rng(1), 0.25
    x, amount, curves = np.zeros(20_000), 0.0, []
    for time in np.arange(0, 108, step):
        x = x + (-0.05 - 0.2 * x) * step / 24 + rng.normal(0, np.sqrt(0.02 * step / 24), x.shape)
        rate, inflow = 0.1 * np.exp(0.1 + x), (time % 12 < 1) * (1000 if time < 36 else 750)
        amount = inflow / rate + (amount - inflow / rate) * np.exp(-rate * step)
        curves = [*curves[-96:], amount / 40]
    day = [curves[52], curves[96], simpson(curves, dx=step, axis=0)]
    assert_summarises(rows.iloc[3], np.full(len(x), 1 / len(x)), day, 0.01, 0.04, 0.04)


def test_the_filter_is_cross_fitted_or_read_from_a_file_as_in_a_study(tmp_path, monkeypatch):
    def train(self, training, folds):
        """In place of the fitting, which has tests of its own: a shift that tells the fold."""
        learned = STATIC | {"marker_step": 0, "marker_link:SCR": 0, "prior_scale": 0}
        learned |= {"patients": 99, "has_marker": 1, "converged": 1}
        learned["prior_shift"] = 0.1 * folds.argmin(axis=1) + (len(folds) == 1)
        return {name: np.zeros(len(folds)) + value for name, value in learned.items()}

    monkeypatch.setattr("tdmjax.methods.kalman.KalmanLearner.train", train)
    cohort = table({"a": [*TREATED, level(47, 15.0)]}, WT=70)
    tdmjax.train(cohort, PLAIN, methods="kalman", out=tmp_path / "trained.json")
    settings = {"method": "kalman", **ONE_REGIMEN}
    saved = tdmjax.regimens(cohort, PLAIN, trained=tmp_path / "trained.json", **settings)
    assert saved.best["auc24"].item() == pytest.approx(375 / np.e, rel=1e-4)
    assert saved.manifest["learned"]["plain"]["kalman"]["origin"] == "file"
    assert not any("was trained with" in notice for notice in saved.manifest["notices"])
    crossed = tdmjax.regimens(table(dict.fromkeys(range(30), TREATED), WT=70), PLAIN, **settings)
    shifts = np.log(375 / crossed.best["auc24"]).round(3)
    assert set(shifts) == {0, 0.1, 0.2, 0.3, 0.4}


def test_a_new_occasion_has_effects_of_its_own():
    model = model_of({"CL": 4, "V": 40}, {"V": 0.04}, ERROR, occasion_variances={"CL": 0.09})
    best = tdmjax.regimens(table({"a": TREATED}), model, days=0, **ONE_REGIMEN).best
    expected = 375 * np.exp([0.045, *(0.3 * ndtri([0.05, 0.95]))])
    assert_allclose(best[["auc24", "auc24_lower", "auc24_upper"]].iloc[0], expected, rtol=0.005)


def test_covariates_hold_at_their_last_value_and_a_course_without_them_keeps_its_rows():
    courses = {
        "steady": [dose(0, WT=70), other(50)],
        "grown": [dose(0), other(10, WT=70), other(50, WT=140)],
        "unweighed": TREATED,
    }
    result = tdmjax.regimens(table(courses), PLAIN)
    steady, grown, unweighed = (rows for _, rows in result.regimens.groupby("id", sort=False))
    assert len(steady) == len(unweighed) == 7 * 4 * 4
    assert_allclose(grown["dose"], 140 * grown["dose_per_kg"])
    assert_allclose(*(rows.query("steady_state")["auc24"] for rows in (steady, grown)))
    assert unweighed["auc24"].isna().all() and not unweighed["best"].any()
    assert result.best["status"].tolist() == ["ok", "ok", "missing-covariate"]
    assert result.best["interval"].isna().tolist() == [False, False, True]
    assert result.manifest["counts"]["left_out"]["levels_not_fitted"] == 2


def test_a_posterior_that_the_nodes_miss_gets_more_of_them_or_a_status(monkeypatch):
    def best(fewest):
        monkeypatch.setattr("tdmjax.regimen.job._FEWEST_EFFECTIVE", fewest)
        return tdmjax.regimens(table({"a": TREATED}, WT=70), PLAIN, days=0, **ONE_REGIMEN).best

    weight, (steady, _) = brute_force(TREATED)
    assert_summarises(best(3000).iloc[0], weight, steady, 0.001, 0.005, 0.005)
    assert best(40_000)["status"].item() == "poor-integration"


def test_the_regimen_replaces_implied_doses_after_the_last_record():
    courses = {
        "written": [*TREATED[:5], other(35.75)],
        "implied": [dose(0, DUR=1, ADDL=9, II=12), *TREATED[3:5], other(35.75)],
        "restarted": [dose(0, DUR=1, ADDL=9, II=12), level(1, 20.0), {"TIME": 2, "EVID": 3}],
    }
    result = tdmjax.regimens(table(courses, WT=70), PLAIN, **ONE_REGIMEN)
    written, implied, _ = result.regimens[QUANTITIES].to_numpy().reshape(3, -1)
    assert_allclose(implied, written, rtol=1e-9)
    assert result.best["start"].tolist() == [36, 36, 2]
    assert result.manifest["counts"]["left_out"]["doses_after_the_last_record"] == 7


def test_a_row_depends_on_no_other_patient_candidate_or_day_and_needs_no_new_compilation():
    others = {str(i): [dose(0, 500 + 50 * i), level(3 + i, 9.0)] for i in range(20)}
    alone = tdmjax.regimens(table({"a": TREATED}, WT=70), PLAIN, days=2, **ONE_REGIMEN).regimens
    compiled = compilations()
    grid = {"doses": "500,750", "intervals": [12, 7.5], "infusion_hours": [0, 1, 10], "days": 5}
    result = tdmjax.regimens(table(others | {"a": TREATED}, WT=70), PLAIN, **grid)
    own = result.regimens.query("id == 'a' and dose == 750 and interval == 12")
    own = own.query("infusion_hours == 1").head(3).reset_index(drop=True)
    pd.testing.assert_frame_equal(own.drop(columns="best"), alone.drop(columns="best"), rtol=1e-9)
    assert compilations() == compiled
    assert any("2 candidates are left out" in notice for notice in result.manifest["notices"])


FILTER = {"method": "kalman"} | {f"kalman_{name}": value for name, value in STATIC.items()}
WEIGHTLESS = parse_model(PLAIN.text.replace("WT", "70"))
OTHER_DRUG = parse_model(WEIGHTLESS.text.replace("Vancomycin", "gentamicin"))


@pytest.mark.parametrize(
    ("model", "refused", "message", "remedy"),
    [
        (OTHER_DRUG, {}, "(?s)doses: required.*gentamicin.*intervals: .*infusion_hours", {}),
        (WEIGHTLESS, {}, "has no WT.*give --doses in mg", {}),
        (PLAIN, {"route": "oral"}, "has no depot.*Use iv", {"route": "iv"}),
        (PLAIN, {"dose_unit": "mg"}, "Give --doses", {}),
        (PLAIN, {"doses": range(1, 300)}, "1,196 candidates.*Give fewer", {}),
        (PLAIN, {"days": 15}, "days: .* 14", {"days": 14}),
        (PLAIN, {"doses": "500,nan"}, "doses: ", {}),
        (PLAIN, {"infusion_hours": 30}, "longer than every interval", {}),
        (PLAIN, {"target_trough": "20,10"}, "lower number first", {"target_trough": "10,20"}),
        (PLAIN, {"target_auc24": 400}, "two numbers", {"target_auc24": "400,600"}),
        (PLAIN, {"kalman_trend": 0}, "Add --method kalman", FILTER),
        (PLAIN, FILTER | {"half_life": 24}, "half_life: .*Remove it", {"half_life": None}),
    ],
)
def test_a_refused_setting_is_mended_as_advised(model, refused, message, remedy):
    """Every remedy comes with one candidate. With no level, its median AUC24 is 1500 mg / CL."""
    cohort = table({"a": [dose(0, DUR=1, DV=np.nan)]}, **{"WT": 70} if model is PLAIN else {})
    with pytest.raises(tdmjax.InputError, match=message):
        tdmjax.regimens(cohort, model, **refused)
    best = tdmjax.regimens(cohort, model, **refused | ONE_REGIMEN | remedy).best
    assert best["auc24_median"].item() == pytest.approx(1500 / 4, rel=0.01)


def test_doses_in_mg_per_kg_are_given_once_there_is_a_weight():
    rows = tdmjax.regimens(table({"a": TREATED}, WT=80), WEIGHTLESS, days=0).regimens
    assert_allclose(rows["dose"], 80 * rows["dose_per_kg"])


def test_an_interval_within_the_lag_is_left_out():
    cohort, settings = table({"a": [dose(0, CMT=1, DV=np.nan)]}), {"doses": 100, "days": 2}
    with pytest.raises(tdmjax.InputError, match=r"longer than the lag\. Leave out the shorter"):
        tdmjax.regimens(cohort, TWO_POINTS, intervals=[1, 24], **settings)
    best = tdmjax.regimens(cohort, TWO_POINTS, intervals=[24], **settings).best
    assert best["auc24"].item() == pytest.approx(70 * (0.4 / 3 + 0.6 / 5))


def test_another_drug_is_told_of_vancomycins_target_until_it_has_its_own():
    def is_told(**target):
        notices = worked_example(**target).manifest["notices"]
        return any("Give your own with --target-auc24" in notice for notice in notices)

    assert is_told()
    for name in QUANTITIES:
        assert not is_told(**{f"target_{name}": (1, 50)})


def test_the_command_says_everywhere_that_it_is_no_dosing_advice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table({"a": [dose(0, 100), level(12, 1.45)]}).to_csv("cohort.csv", index=False)
    (tmp_path / "model.toml").write_text(THREE_RATES)
    line = "regimens cohort.csv --model model.toml --out result --days 0"
    ran = CliRunner().invoke(app, f"{line} --doses 50,100 --intervals 24 --infusion-hours 0")
    result, helped = tdmjax.load_result("result"), CliRunner().invoke(app, "regimens --help")
    assert result.best["trough"].item() == pytest.approx(0.492290, abs=5e-7)
    assert result.manifest["counts"]["courses_unlikely_to_meet_the_target"] == 1
    assert "100 mg every 24 h" in ran.output and "is vancomycin's" in ran.output
    for text in (ran.output, helped.output, result.manifest["notices"][0]):
        assert "research tool, not dosing advice" in " ".join(text.split())
