"""Choose the device that lessons and checks run on."""

import os

import torch

from trainfit.errors import TrainfitError
from trainfit.settings import DEVICE_CHOICES, DEVICE_VARIABLE


def device(choice: str | None = None) -> torch.device:
    """The GPU where there is one, else the CPU. `choice` or TRAINFIT_DEVICE overrides that."""
    choice = (choice or os.environ.get(DEVICE_VARIABLE) or "auto").strip().lower()
    if choice not in DEVICE_CHOICES:
        raise TrainfitError(
            f"Unknown device {choice!r}. Set --device or {DEVICE_VARIABLE} "
            f"to one of: {', '.join(DEVICE_CHOICES)}."
        )
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if choice == "cuda":
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise TrainfitError(
            f"The device 'cuda' was asked for, but torch {torch.__version__} {cause}. "
            "Use --device cpu, or run on a machine with a GPU and a CUDA build of torch."
        )
    return torch.device("cpu")
