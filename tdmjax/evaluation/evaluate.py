"""From a shard's forecasts to its tally, and from the sum of the tallies to the tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdmjax.evaluation import comparisons
from tdmjax.evaluation.best import best_table
from tdmjax.evaluation.bootstrap import FEWEST_PATIENTS, Resamples
from tdmjax.evaluation.errors import (
    Errors,
    Targets,
    failure_table,
    tally_unscored,
    unscored_columns,
    unscored_notices,
)
from tdmjax.evaluation.metrics import (
    PAPER_TERMS,
    metric_columns,
    other_terms,
    paper_columns,
    percentage_errors,
    size_columns,
    sums_of,
)
from tdmjax.evaluation.ranking import CommonTargets, ranking_notices, ranking_table
from tdmjax.evaluation.regression import RegressionSums, regression_table
from tdmjax.evaluation.strata import Plan, Strata, lead_time_table, strata_table
from tdmjax.evaluation.summed_sweep import with_pairs
from tdmjax.evaluation.tally import HASHED_UNITS, MOST_SINGLE_PATIENTS, Key, Tally, variant_table
from tdmjax.registry import CONVENTIONAL, REFERENCES
from tdmjax.variants import VARIANT, VariantResult, in_order, pairing_order
from tdmjax.vocabulary import ABSENT

_References = dict[tuple[str, str, str], comparisons.Summed]
"""The MAP forecasts, by model, scheme and method."""
_VARIANT_BATCH = 128


def tally(table: pd.DataFrame, results: Sequence[VariantResult], plan: Plan) -> Tally:
    """Reduce one shard's forecasts to all that `evaluate` needs.

    Parameters
    ----------
    table : one row for each target: `patient_key` (uint64), `occasion`, `lead_time` (h), `observed`
        (mg/L), `cens`, and covariates in upper case as known at the cut-off.
    """
    # A patient without a row in the forecast table is in no resample.
    listed = np.logical_or.reduce([result.target_status != ABSENT for result in results])
    if not listed.any():
        return Tally()
    targets = Targets(table if listed.all() else table[listed], plan.options)
    results = _in_pairing_order(result.of_targets(listed) for result in results)
    scored = {result.variant: targets.scored(result) for result in results}
    common, regression = CommonTargets(targets, scored), RegressionSums(targets)
    bands, *strata = (Strata(targets, by) for by in (plan.bands, *plan.stratifiers))
    lead_time = targets.table["lead_time"].to_numpy(float)
    untimed = np.isnan(lead_time) & np.logical_or.reduce(list(scored.values()))
    targets.tally.counts["no_lead_time",] += int(np.count_nonzero(untimed))
    lead_time, whole = np.nan_to_num(lead_time), None
    references: _References = {}
    # One variant at a time, so that the work stays in the cache.
    for result in results:
        variant = result.variant
        own = _tally_paper_metrics(targets, result, scored[variant], references)
        errors = own.errors
        _tally_other_metrics(targets, result, errors, strata)
        for _, band, sums in bands.sums([*errors.paper_terms, lead_time * errors.weight]):
            targets.tally.sums["lead_time", variant, band] = sums
        common.tally(variant, errors.relative)
        regression.add(own)
        if variant.levels == "all":
            whole = own
        elif whole and whole.variant == variant._replace(levels="all"):
            comparisons.tally_scheme(targets, own, whole)
    return targets.tally


def tally_variants(targets: Targets, results: Iterable[VariantResult]) -> None:
    """Add to the tally what `evaluate_sweep` needs of these forecasts."""
    references: _References = {}
    for result in _in_pairing_order(results):
        _tally_paper_metrics(targets, result, targets.scored(result), references)


def _in_pairing_order(results: Iterable[VariantResult]) -> list[VariantResult]:
    """Those that have any row, each after those that it is paired with."""
    listed = (result for result in results if (result.target_status != ABSENT).any())
    return sorted(listed, key=lambda result: pairing_order(result.variant))


def _tally_paper_metrics(
    targets: Targets, result: VariantResult, scored: np.ndarray, references: _References
) -> comparisons.Summed:
    variant, errors = result.variant, targets.errors(scored, result.forecast)
    tally_unscored(targets, variant, result.target_status, scored)
    sums = targets.by_unit.sum_each(errors.paper_terms)
    own = comparisons.Summed(
        variant, errors, result.n_levels.take(result.case), sums, targets.seen(scored)
    )
    targets.keep(("metrics", variant), own.sums, own.seen)
    if variant.method in REFERENCES:
        references.setdefault((variant.model, variant.levels, variant.method), own)
    for method in REFERENCES if comparisons.may_see_all_levels(variant.method) else [CONVENTIONAL]:
        if reference := references.get((variant.model, variant.levels, method)):
            comparisons.tally_pair(targets, own, reference)
    return own


def _tally_other_metrics(
    targets: Targets, result: VariantResult, errors: Errors, strata: list[Strata]
) -> None:
    variant, terms = result.variant, other_terms(targets, errors, result)
    key, sums = ("metrics", variant), targets.tally.sums
    sums[key] = np.concatenate([sums[key], targets.by_unit.sum_each(terms)])
    _keep_errors(targets, key, errors, errors.scored)
    for by in strata:
        for position, stratum, within in by.sums(errors.paper_terms + terms):
            inside = errors.scored & (by.position == position)
            targets.keep(("strata", variant, by.column, stratum), within, targets.seen(inside))
            _keep_errors(targets, ("strata", variant, by.column, stratum), errors, inside)


def _keep_errors(targets: Targets, key: Key, errors: Errors, inside: np.ndarray) -> None:
    few = targets.tally.units is not None
    if targets.tally.keeps_errors or (few and targets.options.medians == "auto"):
        at = np.flatnonzero(inside & targets.positive)
        targets.per_patient["errors", *key] = percentage_errors(targets, errors)[at]
        targets.per_patient["owners", *key] = targets.by_patient.group[at].astype(np.int32)


class Evaluation(NamedTuple):
    """docs/evaluation.md defines every table and column."""

    tables: dict[str, pd.DataFrame]
    notices: list[str]


def evaluate(tally: Tally, plan: Plan) -> Evaluation:
    """Every table of a study, from the sum of what `tally` gave for its shards."""
    resamples = Resamples(tally.unit_count, plan.options)
    tables, notices = _curves(tally, resamples, metric_columns)
    ranking, (regression, of_regression) = ranking_table(tally, resamples), regression_table(tally)
    if tally.units is None and plan.options.medians == "auto":
        notices += [
            f"Above {MOST_SINGLE_PATIENTS:,} patients, MDPE and MDAPE need --medians always."
        ]
    notices = ranking_notices(ranking, tables["metrics"], tables["failures"]) + notices
    tables |= {
        "ranking": ranking,
        "strata": strata_table(tally, plan, resamples),
        "lead_time": lead_time_table(tally, resamples),
        "regression": regression,
        "schemes": comparisons.scheme_table(tally, resamples),
    }
    return Evaluation(tables, notices + of_regression)


def evaluate_sweep(tally: Tally, plan: Plan) -> Evaluation:
    """The curves of a sweep and the best setting of each, from what `tally_variants` gave."""
    tally = with_pairs(tally)
    return _curves(tally, Resamples(tally.unit_count, plan.options), _paper_metrics)


def _curves(tally: Tally, resamples: Resamples, scores: Callable[..., dict]) -> Evaluation:
    """The tables that a study and a sweep share. Variants go in batches, which bounds memory."""
    variants, scored, paired = in_order(key[1] for key in tally.of_kind("metrics")), [], []
    for start in range(0, max(len(variants), 1), _VARIANT_BATCH):
        batch = variants[start : start + _VARIANT_BATCH]
        keys = [("metrics", variant) for variant in batch]
        counts = size_columns(tally, keys) | unscored_columns(tally, batch)
        scored.append(variant_table(batch, counts | scores(tally, keys, resamples)))
        paired.append(comparisons.comparison_table(tally, batch, resamples))
    metrics, best = pd.concat(scored, ignore_index=True), best_table(tally, variants, resamples)
    tables = {
        "metrics": metrics,
        "comparisons": _mark_best(pd.concat(paired, ignore_index=True), best),
    }
    tables |= {"best": best, "failures": failure_table(tally, variants)}
    return Evaluation(tables, _notices(tally, metrics))


def _paper_metrics(tally: Tally, keys: Sequence[Key], resamples: Resamples) -> dict:
    return paper_columns(sums_of(tally, keys, PAPER_TERMS), resamples)


def _mark_best(paired: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    found = paired[VARIANT].merge(best[VARIANT], how="left", indicator=True)["_merge"]
    return paired.assign(best_fixed=(found == "both").to_numpy())


def _notices(tally: Tally, metrics: pd.DataFrame) -> list[str]:
    notices = unscored_notices(metrics)
    if 0 < metrics["patients"].max() < FEWEST_PATIENTS:
        notices.append(f"An interval needs at least {FEWEST_PATIENTS} patients, so there is none.")
    if untimed := tally.counts["no_lead_time",]:
        notices.append(f"Levels whose lead time is unknown, and so in no band of it: {untimed:,}.")
    if tally.units is None:
        notices.append(
            f"The {len(tally.patients):,} patients are hashed into {HASHED_UNITS:,} "
            "groups, which are resampled whole."
        )
    return notices
