"""General line and bar charts. A title states the finding, and starts the alt text."""

from collections.abc import Mapping, Sequence

from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from trainfit.views.style import (
    LIMIT,
    MARKERS,
    Picture,
    fill_style,
    headline,
    label_bars,
    legend,
    line_style,
    new_figure,
    picture,
    styled,
)

_FEW_POINTS = 16


@styled
def lines(
    series: Mapping[str, Sequence[float]],
    *,
    title: str,
    xlabel: str,
    ylabel: str,
    x: Sequence[float] | None = None,
    logx: bool = False,
    logy: bool = False,
    level: tuple[str, float] | None = None,
) -> Picture:
    """One line for each series, against `x` or 1, 2, 3... `level` draws a labelled limit."""
    figure, axes = new_figure()
    for index, (name, values) in enumerate(series.items()):
        xs = range(1, len(values) + 1) if x is None else x[: len(values)]
        marker = MARKERS[index % len(MARKERS)] if len(values) <= _FEW_POINTS else ""
        axes.plot(xs, values, label=name, marker=marker, **line_style(index))
    if level is not None:
        axes.axhline(level[1], label=level[0], **LIMIT)
    headline(figure, title)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if logx:
        axes.set_xscale("log")
        if x is not None and len(x) <= _FEW_POINTS:
            axes.set_xticks(x, [f"{value:g}" for value in x])
            axes.xaxis.minorticks_off()
    elif x is None or all(float(value).is_integer() for value in x):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    if logy:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        if high < 10 * low:  # too short a range for powers of ten to label
            axes.yaxis.set_major_locator(MaxNLocator(5))
            axes.yaxis.set_major_formatter(ScalarFormatter())
            axes.yaxis.set_minor_formatter(NullFormatter())
    elif axes.dataLim.y0 >= 0:
        axes.set_ylim(0, 1.06 * axes.dataLim.y1 or 1)
    axes.grid(axis="y")
    if len(series) > 1 or level is not None:
        legend(figure)
    ends = (f"{name} goes from {v[0]:.3g} to {v[-1]:.3g}" for name, v in series.items() if len(v))
    return picture(figure, f"{title}. {ylabel} against {xlabel}: {'; '.join(ends)}.")


@styled
def bars(
    values: Mapping[str, float],
    *,
    title: str,
    xlabel: str,
    number_format: str = "{:.3g}",
    log: bool = False,
    level: tuple[str, float] | None = None,
) -> Picture:
    """One labelled bar for each value. `level` draws a labelled limit."""
    figure, axes = new_figure(height=(1.3 if level is None else 1.65) + 0.36 * len(values))
    drawn = axes.barh(list(values), list(values.values()), height=0.62, log=log, **fill_style(0))
    labels = [number_format.format(value) for value in values.values()]
    label_bars(axes, drawn, labels, limits=level is not None)
    if level is not None:
        axes.axvline(level[1], label=level[0], **LIMIT)
        legend(figure)
    axes.invert_yaxis()
    axes.margins(x=0.15 if level is None else 0.04)
    axes.set_xlabel(xlabel)
    headline(figure, title)
    listing = "; ".join(f"{name} {label}" for name, label in zip(values, labels, strict=True))
    return picture(figure, f"{title}. {xlabel}: {listing}.")
