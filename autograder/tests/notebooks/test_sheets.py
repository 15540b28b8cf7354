import nbformat
import pytest
from nbgrader.utils import compute_checksum

from trainfit.errors import TrainfitError
from trainfit.notebooks.document import to_bytes
from trainfit.notebooks.sheets import release_notebook, source_notebook
from trainfit.sources import read_sheet


@pytest.fixture
def sheet(tmp_path):
    def read(text):
        (tmp_path / "07_tiny.py").write_text(text, encoding="utf-8")
        return read_sheet(tmp_path / "07_tiny.py")

    return read


def by_id(notebook):
    return {cell.metadata.nbgrader.grade_id: cell for cell in notebook.cells}


def test_each_cell_has_its_nbgrader_role(sheet, sheet_text):
    notebook = source_notebook(sheet(sheet_text))
    nbformat.validate(notebook)
    roles = {
        name: (meta.solution, meta.grade, meta.locked, meta.get("points"))
        for name, cell in by_id(notebook).items()
        for meta in [cell.metadata.nbgrader]
    }
    assert roles == {
        "text-a-tiny-sheet-na-vely": (False, False, True, None),
        "colab-set-up": (False, False, True, None),
        "code-offset-0": (False, False, True, None),
        "double_task": (False, False, True, None),
        "double": (True, False, False, None),
        "double_check": (False, True, True, 1),
        "double_hidden": (False, True, True, 2),
        "why_task": (False, False, True, None),
        "why": (True, True, False, 4),
    }
    assert notebook.metadata.trainfit == {"sheet": "07_tiny", "format": 1}


def test_the_release_has_starters_prompts_and_checksums(sheet, sheet_text):
    cells = by_id(release_notebook(sheet(sheet_text)))
    assert cells["double"].source.endswith("return x + 2  # repair me")
    assert cells["why"].source == "Replace this with your reason."
    assert cells["double_hidden"].source.startswith("# Hidden tests run here")
    assert cells["double_check"].metadata.editable is False
    assert "editable" not in cells["double"].metadata
    for cell in cells.values():
        assert cell.metadata.nbgrader.checksum == compute_checksum(cell)


def test_secrets_reach_only_the_notebooks_that_should_have_them(sheet, sheet_text):
    def secrets(notebook):
        kinds = (b"ANSWER", b"HIDDEN", b"WRONG", b"RIGHT")
        return [kind for kind in kinds if kind + b"-TEXT" in to_bytes(notebook)]

    assert secrets(source_notebook(sheet(sheet_text))) == [b"ANSWER", b"HIDDEN"]
    assert secrets(release_notebook(sheet(sheet_text))) == []


def test_inserting_cells_renames_no_other(sheet, sheet_text):
    before = by_id(source_notebook(sheet(sheet_text)))
    longer = "# %% [markdown]\n# News\n# %%\nimport os\n" + sheet_text + "# %%\nOFFSET = 0\nx = 1\n"
    after = by_id(source_notebook(sheet(longer)))
    assert len(after) == len(before) + 3
    assert {name: after[name] for name in before} == before


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("assert double(-7) == -14", "", "hidden cell has no code"),
        ("assert double(3) == 6 + OFFSET", "# later", "check cell has no code"),
        ("# HIDDEN-TEXT", "\n### END HIDDEN TESTS\nassert 1", "remove 'END HIDDEN TESTS'"),
        ("# ANSWER-TEXT", "\n### BEGIN SOLUTION\n### END SOLUTION", "remove 'BEGIN SOLUTION'"),
        ("x + 2  # repair me", "x * 2  # ANSWER-TEXT", "starter is the answer"),
        ('manual="why"', 'manual="double_check"', "'double_check' is used twice"),
        ('manual="why"', f'manual="{"y" * 65}"', "over 64 characters"),
    ],
)
def test_a_sheet_that_would_leak_or_misgrade_is_refused(sheet, sheet_text, old, new, says):
    with pytest.raises(TrainfitError, match=rf"07_tiny\.py:\d+: .*{says}"):
        release_notebook(sheet(sheet_text.replace(old, new)))
