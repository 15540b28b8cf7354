# %% [markdown]
# # 11. Sharding and pipelines: when the model does not fit
#
# One row at a time, and still out of memory: the weights and their optimizer state are too big for one card. In this
# lesson you will
#
# - shard that state over two real processes, with ZeRO and with `fully_shard`, and measure each rank's bytes;
# - clip and save a model that no rank holds whole;
# - cut a model into a pipeline, and see what its schedule costs in waiting and in memory.
#
# **Time:** about 40 minutes, and 90 for the sheet. It follows [lesson 10](10_data_parallel.ipynb). No GPU is needed.

# %%
import tempfile
from itertools import accumulate

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import trainfit
from trainfit import format_bytes, measure, ranks, views, workloads

pixels, labels = workloads.digits()


def deep_mlp(width=256, depth=12):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    for block in blocks:
        nn.init.orthogonal_(block[0].weight)
    return nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, 10)).to(trainfit.device())


def my_loss(model, rows=32):
    """This rank's loss on its share of a batch."""
    share = torch.arange(rows).chunk(dist.get_world_size())[dist.get_rank()]
    x, y = pixels[share].to(trainfit.device()), labels[share].to(trainfit.device())
    return F.cross_entropy(model(x), y)


weights = sum(p.nbytes for p in deep_mlp().parameters())
print("the weights take", format_bytes(weights))

# %% [markdown]
# ## A second card does not help
#
# Each of our two pretend cards has 10 MiB, over three times the weights. Read MiB as GiB, and this is a model of
# under a billion parameters on a pair of ordinary GPUs. We train it with DDP and AdamW.

# %%
CARD = 10 * 2**20
assert 3 < CARD / weights < 4


def train(set_up):
    model, optimizer = set_up(deep_mlp())
    for _ in range(2):
        my_loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return my_loss(model).item()


def replicated(model):
    return DDP(model), torch.optim.AdamW(model.parameters(), lr=1e-4)


try:
    ranks.run(train, replicated, meter=lambda: measure(CARD))
except ranks.RankFailed as failure:
    assert "OutOfMemoryError" in str(failure)
    print(failure)
else:
    raise AssertionError("that should not have fitted")

# %% [markdown]
# Count in multiples of the weights. Each rank holds the weights (1), their gradients (1) and AdamW's two moments (2).
# That is 4, or **16 bytes for each parameter**, before DDP's buckets or a single activation. A hundred cards would
# each hold the same, and that is the waste: all those copies are equal.
#
# ## ZeRO: keep each thing once
#
# To **shard** is to give each rank one part. The ZeRO paper named three stages, each of which shards one thing more.
#
# | stage | shards | bytes per parameter, on each of N ranks | in PyTorch |
# |---|---|---|---|
# | none | nothing | 16 | DDP |
# | 1 | optimizer state | 8 + 8/N | DDP with `ZeroRedundancyOptimizer` |
# | 2 | and gradients | 4 + 12/N | `fully_shard(..., reshard_after_forward=False)` is the nearest |
# | 3 | and parameters | 16/N | `fully_shard` |
#
# Stage 1 rests on one fact: AdamW updates each weight from that weight's own gradient and moments. So each parameter
# can have an **owner**, who alone keeps its moments, takes its step, and broadcasts the new value.
#
# Stage 3 is **fully sharded data parallelism**, or FSDP. No rank keeps a whole layer. Just before a layer runs, an
# `all_gather` assembles it, and straight afterwards it is dropped. In backward it is assembled again, and a
# `reduce_scatter` averages its gradient and leaves each rank only its own part. It is still data parallelism: every
# rank runs every layer, on its own rows.
#
# **Predict:** which of the two gets us into 10 MiB?


# %%
def zero_1(model):
    return DDP(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4)


def all_ranks():
    """A mesh says which devices share the shards. Ours is one row of all of them."""
    return init_device_mesh(trainfit.device().type, (dist.get_world_size(),))


def sharded(model, units=lambda model: [*model[1:-1], model]):
    mesh = all_ranks()
    for unit in units(model):
        fully_shard(unit, mesh=mesh)
    # Only now, because fully_shard replaces the parameters.
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


set_ups = {"DDP": replicated, "ZeRO stage 1": zero_1, "fully_shard": sharded}
runs = {name: ranks.run(train, set_up, meter=measure)[0] for name, set_up in set_ups.items()}
assert all(abs(run.result - runs["DDP"].result) < 1e-3 for run in runs.values())
assert runs["fully_shard"].peak < CARD < runs["ZeRO stage 1"].peak < runs["DDP"].peak
views.roles(
    {name: run.usage for name, run in runs.items()},
    "What one of two ranks holds: each stage of sharding takes more away",
    budget=CARD,
)

# %% [markdown]
# Only `fully_shard`, and all three reach the same loss. The temporaries are the optimizer's scratch space and, in the
# first two bars, DDP's buckets.
#
# ## The unit is what you gather
#
# Each call to `fully_shard` makes one **unit**, from those of the module's parameters that are not in a unit yet. So
# work from the inside out. The last call, on the root, sweeps up what is left. Without it, nothing would average those
# parameters' gradients.
#
# **Predict:** one call on the root shards every parameter too. Is that as good?

# %%
one_unit = ranks.run(train, lambda model: sharded(model, lambda root: [root]), meter=measure)[0]
assert one_unit.peak > CARD > runs["fully_shard"].peak
views.timelines(
    {"the root alone": one_unit.usage, "a unit for each block": runs["fully_shard"].usage},
    budget=CARD,
    title="One large unit brings the whole model back, in every pass",
)

# %% [markdown]
# No. A unit is gathered whole, so on the left the entire model appears at once, then all its gradients, with buffers
# for sending them on top. On the right the same happens a block at a time, in small teeth. A rank's peak is its
# shards, plus a few whole units, plus its activations. Sharding does nothing for that last term.
#
# Both timelines begin with the whole model, before it is sharded. If even that does not fit, build it under
# `with torch.device("meta"):`, shard it, call `model.to_empty(device=...)`, and then initialise or load it.
#
# ## The price is traffic
#
# Every collective was recorded, so we can add up the bytes of one update. An `all_reduce` is a `reduce_scatter`
# followed by an `all_gather`, and so counts twice.


# %%
def one_update(set_up):
    model, optimizer = set_up(deep_mlp(width=64))
    before = len(ranks.collectives())
    my_loss(model).backward()
    optimizer.step()
    calls = ranks.collectives()[before:]
    moved = sum(call.bytes * (2 if call.name == "all_reduce" else 1) for call in calls)
    return moved / sum(4 * p.numel() for p in model.parameters()), len(calls)


for name in ("DDP", "fully_shard"):
    moved, calls = ranks.run(one_update, set_ups[name])[0].result
    assert abs(moved - (2 if name == "DDP" else 3)) < 0.15
    print(f"{name}: moves {moved:.1f} times the weights; collectives: {calls}")

# %% [markdown]
# About half as much again, in many more calls, and the forward pass has to wait for some of them. So if DDP fits, use
# DDP. Accumulation costs more here too. `model.set_requires_gradient_sync(False)` is FSDP's `no_sync`, but a gradient
# that has not been scattered stays whole on every rank, which gives back part of the saving.
#
# ## At real sizes
#
# The table's formulas match what our ranks held in all three runs, so we can use them on a model that we cannot run. They leave out
# activations and temporaries.


# %%
def what_if(billions=7, cards=2, card_GiB=24):
    each = {"DDP": 16, "stage 1": 8 + 8 / cards, "stage 2": 4 + 12 / cards, "stage 3": 16 / cards}
    gib = {name: size * billions * 1e9 / 2**30 for name, size in each.items()}
    first = next((name for name in gib if gib[name] <= card_GiB), None)
    verdict = f"{first} is the first to fit" if first else "nothing fits"
    return views.bars(
        gib,
        title=f"{billions} billion parameters on {cards} cards: {verdict}",
        xlabel="GiB of weights, gradients and AdamW's moments on each card",
        number_format="{:,.1f}",
        level=(f"{card_GiB} GiB card", card_GiB),
    )


state = ("parameters", "gradients", "optimizer state")
for name, per_parameter in {"DDP": 16, "ZeRO stage 1": 8 + 8 / 2, "fully_shard": 16 / 2}.items():
    held = sum(runs[name].usage.at_peak.by_role[role] for role in state)
    assert abs(held / (weights / 4) / per_parameter - 1) < 0.05  # the formulas match our runs
what_if(cards=8)

# %% [markdown]
# **Try it.** What is the fewest 24 GiB cards that could hold this model? Why can no number of them save stage 1?

# %%
views.explore(
    what_if, billions=[1, 3, 7, 13, 70], cards=[2, 3, 4, 5, 6, 8, 16, 64], card_GiB=[16, 24, 40, 80]
)

# %% [markdown]
# ## Living with shards
#
# After `fully_shard`, each parameter and gradient is a **DTensor**: it has the whole tensor's shape, and this rank's
# rows inside. `to_local()` gives those rows. `full_tensor()` gathers the rest, and is a collective, so never put it
# under `if rank == 0:`.
#
# **Predict:** can a rank clip its gradients by looking at its own shards?


# %%
def look_inside():
    model, _ = sharded(deep_mlp(width=64, depth=1))
    my_loss(model).backward()
    gradients = [p.grad for p in model.parameters()]
    local = nn.utils.get_total_norm([g.to_local() for g in gradients]).item()
    whole = nn.utils.get_total_norm(gradients).full_tensor().item()
    shape, mine = tuple(gradients[0].shape), tuple(gradients[0].to_local().shape)
    print(f"I hold {mine} of {shape}. The gradient's norm is {whole:.3f}, my shards' {local:.3f}")
    return local, whole


(first, whole), (second, _) = (rank.result for rank in ranks.run(look_inside))
assert abs(first**2 + second**2 - whole**2) < 1e-3 * whole**2

# %% [markdown]
# It cannot. Each local norm is too small, so clipping by it clips too little. Where the ranks' norms differ, it changes
# the gradient's direction as well. Functions that are given the DTensors themselves do the communication for you.
#
# ### Saving them
#
# Use `torch.distributed.checkpoint`, or **DCP**. Every rank calls `dcp.save` and writes its own shards, and any number of
# ranks can load them.


# %%
def save(folder):
    model, _ = sharded(deep_mlp(width=64, depth=1))
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


def load(folder):
    model, optimizer = sharded(deep_mlp(width=64, depth=1))
    nn.init.zeros_(model[0].weight)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    return model[0].weight.full_tensor().detach(), optimizer.state_dict()["state"]


with tempfile.TemporaryDirectory() as folder:
    ranks.run(save, folder)
    loaded, moments = ranks.run(load, folder, size=3)[0].result
assert torch.equal(loaded, deep_mlp(width=64, depth=1)[0].weight.cpu()) and moments == {}
print("saved by two ranks, loaded by three. A new optimizer's state:", moments)

# %% [markdown]
# `dcp.load` works *in place*: it fills the tensors that you hand it, and ignores the rest of the checkpoint. A new
# optimizer has no moments yet, so its `state_dict()` loads nothing, in silence. Two functions in
# `torch.distributed.checkpoint.state_dict` are made for this:
#
# - `get_state_dict(model, optimizer)` returns the model's state and the optimizer's, creating the moments if need be;
# - `set_state_dict(model, optimizer, model_state_dict=..., optim_state_dict=...)` puts loaded ones back.
#
# The moments are created by a step on zero gradients, which AdamW counts. So on a new optimizer, call
# `get_state_dict` only when you are about to load.
#
# ### The older FSDP
#
# Older code uses the wrapper class now called FSDP1. Its `FULL_SHARD` is stage 3, and `SHARD_GRAD_OP` stage 2. It
# shards one flat vector per unit, and you must clip with its own `clip_grad_norm_` method. Prefer `fully_shard`.


# %%
def fsdp_1():
    model = deep_mlp(width=64, depth=1)
    whole = sum(p.numel() for p in model.parameters())
    wrapped = FullyShardedDataParallel(
        model, sharding_strategy=ShardingStrategy.FULL_SHARD, device_id=trainfit.device()
    )
    return sum(p.numel() for p in wrapped.parameters()), whole


mine, whole = ranks.run(fsdp_1)[0].result
assert mine == whole / 2
print(f"FULL_SHARD leaves rank 0 with {mine:,} of {whole:,} elements")

# %% [markdown]
# ## Pipelines: move the activations, not the weights
#
# The other way to split a model is by depth. Each rank keeps a run of consecutive layers, a **stage**, and passes its
# output on. Only the activations at the cuts travel, so it suits slow links between machines. Cut so that the stages
# are even, because the fullest one runs out of memory and the slowest one sets the pace.
#
# These stages are unrelated to ZeRO's. The trouble with them is that each has nothing to do until the one before has
# finished. That waiting is the **bubble**. The cure is micro-batches, and a **schedule** says in what order their
# passes run:
#
# - **GPipe** runs every forward, then every backward.
# - **1F1B** fills the pipeline, then alternates one forward with one backward.
#
# Here are both, from `torch.distributed.pipelining`, with hooks that note the order of the passes.


# %%
def pipeline(kind, micro_batches):
    rank, device = dist.get_rank(), trainfit.device()
    model = deep_mlp(width=32, depth=14)
    module = model[:8] if rank == 0 else model[8:]
    stage = PipelineStage(module, rank, num_stages=2, device=device)
    schedule = kind(stage, micro_batches, loss_fn=F.cross_entropy)

    def step():  # the schedule splits the batch, sends, receives and calls backward
        if stage.is_first:
            schedule.step(pixels[:1536].to(device))
        else:
            schedule.step(target=labels[:1536].to(device))

    step()  # the first also works out the shapes that will be sent
    module.zero_grad()
    order = []
    module.register_forward_hook(lambda *_: order.append("F"))
    next(module.parameters()).register_hook(lambda _: order.append("B"))
    with measure() as meter:
        step()
    return {"order": order, "usage": meter.usage, "gradient": next(module.parameters()).grad}


plans = {
    "No micro-batches": (ScheduleGPipe, 1),
    "GPipe": (ScheduleGPipe, 6),
    "1F1B": (Schedule1F1B, 6),
}
stages = {name: [r.result for r in ranks.run(pipeline, *plan)] for name, plan in plans.items()}
orders = {name: [stage["order"] for stage in both] for name, both in stages.items()}
for name, (_, count) in plans.items():
    assert abs(views.distributed.idle_share(orders[name]) - 1 / (count + 1)) < 1e-9
views.distributed.schedules(orders, "Micro-batches shrink the bubble")

# %% [markdown]
# The order is the one that really ran. The widths are idealised, with a backward pass twice as long as a forward. With
# $S$ equal stages and $M$ micro-batches, both schedules are idle for
#
# $$\frac{S - 1}{M + S - 1}$$
#
# of the time, so you want several times more micro-batches than stages.
#
# **Predict:** if they take equally long, why would anyone prefer 1F1B? Count the forwards on stage 0 that are still
# waiting for their backward.

# %%
model = deep_mlp(width=32, depth=14).cpu()
F.cross_entropy(model(pixels[:1536]), labels[:1536]).backward()
wanted = model[0].weight.grad
for both in stages.values():
    assert (both[0]["gradient"] - wanted).norm() < 1e-3 * wanted.norm()

for name, most in {"GPipe": 6, "1F1B": 2}.items():
    assert max(accumulate(1 if kind == "F" else -1 for kind in orders[name][0])) == most

first_stage = {name: stages[name][0]["usage"] for name in ("GPipe", "1F1B")}
assert first_stage["1F1B"].peak < 0.65 * first_stage["GPipe"].peak
views.timelines(first_stage, title="On stage 0, 1F1B holds two micro-batches where GPipe holds six")

# %% [markdown]
# GPipe holds the activations of all six micro-batches: it is the staircase of [lesson 04](04_accumulation.ipynb).
# 1F1B holds at most as many as there are stages. Both gave the single process's gradient, because the schedule
# divides by the number of micro-batches for you. That is right for a *mean* loss over equal pieces. A middle stage,
# if you have one, calls `schedule.step()` with nothing. Only the last
# stage calls `loss_fn`, but give it to them all: a schedule without one runs no backward.
#
# ## Splitting one layer
#
# If a single layer is too big or too slow, **tensor parallelism** cuts its matrix. Give each rank some of the first
# layer's outputs and the matching inputs of the second, and one `all_reduce` adds up the result.


# %%
def split_layers():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)).to(trainfit.device())
    x = pixels[:8].to(trainfit.device())  # the same rows on every rank
    wanted = block(x)
    parallelize_module(block, all_ranks(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert torch.allclose(block(x), wanted, atol=1e-5)
    print("same output, holding", [tuple(block[n].weight.to_local().shape) for n in (0, 2)])


assert ranks.run(split_layers)[0].counts["all_reduce"] == 1

# %% [markdown]
# That is a collective in every block of every pass, so keep it within one machine. The largest runs combine all three
# kinds of splitting. Take the first row here that describes your trouble:
#
# | what does not fit | use |
# |---|---|
# | activations | [accumulation](04_accumulation.ipynb) and [checkpointing](06_checkpointing.ipynb), with DDP for speed |
# | optimizer state | ZeRO stage 1 |
# | weights and gradients too | `fully_shard` |
# | the same, and the network is too slow for it | a pipeline |
# | one layer | tensor parallelism |
#
# ## On real GPUs
#
# Launch with `torchrun`, as in lesson 10. Then read *every* rank's peak, for the job dies with the fullest.


# %%
def report():
    train(sharded)
    if trainfit.device().type == "cuda":
        print("max_memory_allocated", format_bytes(torch.cuda.max_memory_allocated()))


for rank in ranks.run(report, meter=lambda: measure(CARD)):
    print(f"rank {rank.rank}: {rank.peak / CARD:.0%} of its 10 MiB card")

# %% [markdown]
# ## Checklist
#
# - Is the peak mostly weights, gradients and optimizer state? If not, sharding is the wrong tool.
# - Is each block a unit, and the root last?
# - Is the optimizer built after sharding?
# - Is the gradient's norm taken over all the ranks?
# - Does every rank take part in saving, and have you tested that the optimizer's state comes back?
# - In a pipeline: are the stages even, with many more micro-batches than stages, and few in flight?
# - Have you compared one update with a single process's?
#
# **Now practise:** [sheet 11](../exercises/11_sharding/ex11_sharding.ipynb).
#
# **Next:** [12. Tuning](12_tuning.ipynb) spends your GPUs on choosing hyperparameters.
