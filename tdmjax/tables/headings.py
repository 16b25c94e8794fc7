"""The columns that each kind of table has, what other programs call them, and their units."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tdmjax.tables.cells import MISSING, normal_form
from tdmjax.units import (
    HOURS,
    MILLIGRAMS,
    MILLIGRAMS_PER_HOUR,
    MILLIGRAMS_PER_LITRE,
    STANDARD_COVARIATES,
    is_unit,
    unit_factor,
)

DATE_ORDERS = {"DATE": None, "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
KNOWN_COVARIATES = (*STANDARD_COVARIATES, "SEX", "FEMALE", "HD")
# A description of the cohort has these too, though their units are not fixed.
RENAL_FUNCTION = ("CRCL", "EGFR")
# Identifiers that stay with a person from one admission to the next.
PERSON_IDS = ("MRN", "PATIENT", "PATIENT_ID", "PATIENTID", "SUBJECT_ID")
# Without II, the first of these gives the dosing interval.
INTERVALS = (
    *("INTERVAL", "DOSE_INTERVAL", "DOSING_INTERVAL", "INTERDOSE_INTERVAL", "TAU"),
    *("FREQUENCY", "FREQ", "DOSE_FREQUENCY", "DOSING_FREQUENCY"),
)
# The first of these gives the route of a dose that ADM does not place.
ROUTES = (
    *("ROUTE", "ADMIN_ROUTE", "ADMINISTRATION_ROUTE", "ROUTE_OF_ADMINISTRATION", "ROUTE_NAME"),
    *("MED_ROUTE", "MEDICATION_ROUTE", "MAR_ROUTE", "DOSE_ROUTE", "DRUG_ROUTE", "EXROUTE"),
)
_UNITS = {name: quantity.factors for name, quantity in STANDARD_COVARIATES.items()} | {
    **dict.fromkeys(["TIME", "DUR", "II"], HOURS),
    "AMT": MILLIGRAMS,
    "RATE": MILLIGRAMS_PER_HOUR,
    "DV": MILLIGRAMS_PER_LITRE,
}
UNIT_ENDINGS = ("UNIT", "UNITS", "UOM")
# For each quantity, the name of the column that may give its unit row by row.
UNIT_COLUMNS = {name: f"{name}_UNIT" for name in _UNITS}
_FACTORS = {name: quantity.factors for name, quantity in STANDARD_COVARIATES.items()} | {
    **dict.fromkeys(["TIME", "DUR", "II", "LEAD_TIME"], HOURS),
    "AMT": MILLIGRAMS,
}
_RATIO = r"[^\W\d]+/[^\W\d][\w/. ]*"
TIME_FORMAT = r"(?i)h:mm|hhmm|yy|clock"


@dataclass(frozen=True)
class Vocabulary:
    """`fields` have a meaning here; an alias stands for its field only if that is absent.

    With `open_ended`, any other column is a covariate; without, only the known covariates are.
    """

    required: tuple[str, ...]
    fields: tuple[str, ...]
    aliases: dict[str, str]
    open_ended: bool

    def meaning(self, written: str) -> tuple[str, str | None]:
        """Our name for a column, and any unit that ends its name: DOSE_MG is ("AMT", "mg")."""
        known = {*self.fields, *self.aliases.values()} & set(_UNITS)
        # With no unit, an infusion may be a flag and an interval may be words.
        heads = self.aliases | {"INFUSION": "DUR"} | dict.fromkeys(INTERVALS[:5], "II")
        for head, unit in _endings(written):
            name = heads.get(head, head)
            if name in known and unit_factor(_UNITS[name], unit):
                return name, unit
        return self.aliases.get(written, written), None


def _endings(written: str) -> Iterator[tuple[str, str]]:
    for words in (1, 2, 3):
        head, *tail = written.rsplit("_", words)
        yield head, "/".join(x.lower() for x in tail if x != "PER")


def ending_unit(written: str, name: str) -> str | None:
    """The unit that ends the heading of a column known to be `name`: g in VANC_DOSE_G."""
    units = (unit for _, unit in _endings(written))
    if name in _UNITS:
        return next((x for x in units if unit_factor(_UNITS[name], x)), None)
    return next((x for x in units if "/" in x and is_unit(x)), None)


def _aliases(**others: str) -> dict[str, str]:
    return {alias: name for name, aliases in others.items() for alias in aliases.split()}


_WHO_AND_WHEN = ("ID", "PATIENT", "TIME", *DATE_ORDERS)
_DOSE = ("AMT", "RATE", "DUR", "ADDL", "II", "SS", "CMT", "ADM")
_LEVEL = ("DV", "MDV", "CENS", "BLQ", "LLOQ", "LIMIT", "DVID", "OCC")
_ID = _aliases(ID="MRN PATIENT_ID PATIENTID SUBJECT SUBJECT_ID SUBJID USUBJID")
_TIME = _aliases(TIME="DATETIME DATE_TIME TIMESTAMP")
_DURATION = _aliases(DUR="TINF DURATION INFUSION_DURATION INFUSION_TIME")
_HOSPITAL = _ID | _TIME | _aliases(TIME="CHARTTIME", UNIT="UNITS UOM VALUEUOM")
_COVARIATES = (
    _aliases(WT="WEIGHT BODY_WEIGHT", HT="HEIGHT", SCR="CREATININE SERUM_CREATININE CREAT CREA")
    | _aliases(SEX="GENDER", HD="DIALYSIS")
    | {name: name for name in STANDARD_COVARIATES}
)

EVENTS = Vocabulary(
    ("ID", "TIME", "AMT", "DV"),
    (*_WHO_AND_WHEN, "EVID", *_DOSE, *_LEVEL),
    _ID
    | _TIME
    | _DURATION
    | _aliases(AMT="DOSE AMOUNT", DV="Y OUT CONC CONCENTRATION OBSERVATION", ADM="INPUT")
    | _aliases(ADM="ADMID ADMINISTRATION_ID", RATE="INFUSION_RATE")
    | _aliases(ADDL="ADDITIONAL_DOSES", SS="STEADY_STATE", CMT="COMPARTMENT")
    # NONMEM counts time from a date column even if it is dropped.
    | {f"{name}_{word}": name for name in DATE_ORDERS for word in ("DROP", "SKIP")}
    | _aliases(BLQ="BQL", LLOQ="LOQ", DVID="YTYPE OUTEQ", CENS="CENSORING", OCC="OCCASION"),
    open_ended=True,
)
JOINED = Vocabulary(("ID",), ("ID", "PATIENT"), _ID, open_ended=True)
HOSPITAL = {
    "doses": Vocabulary(
        ("ID", "TIME", "AMT"),
        (*_WHO_AND_WHEN, *_DOSE, *INTERVALS, *ROUTES, "END", "UNIT", "ACTION", "DRUG"),
        _HOSPITAL
        | _aliases(TIME="START STARTTIME START_TIME TAKEN TAKEN_TIME ADMIN_DTTM ADMIN_TIME")
        | _aliases(TIME="DOSE_TIME GIVEN_AT ADMINISTERED_AT")
        | _DURATION
        | _aliases(END="STOP ENDTIME END_TIME STOP_TIME", ADM="ROUTE", RATE_UNIT="RATEUOM")
        | _aliases(AMT="DOSE AMOUNT DOSE_GIVEN MED_DOSE")
        | _aliases(ACTION="STATUS ADMIN_STATUS EVENT_TXT MAR_ACTION GIVEN")
        | _aliases(ACTION="ADMINISTRATION_STATUS ADMIN_ACTION MAR_STATUS DOSE_STATUS")
        | _aliases(UNIT="DOSE_UNIT DOSE_GIVEN_UNIT MED_DOSE_UNIT AMOUNTUOM", DRUG="MEDICATION"),
        open_ended=False,
    ),
    "levels": Vocabulary(
        ("ID", "TIME", "DV"),
        (*_WHO_AND_WHEN, *_LEVEL, "CMT", "UNIT"),
        _HOSPITAL
        | _aliases(TIME="DRAWN DRAWN_AT DRAW_TIME COLLECTED COLLECTED_AT SAMPLE_TIME")
        | _aliases(BLQ="BQL", LLOQ="LOQ", OCC="OCCASION")
        | _aliases(DV="RESULT VALUE LEVEL CONC CONCENTRATION", DVID="TEST ANALYTE ITEMID"),
        open_ended=False,
    ),
    "covariates": Vocabulary(
        ("ID", "TIME"),
        (*_WHO_AND_WHEN, "NAME", "VALUE", "UNIT"),
        _HOSPITAL
        | _COVARIATES
        | _aliases(TIME="DRAWN COLLECTED RECORDED RECORDED_DTTM MEASURED")
        | _aliases(NAME="TEST COVARIATE VARIABLE", VALUE="RESULT"),
        open_ended=True,
    ),
    "patients": Vocabulary(
        ("ID",),
        ("ID", "PATIENT", "BIRTH"),
        _ID | _COVARIATES | _aliases(BIRTH="DOB BIRTH_DATE BIRTHDATE DATE_OF_BIRTH"),
        open_ended=True,
    ),
}


def name_and_unit(heading: str) -> tuple[str, str | None]:
    """`#scr [umol/L]` is ("SCR", "umol/L")."""
    parts = re.fullmatch(r"([^\[(]+)[\[(](.*)[\])]", heading.strip(), re.DOTALL)
    name, unit = parts.groups() if parts else (heading, None)
    return "_".join(re.findall(r"\w+", name)).upper(), unit


def plain_name(heading: str) -> str:
    """The name in a heading, as formulas see it."""
    return name_and_unit(heading)[0]


def units_in(row: Sequence[str], names: Sequence[str]) -> list[str]:
    """The unit of each column, or none at all unless the row holds units and no number."""
    cells = [re.sub(r"^[\[(](.*)[\])]$", r"\1", normal_form(x).strip("#' ")).strip() for x in row]
    cells = ["" if x.upper() in map(str.upper, MISSING) else x for x in cells]
    if len(cells) < len(names) or any(re.match(r"[-+<>., ]*\d(?!/[a-z])", x) for x in cells):
        return []
    units = cells[: len(names)]
    has_id = "ID" in names and bool(units[names.index("ID")])
    pairs = list(zip(names, units, strict=True))
    if has_id and row[0].lstrip().startswith("#"):  # A comment may describe the other columns.
        units = [x if _may_state_unit(name, x) else "" for name, x in pairs]
    return units if any(_is_unit(name, unit, has_id) for name, unit in pairs) else []


def _may_state_unit(name: str, text: str) -> bool:
    """`time in minutes` does, and is refused rather than read as hours."""
    words = [word for word in re.findall(r"\w+", text) if word != "in"]
    factors = {unit_factor(_FACTORS.get(name, {}), word) for word in words}
    return "/" in text or is_unit(text) or _is_unit(name, text, True) or bool(factors - {None, 1})


def _is_unit(name: str, unit: str, has_id: bool) -> bool:
    """Beside an ID, text such as `ICU/CCU` under an unknown heading is a value."""
    if name in ("TIME", "DATE") and re.search(TIME_FORMAT, unit):
        return True
    if name in _FACTORS and unit_factor(_FACTORS[name], unit):
        return True
    is_measured = name in ("DV", "OBSERVED", "RATE") or not has_id
    return is_measured and bool(re.fullmatch(_RATIO, unit))
