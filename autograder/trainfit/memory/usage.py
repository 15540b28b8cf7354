"""What the meter found: plain data, with no tensor in it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from trainfit.callsite import Line
from trainfit.units import format_bytes


class Role(StrEnum):
    PARAMETERS = "parameters"  # and buffers
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    ACTIVATIONS = "activations"  # results that autograd recorded, or kept for backward
    TEMPORARIES = "temporaries"  # everything else


class Phase(StrEnum):
    FORWARD = "forward"  # anything outside the other two
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Point(NamedTuple):
    """Memory just after one allocation or release."""

    event: int
    phase: Phase
    total: int
    by_role: tuple[int, ...]  # in the order of Role


@dataclass(frozen=True)
class Snapshot:
    """The tensors alive at one moment."""

    total: int
    by_role: dict[Role, int]
    by_line: dict[Line, int]  # the lines that made them, largest first


@dataclass(frozen=True)
class Usage:
    at_peak: Snapshot
    at_end: Snapshot
    peak_event: int
    peak_phase: Phase
    timeline: tuple[Point, ...]
    marks: tuple[tuple[int, str], ...] = ()
    budget: int | None = None
    refused: int | None = None  # the last request that went past the budget
    refused_after: int = 0  # the event that it followed

    @property
    def peak(self) -> int:
        return self.at_peak.total

    def __str__(self) -> str:
        rows = [f"peak {format_bytes(self.peak)} ({self.peak_phase})"]
        rows += [_row(size, role) for role, size in self.at_peak.by_role.items() if size]
        lines = list(self.at_peak.by_line.items())[:5]
        if lines:
            rows += ["made by", *(_row(size, str(line)) for line, size in lines)]
        return "\n".join(rows)


def _row(size: int, label: str) -> str:
    return f"{format_bytes(size):>13}  {label}"
