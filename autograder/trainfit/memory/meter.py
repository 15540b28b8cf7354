"""`measure`: one meter for every device, and a virtual GPU when it has a budget."""

import gc
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainfit import devices
from trainfit.callsite import Line
from trainfit.memory import self_test
from trainfit.memory.cuda_rules import cuda_rules as follow_cuda_rules
from trainfit.memory.ledger import Ledger
from trainfit.memory.tracer import Tracer, TracerBesideCompiler
from trainfit.memory.usage import Phase, Point, Role, Usage
from trainfit.patching import wrapped
from trainfit.units import parse_bytes


class Meter:
    """The result of `measure`. Read it inside the block, or after."""

    def __init__(
        self, budget: int | None, device: torch.device, flops: bool, cuda_rules: bool
    ) -> None:
        self.budget = budget
        self.device = device
        self._ledger, self._host = Ledger(budget), Ledger()
        tracer = Tracer if cuda_rules else TracerBesideCompiler
        self._tracer = tracer(self._ledger, self._host, device.type == "cuda", flops)
        self._counts_flops = flops
        self._cuda_rules = cuda_rules
        self._marks: list[tuple[int, str]] = []
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._undo: ExitStack | None = None

    @property
    def peak(self) -> int:
        """The most bytes that were alive at once."""
        self._ledger.settle(enforce=False)
        return self._ledger.peak

    @property
    def current(self) -> int:
        """The bytes alive now; after the block, those that were alive at its end."""
        self._ledger.settle(enforce=False)
        return self._ledger.current

    @property
    def host_peak(self) -> int:
        """The peak of tensors on the host, where the host is told from the device."""
        return self._host.peak

    @property
    def flops(self) -> int:
        """Floating-point operations in matrix products, convolutions and attention."""
        if not self._counts_flops:
            raise ValueError("FLOPs were not counted. Use measure(flops=True).")
        return self._tracer.flops

    @property
    def usage(self) -> Usage:
        """All that is known so far, as plain data."""
        self._ledger.settle(enforce=False)
        for optimizer in self._optimizers:
            self._note_state(optimizer)
        usage = self._ledger.history.usage()
        return replace(
            usage,
            marks=tuple(self._marks),
            budget=self.budget,
            refused=self._ledger.refused,
            refused_after=self._ledger.refused_after,
        )

    @property
    def timeline(self) -> tuple[Point, ...]:
        return self.usage.timeline

    @property
    def by_role(self) -> dict[Role, int]:
        """The bytes of each role at the peak."""
        return self.usage.at_peak.by_role

    @property
    def by_line(self) -> dict[Line, int]:
        """The bytes at the peak, by the line of your code that made them, largest first."""
        return self.usage.at_peak.by_line

    @property
    def peak_phase(self) -> Phase:
        return self.usage.peak_phase

    def trace(self) -> list[tuple[int, int]]:
        """Each allocation as (number, bytes), and each release as (number, -bytes), in order."""
        return self._ledger.history.trace()

    def alive(self) -> list[tuple[Line, int]]:
        """The line that made each live storage, and its bytes. Cheap enough for every step."""
        blocks = list(self._ledger.blocks.values())
        return [(block.line, block.size) for block in blocks if block.line is not None]

    def line_of(self, tensor: torch.Tensor) -> Line | None:
        """The line that made this tensor's storage, if it is being counted."""
        block = self._tracer.block_of(tensor)
        return None if block is None else block.line

    def mark(self, label: str) -> None:
        """Label this moment on the timeline."""
        self._marks.append((len(self._ledger.history), label))

    def include(self, *things: nn.Module | Optimizer | torch.Tensor) -> None:
        """Count models, optimizers or tensors made before the block as if made inside it."""
        for thing in things:
            for tensor, role in _tensors_of(thing):
                self._tracer.include(tensor, role)

    def __str__(self) -> str:
        return str(self.usage)

    __repr__ = __str__

    def __enter__(self) -> Self:
        if self._undo is not None:
            raise RuntimeError("A meter measures one block. Call measure() again for another.")
        with ExitStack() as stack:
            self._pause_collector(stack)
            if self._cuda_rules:
                self._follow_cuda(stack)
            hooks = nn.modules.module
            stack.enter_context(hooks.register_module_parameter_registration_hook(self._register))
            stack.enter_context(hooks.register_module_buffer_registration_hook(self._register))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            # FSDP frees and refills its parameters this way, and no operator is involved.
            stack.enter_context(wrapped(torch.UntypedStorage, "resize_", self._resize))
            stack.enter_context(self._tracer)
            self._undo = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._undo is not None
        try:
            self._ledger.settle(enforce=error is None)
            for optimizer in self._optimizers:
                self._note_state(optimizer)
        finally:
            self._ledger.close()
            self._host.close()
            self._undo.close()

    @staticmethod
    def _pause_collector(stack: ExitStack) -> None:
        # When the collector runs is down to chance, and the peak must not be.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)

    def _follow_cuda(self, stack: ExitStack) -> None:
        # The fused inference path of attention is one operator that hides its intermediates.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if self.device.type == "cpu":
            stack.enter_context(follow_cuda_rules())

    def _register(self, module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and not nn.parameter.is_lazy(tensor):
            self._tracer.set_role(tensor, Role.PARAMETERS)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # Backward announces only those gradients that it stores itself, and FSDP's are not.
                self._tracer.set_role(parameter, Role.PARAMETERS)
                self._tracer.set_role(parameter.grad, Role.GRADIENTS)
        self._optimizers.add(optimizer)
        self._tracer.step_code = sys._getframe(1).f_code

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._tracer.step_code = None
        self._note_state(optimizer)

    def _note_state(self, optimizer: Optimizer) -> None:
        for tensor, role in _tensors_of(optimizer):
            self._tracer.set_role(tensor, role)

    def _resize(self, resize: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
        before = storage.nbytes()
        result = resize(storage, size)
        if size != before:
            self._tracer.resized(storage, sys._getframe(1))
        return result


def _tensors_of(thing: Any) -> Iterator[tuple[torch.Tensor, Role]]:
    if isinstance(thing, torch.Tensor):
        yield thing, Role.PARAMETERS if isinstance(thing, nn.Parameter) else Role.TEMPORARIES
    elif isinstance(thing, nn.Module):
        yield from ((x, Role.PARAMETERS) for x in (*thing.parameters(), *thing.buffers()))
        yield from ((p.grad, Role.GRADIENTS) for p in thing.parameters() if p.grad is not None)
    elif isinstance(thing, Optimizer):
        for state in thing.state.values():
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and name != "step":
                    yield value, Role.OPTIMIZER_STATE
    else:
        raise TypeError(
            f"Cannot count a {type(thing).__name__}: give a model, optimizer or tensor."
        )


@cache
def meter_fault() -> str | None:
    """Why the meter cannot be trusted on this torch, if it cannot. It warns of that once."""
    fault = self_test.find_fault(lambda budget: Meter(budget, torch.device("cpu"), False, True))
    if fault:
        warnings.warn(fault, RuntimeWarning, stacklevel=3)
    return fault


def measure(
    budget: int | str | None = None,
    *,
    device: torch.device | str | None = None,
    flops: bool = False,
    cuda_rules: bool = True,
) -> Meter:
    """Count the bytes of the tensors made inside a `with` block, each rounded up to 512.

    budget: bytes, or text such as "64MiB". Going past it raises `torch.OutOfMemoryError`.
    device: whose tensors to count. By default the GPU's where there is one, else the CPU's.
    flops: count floating-point operations too.
    cuda_rules: on a CPU, allocate as CUDA would. Turn it off to leave every result bit-identical.
    """
    meter_fault()
    limit = None if budget is None else parse_bytes(budget)
    kind = device.type if isinstance(device, torch.device) else device and device.partition(":")[0]
    return Meter(limit, devices.device(kind), flops, cuda_rules)
