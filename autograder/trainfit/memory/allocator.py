"""A model of PyTorch's CUDA caching allocator: its bookkeeping, with no memory behind it.

The default rules reproduce traces recorded on GPUs. The retry, `max_split_size_mb` and
`expandable_segments` follow PyTorch's documentation and source, and no trace has tested them.
"""

import math
import operator
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count

from trainfit.errors import TrainfitError
from trainfit.units import MiB, format_bytes, parse_bytes

GRAIN = 512
LARGEST_SMALL = 1 * MiB  # requests up to this size have a pool of their own
SMALL_SEGMENT = 2 * MiB
SHARED_SEGMENT = 20 * MiB
OWN_SEGMENT_FROM = 10 * MiB
_ADDRESS_SPACE = 2**50  # of one segment; more than any card, so an expandable one never runs out

Trace = Iterable[tuple[Hashable, int]]


class State(StrEnum):
    LIVE = "live"
    FREE = "free"
    UNMAPPED = "unmapped"  # addresses of an expandable segment with no memory behind them


@dataclass(eq=False)
class Block:
    address: int
    size: int
    state: State
    segment: "Segment" = field(repr=False)
    name: Hashable = None


@dataclass(eq=False)
class Segment:
    """One piece of memory from the driver, cut into blocks in address order."""

    address: int
    small: bool
    stream: int
    blocks: list[Block] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks if block.state is not State.UNMAPPED)


class OutOfMemory(RuntimeError):
    """The model's card is full. The message is worded as PyTorch's is."""


def segment_size(request: int) -> int:
    """What the allocator asks the driver for, when no cached block holds `request` bytes."""
    request = _round_up(request, GRAIN)
    if request <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if request < OWN_SEGMENT_FROM else _round_up(request, 2 * MiB)


class Allocator:
    """One card's allocator. Tensors are known by any names that you give them.

    capacity: bytes, or text such as "64MiB". By default the card has no end.
    addresses: where the driver puts each new segment, which settles ties between equal blocks.
    """

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        max_split_size_mb: int | None = None,
        expandable_segments: bool = False,
        addresses: Iterator[int] | None = None,
    ) -> None:
        if max_split_size_mb is not None and max_split_size_mb * MiB < SHARED_SEGMENT:
            raise TrainfitError(f"max_split_size_mb must be 20 or more, not {max_split_size_mb}.")
        self.capacity = None if capacity is None else parse_bytes(capacity)
        self.segments: list[Segment] = []
        self.live: dict[Hashable, Block] = {}
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.driver_calls = 0  # requests that the cache could not serve
        self.retries = 0  # times that it emptied its cache to make room
        self.refused: int | None = None  # what it last asked the driver for in vain
        self._max_split = math.inf if max_split_size_mb is None else max_split_size_mb * MiB
        self._expandable = expandable_segments
        self._addresses = count(0, _ADDRESS_SPACE) if addresses is None else addresses
        self._pools: defaultdict[tuple[bool, int], list[Block]] = defaultdict(list)

    def malloc(self, name: Hashable, size: int | str, stream: int = 0) -> Block:
        """Give the tensor `name` a block, or raise `OutOfMemory`."""
        wanted = _round_up(parse_bytes(size), GRAIN)
        if name in self.live:
            raise TrainfitError(f"{name!r} is already allocated. Free it, or use another name.")
        if not wanted:
            raise TrainfitError(f"{name!r} has no bytes, and an empty tensor takes no block.")
        block = self._cached(wanted, stream) or self._from_driver(wanted, stream)
        if block is None and self._release_oversized(wanted, stream):
            block = self._from_driver(wanted, stream)
        if block is None:
            self.retries += 1
            self.empty_cache()
            block = self._from_driver(wanted, stream)
        if block is None:
            self.refused = segment_size(wanted)
            raise OutOfMemory(self._refusal(self.refused))
        return self._occupy(block, wanted if self._splits(block, wanted) else block.size, name)

    def free(self, name: Hashable) -> None:
        """Return a tensor's block to the cache. The driver gets nothing back."""
        if name not in self.live:
            raise TrainfitError(f"{name!r} is not allocated, so it cannot be freed.")
        block = self.live.pop(name)
        self.allocated -= block.size
        self._repaint(block, State.FREE)

    def replay(self, trace: Trace) -> "Allocator":
        """Allocate each (name, bytes) and free each (name, -bytes), as in `Meter.trace()`."""
        for name, change in trace:
            if change > 0:
                self.malloc(name, change)
            elif change < 0:
                self.free(name)
        return self

    def empty_cache(self) -> None:
        """Give the driver every wholly free segment, or every wholly free page."""
        for block in [block for pool in self._pools.values() for block in pool]:
            if self._expandable:
                self._unmap(block)
            elif len(block.segment.blocks) == 1:
                self._release(block)

    def restore(
        self, address: int, size: int, small: bool, live: Mapping[int, int], stream: int = 0
    ) -> None:
        """Add a segment from a snapshot. Its `live` blocks, address to size, take those names."""
        segment = self._new_segment(address, size, small, stream, State.FREE)
        for start in sorted(live):
            self._occupy(segment.blocks[-1], live[start], name=start, start=start)

    def _cached(self, size: int, stream: int) -> Block | None:
        pool = self._pools[size <= LARGEST_SMALL, stream]
        fitting = pool[bisect_left(pool, (size, -math.inf), key=_best_first) :]
        if not fitting:
            return None
        block = fitting[0]
        if self._expandable:  # a block that can grow counts as being as large as it can get
            for other in fitting[1:]:
                if _reach(other) >= _reach(block):
                    break
                block = other
        ceiling = self._max_split if size < self._max_split else size + SHARED_SEGMENT
        return block if block.size < ceiling else None

    def _from_driver(self, size: int, stream: int) -> Block | None:
        small = size <= LARGEST_SMALL
        if self._expandable:
            return self._grow(size, small, stream)
        if not self._has_room(segment_size(size)):
            return None
        self.driver_calls += 1
        address = next(self._addresses)
        return self._new_segment(address, segment_size(size), small, stream, State.FREE).blocks[0]

    def _grow(self, size: int, small: bool, stream: int) -> Block | None:
        """Map pages into the first run of unused addresses that is long enough."""
        segment = next((s for s in self.segments if (s.small, s.stream) == (small, stream)), None)
        if segment is None:
            address = next(self._addresses)
            segment = self._new_segment(address, _ADDRESS_SPACE, small, stream, State.UNMAPPED)
        run: list[Block] = []
        for block in segment.blocks:
            run = [] if block.state is State.LIVE else [*run, block]
            long_enough = run and _end(block) - run[0].address >= size
            if long_enough and any(part.state is State.UNMAPPED for part in run):
                break
        start = run[0].address
        end = segment.address + _round_up(start + size - segment.address, _page(segment))
        gaps = [(b, min(_end(b), end)) for b in run if b.state is State.UNMAPPED]
        gaps = [(gap, stop) for gap, stop in gaps if stop > gap.address]
        if not self._has_room(sum(stop - gap.address for gap, stop in gaps)):
            return None
        self.driver_calls += 1
        for gap, stop in gaps:
            self._reserve(stop - gap.address)
            self._repaint(gap, State.FREE, gap.address, stop)
        return segment.blocks[bisect_left(segment.blocks, start, key=_address)]

    def _unmap(self, block: Block) -> None:
        base, page = block.segment.address, _page(block.segment)
        start = base + _round_up(block.address - base, page)
        stop = base + (_end(block) - base) // page * page
        if start < stop:
            self._reserve(start - stop)
            self._repaint(block, State.UNMAPPED, start, stop)

    def _release_oversized(self, size: int, stream: int) -> bool:
        """Release just enough unsplit blocks, which is cheaper than emptying the cache."""
        if self._expandable:
            return False
        pool = self._pools[size <= LARGEST_SMALL, stream]
        oversized = [b for b in pool if b.size >= self._max_split and len(b.segment.blocks) == 1]
        missing = max(size, self._max_split)
        for block in [b for b in oversized if b.size >= missing][:1] or reversed(oversized):
            self._release(block)
            missing -= block.size
            if missing <= 0:
                return True
        return False

    def _splits(self, block: Block, size: int) -> bool:
        if block.segment.small or self._expandable:
            return True
        return size < self._max_split and block.size - size > LARGEST_SMALL

    def _occupy(self, block: Block, size: int, name: Hashable, start: int | None = None) -> Block:
        start = block.address if start is None else start
        block = self.live[name] = self._repaint(block, State.LIVE, start, start + size)
        block.name = name
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def _repaint(
        self, block: Block, state: State, start: int | None = None, stop: int | None = None
    ) -> Block:
        """Give part of a block, or all, a new state, and merge it with unused blocks like it."""
        start, stop = block.address if start is None else start, stop or _end(block)
        segment = block.segment
        blocks = segment.blocks
        first = last = bisect_left(blocks, block.address, key=_address)
        before, after = start - block.address, _end(block) - stop
        if state is not State.LIVE:
            if not before and first > 0 and blocks[first - 1].state is state:
                first -= 1
                start = blocks[first].address
            if not after and last + 1 < len(blocks) and blocks[last + 1].state is state:
                last += 1
                stop = _end(blocks[last])
        painted = Block(start, stop - start, state, segment)
        pieces = [
            Block(block.address, before, block.state, segment),
            painted,
            Block(stop, after, block.state, segment),
        ]
        self._swap(segment, slice(first, last + 1), [piece for piece in pieces if piece.size])
        return painted

    def _swap(self, segment: Segment, old: slice, new: list[Block]) -> None:
        """Replace some of a segment's blocks, and keep its pool of free blocks in step."""
        pool = self._pools[segment.small, segment.stream]
        for block in segment.blocks[old]:
            if block.state is State.FREE:
                del pool[bisect_left(pool, _best_first(block), key=_best_first)]
        segment.blocks[old] = new
        for block in new:
            if block.state is State.FREE:
                insort(pool, block, key=_best_first)

    def _new_segment(
        self, address: int, size: int, small: bool, stream: int, state: State
    ) -> Segment:
        segment = Segment(address, small, stream)
        self._swap(segment, slice(0), [Block(address, size, state, segment)])
        self.segments.append(segment)
        self._reserve(segment.size)
        return segment

    def _release(self, block: Block) -> None:
        self._swap(block.segment, slice(None), [])
        self.segments.remove(block.segment)
        self._reserve(-block.size)

    def _reserve(self, change: int) -> None:
        self.reserved += change
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _has_room(self, size: int) -> bool:
        return self.capacity is None or self.reserved + size <= self.capacity

    def _refusal(self, size: int) -> str:
        assert self.capacity is not None
        return (
            f"CUDA out of memory. Tried to allocate {format_bytes(size)}. "
            f"GPU 0 has a total capacity of {format_bytes(self.capacity)} "
            f"of which {format_bytes(self.capacity - self.reserved)} is free. "
            f"Of the allocated memory {format_bytes(self.allocated)} is allocated by PyTorch, and "
            f"{format_bytes(self.reserved - self.allocated)} is reserved by PyTorch but "
            "unallocated."
        )


_address = operator.attrgetter("address")
_best_first = operator.attrgetter("size", "address")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _end(block: Block) -> int:
    return block.address + block.size


def _page(segment: Segment) -> int:
    return SMALL_SEGMENT if segment.small else SHARED_SEGMENT


def _reach(block: Block) -> int:
    """A block's size, with the unmapped addresses after it."""
    after = bisect_left(block.segment.blocks, _end(block), key=_address)
    following = block.segment.blocks[after : after + 1]
    return block.size + sum(b.size for b in following if b.state is State.UNMAPPED)
