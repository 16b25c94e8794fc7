"""rBias and rRMSE along a setting, and along lead time."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tdmjax.registry import CONVENTIONAL, FLATTENED, KALMAN, SWEEPS, WEIGHTED
from tdmjax.report import canvas
from tdmjax.report.canvas import Look, Style, plain
from tdmjax.report.selection import (
    by_name,
    display_of,
    divided,
    focus,
    one_for_each_method,
    scored,
    some,
    where,
    with_enough_patients,
    without_population,
)
from tdmjax.runner.result import Result
from tdmjax.variants import SETTINGS, scheme_order

_ERRORS = {"rbias": "rBias (%)", "rrmse": "rRMSE (%)"}
_DASHES = {"all": "-", "peak": (0, (5, 1.5)), "mid": (0, (1, 1.5)), "trough": (0, (5, 1.5, 1, 1.5))}
_RING: Look = {"marker": "o", "ms": 8, "mfc": "none", "mew": 1.2, "color": canvas.INK, "ls": "none"}
_LEARNED: Look = {"color": canvas.BLUE, "linewidth": 1.3}
_MOST_MARKERS, _MOST_METHODS = 16, 9


class _Setting(NamedTuple):
    """A column that `methods` fix, and the method that would learn it instead."""

    column: str
    label: str
    methods: tuple[str, ...]
    learner: str
    learned: str


_COEFFICIENT = _Setting(
    "flat_coef", "Flattening coefficient", (FLATTENED, CONVENTIONAL), WEIGHTED, "learned weight"
)
_VARIANCE = _Setting(
    "process_variance", "Process variance (per day)", (KALMAN,), KALMAN, "the filter's own"
)


def coefficient_curve(result: Result, model: str | None = None) -> Figure:
    """Error against the flattening coefficient, where 1 is conventional MAP."""
    return _curve(result, focus(result, model), _COEFFICIENT)


def variance_curve(result: Result, model: str | None = None) -> Figure:
    """Error against the Kalman filter's process variance."""
    return _curve(result, focus(result, model), _VARIANCE)


def setting_curve(result: Result, method: str, model: str | None = None) -> Figure:
    """Error against the swept setting of any built-in method."""
    column = SWEEPS[method].column
    setting = _Setting(column, column.replace("_", " ").capitalize(), (method,), method, "its own")
    return _curve(result, focus(result, model), setting)


def _curve(result: Result, chosen: dict[str, str], setting: _Setting) -> Figure:
    rows = with_enough_patients(where(scored(result), model=chosen["model"]), result)
    main, x = chosen["levels"], setting.column
    grid = rows[rows["method"].isin(setting.methods)].dropna(subset=x).sort_values(x)
    some(grid if grid[x].nunique() > 2 else grid[:0], f"grid of {x}")
    learned = where(
        rows[rows.filter(SETTINGS).isna().all(axis=1)], method=setting.learner, levels=main
    )
    best = where(result.best, method=setting.methods[0], **chosen)[x]
    best = where(grid[grid[x].isin(best)], levels=main)
    colour = canvas.method_styles(result.metrics["method"])[setting.methods[0]].colour
    schemes = sorted(grid["levels"].unique(), key=scheme_order)
    lines = {scheme: _line(scheme, colour if scheme == main else None) for scheme in schemes}
    keys = [(f"{plain(scheme)} levels", look) for scheme, look in lines.items()]
    keys += [("best", _RING)] if len(best) else []
    keys += [(setting.learned, _LEARNED)] if len(learned) else []
    legend = [(text, Line2D([], [], **look)) for text, look in keys]
    figure, axes = canvas.panels([2.2], 2, legend=legend)
    for panel, (name, text) in zip(axes, _ERRORS.items(), strict=True):
        for scheme, look in lines.items():
            _along(panel, where(grid, levels=scheme), x, name, look, band=scheme == main)
        panel.plot(best[x], best[name], **_RING)
        for value in learned[name]:
            panel.axhline(value, **_LEARNED)
        _decades(panel, grid[x])
        canvas.label(panel, setting.label, text)
    return figure


def _line(scheme: str, colour: str | None) -> Look:
    look = {"color": colour, "lw": 1.8} if colour else {"color": canvas.MUTED, "lw": 0.9}
    return look | {"linestyle": _DASHES.get(scheme, "-")}


def _along(axes: Axes, rows: pd.DataFrame, x: str, name: str, look: Look, band: bool) -> None:
    marker = "o" if band and len(rows) <= _MOST_MARKERS else ""
    axes.plot(rows[x], rows[name], marker=marker, ms=3, **look)
    if band:
        limits = rows[f"{name}_low"], rows[f"{name}_high"]
        axes.fill_between(rows[x], *limits, color=look["color"], alpha=0.18, linewidth=0)


def _decades(axes: Axes, values: pd.Series) -> None:
    """A log scale, which becomes linear near 0 if the grid holds it."""
    least, most = values[values > 0].min(), values.max()
    powers = np.arange(np.ceil(np.log10(least) - 1e-9), np.floor(np.log10(most) + 1e-9) + 1)
    ticks = [*10 ** powers[:: len(powers) // 7 + 1]] if len(powers) > 1 else [least, most]
    if values.min() > 0:
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=least, linscale=0.16 * np.log10(most / least) + 0.1)
        axes.set_xlim(-0.15 * least, 1.3 * most)
    canvas.set_ticks(axes.xaxis, [0, *ticks] if values.min() == 0 else ticks)


def lead_time(result: Result, model: str | None = None, levels: str | None = None) -> Figure:
    """Error in bands of lead time, each drawn at its mean."""
    unit = display_of(result).spans
    rows = divided(_bands(result, focus(result, model, levels)), unit.size, "lead_time")
    methods, styles = by_name(rows)[:_MOST_METHODS], canvas.method_styles(result.metrics["method"])
    looks = [_style(own.iloc[0], styles) for own in methods]
    legend = [(plain(own["name"].iloc[0]), s.key()) for own, s in zip(methods, looks, strict=True)]
    figure, axes = canvas.panels([2.3], 2, legend=legend)
    times = rows["lead_time"]
    is_log = canvas.needs_log_scale(times)
    shifts = 0.009 * (np.arange(len(methods)) - (len(methods) - 1) / 2)
    for panel, (name, text) in zip(axes, _ERRORS.items(), strict=True):
        for own, style, shift in zip(methods, looks, shifts, strict=True):
            x = own["lead_time"].to_numpy()
            x = x + shift * (x * np.log(times.max() / times.min()) if is_log else times.max())
            low, high = own[f"{name}_low"].to_numpy(), own[f"{name}_high"].to_numpy()
            panel.plot(*canvas.uprights(x, low, high), color=style.colour, lw=0.7, alpha=0.5)
            panel.plot(x, own[name].to_numpy(), linewidth=1.1, zorder=3, **style.marks())
        if is_log:
            panel.set_xscale("log")
            canvas.log_ticks(panel.xaxis)
        else:
            panel.set_xlim(left=0)
        canvas.label(panel, unit.heading("Lead time"), text)
    axes[0].axhline(0, color=canvas.MUTED, linewidth=0.6, zorder=1)
    return figure


def _bands(result: Result, chosen: dict[str, str]) -> pd.DataFrame:
    """The table counts no patients, but a band with too few is the one without an interval."""
    rows = with_enough_patients(one_for_each_method(result, "lead_time", **chosen), result)
    needed = ["lead_time", "rrmse_low" if rows["rrmse_low"].notna().any() else "rrmse"]
    return without_population(some(rows.dropna(subset=needed), "lead times")).sort_values(
        "lead_time"
    )


def _style(row: pd.Series, styles: dict[str, Style]) -> Style:
    return styles[row["method"]]._replace(filled=pd.isna(row["process_variance"]))
