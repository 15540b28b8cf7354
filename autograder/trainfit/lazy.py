"""Let a package offer names whose modules are imported on first use."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(
    namespace: dict[str, Any], homes: dict[str, list[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`. `homes` lists what each other module supplies."""
    home_of = {name: home for home, names in homes.items() for name in names}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        found = vars(import_module(home_of[name]))
        namespace[name] = found[name] if name in found else import_module(f"{home_of[name]}.{name}")
        return namespace[name]

    return load, lambda: sorted({*namespace, *home_of})
