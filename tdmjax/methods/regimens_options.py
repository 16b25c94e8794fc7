"""The candidates and the target of `regimens`. Each description is also help text."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

QUANTITIES = ("peak", "trough", "auc24")
MOST_CANDIDATES = 1000
MOST_DAYS = 14
RESEARCH_ONLY = "This is a research tool, not dosing advice."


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


Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Window = Annotated[tuple[Bound, Bound], BeforeValidator(_ends), AfterValidator(_rising)]


class RegimenOptions(BaseModel):
    """Every dose is tried at every interval, with every infusion time."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    doses: tuple[Annotated[float, Field(gt=0, le=1e7)], ...] = _candidates(
        "Candidate doses. Default, for vancomycin only: 5 to 20 mg/kg in steps of 2.5."
    )
    dose_unit: Literal["mg", "mg/kg"] | None = Field(
        None, description="The unit of --doses: mg (the default), or mg/kg of the last WT."
    )
    intervals: tuple[Annotated[float, Field(ge=1, le=1000)], ...] = _candidates(
        "Candidate hours between doses. Default, for vancomycin only: 6, 8, 12, 24."
    )
    infusion_hours: tuple[Annotated[float, Field(ge=0, le=1000)], ...] = _candidates(
        "Candidate infusion times; 0 is a bolus. Default: 0 by mouth, and 1 for vancomycin."
    )
    route: Literal["oral", "iv"] | None = Field(
        None, description="oral (into the depot) or iv. Default: oral if the model has a depot."
    )
    target_auc24: Window | None = Field(
        None, description="LOW,HIGH in mg h/L. Default, if no other target is given: 400,600."
    )
    target_trough: Window | None = Field(
        None, description="LOW,HIGH in mg/L. Several targets must be met together."
    )
    target_peak: Window | None = Field(None, description="LOW,HIGH in mg/L.")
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
