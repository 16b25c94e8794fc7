"""The forecast table in the wide form that evaluation works on."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int


class Variant(NamedTuple):
    """One way of forecasting: a row of the metrics table."""

    model: str
    method: str
    flat_coef: float | None
    levels: str
    process_variance: float | None = None


class Spread(NamedTuple):
    """What is scored of a forecast distribution: its central 90% and its CRPS, in mg/L."""

    lower: Float[np.ndarray, " target"]
    upper: Float[np.ndarray, " target"]
    crps: Float[np.ndarray, " target"]


@dataclass(frozen=True)
class ForecastGrid:
    """Every variant's forecast of every target level, for one shard of patients.

    Attributes
    ----------
    targets
        One row per forecast level: `patient_key` (uint64), `occasion`, `lead_time` (h),
        `observed` (mg/L), `cens`, and covariates in upper case as known at the cut-off.
    status
        `Status` codes, or `ABSENT` where the forecast table has no row.
    forecast
        mg/L; NaN wherever `status` is not `OK`.
    spreads
        By position in `variants`, for those with a distribution.
    """

    targets: pd.DataFrame
    variants: tuple[Variant, ...]
    status: Int[np.ndarray, "variant target"]
    forecast: Float[np.ndarray, "variant target"]
    n_levels: Int[np.ndarray, "variant target"]
    spreads: dict[int, Spread] = field(default_factory=dict)

    def of_targets(self, kept: Bool[np.ndarray, " target"]) -> "ForecastGrid":
        if kept.all():
            return self
        arrays = (array[:, kept] for array in (self.status, self.forecast, self.n_levels))
        status, forecast, n_levels = arrays
        spreads = {row: Spread(*(part[kept] for part in of)) for row, of in self.spreads.items()}
        return ForecastGrid(self.targets[kept], self.variants, status, forecast, n_levels, spreads)
