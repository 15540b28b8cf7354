# %% [markdown]
# # 13. Capstone: how to rescue a training run
#
# Until now, each lesson's title told you what was wrong. Real scripts have no title, and more than one fault. In this lesson
# you will rescue a character transformer from start to finish, and learn an order of work:
#
# - test what must be true of any correct run, before you trust its loss;
# - freeze a plain version as an oracle, and judge every change by **gates**;
# - make it fit, one measured change at a time;
# - stop it, resume it and spread it over two ranks, with nothing changed but the hardware.
#
# The sheet then hands you another script, with other faults.
#
# **Time:** about 35 minutes, and two hours for the sheet. No GPU is needed.

# %%
import contextlib
import io
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import trainfit
from trainfit import format_bytes, measure, ranks, views, workloads

device = trainfit.device()
torch.backends.cudnn.allow_tf32 = False  # we will compare gradients to many digits

text = " ".join(workloads.prose().split()).encode("ascii", "ignore")
data = torch.tensor(list(text), dtype=torch.uint8) - ord(" ")
CHARACTERS, CONTEXT, WIDTH, HEADS, ROWS = 95, 128, 32, 4, 16
CARD = 6 * 2**20


def batch(step):
    """Each step has its own passages from Python's reference manual, and the characters that follow."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(data) - CONTEXT, (ROWS, 1), generator=generator)
    passages = data[starts + torch.arange(CONTEXT + 1)].long().to(trainfit.device())
    return passages[:, :-1], passages[:, 1:]


# %% [markdown]
# ## The handover
#
# > It predicts the next character, and it learns amazingly fast. It just needs to fit on the 6 MiB card.
#
# Here is the model. A small convolution mixes each character with its neighbours, and two attention blocks do the rest. Read
# it as you would a colleague's code. Can you see anything wrong?


# %%
def written_out(q, k, v):
    future = q.new_full((q.shape[2], q.shape[2]), -math.inf).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[3]) + future).softmax(dim=-1) @ v


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH)
        wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

    def forward(self, h):
        q, k, v = self.qkv(h).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        h = h + self.mix(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return h + self.mlp(h)


class Neighbours(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.padding, self.conv = padding, nn.Conv1d(WIDTH, WIDTH, kernel_size=5)

    def forward(self, h):
        return h + self.conv(F.pad(h.mT, self.padding)).mT


class Writer(nn.Module):
    def __init__(self, padding=(2, 2), attend=written_out, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.neighbours = nn.Embedding(CHARACTERS, WIDTH), Neighbours(padding)
        self.blocks = nn.ModuleList(Block(attend) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))
        self.recompute = recompute
        self.to(trainfit.device())

    def forward(self, tokens):
        h = self.neighbours(self.embed(tokens))
        for block in self.blocks:
            h = checkpoint(block, h, use_reentrant=False) if self.recompute else block(h)
        return self.head(h)


def loss_of(model, tokens, targets):
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


# %% [markdown]
# ## 1. Reproduce it, and change nothing
#
# Get the failure on demand, with a fixed seed, in seconds. Every later step depends on being able to try again cheaply.

# %%
with measure(CARD) as crashed:
    try:
        loss_of(Writer(), *batch(0)).backward()
    except torch.OutOfMemoryError as error:
        print(error)
assert crashed.usage.refused and crashed.peak_phase == "forward"
views.timeline(crashed, "It dies in the first forward pass")

# %% [markdown]
# The urge now is to cut the batch and go home. Resist it: a wrong run that fits is worse than one that crashes, because it
# produces results. First see it train with the limit off. At work that means fewer rows, or an hour on a larger card.


# %%
def train(model, optimizer, steps, micro_batch=ROWS):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(backward(model, *batch(step), micro_batch))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses


def backward(model, tokens, targets, micro_batch):
    total = 0.0
    for xs, ys in zip(tokens.split(micro_batch), targets.split(micro_batch), strict=True):
        loss = loss_of(model, xs, ys) * len(xs) / len(tokens)  # right while every row is full
        loss.backward()
        total += loss.item()
    return total


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.015)


@torch.no_grad()
def write(model, prompt="The value of the ", length=80):
    tokens, rng = [ord(c) - ord(" ") for c in prompt], torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device))[0, -1].cpu()
        tokens.append(torch.multinomial((logits / 0.6).softmax(dim=0), 1, generator=rng).item())
    return "".join(chr(token + ord(" ")) for token in tokens)


inherited = Writer()
inherited_losses = train(inherited, adamw(inherited), range(40))
assert inherited_losses[-1] < 0.3
print(f"loss {inherited_losses[0]:.2f} at first, and {inherited_losses[-1]:.2f} after 40 updates")
print(write(inherited))

# %% [markdown]
# A loss that low says that the model is nearly certain of every next character, after 40 updates. Yet it cannot write. A
# result that is too good is a symptom like any other.
#
# ## 2. Test what must be true
#
# You have no correct version to compare with yet. But some things hold for *every* correct language model, and each takes a
# few lines to test:
#
# - Untrained, it is guessing, so its loss is near the logarithm of the number of characters.
# - Every parameter gets a gradient.
# - One row's output does not depend on another row.
# - The output at a position does not depend on **later** positions.
#
# **Predict:** which fails?


# %%
def reach(model, layer, position=20):
    """How much the output of `layer` at one position changes with each nearby character."""
    tokens, seen = batch(0)[0][:1, :32].repeat(10, 1), []
    for row, offset in enumerate(range(-4, 5), start=1):
        tokens[row, position + offset] = (tokens[row, position + offset] + 1) % CHARACTERS
    with layer.register_forward_hook(lambda _, __, out: seen.append(out)), torch.no_grad():
        model(tokens)
    return (seen[0][1:, position] - seen[0][0, position]).norm(dim=1).tolist()


def invariants(model):
    tokens, targets = (part[:4] for part in batch(0))
    loss = loss_of(model, tokens, targets)
    loss.backward()
    gradients = [p.grad for p in model.parameters()]
    return {
        "starts by guessing": abs(loss.item() - math.log(CHARACTERS)) < 0.5,
        "all parameters learn": all(g is not None and g.any() for g in gradients),
        "rows are independent": torch.allclose(model(tokens)[:1], model(tokens[:1]), atol=1e-4),
        "cannot see ahead": max(reach(model, model.head)[5:]) < 1e-4,
    }


suspect = Writer()
verdicts = invariants(suspect)
assert [name for name, holds in verdicts.items() if not holds] == ["cannot see ahead"]
verdicts

# %% [markdown]
# The model sees the answer. Attention's mask is the obvious suspect, but do not guess. **Narrow it down**: apply the same test to each
# layer in turn, and find the first that fails.

# %%
layers = {"embed": suspect.embed, "neighbours": suspect.neighbours, "block 0": suspect.blocks[0]}
reaches = {name: reach(suspect, layer) for name, layer in layers.items()}
assert max(reaches["embed"][5:]) == 0 < reaches["neighbours"][5]
views.lines(
    reaches,
    x=range(-4, 5),
    title="Right of 0 is the future, and it gets in at the convolution",
    xlabel="which character was changed, counted from the one being read",
    ylabel="change in the layer's output",
)

# %% [markdown]
# The mask was innocent. The convolution pads two places on each side, so it reads two characters ahead, and the first of those
# is the target. All four places belong on the left.

# %%
CAUSAL = (4, 0)
verdicts = invariants(Writer(CAUSAL))
assert all(verdicts.values())
verdicts

# %% [markdown]
# ## 3. Freeze an oracle, and set the gates
#
# Now there is a version that is plain, too large and *right*. Keep it, and never optimise it. It is the **oracle**. From here
# on, a change must alter the cost and nothing else, so write down what that means before you start:
#
# | gate | passes when |
# |---|---|
# | gradient | it is within 0.1% of the oracle's |
# | memory | the peak is at most a quarter of the oracle's |
# | arithmetic | the FLOPs are at most 1.4 times the oracle's |
# | resume | a stopped and resumed run equals an uninterrupted one |
# | ranks | two ranks get the oracle's gradient, with one synchronisation per update |
#
# No gate asks for a low loss. You have just seen a fault lower it.


# %%
def attempt(micro_batch=ROWS, context=CONTEXT, **options):
    """One update's gradient, and the meter that watched it."""
    tokens, targets = (part[:, :context] for part in batch(0))
    with measure(flops=True) as meter:
        model = Writer(CAUSAL, **options)
        backward(model, tokens, targets, micro_batch)
    return flat_gradient(model), meter


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()


wanted, oracle = attempt()


def gates(gradient, meter):
    error = ((gradient - wanted).norm() / wanted.norm()).item()
    peak, flops = meter.peak / oracle.peak, meter.flops / oracle.flops
    limits = {"gradient": error < 1e-3, "memory": peak <= 0.25, "arithmetic": flops <= 1.4}
    failed = [gate for gate, passes in limits.items() if not passes]
    verdict = f"fails {' and '.join(failed)}" if failed else "passes"
    return f"error {error:5.1%}, peak {peak:.2f}, FLOPs {flops:.2f}: {verdict}"


# %% [markdown]
# ## 4. Read the peak, then change one thing
#
# Ask the meter what the peak is made of, and which lines made it.

# %%
print(oracle)

assert oracle.by_role["activations"] > oracle.peak / 2
assert "softmax" in str(next(iter(oracle.by_line)))

# %% [markdown]
# The role chooses the remedy.
#
# | most of the peak is | try | lesson |
# |---|---|---|
# | something that grows from step to step, or outlives its use | find what holds it | [03](03_out_of_memory.ipynb) |
# | activations, from many rows | accumulation | [04](04_accumulation.ipynb) |
# | activations, from many layers | checkpointing, or 16 bits | [06](06_checkpointing.ipynb), [05](05_mixed_precision.ipynb) |
# | one huge tensor | a fused or chunked operation | [07](07_large_tensors.ipynb) |
# | weights, gradients and optimizer state | freezing, or sharding | [07](07_large_tensors.ipynb), [11](11_sharding.ipynb) |
# | reserved, but not allocated | steadier shapes, or allocator settings | [08](08_allocator.ipynb) |
#
# Ours is activations, and the largest line is the attention matrix. Here are five candidates.
#
# **Predict:** which of them pass the first three gates?


# %%
def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


attempts = {
    "a quarter of the context": attempt(context=CONTEXT // 4),
    "checkpoints": attempt(recompute=True),
    "fused attention, as pasted": attempt(attend=F.scaled_dot_product_attention),
    "fused attention, causal": attempt(attend=fused),
    "that, and 4 rows at a time": attempt(attend=fused, micro_batch=4),
}
for name, result in attempts.items():
    print(f"{name:28}{gates(*result)}")
assert [gates(*result).endswith("passes") for result in attempts.values()] == [False] * 4 + [True]
assert ["gradient" in gates(*result) for result in attempts.values()] == [1, 0, 1, 0, 0]
assert [meter.peak <= CARD for _, meter in attempts.values()] == [1, 0, 0, 0, 1]

meters = {"the oracle": oracle} | {name: meter for name, (_, meter) in attempts.items()}
views.roles(meters, "Two fit the card, and only the last keeps the gradient too", budget=CARD)

# %% [markdown]
# The first fits, by learning a different task. The third left out `is_causal=True`, and so lets the future back in. Both run
# without a murmur, and the gradient gate caught both at once. That is why you change **one thing at a time** and run every gate
# after it: when one fails, you know which change to blame.
#
# Checkpoints are correct but not enough, since one of only two blocks is still half the model. Fused attention with
# accumulation is enough, and costs little arithmetic. Stop as soon as every gate passes: each further change is one more
# thing that can be wrong.
#
# **Try it.** Can you pass without fused attention? What is the largest micro-batch that passes with everything on?


# %%
def what_if(micro_batch=16, fused_attention=False, checkpoints=False):
    attend = fused if fused_attention else written_out
    gradient, meter = attempt(micro_batch, attend=attend, recompute=checkpoints)
    return views.timeline(meter, gates(gradient, meter), budget=oracle.peak // 4)


views.explore(
    what_if, micro_batch=[1, 2, 4, 8, 16], fused_attention=[False, True], checkpoints=[False, True]
)

# %% [markdown]
# ## 5. Pull the plug
#
# A checkpoint that has never been loaded is a hope. To test one, run a few updates straight through. Then run them again with a
# stop in the middle, going on with *new* objects and only the saved bytes, as a new process would.
#
# **Predict:** if only the weights are saved, which is the first loss to differ?


# %%
def fresh():
    model = Writer(CAUSAL, fused)
    return {"model": model, "optimizer": adamw(model)}


straight = train(*fresh().values(), range(12))
before_stop = fresh()
train(*before_stop.values(), range(5))


def resumed(*names):
    file, parts = io.BytesIO(), fresh()
    torch.save({name: before_stop[name].state_dict() for name in names}, file)
    for name, state in torch.load(io.BytesIO(file.getvalue())).items():
        parts[name].load_state_dict(state)
    losses = train(*parts.values(), range(5, 12))
    return [abs(mine - theirs) for mine, theirs in zip(losses, straight[5:], strict=True)]


gaps = {"weights only": resumed("model"), "weights and optimizer": resumed("model", "optimizer")}
first, second, *later = gaps["weights only"]
assert first < min(second, 1e-4) and max(later) > 1e-3
assert max(gaps["weights and optimizer"]) < 1e-4
views.lines(
    {name: [max(gap, 1e-7) for gap in values] for name, values in gaps.items()},
    x=range(6, 13),
    logy=True,
    title="Stopped after update 5. Without Adam's state, 6 agrees and 7 does not",
    xlabel="update",
    ylabel="gap to the uninterrupted loss\n(none is drawn as 1e-7)",
)

# %% [markdown]
# The *second* after the stop. The first loss depends only on the weights and the batch, so a test of one step would have
# passed. When two runs differ, the **first** difference names the culprit:
#
# | first to differ | what was not restored |
# |---|---|
# | the batch | the order of the data, or the place in it |
# | the loss, on the same batch | the weights, or a random generator |
# | the learning rate | the scheduler |
# | only the next weights | the optimizer |
#
# This run is an easy one: it has no schedule and no dropout, and its batch is a function of the step.
# [Lesson 09](09_data_and_seeds.ipynb) has the full list. Whatever you test, choose awkward cases: a stop at an odd moment,
# pieces of unequal size, a last batch that is short. Faults hide behind round numbers.
#
# ## 6. Only now, add a rank
#
# Several processes make every fault harder to see, so they come last. The oracle is still the same one. Each rank takes half
# the rows, four at a time, and synchronises in its last backward pass alone.


# %%
def on_each_rank():
    model = DistributedDataParallel(Writer(CAUSAL, fused))
    rank, size = dist.get_rank(), dist.get_world_size()
    pieces = list(zip(*(part[rank::size].split(4) for part in batch(0)), strict=True))
    for number, piece in enumerate(pieces, start=1):
        with contextlib.nullcontext() if number == len(pieces) else model.no_sync():
            (loss_of(model, *piece) / len(pieces)).backward()
    return flat_gradient(model)


for rank in ranks.run(on_each_rank, size=2):
    error = ((rank.result - wanted).norm() / wanted.norm()).item()
    sent = sum(call.bytes for call in rank.collectives if call.name == "all_reduce")
    assert error < 1e-3 and round(sent / wanted.nbytes) == 1
    print(f"rank {rank.rank}: error {error:.1%}, {sent / wanted.nbytes:.0f} synchronisation")

# %% [markdown]
# Both match the oracle, which is a stronger claim than that they match each other.
#
# ## 7. The real run
#
# All five gates pass. Run two whole updates on the card, so that Adam's state is counted. On a GPU, confirm
# with CUDA's own count. Then let it train.

# %%
if device.type == "cuda":
    torch.cuda.reset_peak_memory_stats()
with measure(CARD) as meter:  # this would raise if it did not fit
    rescued, optimizer = fresh().values()
    losses = train(rescued, optimizer, range(2), micro_batch=4)
print(f"peak {format_bytes(meter.peak)}, from {format_bytes(oracle.peak)}")
if device.type == "cuda":
    print(f"max_memory_allocated {format_bytes(torch.cuda.max_memory_allocated())}")

losses += train(rescued, optimizer, range(2, 240), micro_batch=4)
print(write(rescued))

shares = data.bincount() / len(data)
by_frequency = torch.special.entr(shares).sum().item()
assert inherited_losses[-1] < 1 < losses[-1] < by_frequency - 0.8
views.lines(
    {"rescued": losses, "inherited": inherited_losses},
    title="The honest run has the higher loss",
    xlabel="update",
    ylabel="training loss",
    level=("knowing only how common each character is", by_frequency),
)

# %% [markdown]
# After so little training it is no author, but most of those are words from the manual, and it earned them.
#
# ## 8. Write it down
#
# A rescue ends with a short note, so that the next person need not repeat it. It blames nobody, and says what is now in doubt.
#
# > **Cause.** The run kept 16 rows of attention matrices, and did not fit. Separately, the convolution read two characters ahead.
# >
# > **Evidence.** Changing the next character changed the logits. It no longer does. With fused attention and 4 rows at a time,
# > the peak is under a quarter of what it was, and the gradient is within 0.1% of the plain one.
# >
# > **Impact.** Every earlier loss and checkpoint is invalid. The memory changes alter no result.
# >
# > **Why nobody noticed.** The fault lowered the loss, and nobody read a sample.
# >
# > **Prevention.** The four invariants and five gates run on every change. Not tested: 16-bit training, and more than two ranks.
#
# ## Checklist
#
# - Can you reproduce the failure in seconds?
# - Have you tested what must be true of any correct run, and looked at its output?
# - Is there a plain oracle that you have promised not to optimise?
# - Did you read the peak before choosing a remedy, and run every gate after each change?
# - Do your tests use awkward sizes and awkward moments?
# - Does your note say which earlier results are now in doubt?
#
# **Now practise:** [sheet 13](../exercises/13_capstone/ex13_capstone.ipynb) is a rescue of your own.
#
# **Next:** your own script. `trainfit doctor train.py` runs it, and names the silent mistakes that it can see.
