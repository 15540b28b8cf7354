"""Each case states what CUDA does. With a GPU, the same cases run on it to confirm that."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainfit import measure
from trainfit.memory.placement import on_host, virtual_device
from trainfit.units import KiB

FALLBACK = "cuda" if torch.cuda.is_available() else "cpu"
CPU = torch.device("cpu")


def fallback_in_the_function(x, model):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return x + torch.ones(4).to(device) + x.to(device)


def host_in_a_local(x, model):
    where = "cpu"
    return x + x.to(where)


def sum_into_host_scalar(x, model):
    total = torch.tensor(0.0)
    total += x.sum()


def adam_steps(x, model):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()


def scaled_step(x, model):
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler(x.device.type)
    with torch.autocast(x.device.type, torch.float16):
        loss = model(x).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def offloaded_activations(x, model):
    with torch.autograd.graph.save_on_cpu():
        loss = model(x).tanh().sum()
    loss.backward()


def gradient_crosses_back(x, model):
    weight = torch.ones(4, requires_grad=True)
    (weight.exp().to(x.device) * x).sum().backward()
    weight.grad.numpy()


def host_gradient(x, model):
    model.bias.grad = torch.zeros(4)


def default_device(x, model):
    with torch.device(x.device):
        return nn.Linear(4, 4)(x)


def recomputed(x, model):
    def block(h):
        return F.dropout(model(h)) + torch.ones(4, device=h.device)

    checkpoint(block, x, use_reentrant=False).sum().backward()


ALLOWED = {
    "device=": lambda x, model: x + torch.ones(4, device=x.device),
    "to(device)": lambda x, model: x + torch.ones(4).to(next(model.parameters()).device),
    "to(type)": lambda x, model: x + torch.ones(4).to(x.device.type),
    "to(tensor)": lambda x, model: x + torch.ones(4).to(x) + torch.ones(4).type_as(x),
    "to(dtype)": lambda x, model: x + x.to(torch.float64).to(dtype=torch.float32),
    "cuda()": lambda x, model: x + torch.ones(4).cuda() + torch.ones(4, device="cuda"),
    "as_tensor": lambda x, model: x + torch.as_tensor(torch.ones(4), device=x.device),
    "tensor": lambda x, model: x + torch.tensor([1.0] * 4, device=x.device),
    "like": lambda x, model: x + torch.ones_like(x) + x.new_ones(4),
    "global fallback": lambda x, model: model.to(FALLBACK)(torch.ones(4).to(FALLBACK)) + x,
    "local fallback": fallback_in_the_function,
    "host scalar": lambda x, model: x * torch.tensor(2.0),
    "host indices": lambda x, model: x[torch.randperm(2)] + x[[0, 1]],
    "copy_": lambda x, model: x.copy_(torch.ones(2, 4)),
    "cpu().numpy()": lambda x, model: x.cpu().numpy(),
    "host.device": lambda x, model: x.to(torch.ones(1).device).numpy(),
    "moved module": lambda x, model: nn.BatchNorm1d(4).to(x.device)(x),
    "deepcopy": lambda x, model: (copy.deepcopy(model)(x), copy.deepcopy(x.cpu()).numpy()),
    "print": lambda x, model: (repr(x), repr(x.cpu()), x.tolist()),
    "pinned": lambda x, model: x + torch.ones(4).pin_memory().to(x.device, non_blocking=True),
    "loader": lambda x, model: [
        model(batch.to(x.device))
        for batch in torch.utils.data.DataLoader(torch.ones(4, 4), 2, shuffle=True)
    ],
    "adam": adam_steps,
    "scaler": scaled_step,
    "save_on_cpu": offloaded_activations,
    "gradient crosses back": gradient_crosses_back,
    "default device": default_device,
    "checkpoint": recomputed,
}
REFUSED = {
    "factory": lambda x, model: x + torch.ones(4),
    "list": lambda x, model: x + torch.tensor([1.0] * 4),
    "from_numpy": lambda x, model: x + torch.from_numpy(np.ones(4, "float32")),
    "legacy": lambda x, model: x + torch.FloatTensor([1.0] * 4),
    "cpu()": lambda x, model: model(x.cpu()),
    "to('cpu')": lambda x, model: model(x.to("cpu")),
    "named host": lambda x, model: model(x.to(CPU)),
    "local host": host_in_a_local,
    "model.to('cpu')": lambda x, model: model.to("cpu")(x),
    "new module": lambda x, model: nn.Linear(4, 4)(x),
    "labels": lambda x, model: F.cross_entropy(x, torch.tensor([0, 1])),
    "device indices": lambda x, model: torch.ones(4)[x[0].long()],
    "stack of scalars": lambda x, model: torch.stack([x.sum(), torch.tensor(0.0)]),
    "written scalar": sum_into_host_scalar,
    "numpy()": lambda x, model: x.numpy(),
    "np.asarray": lambda x, model: np.asarray(x),
    "gradient": host_gradient,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def run(request):
    def run(case):
        device = request.param
        x, model = torch.ones(2, 4, device=device), nn.Linear(4, 4, device=device)
        with virtual_device() if device == "cpu" else nullcontext(), measure(device=device) as m:
            case(x, model)
        return m

    return run


@pytest.mark.parametrize("name", ALLOWED)
def test_allowed(run, name):
    m = run(ALLOWED[name])
    assert m.peak + m.host_peak > 0


@pytest.mark.parametrize("name", REFUSED)
def test_refused(run, name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|numpy"):
        run(REFUSED[name])


def test_offloading_moves_bytes_from_the_device_to_the_host(run):
    def offload(x, model):
        kept = [x.new_ones(KiB).cpu() for _ in range(8)]
        assert kept[0].device != x.device

    m = run(offload)
    assert (m.peak, m.host_peak) == (4 * KiB, 32 * KiB)


def test_saving_on_the_host_frees_the_device(run):
    def forward(x, model, saving):
        h = x.new_ones(KiB, requires_grad=True)
        with saving:
            for _ in range(16):
                h = h.tanh()
        h.sum().backward()

    plain = run(lambda *given: forward(*given, nullcontext()))
    offloaded = run(lambda *given: forward(*given, torch.autograd.graph.save_on_cpu()))
    assert offloaded.peak < plain.peak / 3
    assert offloaded.host_peak == 16 * 4 * KiB


def test_a_tensor_shaped_like_one_on_meta_goes_where_it_is_sent():
    device = torch.zeros(1)
    with virtual_device():
        shape = torch.empty(3, device="meta")
        assert not on_host(torch.zeros_like(shape, device=device.device))
        assert on_host(torch.zeros_like(shape, device="cpu"))
        layer = torch.nn.Linear(2, 2, device="meta").to_empty(device=device.device)
        assert not on_host(layer.weight) and torch.zeros_like(shape).is_meta
