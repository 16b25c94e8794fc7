"""What became of every row, course and patient that was read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tdmjax.cohort.findings import Findings

INVALID = "patient has an invalid row"


@dataclass
class Account:
    """Made empty by the caller and filled in by reading.

    Attributes
    ----------
    findings
        The errors and warnings.
    set_aside
        The patients left out for an invalid row.
    form
        "event table" or "hospital tables".
    notes
        What was inferred or derived, in sentences.
    decided
        What the first rows settled for all later shards, such as that a column is text.
    """

    findings: Findings = field(default_factory=Findings)
    set_aside: set[str] = field(default_factory=set)
    form: str = "event table"
    notes: list[str] = field(default_factory=list)
    columns_not_used: list[str] = field(default_factory=list)
    decided: dict[tuple[str, str], Any] = field(default_factory=dict)
    rows_read: int = 0
    rows_left_out: Counter[str] = field(default_factory=Counter)
    _steps: list[str] = field(default_factory=list)
    _courses: list[pd.DataFrame] = field(default_factory=list)

    def note(self, sentence: str) -> None:
        """Say something once, however many shards it is true of."""
        if sentence not in self.notes:
            self.notes.append(sentence)

    def not_used(self, column: str) -> None:
        """List a column that nothing reads."""
        if column not in self.columns_not_used:
            self.columns_not_used.append(column)

    def leave_out(self, which: np.ndarray, reason: str) -> None:
        """Count single rows as left out."""
        if count := np.count_nonzero(which):
            self.rows_left_out[reason] += int(count)

    def screen(
        self, patient_keys: np.ndarray, rows: np.ndarray, failures: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Count each course under the first step that it fails; return which fail none."""
        self._steps = [*failures, "used"]
        step = np.argmax([*failures.values(), np.ones(len(rows), bool)], axis=0)
        self._courses.append(pd.DataFrame({"patient": patient_keys, "rows": rows, "step": step}))
        return step == len(failures)

    def flow(self) -> pd.DataFrame:
        """`step rows courses patients`: "read", each reason for leaving out, then "used".

        A patient leaves at the step that takes their last course, so each column adds up.
        """
        courses = pd.concat(self._courses)
        steps = len(self._steps)
        counts = {
            "rows": np.bincount(courses["step"], courses["rows"], steps).astype(int),
            "courses": np.bincount(courses["step"], minlength=steps),
            "patients": np.bincount(
                courses.groupby("patient", sort=False)["step"].max(), minlength=steps
            ),
        }
        lines = [
            ("read", self.rows_read, len(courses), counts["patients"].sum()),
            *((reason, rows, 0, 0) for reason, rows in sorted(self.rows_left_out.items())),
            *zip(self._steps, *counts.values(), strict=True),
        ]
        lines = [line for line in lines if line[2] or not line[0].startswith((INVALID, "has no"))]
        return pd.DataFrame(lines, columns=["step", *counts])

    def summary(self) -> dict[str, Any]:
        """Counts for the manifest and the report, with no identifier of a patient."""
        steps = self.flow().set_index("step").to_dict("index")
        return {
            "form": self.form,
            "read": steps.pop("read"),
            "used": steps.pop("used"),
            "left_out": steps,
            "flags": dict(sorted(self.findings.flags.items())),
            "notes": list(self.notes),
            "columns_not_used": list(self.columns_not_used),
        }
