"""The instructor's page: scores, common mistakes, what needs a human, and copied answers."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainfit.classroom.course.book import Book
from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.records import Records
from trainfit.classroom.course.standings import MISSING, Standing
from trainfit.classroom.reports.copies import Solutions
from trainfit.classroom.reports.pages import number, render
from trainfit.notebooks.files import write_atomically
from trainfit.verdict import Outcome

_FEW = 5  # if this many tried an exercise and all failed, suspect the exercise


@dataclass
class Mistake:
    exercise: str
    name: str
    example: str
    students: list[str] = field(default_factory=list)


class Overview:
    """Of one sheet."""

    def __init__(self, course: Course, book: Book, standings: list[Standing]) -> None:
        self.standings, self.sheet = standings, standings[0].sheet
        self.max_score = standings[0].max_score
        self.parts = [c.exercise for c in self.sheet.cells if c.kind in ("answer", "manual")]
        self.scores = [s.score for s in standings if s.score is not None]
        self.median = statistics.median(self.scores) if self.scores else None
        self.histogram = Counter(min(int(score), self.max_score) for score in self.scores)
        self.missing = sum(standing.status == MISSING for standing in standings)
        self.outcomes: dict[str, Counter[str]] = {e.id: Counter() for e in self.sheet.exercises}
        self._mistakes: dict[tuple[str, str], Mistake] = {}
        self.attention: dict[str, list[str]] = defaultdict(list)  # students, by the reason
        self.copies: dict[str, dict[str, str]] = {}

        records, solutions = Records(course, book, self.sheet), Solutions(self.sheet)
        has_roster = any(standing.student.on_roster for standing in standings)
        for standing in standings:
            student = standing.student.id
            self._count(standing)
            for reason in concerns(standing, records, has_roster):
                self.attention[reason].append(student)
            if standing.result and (found := solutions.found_in(records.cells(student))):
                self.copies[student] = found
        self.copies = dict(sorted(self.copies.items(), key=lambda item: -len(item[1])))
        for name, outcomes in self.outcomes.items():
            if outcomes[Outcome.NOT_YET] >= _FEW and not outcomes[Outcome.PASSED]:
                self.attention[
                    f"Nobody passed {name}. Run `trainfit prove` on the sheet, with the secret."
                ] = []

    @property
    def mistakes(self) -> list[Mistake]:
        return sorted(self._mistakes.values(), key=lambda mistake: -len(mistake.students))

    def _count(self, standing: Standing) -> None:
        for exercise in standing.result.exercises if standing.result else ():
            self.outcomes[exercise.id][exercise.outcome] += 1
            if exercise.outcome is Outcome.NOT_YET:
                name = exercise.deciding.mistake or (
                    "past-a-limit" if exercise.hit_limit else "other"
                )
                new = Mistake(exercise.id, name, exercise.message)
                mistake = self._mistakes.setdefault((exercise.id, name), new)
                mistake.students.append(standing.student.id)


def write_report(course: Course, book: Book, table: list[list[Standing]], path: Path) -> None:
    overviews = [Overview(course, book, standings) for standings in table]
    write_atomically(path, render("report.html", course=course.root.name, overviews=overviews))


def concerns(standing: Standing, records: Records, has_roster: bool) -> Iterator[str]:
    """Why a human should look at this submission."""
    if standing.status == MISSING:
        return
    if standing.message:
        yield f"{standing.status.capitalize()}. {standing.message}"
    if has_roster and not standing.student.on_roster:
        yield "Not on the roster."
    submission = standing.submission
    if submission.receipt.others or sum(file.is_notebook for file in submission.files) > 1:
        yield "Several notebooks were handed in. The latest with work in it was graded."
    if standing.late and not standing.entry.penalty:
        yield "Late. No penalty was applied."
    if standing.result is None:
        return
    for exercise in standing.result.exercises:
        by_hand = any(mark.manual is not None for mark in standing.marks(exercise.id))
        if exercise.hit_limit and exercise.outcome is not Outcome.PASSED and not by_hand:
            yield f"{exercise.id} hit the time or memory limit. A busy machine can cause that."
    for name, old in records.withdrawn(standing.student.id).items():
        mark = standing.entry.marks.get(name)
        if name not in standing.entry.comments and (mark is None or mark.manual is None):
            kept = [number(old.get("score")), old.get("comment")]
            yield (
                f"{name} changed after you marked it, so your mark was withdrawn. "
                f"It was: {', '.join(filter(None, kept))}"
            )
