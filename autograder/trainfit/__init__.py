"""Make PyTorch training correct, and make it fit in GPU memory.

Names load on first use, so that commands with no need of torch start at once.
"""

from typing import TYPE_CHECKING

from trainfit.lazy import lazy_names

if TYPE_CHECKING:
    from trainfit import views, workloads
    from trainfit.checks import expect
    from trainfit.devices import device
    from trainfit.memory.meter import measure
    from trainfit.units import format_bytes
    from trainfit.views.feedback import check

__version__ = "0.1.0"
__all__ = ["check", "device", "expect", "format_bytes", "measure", "views", "workloads"]
__getattr__, __dir__ = lazy_names(
    globals(),
    {
        "trainfit.checks": ["expect"],
        "trainfit.devices": ["device"],
        "trainfit.memory.meter": ["measure"],
        "trainfit.units": ["format_bytes"],
        "trainfit.views.feedback": ["check"],
    },
)
