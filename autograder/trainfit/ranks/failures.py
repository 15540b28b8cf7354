"""How a launch can fail. `str(error)` never quotes code, which may belong to a hidden test."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainfit.callsite import Line
from trainfit.errors import TrainfitError
from trainfit.ranks.records import Raised


class _Explained(TrainfitError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the launcher's own frames, which say nothing."""
        notes = "\n".join(getattr(self, "__notes__", ()))
        return [*notes.splitlines(), f"{type(self).__name__}: {self}"]


class RankFailed(_Explained):
    """A rank raised an exception, which `raised` describes, or its process died."""

    def __init__(self, rank: int, what: str, raised: Raised | None = None) -> None:
        super().__init__(f"Rank {rank} {what}")
        self.rank, self.raised = rank, raised
        if raised is not None:
            self.add_note(raised.traceback)


class Position(NamedTuple):
    """What one rank was doing."""

    rank: int
    doing: str  # follows "rank 1 "
    lines: tuple[Line, ...] | None = None  # None unless it is running


class Hang(_Explained):
    """The ranks cannot finish, or did not finish in time."""

    def __init__(self, cause: str, positions: Sequence[Position]) -> None:
        self.cause, self.positions = cause, tuple(positions)
        super().__init__(self.describe(lambda file: False))
        for rank, _, lines in self.positions:
            if lines:
                self.add_note(f"rank {rank} is at {lines[-1]}")

    def describe(self, may_quote: Callable[[str], bool], otherwise: str = "") -> str:
        """The cause, and each rank's position with its innermost line that may be quoted."""
        text = [self.cause]
        for rank, doing, lines in self.positions:
            text.append(f"  rank {rank} {doing}")
            own = [str(line) for line in lines or () if may_quote(line.file)]
            if lines is not None and (own or otherwise):
                text.append(f"    {own[-1] if own else otherwise}")
        return "\n".join(text)

    def _render_traceback_(self) -> list[str]:
        return f"Hang: {self.describe(lambda file: True)}".splitlines()
