"""Python hashes text differently in each process. Forked workers, and one notebook, hide that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import get_worker_info


@contextmanager
def other_text_hashes(function: Callable[..., Any] | None) -> Iterator[None]:
    """Inside the block, the function's module hashes text as another process would."""
    namespace = getattr(function, "__globals__", {})
    namespace.setdefault("hash", _salted)
    try:
        yield
    finally:
        if namespace["hash"] is _salted:
            del namespace["hash"]


def _salted(value: Any) -> int:
    if not _holds_text(value):
        return hash(value)
    info = get_worker_info()
    return hash(f"{info and info.id} {hash(value)}")


def _holds_text(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_holds_text, value))
    return isinstance(value, str | bytes)
