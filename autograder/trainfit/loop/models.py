"""Describe calls of modules, and match them with the backward passes that use their graphs."""

import dis
import inspect
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn

from trainfit import callsite
from trainfit.loop import _torch
from trainfit.loop.events import Forward, Half, Model, Parameters, Site, UnusedGraph
from trainfit.loop.identity import IdentityMap
from trainfit.loop.ledger import Ledger, checksum, is_plain

DROPOUT, BATCH_NORM, OWN_CODE = "dropout", "BatchNorm", "code that reads self.training"
_GRAPHS_KEPT = 256
_STEPS_WAITED = 16
_INPUTS_READ = 8
_reads_mode: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def _mode_dependence(module: nn.Module) -> str | None:
    if isinstance(module, _torch.DROPOUT):
        return DROPOUT if module.p else None
    if isinstance(module, _torch.NORM):
        return BATCH_NORM if module.track_running_stats else None
    if isinstance(module, nn.MultiheadAttention):
        return DROPOUT if module.dropout else None
    if isinstance(module, nn.RNNBase):
        return DROPOUT if module.dropout and module.num_layers > 1 else None
    kind = type(module)
    if kind not in _reads_mode:
        code = getattr(inspect.getattr_static(kind, "forward"), "__code__", None)
        _reads_mode[kind] = (
            code is not None
            and "training" in code.co_names
            and callsite.is_user_file(code.co_filename)
        )
    return OWN_CODE if _reads_mode[kind] else None


def _tensors(values: Iterable[Any], depth: int = 2) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif depth and isinstance(value, Mapping):
            yield from _tensors(value.values(), depth - 1)
        elif depth and isinstance(value, list | tuple):
            yield from _tensors(value, depth - 1)


def _result_is_ignored() -> bool:
    """Whether the user's call is made for its side effects: a bare statement, or `_ = ...`."""
    frame = callsite.user_frame()
    if frame is None:
        return False
    return frame.f_lasti in _ignored_results(frame.f_code)


@lru_cache(maxsize=64)
def _ignored_results(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions, and of their caches, whose result is thrown away."""
    return frozenset(
        offset
        for call, after in pairwise(dis.get_instructions(code))
        if after.opname == "POP_TOP" or (after.opname.startswith("STORE") and after.argval == "_")
        for offset in range(call.offset, after.offset)
    )


def _half(weight: torch.Tensor) -> Half | None:
    dtype, autocast = weight.dtype, False
    if dtype is torch.float32 and _torch.any_autocast():
        device = "cuda" if weight.is_cuda else "cpu"
        if autocast := torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
    return Half(str(dtype).removeprefix("torch."), autocast) if dtype.itemsize == 2 else None


@dataclass(slots=True)
class Call:
    """What has run so far inside one outermost module."""

    first_node: int = field(default_factory=_torch.next_node_number)
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    training: set[str] = field(default_factory=set)
    evaluating: set[str] = field(default_factory=set)
    new_parameters: bool = False
    half: Half | None = None


class _Graph(NamedTuple):
    nodes: range
    forward: Forward
    backwards_before: int
    steps_before: int


class Models:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._models: IdentityMap[Model] = IdentityMap()
        self._mode_set: IdentityMap[bool] = IdentityMap()
        self._waiting: deque[_Graph] = deque(maxlen=_GRAPHS_KEPT)
        self._whole: weakref.ref[torch.Tensor] | None = None
        self._wholes = 0
        self._backwards = 0
        self._steps = 0

    def mode_set(self, module: nn.Module) -> None:
        self._mode_set.put(module, True)

    def visit(self, call: Call, module: nn.Module) -> None:
        if (inner := _torch.uncompiled(module)) is not module:  # its layers will not be seen to run
            for layer in inner.modules():
                self._visit(call, layer)
        self._visit(call, module)

    def _visit(self, call: Call, module: nn.Module) -> None:
        if kind := _mode_dependence(module):
            (call.training if module.training else call.evaluating).add(kind)
        for tensor in _torch.own_parameters(module):
            if tensor is not None and type(tensor) is nn.Parameter:
                known = self._ledger.find(tensor)
                if not (known and known.in_model):
                    call.new_parameters = True
                if call.half is None and tensor.requires_grad:
                    call.half = _half(tensor)

    def finish(self, call: Call, module: nn.Module, inputs: Iterable[Any], site: Site) -> Forward:
        model = self._models.get(module)
        if model is None or call.new_parameters:
            model = model or self._models.put(
                module, Model(type(_torch.uncompiled(module)).__name__)
            )
            self._list_parameters(model, module)
        suspect = bool(call.training) and not call.grad_enabled
        tensors = [tensor for tensor in islice(_tensors(inputs), _INPUTS_READ) if is_plain(tensor)]
        sums = tuple(map(checksum, tensors))
        whole = _torch.base(tensors[0]) if tensors else None
        forward = Forward(
            site,
            model,
            training=module.training,
            mode_just_set=bool(self._mode_set.pop(module)),
            layers_training=frozenset(call.training),
            layers_evaluating=frozenset(call.evaluating),
            grad_enabled=call.grad_enabled,
            inputs=hash(sums) if any(sums) else None,
            inputs_need_grad=any(tensor.requires_grad for tensor in tensors),
            sliced_from=None if whole is None else self._whole_number(whole),
            output_ignored=suspect and _result_is_ignored(),
            half=call.half,
        )
        nodes = range(call.first_node, _torch.next_node_number())
        if nodes and call.grad_enabled:
            self._waiting.append(_Graph(nodes, forward, self._backwards, self._steps))
        return forward

    def _whole_number(self, whole: torch.Tensor) -> int:
        if self._whole is None or self._whole() is not whole:
            self._whole = weakref.ref(whole)
            self._wholes += 1
        return self._wholes

    def _list_parameters(self, model: Model, module: nn.Module) -> None:
        for parameter in model.parameters:
            parameter.in_model = False
        found = []
        for name, tensor in module.named_parameters():
            if isinstance(tensor, nn.Parameter) and (added := self._ledger.add(tensor)):
                added.name, added.in_model = name.removeprefix("_orig_mod."), True
                found.append(added)
        model.parameters = frozenset(found)

    def differentiated(self, roots: Sequence[Any]) -> tuple[Forward, ...]:
        """The waiting forwards that lie behind `roots`. They wait no longer."""
        self._backwards += 1
        waiting = list(self._waiting)
        starts = [graph.nodes.start for graph in waiting]
        reached: set[int] = set()
        for number in _torch.node_numbers(roots):
            if len(reached) == len(waiting):
                break
            index = bisect_right(starts, number) - 1
            if index >= 0 and number in waiting[index].nodes:
                reached.add(index)
        self._waiting.clear()
        self._waiting.extend(graph for index, graph in enumerate(waiting) if index not in reached)
        return tuple(waiting[index].forward for index in sorted(reached))

    def outdated(self, stepped: Parameters | None) -> Iterator[UnusedGraph]:
        """Give up on graphs whose weights were `stepped`, or on all of them."""
        self._steps += 1
        for _ in range(len(self._waiting)):
            graph = self._waiting.popleft()
            if stepped is None or not stepped.isdisjoint(graph.forward.model.parameters):
                yield UnusedGraph(graph.forward.site, graph.forward, graph.backwards_before)
            elif self._steps - graph.steps_before < _STEPS_WAITED:
                self._waiting.append(graph)
