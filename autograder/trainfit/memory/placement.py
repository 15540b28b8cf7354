"""Tell host from device on a CPU, and refuse what CUDA would refuse.

Tensors on the virtual device report `cpu:0`, and tensors on the host plain `cpu`. A storage is on
the device unless it carries the host's mark.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trainfit.memory import internals
from trainfit.memory.destinations import DEVICE, HOST, means_host

HOST_MARK = "_trainfit_on_host"

_MOVES = {torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.cuda, torch.Tensor.type_as}
_CONVERSIONS = {torch.as_tensor, torch.asarray}
_TO_NUMPY = {torch.Tensor.numpy, torch.Tensor.__array__}
_GET_DEVICE = torch.Tensor.device.__get__
_SET_GRAD = torch.Tensor.grad.__set__  # type: ignore[union-attr]
_MAY_MIX = {
    *("copy_", "_foreach_copy_", "set_", "is_same_size", "_has_compatible_shallow_copy_type"),
    *("_pack_padded_sequence", "_ctc_loss", "is_set_to"),
}
_TAKES_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


class MixedDevices(RuntimeError):
    """One operator was given tensors from both the host and the device."""


class NotOnHost(TypeError):
    """A tensor on the device was handed to NumPy."""


def on_host(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return hasattr(tensor.untyped_storage(), HOST_MARK)


def mark_as_host(tensor: torch.Tensor) -> torch.Tensor:
    """Declare that a CPU tensor, and every view of it, is on the host."""
    if tensor.layout == torch.strided:
        setattr(tensor.untyped_storage(), HOST_MARK, True)
    return tensor


@contextmanager
def virtual_device() -> Iterator[None]:
    """Inside the block, tensors made without `device=` are on the host, as they are with a GPU."""
    operators = _Operators()

    def backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with operators.placing(host=False, strict=False):
            return run(*args, **kwargs)

    with operators, internals.everywhere(_Calls(operators)), internals.around_backward(backward):
        yield


class _Operators(internals.DispatchMode):
    """Marks each result, from its inputs or from the call that it is part of."""

    def __init__(self) -> None:
        super().__init__()
        self.host = True  # where a result made from no tensor goes
        self.forced = False  # whether every result goes there
        self.strict = True  # autograd's own operators are not the user's to get wrong

    @contextmanager
    def placing(self, host: bool, forced: bool = False, strict: bool = True) -> Iterator[None]:
        before = self.host, self.forced, self.strict
        self.host, self.forced, self.strict = host, forced, strict
        try:
            yield
        finally:
            self.host, self.forced, self.strict = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with internals.without_function_modes():
            name = func.__name__.partition(".")[0]
            inputs = [] if name == "lift_fresh" else _tensors(*args, *kwargs.values())
            hosts = [on_host(x) for x in inputs]
            if self.strict and any(hosts) and not all(hosts):
                _refuse_mix(name, args)
            result = func(*args, **kwargs)
            if self.host if self.forced or not inputs else all(hosts):
                old = {id(x.untyped_storage()) for x in inputs if x.layout == torch.strided}
                for x in _tensors(result):
                    if x.layout == torch.strided and id(x.untyped_storage()) not in old:
                        mark_as_host(x)
            return result


def _refuse_mix(name: str, args: Any) -> None:
    if name in _MAY_MIX:
        return
    if name in _TAKES_HOST_INDICES and not on_host(args[0]):
        args = (args[0], *args[2:])
    # A lone number may come from the host, unless it is in a list or is being written to.
    written = args[0] if name.endswith("_") else None
    strays = [
        x
        for value in args
        for x in _tensors(value)
        if on_host(x) and (x.dim() or x is not value or x is written)
    ]
    if strays:
        raise MixedDevices(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"the GPU and the host! (in {name}, a tensor of shape {tuple(strays[0].shape)} "
            "is on the host)"
        )


class _Calls(TorchFunctionMode):
    """Reads where each call asks its result to go."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if isinstance(func, internals.Operator):
            return func(*args, **kwargs)
        with internals.without_function_modes():
            inputs = _tensors(*args, *kwargs.values())
            answer = self._special(func, args, kwargs)
            hosts = [on_host(x) for x in inputs]
        if answer is not None:
            return answer()

        kwargs.pop("pin_memory", None)
        wanted = kwargs.get("device")
        if wanted is None and not inputs:
            wanted = internals.default_device()
        if wanted is None:
            placing = self._operators.placing(all(hosts))
        else:
            placing = self._operators.placing(means_host(wanted), forced=True)
            if "device" in kwargs:
                kwargs["device"] = HOST
        with placing:
            return func(*args, **kwargs)

    def _special(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """How to answer a call that is about placement itself, or None for any other call."""
        named = kwargs.get("device")  # it decides, even if the tensor that is copied is on meta
        if any(map(_is_meta, (*args, *kwargs.values()) if named is None else [named])):
            return lambda: func(*args, **kwargs)
        if func == _GET_DEVICE:
            where = HOST if on_host(args[0]) else DEVICE
            return lambda: where
        if func in _MOVES or (func in _CONVERSIONS and isinstance(args[0], torch.Tensor)):
            return self._move(func, args, kwargs)
        if func == torch.Tensor.__deepcopy__ and on_host(args[0]):
            return lambda: args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if func == torch.Tensor.pin_memory:
            return args[0].clone
        if func in _TO_NUMPY and not on_host(args[0]) and not kwargs.get("force"):
            raise NotOnHost(
                "can't convert a tensor on the GPU to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        if func == _SET_GRAD and args[1] is not None and on_host(args[0]) != on_host(args[1]):
            raise MixedDevices("A gradient must be on the same device as its parameter.")
        return None

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        tensor, to_host = args[0], on_host(args[0])
        options = {"dtype": tensor.dtype, "copy": bool(kwargs.get("copy"))}
        if func in (torch.Tensor.cpu, torch.Tensor.cuda):
            to_host = func == torch.Tensor.cpu
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, torch.Tensor):
                to_host, options["dtype"] = on_host(value), value.dtype
            elif isinstance(value, torch.dtype | torch.memory_format):
                options[type(value).__name__] = value
            elif isinstance(value, str | torch.device) or type(value) is int:
                to_host = means_host(value)
        if to_host == on_host(tensor):
            return lambda: tensor.to(**options)
        return lambda: _Transfer.apply(tensor, to_host, options | {"copy": True}, self._operators)


class _Transfer(torch.autograd.Function):
    """A copy between host and device. Its gradient goes back the other way."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, to_host: bool, options: dict[str, Any], mode: _Operators
    ) -> torch.Tensor:
        ctx.way_back = not to_host, {"dtype": tensor.dtype, "copy": True}, mode
        with mode.placing(to_host, forced=True), internals.without_function_modes():
            return tensor.to(**options)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Transfer.apply(gradients[0], *ctx.way_back), None, None, None


def _is_meta(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_meta
    return isinstance(value, str | torch.device) and str(value) == "meta"


def _tensors(*values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [x for x in value if isinstance(x, torch.Tensor)]
    return found
