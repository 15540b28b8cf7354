"""Time one training step with no meter, trainfit's meter, torch's MemTracker and the profiler.

Run: python autograder/benchmarks/meter.py
Each time covers entering the tool, the step, leaving, and reading the peak. The four take turns,
so that a busy machine slows them alike.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint_sequential

import trainfit

Step = Callable[[], None]


def training_step(
    model: nn.Module, x: torch.Tensor, pieces: int = 1, segments: int = 0
) -> tuple[nn.Module, Callable[[Step], None]]:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    y = torch.randint(10, (len(x),))

    def step(after_piece: Step) -> None:
        for xs, ys in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
            if segments:
                logits = checkpoint_sequential(model, segments, xs, use_reentrant=False)
            else:
                logits = model(xs)
            F.cross_entropy(logits, ys).backward()
            after_piece()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def mlp(width: int, depth: int) -> nn.Module:
    hidden = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU()))
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def cnn() -> nn.Module:
    def stage(inputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]

    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(*stage(3), *stage(32), *stage(32), *head)


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(3))
    return nn.Sequential(nn.Embedding(100, 128), *layers, nn.Flatten(), nn.Linear(64 * 128, 10))


def no_meter(model: nn.Module, step: Callable[[Step], None]) -> int:
    step(lambda: None)
    return 0


def meter(model: nn.Module, step: Callable[[Step], None]) -> int:
    with trainfit.measure(device="cpu") as m:
        step(lambda: None)
    return m.peak


def mem_tracker(model: nn.Module, step: Callable[[Step], None]) -> int:
    tracker = MemTracker()
    tracker.track_external(model)
    with tracker:
        step(tracker.reset_mod_stats)  # it refuses a second forward otherwise
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def profiler(model: nn.Module, step: Callable[[Step], None]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        step(lambda: None)
    events = recorded.profiler.kineto_results.events()
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    workloads = {
        "MLP": training_step(mlp(256, 4), torch.randn(1024, 256)),
        "CNN": training_step(cnn(), torch.randn(32, 3, 32, 32)),
        "transformer": training_step(transformer(), torch.randint(100, (16, 64))),
        "accumulation": training_step(mlp(256, 4), torch.randn(1024, 256), pieces=4),
        "checkpoint": training_step(mlp(256, 16), torch.randn(512, 256), segments=4),
        "tiny MLP": training_step(mlp(32, 4), torch.randn(32, 32)),
    }
    tools = [no_meter, meter, mem_tracker, profiler]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, median of {repeats}\n")
    print("| workload | no meter | trainfit | MemTracker | profiler |\n|---|---|---|---|---|")
    ratios = []
    for name, workload in workloads.items():
        seconds: list[list[float]] = [[] for _ in tools]
        for _ in range(repeats + 1):
            for tool, times in zip(tools, seconds, strict=True):
                start = time.perf_counter()
                tool(*workload)
                times.append(time.perf_counter() - start)
        plain, *others = (statistics.median(times[1:]) for times in seconds)
        ratios.append([other / plain for other in others])
        print(f"| {name} | {plain * 1e3:.1f} ms |", *(f"{r:.2f}x |" for r in ratios[-1]))
    medians = map(statistics.median, zip(*ratios, strict=True))
    print("| **median** | |", *(f"**{ratio:.2f}x** |" for ratio in medians))


if __name__ == "__main__":
    main()
