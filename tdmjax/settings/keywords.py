"""Each command's keywords for a type checker, written by scripts/make_keywords.py."""

import os
from collections.abc import Iterable
from typing import Any, Literal, TypedDict

from tdmjax.model.population import PopulationModel

File = str | os.PathLike[str]


class CohortKeywords(TypedDict, total=False):
    out: File | None
    overwrite: bool | None
    mapping: File | dict[str, Any] | None
    skip_invalid: bool | None
    include: str | Iterable[str] | None
    occasion_hours: float | None
    covariate_timing: Literal["previous", "next"] | None
    censored: Literal["likelihood", "drop"] | None
    half_life: float | None
    device: Literal["auto", "cpu", "gpu"] | None


class ShardKeywords(TypedDict, total=False):
    shard_rows: int | None
    workers: int | None
    scheduler: str | None


class KalmanKeywords(TypedDict, total=False):
    kalman_process_variance: float | None
    kalman_trend: float | None
    kalman_mean_reversion: float | None
    kalman_prior_shift: float | None
    kalman_volume_shift: float | None
    kalman_prior_scale: float | None
    kalman_error_scale: float | None
    kalman_marker: str | None
    kalman_marker_link: float | None
    kalman_marker_step: float | None
    kalman_gap_variance: float | None


class EvaluationKeywords(TypedDict, total=False):
    bootstrap: int | None
    seed: int | None
    by: str | Iterable[str] | None
    accuracy_absolute: float | None
    accuracy_relative: float | None
    medians: Literal["auto", "always", "never"] | None
    censored_targets: Literal["omit", "limit", "half-limit"] | None


class CheckKeywords(CohortKeywords, total=False):
    objective: Literal["likelihood", "least-squares"] | None
    history: Literal["last", "all"] | None
    covariates: Literal["updated", "frozen"] | None
    output: str | None
    peak_window: str | Iterable[float] | None
    trough_window: float | None


class FitKeywords(CohortKeywords, ShardKeywords, total=False):
    optimizer: Any
    flat_coef: float | None
    objective: Literal["likelihood", "least-squares"] | None


class TrainKeywords(CheckKeywords, KalmanKeywords, total=False):
    methods: Any
    levels: str | Iterable[str] | None
    process_variances: str | float | Iterable[float] | None


class PlotKeywords(TrainKeywords, total=False):
    trained: File | None
    occasion: int | None
    scheme: Literal["all", "peak", "mid", "trough"] | None
    flat_coef: float | None


class StudyKeywords(TrainKeywords, EvaluationKeywords, ShardKeywords, total=False):
    optimizer: Any
    trained: File | None
    average_models: bool | None
    report: bool | None
    flat_coefs: str | float | Iterable[float] | None


class SweepKeywords(StudyKeywords, total=False):
    pass


class RegimenKeywords(KalmanKeywords, CohortKeywords, ShardKeywords, total=False):
    trained: File | None
    doses: str | float | Iterable[float] | None
    dose_unit: Literal["mg", "mg/kg"] | None
    intervals: str | float | Iterable[float] | None
    infusion_hours: str | float | Iterable[float] | None
    route: Literal["oral", "iv"] | None
    target_auc24: str | Iterable[float] | None
    target_trough: str | Iterable[float] | None
    target_peak: str | Iterable[float] | None
    days: int | None
    coverage: float | None
    method: Literal["posterior", "kalman"] | None


class ScoreKeywords(EvaluationKeywords, total=False):
    out: File | None
    overwrite: bool | None
    report: bool | None
    mapping: File | dict[str, Any] | None


class DemoKeywords(TypedDict, total=False):
    overwrite: bool | None
    report: bool | None
    patients: int | None
    seed: int | None


class SimulateKeywords(TypedDict, total=False):
    out: File | None
    overwrite: bool | None
    seed: int | None
    model: str | File | PopulationModel | None
    population: Literal["auto", "neonates", "children", "adults"] | None
    drift: Literal["gradual", "none", "kidney-injury"] | None
    clearance_shift: float | None
    dose_times: Literal["irregular", "scheduled"] | None
