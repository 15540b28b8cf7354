"""Precision: mistakes, and right code that resembles them."""

import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam

from .common import batches, mlp, script, setup, update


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


@script
@torch.autocast("cpu")  # !autocast-round-the-loop
def autocast_as_a_decorator():
    model, optimizer = setup()
    for x, y in batches(3):
        update(optimizer, F.cross_entropy(model(x), y))
