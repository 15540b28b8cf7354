"""Replay allocations and releases into a timeline and the make-up of the peak.

A block's role can be learnt after it was made (a gradient starts as a temporary), so the replay
waits as long as it can. Past a limit, old events are folded into a thinned timeline, which keeps
the history of a long run small.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from trainfit.callsite import Line
from trainfit.memory.usage import Phase, Point, Role, Snapshot, Usage

FOLD_AFTER_EVENTS = 50_000
FOLDED_POINTS = 4_000

_COLUMN = {role: column for column, role in enumerate(Role)}


class Block(weakref.ref[Any]):
    """One allocation. It refers weakly to its storage, and calls back when that dies."""

    __slots__ = ("key", "line", "phase", "role", "size")
    key: int
    line: Line | None
    phase: Phase
    role: Role
    size: int


Event = tuple[Block, int, Phase]  # the size is negative for a release


@dataclass
class _Replay:
    events: int = 0
    points: list[Point] = field(default_factory=list)
    live: dict[int, Block] = field(default_factory=dict)
    peak: Point = Point(0, Phase.FORWARD, 0, (0,) * len(Role))  # noqa: RUF009
    live_at_peak: list[Block] = field(default_factory=list)

    def after(self, events: list[Event]) -> "_Replay":
        by_role = list(_snapshot(self.live.values()).by_role.values())
        points = []
        for number, (block, change, phase) in enumerate(events, self.events + 1):
            by_role[_COLUMN[block.role]] += change
            points.append(Point(number, phase, sum(by_role), tuple(by_role)))
        peak = max([self.peak, *points], key=attrgetter("total"))
        live_at_peak = self.live_at_peak
        if peak is not self.peak:
            live_at_peak = list(_apply(self.live, events[: peak.event - self.events]).values())
        live = _apply(self.live, events)
        return _Replay(self.events + len(events), self.points + points, live, peak, live_at_peak)


class History:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self._folded = _Replay()

    def __len__(self) -> int:
        return self._folded.events + len(self.events)

    def fold(self) -> None:
        events, self.events = self.events, []
        self._folded = folded = self._folded.after(events)
        folded.points = _thin(folded.points, folded.events // FOLDED_POINTS + 1)

    def usage(self) -> Usage:
        replay = self._folded.after(self.events[:])
        return Usage(
            at_peak=_snapshot(replay.live_at_peak),
            at_end=_snapshot(replay.live.values()),
            peak_event=replay.peak.event,
            peak_phase=replay.peak.phase,
            timeline=tuple(replay.points),
        )

    def trace(self) -> list[tuple[int, int]]:
        """Every event as (the block's number, its bytes, negative when it is released)."""
        if self._folded.events:
            raise ValueError(
                f"Only runs of under {FOLD_AFTER_EVENTS:,} allocations and releases keep a trace. "
                "Measure fewer steps."
            )
        numbers: dict[int, int] = {}
        return [(numbers.setdefault(id(b), len(numbers)), change) for b, change, _ in self.events]


def _apply(live: dict[int, Block], events: list[Event]) -> dict[int, Block]:
    live = dict(live)
    for block, change, _ in events:
        if change > 0:
            live[id(block)] = block
        else:
            del live[id(block)]
    return live


def _snapshot(blocks: Iterable[Block]) -> Snapshot:
    by_role = dict.fromkeys(Role, 0)
    by_line: Counter[Line] = Counter()
    for block in blocks:
        by_role[block.role] += block.size
        if block.line is not None:
            by_line[block.line] += block.size
    return Snapshot(sum(by_role.values()), by_role, dict(by_line.most_common()))


def _thin(points: list[Point], stride: int) -> list[Point]:
    """Keep the highest point of every `stride` events, so that no peak is lost."""
    highest: dict[int, Point] = {}
    for point in points:
        bucket = point.event // stride
        if bucket not in highest or point.total > highest[bucket].total:
            highest[bucket] = point
    return list(highest.values())
