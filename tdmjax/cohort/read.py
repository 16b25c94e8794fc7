"""Reading a cohort, whole or in shards."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tdmjax.cohort.account import Account
from tdmjax.cohort.cohort import Cohort
from tdmjax.cohort.options import ReadOptions

_DEFAULTS = ReadOptions()
_EVENT = "ID PATIENT TIME AMT DV EVID MDV RATE DUR ADDL II SS CMT OCC CENS"


def read_cohort(source: Any, options: ReadOptions = _DEFAULTS) -> tuple[Cohort, Account]:
    """A clean event table as a cohort."""
    if not isinstance(source, pd.DataFrame):
        text = {"ID": str, "PATIENT": str}
        csv = Path(source).suffix == ".csv"
        source = pd.read_csv(source, dtype=text, na_values=".") if csv else pd.read_parquet(source)
    table = source.rename(columns=str.upper).reset_index(drop=True)
    course, ids = pd.factorize(table["ID"].astype(str))
    table = table.iloc[np.argsort(course, kind="stable")]
    course = np.sort(course)

    def column(name: str, empty: float = 0) -> np.ndarray:
        return table.get(name, pd.Series(np.nan, table.index)).fillna(empty).to_numpy(float)

    time, dv = column("TIME"), column("DV", np.nan)
    inferred = np.where(column("AMT") > 0, 1, np.where(np.isnan(dv), 2, 0))
    evid = column("EVID") if "EVID" in table else inferred
    evid = np.where((evid == 0) & (column("MDV") == 1), 2, evid)
    drop = pd.Series(time).groupby(course).diff().fillna(0).clip(upper=0)
    clock = time - drop.groupby(course).cumsum().to_numpy()
    first = np.searchsorted(course, np.arange(len(ids)))
    events = pd.DataFrame(
        {
            "course": course.astype(np.int32),
            "row": table.index.to_numpy() + 2,
            "time": time,
            "clock": clock - clock[first][course],
            "evid": evid.astype(np.int8),
            "amt": column("AMT"),
            "rate": column("RATE"),
            "dur": np.where(column("RATE") > 0, 0, column("DUR")),
            "addl": column("ADDL").astype(np.int32),
            "ii": column("II"),
            "ss": column("SS").astype(np.int8),
            "cmt": column("CMT").astype(np.int8),
            "dv": np.where(evid == 0, dv, np.nan),
            "cens": column("CENS").astype(np.int8),
            "occ": column("OCC", np.nan),
        }
    )
    patient = table.get("PATIENT", table["ID"]).astype(str).to_numpy(object)[first]
    courses = pd.DataFrame(
        {"id": ids, "patient": patient, "patient_key": pd.util.hash_array(patient)}
    )
    rest = table.drop(columns=_EVENT.split(), errors="ignore").reset_index(drop=True)
    if "SEX" in rest and rest["SEX"].dtype.kind not in "if":
        rest["FEMALE"] = rest["SEX"].map({"M": 0.0, "F": 1.0}).astype(float)
    covariates = rest.astype(
        {n: float if rest[n].dtype.kind in "ifb" else "category" for n in rest}
    )
    return Cohort(courses, events, covariates), Account(len(table), len(ids), len(set(patient)))


def read_shards(
    source: Any, options: ReadOptions, account: Account, *, rows_per_shard: int = 500_000
) -> Iterator[Cohort]:
    """The cohort in shards of whole courses."""
    cohort, filled = read_cohort(source, options)
    vars(account).update(vars(filled))
    yield cohort


def input_hashes(source: Any, options: ReadOptions = _DEFAULTS) -> dict[str, str]:
    """SHA-256 of each input, by file name."""
    if isinstance(source, pd.DataFrame):
        return {"cohort": hashlib.sha256(pd.util.hash_pandas_object(source).values).hexdigest()}
    with Path(source).open("rb") as file:
        return {Path(source).name: hashlib.file_digest(file, "sha256").hexdigest()}
