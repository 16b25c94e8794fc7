"""Simulated forecast grids, and their long form for plain pandas to check."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd

from tdmjax import variants
from tdmjax.evaluation.errors import Targets
from tdmjax.evaluation.evaluate import evaluate, tally, tally_variants
from tdmjax.evaluation.strata import make_plan
from tdmjax.settings.groups import EvaluationOptions
from tdmjax.variants import Label, VariantResult
from tdmjax.vocabulary import ABSENT, STATUS_LABELS, Status

METHODS = (
    ("population", None),
    ("first-order", None),
    ("conventional", 1.0),
    ("flattened", 0.1),
    ("flattened", 0.5),
    ("kalman", None),
)


class Spread(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    crps: np.ndarray


class Variant(NamedTuple):
    """With a field for each column that names it."""

    model: str
    method: str
    flat_coef: float | None
    levels: str
    process_variance: float | None = None


@dataclass(frozen=True)
class ForecastGrid:
    """Arrays of [variant, target], which are simple to simulate and to alter."""

    targets: pd.DataFrame
    variants: tuple
    status: np.ndarray
    forecast: np.ndarray
    n_levels: np.ndarray
    spreads: dict = field(default_factory=dict)

    def results(self):
        case, results = np.arange(len(self.targets)), []
        for row, v in enumerate(self.variants):
            settings = Label(v.method, v.flat_coef, process_variance=v.process_variance).settings
            name = variants.Variant(v.model, v.method, settings, v.levels)
            spread = self.spreads[row]._asdict() if row in self.spreads else {}
            columns = {"forecast": self.forecast[row]} | spread
            results.append(VariantResult(name, self.status[row], self.n_levels[row], case, columns))
        return results


def tally_of(grid, plan):
    return tally(grid.targets, grid.results(), plan)


def sweep_tally_of(grids, plan):
    grids = list(grids)
    targets = Targets(grids[0].targets, plan.options)
    tally_variants(targets, [result for grid in grids for result in grid.results()])
    return targets.tally


def simulated_grid(patients=60, seed=0, models=("a",), methods=METHODS, schemes=("all", "peak")):
    """Errors that are shared within a patient and a target, with failures and absent rows."""
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), random.integers(1, 6, patients))
    size = len(patient)
    targets = pd.DataFrame(
        {
            "patient_key": random.integers(2**64, size=patients, dtype=np.uint64)[patient],
            "occasion": random.integers(2, 5, size),
            "lead_time": random.gamma(3, 16, size),
            "observed": random.lognormal(2.5, 0.5, size),
            "cens": np.zeros(size, np.int8),
            "AGE": random.lognormal(0.7, 1, patients)[patient],
            "WT": random.lognormal(2.3, 0.5, patients)[patient],
            "SCR": random.lognormal(-1, 0.4, size),
        }
    )
    shared = random.normal(0, 0.2, patients)[patient] + random.normal(0, 0.25, size)
    shared -= 0.003 * targets["lead_time"].to_numpy()
    names = [Variant(m, *method, s) for m in models for method in methods for s in schemes]
    shape = (len(names), size)
    shift = np.linspace(0, 0.1, len(names))[:, None]
    forecast = targets["observed"].to_numpy() * np.exp(
        shared + shift + random.normal(0, 0.1, shape)
    )
    status = np.where(random.random(shape) < 0.01, Status.NOT_CONVERGED, 0).astype(np.int8)
    n_levels, spreads = np.ones(shape, np.int16), {}
    present = {scheme: (random.random(size) < 0.7) | (scheme == "all") for scheme in schemes}
    fitted = random.choice([1, 2, 2, 2, 3], size)
    for row, variant in enumerate(names):
        if variant.method == "first-order":
            status[row, random.random(size) < 0.6] = Status.NEEDS_TWO_LEVELS
        if variant.method == "kalman":
            spreads[row] = Spread(forecast[row] * 0.6, forecast[row] * 1.7, random.random(size))
        if variant.levels == "all":
            n_levels[row] = fitted
        status[row, ~present[variant.levels]] = ABSENT
    forecast[status != Status.OK] = np.nan
    return ForecastGrid(targets, tuple(names), status, forecast, n_levels, spreads)


def small_grid(observed, forecasts, patients=None, **columns):
    """`forecasts` maps a method or a variant to its forecasts; NaN marks a failure."""
    size = len(observed)
    keys = np.array(range(size) if patients is None else patients, np.uint64)
    plain = {"patient_key": keys, "occasion": 2, "lead_time": 24.0, "cens": 0}
    targets = pd.DataFrame(plain | {"observed": np.array(observed, float)} | columns)
    names = [v if isinstance(v, Variant) else Variant("a", v, None, "all") for v in forecasts]
    forecast = np.array(list(forecasts.values()), float)
    status = np.where(np.isnan(forecast), Status.NOT_CONVERGED, Status.OK)
    return ForecastGrid(targets, tuple(names), status, forecast, np.full(status.shape, 2))


def part_of(grid, at):
    spreads = {row: Spread(*(part[at] for part in spread)) for row, spread in grid.spreads.items()}
    arrays = (array[:, at] for array in (grid.status, grid.forecast, grid.n_levels))
    return ForecastGrid(grid.targets.iloc[at], grid.variants, *arrays, spreads)


def evaluated(grid, **options):
    plan = make_plan(EvaluationOptions(**options), grid.targets)
    return named(evaluate(tally_of(grid, plan), plan))


def named(evaluation):
    """The evaluation with each table as an attribute."""
    return SimpleNamespace(**evaluation.tables, **evaluation._asdict())


def long_form(grid):
    """One row for each forecast, with the paper's relative `error`."""
    parts = []
    for row, variant in enumerate(grid.variants):
        spread = grid.spreads[row]._asdict() if row in grid.spreads else {}
        part = grid.targets.assign(
            target=np.arange(len(grid.targets)),
            **variant._asdict(),
            n_levels=grid.n_levels[row],
            forecast=grid.forecast[row],
            status=np.array(STATUS_LABELS)[grid.status[row]],
            **spread,
        )
        parts.append(part[grid.status[row] != ABSENT])
    table = pd.concat(parts, ignore_index=True)
    table = table.astype({"flat_coef": float, "process_variance": float})
    return table.assign(error=table.eval("200 * (forecast - observed) / (forecast + observed)"))


def assert_same_tables(first, second):
    for name, table in first.tables.items():
        pd.testing.assert_frame_equal(table, second.tables[name], rtol=1e-7, atol=1e-8, obj=name)
