"""The class's people, and how to tell which of them a name or a number means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from nbgrader import api

from trainfit.classroom.course.book import Book
from trainfit.classroom.course.folder import Course, read_json, write_json

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_IN_GRADEBOOK = {
    "first_name": "first_name",
    "last_name": "last_name",
    "email": "email",
    "canvas_id": "lms_user_id",
}


@dataclass
class Student:
    id: str = ""  # the name of their folder
    first_name: str = ""
    last_name: str = ""
    email: str = ""
    canvas_id: str = ""
    number: str = ""  # the institution's
    login: str = ""
    # Moodle numbers a participant afresh in each assignment, and never uses a number twice.
    moodle_ids: list[str] = field(default_factory=list)
    on_roster: bool = False

    @property
    def name(self) -> str:
        return f"{self.first_name} {self.last_name}".strip()

    def named(self, full_name: str) -> "Student":
        """From "Last, First" or "First Last"."""
        if "," in full_name:
            last, _, first = full_name.partition(",")
        else:
            first, _, last = full_name.strip().rpartition(" ")
        return replace(self, first_name=first.strip(), last_name=last.strip())

    def identifiers(self) -> Iterator[str]:
        """What is theirs alone."""
        for word in (self.id, self.number, self.login, self.email):
            if word:
                yield key(word)
        if self.canvas_id:
            yield f"canvas/{self.canvas_id}"
        yield from (f"moodle/{number}" for number in self.moodle_ids)

    def spellings(self) -> set[str]:
        """Their name as LMSs run it together: in either order, with or without accented letters."""
        words = self.name.split()
        orders = ["".join(words[start:] + words[:start]) for start in range(len(words))]
        bare = [unicodedata.normalize("NFC", o).encode("ascii", "ignore").decode() for o in orders]
        return {fold(order) for order in orders + bare} - {""}

    def contradicts(self, other: "Student") -> bool:
        pairs = (
            (self.canvas_id, other.canvas_id),
            (self.number, other.number),
            (self.login, other.login),
            (self.email, other.email),
        )
        return any(one and two and key(one) != key(two) for one, two in pairs)


class Students:
    """Everyone in the gradebook. students.json holds what nbgrader has no column for."""

    def __init__(self, course: Course, book: Book) -> None:
        self._path, self._book = course.root / "students.json", book
        self.by_id: dict[str, Student] = {}
        self._by_key: dict[str, dict[str, Student]] = defaultdict(dict)
        self._by_name: dict[str, dict[str, Student]] = defaultdict(dict)
        extras = read_json(self._path)
        for row in book.gradebook.students:
            fields = {ours: getattr(row, theirs) or "" for ours, theirs in _IN_GRADEBOOK.items()}
            self._index(Student(**extras.get(row.id, {}) | fields | {"id": row.id}))
        for folder in (course.root / "submitted").glob("[!.]*"):
            if folder.is_dir() and folder.name not in self.by_id:
                self._index(Student(folder.name))

    @property
    def have_roster(self) -> bool:
        return any(student.on_roster for student in self.by_id.values())

    def with_key(self, word: str) -> list[Student]:
        return list(self._by_key.get(key(word), {}).values())

    def sharing_a_key(self, other: Student) -> list[Student]:
        found = {s.id: s for word in other.identifiers() for s in self.with_key(word)}
        return list(found.values())

    def namesakes(self, other: Student) -> list[Student]:
        """Those of the same name who are not known to be somebody else."""
        found = self._by_name.get(fold(other.name), {}) or {
            student.id: student
            for spelling in other.spellings()
            if other.name.isascii()
            for student in self._by_name.get(spelling, {}).values()
        }
        alike = [student for student in found.values() if not student.contradicts(other)]
        in_order = [s for s in alike if other.first_name and fold(s.name) == fold(other.name)]
        return in_order or alike

    def add(self, student: Student) -> Student:
        """Enter a new person, under an id that is free and is safe as a folder's name."""
        wanted = safe_name(student.id or student.login or student.number or student.email) or (
            safe_name(student.name.lower()) or "student"
        )
        chosen, count = wanted, 1
        while any(key(other.id) == key(chosen) for other in self.with_key(chosen)):
            count += 1
            chosen = f"{wanted}_{count}"
        login = student.login or (student.id if student.id != chosen else "")
        return self._index(replace(student, id=chosen, login=login))

    def learn(self, student: Student, more: Student, overwrite: bool = False) -> None:
        if not student.name or (overwrite and more.name):
            student.first_name, student.last_name = more.first_name, more.last_name
        for name in ("email", "canvas_id", "number", "login"):
            if getattr(more, name) and (overwrite or not getattr(student, name)):
                setattr(student, name, getattr(more, name))
        student.moodle_ids = list(dict.fromkeys(student.moodle_ids + more.moodle_ids))
        student.on_roster |= more.on_roster
        self._index(student)

    def save(self) -> None:
        extras = {
            student.id: {k: v for k, v in asdict(student).items() if k not in _IN_GRADEBOOK}
            for student in self.by_id.values()
        }
        write_json(self._path, extras)
        gradebook = self._book.gradebook
        rows = {row.id: row for row in gradebook.students}
        for student in self.by_id.values():
            row = rows.get(student.id) or api.Student(id=student.id)
            for ours, theirs in _IN_GRADEBOOK.items():
                setattr(row, theirs, getattr(student, ours) or None)
            gradebook.db.add(row)
        gradebook.db.commit()

    def _index(self, student: Student) -> Student:
        self.by_id[student.id] = student
        for word in student.identifiers():
            self._by_key[word][student.id] = student
        for spelling in student.spellings():
            self._by_name[spelling][student.id] = student
        return student


def key(word: str) -> str:
    """An id in any letter case, with or without the leading zeros that spreadsheets drop."""
    word = unicodedata.normalize("NFC", word).strip().casefold()
    return (word.lstrip("0") or word) if word.isdecimal() else word


def fold(text: str) -> str:
    """Letters and digits alone, with no case or accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def safe_name(text: str) -> str:
    """A name that every file system and nbgrader's globs accept. It may be empty."""
    plain = re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", text))
    name = re.sub(r"[^\w.@-]+", "_", unicodedata.normalize("NFC", plain))[:60].strip("._-@")
    return f"{name}_".replace(".", "_") if _WINDOWS_DEVICE.match(name) else name
