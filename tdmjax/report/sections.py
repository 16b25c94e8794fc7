"""What the report says, in order. A section with nothing to show is left out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from tdmjax.report import curves, diagnostics, forests, tables
from tdmjax.report.canvas import render
from tdmjax.report.methods_text import methods_text
from tdmjax.report.selection import (
    FEWEST_LEVELS,
    VARIANT,
    NothingToShowError,
    focus,
    models_in_order,
    optional,
    standings,
    table_of,
    thinned,
    where,
)
from tdmjax.report.tables import DIFFERENCES, ERRORS, LEVELS, METHOD, Table, by_scheme, tabulate
from tdmjax.report.wording import counted
from tdmjax.studies.predictive_check import REPLICATES
from tdmjax.studies.result import Result

_MOST_SUMMARISED = 12
_LEFT_OFF = (
    f"The population method, which fits no level, and estimates from under {FEWEST_LEVELS} levels "
    "are left off where there are others."
)


class Picture(NamedTuple):
    name: str
    caption: str
    svg: bytes


Block = Picture | Table | str | None


def sections(result: Result) -> dict[str, list[Block]]:
    writers = {
        "Cohort": _cohort,
        "Models": _models,
        "Forecast error": _errors,
        "Paired differences": _differences,
        "Fixed settings": _settings,
        "Lead time and strata" if len(optional(result, "strata")) else "Lead time": _subgroups,
        "Agreement": _agreement,
        "Regression": _regression,
        "Model checks": _model_checks,
        "Failures": _failures,
        "Methods": methods_text,
    }
    if result.manifest["command"] == "sweep":
        writers = {"Fixed settings": _settings, **writers}
    written = {title: _blocks(writer, result) for title, writer in writers.items()}
    return {title: blocks for title, blocks in written.items() if blocks}


def _blocks(writer: Callable[[Result], Any], result: Result) -> list[Block]:
    blocks = []
    with suppress(NothingToShowError):
        for block in writer(result):
            blocks.append(block)
    return [block for block in blocks if block]


def _picture(draw: Callable[..., Figure], result: Result, caption: str, **options: Any) -> Block:
    try:
        return Picture(draw.__name__, caption, render(draw(result, **options), "svg"))
    except NothingToShowError:
        return None


def summary(result: Result) -> Table | None:
    """Each method of the leading model, to stand under the answer."""
    if not result.metrics["n"].any():
        return None
    chosen = focus(result, None)
    paired = result.comparisons[result.comparisons["method"] != "conventional"]
    paired = paired.drop(columns=["n", "patients"])
    rows = thinned(where(result.metrics, **chosen), result, 1).merge(paired, "left", VARIANT)
    caption = (
        f"Each method on every level that it forecast, with {chosen['model']} and "
        f"{by_scheme(chosen)}. {_intervals(result, 'Brackets')}Δ is paired with conventional. "
        "A fixed setting is the best on these same patients."
    )
    rows = rows[rows["n"] > 0].assign(unranked=lambda rows: rows["method"] == "first-order")
    rows = rows.sort_values(["unranked", "rrmse"]).head(_MOST_SUMMARISED)
    return (
        tabulate(caption, rows, [METHOD, LEVELS, *ERRORS, DIFFERENCES[1]])
        if len(rows) > 1
        else None
    )


def _intervals(result: Result, marks: str = "Lines") -> str:
    return f"{marks} are 95% intervals. " * bool(result.manifest["settings"]["bootstrap"])


def _sampled(result: Result, name: str) -> str:
    """A sentence if the table rests on a sample."""
    manifest, size = result.manifest, result.manifest.get("sampled_patients", {}).get(name, 0)
    whole = (
        manifest["cohort"]["used"]["patients"]
        if "cohort" in manifest
        else result.metrics["patients"].max()
    )
    return f" From a sample of {size:,} of the {whole:,} patients." * bool(size < whole)


def _cohort(result: Result) -> Iterator[Block]:
    described, manifest = table_of(result, "characteristics"), result.manifest
    counts = [tables.figure(name.capitalize(), name) for name in ("patients", "courses", "rows")]
    caption = "From the rows read to the levels forecast, in the whole cohort."
    yield tabulate(caption, tables.flow(manifest), [tables.words("Step", "step"), *counts], "flow")
    caption = "Patients, treatment and levels. Each course of treatment counts once."
    yield tables.characteristics(described, caption + _sampled(result, "characteristics"))
    caption = (
        "Daily dose before each occasion, and the levels measured on it. Boxes show the median and "
        "quartiles, and whiskers the 5th and 95th percentiles."
    )
    yield _picture(diagnostics.occasions, result, caption + _sampled(result, "occasions"))


def _models(result: Result) -> Iterator[Block]:
    yield tables.models(result.manifest)
    ranked = standings(result)
    if "rank" not in ranked or ranked["model"].nunique() < 2:
        return
    shared = f"on the {counted(ranked['n'].iloc[0], 'level')} that all of them forecast"
    caption = f"Models and methods {shared}, with {by_scheme(ranked.iloc[0])}. {_intervals(result)}"
    yield _picture(forests.ranking, result, caption)
    behind = tables.estimate("Behind the first, points", "rrmse_diff")
    columns = [
        tables.figure("Rank", "rank"),
        tables.words("Model", "model"),
        METHOD,
        *ERRORS,
        behind,
    ]
    yield tabulate(
        f"The ranking, {shared}.", thinned(ranked, result, 1), columns, "ranking", folded=True
    )
    yield f"Below, a figure of one model shows {models_in_order(result)[0]}. The tables cover all."


def _per_model(result: Result, rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    return ((model, where(rows, model=model)) for model in models_in_order(result))


def _errors(result: Result) -> Iterator[Block]:
    chosen, metrics = focus(result, None), thinned(result.metrics, result)
    caption = (
        f"Bias and error by method, with {chosen['model']}. {_intervals(result)}A negative rBias "
        "means forecasts that are too low. Each scheme has its own set of levels."
    )
    yield _picture(forests.forest, result, caption)
    counts = [LEVELS, tables.figure("Patients", "patients"), tables.figure("Failed", "failed")]
    for model, rows in _per_model(result, metrics):
        caption = f"rBias and rRMSE with {model}."
        yield tabulate(caption, rows, [METHOD, *counts, *ERRORS], "metrics", by_scheme, True)
    if "mpe" in metrics:
        rows, columns = where(metrics, levels=chosen["levels"]), [METHOD, *tables.OTHER_METRICS]
        caption = f"Other metrics, with {by_scheme(chosen)}."
        yield tabulate(caption, rows, columns, "metrics", lambda row: row["model"], True)


def _differences(result: Result) -> Iterator[Block]:
    rows = result.comparisons
    rows = thinned(rows[(rows["n"] > 0) & (rows["method"] != "conventional")], result)
    caption = (
        f"Each method less conventional MAP, with {focus(result, None)['model']}, on the levels "
        f"that both forecast. {_intervals(result)}An rRMSE left of zero favours the method."
    )
    yield _picture(forests.differences, result, f"{caption} {_LEFT_OFF}")
    for model, own in _per_model(result, rows):
        caption, columns = (
            f"Differences from conventional with {model}.",
            [METHOD, LEVELS, *DIFFERENCES],
        )
        yield tabulate(caption, own, columns, "comparisons", by_scheme, True)


def _settings(result: Result) -> Iterator[Block]:
    """Curves are all that a sweep is for, so there every model has its own."""
    models = models_in_order(result)
    band = " The band is a 95% interval." * bool(_intervals(result))
    captions = {
        curves.coefficient_curve: "the flattening coefficient, where 1 is conventional MAP",
        curves.variance_curve: "the Kalman filter's process variance",
    }
    for rank, model in enumerate(models if result.manifest["command"] == "sweep" else models[:1]):
        for draw, setting in captions.items():
            caption = f"Error with {model} against {setting}.{band}"
            if isinstance(picture := _picture(draw, result, caption, model=model), Picture):
                yield picture._replace(name=picture.name + f"_{rank + 1}" * bool(rank))
    yield tables.best(result.best, folded=len(result.best) > _MOST_SUMMARISED)


def _subgroups(result: Result) -> Iterator[Block]:
    chosen = focus(result, None)
    setting = f"with {chosen['model']} and {by_scheme(chosen)}. {_intervals(result)}"
    caption = f"Error by time from the last fitted level to the forecast one, {setting}"
    yield _picture(
        curves.lead_time, result, f"{caption}Methods are set slightly apart. {_LEFT_OFF}"
    )
    strata = thinned(where(table_of(result, "strata"), levels=chosen["levels"]), result, 1)
    crowded = len(strata[["by", "stratum"]].drop_duplicates()) > forests.MOST_ROWS
    which = f"the first {forests.MOST_ROWS} strata" if crowded else "each stratum"
    yield _picture(forests.strata, result, f"Error in {which}, {setting}")
    for model, rows in _per_model(result, strata):
        caption, columns = f"Strata with {model}.", [METHOD, LEVELS, *ERRORS]
        yield tabulate(caption, rows, columns, "strata", "{0[by]} {0[stratum]}".format, True)


def _agreement(result: Result) -> Iterator[Block]:
    model = focus(result, None)["model"]
    caption = (
        f"Forecast against observed level with {model}, on log scales. Points under the line are "
        "forecasts that were too low; any beyond the axes lie on the edge."
    )
    yield _picture(diagnostics.agreement, result, caption + _sampled(result, "forecast_sample"))
    caption = (
        f"Calibration with {model}. A 90% forecast interval should hold 90% of measured levels. "
        f"A lower continuous ranked probability score (CRPS) is better. {_intervals(result)}"
    )
    yield _picture(forests.calibration, result, caption)


def _regression(result: Result) -> Iterator[Block]:
    if (regression := table_of(result, "regression")).empty:
        return
    yield (
        "Estimates are in percentage points, from mixed models with a random intercept for each "
        "patient. Each variable is fitted alone, and the significant ones are then adjusted for "
        "each other. Report the 95% interval in brackets: it and p are robust to clustering by "
        "patient. The model's own interval takes all forecasts of one level as independent."
    )
    for rank, (model, rows) in enumerate(_per_model(result, regression)):
        for response in ("relative_error", "absolute_relative_error"):
            caption = f"Regression of {response.replace('_', ' ')} with {model}."
            yield tables.regression(rows, response, caption, folded=rank > 0 or len(rows) > 100)


def _model_checks(result: Result) -> Iterator[Block]:
    caption = (
        "Prediction-corrected visual predictive check. Boxes hold 95% of each percentile over "
        f"{REPLICATES} cohorts simulated from the model, with these doses and covariates. A point "
        "outside its box is a sign of misfit. A triangle marks one above the scale. Censored "
        "levels are left out."
    )
    yield _picture(diagnostics.vpc, result, caption + _sampled(result, "vpc"))
    caption = (
        "Random effects from conventional MAP, one estimate for each case. Shrinkage is 1 less "
        "their SD over the prior's: near 100%, the levels say little about that parameter; below "
        "zero, the estimates spread wider than the model expects. The end bins take all that lie "
        "beyond them."
    )
    yield _picture(diagnostics.etas, result, caption + _sampled(result, "etas"))


def _failures(result: Result) -> Iterator[Block]:
    yield tables.failures(result.failures) or "No forecast failed."
