"""Every real sheet judges rightly, and keeps to the course's standard."""

from collections import Counter

import pytest

from trainfit import content
from trainfit.proof import prove
from trainfit.sources import read_sheet

SHEETS = [read_sheet(path) for path in content.sheet_sources()]
by_sheet = pytest.mark.parametrize("sheet", SHEETS, ids=lambda sheet: sheet.name)


@by_sheet
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_prove_passes(sheet, device, monkeypatch):
    monkeypatch.setenv("TRAINFIT_DEVICE", device)
    trials = list(prove(sheet))
    assert trials
    assert [f"{t.id}, line {t.line}: {t.problem}" for t in trials if not t.ok] == []


@by_sheet
def test_a_sheet_has_five_exercises_with_wrong_and_other_right_answers(sheet):
    assert len(sheet.exercises) == 5
    for exercise in sheet.exercises:
        assert len(exercise.wrong) >= 3 and exercise.right, exercise.id
        for cell in (exercise.starter, exercise.answer, *exercise.right):
            assert "trainfit" not in cell.source, "answers are plain PyTorch"


def test_no_two_exercises_share_an_id():
    ids = Counter(exercise.id for sheet in SHEETS for exercise in sheet.exercises)
    assert ids and max(ids.values()) == 1
