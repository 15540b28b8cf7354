"""The meter against two outside witnesses: a CUDA run, and the profiler's allocator events."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from trainfit import measure
from trainfit.memory.cuda_rules import cuda_rules


def test_matches_the_cuda_figures_of_pytorch_issue_74443():
    with measure(device="cpu") as m:
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(2)))
        x = torch.randn(4, 256, 1024)
        loss = model(x).sum()
        after_forward = m.current
        loss.backward()
        after_backward = m.current
    assert (after_forward, after_backward) == (16_777_728, 20_972_032)


def mlp_model():
    return nn.Sequential(
        nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def train(model, x, y, pieces=1):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        for xs, ys in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
            F.cross_entropy(model(xs), ys).backward()
        optimizer.step()
        optimizer.zero_grad()


def mlp(pieces=1):
    train(mlp_model(), torch.randn(2048, 256), torch.randint(10, (2048,)), pieces)


def accumulation():
    mlp(pieces=4)


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 16 * 16, 10)),
    )
    with torch.backends.mkldnn.flags(False, allow_tf32=None), torch.backends.nnpack.flags(False):
        train(model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def transformer():
    layers = [nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(100, 64), *layers, nn.Flatten(), nn.Linear(64 * 64, 10))
    train(model, torch.randint(100, (32, 64)), torch.randint(10, (32,)))


class Residual(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
        self.recompute = recompute

    def forward(self, x):
        if self.recompute:
            return checkpoint(lambda h: h + self.inner(h), x, use_reentrant=False)
        return x + self.inner(x)


def residual(recompute=False):
    model = nn.Sequential(*(Residual(recompute) for _ in range(6)))
    train(model, torch.randn(2048, 128), torch.randint(10, (2048,)))


def checkpointed():
    residual(recompute=True)


def fan_in():
    x = torch.randn(512, 512, requires_grad=True)
    h = x * 2
    sum((h * k).sum() for k in range(4)).backward()


def gathered():
    x = torch.randn(1024, 512, requires_grad=True)
    x.gather(1, torch.randint(512, (1024, 1))).sum().backward()


def indexed():
    x = torch.randn(1024, 512, requires_grad=True)
    x[torch.arange(4)].sum().backward()


def inference():
    model = mlp_model()
    with torch.inference_mode():
        F.cross_entropy(model(torch.randn(4, 512, 256)).flatten(0, 1), torch.randint(10, (2048,)))


def profiled_peak(workload):
    """The peak of allocator events, less what lives and dies inside one kernel."""
    with cuda_rules(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        workload()
    events = recorded.profiler.kineto_results.events()
    kernels = [
        (event.start_ns(), event.end_ns())
        for event in events
        if event.name() in ("aten::_slow_conv2d_forward", "aten::convolution_backward")
    ]
    total = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        total += event.nbytes()
        if not any(start <= event.start_ns() <= end for start, end in kernels):
            peak = max(peak, total)
    return peak


WORKLOADS = [mlp, accumulation, cnn, transformer, residual, checkpointed]
WORKLOADS += [fan_in, gathered, indexed, inference]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_within_one_percent_of_the_profiler(workload):
    with measure(device="cpu") as m:
        workload()
    assert m.peak == pytest.approx(profiled_peak(workload), rel=0.01)


def test_same_bytes_on_every_run_and_thread_count():
    before = torch.get_num_threads()
    timelines = []
    try:
        for threads in (1, 2, 1):
            torch.set_num_threads(threads)
            with measure(device="cpu") as m:
                transformer()
            timelines.append(m.timeline)
    finally:
        torch.set_num_threads(before)
    assert timelines[0] == timelines[1] == timelines[2]


@pytest.mark.parametrize("workload", [fan_in, gathered, checkpointed])
def test_a_budget_of_exactly_the_peak_fits_and_one_grain_less_does_not(workload):
    with measure(device="cpu") as free:
        workload()
    with measure(free.peak, device="cpu") as exact:
        workload()
    assert exact.peak == free.peak
    with pytest.raises(torch.OutOfMemoryError), measure(free.peak - 512, device="cpu"):
        workload()


@pytest.mark.cuda
@pytest.mark.parametrize("workload", [mlp, accumulation, residual, checkpointed])
def test_cuda_agrees_with_the_cpu_and_with_max_memory_allocated(workload):
    with measure(device="cpu") as on_cpu:
        workload()
    with torch.device("cuda"):
        workload()  # cuBLAS allocates its workspaces once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with measure(device="cuda") as on_cuda:
            workload()
    assert on_cuda.peak == pytest.approx(on_cpu.peak, rel=0.01)
    assert on_cuda.peak == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)
