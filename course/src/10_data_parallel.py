# %% [markdown]
# # 10. Data parallelism: many GPUs, one gradient
#
# You have a second GPU, and want an epoch in half the time with the same result. In this lesson you will
#
# - train on two real processes with `DistributedDataParallel`, and prove that it equals one;
# - find the mistakes that raise nothing: in the sampler, in the averaging and in accumulation;
# - read a hang, and leave with a `torchrun` script for one machine or many.
#
# **Time:** about 35 minutes, and 90 for the sheet. No GPU is needed.

# %%
import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DistributedSampler

import trainfit
from trainfit import measure, ranks, views, workloads

pixels, labels = workloads.digits()


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
    return nn.Sequential(*layers).to(trainfit.device())


def loss_on(model, rows):
    device = trainfit.device()
    return F.cross_entropy(model(pixels[rows].to(device)), labels[rows].to(device))


# %% [markdown]
# ## Two processes, two models
#
# Distributed PyTorch runs **one process for each GPU**, all on the same code. Each is called a **rank** and has a
# number. Their count is the **world size**.
#
# `ranks.run(function)` starts two such processes from a notebook, calls the function in both, and returns what each
# did. With two GPUs they talk through NCCL. With fewer, they run on the CPU and talk through gloo, with the same
# PyTorch calls. The first launch takes some seconds.
#
# Here is the obvious plan. Both ranks start from the same weights, and each trains on half of every batch.


# %%
def my_share(rows):
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def train(wrap):
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    history = []
    for rows in torch.arange(1536).split(64):
        optimizer.zero_grad()
        loss_on(model, my_share(rows)).backward()
        optimizer.step()
        history.append(parameters_to_vector(model.parameters()).detach())
    return torch.stack(history)


def unwrapped(model):
    return model


[alone] = ranks.run(train, unwrapped, size=1)
apart = ranks.run(train, unwrapped)
gap = (apart[0].result[-1] - apart[1].result[-1]).norm()
assert gap > 0.1
print(f"backend {ranks.backend()}; the ranks' weights end {gap:.2f} apart")

# %% [markdown]
# Nothing raised, and we have two different models, each of which saw half the data. Processes share no memory. What
# one learns, the other knows only if it is told.
#
# ## Collectives
#
# Ranks tell each other things through **collectives**: calls that every rank makes together. Three will take you a
# long way. They write into the tensors that you give them, which with NCCL must be on the rank's GPU.


# %%
def three_collectives():
    mine = torch.tensor([10.0 + dist.get_rank()], device=trainfit.device())
    copied, reduced = mine.clone(), mine.clone()
    gathered = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.broadcast(copied, src=0)  # everyone gets rank 0's
    dist.all_reduce(reduced)  # everyone gets the sum
    dist.all_gather(gathered, mine)  # everyone gets everyone's
    print(
        f"had {mine.item()}; broadcast {copied.item()}; all_reduce {reduced.item()};",
        f"all_gather {torch.cat(gathered).tolist()}",
    )


_ = ranks.run(three_collectives)

# %% [markdown]
# Note that `broadcast` is called by the receivers too, and that `all_reduce` adds. It does not average.
#
# `DistributedDataParallel`, or **DDP**, is built from two of these. When you wrap a model, it broadcasts rank 0's
# parameters and buffers. Then, in every backward pass, it averages the gradients over the ranks. Equal weights and
# equal gradients make equal steps, so the weights are never sent again.
#
# **Predict:** will two ranks of 32 rows merely agree with each other, or also with one process of 64?

# %%
together = ranks.run(train, DDP)
assert torch.equal(together[0].result, together[1].result)


def distance(rank):
    return (rank.result - alone.result).norm(dim=1).tolist()


assert distance(together[0])[-1] < 1e-3 * distance(apart[0])[-1]
views.lines(
    {"no communication": distance(apart[0]), "DDP": distance(together[0])},
    title="DDP retraces the single process, to within rounding",
    xlabel="update",
    ylabel="distance from one process's weights",
    logy=True,
)

# %% [markdown]
# With both. Data parallelism is [lesson 04](04_accumulation.ipynb)'s accumulation, with the micro-batches
# side by side and not one after another. So if you keep the batch *per rank* and add ranks, the effective batch grows,
# and you have changed the experiment.
#
# ## What it does for memory
#
# **Predict:** with two ranks, does each need half the memory?


# %%
def adam_updates(wrap, rows):
    model = wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss_on(model, my_share(torch.arange(rows))).backward()
        optimizer.step()


usage = {
    f"{rows:,} rows, {name}": ranks.run(adam_updates, wrap, rows, size=size, meter=measure)[0].usage
    for rows in (1536, 32)
    for name, wrap, size in [("one process", unwrapped, 1), ("each of two ranks", DDP, 2)]
}
big_alone, big_shared, small_alone, small_shared = (each.peak for each in usage.values())
assert 0.5 * big_alone < big_shared < 0.7 * big_alone and small_shared > small_alone
views.roles(usage, "DDP shares out the activations, and nothing else")

# %% [markdown]
# No: only the activations are shared out. Every rank keeps all the weights, gradients and optimizer state. DDP adds **buckets**, a
# second copy of the gradients packed for sending, so with a small batch the peak *rises*. Passing
# `gradient_as_bucket_view=True` lets the two share memory. If the model's state is what does not fit, you need
# [lesson 11](11_sharding.ipynb).
#
# ## Trap 1: who gets which rows
#
# DDP never touches your data. Give every rank the same loader and they all do the same work. `DistributedSampler`,
# passed to a `DataLoader` as `sampler=`, shuffles the row numbers and deals them out. The ranks do not confer: each
# computes the same shuffle from the sampler's `seed`, which must therefore be equal everywhere.
#
# **Predict:** does the second epoch get a new order?


# %%
def deal(rows, size, epochs, set_epoch, **options):
    """What each rank's sampler yields. In a real run, it finds its rank and the size by itself."""
    samplers = [DistributedSampler(range(rows), size, rank, **options) for rank in range(size)]
    dealt = {}
    for epoch in range(epochs):
        if set_epoch:
            for sampler in samplers:
                sampler.set_epoch(epoch)
        dealt[f"epoch {epoch}"] = [list(sampler) for sampler in samplers]
    return dealt


forgot = deal(rows=21, size=2, epochs=3, set_epoch=False)
assert forgot["epoch 0"] == forgot["epoch 2"] != deal(21, 2, 3, set_epoch=True)["epoch 2"]
assert sum(map(len, forgot["epoch 0"])) == 22
views.distributed.shares(forgot, "Without set_epoch, every epoch is the first one again")

# %% [markdown]
# No. The shuffle depends on the seed and the epoch, and the sampler does not count epochs. Call
# `sampler.set_epoch(epoch)` before each one.
#
# Now look at the outlined boxes. Two ranks cannot split 21 rows equally, so the sampler **repeats a row**. In training that
# is harmless and necessary, as you will see when we come to hangs. In validation it counts some rows twice, so your
# metric changes with the number of GPUs.
#
# **Try it.** Turn `set_epoch` on. How many rows can be repeated, at most? What does `drop_last` do in their place?


# %%
def what_if(rows=21, world_size=2, set_epoch=False, shuffle=True, drop_last=False):
    dealt = deal(rows, world_size, 2, set_epoch, shuffle=shuffle, drop_last=drop_last)
    seen = [row for share in dealt["epoch 0"] for row in share]
    repeated, missing = len(seen) - len(set(seen)), rows - len(set(seen))
    return views.distributed.shares(dealt, f"Each epoch repeats {repeated} and misses {missing}")


either = [False, True]
views.explore(
    what_if,
    rows=range(8, 33),
    world_size=[2, 3, 4, 8],
    set_epoch=either,
    shuffle=either,
    drop_last=either,
)

# %% [markdown]
# ## Trap 2: a mean of means, again
#
# Each rank takes the mean over its own rows, and DDP takes the mean over the ranks. You know from lesson 04 when that
# goes wrong.


# %%
def gradient(wrap, sizes):
    model = wrap(mlp())
    loss_on(model, torch.arange(32).split(sizes)[dist.get_rank()]).backward()
    return parameters_to_vector(p.grad for p in model.parameters())


wanted = ranks.run(gradient, unwrapped, [32], size=1)[0].result
errors = {}
for sizes in ([16, 16], [20, 12], [28, 4]):
    got = ranks.run(gradient, DDP, sizes)[0].result
    errors[f"{sizes[0]} and {sizes[1]} rows"] = ((got - wanted).norm() / wanted.norm()).item()
assert errors["16 and 16 rows"] < 1e-4 and errors["28 and 4 rows"] > 0.5
views.bars(
    {name: 100 * error for name, error in errors.items()},
    title="DDP's average is right only when the ranks hold equal counts",
    xlabel="error of the gradient, against one pass over all 32 rows, %",
    number_format="{:.0f}%",
)

# %% [markdown]
# A sampler gives the ranks equal *rows*. It does not give them equal *tokens*, so a language model has this fault in
# every update. The rule is the one you know: each term must weigh one over the total count. But now no rank knows the
# total until it asks, and DDP will still divide by the world size afterwards. That is the sheet's last exercise.
#
# BatchNorm is as awkward as before, for each rank normalises with its own rows. On GPUs,
# `nn.SyncBatchNorm.convert_sync_batchnorm(model)` pools the statistics, at the price of collectives in every such layer.
#
# ## Trap 3: talking too much
#
# With accumulation, only the last micro-batch's gradient needs averaging, yet DDP reduces in every backward. Inside
# `with ddp.no_sync():` it lets gradients pile up locally, and the first pass outside sends the lot.
#
# **Predict:** the reduction happens in backward. Is it enough to put `backward()` inside the block?


# %%
def accumulate(inside):
    ddp = DDP(mlp())
    for count, rows in enumerate(my_share(torch.arange(64)).chunk(4), start=1):
        quiet = ddp.no_sync if count < 4 else contextlib.nullcontext
        with quiet() if "forward" in inside else contextlib.nullcontext():
            loss = loss_on(ddp, rows) / 4
        with quiet() if "backward" in inside else contextlib.nullcontext():
            loss.backward()
    return parameters_to_vector(p.grad for p in ddp.parameters())


choices = ["nothing", "backward", "forward and backward"]
runs = {f"{inside} in no_sync": ranks.run(accumulate, inside)[0] for inside in choices}
reductions = {name: rank.counts["all_reduce"] for name, rank in runs.items()}
assert list(reductions.values()) == [4, 4, 1]
first, *others = (rank.result for rank in runs.values())
assert all((first - other).norm() < 1e-4 * first.norm() for other in others)
views.bars(
    reductions,
    title="no_sync does nothing unless the forward pass is inside it",
    xlabel="all_reduce calls for one update of 4 micro-batches",
)

# %% [markdown]
# It is not. DDP decides during *forward* whether the coming backward will reduce. The gradient is the same all three
# ways, so no loss curve will tell you. You just pay for four times the traffic.
#
# ## Trap 4: the hang
#
# Collectives have no names. They are paired by order: my third with your third. If one rank skips a call, the others
# wait for it. Here rank 0 has one batch more than rank 1.


# %%
def uneven_batches():
    ddp = DDP(mlp())
    for rows in torch.arange(96 if dist.get_rank() == 0 else 64).split(32):
        loss_on(ddp, rows).backward()


try:
    ranks.run(uneven_batches)
except ranks.Hang as hang:
    print(hang)
else:
    raise AssertionError("that should have hung")

# %% [markdown]
# This is why the sampler pads. `ranks.run` compares the ranks' calls, so it can tell you at once. A real job sits
# silent until its timeout, by default ten minutes with NCCL. When that happens, look for anything that one rank does
# and another does not:
#
# | cause | cure |
# |---|---|
# | Unequal numbers of batches | pad or drop rows, or put the loop inside `with ddp.join():` |
# | A collective under `if rank == 0:`, such as a forward pass through `ddp` to validate | use `ddp.module` there |
# | One rank skips a batch, or stops early, on its own loss | `all_reduce` the decision first |
# | A branch leaves some parameters unused on some steps | `DDP(model, find_unused_parameters=True)` |
#
# Setting `TORCH_DISTRIBUTED_DEBUG=DETAIL` makes PyTorch check that the ranks' collectives match.
#
# ## The older way: DataParallel
#
# You will meet `nn.DataParallel(model)` in older code. It is one process. On every forward pass it copies the model to
# each GPU, **scatters** the batch, runs the copies in threads, and **gathers** the outputs on the first GPU.
#
# | | DataParallel | DDP |
# |---|---|---|
# | processes | one, whose threads share Python's lock | one for each GPU |
# | sent in each step | weights, inputs, outputs and gradients | gradients, while backward is still running |
# | memory | the first GPU also holds every output, the loss and the optimizer | even |
# | machines | one | any number |
#
# PyTorch recommends DDP even on one machine. With fewer than two GPUs, DataParallel silently calls your model as it
# is, so its faults first appear on the big machine. The classic one comes with RNNs, whose input is **packed** to leave
# out the padding, and padded again afterwards. We can scatter and gather by hand.
#
# **Predict:** four rows are padded to 10 steps, and each of two replicas gets two rows. What shapes come back?

# %%
sequences, lengths = torch.ones(4, 10, 3), torch.tensor([10, 7, 4, 2])

outputs = []
for rows, their_lengths in zip(sequences.chunk(2), lengths.chunk(2), strict=True):
    packed = pack_padded_sequence(rows, their_lengths, batch_first=True)
    outputs.append(pad_packed_sequence(packed, batch_first=True)[0])
print("the replicas return", *(tuple(output.shape) for output in outputs))
assert [output.shape[1] for output in outputs] == [10, 4]

try:
    torch.cat(outputs)
except RuntimeError as error:
    print("gather:", str(error).partition(". ")[0])

# %% [markdown]
# Each replica pads to the longest row that *it* was given, and gather cannot join a length of 10 to a length of 4. The
# replicas must agree on a length, which is what `pad_packed_sequence`'s `total_length` is for. DDP gathers no outputs, so
# it never has this fault.
#
# Time-major input, of shape (time, rows, features), needs `DataParallel(model, dim=1)`. That cuts *every* tensor along
# dimension 1, so the lengths need the shape (1, rows). You will repair such a model on the sheet. Read the options of
# both packing functions first: the old rule that you must sort the rows by length is now only a default. And mind that
# scatter moves every tensor to a GPU, while packing wants its lengths on the host.
#
# ## On real GPUs: torchrun
#
# Outside a notebook, `torchrun` starts the processes and tells each who it is through environment variables. Your
# script does what `ranks.run` has been doing for you:
#
# ```python
# device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))  # its number on this machine
# torch.cuda.set_device(device)  # first, or every process takes memory on GPU 0
# dist.init_process_group("nccl", device_id=device)
# ddp = DDP(model.to(device))
# ...
# dist.destroy_process_group()
# ```
#
# [`scripts/train_ddp.py`](scripts/train_ddp.py) is a whole one, in plain PyTorch, with accumulation and resuming. It
# runs without a GPU too. In a terminal, from this notebook's folder:
#
# ```
# torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 scripts/train_ddp.py
# ```
#
# For two machines the script does not change. Run the command on both, adding `--nnodes 2` and `--node-rank 0` or `1`,
# with the first machine's address as `--master-addr`. `RANK` then counts over all the processes, and `LOCAL_RANK`
# within each machine. Ranks trust whoever connects, and torchrun listens on every interface, so stay behind a firewall.
#
# This is how the memory of each rank's own card is read:


# %%
def report():
    adam_updates(DDP, 1536)
    if trainfit.device().type == "cuda":
        print("max_memory_allocated", trainfit.format_bytes(torch.cuda.max_memory_allocated()))


for rank in ranks.run(report, meter=measure):
    print(f"rank {rank.rank}: meter {trainfit.format_bytes(rank.peak)}")

# %% [markdown]
# ## Checklist
#
# - Is the effective batch, rows per rank x ranks x accumulation steps, the one in your recipe?
# - Does the sampler have the same seed on every rank, and a `set_epoch` in every epoch?
# - Do the ranks hold equal counts of loss terms, or do you weigh by the total?
# - Are forward *and* backward inside `no_sync()` for all but the last micro-batch?
# - Does validation count every row once?
# - Does every rank make the same collectives, in the same order?
# - Have you compared one update on two ranks with one process's?
#
# **Now practise:** [sheet 10](../exercises/10_data_parallel/ex10_data_parallel.ipynb).
#
# **Next:** [11. Sharding](11_sharding.ipynb), for when the model itself does not fit.
