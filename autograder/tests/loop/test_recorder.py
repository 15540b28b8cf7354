"""The recorder changes nothing, keeps nothing and leaves nothing."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainfit import loop


def train(steps=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        nn.MSELoss()(model(torch.randn(8, 4)), torch.ones(8, 4)).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    return model


def test_counts_and_identical_results():
    plain = train()[0].weight, torch.get_rng_state()
    with loop.record() as recording:
        watched = train()[0].weight, torch.get_rng_state()
    assert all(map(torch.equal, plain, watched))
    assert recording.counts == loop.Counts(3, 3, 3, 3, 3)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_same_calls(base):
    calls = []

    def log(self, func, types, args=(), kwargs=None):
        calls.append(func)
        return func(*args, **(kwargs or {}))

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    mode = type("Log", (base,), {hook: log})
    train()
    with mode():
        train()
    plain, calls = calls, []
    with loop.record() as recording, mode():
        train()
    assert calls == plain
    assert recording.counts.backwards == 3


def test_holds_nothing_and_does_not_grow():
    sizes = []
    with loop.record():
        weight = weakref.ref(train()[0].weight)
        assert weight() is None
        for _ in range(2):
            for _ in range(130):
                train(steps=1)
            gc.collect()
            sizes.append(len(gc.get_objects()))
    # Its tables fill and are swept, by about 400 objects. One run kept is over 10.
    assert sizes[1] - sizes[0] < 5 * 130


def test_an_exception_leaves_findings_and_no_patches():
    def patchable():
        owners = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        return [dict(vars(owner)) for owner in (*owners, torch.autograd)]

    model = train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = patchable()
    with pytest.raises(RuntimeError, match="shapes"), loop.record() as recording:
        for width in (4, 4, 5):
            model(torch.randn(8, width)).sum().backward()
            optimizer.step()
    train()
    assert patchable() == before
    assert recording.counts == loop.Counts(forwards=2, backwards=2, steps=2)
    (finding,) = recording.findings
    assert (finding.rule, finding.file) == ("gradients-never-cleared", __file__)
