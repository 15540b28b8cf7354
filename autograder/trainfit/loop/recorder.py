"""Turn the calls that a training loop makes into events."""

import math
import sys
from collections.abc import Iterator, Sequence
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

from trainfit import callsite
from trainfit.loop import _torch, events, schedulers
from trainfit.loop.checkpoints import Checkpoints
from trainfit.loop.graphs import Graphs, Memory
from trainfit.loop.identity import IdentityMap
from trainfit.loop.ledger import Change, Ledger, checksum
from trainfit.loop.loaders import Loaders
from trainfit.loop.losses import read_loss
from trainfit.loop.models import Call, Models
from trainfit.loop.precision import Precision
from trainfit.loop.snapshots import Snapshots
from trainfit.loop.watch import Original, Watch, here
from trainfit.patching import wrapped

_MOST_TAKING_TURNS = 8


class StepLimit(BaseException):
    """Stops a loop that has made its updates. The loop's own `except Exception` lets it by."""


def _steps_running() -> int:
    """Read from the stack, because a step that raises never calls its closing hook."""
    return sum(frame.f_code is _torch.STEP_CODE for frame in callsite.frames(sys._getframe(1)))


def _common_factor(changes: list[Change]) -> float | None:
    factors = [change.after / change.before if change.before else math.nan for change in changes]
    same = all(math.isclose(factor, factors[0], rel_tol=1e-3) for factor in factors)
    return factors[0] if same else None


def _trainable(optimizer: Optimizer) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"] if x.requires_grad]


class Recorder:
    """Tells `watch` of each event. It holds no tensor, graph, module or optimizer."""

    def __init__(self, watch: Watch, memory: Memory | None, max_updates: int | None) -> None:
        self.updates = 0  # of the weights, by whatever means; a GAN's two steps are one
        self._watch, self._emit, self._max_updates = watch, watch.emit, max_updates
        self._ledger = Ledger()
        self._models = Models(self._ledger)
        self._graphs = Graphs(watch, self._ledger, memory)
        self._checkpoints = Checkpoints(watch, self._ledger)
        self._loaders = Loaders(watch)
        self._precision = Precision(watch)
        self._snapshots = Snapshots(watch)
        self._optimizers: IdentityMap[events.Optimizer] = IdentityMap()
        self._schedulers: IdentityMap[events.Scheduler] = IdentityMap()
        self._made_at: IdentityMap[events.Site] = IdentityMap()
        self._weights_before: IdentityMap[list[int | None]] = IdentityMap()
        self._call: Call | None = None
        self._stepping: list[int] = []
        self._zero_grad_site: events.Site | None = None
        self._last_gradients: events.Parameters = frozenset()
        self._by_hand: events.Optimizer | None = events.Optimizer("by hand")  # until one steps
        self._stepped_unwatched = False
        self._in_this_update: set[events.Optimizer] = set()
        self._left_as: tuple[events.Parameter | None, int] | None = None
        self._inherited = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for patch in self._patches():
                stack.enter_context(patch)
            self._watch.start()
            ending: type[BaseException] | None = None
            try:
                yield
            except BaseException as error:
                ending = None if isinstance(error, SystemExit) and not error.code else type(error)
                raise
            finally:
                self._watch.stop()
                self._watch.look(self._end, ending)

    def _patches(self) -> Iterator[AbstractContextManager[Any]]:
        when = self._watch.when_on
        yield _torch.around_module_calls(self._module_call)
        yield _torch.around_compiled_calls(self._compiled_call)
        yield _torch.around_backward(self._backward)
        yield _torch.around_clipping(when(partial(self._clip, True)), by_norm=True)
        yield _torch.around_clipping(when(partial(self._clip, False)), by_norm=False)
        yield _torch.around_scheduler_start(when(self._scheduler_start))
        for kind in dict.fromkeys(schedulers.classes_with_own_step()):
            yield wrapped(kind, "step", when(self._scheduler_step))
        yield wrapped(Optimizer, "zero_grad", when(self._zero_grad))
        yield wrapped(nn.Module, "zero_grad", when(self._zero_grad))
        yield wrapped(nn.Module, "train", when(self._set_mode))
        yield wrapped(torch.utils, "swap_tensors", self._swap)
        yield register_optimizer_step_pre_hook(self._step_begins)
        yield register_optimizer_step_post_hook(self._step_ends)
        for part in (self._checkpoints, self._loaders, self._precision, self._snapshots):
            yield from part.patches()

    @contextmanager
    def _compiled_call(self) -> Iterator[None]:
        """Step aside, or the compiler would trace the recorder too, and make other kernels."""
        if not (self._watch.is_on() or self._watch.paused):
            yield
            return
        self._watch.tell(events.CompiledCall(here()))
        with self._watch.pause(), _torch.plain_module_calls():
            yield

    def _stop_at_limit(self) -> None:
        """Call as training goes on, so that the loop has finished its last update's lines."""
        if self._max_updates is not None and self.updates >= self._max_updates:
            raise StepLimit

    def _catch_up(self, site: events.Site) -> None:
        """Tell what was done to the gradients since the last look, by whatever means."""
        if gone := self._ledger.sweep():
            self._emit(events.Gone(site, gone))
        if self._by_hand and self._ledger.witnesses_moved():
            applied = self._ledger.live(self._last_gradients)
            self._emit(events.UpdatedByHand(site, applied))
            self._updated(self._by_hand, applied, site)
        changes = self._ledger.look()
        self._tell_cleared(self._zero_grad_site or site, changes)
        if edits := [change for change in changes if change.after]:
            edited = frozenset(change.parameter for change in edits)
            self._emit(events.Edited(site, edited, _common_factor(edits)))
        self._zero_grad_site = None

    def _tell_cleared(self, site: events.Site, changes: list[Change]) -> None:
        if cleared := frozenset(change.parameter for change in changes if not change.after):
            self._emit(events.Cleared(site, cleared))

    def _updated(
        self, optimizer: events.Optimizer, stepped: events.Parameters, site: events.Site
    ) -> None:
        optimizer.steps += 1
        self._snapshots.steps += 1
        self._loaders.stepped(optimizer)
        # Optimizers that take turns share an update, which ends when one of them steps again.
        taking_turns = 0 < len(self._in_this_update) < _MOST_TAKING_TURNS
        new_run = optimizer.steps == 1 and any(other.steps > 1 for other in self._in_this_update)
        if optimizer in self._in_this_update or new_run or not taking_turns:
            self._in_this_update = set()
            self.updates += 1
            self._graphs.updated(site)
        self._in_this_update.add(optimizer)
        self._graphs.stepped(stepped)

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
            self._stop_at_limit()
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
        self._emit(self._models.finish(call, module, inputs, here()))

    def _backward(self, original: Original, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = self._watch
        if not watch.is_on():
            if watch.is_on(transformed=True):  # a vectorised backward uses its graph too
                watch.look(self._models.differentiated, roots)
            return original(roots, *args, **kwargs)
        if not kwargs.get("accumulate_grad"):
            watch.look(self._models.differentiated, roots)
            return watch.unwatched(original, roots, *args, **kwargs)
        site = here()
        watch.look(self._catch_up, site)
        describe = watch.look(self._before_backward, site, roots, args[0])
        self._stop_at_limit()
        self._stepped_unwatched = False
        try:
            result = watch.unwatched(original, roots, *args, **kwargs)
        except Exception:
            watch.tell(events.Interrupted(site))
            raise
        watch.look(self._after_backward, site, describe)
        return result

    def _before_backward(self, site: events.Site, roots: Any, gradients: Any) -> Original:
        if self._ledger.is_empty():  # a model of bare tensors
            for node in _torch.nodes(roots):
                if (leaf := _torch.leaf(node)) is not None:
                    self._ledger.add(leaf)
            self._ledger.look()
        self._graphs.before_backward(roots, site)
        factor, mean = read_loss(roots, gradients)
        forwards, passes = self._models.differentiated(roots), self._loaders.feeding()
        return partial(events.Backward, forwards=forwards, passes=passes, factor=factor, mean=mean)

    def _after_backward(self, site: events.Site, describe: Any) -> None:
        changes = self._ledger.look()
        self._ledger.look_at_weights()
        self._tell_cleared(site, changes)  # a hook may step and clear during backward
        received = frozenset(change.parameter for change in changes if change.present)
        finite = all(math.isfinite(change.after) for change in changes)
        self._emit(describe(site, received, finite=finite, in_closure=_steps_running() > 0))
        self._graphs.after_backward(received)
        self._last_gradients = received
        if self._by_hand and self._stepped_unwatched:
            self._updated(self._by_hand, received, site)
        elif self._by_hand:
            self._ledger.witness(received)

    def _clip(
        self, by_norm: bool, original: Original, /, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        site = here()
        watched = self._watch.look(lambda: [self._ledger.add(tensor) for tensor in tensors])
        self._watch.look(self._catch_up, site)
        result = original(tensors, *args, **kwargs)
        limit = args[0] if args else kwargs["max_norm" if by_norm else "clip_value"]
        self._watch.look(self._after_clip, site, watched or [], limit, by_norm)
        return result

    def _after_clip(
        self, site: events.Site, watched: list[events.Parameter | None], limit: Any, by_norm: bool
    ) -> None:
        shrank = any(change.after < 0.99 * change.before for change in self._ledger.look())
        clipped = frozenset(filter(None, watched))
        self._emit(events.Clip(site, clipped, float(limit), by_norm, shrank, None in watched))

    def _zero_grad(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        site = here()
        if self._watch.look(self._ledger.touched):
            self._watch.look(self._catch_up, site)
        self._zero_grad_site = site
        return original(*args, **kwargs)

    def _optimizer(self, optimizer: Optimizer) -> events.Optimizer:
        kind = type(optimizer)
        return self._optimizers.get(optimizer) or self._optimizers.put(
            optimizer, events.Optimizer(kind.__name__, kind.__module__.startswith("torch.optim"))
        )

    def _step_begins(self, optimizer: Optimizer, *_: Any) -> None:
        if self._watch.is_on():
            if _steps_running() == 1 and self._optimizer(optimizer) in self._in_this_update:
                self._stop_at_limit()
            self._watch.look(self._before_step, optimizer)
        elif not torch.compiler.is_compiling():
            self._stepped_unwatched = True

    def _before_step(self, optimizer: Optimizer) -> None:
        self._by_hand = None
        self._stepping[_steps_running() - 1 :] = [id(optimizer)]
        tensors, steps = _trainable(optimizer), self._optimizer(optimizer).steps
        for parameter in filter(None, map(self._ledger.add, tensors)):
            parameter.held = True
        self._inherited = not steps and bool(tensors) and self._left_as == self._state(tensors[0])
        self._catch_up(here())
        self._ledger.look_at_weights()
        self._precision.before_step(tensors, steps)
        if not self._optimizer(optimizer).stock and id(optimizer) not in self._stepping[:-1]:
            self._weights_before.put(optimizer, [checksum(tensor) for tensor in tensors])

    def _only_counted(self, optimizer: Optimizer, tensors: list[torch.Tensor]) -> bool:
        """An optimizer of the user's may accumulate, and move the weights on every nth call."""
        before = self._weights_before.pop(optimizer) or [None]
        return None not in before and before == [checksum(tensor) for tensor in tensors]

    def _state(self, tensor: torch.Tensor) -> tuple[events.Parameter | None, int]:
        return self._ledger.find(tensor), _torch.version(tensor)

    def _step_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if self._watch.is_on():
            self._watch.look(self._after_step, optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        """A step is told once it is over, so that it follows what its closure did."""
        outer = self._stepping[: _steps_running() - 1]
        if id(optimizer) in outer:  # a subclass calling its parent's step
            return
        site, handle, tensors = here(), self._optimizer(optimizer), _trainable(optimizer)
        watched = [self._ledger.add(tensor) for tensor in tensors]
        held = frozenset(filter(None, watched))
        rates = [group.get("lr") for group in optimizer.param_groups]
        step = events.Step(
            site,
            handle,
            held,
            live=self._ledger.live(held),
            rate=max((float(rate) for rate in rates if rate is not None), default=None),
            opaque=None in watched,
            nested=bool(outer),
            inherited=self._inherited,
            rounding=self._precision.after_step(tensors),
        )
        if step.rate and step.live and self._only_counted(optimizer, tensors):
            return
        # The versions show what torch's own optimizers did to the gradients, unless fused.
        plain = handle.stock and not optimizer.defaults.get("fused")
        changes = [] if plain and not self._ledger.touched() else self._ledger.look()
        self._ledger.look_at_weights()
        self._left_as = self._state(tensors[0]) if tensors else None
        for unused in self._models.outdated(held):
            self._emit(unused)
        self._emit(step)
        self._tell_cleared(site, changes)
        if not outer:
            self._updated(handle, held, site)

    def _scheduler_start(self, original: Original, scheduler: Any) -> Any:
        self._made_at.put(scheduler, here())
        return self._watch.unwatched(original, scheduler)

    def _scheduler_step(
        self, original: Original, scheduler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = self._watch.unwatched(original, scheduler, *args, **kwargs)
        given = any(value is not None for value in (*args, *kwargs.values()))
        self._watch.look(self._after_scheduler_step, scheduler, given)
        return result

    def _after_scheduler_step(self, scheduler: Any, given: bool) -> None:
        optimizer = getattr(scheduler, "optimizer", None)
        if optimizer is None:
            return
        name = type(scheduler).__name__
        handle = self._schedulers.get(scheduler) or self._schedulers.put(
            scheduler,
            events.Scheduler(
                name,
                self._optimizer(optimizer),
                schedulers.horizon(scheduler),
                self._made_at.get(scheduler),
            ),
        )
        position = getattr(scheduler, "last_epoch", 0)
        stepped = _torch.has_stepped(optimizer)
        self._emit(events.SchedulerStep(here(), handle, position, given, stepped))

    def _set_mode(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._models.mode_set(module)
        return original(module, *args, **kwargs)

    def _swap(self, original: Original, t1: torch.Tensor, t2: torch.Tensor) -> Any:
        # swap_tensors refuses a tensor that has a weak reference.
        self._ledger.forget(t1)
        self._ledger.forget(t2)
        return original(t1, t2)

    def _end(self, ending: type[BaseException] | None) -> None:
        site = here()
        # After an exception the device may be unusable.
        if ending in (None, StepLimit):
            self._catch_up(site)
            self._ledger.look_at_weights(last=True)
        full = ending is not None and issubclass(ending, torch.OutOfMemoryError)
        if full:
            self._graphs.out_of_memory()
        for unused in self._models.outdated(None):
            # Training that was cut short may have had a use for its last graphs.
            if ending is None or ((full or ending is StepLimit) and not unused.forward.training):
                self._emit(unused)
        self._emit(events.End(site, completed=ending is None, out_of_memory=full))
