"""Write grades as CSV: for a spreadsheet, for Canvas or for Moodle."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainfit.classroom.course.standings import Standing
from trainfit.classroom.reports.pages import number
from trainfit.classroom.results import Status
from trainfit.errors import TrainfitError
from trainfit.notebooks.files import write_atomically

Row = Sequence[str | float | None]
Table = list[list[Standing]]  # a list for each sheet, with the same students in the same order

# Where a cell may begin, for a spreadsheet that splits at semicolons or tabs instead of commas.
_FORMULA = re.compile(r"(^|[;\t])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def export(table: Table, path: Path, form: str) -> None:
    rows = {"csv": _spreadsheet, "canvas": _canvas, "moodle": _moodle}[form](table)
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_cell(value) for value in row] for row in rows)
    text = buffer.getvalue()
    # Without the mark at the start, Excel garbles accents.
    write_atomically(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def _spreadsheet(table: Table) -> Iterator[Row]:
    yield (
        *("name", "student_id", "email", "assignment", "score", "max_score", "status"),
        *("late", "late_penalty", "device", "message"),
    )
    for standing in (standing for column in table for standing in column):
        student, result = standing.student, standing.result
        yield (
            *(student.name, student.id, student.email, standing.sheet.name),
            *(standing.score, standing.max_score, standing.status),
            *("late" if standing.late else "", standing.entry.penalty or None),
            *(result.device if result else "", standing.message),
        )


def _canvas(table: Table) -> Iterator[Row]:
    """Canvas finds a student by the first of these columns that it recognises, the name last."""
    sheets = [column[0] for column in table]
    yield "Student", "ID", "SIS User ID", "SIS Login ID", "Section", *(s.sheet.name for s in sheets)
    yield "Points Possible", "", "", "", "", *(sheet.max_score for sheet in sheets)
    for row in zip(*table, strict=True):
        student = row[0].student
        name = ", ".join(filter(None, [student.last_name, student.first_name])) or student.id
        login = student.login or ("" if student.canvas_id else student.id)
        yield name, student.canvas_id, student.number, login, "", *map(_final, row)


def _moodle(table: Table) -> Iterator[Row]:
    """For the gradebook's import. With one sheet, it is also an assignment's grading worksheet."""
    people = "Full name", "Email address", "ID number", "Username"
    if len(table) == 1:
        yield *people, "Identifier", "Grade", "Maximum Grade", "Last modified (grade)"
    else:
        yield *people, *(column[0].sheet.name for column in table)
    for row in zip(*table, strict=True):
        first, student = row[0], row[0].student
        who = student.name, student.email, student.number or student.id, student.login or student.id
        if len(table) == 1:
            participant = first.submission.receipt.moodle_id
            identifier = participant and f"Participant {participant}"
            yield *who, identifier, _final(first), first.max_score, ""
        elif student.moodle_ids and not (student.on_roster or student.email):
            raise TrainfitError(
                f"Moodle knows {student.name} by a number that changes with each assignment. "
                "Export one sheet at a time with --sheet, or load a roster with email addresses."
            )
        else:
            yield *who, *map(_final, row)


def _final(standing: Standing) -> float | None:
    """An LMS has no place for a status, so a mark that is not final is left out."""
    return standing.score if standing.status == Status.GRADED else None


def _cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", re.sub(r"[\x00-\x08\x0a-\x1f]+", " ", value))
    return "" if value is None else number(value)
