"""Make PyTorch training correct, and make it fit in GPU memory.

Names load on first use, so that commands with no need of torch start at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainfit import views, workloads
    from trainfit.checks import expect
    from trainfit.devices import device
    from trainfit.memory import measure
    from trainfit.views.feedback import check

__version__ = "0.1.0"
__all__ = ["check", "device", "expect", "measure", "views", "workloads"]

_HOMES = {
    "check": "trainfit.views.feedback:check",
    "device": "trainfit.devices:device",
    "expect": "trainfit.checks.expect",
    "measure": "trainfit.memory:measure",
    "views": "trainfit.views",
    "workloads": "trainfit.workloads",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainfit' has no attribute {name!r}")
    module_name, _, attribute = _HOMES[name].partition(":")
    module = import_module(module_name)
    globals()[name] = getattr(module, attribute) if attribute else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
