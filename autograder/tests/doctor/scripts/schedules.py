"""Schedules: mistakes, and right code that resembles them."""

import torch.nn.functional as F
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
)

from .common import DATA, X, Y, batches, script, setup, update


@script
def cosine_in_epochs_with_no_loader():
    count = 3
    model, optimizer = setup()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=count)
    for _ in range(count):
        for x, y in batches(5):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()  # !scheduler-too-fast


@script
def early_stop_after_as_many_updates_as_epochs():
    model, optimizer = setup()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=15)
    for epoch in range(15):
        for x, y in batches(5):
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()  # ?scheduler-too-slow
        if epoch == 2:
            break


@script
def decay_in_epochs_stepped_per_batch():
    model, optimizer = setup()
    scheduler = lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    for _ in range(6):
        for x, y in DataLoader(DATA, 8):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()  # !scheduler-too-fast


@script
def milestones_in_epochs_stepped_per_batch():
    model, optimizer = setup()
    scheduler = lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.5)
    for _ in range(6):
        for x, y in DataLoader(DATA, 8):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()  # !scheduler-too-fast


@script
def schedules_sized_in_updates():
    for make in (
        lambda o: lr_scheduler.StepLR(o, step_size=10, gamma=0.1),
        lambda o: lr_scheduler.MultiStepLR(o, [15, 25]),
        lambda o: lr_scheduler.ExponentialLR(o, 0.9),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5),
        lambda o: lr_scheduler.CyclicLR(o, 1e-6, 0.1, step_size_up=3, cycle_momentum=False),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: (step + 1) ** -0.5),
    ):
        model, optimizer = setup()
        scheduler = make(optimizer)
        for _ in range(6):
            for x, y in DataLoader(DATA, 8):
                update(optimizer, F.cross_entropy(model(x), y))
                scheduler.step()


@script
def learning_rate_range_test():
    model, optimizer = setup(lr=1e-10)
    scheduler = lr_scheduler.ExponentialLR(optimizer, gamma=2)
    for _ in range(6):
        for x, y in DataLoader(DATA, 8):
            update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()


@script
def plateau_stepped_per_batch():
    model, optimizer = setup()
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(6):
        for x, y in DataLoader(DATA, 4):
            loss = F.cross_entropy(model(x), y)
            update(optimizer, loss)
            scheduler.step(loss.item())  # !scheduler-too-fast


@script
def plateau_on_a_full_batch_that_has_converged():
    model, optimizer = setup()
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    for _ in range(30):
        loss = F.cross_entropy(model(X), Y)
        update(optimizer, loss)
        scheduler.step(loss.item())


@script
def full_batch_decay_in_each_of_several_runs():
    for _ in range(2):
        model, optimizer = setup()
        scheduler = lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.1)
        for _ in range(30):
            update(optimizer, F.cross_entropy(model(X), Y))
            scheduler.step()


@script
def own_function_sized_in_updates():
    model, optimizer = setup()
    total = 40
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    for _ in range(4):
        for x, y in batches(10):
            update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()  # !scheduler-too-slow


@script
def own_function_that_converts_epochs():
    data, total, each = batches(10), 40, 10
    for rate in (lambda e: 1 - 0.1 * e * each / total, lambda e: 1 - 0.1 * e * len(data) / total):
        model, optimizer = setup()
        scheduler = lr_scheduler.LambdaLR(optimizer, rate)
        for _ in range(4):
            for x, y in data:
                update(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()
