# %% [markdown]
# # 04. Gradient accumulation: a big batch in a small memory
#
# The recipe says 512 rows per update, and your card holds a fraction of that. In this lesson you will
#
# - get the big batch's exact gradient, in the memory of a small batch;
# - see the three ways in which that silently goes wrong: scale, unequal pieces and BatchNorm;
# - learn when accumulation cannot help at all.
#
# **Time:** about 25 minutes, and an hour for the sheet. No GPU is needed.

# %%
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
torch.backends.cudnn.allow_tf32 = False  # we will compare gradients to many digits
pixels, labels = workloads.digits()
images, labels = pixels.view(-1, 1, 8, 8).to(device), labels.to(device)
x, y = images[:512], labels[:512]


def small_cnn(norm=lambda channels: nn.Identity()):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), norm(32), nn.GELU()),
        *(nn.Conv2d(32, 32, 3, padding=1), norm(32), nn.GELU()),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 10)),
    ).to(device)


# %% [markdown]
# ## The batch that does not fit
#
# Our pretend GPU, `measure(budget=...)` from [lesson 02](02_measuring_memory.ipynb), has 10 MiB this time. Here is one
# forward and backward pass over the recipe's 512 rows.


# %%
def one_pass(model, x, y):
    F.cross_entropy(model(x), y).backward()


def on_gpu(step, *arguments, budget=None, build=small_cnn):
    """Run one step with a new model, and return the meter."""
    with measure(budget) as meter:
        try:
            step(build(), *arguments)
        except torch.OutOfMemoryError as error:
            print(error)
    return meter


crashed = on_gpu(one_pass, x, y, budget="10MiB")
assert crashed.usage.refused and crashed.peak_phase == "forward"
views.timeline(crashed, "512 rows do not get through the forward pass")

# %% [markdown]
# The weights are the thin stripe at the bottom. What fills the card is **activations**: the results of each layer,
# which autograd keeps because backward will need them.
#
# **Predict:** if you halve the rows, does the peak fall by a tenth, by a half, or not at all?

# %%
by_rows = {rows: on_gpu(one_pass, x[:rows], y[:rows]) for rows in (512, 256, 128, 64)}
assert 0.49 < by_rows[256].peak / by_rows[512].peak < 0.52
bars = {f"{rows} rows": meter for rows, meter in by_rows.items()}
views.roles(bars, "Half the rows, half the peak", budget=10 * 2**20)

# %% [markdown]
# By a half, because every row has activations of its own. So 64 rows fit with room to spare.
#
# You could stop here and train with 64. But a smaller batch has a noisier gradient and makes more updates per epoch,
# so the learning rate and schedule in your recipe no longer apply. It is a different experiment. We want the *same*
# experiment in less memory.
#
# ## Backward adds
#
# Two facts make that possible. The gradient of a sum is the sum of the gradients. And `backward()` does not
# overwrite `.grad`: it adds to it.

# %%
w = torch.tensor(1.0, requires_grad=True)
for slope in (2, 3, 5):
    (slope * w).backward()
    print(f"after a loss with slope {slope}, w.grad is {w.grad.item()}")

# %% [markdown]
# In an ordinary loop this is the nuisance that `zero_grad()` exists to undo. Here it is the whole trick: cut the batch
# into **micro-batches**, and let their gradients pile up. The batch that the optimizer feels is the
# **effective batch**:
#
# $$\text{effective batch} = \text{micro-batch} \times \text{accumulation steps} \times \text{workers}$$
#
# Here a worker is a GPU with its own share of the rows. With just one, 512 is 64 rows, 8 times over. These two ways to
# write that compute the same gradient.
#
# **Predict:** do both fit in 10 MiB?


# %%
def backward_at_the_end(model, x, y, steps):
    total = 0
    for xs, ys in zip(x.chunk(steps), y.chunk(steps), strict=True):
        total = total + F.cross_entropy(model(xs), ys)
    total.backward()


def backward_each_time(model, x, y, steps):
    for xs, ys in zip(x.chunk(steps), y.chunk(steps), strict=True):
        F.cross_entropy(model(xs), ys).backward()


late, prompt = on_gpu(backward_at_the_end, x, y, 8), on_gpu(backward_each_time, x, y, 8)
assert prompt.peak < by_rows[512].peak / 7 < 10 * 2**20 < late.peak
views.timelines(
    {"backward at the end": late, "backward each time": prompt},
    budget=10 * 2**20,
    title="Splitting the batch helps only if backward runs after each piece",
)

# %% [markdown]
# Only the second. On the left, `total` keeps all eight graphs alive, so the activations climb like a staircase and
# splitting has saved little. On the right, each `backward()` frees its micro-batch's activations before the
# next one begins. **That sawtooth is what working accumulation looks like.** The only thing carried from tooth to
# tooth is the gradient, which is the size of the weights however many rows went into it.
#
# ## Trap 1: the scale
#
# It fits. Is it right? Never judge that from a loss curve. Compare the gradient itself with the big batch's, on a
# batch small enough to run both ways.


# %%
def gradient(step, *arguments, build=small_cnn):
    model = build()
    step(model, *arguments)
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


wanted = gradient(one_pass, x, y)
got = gradient(backward_each_time, x, y, 8)
assert error(got / 8, wanted) < 1e-4
print(f"direction (cosine): {F.cosine_similarity(got, wanted, dim=0):.4f}")
print(f"size: {got.norm() / wanted.norm():.2f} times the big batch's")

# %% [markdown]
# The right direction, and 8 times too long. `cross_entropy` returns a *mean*, so we added eight means where we wanted
# one. With SGD, that is a learning rate 8 times too high. Adam divides by the gradient's own size and so hides the
# fault, until you add clipping or change optimizer. The familiar cure is to divide each loss by the number of steps.


# %%
def divide_by_steps(model, pieces):
    for xs, ys in pieces:
        (F.cross_entropy(model(xs), ys) / len(pieces)).backward()


def cut(x, y, sizes):
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


equal_error = error(gradient(divide_by_steps, cut(x, y, 64)), wanted)
assert equal_error < 1e-4
print(f"relative error {equal_error:.0e}, which is float32 rounding")

# %% [markdown]
# ## Trap 2: pieces of unequal size
#
# That cure has a condition which few tutorials state. Take 9 rows in micro-batches of 4, so that the pieces hold 4, 4
# and 1. How much does each row count in the final loss? We can ask autograd: give each row a stand-in loss, combine
# them as our loop does, and read off the weights.

# %%
row_losses = torch.zeros(9, requires_grad=True)
for piece in row_losses.split(4):
    (piece.mean() / 3).backward()
assert torch.isclose(row_losses.grad[8], 4 * row_losses.grad[0])

first_rows = {"each of rows 0 to 3": 0, "each of rows 4 to 7": 4, "row 8, alone": 8}
weights = {name: row_losses.grad[row].item() for name, row in first_rows.items()}
views.bars(
    weights,
    title="A mean of means: the row that is alone counts four times as much",
    xlabel="weight in the loss",
    level=("in the big batch: 1/9", 1 / 9),
)

# %% [markdown]
# Each *piece* gets a third of the say, so the lone row gets all of its piece's share. This is a **mean of means**, and
# no learning rate can undo it, because it changes the gradient's direction as well as its size.
#
# The rule that always holds is the dashed line:
#
# > Every term of the loss must end up with the weight it has in the big batch: one over the **total count of terms**.
#
# `F.cross_entropy(..., reduction="sum")` adds up a piece's terms and divides by nothing. Turning that into a loop that
# is right for every size is the first exercise on the sheet.
#
# For a classifier, the fault touches only a ragged last piece. For a language model it touches **every update**. The
# terms there are tokens, sequences differ in length, and the padding (a target of `-100`) is left out of each mean.
# Two micro-batches with the same rows can hold very different numbers of terms.

# %%
torch.manual_seed(0)
tokens, targets = torch.randint(50, (2, 4, 16), device=device)
for row, length in enumerate([16, 8, 3, 1]):
    targets[row, length:] = -100


def tiny_language_model():
    torch.manual_seed(0)
    layers = nn.Embedding(50, 16), nn.Linear(16, 50), nn.Flatten(0, 1)
    return nn.Sequential(*layers).to(device)


rows = [(tokens[[row]], targets[row]) for row in range(4)]
token_error = error(
    gradient(divide_by_steps, rows, build=tiny_language_model),
    gradient(one_pass, tokens, targets.flatten(), build=tiny_language_model),
)
assert token_error > 0.5
print(f"four pieces of one row each, yet the gradient is off by {token_error:.0%}")

nothing_but_padding = torch.full((16,), -100)
for reduction in ("mean", "sum"):
    loss = F.cross_entropy(torch.zeros(16, 50), nothing_but_padding, reduction=reduction)
    print(f"{reduction} over a piece that is all padding: {loss.item()}")
    assert loss.isnan() if reduction == "mean" else loss == 0

# %% [markdown]
# The same rule mends it, with real tokens as the terms. Mind the NaN too: a piece that is all padding has a
# mean of 0/0. Its *sum* is a harmless zero.
#
# ## Trap 3: layers that mix rows
#
# All of this assumed that a row's loss does not depend on the other rows. **Predict:** for which of these
# normalisation layers is that false?

# %%
norms = {
    "no normalisation": lambda channels: nn.Identity(),
    "GroupNorm": lambda channels: nn.GroupNorm(4, channels),
    "BatchNorm, training": nn.BatchNorm2d,
    "BatchNorm, eval mode": lambda channels: nn.BatchNorm2d(channels).eval(),
}
errors = {}
for name, norm in norms.items():
    build = partial(small_cnn, norm)
    errors[name] = error(
        gradient(divide_by_steps, cut(x[:32], y[:32], 4), build=build),
        gradient(one_pass, x[:32], y[:32], build=build),
    )
assert [name for name in errors if errors[name] > 1e-4] == ["BatchNorm, training"]
views.bars(
    errors,
    title="Only BatchNorm in training mode breaks accumulation",
    xlabel="relative error of the gradient, 8 pieces of 4 rows against 32 rows",
    number_format="{:.0e}",
    log=True,
)

# %% [markdown]
# In training mode, BatchNorm normalises each row with the mean and variance of *the rows beside it*. Change the
# company and you change the function, and no weighting can repair that. You have three honest choices:
#
# | choice | when |
# |---|---|
# | Use GroupNorm or LayerNorm, which work on one row at a time | you are designing the model |
# | Put the BatchNorm layers, and only those, in eval mode. They use their stored statistics, and their weights still learn | you are fine-tuning |
# | Accept statistics from the micro-batch | it is still large, and you do not need an exact match |
#
# Losses that compare rows with each other, such as contrastive ones, have the same trouble. Dropout does not: it draws
# other masks, but from the same distribution.
#
# ## The loop has two clocks now
#
# In real training the loader hands you micro-batches, and a **window** of them makes one update. Forward and backward
# run for every micro-batch. Everything else belongs to the update: clipping, `optimizer.step()`, `scheduler.step()`,
# `zero_grad()`, and the gradient scaler of [lesson 05](05_mixed_precision.ipynb).


# %%
def train(micro_batch, window, updates=24):
    model = small_cnn()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    loader, history = cut(images[:1536], labels[:1536], micro_batch), []
    while len(history) < updates:
        for count, (xs, ys) in enumerate(loader, start=1):
            (F.cross_entropy(model(xs), ys) / window).backward()
            if count % window == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    history.append(F.cross_entropy(model(images[1536:]), labels[1536:]).item())
    return history


big = train(micro_batch=512, window=1)
with measure("10MiB"):  # this would raise if it did not fit
    accumulated = train(micro_batch=64, window=8)
assert torch.allclose(torch.tensor(big), torch.tensor(accumulated), rtol=1e-2)
views.lines(
    {"512 at once": big, "8 x 64, in 10 MiB": accumulated, "64 alone": train(64, window=1)},
    title="Accumulation retraces the big batch. A small batch is another experiment",
    xlabel="update",
    ylabel="validation loss",
)

# %% [markdown]
# Two of the curves lie on top of each other, and one of those never left the 10 MiB card. The third is not wrong, only
# different: each of its updates saw an eighth of the rows. If you are free to retune the recipe, a plain smaller batch
# is the simplest fix of all.
#
# This loop is right only because 1,536 rows make exactly three windows. **Predict:** what happens to the three extra
# micro-batches if there are 27?


# %%
def divide_by_eight(model, pieces):
    for xs, ys in pieces:
        (F.cross_entropy(model(xs), ys) / 8).backward()


stepped_at = [count for count in range(1, 28) if count % 8 == 0]
print(f"steps after micro-batches {stepped_at}, and {27 - stepped_at[-1]} are left over")

short_window = cut(x[:192], y[:192], 64)
flushed = gradient(divide_by_eight, short_window)
share = flushed.norm() / gradient(one_pass, x[:192], y[:192]).norm()
assert abs(share - 3 / 8) < 1e-3
print(f"stepping on them anyway, still dividing by 8, gives {share:.3f} of their gradient")

# %% [markdown]
# They get no step of their own. Their gradients leak into the next epoch's first update, or are lost when training
# ends. A last window must be stepped on, *and* averaged over what it really holds. You will repair such a loop on the
# sheet.
#
# ## When accumulation cannot help
#
# Accumulation shrinks activations and nothing else. Weights, gradients and optimizer state are the same size for one
# row as for a million. Compare our CNN with a wide MLP, each taking one Adam update on 512 rows.


# %%
def wide_mlp():
    layers = nn.Flatten(), nn.Linear(64, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(768, 10)).to(device)


def adam_update(model, micro_batch):
    optimizer = torch.optim.Adam(model.parameters())
    divide_by_steps(model, cut(x, y, micro_batch))
    optimizer.step()


builds = {"small CNN": small_cnn, "wide MLP": wide_mlp}
updates = {
    f"{name}, {size} at a time": on_gpu(adam_update, size, build=build)
    for name, build in builds.items()
    for size in (512, 16)
}
assert updates["wide MLP, 16 at a time"].peak == updates["wide MLP, 512 at a time"].peak
views.roles(updates, "Smaller pieces rescue the CNN, and do nothing for the MLP", 10 * 2**20)

# %% [markdown]
# The MLP peaks inside the optimizer step, when no activation is alive. For that you need
# [lesson 07](07_large_tensors.ipynb) or [lesson 11](11_sharding.ipynb). So look at what the peak is made of *before*
# you choose a remedy.
#
# **Try it.** What is the largest micro-batch that gets the CNN through on a 4 MiB card? Does any get the MLP through on
# 10 MiB?


# %%
def what_if(model="small CNN", micro_batch=64, card_MiB=10):
    meter = on_gpu(adam_update, micro_batch, build=builds[model])
    verdict = "fits" if meter.peak <= card_MiB * 2**20 else "does not fit"
    title = f"{model}, {512 // micro_batch} x {micro_batch} rows: {verdict}"
    return views.timeline(meter, title, budget=card_MiB * 2**20)


views.explore(
    what_if, model=builds, micro_batch=[16, 32, 64, 128, 256, 512], card_MiB=[2, 4, 6, 10, 16, 32]
)

# %% [markdown]
# Choose the largest micro-batch that fits and divides your batch. The arithmetic is the same either way, but a GPU
# does it faster in large pieces.
#
# ## On a real GPU
#
# These are the calls that confirm the saving on your own card. Their figures are higher than the meter's, because they
# include the notebook's other tensors and the workspaces of CUDA's libraries.

# %%
for micro_batch in (512, 64):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    meter = on_gpu(adam_update, micro_batch)
    report = f"micro-batch {micro_batch:3}: meter {format_bytes(meter.peak)}"
    if device.type == "cuda":
        report += f", max_memory_allocated {format_bytes(torch.cuda.max_memory_allocated())}"
    print(report)

# %% [markdown]
# ## Checklist
#
# - Is the peak mostly activations? If not, accumulation is the wrong tool.
# - Does `backward()` run inside the loop? Look for the sawtooth.
# - Does each row, or each real token, weigh one over the total count?
# - Do clipping, the optimizer, the scheduler and `zero_grad()` run once per window, including the last?
# - Does any layer or loss mix rows?
# - Have you compared one accumulated gradient with the big batch's?
#
# **Now practise:** [sheet 04](../exercises/04_accumulation/ex04_accumulation.ipynb).
#
# **Next:** [05. Mixed precision](05_mixed_precision.ipynb) shrinks the activations themselves.
