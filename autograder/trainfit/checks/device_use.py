"""Read how an answer chooses its device, which one run on one device cannot show.

Whatever cannot be read gets the benefit of the doubt.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from trainfit.callsite import is_user_file

# Code that holds none of these cannot tell one kind of device from another.
_QUESTIONS = {
    *("type", "str", "is_cuda", "is_cpu", "is_available", "is_initialized", "device_count"),
    *("get_device", "accelerator", "get_device_module", "get_device_states", "get_default_device"),
}
_WAYS_TO_A_GPU = {"cuda", "getattr", "accelerator", "get_device_module", "get_device_states"}


@dataclass
class DeviceUse:
    """What an answer mentions, with the notebook's functions and classes that it refers to."""

    words: set[str] = field(default_factory=set)  # names, attributes and strings
    uncertain: bool = False  # it may have learnt the device elsewhere, as from a global
    moves_conditionally: bool = False  # as in `if torch.cuda.is_available(): x = x.cuda()`

    def hard_codes(self, device_type: str) -> bool:
        """Whether it names this kind of device, and never asks which kind it is on."""
        return device_type in self.words and not (self.uncertain or self.words & _QUESTIONS)

    def ignores_gpus(self) -> bool:
        """Whether it has no way to reach `torch.cuda`."""
        return not (self.uncertain or self.words & _WAYS_TO_A_GPU)


def device_use(answer: Any) -> DeviceUse:
    use = DeviceUse()
    functions = list(_own_functions(answer))
    use.uncertain = not functions
    for function in functions:  # the list grows as helpers are found
        try:
            nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        except (OSError, SyntaxError):
            use.uncertain = True
            continue
        use.words.update(filter(None, map(_word, nodes)))
        use.uncertain |= any(map(_may_ask, nodes))
        branches = (node for node in nodes if isinstance(node, ast.If | ast.IfExp))
        use.moves_conditionally |= any(_moves_to_gpu(n) for b in branches for n in ast.walk(b))
        for name, value in _outside_values(function, nodes).items():
            helpers = list(_own_functions(value))
            functions += [helper for helper in helpers if helper not in functions]
            use.uncertain |= not (helpers or _is_plain_import(name, value))
    return use


def _own_functions(value: Any) -> Iterator[FunctionType]:
    """A user's function without its decorators, or the methods of a user's class."""
    classes = value.__mro__ if isinstance(value, type) else ()
    for member in [member for owner in classes for member in vars(owner).values()] or [value]:
        function = inspect.unwrap(member) if callable(member) else None
        if isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename):
            yield function


def _word(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Constant(value=str(word)):
            return word
    return None


def _may_ask(node: ast.AST) -> bool:
    """A comparison of devices, a failed attempt and a device put into text can all tell."""
    if isinstance(node, ast.Compare):
        return any(_word(part) in ("device", "cpu", "cuda") for part in ast.walk(node))
    return isinstance(node, ast.ExceptHandler | ast.JoinedStr)


def _moves_to_gpu(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr="cuda")):
            return True
        case ast.Call(func=ast.Attribute(attr="to"), args=[ast.Constant(value=str(device)), *_]):
            return device.startswith("cuda")
    return False


def _outside_values(function: FunctionType, nodes: list[ast.AST]) -> dict[str, Any]:
    """The globals and enclosed variables that a function reads."""
    outside = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            outside[name] = cell.cell_contents
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {name: outside[name] for name in {node.id for node in names} - local if name in outside}


def _is_plain_import(name: str, value: Any) -> bool:
    """Not so `generator`, after `generator = torch.cuda if on_gpu else torch`."""
    if isinstance(value, ModuleType) and value not in (torch, torch.cpu, torch.cuda):
        return True
    return name == getattr(value, "__name__", None)
