"""One page for each student. It is built from verdicts and their answers, never from test cells."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nbformat import NotebookNode

from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.records import Records
from trainfit.classroom.course.standings import Standing
from trainfit.classroom.course.submissions import TIMESTAMP
from trainfit.classroom.reports.pages import render
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.repair import grade_id
from trainfit.sources import Sheet

_SHORTEST_SECRET = 12  # anything shorter could be there by chance


@dataclass(frozen=True)
class Picture:
    png: str  # in base64
    description: str


def write_feedback(
    course: Course, records: Records, sheet: Sheet, standings: Iterable[Standing]
) -> int:
    """Write a page for each standing that has a result, and a zip of them. Returns how many."""
    secrets = _secrets(sheet, course.secret)

    def redact(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "[hidden]")
        return text

    count, draft = 0, course.feedback_zip(sheet.name).with_suffix(".tmp")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        for standing in standings:
            student, submission = standing.student.id, standing.submission
            path = course.feedback(student, sheet.name)
            if standing.result is None:
                path.unlink(missing_ok=True)
                continue
            cells = {grade_id(cell): cell for cell in records.cells(student)}
            page = render(
                "feedback.html",
                standing=standing,
                result=standing.result,
                cells=cells,
                pictures={name: list(_pictures(cell)) for name, cell in cells.items()},
                redact=redact,
            )
            write_atomically(path, page)
            if (stamp := submission.folder / TIMESTAMP).is_file():  # release_feedback needs it
                write_atomically(path.with_name(TIMESTAMP), stamp.read_bytes())
            archive.writestr(f"{submission.receipt.prefix or f'{student}_'}feedback.html", page)
            count += 1
    draft.replace(course.feedback_zip(sheet.name))
    return count


def _secrets(sheet: Sheet, secret: str) -> list[str]:
    """A student's own error message could quote a hidden test, by way of its traceback."""
    shown = "\n".join(c.source for c in sheet.cells if c.kind in ("code", "starter", "check"))
    lines = {line.strip() for e in sheet.exercises for line in e.hidden.source.splitlines()}
    found = (text for text in {secret, *lines} if len(text) >= _SHORTEST_SECRET)
    return sorted((text for text in found if text not in shown), key=len, reverse=True)


def _pictures(cell: NotebookNode) -> Iterator[Picture]:
    for output in cell.get("outputs", []):
        if png := output.get("data", {}).get("image/png"):
            text = output.data.get("text/plain", "")
            description = text if re.match(r"\w", text) else "A picture drawn during the test"
            yield Picture("".join(png.split()), description)
