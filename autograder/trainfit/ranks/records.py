"""What a rank tells its launcher. It all goes through files in one private folder."""

import pickle
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from trainfit.callsite import Line, frames, is_user_file

POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Collective:
    """One call that needs other ranks."""

    name: str  # "all_reduce", "broadcast", "all_gather", "reduce_scatter", "send"...
    bytes: int  # of the whole tensor: what an all_gather fills, what a reduce_scatter reads
    peer: int | None = None  # the root, or the other end of a send or recv
    dtype: str = field(default="", repr=False)
    group: str = field(default="", repr=False)
    members: tuple[int, ...] = field(default=(), repr=False)
    lines: tuple[Line, ...] = field(default=(), repr=False, compare=False)  # outermost first

    def __str__(self) -> str:
        text = f"{self.name} of {self.bytes:,} B ({self.dtype})" if self.bytes else self.name
        way = "from" if self.name in ("recv", "broadcast", "scatter") else "to"
        return text if self.peer is None else f"{text} {way} rank {self.peer}"


@dataclass(frozen=True)
class Pulse:
    """Where a rank's main thread is."""

    lines: tuple[Line, ...] = ()
    in_torch_distributed: bool = False


@dataclass(frozen=True)
class Raised:
    kind: str
    message: str
    lines: tuple[Line, ...]
    traceback: str


@dataclass(frozen=True)
class Returned:
    """The result is in the rank's result file."""


Record = Collective | Pulse | Raised | Returned

issued: list[Collective] = []


def collectives() -> tuple[Collective, ...]:
    """Inside a rank, the collectives that it has started so far."""
    return tuple(issued)


def user_lines(frame: FrameType | None) -> tuple[Line, ...]:
    """The user's lines on a stack, outermost first."""
    lines = [Line(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames(frame)]
    return tuple(line for line in reversed(lines) if is_user_file(line.file))


def file_of(folder: Path, rank: int, kind: str) -> Path:
    return folder / f"{rank}.{kind}"


class JournalWriter:
    """Unbuffered, so that the launcher knows all that a rank did before it hung or died."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._file = file_of(folder, rank, "journal").open("ab", buffering=0)
        self._lock = threading.Lock()

    def write(self, record: Record) -> None:
        data = pickle.dumps(record)
        with self._lock:
            self._file.write(len(data).to_bytes(4, "big") + data)


class Journal:
    """All that one rank has reported so far."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.rank = rank
        self.calls: list[Collective] = []
        self.pulse: Pulse | None = None  # None until the rank has started
        self.still_for = 0  # pulses since it last moved
        self.ending: Raised | Returned | None = None
        self._path, self._offset = file_of(folder, rank, "journal"), 0
        self._path.touch()

    def catch_up(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while len(header := file.read(4)) == 4:
                size = int.from_bytes(header, "big")
                if len(data := file.read(size)) < size:
                    return
                self._offset += 4 + size
                self._note(pickle.loads(data))

    def _note(self, record: Record) -> None:
        self.still_for = self.still_for + 1 if record == self.pulse else 0
        if isinstance(record, Collective):
            self.calls.append(record)
        elif isinstance(record, Pulse):
            self.pulse = record
        else:
            self.ending = record
