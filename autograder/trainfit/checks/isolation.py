"""Give each check the same global settings, and give the notebook its own back afterwards."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch

from trainfit.workloads.seeds import mixed_seed, seeded


@contextmanager
def standard_settings() -> Iterator[None]:
    with ExitStack() as stack:

        def hold(setter: Callable[[Any], Any], now: Any, wanted: Any) -> None:
            stack.callback(setter, now)
            setter(wanted)

        stack.enter_context(torch.inference_mode(False))
        hold(torch.set_grad_enabled, torch.is_grad_enabled(), True)
        hold(torch.set_default_dtype, torch.get_default_dtype(), torch.float32)
        hold(torch.set_anomaly_enabled, torch.is_anomaly_enabled(), False)
        # Tensors this small run fastest on one thread, and graders run side by side.
        hold(torch.set_num_threads, torch.get_num_threads(), 1)
        if torch.get_default_device().type != "cpu":
            hold(torch.set_default_device, torch.get_default_device(), None)
        _turn_off_tf32(stack)

        stack.enter_context(seeded())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(mixed_seed(0))
        np.random.seed(mixed_seed(0))
        yield


def _turn_off_tf32(stack: ExitStack) -> None:
    """TF32 rounds to ten bits, which would blur right answers into wrong ones.

    torch has two sets of switches for it. The older set moves both, but refuses to be read once
    the newer one has been used.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    for backend in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
        stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False


@contextmanager
def private_names(frame: FrameType) -> Iterator[None]:
    """Undo what a notebook cell assigns inside the block.

    Otherwise a check's `job` and `run` would keep their tensors, and replace the learner's own.
    """
    namespace = frame.f_globals
    names = frame.f_code.co_names if frame.f_code.co_name == "<module>" else ()
    before = {name: namespace[name] for name in names if name in namespace}
    del frame
    try:
        yield
    finally:
        for name in names:
            namespace.pop(name, None)
        namespace.update(before)
