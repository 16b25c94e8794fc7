import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import tdmjax
from tdmjax.diagnostics.vpc import bin_edges

MODEL = """
name = "plain"
[parameters]
CL = "4"
V = "40"
[variances]
V = 0.09
[error]
log_sd = 0.2
"""


def boluses(patients, variance=0.0, seed=0):
    """Levels at 0 h after a bolus, where ln C = ln(dose / 40) - eta + error, and a day later."""
    rng = np.random.default_rng(seed)
    rows = []
    for patient in range(patients):
        dose, eta = rng.uniform(200, 2000), rng.normal(0, variance**0.5)
        level = dose / 40 * np.exp(rng.normal(-eta, 0.2))
        rows += [
            (patient, 0, dose, np.nan),
            (patient, 1e-4, 0, level),
            (patient, 24, 0, level / 11),
        ]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])


def quick(cohort, model="le2014", **settings):
    return tdmjax.study(cohort, model, methods="population", levels="all", bootstrap=0, **settings)


@pytest.fixture
def plain(tmp_path):
    (path := tmp_path / "plain.toml").write_text(MODEL)
    return path


def test_the_predictive_check_finds_the_percentiles_of_a_lognormal_level(plain):
    cohort = boluses(400, 0.09)
    check = quick(cohort, plain).vpc.query("time < 1")
    typical = cohort["AMT"][cohort["AMT"] > 0].to_numpy() / 40
    expected = np.median(typical) * np.exp(norm.ppf([0.05, 0.5, 0.95]) * np.hypot(0.3, 0.2))
    assert check["simulated"].to_numpy() == pytest.approx(expected, rel=0.015)
    corrected = cohort.query("TIME == 1e-4")["DV"] * np.median(typical) / typical
    assert check["observed"].to_numpy() == pytest.approx(np.percentile(corrected, [5, 50, 95]))


def test_the_predictive_check_shows_levels_that_are_too_high(plain):
    cohort = boluses(400, 0.09).assign(DV=lambda rows: 1.3 * rows["DV"])
    check = quick(cohort, plain).vpc.query("time < 1")
    assert (check["observed"] > check["high"]).all()


def test_bins_part_clusters_of_times_and_no_cluster():
    hours = np.sort(np.random.default_rng(0).normal(np.repeat([2, 6, 12], [90, 40, 20]), 0.03))
    assert bin_edges(hours) == [0, 90, 130, 150]
    assert bin_edges(np.ones(50)) == [0, 50]


def test_the_tables_do_not_depend_on_the_order_or_the_shards(cohort):
    shuffled = cohort.iloc[np.argsort(-cohort["ID"].factorize()[0], kind="stable")]
    one, other = quick(cohort), quick(shuffled, shard_rows=400)
    for name in ("characteristics", "occasions", "vpc", "forecast_sample"):
        pd.testing.assert_frame_equal(one.read(name), other.read(name))
    assert not one.vpc["high"].equals(quick(cohort, seed=1).vpc["high"])


def test_a_large_cohort_is_sampled_and_the_report_says_so(plain, tmp_path):
    result = quick(boluses(1200), plain, out=tmp_path / "out")
    assert len(result.forecast_sample) == 1000
    assert result.vpc.query("percentile == 50")["n"].sum() == 2 * 500
    text = (result.path / "report.html").read_text("utf-8")
    assert "a sample of 1,000 of the 1,200 patients" in text
    assert "a sample of 500 of the 1,200 patients" in text
    assert pd.read_csv(result.path / "tables" / "flow.csv")["patients"][0] == 1200


def test_the_cohort_table_matches_a_worked_example(plain):
    rows = [
        row
        for patient, (weight, dose, every) in enumerate([(10, 150, 6), (20, 500, 8), (40, 300, 6)])
        for row in [
            (patient, -30, 2, 0, 0, 0, 0, np.nan, 99),
            (patient, 0, 1, dose, dose, 20, every, np.nan, weight),
            (patient, 26, 0, 0, 0, 0, 0, 30, weight),
            (patient, 47.5, 0, 0, 0, 0, 0, 10, 2 * weight),
        ]
    ]
    columns = ["ID", "TIME", "EVID", "AMT", "RATE", "ADDL", "II", "DV", "WT"]
    result = quick(pd.DataFrame(rows, columns=columns), plain)
    table = result.characteristics.set_index("characteristic")
    assert table.loc["Weight (kg)", ["q1", "median", "q3"]].tolist() == [15, 20, 30]
    assert table.loc["Dose at the first occasion (mg/kg/day)", "median"] == 60
    intervals = table.loc["Interval at the first occasion"]
    assert intervals[["category", "count"]].to_numpy().tolist() == [
        ["every 6 h", 2],
        ["every 8 h", 1],
    ]
    doses = result.occasions.query("quantity == 'daily_dose'")
    assert doses[["occasion", "median"]].to_numpy().tolist() == [[1, 60], [2, 30]]


def test_a_continuous_infusion_has_the_daily_dose_of_its_rate(plain):
    columns = {"TIME": [0, 20, 40], "AMT": [4800, 0, 0], "RATE": [100, 0, 0], "DV": [None, 20, 25]}
    table = quick(pd.DataFrame(columns).assign(ID=1), plain).occasions
    assert table.query("unit == 'mg/day'")["median"].tolist() == [2400, 2400]


def test_shrinkage_is_that_of_the_fits(studied):
    fits = studied.fits.query("method == 'conventional' and levels == 'all'")
    expected = 100 * (1 - fits[["eta_CL", "eta_V"]].std() / [0.41, 0.12])
    assert studied.etas["shrinkage"].to_numpy() == pytest.approx(expected.to_numpy())
    assert studied.eta_bins.groupby("eta")["n"].sum().tolist() == [len(fits)] * 2


def test_a_discrete_prior_is_simulated_from_its_own_points(tmp_path):
    text = MODEL.replace('V = "40"', 'V = "volume"').replace("log_sd = 0.2", "log_sd = 0.001")
    text = text.replace(
        "[variances]\nV = 0.09", "[support]\nprobability = [0.3, 0.7]\nvolume = [20, 80]"
    )
    (path := tmp_path / "discrete.toml").write_text(text)
    low, middle, high = quick(boluses(100), path).vpc.query("time < 1")["simulated"]
    assert (middle / low, high / low) == pytest.approx((1, 4), rel=0.01)


@pytest.mark.parametrize("command", [tdmjax.study, tdmjax.sweep])
def test_the_characteristics_are_those_of_the_courses_that_were_scored(plain, tmp_path, command):
    cohort = boluses(5).assign(CENS=0, WT=lambda rows: 10.0 * (1 + rows["ID"]))
    cohort["PATIENT"] = cohort["ID"].replace({2: 0})
    cohort.loc[11, "CENS"] = 1  # course 3 has a forecast, which is not scored
    cohort = cohort.drop(index=[8, 13, 14])  # course 2 has one occasion, and course 4 none
    settings = {"methods": "population", "levels": "all", "shard_rows": 3}
    result = command(cohort, plain, out=tmp_path / "out", **settings)
    weight = result.characteristics.set_index("characteristic").loc["Weight (kg)"]
    assert (weight["n"], weight["median"]) == (2, 15)
    flow = pd.read_csv(result.path / "tables" / "flow.csv").set_index("step")
    assert flow.loc["Levels scored"].tolist() == [2, 2, 2]
    assert "sample of" not in (result.path / "report.html").read_text("utf-8")


def test_a_study_that_scores_no_one_describes_no_one(plain, tmp_path):
    result = quick(
        boluses(5).assign(CENS=lambda rows: 1 * (rows["TIME"] == 24)), plain, out=tmp_path / "out"
    )
    assert "characteristics" not in result.names
    assert result.manifest["counts"]["patients_scored"] == 0


def test_censoring_does_not_make_a_true_model_look_wrong(plain):
    cohort = boluses(400, 0.09)
    below = (cohort["TIME"] < 1) & (cohort["DV"] < 20)
    cohort = cohort.assign(CENS=1 * below, DV=cohort["DV"].mask(below, 20))
    check = quick(cohort, plain).vpc.query("time < 1")
    assert check["n"].tolist() == [400] * 3
    assert check["observed"].between(check["low"], check["high"]).all()


@pytest.mark.parametrize(
    ("times", "amounts", "interval", "daily"),
    [
        ([0, 1, 9], [100, 800, 4000], "continuous", 2400),  # three bags, with no pause
        ([0, 168, 336], [700] * 3, "every 168 h", 100),
        ([0, 8, 16], [300] * 3, "every 8 h", 900),
    ],
)
def test_the_regimen_is_named_and_gives_the_daily_dose(plain, times, amounts, interval, daily):
    doses = pd.DataFrame({"TIME": times, "AMT": amounts, "RATE": 100})
    levels = pd.DataFrame({"TIME": [times[1] + 7.5, times[2] + 20], "AMT": 0, "DV": 10})
    result = quick(pd.concat([doses, levels]).sort_values("TIME").assign(ID=1), plain)
    table = result.characteristics.set_index("characteristic")
    assert table.loc["Interval at the first occasion", "category"] == interval
    assert table.loc["Dose at the first occasion (mg/day)", "median"] == pytest.approx(daily)
