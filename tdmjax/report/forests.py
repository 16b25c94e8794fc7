"""Forest plots: estimates with their 95% intervals, one row for each method, model or stratum."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from tdmjax.registry import CONVENTIONAL_ALL, KALMAN, REFERENCES
from tdmjax.report import canvas
from tdmjax.report.canvas import Look, Style, plain
from tdmjax.report.selection import (
    at_best_settings,
    display_of,
    focus,
    in_level_unit,
    matched,
    one_for_each_method,
    one_of_two,
    scored,
    some,
    stratum_names,
    table_of,
    where,
    with_enough_patients,
    without_population,
)
from tdmjax.runner.result import Result
from tdmjax.variants import SETTINGS, method_order, scheme_order

MOST_ROWS = 24
_MOST_SERIES = 9


class _Panel(NamedTuple):
    column: str
    label: str
    reference: float | None = None


_ERRORS = (_Panel("rbias", "rBias (%)", 0), _Panel("rrmse", "rRMSE (%)"))


def forest(result: Result, model: str | None = None, levels: str | None = None) -> Figure:
    """rBias and rRMSE by method, under every scheme or under one. Default: the leading model."""
    focus(result, model, levels)
    return _by_method(result, where(scored(result), levels=levels), model, _ERRORS)


def differences(result: Result, model: str | None = None) -> Figure:
    """Differences from the MAP that saw the same levels, but for `population`."""
    rows = without_population(matched(table_of(result, "comparisons")))
    rows = rows.assign(starred=rows["reference"] == CONVENTIONAL_ALL)
    figure = _by_method(result, rows, model, _differences("MAP"))
    if where(rows, model=focus(result, model)["model"])["starred"].any():
        canvas.footnote(figure, f"* against {CONVENTIONAL_ALL}")
    return figure


def schemes(result: Result, model: str | None = None) -> Figure:
    """A peak, a mid or a trough alone against two levels, paired on the same forecasts."""
    return _by_method(
        result, without_population(one_of_two(result)), model, _differences("two levels")
    )


def _differences(reference: str) -> list[_Panel]:
    return [
        _Panel(f"{name.lower()}_diff", f"Difference in {name} from {reference} (points)", 0)
        for name in ("rBias", "rRMSE")
    ]


def calibration(result: Result, model: str | None = None) -> Figure:
    """How many levels fell inside the 90% forecast intervals, and the CRPS."""
    metrics = in_level_unit(scored(result), result).reindex(
        columns=result.metrics.columns.union(["coverage", "crps"])
    )
    panels = [_Panel("coverage", "Levels inside the 90% interval (%)", 90)]
    if metrics["crps"].notna().any():
        panels.append(_Panel("crps", display_of(result).levels.heading("CRPS")))
    figure = _by_method(result, metrics.dropna(subset="coverage"), model, panels)
    low, high = figure.axes[0].get_xlim()
    figure.axes[0].set_xlim(min(low, 85), max(high, 95))  # or tenths of a point would look grave
    return figure


def ranking(result: Result, levels: str | None = None) -> Figure:
    """Every model and method on the levels that all of them forecast, the best model first."""
    rows = one_for_each_method(result, "ranking", levels=focus(result, None, levels)["levels"])
    return _by_series(result, some(rows, "ranking").assign(row=rows["model"]))


def strata(result: Result, model: str | None = None, levels: str | None = None) -> Figure:
    """rBias and rRMSE in each stratum of `by`."""
    rows = one_for_each_method(result, "strata", **focus(result, model, levels))
    rows = some(rows[rows["n"] > 0], "strata")
    return _by_series(result, stratum_names(rows, result))


def _by_method(
    result: Result, rows: pd.DataFrame, model: str | None, panels: Sequence[_Panel]
) -> Figure:
    """A row for each method, in which the schemes differ by marker."""
    rows = with_enough_patients(where(rows, model=focus(result, model)["model"]), result)
    rows = some(at_best_settings(rows, result), "such scores")
    schemes = sorted(rows["levels"].unique(), key=scheme_order)[:_MOST_SERIES]
    colours = canvas.method_styles(result.metrics["method"])
    styles = [
        canvas.scheme_style(scheme, colours[method].colour)
        for method, scheme in zip(rows["method"], rows["levels"], strict=True)
    ]
    keys = {s: (f"{plain(s)} levels fitted", canvas.scheme_style(s)) for s in schemes}
    names = rows["name"] + np.where(rows.get("starred", False), " *", "")
    return _draw(rows.assign(row=names, series=rows["levels"], style=styles), keys, panels)


def _by_series(result: Result, rows: pd.DataFrame) -> Figure:
    """Methods side by side in each row. One with a grid of settings is at its model's best."""
    styles = canvas.method_styles(result.metrics["method"])
    tuned = rows.filter(SETTINGS).notna().any(axis=1) & ~rows["method"].isin(REFERENCES)
    rows = rows.assign(
        series=rows["method"].where(~tuned, rows["method"] + ", best setting"),
        style=[
            styles[method]._replace(filled=method != KALMAN or not grid)
            for method, grid in zip(rows["method"], tuned, strict=True)
        ],
    )
    series = rows.drop_duplicates("series").head(_MOST_SERIES).itertuples()
    ordered = sorted(series, key=lambda one: method_order(one.method))
    return _draw(rows, {one.series: (plain(one.series), one.style) for one in ordered}, _ERRORS)


def _draw(
    rows: pd.DataFrame, series: dict[str, tuple[str, Style]], panels: Sequence[_Panel]
) -> Figure:
    rows = rows[rows["series"].isin(series)]
    position, names = pd.factorize(rows["row"])
    slot = rows["series"].map({name: i for i, name in enumerate(series)}).to_numpy(float)
    rows = rows.assign(y=position + 0.8 * ((slot + 0.5) / len(series) - 0.5))[position < MOST_ROWS]
    labels = [plain(name) for name in names[:MOST_ROWS]]
    figure, axes = canvas.panels(
        [len(labels) * max(0.085 * len(series) + 0.05, 0.26)],
        len(panels),
        left=canvas.room_for(labels) + 0.25,
        gaps=(0.3, 0),
        legend=[(text, style.key()) for text, style in series.values()],
    )
    for own, panel in zip(axes, panels, strict=True):
        _stripes(own, len(labels))
        _estimates(own, rows, panel)
    canvas.label_rows(axes[0], labels, range(len(labels)))
    return figure


def _stripes(axes: Axes, rows: int) -> None:
    corners = np.array([[0, -0.5], [1, -0.5], [1, 0.5], [0, 0.5]])
    stripes = [corners + np.array([0, row]) for row in range(0, rows, 2)]
    across = axes.get_yaxis_transform()
    look: Look = {"facecolors": canvas.STRIPE, "linewidths": 0, "zorder": 0}
    axes.add_collection(PolyCollection(stripes, transform=across, **look), autolim=False)
    axes.set_ylim(rows - 0.5, -0.5)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=canvas.FAINT, linewidth=0.4)


def _estimates(axes: Axes, rows: pd.DataFrame, panel: _Panel) -> None:
    y, styles = rows["y"].to_numpy(), rows["style"].tolist()
    value, low, high = (rows[panel.column + end].to_numpy() for end in ("", "_low", "_high"))
    known = np.flatnonzero(np.isfinite(low + high))
    intervals = [[(low[i], y[i]), (high[i], y[i])] for i in known]
    colours = [styles[i].colour for i in known]
    axes.add_collection(LineCollection(intervals, colors=colours, linewidths=1.0))
    for style in dict.fromkeys(styles):
        own = np.array([each == style for each in styles])
        axes.plot(value[own], y[own], linestyle="none", zorder=3, **style.marks())
    if panel.reference is not None:
        axes.axvline(panel.reference, color=canvas.MUTED, linewidth=0.8, zorder=1)
    canvas.label(axes, x=panel.label)
