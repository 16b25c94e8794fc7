"""Every speed ratio, measured in one run on simulated cohorts. It needs Linux.

    python -m benchmarks.speed [SECTION ...] [--device gpu] [--rscript PATH]

Without nlmixr2 (see nlmixr2.py) the ratios to it are left out. A *fit* is one MAP estimate with its
forecast: a row of fits.parquet.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # commands share the GPU with us

import jax
import numpy as np
import pandas as pd

import tdmjax
from benchmarks import baseline, nlmixr2
from benchmarks.measuring import SEED, Bench, Cost, read_cohort, timed
from tdmjax.engine.backend import call, compilations, find_devices
from tdmjax.engine.cases import forecast_cases
from tdmjax.engine.histories import build_histories
from tdmjax.engine.run import run_methods
from tdmjax.methods.build import build_methods
from tdmjax.model.load import library_names
from tdmjax.registry import METHODS
from tdmjax.runner.training import train_learner
from tdmjax.settings.commands import StudySettings
from tdmjax.settings.groups import CaseOptions

COEFS = (1, 0.005, 0.02, 0.125, 0.2, 0.3, 0.6)
SCHEMES = ("all", "peak", "mid", "trough")
MAP = ("--model", "le2014", "--methods", "conventional,flattened")
Rows = Iterator[tuple[str, str]]


class Speed:
    """Each public method is a section, and yields the rows of the table."""

    def __init__(self, bench: Bench, rscript: Path | None) -> None:
        self.bench, self.rscript = bench, rscript

    @cached_property
    def _baseline(self) -> baseline.Result:
        cases = baseline.prepare(pd.read_parquet(self.bench.cohort(20_000)))
        runs = [baseline.run(cases, COEFS, SCHEMES) for _ in range(3)]
        return min(runs, key=lambda run: run.cpu_seconds)

    @cached_property
    def _nlmixr2(self) -> nlmixr2.Result | None:
        cases = baseline.prepare(pd.read_parquet(self.bench.cohort(110)))
        return self.rscript and nlmixr2.run(cases, COEFS, SCHEMES, self.rscript)

    def _against_peers(self, rate: float) -> str:
        text = f"{rate:,.0f} fits/CPU-s; {rate / _rate(self._baseline):.2f} x baseline"
        return text + (f"; {rate / _rate(self._nlmixr2):,.0f} x nlmixr2" if self._nlmixr2 else "")

    def _study(self, patients: int, **options: Any) -> Cost:
        return self.bench.command("study", self.bench.cohort(patients), *MAP, **options)

    def peers(self) -> Rows:
        yield "Baseline, its compiled loop alone", f"{_rate(self._baseline):,.0f} fits/CPU-s"
        if peer := self._nlmixr2:
            yield f"nlmixr2est {peer.version}, fitting alone", f"{_rate(peer):,.0f} fits/CPU-s"

    def study(self) -> Rows:
        for patients in (20_000, 300_000):
            cost = self._study(patients)
            rate = self.bench.fits() / cost.cpu
            yield (
                f"Study of {patients:,}, nothing cached",
                f"{cost.wall:.1f} s; {self._against_peers(rate)}",
            )
            if patients == 20_000:
                yield "Its agreement with the baseline", self._agreement(self._baseline)

    def small(self) -> Rows:
        self._study(110, cached=True)
        for name, cached in (("nothing cached", False), ("second run", True)):
            wall = min(self._study(110, cached=cached).wall for _ in range(2))
            ratio = self._nlmixr2 and f"; {self._nlmixr2.process_wall_seconds / wall:.1f} x nlmixr2"
            yield f"Study of 110, {name}", f"{wall:.1f} s{ratio or ''}"
        if self._nlmixr2:
            yield "Its agreement with nlmixr2", self._agreement(self._nlmixr2)
        everything = ("study", self.bench.cohort(110), "--model", "le2014", "--report")
        wall = min(self.bench.command(*everything, cached=True).wall for _ in range(2))
        yield "The same with every method and the report, second run", f"{wall:.1f} s"

    def _agreement(self, peer: Any) -> str:
        keys = ["id", "occasion", "flat_coef", "levels"]
        ours = tdmjax.load_result(self.bench.result).fits
        both = ours.merge(peer.fits, on=keys, suffixes=("", "_peer"), validate="1:1")
        if len(both) != len(ours) or len(both) != len(peer.fits):
            raise AssertionError("The two programs did not make the same fits.")
        gap = np.maximum(*((both[eta] - both[f"{eta}_peer"]).abs() for eta in ("eta_CL", "eta_V")))
        worse = (~(both["objective"] < both["objective_peer"] + 1e-3)).sum()
        if worse > len(both) / 1000 or gap.median() > 1e-3:
            raise AssertionError("The two programs disagree.")
        return (
            f"etas within {gap.quantile(0.999):.0e} in 99.9% of {len(both):,} fits; "
            f"our objective is over 0.001 higher in {worse}"
        )

    def sweep(self) -> Rows:
        patients = 20_000 if self.bench.device == "cpu" else 300_000
        self._study(patients, cached=True)
        cases = self.bench.fits() / len(COEFS)
        for few, many in ((16, 64), (64, 256)):
            short, long = (self._sweep(patients, count) for count in (few, many))
            rate = cases * (many - few) / (long.cpu - short.cpu)
            whole = f"whole sweep {cases * (many + 1) / long.wall:,.0f} fits/s"
            further = f"{cases * (many - few) / (long.wall - short.wall):,.0f} fits/s"
            name = f"Sweep of {patients:,}, each coefficient from {few} to {many}"
            yield name, f"{further}; {self._against_peers(rate)}; {whole}"
        if self.bench.device == "cpu":
            limit = self._exponential_limit()
            yield (
                "The limit set by exponentials",
                f"{limit:,.0f} fits/CPU-s; the sweep is at {rate / limit:.0%}",
            )

    def _sweep(self, patients: int, count: int) -> Cost:
        def run(cohort: Path) -> Any:
            return tdmjax.sweep(
                cohort, "le2014", flat_coefs=f"0.001:10:{count}", device=self.bench.device
            )

        return timed(lambda: run(self.bench.cohort(patients)), repeats=2)[1]

    def _exponential_limit(self) -> float:
        """If a fit took nothing but two exponentials a dose, once to fit and once to forecast."""
        values, rounds, device = np.linspace(0, 1, 520), 100_000, find_devices("cpu")[0]
        _, cost = timed(lambda: call(_exponentials, device, values, rounds), repeats=3)
        cases = forecast_cases(read_cohort(self.bench.cohort(20_000))[0], CaseOptions())
        given = np.cumsum(cases.events.is_dose)
        doses = sum(
            given[last] - given[cases.first_event] + 1
            for last in (cases.cutoff_event, cases.last_event)
        )
        return len(values) * rounds / cost.cpu / (2 * doses.mean())

    def scale(self) -> Rows:
        self._study(100_000, cached=True)
        small, large = (self._study(patients, cached=True) for patients in (100_000, 1_000_000))
        growth = large.wall / small.wall
        text = f"{large.wall:.0f} s; {large.gibibytes:.1f} GiB; {growth:.1f} x the time of 100,000"
        yield "Study of 1,000,000", text
        one, two = (self._study(300_000, cached=True, cores=cores).wall for cores in (1, 2))
        yield "Two cores against one, 300,000", f"{one / two:.2f} x"
        with_report = self.bench.command(
            "study", self.bench.cohort(100_000), *MAP, "--report", cached=True
        )
        size = (self.bench.result / "report.html").stat().st_size / 1e6
        yield (
            "The report at 100,000",
            f"{size:.1f} MB; {with_report.wall - small.wall:+.1f} s on {small.wall:.1f} s",
        )

    def shapes(self) -> Rows:
        usual = pd.read_parquet(self.bench.cohort(20_000))
        cohorts = {
            "Irregular dose times": usual,
            "Scheduled dose times": pd.read_parquet(
                self.bench.cohort(20_000, dose_times="scheduled")
            ),
            "With one patient of 2,000 doses": pd.concat([usual, _long_stay(usual)]),
        }
        for name, cohort in cohorts.items():
            options = {"methods": "conventional,flattened", "device": self.bench.device}
            _, cost = timed(lambda c=cohort, o=options: tdmjax.study(c, "le2014", **o), repeats=2)
            yield (
                f"{name}, 20,000 from Python, compiled",
                f"{cost.wall:.2f} s; {cost.cpu:.2f} CPU-s",
            )

    def methods(self) -> Rows:
        for name in METHODS:
            count, cost, training = self._throughput("le2014", 20_000, [name])
            fits = f"{cost.cpu / count * _rate(self._baseline):.2f} baseline fits each"
            trained = f"; training {training.cpu:.1f} CPU-s" * (
                name in ("weighted-flattened", "kalman")
            )
            yield f"Method {name}", f"{count / cost.cpu:,.0f} cases/CPU-s; {fits}{trained}"

    def models(self) -> Rows:
        for name in library_names():
            before = compilations()
            count, cost, _ = self._throughput(name, 3000, ["conventional", "flattened"])
            yield (
                f"Model {name}",
                f"{count / cost.cpu:,.0f} fits/CPU-s; {compilations() - before} compiled",
            )
        if self.rscript:
            yield from self._two_compartments()

    def _two_compartments(self) -> Rows:
        cases = baseline.prepare(pd.read_parquet(self.bench.cohort(40, "thomson2009")))
        peer = nlmixr2.run(cases, COEFS, SCHEMES, self.rscript, "thomson2009")
        options = ("--model", "thomson2009", *MAP[2:])
        cost = self.bench.command("study", self.bench.cohort(20_000, "thomson2009"), *options)
        rate = self.bench.fits() / cost.cpu
        text = f"{rate:,.0f} fits/CPU-s; {rate / _rate(peer):,.0f} x nlmixr2's {_rate(peer):,.0f}"
        yield "Study of 20,000, two compartments and four etas, nothing cached", text
        self.bench.command("study", self.bench.cohort(40, "thomson2009"), *options, cached=True)
        yield "Its agreement with nlmixr2", self._agreement(peer)

    def _throughput(self, name: str, patients: int, methods: list[str]) -> tuple[int, Cost, Cost]:
        """Rows of fits and the cost of making them, once compiled, and the cost of training."""
        settings, model = StudySettings.of(model=name, methods=methods), tdmjax.load_model(name)
        cases = forecast_cases(read_cohort(self.bench.cohort(patients, name))[0], settings.cases)
        histories, device = build_histories(cases, model), find_devices(self.bench.device)[0]
        ready, learners = build_methods(model, settings)
        trained, training = timed(
            lambda: [x.method(train_learner(x, histories, device, True)) for x in learners]
        )
        ready += trained
        results, cost = timed(lambda: run_methods(histories, ready, SCHEMES, device), repeats=2)
        return sum(int((result.status >= 0).sum()) for result in results), cost, training

    def devices(self) -> Rows:
        if self.bench.device == "gpu":
            cohort = tdmjax.simulate(3000, seed=SEED)
            cpu, gpu = (
                tdmjax.study(cohort, "le2014", device=kind).forecasts for kind in ("cpu", "gpu")
            )
            gaps = (
                (gpu["forecast"] / cpu["forecast"] - 1)
                .abs()
                .groupby(cpu["method"], sort=False)
                .max()
            )
            yield (
                "Statuses that differ between GPU and CPU",
                str((gpu["status"] != cpu["status"]).sum()),
            )
            for method, gap in gaps.items():
                yield f"Largest relative difference, {method}", f"{gap:.0e}"


def _rate(peer: Any) -> float:
    return len(peer.fits) / peer.cpu_seconds


def _exponentials(values: jax.Array, rounds: int) -> jax.Array:
    return jax.lax.fori_loop(0, rounds, lambda _, values: jax.numpy.exp(-values), values)


def _long_stay(cohort: pd.DataFrame) -> pd.DataFrame:
    """The first patient's first dose every 6 hours for 500 days, with a trough each week."""
    doses = cohort[cohort["EVID"] == 1].iloc[[0] * 2000].assign(TIME=6.0 * np.arange(2000))
    levels = cohort[cohort["EVID"] == 0].iloc[[1] * 71].assign(TIME=168.0 * np.arange(71) + 29.5)
    return pd.concat([doses, levels]).sort_values("TIME").assign(ID=cohort["ID"].max() * 2)


def main() -> None:
    sections = [name for name in vars(Speed) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default all")
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument("--rscript", help="an Rscript that has nlmixr2est, if not on PATH")
    parser.add_argument("--scratch", type=Path, help="keep the simulated cohorts in this folder")
    arguments = parser.parse_args()
    device = find_devices(arguments.device)[0]
    print(f"{device.device_kind}, {len(os.sched_getaffinity(0))} cores, jax {jax.__version__}\n")
    print("| Measurement | Result |\n|---|---|")
    with TemporaryDirectory() as temporary:
        bench = Bench(arguments.scratch or Path(temporary), device.platform)
        bench.folder.mkdir(parents=True, exist_ok=True)
        speed = Speed(bench, nlmixr2.find_rscript(arguments.rscript))
        for section in arguments.sections or sections:
            for name, figure in getattr(speed, section)():
                print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
