"""Read a class list from CSV, as spreadsheets, Canvas, Moodle and Gradescope save it."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from trainfit.classroom.course.students import Student, Students, fold, key
from trainfit.errors import TrainfitError
from trainfit.units import MiB, format_bytes

_MAX_BYTES = 20 * MiB
_LAST_HEADER_ROW = 50
_SAVE_AS = 'Save the class list as "CSV UTF-8".'

# Folded headings, the most telling first.
_HEADINGS = {
    "id": "id studentid userid identifiant",
    "login": "sisloginid username login loginid netid benutzername anmeldename",
    "number": "sisuserid idnumber sid studentnumber studentno matriculationnumber matrikelnummer "
    "numerodidentification numeroetudiant numerodeid",
    "email": "email emailaddress mail studentemail emailadresse adressedecourriel courriel "
    "adresseemail correo correoelectronico direcciondecorreo",
    "first_name": "firstname first givenname givennames forename vorname prenom nombre",
    "last_name": "lastname last surname familyname nachname nomdefamille apellido apellidos",
    "name": "fullname name student studentname vollstandigername nomcomplet nom nombrecompleto",
    "canvas_id": "canvasid canvasuserid lmsuserid",
    "moodle_id": "identifier",
    "role": "role",
}
_NOT_PEOPLE = {"pointspossible", "studenttest", "teststudent", "total", "totals", "grandtotal"}
_STAFF = {"instructor", "teacher", "ta", "reader", "noneditingteacher", "observer", "designer"}


@dataclass(frozen=True)
class Roster:
    students: list[Student]
    skipped: list[str]  # the rows that are not students, with the reason


def read_roster(path: Path) -> Roster:
    rows, start, columns = _table(_text(path), path)
    header = rows[start][1]
    people: dict[str, tuple[int, Student]] = {}
    skipped = []
    for line, row in rows[start + 1 :]:
        where = f"{path}, line {line}"
        if not any(row) or [*map(fold, row)] == [*map(fold, header)]:
            continue
        cells = {name: row[index] if index < len(row) else "" for name, index in columns.items()}
        if reason := _why_not_a_student(cells, row):
            skipped.append(f"Line {line} {reason}: {' '.join(filter(None, row))[:60]}")
            continue
        if any(row[len(header) :]):
            raise TrainfitError(
                f"{where} has more cells than the headings. Put quotes round a name with a comma."
            )
        student = _student(cells, where)
        identity = next(student.identifiers(), fold(student.name))
        first, earlier = people.setdefault(identity, (line, student))
        if earlier != student or (first != line and not any(student.identifiers())):
            raise TrainfitError(
                f"{where} and line {first} are both {identity!r}. Give each student their own id."
            )
    if not people:
        raise TrainfitError(f"{path} has headings, but no students below them.")
    return Roster([student for _, student in people.values()], skipped)


def enrol(students: Students, roster: Roster) -> int:
    """Add the roster's people, and update those already known. Returns how many are new."""
    before, seen = len(students.by_id), set()
    names = Counter(fold(person.name) for person in roster.students)
    for person in roster.students:
        found = [s for s in students.by_id.values() if person.id and key(s.id) == key(person.id)]
        found = found or students.sharing_a_key(person)
        if not found and names[fold(person.name)] == 1:
            # Two people on rosters with different ids are two people, whatever their names.
            found = [s for s in students.namesakes(person) if not (s.on_roster and person.id)]
        found = [student for student in found if student.id not in seen]
        if len(found) == 1:
            students.learn(found[0], person, overwrite=True)
            if key(person.id) != key(found[0].id):
                students.learn(found[0], Student(login=person.id))
            seen.add(found[0].id)
        else:
            seen.add(students.add(person).id)
    students.save()
    return len(students.by_id) - before


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise TrainfitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > _MAX_BYTES:
        raise TrainfitError(f"{path} is over {format_bytes(_MAX_BYTES)}, too large for a roster.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TrainfitError(f"{path} is a workbook or an archive, not CSV. {_SAVE_AS}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # Excel's plain "CSV". Each of the two reads the other's accented letters as symbols.
        readings = (data.decode(name, errors="replace") for name in ("cp1252", "mac_roman"))
        text = min(readings, key=lambda text: len(re.findall(r"[^\0-\x7fÀ-ÿ]|[a-z][À-Þ]", text)))
    return unicodedata.normalize("NFC", text).rstrip("\x1a\0")


def _table(text: str, path: Path) -> tuple[list[tuple[int, list[str]]], int, dict[str, int]]:
    """The numbered rows, the index of the headings among them, and the columns by meaning."""
    readings = []
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, row) for row in reader]
        except csv.Error:
            continue
        readings += [
            (rows, start, _columns(row)) for start, (_, row) in enumerate(rows[:_LAST_HEADER_ROW])
        ]
    best = max(readings, key=lambda reading: len(reading[2]), default=None)
    if best is None or not best[2].keys() - {"role"}:
        raise TrainfitError(
            f"{path} has no row of headings. Head its columns with any of: id, first name, "
            f"last name, name, email. {_SAVE_AS}"
        )
    rows, start, columns = best
    swallowed_row = re.compile(rf"[\r\n]([^,;\t|\r\n]*[,;\t|]){{{len(rows[start][1]) - 1}}}")
    for line, row in rows[start + 1 :]:
        if any(map(swallowed_row.search, row)):
            raise TrainfitError(f"{path} has a quote that is not closed, before line {line}.")
    return [(line, [*map(_clean, row)]) for line, row in rows], start, columns


def _columns(row: list[str]) -> dict[str, int]:
    headings = [fold(re.sub(r"\(.*\)", "", cell)) for cell in row]
    columns = {}
    for name, words in _HEADINGS.items():
        if found := [headings.index(word) for word in words.split() if word in headings]:
            columns[name] = found[0]
    if "id" in headings and "section" in headings and {"student", "sisloginid"} & {*headings}:
        columns["canvas_id"] = columns.pop("id")  # the gradebook that Canvas exports
    if "first_name" in columns and "last_name" not in columns and "name" in columns:
        columns["last_name"] = columns.pop("name")  # as in "Name; Vorname" and "Nom; Prénom"
    return columns


def _clean(cell: str) -> str:
    cell = " ".join(re.sub("[\0\u200b\u200e\u200f\ufeff]", "", cell).split())
    return re.sub(r"""^="(.*)"$|^'(\d+)$""", r"\1\2", cell)  # ways of keeping leading zeros


def _why_not_a_student(cells: dict[str, str], row: list[str]) -> str | None:
    if fold(cells.get("role", "")) in _STAFF:
        return "is staff"
    filled = [cell for cell in row if cell]
    is_note = len(filled) == 1 and " " in filled[0] and len(cells) > 1 and not cells.get("name")
    if is_note or fold(filled[0]) in _NOT_PEOPLE or not fold("".join(cells.values())):
        return "is not a student"
    return None


def _student(cells: dict[str, str], where: str) -> Student:
    for name in cells.keys() & {"id", "number", "canvas_id"}:
        if re.fullmatch(r"\d([.,]\d+)?E\+\d+", cells[name], re.IGNORECASE):
            raise TrainfitError(
                f"{where}: a spreadsheet has rounded the id to {cells[name]}. "
                "Format that column as text, and save the list again."
            )
        if grouped := re.fullmatch(r"(\d+|\d{1,3}([,.' ]\d{3})+)([.,]00?)?", cells[name]):
            cells[name] = re.sub(r"\D", "", grouped[1])
    identifier, full_name = cells.pop("moodle_id", ""), cells.pop("name", "")
    cells.pop("role", None)
    student = Student(on_roster=True)
    for name, value in cells.items():
        setattr(student, name, value)
    if participant := re.fullmatch(r"\D+ (\d+)", identifier):
        student.moodle_ids = [participant[1]]
    else:
        student.id = student.id or identifier
    return student if student.name else student.named(full_name)
