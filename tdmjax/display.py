"""How a person reads a drug's numbers, which the tables hold in mg, mg/L and hours."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tdmjax.model.population import PopulationModel
from tdmjax.units import HOURS, DrugUnits


class Unit(NamedTuple):
    """`size` is in mg, mg/L or hours. A control stream that declares no units has no `name`."""

    name: str
    size: float

    @property
    def plural(self) -> str:
        return f"{self.name}s" if self.name in ("day", "week") else self.name

    def heading(self, text: str) -> str:
        """As in "Level (ng/mL)"."""
        return f"{text} ({self.plural})" if self.name else text

    def after(self, text: str) -> str:
        """As in "5 to 15 ng/mL"."""
        return f"{text} {self.name if text == '1' else self.plural}".rstrip()

    def stated(self, value: float) -> str:
        """A value in mg, mg/L or hours, as in "56 days"."""
        return self.after(f"{value / self.size:g}")


HOUR, DAY, WEEK = (Unit(name, HOURS[name]) for name in ("h", "day", "week"))


@dataclass(frozen=True)
class Display(DrugUnits):
    """A model's units, with what else decides how its results read.

    Attributes
    ----------
    margin : the default of `accuracy_absolute`, in the unit of levels.
    long_interval : the usual hours between doses, if they are a week or more.
    """

    margin: float = 2.5
    long_interval: float | None = None

    @classmethod
    def of(cls, model: PopulationModel) -> Self:
        """A model in days or weeks that states no interval is taken to be dosed every 4 weeks."""
        units, usual = model.drug_units, model.monitoring
        if usual.margin is not None:
            margin = float(f"{usual.margin / units.milligrams_per_litre:.12g}")
        else:
            has_units = model.follows_nonmem or "units" in tomllib.loads(model.text)
            margin = 0.0 if has_units else cls.margin
        interval = usual.interval or (4 * WEEK.size if units.hours >= DAY.size else 0)
        long_interval = interval if interval >= WEEK.size else None
        return cls(units.dose, units.level, units.time, margin, long_interval)

    @classmethod
    def recorded_in(cls, manifest: Mapping[str, Any]) -> Self:
        """A result that records none is in mg, mg/L and hours."""
        return cls(**manifest.get("display", {}))

    @property
    def doses(self) -> Unit:
        return Unit(self.dose, self.milligrams)

    @property
    def levels(self) -> Unit:
        return Unit(self.level, self.milligrams_per_litre)

    @property
    def times(self) -> Unit:
        """For times within a course: the model's own, or days where hours would run to hundreds."""
        if self.time and self.long_interval and self.hours < DAY.size:
            return DAY
        names = {hours: name for name, hours in HOURS.items()}
        return Unit(self.time and names[self.hours], self.hours)

    @property
    def spans(self) -> Unit:
        """For lead times and the length of a course."""
        if not self.time or self.times.size > HOUR.size:
            return self.times
        return DAY if self.times == HOUR else HOUR

    @property
    def slopes(self) -> Unit:
        """The lead time for which a change in error is given."""
        return WEEK if self.time and self.long_interval else self.spans

    @property
    def has_daily_doses(self) -> bool:
        """Whether a dose is told by the day, rather than as it is given."""
        return bool(self.time) and not self.long_interval

    def every(self, hours: float) -> str:
        """A dosing interval, as in "every 12 h" or "every 8 weeks"."""
        unit = self.times
        if unit.size > HOUR.size:
            unit = next((x for x in (WEEK, DAY) if hours % x.size == 0), HOUR)
        return f"every {unit.name if hours == unit.size > HOUR.size else unit.stated(hours)}"

    def infusion(self, hours: float) -> str:
        """Its length, which is never told in days."""
        return min(self.times, HOUR, key=lambda unit: unit.size).stated(hours)


USUAL = Display()
"""That of a model file with no [units], and of a table of forecasts."""
