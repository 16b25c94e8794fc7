"""Records that have been read, but not yet checked or put in order."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tdmjax.cohort.cells import Labels, is_among
from tdmjax.cohort.covariates import Covariates
from tdmjax.cohort.fields import Fields
from tdmjax.cohort.findings import Rows


@dataclass(frozen=True)
class Draft:
    """`patients` holds the person of each of `rows.ids`; the rest has a value for each record.

    `weights` is the number of rows of the input that each record stands for, if not one each.
    """

    rows: Rows
    patients: pa.Array
    fields: Fields
    covariates: Covariates
    weights: np.ndarray | None = None

    def take(self, records: np.ndarray) -> "Draft":
        """These records, in this order."""
        return Draft(
            replace(self.rows, places=self.rows.places[records], course=self.rows.course[records]),
            self.patients,
            {name: values[records] for name, values in self.fields.items()},
            {name: values[records] for name, values in self.covariates.items()},
            None if self.weights is None else self.weights[records],
        )


def patients_of(rows: Rows, given: Labels) -> pa.Array:
    """The PATIENT that the rows of each ID agree on; the ID itself where they give none."""
    codes = np.full(len(rows.ids), -1, np.int32)
    stated = ~given.spread(is_among(given.texts, [""]))
    known = slice(None) if stated.all() else stated
    codes[rows.course[known][::-1]] = given.codes[known][::-1]
    remedy = "An ID is one course of one person, so give each person's course its own ID."
    differs = stated & (given.codes != codes[rows.course])
    rows.refuse(differs, "PATIENT", "{} differs from earlier rows of this ID", remedy, given)
    everyone = pa.concat_arrays([given.texts, rows.ids])
    return everyone.take(np.where(codes < 0, len(given.texts) + np.arange(len(codes)), codes))
