"""The settings of a simulated cohort. Each description is also help text."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from tdmjax.model.population import PopulationModel


class SimulationOptions(BaseModel):
    """Who is simulated, and how they differ from the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | Path | InstanceOf[PopulationModel] = Field(
        default="le2014", description="The library model or model file that the patients follow."
    )
    population: Literal["auto", "neonates", "children", "adults"] = Field(
        default="auto", description="Whose covariates and doses to draw. auto goes by the model."
    )
    drift: Literal["gradual", "none", "kidney-injury"] = Field(
        default="gradual",
        description="Clearance drifts downward and creatinine follows late; or patients follow "
        "the model exactly; or clearance falls suddenly in some of them.",
    )
    clearance_shift: float = Field(
        default=1.0,
        ge=0.1,
        le=10,
        description="Everyone's clearance is this multiple of the model's.",
    )
    dose_times: Literal["irregular", "scheduled"] = Field(
        default="irregular",
        description="Doses are given up to an hour early or late, or on the hour.",
    )
    overwrite: bool = Field(default=False, description="Replace the output file if it exists.")
