"""The meter and the virtual GPU.

Names load on first use, because parts of this package must work without importing torch.
"""

from typing import TYPE_CHECKING

from trainfit.lazy import lazy_names

if TYPE_CHECKING:
    from trainfit.memory.meter import Meter, measure
    from trainfit.memory.usage import Phase, Point, Role, Snapshot, Usage

__all__ = ["Meter", "Phase", "Point", "Role", "Snapshot", "Usage", "measure"]
__getattr__, __dir__ = lazy_names(
    globals(),
    {
        "trainfit.memory.meter": ["Meter", "measure"],
        "trainfit.memory.usage": ["Phase", "Point", "Role", "Snapshot", "Usage"],
    },
)
