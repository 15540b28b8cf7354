"""Expectations on what an answer returns."""

import reprlib
from typing import Any, NoReturn

import torch

from trainfit.checks.diagnosis import TOLERANCE, blame, close, difference
from trainfit.checks.failures import NotYet
from trainfit.errors import CannotRunHere
from trainfit.workloads.runs import Run


def that(condition: Any, message: str, mistake: str | None = None) -> None:
    """Require anything else. The message says what was found, and what was needed."""
    if not condition:
        raise NotYet(message, mistake=mistake)


def cannot_run(reason: str) -> NoReturn:
    """End the check with no mark. The reason says what this machine lacks."""
    raise CannotRunHere(reason)


def same_result(
    run: Run, oracle: Run, what: str = "result", tolerance: float = TOLERANCE, advice: str = ""
) -> None:
    """The answer returned the oracle's number, tensor, or list of them, and of the same kind."""
    _require_kind(run.result, oracle.result, f"Your {what}")
    if _same(run.result, oracle.result, tolerance):
        return
    if isinstance(oracle.result, torch.Tensor):
        got, wanted = ({what: x.result.detach().cpu()} for x in (run, oracle))
        measured = difference(what, got, wanted, oracle.label, tolerance)
    else:
        measured = f"Your {what} is {_shown(run.result)}, and should be {_shown(oracle.result)}."

    def matches(other: Run) -> bool:
        return _same(run.result, other.result, tolerance)

    raise blame(measured, run, oracle, matches, "wrong-result", advice)


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    if isinstance(value, list | tuple):
        return "a list"
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        value = value.item()  # NumPy's scalars are numbers too
    return "a Python number" if isinstance(value, int | float) else f"a {type(value).__name__}"


def _require_kind(got: Any, wanted: Any, subject: str) -> None:
    if _kind(got) != _kind(wanted):
        found = "None. Is a `return` missing?" if got is None else f"{_kind(got)}."
        advice = ""
        if isinstance(got, torch.Tensor) and isinstance(wanted, float):
            advice = "A tensor can keep its graph alive. `.item()` gives the plain number."
        needed = f"{subject} should be {_kind(wanted)}, but is {found}"
        raise NotYet(needed, advice, mistake="wrong-type")
    if isinstance(wanted, list | tuple):
        for mine, theirs in zip(got, wanted, strict=False):
            _require_kind(mine, theirs, f"Each item in {subject[0].lower()}{subject[1:]}")


def _same(got: Any, wanted: Any, tolerance: float) -> bool:
    if _kind(got) != _kind(wanted):
        return False
    if isinstance(wanted, list | tuple):
        pairs = zip(got, wanted, strict=False)
        return len(got) == len(wanted) and all(_same(*pair, tolerance) for pair in pairs)
    if isinstance(wanted, torch.Tensor):
        return close({"": got.detach().cpu()}, {"": wanted.detach().cpu()}, tolerance)
    if isinstance(wanted, float):
        return bool(abs(got - wanted) <= tolerance * abs(wanted))
    return bool(got == wanted)


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = [*map(_shown, value[:10]), *(["..."] if len(value) > 10 else [])]
        return f"[{', '.join(items)}]"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.5g}" if isinstance(value, float) else reprlib.repr(value)
