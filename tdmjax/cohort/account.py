"""What became of every row that was read."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Account:
    """Made empty by the caller and filled in by reading."""

    rows: int = 0
    courses: int = 0
    patients: int = 0

    def summary(self) -> dict[str, Any]:
        """Counts for the manifest and the report, with no identifier of a patient."""
        counts = {"rows": self.rows, "courses": self.courses, "patients": self.patients}
        return {
            "read": counts,
            "left_out": {},
            "used": counts,
            "flags": {},
            "notes": [],
            "columns_not_used": [],
        }
