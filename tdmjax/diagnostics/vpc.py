"""The prediction-corrected visual predictive check (Bergstrand et al., AAPS J 2011;13:143).

Each level, measured or simulated, is multiplied by the median population prediction of its bin
over its own. That removes what doses and covariates explain, doses changed in answer to earlier
levels included.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Array

from tdmjax.diagnostics.cohort_summary import dosed_levels
from tdmjax.engine.cases import Cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.outputs import is_chosen
from tdmjax.engine.packing import REPLICATE_LANES, Batch
from tdmjax.engine.predict import simulate_levels
from tdmjax.model.population import PopulationModel
from tdmjax.pk.case import Case
from tdmjax.pk.numeric_model import NumericModel, draw_etas, measured_level
from tdmjax.pk.simulate import at_levels

CHECKED_PATIENTS, REPLICATES = 500, 200
PERCENTILES = (5, 50, 95)
_MOST_BINS, _FEWEST_LEVELS = 7, 15
# A cut must remove this much variance of ln(1 + hours), or it would part one cluster of times.
_LEAST_GAIN = 5e-4
# A prediction this small, in the model's unit, is no drug, and correcting by it would mean nothing.
_NO_DRUG = 1e-6
_COLUMNS = "model time time_low time_high n percentile observed simulated low high"


def predictive_check(
    courses: Cases, models: Sequence[PopulationModel], seed: int, device: Any
) -> pd.DataFrame:
    """For each model, bin of hours since the dose, and percentile: measured against simulated.

    `low` and `high` hold 95% of the simulated cohorts.
    """
    levels, limits = dosed_levels(courses).sort_values("since", kind="stable"), _limits(courses)
    rows = []
    for model in models:
        histories, draws = build_histories(courses, model), partial(_draws, model, seed)
        simulated = simulate_levels(histories, _replicates, draws, device, REPLICATE_LANES)
        if not simulated.size:
            continue
        simulated = simulated[levels.index]
        least = _NO_DRUG * model.drug_units.milligrams_per_litre
        kept = (simulated[:, 0] > least) & np.isfinite(simulated).all(axis=1)
        rows += [(model.name, *row) for row in _binned(levels[kept], simulated[kept], limits)]
    return pd.DataFrame(rows, columns=_COLUMNS.split())


def _limits(courses: Cases) -> tuple[float, float]:
    """The highest lower limit and the lowest upper one, within which every level is known.

    Leaving censored levels out would raise the measured percentiles and not the simulated ones.
    """
    chosen = is_chosen(courses.cohort, courses.options)
    level, cens = (courses.cohort.events[name].to_numpy()[chosen] for name in ("dv", "cens"))
    return level[cens > 0].max(initial=-np.inf), level[cens < 0].min(initial=np.inf)


def _draws(model: PopulationModel, seed: int, batch: Batch) -> list[Any]:
    """Etas and standard normal errors. Replicate 0 is the population prediction."""
    cholesky = np.asarray(batch.model.cholesky)

    def of_course(case: int) -> list[np.ndarray]:
        between, within = np.random.default_rng([seed, case]).spawn(2)
        eta = draw_etas(model, cholesky, REPLICATES, between, within)
        # Padding comes last, and so changes no draw.
        errors = within.normal(size=(batch.shape.levels, REPLICATES))
        return [np.insert(draws, 0, 0, axis=1) for draws in (eta, errors)]

    return [np.stack(x, axis=-1) for x in zip(*map(of_course, batch.lanes.tolist()), strict=True)]


def _replicates(model: NumericModel, case: Case, eta: Array, errors: Array) -> Array:
    return measured_level(model, at_levels(model, case, eta), errors)


def _binned(
    levels: pd.DataFrame, simulated: np.ndarray, limits: tuple[float, float]
) -> Iterator[tuple]:
    hours, typical = levels["since"].to_numpy().round(6), simulated[:, 0]
    cohorts = np.column_stack([levels["level"], simulated[:, 1:]]).clip(*limits)
    for part in (slice(*ends) for ends in pairwise(bin_edges(hours))):
        corrected = cohorts[part] * (np.median(typical[part]) / typical[part])[:, None]
        place = (np.median(hours[part]), hours[part][0], hours[part][-1], len(corrected))
        found = np.percentile(corrected, PERCENTILES, axis=0)
        for percentile, values in zip(PERCENTILES, found, strict=True):
            yield *place, percentile, values[0], *np.percentile(values[1:], [50, 2.5, 97.5])


def bin_edges(hours: np.ndarray) -> list[int]:
    """Positions that cut sorted `hours` into bins, each cut made where it removes most variance.

    Sampling times cluster at peaks and troughs, which bins of equal count would mix.
    """
    edges, scaled = sorted({0, len(hours)}), np.log1p(hours)
    while 1 < len(edges) <= _MOST_BINS:
        gain, cut = max(_best_cut(scaled, *ends) for ends in pairwise(edges))
        if gain <= _LEAST_GAIN * len(hours):
            break
        edges = sorted([*edges, cut])
    return edges


def _best_cut(values: np.ndarray, begin: int, end: int) -> tuple[float, int]:
    part = values[begin:end] - values[begin:end].mean()
    size = np.arange(_FEWEST_LEVELS, len(part) - _FEWEST_LEVELS + 1)
    gain = np.cumsum(part)[size - 1] ** 2 * len(part) / (size * (len(part) - size))
    gain *= part[size] > part[size - 1]
    return max(zip(gain.tolist(), (begin + size).tolist(), strict=True), default=(0.0, begin))
