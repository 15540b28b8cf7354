import contextlib

import matplotlib
import pytest
import torch

from trainfit import measure, views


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
