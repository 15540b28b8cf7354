import contextlib

import matplotlib
import pytest
import torch
from matplotlib.figure import Figure

from trainfit import measure, views


@pytest.fixture
def figures(monkeypatch):
    """The figures behind the pictures that a test draws."""
    saved, save = [], Figure.savefig

    def keep(figure, *args, **kwargs):
        saved.append(figure)
        save(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", keep)
    return saved


def test_a_timeline_describes_itself():
    with measure(device="cpu") as meter:
        torch.nn.Linear(256, 256, bias=False)(torch.ones(256)).sum().backward()
    picture = views.timeline(meter, "One <step>")
    assert picture.png.startswith(b"\x89PNG")
    assert "256.00 KiB parameters, 256.00 KiB gradients" in picture.alt
    assert 'alt="Memory over time. One &lt;step&gt;' in picture.html()


@pytest.mark.parametrize("elements", [0, 10**6])
def test_a_run_that_allocated_nothing_can_be_drawn(elements):
    with measure("1KiB", device="cpu") as meter, contextlib.suppress(torch.OutOfMemoryError):
        torch.zeros(elements)
    assert "peak 0 bytes" in views.timeline(meter).alt
    assert "peak 0 bytes" in views.roles({"empty": meter}, "Nothing").alt


def test_a_timeline_starts_when_the_model_is_built(figures):
    with measure(device="cpu") as meter:
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(20)))
        model(torch.ones(8))
    views.timeline(meter)
    assert figures[0].axes[0].lines[0].get_ydata()[0] == 20 * 512 / 1024


def test_a_run_that_died_building_its_model_is_drawn_whole(figures):
    with measure("2KiB", device="cpu") as meter, contextlib.suppress(torch.OutOfMemoryError):
        torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(20)))
    views.timeline(meter)
    assert figures[0].axes[0].lines[0].get_ydata()[0] <= 512 / 1024


def test_a_long_title_and_a_long_legend_stay_inside_the_figure(figures):
    series = {f"a series with rather a long name, number {n}": [n, 1] for n in range(5)}
    views.lines(series, title="A finding that takes many words. " * 4, xlabel="x", ylabel="y")
    (figure,) = figures
    assert len(figure.legends) == 1
    for part in (*figure.texts, *figure.legends):
        extent = part.get_window_extent()
        assert 0 < extent.x0 < extent.x1 < figure.bbox.width


def test_a_limit_crosses_no_label(figures):
    views.bars({"just under": 7.5}, title="It fits", xlabel="MiB", level=("the card", 7.8))
    (axes,) = figures[0].axes
    (label,) = axes.child_axes[0].get_yticklabels()
    assert label.get_text() == "7.5"
    assert label.get_window_extent().x0 > axes.lines[0].get_window_extent().x1


def test_figures_ignore_the_notebooks_settings_and_leave_them_alone():
    def draw():
        return views.lines({"loss": [3, 2, 1]}, title="It falls", xlabel="step", ylabel="loss")

    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "black"}):
        restyled = draw()
        assert matplotlib.rcParams["font.size"] == 30
    assert restyled == draw()
    assert restyled.alt == "It falls. loss against step: loss goes from 3 to 1."


def test_an_explorer_redraws_and_shows_errors_as_text():
    def draw(rows=2, kind="a", flag=False):
        if kind == "b":
            raise ValueError("<b>no</b>")
        return views.bars({kind: rows}, title=f"{rows} rows, {flag}", xlabel="rows")

    panel, canvas = views.explore(
        draw, rows=[1, 2, 4], kind=["a", "b"], flag=[False, True]
    ).children
    slider, menu, box = panel.children
    assert "2 rows, False" in canvas.value
    slider.value, box.value = 4, True
    assert "4 rows, True" in canvas.value
    menu.value = "b"
    assert canvas.value == "<pre>ValueError: &lt;b&gt;no&lt;/b&gt;</pre>"
