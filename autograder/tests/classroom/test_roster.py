import pytest

from trainfit.classroom.course.roster import read_roster
from trainfit.errors import TrainfitError

PLAIN = "id,first name,last name,email\n007,Tést,Müller,a@example.org\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "roster.csv"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_roster(path)

    return read


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace(",", ";").replace("\n", "\r\n"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.encode("cp1252"),
        f"```\n{PLAIN}```",
        PLAIN.replace("\n", "\r").encode("mac_roman"),
        "sep=;\nStudent;Spring, 2030\n\n" + PLAIN.replace(",", ";") + ";;;\nTotal;1\n",
        'Notes, E-MAIL , Surname,GIVEN_NAME,Student ID\n"a,\nb", a@example.org ,Müller,Tést,="007"',
        'ID,Name,Email\n007,"Müller, Te\u0301st",a@example.org\n007,Tést Müller,a@example.org',
        "Id;Name;Vorname;E-Mail-Adresse\n007;Müller;Tést;a@example.org\nExported on Monday",
    ],
)
def test_as_spreadsheets_save_it(read, data):
    [one] = read(data).students
    assert (one.id, one.first_name, one.last_name) == ("007", "Tést", "Müller")
    assert one.email == "a@example.org"


def test_a_canvas_gradebook(read):
    roster = read(
        "Student,ID,SIS User ID,SIS Login ID,Section,Quiz (1)\n,,,,,Manual Posting\n"
        '    Points Possible,,,,,10\n"One, Test",11,S1,tone,A,9\n"Student, Test",99,,abc,A,\n'
    )
    [one] = roster.students
    assert (one.name, one.canvas_id, one.number, one.login) == ("Test One", "11", "S1", "tone")
    assert len(roster.skipped) == 3


def test_a_gradescope_roster(read):
    roster = read("Full Name,SID,Email,Role\nTest One,1,a@x.org,Student\nTest Two,,b@x.org,TA")
    assert [(one.name, one.number) for one in roster.students] == [("Test One", "1")]


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ("", "no row of headings"),
        ("1,Test One\n2,Test Two", "no row of headings"),
        ("id,name\n", "no students"),
        ("id,name\nab,Test One\nAB,Test Two", "line 3 and line 2"),
        ("id,name\n1,One, Test", "line 2 has more cells"),
        ('id,name\n1,"Test One\n2,Test Two\n', "quote"),
        ("id,name\n1.23457E+11,Test One", "rounded"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_what_is_in_doubt_is_refused(read, data, says):
    with pytest.raises(TrainfitError, match=says):
        read(data)


def test_loading_again_updates_and_adds(classroom):
    classroom.enrol("id,name\nab,Test One\n../up,Test Two")
    assert "1 new" in classroom.enrol("id,name\nAB,Test Uno\n../up,Test Two\ncd,Test Two")
    with classroom.gradebook() as gradebook:
        names = {student.id: student.last_name for student in gradebook.students}
    assert names == {"ab": "Uno", "up": "Two", "cd": "Two"}
