"""See every collective. This is the package's only use of private torch APIs.

Python's `torch.distributed`, DDP's C++ reducer, FSDP and DTensor all end in the dispatcher's `c10d`
operators. A kernel on the BackendSelect key meets each call once, in any thread, and unlike a
dispatch mode it leaves every other operator alone.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from trainfit.ranks.records import Collective, user_lines

# Each public name, and the operators behind it.
_OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": (
        *("allgather_", "_allgather_base_"),
        *("allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    ),
    "reduce_scatter": (
        *("reduce_scatter_", "_reduce_scatter_base_"),
        "reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "barrier": ("barrier", "monitored_barrier_"),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
}
_PEER_ARGUMENTS = ("root_rank", "dst", "src")
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def watch_collectives(note: Callable[[Collective], None]) -> torch.library.Library:
    """Call `note` before each collective starts, for as long as the returned object lives."""
    library = torch.library.Library("c10d", "IMPL")
    for name, operators in _OPERATORS.items():
        for operator in operators:
            kernel = partial(_kernel, note, name, getattr(torch.ops.c10d, operator).default)
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel(
    note: Callable[[Collective], None], name: str, operator: Any, keys: Any, *args: Any, **more: Any
) -> Any:
    names = (argument.name for argument in operator._schema.arguments)
    with torch._C.DisableTorchFunction():
        note(_describe(name, dict(zip(names, args, strict=False)) | more))
        return operator.redispatch(keys & _BELOW, *args, **more)


def _describe(name: str, arguments: dict[str, Any]) -> Collective:
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    members = tuple(dist.get_process_group_ranks(group))
    sides = [
        [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        for value in ([] if name == "barrier" else arguments.values())
    ]
    whole = max(sides, key=_bytes, default=[])
    return Collective(
        name,
        _bytes(whole),
        next((members[arguments[key]] for key in _PEER_ARGUMENTS if key in arguments), None),
        str(whole[0].dtype).removeprefix("torch.") if whole else "",
        group.group_name,
        members,
        # Not this thread's, because CUDA runs backward on a thread with no user frames.
        user_lines(sys._current_frames().get(threading.main_thread().ident or 0)),
    )


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
