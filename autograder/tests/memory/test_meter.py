import contextlib
import copy
import gc
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import trainfit
from trainfit.errors import TrainfitError
from trainfit.memory import history, sizing
from trainfit.units import KiB, MiB


def measure(*args, **kwargs):
    return trainfit.measure(*args, device="cpu", **kwargs)


def floats(size):
    return torch.zeros(size // 4)


def test_counts_what_the_block_makes_rounded_to_512_bytes():
    earlier = floats(MiB)
    with measure() as m:
        kept = [torch.zeros(1), torch.tensor([1.0] * 129), earlier[:10], earlier.add_(1)]
        floats(4 * KiB)
    assert (m.current, m.peak) == (512 + 1024, 512 + 1024 + 4 * KiB)
    del kept
    assert m.current == 1536  # frozen at the end of the block


def test_a_slice_keeps_its_whole_storage():
    with measure() as m:
        corner = floats(MiB)[:4]
        assert m.current == MiB
        del corner
        assert m.current == 0


def test_roles_after_an_adam_step():
    with measure() as m:
        model = nn.Linear(256, 256, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        hidden = model(torch.ones(8, 256))
        hidden.sum().backward()
        optimizer.step()
    weight = 256 * KiB
    assert m.usage.at_end.by_role == {
        "parameters": weight,
        "gradients": weight,
        "optimizer state": 2 * weight,  # and no step counter, which CUDA leaves on the host
        "activations": 8 * KiB,
        "temporaries": 0,
    }
    assert (m.peak_phase, m.by_role["temporaries"]) == ("optimizer", weight)
    assert max(point.total for point in m.timeline) == m.peak == sum(m.by_role.values())


def test_no_grad_makes_no_activations():
    model = nn.Linear(64, 64)
    with measure() as m, torch.no_grad():
        model(torch.ones(64, 64))
    assert m.by_role["activations"] == 0 < m.by_role["temporaries"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: model.to(torch.float16).float()])
def test_copies_of_a_model_are_parameters(clone):
    model = nn.Linear(128, 128, bias=False)
    with measure() as m:
        model = clone(model)
    assert m.usage.at_end.by_role["parameters"] == m.current == 64 * KiB


def test_deepcopy_and_load_count_the_copy_alone():
    tensor, file = floats(MiB), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    with measure() as m:
        copies = copy.deepcopy(tensor), torch.load(file)
    assert m.peak == m.current == len(copies) * MiB


def test_resizing_is_followed():
    with measure() as m:
        tensor = floats(MiB)
        tensor.untyped_storage().resize_(0)
        emptied = m.current
        tensor.untyped_storage().resize_(2 * MiB)
        out = torch.add(torch.ones(256), 1, out=torch.empty(0))
    assert (emptied, m.current) == (0, 2 * MiB + out.nbytes)


def test_bytes_are_charged_to_the_users_line():
    layer = nn.Linear(256, 1024)
    with measure() as m:
        x = torch.ones(256, 256)
        y = layer(x)
    assert [(line.text, size) for line, size in m.by_line.items()] == [
        ("y = layer(x)", y.nbytes),
        ("x = torch.ones(256, 256)", x.nbytes),
    ]
    assert "y = layer(x)" in str(m)


def test_include_counts_what_was_made_earlier():
    model = nn.Linear(128, 128, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    with measure() as m:
        m.include(model, optimizer, model)
        optimizer.zero_grad()
    assert (m.peak, m.current) == (192 * KiB, 128 * KiB)
    with pytest.raises(TypeError, match="model, optimizer or tensor"):
        m.include([model])


@pytest.mark.parametrize(
    ("budget", "failing"), [("300KiB", "forward"), ("400KiB", "backward"), ("1MiB", "step")]
)
def test_a_budget_raises_where_memory_runs_out(budget, failing):
    x = torch.ones(64, 256)
    with pytest.raises(torch.OutOfMemoryError) as raised, measure(budget) as m:
        model = nn.Linear(256, 256, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        stage = "forward"
        loss = model(x).tanh().sum()
        stage = "backward"
        loss.backward()
        stage = "step"
        optimizer.step()
    assert stage == failing
    assert m.peak <= m.budget
    assert str(raised.value).startswith("CUDA out of memory. Tried to allocate ")
    assert f"total capacity of {trainfit.format_bytes(m.budget)}" in str(raised.value)


def test_work_goes_on_after_a_refusal():
    with measure("1MiB") as m:
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 2\.00 MiB"):
            floats(2 * MiB)
        assert m.current == 0
        floats(MiB)
    assert (m.peak, m.usage.refused) == (MiB, 2 * MiB)


@pytest.mark.parametrize(
    "terabytes",
    [
        lambda: torch.zeros(10**6, 10**6),
        lambda: torch.arange(1e12),
        lambda: torch.ones(10**6, 1) @ torch.ones(1, 10**6),
        lambda: torch.ones(10**6, 1) + torch.ones(1, 10**6),
        lambda: torch.ones(1).expand(10**12).contiguous(),
        lambda: torch.ones(1000).repeat(10**9),
    ],
)
def test_a_huge_request_never_reaches_the_host_allocator(terabytes):
    with pytest.raises(torch.OutOfMemoryError, match="GiB"), measure("16MiB"):
        terabytes()


def test_sizing_on_the_meta_device_and_for_real_are_not_confused():
    for device in ("meta", "cpu", "meta"):
        with contextlib.suppress(torch.OutOfMemoryError), measure("16MiB") as m:
            torch.ones(1, device=device).expand(2**25 + 1).contiguous()
        assert (m.usage.refused is None) == (device == "meta")
    with measure("16MiB"):
        torch.ones(2**25 + 2, device="meta")
    assert sizing.huge_results(torch.ops.aten.ones.default, ([2**25 + 2],), {}) == (2**27 + 8,)


@pytest.mark.parametrize("p", [1, 2])
def test_distances_between_all_rows_are_sized_before_they_are_made(p, monkeypatch):
    monkeypatch.setattr(sizing, "refused_by_host", lambda error: None)
    rows = torch.ones(10**6, 1)
    with pytest.raises(torch.OutOfMemoryError, match="GiB"), measure("64MiB"):
        torch.cdist(rows, rows, p)


@pytest.mark.parametrize(
    "exabytes",
    [
        lambda: torch.empty(0).resize_(10**17),
        lambda: torch.arange(0, 1, 1e-17),
        lambda: torch.ones(1).repeat_interleave(torch.tensor([10**17])),
        lambda: torch.bincount(torch.tensor([10**17])),
    ],
)
def test_a_request_that_the_host_refuses_meets_the_budget(exabytes):
    with pytest.raises(torch.OutOfMemoryError, match="total capacity of 16"), measure("16MiB"):
        exabytes()


@pytest.mark.parametrize("budget", ["lots", "-1MiB", -1, True, float("nan"), "64 MiBs", []])
def test_a_bad_budget_names_the_remedy(budget):
    with pytest.raises(ValueError, match="64MiB"):
        measure(budget)


def test_cuda_without_a_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TrainfitError, match="Use --device cpu"):
        trainfit.measure(device="cuda")


def test_meters_nest():
    with measure() as outer:
        kept = floats(MiB)
        with pytest.raises(torch.OutOfMemoryError), measure("3KiB") as inner:
            small = floats(2 * KiB)
            floats(2 * KiB)
    assert (inner.peak, outer.current) == (small.nbytes, kept.nbytes + small.nbytes)


def test_a_meter_measures_one_block():
    with measure() as m:
        pass
    with pytest.raises(RuntimeError, match="measure\\(\\) again"), m:
        pass


def test_dropout_keeps_a_one_byte_mask_as_on_cuda():
    x = torch.ones(256 * KiB, requires_grad=True)
    with measure() as m:
        y = F.dropout(x, 0.5)
        assert F.dropout(x, 0.5, training=False) is x
    assert m.current == y.nbytes + x.numel()


@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        (lambda x: x.softmax(-1), torch.float32),
        (lambda x: x.softmax(-1, dtype=torch.bfloat16), torch.bfloat16),
        (lambda x: F.layer_norm(x, (8,), torch.ones(8)), torch.float32),
        (lambda x: x.sum(), torch.float32),
        (lambda x: x.sum(1), torch.float32),
        (lambda x: x.long().sum(), torch.int64),
        (lambda x: x.exp(), torch.float32),
        (lambda x: x**2, torch.float32),
        (lambda x: x.double().exp(), torch.float64),
        (lambda x: torch.mv(x.float(), x[0]), torch.bfloat16),
        (lambda x: torch.dot(x[0], x[1].float()), torch.float32),
        (lambda x: F.cross_entropy(x, torch.arange(8)), torch.float32),
    ],
)
def test_autocast_follows_cudas_lists(operation, dtype):
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    with measure(), torch.autocast("cpu", torch.bfloat16):
        assert operation(x).dtype == dtype


def test_optimizers_default_to_foreach_as_on_cuda():
    def peak(**options):
        with measure() as m:
            model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
            model(torch.ones(64)).sum().backward()
            torch.optim.Adam(model.parameters(), **options).step()
        return m.peak

    assert peak() == peak(foreach=True) > peak(foreach=False)


def test_nothing_is_left_behind_even_after_an_error():
    with pytest.raises(ZeroDivisionError), measure():
        _ = 1 / 0
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).sum().dtype == torch.bfloat16
    assert "Dropout" not in F.dropout(torch.ones(2, requires_grad=True)).grad_fn.name()
    assert gc.isenabled() and torch.backends.mha.get_fastpath_enabled()
    assert not nn.modules.module._global_parameter_registration_hooks
    assert not torch._C._len_torch_dispatch_stack()


def test_without_cuda_rules_results_are_bit_identical():
    def gradient():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3), nn.LayerNorm(16))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(8, 16)).softmax(-1).pow(2).sum()
        loss.backward()
        return model[0].weight.grad

    with measure(cuda_rules=False):
        measured = gradient()
    assert torch.equal(measured, gradient())


def test_flops_agree_with_torchs_counter_and_cover_cpu_attention():
    model, x = nn.Linear(32, 64), torch.ones(8, 32, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    with measure(flops=True) as m:
        model(x).sum().backward()
    assert m.flops == counter.get_total_flops() == 3 * 2 * 8 * 32 * 64
    q = torch.ones(2, 4, 16, 8, requires_grad=True)
    with measure(flops=True) as m:
        out = F.scaled_dot_product_attention(q, q, q)
        forward = m.flops
        out.sum().backward()
    assert (forward, m.flops) == (2 * 2 * (2 * 4 * 16 * 16 * 8), 3.5 * forward)
    with pytest.raises(ValueError, match="flops=True"):
        _ = measure().flops


def test_fake_tensors_measure_as_real_ones():
    def peak():
        with measure() as m:
            model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 8))
            model(torch.ones(128, 64)).sum().backward()
        return m.peak, m.by_role

    with FakeTensorMode():
        fake = peak()
    assert fake == peak()


def test_meta_and_sparse_tensors_pass_through():
    with measure("1MiB") as m:
        torch.empty(10**6, 10**6, device="meta").exp()
        assert m.peak == 0
        nn.Embedding(10, 4, sparse=True)(torch.tensor([1])).sum().backward()


def test_a_long_run_keeps_a_short_timeline_and_its_peak(monkeypatch):
    monkeypatch.setattr("trainfit.memory.ledger.FOLD_AFTER_EVENTS", 100)
    monkeypatch.setattr(history, "FOLDED_POINTS", 50)
    with measure() as m:
        kept = floats(KiB)
        for step in range(2000):
            floats(MiB if step == 700 else KiB)
    assert len(m.timeline) < 200
    assert m.usage.peak == max(point.total for point in m.timeline) == MiB + kept.nbytes
    assert m.usage.at_end.total == KiB
    with pytest.raises(ValueError, match="fewer steps"):
        m.trace()


def test_trace_and_marks():
    with measure() as m:
        first = floats(KiB)
        m.mark("between")
        floats(2 * KiB)
        del first
    assert m.trace() == [(0, KiB), (1, 2 * KiB), (1, -2 * KiB), (0, -KiB)]
    assert m.usage.marks == ((1, "between"),)


def test_the_first_run_of_a_process_measures_like_the_second():
    script = """
import torch, trainfit
def step():
    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(64, 256)).sum().backward()
    optimizer.step()
for _ in range(2):
    with trainfit.measure("1GiB", device="cpu") as m:
        step()
        step()
    print(m.peak, m.current)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    first, second = printed.stdout.splitlines()
    assert first == second


@pytest.mark.cuda
def test_on_cuda_the_budget_ignores_the_host_and_backward_has_a_line():
    with trainfit.measure("3MiB", device="cuda") as m:
        floats(8 * MiB)
        weight = torch.ones(256 * KiB, device="cuda", requires_grad=True)
        weight.sum().backward()
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(MiB, device="cuda")
    assert m.host_peak >= 8 * MiB
    assert "weight.sum().backward()" in [line.text for line in m.by_line]


@pytest.mark.parametrize("cuda_rules", [True, False])
def test_torch_compile_hides_nothing_unless_results_must_be_left_alone(cuda_rules):
    graphs = []
    compiled = torch.compile(lambda x: x.sin().sum(), backend=lambda g, _: graphs.append(g) or g)
    torch.compiler.reset()
    x = floats(MiB)
    with measure(cuda_rules=cuda_rules) as m:
        compiled(x)
    assert bool(graphs) != cuda_rules
    assert m.peak >= MiB


@torch.library.custom_op("trainfit_test::squares", mutates_args=())
def squares(x: torch.Tensor) -> torch.Tensor:
    return (x.unsqueeze(1) @ x.unsqueeze(0)).sum()


def test_a_custom_operator_hides_neither_bytes_nor_flops():
    x = torch.ones(512)
    with measure(flops=True) as m:
        total = squares(x)
    assert (total.item(), m.peak, m.current, m.flops) == (512**2, MiB + 512, 512, 2 * 512**2)
