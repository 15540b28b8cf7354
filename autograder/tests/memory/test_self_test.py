import pytest
import torch

import trainfit
from trainfit import devices, workloads
from trainfit.errors import CannotRunHere
from trainfit.memory.meter import meter_fault


@pytest.fixture(autouse=True)
def untested_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    meter_fault.cache_clear()
    yield
    meter_fault.cache_clear()


def test_a_sound_meter_passes_whatever_the_callers_settings():
    state = torch.get_rng_state()
    with torch.no_grad(), torch.device("meta"):
        assert meter_fault() is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("trainfit.memory.internals.accumulating_leaf", None),
        ("trainfit.memory.internals.ENGINE_CODE", None),
        ("trainfit.memory.cuda_rules._register_autocast", lambda kernels: None),
    ],
)
def test_a_broken_meter_warns_once_and_gives_no_mark(monkeypatch, recwarn, name, broken):
    monkeypatch.setattr(name, broken)
    for _ in range(2):
        trainfit.measure()
    assert ["fails its own test on torch 3.0.0" in str(w.message) for w in recwarn] == [True]
    with pytest.raises(CannotRunHere, match="install a tested torch"):
        workloads.observe(list)


def test_a_macs_gpu_is_passed_over_with_one_word(monkeypatch, capsys):
    monkeypatch.delenv("TRAINFIT_DEVICE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    devices._mention_mps.cache_clear()
    assert devices.device() == devices.device() == torch.device("cpu")
    assert capsys.readouterr().err.count("MPS") == 1


def test_an_instrument_that_cannot_start_gives_no_mark(monkeypatch):
    monkeypatch.delattr("torch.utils.checkpoint.CheckpointFunction")
    with pytest.raises(CannotRunHere, match="cannot watch torch"):
        workloads.observe(list)
    assert not torch._C._len_torch_dispatch_stack()
