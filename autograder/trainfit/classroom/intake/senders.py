"""Read who sent each file from a download's names: Canvas, Moodle, Gradescope or a plain folder."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

import yaml
from dateutil.parser import parse as parse_time
from nbgrader.utils import parse_utc

from trainfit.classroom.course.students import Student, Students
from trainfit.classroom.course.submissions import File
from trainfit.errors import TrainfitError

GRADESCOPE_INDEX = "submission_metadata.yml"

# lastfirst_LATE_USER_FILE_name.ipynb, or _text.html and _link.html for what was typed in.
_CANVAS = re.compile(
    r"(?P<prefix>(?P<name>[^/]*?)_(?P<late>LATE_|late_)?(?P<user>[1-9]\d*)_(?P<file>[1-9]\d*_)?)"
    r"(?(file).+|(text|link)\.html)"
)
_CANVAS_ANONYMOUS = re.compile(r"(?P<prefix>(?P<late>LATE_)?(?P<name>anon_\w{5})_\d+_).+")
# Full Name_PARTICIPANT_assignsubmission_file, as a folder or as the start of a file's name.
_MOODLE = re.compile(r"(?P<name>.*)_(?P<participant>\d+)_assignsubmission_[a-z]+")


@dataclass(frozen=True)
class Sender:
    """A person as the download describes them."""

    label: str  # the same for all their files
    person: Student
    late: bool = False
    timestamp: datetime | None = None
    prefix: str = ""
    plain: bool = False  # the label is only the name of a file or a folder


def senders(
    files: list[File], sheet: str, students: Students
) -> Iterator[tuple[File, list[Sender]]]:
    """Each file with its senders: several for group work, and none if nothing tells."""
    if indexes := [file for file in files if file.name.rpartition("/")[2] == GRADESCOPE_INDEX]:
        yield from _gradescope(files, min(indexes, key=lambda file: file.name.count("/")))
        return
    by_lms = _moodle(files) or _canvas(files, sheet)
    wrappers = _wrappers(files, sheet, students)
    for file in files:
        parts = file.name.split("/")[wrappers:]
        sender = by_lms.get(file.name) or _plain(parts, sheet)
        yield file, [sender] if sender else []


def _moodle(files: list[File]) -> dict[str, Sender]:
    found = {}
    for file in files:
        if match := next(filter(None, map(_MOODLE.match, file.name.split("/"))), None):
            name, number = match["name"], match["participant"]
            person = Student(moodle_ids=[number]).named(name.replace("_", " "))
            prefix = f"{name}_{number}_assignsubmission_file_"
            found[file.name] = Sender(f"{name} (participant {number})", person, prefix=prefix)
    return found


def _canvas(files: list[File], sheet: str) -> dict[str, Sender]:
    found, names = {}, dict[str, str]()
    for file in files:
        for part in file.name.split("/"):
            if match := _CANVAS_ANONYMOUS.fullmatch(part):
                person = Student(match["name"])
            elif match := _CANVAS.fullmatch(part):
                if part.startswith(sheet, match.end("user") + 1):
                    continue  # as in name_123_10_data_parallel, where 10 is no file's number
                name, user = match["name"], match["user"]
                if names.setdefault(user, name) != name:
                    return {}  # the number is not a user's, but a year or the like
                person = Student(f"{name}_{user}", last_name=name, canvas_id=user)
            else:
                continue
            found[file.name] = Sender(
                person.id, person, bool(match["late"]), prefix=match["prefix"]
            )
            break
    return found


def _gradescope(files: list[File], index: File) -> Iterator[tuple[File, list[Sender]]]:
    try:
        # This loader builds no objects, and leaves an id such as 0123 as text.
        listed = yaml.load(index.read(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        groups = {name: list(_submitters(entry)) for name, entry in listed.items()}
    except (yaml.YAMLError, AttributeError, TypeError, RecursionError) as error:
        raise TrainfitError(
            f"{index.name} does not list submitters as Gradescope does. Export it again."
        ) from error
    start = len(index.name) - len(GRADESCOPE_INDEX)
    for file in files:
        yield file, groups.get(file.name[start:].partition("/")[0], [])


def _submitters(entry: dict[str, list[dict[str, str]]]) -> Iterator[Sender]:
    timestamp = None
    with suppress(KeyError, ValueError):
        timestamp = parse_utc(parse_time(str(entry[":created_at"])))
    for submitter in entry.get(":submitters") or []:
        name, number, email = (submitter.get(key, "") for key in (":name", ":sid", ":email"))
        if number or email or name:
            person = Student(number=number, email=email).named(name)
            yield Sender(email or number or name, person, timestamp=timestamp)


def _plain(parts: list[str], sheet: str) -> Sender | None:
    """The first folder, or else the file's name, less the sheet's name and a copy's number."""
    for number, part in enumerate(parts, 1):
        label = re.sub(r"(\.ipynb.*|\.zip)$", "", part, flags=re.IGNORECASE)
        if number == len(parts) and label == part:
            return None  # a README or the like
        label = re.sub(
            rf"^copy of |\s*\(\d+\)$|[ _.-]*(ex)?(?<![^\W_x]){re.escape(sheet)}(?![^\W_])(-\d$)?",
            "",
            label,
            flags=re.IGNORECASE,
        ).strip(" _.-")
        if label:
            return Sender(label, replace(Student().named(label), id=label), plain=True)
    return None


def _wrappers(files: list[File], sheet: str, students: Students) -> int:
    """How many folders enclose the whole class, as when a folder of submissions is zipped."""
    paths = [file.name.split("/") for file in files if file.is_notebook]
    depth = 0
    while paths and len({path[depth] for path in paths}) == 1 and min(map(len, paths)) > depth + 1:
        # A lone notebook's own name says less than its folder's does.
        inner = [path[depth + 1 :] if len(paths) > 1 else path[depth + 1 : -1] for path in paths]
        names_someone = any(_plain([*parts, ""], sheet) for parts in inner)
        if students.with_key(paths[0][depth]) or not names_someone:
            break
        depth += 1
    return depth
