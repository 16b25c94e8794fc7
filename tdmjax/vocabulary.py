"""The codes that every layer shares: statuses, schemes, events and routes."""

from enum import IntEnum
from typing import Literal, get_args

ABSENT = -1
"""In an array of status codes: the case has no level of this scheme, and so has no row."""
# Which levels a fit may use.
Scheme = Literal["all", "peak", "mid", "trough"]
SCHEMES: tuple[Scheme, ...] = get_args(Scheme)
EXTRAVASCULAR, INTRAVENOUS = -1, -2
"""These stand in a record's `cmt` for a route, whose number depends on the model."""

LEVEL, DOSE, OTHER, RESET, RESET_AND_DOSE = range(5)
"""The codes of EVID."""
MODELLED_RATE, MODELLED_DURATION = -1, -2
"""The codes of RATE that leave a dose's rate or duration to the model."""
AS_WRITTEN = "_AS_WRITTEN"
"""Ends the name of a column's copy that is neither converted, judged by its size, nor aged."""
ROUNDING_HOURS = 1e-9
"""Times this close are the same. Decimal times carry rounding error: 16.1 - 4.1 is over 12."""


class Status(IntEnum):
    """`OK`, or the reason why a row has no number."""

    OK = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    MISSING_COVARIATE = 3
    INVALID_PARAMETER = 4
    NO_USABLE_LEVEL = 5
    NEEDS_TWO_LEVELS = 6
    LEVELS_NOT_FALLING = 7
    LEVEL_DURING_INFUSION = 8
    IRREGULAR_DOSING = 9
    NOT_INTRAVENOUS = 10
    CENSORED_LEVEL = 11
    TOO_FEW_TO_TRAIN = 12
    POOR_INTEGRATION = 13
    FAILED = 14
    UNFINISHED = 15  # never in a result: it asks the engine to run the case again
    NO_DOSE = 16

    @property
    def label(self) -> str:
        """The word that result tables hold."""
        return self.name.lower().replace("_", "-")


STATUS_LABELS = tuple(status.label for status in Status)
