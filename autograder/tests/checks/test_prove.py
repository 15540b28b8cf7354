"""`prove` must catch each way in which a sheet can be at fault."""

import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from trainfit.cli import main

SHEET = """
# %%
import torch
from trainfit import check, expect, workloads

def allocating(size):
    return workloads.observe(lambda: torch.zeros(size * 128, device="cuda"))

# %% starter="size"
def size():
    raise NotImplementedError

# %% answer="size"
def size():
    return 50

# %% check="size" points=1
with check(size):
    expect.peak_below(allocating(size()), 1, of=allocating(100))

# %% hidden="size" points=1
with check(size):
    expect.that(size() % 2 == 0, "It is odd.")

# %% wrong="size" fails="check" says="the budget is"
def size():
    return 200
"""


@pytest.fixture
def prove(tmp_path, monkeypatch):
    # The command sets these, and monkeypatch puts them back.
    monkeypatch.setenv("TRAINFIT_DEVICE", "auto")
    monkeypatch.setenv("TRAINFIT_SECRET", "")

    def prove(source, *options):
        (tmp_path / "private.py").write_text(source, encoding="utf-8")
        return CliRunner().invoke(main, ["prove", str(tmp_path / "private.py"), *options])

    return prove


def test_a_sound_sheet_passes_and_prints_its_margins(prove):
    result = prove(SHEET)
    assert result.exit_code == 0
    assert "memory 50% of budget" in result.output and "3 passed, 0 failed" in result.output
    rows = json.loads(prove(SHEET, "--json").stdout)
    assert [(row["sheet"], row["id"], row["kind"], row["ok"]) for row in rows] == [
        ("private", "size", kind, True) for kind in ("starter", "answer", "wrong")
    ]
    assert all(row["seconds"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("raise NotImplementedError", "return 51", "starter earns the points of the check"),
        ("raise NotImplementedError", "return 300", "starter earns the points of the hidden"),
        ("return 50", "return 51", "should pass, but fails the hidden"),
        ("return 50", "return 90", "must stay within 85%"),
        ("return 200", "return 110", "must reach 120%"),
        ("return 200", "return 20", "passes both"),
        ("return 200", "return 21", "should first fail the check"),
        ("the budget is", "other words", "should say 'other words'"),
        ("return 50", "return 50\n1 / 0", "raised outside its check"),
        (
            'with check(size):\n    expect.that(size() % 2 == 0, "It is odd.")',
            "pass",
            "needs a `with",
        ),
        ('expect.that(size() % 2 == 0, "It is odd.")', "expect.cannot_run('x')", "cannot run"),
    ],
)
def test_a_faulty_sheet_fails(prove, old, new, problem):
    result = prove(SHEET.replace(old, new))
    assert result.exit_code == 1
    assert problem in result.output


def test_bad_requests_are_clear_errors(prove, monkeypatch):
    assert "Those found: size" in prove(SHEET, "--exercise", "other").output
    assert "no sheet '99'" in prove(SHEET, "99").output
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = prove(SHEET, "--device", "cuda")
    assert result.exit_code == 1 and "Use --device cpu" in result.output


def test_prove_needs_no_jupyter():
    script = """
import sys
for name in ("nbformat", "nbgrader", "nbconvert", "jupyter_client", "jupyterlab", "psutil"):
    sys.modules[name] = None
from trainfit.cli import main
main(["prove", "01", "--exercise", "evaluate"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
