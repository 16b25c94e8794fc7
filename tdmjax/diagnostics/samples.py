"""The small tables that figures are drawn from, on a bounded sample of patients."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.cohort.cohort import Cohort, courses_at
from tdmjax.diagnostics.cohort_summary import by_occasion, characteristics
from tdmjax.diagnostics.vpc import CHECKED_PATIENTS, predictive_check
from tdmjax.display import Display
from tdmjax.engine.cases import Cases, forecast_cases, whole_courses
from tdmjax.evaluation.tally import variant_table
from tdmjax.model.population import PopulationModel
from tdmjax.registry import CONVENTIONAL
from tdmjax.runs import any_by
from tdmjax.variants import VariantResult, scheme_order
from tdmjax.vocabulary import Status

SAMPLED_PATIENTS = 1000
ETA_EDGES = np.linspace(-4, 4, 33)
"""The bins of a random effect, in SDs of its prior. The outermost take whatever lies beyond."""

# A method with more settings than this is being swept, and is not sampled.
_MOST_SETTINGS = 10


def highest_key(keys: pd.Series, patients: int) -> int:
    """The key up to which there are at most so many patients."""
    return int(np.unique(keys)[:patients].max(initial=0))


def shard_samples(
    cases: Cases, targets: pd.DataFrame, results: Sequence[VariantResult], key: int
) -> dict[str, pa.Table]:
    """What one shard adds to each sample."""
    samples = {
        "forecast_sample": sample_forecasts(targets, results, key),
        "eta_sample": _sample_etas(cases, results, key),
    }
    return {name: pa.table(rows) for name, rows in samples.items() if len(rows)}


def scored_sample(cases: Cases, scored: np.ndarray, key: int) -> dict[str, pa.Table]:
    """The IDs of the courses that have a `scored` target, for the patients up to `key`."""
    courses = cases.cohort.courses
    chosen = any_by(cases.course[cases.targets[0]], scored, len(courses))
    ids = courses["id"][chosen & (courses["patient_key"] <= key)]
    return {"scored_sample": pa.table({"id": pa.array(ids, pa.string())})} if len(ids) else {}


def sample_forecasts(
    targets: pd.DataFrame, results: Sequence[VariantResult], key: int
) -> pd.DataFrame:
    """Forecasts of uncensored levels under the first scheme, for the patients up to `key`."""
    scheme = min((one.variant.levels for one in results), key=scheme_order)
    results = [one for one in results if one.variant.levels == scheme]
    settings = Counter(one.variant[:2] for one in results)
    results = [one for one in results if settings[one.variant[:2]] <= _MOST_SETTINGS]
    chosen = np.flatnonzero((targets["patient_key"] <= key) & (targets["cens"] == 0))
    forecast = np.reshape([one.forecast[chosen] for one in results], (len(results), len(chosen)))
    row, target = np.nonzero(~np.isnan(forecast))
    names = variant_table([one.variant for one in results], {}).take(row)
    observed = targets["observed"].to_numpy()[chosen[target]]
    return names.assign(observed=observed, forecast=forecast[row, target]).reset_index(drop=True)


def _sample_etas(cases: Cases, results: Sequence[VariantResult], key: int) -> pd.DataFrame:
    """Conventional MAP estimates under the first scheme, for the patients up to `key`."""
    scheme = min((one.variant.levels for one in results), key=scheme_order)
    chosen = cases.cohort.courses["patient_key"].to_numpy()[cases.course] <= key
    parts = [
        pd.DataFrame({"value": values[chosen & (one.status == Status.OK)]}).assign(
            model=one.variant.model, eta=name.removeprefix("eta_")
        )
        for one in results
        if (one.variant.method, one.variant.levels) == (CONVENTIONAL, scheme)
        for name, values in one.per_fit.items()
        if name.startswith("eta_")
    ]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def in_order_of_value(sample: pd.DataFrame) -> pd.DataFrame:
    """Neighbouring rows are then no longer one patient's, nor in the order of the shards."""
    return sample.sort_values(list(sample.columns), ignore_index=True)


def eta_tables(sample: pd.DataFrame, models: Sequence[PopulationModel]) -> dict[str, pd.DataFrame]:
    """`etas`, with shrinkage = 100 (1 - SD / omega), and their histograms `eta_bins`."""
    summaries, bins = [], []
    for model, eta, omega, values in _estimates(sample, models):
        sd = values.std(ddof=1)
        summaries.append(
            (model, eta, len(values), values.mean(), sd, omega, 100 - 100 * sd / omega)
        )
        counts = np.histogram(np.clip(values / omega, *ETA_EDGES[[0, -1]]), ETA_EDGES)[0]
        bins += [(model, eta, *row) for row in zip(ETA_EDGES, ETA_EDGES[1:], counts, strict=False)]
    return {
        "etas": pd.DataFrame(
            summaries, columns=["model", "eta", "n", "mean", "sd", "omega", "shrinkage"]
        ),
        "eta_bins": pd.DataFrame(bins, columns=["model", "eta", "low", "high", "n"]),
    }


def _estimates(
    sample: pd.DataFrame, models: Sequence[PopulationModel]
) -> Iterator[tuple[str, str, float, np.ndarray]]:
    groups = dict(iter(sample.groupby(["model", "eta"])["value"]))
    for model in models:
        for eta, variance in zip(model.etas, np.diag(model.omega), strict=True):
            if variance > 0 and len(values := groups.get((model.name, eta), ())) > 1:
                yield model.name, eta, np.sqrt(variance), np.asarray(values)


SAMPLES = ("forecast_sample", "eta_sample", "scored_sample")
"""The tables of a shard that serve only to make these."""


def descriptive_tables(
    sample: Cases,
    models: Sequence[PopulationModel],
    samples: Mapping[str, pd.DataFrame],
    seed: int,
    device: Any,
    display: Display,
) -> tuple[dict[str, Any], dict[str, int]]:
    """The tables, and how many patients each rests on.

    Those that take any time are left as functions, which a result calls when they are read.
    """
    patients = _patients(sample.cohort)
    tables: dict[str, Any] = {}
    sizes = {"vpc": min(patients, CHECKED_PATIENTS)}
    sizes |= dict.fromkeys(["forecast_sample", "etas"], min(patients, SAMPLED_PATIENTS))
    if "scored_sample" in samples:
        is_scored = sample.cohort.courses["id"].isin(samples["scored_sample"]["id"])
        scored = forecast_cases(
            courses_at(sample.cohort, np.flatnonzero(is_scored)), sample.options
        )
        needed = {name for model in models for name in model.covariates}
        tables["characteristics"] = partial(characteristics, scored, needed, display)
        tables["occasions"] = partial(by_occasion, scored, display)
        sizes |= dict.fromkeys(["characteristics", "occasions"], _patients(scored.cohort))
    tables["vpc"] = partial(_checked, sample, models, seed, device)
    if "forecast_sample" in samples:
        tables["forecast_sample"] = in_order_of_value(samples["forecast_sample"])
    if "eta_sample" in samples:
        tables |= eta_tables(in_order_of_value(samples["eta_sample"]), models)
    return tables, sizes


def _patients(cohort: Cohort) -> int:
    return cohort.courses["patient_key"].nunique()


def _checked(sample: Cases, models: Sequence[PopulationModel], seed: int, device: Any) -> Any:
    keys = sample.cohort.courses["patient_key"]
    fewer = courses_at(sample.cohort, np.flatnonzero(keys <= highest_key(keys, CHECKED_PATIENTS)))
    return predictive_check(whole_courses(fewer, sample.options), models, seed, device)
