"""Checkpointing: mistakes, and right code that resembles them."""

import functools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from .common import X, Y, batches, script, setup, update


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


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x, restores):
        ctx.block, ctx.x, ctx.state = block, x, torch.get_rng_state() if restores else None
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.random.fork_rng([]), torch.enable_grad():
            if ctx.state is not None:
                torch.set_rng_state(ctx.state)
            output = ctx.block(x)  # !recomputed-with-other-random-numbers
        output.backward(gradient)
        return None, x.grad, None


def train_recomputing(restores, count=3):
    model, optimizer = setup(nn.Dropout())
    for x, y in batches(count):
        logits = Recompute.apply(model[1:], model[0](x), restores)
        update(optimizer, F.cross_entropy(logits, y))


@script
def hand_written_checkpoint_that_draws_afresh(marks=Recompute):
    train_recomputing(restores=False)


@script
def hand_written_checkpoint_that_replays():
    train_recomputing(restores=True, count=300)


@script
def reentrant_on_an_enclosed_weight():
    model, optimizer = setup()
    weight = torch.ones(4, requires_grad=True)
    optimizer.add_param_group({"params": [weight]})
    for x, y in batches(2):
        x = checkpoint(lambda h: h * weight, x, use_reentrant=True)  # !checkpoint-loses-gradients
        update(optimizer, F.cross_entropy(model(x), y))
