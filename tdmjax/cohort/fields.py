"""The dose and level columns of a table: hours, mg, mg/L, and where each dose enters."""

from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdmjax.cohort.covariates import YES_OR_NO
from tdmjax.tables.cells import Labels, written_numbers
from tdmjax.tables.dates import interval_hours, read_hours
from tdmjax.tables.headings import INTERVALS, plain_name
from tdmjax.tables.sheet import Sheet, label_counts, refuse_unit_clash
from tdmjax.units import HOURS, MILLIGRAMS, MILLIGRAMS_PER_HOUR, MILLIGRAMS_PER_LITRE
from tdmjax.vocabulary import EXTRAVASCULAR, INTRAVENOUS

# Columns by NONMEM's names, float64 with NaN where empty. A column that is absent has no entry.
Fields = dict[str, np.ndarray]

BELOW_LIMIT = [
    *["blq", "bql", "bloq", "<lloq", "<loq", "< lloq", "< loq", "<lod", "lloq"],
    *["nd", "not detected", "undetectable", "undetected"],
]
_CENSORING = {"none": 0.0, "bloq": 1.0, "aloq": -1.0}
_DOSE_UNITS = {"AMT": MILLIGRAMS, "RATE": MILLIGRAMS_PER_HOUR, "DUR": HOURS, "II": HOURS}
_BELOW = r"^(<=?|\x{2264})"
_ABOVE = r"^(>=?|\x{2265})"
_NAMES = {
    INTRAVENOUS: (
        r"(i\.? ?v\.?|intravenous(ly)?)([ ,_-]*(p|pb|push|drip|bolus|inf|infusion|piggy.?back"
        r"|intermittent|continuous|slow|injection))*"
        r"|infusion|central|centr?|center|plasma|cp"
    ),
    EXTRAVASCULAR: (
        r"p\.?o\.?|oral(ly)?|by mouth|per os|(po/)?(ng|og|nj)t?|nasogastric|enteral|peg"
        r"|s\.?c\.?|sq|subq|subcut|subcutaneous(ly)?|i\.?m\.?|intramuscular(ly)?"
        r"|sl|sublingual|pr|rectal|ev|extravascular|depot|gut"
    ),
}
_MAPPED = {"central": INTRAVENOUS, "depot": EXTRAVASCULAR}
_PLACE_ROUTES = "Give each route one in the mapping: [routes]"
# rxode2 writes these where no compartment was named.
_NO_COMPARTMENT = ["", "(default)", "(obs)"]


def dose_fields(sheet: Sheet) -> Fields:
    """As in NONMEM, lengths of time and rates are in the units of TIME and AMT, unless stated."""
    hours, milligrams = sheet.common_factor("TIME", HOURS), sheet.common_factor("AMT", MILLIGRAMS)
    for column, factors in _DOSE_UNITS.items():
        refuse_unit_clash(sheet, column, factors)
    fields = {name: sheet.numbers(name) for name in ("ADDL", "SS") if name in sheet}
    fields |= {name: read_hours(sheet, name, hours) for name in ("DUR", "II") if name in sheet}
    if "AMT" in sheet:
        fields["AMT"] = sheet.converted("AMT", sheet.numbers("AMT"), MILLIGRAMS)
    if "RATE" in sheet:
        rate = sheet.numbers("RATE")
        per_hour = sheet.converted("RATE", rate, MILLIGRAMS_PER_HOUR, milligrams / hours)
        fields["RATE"] = rate if per_hour is rate else np.where(rate < 0, rate, per_hour)
    if "II" not in sheet and (name := next((x for x in INTERVALS if x in sheet), None)):
        fields["II"] = _intervals(sheet, name, hours)
    nothing = np.zeros(len(sheet))
    amt, rate, dur = (fields.get(name, nothing) for name in ("AMT", "RATE", "DUR"))
    if "CMT" in sheet or sheet.layout.routes:
        is_dose = (amt > 0) | (rate > 0) & ((fields.get("SS", nothing) > 0) | ("END" in sheet))
        fields["CMT"] = dose_compartments(sheet, is_dose, (rate > 0) | (dur > 0))
    if sheet.layout.mapping.interval_means_steady_state and "II" in fields:
        fields["SS"] = np.fmax(fields.get("SS", 0), (fields["II"] > 0) & (amt > 0))
    return fields


def _intervals(sheet: Sheet, name: str, default_unit: float) -> np.ndarray:
    """The hours between doses, from a column that may hold 12, `q12h` or `BID`."""
    if pa.types.is_duration(sheet.table[name].type):
        return np.fmax(read_hours(sheet, name, default_unit), 0)
    labels, mapping = sheet.labels(name), sheet.layout.mapping
    numbers = labels.spread(written_numbers(labels.texts, sheet.decimal))
    hours = labels.spread(interval_hours(labels.texts, sheet.decimal))
    if "FREQ" not in name:
        hours = np.fmax(hours, sheet.converted(name, numbers, HOURS, default_unit))
    unread = np.isnan(hours) & ~labels.among(["", "0"])
    if mapping.interval_means_steady_state:
        sheet.rows.refuse(unread, name, "{} is not an interval", "Write it as q12h.", labels)
    elif not states_repeats(sheet):
        # Where an ID lists several doses, words that cannot be read are only a label.
        is_dose, course = sheet.filled("AMT"), sheet.rows.course
        unread &= is_dose & (np.bincount(course, is_dose)[course] == 1) & np.isnan(numbers)
        unread &= ~labels.matching("prn|needed|contin|load|once$|one time")
        remedy = (
            "Write it as q12h or, if every dose has its row, set interval_means_steady_state = "
            "false in the mapping."
        )
        sheet.rows.refuse(unread, name, "{} is not an interval", remedy, labels)
    if "FREQ" in name and "ADDL" not in sheet and "SS" not in sheet:
        # A bare frequency is hours or doses a day. Here it only shows whether doses are missing.
        hours = np.fmax(hours, 24 / np.where(np.isin(numbers, (1, 2, 3, 4)), numbers, np.nan))
    return np.fmax(hours, 0)


def states_repeats(sheet: Sheet) -> bool:
    """Whether the mapping, an action, ADDL or SS says which doses an interval stands for."""
    if "ACTION" in sheet or "interval_means_steady_state" in sheet.layout.mapping.model_fields_set:
        return True
    names = [name for name in ("ADDL", "SS") if name in sheet]

    def is_written() -> bool:
        parts = chain([sheet], sheet.throughout(names))
        return any(not part.texts(name).among([""]).all() for part in parts for name in names)

    return bool(names) and sheet.decide("repeats are stated", is_written)


def level_fields(sheet: Sheet) -> Fields:
    """DV holds the limit of a censored level, however the table marks it."""
    fields = {name: sheet.numbers(name) for name in ("MDV", "OCC") if name in sheet}
    units = _level_units(sheet)
    refuse_unit_clash(sheet, "DV", units)
    values, signs = _results(sheet)
    fields["DV"] = sheet.converted("DV", values, units, _unstated_unit(sheet, values))
    if signs is not None or "CENS" in sheet or "BLQ" in sheet:
        fields |= _censored(sheet, fields, signs)
    if "DVID" in sheet and sheet.account.outputs is None:
        has_result = (values > 0) | (fields["DV"] > 0)
        refuse_mixtures(sheet, "DVID", has_result & (fields.get("MDV", 0) != 1))
    return fields


def _unstated_unit(sheet: Sheet, values: np.ndarray) -> float:
    """Levels that state no unit are in the model's, unless their size is that of mg/L."""
    account, factor = sheet.account, sheet.account.drug_units.milligrams_per_litre
    if factor == 1 or account.takes_own_units or sheet.states_unit("DV"):
        return 1.0

    def is_own() -> bool | None:
        if account.usual_level is None or not (values > 0).any():
            return True if account.usual_level is None else None
        apart = np.log(np.median(values[values > 0]) / account.usual_level)
        return bool(abs(apart + np.log(factor)) < abs(apart))

    if (own := sheet.decide("levels are in the model's unit", is_own)) is not None:
        account.note(
            f"DV states no unit, and is read in {account.drug_units.level if own else 'mg/L'}."
        )
    return factor if own else 1.0


def output_numbers(sheet: Sheet) -> dict[str, np.ndarray]:
    """DVID as a covariate, where a model has several outputs. It may hold their names."""
    if "DVID" not in sheet or sheet.account.outputs is None:
        return {}
    return {"DVID": sheet.numbers("DVID", {x: i for i, x in enumerate(sheet.account.outputs, 1)})}


def _level_units(sheet: Sheet) -> dict[str, float]:
    grams = sheet.layout.mapping.molar_mass
    molar = {"mmol/L": grams, "umol/L": grams / 1e3, "nmol/L": grams / 1e6} if grams else {}
    return MILLIGRAMS_PER_LITRE | molar


def _results(sheet: Sheet) -> tuple[np.ndarray, np.ndarray | None]:
    """The numbers, and 1 for `<5` or `BLQ` and -1 for `>100`, if any result is written so."""
    if (values := sheet.plain_numbers("DV")) is not None:
        return values, None
    results = sheet.labels("DV")
    signs = (results.matching(_BELOW) | results.among(BELOW_LIMIT)) * 1.0 - results.matching(_ABOVE)
    bare = pc.replace_substring_regex(results.texts, rf"({_BELOW}|{_ABOVE})\s*([\d.,])", r"\4")
    return sheet.numbers_in("DV", results.renamed(bare), dict.fromkeys(BELOW_LIMIT, np.nan)), signs


def _censored(sheet: Sheet, fields: Fields, signs: np.ndarray | None) -> Fields:
    nothing = np.zeros(len(sheet))
    signs = nothing if signs is None else signs
    flags = np.nan_to_num(sheet.numbers("CENS", _CENSORING)) if "CENS" in sheet else nothing
    blq = sheet.numbers("BLQ", YES_OR_NO) if "BLQ" in sheet else nothing
    wrong = (blq > 0) & (blq != 1) | (blq < 0)
    sheet.rows.refuse(wrong, "BLQ", "{} is neither 0 nor 1", "Write 1 below the limit.", blq)
    remedy = "1 is below the limit and -1 above."
    sheet.rows.refuse(flags * signs < 0, "CENS", "it contradicts the sign in DV", remedy)
    cens = np.where(signs != 0, signs, np.where(blq == 1, 1, flags))
    dv = fields["DV"]
    # Under BLQ, DV may be 0, half the limit or the limit, so it is never taken for the limit.
    stated = np.where((signs != 0) | (flags != 0), dv, np.nan)
    lloq = _lower_limits(sheet)
    from_lloq = (cens == 1) & (lloq > 0) & ~((signs != 0) & (dv > 0))
    dv = np.where(from_lloq, lloq, np.where(cens != 0, stated, dv))
    # NONMEM users mark a BLQ row as missing only to keep it from an ordinary likelihood.
    mdv = {"MDV": np.where(blq == 1, 0, fields["MDV"])} if "MDV" in fields else {}
    remedy = "Give the limit: as <5 in DV, in an LLOQ column, or as lloq in the mapping."
    unlimited = (np.abs(cens) == 1) & ~(dv > 0) & (mdv.get("MDV", 0) != 1)
    sheet.rows.refuse(unlimited, "DV", "the level is censored but has no limit", remedy)
    if "LIMIT" in sheet:
        bounded = (cens != 0) & (sheet.numbers("LIMIT") > 0)
        sheet.rows.refuse(
            bounded, "LIMIT", "censoring to an interval is not supported", "Leave LIMIT empty or 0."
        )
    return {"DV": dv, "CENS": cens, **mdv}


def _lower_limits(sheet: Sheet) -> np.ndarray:
    declared = np.full(len(sheet), sheet.layout.mapping.lloq or np.nan)
    if "LLOQ" not in sheet:
        return declared
    units = _level_units(sheet)
    if sheet.layout.unit("LLOQ"):
        limits = sheet.numbers("LLOQ") * sheet.factor("LLOQ", units)
    else:
        limits = sheet.converted(
            "DV", sheet.numbers("LLOQ"), units, _unstated_unit(sheet, np.zeros(0))
        )
    return np.where(limits > 0, limits, declared)


def refuse_mixtures(sheet: Sheet, name: str, which: np.ndarray) -> None:
    """These rows must all be of one drug or analyte, unless the mapping has chosen among them."""
    kinds = sheet.labels(name)
    which = which & ~kinds.among([""])
    if which.any() and name not in map(sheet.layout.ours, sheet.rules.keep):
        rows = sheet.account.in_whole_table(f"kinds of {name}", lambda: label_counts(kinds, which))
        usual = max(sorted(rows), key=rows.__getitem__)
        sheet.rows.refuse(
            which & ~kinds.among([usual]),
            plain_name(sheet.layout.heading(name)),
            "{} is another drug or analyte than most rows have",
            "Choose the rows of one drug with `keep` or `drop` in the mapping.",
            kinds,
        )


def skip_routes(sheet: Sheet, is_dose: np.ndarray) -> None:
    """Leave out the doses by a route that the mapping says does not reach the blood."""
    skipped = [route for route, cmt in sheet.layout.mapping.routes.items() if cmt == "skip"]
    marked = [sheet.labels(name).among(skipped) for name in sheet.layout.routes]
    if not (unwanted := np.any(marked, axis=0) & is_dose).any():
        return
    is_fitted = sheet.labels("MDV").among(["0"]) if "MDV" in sheet else False
    is_level = sheet.filled("DV") & (is_fitted | ~(sheet.filled("EVID") | sheet.filled("MDV")))
    sheet.rows.count(unwanted & is_level, "dose by another route left out, its row's level kept")
    sheet.empty(unwanted & is_level, ["AMT", "RATE", "DUR", "ADDL", "II", "SS", "CMT", "EVID"])
    sheet.leave_out(unwanted & ~is_level, "dose by another route")


def read_compartments(sheet: Sheet) -> np.ndarray:
    """CMT as a number or the code of a route; 0 where it is empty."""
    if "CMT" not in sheet:
        return np.zeros(len(sheet))
    named: np.ndarray | float = np.nan
    if (numbers := sheet.plain_numbers("CMT")) is None:
        labels = sheet.labels("CMT")
        numbers, named = _numbers(sheet, labels), _named(labels)
        unknown = np.isnan(numbers) & np.isnan(named) & ~labels.among(_NO_COMPARTMENT)
        remedy = 'Say which it is in the mapping: [values] CMT = { A1 = "depot", A2 = "central" }.'
        sheet.rows.refuse(unknown, "CMT", "{} is neither depot nor central", remedy, labels)
    remedy = "Give the number of a compartment."
    sheet.rows.refuse(numbers < 0, "CMT", "{} is not supported", remedy, numbers)
    return np.where(np.isnan(named), np.fmax(numbers, 0), named)


def dose_compartments(sheet: Sheet, is_dose: np.ndarray, is_infusion: np.ndarray) -> np.ndarray:
    """A route outranks CMT, whose numbers were written for one model."""
    cmt = read_compartments(sheet)
    if not (names := sheet.layout.routes):
        return cmt
    labels = sheet.labels(names[0])
    route, unstated = _meanings(sheet, labels), is_dose & (cmt == 0)
    for name in names[1:]:
        # Beside an empty ADM, CMT is the compartment that a mapping gave the route.
        is_open = np.isnan(route) & ((cmt == 0) | ~labels.among([""]))
        route = np.where(is_open, _meanings(sheet, sheet.labels(name)), route)
    clash = (route == EXTRAVASCULAR) & ((cmt > 1) | (cmt == INTRAVENOUS))
    clash |= (route == INTRAVENOUS) & (cmt == EXTRAVASCULAR)
    remedy = "Correct one of them, or give the route its CMT in the mapping: [routes] PO = 2."
    sheet.rows.refuse(clash & is_dose, names[0], "the route {} contradicts CMT", remedy, labels)
    for name in names:
        labels = sheet.labels(name)
        unplaced = is_dose & np.isnan(route) & (cmt == 0) & ~labels.among(["", "1"])
        sheet.rows.refuse(
            unplaced & (unstated | np.isnan(_numbers(sheet, labels))),
            name,
            "the route {} has no compartment",
            f'{_PLACE_ROUTES} 2 = "central", 3 = "depot", IP = "skip".',
            labels,
        )
        unstated &= labels.among([""])
    sheet.rows.count(unstated & is_infusion, "infusion with no route, taken as intravenous")
    sheet.rows.count(unstated & ~is_infusion, "dose with no route, given into the first CMT")
    route[unstated & is_infusion] = INTRAVENOUS
    return np.where(is_dose & ~np.isnan(route), route, cmt)


def refuse_infusions(sheet: Sheet, has_no_length: np.ndarray, remedy: str) -> None:
    """A dose whose route calls it an infusion must not become a bolus."""
    for name in sheet.layout.routes if has_no_length.any() else ():
        routes = sheet.labels(name)
        infused = routes.matching("pb$|drip|inf|piggy|intermittent|continuous") & has_no_length
        sheet.rows.refuse(infused, "DUR", "the {} dose has no duration", remedy, routes)


def pushed(sheet: Sheet) -> np.ndarray:
    """Which rows have a route that names a bolus."""
    marked = [sheet.labels(x).matching("push|bolus|^iv ?p$") for x in sheet.layout.routes]
    return np.any([np.zeros(len(sheet), bool), *marked], axis=0)


def routes_by_id(sheet: Sheet, name: str) -> np.ndarray | None:
    """The routes in a table of patients; None if the column names none, as of admission."""
    labels = sheet.labels(name)
    if np.isnan(routes := _meanings(sheet, labels)).all():
        return None
    fault, remedy = "the route {} has no compartment", f'{_PLACE_ROUTES} IP = "depot".'
    sheet.rows.refuse(np.isnan(routes) & ~labels.among([""]), name, fault, remedy, labels)
    return routes


def _meanings(sheet: Sheet, routes: Labels) -> np.ndarray:
    """What the mapping or else the word says of each route; NaN if neither says."""
    mapped = sheet.layout.mapping.routes
    codes = {
        x: _MAPPED[to] if isinstance(to, str) else to for x, to in mapped.items() if to != "skip"
    }
    declared = routes.looked_up(codes)
    return np.where(np.isnan(declared), _named(routes), declared)


def _named(labels: Labels) -> np.ndarray:
    matched = [labels.matching(f"^({pattern})$") for pattern in _NAMES.values()]
    return np.select(matched, list(_NAMES), np.nan)


def _numbers(sheet: Sheet, labels: Labels) -> np.ndarray:
    return labels.spread(written_numbers(labels.texts, sheet.decimal))
