"""Time `ranks.run`: python autograder/benchmarks/rank_launch.py"""

import contextlib
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import trainfit
from trainfit import ranks
from trainfit.ranks.processes import NO_FORK_VARIABLE


def ddp_update() -> None:
    device = trainfit.device()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64, device=device))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 64, device=device)).sum().backward()
    optimizer.step()


def skipped_barrier() -> None:
    if dist.get_rank() == 0:
        dist.barrier()


def report(label: str, function: Callable[[], None], repeats: int, size: int = 2) -> None:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        with contextlib.suppress(ranks.Hang):
            ranks.run(function, size=size, meter=trainfit.measure)
        seconds.append(time.perf_counter() - start)
    print(f"{label:42} {statistics.median(seconds):6.2f} s (median of {repeats})")


def main() -> None:
    print(f"torch {torch.__version__}, {ranks.backend()}, {os.cpu_count()} cores")
    report("first launch", ddp_update, 1)
    report("later launches", ddp_update, 9)
    report("later launches, four ranks", ddp_update, 9, size=4)
    report("a skipped collective, until its report", skipped_barrier, 9)
    os.environ[NO_FORK_VARIABLE] = "1"
    report("every launch, without fork", ddp_update, 1)


if __name__ == "__main__":
    main()
