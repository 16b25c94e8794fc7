"""A ward's routine: when doses are given and blood is drawn. No time depends on the levels."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from tdmjax.errors import InputError
from tdmjax.model.population import PopulationModel
from tdmjax.runs import Index, spread

MOST_OCCASIONS = 8
LONGEST_COURSE = 30 * 24
"""Hours, before any `stretch`. No record is later."""
GRID_HOURS = 6
"""Clearance is renewed at every record, and records are due at least this often."""

_LEAD_HOURS = 92
_ANOTHER_OCCASION = 0.52
_TWO_LEVELS = 0.6
# Hours before the next dose at each quartile, for troughs 5.48 to 5.82 h into a 6 h interval.
_TROUGH_QUARTILES = (0.05, 0.18, 0.5, 0.52, 0.95)
# Two levels of an occasion must be under 12 h apart, so a longer interval has a mid for a trough.
_LATEST_LEVEL = 12
# The routine suits dosing intervals between these hours, and is stretched to fit any other.
_WARD_INTERVALS = (6, 24)


class DosingProtocol(NamedTuple):
    """A ward's routine.

    Attributes
    ----------
    daily_dose : the starting dose, mg/kg/day.
    intervals : the share of patients on each dosing interval, in hours.
    target : the range of AUC24 (mg h/L), or of troughs (mg/L) if `by_troughs`.
    half_life : hours; assumed for an AUC until a patient's own levels give one.
    infusion : hours.
    """

    daily_dose: float
    intervals: dict[float, float]
    target: tuple[float, float]
    half_life: float
    infusion: float = 1.0
    by_troughs: bool = False

    @property
    def stretch(self) -> float:
        """The hours that an hour of the routine takes: 56 for a dose every eight weeks."""
        longest = max(self.intervals)
        return longest / float(np.clip(longest, *_WARD_INTERVALS))


_VANCOMYCIN = {
    "neonates": DosingProtocol(30, {8: 0.4, 12: 0.6}, (400, 600), 7),
    "children": DosingProtocol(60, {6: 0.827, 8: 0.155, 12: 0.018}, (400, 600), 3),
    "adults": DosingProtocol(28, {8: 0.15, 12: 0.75, 24: 0.1}, (400, 600), 9, infusion=2),
}
_GENTAMICIN = {
    "neonates": DosingProtocol(4, {24: 1}, (70, 120), 8, infusion=0.5),
    "children": DosingProtocol(7.5, {24: 1}, (70, 120), 2, infusion=0.5),
    "adults": DosingProtocol(5, {24: 1}, (70, 120), 3, infusion=0.5),
}
_AMIKACIN = {
    group: protocol._replace(daily_dose=3 * protocol.daily_dose, target=(210, 360))
    for group, protocol in _GENTAMICIN.items()
}
_BY_DRUG = {"gentamicin": _GENTAMICIN, "tobramycin": _GENTAMICIN, "amikacin": _AMIKACIN}


def protocol_for(model: PopulationModel, population: str) -> DosingProtocol:
    """The model's `[monitoring]`, or else its drug's routine, which by default is vancomycin's.

    A dose has no infusion if it goes into a depot, or if the model gives it a duration.
    """
    protocol = _monitored(model) or _BY_DRUG.get(model.drug.lower(), _VANCOMYCIN)[population]
    at_once = model.structure.oral or has_own_duration(model)
    return protocol._replace(infusion=0) if at_once else protocol


def has_own_duration(model: PopulationModel) -> bool:
    """Whether the model says how long a dose into its default compartment takes."""
    return f"D{model.structure.dosed[0]}" in model.structure.dose_parameters


def _monitored(model: PopulationModel) -> DosingProtocol | None:
    usual = model.monitoring
    if not any(usual._replace(margin=None)):
        return None
    if usual.dose is None or usual.interval is None:
        raise InputError(
            f"model {model.name}: [monitoring] has no whole regimen to simulate. Give it both "
            "dose, for each kg, and interval."
        )
    daily, target = usual.dose * 24 / usual.interval, usual.trough or (0, np.inf)
    return DosingProtocol(
        daily, {usual.interval: 1}, target, usual.interval, usual.infusion or 0, by_troughs=True
    )


class Kind(IntEnum):
    CREATININE = 0
    LEVEL = 1
    DOSE = 2
    GRID = 3


class RecordTimes(NamedTuple):
    """Each record's `patient`, `time` (h) and `kind`, in order, and each patient's `interval`."""

    patient: Index
    time: np.ndarray
    kind: Index
    interval: np.ndarray

    def stretched(self, stretch: float) -> "RecordTimes":
        time = (self.time * stretch).round(2 if stretch >= 1 else 6)
        return self._replace(time=time, interval=self.interval * stretch)


def draw_schedule(
    rng: Generator, size: int, protocol: DosingProtocol, irregular: bool
) -> RecordTimes:
    """The routine before any stretch. Each course ends with the dose after its last level."""
    interval = rng.choice(list(protocol.intervals), size, p=list(protocol.intervals.values()))
    interval = interval / protocol.stretch
    sampled, held = _sampled_doses(rng, interval)
    counts = (sampled * held).max(axis=1) + 2
    patient, number = spread(counts)
    owner, occasion = np.nonzero(held)
    dose = (np.cumsum(counts) - counts)[owner] + sampled[held]
    lateness = rng.normal(0, 0.4, len(number)).clip(-1, 1) * (number > 0) * irregular
    lateness[dose + 1] = lateness[dose]  # a trough is timed for a whole interval
    time = number * interval[patient] + lateness
    which, after = _sampling_times(rng, interval[owner], occasion == 0, protocol)
    end = time[np.cumsum(counts) - 1]
    parts = {
        Kind.CREATININE: _creatinine_times(rng, end),
        Kind.LEVEL: (owner[which], time[dose][which] + after),
        Kind.DOSE: (patient, time),
        Kind.GRID: _between_doses(patient, time, interval[patient] * (time < end[patient])),
    }
    return RecordTimes(*_in_order(parts, 2 if protocol.stretch <= 1 else 8), interval)


def _sampled_doses(rng: Generator, interval: np.ndarray) -> tuple[Index, np.ndarray]:
    """The dose, from 0, after which each occasion falls, and whether the occasion takes place."""
    shape = (len(interval), MOST_OCCASIONS)
    waits = rng.lognormal(np.log(_LEAD_HOURS), 0.55, shape).clip(24, 240)
    waits[:, 0] = 24 + rng.exponential(16, len(interval)).clip(max=72)
    sampled = np.rint(waits / interval[:, None]).astype(np.int64).cumsum(axis=1)
    sampled[:, 0] += sampled[:, 0] * interval < 24
    goes_on = (rng.random(shape) < _ANOTHER_OCCASION) | (np.arange(MOST_OCCASIONS) < 2)
    in_time = (sampled + 2) * interval[:, None] < LONGEST_COURSE
    return sampled, np.logical_and.accumulate(goes_on & in_time, axis=1)


def _sampling_times(
    rng: Generator, interval: np.ndarray, first: np.ndarray, protocol: DosingProtocol
) -> tuple[Index, np.ndarray]:
    """For each level, its occasion and the hours since the dose began."""
    infusion = protocol.infusion
    size, earliest_mid = len(interval), infusion + 2.1
    peak = infusion + rng.normal(1, 0.12, size).clip(0.55, 1.5)
    latest_mid = np.minimum(interval, _LATEST_LEVEL) - 1.05
    mid = earliest_mid + (latest_mid - earliest_mid) * np.sqrt(rng.random(size))
    early = np.interp(rng.random(size), np.linspace(0, 1, 5), _TROUGH_QUARTILES)
    trough = interval - early / max(protocol.stretch, 1)  # within an hour, however long the wait
    late = np.where((rng.random(size) < 0.15) | (interval > _LATEST_LEVEL), mid, trough)
    drawn = np.stack([first | (rng.random(size) < _TWO_LEVELS), np.ones(size, bool)], axis=1)
    if protocol.by_troughs:
        # A peak must come before its trough, and on the same occasion.
        late = trough
        drawn[:, 0] &= (peak + 1 < trough) & (interval <= _LATEST_LEVEL) & (protocol.stretch == 1)
    return np.nonzero(drawn)[0], np.stack([peak, late], axis=1)[drawn]


def _creatinine_times(rng: Generator, end: np.ndarray) -> tuple[Index, np.ndarray]:
    """The morning round of the ward, on most days and never two days missed in a row."""
    morning = rng.uniform(4, 28, len(end))
    patient, day = spread(np.ceil((end - morning) / 24).astype(np.int64))
    missed = rng.random(len(day)) < 0.45
    drawn = ~missed | np.roll(missed, 1)
    return patient[drawn], (morning[patient] + 24 * day)[drawn]


def _between_doses(patient: Index, time: np.ndarray, gap: np.ndarray) -> tuple[Index, np.ndarray]:
    dose, position = spread(np.maximum(gap // GRID_HOURS - 1, 0).astype(np.int64))
    return patient[dose], time[dose] + GRID_HOURS * (position + 1)


def _in_order(
    parts: dict[Kind, tuple[Index, np.ndarray]], decimals: int
) -> tuple[Index, np.ndarray, Index]:
    patient, time = map(np.concatenate, zip(*parts.values(), strict=True))
    kind = np.repeat(np.array(list(parts), np.int8), [len(part[0]) for part in parts.values()])
    time = time.round(decimals)
    order = np.argsort(patient * LONGEST_COURSE + time, kind="stable")
    return patient[order], time[order], kind[order]
