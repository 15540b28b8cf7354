import copy

import nbformat
import pytest

from trainfit.classroom.grader import Grader
from trainfit.classroom.limits import Limits
from trainfit.notebooks.sheets import release_notebook
from trainfit.sources import read_sheet

# Its checks record verdicts themselves, so that most tests need no torch.
SHEET = """
# %%
import contextlib, os
from trainfit import verdict

@contextlib.contextmanager
def check(answer):
    def conclude(outcome, *details):
        device = os.environ["TRAINFIT_DEVICE"]
        verdict.record(verdict.Verdict(answer.__name__, verdict.Outcome(outcome), device, *details))
    try:
        yield
    except AssertionError:
        conclude("not yet", "Wrong value.", "wrong-value")
        raise
    except ConnectionError as reason:
        conclude("cannot run here", str(reason))
        raise
    conclude("passed")

# %% [markdown]
# Double a number.

# %% starter="double"
def double(x):
    return x

# %% answer="double"
def double(x):
    return 2 * x

# %% check="double" points=1
with check(double):
    assert double(1) == 2

# %% hidden="double" points=2
with check(double):
    assert double(8675309) == 17350618

# %% [markdown]
# Square a number.

# %% starter="square"
def square(x):
    return x

# %% answer="square"
def square(x):
    return x * x

# %% check="square" points=1
with check(square):
    assert square(2) == 4

# %% hidden="square" points=3
with check(square):
    assert square(-3) == 9

# %% [markdown] manual="why" points=5
# Your answer here.
"""


class Submission:
    def __init__(self, release):
        self.notebook = copy.deepcopy(release)

    def index(self, name):
        ids = [cell.metadata.get("nbgrader", {}).get("grade_id") for cell in self.notebook.cells]
        return ids.index(name)

    def __getitem__(self, name):
        return self.notebook.cells[self.index(name)]

    def add(self, source, *, after):
        self.notebook.cells.insert(self.index(after) + 1, nbformat.v4.new_code_cell(source))

    def bytes(self):
        return nbformat.v4.writes(self.notebook).encode()


@pytest.fixture(scope="session")
def make_sheet(tmp_path_factory):
    def make(old="", new=""):
        path = tmp_path_factory.mktemp("sheet") / "toy.py"
        path.write_text(SHEET.replace(old, new), encoding="utf-8")
        return read_sheet(path)

    return make


@pytest.fixture(scope="session")
def sheet(make_sheet):
    return make_sheet()


@pytest.fixture
def blank(sheet):
    return Submission(release_notebook(sheet))


@pytest.fixture
def solved(sheet):
    submission = Submission(release_notebook(sheet))
    for exercise in sheet.exercises:
        submission[exercise.id].source = exercise.answer.source
    return submission


@pytest.fixture(scope="session")
def warm_grader():
    with Grader("cpu", preload=()) as grader:
        yield grader


@pytest.fixture
def grader(warm_grader):
    warm_grader.limits, warm_grader.secret = Limits(), ""
    return warm_grader


@pytest.fixture
def grade(grader, sheet):
    return lambda submission: grader.grade(sheet, submission.bytes())
