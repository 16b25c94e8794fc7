"""The report: one HTML file, with its figures and tables. An empty section is left out."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tdmjax.diagnostics.vpc import REPLICATES
from tdmjax.evaluation.bootstrap import FEWEST_PATIENTS
from tdmjax.registry import CONVENTIONAL_ALL, FLATTENED, KALMAN, POPULATION, SWEEPS, UNRANKED
from tdmjax.report import curves, diagnostics, forests, tables
from tdmjax.report.answer import answer, trained_here
from tdmjax.report.canvas import render
from tdmjax.report.methods_text import methods_text
from tdmjax.report.selection import (
    NothingToShowError,
    at_best_settings,
    display_of,
    focus,
    in_level_unit,
    matched,
    models_in_order,
    one_for_each_method,
    one_of_two,
    optional,
    ranked_variants,
    stratum_names,
    table_of,
    where,
    with_differences,
    with_enough_patients,
)
from tdmjax.report.tables import DIFFERENCES, ERRORS, LEVELS, METHOD, Table, by_scheme, tabulate
from tdmjax.runner.result import Result
from tdmjax.tables.writing import write_csv
from tdmjax.wording import Row, counted, grouped_notices

_MOST_SUMMARISED = 12
_FEW = f"Estimates from under {FEWEST_PATIENTS} patients are left off, if the cohort has more."
_LEFT_OFF = f"The population method, which fits no level, is not drawn beside others. {_FEW}"
_UNPAIRED = "One level cannot be compared with two: too few patients are known to have had both."
# Named one by one, so that no table of patients can ever be among them.
_SHARED_TABLES = (
    "metrics comparisons schemes best failures ranking strata lead_time regression "
    "characteristics occasions etas eta_bins vpc"
)


class Picture(NamedTuple):
    name: str
    caption: str
    svg: bytes


Element = Picture | Table | str | None


def sections(result: Result) -> dict[str, list[Element]]:
    writers = {
        "Cohort": _cohort,
        "Models": _models,
        "Forecast error": _errors,
        "Paired differences": _differences,
        "One level or two": _schemes,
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


def _blocks(writer: Callable[[Result], Any], result: Result) -> list[Element]:
    blocks = []
    with suppress(NothingToShowError):
        for block in writer(result):
            blocks.append(block)
    return [block for block in blocks if block]


def _picture(draw: Callable[..., Figure], result: Result, caption: str, name: str = "") -> Element:
    try:
        return Picture(name or draw.__name__, caption, render(draw(result), "svg"))
    except NothingToShowError:
        return None


def summary(result: Result) -> Table | None:
    """Each method of the leading model, to stand under the answer."""
    if not result.metrics["n"].any():
        return None
    chosen = focus(result, None)
    rows = with_enough_patients(where(with_differences(result), **chosen), result)
    caption = (
        f"Each method on every level that it forecast, with {chosen['model']} and "
        f"{by_scheme(chosen)}. {_intervals(result, 'Brackets')}Δ is paired with the MAP named "
        f"beside it. A fixed setting is the best on these same patients. {_FEW}"
    )
    rows = at_best_settings(rows, result, 1).assign(unranked=lambda r: r["method"].isin(UNRANKED))
    rows = rows.sort_values(["unranked", "rrmse"]).head(_MOST_SUMMARISED)

    def method(row: Row) -> tables.Cell:
        return tables.Cell(row["name"], "trained here" if trained_here(result, row) else "")

    columns = [METHOD._replace(cell=method), LEVELS, *ERRORS, DIFFERENCES[1], tables.AGAINST]
    return tabulate(caption, rows, columns) if len(rows) > 1 else None


def _intervals(result: Result, marks: str = "Lines") -> str:
    return f"{marks} are 95% intervals. " if result.manifest["settings"]["bootstrap"] else ""


def _sampled(result: Result, name: str, whole: int | None = None) -> str:
    """A sentence if the table rests on a sample of the `whole`: by default, of all patients."""
    manifest, size = result.manifest, result.manifest.get("sampled_patients", {}).get(name, 0)
    whole = whole or (
        manifest["cohort"]["used"]["patients"]
        if "cohort" in manifest
        else result.metrics["patients"].max()
    )
    return f" From a sample of {size:,} of the {whole:,} patients." if size < whole else ""


def _cohort(result: Result) -> Iterator[Element]:
    if "cohort" not in (manifest := result.manifest):
        return
    counts = [tables.figure(name.capitalize(), name) for name in ("patients", "courses", "rows")]
    caption = "From the rows read to the levels scored, in the whole cohort."
    yield tabulate(caption, tables.flow(manifest), [tables.words("Step", "step"), *counts], "flow")
    described, patients = table_of(result, "characteristics"), manifest["counts"]["patients_scored"]
    sampled = _sampled(result, "characteristics", patients)
    caption = (
        f"The {counted(manifest['counts']['courses_scored'], 'course')} with a scored forecast, of "
        f"{counted(patients, 'patient')}: their treatment and levels. Each course counts once."
    )
    yield tables.characteristics(described, caption + sampled)
    dose = "Daily dose" if display_of(result).has_daily_doses else "The dose"
    caption = (
        f"{dose} before each occasion of those courses, and the levels measured on it. Boxes "
        "show the median and quartiles, and whiskers the 5th and 95th percentiles."
    )
    yield _picture(diagnostics.occasions, result, caption + sampled)


def _models(result: Result) -> Iterator[Element]:
    yield tables.models(result.manifest)
    ranked = ranked_variants(result)
    if "rank" not in ranked or ranked["model"].nunique() < 2:
        return
    shared = f"on the {counted(ranked['n'].iloc[0], 'level')} that all of them forecast"
    caption = f"Models and methods {shared}, with {by_scheme(ranked.iloc[0])}. {_intervals(result)}"
    yield _picture(forests.ranking, result, caption)
    place = [tables.figure("Rank", "rank"), tables.words("Model", "model"), METHOD]
    columns = [*place, *ERRORS, tables.estimate("Behind the first, points", "rrmse_diff")]
    rows = at_best_settings(ranked, result, 1)
    yield tabulate(f"The ranking, {shared}.", rows, columns, "ranking", folded=True)
    yield f"Below, a figure of one model shows {models_in_order(result)[0]}. The tables cover all."


def _per_model(result: Result, rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    return ((model, where(rows, model=model)) for model in models_in_order(result))


def _errors(result: Result) -> Iterator[Element]:
    chosen, metrics = focus(result, None), at_best_settings(result.metrics, result)
    caption = (
        f"Bias and error by method, with {chosen['model']}. {_intervals(result)}A negative rBias "
        "means forecasts that are too low. Each scheme has its own set of levels, so compare "
        f"schemes only by their paired differences. {_FEW}"
    )
    yield _picture(forests.forest, result, caption)
    counts = [LEVELS, tables.figure("Patients", "patients"), tables.figure("Failed", "failed")]
    for model, rows in _per_model(result, metrics):
        caption = f"rBias and rRMSE with {model}."
        yield tabulate(caption, rows, [METHOD, *counts, *ERRORS], "metrics", by_scheme, True)
    if "mpe" in metrics:
        rows = in_level_unit(where(metrics, levels=chosen["levels"]), result)
        columns = [METHOD, *tables.other_metrics(display_of(result).level)]
        caption = f"Other metrics, with {by_scheme(chosen)}. {_accuracy(result)}"
        yield tabulate(caption, rows, columns, "metrics", lambda row: row["model"], True)


def _accuracy(result: Result) -> str:
    settings, unit = result.manifest["settings"], display_of(result).levels
    margins = f"{settings['accuracy_relative']:g}% of the level"
    if absolute := settings["accuracy_absolute"]:
        margins = f"{unit.after(f'{absolute:g}')} or {margins}"
    else:
        margins += ", with no absolute margin"
    return f"Accuracy is the share of forecasts within {margins}."


def _differences(result: Result) -> Iterator[Element]:
    rows = at_best_settings(matched(result.comparisons), result)
    caption = (
        "The difference of each method from the MAP that saw the same levels, with "
        f"{focus(result, None)['model']}, on the levels that both forecast. {_intervals(result)}"
        "An rRMSE left of zero favours the method."
    )
    if (rows["method"] == CONVENTIONAL_ALL).any():
        caption += f" {CONVENTIONAL_ALL} itself is paired with conventional."
    yield _picture(forests.differences, result, f"{caption} {_LEFT_OFF}")
    for model, own in _per_model(result, rows):
        caption, columns = f"Differences from MAP with {model}.", [METHOD, LEVELS, *DIFFERENCES]
        yield tabulate(caption, own, [*columns, tables.AGAINST], "comparisons", by_scheme, True)


def _schemes(result: Result) -> Iterator[Element]:
    caption = (
        f"One level against two, with {focus(result, None)['model']}: the same forecasts by the "
        f"same method, where it could fit either. {_intervals(result)}An rRMSE right of zero "
        "favours two levels."
    )
    if table_of(result, "schemes")["n"].any():
        yield _picture(forests.schemes, result, f"{caption} {_LEFT_OFF}") or _UNPAIRED
    size = tables.estimate("Δ absolute error, points", "absolute_diff", "+.1f")
    columns = [METHOD, LEVELS, *DIFFERENCES, size]
    pairings = {
        "One level against two, with {}.": one_of_two(result),
        "Each scheme against all levels, with {}, even where both fitted the same.": result.schemes,
    }
    for caption, rows in pairings.items():
        shown = at_best_settings(rows[(rows["n"] > 0) & (rows["method"] != POPULATION)], result)
        for model, own in _per_model(result, shown):
            yield tabulate(caption.format(model), own, columns, "schemes", by_scheme, True)


def _settings(result: Result) -> Iterator[Element]:
    """Curves are all that a sweep is for, so there every model has its own."""
    models = models_in_order(result)
    band = " The band is a 95% interval." if _intervals(result) else ""
    figures: dict[str, tuple[Callable[..., Figure], str, str]] = {
        name: (partial(curves.setting_curve, method=name), column, f"the {column} of {name}")
        for name, column in ((name, sweep.column) for name, sweep in SWEEPS.items())
    }
    flattening = "the flattening coefficient, where 1 is conventional MAP"
    figures[FLATTENED] = curves.coefficient_curve, "coefficient", flattening
    figures[KALMAN] = curves.variance_curve, "variance", "the Kalman filter's process variance"
    for rank, model in enumerate(models if result.manifest["command"] == "sweep" else models[:1]):
        for draw, name, setting in figures.values():
            caption = f"Error with {model} against {setting}.{band} Each scheme has its own levels."
            file = f"{name}_curve_{rank + 1}" if rank else f"{name}_curve"
            yield _picture(partial(draw, model=model), result, caption, file)
    yield tables.best(result.best, folded=len(result.best) > _MOST_SUMMARISED)


def _subgroups(result: Result) -> Iterator[Element]:
    chosen = focus(result, None)
    setting = f"with {chosen['model']} and {by_scheme(chosen)}. {_intervals(result)}"
    caption = f"Error by time from the last fitted level to the forecast one, {setting}"
    caption += f"Methods are set slightly apart. {_LEFT_OFF}{_untimed(result, chosen)}"
    yield _picture(curves.lead_time, result, caption)
    strata = one_for_each_method(result, "strata", levels=chosen["levels"])
    crowded = len(strata[["by", "stratum"]].drop_duplicates()) > forests.MOST_ROWS
    which = f"the first {forests.MOST_ROWS} strata" if crowded else "each stratum"
    yield _picture(forests.strata, result, f"Error in {which}, {setting}")
    for model, rows in _per_model(result, stratum_names(strata, result)):
        caption, columns = f"Strata with {model}.", [METHOD, LEVELS, *ERRORS]
        yield tabulate(caption, rows, columns, "strata", lambda row: row["row"], True)


def _untimed(result: Result, chosen: dict[str, str]) -> str:
    bands = where(table_of(result, "lead_time"), **chosen)
    count = max(bands["n"][bands["lead_time"].isna()], default=0)
    return f" Not shown, for want of a lead time: {counted(count, 'level')}." if count else ""


def _agreement(result: Result) -> Iterator[Element]:
    model = focus(result, None)["model"]
    caption = (
        f"Forecast against observed level with {model}, on log scales. Points under the line are "
        "forecasts that were too low; any beyond the axes lie on the edge."
    )
    yield _picture(diagnostics.agreement, result, caption + _sampled(result, "forecast_sample"))
    caption = (
        f"Calibration with {model}. A 90% forecast interval should hold 90% of measured levels. "
        f"A lower continuous ranked probability score (CRPS) is better. {_intervals(result)}{_FEW}"
    )
    yield _picture(forests.calibration, result, caption)


def _regression(result: Result) -> Iterator[Element]:
    if (regression := table_of(result, "regression")).empty:
        return
    regression = tables.per_lead_time(regression, display_of(result).slopes)
    yield (
        "Estimates are in percentage points. A method or a scheme is measured by its mean paired "
        "difference, on forecasts that differ in nothing else, and so needs no adjustment. A "
        "method's is pooled over the schemes, and a scheme's over the methods. "
        "Continuous terms come from mixed models with one row for each level and a random "
        "intercept for each patient: each unadjusted, and then the significant ones together. The "
        "95% intervals in brackets, and p, are robust to clustering by patient."
    )
    for rank, (model, rows) in enumerate(_per_model(result, regression)):
        for response in ("relative_error", "absolute_relative_error"):
            caption = f"Regression of {response.replace('_', ' ')} with {model}."
            yield tables.regression(rows, response, caption, folded=rank > 0 or len(rows) > 100)


def _model_checks(result: Result) -> Iterator[Element]:
    caption = (
        "Prediction-corrected visual predictive check. Boxes hold 95% of each percentile over "
        f"{REPLICATES} cohorts simulated from the model, with these doses and covariates. A point "
        "outside its box is a sign of misfit. A triangle marks one above the scale. Measured "
        "and simulated levels alike are held within any quantification limits."
    )
    yield _picture(diagnostics.vpc, result, caption + _sampled(result, "vpc"))
    caption = (
        "Random effects from conventional MAP, one estimate for each case. Shrinkage is 1 minus "
        "their SD over the prior's: near 100%, the levels say little about that parameter; below "
        "zero, the estimates spread wider than the model expects. The end bins take all that lie "
        "beyond them."
    )
    yield _picture(diagnostics.etas, result, caption + _sampled(result, "etas"))


def _failures(result: Result) -> Iterator[Element]:
    yield tables.failures(result.failures) or "No forecast failed."


def write_report(result: Result, folder: Path) -> None:
    """Write report.html, figures/*.svg and tables/*.csv into `folder`."""
    content = sections(result)
    for name in ("figures", "tables"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for block in chain(*content.values()):
        if isinstance(block, Picture):
            (folder / "figures" / f"{block.name}.svg").write_bytes(block.svg)
    _write_tables(result, folder / "tables")
    (folder / "report.html").write_text(_page(result, content), "utf-8")


def _write_tables(result: Result, folder: Path) -> None:
    for name in _SHARED_TABLES.split():
        if name in result.names and len(table := getattr(result, name)):
            write_csv(table, folder / f"{name}.csv")
    if "cohort" in result.manifest:
        write_csv(tables.flow(result.manifest), folder / "flow.csv")


def _page(result: Result, content: Mapping[str, Any]) -> str:
    pages = Environment(
        loader=PackageLoader("tdmjax.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["base64"] = lambda content: b64encode(content).decode()
    return pages.get_template("page.html").render(
        answer=answer(result),
        summary=summary(result),
        sections=content,
        manifest=result.manifest,
        notices=grouped_notices(result.manifest["notices"], result.manifest["models"]),
        remarks=_remarks(result.manifest.get("cohort", {})),
    )


def _remarks(cohort: Mapping[str, Any]) -> list[str]:
    """What reading inferred or flagged."""
    flags = (f"{count:,} flagged: {what}." for what, count in cohort.get("flags", {}).items())
    return [*cohort.get("notes", ()), *flags]
