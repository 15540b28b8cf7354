"""Bring a source's notebooks up to date, or say which of them are not."""

from dataclasses import dataclass
from pathlib import Path

from nbformat import NotebookNode

from trainfit.notebooks import repository
from trainfit.notebooks.carry import holds_answers
from trainfit.notebooks.document import to_bytes, with_colab_cells
from trainfit.notebooks.execution import Cost
from trainfit.notebooks.files import back_up, write_atomically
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
            wanted = _lesson_bytes(source, notebook)
        old = _read(path)
        if old != wanted:
            if old and path == source.for_learners and holds_answers(old):
                backup = _back_up(source.root, path, old)
            write_atomically(path, wanted)
        built.append(Built(path, old != wanted, cost, backup))
    return built


def out_of_date(source: Source) -> list[Path]:
    """The source's notebooks that are missing, or that a build would change."""
    wanted = _without_executing(source)
    return [path for path in wanted if wanted[path] is None or wanted[path] != _read(path)]


def learners_sheet(source: Source) -> bytes:
    return to_bytes(release_notebook(read_sheet(source.path), repository.load(source.root)))


def _without_executing(source: Source) -> dict[Path, bytes | None]:
    """What each notebook should hold. None is a lesson that has to run first."""
    if source.is_lesson:
        lesson = lesson_with_kept_outputs(source.path, source.for_learners)
        return {source.for_learners: None if lesson is None else _lesson_bytes(source, lesson)}
    with_solutions = source_notebook(read_sheet(source.path), repository.load(source.root))
    return {
        source.with_solutions: to_bytes(with_solutions),
        source.for_learners: learners_sheet(source),
    }


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _lesson_bytes(source: Source, lesson: NotebookNode) -> bytes:
    # These cells come last, so that a change of repository runs no lesson again.
    lesson.cells = with_colab_cells(lesson.cells, repository.load(source.root), source.learner_path)
    return to_bytes(lesson)


def _back_up(root: Path, path: Path, data: bytes) -> Path:
    folder = root / ".trainfit-backups"
    write_atomically(folder / ".gitignore", b"*\n")
    return back_up(folder, path.name, data)
