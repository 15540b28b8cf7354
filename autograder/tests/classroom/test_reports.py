import base64
import re
from pathlib import Path

import pytest

from trainfit import content
from trainfit.classroom.reports import copies
from trainfit.notebooks.sheets import release_notebook
from trainfit.sources import read_sheet


def test_feedback_shows_the_picture_and_no_quoted_hidden_test(classroom, make_sheet, blank):
    quoting = make_sheet('"Wrong value."', '__import__("traceback").format_exc()')
    classroom.run("init", ".", "--sheet", quoting.path)
    png = base64.b64encode(b"picture").decode()
    blank["double"].source = (
        "from IPython.display import display\ndef double(x):\n"
        f"    display({{'image/png': {png!r}, 'text/plain': 'a\"><img src=x>'}}, raw=True)\n"
        "    return 2"
    )
    classroom.hand_in("one", blank)
    classroom.grade()
    classroom.run("feedback", "toy")
    page = classroom.feedback("one")
    assert "[hidden]" in page and "8675309" not in page
    assert set(re.findall(r"<img src=\"?([^\" ]*)", page)) == {f"data:image/png;base64,{png}"}


def test_a_spreadsheet_finds_no_formula(classroom):
    classroom.enrol('id,last name\na,"@SUM(1), x"\nb,x;-2+3\nc,Plain-Name')
    classroom.hand_in("=1+1", b"")
    for form, column in (("csv", "name"), ("canvas", "Student"), ("moodle", "Full name")):
        rows = classroom.export("--format", form)
        assert [row[column] for row in rows[-3:]] == ["'@SUM(1), x", "x;'-2+3", "Plain-Name"]
        assert "'=1+1" in rows[-4].values()


def test_the_forms_that_canvas_and_moodle_import(classroom, blank, sheet):
    classroom.enrol('Student,ID,SIS User ID,SIS Login ID,Section\n"One, Test",11,S1,tone,A')
    classroom.collect({"Test One_7_assignsubmission_file/a.ipynb": blank.bytes()})
    classroom.grade()
    classroom.export("--format", "canvas")
    assert Path("grades.csv").read_text().splitlines() == [
        "Student,ID,SIS User ID,SIS Login ID,Section,toy",
        "Points Possible,,,,,12",
        '"One, Test",11,S1,tone,,0',
    ]
    [row] = classroom.export("--format", "moodle")
    assert (row["Identifier"], row["ID number"], row["Grade"]) == ("Participant 7", "S1", "0")
    assert "Last modified (grade)" in row

    Path("sheets/second.py").write_bytes(sheet.path.read_bytes())
    Path("submitted/tone/second").mkdir()
    [row] = classroom.export("--format", "moodle")
    assert (row["Username"], row["toy"], row["second"]) == ("tone", "0", "")


def uncommented(source):
    return re.sub(r"#.*", "", source)


@pytest.mark.parametrize(
    ("disguise", "sign"),
    [
        (lambda source: source.replace("loss", "cost"), copies.COMMENTS),
        (
            lambda source: uncommented(source).replace(":\n", ':\n    """Mine."""\n', 1),
            copies.SAME_CODE,
        ),
        (lambda source: re.sub(r"\b(xs|ys|loss)\b", r"my_\1", uncommented(source)), copies.RENAMED),
        (lambda source: uncommented(source).replace("len(x)", "y.shape[0]"), None),
        (lambda source: "def accumulate(:", None),
    ],
)
def test_copies_of_the_published_solution(disguise, sign):
    sheet = read_sheet(content.find_sheet("04"))
    cells = release_notebook(sheet).cells
    next(c for c in cells if c.id == "accumulate").source = disguise(
        sheet.exercises[0].answer.source
    )
    assert copies.Solutions(sheet).found_in(cells) == ({"accumulate": sign} if sign else {})


def test_an_answer_with_one_way_to_write_it_is_no_copy(sheet, solved):
    assert copies.Solutions(sheet).found_in(solved.notebook.cells) == {}
