"""Every real sheet judges rightly, and keeps to the course's standard."""

from collections import Counter
from contextlib import contextmanager

import pytest

from trainfit import content, loop
from trainfit.proof import prove
from trainfit.sources import read_sheet

SHEETS = [read_sheet(path) for path in content.sheet_sources()]
by_sheet = pytest.mark.parametrize("sheet", SHEETS, ids=lambda sheet: sheet.name)


@pytest.fixture
def recordings(monkeypatch):
    """What the loop recorder, and so the doctor, makes of each run in this process."""
    kept, record = [], loop.record

    @contextmanager
    def keeping(**options):
        with record(**options) as recording:
            kept.append(recording)
            yield recording

    monkeypatch.setattr(loop, "record", keeping)
    return kept


@by_sheet
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_prove_passes_and_right_answers_raise_no_alarm(sheet, device, recordings, monkeypatch):
    monkeypatch.setenv("TRAINFIT_DEVICE", device)
    problems = {}
    for trial in prove(sheet):
        found = [trial.problem, *(recording.failure for recording in recordings)]
        if trial.kind in ("answer", "right"):
            found += [f for r in recordings for f in r.findings if f.severity == "error"]
        problems[trial.id, trial.line] = list(filter(None, found))
        recordings.clear()
    assert problems
    assert {where: found for where, found in problems.items() if found} == {}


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
