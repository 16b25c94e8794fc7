"""The settings that decide how a cohort is read."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator


class ReadOptions(BaseModel):
    """Each description is also the help of a command-line option."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mapping: Path | dict[str, Any] | None = Field(
        default=None,
        description="TOML file that names columns, units, time zone, date order and codes. "
        "Default: mapping.toml inside a hospital folder.",
    )
    skip_invalid: bool = Field(
        default=False,
        description="Set aside the patients who have an invalid row, instead of stopping.",
    )
    include: tuple[str, ...] = Field(
        default=(),
        description="Inclusion criteria that a course must meet, such as AGE>=0.25, HD==0 or "
        "FIRST_LEVELS>=2. Each is counted in the flow.",
    )
    occasion_hours: float = Field(
        default=12,
        ge=0,
        allow_inf_nan=False,
        description="Without an OCC column, a level more than this many hours after the "
        "occasion's first starts a new occasion; 0 makes each level its own.",
    )

    @field_validator("include", mode="before")
    @classmethod
    def _one_or_more(cls, criteria: Any) -> Any:
        """A comma separates criteria only where a comparison follows it."""
        texts = criteria if isinstance(criteria, list | tuple) else [criteria]
        return [one for text in texts for one in re.split(r",(?=\s*\w+\s*[<>=!])", str(text))]


DEFAULT_OPTIONS = ReadOptions()
