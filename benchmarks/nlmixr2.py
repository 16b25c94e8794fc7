"""The peer: the baseline's fits and forecasts, made by nlmixr2est in R. It is optional.

    micromamba create -n nlmixr2 -c conda-forge r-nlmixr2est r-rxode2 make
    micromamba activate nlmixr2

R compiles each model, so the environment's compilers must be on PATH along with Rscript.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.baseline import Cases, course_start, joined, ranges, tabulate, under_scheme

_SCRIPT = Path(__file__).with_name("nlmixr2_fit.R")


class Result(NamedTuple):
    """The baseline's tables, and three times.

    Attributes
    ----------
    cpu_seconds : of fitting and forecasting, without start-up, reading or compiling.
    process_cpu_seconds, process_wall_seconds : of the whole R process and its compilers.
    """

    fits: pd.DataFrame
    forecasts: pd.DataFrame
    cpu_seconds: float
    process_cpu_seconds: float
    process_wall_seconds: float
    version: str


def find_rscript(given: str | os.PathLike[str] | None = None) -> Path | None:
    """The given Rscript, or the one on PATH, if there is one and it has nlmixr2est."""
    if (found := shutil.which(given or "Rscript")) is None:
        return None
    asked = _r(Path(found), "-e", 'find.package("nlmixr2est")')
    return None if asked.returncode else Path(found)


def run(
    cases: Cases,
    coefs: Sequence[float],
    schemes: Sequence[str],
    rscript: str | os.PathLike[str] | None = None,
    model: str = "le2014",
) -> Result:
    """Every fit in one R process. Each case under each scheme is one of nlmixr2's subjects."""
    if (program := find_rscript(rscript)) is None:
        raise RuntimeError(f"No Rscript with nlmixr2est was found. See the top of {__file__}.")
    chosen = {scheme: under_scheme(cases, scheme) for scheme in schemes}
    with TemporaryDirectory() as name:
        folder = Path(name)
        _all_subjects(cases, chosen).to_csv(folder / "subjects.csv", index=False)
        cpu, wall = _timed(program, folder, model, coefs)
        fits, forecasts = (pd.read_csv(folder / f"{table}.csv") for table in ("fits", "forecasts"))
        seconds, version = (folder / "run.txt").read_text().split()
    parts = []
    for scheme, (_, bounds) in chosen.items():
        for index, coef in enumerate(coefs, start=1):
            own = f"scheme == {scheme!r} and coef == {index}"
            estimates = fits.query(own)[["eta_CL", "eta_V", "objective"]].to_numpy()
            forecast = forecasts.query(own)["forecast"].to_numpy()
            parts.append(tabulate(cases, bounds, coef, scheme, estimates, forecast))
    return Result(*joined(parts), float(seconds), cpu, wall, version)


def _all_subjects(cases: Cases, chosen: dict[str, tuple[np.ndarray, np.ndarray]]) -> pd.DataFrame:
    events = _with_earlier_covariates(cases.events)
    parts = [_subjects(cases, events, *own).assign(scheme=name) for name, own in chosen.items()]
    table = pd.concat(parts, ignore_index=True)
    return table.assign(ID=table.groupby(["scheme", "ID"], sort=False).ngroup() + 1)


def _with_earlier_covariates(events: pd.DataFrame) -> pd.DataFrame:
    """linCmt() reads a covariate at the end of a step, so each row gets the value before its time.

    Weight stays, since it also scales the level on its own row; in these cohorts it is constant.
    """
    instant = np.arange(len(events)) - events.groupby(["ID", "TIME"]).cumcount().to_numpy()
    before = np.maximum(instant - 1, course_start(events))
    return events.assign(**{name: events[name].to_numpy()[before] for name in ("AGE", "SCR")})


def _subjects(
    cases: Cases, events: pd.DataFrame, used: np.ndarray, bounds: np.ndarray
) -> pd.DataFrame:
    """Each case's rows up to its last forecast. Only the levels to be fitted keep EVID 0."""
    level_row = cases.table["row"].to_numpy()
    recent, cut, last = level_row[bounds[:, 1:] - [0, 0, 1]].T
    first = course_start(events)[recent]
    row, case = ranges(first, last + 1), np.repeat(np.arange(len(first)), last + 1 - first)
    rows = events.iloc[row]
    is_level = rows["EVID"].to_numpy() == 0
    fitted = np.isin(row, level_row[used]) & (row >= recent[case]) & (row < cut[case])
    return rows.assign(
        ID=case,
        EVID=np.where(is_level & ~fitted, 2, rows["EVID"]),
        DV=rows["DV"].where(fitted),
        target=(is_level & (row >= cut[case])).astype(int),
    )


def _timed(rscript: Path, folder: Path, model: str, coefs: Sequence[float]) -> tuple[float, float]:
    """The CPU and wall seconds of the R script."""
    before, start = os.times(), time.perf_counter()
    finished = _r(rscript, str(_SCRIPT), str(folder), model, *map(str, coefs))
    after, wall = os.times(), time.perf_counter() - start
    if finished.returncode:
        raise RuntimeError(f"nlmixr2 failed:\n{finished.stderr}")
    used = [times.children_user + times.children_system for times in (before, after)]
    return used[1] - used[0], wall


def _r(rscript: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    """One thread, since idle ones spin and would be counted against nlmixr2."""
    path = os.pathsep.join([str(rscript.parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run([rscript, *arguments], env=environment, capture_output=True, text=True)
