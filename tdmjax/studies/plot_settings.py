"""The settings of `plot`. This module loads neither JAX nor pandas."""

from pathlib import Path

from pydantic import Field, field_validator

from tdmjax.schemes import Scheme
from tdmjax.studies.settings import Coefficient, MethodSettings, StudySettings

FORMATS = ("svg", "pdf", "png")


class PlotSettings(MethodSettings):
    """Those of a study bear on what the learned methods learn, so they are the same here."""

    id: str = Field(coerce_numbers_to_str=True, description="The ID of the course to draw.")
    out: Path | None = Field(None, description="The .svg, .pdf or .png file to write.")
    overwrite: bool = Field(False, description="Replace that file if it is there.")
    occasion: int | None = Field(None, description="The occasion to forecast. Default: the last.")
    scheme: Scheme = Field("all", description="Which levels the fits that are drawn may use.")
    flat_coef: Coefficient = Field(0.125, description="The coefficient of the flattened method.")
    trained: Path | None = Field(
        None, description=StudySettings.model_fields["trained"].description
    )

    @field_validator("out")
    @classmethod
    def _a_picture(cls, out: Path | None) -> Path | None:
        if out and out.suffix.lower()[1:] not in FORMATS:
            raise ValueError("give a name that ends in .svg, .pdf or .png")
        return out

    @field_validator("model")
    @classmethod
    def _one_model(cls, models: tuple) -> tuple:
        if len(models) > 1:
            raise ValueError("a plot shows one model. Choose it with --model")
        return models

    def of_study(self) -> dict[str, object]:
        shared = {name: getattr(self, name) for name in (*MethodSettings.model_fields, "trained")}
        return shared | {"flat_coefs": self.flat_coef}
