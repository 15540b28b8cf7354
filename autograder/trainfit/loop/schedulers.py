"""What can be read from a learning-rate scheduler."""

from collections.abc import Iterator

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from trainfit.loop import _torch


def classes_with_own_step(base: type = LRScheduler) -> Iterator[type]:
    if "step" in vars(base):
        yield base
    subclass: type
    for subclass in base.__subclasses__():
        yield from classes_with_own_step(subclass)


def horizon(scheduler: LRScheduler) -> int | None:
    """The number of steps in which the schedule means to finish, where it has one."""
    start, last = _torch.stages(scheduler)
    match last:
        case lr_scheduler.OneCycleLR():
            length = last.total_steps
        case lr_scheduler.CosineAnnealingLR():
            length = last.T_max
        case lr_scheduler.PolynomialLR():
            length = last.total_iters
        case lr_scheduler.LinearLR() if last.end_factor < last.start_factor:
            length = last.total_iters
        case lr_scheduler.LambdaLR():
            # Hugging Face's schedules are partial functions with this keyword.
            length = getattr(last.lr_lambdas[0], "keywords", {}).get("num_training_steps", 0)
        case _:
            return None
    return start + int(length) if length else None
