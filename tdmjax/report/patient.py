"""The plot of one patient: doses, each method's curve among the levels, and clearance."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from tdmjax.diagnostics.patient_curves import Course, Curve
from tdmjax.display import Display
from tdmjax.registry import KALMAN
from tdmjax.report import canvas
from tdmjax.report.canvas import Look, plain
from tdmjax.variants import method_of, method_order, variant_name
from tdmjax.vocabulary import Status

_POINT: Look = {"linestyle": "none", "marker": "o", "ms": 4.6, "mew": 0.9, "zorder": 4}
_ROLES: dict[str, Look] = {
    "earlier": _POINT | {"mfc": canvas.FAINT, "mec": canvas.MUTED},
    "fitted": _POINT | {"mfc": canvas.INK, "mec": canvas.INK},
    "forecast": _POINT | {"mfc": "white", "mec": canvas.INK},
}
_ROLE_NAMES = {
    "earlier": "level not fitted",
    "fitted": "level fitted",
    "forecast": "level to forecast",
}
_CENSORED: Look = _POINT | {"marker": "_", "ms": 11, "color": canvas.INK}
_CUTOFF: Look = {"color": canvas.MUTED, "linewidth": 0.8, "linestyle": (0, (4, 2))}
_LEVELS = ("level", "lower", "upper")
_CLEARANCES = ("clearance", "clearance_lower", "clearance_upper")
_GAP: Look = {"color": canvas.FAINT, "linewidth": 4, "zorder": 0}


def patient_figure(course: Course, display: Display) -> Figure:
    """One panel for each method, all on the same scales, and clearance if the model has one."""
    course, has_clearance = _converted(course, display), course.typical["clearance"].notna().any()
    curves = sorted(course.curves, key=lambda curve: method_order(*method_of(curve.variant)))
    styles = canvas.method_styles(curve.variant.method for curve in curves)
    heights = [0.5, *[float(np.clip(3.6 / max(len(curves), 1), 0.85, 2))] * len(curves)]
    heights += [0.95] if has_clearance else []
    figure, axes = canvas.panels(heights, 1, gaps=(0, 0.27), legend=_legend(course), titled=True)
    doses = course.doses
    sides = doses["time"], doses["time"] + doses["hours"], 0 * doses["amount"], doses["amount"]
    canvas.rectangles(axes[0], *sides, (canvas.MUTED, 0.5), canvas.MUTED)
    axes[0].set_ylim(0, 1.1 * doses["amount"].max() or 1)
    canvas.label(axes[0], y=display.dose, title="Doses")
    for panel, curve in zip(axes[1:], curves, strict=False):
        _method(panel, curve, course.levels, styles[curve.variant.method].colour, display.level)
        panel.set_ylim(0, _highest(course))
    if has_clearance:
        _clearance(axes[-1], course, display.times.name)
    canvas.label(
        axes[-1], display.times.heading("Time from the first record"), axes[-1].get_ylabel()
    )
    for panel in axes:
        panel.axvline(course.cutoff, **_CUTOFF)
        for time in course.restarts:
            panel.axvline(time, **_GAP)
        panel.set_xlim(np.array([-0.01, 1.02]) * course.levels["time"].max())
        panel.yaxis.set_major_locator(
            MaxNLocator(2 if panel is axes[0] else 4, steps=[1, 2, 5, 10])
        )
        panel.tick_params(labelbottom=panel is axes[-1])
    return figure


def _converted(course: Course, display: Display) -> Course:
    hours = display.times.size
    sizes = {"time": hours, "hours": hours, "amount": display.doses.size}
    sizes |= dict.fromkeys(_LEVELS, display.levels.size) | dict.fromkeys(_CLEARANCES, 1 / hours)

    def shown(rows: pd.DataFrame | None) -> pd.DataFrame | None:
        if rows is None:
            return None
        return rows.assign(**{name: rows[name] / sizes[name] for name in sizes if name in rows})

    return course._replace(
        cutoff=course.cutoff / hours,
        restarts=course.restarts / hours,
        doses=shown(course.doses),
        levels=shown(course.levels),
        curves=[x._replace(forecast=shown(x.forecast), fit=shown(x.fit)) for x in course.curves],
        typical=shown(course.typical),
        filtered=shown(course.filtered),
    )


def _legend(course: Course) -> list[tuple[str, Artist]]:
    roles = {role for curve in course.curves for role in curve.roles}
    keys = [(_ROLE_NAMES[role], _ROLES[role]) for role in _ROLES if role in roles]
    keys += [("censored", _CENSORED)] if course.levels["censored"].any() else []
    keys += [("gap of unknown length", _GAP)] if len(course.restarts) else []
    lines: list[tuple[str, Artist]] = [(text, Line2D([], [], **look)) for text, look in keys]
    band = Patch(color=canvas.MUTED, alpha=0.25, linewidth=0)
    has_band = any("lower" in curve.forecast for curve in course.curves)
    lines.append(("cut-off", Line2D([], [], **_CUTOFF)))
    return [*lines, ("90% interval", band)] if has_band else lines


def _highest(course: Course) -> float:
    """Room for every curve, unless one is wild."""
    frames = [frame for curve in course.curves for frame in (curve.forecast, curve.fit)]
    drawn = pd.concat([course.levels[["level"]], *frames]).filter(["level", "upper"]).max().max()
    return 1.08 * (min(drawn, 4 * course.levels["level"].max()) or 1e-3)


def _method(axes: Axes, curve: Curve, levels: pd.DataFrame, colour: str, unit: str) -> None:
    forecast = curve.forecast
    if curve.fit is not None:
        axes.plot(curve.fit["time"], curve.fit["level"], color=colour, linewidth=0.7, alpha=0.55)
    axes.plot(forecast["time"], forecast["level"], color=colour, linewidth=1.1)
    if "lower" in forecast:
        limits = forecast["lower"], forecast["upper"]
        axes.fill_between(forecast["time"], *limits, color=colour, alpha=0.2, linewidth=0)
    groups = [(levels[curve.roles == role], look) for role, look in _ROLES.items()]
    for rows, look in [*groups, (levels[levels["censored"]], _CENSORED)]:
        axes.plot(rows["time"], rows["level"], clip_on=False, **look)
    failure = "" if curve.status == Status.OK else f": no forecast ({curve.status.label})"
    canvas.label(axes, y=unit, title=plain(variant_name(*method_of(curve.variant))) + failure)


def _clearance(axes: Axes, course: Course, time: str) -> None:
    name, unit = (
        ("Clearance", f"L/{time}")
        if course.eliminating.upper() == "CL"
        else (course.eliminating, f"per {time}")
    )
    typical, title = course.typical, f"{name}: typical for these covariates (line)"
    axes.step(typical["time"], typical["clearance"], where="post", color=canvas.MUTED, linewidth=1)
    if (path := course.filtered) is not None:
        style = canvas.method_styles(())[KALMAN]
        limits = canvas.uprights(path["time"], path["clearance_lower"], path["clearance_upper"])
        axes.plot(*limits, color=style.colour, linewidth=1)
        axes.plot(path["time"], path["clearance"], linestyle="none", **style.marks())
        title += ", and filtered after each level, with 90% intervals"
    axes.set_ylim(0, 1.12 * axes.get_ylim()[1])
    canvas.label(axes, y=time and unit, title=title)
