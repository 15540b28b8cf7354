"""Byte counts, to and from text."""

import math
import numbers
import re

KiB, MiB, GiB = 2**10, 2**20, 2**30

_UNITS = {"": 1, "b": 1, "kib": KiB, "mib": MiB, "gib": GiB, "tib": 2**40}
_UNITS |= {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def parse_bytes(size: float | str) -> int:
    """Read a count of bytes, or text such as "64MiB" (2**20 each) or "1.5 GB" (10**9 each)."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            return int(float(match[1]) * _UNITS[match[2]])
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and 0 <= size < math.inf:
        return int(size)
    raise ValueError(
        f'{size!r} is not a size. Give a count of bytes, 0 or more, or text such as "64MiB".'
    )


def unit_for(size: float) -> tuple[str, int]:
    """The name and the bytes of the largest binary unit that `size` reaches."""
    for name, unit in (("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(size) >= unit:
            return name, unit
    return "bytes", 1


def format_bytes(size: float) -> str:
    """Write a size as PyTorch's own messages do: "512 bytes", "20.00 MiB"."""
    name, unit = unit_for(size)
    return f"{size:.0f} {name}" if unit == 1 else f"{size / unit:.2f} {name}"
