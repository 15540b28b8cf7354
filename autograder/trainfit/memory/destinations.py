"""Decide whether a device named in the user's code is the host or the virtual device.

On a laptop "cpu" is ambiguous. In `x.to("cpu")` it is the host, but after
`device = "cuda" if torch.cuda.is_available() else "cpu"` it stands for the GPU. It is read as the
host where the code spells that out, and gets the benefit of the doubt otherwise.
"""

import dis
import re
import sys
from functools import lru_cache
from types import CodeType, FrameType

import torch

from trainfit.callsite import frames, user_frame

HOST = torch.device("cpu")
DEVICE = torch.device("cpu", 0)

_HOST_NAME = re.compile(r"cpu|host|offload", re.IGNORECASE)


def means_host(device: torch.device | str | int) -> bool:
    if device is HOST:
        return True
    if str(device) != "cpu":
        return False
    callers = (frame for frame in frames(sys._getframe()) if not _is_a_mode(frame))
    return any(
        frame is not None and _spells_out_host(frame.f_code, frame.f_lasti)
        for frame in (next(callers, None), user_frame())
    )


def _is_a_mode(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("trainfit.memory", "torch.overrides"))


@lru_cache(maxsize=1024)
def _spells_out_host(code: CodeType, offset: int) -> bool:
    """Whether the running call, or else its function, names the CPU and no GPU."""
    instructions = list(dis.get_instructions(code))
    call = [instruction for instruction in instructions if instruction.offset <= offset][-1]
    inside = [i for i in instructions if i.opname.startswith("LOAD_") and _within(i, call)]
    if any(_mentions_gpu(instruction) for instruction in inside):
        return False
    if any(i.argval == "cpu" for i in inside):
        return True
    # The receiver's own name says nothing, as in `host_copy.to(device)`.
    arguments = _after_the_method(inside)
    if any(isinstance(i.argval, str) and _HOST_NAME.search(i.argval) for i in arguments):
        return True
    return "cpu" in code.co_consts and not any(map(_mentions_gpu, instructions))


def _after_the_method(loads: list[dis.Instruction]) -> list[dis.Instruction]:
    moves = [index for index, load in enumerate(loads) if load.argval == "to"]
    return loads[moves[-1] + 1 :] if moves else loads[-1:]


def _mentions_gpu(instruction: dis.Instruction) -> bool:
    value = instruction.argval
    return isinstance(value, str) and value.startswith(("cuda", "accelerator", "mps"))


def _within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    a, b = inner.positions, outer.positions
    if a is None or b is None or None in (*a, *b):
        return False
    starts_inside = (a.lineno, a.col_offset) >= (b.lineno, b.col_offset)
    return starts_inside and (a.end_lineno, a.end_col_offset) <= (b.end_lineno, b.end_col_offset)
