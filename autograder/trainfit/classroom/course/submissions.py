"""What lies in submitted/STUDENT/SHEET/, whether it was collected or put there by hand."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from nbgrader.utils import parse_utc

from trainfit.classroom.course.folder import Course, read_json, write_json
from trainfit.errors import TrainfitError
from trainfit.notebooks.reading import parse_notebook, read_bytes
from trainfit.notebooks.repair_identify import identify
from trainfit.notebooks.repair_names import defined_names
from trainfit.sources import Sheet, same_text

RECEIPT = "receipt.json"
TIMESTAMP = "timestamp.txt"

_LITTER = {"__MACOSX", ".ipynb_checkpoints", "__pycache__", ".git", ".DS_Store", "Thumbs.db"}


@dataclass(frozen=True)
class Receipt:
    """What a download said about a submission."""

    file: str = ""
    digest: str = ""
    refused: str = ""  # why the file was not taken
    late: bool = False
    moodle_id: str = ""
    prefix: str = ""  # by which the LMS knows a file that is sent back
    others: int = 0  # notebooks that were passed over

    @classmethod
    def read(cls, folder: Path) -> Self:
        saved = read_json(folder / RECEIPT)
        return cls(**{f.name: saved[f.name] for f in fields(cls) if f.name in saved})

    def write(self, folder: Path) -> None:
        write_json(folder / RECEIPT, asdict(self))


@dataclass(frozen=True)
class File:
    name: str  # a relative path, with /
    read: Callable[[], bytes]  # or raise TrainfitError
    modified: float = 0

    @property
    def is_notebook(self) -> bool:
        return ".ipynb" in self.name.rpartition("/")[2].lower()


class Submission:
    def __init__(self, course: Course, student: str, sheet: Sheet) -> None:
        self.student, self.sheet = student, sheet
        self.folder = course.folder("submitted", student, sheet.name)

    @cached_property
    def receipt(self) -> Receipt:
        return Receipt.read(self.folder)

    @cached_property
    def files(self) -> list[File]:
        paths = {p.relative_to(self.folder).as_posix(): p for p in self.folder.rglob("*")}
        return [
            File(name, partial(_read, path, name), path.stat().st_mtime)
            for name, path in paths.items()
            if path.is_file() and name not in (RECEIPT, TIMESTAMP) and not is_litter(name)
        ]

    @cached_property
    def file(self) -> File | None:
        return choose(self.files, self.sheet) if self.files else None

    @property
    def exists(self) -> bool:
        return bool(self.files or self.receipt.refused)

    def read(self) -> bytes:
        if self.file is None:
            raise TrainfitError(self.receipt.refused or "The submission has no file.")
        return self.file.read()

    @cached_property
    def digest(self) -> str:
        try:
            return digest(self.read())
        except TrainfitError as error:
            return digest(str(error).encode(errors="replace"))

    def timestamp(self) -> datetime | None:
        """In UTC. Raises if nbgrader's timestamp.txt is there and makes no sense."""
        path = self.folder / TIMESTAMP
        if not path.is_file():
            return None
        text = path.read_text(encoding="utf-8-sig", errors="replace").strip()
        try:
            return parse_utc(text) if text else None
        except (ValueError, OverflowError):
            raise TrainfitError(
                f"{path} holds no time, so it was ignored. Write it as 2030-01-31 18:00:00 UTC."
            ) from None


def submissions(course: Course, sheet: Sheet) -> list[Submission]:
    found = (Submission(course, s, sheet) for s in course.students_in("submitted", sheet.name))
    return [submission for submission in found if submission.exists]


def choose(files: Sequence[File], sheet: Sheet) -> File:
    """Of one student's files, the latest that is this sheet with some work in it."""
    if len(files) == 1:
        return files[0]

    def merit(file: File) -> tuple[int, float, list[int], str]:
        copies = [int(number) for number in re.findall(r"\d{1,18}", file.name)]  # "sheet (2)"
        return _promise(file, sheet), file.modified, copies, file.name

    return max(files, key=merit)


def is_litter(name: str) -> bool:
    return any(part in _LITTER or part.startswith("._") for part in name.split("/"))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _promise(file: File, sheet: Sheet) -> int:
    try:
        notebook = parse_notebook(file.read())
    except TrainfitError:
        return 3 if file.is_notebook else 0  # it may be their work: a blank must not score for it
    with suppress(TrainfitError):
        identify(notebook, [sheet])
        worked = any(
            exercise.id in defined_names(cell.source)
            and not same_text(cell.source, exercise.starter.source)
            for cell in notebook.cells
            if cell.cell_type == "code"
            for exercise in sheet.exercises
        )
        return 4 if worked else 2
    return 1


def _read(path: Path, name: str) -> bytes:
    try:
        return read_bytes(path)
    except TrainfitError as error:  # the student will read this, and has no use for our paths
        raise TrainfitError(str(error).replace(str(path), name)) from error
