"""Records that are valid but may not be true. They are flagged and used, unless impossible."""

import numpy as np

from tdmjax.cohort.cohort import Cohort, output_values
from tdmjax.cohort.covariates import AGEING_PER_HOUR, flag_left_empty
from tdmjax.cohort.fields import Fields
from tdmjax.cohort.occasions import last_doses
from tdmjax.cohort.records import Draft
from tdmjax.runs import run_starts
from tdmjax.tables.account import Rows
from tdmjax.units import STANDARD_COVARIATES
from tdmjax.vocabulary import DOSE, LEVEL, RESET_AND_DOSE, ROUNDING_HOURS

SHORTEST_INFUSION = 1.5 / 60
_LARGEST_DOSE = 50_000
_SMALLEST_LITRES_PER_KG = 0.01  # a quarter of the plasma
_RISE_BEYOND_ASSAY_ERROR = 1.25
# Creatinine comes from muscle, so even with no kidney function it is bounded by age (years, mg/dL).
_HIGHEST_SCR = (0, 2, 12, 18), (10, 12, 20, 25)
_DOUBTFUL_SCR = 20
# Years, and the kg that few exceed at that age. With no age given, a light patient is a child.
_USUAL_WT = (0, 1, 5, 12), (8, 18, 45, 120)
_HIGHEST_INFANT_WT, _CHILD_WT = 150, 30
_MENDS = {
    "SCR": "If it is in umol/L, divide it by 88.4, or give each row's unit in a column SCR_UNIT.",
    "WT": "If it is in g, divide it by 1000, or give each row's unit in a column WT_UNIT.",
}


def check_against_age(draft: Draft, needed: frozenset[str] | None) -> None:
    """A child's creatinine in umol/L, or a preterm weight in g, is a number possible in adults."""
    if not {"SCR", "WT"} & set(draft.covariates):
        return
    rows, years = draft.rows, _oldest(draft)
    if "WT" in draft.covariates:
        weight = _highest(draft, "WT")
        odd = (weight > np.interp(years, *_USUAL_WT, right=np.inf)) | (years >= 18) & (weight < 25)
        remedy = 'Check the units, and head the column "AGE [month]" or "WT [lb]" if need be.'
        rows.flag(np.flatnonzero(run_starts(rows.course))[odd], "weight unusual for age", remedy)
        _refuse_above(draft, "WT", np.where(years < 5, _HIGHEST_INFANT_WT, np.inf), needed)
        years[np.isnan(years) & (weight < _CHILD_WT)] = 12
    if "SCR" in draft.covariates:
        _refuse_above(draft, "SCR", np.interp(years, *_HIGHEST_SCR, right=np.inf), needed)
        high = np.asarray(draft.covariates["SCR"]) > _DOUBTFUL_SCR
        is_adult = ~(years[rows.course[high]] <= _HIGHEST_SCR[0][-1])
        rows.flag(np.flatnonzero(high)[is_adult], "creatinine above 20 mg/dL", _MENDS["SCR"])


def _refuse_above(
    draft: Draft, name: str, limits: np.ndarray, needed: frozenset[str] | None
) -> None:
    """`limits` has one for each course."""
    values, rows = np.asarray(draft.covariates[name]), draft.rows
    if not (_highest(draft, name) > limits).any():
        return
    impossible = values > limits[rows.course]
    if needed is None or name in needed:
        fault = f"{{}} {STANDARD_COVARIATES[name].default} is not possible at this patient's age"
        rows.refuse(impossible, name, fault, _MENDS[name], values)
    else:
        flag_left_empty(rows, impossible, name)
        draft.covariates[name] = np.where(impossible, np.nan, values)


def _highest(draft: Draft, name: str) -> np.ndarray:
    starts = np.flatnonzero(run_starts(draft.rows.course))
    return np.fmax.reduceat(np.asarray(draft.covariates[name]), starts)


def _oldest(draft: Draft) -> np.ndarray:
    """For each course, the most years that the patient can be at its end; NaN if unknown."""
    ages = np.full(len(draft.rows.ids), np.nan)
    for name in AGEING_PER_HOUR.keys() & draft.covariates.keys():
        ages = np.fmax(ages, _highest(draft, name) / AGEING_PER_HOUR[name])
    last = np.roll(run_starts(draft.rows.course), -1)
    return (ages + draft.fields["clock"][last]) * AGEING_PER_HOUR["AGE"]


def flag_warnings(cohort: Cohort, rows: Rows, column: str | None) -> None:
    """Flag what a pharmacometrician would want to look up. `column` tells outputs apart."""
    events = {name: cohort.events[name].to_numpy() for name in cohort.events}
    levels = np.flatnonzero(events["evid"] == LEVEL)
    dose = last_doses(cohort)
    remedy = "It is neither fitted nor forecast. If drug was found, add the doses that are missing."
    rows.flag(levels[dose < 0], "level before any dose", remedy)
    levels, dose = levels[dose >= 0], dose[dose >= 0]
    _flag_doses(rows, events)
    # Only the first of several outputs is taken for the drug that was given.
    kind = output_values(cohort, column or "DVID")
    of_drug = kind[levels] == kind[levels].min(initial=np.inf)
    _flag_levels(rows, events, levels[of_drug], dose[of_drug])
    _flag_scale(rows, events, cohort, levels[of_drug], dose[of_drug])
    _flag_duplicates(rows, events, kind)


def _flag_doses(rows: Rows, events: Fields) -> None:
    amt, rate, dur, clock = (events[name] for name in ("amt", "rate", "dur", "clock"))
    brief = ((rate * SHORTEST_INFUSION > amt) & (amt > 0)) | ((dur > 0) & (dur < SHORTEST_INFUSION))
    remedy = "Give its real length; for hospital tables, infusion_hours in the mapping replaces it."
    rows.flag(brief, "infusion of about a minute or less", remedy)
    remedy = 'If the durations are in minutes, head the column "DUR [min]".'
    rows.flag(dur >= 30, "infusion of 30 hours or more", remedy)
    rows.flag(amt > _LARGEST_DOSE, "dose above 50 g", "Check the amount and its unit.")
    if events["addl"].any():
        doses = np.flatnonzero((events["evid"] == DOSE) | (events["evid"] == RESET_AND_DOSE))
        earlier, later = doses[:-1], doses[1:]
        last_implied = clock[earlier] + events["addl"][earlier] * events["ii"][earlier]
        overlap = (events["addl"][earlier] > 0) & (last_implied >= clock[later] - ROUNDING_HOURS)
        overlap &= (rows.course[earlier] == rows.course[later]) & (events["evid"][later] == DOSE)
        remedy = "Both are given. Lower ADDL if the later dose replaced the regimen."
        rows.flag(
            earlier[overlap & (events["ss"][later] == 0)], "ADDL runs past a later dose", remedy
        )


def _flag_levels(rows: Rows, events: Fields, levels: np.ndarray, dose: np.ndarray) -> None:
    """`dose` is the last dose record before each level."""
    dv, measured = events["dv"][levels], events["cens"][levels] == 0
    amt, rate, addl, ii = (events[name][dose] for name in ("amt", "rate", "addl", "ii"))
    length = np.divide(amt, rate, out=events["dur"][dose], where=rate > 0)
    since = events["clock"][levels] - events["clock"][dose]
    implied = np.minimum(addl, np.floor(np.divide(since, ii, out=np.zeros(len(ii)), where=ii > 0)))
    since -= implied * ii
    infusing = since < length - ROUNDING_HOURS
    rows.count(infusing & (since > 0), "level drawn during an infusion")
    remedy = "If it was below the limit of quantification, write the limit, as in <5."
    rows.flag(levels[dv == 0], "level of 0", remedy)
    undosed = (dose[1:] == dose[:-1]) & (implied[1:] == implied[:-1]) & ~infusing[:-1]
    rises = undosed & (dv[1:] > _RISE_BEYOND_ASSAY_ERROR * dv[:-1]) & (since[1:] > since[:-1])
    remedy = "Unless drug was still being absorbed, look for a missing dose or a wrong time."
    rows.flag(levels[1:][rises & measured[1:]], "level rises with no dose since the last", remedy)


def _flag_scale(
    rows: Rows, events: Fields, cohort: Cohort, levels: np.ndarray, dose: np.ndarray
) -> None:
    """Doses in g, or levels in ng/mL, imply an impossible volume. With no weight, 1 kg is taken."""
    kilograms = np.ones(len(rows.ids))
    if "WT" in cohort.covariates:
        starts = np.flatnonzero(run_starts(rows.course))
        kilograms = np.nan_to_num(
            np.fmin.reduceat(cohort.covariates["WT"].to_numpy(), starts), nan=1
        )
    held = events["dv"][levels] * kilograms[rows.course[levels]] * _SMALLEST_LITRES_PER_KG
    high = (held > events["amt"][dose]) & (events["amt"][dose] > 0)
    rows.flag(levels[high], "level too high for the dose", "Check the units of AMT and DV.")


def _flag_duplicates(rows: Rows, events: Fields, output: np.ndarray) -> None:
    clock, course = events["clock"], rows.course
    ties = np.flatnonzero((clock[1:] == clock[:-1]) & (course[1:] == course[:-1]))
    tied = np.zeros(len(clock), bool)
    tied[ties] = tied[ties + 1] = True
    tied_rows = np.flatnonzero(tied)
    for kind, word in ((DOSE, "dose"), (LEVEL, "level")):
        same = tied_rows[events["evid"][tied_rows] == kind]
        keys = course, clock, events["time"], events["cmt"], output
        again = np.all([np.diff(x[same]) == 0 for x in keys], axis=0)
        remedy = "Both are used. Remove one if it is a duplicate or was corrected."
        rows.flag(same[1:][again], f"second {word} at the same time, perhaps a duplicate", remedy)
