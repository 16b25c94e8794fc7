import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.stats import norm, qmc

import tdmjax
from benchmarks.measuring import read_cohort
from tdmjax.engine.backend import call
from tdmjax.engine.cases import forecast_cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.packing import Packer, Tasks
from tdmjax.inference.posterior import posterior_nodes
from tdmjax.inference.quantiles import weighted_quantiles
from tdmjax.methods.base import forecast_batch
from tdmjax.methods.posterior import Posterior
from tdmjax.model.load import parse_model
from tdmjax.pk.case import case_axes
from tdmjax.settings.groups import CaseOptions
from tests.oracles import deviances, dose, level, model_of, study, table

MANUAL = (Path(__file__).parents[2] / "docs" / "posterior.md").read_text(encoding="utf-8")
THREE_RATES = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
TRUE = ["true_lower", "true_median", "true_upper"]
DOSE_TIMES = np.arange(0, 96, 12)
ONE = {"CL": 5, "V": 50}
COMBINED = {"proportional_sd": 0.2, "additive_sd": 1.0}
CPU = jax.devices("cpu")[0]


def course(levels, target=95):
    """Boluses every 12 hours, with one occasion of `levels` and then one level to forecast."""
    fitted = [level(time, value, OCC=1) for time, value in levels.items()]
    records = [*map(dose, DOSE_TIMES), *fitted, level(target, OCC=2)]
    return sorted(records, key=lambda record: record["TIME"])


def concentration(p, time, doses=DOSE_TIMES):
    """The textbook sum of exponentials, for arrays of parameters."""
    since = (time - doses[doses < time])[:, None]
    k10 = p["CL"] / p["V"]
    if "Q" not in p:
        return 1000 / p["V"] * np.exp(-k10 * since).sum(0)
    k12, k21 = p["Q"] / p["V"], p["Q"] / p["V2"]
    root = np.sqrt((k10 + k12 + k21) ** 2 - 4 * k10 * k21)
    a, b = (k10 + k12 + k21 + root) / 2, (k10 + k12 + k21 - root) / 2
    terms = (a - k21) * np.exp(-a * since) + (k21 - b) * np.exp(-b * since)
    return 1000 / p["V"] * terms.sum(0) / root


def prior_draws(typical, variances, power=17):
    """Parameters on a Sobol net 1.5 times as wide as the prior, and -2 ln of their weights."""
    z = 1.5 * norm.ppf(qmc.Sobol(len(variances), seed=0).random_base2(power)).T
    etas = {name: np.sqrt(variances[name]) * row for name, row in zip(variances, z, strict=True)}
    parameters = {name: value * np.exp(etas.get(name, 0)) for name, value in typical.items()}
    return parameters, (z**2).sum(0) * (1 - 1 / 1.5**2)


def normalised(deviance):
    weight = np.exp((deviance.min() - deviance) / 2)
    return weight / weight.sum()


def weights(draws, error, levels):
    parameters, prior = draws
    data = sum(deviances(error, concentration(parameters, t), y) for t, y in levels.items())
    return normalised(prior + data)


def true_quantiles(values, weight):
    return np.quantile(values, [0.05, 0.5, 0.95], weights=weight, method="inverted_cdf")


def measured_quantile(error, true, weight, probability):
    def below(q):
        if "log_sd" in error:
            return weight @ norm.cdf(np.log(q), np.log(true), error["log_sd"])
        parts = error.get("additive_sd", 0), error.get("proportional_sd", 0) * true
        sd = sum(parts) if error.get("form") == "summed-sds" else np.hypot(*parts)
        return weight @ norm.cdf(q, true, sd)

    return brentq(lambda q: below(q) - probability, 1e-9, 1e3)


def first_batch(cohort, model):
    histories = build_histories(forecast_cases(read_cohort(cohort)[0], CaseOptions()), model)
    everyone = np.arange(len(histories.cases))
    return next(Packer(histories, CPU).batches(Tasks.under("all", everyone), Posterior.needs))


class TestTheWorkedExample:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls):
        start = [dose(0, 100), level(12, 1.45, OCC=1)]
        daily = [dose(100, 100, SS=1, II=24), level(124, OCC=2)]
        courses = {
            "1 daily": start + daily,
            "2 twice daily": [*start, dose(100, 50, SS=1, II=12), level(112, OCC=2)],
            "3 two levels": [*start, level(24, 0.48, OCC=1), *daily],
        }
        return study(table(courses), parse_model(THREE_RATES), ["posterior", "population"])

    @pytest.fixture
    def probabilities(self, result):
        return result.fits.query("method == 'posterior'").filter(like="probability").to_numpy()

    @pytest.fixture
    def forecasts(self, result):
        return result.forecasts.query("method == 'posterior'")

    def test_posterior_probabilities(self, probabilities):
        assert_allclose(probabilities[0], [0.071340, 0.768618, 0.160043], atol=1e-6)
        assert_allclose(probabilities[2], [0.0018, 0.9978, 0.0004], atol=6e-5)

    def test_likelihood_kernels(self, probabilities):
        first, second = probabilities[0] / [0.25, 0.5, 0.25], probabilities[2] / probabilities[0]
        assert_allclose(first * 0.9686 / first[1], [0.1798, 0.9686, 0.4034], atol=2e-4)
        assert_allclose(second * 0.9313 / second[1], [0.0186, 0.9313, 0.00166], rtol=3e-3)

    def test_mean_troughs(self, forecasts):
        assert_allclose(forecasts["forecast"][:2], [0.492290, 1.063099], atol=1e-6)

    def test_the_true_trough_takes_the_three_values(self, forecasts):
        expected = [[0.2974, 0.4988, 0.8590], [0.7762, 1.078, 1.551]]
        assert_allclose(forecasts[TRUE][:2], expected, atol=5e-4)

    def test_the_central_95_percent_spans_the_support(self, forecasts, probabilities):
        troughs = forecasts[TRUE].to_numpy()[0, ::-1]
        with jax.enable_x64(True):
            ends = weighted_quantiles(troughs, probabilities[0], np.array([0.025, 0.975]))
        assert_allclose(ends, [0.2974, 0.8590], atol=1e-4)

    def test_the_measured_trough_adds_assay_error(self, forecasts, probabilities):
        troughs = 5 / np.expm1(24 * np.array([0.08, 0.10, 0.12]))
        expected = [
            measured_quantile({"log_sd": 0.15}, troughs, probabilities[0], p) for p in (0.05, 0.95)
        ]
        assert_allclose(forecasts[["lower", "upper"]].iloc[0], expected, rtol=1e-3)

    def test_other_methods_take_the_geometric_mean(self, result):
        k = (0.08 * 0.10**2 * 0.12) ** 0.25
        forecast = result.forecasts.query("method == 'population'")["forecast"].iloc[0]
        assert forecast == pytest.approx(5 / np.expm1(24 * k))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.25, 0.50, 0.25", "25, 50, 25", "must sum to 1"),
        ("0.08, 0.10, 0.12", "0.08, 0.10", "2 values for 3 probabilities"),
        ("0.08, 0.10, 0.12", "0, 0.10, 0.12", "greater than 0"),
        ("probability", "weight", "give probability"),
        ("V = 20", "V = 20\nk = 0.1", "also a line"),
        ("[error]", "[variances]\nV = 0.1\n[error]", "takes the place of variances"),
    ],
)
def test_a_faulty_support_is_refused_by_name(old, new, message):
    with pytest.raises(tdmjax.InputError, match=message):
        parse_model(THREE_RATES.replace(old, new))


BRUTE_FORCE = {
    "one compartment": (ONE, {"CL": 0.17, "V": 0.05}, COMBINED),
    "summed SDs": (ONE, {"CL": 0.17, "V": 0.05}, COMBINED | {"form": "summed-sds"}),
    "like goti2018": (
        {"CL": 4.5, "V": 58.4, "Q": 6.5, "V2": 38.4},
        {"CL": 0.1584, "V": 0.6659, "V2": 0.326},
        {"proportional_sd": 0.227, "additive_sd": 3.4},
    ),
    "like thomson2009": (
        {"CL": 2.99, "V": 47.25, "Q": 2.28, "V2": 51.24},
        {"CL": 0.0729, "V": 0.0225, "Q": 0.2401, "V2": 1.69},
        {"proportional_sd": 0.15, "additive_sd": 1.6},
    ),
}


@pytest.mark.parametrize(("typical", "variances", "error"), BRUTE_FORCE.values(), ids=BRUTE_FORCE)
def test_means_and_quantiles_match_brute_force(typical, variances, error):
    fitted = [{23: 9}, {23: 4}, {23: 28}, {13: 45}, {13: 30, 23: 8}, {13: 20, 23: 17}, {35: 12}]
    cohort = table({str(i): course(levels) for i, levels in enumerate(fitted)})
    # The objective is for MAP: a posterior has the whole likelihood whatever it says.
    model = model_of(typical, variances, error)
    result = study(cohort, model, ["posterior"], objective="least-squares")
    draws = prior_draws(typical, variances)
    true = concentration(draws[0], 95)
    for i, levels in enumerate(fitted):
        weight, row = weights(draws, error, levels), result.forecasts.iloc[i]
        assert row["forecast"] == pytest.approx(weight @ true, rel=0.005)
        assert_allclose(row[TRUE].astype(float), true_quantiles(true, weight), rtol=0.03)
        assert row["upper"] == pytest.approx(measured_quantile(error, true, weight, 0.95), rel=0.01)
        eta = weight @ np.log(draws[0]["CL"] / typical["CL"])
        assert result.fits["eta_CL"][i] == pytest.approx(eta, abs=0.003)


@pytest.mark.parametrize("log_sd", [0.2, 0.1, 0.03, 0.01])
@pytest.mark.parametrize("time", [9.5, 10])
def test_both_peaks_of_a_posterior_count(time, log_sd):
    """A low level is explained by a large volume, or by a small one that empties fast."""
    error, once = {"log_sd": log_sd}, np.zeros(1)
    cohort = table({"1": [dose(0), level(time, 4, OCC=1), level(24, OCC=2)]})
    row = study(cohort, model_of(ONE, {"V": 0.25}, error), ["posterior"]).forecasts.iloc[0]
    parameters, prior = prior_draws(ONE, {"V": 0.25})
    weight = normalised(prior + deviances(error, concentration(parameters, time, once), 4))
    true = concentration(parameters, 24, once)
    assert 0.1 < weight[parameters["V"] > 50].sum() < 0.9
    assert row["forecast"] == pytest.approx(weight @ true, rel=0.005)
    assert_allclose(row[TRUE].astype(float), true_quantiles(true, weight), rtol=0.03)
    expected = [measured_quantile(error, true, weight, p) for p in (0.05, 0.95)]
    assert_allclose(row[["lower", "upper"]].astype(float), expected, rtol=0.03)


@pytest.mark.parametrize(("observed", "log_sd"), [(30, 0.2), (200, 0.2), (20_000, 0.2), (30, 1e-3)])
def test_a_conjugate_posterior_is_found_however_far_out_or_narrow(observed, log_sd):
    """Just after a bolus ln C is linear in eta, so the posterior is normal."""
    records = [dose(0), level(0, observed, OCC=1), dose(50, EVID=4), level(50, OCC=2)]
    model = model_of(ONE, {"V": 0.09}, {"log_sd": log_sd})
    result = study(table({"1": records}), model, ["posterior"])
    variance = 1 / (1 / 0.09 + 1 / log_sd**2)
    eta = variance * np.log(20 / observed) / log_sd**2
    row = result.forecasts.iloc[0]
    assert result.fits["eta_V"][0] == pytest.approx(eta, abs=1e-3)
    assert row["forecast"] == pytest.approx(20 * np.exp(variance / 2 - eta), rel=1e-3)
    upper = 20 * np.exp(norm.ppf(0.95, -eta, np.sqrt(variance + log_sd**2)))
    assert row["upper"] == pytest.approx(upper, rel=3e-3)


def test_the_forecast_occasion_has_its_effect_drawn_from_the_prior():
    def occasion(number, value):
        return [dose(50 * number, EVID=4, OCC=number), level(50 * number, value, OCC=number)]

    courses = {"short": [30, 20], "long": [30, 25, 35, 28, 31, 20]}
    records = {
        name: [record for pair in enumerate(values, 1) for record in occasion(*pair)]
        for name, values in courses.items()
    }
    model = model_of(ONE, {"V": 0.09}, {"log_sd": 0.2}, {"V": 0.04})
    rows = study(table(records), model, ["posterior"], history="all").forecasts
    for name, values in courses.items():
        logs, row = np.log(np.divide(values[:-1], 20)), rows[rows["id"] == name].iloc[-1]
        variance = 1 / (1 / 0.09 + len(logs) / 0.08)
        centre = variance * logs.sum() / 0.08
        assert row["forecast"] == pytest.approx(
            20 * np.exp(centre + variance / 2 + 0.02), rel=0.005
        )
        upper = 20 * np.exp(norm.ppf(0.95, centre, np.sqrt(variance + 0.04)))
        assert row["true_upper"] == pytest.approx(upper, rel=0.02)
    assert_allclose(*rows.groupby("id")["forecast"].first(), rtol=1e-9)


def test_censoring_and_the_half_life_enter_the_likelihood():
    typical, variances, error = BRUTE_FORCE["one compartment"]
    records = [r | {"CENS": int(r["TIME"] == 23)} for r in course({13: 18, 23: 5})]
    model = model_of(typical, variances, error)
    row = study(table({"1": records}), model, ["posterior"], half_life=10).forecasts.iloc[0]
    parameters, prior = prior_draws(typical, variances)
    older = deviances(error, concentration(parameters, 13), 18)
    weight = normalised(prior + older / 2 + deviances(error, concentration(parameters, 23), 5, 1))
    assert row["forecast"] == pytest.approx(weight @ concentration(parameters, 95), rel=0.005)


def test_a_posterior_too_thin_to_integrate_is_withheld():
    """With all but no error, a trough leaves a curved hairline in the plane of CL and V."""
    model = model_of(ONE, {"CL": 0.3, "V": 0.6}, {"log_sd": 1e-6})
    row = study(table({"1": course({11: 6})}), model, ["posterior"]).forecasts.iloc[0]
    assert row["status"] == "poor-integration"
    assert np.isnan(row["forecast"])


def test_intervals_cover_90_percent_of_levels_simulated_from_the_model():
    rows = study(tdmjax.simulate(1000, seed=5, drift="none"), "le2014", ["posterior"]).forecasts
    assert (rows["status"] == "ok").all()
    assert rows["observed"].between(rows["lower"], rows["upper"]).mean() == pytest.approx(
        0.9, abs=0.02
    )


def test_it_passes_the_checks_of_every_method():
    tdmjax.check_method("posterior")


class TestOneBatch:
    typical, variances, error = BRUTE_FORCE["one compartment"]

    @pytest.fixture(scope="class")
    @classmethod
    def batch(cls):
        cohort = table({"1": course({13: 30, 23: 8})})
        return first_batch(cohort, model_of(cls.typical, cls.variances, cls.error))

    def test_weighted_nodes_give_posterior_expectations(self, batch):
        eta, weight = call(posterior_nodes, CPU, batch.model, batch.case)
        draws = prior_draws(self.typical, self.variances)
        expected = weights(draws, self.error, {13: 30, 23: 8}) @ draws[0]["CL"]
        assert weight[:, 0] @ (5 * np.exp(eta[0, :, 0])) == pytest.approx(expected, rel=1e-3)

    def test_with_no_level_the_nodes_are_the_prior(self, batch):
        eta, weight = call(posterior_nodes, CPU, batch.model, batch.case)
        assert len(batch.tasks) < len(batch.lanes)
        assert_allclose(eta[..., -1] ** 2 @ weight[:, -1], [0.17, 0.05], rtol=1e-3)

    def test_a_case_with_no_batch_axis_gets_the_same_answer(self, batch):
        def first(field, axis):
            return field if axis is None else np.asarray(field)[..., 0]

        case = jax.tree.map(first, batch.case, case_axes(batch.case))
        alone = call(forecast_batch, CPU, Posterior(), batch.model, case)
        together = call(forecast_batch, CPU, Posterior(), batch.model, batch.case)
        assert_allclose(alone.quantiles[..., 0], together.quantiles[..., 0, 0], rtol=1e-9)


def test_weighted_quantiles_are_numpys():
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, 3, (200, 30)).round(1)
    weight = rng.dirichlet(np.full(200, 0.2), 30).T
    probabilities = np.array([0.01, 0.05, 0.5, 0.95])
    with jax.enable_x64(True):
        found = weighted_quantiles(values, weight, probabilities)
    expected = np.quantile(values, probabilities, 0, weights=weight, method="inverted_cdf")
    assert_array_equal(found, expected)
