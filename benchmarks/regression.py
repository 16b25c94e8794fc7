"""Time the mixed model beside statsmodels, and check the coverage of the evaluation's intervals.

    python benchmarks/regression.py [--largest ROWS] [--cohorts N]

All data are simulated. Times are CPU seconds, from the rows to the fit.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.regression.mixed_linear_model import MixedLM

from tdmjax.evaluation.evaluate import Evaluation, evaluate, tally
from tdmjax.evaluation.mixed_model import (
    ClusteredSums,
    MixedFit,
    fit_random_intercept,
    products_within,
)
from tdmjax.evaluation.strata import make_plan
from tdmjax.evaluation.tally import unit_count, unit_positions, units_of
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.variants import Label, Variant, VariantResult

PREDICTORS = 6
COMPARED_ROWS = 100_000
COHORT_SIZES = (6, 20, 110)
VARIANTS = (
    Variant("simulated", "conventional", Label("", 1.0).settings, "all"),
    *(
        Variant("simulated", "flattened", Label("", tenths / 10).settings, "all")
        for tenths in range(1, 10)
    ),
)


def timed(function: Callable, *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def long_table(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """An intercept, the predictors and a response, for unequal patients of 20 rows on average."""
    random = np.random.default_rng(0)
    patient = np.sort(random.integers(rows // 20, size=rows))
    table = random.standard_normal((rows, PREDICTORS + 2))
    table[:, 0] = 1
    table[:, -1] += table[:, :-1].sum(axis=1) + random.standard_normal(rows // 20)[patient]
    return table, patient


def own_fit(table: np.ndarray, patient: np.ndarray) -> MixedFit:
    sums = sums_of_rows(table, patient)
    return fit_random_intercept(sums, range(PREDICTORS + 1), PREDICTORS + 1)


def statsmodels_fit(table: np.ndarray, patient: np.ndarray) -> Any:
    return MixedLM(table[:, -1], table[:, :-1], patient).fit()


def report_speed(largest: int) -> None:
    data = long_table(COMPARED_ROWS)
    (own, own_seconds), (other, seconds) = timed(own_fit, *data), timed(statsmodels_fit, *data)
    print(f"{COMPARED_ROWS:,} rows: statsmodels {seconds:.2f} s, tdmjax {own_seconds:.3f} s")
    print(f"  {seconds / own_seconds:.0f} times as fast")
    print(f"  estimates differ by at most {np.abs(own.estimate - other.fe_params).max():.0e}")
    rows = COMPARED_ROWS
    while rows <= largest:
        seconds = timed(own_fit, *long_table(rows))[1]
        print(f"{rows:>12,} rows {seconds:7.3f} s {1e9 * seconds / rows:5.0f} ns a row")
        rows *= 10


def sums_of_rows(rows: np.ndarray, patient: np.ndarray) -> ClusteredSums:
    """From a table in the long form, with the patient of each row numbered from 0."""
    patients = np.flatnonzero(np.bincount(patient))
    units = units_of(patients.astype(np.uint64))
    unit = unit_positions(np.arange(patients[-1] + 1, dtype=np.uint64), units)
    products = products_within(rows.T, unit[patient], unit_count(units))
    sums = np.array([np.bincount(patient, column)[patients] for column in rows.T])
    return ClusteredSums(products, sums, unit[patients])


def simulated_study(patients: int, seed: int, bootstrap: int) -> Evaluation:
    """Errors shared by a patient and by a level's ten forecasts, which widen with lead time."""
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), random.integers(1, 6, patients))
    days, shape = random.gamma(3, 0.7, len(patient)), (len(VARIANTS), len(patient))
    columns = {"patient_key": patient.astype(np.uint64), "lead_time": 24 * days}
    columns["WT"] = random.lognormal(2.3, 0.6, patients)[patient]
    targets = pd.DataFrame(columns | {"occasion": 2, "observed": 10.0, "cens": 0})
    shared = random.normal(0, 0.2, patients)[patient] + random.normal(-0.04 * days, 0.2 + days / 30)
    forecast = 10 * np.exp(shared + random.normal(np.arange(shape[0])[:, None] / 100, 0.1, shape))
    fitted = np.zeros(shape[1], int), np.full(shape[1], 2), np.arange(shape[1])
    results = [
        VariantResult(variant, *fitted, {"forecast": row})
        for variant, row in zip(VARIANTS, forecast, strict=True)
    ]
    plan = make_plan(EvaluationOptions(bootstrap=bootstrap, seed=seed, medians="always"))
    return evaluate(tally(targets, results, plan), plan)


def intervals(study: Evaluation) -> pd.DataFrame:
    """The estimate and limits of each quantity whose coverage is checked."""
    ends = ["", "_low", "_high"]
    rows = {
        name: table.loc[1, [name + end for end in ends]].tolist()
        for table, names in (
            (study.tables["metrics"], ["rbias", "rrmse", "mape", "mdpe", "mdape", "f30"]),
            (study.tables["comparisons"], ["rbias_diff", "rrmse_diff"]),
        )
        for name in names
    }
    alone = study.tables["regression"].query(
        "response == 'relative_error' and analysis == 'unadjusted'"
    )
    for term in ("lead_time", "WT", "flattened 0.1"):
        row = alone[alone["term"] == term].iloc[0]
        rows[f"{term}, robust"] = [row.estimate, row.low, row.high]
        rows[f"{term}, model's own"] = [row.estimate, row.model_low, row.model_high]
    return pd.DataFrame(rows, index=["estimate", "low", "high"]).T


def report_coverage(cohorts: int) -> None:
    truth = intervals(simulated_study(500_000, seed=0, bootstrap=0))["estimate"]
    shares = {patients: coverage(truth, patients, cohorts) for patients in COHORT_SIZES}
    print(f"Percent of 95% intervals that cover the truth, in {cohorts:,} cohorts of each size")
    print(pd.DataFrame(shares).round(1).to_string())


def coverage(truth: pd.Series, patients: int, cohorts: int) -> pd.Series:
    """Of the intervals that are given, the percentage that hold the truth."""
    studies = (intervals(simulated_study(patients, seed, 1000)) for seed in range(1, cohorts + 1))
    covered = [truth.between(s["low"], s["high"]).astype(float)[s["low"].notna()] for s in studies]
    return 100 * pd.DataFrame(covered).mean()[truth.index]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=10_000_000, help="most rows; 0 times none")
    parser.add_argument("--cohorts", type=int, default=1000, help="for coverage; 0 skips it")
    arguments = parser.parse_args()
    if arguments.largest:
        report_speed(arguments.largest)
    if arguments.cohorts:
        report_coverage(arguments.cohorts)
