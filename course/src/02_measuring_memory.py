# %% [markdown]
# # 02. Measuring memory: where the bytes go
#
# Every way of saving memory shrinks one kind of tensor and leaves the rest alone. So the first job is to find out
# which kind you have too much of. In this lesson you will
#
# - measure a training step, and name every byte at its peak;
# - learn what grows with the batch, the resolution, the length and the width;
# - find out whether a 7-billion-parameter model fits a card, on a laptop, in a second.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed.

# %%
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
MiB, GiB = 2**20, 2**30
pixels, labels = (tensor.to(device) for tensor in workloads.digits())


def mlp(width=384):
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(nn.Linear(64, width), nn.GELU(), *hidden, nn.Linear(width, 10)).to(device)


def step(model, optimizer, rows=512):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(pixels[:rows]), labels[:rows])
    loss.backward()
    optimizer.step()


# %% [markdown]
# ## A small model that does not fit
#
# `measure(budget=...)` is a pretend GPU. It counts every tensor made inside its block, and raises a real
# out-of-memory error at the first one that does not fit. Ours has 14 MiB, about six times the size of this model.
#
# **Predict:** if the first training step fits, will the second?

# %%
with measure(budget="14MiB") as crashed:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    weights = crashed.current
    print(f"the model takes {format_bytes(weights)}")
    try:
        for number in (1, 2, 3):
            step(model, optimizer)
            print(f"step {number} fits")
    except torch.OutOfMemoryError as error:
        print(f"step {number}: {error}")
assert number == 2 and round(14 * MiB / weights) == 6

# %% [markdown]
# The same code, on the same rows, fits once and then fails. Nothing is leaking. To see what happened we need an
# instrument.
#
# ## The meter
#
# A tensor takes its number of elements times the bytes of each: 4 for float32, 2 for float16 and bfloat16, 8 for int64.
# `tensor.nbytes` gives that figure. The bytes belong to the tensor's **storage**. A view shares its storage, and a storage
# is freed when the last tensor that uses it has gone.

# %%
with measure() as meter:
    a = torch.ones(512, 512, device=device)
    print("a tensor:            ", format_bytes(meter.current))
    corner = a.T[:2, :2]
    print("and a view of it:    ", format_bytes(meter.current))
    total = (a * 2).sum()
    print("after (a * 2).sum(): ", format_bytes(meter.current))
    print("but the peak is:     ", format_bytes(meter.peak))
    del a, total
    print("only the view left:  ", format_bytes(meter.current))
    assert meter.current == corner.untyped_storage().nbytes() == MiB and corner.nbytes == 16
    del corner
    print("nothing left:        ", format_bytes(meter.current))
assert meter.peak == 2 * MiB + 512

# %% [markdown]
# `current` is what is alive now, and `peak` is the most that ever was. **Only the peak decides whether you fit**, and a
# `print` between two lines never sees it: `a * 2` came and went inside one line. Notice too that a view of four numbers
# held the whole MiB.
#
# The meter rounds each tensor up to a multiple of 512 bytes, as CUDA's allocator does. It counts the GPU's tensors if you have one.
# If not, it counts the CPU's, and follows CUDA's rules where the two differ.
#
# ## The five kinds of tensor
#
# Now run the three steps with no budget. The meter counts only what is made inside its block, so `include` tells it
# about a model that exists already. `mark` labels a moment.

# %%
model = mlp()
optimizer = torch.optim.Adam(model.parameters())
peaks = []
with measure() as meter:
    meter.include(model)
    for number in (1, 2, 3):
        meter.mark(f"step {number}")
        step(model, optimizer)
        peaks.append(meter.peak)
assert peaks[0] < 14 * MiB < peaks[1] == peaks[2]
views.timeline(meter, "From step 2, the activations stand on top of Adam's state", budget=14 * MiB)

# %% [markdown]
# There is the answer. Adam makes its state at the end of step 1, when the activations have already gone. Step 2 is the
# first to need both. Step 3 is no higher, and that **plateau** is how you know that a run fits. Never trust one step.
#
# | kind | born | dies | size |
# |---|---|---|---|
# | **parameters**, with buffers | with the model | never | the weights |
# | **activations** | layer by layer in forward | layer by layer in backward | grows with the batch |
# | **gradients** | layer by layer in backward | at `zero_grad()` | the trained weights |
# | **optimizer state** | in the *first* `step()` | never | 0, 1 or 2 times the trained weights |
# | **temporaries** | inside an operation | at once | anything |
#
# The batch itself takes room too. Ours was made before the block, so it is not counted here.
#
# Print a meter to see what its peak was made of, and which of your lines made it.

# %%
print(meter)

assert max(meter.by_role, key=meter.by_role.get) == "activations"
assert sum(meter.by_role.values()) == meter.peak
assert "model(pixels" in str(next(iter(meter.by_line)))

# %% [markdown]
# The same figures are in the dicts `meter.by_role` and `meter.by_line`, and `meter.peak_phase` says whether the peak
# came in forward, backward or the optimizer.
#
# ## Copies of the weights
#
# Three of the five kinds do not depend on the batch, so you can work them out on paper. Start with the model. A linear
# layer holds inputs times outputs numbers, plus a bias. A model's **buffers**, such as BatchNorm's statistics or a stored
# mask, take room although they are not trained. And two layers may share one **tied** weight.

# %%
assert nn.Linear(512, 512).weight.nbytes == MiB

tied = nn.Sequential(nn.Embedding(100, 16), nn.BatchNorm1d(16), nn.Linear(16, 100, bias=False))
tied[2].weight = tied[0].weight
print("parameters:", *dict(tied.named_parameters()))
print("buffers:   ", *dict(tied.named_buffers()))
print("state_dict:", *tied.state_dict())

# %% [markdown]
# `state_dict()` has `2.weight` as well as `0.weight`: two names for one tensor.
#
# Each parameter that requires a gradient gets one of its own size and dtype. The optimizer then keeps state for each of
# *its* parameters that has a gradient. A frozen parameter gets neither. The optimizer's options, such as `momentum`, are in
# `optimizer.param_groups`, one dict for each group of parameters.
#
# **Predict:** with a batch so small that activations do not matter, how many copies of the weights does Adam need?

# %%
optimizers = {
    "SGD": torch.optim.SGD,
    "SGD with momentum": partial(torch.optim.SGD, momentum=0.9),
    "Adam": torch.optim.Adam,
    "Adam, foreach=False": partial(torch.optim.Adam, foreach=False),
    "Adam, fused=True": partial(torch.optim.Adam, fused=True),
}
meters = {}
for name, make in optimizers.items():
    with measure() as meters[name]:
        model = mlp()
        optimizer = make(model.parameters())
        for _ in range(2):
            step(model, optimizer, rows=4)
    held, peak = meters[name].current / weights, meters[name].peak / weights
    print(f"{name:20} holds {held:.1f} times the weights, and peaks at {peak:.1f}")

assert [round(m.current / weights) for m in meters.values()] == [2, 3, 4, 4, 4]
assert round(meters["Adam"].peak / weights) == 5 and meters["Adam"].peak_phase == "optimizer"
assert meters["Adam, fused=True"].peak < meters["Adam, foreach=False"].peak < meters["Adam"].peak
views.roles(meters, "Adam holds four copies of the weights, and peaks at five")

# %% [markdown]
# Four are held: weights, gradients, and Adam's running mean and mean square. That is **16 bytes per parameter** in
# float32. The fifth is a temporary. On a GPU, PyTorch's optimizers default to `foreach=True`, which does each piece of
# arithmetic on all the tensors at once. It is fast, and each intermediate result is as large as the model.
# `foreach=False` goes one tensor at a time, and `fused=True` needs no intermediates at all.
#
# Gradients need not be held between steps either. `zero_grad()` sets them to `None`, which frees them. The old habit
# of filling them with zeros keeps them alive right through the next forward pass.

# %%
left = {}
for set_to_none in (True, False):
    with measure() as meter:
        model = mlp()
        model(pixels[:4]).sum().backward()
        model.zero_grad(set_to_none=set_to_none)
    left[set_to_none] = meter.current
    print(f"after zero_grad(set_to_none={set_to_none}): {format_bytes(meter.current)}")
assert left[False] == 2 * left[True]

# %% [markdown]
# ## What backward saves
#
# Activations are harder to count on paper, because each operation saves whatever its own derivative needs. But you can
# watch. Inside `saved_tensors_hooks`, autograd passes each tensor that it saves through your function.

# %%
layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
addresses = []


def pack(tensor):
    address = tensor.untyped_storage().data_ptr()  # which memory this is
    seen = " (the same storage again)" if address in addresses else ""
    print(f"saved {tuple(tensor.shape)}, {format_bytes(tensor.nbytes)}{seen}")
    addresses.append(address)
    return tensor.detach()  # what autograd keeps


with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
    output = layers(pixels[:256])
assert len(addresses) == 4 and addresses[1] == addresses[2]
assert addresses[3] == layers[2].weight.untyped_storage().data_ptr()

# %% [markdown]
# The first layer saved its input, which its weight's gradient needs. ReLU saved its output. The last layer saved its
# input, which is **that same tensor**, and a transposed view of **its own weight**. So two of the four cost nothing
# extra. The first layer's *output* is not on the list at all: it was freed as soon as ReLU had read it.
#
# ## What grows with what
#
# **Predict:** you double one thing. Does the memory that forward leaves behind double, or quadruple?


# %%
def kept_by(forward, *shape):
    with measure() as meter:
        x = torch.randn(shape, device=device, requires_grad=True)
        _output = forward(x)  # while it lives, so does the graph
    return meter.current


def attention(x):
    return (x @ x.mT).softmax(dim=-1) @ x


cnn = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 16, 3, padding=1))
cnn, narrow, wide = cnn.to(device), mlp(384), mlp(768)
growth = {
    "batch": kept_by(narrow, 256, 64) / kept_by(narrow, 128, 64),
    "width of an MLP": kept_by(wide, 128, 64) / kept_by(narrow, 128, 64),
    "length, through an MLP": kept_by(narrow, 1, 256, 64) / kept_by(narrow, 1, 128, 64),
    "length, through attention": kept_by(attention, 1, 1024, 8) / kept_by(attention, 1, 512, 8),
    "side of an image": kept_by(cnn, 4, 3, 64, 64) / kept_by(cnn, 4, 3, 32, 32),
}
assert [round(factor) for factor in growth.values()] == [2, 2, 2, 4, 4]
assert round(wide[2].weight.nbytes / narrow[2].weight.nbytes) == 4
views.bars(
    growth,
    title="Doubling attention's length, or an image's side, costs four times as much",
    xlabel="growth of the activations when this doubles",
    number_format="x {:.1f}",
)

# %% [markdown]
# An image has two sides, so halving the resolution saves as much as cutting the batch to a quarter. Attention, written out
# like this, keeps a score for every *pair* of tokens in a row. Width is gentle on activations, but it quadruples the
# weights, and every copy of them.
#
# So a peak is a **fixed part plus parts that grow**, and a few small runs give you the coefficients. For our MLP the
# only growing part is proportional to the rows.


# %%
def peak_at(rows):
    with measure() as meter:
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            step(model, optimizer, rows)
    return meter.peak / MiB


sizes = [32, 128, 256, 384, 512, 1024, 1536]
measured = {rows: peak_at(rows) for rows in sizes}

terms = torch.tensor([[1, 384], [1, 512]], dtype=torch.float64)  # one row for each small run
found = torch.tensor([[measured[384]], [measured[512]]], dtype=torch.float64)
fixed, per_row = torch.linalg.lstsq(terms, found).solution.flatten().tolist()

assert abs((fixed + per_row * 1536) / measured[1536] - 1) < 0.02
assert measured[32] == measured[128]
views.lines(
    {
        "measured": list(measured.values()),
        "fixed + per row, fitted at 384 and 512": [fixed + per_row * rows for rows in sizes],
        "in proportion to 512": [measured[512] * rows / 512 for rows in sizes],
    },
    x=sizes,
    title="Two runs predict the peak. Simple proportion does not",
    xlabel="rows in the batch",
    ylabel="peak, MiB",
)

# %% [markdown]
# The fitted line finds the peak at three times the batch, within 2%. But look at the left end, where the measured line
# goes flat. There the peak is in `optimizer.step()`, and a smaller batch saves nothing. **A step has several summits, and
# the peak is the highest.** Lower one and another takes over, so check the phase before you extrapolate or choose a remedy.
#
# ## A table of layers
#
# To see *which layer* is large, or to chase a shape mismatch in a CNN, use `torchinfo`. It replaces `torchsummary`,
# which older tutorials use and which is no longer maintained.

# %%
try:
    from torchinfo import summary
except ImportError:
    print("torchinfo is not installed, so this table is skipped. `pip install torchinfo` adds it.")
else:
    table = summary(mlp(), input_data=pixels[:512], verbose=0)
    print(table)
    estimate = table.total_input + table.total_output_bytes + table.total_param_bytes
    assert estimate < 0.8 * measured[512] * MiB
print(f"measured peak of training: {measured[512] * MiB / 1e6:.2f} MB")

# %% [markdown]
# Trust its shapes and its counts of parameters. Its total is not your peak: it knows nothing of the optimizer, or of what
# autograd really saves.
#
# ## Real sizes, without the memory
#
# A **fake tensor** has a shape and a dtype but no data. Operations on it work out the shape of their result and do no
# arithmetic. Autograd and the meter carry on as usual, so you can rehearse a step that your machine could never run.

# %%
from torch._subclasses import FakeTensorMode

with FakeTensorMode(), measure(device="cpu") as meter:
    giant = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(8)))
    optimizer = torch.optim.AdamW(giant.parameters(), foreach=True)  # a GPU's default
    giant(torch.randn(64, 16384)).sum().backward()
    optimizer.step()
print(meter)
assert round(meter.peak / GiB) == 40

# %% [markdown]
# That was 40 GiB, in a moment. The same block works on your own model, unless its forward pass reads a tensor's values,
# as `.item()` does.
#
# `workloads.sizing.size` does this for two transformers: one shaped like GPT-2, with 124 million parameters, and one
# shaped like Llama 7B. Both use PyTorch's fused attention, which keeps no matrix of scores.
#
# **Predict:** the 7B model's weights take 25 GiB in float32. Can you train it on an 80 GB card, one sequence at a time?

# %%
size = workloads.sizing.size
plans = {
    "GPT-2, 1 x 1024 tokens": size("GPT-2", batch=1, length=1024),
    "GPT-2, 16 x 1024 tokens": size("GPT-2", batch=16, length=1024),
    "7B, 1 x 1024 tokens": size("7B", batch=1, length=1024),
}
small, batched, large = (plan.at_peak.by_role for plan in plans.values())
assert round(small["parameters"] / 4e6) == 124 and round(large["parameters"] / GiB) == 25
assert batched["activations"] > 0.5 * sum(batched.values()) > 8 * GiB
assert large["activations"] < MiB and 4 * large["parameters"] > 80 * GiB
views.sizing.cards(plans, "With AdamW, GPT-2 is limited by its batch and 7B by its weights")

# %% [markdown]
# No. These are two different problems. GPT-2 outgrows a 16 GB card through activations, which
# [accumulation](04_accumulation.ipynb), [mixed precision](05_mixed_precision.ipynb) and
# [checkpointing](06_checkpointing.ipynb) shrink. The 7B model's peak holds no activations, so none of those can help. It needs
# [lesson 07](07_large_tensors.ipynb) or [lesson 11](11_sharding.ipynb).
#
# **Try it.** How large a GPT-2 batch fits on 16 GB, with and without checkpointing? Can any setting train 7B on 24 GB?
# "bf16 autocast" computes in 16 bits and keeps float32 weights. "bf16 weights" stores everything in 16 bits, at some cost
# in accuracy.


# %%
def will_it_fit(
    model="GPT-2", batch=16, length=1024, precision="fp32", optimizer="AdamW", checkpointing=False
):
    recipe = {"precision": precision, "optimizer": optimizer, "checkpointing": checkpointing}
    usage = size(model, batch=batch, length=length, **recipe)
    return views.sizing.cards({f"{model}, {batch} x {length}": usage})


views.explore(
    will_it_fit,
    model=workloads.sizing.MODELS,
    batch=[1, 2, 4, 8, 12, 16, 24, 32, 64],
    length=[128, 256, 512, 1024, 2048, 4096, 8192],
    precision=workloads.sizing.PRECISIONS,
    optimizer=workloads.sizing.OPTIMIZERS,
    checkpointing=[False, True],
)

# %% [markdown]
# These figures count **tensors only**. A real card also holds the CUDA context, the workspaces of cuBLAS and cuDNN, and
# the gaps between blocks that [lesson 08](08_allocator.ipynb) calls fragmentation. As a rule of thumb, the explorer
# says "tight" above 85% of a card. Another implementation of the same model will differ somewhat too.
#
# ## On a real GPU
#
# PyTorch has counters of its own, and they are what you will use in a training script.
#
# | `torch.cuda.` | tells you | the meter's |
# |---|---|---|
# | `memory_allocated()` | bytes in live tensors and workspaces | `current` |
# | `max_memory_allocated()` | the most since the last reset | `peak` |
# | `reset_peak_memory_stats()` | nothing: it starts a new peak | a new `measure()` |
# | `memory_reserved()` | bytes that PyTorch has taken from the card, in use or not | |
# | `memory_summary()` | all of these, as a table | `print(meter)` |

# %%
if device.type == "cuda":
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    print(f"meter:                {format_bytes(peak_at(512) * MiB)}")
    print(f"max_memory_allocated: {format_bytes(torch.cuda.max_memory_allocated() - before)} more")
    print(f"memory_reserved:      {format_bytes(torch.cuda.memory_reserved())}")
    print(torch.cuda.memory_summary(abbreviated=True))
else:
    print(f"meter: {format_bytes(peak_at(512) * MiB)}")
    print(f"memory_allocated: {torch.cuda.memory_allocated()}, because no GPU is in use")

# %% [markdown]
# The counters cover the whole process, so reset the peak first and subtract what was there before. With no GPU they
# read zero, and the reset and the summary raise errors.
#
# ## Checklist
#
# - Did you measure the peak, over at least two steps, and see a plateau?
# - In which phase is it, and which kind of tensor is most of it?
# - Have you allowed for the copies of the weights: 2 for SGD, 3 with momentum, and 4 for Adam, which peaks at 5?
# - Are the gradients `None` during the forward pass?
# - Does your estimate have a fixed part, and a square where there is one?
# - Have you left room for what is not a tensor?
#
# **Now practise:** [sheet 02](../exercises/02_measuring_memory/ex02_measuring_memory.ipynb).
#
# **Next:** [03. Out of memory](03_out_of_memory.ipynb) is about runs that never reach a plateau.
