"""The paper's Tables 2 and 3: what the error depends on, each variable alone and then together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from tdmjax.evaluation.comparisons import REFERENCE_METHOD
from tdmjax.evaluation.grouping import unit_positions
from tdmjax.evaluation.mixed_model import ClusteredSums, MixedFit, fit_random_intercept
from tdmjax.evaluation.regression_sums import INTERCEPT, MOST_LEVELS, NUMBERS, RESPONSES, Column
from tdmjax.evaluation.tallies import Tally
from tdmjax.evaluation.variants import method_label, method_order, scheme_order
from tdmjax.units import STANDARD_COVARIATES

SIGNIFICANCE = 0.05
_FEWEST_PATIENTS = 3
_MOST_CATEGORIES = 100
_FACTORS = ("method", "levels")
_UNITS = {"lead_time": "day"} | {name: STANDARD_COVARIATES[name].default for name in NUMBERS[1:]}
_TEXT = ["model", "response", "analysis", "term", "variable", "reference", "unit"]
_VALUES = ["estimate", "low", "high", "p", "se", "df", "model_low", "model_high", "model_p"]
_TYPES = (
    dict.fromkeys(_TEXT, "str")
    | dict.fromkeys([*_VALUES, "patient_sd", "residual_sd"], "float64")
    | dict.fromkeys(["n", "patients"], "int64")
)


class _Data(NamedTuple):
    columns: list[Column]
    sums: ClusteredSums


def regression_table(tally: Tally) -> tuple[pd.DataFrame, list[str]]:
    """Both analyses of both responses for each model, and notices."""
    rows, notices = [], []
    for model in sorted({key[1] for key in tally.of_kind("product")}):
        regression = _Regression(tally, model)
        rows += list(regression.rows())
        notices += [f"Regression for {model}: {notice}" for notice in regression.notices]
    columns = {name: pd.Series([row[name] for row in rows], dtype=_TYPES[name]) for name in _TYPES}
    return pd.DataFrame(columns), notices


class _Regression:
    """The analyses of one model's forecasts."""

    def __init__(self, tally: Tally, model: str) -> None:
        self._tally, self._model = tally, model
        self._keys = [key for key in tally.of_kind("product") if key[1] == model]
        counts = [key for key in self._keys if key[3:] == (INTERCEPT, INTERCEPT)]
        self._rows_with = {key[2]: n for key in counts if (n := int(tally.sums[key].sum()))}
        self._last: tuple[list, _Data] | None = None
        self.notices: dict[str, None] = {}

    def rows(self) -> Iterator[dict]:
        if len({key[3] for key in self._keys if key[3][0] in _FACTORS}) > _MOST_CATEGORIES:
            self._notice(f"left out, since methods and schemes number over {_MOST_CATEGORIES}.")
            return
        numbers = [name for name in NUMBERS if self._patterns([name])]
        for name in numbers:
            if lacking := sum(n for known, n in self._rows_with.items() if name not in known):
                self._notice(f"{lacking:,} forecasts lack {name} and are in no fit that has it.")
        alone = [
            row
            for variable in ([*_FACTORS, *numbers] if self._rows_with else [])
            for response in RESPONSES
            for row in self._analyse(response, "unadjusted", [variable])
        ]
        for response in RESPONSES:
            own = [row for row in alone if row["response"] == response[0]]
            yield from own
            significant = dict.fromkeys(row["variable"] for row in own if row["p"] < SIGNIFICANCE)
            if significant:
                yield from self._analyse(response, "adjusted", list(significant))
            elif own:
                self._notice(f"nothing is significant for {response[0]}, so none is adjusted.")

    def _analyse(self, response: Column, analysis: str, variables: list[str]) -> Iterator[dict]:
        columns, sums = self._data(variables)
        patients = len(sums.unit)
        if patients < _FEWEST_PATIENTS:
            self._notice(f"a fit on fewer than {_FEWEST_PATIENTS} patients is left out.")
            return
        terms, references = self._terms(columns, sums, variables)
        target = columns.index(response)
        if len(terms) == 1:
            return
        if target not in sums.independent([*terms, target]):
            self._notice(f"a fit of {response[0]} that leaves no residual is left out.")
            return
        fit = fit_random_intercept(sums, terms, target)
        if fit.theta == 0:
            self._notice(
                f"the between-patient variance of {response[0]} is zero where patient_sd is 0, "
                "so those estimates are least squares."
            )
        shared = {"model": self._model, "response": response[0], "analysis": analysis}
        shared |= {"patient_sd": fit.theta * fit.sigma, "residual_sd": fit.sigma}
        shared |= {"n": int(sums.total[0, 0]), "patients": patients}
        for term, values in zip(terms[1:], _inference(fit)[1:], strict=True):
            variable, label = columns[term][0], _label(columns[term])
            names = {"term": label, "variable": variable, "reference": references.get(variable)}
            row = shared | names | dict(zip(_VALUES, values, strict=True))
            if np.isnan(row["p"]):
                self._notice(f'"{label}" rests on one patient, so it has no robust interval.')
            yield row | {"unit": _UNITS.get(variable)}

    def _terms(
        self, columns: list[Column], sums: ClusteredSums, variables: list[str]
    ) -> tuple[list[int], dict[str, str]]:
        """The columns that can be estimated, and the reference category of each factor."""
        wanted, references = [columns.index(INTERCEPT)], {}
        for variable in variables:
            own = [at for at, column in enumerate(columns) if column[0] == variable]
            if variable in _FACTORS:
                reference, *own = (at for at in own if sums.total[at, at] > 0)
                references[variable] = _label(columns[reference])
            wanted += own
        terms = sums.independent(wanted)
        for label in (_label(columns[at]) for at in wanted if at not in terms):
            self._notice(f'"{label}" is left out where it is constant or follows from other terms.')
        return terms, references

    def _patterns(self, variables: list[str]) -> list[tuple[str, ...]]:
        needed = set(variables) - set(_FACTORS)
        return sorted(known for known in self._rows_with if needed <= set(known))

    def _data(self, variables: list[str]) -> _Data:
        """The rows that have all of `variables`. They are large, so only the last is cached."""
        patterns = self._patterns(variables)
        if self._last is None or self._last[0] != patterns:
            self._last = patterns, self._assemble(patterns)
        return self._last[1]

    def _assemble(self, patterns: list[tuple[str, ...]]) -> _Data:
        tally, keys = self._tally, [key for key in self._keys if key[2] in patterns]
        columns = sorted({INTERCEPT, *(column for key in keys for column in key[3:])}, key=_order)
        place = {column: at for at, column in enumerate(columns)}
        products = np.zeros((len(columns), len(columns), tally.unit_count))
        for key in keys:
            for pair in {(place[key[3]], place[key[4]]), (place[key[4]], place[key[3]])}:
                products[pair] += tally.sums[key][0]
        indicators = [at for at, column in enumerate(columns) if column[0] in _FACTORS]
        products[0, indicators] = products[indicators, 0] = products[indicators, indicators]
        unit = unit_positions(tally.patients, tally.units)
        # Patients in order of unit let every fit read their sums in runs.
        order = np.argsort(unit.astype(np.uint16), kind="stable")
        present = order[self._patient_sums(INTERCEPT, patterns)[order] > 0]
        sums = np.empty((len(columns), len(present)))
        for row, column in zip(sums, columns, strict=True):
            row[:] = self._patient_sums(column, patterns)[present]
        return _Data(
            columns, ClusteredSums(products.transpose(2, 0, 1).copy(), sums, unit[present])
        )

    def _patient_sums(self, column: Column, patterns: list[tuple[str, ...]]) -> np.ndarray:
        sums = np.zeros(len(self._tally.patients))
        for known in patterns:
            for positions, values in self._tally.pieces(("sum", self._model, known, column)):
                sums[positions] += values
        return sums

    def _notice(self, text: str) -> None:
        self.notices[text] = None


def _inference(fit: MixedFit) -> np.ndarray:
    """A row of `_VALUES` for each term: robust t intervals, then the model's own Wald intervals."""
    estimate, se, df = fit.estimate, fit.robust_se, fit.robust_df
    margin, model_margin = stdtrit(df, 0.975) * se, ndtri(0.975) * fit.model_se
    # A term can be exact: two methods may give the same forecasts.
    p = 2 * stdtr(df, -np.abs(estimate) / np.maximum(se, 1e-6 * fit.model_se))
    model_p = 2 * ndtr(-np.abs(estimate) / fit.model_se)
    robust = [estimate - margin, estimate + margin, p, se, df]
    own = [estimate - model_margin, estimate + model_margin, model_p]
    return np.column_stack([estimate, *robust, *own])


def _order(column: Column) -> tuple:
    """The intercept first, and each factor's reference before its other categories."""
    variable, *category = column
    if variable == "method":
        return 1, category[0] != REFERENCE_METHOD, method_order(*category)
    if variable == "levels":
        return 2, scheme_order(category[0]), category[1] != 2, category[1]
    return (0,) if column == INTERCEPT else (3, variable)


def _label(column: Column) -> str:
    variable, *category = column
    if variable == "method":
        return method_label(*category)
    if variable != "levels":
        return variable
    levels, count = category
    words = {1: "1 level", MOST_LEVELS: f"{MOST_LEVELS} or more levels"}
    return f"{levels} ({words.get(count, f'{count} levels')})" if count else levels
