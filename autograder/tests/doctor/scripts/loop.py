"""The loop: mistakes, and right code that resembles them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam

from .common import X, Y, batches, mlp, script, setup, update


@script
def manual_sgd_never_cleared():
    model = mlp()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # !gradients-never-cleared
        for p in model.parameters():
            p.data -= 0.1 * p.grad


@script
def bare_tensors_never_cleared():
    w = torch.zeros(4, 3, requires_grad=True)
    for x, y in batches():
        F.cross_entropy(x @ w, y).backward()  # !gradients-never-cleared
        with torch.no_grad():
            w -= 0.1 * w.grad


@script
def manual_sgd_with_private_sums():
    model = mlp()
    for x, y in batches(4):
        sums = [torch.zeros_like(p) for p in model.parameters()]
        for row, label in zip(x, y, strict=True):
            model.zero_grad()
            F.cross_entropy(model(row), label).backward()
            for total, p in zip(sums, model.parameters(), strict=True):
                total += p.grad.clamp(-1, 1)
        for total, p in zip(sums, model.parameters(), strict=True):
            p.data -= 0.01 * total


@script
def steps_inside_backward():
    model = mlp()
    optimizers = {p: Adam([p]) for p in model.parameters()}

    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in optimizers:
        p.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()


@script
def sharpness_aware_from_one_line():
    model, optimizer = setup()
    for x, y in batches():
        for ascending in (True, False):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if ascending:
                nudges = [0.01 * p.grad for p in model.parameters()]
            for p, nudge in zip(model.parameters(), nudges, strict=True):
                p.data += nudge if ascending else -nudge
        optimizer.step()


@script
def attack_whose_last_round_trains():
    model, optimizer = setup()
    for x, y in batches(4):
        for _ in range(3):
            x = x.detach().requires_grad_()
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            x = x + 0.01 * x.grad.sign()
        optimizer.step()


@script
def bias_before_batch_norm_and_a_fused_step():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    optimizer, scaler = SGD(model.parameters(), 0.01, fused=True), torch.amp.GradScaler("cpu")
    for x, y in batches(4):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@script
def scripted_and_traced():
    model, optimizer = setup(nn.Dropout())
    for runnable in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(runnable(x), y))


@script
def best_weights_aliased():
    model, optimizer = setup()
    best = model.state_dict().copy()  # !state-dict-aliased
    update(optimizer, F.cross_entropy(model(X), Y))
    model.load_state_dict(best)


@script
def state_dicts_used_well():
    model, optimizer = setup()
    target, live, best = mlp(), model.state_dict(), copy.deepcopy(model.state_dict())
    update(optimizer, F.cross_entropy(model(X), Y))
    target.load_state_dict(live)
    model.load_state_dict(model.state_dict())
    model.load_state_dict(best)


@script
def folds_share_a_model():
    model = mlp()
    for _ in range(3):
        optimizer = SGD(model.parameters(), lr=0.1)
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()  # ?weights-carried-over
        optimizer.zero_grad()
        with torch.no_grad():
            model(X)


class EveryOtherCall(SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            super().step()
            self.zero_grad()


@script
def optimizer_that_accumulates():
    model = mlp()
    optimizer = EveryOtherCall(model.parameters(), lr=0.1)
    for x, y in batches():
        (F.cross_entropy(model(x), y) / 2).backward()
        optimizer.step()


@script
def steps_inside_backward_and_never_clears():
    model = mlp()
    optimizers = {p: Adam([p]) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()  # !gradients-never-cleared


@script
def generator_fills_the_discriminators_gradients():
    (generator, first), (discriminator, second) = setup(), setup()
    for x, _ in batches(3):
        fake = F.pad(generator(x), (0, 1))
        discriminator(x).sum().backward()
        discriminator(fake.detach()).sum().neg().backward()
        second.step()
        second.zero_grad()
        discriminator(fake).sum().backward()  # ?gradients-never-cleared
        first.step()
        first.zero_grad()


@script
def two_optimizers_on_two_clocks():
    model = mlp()
    body, head = SGD(model[0].parameters(), 0.1), SGD(model[2].parameters(), 0.1)
    for i, (x, y) in enumerate(batches(8)):
        (F.cross_entropy(model(x), y) / 2).backward()
        for optimizer in (head, body)[: 1 + i % 2]:
            optimizer.step()
            optimizer.zero_grad()


@script
def momentum_kept_in_the_gradients():
    model, optimizer = setup()
    for x, y in batches(4):
        F.cross_entropy(model(x), y).backward()  # ?gradients-never-cleared
        optimizer.step()
        for p in model.parameters():
            p.grad *= 0.9


@script
def clipped_by_hand_after_the_step():
    model, optimizer = setup()
    for x, y in batches(4):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # ?clipping-has-no-effect
        for p in model.parameters():
            p.grad *= 0.1
        optimizer.zero_grad()
