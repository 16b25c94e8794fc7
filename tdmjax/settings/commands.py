"""The settings of each command: one definition for its options, keywords and study file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from tdmjax.model.load import is_stream
from tdmjax.registry import (
    CONVENTIONAL,
    FLAT_COEF,
    FLATTENED,
    KALMAN,
    LEARNED_METHODS,
    METHODS,
    ON_ALL_LEVELS,
    SWEEPS,
)
from tdmjax.settings import base, groups
from tdmjax.vocabulary import SCHEMES, Scheme

S = TypeVar("S", bound=base.Settings)

_MODEL_HELP = "A library name (see `tdmjax models`), a model file or a NONMEM control stream."
_SEVERAL = " Repeat it, or list several with commas."
_METHODS_HELP = (
    "Which methods run. conventional-all, MAP on all earlier levels, may be named, and joins "
    "conventional beside any method that sees them all."
)
_OF_FORECASTS = ("history", "covariates", "output", "peak_window", "trough_window")
_OF_STUDIES = ("average_models", "optimizer")
_OF_SHARDS = tuple(groups.ShardOptions.model_fields)
_SWEPT = tuple(groups.SweptOptions.model_fields)

Coefficient = Annotated[float, Field(ge=0, le=FLAT_COEF.highest, allow_inf_nan=False)]
Methods = Annotated[tuple[Any, ...], base.Words, Field(min_length=1)]
OneModel = Annotated[base.Models, Field(min_length=1, max_length=1, description=_MODEL_HELP)]
Report = Annotated[bool, Field(description="Write report.html beside the tables.")]


class OutputSettings(base.Settings):
    """`out` is a folder of results, unless the command `writes_file`."""

    writes_file: ClassVar[bool] = False

    out: base.Output | None = Field(None, description="Folder for the results.")
    overwrite: bool = Field(False, description="Replace what an earlier run wrote there.")


class CohortSettings(OutputSettings):
    """What every command that reads a cohort has."""

    model: base.Models = Field(min_length=1, description=_MODEL_HELP + _SEVERAL)
    reading: groups.ReadOptions
    cases: groups.CaseOptions

    def covariates_read(self) -> set[str]:
        """The covariates that the options name, besides those of the models and criteria."""
        return set()

    def covariates_of_methods(self) -> set[str]:
        """Those of them that a method reads if they are there."""
        return set()


class CheckSettings(CohortSettings):
    writes_file = borrows_study_file = True

    model: base.Models = Field((), description="Also check the cohort against a model." + _SEVERAL)
    out: base.Output | None = Field(
        None, description="Write the cleaned cohort to this .parquet or NONMEM .csv file."
    )


class RunSettings(CohortSettings):
    """What every command that fits has."""

    optimizer: base.Optimizer = Field(
        None, exclude=True, description="An Optax optimiser for MAP. Default: `damped_newton`."
    )
    sharding: groups.ShardOptions


class FitSettings(RunSettings):
    omitted = _OF_FORECASTS

    model: OneModel
    flat_coef: Coefficient = Field(1.0, description="Multiplies the prior term, unsquared.")


class MethodSettings(RunSettings):
    """Which methods run, on which levels. A method's `build` is given these."""

    allowed_methods: ClassVar[tuple[str, ...]] = tuple(METHODS)

    methods: Methods = Field(
        tuple(name for name, method in METHODS.items() if method.by_default),
        description=_METHODS_HELP,
    )
    levels: Annotated[tuple[Scheme, ...], base.Words] = Field(
        SCHEMES, min_length=1, description="Which levels a fit may use: all, peak, mid, trough."
    )
    trained: Path | None = Field(
        None, description="File from `tdmjax train`, used in place of cross-fitting."
    )
    average_models: bool = Field(
        False, description="Also forecast by model averaging and by model selection."
    )
    swept: groups.SweptOptions  # type: ignore[valid-type]
    kalman: groups.KalmanOptions

    @field_validator("methods")
    @classmethod
    def _known(cls, given: tuple[Any, ...]) -> tuple[Any, ...]:
        usual = cls.model_fields["methods"].default
        methods = base.as_tuple([x for one in given for x in (usual if one == "all" else [one])])
        for method in methods:
            if method not in cls.allowed_methods and not callable(method):
                choices = ", ".join(cls.allowed_methods)
                raise ValueError(f'no method "{method}": choose from {choices}')
        return methods

    def values_of(self, method: str) -> tuple[float, ...]:
        """The distinct values at which to run the swept setting of a built-in method."""
        return tuple(dict.fromkeys(getattr(self.swept, SWEEPS[method].option)))

    def on_all_levels(self) -> list[str]:
        """The methods asked for that see earlier levels which `history` keeps from the others."""
        own = [x for x in self.methods if hasattr(x, "needs") and x.needs.all_levels]
        names = [name for name in ON_ALL_LEVELS if name in self.methods]
        names += [label.method for method in own for label in method.labels]
        return [] if self.cases.history == "all" else list(dict.fromkeys(names))

    def covariates_read(self) -> set[str]:
        return self.covariates_of_methods()

    def covariates_of_methods(self) -> set[str]:
        names = {self.kalman.kalman_marker} if KALMAN in self.methods else set()
        for method in self.methods:
            reader = METHODS[method] if isinstance(method, str) else getattr(method, "needs", None)
            names.update(reader.covariates if reader else ())
        return names


class TrainSettings(MethodSettings):
    writes_file, allowed_methods = True, LEARNED_METHODS
    omitted = ("trained", *_OF_STUDIES, FLAT_COEF.option, *_OF_SHARDS)

    methods: Methods = Field(LEARNED_METHODS, description="Which methods to train.")
    out: base.Output | None = Field(None, description="JSON file for the trained methods.")


class StudySettings(MethodSettings):
    report: Report = True
    scoring: groups.EvaluationOptions

    def covariates_read(self) -> set[str]:
        return super().covariates_read() | set(self.scoring.cut_points)


class SweepSettings(StudySettings):
    defaults: ClassVar = {FLAT_COEF.option: "0.001:10:64"}

    methods: Methods = Field((CONVENTIONAL, FLATTENED), description=_METHODS_HELP)

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Unless the methods are named, each whose values are given joins the default ones."""
        asked = [name for name, sweep in SWEEPS.items() if keywords.get(sweep.option) is not None]
        return super().of(**{"methods": ("all", *asked)} | base.without_none(keywords))

    @model_validator(mode="after")
    def _keeps_only_sums(self) -> Self:
        for name, value in (("by", self.scoring.by), ("average_models", self.average_models)):
            if value:
                raise ValueError(f"{name}: a sweep keeps too little for this. Use study")
        return self


class PlotSettings(MethodSettings):
    """Those of a study bear on what the learned methods learn, so they are the same here."""

    writes_file = borrows_study_file = True
    omitted = (*_OF_STUDIES, FLAT_COEF.option, *_OF_SHARDS)

    model: base.Models = Field(min_length=1, description=_MODEL_HELP)
    id: str = Field(coerce_numbers_to_str=True, description="The ID of the course to draw.")
    out: base.Output | None = Field(None, description="The .svg, .pdf or .png file to write.")
    occasion: int | None = Field(None, description="The occasion to forecast. Default: the last.")
    scheme: Scheme = Field("all", description="Which levels the fits that are drawn may use.")
    flat_coef: Coefficient = Field(0.125, description="The coefficient of the flattened method.")

    @field_validator("out")
    @classmethod
    def _a_picture(cls, out: Path | None) -> Path | None:
        if out and out.suffix.lower() not in (".svg", ".pdf", ".png"):
            raise ValueError("give a name that ends in .svg, .pdf or .png")
        return out

    @field_validator("model")
    @classmethod
    def _one_model(cls, models: tuple) -> tuple:
        if len(models) > 1:
            raise ValueError("a plot shows one model. Choose it with --model")
        return models

    def values_of(self, method: str) -> tuple[float, ...]:
        return (self.flat_coef,) if method == FLATTENED else super().values_of(method)


class RegimenSettings(MethodSettings):
    # A posterior needs the likelihood, and variants are for a study.
    omitted = ("objective", "methods", "levels", *_OF_STUDIES, *_SWEPT, *_OF_FORECASTS)

    model: OneModel
    candidates: groups.RegimenOptions

    def covariates_read(self) -> set[str]:
        weight = {"WT"} if self.candidates.dose_unit == "mg/kg" else set()
        return weight | ({self.kalman.kalman_marker} if self.candidates.method == KALMAN else set())


class ScoreSettings(OutputSettings):
    report: Report = True
    mapping: Path | dict[str, Any] | None = Field(
        None, description="TOML file that names the table's columns, units and codes for missing."
    )
    scoring: groups.EvaluationOptions


class DemoSettings(OutputSettings):
    report: Report = True
    patients: int = Field(110, ge=1, le=1_000_000, description="How many patients to simulate.")
    seed: int = Field(0, ge=0, description="Seed of the simulation and of the bootstrap.")


class SimulateSettings(OutputSettings):
    writes_file = True

    out: base.Output | None = Field(None, description="The .parquet or .csv file to write.")
    patients: int = Field(110, ge=1, le=100_000_000, description="How many patients.")
    seed: int = Field(0, ge=0, description="The same seed gives the same cohort.")
    simulation: groups.SimulationOptions


def settings_for(kind: type[S], source: Any, keywords: Mapping[str, Any]) -> tuple[Any, S]:
    """The cohort and the settings, where `source` may be a study file that `keywords` override."""
    cohort, declared = base.read_study_file(source)
    if is_stream(cohort):
        declared.setdefault("model", [cohort])
    if kind.borrows_study_file:
        unused = StudySettings.options().keys() - kind.options() | set(OutputSettings.model_fields)
        declared = {name: value for name, value in declared.items() if name not in unused}
    return cohort, kind.of(**declared | base.without_none(keywords))
