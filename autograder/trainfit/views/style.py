"""One look for every figure: readable without colour, on light and dark pages, with alt text."""

import base64
import html
import io
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ParamSpec

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

# Okabe and Ito's colours. Each has a hatch, a dash and a marker too, so none stands alone.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#555555")
HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx", "----", "oo")
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)), (0, (1, 3)))
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
INK, FAINT, ALARM = "#222222", "#777777", "#B00020"
BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.9}  # behind a label
LIMIT: dict[str, Any] = {"color": ALARM, "linestyle": (0, (7, 3)), "linewidth": 1.2}  # a budget
WIDTH, HEIGHT = 7.6, 3.7  # inches
_MARGIN = 0.1  # inches, so that on a dark page no label touches the edge
_TITLE_CHARACTERS = 82

_STYLE = {
    "figure.facecolor": "white",  # opaque, so that a dark theme cannot swallow the labels
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": _MARGIN * 0.7,
    "figure.constrained_layout.w_pad": _MARGIN,
    "figure.titlesize": 11,
    "figure.titleweight": "bold",
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "hatch.linewidth": 0.5,
    "legend.columnspacing": 1.3,
    "legend.frameon": False,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.8,
    "lines.markersize": 4.5,
}

_P = ParamSpec("_P")


@dataclass(frozen=True)
class Picture:
    """A finished figure. It shows itself when it ends a notebook cell."""

    png: bytes = field(repr=False)
    alt: str

    def html(self) -> str:
        source = f"data:image/png;base64,{base64.b64encode(self.png).decode()}"
        return f'<img src="{source}" alt="{html.escape(self.alt)}" style="max-width: 100%">'

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        data = {"image/png": base64.b64encode(self.png).decode(), "text/plain": self.alt}
        # JupyterLab drops an image's alt text, but keeps that of HTML.
        return data | {"text/html": self.html()}, {"image/png": {"alt": self.alt}}


def styled(draw: Callable[_P, Picture]) -> Callable[_P, Picture]:
    """Run a drawing function in the course's style, whatever the notebook's own settings."""

    @wraps(draw)
    def in_style(*args: _P.args, **kwargs: _P.kwargs) -> Picture:
        with matplotlib.style.context(["default", _STYLE]):
            return draw(*args, **kwargs)

    return in_style


def new_figure(height: float = HEIGHT, **grid: Any) -> tuple[Figure, Any]:
    """A figure and its axes, unknown to pyplot. `grid` goes to `Figure.subplots`."""
    figure = Figure(figsize=(WIDTH, height))
    return figure, figure.subplots(**grid)


def headline(figure: Figure, title: str) -> None:
    figure.suptitle(textwrap.fill(title, _TITLE_CHARACTERS), x=_MARGIN / WIDTH, ha="left")


def legend(figure: Figure, keys: Sequence[Any] | None = None) -> None:
    """A key under the plot, in as few rows as fit. By default it lists whatever has a label."""
    if keys is None:
        keys = [key for axes in figure.axes for key in axes.get_legend_handles_labels()[0]]
    for rows in range(1, len(keys) + 1):
        drawn = figure.legend(handles=keys, loc="outside lower center", ncols=-(-len(keys) // rows))
        if rows == len(keys) or drawn.get_window_extent().width < 0.97 * figure.bbox.width:
            return
        drawn.remove()


def label_bars(axes: Axes, bars: BarContainer, labels: Sequence[str], *, limits: bool) -> None:
    """Labels at the bars' tips, or in a column at the right where `limits` would cross them."""
    if not limits:
        axes.bar_label(bars, labels, padding=4)
        return
    column = axes.secondary_yaxis("right")
    column.set_yticks(range(len(labels)), labels)
    column.tick_params(length=0)
    column.spines["right"].set_visible(False)


def picture(figure: Figure, alt: str) -> Picture:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return Picture(buffer.getvalue(), alt)


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def fill_style(index: int) -> dict[str, Any]:
    index %= len(COLOURS)
    return {"facecolor": COLOURS[index], "hatch": HATCHES[index], "edgecolor": "white"}
