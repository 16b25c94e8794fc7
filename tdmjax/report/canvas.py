"""What all figures share: colours, type, and a layout worked out in inches.

Nothing here uses pyplot or a layout engine, which would draw each figure twice.
"""

import io
import warnings
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple, TypeAlias

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

WIDTH = 7.2
"""Inches: a journal's full page."""
INK, MUTED, FAINT, STRIPE = "#1f2933", "#5f6b76", "#c9d0d6", "#f3f5f7"
BLUE, SKY, VERMILION, GREEN, ORANGE = "#0072b2", "#56b4e9", "#d55e00", "#009e73", "#e69f00"
TEXT, SMALL = 8.5, 7.5

_LONGEST_LABEL = 34
_INCHES_PER_LETTER = 0.072
_LEGEND_LINE = 0.19
# Times that span a greater ratio than this go on a log scale.
_WIDEST_LINEAR = 12
_SAVING: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tdmjax",
    "pdf.fonttype": 42,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
}


Look: TypeAlias = dict[str, Any]
"""Keywords that say how matplotlib draws something."""
_LEGEND: Look = {"frameon": False, "fontsize": SMALL + 0.5, "labelcolor": INK}
_LEGEND |= {"handlelength": 1.7, "handletextpad": 0.5, "columnspacing": 1.5}


class Style(NamedTuple):
    """Each colour comes with a marker, so that neither is needed to tell series apart."""

    colour: str
    marker: str
    filled: bool = True

    def marks(self, size: float = 4.2) -> Look:
        face = self.colour if self.filled else "white"
        return {"color": self.colour, "marker": self.marker, "ms": size, "mfc": face, "mew": 0.8}

    def key(self) -> Line2D:
        return Line2D([], [], linewidth=1.1, **self.marks())


# The palettes of Okabe and Ito, and for other methods of Paul Tol: both suit colour-blind readers.
_METHODS = {
    "population": Style("#8a939b", "X"),
    "first-order": Style("#cc79a7", "P"),
    "conventional": Style(INK, "o"),
    "conventional-all": Style("#8c6d31", ">"),
    "flattened": Style(SKY, "v"),
    "weighted-flattened": Style(BLUE, "^"),
    "posterior": Style(GREEN, "D"),
    "kalman": Style(VERMILION, "s"),
}
_OTHERS = [*map(Style, [ORANGE, "#332288", "#999933", "#882255", "#44aa99"], "p<dh*")]
_SCHEME_MARKERS = {"all": "o", "peak": "^", "mid": "D", "trough": "v"}


def method_styles(methods: Iterable[str]) -> dict[str, Style]:
    others = sorted(set(methods) - set(_METHODS))
    return _METHODS | dict(zip(others, cycle(_OTHERS)))


def scheme_style(scheme: str, colour: str = MUTED) -> Style:
    return Style(colour, _SCHEME_MARKERS.get(scheme, "s"), filled=scheme == "all")


def plain(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's text as a label: on one line, of bounded length, and never read as mathematics."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
    return text.replace("$", r"\$")


def room_for(labels: Iterable[str]) -> float:
    """Inches that the longest of these labels takes."""
    return _INCHES_PER_LETTER * max(map(len, labels), default=0)


class NotebookFigure(Figure):
    """A figure that a notebook can show without pyplot."""

    def _repr_svg_(self) -> str:
        return render(self, "svg").decode()


def render(figure: Figure, form: str) -> bytes:
    """The figure as a file, with its text kept as text and no date."""
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(form)
    with mpl.rc_context(_SAVING), warnings.catch_warnings():
        if form == "svg":  # the reader's own fonts supply the glyphs
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format=form, dpi=200, metadata=undated)
    return file.getvalue()


def panels(
    heights: Sequence[float],
    columns: int,
    *,
    left: float = 0.62,
    gaps: tuple[float, float] = (0.7, 0.62),
    legend: Sequence[tuple[str, Artist]] = (),
    count: int | None = None,
    titled: bool = False,
) -> tuple[Figure, list[Axes]]:
    """A grid with rows of these heights and `gaps` across and down, in inches, under a legend."""
    labels = [label for label, _ in legend]
    across = _legend_columns(labels)
    top = 0.12 + 0.17 * titled + (_LEGEND_LINE * -(-len(legend) // across) + 0.08) * bool(legend)
    height = top + sum(heights) + gaps[1] * (len(heights) - 1) + 0.5
    width = (WIDTH - left - 0.15 - gaps[0] * (columns - 1)) / columns
    figure, boxes = NotebookFigure(figsize=(WIDTH, height), facecolor="white"), []
    for row, own in enumerate(heights):
        bottom = height - top - sum(heights[: row + 1]) - row * gaps[1]
        starts = (left + column * (width + gaps[0]) for column in range(columns))
        boxes += [(x / WIDTH, bottom / height, width / WIDTH, own / height) for x in starts]
    if legend:
        keys = [key for _, key in legend]
        figure.legend(keys, labels, loc="upper center", ncols=across, **_LEGEND)
    return figure, [_styled(figure.add_axes(box)) for box in boxes[:count]]


def _legend_columns(labels: list[str]) -> int:
    """All on one line if they fit, or else in even columns."""
    if sum(0.9 * room_for([label]) + 0.45 for label in labels) < WIDTH:
        return max(len(labels), 1)
    lines = -(-len(labels) // max(int(WIDTH / (room_for(labels) + 0.45)), 1))
    return -(-len(labels) // lines)


def _styled(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set(color=MUTED, linewidth=0.6)
    axes.tick_params(labelsize=SMALL, color=MUTED, labelcolor=INK, length=2.5, width=0.6, pad=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_plain_numbers())
    # Left to place its labels and title, matplotlib would measure every tick to do so.
    axes.set_title("", y=1.0)
    box, (width, height) = axes.get_position(), axes.figure.bbox_inches.size  # type: ignore[union-attr]
    axes.xaxis.set_label_coords(0.5, -0.24 / (box.height * height))
    axes.yaxis.set_label_coords(-0.45 / (box.width * width), 0.5)
    return axes


def _plain_numbers() -> FuncFormatter:
    return FuncFormatter(
        lambda value, _: f"{round(value, 12) + 0:g}".replace("-", "\N{MINUS SIGN}")
    )


def label(axes: Axes, x: str = "", y: str = "", title: str = "") -> None:
    axes.set_xlabel(x, fontsize=TEXT, color=INK)
    axes.set_ylabel(y, fontsize=TEXT, color=INK)
    if title:
        axes.set_title(title, fontsize=TEXT, color=INK, loc="left", y=1.0, pad=4, weight="bold")


def footnote(figure: Figure, text: str) -> None:
    """A note in the lower left corner, under the labels of the rows."""
    figure.text(
        0.01, 0.04, text, transform=figure.dpi_scale_trans, va="bottom", size=SMALL, color=MUTED
    )


def set_ticks(axis: Any, positions: Sequence[float]) -> None:
    """Plain numbers at these positions, and no minor ticks, of which a log scale has dozens."""
    axis.set_major_locator(FixedLocator(list(positions)))
    axis.set_major_formatter(_plain_numbers())
    axis.set_minor_locator(NullLocator())


def log_ticks(axis: Any) -> None:
    low, high = axis.get_view_interval()
    steps = [1, 2, 5] if high < 30 * low else [1, 3] if high < 1000 * low else [1]
    decades = 10 ** np.arange(np.floor(np.log10(low)), np.log10(high))
    set_ticks(axis, [tick for tick in np.outer(decades, steps).ravel() if low <= tick <= high])


def needs_log_scale(times: Any) -> bool:
    return 0 < times.min() < times.max() / _WIDEST_LINEAR


def label_rows(axes: Axes, labels: Sequence[str], positions: Iterable[float]) -> None:
    """Text beside the axes, which costs a fraction of what ticks do."""
    beside = axes.get_yaxis_transform() + ScaledTranslation(-0.08, 0, axes.figure.dpi_scale_trans)
    for text, y in zip(labels, positions, strict=True):
        axes.text(0, y, text, transform=beside, ha="right", va="center", size=TEXT - 0.3, color=INK)


def uprights(x: Any, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates of one broken line that draws a stroke from `low` to `high` at each `x`."""
    gap = np.full(len(x), np.nan)
    return np.column_stack([x, x, gap]).ravel(), np.column_stack([low, high, gap]).ravel()


def rectangles(
    axes: Axes, left: Any, right: Any, low: Any, high: Any, face: Any, edge: str = "none"
) -> None:
    corners = np.array([[left, low], [right, low], [right, high], [left, high]], float)
    look: Look = {"facecolors": [face], "edgecolors": edge, "linewidths": 0.7}
    axes.add_collection(PolyCollection(list(corners.transpose(2, 0, 1)), **look))
