import pytest

from trainfit.classroom.needs import Work
from trainfit.notebooks.reading import parse_notebook
from trainfit.notebooks.repair import grade_id, repair
from trainfit.notebooks.sheets import release_notebook


@pytest.mark.parametrize(
    ("added", "needed"),
    [
        ("import os\nos.chdir('..')\nx = train()\nhelp = 1", "import os\nhelp = 1"),
        ("help = {}\nhelp['a'] = 1\nprint(help)", "help = {}\nhelp['a'] = 1"),
        ("%%time\ndef help():\n    pass\nhelp()", "def help():\n    pass"),
        (
            "def fill():\n    global help\n    help = 1\nfill()",
            "def fill():\n    global help\n    help = 1\nfill()",
        ),
        ("from math import *\nsquare = 1", "from math import *"),
    ],
)
def test_only_needed_statements_run(sheet, blank, added, needed):
    blank.add(added, after="double_hidden")
    blank["square"].source = "def square(x): return help, os"
    cells = repair(parse_notebook(blank.bytes()), release_notebook(sheet)).notebook.cells
    ids = [grade_id(cell) for cell in cells]
    needs = Work(cells).needs(ids.index("square"), ids.index("square_hidden"), untouched=False)
    assert "\n".join(step.code for step in needs.before) == needed
