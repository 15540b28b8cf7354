"""Data: mistakes, and right code that resembles them."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

from .common import DATA, X, Y, batches, epochs, script, setup, update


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


@script
def augmentation_seeded_in_every_epoch():
    model, optimizer = setup()
    loader = DataLoader(Noisy(), 8)
    for _ in range(2):
        np.random.seed(0)
        for x, y in loader:  # !epochs-repeat-random-draws
            update(optimizer, F.cross_entropy(model(x), y))


@script
def shuffled_by_hand():
    model, optimizer = setup()
    for _ in range(2):
        torch.manual_seed(0)  # !epochs-repeat-random-draws
        for rows in torch.randperm(len(X)).split(8):
            update(optimizer, F.cross_entropy(model(X[rows]), Y[rows]))


@script
def seeded_by_epoch_or_by_run():
    model, optimizer = setup()
    for epoch in range(2):
        torch.manual_seed(epoch)
        for rows in torch.randperm(len(X)).split(8):
            update(optimizer, F.cross_entropy(model(X[rows]), Y[rows]))
    epochs(DataLoader(Noisy(), 8), np.random.seed)
    for _ in range(2):
        np.random.seed(0)
        epochs(DataLoader(Noisy(), 8), count=1)


@script
def fixed_order_with_seeded_samples_after_each_epoch():
    model, optimizer = setup()
    for epoch in range(2):
        for x, y in batches(5):
            update(optimizer, F.cross_entropy(model(x), y))
        generator = torch.Generator().manual_seed(epoch)
        torch.randint(len(X), (4,), generator=generator)


@script
def fixed_order_with_a_random_mask_seeded_by_epoch():
    model, optimizer = setup()
    for epoch in range(2):
        torch.manual_seed(epoch)
        for x, y in batches(5):
            logits = model(x)[:, torch.randperm(3)]
            update(optimizer, F.cross_entropy(logits, y))


@script
def trials_that_share_an_optimizer():
    model, optimizer = setup()
    start = copy.deepcopy(model.state_dict())
    for _ in range(3):
        torch.manual_seed(0)
        model.load_state_dict(start)
        for x, y in DataLoader(DATA, 8, shuffle=True):
            update(optimizer, F.cross_entropy(model(x), y))


@script
def trials_shuffled_by_hand():
    model, optimizer = setup()
    for _ in range(3):
        torch.manual_seed(0)
        for layer in (model[0], model[2]):
            layer.reset_parameters()
        for rows in torch.randperm(len(X)).split(8):
            update(optimizer, F.cross_entropy(model(X[rows]), Y[rows]))
