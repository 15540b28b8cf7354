"""Every use that the recorder makes of PyTorch's private parts."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim.lr_scheduler import LRScheduler

from trainfit.loop.events import Mean
from trainfit.patching import wrapped

Around = Callable[..., Any]

LOSS = nn.modules.loss._Loss
DROPOUT = nn.modules.dropout._DropoutNd
NORM = nn.modules.batchnorm._NormBase
STEP_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__
REDUCTION_MEAN = 1

# Autograd numbers its nodes as it makes them, so a forward owns a range of numbers.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


@contextmanager
def unseen() -> Iterator[None]:
    """Hide tensor work from dispatch modes, function modes, autocast and autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def is_transformed() -> bool:
    """Whether code is being traced, vectorised or captured, so that values cannot be read."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def in_custom_function() -> bool:
    """Whether grad is off only because an autograd.Function, such as a checkpoint, is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def around_module_calls(around: Around) -> AbstractContextManager[None]:
    # A global forward hook would move every module off its fast path.
    return wrapped(nn.Module, "_call_impl", around)


def around_backward(around: Around) -> AbstractContextManager[None]:
    return wrapped(torch.autograd, "_engine_run_backward", around)


def around_scheduler_start(around: Around) -> AbstractContextManager[None]:
    return wrapped(LRScheduler, "_initial_step", around)


@contextmanager
def around_clipping(around: Around, *, by_norm: bool) -> Iterator[None]:
    """Reach the clipping functions under any name that they were imported by.

    Each is a no_grad wrapper round the real function, which is replaced in the wrapper's closure.
    """
    wrapper: Any = clip_grad._clip_grads_with_norm_ if by_norm else clip_grad.clip_grad_value_
    while not wrapper.__code__.co_name.startswith("_no_grad"):
        wrapper = wrapper.__wrapped__
    (cell,) = wrapper.__closure__
    original = cell.cell_contents
    cell.cell_contents = functools.partial(around, original)
    try:
        yield
    finally:
        cell.cell_contents = original


def own_parameters(module: nn.Module) -> Iterable[torch.Tensor | None]:
    return module._parameters.values()


def has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "_opt_called", False)


def stages(scheduler: LRScheduler) -> tuple[int, LRScheduler]:
    """The step at which a sequence's last schedule starts, and that schedule."""
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR) and scheduler._milestones:
        return scheduler._milestones[-1], scheduler._schedulers[-1]
    return 0, scheduler


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def norms(tensors: list[torch.Tensor]) -> list[float]:
    """Each tensor's norm, with one transfer per device and dtype."""
    groups: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    found = [0.0] * len(tensors)
    for indices in groups.values():
        values = torch.stack(torch._foreach_norm([tensors[index] for index in indices]))
        for index, value in zip(indices, values.tolist(), strict=True):
            found[index] = value
    return found


def _root_node(root: Any) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def node_numbers(roots: Sequence[Any]) -> Iterator[int]:
    """The numbers of the graph's nodes, nearest to the roots first."""
    queue = [node for node in map(_root_node, roots) if node is not None]
    seen = set(queue)
    for node in queue:
        yield node._sequence_nr()
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                queue.append(child)


def _saved(node: Any, name: str) -> Any:
    """What a node saved, unless reading it would run a hook, such as a recomputation."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and raw.unpack_hook is not None:
        raise LookupError(name)
    return getattr(node, f"_saved_{name}")


def _input_size(node: Any) -> int:
    child, index = node.next_functions[0]
    return torch.Size(child._input_metadata[index].shape).numel()


def _mean_at(node: Any, weight: float) -> Mean | None:
    name = node.name()
    if name == "MeanBackward0":
        return Mean(weight, _input_size(node), _input_size(node))
    if getattr(node, "_saved_reduction", None) != REDUCTION_MEAN:
        return None
    if not name.startswith("NllLoss"):
        return Mean(weight, _input_size(node), _input_size(node))
    size = _saved(node, "target").numel()
    weighted = _saved(node, "weight") is not None
    return Mean(weight, size if weighted else round(float(_saved(node, "total_weight"))), size)


def mean_loss(roots: Sequence[Any], gradients: Sequence[Any]) -> Mean | None:
    """Follow a scalar loss back through constant factors to the mean in its first term."""
    if len(roots) != 1 or type(gradients[0]) is not torch.Tensor or gradients[0].numel() != 1:
        return None
    node = _root_node(roots[0])
    try:
        weight = float(gradients[0])
        while node is not None:
            name = node.name()
            inputs = [child for child, _ in node.next_functions]
            if name.startswith(("MulBackward", "DivBackward")):
                if inputs[0] is None and name.startswith("Mul"):
                    weight *= float(_saved(node, "self"))
                    inputs.reverse()
                elif any(inputs[1:]):
                    return None
                else:
                    weight *= float(_saved(node, "other")) ** (1 if name.startswith("Mul") else -1)
            elif not name.startswith(("AddBackward", "ToCopyBackward")):
                return _mean_at(node, weight)
            node = inputs[0] or inputs[-1]
    except (LookupError, RuntimeError, AttributeError, TypeError, ArithmeticError):
        # A freed or unusual graph. If it is at fault, backward itself will say so.
        pass
    return None
