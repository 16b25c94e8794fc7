"""The long result tables of one shard, in Arrow.

Rows come variant by variant, so the columns that variants share are never copied.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tdmjax.engine.cases import Cases
from tdmjax.engine.covariates import covariate_in_force
from tdmjax.methods.base import Columns
from tdmjax.pk.events import Events
from tdmjax.runs import Index, carried_forward, run_starts
from tdmjax.variants import VariantResult
from tdmjax.vocabulary import ABSENT, SCHEMES, STATUS_LABELS


def describe_targets(cases: Cases, covariates: Sequence[str]) -> pd.DataFrame:
    """A row for each level to be forecast, with those of `covariates` that the cohort has."""
    (case, level), levels = cases.targets, cases.levels
    event, cutoff, course = levels.event[level], cases.cutoff_event[case], cases.course[case]
    columns = {
        "course": course,
        "patient_key": cases.cohort.courses["patient_key"].to_numpy()[course],
        "occasion": levels.occasion[level].astype(np.int64),
        "target": level - cases.first[case] + 1,
        "time": cases.column_at("time", event),
        "observed": levels.value[level],
        "cens": levels.cens[level],
        "lead_time": _lead_time(cases.events, cutoff, event),
    }
    table = cases.cohort.covariates
    known = {name: _known_at(cases, name, cutoff) for name in covariates if name in table}
    return pd.DataFrame(columns | known, copy=False)


def _lead_time(events: Events, cutoff: Index, event: Index) -> np.ndarray:
    """NaN where time restarts between the two, which hides the gap."""
    hours = events.clock[event] - events.clock[cutoff]
    if not events.restarts.any():
        return hours
    return np.where(events.time_axis[event] == events.time_axis[cutoff], hours, np.nan)


def _known_at(cases: Cases, name: str, event: Index) -> object:
    column = cases.cohort.covariates[name]
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return covariate_in_force(cases, name)[event]
    codes = np.where(column.isna(), np.nan, column.cat.codes)
    codes = carried_forward(codes, run_starts(cases.records.course))[cases.events.record[event]]
    return pd.Categorical.from_codes(np.nan_to_num(codes, nan=-1).astype(int), dtype=column.dtype)


def identifiers(cases: Cases, course: Index) -> dict[str, pa.Array]:
    return {
        name: _coded(course.astype(np.int32), pa.array(cases.cohort.courses[name], pa.string()))
        for name in ("id", "patient")
    }


def status_column(status: np.ndarray) -> pa.Array:
    return _coded(status, pa.array(STATUS_LABELS))


def numbers(values: np.ndarray) -> pa.Array:
    """NaN becomes null, which R reads as NA."""
    return pa.array(values, from_pandas=True)


def _coded(codes: np.ndarray, words: pa.Array) -> pa.Array:
    words = words.combine_chunks() if isinstance(words, pa.ChunkedArray) else words
    return pa.DictionaryArray.from_arrays(codes, words, safe=False)


def study_tables(
    cases: Cases, targets: pd.DataFrame, results: Sequence[VariantResult], columns: Columns
) -> dict[str, pa.Table]:
    """`forecasts` and `fits`, and `paths` if any method reports on each level that it fitted."""
    case = results[0].case
    described = {
        name: pa.array(values.astype("str"), pa.string())
        if values.dtype == "category"
        else numbers(values)
        for name, values in targets.drop(columns=["course", "patient_key"]).items()
    }
    by_target = identifiers(cases, cases.course[case]) | described
    by_case = identifiers(cases, cases.course) | {
        "occasion": cases.levels.occasion[cases.cut].astype(np.int64)
    }
    tables = {
        "forecasts": _long(
            by_target, case, results, columns.per_target, lambda one: one.per_target
        ),
        "fits": _long(
            by_case, np.arange(len(cases)), results, columns.per_fit, lambda one: one.per_fit
        ),
    }
    if columns.per_level:
        tables["paths"] = _paths(cases, results, columns.per_level)
    return tables


def describe_levels(cases: Cases, level: Index) -> dict[str, pa.Array]:
    levels = cases.levels
    return identifiers(cases, levels.course[level]) | {
        "time": pa.array(cases.column_at("time", levels.event[level])),
        "observed": pa.array(levels.value[level]),
        "cens": pa.array(levels.cens[level]),
    }


def _paths(cases: Cases, results: Sequence[VariantResult], names: Sequence[str]) -> pa.Table:
    case, level = cases.fitted_levels
    shared = describe_levels(cases, level) | {
        "occasion": cases.levels.occasion[level].astype(np.int64)
    }
    reporting = [one for one in results if one.per_level]
    nothing = replace(results[0], status=np.full(len(cases), ABSENT, np.int8))

    def own(one: VariantResult) -> dict[str, np.ndarray]:
        return {name: values[level] for name, values in one.per_level.items()}

    return _long(shared, case, reporting or [nothing], names, own)


def _long(
    shared: Mapping[str, pa.Array],
    case: Index,
    results: Sequence[VariantResult],
    names: Sequence[str],
    own: Callable[[VariantResult], Mapping[str, np.ndarray]],
) -> pa.Table:
    """For each result in turn, the `shared` rows whose `case` it has, with its `own` columns."""
    words: dict[str, list[str]] = {
        "model": list(dict.fromkeys(one.variant.model for one in results)),
        "method": list(dict.fromkeys(one.variant.method for one in results)),
        "levels": list(SCHEMES),
    }
    by_scheme: dict[str, tuple[Index, Index, dict[str, pa.Array]]] = {}
    parts = []
    for one in results:
        variant, values = one.variant, own(one)
        if variant.levels not in by_scheme:
            rows = np.flatnonzero(one.status[case] != ABSENT)
            taken = {name: pa.array(column).take(rows) for name, column in shared.items()}
            by_scheme[variant.levels] = rows, case[rows], taken
        rows, own_case, taken = by_scheme[variant.levels]
        empty = pa.nulls(len(rows), pa.float64())
        labels = {
            name: _coded(
                np.full(len(rows), words[name].index(value), np.int16), pa.array(words[name])
            )
            if name in words
            else (empty if value is None else np.full(len(rows), float(value)))
            for name, value in variant.columns().items()
        }
        labels["n_levels"] = one.n_levels[own_case]
        answers = {name: numbers(values[name][rows]) if name in values else empty for name in names}
        status = {"status": status_column(one.status[own_case])}
        parts.append(pa.table(taken | labels | answers | status))
    return pa.concat_tables(parts)


def to_parquet(table: pa.Table) -> pa.Buffer:
    """The table as a Parquet file in memory. Readers get coded text back as plain text.

    Every variant repeats the shared columns. In pages that hold several variants, Zstandard finds
    the repeats even at its fastest, which makes the file smaller and quicker to write.
    """
    repetitive = [f.name for f in table.schema if not pa.types.is_floating(f.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        store_schema=False,
        use_dictionary=repetitive,
        compression="zstd",
        compression_level=-1,
        data_page_size=4 << 20,
        max_rows_per_page=1 << 20,
        write_statistics=False,
        write_batch_size=16_384,
    )
    return sink.getvalue()
