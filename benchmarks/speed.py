"""Every speed ratio, measured in one run on simulated cohorts. It needs Linux and git.

    python -m benchmarks.speed [SECTION ...] [--device gpu] [--rscript PATH]

Without nlmixr2 (see nlmixr2.py) the ratios to it are left out. A *fit* is one MAP estimate with its
forecast: a row of fits.parquet.
"""

import argparse
import os
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import pandas as pd

import tdmjax
from benchmarks import adult_baseline, baseline, cohorts, nlmixr2
from benchmarks.measuring import SEED, Bench, Cost, timed
from tdmjax.engine.backend import find_devices
from tdmjax.model.load import library_names
from tdmjax.registry import METHODS

COEFS = (1, 0.005, 0.02, 0.125, 0.2, 0.3, 0.6)
SCHEMES = ("all", "peak", "mid", "trough")
MAP = ("--methods", "conventional,flattened", "--no-report")
_RUNS = (("nothing cached", False), ("second run", True))
Rows = Iterator[tuple[str, str]]


class Speed:
    """Each public method is a section, and yields the rows of the table."""

    def __init__(self, bench: Bench, rscript: Path | None) -> None:
        self.bench, self.rscript = bench, rscript

    @cached_property
    def _baseline(self) -> baseline.Result:
        return _best_run(baseline, self.bench.cohort(20_000))

    @cached_property
    def _nlmixr2(self) -> nlmixr2.Result | None:
        cases = baseline.prepare(pd.read_parquet(self.bench.cohort(110)))
        return self.rscript and nlmixr2.run(cases, COEFS, SCHEMES, self.rscript)

    def _against_peers(self, rate: float) -> str:
        text = f"{rate:,.0f} fits/CPU-s; {rate / _rate(self._baseline):.2f} x baseline"
        return text + (f"; {rate / _rate(self._nlmixr2):,.0f} x nlmixr2" if self._nlmixr2 else "")

    def _study(self, cohort: Path, model: Any = "le2014", *more: Any, **options: Any) -> Cost:
        return self.bench.command("study", cohort, "--model", model, *more, **options)

    def _against_release(self, *study: Any, **options: Any) -> tuple[Cost, str]:
        old, new = (self._study(*study, old=old, **options) for old in (True, False))
        return new, f"{new.cpu:.1f} CPU-s; {old.cpu / new.cpu:.2f} x the release"

    def children(self) -> Rows:
        yield "Baseline, its compiled loop alone", f"{_rate(self._baseline):,.0f} fits/CPU-s"
        if peer := self._nlmixr2:
            yield f"nlmixr2est {peer.version}, fitting alone", f"{_rate(peer):,.0f} fits/CPU-s"
            self._study(self.bench.cohort(110), "le2014", *MAP)
            yield "Agreement with nlmixr2, 110 patients", self._agreement(peer)
        self._study(self.bench.cohort(20_000), "le2014", *MAP)
        yield "Agreement with the baseline, 20,000 patients", self._agreement(self._baseline)
        cost, gain = self._against_release(self.bench.cohort(300_000), "le2014", *MAP)
        rate = self._against_peers(self.bench.fits() / cost.cpu)
        yield "MAP study of 300,000", f"{cost.wall:.1f} s; {gain}; {rate}"

    def adults(self) -> Rows:
        adults = partial(self.bench.saved, cohorts.adults)
        peer = _best_run(adult_baseline, adults(5000))
        yield "Adult baseline, its compiled loop alone", f"{_rate(peer):,.0f} fits/CPU-s"
        self._study(adults(5000), "goti2018", *MAP)
        yield "Agreement with it, 5,000 patients", self._agreement(peer)
        for name, cached in _RUNS:
            cost, gain = self._against_release(adults(60_000), "goti2018", *MAP, cached=cached)
            rate = self.bench.fits() / cost.cpu
            against = f"{rate:,.0f} fits/CPU-s; {rate / _rate(peer):.2f} x adult baseline"
            yield f"MAP study of 60,000, {name}", f"{cost.wall:.1f} s; {gain}; {against}"

    def defaults(self) -> Rows:
        for patients in (150, 5000):
            cohort = self.bench.saved(cohorts.adults, patients)
            for name, cached in _RUNS:
                cost, gain = self._against_release(cohort, "goti2018", cached=cached)
                yield f"Default study of {patients:,}, {name}", f"{cost.wall:.1f} s; {gain}"

    def models(self) -> Rows:
        for name in library_names():
            model = tdmjax.load_model(name)
            if len(model.etas) >= 3 and model.drug == "vancomycin":
                cohort = self.bench.cohort(10_000, name)
                yield f"MAP study of 10,000, {name}", self._against_release(cohort, name, *MAP)[1]

    def equations(self) -> Rows:
        model = self.bench.model("saturable", cohorts.MICHAELIS_MENTEN)
        peer = self.rscript and self._saturable_peer(self.bench.saved(cohorts.oral, 60))
        if peer:
            rates = f"{_rate(peer):,.0f} fits/CPU-s fitting alone"
            yield f"nlmixr2est {peer.version}, Michaelis-Menten", rates
            self._study(self.bench.saved(cohorts.oral, 60), model, *MAP)
            yield "Agreement with it, 60 patients", self._agreement(peer)
        for name, cached in _RUNS:
            cost = self._study(self.bench.saved(cohorts.oral, 20_000), model, *MAP, cached=cached)
            rate = self.bench.fits() / cost.cpu
            against = f"; {rate / _rate(peer):.0f} x nlmixr2" if peer else ""
            figures = f"{cost.wall:.0f} s; {rate:,.0f} fits/CPU-s{against}"
            yield f"Michaelis-Menten MAP study of 20,000, {name}", figures

    def _saturable_peer(self, cohort: Path) -> nlmixr2.Result:
        # The baseline prepares only infusions, so the doses pass through it as very fast ones.
        table = pd.read_parquet(cohort)
        cases = baseline.prepare(table.assign(RATE=table["AMT"] * 1e6))
        cases = cases._replace(events=cases.events.assign(RATE=0))
        return nlmixr2.run(cases, COEFS, SCHEMES, self.rscript, "saturable")

    def streams(self) -> Rows:
        (stream := self.bench.folder / "goti2018.mod").write_text(cohorts.GOTI_STREAM)
        cohort = self.bench.saved(cohorts.adults, 60_000)
        options = *MAP, "--covariate-timing", "previous"
        own, other = (self._study(cohort, model, *options).cpu for model in ("goti2018", stream))
        yield "CPU time of goti2018 as a stream, MAP study of 60,000", f"{other / own:.2f} x"

    def courses(self) -> Rows:
        short, long = (self.bench.saved(cohorts.adults, *x) for x in ((1000, 4), (100, 40)))
        varying = self.bench.model("occasion-effects", cohorts.with_occasion_effects())
        for method in METHODS:
            ratios = []
            for model in ("goti2018", varying):
                options = model, "--methods", method, "--no-report", "--workers", 1
                few, many = (self._study(cohort, *options).cpu for cohort in (short, long))
                ratios.append(f"{many:.1f} CPU-s, {many / few:.1f} x")
            yield f"40 occasions against 4, {method}", "; with occasion effects ".join(ratios)

    def extremes(self) -> Rows:
        cost = self._study(self.bench.saved(cohorts.one_course, 1), "goti2018")
        yield "Default study of one course, 5,000 doses and 500 occasions", _with_memory(cost)
        model = self.bench.model("three-compartments", cohorts.THREE_COMPARTMENTS)
        cost = self._study(self.bench.saved(cohorts.infusions, 95), model)
        yield "Default study of 95, three compartments and 300 rates each", _with_memory(cost)
        for make in (cohorts.adults, cohorts.with_unused_columns):
            cost = self._study(self.bench.saved(make, 20_000), "goti2018", *MAP, cached=True)
            name = "with 100" if make is cohorts.with_unused_columns else "with no"
            yield f"MAP study of 20,000 adults {name} unused columns", f"{cost.gibibytes:.2f} GiB"

    def sweep(self) -> Rows:
        on_cpu = self.bench.device == "cpu"
        cohort, workers = (
            self.bench.cohort(100_000 if on_cpu else 300_000),
            ["--workers", 1] * on_cpu,
        )
        self._study(cohort, "le2014", *MAP, cached=True)
        fits = self.bench.fits() / len(COEFS) * 257
        grid = "--flat-coefs", "0.001:10:256", "--no-report"
        cost = self.bench.command("sweep", cohort, "--model", "le2014", *grid, *workers)
        name, seconds = (
            f"Sweep of 256 coefficients, {cohort.stem.split('-')[1]} patients",
            self.bench.seconds(),
        )
        yield name, f"{fits / cost.wall:,.0f} fits/s; {self._against_peers(fits / cost.cpu)}"
        if on_cpu:
            host = 1 - seconds["kernels"] / (seconds["total"] - seconds["compiling"])
            yield "Its time after compiling that is outside kernels, one worker", f"{host:.1%}"

    def scale(self) -> Rows:
        study = partial(self._study, self.bench.cohort(300_000), "le2014", *MAP, cached=True)
        self._study(self.bench.cohort(20_000), "le2014", *MAP, cached=True)
        one, two = (study(cores=cores) for cores in (1, 2))
        yield "Two cores against one, MAP study of 300,000", f"{one.wall / two.wall:.2f} x"
        cost = self._study(self.bench.cohort(1_000_000), "le2014", *MAP, cached=True)
        yield "MAP study of 1,000,000", _with_memory(cost)

    def commands(self) -> Rows:
        picture = self.bench.folder / "patient.svg"
        for name, sizes in (
            ("check", (150, 60_000)),
            ("fit", (150, 60_000)),
            ("regimens", (150, 2000)),
            ("plot", (150, 60_000)),
            ("score", (150, 60_000)),
        ):
            for patients in sizes:
                source, options = self.bench.saved(cohorts.adults, patients), {"model": "goti2018"}
                if name == "score":
                    self._study(source, "goti2018", *MAP, cached=True)
                    forecasts = self.bench.folder / f"study-{patients}"
                    source, options = (
                        forecasts if forecasts.exists() else self.bench.result.rename(forecasts),
                        {},
                    )
                options |= {"id": 1} if name == "plot" else {}
                flags = [f"--{key}={value}" for key, value in options.items()]
                flags += ["--out", picture, "--overwrite"] if name == "plot" else []
                first, second = (
                    self.bench.command(name, source, *flags, cached=x) for x in (False, True)
                )
                function = getattr(tdmjax, "plot_patient" if name == "plot" else name)
                quiet = {} if name == "check" else {"progress": False}
                python = timed(partial(function, source, **options, **quiet), repeats=2)[1]
                figures = f"{first.cpu:.1f}, {second.cpu:.1f} and {python.cpu:.1f} CPU-s"
                yield f"`{name}` of {patients:,}: first run, second run, second call", figures

    def _agreement(self, peer: Any) -> str:
        keys = ["id", "occasion", "flat_coef", "levels"]
        ours = tdmjax.load_result(self.bench.result).fits
        both = ours.merge(peer.fits, on=keys, suffixes=("", "_peer"), validate="1:1")
        # The baselines know a trough only by the dose after it, so a few cases differ in scheme.
        if len(both) < 0.98 * max(len(ours), len(peer.fits)):
            raise AssertionError("The two programs did not make the same fits.")
        gap = np.maximum(*((both[eta] - both[f"{eta}_peer"]).abs() for eta in ("eta_CL", "eta_V")))
        worse = (~(both["objective"] < both["objective_peer"] + 1e-3)).sum()
        if worse > len(both) / 1000 or gap.median() > 1e-3:
            raise AssertionError("The two programs disagree.")
        return (
            f"etas within {gap.quantile(0.999):.0e} in 99.9% of {len(both):,} fits; "
            f"our objective is over 0.001 higher in {worse}"
        )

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


def _best_run(peer: Any, cohort: Path) -> baseline.Result:
    cases = peer.prepare(pd.read_parquet(cohort))
    return min((peer.run(cases, COEFS, SCHEMES) for _ in range(3)), key=lambda x: x.cpu_seconds)


def _with_memory(cost: Cost) -> str:
    return f"{cost.wall:.0f} s; {cost.cpu:.0f} CPU-s; {cost.gibibytes:.1f} GiB"


def main() -> None:
    sections = [name for name in vars(Speed) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default all")
    parser.add_argument("--device", choices=["auto", "cpu", "gpu"], default="auto")
    parser.add_argument("--rscript", help="an Rscript that has nlmixr2est, if not on PATH")
    parser.add_argument("--scratch", type=Path, help="keep the simulated cohorts in this folder")
    parser.add_argument("--release", default="2d23830", help="the commit to compare with")
    arguments = parser.parse_args()
    device = find_devices(arguments.device)[0]
    print(f"{device.device_kind}, {len(os.sched_getaffinity(0))} cores, jax {jax.__version__}\n")
    print("| Measurement | Result |\n|---|---|")
    with TemporaryDirectory() as temporary:
        bench = Bench(
            (arguments.scratch or Path(temporary)).resolve(), device.platform, arguments.release
        )
        bench.folder.mkdir(parents=True, exist_ok=True)
        speed = Speed(bench, nlmixr2.find_rscript(arguments.rscript))
        for section in arguments.sections or sections:
            for name, figure in getattr(speed, section)():
                print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
