import json

import nbformat
import pytest
from click.testing import CliRunner

from trainfit import content
from trainfit.cli import main
from trainfit.notebooks.sheets import release_notebook, source_notebook
from trainfit.sources import read_sheet


def grade(*arguments):
    return CliRunner().invoke(main, ["grade", *map(str, arguments)])


def test_any_name_is_graded_and_a_bad_file_stops_nothing(sheet, solved, tmp_path):
    solved["square"].source = "def square(x): return 4"
    path, data = tmp_path / "fixture_12_sheet (1).ipynb.txt", b"\xef\xbb\xbf" + solved.bytes()
    path.write_bytes(data)
    run = grade(tmp_path / "absent.ipynb", path, "--sheet", sheet.path, "--device", "cpu")
    assert run.exit_code == 1
    assert "Cannot read" in run.stderr
    assert "The visible check passes. In a hidden test:\n      Wrong value." in run.stdout
    assert "Score: 4/7." in run.stdout
    assert path.read_bytes() == data


def test_a_required_gpu_that_is_absent_stops_the_run(sheet, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = grade("one.ipynb", "two.ipynb", "--sheet", sheet.path, "--device", "cuda", "--json")
    assert (run.exit_code, run.stdout, run.stderr.count("Error")) == (1, "", 1)
    assert "Use --device cpu" in run.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_real_sheet(tmp_path, device):
    sheet = read_sheet(content.find_sheet("04_accumulation"))
    solved = source_notebook(sheet)
    first = next(cell for cell in solved.cells if cell.id == sheet.exercises[0].id)
    careless = nbformat.v4.new_code_cell(
        "import torch\ntorch.set_grad_enabled(False)\ntorch.set_default_dtype(torch.float64)"
    )
    solved.cells.insert(solved.cells.index(first) + 1, careless)
    nbformat.write(release_notebook(sheet), tmp_path / "a.ipynb")
    nbformat.write(solved, tmp_path / "b.ipynb")
    run = grade(tmp_path / "a.ipynb", tmp_path / "b.ipynb", "--device", device, "--json")
    assert run.exit_code == 0
    untouched, full = json.loads(run.stdout)
    assert (untouched["sheet"], untouched["score"]) == (sheet.name, 0)
    assert [exercise["message"] for exercise in full["exercises"]] == [""] * len(sheet.exercises)
    assert (full["score"], full["device"]) == (full["max_score"], device)
