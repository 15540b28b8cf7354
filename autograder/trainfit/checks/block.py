"""The `with check(answer):` block, which turns whatever happens inside it into a verdict."""

import gc
import sys
import traceback
from contextlib import ExitStack
from types import FrameType, TracebackType
from typing import Any, Self

from trainfit import devices, verdict
from trainfit.callsite import is_user_file
from trainfit.checks import crashes
from trainfit.checks.device_use import device_use
from trainfit.checks.failures import CheckFailed, MemoryEvidence, NotYet
from trainfit.checks.isolation import private_names, standard_settings
from trainfit.errors import CannotRunHere
from trainfit.verdict import Margin, Outcome, Verdict
from trainfit.workloads.runs import host_is_device

_open: list["Check"] = []


class Check:
    """Judges in silence. `trainfit.check` also shows the verdict."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer
        self.margins: list[Margin] = []

    def __enter__(self) -> Self:
        cell = sys._getframe(1)
        self.exercise = _name_of(self.answer, cell)
        self._device = devices.device().type
        answer_file = getattr(getattr(self.answer, "__code__", None), "co_filename", None)
        file = cell.f_code.co_filename
        self._secret_file = None if file == answer_file else file
        with ExitStack() as stack:
            stack.enter_context(private_names(cell))
            stack.enter_context(standard_settings())
            if device_use(self.answer).moves_conditionally:
                # With no GPU it skips its moves, so what it leaves on the host proves nothing.
                stack.enter_context(host_is_device())
            _open.append(self)
            stack.callback(_open.remove, self)
            self._undo = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with self._undo:
            if isinstance(error, KeyboardInterrupt):
                return
            outcome, failure = self._judge(error)
        result = Verdict(
            self.exercise, outcome, self._device, str(failure), failure.mistake, tuple(self.margins)
        )
        verdict.record(result)
        self.show(result, failure.evidence)
        if error is not None:
            del _  # this frame joins the new traceback, and must not hold the old one
            _release(error)
            raise CheckFailed(result) from None

    def show(self, result: Verdict, evidence: MemoryEvidence | None) -> None:
        """Called with each verdict, before a failure is raised."""

    def may_quote(self, file: str) -> bool:
        """Whether a file is the student's. The check's own cell may be a hidden test."""
        return is_user_file(file) and file != self._secret_file

    def _judge(self, error: BaseException | None) -> tuple[Outcome, NotYet]:
        if error is None:
            return Outcome.PASSED, NotYet()
        if isinstance(error, NotYet):
            return Outcome.NOT_YET, error
        if isinstance(error, CannotRunHere):
            return Outcome.CANNOT_RUN, NotYet(str(error))
        if crashes.is_stub(error):
            advice = "Replace `raise NotImplementedError` with your answer, and run that cell."
            return Outcome.NOT_ATTEMPTED, NotYet(advice)
        return Outcome.NOT_YET, crashes.explain(error, self.may_quote)


def may_quote(file: str) -> bool:
    return _open[-1].may_quote(file) if _open else is_user_file(file)


def note_margin(margin: Margin) -> None:
    if _open:
        _open[-1].margins.append(margin)


def _name_of(answer: Any, cell: FrameType) -> str:
    """The name that the cell calls the answer by, even if it is a partial or an alias."""
    names = (name for name in cell.f_code.co_names if cell.f_globals.get(name, cell) is answer)
    return next(names, None) or getattr(answer, "__name__", "answer")


def _release(error: BaseException) -> None:
    """A notebook keeps its last error for ever, and with it every tensor in its frames."""
    for link in crashes.chain(error):
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
    gc.collect(1)
