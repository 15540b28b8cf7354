"""Put one notebook for each student in submitted/, and account for every other file."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainfit.classroom.course.book import Book
from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.records import Records
from trainfit.classroom.course.students import Student, Students, safe_name
from trainfit.classroom.course.submissions import (
    TIMESTAMP,
    File,
    Receipt,
    Submission,
    choose,
    digest,
    submissions,
)
from trainfit.classroom.intake.download import opened
from trainfit.classroom.intake.matching import match
from trainfit.classroom.intake.senders import GRADESCOPE_INDEX, Sender, senders
from trainfit.errors import TrainfitError
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.reading import parse_notebook
from trainfit.notebooks.repair_identify import identify
from trainfit.sources import Sheet, read_sheet


@dataclass(frozen=True)
class Match:
    student: str
    file: str
    change: str  # "new", "replaced" or "unchanged"


@dataclass
class Collection:
    matched: list[Match] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # a file, and the reason
    missing: list[str] = field(default_factory=list)  # students who have handed in nothing


def collect(course: Course, sheet: Sheet, path: Path) -> Collection:
    if (course.root / "submitted").is_relative_to(path.resolve()):
        raise TrainfitError(f"{path} holds the course's own submitted/. Give only the download.")
    with course.locked(), Book(course) as book, opened(path) as download:
        students, records = Students(course, book), Records(course, book, sheet)
        done = Collection(skipped=download.skipped)
        _refuse_another_sheet(course, sheet, download.files, path)
        sent = list(senders(download.files, sheet.name, students))
        people = {sender.label: sender for _, group in sent for sender in group}
        taken = {s.student: n for s in submissions(course, sheet) if (n := s.receipt.moodle_id)}
        matches = match(list(people.values()), students, taken)
        students.save()

        owned: dict[str, dict[File, Sender]] = defaultdict(dict)
        for file, group in sent:
            if not group:
                is_index = file.name.endswith(GRADESCOPE_INDEX)
                reason = "the list of submitters" if is_index else "nothing tells whose it is"
                done.skipped.append((file.name, reason))
            for sender in group:
                if isinstance(student := matches[sender.label], Student):
                    owned[student.id][file] = sender
                else:
                    done.skipped.append((file.name, student))
        for name, files in sorted(owned.items()):
            _take(course, records, Submission(course, name, sheet), files, done)
        handed_in = {submission.student for submission in submissions(course, sheet)}
        done.missing = sorted(students.by_id.keys() - handed_in)
    return done


def _take(
    course: Course,
    records: Records,
    earlier: Submission,
    files: dict[File, Sender],
    done: Collection,
) -> None:
    student, folder = earlier.student, earlier.folder
    chosen = choose(list(files), earlier.sheet)
    sender, others = files[chosen], [file for file in files if file is not chosen]
    done.skipped += [(file.name, f"{student} also sent {chosen.name}") for file in others]
    receipt = Receipt(
        chosen.name,
        late=sender.late,
        moodle_id="".join(sender.person.moodle_ids[:1]),
        prefix=sender.prefix,
        others=sum(file.is_notebook for file in others),
    )
    try:
        data = chosen.read()
        receipt = replace(receipt, digest=digest(data))
    except TrainfitError as error:
        data, receipt = None, replace(receipt, refused=str(error))
        done.skipped.append((chosen.name, f"refused. {error}"))

    # Against the receipt, so that an instructor's repair of a file outlives the same download.
    before = earlier.receipt
    if earlier.exists and (before.digest, before.refused) == (receipt.digest, receipt.refused):
        change = "unchanged"
    else:
        change = "replaced" if earlier.exists else "new"
        records.forget(student)
        if earlier.exists:
            course.set_aside(folder)
        if data is not None:
            path = course.notebook("submitted", student, earlier.sheet.name)
            if not chosen.is_notebook:
                path = folder / f"upload.{safe_name(chosen.name.rpartition('.')[2])}"
            write_atomically(path, data)
    if sender.timestamp:
        write_atomically(folder / TIMESTAMP, f"{sender.timestamp} UTC".encode())
    receipt.write(folder)
    if data is not None:
        done.matched.append(Match(student, chosen.name, change))


def _refuse_another_sheet(course: Course, sheet: Sheet, files: list[File], path: Path) -> None:
    """A slip of the sheet's number would otherwise replace everybody's work."""
    sheets = [read_sheet(source) for source in course.sheet_sources()]
    other = None
    for file in (file for file in files if file.is_notebook):
        try:
            other = identify(parse_notebook(file.read()), sheets).name
        except TrainfitError:
            continue
        if other == sheet.name:
            return
    if other:
        raise TrainfitError(
            f"{path} holds no notebook of {sheet.name}, but some of {other}. Nothing was "
            f"collected. Did you mean: trainfit class collect {other} {path}"
        )
