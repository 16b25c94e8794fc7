"""Timing whole commands and warm calls, on simulated cohorts."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import pyarrow.dataset as ds

# No setting of the engine was chosen on a cohort from this seed.
SEED = 2027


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
        common = ["--out", self.result, "--overwrite", "--no-report", "--device", self.device]
        cache = self.folder / "cache" if cached else Path(mkdtemp(dir=self.folder))
        return self._process([*arguments[:2], *common, *arguments[2:]], cache, cores)

    def fits(self) -> int:
        """How many MAP fits the last study made."""
        fits = ds.dataset(self.result / "fits.parquet")
        return fits.count_rows(filter=ds.field("objective").is_valid())

    def _process(
        self, arguments: list, cache: Path | None = None, cores: int | None = None
    ) -> Cost:
        def confine() -> None:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

        environment = os.environ | {"XDG_CACHE_HOME": str(cache or self.folder / "cache")}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "tdmjax", *map(str, arguments)],
            env=environment,
            stdout=subprocess.DEVNULL,
            preexec_fn=confine if cores else None,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"tdmjax {arguments[0]} failed")
        wall = time.perf_counter() - start
        return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 2**20)


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, Cost]:
    """What `work` returns, and its lowest cost in this process."""
    costs = []
    for _ in range(repeats):
        cpu, wall = time.process_time(), time.perf_counter()
        answer = work()
        costs.append(Cost(time.process_time() - cpu, time.perf_counter() - wall))
    return answer, min(costs, key=lambda cost: cost.wall)
