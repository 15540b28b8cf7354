"""Turn the calls that a training loop makes into events."""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from trainfit import callsite
from trainfit.loop import _torch, events, schedulers
from trainfit.loop.identity import IdentityMap
from trainfit.loop.ledger import Change, Ledger
from trainfit.loop.models import Call, Models
from trainfit.patching import wrapped

Original = Callable[..., Any]
_NOWHERE = callsite.Line("<unknown>", 0, "<module>")


def _site() -> events.Site:
    lines = tuple(
        callsite.Line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        for frame in callsite.frames(sys._getframe(1))
        if callsite.is_user_file(frame.f_code.co_filename)
    )
    return events.Site(lines[0] if lines else _NOWHERE, hash(lines))


def _steps_running() -> int:
    """Read from the stack, because a step that raises never calls its closing hook."""
    return sum(frame.f_code is _torch.STEP_CODE for frame in callsite.frames(sys._getframe(1)))


def _common_factor(changes: list[Change]) -> float | None:
    factors = [change.after / change.before if change.before else math.nan for change in changes]
    same = all(math.isclose(factor, factors[0], rel_tol=1e-3) for factor in factors)
    return factors[0] if same else None


class Recorder:
    """Calls `emit` with each event. It holds no tensor, graph, module or optimizer."""

    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit = emit
        self._ledger = Ledger()
        self._models = Models(self._ledger)
        self._optimizers: IdentityMap[events.Optimizer] = IdentityMap()
        self._schedulers: IdentityMap[events.Scheduler] = IdentityMap()
        self._thread: int | None = None
        self._call: Call | None = None
        self._paused = False
        self._stepping: list[int] = []
        self._zero_grad_site: events.Site | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self._patches():
                stack.enter_context(patch)
            self._thread = threading.get_ident()
            completed = False
            try:
                yield
                completed = True
            finally:
                self._thread = None
                self._end(completed)

    def _patches(self) -> Iterator[AbstractContextManager[Any]]:
        when = self._when_watching
        yield _torch.around_module_calls(self._module_call)
        yield _torch.around_backward(when(self._backward))
        yield _torch.around_clipping(when(partial(self._clip, True)), by_norm=True)
        yield _torch.around_clipping(when(partial(self._clip, False)), by_norm=False)
        yield _torch.around_scheduler_start(when(self._unwatched))
        for kind in dict.fromkeys(schedulers.classes_with_own_step()):
            yield wrapped(kind, "step", when(self._scheduler_step))
        yield wrapped(Optimizer, "zero_grad", when(self._zero_grad))
        yield wrapped(nn.Module, "zero_grad", when(self._zero_grad))
        yield wrapped(nn.Module, "train", when(self._set_mode))
        yield wrapped(DataLoader, "__iter__", when(self._loader_pass))
        yield wrapped(torch.utils, "swap_tensors", self._swap)
        yield register_optimizer_step_pre_hook(self._before_step)
        yield register_optimizer_step_post_hook(self._after_step)

    def _is_watching(self) -> bool:
        return (
            not torch.compiler.is_compiling()
            and not self._paused
            and threading.get_ident() == self._thread
            and not _torch.is_transformed()
        )

    def _when_watching(self, around: Original) -> Original:
        def guarded(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_watching():
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        return guarded

    def _unwatched(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Run a call whose inner calls, such as a recomputation, are not the user's."""
        self._paused = True
        try:
            return original(*args, **kwargs)
        finally:
            self._paused = False

    def _catch_up(self, site: events.Site) -> None:
        """Tell what was done to the gradients since the last look, by whatever means."""
        if gone := self._ledger.sweep():
            self._emit(events.Gone(site, gone))
        changes = self._ledger.look()
        if cleared := frozenset(change.parameter for change in changes if not change.after):
            self._emit(events.Cleared(self._zero_grad_site or site, cleared))
        if edits := [change for change in changes if change.after]:
            edited = frozenset(change.parameter for change in edits)
            self._emit(events.Edited(site, edited, _common_factor(edits)))
        self._zero_grad_site = None

    def _module_call(
        self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_watching():
            return original(module, *args, **kwargs)
        if self._call is not None:
            self._models.visit(self._call, module)
            return original(module, *args, **kwargs)
        if isinstance(module, _torch.LOSS) and next(module.parameters(), None) is None:
            return original(module, *args, **kwargs)
        call = self._call = Call()
        # A reentrant checkpoint turns grad off, though it is training.
        call.grad_enabled |= _torch.in_custom_function()
        try:
            self._models.visit(call, module)
            output = original(module, *args, **kwargs)
        except Exception:
            self._emit(events.Interrupted(_site()))
            raise
        finally:
            self._call = None
        with _torch.unseen():
            self._emit(self._models.finish(call, module, (*args, *kwargs.values()), _site()))
        return output

    def _backward(self, original: Original, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _torch.unseen():
            forwards = self._models.differentiated(roots)
        if not kwargs.get("accumulate_grad"):
            return self._unwatched(original, roots, *args, **kwargs)
        site = _site()
        with _torch.unseen():
            self._catch_up(site)
            mean = _torch.mean_loss(roots, args[0])
        try:
            result = self._unwatched(original, roots, *args, **kwargs)
        except Exception:
            self._emit(events.Interrupted(site))
            raise
        with _torch.unseen():
            changes = self._ledger.look()
            self._ledger.look_at_weights()
        # A hook may step and clear during backward.
        if cleared := frozenset(change.parameter for change in changes if not change.after):
            self._emit(events.Cleared(site, cleared))
        received = frozenset(change.parameter for change in changes if change.present)
        finite = all(math.isfinite(change.after) for change in changes)
        self._emit(events.Backward(site, received, forwards, mean, finite, _steps_running() > 0))
        return result

    def _clip(
        self, by_norm: bool, original: Original, /, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        site = _site()
        with _torch.unseen():
            watched = [self._ledger.add(tensor) for tensor in tensors]
            self._catch_up(site)
        result = original(tensors, *args, **kwargs)
        with _torch.unseen():
            self._ledger.look()
            limit = float(args[0] if args else kwargs["max_norm" if by_norm else "clip_value"])
        clipped = frozenset(filter(None, watched))
        self._emit(events.Clip(site, clipped, limit, by_norm, opaque=None in watched))
        return result

    def _zero_grad(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        site = _site()
        with _torch.unseen():
            if self._ledger.touched():
                self._catch_up(site)
        self._zero_grad_site = site
        return original(*args, **kwargs)

    def _optimizer(self, optimizer: Optimizer) -> events.Optimizer:
        known = self._optimizers.get(optimizer)
        return known or self._optimizers.put(optimizer, events.Optimizer(type(optimizer).__name__))

    def _held(self, optimizer: Optimizer) -> list[events.Parameter | None]:
        tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
        return [self._ledger.add(tensor) for tensor in tensors if tensor.requires_grad]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_watching():
            return
        self._stepping[_steps_running() - 1 :] = [id(optimizer)]
        with _torch.unseen():
            for parameter in filter(None, self._held(optimizer)):
                parameter.held = True
            self._catch_up(_site())
            self._ledger.look_at_weights()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A step is told once it is over, so that it follows what its closure did."""
        if not self._is_watching():
            return
        outer = self._stepping[: _steps_running() - 1]
        if id(optimizer) in outer:  # a subclass calling its parent's step
            return
        site = _site()
        with _torch.unseen():
            watched = self._held(optimizer)
            held = frozenset(filter(None, watched))
            live = self._ledger.live(held)
            rates = [group.get("lr") for group in optimizer.param_groups]
            rate = max((float(rate) for rate in rates if rate is not None), default=None)
            changes = self._ledger.look()
            self._ledger.look_at_weights()
        for unused in self._models.outdated(held):
            self._emit(unused)
        handle = self._optimizer(optimizer)
        self._emit(events.Step(site, handle, held, live, rate, None in watched, bool(outer)))
        if cleared := frozenset(change.parameter for change in changes if not change.after):
            self._emit(events.Cleared(site, cleared))

    def _scheduler_step(
        self, original: Original, scheduler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = self._unwatched(original, scheduler, *args, **kwargs)
        optimizer = getattr(scheduler, "optimizer", None)
        if optimizer is None:
            return result
        name = type(scheduler).__name__
        handle = self._schedulers.get(scheduler) or self._schedulers.put(
            scheduler,
            events.Scheduler(name, self._optimizer(optimizer), schedulers.horizon(scheduler)),
        )
        given = any(value is not None for value in (*args, *kwargs.values()))
        position = getattr(scheduler, "last_epoch", 0)
        stepped = _torch.has_stepped(optimizer)
        self._emit(events.SchedulerStep(_site(), handle, position, given, stepped))
        return result

    def _set_mode(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._models.mode_set(module)
        return original(module, *args, **kwargs)

    def _loader_pass(self, original: Original, loader: DataLoader[Any]) -> Any:
        self._emit(events.LoaderPass(_site()))
        return original(loader)

    def _swap(self, original: Original, t1: torch.Tensor, t2: torch.Tensor) -> Any:
        # swap_tensors refuses a tensor that has a weak reference.
        self._ledger.forget(t1)
        self._ledger.forget(t2)
        return original(t1, t2)

    def _end(self, completed: bool) -> None:
        site = _site()
        # After an exception the device may be unusable, and a second error would hide the first.
        if completed:
            with _torch.unseen():
                self._catch_up(site)
                self._ledger.look_at_weights(last=True)
            for unused in self._models.outdated(None):
                self._emit(unused)
        self._emit(events.End(site, completed))
