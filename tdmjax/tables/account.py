"""What became of every row, course and patient that was read, with each error and warning."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.errors import InputError
from tdmjax.units import DrugUnits

# A place is one integer: the number of the file, above the row within it.
ROWS_PER_FILE = 1 << 40
INVALID = "patient has an invalid row"


class Finding(NamedTuple):
    """`row` and `patient` are None where a whole column is at fault."""

    file: str
    row: int | None
    patient: str | None
    severity: str
    message: str
    remedy: str


@dataclass
class Findings:
    """All are counted, but only `listed_per_kind` of a kind are kept, which bounds memory."""

    listed_per_kind: int = 1000
    listed: list[Finding] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    invalid_ids: set[str] = field(default_factory=set)
    spoils_all: bool = False
    row_words: dict[str, str] = field(default_factory=dict)
    refused: dict[str, np.ndarray] = field(default_factory=dict)

    def scratch(self) -> "Findings":
        """For a trial reading of the same files, whose errors are not the cohort's."""
        return Findings(0, row_words=self.row_words)

    def first_place(self, file: str, row_word: str) -> int:
        """The place of row 0 of a file, whose rows messages call "line" or "row"."""
        self.row_words.setdefault(file, row_word)
        return list(self.row_words).index(file) * ROWS_PER_FILE

    def refuse_column(self, file: str, message: str, remedy: str) -> None:
        """An error that setting patients aside cannot cure."""
        self.spoils_all = True
        self.errors[message] += 1
        self.listed.append(Finding(file, None, None, "error", message, remedy))

    def stop(self, skip_invalid: bool) -> bool:
        """Whether the errors so far stop a run."""
        return self.spoils_all or (bool(self.errors) and not skip_invalid)

    def table(self) -> pd.DataFrame:
        """The listed findings: errors first, each in the order of the files."""
        return pd.DataFrame(self._in_order(), columns=Finding._fields).astype({"row": "Int64"})

    def error(self, source: str) -> InputError:
        """One exception for all the errors."""
        one_file = list(self.row_words) == [source]
        lines = [self._line(x, one_file) for x in self._in_order() if x.severity == "error"]
        advice = "Correct the rows, or set their patients aside with --skip-invalid."
        return InputError.listing(
            source, lines, self.errors.total(), "" if self.spoils_all else advice
        )

    def _in_order(self) -> list[Finding]:
        return sorted(self.listed, key=lambda x: (x.severity, x.file, x.row or 0))

    def _line(self, finding: Finding, one_file: bool) -> str:
        place = [] if one_file else [finding.file]
        if finding.row is not None:
            place.append(f"{self.row_words[finding.file]} {finding.row}")
        if finding.patient:
            place.append(f"ID {finding.patient}")
        return ", ".join([*place, f"{finding.message}. {finding.remedy}"])


@dataclass(frozen=True)
class Rows:
    """Rows that findings can be made about. Row i is at `places[i]`, with ID `ids[course[i]]`.

    `which` is a mask over the rows, or the positions of some.
    """

    findings: Findings
    places: np.ndarray
    course: np.ndarray
    ids: pa.Array

    def refuse(
        self, which: np.ndarray, column: str, fault: str, remedy: str, cells: Any = None
    ) -> None:
        """Make errors of these cells, once each. `cells[row]` fills the {} of `fault`."""
        rows = _positions(which)
        if not len(rows):
            return
        already = self.findings.refused.get(column, self.places[:0])
        rows = rows[~np.isin(self.places[rows], already)]
        self.findings.refused[column] = np.append(already, self.places[rows])
        self.findings.invalid_ids.update(self.ids.take(np.unique(self.course[rows])).to_pylist())
        self._add(rows, "error", f"{column}: {fault}", remedy, cells)

    def flag(self, which: np.ndarray, warning: str, remedy: str) -> None:
        """Warn of these rows, which are used all the same."""
        self._add(_positions(which), "warning", warning, remedy, None)

    def count(self, which: np.ndarray, what: str) -> None:
        """Count rows that are worth a number in the report but need no remedy."""
        if count := np.count_nonzero(which):
            self.findings.flags[what] += int(count)

    def _add(self, rows: np.ndarray, severity: str, kind: str, remedy: str, cells: Any) -> None:
        if not len(rows):
            return
        counts = self.findings.errors if severity == "error" else self.findings.flags
        listed = rows[: max(0, self.findings.listed_per_kind - counts[kind])]
        counts[kind] += len(rows)
        files = list(self.findings.row_words)
        for row, name in zip(listed, self.ids.take(self.course[listed]).to_pylist(), strict=True):
            file, number = divmod(int(self.places[row]), ROWS_PER_FILE)
            message = kind if cells is None else kind.replace("{}", _shown(cells[row]))
            self.findings.listed.append(
                Finding(files[file], number, name, severity, message, remedy)
            )


def _positions(which: np.ndarray) -> np.ndarray:
    return np.flatnonzero(which) if which.dtype == bool else which


def _shown(cell: Any) -> str:
    if not isinstance(cell, str):
        return f"{cell:.10g}"
    return '"' + "".join(c if c.isprintable() else "?" for c in cell[:40]) + '"'


class CohortRecord(TypedDict):
    """What a manifest says of the cohort. Each step counts `rows`, `courses` and `patients`."""

    form: str
    read: dict[str, int]
    used: dict[str, int]
    left_out: dict[str, dict[str, int]]
    flags: dict[str, int]
    notes: list[str]
    columns_not_used: list[str]


@dataclass
class Account:
    """Made empty by the caller and filled in by reading.

    Attributes
    ----------
    findings : the errors and warnings.
    set_aside : the patients left out for an invalid row.
    form : "event table" or "hospital tables".
    notes : what was inferred or derived, in sentences.
    must_state : the covariates that models want in different units, so that none is assumed.
    needed, wanted_units : given by the caller: the covariates that something will use, or None for
        all, and the units that a model wants. A fault in any other covariate stops nothing.
    drug_units, usual_level : given by the caller: a model's own units and the size of its levels.
    takes_own_units : given by the caller: whether a column that states no unit is in those.
    outputs, output_column : given by the caller: a model's outputs, and what tells them apart.
    kept, keeps_indicators : given by the caller: the covariates of an event table to read besides
        the known ones, or None for all, and whether also to read any that holds only 0 and 1.
    indicators, unread : the columns read for that reason alone, and those that are not read.
    units : the unit of each covariate other than the standard ones, where the cohort states one.
    decided : what the first rows settled for all later shards, such as the order of dates.
    courses_listing_doses : how many give an interval with no ADDL or SS, and list their doses at
        that interval.
    counted, totals : what `in_whole_table` has counted so far, and its counts from an earlier pass.
    cuts : the places at which a large table is cut into shards, once a pass has found them.
    """

    findings: Findings = field(default_factory=Findings)
    set_aside: set[str] = field(default_factory=set)
    form: str = "event table"
    notes: list[str] = field(default_factory=list)
    columns_not_used: list[str] = field(default_factory=list)
    needed: frozenset[str] | None = None
    wanted_units: dict[str, str] = field(default_factory=dict)
    must_state: frozenset[str] = frozenset()
    drug_units: DrugUnits = field(default_factory=DrugUnits)
    usual_level: float | None = None
    takes_own_units: bool = False
    outputs: tuple[str, ...] | None = None
    output_column: str | None = None
    kept: frozenset[str] | None = None
    keeps_indicators: bool = False
    indicators: set[str] | None = None
    unread: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    counted: dict[str, Counter] = field(default_factory=dict)
    totals: dict[str, Counter] | None = None
    cuts: np.ndarray | None = None
    decided: dict[tuple[str, str], Any] = field(default_factory=dict)
    courses_listing_doses: int = 0
    rows_read: int = 0
    rows_left_out: Counter[str] = field(default_factory=Counter)
    _steps: list[str] = field(default_factory=list)
    _courses: list[pd.DataFrame] = field(default_factory=list)

    def afresh(self, listed_per_kind: int = 0) -> "Account":
        """An empty account for another reading of the same cohort, to the same end."""
        return Account(
            Findings(listed_per_kind),
            needed=self.needed,
            wanted_units=self.wanted_units,
            must_state=self.must_state,
            drug_units=self.drug_units,
            usual_level=self.usual_level,
            takes_own_units=self.takes_own_units,
            outputs=self.outputs,
            output_column=self.output_column,
            kept=self.kept,
            indicators=self.indicators,
            totals=self.totals,
            cuts=self.cuts,
        )

    def aside(self) -> "Account":
        """For a table that is looked up, whose rows are no part of the flow."""
        shared = ("findings", "notes", "needed", "wanted_units", "must_state", "units")
        return Account(**{name: getattr(self, name) for name in shared})

    def in_whole_table(self, topic: str, count: Callable[[], Mapping]) -> Mapping:
        """Counts that decide what a column means: over all shards, or else those of `count`."""
        if self.totals and topic in self.totals:
            return self.totals[topic]
        counts = count()
        self.counted.setdefault(topic, Counter()).update(counts)
        return counts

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

    def summary(self) -> CohortRecord:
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
