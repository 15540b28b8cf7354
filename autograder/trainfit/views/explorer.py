"""Controls that redraw a picture."""

import html
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from trainfit.views.style import Picture


def explore(draw: Callable[..., Picture], **choices: Sequence[Any]) -> widgets.VBox:
    """A control for each argument of `draw`, above its picture.

    Numbers get a slider, True and False a box, and anything else a menu. Each control starts at
    the argument's default.
    """
    parameters = inspect.signature(draw).parameters
    controls = {
        name: _control(name, list(options), parameters[name].default)
        for name, options in choices.items()
    }
    # An HTML widget, unlike an Output, does not flicker, and carries the alt text.
    canvas = widgets.HTML()

    def redraw(_: Any = None) -> None:
        try:
            canvas.value = draw(**{name: c.value for name, c in controls.items()}).html()
        except Exception as error:  # a callback's error would otherwise show nowhere
            canvas.value = f"<pre>{html.escape(f'{type(error).__name__}: {error}')}</pre>"

    # The first drawing is not guarded, so that a broken explorer fails its cell.
    canvas.value = draw(**{name: c.value for name, c in controls.items()}).html()
    for control in controls.values():
        control.observe(redraw, "value")
    panel = widgets.Box(
        list(controls.values()), layout={"flex_flow": "row wrap", "margin": "0 0 0.5em 0"}
    )
    return widgets.VBox([panel, canvas])


def _control(name: str, options: list[Any], default: Any) -> widgets.ValueWidget:
    shared = {
        "value": default if default in options else options[0],
        "description": name.replace("_", " "),
        "style": {"description_width": "9em"},
        "layout": {"width": "27em", "margin": "2px"},  # so that all kinds of control line up
    }
    if all(isinstance(option, bool) for option in options):
        return widgets.Checkbox(**shared)
    if all(isinstance(option, int | float) for option in options):
        return widgets.SelectionSlider(options=options, continuous_update=False, **shared)
    return widgets.Dropdown(options=[(str(option), option) for option in options], **shared)
