"""A model's outputs and their errors as two formulas, and the usual error that those may be."""

from collections.abc import Callable, Mapping

import numpy as np

from tdmjax.model.graph import Graph
from tdmjax.model.population import ResidualError
from tdmjax.model.schema import ErrorTable
from tdmjax.model.scope import Scope

_SIZES = ("additive_sd", "proportional_sd", "log_sd")
_PREDICTIONS = np.array([0, 1e-100, *np.logspace(-9, 9, 37), 1e100])

Translate = Callable[[str, str, object], int]
"""From a table's title, a key and its formula to a node."""


def observed(scope: Scope, translate: Translate) -> tuple[int, int]:
    """The prediction in mg/L, and its variance. A level's DVID chooses among several outputs."""
    graph, file, pairs = scope.graph, scope.file, []
    unit = file.units.milligrams_per_litre
    formulas = [output.prediction for output in file.outputs.values()] or [None]
    for formula, (title, error) in zip(formulas, file.errors.items(), strict=True):
        if formula is None:
            scope.uses["outputs"] |= {"V", file.compartments[file.central - 1]}
            prediction = scope.concentration() if "V" in scope.defined else graph.number(1)
            own = graph.scaled(prediction, 1 / unit)
        else:
            prediction = graph.scaled(own := translate(title, "prediction", formula), unit)
        scope.defined["prediction"], error = own, error or ErrorTable()
        variance = _variance(graph, error, own, lambda *key: translate(title, *key))  # noqa: B023
        pairs.append((prediction, graph.scaled(variance, 1 if error.is_log else unit**2)))
    prediction, variance = pairs[0]
    for number, pair in enumerate(pairs[1:], 2):
        is_this = graph.make("equal", graph.add("record", key="DVID"), graph.number(number))
        prediction = graph.make("where", is_this, pair[0], prediction)
        variance = graph.make("where", is_this, pair[1], variance)
    return prediction, variance


def _variance(
    graph: Graph, error: ErrorTable, prediction: int, translate: Callable[[str, object], int]
) -> int:
    if error.variance:
        return translate("variance", error.variance)
    additive, share, log = (translate(key, getattr(error, key)) for key in _SIZES)
    parts = [log] if error.is_log else [additive, graph.make("multiply", share, prediction)]
    parts = [graph.total(parts)] if error.form == "summed-sds" else parts
    return graph.total(graph.make("multiply", part, part) for part in parts)


def usual_error(scope: Scope, prediction: int, variance: int) -> tuple[ResidualError, bool]:
    """The SDs that give this variance at every positive prediction, and whether they do at 0 too.

    A variance that follows anything but the prediction has no such SDs.
    """
    graph, file, unit = scope.graph, scope.file, scope.file.units.milligrams_per_litre
    error = next(iter(file.errors.values())) or ErrorTable()
    form = "log" if error.is_log else error.form or "summed-variances"
    sds = [getattr(error, key) for key in _SIZES]
    if len(file.errors) == 1 and not error.variance and not any(isinstance(x, str) for x in sds):
        return ResidualError(sds[0] * unit, sds[1], sds[2], form), True
    level = graph.add("level")
    own = graph.scaled(level, 1 / unit) if len(file.errors) == 1 else scope.defined["prediction"]
    replacements = {scope.defined["prediction"]: own, prediction: level}
    (formula,) = graph.substituted([variance], replacements)
    if not graph.reads(formula, "covariate", "record", "previous", "multiplier", "state", "time"):
        values = _at_predictions(graph, formula, file.values)
        for found, expected in _candidates(values, error.is_log):
            if found.has_sds and np.allclose(values[1:], expected[1:], rtol=1e-11, atol=1e-150):
                return found, bool(np.isclose(values[0], expected[0], rtol=1e-11, atol=0))
    return ResidualError(0, 0, 0, "log" if error.is_log else "summed-variances"), False


def _at_predictions(graph: Graph, formula: int, thetas: Mapping[str, float]) -> np.ndarray:
    read: dict[str, Callable] = {
        "number": np.float64,
        "theta": lambda name: np.float64(thetas[name]),
    }
    read |= {"level": lambda _: _PREDICTIONS, "factor": lambda _: 1.0}
    with np.errstate(all="ignore"):
        return graph.program([formula]).run(read, np)[0] + 0 * _PREDICTIONS


@np.errstate(all="ignore")
def _candidates(values: np.ndarray, is_log: bool) -> list[tuple[ResidualError, np.ndarray]]:
    sds = np.sqrt(values[[1, -1]]) / [1, _PREDICTIONS[-1]]
    floor, share = (sds * (sds > 1e-50)).tolist()
    if is_log:
        return [(ResidualError(0, 0, floor, "log"), floor**2 + 0 * values)]
    rising = share * _PREDICTIONS
    return [
        (ResidualError(floor, share, 0, "summed-variances"), floor**2 + rising**2),
        (ResidualError(floor, share, 0, "summed-sds"), (floor + rising) ** 2),
    ]
