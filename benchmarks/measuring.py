"""Timing whole commands and warm calls, on simulated cohorts."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import pyarrow.dataset as ds

from tdmjax.cohort.cohort import Cohort, join_shards
from tdmjax.cohort.read import CohortSource, read_shards
from tdmjax.settings.groups import ReadOptions
from tdmjax.tables.account import Account

# No setting of the engine was chosen on a cohort from this seed.
SEED = 2027
# The command on so many cores. It reports its own peak memory: the system's would include ours.
_CONFINED = """
import atexit, os, pathlib, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv.pop(1)) or None])
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
from tdmjax.cli import main
main()
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    gibibytes: float = float("nan")


@dataclass(frozen=True)
class Bench:
    """A scratch `folder`, and the `device` to run on."""

    folder: Path
    device: str

    @property
    def result(self) -> Path:
        return self.folder / "result"

    def cohort(self, patients: int, model: str = "le2014", dose_times: str = "irregular") -> Path:
        path = self.folder / f"{model}-{dose_times}-{patients}.parquet"
        if not path.exists():
            options = {"patients": patients, "seed": SEED, "model": model, "dose-times": dose_times}
            self._process(["simulate", "--out", path, *(f"--{k}={v}" for k, v in options.items())])
        return path

    def command(self, *arguments: Any, cached: bool = False, cores: int | None = None) -> Cost:
        """A whole process. Unless `cached`, it finds no compiled program from an earlier one."""
        shutil.rmtree(self.result, ignore_errors=True)
        common = ["--out", self.result, "--no-report", "--device", self.device]
        cache = self.folder / "cache" if cached else Path(mkdtemp(dir=self.folder))
        return self._process([*arguments[:2], *common, *arguments[2:]], cache, cores)

    def fits(self) -> int:
        """How many MAP fits the last study made."""
        fits = ds.dataset(self.result / "fits.parquet")
        return fits.count_rows(filter=ds.field("objective").is_valid())

    def _process(
        self, arguments: list, cache: Path | None = None, cores: int | None = None
    ) -> Cost:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache or self.folder / "cache")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        command = [sys.executable, "-c", _CONFINED, *map(str, [cores or 0, *arguments])]
        before, start = os.times(), time.perf_counter()
        printed = subprocess.check_output(command, env=environment, text=True)
        after, wall = os.times(), time.perf_counter() - start
        used = [times.children_user + times.children_system for times in (before, after)]
        return Cost(used[1] - used[0], wall, int(printed.split("VmHWM:")[1].split()[0]) / 2**20)


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, Cost]:
    """What `work` returns, and its lowest cost in this process."""
    costs = []
    for _ in range(repeats):
        cpu, wall = time.process_time(), time.perf_counter()
        answer = work()
        costs.append(Cost(time.process_time() - cpu, time.perf_counter() - wall))
    return answer, min(costs, key=lambda cost: cost.wall)


def read_cohort(source: CohortSource, options: ReadOptions | None = None) -> tuple[Cohort, Account]:
    """The whole cohort, and what became of each of its rows."""
    account = Account()
    return join_shards(list(read_shards(source, options or ReadOptions(), account))), account
