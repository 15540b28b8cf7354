"""Seeds that are the same everywhere, unless a course sets its secret."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainfit.settings import SECRET_VARIABLE


def mixed_seed(seed: int) -> int:
    secret = os.environ.get(SECRET_VARIABLE, "")
    digest = hashlib.sha256(f"{seed}:{secret}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:4], "big")


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Seed torch's generators inside the block, and put them back afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(mixed_seed(seed))
        if gpus:
            torch.cuda.manual_seed(mixed_seed(seed))
        yield
