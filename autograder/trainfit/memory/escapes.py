"""Notice work that the meter cannot see: in other threads, and in NumPy or plain Python."""

import threading
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from trainfit.memory import internals
from trainfit.patching import wrapped
from trainfit.units import KiB

_EXPORTS = {
    *(torch.Tensor.numpy, torch.Tensor.__array__),
    *(torch.Tensor.tolist, torch.Tensor.__dlpack__),
}
_HARMLESS_EXPORT = 4 * KiB  # labels, losses and the like


@dataclass
class Escapes:
    other_thread: bool = False
    python_peak: int = 0  # of NumPy and Python, from when real data first left torch


@contextmanager
def watch_escapes() -> Iterator[Escapes]:
    escapes = Escapes()

    def note_thread(*_: Any) -> None:
        # CUDA's own backward thread inherits the meter, so it does not count.
        escapes.other_thread |= not internals.in_dispatch_mode()

    def backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note_thread()
        return run(*args, **kwargs)

    def start(original: Callable[..., Any], thread: threading.Thread) -> None:
        run = thread.run

        def watched() -> None:
            with _AnyOperator(escapes):
                run()

        thread.run = watched  # type: ignore[method-assign]
        original(thread)

    with ExitStack() as stack:
        stack.enter_context(wrapped(threading.Thread, "start", start))
        # Threads that began earlier show themselves by calling a model, or backward.
        stack.enter_context(register_module_forward_pre_hook(note_thread))
        stack.enter_context(internals.around_backward(backward))
        exports = _Exports()
        stack.enter_context(internals.everywhere(exports))
        try:
            yield escapes
        finally:
            escapes.python_peak = exports.finish()


class _AnyOperator(internals.DispatchMode):
    def __init__(self, escapes: Escapes) -> None:
        super().__init__()
        self._escapes = escapes

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._escapes.other_thread = True
        return func(*args, **(kwargs or {}))


class _Exports(TorchFunctionMode):
    """Starts tracemalloc, which is slow, only once it has something to find."""

    def __init__(self) -> None:
        super().__init__()
        self._exported = 0
        self._traced_before: int | None = None
        self._was_tracing = tracemalloc.is_tracing()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _EXPORTS and self._traced_before is None and args[0].is_floating_point():
            self._exported += args[0].nbytes
            if self._exported > _HARMLESS_EXPORT:
                tracemalloc.start()
                tracemalloc.reset_peak()
                self._traced_before = tracemalloc.get_traced_memory()[0]
        return func(*args, **(kwargs or {}))

    def finish(self) -> int:
        if self._traced_before is None:
            return 0
        peak = tracemalloc.get_traced_memory()[1] - self._traced_before
        if not self._was_tracing:
            tracemalloc.stop()
        return peak
