"""What is done to gradients between backward passes: clearing, clipping and use by hand."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainfit.loop import _torch, events
from trainfit.loop.ledger import Change, Ledger
from trainfit.loop.updates import Updates
from trainfit.loop.watch import Original, Watch, here
from trainfit.patching import wrapped


def _common_factor(changes: list[Change]) -> float | None:
    factors = [change.after / change.before if change.before else math.nan for change in changes]
    same = all(math.isclose(factor, factors[0], rel_tol=1e-3) for factor in factors)
    return factors[0] if same else None


class Gradients:
    def __init__(self, watch: Watch, ledger: Ledger, updates: Updates) -> None:
        self._watch, self._ledger, self._updates = watch, ledger, updates
        self._zero_grad_site: events.Site | None = None
        self._last_gradients: events.Parameters = frozenset()
        self.by_hand: events.Optimizer | None = events.Optimizer("by hand")  # until one steps

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        when = self._watch.when_on
        yield _torch.around_clipping(when(partial(self._clip, True)), by_norm=True)
        yield _torch.around_clipping(when(partial(self._clip, False)), by_norm=False)
        yield wrapped(Optimizer, "zero_grad", when(self._zero_grad))
        yield wrapped(nn.Module, "zero_grad", when(self._zero_grad))

    def computed(self, received: events.Parameters) -> None:
        """Call after each backward, so that an update by hand can be noticed."""
        self._last_gradients = received
        if self.by_hand:
            self._ledger.witness(received)

    def catch_up(self, site: events.Site) -> None:
        """Tell what was done to the gradients since the last look, by whatever means."""
        if gone := self._ledger.sweep():
            self._watch.emit(events.Gone(site, gone))
        if self.by_hand and self._ledger.witnesses_moved():
            applied = self._ledger.live(self._last_gradients)
            self._watch.emit(events.UpdatedByHand(site, applied))
            self._updates.count_step(self.by_hand, applied, site)
        changes = self._ledger.look()
        self.tell_cleared(self._zero_grad_site or site, changes)
        if edits := [change for change in changes if change.after]:
            edited = frozenset(change.parameter for change in edits)
            self._watch.emit(events.Edited(site, edited, _common_factor(edits)))
        self._zero_grad_site = None

    def tell_cleared(self, site: events.Site, changes: list[Change]) -> None:
        if cleared := frozenset(change.parameter for change in changes if not change.after):
            self._watch.emit(events.Cleared(site, cleared))

    def _clip(
        self, by_norm: bool, original: Original, /, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        site = here()
        watched = self._watch.look(lambda: [self._ledger.add(tensor) for tensor in tensors])
        self._watch.look(self.catch_up, site)
        result = original(tensors, *args, **kwargs)
        limit = args[0] if args else kwargs["max_norm" if by_norm else "clip_value"]
        self._watch.look(self._after_clip, site, watched or [], limit, by_norm)
        return result

    def _after_clip(
        self, site: events.Site, watched: list[events.Parameter | None], limit: Any, by_norm: bool
    ) -> None:
        shrank = any(change.after < 0.99 * change.before for change in self._ledger.look())
        clipped = frozenset(filter(None, watched))
        self._watch.emit(events.Clip(site, clipped, float(limit), by_norm, shrank, None in watched))

    def _zero_grad(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        site = here()
        if self._watch.look(self._ledger.touched):
            self._watch.look(self.catch_up, site)
        self._zero_grad_site = site
        return original(*args, **kwargs)
