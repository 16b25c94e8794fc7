"""Which cases stand side by side in a batch, whose arrays have the axis of cases last.

A batch costs what its longest case costs, so like goes with like. Every new shape costs a
compilation, so sizes come in coarse grades.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tdmjax.engine.backend import SIZINGS, launch, place
from tdmjax.engine.gathering import Rows, SampleRows, blank_steps, flatten, gather, steps_at
from tdmjax.engine.histories import Histories
from tdmjax.engine.horizon import occasions_alive, oldest_occasions, oldest_steps
from tdmjax.methods.base import Needs
from tdmjax.pk.case import Case, Steps
from tdmjax.pk.numeric_model import NumericModel, numeric_model
from tdmjax.registry import METHODS
from tdmjax.runs import Index, graded, latest, run_starts
from tdmjax.vocabulary import SCHEMES

FOLDS = 5
REPLICATE_LANES = 16
"""Where replicates or nodes fill the vector units, few courses need stand side by side."""

# With fewer cases than this, computing them all at the largest usual shape beats compiling several.
_FEW_CASES = 10_000
# A shard of up to this many narrow batches takes those, and all its methods share one shape.
_NARROW_BATCHES = 8
_USUAL_SAMPLES = _USUAL_OCCASIONS = 8
# A batch narrows further so as to keep each of its arrays to this many numbers for each lane.
_MOST_CELLS = 2**12
# A history of up to this many steps is always simulated from its start.
_WORTH_CUTTING = 128
_BUILT_IN_COVARIATES = [name for method in METHODS.values() for name in method.covariates]


class Tasks(NamedTuple):
    """Cases, each under a scheme, which is a position in `SCHEMES`."""

    case: Index
    scheme: Index

    @classmethod
    def under(cls, scheme: str, case: Index) -> "Tasks":
        return cls(case, np.full(len(case), SCHEMES.index(scheme)))

    def take(self, chosen: Index) -> "Tasks":
        return Tasks(self.case[chosen], self.scheme[chosen])


class Shape(NamedTuple):
    """The sizes that a kernel is compiled for."""

    lanes: int
    steps: int
    levels: int
    targets: int
    n_occasions: int


class Batch(NamedTuple):
    """Cases on their device. The next batch of this shape takes over the memory of their steps.

    Attributes
    ----------
    tasks : the position among the tasks of what the first lanes hold. The rest have no level.
    lanes : the case in each lane.
    """

    tasks: Index
    lanes: Index
    shape: Shape
    rows: Any
    model: NumericModel
    case: Case

    def padded(self, by_task: np.ndarray) -> np.ndarray:
        """A value for each of `tasks`, and zeros for the lanes after them."""
        return np.pad(by_task, (0, len(self.lanes) - len(self.tasks)))

    def by_step(self, values: np.ndarray) -> np.ndarray:
        """A value for each step of the histories, laid out like the fields of `case.steps`."""
        step = steps_at(self.rows, np.arange(self.rows.targets.stop[-1]), np)
        laid_out = np.zeros((self.shape.steps, self.shape.lanes), values.dtype)
        values.take(step, out=laid_out[: len(step)], mode="clip")
        return laid_out


class _Spans(NamedTuple):
    """For each case, the first level, step and occasion with random effects that it holds.

    `is_whole` says that each has all of its course's earlier levels.
    """

    level: Index
    step: Index
    occasion: Index
    is_whole: bool


class Packer:
    """Sends `histories` to a device once, with these covariates, and gathers batches there.

    If they hold several `copies` of a cohort, batches take the shapes that one would have.
    """

    def __init__(
        self, histories: Histories, device: Any, covariates: Sequence[str] = (), copies: int = 1
    ) -> None:
        self.histories, self.cases, self.device = histories, histories.cases, device
        self.sizing = SIZINGS[device.platform]
        growth = 8 if device.platform == "cpu" else 2  # a GPU is sent the padding too
        # Any of the built-in methods' covariates brings the others, so that they share a program.
        names = {*covariates, *(_BUILT_IN_COVARIATES if covariates else ())}
        self._shard = place(flatten(histories, sorted(names), growth), device)
        keys = self.cases.cohort.courses["patient_key"].to_numpy()
        self.fold = (keys % FOLDS).astype(np.int32)[self.cases.course]
        # A case with no level reads the row before its first, which is this padding at worst.
        self._stop, self._event = (
            np.append(histories.stop, 0),
            np.append(self.cases.levels.event, 0),
        )
        self._count = len(self.cases) // copies
        self._is_small = self._count <= _NARROW_BATCHES * self.sizing.lanes[0]
        self.lanes = self.sizing.lanes[0 if self._is_small else -1]
        if histories.model.structure.equations:
            narrow, wide = self.sizing.solver_lanes
            self.lanes = narrow if len(self.cases) <= _NARROW_BATCHES * narrow else wide
        self._rooms: dict[tuple[int, int], tuple[Steps, int]] = {}
        self._models: dict[int, NumericModel] = {}

    def batches(
        self, tasks: Tasks, needs: Needs, resumed: bool = False, lanes: int | None = None
    ) -> Iterator[Batch]:
        """All of `tasks`, in batches as wide as suits the device or as `lanes` says.

        A `resumed` case starts where the one before it in its course was cut off, and so comes
        in a later batch than that.
        """
        if not len(tasks.case):
            return
        cases, spans = self.cases, self._spans(needs, resumed)
        sizes = self._sizes(spans, needs)[:, tasks.case]
        length = self._steps_before(cases.end, spans, slice(None))[tasks.case]
        turn = (np.arange(len(cases)) - latest(run_starts(cases.course)))[tasks.case] * resumed
        keys = [*sizes[:-1], turn, sizes[-1]]
        order = np.lexsort((*self._likeness(tasks, spans, length), *keys))
        bounds = np.flatnonzero(np.logical_or.reduce([run_starts(key[order]) for key in keys]))
        for group in np.split(order, bounds[1:]):
            shape = Shape(0, *sizes[:, group[0]].tolist())
            shape = shape._replace(lanes=self._width(shape, lanes))
            for start in range(0, len(group), shape.lanes):
                chosen = group[start : start + shape.lanes]
                # Within a batch too, for methods that work on a few neighbouring lanes at a time.
                chosen = chosen[np.argsort(length[chosen], kind="stable")]
                yield self._batch(tasks, chosen, shape, spans, needs)

    def _spans(self, needs: Needs, resumed: bool) -> _Spans:
        cases, histories, step = self.cases, self.histories, self.histories.begin
        level = cases.recent if resumed else cases.oldest(needs.all_levels)
        is_whole = not resumed and level is not cases.recent
        if resumed:
            step = np.where(level > cases.first, self._stop[level - 1], step)
        elif needs.washes_out and (self._stop[level] - step).max() > _WORTH_CUTTING:
            step = np.where(
                self._stop[level] - step > _WORTH_CUTTING, oldest_steps(histories, level), step
            )
        occasion = 0 * step if needs.sequential else oldest_occasions(histories, level)
        return _Spans(level, step, occasion, is_whole)

    def _steps_before(self, level: Index, spans: _Spans, case: Index | slice) -> Index:
        """How many steps of each case come before the level that precedes `level`."""
        has_level = level > self.cases.first[case]
        return np.where(has_level, self._stop[level - 1] - spans.step[case], 0)

    def _sizes(self, spans: _Spans, needs: Needs) -> Index:
        """Steps, levels, targets and occasions of every case, [4, case], each up to a grade."""
        cases, histories, sizing = self.cases, self.histories, self.sizing
        steps = self._steps_before(cases.end, spans, slice(None))
        steps = graded(steps, sizing.steps, sizing.step_growth)
        if self._is_small:  # room that is not used costs less than another compilation
            steps = np.maximum(steps, min(steps.max(), sizing.steps * sizing.step_growth))
        levels, targets = (
            _sample_grade(x) for x in (cases.cut - spans.level, cases.end - cases.cut)
        )
        levels = np.maximum(levels, targets)
        if self._is_small or spans.is_whole:
            levels = np.maximum(levels, _USUAL_SAMPLES)
        else:
            targets = np.where(cases.end > cases.cut, levels, targets)
        occasions = np.ones_like(steps)
        if histories.iov_occasion is not None and needs.fits_etas and not needs.sequential:
            occasions = graded(histories.n_occasions - spans.occasion, 4, 2)
            if spans.is_whole:  # the two grow together, and so need few shapes
                is_long = (levels > _USUAL_SAMPLES) | (occasions > _USUAL_OCCASIONS)
                levels = np.maximum(levels, is_long * _USUAL_SAMPLES**2)
                occasions = np.maximum(occasions, is_long * 2 * _USUAL_OCCASIONS)
        sizes = np.stack([steps, levels, targets, occasions])
        usual = (
            (steps == steps.min()) & (levels <= _USUAL_SAMPLES) & (occasions <= _USUAL_OCCASIONS)
        )
        if self._count < _FEW_CASES and usual.any():
            sizes[:, usual] = sizes[:, usual].max(axis=1, keepdims=True)
        if histories.iov_occasion is not None and needs.sequential:
            sizes[-1] = graded(occasions_alive(histories), 1, 2)
        return sizes

    def _likeness(self, tasks: Tasks, spans: _Spans, length: Index) -> tuple[Index, ...]:
        """Keys that sort tasks by their levels, then their first leg, then their whole `length`."""
        cases = self.cases
        first_leg = self._steps_before(np.minimum(spans.level + 1, cases.cut), spans, slice(None))
        # Every sample waits for the lane that is slowest to reach it, so long records keep apart.
        count = (cases.cut - spans.level)[tasks.case]
        # A fit of all levels takes more iterations than one of fewer.
        kind = 2 * count + (tasks.scheme != SCHEMES.index("all"))
        kind, leg = np.unique(kind, return_inverse=True)[1], first_leg[tasks.case] // 4
        # Sort alternate groups in opposite order, so a batch that spans two has similar lengths.
        return np.where(leg % 2, -length, length), np.where(kind % 2, -leg, leg), kind

    def _width(self, shape: Shape, lanes: int | None) -> int:
        """Cases of an unusual size are rare, and go in narrow batches."""
        sizing = self.sizing
        width = lanes or self.lanes
        is_rare = shape.steps > sizing.steps or shape.levels > _USUAL_SAMPLES
        is_rare |= shape.n_occasions > _USUAL_OCCASIONS
        narrow = min(width, sizing.lanes[0]) if is_rare else width
        etas = len(self._model(shape.n_occasions).cholesky)
        cells = max(shape.steps, etas * (etas + shape.levels))
        return min(narrow, max(sizing.lanes[-1] * _MOST_CELLS // cells, 2))

    def _model(self, n_occasions: int) -> NumericModel:
        if n_occasions not in self._models:
            likelihood = self.cases.options.objective == "likelihood"
            model = numeric_model(
                self.histories.model, likelihood=likelihood, n_occasions=n_occasions
            )
            self._models[n_occasions] = place(model, self.device)
        return self._models[n_occasions]

    def _batch(
        self, tasks: Tasks, chosen: Index, shape: Shape, spans: _Spans, needs: Needs
    ) -> Batch:
        lanes = tasks.case[chosen[np.minimum(np.arange(shape.lanes), len(chosen) - 1)]]
        scheme = np.full(shape.lanes, len(SCHEMES))
        scheme[: len(chosen)] = tasks.scheme[chosen]
        rows = self._rows(lanes, scheme, shape, spans)
        used, sizing = int(rows.targets.stop[-1]), self.sizing
        shape = shape._replace(steps=int(graded(np.array(used), shape.steps, sizing.step_growth)))
        size = shape.steps, shape.lanes
        room, filled = self._rooms.get(size) or (blank_steps(self._shard, size), 0)
        steps, levels, targets = launch(
            gather, self.device, room, np.int32(max(filled, used)), self._shard, rows, donate=True
        )
        self._rooms[size] = steps, used

        def asked(part: Any) -> Any:
            return part._replace(covariates={x: part.covariates[x] for x in needs.covariates})

        levels = levels._replace(samples=asked(levels.samples))
        case = Case._make(
            [asked(steps), levels, asked(targets), self.fold[lanes], np.int32(0), None]
        )
        return Batch(chosen, lanes, shape, rows, self._model(shape.n_occasions), case)

    def _rows(self, lanes: Index, scheme: Index, shape: Shape, spans: _Spans) -> Any:
        """Legs are padded so that every lane is sampled at the same stops."""
        cases, cut, end = self.cases, self.cases.cut[lanes], self.cases.end[lanes]
        levels = spans.level[lanes] + np.arange(shape.levels)[:, None]
        targets = cut + np.arange(shape.targets)[:, None]
        # Padding repeats the last real sample, so that it adds no steps.
        after = np.concatenate([np.minimum(levels + 1, cut), np.minimum(targets + 1, end)])
        ends = self._steps_before(after, spans, lanes)
        length = np.diff(ends, axis=0, prepend=0)
        stop, n = np.cumsum(length.max(axis=1), dtype=np.int32), shape.levels
        event = np.where(
            after > cases.first[lanes], self._event[after - 1], cases.first_event[lanes]
        )
        event = event.astype(np.int32)
        numbers = (
            *(spans.step[lanes] + ends - length, length, np.maximum(after[:n] - 1, 0), scheme),
            *(cases.last_event[lanes], self._event[cut], spans.occasion[lanes]),
            *(self.histories.n_occasions[lanes] - 1, len(self.histories.event) - 1),
        )
        return Rows._make(
            [
                SampleRows._make([stop[:n], levels < cut, event[:n]]),
                SampleRows._make([stop[n:], targets < end, event[n:]]),
                *(np.asarray(x, np.int32) for x in numbers),
            ]
        )


def _sample_grade(count: Index) -> Index:
    return np.select(
        [count <= 2, count <= _USUAL_SAMPLES], [2, _USUAL_SAMPLES], graded(count, 64, 4)
    )
