"""Read from a loss's graph what it was multiplied by, and what it is a mean of."""

from collections.abc import Sequence
from typing import Any

import torch

from trainfit.loop import _torch
from trainfit.loop.events import Mean

_MEAN, _SUM = 1, 2  # a loss function's `reduction`
_RESHAPES = ("ViewBackward", "UnsafeViewBackward", "ReshapeAliasBackward", "ToCopyBackward")


def read_loss(roots: Sequence[Any], gradients: Sequence[Any]) -> tuple[float, Mean | None]:
    """Follow a scalar loss back through constant factors to the mean in its first term."""
    factor = 1.0
    if len(roots) != 1 or type(gradients[0]) is not torch.Tensor or gradients[0].numel() != 1:
        return factor, None
    node = _torch.root_node(roots[0])
    try:
        factor = float(gradients[0])
        while node is not None:
            name = node.name()
            inputs = [child for child, _ in node.next_functions]
            if name.startswith(("MulBackward", "DivBackward")):
                if inputs[0] is None and name.startswith("Mul"):
                    factor *= float(_torch.saved(node, "self"))
                    inputs.reverse()
                elif any(inputs[1:]):
                    break
                else:
                    other = float(_torch.saved(node, "other"))
                    factor *= other if name.startswith("Mul") else 1 / other
            elif not name.startswith(("AddBackward", "ToCopyBackward")):
                return factor, _mean_at(node, factor)
            node = inputs[0] or inputs[-1]
    except (LookupError, RuntimeError, AttributeError, TypeError, ValueError, ArithmeticError):
        # A freed or unusual graph. If it is at fault, backward itself will say so.
        pass
    return factor, None


def _mean_at(node: Any, factor: float) -> Mean | None:
    """A sum is a mean too, with its count as its weight."""
    name = node.name()
    reduction = _torch.saved(node, "reduction")
    if name == "SumBackward0":
        size = _torch.input_size(node)
        count = _unmasked(node.next_functions[0][0], size)
    elif name.startswith("NllLoss") and reduction in (_MEAN, _SUM):
        size = _torch.saved(node, "target").numel()
        count = size if _torch.saved(node, "weight") is not None else _real_targets(node)
    elif name == "MeanBackward0" or reduction in (_MEAN, _SUM):
        count = size = _torch.input_size(node)
    else:
        return None
    if name == "MeanBackward0" or reduction == _MEAN:
        return Mean(factor, count, size)
    return Mean(factor * count, count, size) if size > 1 else None


def _real_targets(node: Any) -> int:
    ignored = _torch.saved(node, "ignore_index")
    # Autograd hands a negative index back as an unsigned number.
    return int((_torch.saved(node, "target") != (ignored + 2**63) % 2**64 - 2**63).sum())


def _unmasked(node: Any, size: int) -> int:
    """How many of the `size` terms that come from this node are not padding."""
    while node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    if node.name().startswith("NllLoss"):
        return _real_targets(node)
    if node.name().startswith("MaskedFillBackward"):
        mask = ~_torch.saved(node, "mask")
    elif node.name() == "MulBackward0" and not all(child for child, _ in node.next_functions):
        mask = _torch.saved(node, "other" if node.next_functions[0][0] else "self")
    else:
        return size
    if not ((mask == 0) | (mask == 1)).all():
        return size
    return int(mask.count_nonzero()) * size // mask.numel()
