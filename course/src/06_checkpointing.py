# %% [markdown]
# # 06. Activation checkpointing: compute it twice, store it once
#
# A deep model saves the activations of every layer, and backward uses them one layer at a time. Checkpointing throws
# most of them away, and computes them again when their turn comes. In this lesson you will
#
# - cut a model's peak to under a third, with the same gradient, for at most a third more arithmetic;
# - choose where the checkpoints go, and see why one around everything saves nothing;
# - meet four ways in which checkpointing goes wrong without raising an error.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed.
#
# This is not about saving a model to disk, which shares the name. For that, see [lesson 09](09_data_and_seeds.ipynb).

# %%
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, set_checkpoint_early_stop

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
x, y = (tensor[:1024].to(device) for tensor in workloads.digits())
MiB = 2**20


class Block(nn.Sequential):
    """A transformer's feed-forward block: four times as wide inside as at its ends."""

    def __init__(self, extra=nn.Identity):
        super().__init__(nn.Linear(16, 64), extra(), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        return x + super().forward(x)


def deep_model(block=Block, depth=16):
    torch.manual_seed(0)
    body = nn.Sequential(*(block() for _ in range(depth)))
    return nn.Sequential(nn.Linear(64, 16), body, nn.Linear(16, 10)).to(device)


# %% [markdown]
# ## Sixteen blocks on a small card
#
# `one_pass` runs forward and backward on a pretend GPU. It takes the way to run the blocks as an argument, because that
# is all that we shall change.


# %%
def plain(blocks, h):
    return blocks(h)


def one_pass(run_blocks, build=deep_model, budget=None):
    """Returns the meter and the model."""
    with measure(budget, flops=True) as meter:
        model = stem, blocks, head = build()
        try:
            F.cross_entropy(head(run_blocks(blocks, stem(x))), y).backward()
        except torch.OutOfMemoryError as error:
            print(error)
    return meter, model


crashed, _ = one_pass(plain, budget="6MiB")
assert crashed.usage.refused and crashed.peak_phase == "forward"
views.timeline(crashed, "Each block adds a stair, and the card ends before the model does")

# %% [markdown]
# Each stair is one block's activations. Backward starts at the last block, so the first block's sit idle for
# almost the whole step. [Accumulation](04_accumulation.ipynb) would shrink every stair. But sometimes you are already
# down to one long sequence, or the loss needs all its rows together. Then you need fewer stairs.
#
# ## The idea, by hand
#
# Activations are not precious. Given a block's input, we can make them again. So run the first half of the blocks with
# no graph, and keep only what goes in and what comes out. When backward arrives there, run that half again, this time
# with a graph, and carry on through it.


# %%
def gradient(model):
    return torch.cat([p.grad.flatten() for p in model[1].parameters()])


def error(model, wanted):
    return ((gradient(model) - gradient(wanted)).norm() / gradient(wanted).norm()).item()


baseline, reference = one_pass(plain)

with measure("6MiB") as by_hand:
    model = stem, blocks, head = deep_model()
    start = stem(x)
    with torch.no_grad():
        middle = blocks[:8](start)  # the first run saves nothing
    middle.requires_grad_()
    F.cross_entropy(head(blocks[8:](middle)), y).backward()  # this stops at `middle`
    blocks[:8](start).backward(middle.grad)  # the second run takes its gradient further

assert error(model, reference) < 1e-5 and 0.5 < by_hand.peak / baseline.peak < 0.6
print(f"with every activation kept, the peak is {format_bytes(baseline.peak)}")
print(f"relative error of the gradient: {error(model, reference):.1g}")
views.timeline(
    by_hand, "Two hills of about half the height: blocks 9 to 16, then blocks 1 to 8 again"
)

# %% [markdown]
# It fits, and it is no approximation: the same operations ran on the same numbers. The tensor that we kept, `start`, is
# the **checkpoint**. The blocks that we ran twice are a **segment**.
#
# ## Let PyTorch do it
#
# `checkpoint(function, x, use_reentrant=False)` returns `function(x)`, keeps `x`, and arranges the second run for you.
# Here is a module that checkpoints whatever it holds, and a way to cut our blocks into some number of those.
#
# **Predict:** which has the lower peak, one checkpoint around all sixteen blocks, or four segments of four blocks?


# %%
class Segment(nn.Sequential):
    def forward(self, h):
        return checkpoint(super().forward, h, use_reentrant=False)


def in_segments(count):
    def run_blocks(blocks, h):
        edges = [len(blocks) * n // count for n in range(count + 1)]
        return nn.Sequential(*(Segment(*blocks[a:b]) for a, b in pairwise(edges)))(h)

    return run_blocks


(one, _), (four, model) = one_pass(in_segments(1)), one_pass(in_segments(4))
assert one.peak > 0.99 * baseline.peak and four.peak < baseline.peak / 3
assert error(model, reference) < 1e-5
views.timelines(
    {"one around everything": one, "four segments": four},
    title="Backward rebuilds a whole segment at once, so segments must be short",
)

# %% [markdown]
# One checkpoint saves nothing. Its forward pass is flat, which looks like success if you measure only that. Then backward
# rebuilds the whole staircase at once. With four segments, only one is ever rebuilt at a time. **Teeth inside the
# backward pass are what working checkpointing looks like.**
#
# And the price?

# %%
with measure(flops=True) as forward_only:
    deep_model()(x)
with set_checkpoint_early_stop(False):
    to_the_end, _ = one_pass(in_segments(4))

for name, meter in {"plain": baseline, "checkpointed": four, "no early stop": to_the_end}.items():
    passes, ratio = meter.flops / forward_only.flops, meter.flops / baseline.flops
    print(f"{name:14} {passes:.1f} forward passes, or {ratio:.2f} times the plain run's FLOPs")
assert round(baseline.flops / forward_only.flops) == 3
assert 1.25 * baseline.flops < four.flops < to_the_end.flops <= 4 / 3 * baseline.flops

# %% [markdown]
# Backward costs about two forward passes, one for the inputs' gradients and one for the weights'. So a step costs three,
# and a checkpointed step four: **at most a third more arithmetic**, however deep the model. It is a little less here,
# because PyTorch stops each second run **early**, as soon as it has the last tensor that backward needs. (Frozen weights
# make backward cheaper, so in fine-tuning the second run can be a larger share.)
#
# ## How many segments?
#
# The peak now has two parts, and they pull in opposite directions:
#
# - the **boundaries**: one input is kept for every segment;
# - the **inside** of the longest segment, which backward rebuilds all at once.
#
# **Predict:** is a checkpoint on every block always the best? We try our blocks, and some thin ones that save nothing but
# the tensor that passes between them.


# %%
def thin_block():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh())


kinds = {"wide inside": Block, "thin": thin_block}
counts, shares = [1, 2, 4, 8, 16], {}
for name, block in kinds.items():
    build = partial(deep_model, block)
    whole = one_pass(plain, build)[0].peak
    shares[name] = [one_pass(in_segments(count), build)[0].peak / whole for count in counts]

wide, thin = shares.values()
assert wide[-1] < 1.1 * min(wide) and thin[counts.index(4)] == min(thin) and thin[-1] > 0.9
views.lines(
    shares,
    x=counts,
    logx=True,
    title="Wide blocks want a checkpoint each. Thin ones do best in four segments",
    xlabel="segments, in 16 blocks",
    ylabel="peak, as a share of the plain run's",
)

# %% [markdown]
# For thin blocks a boundary is as large as a block's inside, so checkpointing each one keeps about as much as before.
# The two parts balance at the square root of the depth, which is the rule that textbooks give. A transformer's block
# holds many times its input, so its boundaries are cheap, and **one checkpoint per block** is the usual choice. On the
# sheet you will work out the best count for anything in between.
#
# `torch.utils.checkpoint.checkpoint_sequential` does the cutting for you, and leaves the last segment plain, since
# backward needs it straight away. That gives the same peak for less arithmetic.

# %%
built_in, _ = one_pass(lambda blocks, h: checkpoint_sequential(blocks, 4, h, use_reentrant=False))
for name, meter in {"our four segments": four, "checkpoint_sequential": built_in}.items():
    print(f"{name:22} peak {format_bytes(meter.peak)}, FLOPs {meter.flops / baseline.flops:.2f}")
assert built_in.peak < 1.05 * four.peak and built_in.flops < four.flops

# %% [markdown]
# **Try it.** How few segments get 32 wide blocks on to a 6 MiB card? Does the count change the FLOPs much?


# %%
def what_if(blocks="wide inside", depth=16, segments=2, card_MiB=6):
    build, segments = partial(deep_model, kinds[blocks], depth), min(segments, depth)
    meter, whole = one_pass(in_segments(segments), build)[0], one_pass(plain, build)[0]
    verdict = "fits" if meter.peak <= card_MiB * MiB else "does not fit"
    price = meter.flops / whole.flops
    title = f"{depth} blocks, cut into {segments}: {verdict}, at {price:.2f} x the FLOPs"
    return views.timeline(meter, title, budget=card_MiB * MiB)


views.explore(
    what_if,
    blocks=kinds,
    depth=[8, 16, 32],
    segments=[1, 2, 3, 4, 8, 16, 32],
    card_MiB=[1, 3, 6, 12],
)

# %% [markdown]
# ## Pay only for what you need
#
# If you are a tenth over the limit, there is no need to recompute everything. And parts of a model differ in value.
# For each part, measure the bytes that a checkpoint saves and the FLOPs that it adds.


# %%
def held_and_flops(forward):
    h = torch.ones(1024, 64, device=device, requires_grad=True)
    with measure(flops=True) as meter:
        output = forward(h)
        held = meter.current
        output.sum().backward()
    return held, meter.flops


linear = partial(nn.Linear, 64, 64, device=device)
parts = {
    "norm, linear, GELU, norm": [nn.LayerNorm(64), linear(), nn.GELU(), nn.LayerNorm(64)],
    "linear, GELU, linear": [linear(), nn.GELU(), linear()],
    "four linears": [linear() for _ in range(4)],
}
value = {}
for name, layers in parts.items():
    held, flops = held_and_flops(nn.Sequential(*layers).to(device))
    still_held, more_flops = held_and_flops(Segment(*layers))
    value[name] = (held - still_held) / 1024 / ((more_flops - flops) / 1e6)
assert value["norm, linear, GELU, norm"] > 2.9 * value["four linears"]
views.bars(
    value,
    title="Norms and activation functions are the bargain: large, and cheap to redo",
    xlabel="KiB saved for each million FLOPs added",
    number_format="{:.0f}",
)

# %% [markdown]
# Matrix products are where the arithmetic is. Norms and activation functions do so little that the meter does not count
# it, yet their results are just as large. Start with the parts that are rich in those, and stop when the model fits.
# They do take some time on a GPU, so time a step as well.
#
# ## Four silent traps
#
# All of this rests on one promise: there is a second run, it computes what the first did, and it changes nothing else.
# Here are four ways to break it.
#
# ### 1. The old kind of checkpoint
#
# `use_reentrant=True` selects an older design, and so does leaving the argument out. Suppose that you are fine-tuning,
# and have frozen the first layer.


# %%
def frozen_stem():
    model = deep_model()
    model[0].requires_grad_(False)
    return model


for reentrant, expected in [(False, 64), ("left out", 0), (True, 0)]:
    options = {} if reentrant == "left out" else {"use_reentrant": reentrant}
    with warnings.catch_warnings(record=True, action="always") as caught:
        _, model = one_pass(partial(checkpoint, **options), frozen_stem)
    learning = sum(p.grad is not None for p in model[1].parameters())
    assert learning == expected and model[2].weight.grad is not None
    print(
        f"use_reentrant {reentrant!s:9} {learning:2} of the blocks' 64 parameters have a gradient"
    )
print("and a warning:", caught[0].message)

# %% [markdown]
# The old kind joins the graph only through its *inputs*. If none requires grad, backward never calls it. The head still
# learns, so the loss still falls, and the only sign is one warning. **Always pass `use_reentrant=False`.** Where a
# library insists on the old kind, make the input require grad if it does not already.
#
# ### 2 and 3. A different function, or different random numbers
#
# The second run happens later, during backward. **Predict:** which of these give the plain run's gradient?


# %%
def late_lambda(blocks, h):
    for half in (blocks[:8], blocks[8:]):
        h = checkpoint(lambda t: half(t), h, use_reentrant=False)  # noqa: B023
    return h


with_dropout = partial(deep_model, partial(Block, partial(nn.Dropout, 0.2)))
keeps_rng = partial(checkpoint, use_reentrant=False)
loses_rng = partial(keeps_rng, preserve_rng_state=False)
trials = {
    "a lambda in a loop": (late_lambda, deep_model),
    "dropout": (keeps_rng, with_dropout),
    "dropout, preserve_rng_state=False": (loses_rng, with_dropout),
}
errors = {
    name: error(one_pass(run_blocks, build)[1], one_pass(plain, build)[1])
    for name, (run_blocks, build) in trials.items()
}
assert [name for name in errors if errors[name] < 1e-5] == ["dropout"]
views.bars(
    {name: 100 * errors[name] for name in errors},
    title="Dropout is safe by default. The other two are wrong, and raise nothing",
    xlabel="error of the gradient, %",
    number_format="{:.0f}%",
)

# %% [markdown]
# The lambda looks up `half` when it is *called*. By the time of backward the loop has ended, so both checkpoints rerun
# the second half. The shapes match, and nothing complains. Pass the module itself.
#
# Dropout is safe because `checkpoint` notes the random generator's state before the first run, and replays it for the
# second. It then puts the generator back, so that the next step gets fresh masks. A CPU and each GPU have generators of
# their own, and the trick is the same for both:

# %%
torch.manual_seed(0)
generator = torch.cuda if device.type == "cuda" else torch
state = generator.get_rng_state()
first = F.dropout(torch.ones(8, device=device))
generator.set_rng_state(state)
second = F.dropout(torch.ones(8, device=device))
print(first.tolist(), second.tolist(), sep="\n")
assert torch.equal(first, second)

# %% [markdown]
# ### 4. Side effects happen twice
#
# Whatever else a forward pass does, it does again: hooks fire, counters count, and BatchNorm takes the same batch into
# its running statistics a second time.

# %%
with_norm = partial(deep_model, partial(Block, partial(nn.BatchNorm1d, 64)))
(_, once), (_, twice) = one_pass(plain, with_norm), one_pass(in_segments(4), with_norm)
assert error(twice, once) < 1e-4 and twice[1][0][1].num_batches_tracked == 2
for name, model in {"plain": once, "checkpointed": twice}.items():
    norm = model[1][0][1]
    print(f"{name}: batches {norm.num_batches_tracked}, running_var[0] {norm.running_var[0]:.3f}")

# %% [markdown]
# The gradient is right, but the statistics that evaluation will use forget the past too quickly. LayerNorm keeps none,
# so transformers are spared.
#
# To treat the two runs differently, give `checkpoint` a `context_fn`. It returns two context managers, one for each run.
# Watch how the second run ends:

# %%
events = []


@contextmanager
def announced():
    events.append("the second run starts")
    try:
        yield
        events.append("the line after yield")
    finally:
        events.append("the finally block")


def contexts():
    return nullcontext(), announced()  # for the first run, and for the second


h = torch.ones(4, 16, requires_grad=True)
checkpoint(Block(), h, use_reentrant=False, context_fn=contexts).sum().backward()
assert events == ["the second run starts", "the finally block"]
print(events)

# %% [markdown]
# The line after `yield` never ran. The early stop is an exception, which PyTorch raises and catches itself. So tidy up
# in a `finally` block. You will use this on the sheet to mend BatchNorm.
#
# ## Under the hood
#
# To put our by-hand version *inside* a backward pass, you need a `torch.autograd.Function`: an operation whose backward
# you write yourself. This one computes `sin(exp(x))`, and recomputes `exp(x)` where autograd would have saved it.


# %%
class SinOfExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)  # tensors go here, and are freed by backward
        ctx.scale = scale  # anything else is an attribute
        return scale * x.exp().sin()

    @staticmethod
    def backward(ctx, incoming):
        again = ctx.saved_tensors[0].exp()
        return incoming * ctx.scale * again.cos() * again, None  # one for each argument


point = torch.linspace(-1, 1, 5, dtype=torch.float64, requires_grad=True)
print("agrees with finite differences:", torch.autograd.gradcheck(SinOfExp.apply, (point, 2.0)))
assert not SinOfExp.apply(point.detach(), 2.0).requires_grad

# %% [markdown]
# Three rules matter. Autograd is off inside both methods, unless you turn it on with `torch.enable_grad()`. `backward`
# returns one gradient, or `None`, for each argument of `forward`. And the result joins the graph only if some tensor
# given to `apply` requires grad, which explains the first trap: the old kind of checkpoint is just such a function.
#
# For a whole block there is no formula to write down, so `backward` must build a small graph, and go through it as we
# did by hand. That is the last exercise.
#
# ## On a real GPU
#
# Measure the peak over forward **and** backward, and expect a higher figure than the meter's.

# %%
for name, run_blocks in {"plain": plain, "a checkpoint per block": in_segments(16)}.items():
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    report = f"{name}: meter {format_bytes(one_pass(run_blocks)[0].peak)}"
    if device.type == "cuda":
        report += f", max_memory_allocated {format_bytes(torch.cuda.max_memory_allocated())}"
    print(report)

# %% [markdown]
# Checkpointing shrinks saved activations and nothing else. It cannot touch weights, gradients or optimizer state, nor a
# single layer whose own results are too large. Those are the next lesson's subject.
#
# ## Checklist
#
# - Is the peak mostly activations, spread over many layers? If not, this is the wrong tool.
# - Are there several segments, and did the peak of a *whole step* fall?
# - Does every call pass `use_reentrant=False`, and a module rather than a lambda from a loop?
# - Does a segment have side effects, such as BatchNorm or a logging hook?
# - Have you compared one gradient with the plain run's?
#
# **Now practise:** [sheet 06](../exercises/06_checkpointing/ex06_checkpointing.ipynb).
#
# **Next:** [07. Large tensors](07_large_tensors.ipynb), for when one sample does not fit.
