# %% [markdown]
# # 08. The allocator: out of memory, with memory to spare
#
# The error says that gigabytes are "reserved but unallocated", and `nvidia-smi` disagrees with everybody. In this lesson
# you will
#
# - tell allocated, reserved and `nvidia-smi`'s memory apart;
# - watch fragmentation happen, block by block, and cure it in three ways;
# - read an error's figures, and know when it is not about memory at all.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed.

# %%
import contextlib
import functools
import importlib.util
import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import trainfit
from trainfit import format_bytes, measure, views
from trainfit.memory.allocator import Allocator, OutOfMemory

device = trainfit.device()
MiB, GiB = 2**20, 2**30

# %% [markdown]
# ## The run that should fit
#
# So far we have counted tensors, as if a card were a bucket. It is more like a car park: a bus needs its spaces *next to
# each other*. PyTorch's **caching allocator** does the parking. `Allocator` is a model of it, with the same rules and no
# memory behind them. With its default settings it reproduces traces recorded on real GPUs, address for address.
#
# We feed it a real workload. `meter.trace()` lists every tensor that a small language model makes and frees in one step.
# We multiply each size by 1,024, so that our toy stands for a model that fills a 15 GiB card. The weights, which never
# move, are left out.

# %%
layers = [(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(2)]
model = nn.Sequential(nn.Embedding(512, 64), *layers[0], *layers[1], nn.Linear(64, 512))


@functools.cache
def step_trace(length):
    """Forward and backward on 8 rows. Traced on the CPU, so that every reader gets the same one."""
    tokens = torch.zeros(8 * length, dtype=torch.long)
    with measure(device="cpu") as meter:
        F.cross_entropy(model(tokens), tokens).backward()
        model.zero_grad()
    return [(name, size * 1024) for name, size in meter.trace()]


def train(lengths, capacity="15GiB", **settings):
    """One step for each length. Returns the card, and the error if there was one."""
    card = Allocator(capacity, **settings)
    try:
        for length in lengths:
            card.replay(step_trace(length))
    except OutOfMemory as error:
        return card, error
    return card, None


alone, error = train([160])
assert error is None
print(f"The longest batch fits: its tensors peak at {format_bytes(alone.peak_allocated)}.\n")

growing = list(range(32, 161, 8))  # sorted by length, to save on padding
crashed, crash = train(growing)
assert crash is not None and crashed.reserved - crashed.allocated > crashed.refused
print(crash)
views.allocator.blocks({"at the error": crashed}, "Enough memory is unused, but not in one piece")

# %% [markdown]
# The longest batch fits on its own. Nothing leaks, because each step frees all that it made. Yet the run dies, and the
# hatched gaps add up to more than it asked for. This is **fragmentation**. To see where the gaps come from, we need the
# allocator's rules.
#
# ## Freed is not returned
#
# Getting memory from the driver is slow, and giving it back makes the GPU finish its queued work first. A step makes
# hundreds of tensors. So PyTorch asks for **segments**, cuts them into **blocks**, and keeps each freed block for the
# next tensor.
#
# **Predict:** you make tensors of 4, 6 and 5 MiB, and then free the second. How much memory does PyTorch hold?


# %%
def frames(steps, **settings):
    """The card after each step. A step is (name, MiB), with a negative size to free it."""
    cards = {}
    for count, (name, size) in enumerate(steps, start=1):
        label = f"make {name}, {size} MiB" if size > 0 else f"free {name}"
        card = cards[label] = Allocator(**settings)
        try:
            card.replay((name, size * MiB) for name, size in steps[:count])
        except OutOfMemory:
            break
    return cards


story = frames([("a", 4), ("b", 6), ("c", 5), ("b", -6), ("d", 3), ("e", 12)])
assert (story["free b"].allocated, story["free b"].reserved) == (9 * MiB, 20 * MiB)
assert story["make d, 3 MiB"].live["d"].address == 15 * MiB
views.allocator.blocks(story, "Tensors come and go. Segments stay")

# %% [markdown]
# All 20 MiB, although tensors use only 9. Read down the figure and you have most of the rules:
#
# 1. A request takes the **smallest free block that holds it**, and the rest of the block stays free. `d` chose the gap of
#    5 over the gap of 6.
# 2. If no block is large enough, the allocator gets a new segment.
# 3. A freed block merges with free neighbours **in its own segment**. Segments never merge, and a tensor never moves.
#
# Requests round up to a multiple of 512 bytes, and the size of a new segment depends on the request:
#
# | request | new segment | pool |
# |---|---|---|
# | up to 1 MiB | 2 MiB | small |
# | over 1 and under 10 MiB | 20 MiB | large |
# | 10 MiB or more | the request, rounded up to a multiple of 2 MiB | large |
#
# The two pools never lend to each other. That keeps a stray scalar out of your large segments.

# %%
for size, segment in [(4, 2), (MiB, 2), (MiB + 1, 20), (10 * MiB, 10), (25 * MiB, 26)]:
    card = Allocator()
    card.malloc("x", size)
    assert card.reserved == segment * MiB
    print(f"a first tensor of {size:>10,} bytes reserves {format_bytes(card.reserved)}")

# %% [markdown]
# ## Three numbers
#
# That gives three answers to "how much memory am I using?", each inside the next:
#
# | number | counts | ask |
# |---|---|---|
# | **allocated** | live tensors | `torch.cuda.memory_allocated()` |
# | **reserved** | every segment, used or not | `torch.cuda.memory_reserved()` |
# | **used** | that, CUDA's own context, other libraries and other processes | `nvidia-smi` |
#
# So `nvidia-smi` cannot tell a leak from a cache, or show that a fix worked. It stays high after tensors die. To read its figure from
# Python, use the `nvidia-ml-py` package, which imports as `pynvml`. Older guides use GPUtil, which fails to import on a
# plain Python 3.12.


# %%
def used_according_to_nvidia_smi():
    if importlib.util.find_spec("pynvml"):
        import pynvml

        with contextlib.suppress(pynvml.NVMLError):  # not every card or driver answers
            pynvml.nvmlInit()
            # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used
    free, total = torch.cuda.mem_get_info()  # much the same question, through CUDA
    return total - free


def report(moment):
    allocated, reserved = card.allocated // MiB, card.reserved // MiB
    print(f"{moment:18} simulated: allocated {allocated:2} MiB, reserved {reserved:2} MiB")
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated() // MiB
        reserved = torch.cuda.memory_reserved() // MiB
        used = used_according_to_nvidia_smi() // MiB
        print(f"{'GPU:':>29} allocated {allocated} MiB, reserved {reserved} MiB, used {used} MiB")


card = Allocator()
x = torch.empty(64 * MiB, dtype=torch.uint8, device=device)
card.malloc("x", 64 * MiB)
report("after making x")
del x
card.free("x")
report("after del x")
torch.cuda.empty_cache()  # does nothing without a GPU
card.empty_cache()
report("after empty_cache")

# %% [markdown]
# `del` lowers allocated. `empty_cache()` lowers reserved, by handing back the segments that are **wholly** free. It never
# frees a tensor.
#
# ## How a card fragments
#
# It takes three tensors. A large one is freed, and a small one that lives longer moves into its block. Then a slightly
# larger one comes.
#
# **Predict:** on an 80 MiB card, would `empty_cache()` before the last tensor save this run?

# %%
pinning = [("logits", 40), ("logits", -40), ("state", 4), ("longer logits", 48)]
story = frames(pinning, capacity="80MiB")
pinned = story["make state, 4 MiB"]
pinned.empty_cache()
assert pinned.reserved == 40 * MiB and story["make longer logits, 48 MiB"].refused
views.allocator.blocks(story, "A 4 MiB tensor pins a 40 MiB segment, so 52 MiB do not fit in 80")

# %% [markdown]
# No. The segment is not wholly free, so it cannot go back. Besides, **the allocator empties its cache by itself** and tries
# again before it raises. By the time you see the error, that remedy has already failed. Calling it on every step can
# shift where tensors land, but it adds no memory and sends every step back to the driver. Its proper use is to make room
# for another process.
#
# The pattern needs sizes that **change**. If every step asks for the same sizes, it finds the last step's blocks waiting.
# Let us give our run a card with no end, and watch what it reserves.

# %%
orders = {
    "short to long": growing,
    "shuffled": random.Random(1).sample(growing, len(growing)),
    "long to short": growing[::-1],
}
reserved = {
    name: [train(order[:steps], capacity=None)[0].reserved / GiB for steps in range(1, 18)]
    for name, order in orders.items()
}
assert reserved["short to long"][-1] > 4 * reserved["long to short"][-1]
assert reserved["long to short"][-1] < 1.05 * alone.peak_allocated / GiB
views.lines(
    reserved,
    title="The same batches in three orders: only growth costs new segments",
    xlabel="step",
    ylabel="GiB reserved",
    level=("our 15 GiB card", 15),
)

# %% [markdown]
# A batch that is longer than all before it finds the cached blocks just too small. It gets new segments, and the old ones
# stay. On a real card the curve hits the card's limit, and the allocator empties its cache and retries. That slows the step,
# and works only until a small tensor is sitting in the wrong place. A rising
# `torch.cuda.memory_stats()["num_alloc_retries"]` is your early warning.
#
# ## Three cures
#
# **Run the largest batch first.** Its blocks are large enough for every later batch. And if it does not fit, you find out
# in the first minute. Padding lengths to a few buckets helps in the same way, because the size then grows less often.
#
# **Let segments grow.** With `expandable_segments:True`, each pool has one long range of addresses, and memory is mapped
# into it page by page. Free neighbours can then always merge, and a free page can go back to the driver from anywhere.
#
# **Keep large blocks whole.** With `max_split_size_mb:32`, a block of 32 MiB or more is never cut up for a smaller tensor,
# so nothing can pin it.

# %%
cures = {
    "default": {},
    "expandable_segments": {"expandable_segments": True},
    "max_split_size_mb:32": {"max_split_size_mb": 32},
}
endings = {
    name: frames(pinning, capacity="80MiB", **settings)["make longer logits, 48 MiB"]
    for name, settings in cures.items()
}
assert [name for name, card in endings.items() if card.refused] == ["default"]
views.allocator.blocks(endings, "The same three tensors: either setting makes room")

# %% [markdown]
# Our `Allocator` follows PyTorch's documentation and source for these two settings and for the retry, but no trace from
# a real GPU has tested them. So trust the idea here, and measure the result on your own card.
#
# **Predict:** which of these rescue our opening run? Which will rescue it on a 12 GiB card?

# %%
attempts = {
    "as it was": (growing, {}),
    "padded to multiples of 32": ([-(-length // 32) * 32 for length in growing], {}),
    "largest batch first": ([growing[-1], *growing[:-1]], {}),
    "expandable_segments": (growing, {"expandable_segments": True}),
    "max_split_size_mb:128": (growing, {"max_split_size_mb": 128}),
}
calls = {}
for name, (lengths, settings) in attempts.items():
    card, error = train(lengths, **settings)
    calls[f"{name}: {'FAILS' if error else 'fits'}"] = card.driver_calls
    assert bool(error) == (name in ("as it was", "padded to multiples of 32"))
    assert train(lengths, "12GiB", **settings)[1] is not None
assert max(calls, key=calls.get).startswith("max_split")
views.bars(
    calls,
    title="Three cures fit in 15 GiB, and max_split_size_mb goes to the driver most often",
    xlabel="slow requests to the driver",
    number_format="{:d}",
)

# %% [markdown]
# Buckets alone cut the requests, but the run still grows and still dies. The other three fit. `max_split_size_mb` does it
# by refusing to reuse blocks, which is why it is the last resort.
#
# On 12 GiB, **all of them fail**. The tensors alone need more than that, and no setting adds memory. Tune the allocator
# only when the figures show large gaps.
#
# The settings go in an environment variable, as `name:value`, before the process starts:
#
# ```
# PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py
# ```
#
# In a notebook, restart the kernel and set it in `os.environ` before you import torch. Recent versions also read the newer
# name `PYTORCH_ALLOC_CONF`, but version 2.9 is reported to ignore it. The old name works everywhere, and wins if both are
# set. Expandable segments are still marked experimental, and a platform that lacks them ignores them with a warning.
# `max_split_size_mb` is ignored under `backend:cudaMallocAsync`.
#
# **Try it.** What is the smallest card on which each order gets through? Does a shuffle make you safe?


# %%
def what_if(order="short to long", setting="default", card_GiB=15):
    card, error = train(orders[order], card_GiB * GiB, **cures[setting])
    verdict = "Out of memory" if error else "It fits"
    title = f"{verdict}, after {card.driver_calls} driver requests and {card.retries} retries"
    return views.allocator.blocks({"at the error" if error else "at the end": card}, title)


views.explore(what_if, order=orders, setting=cures, card_GiB=[12, 13, 14, 15, 16, 17, 20, 24])

# %% [markdown]
# ## Read the error
#
# An error accounts for the whole card, in four parts: live tensors, gaps, free memory, and whatever is left, which is
# **outside** PyTorch. Look for the part that is too large.
#
# | too large | cause | go to |
# |---|---|---|
# | live tensors | the card is simply full. This is the usual case | [lesson 03](03_out_of_memory.ipynb) |
# | the request itself | one huge tensor, often a wrong shape | [lesson 07](07_large_tensors.ipynb) |
# | gaps | fragmentation | the cures above |
# | outside | another process, or another library | `nvidia-smi` |
#
# The wording has changed over the years. The gaps are called "reserved but unallocated" today, and "cached" in the oldest
# messages. Between the two came "reserved in total", which **includes** the live tensors. Mind too that a real message ends
# by suggesting an allocator setting whatever the cause.
#
# `trainfit.explain` does this arithmetic, as does `trainfit explain train.log` in a terminal.

# %%
found = trainfit.explain(crash)
assert found.cause == "fragmentation"
print(found)

# %% [markdown]
# **Predict:** this one asks for a mere 20 MiB. Would a smaller batch help?

# %%
found = trainfit.explain(
    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 16.00 GiB total capacity; "
    "1.90 GiB already allocated; 11.00 MiB free; 2.00 GiB reserved in total by PyTorch)"
)
assert found.cause == "other-process"
print(found.summary)

# %% [markdown]
# Hardly. Somebody else has most of the card, and it is often you: an old notebook kernel, or a worker that outlived its
# crashed parent. GPU memory is released when its process ends, so if the card is full, a process is alive. `nvidia-smi` and
# `torch.cuda.list_gpu_processes()` name it. Stop that one by its PID, and not every Python on the machine. In a container,
# a "Process 1234" in the message may be the failing process itself.
#
# ## Errors that only look like it
#
# A **device-side assert** is a failed check inside a kernel, most often an index out of range. The GPU runs behind Python,
# so it surfaces at some later, innocent line, and CUDA is unusable until you restart. Run the same batch on the CPU, which
# tells you at once what is wrong.

# %%
try:
    F.cross_entropy(torch.zeros(2, 10), torch.tensor([3, 10]))  # ten classes are 0 to 9
except IndexError as error:
    print(f"on the CPU: {error}\n")

try:
    torch.empty(2**60, dtype=torch.uint8)
except RuntimeError as error:
    assert not isinstance(error, torch.OutOfMemoryError)
    assert trainfit.explain(error).cause == "host-memory"

for message in [
    "CUDA error: device-side assert triggered",
    "DefaultCPUAllocator: can't allocate memory",
    "DataLoader worker (pid 4242) is killed by signal: Killed.",
    "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "cuda runtime error (2) : out of memory",
]:
    print(f"{trainfit.explain(message).cause:12} {message}")

# %% [markdown]
# When the **host** runs out, you get a plain `RuntimeError`, or no error at all: the system just kills a process. cuDNN and
# cuBLAS errors can mean a full card, because those libraries need memory outside PyTorch's cache. They can also mean
# mismatched versions, and the text cannot tell which, so try a much smaller batch. The last line is how very old versions
# said it. Today the allocator raises `torch.OutOfMemoryError`, with figures.
#
# ## On a real GPU
#
# `memory_summary()` prints the allocator's books. Its "non-releasable memory" is the gaps in pinned segments. A
# **snapshot** records each block and the line that made it. Drop the file on
# [pytorch.org/memory_viz](https://pytorch.org/memory_viz) to get this lesson's pictures for your own run. Neither sees
# memory that another library took straight from the driver.

# %%
if device.type == "cuda":
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    for width in (1024, 2048):
        nn.Linear(width, width).to(device)(torch.ones(64, width, device=device)).sum().backward()
    snapshot = Path(tempfile.gettempdir()) / "snapshot.pickle"
    torch.cuda.memory._dump_snapshot(str(snapshot))
    torch.cuda.memory._record_memory_history(enabled=None)
    print(f"wrote {snapshot}", torch.cuda.memory_summary(abbreviated=True), sep="\n")
else:
    print("There is no GPU here, so there is nothing to record.")

# %% [markdown]
# ## Checklist
#
# - Is it really the GPU's memory, and not the host's or a bad index?
# - Do allocated, gaps and free add up to the card? If not, who else is on it?
# - Are the gaps large, and larger than the shortfall? If not, no setting will help.
# - Do sizes change from step to step? Run the largest batch first, and try expandable segments.
# - Are you judging a fix by `max_memory_allocated()`, and not by `nvidia-smi`?
# - Is there an `empty_cache()` in your loop that you can delete?
#
# **Now practise:** [sheet 08](../exercises/08_allocator/ex08_allocator.ipynb).
#
# **Next:** [09. Data and seeds](09_data_and_seeds.ipynb) turns from memory to what feeds the loop.
