"""Accumulation: mistakes, and right code that resembles them."""

import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import (
    DataLoader,
)

from .common import DATA, X, Y, batches, epochs, script, setup, update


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


@script
def backward_for_the_last_piece_only():
    model, optimizer = setup()
    for _ in range(3):
        for x, y in batches(4):
            loss = F.cross_entropy(model(x), y) / 4
        optimizer.zero_grad()
        loss.backward()  # !micro-batches-without-backward
        optimizer.step()


@script
def only_the_hardest_piece_trains():
    model, optimizer = setup()
    for _ in range(3):
        losses = [F.cross_entropy(model(x), y) for x, y in batches(2)]
        update(optimizer, max(losses))


@script
def gradients_summed_after_training():
    model = epochs(batches(2))
    model.zero_grad()
    for x, y in batches(4):
        F.cross_entropy(model(x), y).backward()
