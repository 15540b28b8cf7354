"""Bring a source's notebooks up to date, or say which of them are not."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbgrader.utils import compute_checksum, is_solution

from trainfit.notebooks.document import to_bytes
from trainfit.notebooks.execution import Cost
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.layout import Source
from trainfit.notebooks.lessons import executed_lesson, lesson_with_kept_outputs
from trainfit.notebooks.sheets import release_notebook, source_notebook
from trainfit.sources import read_sheet


@dataclass(frozen=True)
class Built:
    path: Path
    changed: bool
    cost: Cost | None = None  # of executing a lesson
    backup: Path | None = None  # of answers that were typed into the old file


def build(source: Source, *, execute: bool = False) -> list[Built]:
    """Write the source's notebooks. A lesson runs if its code changed, or if `execute` is set."""
    built = []
    for path, wanted in _without_executing(source).items():
        cost = backup = None
        if wanted is None or (execute and source.is_lesson):
            notebook, cost = executed_lesson(source.path)
            wanted = to_bytes(notebook)
        old = _read(path)
        if old != wanted:
            if old and path == source.for_learners and _holds_answers(old):
                backup = _back_up(source.root, path, old)
            write_atomically(path, wanted)
        built.append(Built(path, old != wanted, cost, backup))
    return built


def out_of_date(source: Source) -> list[Path]:
    """The source's notebooks that are missing, or that a build would change."""
    wanted = _without_executing(source)
    return [path for path in wanted if wanted[path] is None or wanted[path] != _read(path)]


def _without_executing(source: Source) -> dict[Path, bytes | None]:
    """What each notebook should hold. None is a lesson that has to run first."""
    if source.is_lesson:
        lesson = lesson_with_kept_outputs(source.path, source.for_learners)
        return {source.for_learners: None if lesson is None else to_bytes(lesson)}
    sheet = read_sheet(source.path)
    return {
        source.with_solutions: to_bytes(source_notebook(sheet)),
        source.for_learners: to_bytes(release_notebook(sheet)),
    }


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _holds_answers(release: bytes) -> bool:
    """Has somebody worked in this sheet: changed an answer cell, or added a cell?"""
    try:
        notebook = nbformat.v4.reads(release.decode("utf-8-sig"))
        return "sheet" in notebook.metadata.trainfit and any(
            "nbgrader" not in cell.metadata
            or (is_solution(cell) and compute_checksum(cell) != cell.metadata.nbgrader.checksum)
            for cell in notebook.cells
        )
    except (ValueError, AttributeError, KeyError, TypeError):
        return True  # there is no telling, so keep it


def _back_up(root: Path, path: Path, data: bytes) -> Path:
    folder = root / ".trainfit-backups"
    backup = folder / f"{path.stem}-{hashlib.sha256(data).hexdigest()[:8]}.ipynb"
    write_atomically(folder / ".gitignore", b"*\n")
    write_atomically(backup, data)
    return backup
