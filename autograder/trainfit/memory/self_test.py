"""The meter leans on private APIs, so on an untested torch it tries cases with known answers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F

from trainfit.memory.usage import Role
from trainfit.units import KiB

TESTED_TORCH = ("2.11", "2.13", "2.14")

_SIZE = 64 * KiB  # of each tensor below
NewMeter = Callable[[int | None], Any]


def find_fault(new_meter: NewMeter) -> str | None:
    if ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH:
        return None
    # A new thread is free of the caller's grad mode, autocast, default device and fake tensors.
    with ThreadPoolExecutor(1) as pool, torch.random.fork_rng([]):
        failed = pool.submit(_failed_cases, new_meter).result()
    if not failed:
        return None
    return (
        f"trainfit's meter fails its own test on torch {torch.__version__} ({'; '.join(failed)}). "
        "Its figures may be wrong, so checks that use it give no mark. "
        f"Upgrade trainfit, or install a tested torch: {', '.join(TESTED_TORCH)}."
    )


def _failed_cases(new_meter: NewMeter) -> list[str]:
    failed = []
    for case in (_an_update, _fan_in, _cuda_rules, _a_budget):
        try:
            got, wanted = case(new_meter)
        except Exception as error:
            got, wanted = repr(error), "no error"
        if got != wanted:
            failed.append(f"{case.__name__.replace('_', ' ').strip()}: {got}, not {wanted}")
    return failed


def _leaf() -> torch.Tensor:
    return torch.ones(_SIZE // 4, dtype=torch.float32, requires_grad=True)


def _an_update(new_meter: NewMeter) -> tuple[Any, Any]:
    with new_meter(None) as meter:
        weight = torch.nn.Parameter(_leaf())
        weight.exp().sum().backward()
        optimizer = torch.optim.Adam([weight])
        optimizer.step()
    held = meter.usage.at_end.by_role
    return [held[role] / _SIZE for role in Role], [1, 1, 2, 0, 0]


def _fan_in(new_meter: NewMeter) -> tuple[Any, Any]:
    x = _leaf()
    loss = (x * 2).sum() + (x * 3).sum()
    with new_meter(None) as meter:
        loss.backward()
    return meter.peak // _SIZE, 2


def _cuda_rules(new_meter: NewMeter) -> tuple[Any, Any]:
    x = _leaf()
    with new_meter(None) as meter, torch.autocast("cpu", torch.bfloat16):
        kept = F.dropout(x), x.detach().bfloat16().exp()
    return meter.current, sum(tensor.numel() * 4 for tensor in kept) + _SIZE // 4


def _a_budget(new_meter: NewMeter) -> tuple[Any, Any]:
    try:
        with new_meter(_SIZE):
            _leaf().exp()
    except torch.OutOfMemoryError:
        return "refused", "refused"
    return "allowed", "refused"
