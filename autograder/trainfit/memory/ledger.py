"""Keep count of live storages, and refuse the one that does not fit."""

import torch

from trainfit.callsite import Line
from trainfit.memory import internals
from trainfit.memory.history import FOLD_AFTER_EVENTS, Block, History
from trainfit.memory.usage import Phase, Role
from trainfit.units import format_bytes

GRAIN = 512  # CUDA's caching allocator rounds every request up to a multiple of this
# Bound once, for the path that every release takes.
_backward_pass_id = internals.backward_pass_id
_FORWARD, _BACKWARD, _TEMPORARIES = Phase.FORWARD, Phase.BACKWARD, Role.TEMPORARIES


def rounded(size: int) -> int:
    return -(-size // GRAIN) * GRAIN


class Ledger:
    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self.current = 0
        self.peak = 0
        self.refused: int | None = None
        self.refused_after = 0
        self.history = History()
        self.blocks: dict[int, Block] = {}  # by the id of the storage
        self.undecided: tuple[Block, Block] | None = None
        self._released_since: list[Block] = []
        self._phase = Phase.FORWARD
        self._open = True

    def add(
        self,
        storage: torch.UntypedStorage,
        role: Role,
        phase: Phase,
        line: Line | None,
        may_replace: Block | None = None,
    ) -> None:
        """Count a storage until it dies. With `may_replace`, the count waits for `settle`."""
        block = Block(storage, self._release)
        block.key = key = id(storage)
        block.size = rounded(storage.nbytes())
        block.role, block.phase, block.line = role, phase, line
        if may_replace is not None and may_replace.size == block.size:
            self.undecided = (block, may_replace)
        else:
            if self.budget is not None:
                del storage  # or the traceback of a refusal would keep it alive
                self.require(block.size)
            self._charge(block)
        self.blocks[key] = block

    def forget(self, storage: torch.UntypedStorage) -> Block | None:
        """Stop counting a storage that lives on without its bytes."""
        self.settle()
        block = self.blocks.get(id(storage))
        if block is not None:
            self._release(block)
        return block

    def settle(self, enforce: bool = True) -> None:
        """Decide on a result that, unobserved, autograd would have written in place.

        If the block that it may replace has died since, the two never lived side by side.
        """
        if self.undecided is None:
            return
        (block, replaced), self.undecided = self.undecided, None
        released, self._released_since = self._released_since, []
        if any(other is replaced for other in released):
            released = [other for other in released if other is not replaced]
            self._credit(replaced)
        try:
            if enforce:
                self.require(block.size)
        except torch.OutOfMemoryError:
            self.blocks.pop(block.key, None)
            released = [other for other in released if other is not block]
            raise
        else:
            self._charge(block)
        finally:
            for other in released:
                self._credit(other)

    def require(self, size: int) -> None:
        """Raise as CUDA would, unless `size` more bytes fit the budget."""
        if self.budget is None or self.current + size <= self.budget:
            return
        self.refused, self.refused_after = size, len(self.history)
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {format_bytes(size)}. "
            f"GPU 0 has a total capacity of {format_bytes(self.budget)} "
            f"of which {format_bytes(self.budget - self.current)} is free. "
            f"Of the allocated memory {format_bytes(self.current)} is allocated by PyTorch, "
            "and 0 bytes is reserved by PyTorch but unallocated. "
            "(This is trainfit's virtual GPU: its capacity is the budget given to measure.)"
        )

    def close(self) -> None:
        self._open = False
        self.blocks.clear()

    def _charge(self, block: Block) -> None:
        if not (size := block.size):
            return
        self._phase = phase = block.phase
        self.current = current = self.current + size
        if current > self.peak:
            self.peak = current
        events = self.history.events
        events.append((block, size, phase))
        if len(events) >= FOLD_AFTER_EVENTS:
            self.history.fold()

    @internals.never_compiled
    def _release(self, block: Block) -> None:
        if not self._open or self.blocks.get(block.key) is not block:
            return
        del self.blocks[block.key]
        if self.undecided is None:
            self._credit(block)
        else:
            self._released_since.append(block)

    def _credit(self, block: Block) -> None:
        if not (size := block.size):
            return
        if _backward_pass_id() != -1:
            self._phase = _BACKWARD
            # It outlived the forward pass only because backward needed it.
            if block.phase is _FORWARD and block.role is _TEMPORARIES:
                block.role = Role.ACTIVATIONS
        self.current -= size
        self.history.events.append((block, -size, self._phase))
