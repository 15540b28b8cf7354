"""Follow calls of modules, and tell of each outermost one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from trainfit.loop import _torch, events
from trainfit.loop.checkpoints import Checkpoints
from trainfit.loop.models import Call, Models
from trainfit.loop.updates import Updates
from trainfit.loop.watch import Original, Watch, here
from trainfit.patching import wrapped


class Forwards:
    def __init__(
        self, watch: Watch, models: Models, checkpoints: Checkpoints, updates: Updates
    ) -> None:
        self._watch, self._models = watch, models
        self._checkpoints, self._updates = checkpoints, updates
        self._call: Call | None = None

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield _torch.around_module_calls(self._module_call)
        yield _torch.around_compiled_calls(self._compiled_call)
        yield wrapped(nn.Module, "train", self._watch.when_on(self._set_mode))

    @contextmanager
    def _compiled_call(self) -> Iterator[None]:
        """Step aside, or the compiler would trace the recorder too, and make other kernels."""
        if not (self._watch.is_on() or self._watch.paused):
            yield
            return
        self._watch.tell(events.CompiledCall(here()))
        with self._watch.pause(), _torch.plain_module_calls():
            yield

    def _module_call(
        self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        if self._checkpoints.running:
            self._watch.look(self._checkpoints.visit, module)
        if not self._watch.is_on():
            return original(module, *args, **kwargs)
        if self._call is not None:
            self._visit(self._call, module)
            return original(module, *args, **kwargs)
        if isinstance(module, _torch.LOSS) and next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        call = Call()
        if call.grad_enabled and module.training:
            self._updates.stop_at_limit()
        # A reentrant checkpoint turns grad off, though it is training.
        call.grad_enabled |= _torch.in_custom_function()
        self._call = call
        try:
            self._visit(call, module)
            output = original(module, *args, **kwargs)
        except Exception:
            self._watch.tell(events.Interrupted(here()))
            raise
        finally:
            self._call = None
        self._watch.look(self._after_forward, call, module, (*args, *kwargs.values()))
        return output

    def _visit(self, call: Call, module: nn.Module) -> None:
        """This runs for every layer, so it goes without the cost of `look`."""
        try:
            with _torch.without_function_modes():
                self._models.visit(call, module)
        except Exception:
            self._watch.fail()

    def _after_forward(self, call: Call, module: nn.Module, inputs: Sequence[Any]) -> None:
        self._watch.emit(self._models.finish(call, module, inputs, here()))

    def _set_mode(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._models.mode_set(module)
        return original(module, *args, **kwargs)
