"""What stock nbgrader gets wrong about one submission, and what a result holds."""

import base64
import copy
import json
import pickle

import nbformat
import pytest
from nbgrader.utils import determine_grade, is_grade

from trainfit.classroom.limits import MAX_TEXT


def scores(result):
    return [exercise.score for exercise in result.exercises]


def test_solved_earns_full_marks(grade, solved):
    solved["why"].source = "Because."
    result = pickle.loads(pickle.dumps(grade(solved)))
    assert (result.status, result.score, result.max_score, result.device) == ("graded", 7, 7, "cpu")
    assert result.as_json()["manual"] == [{"id": "why", "max_score": 5, "answered": True}]
    assert result.repairs == ()


def test_untouched_is_not_attempted(grade, blank):
    blank["double"].source += "  \n\n"
    result = grade(blank)
    assert result.score == 0
    assert {exercise.outcome for exercise in result.exercises} == {"not attempted"}
    assert not result.manual[0].answered


def test_hidden_failure_keeps_the_visible_point_and_the_secret(grade, blank):
    blank["double"].source = (
        "import warnings\nfrom IPython.display import display\n"
        "def double(x):\n"
        "    warnings.warn('careful', stacklevel=2)\n"
        f"    display({{'image/png': {base64.b64encode(b'picture').decode()!r}}}, raw=True)\n"
        "    return 2"
    )
    result = grade(blank)
    double = result.exercises[0]
    assert (double.outcome, double.score, double.message) == ("not yet", 1, "Wrong value.")
    assert (double.deciding.mistake, double.deciding.pictures) == ("wrong-value", (b"picture",))
    cells = json.loads(result.executed)["cells"]
    assert "8675309" not in json.dumps([result.as_json(), [cell.get("outputs") for cell in cells]])


def test_nbgrader_reads_the_same_marks_from_the_executed_notebook(grade, solved):
    solved["double"].source = "import sys\ndef double(x):\n    print(1, file=sys.stderr); return 2"
    result = grade(solved)
    notebook = nbformat.reads(result.executed, 4)
    nbformat.validate(notebook)
    stock = [determine_grade(cell)[0] for cell in notebook.cells if is_grade(cell)]
    assert stock == [1, 0, 1, 3, 0]
    assert [cell.score for exercise in result.exercises for cell in exercise.cells] == stock[:4]


def test_duplicated_cell_and_old_schema(grade, solved, blank):
    cells = solved.notebook.cells
    cells.insert(solved.index("double") + 1, copy.deepcopy(blank["double"]))
    cells.append(copy.deepcopy(solved["square_check"]))
    for cell in cells:
        cell.metadata.nbgrader.schema_version = 1
    assert grade(solved).score == 7


def test_skip_tags_and_display_settings_earn_nothing(grade, blank):
    for name in ("double", "square"):
        blank[name].source += "\nget_ipython().ast_node_interactivity = 'all'"
        blank[name].source += "\nget_ipython().showtraceback = lambda *a, **k: None"
    for cell in blank.notebook.cells:
        cell.metadata.tags = ["skip-execution", "raises-exception"]
    assert scores(grade(blank)) == [0, 0]


@pytest.mark.parametrize("test", ["print('FAILED')", "False", "float('nan')", "2.0"])
def test_a_test_without_a_verdict_earns_nothing(grader, make_sheet, blank, test):
    sheet = make_sheet("with check(double):\n    assert double(1) == 2", test)
    blank["double"].source = "def double(x): return 2 * x\nwith check(double): pass"
    visible, hidden = grader.grade(sheet, blank.bytes()).exercises[0].cells
    assert (visible.score, hidden.score) == (0, 2)
    assert "without reaching a verdict" in visible.message


def test_an_error_after_a_passed_verdict_earns_nothing(grader, make_sheet, solved):
    sheet = make_sheet("double(1) == 2", "double(1) == 2\n1 / 0")
    double = grader.grade(sheet, solved.bytes()).exercises[0]
    assert double.score == 2
    assert "ZeroDivisionError" in double.message


def test_warnings_and_floods_of_output_cost_nothing(grade, blank):
    blank["double"].source = (
        "import sys, warnings\n"
        "def double(x):\n"
        "    warnings.warn('deprecated')\n"
        "    sys.stderr.write('\\r 50%|#####     |')\n"
        "    for _ in range(1000): print('x' * 100_000, end='\\r', flush=True)\n"
        "    return 2 * x"
    )
    result = grade(blank)
    assert scores(result) == [3, 0]
    assert len(result.executed) < 4 * MAX_TEXT
    assert "More output was dropped" in result.executed


def test_deleted_and_moved_cells_and_stripped_metadata(grade, solved):
    cells = solved.notebook.cells
    cells.insert(1, cells.pop(solved.index("square_check")))
    del cells[solved.index("double_hidden")], cells[0]
    solved.notebook.metadata = {}
    for cell in cells:
        cell.metadata = {}
        del cell["id"]
    result = grade(solved)
    assert result.score == 7
    assert "The test cell 'double_hidden' was missing. It was restored." in result.repairs


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        ("def double(x) return 2 * x", "answer cell raised SyntaxError"),
        ("import no_such_module\ndef double(x): return 2 * x", "raised ModuleNotFoundError"),
        ("def twice(x): return 2 * x", "does not define double"),
        ("", "does not define double"),
        ("import sys\nsys.exit(0)", "raised SystemExit"),
        ("def double(x): return int(input())", "input"),
    ],
)
def test_a_broken_answer_cell_is_named(grade, blank, answer, says):
    blank["double"].source = answer
    double = grade(blank).exercises[0]
    assert double.score == 0
    assert says in double.message


def test_cannot_run_here_is_never_a_mark(grade, solved):
    solved["double"].source = "def double(x): raise ConnectionError('Needs two GPUs.')"
    result = grade(solved)
    assert (result.status, result.score, scores(result)) == ("incomplete", None, [None, 4])
    assert result.exercises[0].message == "Needs two GPUs."


def test_a_sheet_that_cannot_be_set_up_is_no_zero(grader, make_sheet, solved):
    result = grader.grade(make_sheet("import contextlib,", "import absent,"), solved.bytes())
    assert scores(result) == [None, None]
    assert "No module named 'absent'" in result.exercises[0].message


def test_what_cannot_be_graded_has_a_status_and_no_score(grader, sheet):
    other = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("print(1)")])
    for data, status in (
        (b'{"cells": [', "unreadable"),
        (json.dumps(other).encode(), "wrong sheet"),
    ):
        result = grader.grade(sheet, data)
        assert (result.status, result.score, result.max_score) == (status, None, 7)
        assert result.message


def test_the_secret_reaches_the_kernel(grader, grade, blank):
    grader.secret = "2"
    blank["double"].source = "def double(x): return x * int(os.environ['TRAINFIT_SECRET'])"
    assert scores(grade(blank)) == [3, 0]
