"""Grade what has changed, and keep each result as it comes. Only this process writes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from trainfit.classroom.batch.cluster import ray_pool
from trainfit.classroom.batch.local import LocalPool
from trainfit.classroom.batch.pool import Job, Pool, Setting
from trainfit.classroom.course.book import Book
from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.records import Record, Records, tests_digest
from trainfit.classroom.course.setup import publish
from trainfit.classroom.course.standings import is_current
from trainfit.classroom.course.submissions import Submission, digest, submissions
from trainfit.classroom.grader import ungraded
from trainfit.classroom.limits import Limits
from trainfit.classroom.results import Result, Status
from trainfit.errors import TrainfitError
from trainfit.sources import Sheet

# Given the count of submissions and who grades them, a block that is told of each one finished.
Progress = Callable[[int, str], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    limits: Limits = field(default_factory=Limits)
    workers: int | None = None
    per_gpu: int = 2
    ray: str | None = None
    force: bool = False
    students: tuple[str, ...] = ()


@dataclass
class Tally:
    graded: int = 0
    unchanged: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # by student: faults of the grader's
    notes: list[str] = field(default_factory=list)


class Run:
    def __init__(self, course: Course, book: Book, sheet: Sheet, options: Options) -> None:
        self._course, self._book, self._sheet, self._options = course, book, sheet, options
        self._records = Records(course, book, sheet)
        self._setting = Setting(sheet, course.secret, options.device, options.limits)
        self._tests = tests_digest(sheet, self._setting.secret)
        self._tally = Tally()

    def grade(self, progress: Progress) -> Tally:
        tally = self._tally
        tally.notes += publish(self._course, self._book, self._sheet)
        chosen = self._chosen()
        due = [submission for submission in chosen if self._is_due(submission)]
        tally.unchanged = len(chosen) - len(due)
        # The pool comes first: if it cannot start, no result has been touched.
        if due or self._options.device == "cuda":
            with self._pool(len(due)) as pool, progress(len(due), pool.description) as advance:
                for submission in due:
                    self._records.forget(submission.student)
                for job, outcome in pool.grade(self._jobs(due, advance)):
                    if isinstance(outcome, Result):
                        self._save(job.student, digest(job.data), outcome)
                    else:
                        tally.failures[job.student] = f"{type(outcome).__name__}: {outcome}"
                    advance()
        for submission in chosen:
            try:
                self._book.date(submission.student, self._sheet.name, submission.timestamp())
            except TrainfitError as error:
                tally.notes.append(str(error))
        return tally

    def _chosen(self) -> list[Submission]:
        name = self._sheet.name
        found = {each.student: each for each in submissions(self._course, self._sheet)}
        for student in set(self._course.students_in("autograded", name)) - found.keys():
            self._records.forget(student)  # their submission was taken away
        if unknown := set(self._options.students) - found.keys():
            raise TrainfitError(f"There is no file in submitted/{min(unknown)}/{name}/ to grade.")
        if not found:
            raise TrainfitError(
                f"Nobody has handed in {name}. Run `trainfit class collect {name} PATH`, "
                f"or put notebooks in submitted/STUDENT/{name}/."
            )
        return [found[student] for student in dict.fromkeys(self._options.students or found)]

    def _is_due(self, submission: Submission) -> bool:
        options = self._options
        file = submission.digest  # which also chooses the file, before any grader's thread starts
        record = self._records.load(submission.student)
        entry = self._book.entry(submission.student, self._sheet.name)
        if options.force or not (record and entry):
            return True
        result, then, now = record.result, record.limits, options.limits
        more_room = now.seconds > then.seconds or now.memory > then.memory
        return (
            not is_current(record, entry, file, self._tests)
            or (more_room and any(exercise.hit_limit for exercise in result.exercises))
            or (options.device != "auto" and result.device not in (None, options.device))
            # What could not run may run now, unless the instructor has marked it instead.
            or any(
                entry.marks[cell.id].score is None
                for exercise in result.exercises
                for cell in exercise.cells
            )
        )

    def _pool(self, jobs: int) -> AbstractContextManager[Pool]:
        options = self._options
        if options.ray:
            return ray_pool(options.ray, self._setting, options.workers, options.per_gpu)
        return LocalPool(self._setting, jobs, options.workers, options.per_gpu)

    def _jobs(self, due: Iterable[Submission], advance: Callable[[], None]) -> Iterator[Job]:
        for submission in due:
            try:
                data = submission.read()
            except TrainfitError as error:
                result = ungraded([self._sheet], Status.UNREADABLE, str(error))
                self._save(submission.student, submission.digest, result)
                advance()
            else:
                yield Job(submission.student, data)

    def _save(self, student: str, file: str, result: Result) -> None:
        self._records.save(student, Record(file, self._tests, self._options.limits, result))
        self._tally.graded += 1
