"""What is kept of a shard's forecasts: sums within groups of patients, which add up."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float, Int, UInt64
from scipy.sparse import csc_array

from tdmjax.variants import SETTINGS, VARIANT, Variant

MOST_SINGLE_PATIENTS = 5000
"""Up to this many patients each is a unit. More are hashed into `HASHED_UNITS` by their keys."""

HASHED_UNITS = 1000
"""Enough to fix a standard error within about 2%, which is as well as 1,000 resamples do."""
Key = tuple[Any, ...]
"""Names an entry of a tally: its kind, such as "metrics", and then what it is about."""

_FORMAT = 4
# A paired entry repeats the sums of its two variants, which even a fast level finds.
_codec = partial(pa.Codec, "zstd", compression_level=-3)


class Grouping:
    """Sums over the items of each group, as a product with a sparse indicator matrix."""

    def __init__(self, group: Int[np.ndarray, " item"], groups: int) -> None:
        self.group, self.groups = group, groups
        columns = np.arange(len(group) + 1, dtype=np.int32)
        entries = (np.ones(len(group)), group.astype(np.int32), columns)
        self._indicator = csc_array(entries, shape=(groups, len(group))).tocsr()

    def sum(self, values: np.ndarray) -> Float[np.ndarray, " group"]:
        return self._indicator @ values

    def sum_each(self, rows: Sequence[np.ndarray] | np.ndarray) -> Float[np.ndarray, "row group"]:
        return np.array([self.sum(row) for row in rows])

    def sum_at(self, items: np.ndarray, rows: list[np.ndarray]) -> Float[np.ndarray, "row group"]:
        """The sums of rows that hold a value only for each of `items`."""
        group = self.group[items]
        return np.array([np.bincount(group, row, self.groups) for row in rows], float)


def units_of(patients: UInt64[np.ndarray, " patient"]) -> UInt64[np.ndarray, " unit"] | None:
    """The distinct keys in order, or None where they are so many that they are hashed."""
    distinct = np.unique(patients, return_counts=True)[0]
    return distinct if len(distinct) <= MOST_SINGLE_PATIENTS else None


def unit_count(units: np.ndarray | None) -> int:
    """How many units there are. A tally of no one has a single empty unit."""
    return HASHED_UNITS if units is None else max(len(units), 1)


def unit_positions(keys: UInt64[np.ndarray, " item"], units: np.ndarray | None) -> np.ndarray:
    """Where each patient key falls among the units that `units_of` chose."""
    if units is None:
        return (keys % np.uint64(HASHED_UNITS)).astype(np.intp)
    return np.searchsorted(units, keys)


class PatientBlock(NamedTuple):
    """What cannot be summed within units, for the patients of one shard."""

    keys: UInt64[np.ndarray, " patient"]
    arrays: dict[Key, np.ndarray]


@dataclass(frozen=True)
class Tally:
    """Forecasts reduced to sums. `a + b` is the tally of both, and `Tally()` of none.

    Attributes
    ----------
    units : the sorted patient keys, or None once patients are hashed into a fixed number of units.
    sums : sums within each unit. An absent entry is zero.
    blocks : one for each shard; a patient may be in several. Entries of kind "seen" are packed
        bits, and those of kinds "errors" and "owners" list single forecasts for the medians.
    keeps_errors : whether single forecasts are kept even once patients are hashed.
    """

    units: UInt64[np.ndarray, " unit"] | None = field(default_factory=lambda: np.empty(0, "u8"))
    sums: dict[Key, Float[np.ndarray, "term unit"]] = field(default_factory=dict)
    counts: Counter[Key] = field(default_factory=Counter)
    blocks: tuple[PatientBlock, ...] = ()
    keeps_errors: bool = False

    def __add__(self, other: "Tally") -> "Tally":
        units = None
        if self.units is not None and other.units is not None:
            units = units_of(np.concatenate([self.units, other.units]))
        first, second = self._within(units), other._within(units)
        shared = {
            key: _added(x, second.sums[key]) for key, x in first.sums.items() if key in second.sums
        }
        return Tally(
            units,
            first.sums | second.sums | shared,
            self.counts + other.counts,
            first.blocks + second.blocks,
            self.keeps_errors or other.keeps_errors,
        )

    def _within(self, units: np.ndarray | None) -> "Tally":
        """The same tally over `units`, which hold all of its own."""
        if self.units is None or (units is not None and len(units) == len(self.units)):
            return self
        grouping = Grouping(unit_positions(self.units, units), unit_count(units))
        sums = {key: grouping.sum_each(terms) for key, terms in self.sums.items()}
        keep = units is not None or self.keeps_errors
        blocks = self.blocks if keep else tuple(map(_without_errors, self.blocks))
        return replace(self, units=units, sums=sums, blocks=blocks)

    @property
    def unit_count(self) -> int:
        return unit_count(self.units)

    def of_kind(self, kind: str) -> list[Key]:
        """The keys of `sums` that begin with `kind`."""
        return [key for key in self.sums if key[0] == kind]

    @cached_property
    def patients(self) -> UInt64[np.ndarray, " patient"]:
        """Every patient's key, in order."""
        keys = np.concatenate([np.empty(0, "u8"), *(block.keys for block in self.blocks)])
        return np.unique(keys, return_counts=True)[0]

    @cached_property
    def _positions(self) -> list[np.ndarray]:
        return [np.searchsorted(self.patients, block.keys) for block in self.blocks]

    def pieces(self, key: Key) -> list[tuple[Int[np.ndarray, " patient"], np.ndarray]]:
        """Each block's entry for `key`, after the positions of its patients in `patients`."""
        placed = zip(self._positions, self.blocks, strict=True)
        return [(at, block.arrays[key]) for at, block in placed if key in block.arrays]

    def count_patients(self, *keys: Key) -> int:
        """How many patients contribute to the sums of any of `keys`."""
        pieces = [piece for key in keys for piece in self.pieces(("seen", *key))]
        pattern = tuple((id(positions), bits.tobytes()) for positions, bits in pieces)
        if pattern not in self._counted:
            seen = np.zeros(len(self.patients), bool)
            for positions, bits in pieces:
                seen[positions] |= np.unpackbits(bits, count=len(positions)).view(bool)
            self._counted[pattern] = int(np.count_nonzero(seen))
        return self._counted[pattern]

    @cached_property
    def _counted(self) -> dict[tuple, int]:
        """Earlier answers of `count_patients`, since most variants have the very same patients."""
        return {}

    def save(self, path: str | Path | IO[bytes]) -> None:
        """Write a NumPy archive, without pickle. NumPy adds ".npz" to a name that lacks it."""
        own = {} if self.units is None else {("units",): self.units}
        blocks = [block.arrays | {("keys",): block.keys} for block in self.blocks]
        layout, packed = _pack([own | self.sums, *blocks])
        index = [_FORMAT, list(self.counts.items()), self.keeps_errors, layout]
        text = np.frombuffer(json.dumps(index).encode(), np.uint8)
        np.savez(path, index=text, allow_pickle=False, **packed)

    @classmethod
    def load(cls, path: str | Path | IO[bytes]) -> "Tally":
        """Read what `save` wrote."""
        with np.load(path, allow_pickle=False) as archive:
            packed = dict(archive)
        version, counts, keeps_errors, layout = _tuples(json.loads(packed["index"].tobytes()))
        if version != _FORMAT:
            raise ValueError(f"{path} has tally format {version}, not {_FORMAT}.")
        sums, *rest = _unpack(layout, packed)
        blocks = tuple(PatientBlock(arrays.pop(("keys",)), arrays) for arrays in rest)
        return cls(sums.pop(("units",), None), sums, Counter(dict(counts)), blocks, keeps_errors)


def variant_table(variants: Sequence[tuple], columns: dict) -> pd.DataFrame:
    """A table with a row for each variant: the columns that name it, then `columns`."""
    rows, names = [Variant(*variant).columns() for variant in variants], {}
    for name in VARIANT:
        values = [row[name] for row in rows]
        names[name] = np.array(values, float) if name in SETTINGS else pd.array(values, dtype="str")
    return pd.DataFrame(names | columns)


def _added(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A shard in which a method forecast nothing lacks the last terms, those of its intervals."""
    if len(first) < len(second):
        first, second = second, first
    total = first.copy()
    total[: len(second)] += second
    return total


def _without_errors(block: PatientBlock) -> PatientBlock:
    kept = [key for key in block.arrays if key[0] not in ("errors", "owners")]
    return PatientBlock(block.keys, {key: block.arrays[key] for key in kept})


def _pack(groups: list[dict[Key, np.ndarray]]) -> tuple[list, dict[str, np.ndarray]]:
    """Join and compress the arrays of each type, since an archive is slow with many members."""
    by_type = defaultdict(list)
    for group in groups:
        for array in group.values():
            by_type[array.dtype.str].append(array.ravel())
    layout = [[(key, a.dtype.str, a.shape) for key, a in group.items()] for group in groups]
    joined = {dtype[1:]: np.concatenate(arrays) for dtype, arrays in by_type.items()}
    return layout, {
        name: np.frombuffer(_codec().compress(x), np.uint8) for name, x in joined.items()
    }


def _unpack(layout: tuple, members: dict[str, np.ndarray]) -> list[dict[Key, np.ndarray]]:
    sizes = Counter[str]()
    for _, dtype, shape in chain(*layout):
        sizes[dtype] += math.prod(shape) * np.dtype(dtype).itemsize
    packed = {
        dtype[1:]: np.frombuffer(_codec().decompress(members[dtype[1:]], size), dtype)
        for dtype, size in sizes.items()
    }

    def take(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        name, size = dtype[1:], math.prod(shape)
        array, packed[name] = packed[name][:size], packed[name][size:]
        # A view would keep the whole archive in memory long after its sums were added up.
        return array.reshape(shape).copy()

    return [{key: take(dtype, shape) for key, dtype, shape in group} for group in layout]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
