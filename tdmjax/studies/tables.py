"""The long result tables of one shard, in Arrow.

Rows come variant by variant, so the columns that variants share are never copied.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tdmjax.engine.cases import Cases
from tdmjax.methods.base import Columns
from tdmjax.runs import Index
from tdmjax.schemes import SCHEMES
from tdmjax.status import ABSENT, STATUS_LABELS
from tdmjax.studies.series import Series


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
    cases: Cases, targets: pd.DataFrame, series: Sequence[Series], columns: Columns
) -> dict[str, pa.Table]:
    """`forecasts` and `fits`, and `paths` if any method reports on each level that it fitted."""
    case = cases.targets[0]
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
        "forecasts": _long(by_target, case, series, columns.per_target, lambda one: one.per_target),
        "fits": _long(
            by_case, np.arange(len(cases)), series, columns.per_fit, lambda one: one.per_fit
        ),
    }
    if columns.per_level:
        tables["paths"] = _paths(cases, series, columns.per_level)
    return tables


def describe_levels(cases: Cases, level: Index) -> dict[str, pa.Array]:
    record, events = cases.levels.record[level], cases.cohort.events
    return identifiers(cases, cases.records.course[record]) | {
        "time": pa.array(events["time"].to_numpy()[record]),
        "observed": pa.array(events["dv"].to_numpy()[record]),
        "cens": pa.array(events["cens"].to_numpy()[record]),
    }


def _paths(cases: Cases, series: Sequence[Series], names: Sequence[str]) -> pa.Table:
    case, level = cases.fitted_levels
    shared = describe_levels(cases, level) | {
        "occasion": cases.levels.occasion[level].astype(np.int64)
    }
    reporting = [one for one in series if one.per_level]
    nothing = series[0]._replace(status=np.full(len(cases), ABSENT, np.int8))

    def own(one: Series) -> dict[str, np.ndarray]:
        return {name: values[level] for name, values in one.per_level.items()}

    return _long(shared, case, reporting or [nothing], names, own)


def _long(
    shared: Mapping[str, pa.Array],
    case: Index,
    series: Sequence[Series],
    names: Sequence[str],
    own: Callable[[Series], Mapping[str, np.ndarray]],
) -> pa.Table:
    """For each series in turn, the `shared` rows whose `case` it has, with its `own` columns."""
    words: dict[str, list[str]] = {
        "model": list(dict.fromkeys(one.variant.model for one in series)),
        "method": list(dict.fromkeys(one.variant.method for one in series)),
        "levels": list(SCHEMES),
    }
    by_scheme: dict[str, tuple[Index, Index, dict[str, pa.Array]]] = {}
    parts = []
    for one in series:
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
            for name, value in variant._asdict().items()
        }
        labels["n_levels"] = one.n_levels[own_case]
        answers = {name: numbers(values[name][rows]) if name in values else empty for name in names}
        status = {"status": status_column(one.status[own_case])}
        parts.append(pa.table(taken | labels | answers | status))
    return pa.concat_tables(parts)


def to_parquet(table: pa.Table) -> pa.Buffer:
    """The table as a Parquet file in memory. Readers get coded text back as plain text."""
    repetitive = [f.name for f in table.schema if not pa.types.is_floating(f.type)]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        store_schema=False,
        use_dictionary=[*repetitive, "flat_coef", "process_variance"],
        write_statistics=False,
        write_batch_size=16_384,
    )
    return sink.getvalue()
