"""The real lessons run, and the notebooks in the repository match their sources."""

import pytest
from click.testing import CliRunner

from trainfit import content
from trainfit.cli import main
from trainfit.notebooks.layout import find_sources
from trainfit.notebooks.lessons import executed_lesson

LESSONS = [source.path for source in find_sources(content.root()) if source.is_lesson]


@pytest.mark.parametrize("source", LESSONS, ids=lambda path: path.stem)
def test_the_lesson_runs_and_draws_its_figures(source):
    notebook, _ = executed_lesson(source)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4


def test_every_notebook_is_up_to_date(monkeypatch):
    monkeypatch.chdir(content.root())
    result = CliRunner().invoke(main, ["build", "--check"], catch_exceptions=False)
    assert LESSONS
    assert result.exit_code == 0, result.output
