"""A shard's flat arrays on the device, and the kernel that gathers a batch of cases from them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from tdmjax.engine.covariates import covariate_in_force
from tdmjax.engine.histories import Histories
from tdmjax.pk.case import LastDose, Levels, Samples, Steps
from tdmjax.pk.events import Records, infusion_hours
from tdmjax.pk.simulate import STRIDE
from tdmjax.pk.small_algebra import fusion_barrier
from tdmjax.runs import graded
from tdmjax.vocabulary import SCHEMES

# Rows of steps gathered at once, for each step of the device's stride.
_ROWS = 8
_ALIGNMENT = 64  # bytes; a CPU then uses a NumPy array where it is
_UNFITTABLE = -1


class FlatShard(NamedTuple):
    """The columns that batches are made of, each padded to one length.

    Attributes
    ----------
    steps : `Histories.fields`, by step.
    event, dose : those of `Histories`. A model without F or a lag needs no `dose`.
    run, clock, iov_occasion, covariates : by event.
    terms, record_terms : by run. A forecast may freeze the first, but never the second.
    overlapping : `steps` and `dose` of each further dose that a step may hold.
    value, cens, scheme, occasion, last_dose : by level.
    cut_short_at : for each level, the event that shows its dose not to have been `regular`.
    half_life : of a level's weight, in hours. It may be infinite.
    """

    steps: dict[str, Any]
    event: Any
    dose: Any
    run: Any
    clock: Any
    iov_occasion: Any
    covariates: dict[str, Any]
    terms: tuple[Any, ...]
    record_terms: tuple[Any, ...]
    overlapping: tuple[tuple[dict[str, Any], Any], ...]
    value: Any
    cens: Any
    scheme: Any
    occasion: Any
    last_dose: tuple[Any, ...]
    cut_short_at: Any
    half_life: Any = None


class SampleRows(NamedTuple):
    """Where each sample of a batch is in the shard. `stop` and `present` are as in `Samples`."""

    stop: Int[Array, " sample"]
    present: Bool[Array, "sample lane"]
    event: Int[Array, "sample lane"]


class Rows(NamedTuple):
    """Where a batch is in the shard. A *leg* is the steps from one sample to the next.

    Attributes
    ----------
    first_step, length : of each leg. One that is shorter than in other lanes is padded.
    level : the row of the level table in each place.
    scheme : a position in `SCHEMES`; a lane of padding has none.
    last_event : the last whose covariates the case may use.
    first_target : the event of the first level to be forecast.
    oldest_occasion, last_occasion : the first and last that have random effects.
    padding : the step that changes nothing.
    """

    levels: SampleRows
    targets: SampleRows
    first_step: Int[Array, "leg lane"]
    length: Int[Array, "leg lane"]
    level: Int[Array, "level lane"]
    scheme: Int[Array, " lane"]
    last_event: Int[Array, " lane"]
    first_target: Int[Array, " lane"]
    oldest_occasion: Int[Array, " lane"]
    last_occasion: Int[Array, " lane"]
    padding: Int[Array, ""]


def flatten(histories: Histories, covariates: Sequence[str], growth: int) -> FlatShard:
    """The length is one of a few grades, `growth` times apart, since each is a compilation."""
    cases, levels = histories.cases, histories.cases.levels
    *last_dose, cut_short_at = _last_doses(histories)
    structure, terms = histories.model.structure, tuple(histories.terms.values)
    frozen, has_dose = len(terms) - structure.record_terms, bool(structure.dose_parameters)
    shard = FlatShard(
        histories.fields,
        histories.event,
        histories.dose if has_dose else None,
        histories.terms.run,
        cases.events.clock,
        histories.iov_occasion,
        {name: covariate_in_force(cases, name) for name in covariates},
        terms[:frozen],
        terms[frozen:],
        tuple((fields, dose if has_dose else None) for fields, dose in histories.overlapping),
        levels.value,
        levels.cens.astype(float) if levels.cens[cases.is_fittable].any() else None,
        np.where(cases.is_fittable, levels.scheme, _UNFITTABLE),
        levels.occasion_index,
        tuple(last_dose),
        cut_short_at,
    )
    longest = max(len(column) for column in jax.tree.leaves(shard)) + 1
    shard = jax.tree.map(partial(padded, size=int(graded(np.array(longest), 2**20, growth))), shard)
    return shard._replace(half_life=np.float64(cases.options.half_life or np.inf))


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """`values` and a zero. The rest is never read, and so takes no memory on a CPU."""
    kind = np.dtype(np.int32 if values.dtype.kind == "i" else values.dtype)
    raw = np.empty(size * kind.itemsize + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    longer = raw[offset : offset + size * kind.itemsize].view(kind)
    longer[: len(values)], longer[len(values)] = values, 0
    return longer


def _last_doses(histories: Histories) -> list[np.ndarray]:
    """The fields of `LastDose` for every level, and the event that shows `regular` wrong.

    The interval between a course's first two doses has no earlier one to be compared with. It
    was a pause if the next dose comes in under half the time.
    """
    records, events, levels = (getattr(histories.cases, x) for x in ("records", "events", "levels"))
    start, source = events.clock[levels.dose], events.source[levels.dose]
    cut_short = np.isnan(levels.repeated) & np.isfinite(levels.interval) & (levels.next_dose >= 0)
    cut_short &= 2 * (events.clock[levels.next_dose] - start) < levels.interval
    structure = histories.model.structure
    return [
        events.clock[levels.event] - start,
        records.amt[source],
        infusion_hours(records)[source],
        levels.interval,
        Records(*(x[source] for x in records)).compartments(structure) != structure.central,
        levels.repeated != 0,
        np.where(cut_short, levels.next_dose, len(events.clock)),
    ]


def blank_steps(shard: FlatShard, shape: tuple[int, int]) -> Steps:
    """Room for the steps of a batch."""
    terms = shard.terms + shard.record_terms
    of_dose = (
        {} if shard.dose is None else {"dose_terms": terms, "dose_iov_occasion": shard.iov_occasion}
    )
    overlapping = tuple(Steps((), {}, **fields, **of_dose) for fields, _ in shard.overlapping)
    columns = Steps(terms, shard.covariates, **shard.steps, **of_dose, overlapping=overlapping)
    return jax.tree.map(lambda column: np.zeros(shape, column.dtype), columns)


def gather(
    room: Steps, filled: Int[Array, ""], shard: FlatShard, rows: Rows
) -> tuple[Steps, Levels, Samples]:
    """A batch, whose steps are written over the first `filled` rows of `room`.

    Most of that room is never used, and clearing it for every batch would cost more than a fit.
    Rows after the last stop are zeros, whatever an earlier batch had there.
    """
    count = min(_ROWS * STRIDE.get(), len(room.span))

    def write(chunk: Array, room: Steps) -> Steps:
        place = chunk * count + jnp.arange(count, dtype=jnp.int32)
        steps = _steps(shard, rows, fusion_barrier(steps_at(rows, place, jnp)))
        inside = (place < rows.targets.stop[-1])[:, None]
        steps = jax.tree.map(lambda field: jnp.where(inside, field, jnp.zeros_like(field)), steps)
        update = partial(lax.dynamic_update_slice_in_dim, start_index=chunk * count, axis=0)
        return jax.tree.map(update, room, steps)

    steps = lax.fori_loop(jnp.zeros_like(filled), -(-filled // count), write, room)
    return steps, _levels(shard, rows), _samples(shard, rows, rows.targets)


def steps_at(rows: Rows, place: Any, xp: Any) -> Int[Array, "row lane"]:
    """The step of the shard that each lane has in these rows of a batch."""
    starts = xp.concatenate([xp.zeros(1, "int32"), rows.levels.stop, rows.targets.stop[:-1]])
    leg = (starts[1:, None] <= place).sum(axis=0)
    position = (place - starts[leg])[:, None]
    return xp.where(position < rows.length[leg], rows.first_step[leg] + position, rows.padding)


def _at(index: Array, columns: Any) -> Any:
    def take(column: Array) -> Array:
        return column.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, columns)


def _steps(shard: FlatShard, rows: Rows, step: Array) -> Steps:
    fields = _at(step, shard.steps)
    if shard.iov_occasion is not None:
        fields["iov_occasion"] -= rows.oldest_occasion
    fields["overlapping"] = tuple(
        Steps((), {}, **own, **_of_dose(shard, rows, dose))
        for own, dose in _at(step, shard.overlapping)
    )
    fields |= _of_dose(shard, rows, _at(step, shard.dose))
    return Steps(*_known(shard, rows, _at(step, shard.event)), **fields)


def _of_dose(shard: FlatShard, rows: Rows, dose: Array | None) -> dict[str, Any]:
    if dose is None:
        return {}
    fields = {"dose_terms": _known(shard, rows, dose)[0]}
    if shard.iov_occasion is not None:
        occasion = jnp.minimum(_at(dose, shard.iov_occasion), rows.last_occasion)
        fields["dose_iov_occasion"] = occasion - rows.oldest_occasion
    return fields


def _known(shard: FlatShard, rows: Rows, event: Array) -> tuple[Any, Any]:
    """The terms and covariates at these events, or at the last that the case may use."""
    known = fusion_barrier(jnp.minimum(event, rows.last_event))
    terms = _at(fusion_barrier(_at(known, shard.run)), shard.terms)
    if shard.record_terms:
        last = jnp.maximum(rows.last_event, rows.targets.event[-1])
        terms += _at(fusion_barrier(_at(jnp.minimum(event, last), shard.run)), shard.record_terms)
    return terms, _at(known, shard.covariates)


def _samples(shard: FlatShard, rows: Rows, own: SampleRows) -> Samples:
    time, occasion = _at(own.event, (shard.clock, shard.iov_occasion))
    occasion = None if occasion is None else occasion - rows.oldest_occasion
    return Samples(own.stop, own.present, time, *_known(shard, rows, own.event), occasion)


def _levels(shard: FlatShard, rows: Rows) -> Levels:
    at, samples = partial(_at, rows.level), _samples(shard, rows, rows.levels)
    scheme, occasion = at(shard.scheme), at(shard.occasion)
    suits = (rows.scheme == SCHEMES.index("all")) | (scheme == rows.scheme)
    used = samples.present & (scheme != _UNFITTABLE) & suits
    age = jnp.maximum((samples.time * used).max(axis=0) - samples.time, 0)
    weight = jnp.exp2(-age / shard.half_life)
    *fields, regular = at(shard.last_dose)
    dose = LastDose._make([*fields, regular & (at(shard.cut_short_at) > rows.first_target)])
    value = jnp.where(used, at(shard.value), 1.0)
    return Levels(samples, value, at(shard.cens), used, weight, occasion[-1] - occasion, dose)
