"""Observe an answer inside a rank. `expect.distributed.on_ranks` starts the ranks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from trainfit import devices, loop, ranks
from trainfit.memory import internals
from trainfit.memory.escapes import watch_escapes
from trainfit.memory.meter import measure
from trainfit.memory.placement import MixedDevices, on_host, virtual_device
from trainfit.patching import wrapped
from trainfit.settings import DEVICE_VARIABLE
from trainfit.workloads.models import CLASSES
from trainfit.workloads.runs import ModelState, Run, Suspect
from trainfit.workloads.seeds import seeded

Batch = tuple[torch.Tensor, torch.Tensor]

_TAKE_TENSORS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "send", "recv"),
)


@dataclass(frozen=True)
class RankJob(ABC):
    """A task for `size` ranks, and the same task done plainly by one process."""

    size: int = 2
    label: ClassVar[str] = "one process"
    faults: ClassVar[dict[str, str]] = {}  # each mistake's name, and its diagnosis

    @abstractmethod
    def model(self) -> nn.Module:
        """A fresh model on the device, the same each time."""

    @abstractmethod
    def run(self, answer: Callable[..., Any]) -> Run:
        """Inside a rank, call the answer on that rank's share."""

    @abstractmethod
    def naive(self, model: nn.Module, fault: str) -> Any:
        """Do every rank's work here, rightly or with one of `faults`."""

    def oracle(self) -> Run:
        run = self._alone("")
        for fault, message in self.faults.items():
            run.suspects.append(Suspect(fault, message, partial(self._alone, fault)))
        return run

    def _alone(self, fault: str) -> Run:
        # With too few GPUs the ranks use the CPU, and Adam would magnify a GPU's other rounding.
        kind = "cuda" if ranks.backend(self.size) == "nccl" else "cpu"
        with mock.patch.dict(os.environ, {DEVICE_VARIABLE: kind}):
            model = self.model()
            return observe(partial(self.naive, model, fault), model, label=self.label)


def random_rows(count: int, features: int, seed: int) -> Batch:
    """On the device. Scales differ, so that no row's loss can stand in for another's."""
    with seeded(seed):
        x = torch.randn(count, features) * torch.rand(count, 1) * 3
        y = torch.randint(CLASSES, (count,))
    return x.to(devices.device()), y.to(devices.device())


def prepared(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new rank, with the seeds and the precision that a check has."""
    torch.backends.cudnn.allow_tf32 = False
    with seeded(dist.get_rank()):
        return function(*arguments)


def observe(
    call: Callable[[], Any],
    model: nn.Module | None = None,
    *,
    include: Iterable[torch.optim.Optimizer | nn.Module | torch.Tensor] = (),
    label: str = "your answer",
    placement: bool = False,
) -> Run:
    """`workloads.observe` for one rank. Every rank must call it, for it gathers sharded state.

    `notes["collectives"]` holds those that `call` started. Parameters are named as in the bare
    model, even inside DDP. With `placement`, a CPU also refuses the host tensors that a GPU and
    NCCL would; that suits answers which build no DDP or FSDP wrapper of their own.
    """
    device = devices.device()
    before, earlier = state_of(model), len(ranks.collectives())
    with ExitStack() as stack:
        if placement and device.type == "cpu":
            stack.enter_context(virtual_device())
            stack.enter_context(_device_tensors_only())
        escapes = stack.enter_context(watch_escapes())
        meter = stack.enter_context(measure(device=device, flops=True))
        meter.include(*([] if model is None else [model]), *include)
        result = call()
    collectives = ranks.collectives()[earlier:]
    return Run(
        label=label,
        result=result,
        before=before,
        after=state_of(model),
        usage=meter.usage,
        flops=meter.flops,
        host_peak=meter.host_peak,
        cuda_peak=None,
        escapes=escapes,
        recording=loop.Recording(),
        notes={"collectives": collectives},
    )


@contextmanager
def instances_of(kind: type) -> Iterator[list[str]]:
    """Note the class's name each time that one is built, for tasks that ask for it by hand."""
    built: list[str] = []

    def note(initialise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        built.append(kind.__name__)
        initialise(*args, **kwargs)

    with wrapped(kind, "__init__", note):
        yield built


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host of all of a tensor. If it is sharded, every rank must ask."""
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True)


def state_of(model: nn.Module | None) -> ModelState:
    """As `ModelState.of`, but with shards gathered, so every rank must ask."""
    if model is None:
        return ModelState()
    bare = model.module if isinstance(model, DistributedDataParallel) else model
    parameters = dict(bare.named_parameters())
    return ModelState(
        {name: whole(p) for name, p in parameters.items()},
        {name: whole(p.grad) for name, p in parameters.items() if p.grad is not None},
        {name: whole(buffer) for name, buffer in bare.named_buffers()},
        {name: module.training for name, module in bare.named_modules()},
    )


@contextmanager
def _device_tensors_only() -> Iterator[None]:
    def refuse_host(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        flat = (x for value in values for x in (value if isinstance(value, list) else [value]))
        with internals.without_function_modes():
            if any(isinstance(x, torch.Tensor) and on_host(x) for x in flat):
                raise MixedDevices(
                    "No backend type associated with device type cpu. With NCCL, a collective's "
                    "tensors must be on the same device as the model."
                )
        return collective(*args, **kwargs)

    with ExitStack() as stack:
        for name in _TAKE_TENSORS:
            stack.enter_context(wrapped(dist, name, refuse_host))
        yield
