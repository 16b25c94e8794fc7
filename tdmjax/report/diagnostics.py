"""Figures of the data and of the model's fit to them."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from tdmjax.diagnostics.cohort_summary import LAST_OCCASION, dose_unit
from tdmjax.report import canvas
from tdmjax.report.canvas import Look, plain
from tdmjax.report.selection import (
    at_best_settings,
    by_name,
    display_of,
    divided,
    focus,
    some,
    table_of,
    where,
)
from tdmjax.runner.result import Result

_LEVEL_COLOURS = {"peak": canvas.VERMILION, "mid": canvas.GREEN, "trough": canvas.BLUE}
_BOX = ("p5", "q1", "median", "q3", "p95")
_MOST_PANELS = 8
# More points than this are drawn as an image, which keeps the file small.
_MOST_VECTOR_POINTS = 500


def occasions(result: Result) -> Figure:
    """Doses and levels by occasion: medians, quartiles, and 5th and 95th percentiles."""
    table = some(table_of(result, "occasions"), "doses or levels")
    drawn = {name: c for name, c in _LEVEL_COLOURS.items() if (table["quantity"] == name).any()}
    legend = [
        (name, Patch(facecolor=(colour, 0.35), edgecolor=colour)) for name, colour in drawn.items()
    ]
    figure, (doses, levels) = canvas.panels([2.2], 2, legend=legend)
    display, dose = display_of(result), table[~table["quantity"].isin(_LEVEL_COLOURS)]
    unit = dose_unit(next(iter(dose["unit"]), ""), display)
    _boxes(doses, divided(dose, unit.size, *_BOX), 0, 0.5, canvas.MUTED)
    for i, (name, colour) in enumerate(drawn.items()):
        own = divided(where(table, quantity=name), display.levels.size, *_BOX)
        _boxes(levels, own, 0.26 * (i - (len(drawn) - 1) / 2), 0.2, colour)
    for axes, text in ((doses, unit.heading("Dose")), (levels, display.levels.heading("Level"))):
        canvas.set_ticks(axes.xaxis, range(1, table["occasion"].max() + 1))
        axes.xaxis.set_major_formatter(FuncFormatter(_occasion_name))
        axes.set(xlim=(0.4, table["occasion"].max() + 0.6), ylim=(0, None))
        canvas.label(axes, "Occasion", text)
    if dose.empty:
        doses.set_axis_off()
        doses.text(
            0.5, 0.5, "No repeated doses", transform=doses.transAxes, ha="center", size=canvas.TEXT
        )
    return figure


def _occasion_name(occasion: float, _: object) -> str:
    return f"{occasion:g}+" if occasion == LAST_OCCASION else f"{occasion:g}"


def _boxes(axes: Axes, rows: pd.DataFrame, shift: float, width: float, colour: str) -> None:
    x, median = rows["occasion"].to_numpy() + shift, rows["median"].to_numpy()
    left, right = x - width / 2, x + width / 2
    canvas.rectangles(axes, left, right, rows["q1"], rows["q3"], (colour, 0.35), colour)
    for ends in (("p5", "q1"), ("q3", "p95")):
        axes.plot(*canvas.uprights(x, *(rows[end] for end in ends)), color=colour, linewidth=0.8)
    across = canvas.uprights(median, left, right)[::-1]
    axes.plot(*across, color=colour, linewidth=1.6, solid_capstyle="butt")


def agreement(result: Result, model: str | None = None) -> Figure:
    """Forecast against observed level for each method, on log scales, with the line of identity."""
    sample = where(table_of(result, "forecast_sample"), model=focus(result, model)["model"])
    rows = some(at_best_settings(sample, result, 1), "sample of forecasts")
    unit = display_of(result).levels
    rows = divided(rows, unit.size, "observed", "forecast")
    methods, styles = by_name(rows)[:_MOST_PANELS], canvas.method_styles(result.metrics["method"])
    columns = 3 if len(methods) in (1, 2, 3, 5, 6) else 4
    heights = [(canvas.WIDTH - 0.45) / columns - 0.32] * -(-len(methods) // columns)
    figure, axes = canvas.panels(
        heights, columns, gaps=(0.32, 0.62), count=len(methods), titled=True
    )
    limits = _log_limits(rows)
    for i, (panel, own) in enumerate(zip(axes, methods, strict=True)):
        _cloud(panel, own, limits, styles[own["method"].iloc[0]].colour)
        x = unit.heading("Observed") if i + columns >= len(methods) else ""
        y = "" if i % columns else unit.heading("Forecast")
        panel.tick_params(labelleft=bool(y))
        canvas.label(panel, x, y, plain(own["name"].iloc[0], 72 // columns))
    return figure


def _log_limits(rows: pd.DataFrame) -> tuple[float, float]:
    """Wide enough for all but the wildest, which are drawn at the edge."""
    values = rows[["observed", "forecast"]].where(lambda values: values > 0)
    low, high = some(values.stack().dropna(), "level above zero").quantile([0.002, 0.999])
    return max(low, values["observed"].min() / 4) / 1.25, high * 1.25


def _cloud(axes: Axes, rows: pd.DataFrame, limits: tuple[float, float], colour: str) -> None:
    points = (np.clip(rows[name].to_numpy(), *limits) for name in ("observed", "forecast"))
    dense = len(rows) > _MOST_VECTOR_POINTS
    look: Look = {
        "ms": 1.7 if dense else 2.8,
        "alpha": float(np.clip(9 / len(rows) ** 0.5, 0.15, 0.7)),
    }
    axes.plot(*points, "o", color=colour, mew=0, rasterized=dense, clip_on=False, **look)
    axes.plot(limits, limits, color=canvas.MUTED, linewidth=0.7)
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    for axis in (axes.xaxis, axes.yaxis):
        canvas.log_ticks(axis)


def etas(result: Result, model: str | None = None) -> Figure:
    """Conventional MAP estimates of each random effect, against its prior. Default: all models."""
    rows = some(where(table_of(result, "etas"), model=model), "random effects")
    several = rows["model"].nunique() > 1
    labels = [plain(f"{row.model}  {row.eta}" if several else row.eta) for row in rows.itertuples()]
    prior: Look = {"color": canvas.INK, "linewidth": 0.8}
    legend = [("estimates", Patch(color=canvas.SKY)), ("prior", Line2D([], [], **prior))]
    height = len(rows) * float(np.clip(3 / len(rows), 0.36, 0.9))
    figure, (axes,) = canvas.panels([height], 1, left=canvas.room_for(labels) + 0.3, legend=legend)
    z = np.linspace(-4, 4, 61)
    for i, row in enumerate(rows.itertuples()):
        bins = where(result.eta_bins, model=row.model, eta=row.eta)
        density = (bins["n"] / row.n / (bins["high"] - bins["low"])).to_numpy()
        scale = 0.86 / max(density.max(), 0.4)
        edges = np.column_stack([bins["low"], bins["high"]]).ravel()
        axes.fill_between(edges, -i, np.repeat(scale * density, 2) - i, color=canvas.SKY, lw=0)
        axes.plot(z, scale * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - i, **prior)
        note = f"shrinkage {row.shrinkage:.0f}%".replace("-", "\N{MINUS SIGN}")
        axes.text(4, 0.35 - i, note, ha="right", size=canvas.SMALL + 0.5, color=canvas.INK)
    axes.set(xlim=(-4.05, 4.05), ylim=(0.92 - len(rows), 1))
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    canvas.label_rows(axes, labels, 0.35 - np.arange(len(rows)))
    canvas.label(axes, "Random effect (SDs of its prior)")
    return figure


def vpc(result: Result, model: str | None = None) -> Figure:
    """The prediction-corrected visual predictive check of one model, or by default of each."""
    rows = some(where(table_of(result, "vpc"), model=model), "predictive check")
    times, levels = display_of(result).times, display_of(result).levels
    rows = divided(rows, times.size, "time", "time_low", "time_high")
    rows = divided(rows, levels.size, "observed", "simulated", "low", "high")
    models = list(rows.groupby("model", sort=False))
    columns = 2 if len(models) == 4 else min(len(models), 3)
    legend = [
        ("observed median", Line2D([], [], **_observed(50))),
        ("observed 5% and 95%", Line2D([], [], **_observed(5))),
        ("simulated median", Patch(color=_simulated(50), linewidth=0)),
        ("simulated 5% and 95%", Patch(color=_simulated(5), linewidth=0)),
    ]
    heights = [2.6 if columns == 1 else 1.8] * -(-len(models) // columns)
    figure, axes = canvas.panels(
        heights, columns, gaps=(0.42, 0.7), legend=legend, count=len(models), titled=True
    )
    for i, (panel, (name, own)) in enumerate(zip(axes, models, strict=True)):
        _percentiles(panel, own)
        x = times.heading("Time since the dose began") if i + columns >= len(models) else ""
        y = levels.heading("Prediction-corrected level" if columns == 1 else "Corrected level")
        canvas.label(panel, x, "" if i % columns else y, plain(str(name), 72 // columns))
    return figure


def _observed(percentile: int) -> Look:
    dashes, width = ("-", 1.4) if percentile == 50 else ((0, (3, 2)), 0.9)
    return {"color": canvas.INK, "ls": dashes, "lw": width, "marker": "o", "ms": 2.5 + width / 2}


def _simulated(percentile: int) -> tuple[str, float]:
    return (canvas.ORANGE, 0.5) if percentile == 50 else (canvas.SKY, 0.35)


def _percentiles(axes: Axes, rows: pd.DataFrame) -> None:
    """Correcting by a prediction near zero gives huge values, which must not set the scale."""
    highest = rows[["observed", "high"]].to_numpy().max()
    top = min(1.05 * highest, 4 * where(rows, percentile=50)["simulated"].max())
    beyond = rows["time"][rows["observed"] > top].unique()
    axes.plot(beyond, np.full(len(beyond), top), "^", color=canvas.INK, ms=4.5, clip_on=False)
    for percentile in rows["percentile"].unique():
        own = where(rows, percentile=percentile)
        edges = _bin_edges(own)
        canvas.rectangles(
            axes, edges[:-1], edges[1:], own["low"], own["high"], _simulated(percentile)
        )
        axes.plot(own["time"].to_numpy(), own["observed"].to_numpy(), **_observed(percentile))
    axes.set(xlim=(0, None), ylim=(0, top))
    if canvas.needs_log_scale(rows["time"]):
        axes.set(xscale="log", xlim=(rows["time"].min() / 1.6, edges[-1]))
        canvas.log_ticks(axes.xaxis)


def _bin_edges(bins: pd.DataFrame) -> np.ndarray:
    """Halfway between neighbours. A long tail of late levels does not stretch the last bin."""
    low, middle, high = (bins[name].to_numpy() for name in ("time_low", "time", "time_high"))
    margin = 0.02 * middle[-1] + 0.01
    last = min(high[-1], 2 * middle[-1] - low[-1]) + margin
    return np.concatenate([[low[0] - margin], (high[:-1] + low[1:]) / 2, [last]])
