"""Every option, in groups. Each description is also help text."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    StringConstraints,
    create_model,
    field_validator,
)

from tdmjax.model.population import PopulationModel
from tdmjax.registry import SWEEPS, Sweep
from tdmjax.settings.base import MOST_COEFFICIENTS, Grid, Listed, Options
from tdmjax.units import HOURS, unit_factor

REGRESSION_COVARIATES = ("AGE", "WT", "SCR")
QUANTITIES = ("peak", "trough", "auc24")
MOST_CANDIDATES = 1000
MOST_DAYS = 14
RESEARCH_ONLY = "This is a research tool, not dosing advice."


OccasionHours = Annotated[
    float,
    Field(
        ge=0,
        allow_inf_nan=False,
        description="Without an OCC column, a level more than this many hours after the "
        "occasion's first starts a new occasion; 0 makes each level its own.",
    ),
]


class ReadOptions(Options):
    """How a cohort is read."""

    heading = "Reading the cohort"

    mapping: Path | dict[str, Any] | None = Field(
        None,
        description="TOML file that names columns, units, time zone, date order and codes. "
        "Default: mapping.toml inside a hospital folder.",
    )
    skip_invalid: bool = Field(
        False, description="Set aside the patients who have an invalid row, instead of stopping."
    )
    include: tuple[str, ...] = Field(
        (),
        description="Inclusion criteria that a course must meet, such as AGE>=0.25, HD==0 or "
        "FIRST_LEVELS>=2. Each is counted in the flow.",
    )
    occasion_hours: OccasionHours = 12

    @field_validator("include", mode="before")
    @classmethod
    def _one_or_more(cls, criteria: Any) -> Any:
        """A comma separates criteria only where a comparison follows it."""
        texts = criteria if isinstance(criteria, list | tuple) else [criteria]
        return [one for text in texts for one in re.split(r",(?=\s*\w+\s*[<>=!])", str(text))]


class CaseOptions(Options):
    """What a fit and its forecast see, and where they run."""

    heading = "Fitting and forecasting"

    occasion_hours: OccasionHours = 12

    covariate_timing: Literal["previous", "next"] = Field(
        "previous",
        description="Between two records, the earlier covariate value holds, or the later one "
        "(as in NONMEM, and by default for a control stream).",
    )
    objective: Literal["likelihood", "least-squares"] = Field(
        "likelihood",
        description="With the ln(variance) term (NONMEM with INTERACTION), or without.",
    )
    censored: Literal["likelihood", "drop"] = Field(
        "likelihood",
        description="Fit a level beyond the quantification limit by its likelihood (M3), or "
        "leave it out of fits.",
    )
    half_life: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="Halve a level's weight in a fit for every so many hours that it is older "
        "than the newest.",
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        "auto", description="Where to compute. auto takes every GPU that JAX sees, or else the CPU."
    )

    history: Literal["last", "all"] = Field(
        "last",
        description="A MAP or posterior fit uses the preceding occasion's levels, or all earlier "
        "ones. kalman always uses all.",
    )
    covariates: Literal["updated", "frozen"] = Field(
        "updated",
        description="During the lead time, use covariates as they were recorded, or hold them at "
        "the last fitted level.",
    )
    output: str | None = Field(
        None,
        coerce_numbers_to_str=True,
        description="Where a model has several outputs, the name, DVID or CMT of the one to "
        "forecast. All are fitted. Default: the first.",
    )
    peak_window: tuple[float, float] = Field(
        (0.5, 2.0), description="A peak is drawn this many hours after an infusion ends: FROM,TO."
    )
    trough_window: float = Field(
        1.0,
        ge=0,
        description="A trough is drawn at most this many hours before a dose is given or due.",
    )

    @field_validator("peak_window", mode="before")
    @classmethod
    def _from_text(cls, window: object) -> object:
        return window.split(",") if isinstance(window, str) else window

    @field_validator("peak_window")
    @classmethod
    def _in_order(cls, window: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= window[0] <= window[1]:
            raise ValueError("give two hours, the earlier first, such as 0.5,2")
        return window


class EvaluationOptions(Options):
    """How forecasts are scored."""

    heading = "Scoring"

    bootstrap: int = Field(
        1000,
        ge=0,
        le=20_000,
        description="Resamples of patients behind each interval; 0 for no intervals.",
    )
    seed: int = Field(0, ge=0, description="Seed of everything that is random.")
    by: tuple[str, ...] = Field(
        (),
        description="Also give metrics by these covariates, by occasion or by lead_time. "
        "Cut points may follow a name, as in AGE:1,2,12.",
    )
    accuracy_absolute: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="A forecast is accurate if its error is under this, in the model's unit of "
        "levels, or under the relative margin. Default: the model's [monitoring] margin; without "
        "one, 2.5 mg/L, or 0 for a control stream or a model with [units].",
    )
    accuracy_relative: float = Field(
        20.0,
        ge=0,
        allow_inf_nan=False,
        description="A forecast is accurate if its error is under this percentage of the level, "
        "or under the absolute margin.",
    )
    medians: Literal["auto", "always", "never"] = Field(
        "auto",
        description="MDPE and MDAPE need every error kept in memory: "
        "auto gives them for up to 5,000 patients.",
    )
    censored_targets: Literal["omit", "limit", "half-limit"] = Field(
        "omit",
        description="A forecast of a censored level is left out and counted, or scored against "
        "the limit, or against half of a lower limit.",
    )

    @field_validator("by", mode="before")
    @classmethod
    def _one_entry_per_name(cls, given: Any) -> Any:
        """Commas part names as well as cut points, so split only where a name follows."""
        entries = [given] if isinstance(given, str) else given
        if not isinstance(entries, list | tuple):
            return given
        text = ",".join(map(str, entries))
        parts = re.split(r",(?=\s*[^\s\d.+,-])", text.strip(", "))
        return tuple(part.strip() for part in parts if part.strip())

    @field_validator("by")
    @classmethod
    def _each_name_once(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        names = [_name_and_cuts(entry)[0] for entry in entries]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"{', '.join(repeated)} is given twice. Name each column once.")
        return entries

    @property
    def cut_points(self) -> dict[str, tuple[float, ...]]:
        """Each column of the targets that `by` names, with the cut points given for it."""
        return dict(map(_name_and_cuts, self.by))


def _name_and_cuts(entry: str) -> tuple[str, tuple[float, ...]]:
    name, _, listed = (part.strip() for part in entry.partition(":"))
    try:
        cuts = sorted({float(cut) for cut in listed.split(",")}) if listed else []
    except ValueError:
        cuts = [math.nan]
    if not name or "," in name or not all(map(math.isfinite, cuts)):
        raise ValueError(f'"{entry}" is not a name with cut points. Write it as AGE:1,2,12.')
    plain = name.lower().replace("-", "_")
    return plain if plain in ("occasion", "lead_time") else name.upper(), tuple(cuts)


class ShardOptions(Options):
    """How a large run is divided. None of it changes a result."""

    heading = "Large runs"

    shard_rows: int | None = Field(
        None, ge=1, description="Rows of the cohort in each shard. Default: chosen for the device."
    )
    workers: int | None = Field(
        None, ge=1, le=1024, description="Shards computed at once. Default: one a core, up to 16."
    )
    scheduler: str | None = Field(
        None, description="Address of a Dask scheduler, whose workers then compute the shards."
    )


def _swept(sweep: Sweep) -> Any:
    value = Annotated[float, Field(ge=0, le=sweep.highest, allow_inf_nan=False)]
    return Annotated[tuple[value, ...], Grid], Field(  # type: ignore[valid-type]
        sweep.default,
        min_length=min(len(sweep.default), 1),
        max_length=MOST_COEFFICIENTS,
        description=f"{sweep.help} LOW:HIGH:N is log-spaced.",
    )


SweptOptions = create_model(
    "SweptOptions", __base__=Options, **{sweep.option: _swept(sweep) for sweep in SWEEPS.values()}
)
"""The values of each setting that the registry sweeps."""


def _fitted(description: str, lowest: float, highest: float) -> Any:
    return Field(None, ge=lowest, le=highest, description=f"{description} Default: fitted.")


class KalmanOptions(Options):
    """A setting that is given is held fixed; the others are fitted to the cohort."""

    heading = "Kalman filter"

    kalman_process_variance: float | None = _fitted(
        "The variance that ln clearance gains per day in the Kalman filter.", 0, 10
    )
    kalman_trend: float | None = _fitted("The filter's drift of ln clearance per day.", -2, 2)
    kalman_mean_reversion: float | None = _fitted(
        "The rate per day at which clearance returns to its start; 0 is a random walk.", 0, 100
    )
    kalman_prior_shift: float | None = _fitted(
        "Added to the model's ln clearance for every patient in the filter.", -5, 5
    )
    kalman_volume_shift: float | None = _fitted(
        "Added to the model's ln central volume for every patient in the filter.", -5, 5
    )
    kalman_prior_scale: float | None = _fitted(
        "Multiplies the SD of every random effect in the filter.", 0, 10
    )
    kalman_error_scale: float | None = _fitted(
        "Multiplies the SD of the residual error in the filter.", 0.01, 10
    )
    kalman_marker: Annotated[
        str, StringConstraints(strip_whitespace=True, to_upper=True, min_length=1)
    ] = Field("SCR", description="The covariate whose changes inform the filter's clearance.")
    kalman_marker_link: float | None = _fitted(
        "The slope of ln clearance on ln marker, beyond the model's own formula; 0 ignores the "
        "marker.",
        -10,
        10,
    )
    kalman_marker_step: float | None = Field(
        None,
        ge=-5,
        le=5,
        description="What ln clearance gains besides, as the marker rises from 1.2 to 1.5 times "
        "its first value. Default: fitted, or 0 if the link is given.",
    )
    kalman_gap_variance: float | None = Field(
        None,
        ge=0,
        le=10,
        description="The variance of the change in ln clearance across a reset at which time "
        "restarts. Default: fitted, or 0 if the process variance is given as 0.",
    )


def _ends(window: Any) -> Any:
    ends = re.split(r"[,:]|(?<=[\d ])-", window) if isinstance(window, str) else window
    if not hasattr(ends, "__len__") or len(ends) != 2:
        raise ValueError("give two numbers, the lower first, such as 10,20")
    return tuple(ends)


def _rising(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("give the lower number first, and then a higher one")
    return window


def _candidates(description: str) -> Any:
    return Field((), max_length=MOST_CANDIDATES, description=description)


def _in_hours(given: Any) -> Any:
    found = isinstance(given, str) and re.fullmatch(r"(\d+\.?\d*)\s*([A-Za-z]+)", given)
    factor = found and unit_factor(HOURS | {"w": HOURS["week"]}, found[2])
    return float(found[1]) * factor if found and factor else given


Interval = Annotated[float, BeforeValidator(_in_hours), Field(ge=1, le=10_000)]
Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Window = Annotated[tuple[Bound, Bound], BeforeValidator(_ends), AfterValidator(_rising)]


class RegimenOptions(Options):
    """Every dose is tried at every interval, with every infusion time."""

    doses: Annotated[tuple[Annotated[float, Field(gt=0, le=1e7)], ...], Listed] = _candidates(
        "Candidate doses. Default, for vancomycin only: 5 to 20 mg/kg in steps of 2.5."
    )
    dose_unit: Literal["mg", "mg/kg"] | None = Field(
        None, description="The unit of --doses: mg (the default), or mg/kg of the last WT."
    )
    intervals: Annotated[tuple[Interval, ...], Listed] = _candidates(
        "Candidate hours between doses, or times such as 56d or 8w. "
        "Default, for vancomycin only: 6, 8, 12, 24."
    )
    infusion_hours: Annotated[tuple[Annotated[float, Field(ge=0, le=1000)], ...], Listed] = (
        _candidates(
            "Candidate infusion times; 0 is a bolus. Default: 0 by mouth, and 1 for vancomycin."
        )
    )
    route: Literal["oral", "iv"] | None = Field(
        None, description="oral (into the depot) or iv. Default: oral if the model has a depot."
    )
    target_auc24: Window | None = Field(
        None,
        description="LOW,HIGH in mg h/L, or in the model's unit of levels times hours. "
        "Default, with no other target and no usual trough in the model: 400,600.",
    )
    target_trough: Window | None = Field(
        None,
        description="LOW,HIGH in mg/L, or the model's unit. Several targets must be met together.",
    )
    target_peak: Window | None = Field(None, description="LOW,HIGH in mg/L, or the model's unit.")
    days: int = Field(
        3, ge=0, le=MOST_DAYS, description="How many days to forecast, besides steady state."
    )
    coverage: float = Field(
        0.9, ge=0.5, le=0.99, description="The probability that each interval holds."
    )
    method: Literal["posterior", "kalman"] = Field(
        "posterior", description="Whether clearance is constant, or moves with time."
    )

    @property
    def targets(self) -> dict[str, tuple[float, float]]:
        windows = {name: getattr(self, f"target_{name}") for name in QUANTITIES}
        return {name: window for name, window in windows.items() if window}

    @property
    def schedules(self) -> list[tuple[float, float]]:
        """Each interval, with each infusion time that fits into it."""
        return [(i, hours) for i in self.intervals for hours in self.infusion_hours if hours <= i]


class SimulationOptions(Options):
    """Who is simulated, and how they differ from the model."""

    model: str | Path | InstanceOf[PopulationModel] = Field(
        "le2014",
        description="The library model, model file or control stream that patients follow.",
    )
    population: Literal["auto", "neonates", "children", "adults"] = Field(
        "auto", description="Whose covariates and doses to draw. auto goes by the model."
    )
    drift: Literal["gradual", "none", "kidney-injury"] = Field(
        "gradual",
        description="Clearance drifts downward and creatinine follows late; or patients follow "
        "the model exactly; or clearance falls suddenly in some of them.",
    )
    clearance_shift: float = Field(
        1.0, ge=0.1, le=10, description="Everyone's clearance is this multiple of the model's."
    )
    dose_times: Literal["irregular", "scheduled"] = Field(
        "irregular", description="Doses are given up to an hour early or late, or on the hour."
    )
