"""Compare tensors, and find the likely mistake behind a difference."""

import math
from collections.abc import Callable

import torch

from trainfit.checks.block import may_quote
from trainfit.checks.failures import NotYet
from trainfit.workloads.runs import Run, Tensors

# Rounding differs by about 1e-6 between devices and batch sizes; mistakes by 1e-2 or more.
TOLERANCE = 1e-3
_SMALL_TENSOR = 0.01  # of the whole norm; a smaller tensor is judged against this floor


def flat(tensors: Tensors, like: Tensors) -> torch.Tensor:
    """One vector in the order of `like`, with zeros for what is missing."""
    pieces = [tensors.get(name, torch.zeros_like(x)).double().flatten() for name, x in like.items()]
    return torch.cat(pieces) if pieces else torch.zeros(0)


def error_by_name(got: Tensors, wanted: Tensors) -> dict[str, float]:
    """Each tensor's relative error; infinite where its shape or finiteness is wrong."""
    floor = _SMALL_TENSOR * float(flat(wanted, wanted).norm()) + 1e-30
    errors = {}
    for name, tensor in wanted.items():
        mine, theirs = got.get(name, torch.zeros_like(tensor)).double(), tensor.double()
        error = math.inf
        if mine.shape == theirs.shape and mine.isfinite().all():
            error = float((mine - theirs).norm()) / max(float(theirs.norm()), floor)
        errors[name] = error
    return errors


def close(got: Tensors, wanted: Tensors, tolerance: float = TOLERANCE) -> bool:
    return all(error <= tolerance for error in error_by_name(got, wanted).values())


def difference(what: str, got: Tensors, wanted: Tensors, oracle: str, tolerance: float) -> str:
    """One sentence on how `got` differs: not finite, zero, scaled, or pointing elsewhere."""
    for name, tensor in wanted.items():
        if name in got and got[name].shape != tensor.shape:
            return (
                f"{name} has shape {tuple(got[name].shape)}, and {tuple(tensor.shape)} is needed."
            )
    mine, theirs = flat(got, wanted), flat(wanted, wanted)
    if not mine.isfinite().all():
        return f"Your {what} holds NaN or infinity, and that of {oracle} is finite."
    if not mine.any():
        return f"Your {what} is exactly zero, and that of {oracle} is not."
    scale = float(mine @ theirs / (theirs @ theirs))
    if (mine - scale * theirs).norm() <= tolerance * mine.norm() and abs(scale - 1) > tolerance:
        if scale < 0:
            return f"Your {what} points the opposite way to that of {oracle}."
        factor, side = (scale, "large") if scale > 1 else (1 / scale, "small")
        digits = 1 if factor >= 1.95 else 3
        return f"Your {what} points the right way but is {factor:.{digits}f} times too {side}."
    name, worst = max(error_by_name(got, wanted).items(), key=lambda item: item[1])
    overall = float((mine - theirs).norm() / theirs.norm())
    differs = f"Your {what} differs from that of {oracle} by"
    if len(wanted) == 1:
        return f"{differs} {worst:.1%}, and must be within {tolerance:.1%}."
    return (
        f"{differs} {overall:.1%} overall and {worst:.1%} in {name}. "
        f"Each tensor must be within {tolerance:.1%}."
    )


def blame(
    measured: str,
    run: Run,
    oracle: Run,
    matches: Callable[[Run], bool],
    mistake: str,
    advice: str = "",
) -> NotYet:
    """The failure for a wrong result. `matches` says whether a run's result equals the student's.

    A known wrong computation with the same result is the best evidence, then the recorded loop,
    and failing both, `mistake` and `advice`.
    """
    for suspect in (*run.suspects, *oracle.suspects):
        if matches(suspect.outcome()):
            return NotYet(measured, suspect.message, mistake=suspect.mistake)
    # Whatever the recorder also says of the naive computation cannot be the cause.
    harmless = {finding.rule for finding in oracle.recording.findings}
    findings = [finding for finding in run.recording.findings if finding.rule not in harmless]
    if not findings:
        return NotYet(measured, advice, mistake=mistake)
    lines = (
        f"Line {finding.line}: {finding.message}" if may_quote(finding.file) else finding.message
        for finding in findings[:3]
    )
    return NotYet(measured, *lines, mistake=findings[0].rule)
