# %% [markdown]
# # 07. Large tensors: when one sample does not fit
#
# The batch is down to one, and it still does not fit. Something in the step is large all by itself. In this lesson you will
#
# - compute attention and a language model's loss without ever holding their largest tensors;
# - remove copies of the weights, by freezing, by LoRA, by stepping during backward and by using the host;
# - take a 7-billion-parameter model from too large for an 80 GB card to a fit on 16 GB.
#
# **Time:** about 35 minutes, and 75 for the sheet. No GPU is needed.

# %%
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
MiB, GiB = 2**20, 2**30
LENGTH, WIDTH, HEADS, VOCABULARY = 1024, 32, 4, 4096
torch.manual_seed(0)
tokens, targets = torch.randint(VOCABULARY, (2, 1, LENGTH), device=device)


def written_out(q, k, v):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill_(future, -math.inf).softmax(dim=-1) @ v


class TinyLanguageModel(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def features(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(q, k, v).transpose(1, 2).flatten(2)
        return x.flatten(0, 1)  # one row for each token


# %% [markdown]
# ## One sequence, and no room
#
# This model has about 1 MiB of weights. We give it a single sequence of 1,024 tokens, and a pretend card of 16 MiB.


# %%
def whole_loss(model):
    logits = model.head(model.features(tokens))
    F.cross_entropy(logits, targets.flatten()).backward()


def one_pass(attend, loss, budget=None):
    """Return the meter and the gradient of one forward and backward pass."""
    torch.manual_seed(0)
    with measure(budget) as meter:
        model = TinyLanguageModel(attend).to(device)
        loss(model)
    return meter, torch.cat([p.grad.flatten() for p in model.parameters()])


try:
    one_pass(written_out, whole_loss, budget="16MiB")
except torch.OutOfMemoryError as error:
    print(error)
    assert "Tried to allocate 16.00 MiB" in str(error)

# %% [markdown]
# It asked for the whole card in a single tensor. Accumulation cannot split one row, and a checkpoint would only make the
# same tensor again in backward. Take the budget away, and ask which lines are responsible.

# %%
plain, wanted = one_pass(written_out, whole_loss)
print(plain)

assert round(plain.by_role["parameters"] / MiB) == 1 and plain.peak > 64 * MiB
assert HEADS * LENGTH * LENGTH * 4 == LENGTH * VOCABULARY * 4 == 16 * MiB

# %% [markdown]
# Two shapes explain nearly all of it, and each comes to 16 MiB a copy:
#
# - attention's **scores**, heads x length x length;
# - the **logits**, length x vocabulary.
#
# Both are large in the middle and small at the ends. A few narrow tensors go in, and a narrow tensor or a single number
# comes out. Whenever that is so, the large tensor need never exist all at once.
#
# ## Attention without the scores
#
# PyTorch has attention as one fused operation, `F.scaled_dot_product_attention`. It computes the same result, tile by tile.
#
# **Predict:** when the length doubles, the written-out version's peak quadruples. What does the fused one's do?


# %%
def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def fused_but_5d(q, k, v):  # as when heads are put in groups
    return fused(q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1))


def attention_peak(attend, length):
    with measure() as meter:
        q, k, v = (torch.randn(1, 1, length, 16, device=device, requires_grad=True) for _ in "qkv")
        attend(q, k, v).sum().backward()
    return meter.peak / MiB


lengths = [256, 512, 1024, 2048]
ways = {"written out": written_out, "fused, given 5-D inputs": fused_but_5d, "fused": fused}
peaks = {name: [attention_peak(way, n) for n in lengths] for name, way in ways.items()}
assert [round(values[-1] / values[-2]) for values in peaks.values()] == [4, 4, 2]
with_dropout = attention_peak(partial(F.scaled_dot_product_attention, dropout_p=0.1), 512)
assert device.type == "cuda" or with_dropout > peaks["written out"][1]
views.lines(
    peaks,
    x=lengths,
    title="Fused attention is linear in the length, unless it falls back",
    xlabel="length",
    ylabel="peak of one head, MiB",
    logx=True,
    logy=True,
)

# %% [markdown]
# It doubles, which on these logarithmic axes is half the slope. But mind the 5-D line. The function picks a kernel to
# suit its arguments, and if none suits, it **silently writes the scores out**. Inputs that are not (batch, heads, length, size) can do that. On a CPU, so
# does dropout. A mask that you pass in is itself length x length, so say `is_causal=True` when that is what you mean.
# Measure, and do not assume.
#
# ## The trick inside: pieces, recomputed
#
# One day your large tensor will have no fused kernel, so learn the trick itself. Like a contrastive loss, this one scores
# every row of `a` against every row of `b`. Each row of `a` is independent of the others, so we can take them in pieces.
#
# **Predict:** is a loop over pieces enough?

# %%
torch.manual_seed(0)
a, b = (torch.randn(1024, 16, device=device, requires_grad=True) for _ in "ab")


def spread(rows, b):
    return (rows @ b.T).log_softmax(dim=1).amax(dim=1).sum()


def recomputed(rows, b):
    return checkpoint(spread, rows, b, use_reentrant=False)


runs, gradients = {}, []
for name, piece, rows in [
    ("All at once", spread, 1024),
    ("In pieces", spread, 128),
    ("Recomputed", recomputed, 128),
]:
    with measure(flops=True) as runs[name]:
        gradients.append(torch.autograd.grad(sum(piece(x, b) for x in a.split(rows)), b)[0])

whole, pieces, tiled = runs.values()
assert all(torch.allclose(gradient, gradients[0], atol=1e-3) for gradient in gradients)
assert pieces.peak > len(a) * len(b) * 4 == 4 * MiB and tiled.peak < whole.peak / 7
assert pieces.flops == whole.flops < tiled.flops <= 1.5 * whole.flops
print(f"all at once: {format_bytes(whole.peak)}, of which the matrix itself is 4 MiB")
views.timelines(
    {"in pieces": pieces, "in pieces, each in a checkpoint": tiled},
    title="Pieces add up to the whole matrix, unless they are recomputed",
)

# %% [markdown]
# No. The loop shrinks the temporaries, but autograd keeps each piece for backward, and the staircase adds up to the whole
# matrix again. With a [checkpoint](06_checkpointing.ipynb) around **each piece**, only its small inputs are kept. Memory
# now depends on the piece, and the price is one more matrix product. Whatever makes the large tensor must be *inside* the
# checkpoint.
#
# Fused attention cuts the keys into pieces too. That looks impossible, because a softmax divides by a sum over all the
# keys. But partial results can be merged if each comes with the logarithm of its own sum. This is the **online softmax**:

# %%
scores, values = 100 + torch.randn(8), torch.randn(8)
halves = list(zip(scores.chunk(2), values.chunk(2), strict=True))
partial_results = torch.stack([s.softmax(dim=0) @ v for s, v in halves])
log_sums = torch.stack([s.logsumexp(dim=0) for s, _ in halves])

merged, direct = log_sums.softmax(dim=0) @ partial_results, scores.softmax(dim=0) @ values
assert torch.allclose(merged, direct, atol=1e-4)
print(f"merged {merged:.3f}, direct {direct:.3f}")
print(f"exp(100) in float32 is {torch.tensor(100.0).exp()}, so keep the sums as logarithms")

# %% [markdown]
# ## The logits, a chunk at a time
#
# Each token's loss needs only its own row of logits, so pieces and checkpoints work here too. You will write that on the
# sheet. If you own the training loop there is another way, with nothing to recompute: cut the graph below the head, and
# [accumulate](04_accumulation.ipynb) over *tokens*.


# %%
def loss_in_chunks(model, chunk=128):
    features = model.features(tokens)
    cut = features.detach().requires_grad_()  # backward will stop here, and leave cut.grad
    for rows, labels in zip(cut.split(chunk), targets.flatten().split(chunk), strict=True):
        (F.cross_entropy(model.head(rows), labels, reduction="sum") / LENGTH).backward()
    features.backward(cut.grad)  # once, through the rest of the model


meters = {"as it was": plain}
for name, attend, loss, budget in [
    ("fused attention", fused, whole_loss, None),
    ("loss in chunks", written_out, loss_in_chunks, None),
    ("both", fused, loss_in_chunks, "16MiB"),
]:
    meters[name], got = one_pass(attend, loss, budget)
    assert (got - wanted).norm() < 1e-4 * wanted.norm()
assert min(meters["fused attention"].peak, meters["loss in chunks"].peak) > 48 * MiB
views.roles(meters, "Neither remedy fits alone. Together they do", budget=16 * MiB)

# %% [markdown]
# The gradient is the same in all four. Either remedy alone leaves the other summit standing, so do not discard a fix
# because the run still fails. Look at what the peak is made of now.
#
# PyTorch 2.13 also offers `F.linear_cross_entropy(features, weight, targets)`. It works in chunks only if you add
# `options=nn.LinearCrossEntropyOptions()`. Without that, it makes all the logits as before.
#
# ## Fewer copies of the weights
#
# In the other kind of trouble, no activation matters. [Lesson 02](02_measuring_memory.ipynb) counted what Adam needs:
# the weights, their gradients, two tensors of state, and a temporary. `fused=True` removes the temporary. The rest of
# this lesson goes after the others.
#
# ### Train fewer of them
#
# A frozen weight, with `requires_grad=False`, has no gradient and no state. You could freeze all but the last layer, but then
# the others cannot adapt. **LoRA** freezes each weight $W$ and learns a correction of low **rank** $r$ beside it:
#
# $$y = Wx + B(Ax), \qquad A: r \times \text{inputs}, \quad B: \text{outputs} \times r$$
#
# **Predict:** $B(Ax)$ and $(BA)x$ are equal. Do they cost the same?

# %%
x = torch.randn(8, 1024, device=device)


def train_layer(forward, train_w=False):
    with measure() as meter:
        w = nn.Parameter(torch.randn(1024, 1024, device=device).div_(32), requires_grad=train_w)
        a = nn.Parameter(torch.randn(8, 1024, device=device) / 32)
        b = nn.Parameter(torch.zeros(1024, 8, device=device))
        meter.include(w, a, b)  # they belong to no module, so say that they are parameters
        optimizer = torch.optim.AdamW([w] if train_w else [a, b])
        learning = []
        for _ in range(2):
            optimizer.zero_grad()
            forward(w, a, b).square().mean().backward()
            optimizer.step()
            if not train_w:
                learning.append([name for name, p in [("A", a), ("B", b)] if p.grad.any()])
    return meter, learning


full, _ = train_layer(lambda w, a, b: x @ w.T, train_w=True)
multiplied, _ = train_layer(lambda w, a, b: x @ (w + b @ a).T)
lora, learning = train_layer(lambda w, a, b: x @ w.T + x @ a.T @ b.T)

print(f"gradient is not zero at step 1: {learning[0]}, at step 2: {learning[1]}")
assert learning == [["B"], ["A", "B"]] and lora.peak < full.peak / 4 < multiplied.peak / 2
views.roles(
    {"train W": full, "(W + BA) x": multiplied, "W x + B (A x)": lora},
    "LoRA leaves little but the weight, unless you multiply the pair out",
)

# %% [markdown]
# They do not. $BA$ is as large as $W$, so send the input through the narrow middle. $B$ starts at zero, so that training
# begins from the model that you loaded. That makes $A$'s first gradient zero, and it learns from step 2. If both began at
# zero, neither would ever move. $A$ starts random, because equal rows would learn alike and waste the rank.
#
# Two cautions. Unlike the remedies above, LoRA **changes what is learnt**. And it does not remove the activations,
# because backward must still pass through every layer to reach the earliest pair.
#
# ### Use each gradient as it arrives
#
# Backward finishes the last layer's gradient first. That gradient then sits idle until the first layer's is done. A hook
# lets us use it at once, and free it. Here is plain SGD done that way.


# %%
def deep_mlp():
    torch.manual_seed(0)
    layers = (layer for _ in range(12) for layer in (nn.Linear(256, 256), nn.Tanh()))
    return nn.Sequential(*layers).to(device)


@torch.no_grad()
def descend(p):  # called when p.grad is complete, even if several layers share p
    p -= 0.1 * p.grad
    p.grad = None


usual, eager = deep_mlp(), deep_mlp()
optimizer = torch.optim.SGD(usual.parameters(), lr=0.1)
handles = [p.register_post_accumulate_grad_hook(descend) for p in eager.parameters()]

with measure() as after:
    after.include(usual)
    usual(x[:, :256]).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
with measure() as during:
    during.include(eager)
    eager(x[:, :256]).square().sum().backward()
for handle in handles:
    handle.remove()

for p, q in zip(usual.parameters(), eager.parameters(), strict=True):
    assert torch.allclose(p, q, atol=1e-6)
assert during.peak < 0.65 * after.peak
views.timelines(
    {"step after backward": after, "step during backward": during},
    title="A gradient that is used at once need not wait for the others",
)

# %% [markdown]
# The same weights come out, and one whole copy has gone. For momentum or Adam, the hook must step a real optimizer that
# lasts from one backward to the next. You give up whatever needs all the gradients together: clipping by the global norm,
# accumulation, and the gradient scaler of [lesson 05](05_mixed_precision.ipynb).
#
# ### Keep it on the host
#
# The computer's own memory, the **host**, is usually much larger than the card's. A tensor that forward and backward never
# read can live there. The best weights so far are one example. An exponential moving average (EMA) of the weights, kept
# for evaluation, is another.
#
# `workloads.observe` is the meter that the checks use. It tells host from device even with no GPU.

# %%
model = deep_mlp()
copies = {
    "p.detach().clone()": lambda: [p.detach().clone() for p in model.parameters()],
    "p.detach().cpu()": lambda: [p.detach().cpu() for p in model.parameters()],
}
observed = {name: workloads.observe(copy, model) for name, copy in copies.items()}
for name, run in observed.items():
    print(f"{name:20} device {format_bytes(run.peak)}, host {format_bytes(run.host_peak)}")
assert observed["p.detach().clone()"].peak == 2 * observed["p.detach().cpu()"].peak

# %% [markdown]
# Two things go wrong with such copies, and neither raises an error.

# %%
p = nn.Parameter(torch.ones(4))  # on the host already
print("a copy with no detach carries a graph:", p.to("cpu", copy=True).requires_grad)
print(".cpu() of a host tensor is no copy:   ", p.detach().cpu().data_ptr() == p.data_ptr())

# %% [markdown]
# And keep an average in float32, whatever the model's dtype. It moves in tiny steps, and
# [lesson 05](05_mixed_precision.ipynb) showed that 16 bits round those away.
#
# Offloading costs time, because every byte crosses a link that is far slower than the card's own memory. It suits what you
# touch rarely. Optimizer state can go to the host too, and so can activations, with `torch.autograd.graph.save_on_cpu()`,
# but those make the trip on every step.
#
# ## All of it, at real size
#
# Here is the 7B model of lesson 02 on fake tensors, with one sequence of 4,096 tokens. Each bar adds one remedy to those
# above it, except that LoRA replaces the step during backward. The weights are in bfloat16 throughout. That is safe once
# they are frozen, but trained ones lose their smallest updates.
#
# **Predict:** how many does it take to reach an 80 GB card?

# %%
size = workloads.sizing.size
recipe, ladder = {"batch": 1, "length": 4096}, {}
for name, change in {
    "bf16 weights, AdamW": {"precision": "bf16 weights", "fused_attention": False},
    "+ fused attention": {"fused_attention": True},
    "+ checkpointing": {"checkpointing": True},
    "+ step during backward": {"step_in_backward": True},
    "LoRA, rank 16, instead": {"step_in_backward": False, "lora_rank": 16},
    "+ loss in 8 chunks": {"loss_chunks": 8},
}.items():
    recipe |= change
    ladder[name] = size("7B", **recipe)

for name, usage in ladder.items():
    print(f"{name:24} {usage.peak / GiB:5.1f} GiB   {views.sizing.verdict(usage.peak)}")
gib = [usage.peak / GiB for usage in ladder.values()]
assert gib[0] > 80 > gib[1] == gib[2] > gib[3] > 24 > 16 > gib[4] > gib[5] > 0.85 * 16
scores = 32 * 32 * 4096**2 * 2  # layers x heads x length x length, at 2 bytes each
assert scores > ladder["bf16 weights, AdamW"].at_peak.by_role["activations"] / 2
assert size("7B", **recipe | {"checkpointing": False}).peak > 24 * GiB
views.sizing.cards(ladder, "7B: from too large for 80 GB to a tight fit on 16 GB")

# %% [markdown]
# One, because at this length the scores were most of the activations. Checkpointing then seems to do nothing, since the
# peak has moved into the optimizer. It pays later: without it, the last bar would not fit on 24 GB.
#
# As in lesson 02, these figures count tensors only, so more than 85% of a card is "tight".
# What remains is the weights themselves. To go lower you must store them in 8 or 4 bits, choose a smaller model, or
# [shard](11_sharding.ipynb) them over several cards.
#
# **Try it.** Switch to GPT-2, whose vocabulary is large for its width, with a batch of 16. Which one switch saves the most?
# How long a sequence can 7B with LoRA take on 24 GB?


# %%
def will_it_fit(
    model="7B",
    batch=1,
    length=4096,
    precision="bf16 weights",
    optimizer="AdamW",
    lora_rank=16,
    loss_chunks=8,
    checkpointing=True,
    fused_attention=True,
    step_in_backward=False,
):
    settings = dict(locals())
    return views.sizing.cards({f"{model}, {batch} x {length}": size(**settings)})


views.explore(
    will_it_fit,
    model=workloads.sizing.MODELS,
    batch=[1, 2, 4, 8, 16, 32],
    length=[512, 1024, 2048, 4096, 8192, 16384, 32768],
    precision=workloads.sizing.PRECISIONS,
    optimizer=workloads.sizing.OPTIMIZERS,
    lora_rank=[0, 4, 16, 64],
    loss_chunks=[1, 4, 8, 16],
    checkpointing=[False, True],
    fused_attention=[False, True],
    step_in_backward=[False, True],
)

# %% [markdown]
# ## On a real GPU
#
# You can forbid attention's silent fallback. Name the kernels that you accept, and a call that none of them can serve raises an
# error. On a GPU, the flash kernel needs 16-bit inputs, and the memory-efficient one takes float32 too.

# %%
from torch.nn.attention import SDPBackend, sdpa_kernel

if device.type == "cuda":
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
    meter, _ = one_pass(fused, loss_in_chunks)
print(f"no fallback, and the meter's peak is {format_bytes(meter.peak)}")
if device.type == "cuda":
    rise = torch.cuda.max_memory_allocated() - before
    print(f"max_memory_allocated rose by {format_bytes(rise)}")

# %% [markdown]
# ## Checklist
#
# | the peak is mostly | try | it costs |
# |---|---|---|
# | length x length | fused attention, and check that it did not fall back | nothing |
# | tokens x vocabulary | the loss in chunks | at most one more product |
# | any other wide middle | pieces, each in a checkpoint | one more forward |
# | gradients | a step during backward | global clipping and accumulation |
# | gradients and optimizer state | freezing, or LoRA | a different result |
# | a copy that you rarely read | the host, detached and in float32 | transfer time |
#
# After each change, compare the gradient with the plain one on a small case, and measure again: the peak has probably moved.
#
# **Now practise:** [sheet 07](../exercises/07_large_tensors/ex07_large_tensors.ipynb).
#
# **Next:** [08. The allocator](08_allocator.ipynb) explains the memory that is not in any tensor.
