"""Loss scaling, and updates that 16-bit weights round away."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from trainfit.loop import events
from trainfit.loop.ledger import is_readable
from trainfit.loop.watch import Original, Watch, here
from trainfit.patching import wrapped

_HALVES = (torch.float16, torch.bfloat16)
_MOST_TENSORS, _MOST_VALUES = 16, 1024


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1)[:: tensor.numel() // _MOST_VALUES + 1]


class Precision:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._before: dict[int, torch.Tensor] = {}  # samples, by the id of their weight

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield wrapped(torch.amp.GradScaler, "scale", self._watch.when_on(self._scale))

    def _scale(self, original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._watch.tell(events.LossScaled(here(), self._watch.look(scaler.get_scale) or 1.0))
        return result

    def before_step(self, weights: list[torch.Tensor], steps: int) -> None:
        """Sample each of the first steps, and then ever fewer."""
        self._before = {}
        if steps % (1 + steps // 16):
            return
        halves = [x for x in weights if x.dtype in _HALVES and is_readable(x) and x.is_contiguous()]
        for weight in halves[:: len(halves) // _MOST_TENSORS + 1]:
            self._before[id(weight)] = _sample(weight).clone()

    def after_step(self, weights: list[torch.Tensor]) -> events.Rounding | None:
        before, self._before = self._before, {}
        pushed = unmoved = 0
        for weight in weights if before else ():
            grad = weight.grad
            if id(weight) in before and grad is not None and is_readable(grad):
                pushes = _sample(grad.contiguous())
                moving = pushes.isfinite() & (pushes != 0)
                pushed += int(moving.sum())
                unmoved += int((moving & (_sample(weight) == before[id(weight)])).sum())
                dtype = str(weight.dtype).removeprefix("torch.")
        return events.Rounding(dtype, unmoved / pushed) if pushed else None
