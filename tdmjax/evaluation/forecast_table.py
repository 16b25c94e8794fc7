"""Reading a long forecast table, ours or another program's.

PsN's proseval repeats a course once for each number of levels fitted, which is its OBS. The fitted
levels have EVID 0, and those that the fit has not seen have EVID 2.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from tdmjax.cohort.cohort import patient_keys
from tdmjax.cohort.covariates import read_covariates
from tdmjax.errors import InputError
from tdmjax.registry import METHODS
from tdmjax.settings.base import as_word
from tdmjax.settings.groups import REGRESSION_COVARIATES
from tdmjax.tables.account import Account
from tdmjax.tables.cells import as_labels, is_among, plain_numbers, written_numbers
from tdmjax.tables.dates import read_hours
from tdmjax.tables.headings import EVENTS, Vocabulary
from tdmjax.tables.layout import Layout, open_layout
from tdmjax.tables.mapping import Mapping, load_mapping
from tdmjax.tables.sheet import Sheet, read_sheet
from tdmjax.units import MILLIGRAMS_PER_LITRE
from tdmjax.variants import SETTINGS, SPREAD, VARIANT, Variant, VariantResult
from tdmjax.vocabulary import ABSENT, SCHEMES, Status

ForecastSource: TypeAlias = str | os.PathLike | pd.DataFrame

_FORECASTS = ("FORECAST", "IPRED", "IPRE", "PRED")
_FIELDS = (
    *("ID", "PATIENT", "OCCASION", "TARGET", "DATE", "TIME", "LEAD_TIME", "OBSERVED", "CENS"),
    *(*map(str.upper, VARIANT), "N_LEVELS", "STATUS"),
    *(*_FORECASTS, "LOWER", "UPPER", "CRPS", "EVID", "MDV", "AMT"),
)
_ALIASES = {alias: name for alias, name in EVENTS.aliases.items() if name == "ID"} | {
    "DV": "OBSERVED",
    "OBS": "OBSERVED",
    "OCC": "OCCASION",
}
_ROWS_PER_SHARD = 500_000
_FITTED, _UNSEEN = 0, 2
MOST_VARIANTS = 10_000
_GRID_CELLS = 2_000_000
_TARGET_COLUMNS = ["patient_key", "occasion", "lead_time", "observed", "cens"]


def read_forecasts(
    source: ForecastSource,
    account: Account,
    covariates: Collection[str] = (),
    mapping: Path | dict[str, Any] | None = None,
) -> Iterator[pd.DataFrame]:
    """The table in shards of whole courses, with every column that `results_from_table` needs.

    The problems of all shards are raised as one InputError at the end.

    Parameters
    ----------
    account : filled in with the rows that were left out or are in warning.
    covariates : upper-case columns to read, besides those of the regression.
    """
    layout = _open(source, account, covariates, mapping)
    wanted = [name for name in layout.names if name in _with_companions(covariates)]
    findings, used = account.findings, False
    for table in _whole_courses(layout):
        findings.refused.clear()
        rows = _rows(_observations(read_sheet(layout, table, account)), wanted)
        used |= len(rows) > 0
        if len(rows) and not findings.errors:
            yield rows
    if findings.errors:
        findings.spoils_all = True
        raise findings.error(layout.source.name)
    if not used:
        reasons = "".join(f"; {n:,} left out: {why}" for why, n in account.rows_left_out.items())
        raise InputError(f"{layout.source.name} has no forecast to score{reasons}. Check the file.")


def _with_companions(covariates: Collection[str]) -> set[str]:
    """SEX and FEMALE can each stand for the other."""
    names = {*REGRESSION_COVARIATES, *covariates} - set(_FIELDS)
    return names | {"SEX", "FEMALE"} if names & {"SEX", "FEMALE"} else names


def _open(
    source: ForecastSource, account: Account, covariates: Collection[str], mapping: Any
) -> Layout:
    given = Path(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(given, Path | pd.DataFrame):
        kind = type(source).__name__
        raise InputError(f"Forecasts cannot be read from a {kind}. Give a path or a DataFrame.")
    fields = (*_FIELDS, *_with_companions(covariates))
    rules = load_mapping(mapping, given)
    vocabulary = _proseval(given, fields, rules) or Vocabulary(
        ("ID", "OBSERVED"), fields, _ALIASES, open_ended=False
    )
    layout = open_layout(given, "forecasts", vocabulary, rules, rules, account)
    present = [name for name in _FORECASTS if name in layout.names]
    if not present:
        problem = f"there is no column named {' or '.join(_FORECASTS)}. Name the forecasts so."
        raise InputError.listing(layout.source.name, [problem])
    if present != ["FORECAST"]:
        account.note(f"The forecasts are those of the column {present[0]}.")
    return layout


def _proseval(
    table: Path | pd.DataFrame, fields: tuple[str, ...], rules: Mapping
) -> Vocabulary | None:
    """The columns of PsN's proseval, where OBS is no level, if the table is that."""
    aliases, scratch = _ALIASES | {"OBS": "OBS"}, Account()
    vocabulary = Vocabulary(
        ("ID", "OBSERVED", "EVID", "OBS"), (*fields, "OBS"), aliases, open_ended=False
    )
    with suppress(InputError, StopIteration):
        layout = open_layout(table, "forecasts", vocabulary, rules, rules, scratch)
        if is_proseval(read_sheet(layout, next(layout.batches()), scratch)):
            return vocabulary
    return None


def _whole_courses(layout: Layout) -> Iterator[pa.Table]:
    """Cut between batches that share no ID, as the parts of a study's forecasts never do."""
    ids = [as_labels(batch["ID"]).texts for batch in layout.batches(["ID"])]
    batch_of_id = np.repeat(np.arange(len(ids)), [len(texts) for texts in ids])
    code = pd.factorize(pd.array(pa.chunked_array(ids, pa.string()), "str"))[0]
    reach = np.arange(len(ids))
    np.maximum.at(reach, batch_of_id, pd.Series(batch_of_id).groupby(code).transform("max"))
    held = []
    for at, (batch, last) in enumerate(
        zip(layout.batches(), np.maximum.accumulate(reach), strict=True)
    ):
        held.append(batch)
        if at == len(ids) - 1 or (last == at and sum(map(len, held)) >= _ROWS_PER_SHARD):
            yield pa.concat_tables(held)
            held = []


def _observations(sheet: Sheet) -> Sheet:
    if "OBS" in sheet:
        keep_next_levels(sheet)
        return sheet
    if "EVID" in sheet and _holds_out_levels(sheet):
        sheet.account.note(
            "Rows with EVID 2 hold levels, and are not scored. If they are the forecasts, set "
            'keep = { EVID = 2 } and ignore = ["EVID"] in the mapping, and ignore any MDV too.'
        )
    for name in ("EVID", "MDV", "AMT"):
        if name in sheet:
            sheet.leave_out(np.nan_to_num(sheet.numbers(name)) != 0, f"{name} marks no observation")
    empty = np.isnan(sheet.numbers("OBSERVED"))
    if not sheet.account.findings.errors:
        sheet.leave_out(empty, "no observed level")
    return sheet


def _holds_out_levels(sheet: Sheet) -> bool:
    other = sheet.numbers("EVID") == 2
    return bool(other.any() and sheet.texts("OBSERVED").matching("[1-9]")[other].any())


def _rows(sheet: Sheet, covariates: list[str]) -> pd.DataFrame:
    concentrations = _concentrations(sheet)
    status = _status(sheet, concentrations["forecast"])
    concentrations["forecast"] = np.where(status == Status.OK, concentrations["forecast"], np.nan)
    columns = _target_columns(sheet) | _variant_columns(sheet) | concentrations | {"status": status}
    return pd.DataFrame(columns | read_covariates(sheet, covariates), copy=False)


def _numbers(sheet: Sheet, name: str) -> np.ndarray:
    return sheet.numbers(name) if name in sheet else np.full(len(sheet), np.nan)


def _target_columns(sheet: Sheet) -> dict[str, Any]:
    cens = np.nan_to_num(_numbers(sheet, "CENS"))
    remedy = "Write 1 below the limit, -1 above it and otherwise 0."
    sheet.rows.refuse(~np.isin(cens, (-1, 0, 1)), "CENS", "{} is no code", remedy, cens)
    lead_time = read_hours(sheet, "LEAD_TIME", 1.0) if "LEAD_TIME" in sheet else np.nan
    return {
        "id": sheet.ids.categorical(),
        "patient_key": _patient_keys(sheet),
        "occasion": _numbers(sheet, "OCCASION"),
        "lead_time": lead_time,
        "cens": np.sign(cens).astype(np.int8),
    } | {
        name.lower(): _identifying(sheet, name)
        for name in ("TARGET", "DATE", "TIME")
        if name in sheet
    }


def _patient_keys(sheet: Sheet) -> np.ndarray:
    """The cohort's hash of `PATIENT`, or of `ID` where that is empty."""
    patients = sheet.labels("PATIENT") if "PATIENT" in sheet else sheet.ids
    of_patient, of_id = (
        labels.spread(patient_keys(labels.texts.to_numpy(False)))
        for labels in (patients, sheet.ids)
    )
    return np.where(patients.among([""]), of_id, of_patient)


def _identifying(sheet: Sheet, name: str) -> np.ndarray | pd.Categorical:
    """A column that only tells levels apart, and so may hold dates or any other text."""
    if (numbers := sheet.plain_numbers(name)) is not None:
        return numbers
    labels = sheet.labels(name)
    numbers = written_numbers(labels.texts, sheet.decimal)
    is_text = np.isnan(numbers) & ~is_among(labels.texts, [""])
    return labels.categorical() if is_text.any() else labels.spread(numbers)


def _variant_columns(sheet: Sheet) -> dict[str, Any]:
    n_levels = _numbers(sheet, "OBS" if "OBS" in sheet else "N_LEVELS")
    return {
        "model": _names(sheet, "MODEL", "external", ()),
        "method": _names(sheet, "METHOD", "external", METHODS),
        "levels": _names(sheet, "LEVELS", "all", SCHEMES),
        **{name: _numbers(sheet, name.upper()) for name in SETTINGS},
        "n_levels": np.nan_to_num(n_levels).clip(0, 2**30).astype(np.int32),
    }


def _names(sheet: Sheet, name: str, default: str, known: Collection[str]) -> pd.Categorical:
    """Text as it was written, except that our own words are known in any letter case."""
    if name not in sheet:
        return pd.Categorical.from_codes(np.zeros(len(sheet), np.int8), [default])
    labels = sheet.labels(name)
    written = labels.texts.to_pylist()
    names = [as_word(text) if as_word(text) in known else text or default for text in written]
    return labels.renamed(pa.array(names, pa.string())).categorical()


def _concentrations(sheet: Sheet) -> dict[str, np.ndarray]:
    """In mg/L. A column whose heading gives no unit has that of the observed levels."""
    factor = sheet.factor("OBSERVED", MILLIGRAMS_PER_LITRE)

    def read(name: str) -> np.ndarray:
        # An infinite forecast is a failure to count rather than a cell to correct.
        values = plain_numbers(sheet.table[name], sheet.decimal) if name in sheet else None
        values = _numbers(sheet, name) if values is None else values
        return values * sheet.factor(name, MILLIGRAMS_PER_LITRE, factor)

    observed, lower, upper = sheet.numbers("OBSERVED") * factor, read("LOWER"), read("UPPER")
    sheet.rows.refuse(lower > upper, "LOWER", "{} is above UPPER", "Swap the two.", lower)
    sheet.rows.count(observed == 0, "the observed level is 0, which may stand for a missing one")
    forecast = read(next(name for name in _FORECASTS if name in sheet))
    spread = {"lower": lower, "upper": upper, "crps": read("CRPS")}
    return {"observed": observed, "forecast": forecast} | spread


def _status(sheet: Sheet, forecast: np.ndarray) -> np.ndarray:
    codes = {status.label: status.value for status in Status}
    names = _names(sheet, "STATUS", Status.OK.label, codes)
    unknown = [word for word in names.categories if word not in codes]
    if unknown:
        # They are not quoted: free text may name a patient, and notes reach the report.
        sheet.account.note('Only the status "ok" is scored. Unknown words there count as failed.')
    by_word = np.array([codes.get(word, Status.FAILED) for word in names.categories], np.int8)
    status = by_word[names.codes]
    status[(status == Status.OK) & ~np.isfinite(forecast)] = Status.NOT_FINITE
    return status


def is_proseval(sheet: Sheet) -> bool:
    """Whether OBS counts the levels fitted. The first rows of a file may end within a fit."""
    counted = _by_fit(sheet, _are_fitted(sheet)).transform("sum")
    has_unseen = np.any(sheet.numbers("EVID") == _UNSEEN)
    return bool(has_unseen and np.mean(counted == sheet.numbers("OBS")) >= 0.5)


def keep_next_levels(sheet: Sheet) -> None:
    """Leave only each fit's forecast of the first level that it has not seen."""
    sheet.account.note("This is PsN's proseval, so each fit's next level is what is scored.")
    fitted = _by_fit(sheet, _are_fitted(sheet))
    is_later = (fitted.cumsum() == fitted.transform("sum")).to_numpy()
    unseen = (sheet.numbers("EVID") == _UNSEEN) & is_later & (sheet.numbers("OBSERVED") > 0)
    is_next = unseen & (_by_fit(sheet, unseen).cumsum() == 1).to_numpy()
    sheet.leave_out(~is_next, "not the next level after a fit")


def _are_fitted(sheet: Sheet) -> np.ndarray:
    is_missing = sheet.numbers("MDV") == 1 if "MDV" in sheet else np.zeros(len(sheet), bool)
    return (sheet.numbers("EVID") == _FITTED) & ~is_missing


def _by_fit(sheet: Sheet, values: np.ndarray) -> "pd.api.typing.SeriesGroupBy":
    return pd.Series(values).groupby([sheet.ids.codes, sheet.numbers("OBS")], dropna=False)


def results_from_table(
    rows: pd.DataFrame, account: Account
) -> Iterator[tuple[pd.DataFrame, list[VariantResult]]]:
    """Targets and their forecasts, in parts that suit the cache, from a shard of a table."""
    variant, variants = _variants(rows)
    target = _targets(rows, variant, account)
    shared = _TARGET_COLUMNS + [name for name in rows if name.isupper()]
    targets = rows[shared].groupby(target).first()
    _flag_disagreements(rows, targets, target, account)
    rows, width = rows.assign(variant=variant, target=target), _GRID_CELLS // max(len(variants), 1)
    for part, inside in rows.groupby(rows["target"] // width):
        own = targets.iloc[part * width : (part + 1) * width].reset_index(drop=True)
        yield own, _results(inside.assign(target=inside["target"] % width), len(own), variants)


def _flag_disagreements(
    rows: pd.DataFrame, targets: pd.DataFrame, target: np.ndarray, account: Account
) -> None:
    """A level has one lead time and one value of each covariate, whoever forecasts it."""
    for name in targets.select_dtypes("float").columns.difference(["observed", "occasion"]):
        first = targets[name].to_numpy()[target]
        if count := np.count_nonzero(np.abs(rows[name].to_numpy() - first) > 1e-3 * np.abs(first)):
            warning = f"{name} differs from that of the level's first row, which is the one used"
            account.findings.flags[warning] += int(count)


def _number(rows: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """Number the distinct combinations of `columns`, as they first appear."""
    return rows.groupby(columns, sort=False, dropna=False).ngroup().to_numpy()


def _first_rows(number: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(np.maximum.accumulate(number), prepend=-1))


def _variants(rows: pd.DataFrame) -> tuple[np.ndarray, tuple[Variant, ...]]:
    variant = _number(rows, VARIANT)
    distinct = rows[VARIANT].iloc[_first_rows(variant)].astype(object)
    if len(distinct) > MOST_VARIANTS:
        problem = (
            f"{', '.join(VARIANT)} make {len(distinct):,} combinations, and at most "
            f"{MOST_VARIANTS:,} can be scored. Leave empty a setting that varies by case."
        )
        raise InputError.listing("The forecast table", [problem])
    return variant, tuple(
        Variant(row["model"], row["method"], tuple(map(row.get, SETTINGS)), row["levels"])
        for row in distinct.where(distinct.notna(), None).to_dict("records")
    )


def _targets(rows: pd.DataFrame, variant: np.ndarray, account: Account) -> np.ndarray:
    """Number the forecast levels. Where a variant has one twice, each is a target of its own."""
    naming = ["patient_key", "id", "target", "occasion", "date", "time", "observed", "cens"]
    level = _number(rows, [name for name in naming if name in rows])
    pairs = pd.Series(level * (variant.max(initial=0) + 1) + variant)
    if pairs.is_unique:
        return level
    repeat = pairs.groupby(pairs).cumcount().to_numpy()
    warning = "a method forecasts a level once more, so that it is scored again"
    account.findings.flags[warning] += int(np.count_nonzero(repeat))
    return pd.factorize(level * (repeat.max() + 1) + repeat)[0]


def _results(rows: pd.DataFrame, size: int, variants: tuple[Variant, ...]) -> list[VariantResult]:
    """A table does not say which targets share a fit, so each is a case of its own."""
    cells, case = (rows["variant"].to_numpy(), rows["target"].to_numpy()), np.arange(size)

    def wide(name: str, empty: float = np.nan) -> np.ndarray:
        array = np.full((len(variants), size), empty, rows[name].dtype)
        array[cells] = rows[name]
        return array

    status, n_levels, forecast = wide("status", ABSENT), wide("n_levels", 0), wide("forecast")
    results = []
    for row, spread in enumerate(np.stack([wide(name) for name in SPREAD], axis=1)):
        columns = {} if np.isnan(spread).all() else dict(zip(SPREAD, spread, strict=True))
        columns["forecast"] = forecast[row]
        results.append(VariantResult(variants[row], status[row], n_levels[row], case, columns))
    return results
