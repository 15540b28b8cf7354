# %% [markdown]
# # 09. Data and seeds: the samples you think you are training on
#
# A loader can repeat your data, or change it between runs, and the loss will fall all the same. In this lesson you will
#
# - see what a `DataLoader` and its workers do, and when they make training faster;
# - find every random generator in a run, and give each worker numbers of its own;
# - stop a run and resume it, so that nothing shows it ever stopped.
#
# **Time:** about 35 minutes, and 75 for the sheet. No GPU is needed.

# %%
import itertools
import os
import pickle
import random
import subprocess
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import trainfit
from trainfit import views, workloads

device = trainfit.device()
pixels, labels = workloads.digits()
from_notebook = workloads.workers.from_notebook  # lets workers use our classes; explained below


def read(loader, epochs=1):
    """All that the loader gives, as one tensor for each epoch."""
    with from_notebook():
        return [torch.cat(list(loader)) for _ in range(epochs)]


# %% [markdown]
# ## Augmentation that does not augment
#
# This dataset gives one digit eight times, each time with fresh noise. It follows NumPy's own advice, and keeps a seeded
# generator. We read two epochs with two workers, so we should get 16 different pictures.


# %%
class Noisy(Dataset):
    def __init__(self):
        self.image, self.rng = pixels[0].view(8, 8).clone(), np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.image + 0.6 * self.noise()

    def noise(self):
        return torch.from_numpy(self.rng.random((8, 8)))


def different(epochs):
    return len(torch.cat(epochs).unique(dim=0))


epochs = read(DataLoader(Noisy(), num_workers=2), epochs=2)
assert different(epochs) == 4 and different(read(DataLoader(Noisy()), epochs=2)) == 16
views.loading.repeats(epochs, "Two workers")

# %% [markdown]
# We got four. Each comes twice, and the second epoch replays the first. With no workers all 16 differ, so the fault
# vanishes when you turn workers off to debug it. To understand it, start with the loader.
#
# ## What a loader does
#
# A **dataset** has a length, and returns one sample for an index. `TensorDataset` makes one from the rows of tensors.
# A **loader** asks a *sampler* for indices, fetches those samples, and *collates* them into a batch. To peek at one batch,
# write `next(iter(loader))`. The `.next()` of older tutorials is gone.

# %%
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.arange(10)), batch_size=4, shuffle=True)
orders = [[batch.tolist() for (batch,) in loader] for _ in range(2)]
print(*orders, sep="\n")
assert orders[0] != orders[1] and not hasattr(iter(loader), "next")

# %% [markdown]
# Each epoch has a new order, and ends with a short batch. Size matters, because a batch only *estimates* the whole data's
# gradient, and BatchNorm's statistics too.

# %%
torch.manual_seed(0)
linear = nn.Linear(64, 10)


def gradient(rows):
    loss = F.cross_entropy(linear(pixels[rows]), labels[rows])
    return torch.autograd.grad(loss, linear.weight)[0]


variance = {}
for size in (2, 4, 16, 64):
    samples = torch.stack([gradient(rows) for rows in torch.randint(len(labels), (200, size))])
    variance[size] = samples.var(dim=0).sum().item()
    print(f"batch of {size:2}: variance of the gradient {variance[size]:.2f}")
assert 3.4 < variance[16] / variance[64] < 4.6

# %% [markdown]
# A quarter of the rows gives four times the variance. Some noise is harmless, and may even help a model to generalise. But
# a last batch of two gets a full-sized step, and a batch of one makes `BatchNorm1d` raise. So pass `drop_last=True` for
# training, where shuffling drops other rows each time. Never do so for validation. For speed, batch sizes need only be
# multiples of 8, as in [lesson 05](05_mixed_precision.ipynb).
#
# ## Workers load while you train
#
# With `num_workers=0`, your process loads a batch, trains on it, and loads the next. **Workers** are other processes that
# take turns to prepare whole batches ahead of you. Here a batch takes 0.2 seconds to load, and 0.1 to train on.


# %%
class Slow(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        began, info = time.time(), get_worker_info()
        time.sleep(0.2)  # stands for reading and decoding
        return f"worker {info.id}" if info else "loading", began, time.time()


def activity(workers):
    loader = DataLoader(Slow(), None, num_workers=workers, persistent_workers=workers > 0)
    lanes = {"training": []}
    with from_notebook():
        if workers:
            list(loader)  # the first epoch also pays for starting them
        for who, began, ended in loader:
            lanes.setdefault(who, []).append((began, ended))
            start = time.time()
            time.sleep(0.1)  # stands for forward, backward and step
            lanes["training"].append((start, time.time()))
    return lanes


runs = {"no workers": activity(0), "two workers": activity(2)}
views.loading.activity(runs, "Workers fill the gaps in which the model waits", tick=0.1)

# %% [markdown]
# Without workers, the model waits for every batch. With two, it waits only for the first.
#
# **Predict:** our digits are already a tensor in memory. Do workers speed them up too?

# %%
seconds = {}
for workers in (0, 2):
    start = time.perf_counter()
    read(DataLoader(pixels, batch_size=64, num_workers=workers))
    seconds[workers] = time.perf_counter() - start
print("With two workers, an epoch is", "slower." if seconds[2] > seconds[0] else "faster.")

# %% [markdown]
# Expect no gain: `seconds` holds your machine's figures. Reading a tensor leaves no gap to fill, and it takes time to start
# processes and to send batches between them. So time the loader alone, start with two to four workers, and add more while it helps. Each
# costs host memory, and keeps `prefetch_factor` batches ready.
#
# Workers start anew in every epoch, unless you pass `persistent_workers=True`. Then they keep their own copy of the dataset,
# and never see a change that you make to yours.

# %%
data = [1, 1]
loader = DataLoader(data, batch_size=2, num_workers=1, persistent_workers=True)
with from_notebook():
    (before,) = loader
    data[:] = [2, 2]
    (after,) = loader
print(f"the dataset is now {data}, and the worker still gives {after.tolist()}")
assert torch.equal(before, after)

# %% [markdown]
# The last step is the copy to the GPU. `pin_memory=True` puts batches in host memory that the GPU can read directly, and
# `non_blocking=True` then lets Python carry on during the copy. Pinning works without workers too, though it is then your
# own thread that does it. With no GPU, nothing can be pinned.

# %%
loader = DataLoader(TensorDataset(pixels, labels), 64, pin_memory=device.type == "cuda")
x, y = next(iter(loader))
print("pinned:", x.is_pinned())
x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)

# %% [markdown]
# ### Why your notebook's dataset fails on a Mac
#
# Each worker needs a **copy** of the dataset. On Linux, up to Python 3.13, a worker is *forked*: it starts as a copy of your whole
# process. On macOS and Windows it is *spawned*: a new Python starts, and is sent the dataset by `pickle`. Python 3.14 on
# Linux uses a *fork server*, which needs pickle too. Here is what a new Python makes of our class.

# %%
sent = pickle.dumps(Noisy)
receive = "import pickle, sys; pickle.load(sys.stdin.buffer)"
worker = subprocess.run([sys.executable, "-c", receive], input=sent, capture_output=True)
print("sent:", sent)
print(worker.stderr.decode().splitlines()[-1].partition(" on <")[0])
assert b"AttributeError" in worker.stderr

# %% [markdown]
# Pickle sends only a class's *name*, and the worker must import it. A notebook cannot be imported, so the worker dies, and
# you see `DataLoader worker exited unexpectedly`. The same goes for a `worker_init_fn` or a `collate_fn`, and a lambda
# cannot be sent at all. In your own work:
#
# - put those definitions in a `.py` file, and import them into the notebook;
# - in a script, start training under `if __name__ == "__main__":`, because each worker imports the script;
# - to try it on Linux, pass `multiprocessing_context="spawn"`.
#
# Our `from_notebook()` block sends the definitions whole, with cloudpickle, so that this lesson runs anywhere. The workers
# are real, and it stops them when it ends.
#
# ## Every generator in a run
#
# A random generator is a state that each draw moves on. A run has several.
#
# | generator | used by | seed it with | save it with |
# |---|---|---|---|
# | torch, CPU | new layers, shuffling, most transforms | `torch.manual_seed` | `torch.get_rng_state` |
# | torch, each GPU | dropout on that GPU | the same call | `torch.cuda.get_rng_state_all` |
# | NumPy's global one | `np.random.rand` | `np.random.seed` | `np.random.get_state` |
# | Python's | `random.random` | `random.seed` | `random.getstate` |
# | any that you make | whoever holds it | its own seed | `get_state`, for a `torch.Generator` |
#
# Each getter has a matching setter. **Predict:** two runs use the same seed, and differ only in the model's width. Do they
# see the same batches?


# %%
def first_batch(width):
    torch.manual_seed(0)
    nn.Linear(64, width)
    return next(iter(DataLoader(range(100), batch_size=6, shuffle=True))).tolist()


print(first_batch(32), first_batch(33), sep="\n")
assert first_batch(32) == first_batch(32) != first_batch(33)

# %% [markdown]
# No. The wider layer drew more numbers, and the shuffle came next in the same stream. Your comparison of two models is now
# also a comparison of two orders. The cure is a private stream: a `torch.Generator` with its own `manual_seed`. Most random
# functions take one as `generator=`, and so does `DataLoader`.
#
# ## Seeds in workers
#
# At the start of each epoch the loader draws a **base seed**, from its generator or else from torch's global one. Each
# worker adds its id. `get_worker_info()` shows the result, and is `None` outside a worker.


# %%
class WhoAmI(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        info = get_worker_info()  # it also has num_workers, and this worker's copy of the dataset
        return torch.tensor([info.id, info.seed])


torch.manual_seed(0)
first, second = read(DataLoader(WhoAmI(), num_workers=2), epochs=2)
print("[id, seed] in epoch 1:", first.tolist(), "\n[id, seed] in epoch 2:", second.tolist())
assert first[1, 1] == first[0, 1] + 1 and first[0, 1] != second[0, 1]

# %% [markdown]
# With that seed, the worker seeds the three **global** generators: torch's, NumPy's and Python's. You may have read that
# workers duplicate NumPy's global state. That was mended in 2021.
#
# But the loader knows nothing of a generator that your dataset **holds**, or that sits in a module's variable. That is our
# opening fault. Both workers got a copy of `self.rng` in the same state. The original was never drawn from, so the next epoch's copies were
# the same again. The simplest cure is to use a global generator.


# %%
class GlobalNoise(Noisy):
    def noise(self):
        return torch.from_numpy(np.random.rand(8, 8))


def pictures(dataset, workers=2, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    return read(DataLoader(dataset, num_workers=workers, **options), epochs=2)


epochs = pictures(GlobalNoise())
assert different(epochs) == 16 and torch.equal(epochs[1], pictures(GlobalNoise())[1])
views.loading.repeats(epochs, "A global generator")

# %% [markdown]
# All different, and a second run gives the same 16. If you cannot edit the dataset, pass a `worker_init_fn`. It runs in each
# new worker, before the first sample. **Predict:** does this one, which is often recommended, cure the fault?


# %%
def seed_by_id(worker_id):
    get_worker_info().dataset.rng = np.random.default_rng(worker_id)


epochs = pictures(Noisy(), worker_init_fn=seed_by_id)
assert different(epochs) == 8
views.loading.repeats(epochs, "Seeded by the worker's id")

# %% [markdown]
# Half of it. The workers now differ, but their ids are the same in every epoch. You will finish the cure on the sheet.
#
# **Try it.** What does each extra worker cost the held generator? Which half of the fault do persistent workers hide?

# %%
sources = {
    "held generator": (Noisy, None),
    "held, seeded by id": (Noisy, seed_by_id),
    "global generator": (GlobalNoise, None),
}


def what_if(noise="held generator", workers=0, persistent=False):
    dataset, init = sources[noise]
    stay = persistent and workers > 0
    epochs = pictures(dataset(), workers, worker_init_fn=init, persistent_workers=stay)
    return views.loading.repeats(epochs, f"{noise}, num_workers={workers}")


views.explore(what_if, noise=sources, workers=[0, 1, 2, 4], persistent=[False, True])

# %% [markdown]
# ### The same samples on another machine
#
# Even the global generator gives other samples when the number of workers changes, since each worker has its own stream.
# To be free of that, give every *sample* a generator, seeded by what identifies it. Take care how you combine the numbers.

# %%
assert not torch.equal(pictures(GlobalNoise(), workers=1)[0], pictures(GlobalNoise(), workers=2)[0])

keys = list(itertools.product(range(10), range(100)))  # 10 epochs of 100 samples
added = {np.random.default_rng(epoch + index).random() for epoch, index in keys}
listed = {np.random.default_rng([epoch, index]).random() for epoch, index in keys}
print(f"different streams: {len(added)} from a sum, {len(listed)} from a list")
assert (len(added), len(listed)) == (109, 1000)

# %% [markdown]
# Sums collide, and NumPy mixes a list properly. Avoid `hash()` of a string, which changes with every Python process.
#
# ### A stream has no indices
#
# An `IterableDataset` only has `__iter__`, which suits data that is too large to index. **Predict:** what do two workers
# make of this one?


# %%
class Count(IterableDataset):
    def __iter__(self):
        yield from range(4)


(stream,) = read(DataLoader(Count(), num_workers=2))
print(stream.tolist())
assert stream.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]

# %% [markdown]
# Everything twice. The loader has no indices to deal out, so each worker runs the whole stream. The dataset must do its own
# **sharding**: inside `__iter__`, ask `get_worker_info()` which worker this is, and read only that worker's share.
#
# ## Stop, and resume exactly
#
# Long runs get killed. A checkpoint is complete if the resumed run is the *same run*, and that is easy to test. We train for
# two epochs, save, rebuild everything as a new process would, load, and train for two more.


# %%
def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.95**update)
    shuffle = torch.Generator().manual_seed(1)
    return model, optimizer, scheduler, shuffle


def train(model, optimizer, scheduler, shuffle, epochs):
    data, losses = TensorDataset(pixels[:512], labels[:512]), []
    for _ in range(epochs):
        for x, y in DataLoader(data, 64, shuffle=True, generator=shuffle):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
    return torch.tensor(losses)


def resumed(forget=None):
    model, optimizer, scheduler, shuffle = run = build()
    train(*run, epochs=2)
    dropout = torch.cuda if device.type == "cuda" else torch
    saved = {
        "weights": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "shuffle": shuffle.get_state(),
        "dropout": dropout.get_rng_state(),
    }
    model, optimizer, scheduler, shuffle = run = build()
    restore = {
        "weights": model.load_state_dict,
        "optimizer": optimizer.load_state_dict,
        "scheduler": scheduler.load_state_dict,
        "shuffle": shuffle.set_state,
        "dropout": dropout.set_rng_state,
    }
    for name, load in restore.items():
        if name != forget:
            load(saved[name])
    return train(*run, epochs=2)


plain = train(*build(), epochs=4)[16:]
gaps = {"nothing forgotten": (resumed() - plain).abs().max().item()}
for name in ("dropout", "shuffle", "optimizer", "scheduler"):
    gaps[f"{name}'s state forgotten"] = (resumed(forget=name) - plain).abs().max().item()
assert [name for name in gaps if gaps[name] < 1e-3] == ["nothing forgotten"]
views.bars(
    gaps,
    title="Forget any one thing, and it is another run",
    xlabel="largest gap from the uninterrupted run's loss",
    number_format="{:.2f}",
)

# %% [markdown]
# Every one of those runs trains on without complaint. A `GradScaler` has a `state_dict` too, and if your dataset draws from
# NumPy or `random`, their states belong in the checkpoint as well.
#
# That stop was between epochs. **Predict:** if you stop after one batch and restore the shuffle's state from that moment,
# do you get the rest of the epoch?

# %%
shuffle = torch.Generator().manual_seed(0)
loader = DataLoader(range(12), batch_size=4, shuffle=True, generator=shuffle)
states = {"the start of the epoch": shuffle.get_state()}
batches = iter(loader)
epoch = [next(batches).tolist()]
states["after one batch"] = shuffle.get_state()
epoch += [batch.tolist() for batch in batches]

print(f"{'the epoch was':34}{epoch}")
for name, state in states.items():
    shuffle.set_state(state)
    again = [batch.tolist() for batch in loader]
    print(f"{'state from ' + name:34}{again}")
    assert (again == epoch) == (name == "the start of the epoch")

# %% [markdown]
# No. The whole order was drawn when the epoch began, so the later state leads to some other order. Save the state from the
# **start** of the epoch, and a count of the batches done. To resume, draw the same order and skip that many. Skipping still
# runs the dataset, and moves any generator that it uses. With one generator for each sample, as above, that problem goes
# away, and workers cause no trouble either.
#
# Two more points about the file:
#
# - A kill during `torch.save` leaves half a file where your only checkpoint was. Write to another name, then call
#   `os.replace(other, path)`, which is all or nothing.
# - `torch.load` accepts only tensors and plain Python values, so it refuses NumPy's state. `weights_only=False` lifts that
#   limit, and lets the file run any code. Use it only on files that you wrote.
#
# ## Seeds are not the whole story
#
# Floating-point addition depends on its order, and some GPU kernels add in whatever order their threads finish.

# %%
big, one = torch.tensor(1e8), torch.tensor(1.0)
print((big + one - big).item(), "against", (big - big + one).item())
assert big + one - big != big - big + one

# %% [markdown]
# Training magnifies such differences. For a run that repeats to the last bit, put these lines at the top of your script.

# %%
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # must come before the first use of CUDA
torch.backends.cudnn.benchmark = False  # choose convolution algorithms by rule, and not by a race
torch.use_deterministic_algorithms(True)  # use repeatable kernels, and raise where there is none
torch.manual_seed(0)  # every GPU too
np.random.seed(0)
random.seed(0)

torch.use_deterministic_algorithms(False)  # off again, so that you can rerun the cells above

# %% [markdown]
# The better-known `torch.backends.cudnn.deterministic = True` covers only convolutions, and misses others, such as
# attention's backward pass. Deterministic kernels can be slower, so measure. And the promise holds only for the same PyTorch
# on the same hardware. A finding that you trust should survive another seed anyway, which is a subject of
# [lesson 12](12_tuning.ipynb).
#
# ## Checklist
#
# - Have you looked at two epochs of real samples, with the workers on?
# - Does the dataset hold a generator? Who reseeds it, and from what?
# - Does the shuffle have a generator of its own?
# - Does an iterable dataset shard itself?
# - Can a spawned worker import your dataset?
# - Does the checkpoint hold the model, optimizer, scheduler, scaler, every generator and the place in the epoch?
# - Have you killed a short run, resumed it, and compared?
#
# **Now practise:** [sheet 09](../exercises/09_data_and_seeds/ex09_data_and_seeds.ipynb).
#
# **Next:** [10. Data parallelism](10_data_parallel.ipynb) shares the batches among several GPUs.
