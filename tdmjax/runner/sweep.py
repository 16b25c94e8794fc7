"""What `sweep` computes for one shard. Errors are summed on the device, batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tdmjax.cohort.cohort import Cohort
from tdmjax.diagnostics.samples import scored_sample
from tdmjax.engine.backend import call, launch
from tdmjax.engine.cases import forecast_cases
from tdmjax.engine.collecting import Collector
from tdmjax.engine.histories import build_histories
from tdmjax.engine.packing import Batch, Packer
from tdmjax.engine.run import packer_for, run_method
from tdmjax.engine.work import Work
from tdmjax.evaluation.errors import Targets, has_error, relative_error, scored_by_any
from tdmjax.evaluation.evaluate import tally_variants
from tdmjax.evaluation.summed_sweep import tally_summed
from tdmjax.evaluation.tally import HASHED_UNITS, Tally
from tdmjax.methods.base import Forecast, Method, checked
from tdmjax.pk.small_algebra import total
from tdmjax.registry import CONVENTIONAL, FLATTENED
from tdmjax.runner import jobs
from tdmjax.runner.tables import describe_targets
from tdmjax.runs import Index, graded
from tdmjax.variants import Variant, VariantResult
from tdmjax.vocabulary import ABSENT, Status

# Lanes that differ between variants are fetched this many at a time.
_FETCHED = 64


class SweepJob(jobs.StudyJob):
    """A study that keeps only sums."""

    def __call__(self, cohort: Cohort, device: Any) -> jobs.ShardResult:
        cases = forecast_cases(cohort, self.options)
        counts, table = jobs.count_cases(cases), describe_targets(cases, ())
        # As in a study, only patients with a level of some scheme are resampled.
        listed = np.any([cases.has(scheme) for scheme in self.schemes], axis=0)[cases.targets[0]]
        listed &= cases.is_of_output[cases.targets[1]]
        scored, tally = np.zeros(len(listed), bool), Tally()
        if listed.any():
            targets = Targets(table[listed], self.plan.options)
            for entry in self.entries:
                histories = build_histories(cases, entry.model)
                packer = packer_for(histories, entry.methods, device)
                results = self._tallied(packer, entry.methods, targets, listed)
                counts.update(jobs.count_misfits(histories))
                counts.update(jobs.count_unfitted(cases, results))
                scored |= listed & scored_by_any(table, results, self.plan.options)
            tally = targets.tally
        counts.update(jobs.count_scored(cases, scored))
        return jobs.ShardResult(scored_sample(cases, scored, self.described_key), tally, counts)

    def _tallied(
        self, packer: Packer, methods: Sequence[Method], targets: Targets, listed: np.ndarray
    ) -> list[VariantResult]:
        """Add one model's variants to the tally, and give those that came back from the device."""
        results, summed = list[VariantResult](), []
        for method in methods:
            if any(label.method == FLATTENED for label in method.labels):
                summed.append(_Summing(Work(packer, method, self.schemes), targets, listed))
                results += summed[-1].references.values()
            else:
                results += run_method(packer, method, self.schemes)
        tally_variants(targets, (result.of_targets(listed) for result in results))
        return results + [result for each in summed for result in each.tally()]


class _Differing(NamedTuple):
    """Tasks in which some variant differs from the reference in status or in what is scored."""

    tasks: Index
    differs: Bool[np.ndarray, "variant task"]
    level: Float[np.ndarray, "variant target task"]
    status: Int[np.ndarray, "variant task"]


class _Summing:
    """Runs a method of many variants. Only one of them, `conventional` if it is there, comes back.

    Attributes
    ----------
    references : that variant's result under each scheme.
    """

    def __init__(self, work: Work, targets: Targets, listed: np.ndarray) -> None:
        self._work, self._targets, self._listed = work, targets, listed
        self._labels = work.method.labels
        self._row = next((i for i, x in enumerate(self._labels) if x.method == CONVENTIONAL), 0)
        self._observed, self._unit = np.full(len(listed), np.nan), np.zeros(len(listed), np.int32)
        self._observed[listed] = np.where(targets.usable, targets.observed, np.nan)
        self._unit[listed] = targets.by_unit.group
        self._units = int(graded(np.array(targets.by_unit.groups), HASHED_UNITS // 4, 2))
        self._sums: Any = np.zeros((len(work.schemes) * self._units, 2, len(self._labels)))
        self._differing: list[_Differing] = []
        self._collector = Collector(work, self._labels[self._row : self._row + 1])
        work.run(self._store)
        self.references = {x: next(self._collector.results(x)) for x in work.schemes}

    def _store(self, batch: Batch, forecast: Forecast) -> np.ndarray:
        device, present = self._work.packer.device, batch.rows.targets.present
        first = self._work.cases.first_target[batch.lanes]
        observed = self._observed.take(first + np.arange(len(present))[:, None], mode="clip")
        served = np.array([self._serves(x, batch.tasks) for x in self._work.schemes])
        # A task serves two schemes at most: `all`, and the one that has all of its levels.
        scheme = np.sort(np.where(served, np.arange(len(served))[:, None], len(served)), axis=0)[:2]
        scheme = np.pad(
            scheme, ((0, 0), (0, len(first) - len(batch.tasks))), constant_values=len(served)
        )
        cells = (scheme * self._units + self._unit[first]).astype(np.int32)
        inputs = forecast.level, forecast.status, present, observed, cells, np.int32(self._row)
        self._sums, (level, status), whole, irregular = launch(
            _add, device, self._sums, *inputs, donate=True
        )
        lanes = np.flatnonzero(np.asarray(irregular)[: len(batch.tasks)])
        for start in range(0, len(lanes), _FETCHED):
            own = lanes[start : start + _FETCHED]
            fetched = call(_of_lanes, device, whole, np.resize(own, _FETCHED))
            self._differing.append(
                _Differing(batch.tasks[own], *(x[..., : len(own)] for x in fetched))
            )
        return self._collector.store(batch, Forecast(level, status, forecast.n_levels))

    def _serves(self, scheme: str, tasks: Index) -> np.ndarray:
        return self._work.task[scheme][self._work.tasks.case[tasks]] == tasks

    def tally(self) -> Iterator[VariantResult]:
        """Add the other variants to the tally, and give the results of those that differ."""
        groups = self._targets.by_unit.groups
        by_scheme = np.asarray(self._sums).reshape(-1, self._units, 2, len(self._labels))
        for (scheme, reference), sums in zip(self.references.items(), by_scheme, strict=True):
            if (reference.status == ABSENT).all():
                continue
            variants = [
                Variant(reference.variant.model, x.method, x.settings, scheme) for x in self._labels
            ]
            own = dict(zip(variants, sums[:groups].T, strict=True))
            del own[reference.variant]
            differing = self._patched(reference, variants)
            listed = {x: result.of_targets(self._listed) for x, result in differing.items()}
            tally_summed(self._targets, reference.of_targets(self._listed), own, listed)
            yield from differing.values()

    def _patched(
        self, reference: VariantResult, variants: list[Variant]
    ) -> dict[Variant, VariantResult]:
        """The reference's result, with what each differing variant has in its place."""
        cases, patched = self._work.cases, dict[Variant, VariantResult]()
        for part in self._differing:
            case = self._work.tasks.case[part.tasks]
            differs = part.differs & self._serves(reference.variant.levels, part.tasks)
            present = np.arange(part.level.shape[1])[:, None] < (cases.end - cases.cut)[case]
            for row in np.flatnonzero(differs.any(axis=1)):
                if (variant := variants[row]) not in patched:
                    own = {"forecast": reference.forecast.copy()}
                    status = reference.status.copy()
                    patched[variant] = replace(
                        reference, variant=variant, status=status, per_target=own
                    )
                slot, lane = np.nonzero(present & differs[row])
                patched[variant].forecast[cases.first_target[case[lane]] + slot] = part.level[
                    row, slot, lane
                ]
                patched[variant].status[case[differs[row]]] = part.status[row, differs[row]]
        return patched


def _add(
    sums: Float[Array, "cell 2 variant"],
    level: Array,
    status: Array,
    present: Bool[Array, "target lane"],
    observed: Float[Array, "target lane"],
    cells: Int[Array, "scheme lane"],
    reference: Int[Array, ""],
) -> tuple[Any, ...]:
    """The sums with a batch added, the reference's forecasts, and where the others differ."""
    count = sums.shape[-1]
    level, status = checked(level[:count], status[:count], present, jnp)
    scored = present & (observed >= 0) & has_error(level, observed > 0)
    error = jnp.where(scored, relative_error(level, observed), 0.0).swapaxes(0, 1)
    terms = jnp.stack([total(error), total(error**2)]).transpose(2, 0, 1)
    for cell in cells:
        sums = sums.at[cell].add(terms, mode="drop")
    differs = (status != status[reference]) | (scored != scored[reference]).any(axis=1)
    differs &= status != Status.UNFINISHED
    own = level[reference][None], status[reference][None]
    return sums, own, (differs, level, status), differs.any(axis=0)


def _of_lanes(arrays: tuple[Array, ...], lanes: Array) -> tuple[Array, ...]:
    return tuple(array[..., lanes] for array in arrays)
