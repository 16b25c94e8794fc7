"""Timing whole commands and warm calls, on simulated cohorts."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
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
    """A scratch `folder`, the `device` to run on, and the commit that is the `release`."""

    folder: Path
    device: str
    release: str

    @property
    def result(self) -> Path:
        return self.folder / "result"

    def cohort(self, patients: int, model: str = "le2014") -> Path:
        path = self.folder / f"{model}-{patients}.parquet"
        if not path.exists():
            options = {"patients": patients, "seed": SEED, "model": model}
            self._process(["simulate", "--out", path, *(f"--{k}={v}" for k, v in options.items())])
        return path

    def saved(self, make: Callable[..., Any], patients: int, *more: Any) -> Path:
        """A cohort of `cohorts.py`."""
        path = self.folder / f"{'-'.join(map(str, [make.__name__, patients, *more]))}.parquet"
        if not path.exists():
            make(patients, SEED, *more).to_parquet(path)
        return path

    def model(self, name: str, text: str) -> Path:
        (path := self.folder / f"{name}.toml").write_text(text)
        return path

    def command(
        self, *arguments: Any, cached: bool = False, cores: int | None = None, old: bool = False
    ) -> Cost:
        """A whole process, of this version or of the `old` release.

        Unless `cached`, it finds no compiled program from an earlier one.
        """
        shutil.rmtree(self.result, ignore_errors=True)
        device = [] if arguments[0] in ("score", "check") else ["--device", self.device]
        out = [] if "--out" in arguments or arguments[0] == "check" else ["--out", self.result]
        cache = self.folder / f"cache-{old}"
        if not cached:
            shutil.rmtree(cache, ignore_errors=True)
        return self._process([*arguments, *out, *device], cache, cores, old)

    def fits(self) -> int:
        """How many MAP fits the last study made."""
        fits = ds.dataset(self.result / "fits.parquet")
        return fits.count_rows(filter=ds.field("objective").is_valid())

    def seconds(self) -> dict[str, float]:
        """Those in the last manifest."""
        return json.loads((self.result / "manifest.json").read_text())["seconds"]

    def _source(self, old: bool) -> Path:
        root, exported = Path(__file__).parents[1], self.folder / self.release
        if old and not exported.exists():
            archive = subprocess.check_output(["git", "archive", self.release, "tdmjax"], cwd=root)
            exported.mkdir()
            subprocess.run(["tar", "x"], input=archive, cwd=exported, check=True)
        return exported if old else root

    def _process(
        self,
        arguments: list,
        cache: Path | None = None,
        cores: int | None = None,
        old: bool = False,
    ) -> Cost:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache or self.folder / "cache")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        compileall.compile_dir(self._source(old) / "tdmjax", quiet=1)  # as pip would have
        command = [sys.executable, "-c", _CONFINED, *map(str, [cores or 0, *arguments])]
        before, start = os.times(), time.perf_counter()
        printed = subprocess.check_output(
            command, env=environment, text=True, cwd=self._source(old), stderr=subprocess.STDOUT
        )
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
