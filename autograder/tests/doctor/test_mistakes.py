"""Small scripts under the doctor: each mistake at its line, and silence on loops that are right.

A comment `# !rule` marks where an error is expected, and `# ?rule` a note.
"""

import collections
import copy
import functools
import inspect
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

import trainfit

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPTS = []
X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)


def script(function):
    SCRIPTS.append(function)
    return function


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


def setup(*middle, lr=0.1):
    model = mlp(*middle)
    return model, SGD(model.parameters(), lr=lr)


def batches(count=10):
    return [(X[i % 5 :: 5], Y[i % 5 :: 5]) for i in range(count)]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# The loop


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
def batch_norm_recalibrated():
    model, optimizer = setup(nn.BatchNorm1d(8))
    for _ in range(3):
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            for x, _ in batches(3):
                _ = model(x)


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
def dropout_on_in_one_validation_batch():
    model, optimizer = setup(nn.Dropout())
    for _ in range(2):
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(model(x), y))
        with torch.no_grad():
            model(X).sum()  # !validation-in-train-mode


@script
def second_stage_in_eval_mode():
    model, optimizer = setup(nn.BatchNorm1d(8))
    update(optimizer, F.cross_entropy(model(X), Y))
    with torch.no_grad():
        model.eval()(X)
    update(optimizer, F.cross_entropy(model(X), Y))  # ?training-in-eval-mode


@script
def graph_built_after_each_epoch():
    model, optimizer = setup()
    for _ in range(3):
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(model.train()(x), y))
        model.eval()(X).sum()  # !graphs-built-in-validation


@script
def gradients_of_a_trained_model():
    model = epochs(batches(2)).eval()
    for x, _ in batches(3):
        model(x.clone().requires_grad_())
        out = model(x).sum(0)
        vjp = functools.partial(torch.autograd.grad, out, model[0].weight, retain_graph=True)
        torch.vmap(vjp)(torch.eye(3))


@script
def cosine_in_epochs_with_no_loader():
    count = 3
    model, optimizer = setup()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=count)
    for _ in range(count):
        for x, y in batches(5):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()  # !scheduler-too-fast


@script
def early_stop_after_as_many_updates_as_epochs():
    model, optimizer = setup()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=15)
    for epoch in range(15):
        for x, y in batches(5):
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()  # ?scheduler-too-slow
        if epoch == 2:
            break


# Accumulation


@script
def half_the_batches_dropped_by_their_norm():
    model, optimizer = setup()
    for i, (x, y) in enumerate(batches()):
        optimizer.zero_grad()  # ?micro-batches-discarded
        F.cross_entropy(model(x), y).backward()
        if clip_grad_norm_(model.parameters(), 1.0) and i % 2:
            optimizer.step()


@script
def cleared_with_every_batch():
    model, optimizer = setup()
    for i, (x, y) in enumerate(batches(), 1):
        optimizer.zero_grad()  # !micro-batches-discarded
        (F.cross_entropy(model(x), y) / 4).backward()
        if i % 4 == 0 or i == 10:
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


@script
def masked_means():
    model, optimizer = setup()
    mask = (torch.arange(40) > 5).float()
    for rows in torch.arange(40).split(20):
        losses = F.cross_entropy(model(X[rows]), Y[rows], reduction="none")
        ((losses * mask[rows]).sum() / mask[rows].sum() / 2).backward()  # !mean-of-means
    optimizer.step()


@script
def masked_sums():
    model, optimizer = setup()
    mask = (torch.arange(40) > 5).float()
    for divisor in (mask.sum(), 40, 1):
        for rows in torch.arange(40).split(16):
            losses = F.cross_entropy(model(X[rows]), Y[rows], reduction="none")
            ((losses * mask[rows]).sum() / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()


@script
def sums_over_their_own_tokens():
    model, optimizer = setup()
    targets = Y.masked_fill(torch.arange(40) < 5, -100)
    for x, y in zip(X.split(20), targets.split(20), strict=True):
        loss = F.cross_entropy(model(x), y, reduction="sum") / (y >= 0).sum()
        (loss / 2).backward()  # !mean-of-means
    optimizer.step()


@script
def short_last_batch():
    model, optimizer = setup()
    for x, y in DataLoader(DATA, 16):
        (F.cross_entropy(model(x), y) / 3).backward()  # !mean-of-means
    optimizer.step()


@script
def tasks_weighted_equally():
    model, optimizer = setup()
    tasks = [(torch.randn(rows, 4), Y[:rows]) for rows in (16, 16, 8)]
    for _ in range(3):
        optimizer.zero_grad()
        for x, y in tasks:
            (F.cross_entropy(model(x), y) / 3).backward()  # ?mean-of-means
        optimizer.step()


@script
def loader_ends_in_mid_window():
    model, optimizer = setup()
    for i, (x, y) in enumerate(DataLoader(DATA, 8), 1):
        (F.cross_entropy(model(x), y) / 2).backward()  # !last-window-never-stepped
        if i % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if i > 100:
            break


@script
def break_in_mid_window():
    for data in (DataLoader(DATA, 4), batches()):
        model, optimizer = setup()
        for i, (x, y) in enumerate(data, 1):
            (F.cross_entropy(model(x), y) / 2).backward()  # ?last-window-never-stepped
            if i % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if i == 5:
                break


# Precision


def fp16_loss(model, x, y):
    with torch.autocast("cpu", dtype=torch.float16):
        return F.cross_entropy(model(x), y)


@script
def clipped_while_scaled():
    (model, optimizer), scaler = setup(), torch.amp.GradScaler("cpu", init_scale=1024)
    for x, y in batches(3):
        optimizer.zero_grad()
        scaler.scale(fp16_loss(model, x, y)).backward()
        clip_grad_norm_(model.parameters(), 1.0)  # !clipped-scaled-gradients
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()


@script
def clipped_to_a_scaled_limit_or_unscaled():
    (model, optimizer), scaler = setup(), torch.amp.GradScaler("cpu", init_scale=1024)
    for i, (x, y) in enumerate(batches(4)):
        optimizer.zero_grad()
        scaler.scale(fp16_loss(model, x, y)).backward()
        if i % 2:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.01)
        else:
            clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


@script
def no_scaler():
    model, optimizer = setup()
    for x, y in batches(3):
        fp16_loss(model, x, y).backward()  # !fp16-without-scaler
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


@script
def scaled_by_hand():
    model, optimizer = setup(lr=0.1 / 128)
    for x, y in batches(3):
        update(optimizer, 128 * fp16_loss(model, x, y))


@script
def fp16_teacher_and_bf16_student():
    (model, optimizer), teacher = setup(), mlp()
    for x, _ in batches(3):
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.float16):
            target = teacher(x).float()
        with torch.autocast("cpu"):
            update(optimizer, F.mse_loss(model(x), target))


@script
def one_autocast():
    model, optimizer = setup()
    with torch.autocast("cpu"):  # !autocast-round-the-loop
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(model(x), y))


@script
def one_autocast_without_its_cache():
    model, optimizer = setup()
    for cache in (False, True):
        with torch.autocast("cpu", cache_enabled=cache):
            for x, y in batches(3):
                update(optimizer, F.cross_entropy(model(x), y))
                if cache:
                    torch.clear_autocast_cache()


@script
def bf16_weights():
    model = mlp().bfloat16()
    optimizer = Adam(model.parameters(), lr=1e-4)
    for x, y in batches():
        F.cross_entropy(model(x.bfloat16()), y).backward()
        optimizer.step()  # !updates-rounded-away ?parameters-never-change
        optimizer.zero_grad()


@script
def bf16_with_master_weights():
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = Adam(masters, lr=1e-3)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)


# Checkpointing


@script
def reentrant_on_plain_input():
    model, optimizer = setup()
    for x, y in batches(2):
        hidden = checkpoint(model[:2], x, use_reentrant=True)  # !checkpoint-loses-gradients
        F.cross_entropy(model[2](hidden), y).backward()
        optimizer.step()  # ?parameters-get-no-gradient
        optimizer.zero_grad()


@script
def reentrant_on_frozen_layers():
    model, optimizer = setup()
    model[0].requires_grad_(False)
    for x, y in batches(2):
        hidden = checkpoint(model[:2], x, use_reentrant=True)
        update(optimizer, F.cross_entropy(model[2](hidden), y))


@script
def dropout_not_replayed():
    model, optimizer = setup(nn.Dropout())
    x = X.clone().requires_grad_()
    run = functools.partial(checkpoint, preserve_rng_state=False)
    for reentrant in (False, True):
        logits = run(model, x, use_reentrant=reentrant)  # !recomputed-with-other-random-numbers
        update(optimizer, F.cross_entropy(logits, Y))


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def forward(self, x):
        return x * torch.rand(x.shape, generator=self.generator)


@script
def own_generator_not_replayed():
    model, optimizer = setup(Noise())
    logits = checkpoint(model, X, use_reentrant=False)  # !recomputed-with-other-random-numbers
    update(optimizer, F.cross_entropy(logits, Y))


@script
def checkpoints_that_replay():
    (plain, first), (dropping, second) = setup(), setup(nn.Dropout())

    def seeded(x, seed):
        torch.manual_seed(seed)
        return dropping(x)

    x = X.clone().requires_grad_()
    for reentrant in (False, True):
        run = functools.partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=False)
        update(first, F.cross_entropy(run(plain, x), Y))
        update(second, F.cross_entropy(run(seeded, x, random.randrange(99)), Y))
        logits = checkpoint_sequential(dropping, 2, x, use_reentrant=reentrant)
        update(second, F.cross_entropy(logits, Y))


@script
def nested_checkpoints():
    model, optimizer = setup(nn.Dropout())
    for outer, inner in ((False, False), (True, False), (True, True)):

        def block(x, inner=inner):
            return checkpoint(model[1:], model[0](x), use_reentrant=inner).sin()

        logits = checkpoint(block, X.clone().requires_grad_(), use_reentrant=outer)
        update(optimizer, F.cross_entropy(logits, Y))


@script
def late_bound_layer():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    x = X
    for layer in layers:

        def block(h):
            return layer(h).tanh()  # noqa: B023

        x = checkpoint(block, x, use_reentrant=False)  # !recomputed-other-layers
    x.sum().backward()


# Memory


@script
def losses_in_a_list():
    (model, optimizer), history = setup(), []
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)  # !graphs-kept
        update(optimizer, loss / 2)
        history.append(loss)


@script
def running_total():
    (model, optimizer), total = setup(), 0
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        update(optimizer, loss)
        total = total + loss  # !graphs-kept


@script
def a_few_losses_and_cycles():
    (model, optimizer), recent, numbers = setup(), collections.deque(maxlen=3), []
    for x, y in batches(20):
        loss = F.cross_entropy(model(x), y)
        update(optimizer, loss)
        recent.append(loss)
        numbers.append(loss.detach())
        cycle = [loss]
        cycle.append(cycle)


@script
def each_model_keeps_its_last_output():
    models = [setup() for _ in range(8)]
    for model, optimizer in models * 2:
        model.output = model(X[:8])
        update(optimizer, F.cross_entropy(model.output, Y[:8]))


@script
def actor_waits_while_critic_learns():
    (actor, first), (critic, second), kept = setup(), setup(), []
    for x, y in batches(12):
        kept.append(F.cross_entropy(actor(x), y).reshape(1))
        update(second, F.cross_entropy(critic(x), y))
    update(first, torch.cat(kept).mean())


@script
def slices_of_activations():
    (model, optimizer), kept = setup(), []
    for _ in range(10):
        hidden = model[0](X)  # ?tensors-kept
        update(optimizer, F.cross_entropy(model[1:](hidden), Y))
        kept.append(hidden.detach()[0])


@script
def a_queue_that_fills_up():
    (model, optimizer), queue = setup(), collections.deque(maxlen=8)
    for _ in range(30):
        hidden = model[0](X)
        update(optimizer, F.cross_entropy(model[1:](hidden), Y))
        queue.append(hidden.detach())


# Data


def epochs(loader, before=lambda epoch: None, count=2):
    model, optimizer = setup()
    for epoch in range(count):
        before(epoch)
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
    return model


@script
def sampler_rebuilt_without_its_epoch():
    model, optimizer = setup()
    for _ in range(2):
        loader = DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 2, 0))
        for x, y in loader:  # !missing-set-epoch
            update(optimizer, F.cross_entropy(model(x), y))


@script
def samplers_used_well():
    sampler = DistributedSampler(DATA, 2, 0)
    validation = DataLoader(copy.copy(DATA), 8, sampler=DistributedSampler(DATA, 2, 0))
    epochs(DataLoader(DATA, 8, sampler=sampler), lambda e: (sampler.set_epoch(e), list(validation)))
    epochs(DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 2, 0, shuffle=False)))
    for _ in range(2):
        torch.manual_seed(0)
        epochs(DataLoader(DATA, 8, sampler=sampler), count=1)
        epochs(DataLoader(DATA, 8, shuffle=True), count=1)


@script
def seeded_in_every_epoch():
    model, optimizer = setup()
    for _ in range(2):
        torch.manual_seed(0)
        for x, y in DataLoader(DATA, 8, shuffle=True):  # !epochs-repeat-random-draws
            update(optimizer, F.cross_entropy(model(x), y))


class Jittered(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        noise = self.rng.normal()  # !workers-repeat-random-draws !epochs-repeat-random-draws
        return X[i] + noise, Y[i]


class Noisy(Jittered):
    def __getitem__(self, i):
        return X[i] + np.random.normal(), Y[i]


class SeededByIndex(Jittered):
    def __getitem__(self, i):
        self.rng = np.random.default_rng(i)
        return super().__getitem__(i)


def reseed(_):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def seed_by_id(worker):
    np.random.seed(worker)  # !epochs-repeat-random-draws


@script
def generator_on_the_dataset(marks=Jittered):
    epochs(DataLoader(Jittered(), 8, num_workers=2))


@script
def seeded_by_worker_id(marks=seed_by_id):
    epochs(DataLoader(Noisy(), 8, num_workers=2, worker_init_fn=seed_by_id))


@script
def workers_seeded_well():
    epochs(DataLoader(Noisy(), 8, num_workers=2))
    epochs(DataLoader(Jittered(), 8, num_workers=2, worker_init_fn=reseed))
    epochs(DataLoader(Jittered(), 8, num_workers=1, persistent_workers=True))
    epochs(DataLoader(SeededByIndex(), 8, num_workers=2))


class Stream(IterableDataset):
    def __iter__(self):  # !dataset-repeated-per-worker
        return (DATA[i] for i in torch.randperm(len(DATA)))


class SharedOut(IterableDataset):
    def __iter__(self):
        order = list(range(len(DATA)))
        random.Random(0).shuffle(order)
        return (DATA[i] for i in order[get_worker_info().id :: 2])


class Constant(IterableDataset):
    def __iter__(self):
        return (DATA[0] for _ in range(20))


@script
def stream_shuffled_but_not_shared_out(marks=Stream):
    epochs(DataLoader(Stream(), 8, num_workers=2), count=1)


@script
def streams_that_are_right():
    epochs(DataLoader(SharedOut(), 8, num_workers=2), count=1)
    epochs(DataLoader(Constant(), 8, num_workers=2), count=1)


@script
def padded_validation():
    model = epochs(batches(2))
    with torch.no_grad():
        loader = DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 3, 0))
        for x, _ in loader:  # ?validation-padded
            model(x)


def marked(function):
    """The findings that the comments of a script, and of its `marks`, ask for."""
    for piece in (function, *(function.__defaults__ or ())):
        lines, first = inspect.getsourcelines(piece)
        for number, line in enumerate(lines, first):
            for sign, rule in re.findall(r" ([!?])([a-z0-9-]+)", line.partition("#")[2]):
                yield rule, "error" if sign == "!" else "note", number


@pytest.mark.parametrize("function", SCRIPTS, ids=lambda function: function.__name__)
def test_script(function):
    torch.manual_seed(0)
    with trainfit.doctor(device="cpu") as report:
        function()
    assert report.recording.failure is None
    assert {(f.rule, f.severity, f.line) for f in report.findings} == set(marked(function))
