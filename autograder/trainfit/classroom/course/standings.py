"""Where each student stands on a sheet now: the tests' results, with the instructor's marks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from trainfit.classroom.course.book import Book, Entry, Mark, auto_scores
from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.records import Record, Records, tests_digest
from trainfit.classroom.course.students import Student
from trainfit.classroom.course.submissions import Submission
from trainfit.classroom.results import Result, Status
from trainfit.sources import Sheet, read_sheet

# Beside those of a Result.
MISSING = "missing"
NOT_GRADED = "not graded"
NEEDS_MARKING = "needs marking"


@dataclass(frozen=True)
class Standing:
    student: Student
    submission: Submission
    status: str
    message: str = ""
    result: Result | None = None
    entry: Entry = field(default_factory=lambda: Entry({}, {}, False, 0))

    @property
    def sheet(self) -> Sheet:
        return self.submission.sheet

    @property
    def max_score(self) -> int:
        return sum(cell.points for cell in self.sheet.cells)

    @property
    def score(self) -> float | None:
        """While a written answer needs marking, the points so far."""
        if self.status not in (Status.GRADED, NEEDS_MARKING):
            return None
        return max(0, sum(m.score or 0 for m in self.entry.marks.values()) - self.entry.penalty)

    @property
    def late(self) -> bool:
        return self.entry.late or self.submission.receipt.late

    def marks(self, name: str) -> list[Mark]:
        """Of an exercise's two tests, or of a written answer."""
        is_test = any(exercise.id == name for exercise in self.sheet.exercises)
        names = [f"{name}_check", f"{name}_hidden"] if is_test else [name]
        return [self.entry.marks[cell] for cell in names if cell in self.entry.marks]

    def points(self, name: str) -> float | None:
        scores = [mark.score for mark in self.marks(name)]
        return None if not scores or None in scores else sum(filter(None, scores))


def standings(
    course: Course, book: Book, sheet: Sheet, students: Iterable[Student]
) -> Iterator[Standing]:
    records, tests = Records(course, book, sheet), tests_digest(sheet, course.secret)
    for student in sorted(students, key=lambda student: student.id.casefold()):
        submission = Submission(course, student.id, sheet)
        if not submission.exists:
            yield Standing(student, submission, MISSING)
            continue
        record, entry = records.load(student.id), book.entry(student.id, sheet.name)
        if record and entry and is_current(record, entry, submission.digest, tests):
            yield Standing(
                student, submission, *_status(record.result, entry), record.result, entry
            )
        else:
            advice = f"Run: trainfit class grade {sheet.name}"
            yield Standing(student, submission, NOT_GRADED, advice)


def is_current(record: Record, entry: Entry, file: str, tests: str) -> bool:
    """Whether it is the result for these two digests, and the gradebook still has it."""
    scores = auto_scores(record.result)
    agreed = all(mark.auto == scores.get(name) for name, mark in entry.marks.items())
    return agreed and (record.submission, record.tests) == (file, tests)


def sheets_in_use(course: Course) -> list[Sheet]:
    """Those that somebody has handed in."""
    sources = course.sheet_sources()
    return [read_sheet(path) for path in sources if course.students_in("submitted", path.stem)]


def _status(result: Result, entry: Entry) -> tuple[str, str]:
    if result.message:
        return result.status, result.message
    unmarked = {name for name, mark in entry.marks.items() if mark.score is None}
    for exercise in result.exercises:
        for cell in exercise.cells:
            if cell.id in unmarked:
                return Status.INCOMPLETE, f"{exercise.id} cannot run here. {cell.message}"
    if unmarked:
        return NEEDS_MARKING, f"Still to be marked by hand: {', '.join(sorted(unmarked))}."
    return Status.GRADED, ""
