"""Decide which student a sender is. Where that is in doubt, nobody is guessed."""

import re
from collections import Counter
from dataclasses import replace

from trainfit.classroom.course.students import Student, Students, fold, key
from trainfit.classroom.intake.senders import Sender

_BY_HAND = "Put the file in submitted/STUDENT/SHEET/ by hand"


def match(
    senders: list[Sender], students: Students, participants: dict[str, str]
) -> dict[str, Student | str]:
    """By label, each sender's student, or the reason that there is none.

    Without a roster, a stranger joins the class. `participants` holds the Moodle numbers that
    students already have for this sheet.
    """
    closed = students.have_roster
    names = Counter(fold(sender.person.name) for sender in senders if not sender.plain)
    matches: dict[str, Student | str] = {}
    for sender in senders:
        person = sender.person
        found = students.sharing_a_key(person)
        shared_name = not found and not sender.plain and names[fold(person.name)] > 1
        if not found and (closed or not (shared_name or sender.plain)):
            found = [
                student
                for student in students.namesakes(person)
                if not (person.moodle_ids and student.id in participants)
                or participants[student.id] in person.moodle_ids
            ]
        if not found and closed:
            found = _by_words(sender, students)
        if len(found) > 1 or (found and shared_name):
            known = " or ".join(student.id for student in found)
            matches[sender.label] = (
                f"{sender.label} may be {known}, but the name is shared. {_BY_HAND}, "
                "or load a roster with the LMS's own ids"
            )
        elif found:
            if not sender.plain:
                students.learn(found[0], person)
            matches[sender.label] = found[0]
        elif closed:
            matches[sender.label] = f"{sender.label} is not on the roster. {_BY_HAND}, or add them"
        else:
            matches[sender.label] = students.add(_newcomer(sender, shared_name))
        if person.moodle_ids and isinstance(student := matches[sender.label], Student):
            participants = participants | {student.id: person.moodle_ids[0]}
    return matches


def _by_words(sender: Sender, students: Students) -> list[Student]:
    """Those whose id or mailbox is in a file's name, as in `hw4_ab123_final`."""
    if not sender.plain:
        return students.with_key(sender.person.canvas_id) if sender.person.canvas_id else []
    # A short number is more likely the sheet's than a student's.
    words = [
        word for word in re.split(r"[\s_,-]+", sender.label) if not re.fullmatch(r"\d?\d?", word)
    ]
    keys = {key(word) for word in (sender.label, *words)}
    return [
        student
        for student in students.by_id.values()
        if keys & {*student.identifiers(), key(student.email.partition("@")[0])}
    ]


def _newcomer(sender: Sender, shared_name: bool) -> Student:
    person = sender.person
    if sender.plain:
        return Student(person.id)
    if person.moodle_ids and shared_name:  # also everyone, when marking is anonymous
        return replace(person, id=f"{person.name.lower()}_{person.moodle_ids[0]}")
    return person
