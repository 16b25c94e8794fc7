"""Who was scored and how they were dosed: the paper's Table 1, and the data of its Figure 2."""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from tdmjax.display import WEEK, Display, Unit
from tdmjax.engine.cases import Cases
from tdmjax.engine.covariates import covariate_in_force
from tdmjax.engine.timing import BAG_CHANGE
from tdmjax.pk.events import infusion_hours
from tdmjax.tables.headings import RENAL_FUNCTION
from tdmjax.vocabulary import AS_WRITTEN, SCHEMES

LAST_OCCASION = 8
"""Later occasions are pooled with this one."""
_PERCENTILES = {"p5": 5, "q1": 25, "median": 50, "q3": 75, "p95": 95}

_LABELS = {
    "AGE": "Age (years)",
    "FEMALE": "Female",
    "GA": "Gestational age (weeks)",
    "PMA": "Postmenstrual age (weeks)",
    "WT": "Weight (kg)",
    "HT": "Height (cm)",
    "SCR": "Serum creatinine (mg/dL)",
    "HD": "Haemodialysis",
} | {name: name for name in RENAL_FUNCTION}
_AGE_BANDS = (0, 1, 2, 12, 18, 65, np.inf)
_USUAL_INTERVALS = (4, 6, 8, 12, 18, 24, 36, 48, 72, 168, 336, 504, 672)
_LONG_INTERVALS = tuple(weeks * WEEK.size for weeks in (6, 8, 10, 12))
# Charted times stray from the schedule, so an interval counts as the nearest within this share.
_STRAYING = 0.25
_COLUMNS = ["section", "characteristic", "category", "n", "count", "percent", "median", "q1", "q3"]

_Row = dict[str, Any]
# An infusion of this many hours is continuous: its rate gives the daily dose.
_CONTINUOUS = 12


def characteristics(cases: Cases, needed: Collection[str], display: Display) -> pd.DataFrame:
    """Medians with quartiles, and counts with percentages, among the `n` that have a value.

    Of other columns than the standard ones, only 0/1 flags and those `needed` by a model are
    summarised: the rest may be record numbers or dates. Each label gives its unit, the drug's own.
    """
    levels = dosed_levels(cases)
    sections = {
        "Patients, at the first dose": _patients(_baseline(cases), needed),
        "Treatment": _treatment(cases, levels, display),
        "Levels": _sampling(levels, display),
    }
    rows = [{"section": name} | row for name, rows in sections.items() for row in rows if row["n"]]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"category": "str", "count": "Int64"})


def by_occasion(cases: Cases, display: Display) -> pd.DataFrame:
    """Percentiles of the dose, and of peak, mid and trough levels, on each occasion."""
    levels = dosed_levels(cases)
    doses, unit = _doses_by_occasion(levels, display)
    doses = doses.assign(unit=unit)
    unit = display.level and "mg/L"
    levels = levels.assign(quantity=levels["scheme"], unit=unit, value=levels["level"])
    both = pd.concat([doses, levels]).dropna(subset="value")
    both["occasion"] = both["occasion"].clip(upper=LAST_OCCASION)
    keys = ["quantity", "unit", "occasion"]
    rows = [
        (*key, len(values), *np.percentile(values, list(_PERCENTILES.values())))
        for key, values in both.groupby(keys)["value"]
    ]
    return pd.DataFrame(rows, columns=[*keys, "n", *_PERCENTILES])


def _baseline(cases: Cases) -> pd.DataFrame:
    """Each course's last value up to its first dose or, without one, its first after."""
    course = cases.records.course
    table = cases.cohort.covariates.select_dtypes(["number", "boolean"]).astype(float)
    before = cases.records.clock <= _dose_times(cases).min().reindex(course).to_numpy()
    first = table.groupby(course).first()
    return table[before].groupby(course[before]).last().reindex(first.index).fillna(first)


def _dose_times(cases: Cases) -> Any:
    events = cases.events
    course = cases.records.course[events.record[events.is_dose]]
    return pd.Series(events.clock[events.is_dose]).groupby(course)


def _patients(baseline: pd.DataFrame, needed: Collection[str]) -> Iterator[_Row]:
    infants = "AGE" not in baseline or baseline["AGE"].median() < 1
    for name in dict.fromkeys([*_LABELS, *baseline]):
        if (
            name not in baseline
            or name.endswith((AS_WRITTEN, "DVID"))
            or (name in ("PMA", "PNA") and not infants)
        ):
            continue
        # A control stream does not say in what unit it reads a column.
        values, as_written = baseline[name].dropna(), name + AS_WRITTEN in needed
        label = name if as_written else _LABELS.get(name, name)
        if name not in ("AGE", "SCR") and values.isin([0, 1]).all():
            yield _share(label, values == 1)
        elif name in _LABELS or name in needed or as_written:
            yield _spread(label, values)
        if name == "AGE" and not as_written:
            yield from _shares("Age group (years)", _age_groups(values))


def _age_groups(age: pd.Series) -> dict[str, pd.Series]:
    names = {0.0: "<1", _AGE_BANDS[-2]: f"{_AGE_BANDS[-2]} or more"}
    return {
        names.get(low, f"{low} to <{high}"): age.between(low, high, "left")
        for low, high in pairwise(_AGE_BANDS)
    }


def _treatment(cases: Cases, levels: pd.DataFrame, display: Display) -> Iterator[_Row]:
    first, unit = _doses_by_occasion(levels, display)
    first, doses = first[first["occasion"] == 1], _dose_times(cases)
    yield _measured("Dose at the first occasion", first["value"], dose_unit(unit, display))
    schedules = _schedules(first["interval"].dropna(), display)
    yield from _shares("Interval at the first occasion", schedules)
    yield _measured("First to last recorded dose", doses.max() - doses.min(), display.spans)


def _schedules(intervals: pd.Series, display: Display) -> dict[str, Any]:
    known = (*_USUAL_INTERVALS, *(_LONG_INTERVALS if display.long_interval else ()))
    straying = np.abs(intervals.to_numpy()[:, None] / known - 1)
    nearest = np.where(straying.min(axis=1) <= _STRAYING, straying.argmin(axis=1), -1)
    usual = {display.every(hours): nearest == i for i, hours in enumerate(known)}
    return usual | {"continuous": intervals == 0, "other": (nearest < 0) & (intervals > 0)}


def _sampling(levels: pd.DataFrame, display: Display) -> Iterator[_Row]:
    courses, first = levels.groupby("course")["occasion"], levels["occasion"] == 1
    yield _spread("Levels in a course", courses.size())
    yield _spread("Occasions in a course", courses.max())
    yield from _shares("Levels by occasion", {"first": first, "later": ~first})
    schemes = {str(scheme): levels["scheme"] == scheme for scheme in SCHEMES[1:]}
    yield from _shares("Levels by timing", schemes)
    if levels["censored"].any():
        yield _share("Levels beyond a quantification limit", levels["censored"])
    for scheme, drawn in schemes.items():
        since = levels["since"][drawn]
        yield _measured("Time from the start of the dose", since, display.times, scheme)


def _measured(name: str, values: pd.Series, unit: Unit, category: str | None = None) -> _Row:
    return _spread(unit.heading(name), values / unit.size, category)


def _spread(name: str, values: pd.Series, category: str | None = None) -> _Row:
    q1, median, q3 = values.quantile([0.25, 0.5, 0.75])
    spread = {"n": values.count(), "median": median, "q1": q1, "q3": q3}
    return {"characteristic": name, "category": category} | spread


def _share(name: str, holds: Any, category: str | None = None) -> _Row:
    n, count = len(holds), int(holds.sum())
    share = {"n": n, "count": count, "percent": 100 * count / max(n, 1)}
    return {"characteristic": name, "category": category} | share


def _shares(name: str, categories: Mapping[str, Any]) -> list[_Row]:
    return [_share(name, holds, category) for category, holds in categories.items() if holds.any()]


def dosed_levels(cases: Cases) -> pd.DataFrame:
    """A row for each level that a study can use.

    `occasion` counts from 1 within the course. `since` is hours from the start of the dose before
    the level, and `interval` hours between that dose and its neighbour, or 0 if it is continuous.
    `dose` is in mg, `daily_dose` is that over the interval, and `WT` the latest weight in kg.
    """
    levels, records = cases.levels, cases.records
    source, clock = cases.events.source[levels.dose], cases.events.clock
    to_next = np.where(levels.next_dose >= 0, clock[levels.next_dose] - clock[levels.dose], np.nan)
    interval = np.where(np.isinf(levels.interval), to_next, levels.interval)
    interval[interval <= 0] = np.nan
    hours, amount = infusion_hours(records)[source], records.amt[source]
    constant = (_unbroken_hours(cases)[levels.dose] >= _CONTINUOUS) & (hours > 0)
    constant |= (records.ss[source] > 0) & (records.ii[source] == 0)
    rate = np.divide(amount, hours, out=records.rate[source], where=hours > 0)
    columns = {
        "course": levels.course,
        "occasion": levels.occasion_index + 1,
        "scheme": np.array(SCHEMES)[levels.scheme],
        "level": levels.value,
        "censored": levels.cens != 0,
        "since": clock[levels.event] - clock[levels.dose],
        "interval": np.where(constant, 0, interval),
        "dose": amount,
        "daily_dose": 24 * np.where(constant, rate, amount / interval),
        "WT": covariate_in_force(cases, "WT")[levels.event],
    }
    return pd.DataFrame(columns)[levels.dosed & cases.is_of_output]


def _unbroken_hours(cases: Cases) -> np.ndarray:
    """For each event, how long its infusion runs in all, since each change of rate is a new row."""
    events = cases.events
    hours = np.where(events.is_dose, infusion_hours(cases.records)[events.source], 0)
    ends = pd.Series(events.clock + BAG_CHANGE * hours).groupby(events.episode).cummax()
    run = np.cumsum(~(events.clock <= ends.groupby(events.episode).shift()).to_numpy())
    return np.bincount(run, hours)[run]


def _doses_by_occasion(levels: pd.DataFrame, display: Display) -> tuple[pd.DataFrame, str]:
    """Each occasion's first level with the `value` of its dose, and its unit: per kg if known."""
    first = levels.drop_duplicates(["course", "occasion"])
    quantity, per = ("daily_dose", "/day") if display.has_daily_doses else ("dose", "")
    first = first.assign(quantity=quantity, value=first[quantity])
    if not display.dose or first["WT"].isna().all():
        return first, display.dose and f"mg{per}"
    return first.assign(value=first["value"] / first["WT"]), f"mg/kg{per}"


def dose_unit(tabulated: str, display: Display) -> Unit:
    """The unit in which to show doses that are tabulated in one such as mg/kg/day."""
    return display.doses._replace(name=tabulated.replace("mg", display.dose))
