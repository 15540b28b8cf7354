# %% [markdown]
# # 05. Mixed precision: half the bytes, the same training
#
# A float32 number takes four bytes, and most of a network can get by on two. In this lesson you will
#
# - see what each 16-bit format gives up, and break training with both;
# - use autocast to halve the activations, and learn when it *raises* memory;
# - keep float16 gradients alive with a loss scale, and track down a NaN.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed.

# %%
import contextlib
import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import benchmark

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
pixels, labels = (tensor.to(device) for tensor in workloads.digits())
x, y = pixels[:256], labels[:256]


def mlp(width=64, depth=3):
    torch.manual_seed(0)
    layers = [nn.Linear(64, width), nn.GELU()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(width, 10)).to(device)


def batches(count, rows=64):
    pieces = zip(pixels[:1536].split(rows), labels[:1536].split(rows), strict=True)
    return itertools.islice(itertools.cycle(pieces), count)


# %% [markdown]
# ## The obvious way
#
# `model.half()` turns every weight into float16. Gradients, activations and optimizer state follow, so everything
# halves. Let us train.

# %%
model = mlp().half()
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x.half()), y)
    loss.backward()
    optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters())
    ruined = (~weights.isfinite()).float().mean().item()
    print(f"step {step}: loss {loss.item():.2f}, then {ruined:.0%} of the weights are inf or NaN")
assert loss.isnan()

# %% [markdown]
# One step destroyed the model, and nothing was raised. To see why, look at what was given up.
#
# ## Range and precision
#
# A floating-point number has a sign, an exponent and a fraction. The exponent's bits set the **range**: how large or
# small it can be. The fraction's bits set the **precision**: how many digits it keeps. There are two ways to fit that
# into 16 bits.

# %%
formats = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
print(f"{'':9}{'bytes':>6}{'smallest':>11}{'largest':>13}{'next after 1':>15}")
for name, dtype in formats.items():
    info = torch.finfo(dtype)
    smallest = info.smallest_normal * info.eps
    print(f"{name:9}{dtype.itemsize:6}{smallest:11.0e}{info.max:13.5g}{1 + info.eps:15.7f}")
assert torch.finfo(torch.float16).max == 65504

torch.manual_seed(0)
sizes = torch.logspace(-10, 7, 120, dtype=torch.float64)
exact = sizes[:, None] * (1 + 0.3 * torch.rand(120, 500, dtype=torch.float64))
views.lines(
    {
        name: (exact.to(dtype) / exact - 1).abs().clamp(max=1).mean(dim=1).tolist()
        for name, dtype in formats.items()
    },
    x=sizes.tolist(),
    title="float16 is finer in the middle. bfloat16 has no cliffs",
    xlabel="size of the number",
    ylabel="relative rounding error (1 = lost)",
    logx=True,
    logy=True,
)

# %% [markdown]
# **float16** keeps about three digits, between two cliffs. Small numbers **underflow** to zero, and anything much past
# 65,504 **overflows** to infinity. **bfloat16** has float32's range, and pays for it with about one digit of precision.
#
# That explains the ruined weights. Adam divides by the root of the squared gradient, plus `1e-8` to be safe. In float16 a small
# gradient's square is zero, and so is the safety term.

# %%
gradient, safety = torch.tensor([1e-4, 1e-8], dtype=torch.float16)
print("update in float16:", (gradient / ((gradient * gradient).sqrt() + safety)).item())
assert gradient * gradient == 0 and safety == 0

# %% [markdown]
# bfloat16 has no such cliff, so why not cast the model to that? **Predict:** start a bfloat16 weight at 1, and add 0.001
# to it a thousand times. Where does it end?

# %%
for name in ("float32", "bfloat16"):
    weight = torch.ones((), dtype=formats[name])
    for _ in range(1000):
        weight += 0.001
    print(f"{name}: {weight.item():.3f}")
assert weight == 1

# %% [markdown]
# Where it began. Each sum rounds back to 1. Training is just this, many small updates to larger weights, so **the
# weights must stay in float32**. An activation is different: it is used once, and its rounding does not pile up.
#
# ## Autocast chooses for each operation
#
# That is **automatic mixed precision** (AMP). You cast nothing. Inside a `torch.autocast` block, PyTorch follows two
# lists. Matrix products and convolutions run on 16-bit copies of their inputs, and delicate operations run in float32.

# %%
model = mlp()
with measure():  # in here, a CPU follows the same lists of operations as CUDA
    with torch.autocast(device.type, dtype=torch.bfloat16):
        logits = model(x)
        seen = {
            "linear": logits,
            "gelu": F.gelu(logits),
            "softmax": logits.softmax(dim=1),
            "layer_norm": F.layer_norm(logits, [10]),
            "sum": logits.sum(),
            "cross_entropy": F.cross_entropy(logits, y),
        }
    seen["cross_entropy"].backward()
seen |= {"a weight": model[0].weight, "its gradient": model[0].weight.grad}
for name, tensor in seen.items():
    print(f"{name:14}{tensor.dtype}")
assert [name for name in seen if seen[name].dtype != torch.float32] == ["linear", "gelu"]

# %% [markdown]
# GELU is on neither list, so it follows its input. Three details matter:
#
# - **The block covers the forward pass and the loss.** Backward goes outside, and reuses the formats that forward chose.
# - **Take the device type from a tensor or a device.** `autocast("cuda")` does nothing to tensors on a CPU. At most you
#   get a warning.
# - **Name the dtype.** The default is float16 on CUDA and bfloat16 on a CPU. A CPU also has lists of its own, which
#   leave softmax, layer norm and sums in 16 bits.
#
# **Predict:** it seems tidier to put one block around the whole training loop. Which of these four runs learn?


# %%
def bf16():
    return torch.autocast(device.type, dtype=torch.bfloat16)


def train(around_forward=contextlib.nullcontext, weights=torch.float32):
    model, losses = mlp(depth=2).to(weights), []
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
    for xs, ys in batches(16 * 24):
        optimizer.zero_grad()
        with around_forward():
            loss = F.cross_entropy(model(xs.to(weights)).float(), ys)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses).view(16, 24).mean(dim=1).tolist()


curves = {"float32": train(), "autocast around forward": train(bf16)}
curves["bfloat16 weights"] = train(weights=torch.bfloat16)
with bf16():
    curves["autocast around the loop"] = train()

full, mixed, cast, frozen = (curve[-1] for curve in curves.values())
assert abs(mixed / full - 1) < 0.03 and cast > 1.2 * full and abs(frozen - 2.3) < 0.05
views.lines(
    curves, title="Only autocast around the forward pass keeps up", xlabel="epoch", ylabel="loss"
)

# %% [markdown]
# Autocast around the forward pass lies on top of float32. The bfloat16 weights lag, because many of their updates round
# away. And the tidy version never learns. Autocast makes its 16-bit copy of each weight once, and keeps it until the
# outermost block ends. The optimizer moved the real weights, while every forward pass read the first copies.
#
# ## What it saves
#
# **Predict:** does autocast halve the peak of both of these? One is a narrow model on many rows, and the other a wide
# model on few.


# %%
def two_passes(width, rows, around_forward):
    """Two micro-batches, so that the second forward pass runs with the gradients in place."""
    with measure() as meter:
        model = mlp(width, depth=5)
        for xs, ys in batches(2, rows):
            with around_forward():
                loss = F.cross_entropy(model(xs), ys)
            loss.backward()
    return meter


peaks = {
    f"{shape}, {name}": two_passes(width, rows, around_forward)
    for shape, width, rows in [("narrow", 64, 1536), ("wide", 384, 8)]
    for name, around_forward in [("float32", contextlib.nullcontext), ("autocast", bf16)]
}
narrow, narrow_amp, wide, wide_amp = (meter.peak for meter in peaks.values())
assert narrow_amp < 0.62 * narrow and wide_amp > 1.05 * wide
views.roles(peaks, "Autocast shrinks activations, and makes a weight-heavy model larger")

# %% [markdown]
# Only activations shrink. Weights, gradients and optimizer state are still float32, and the 16-bit copies of the weights
# come on top. Backward needs them, so the figure counts them as activations. As with accumulation, look at what the peak
# is made of first. If it is weights and state, you need [lesson 07](07_large_tensors.ipynb).
#
# If your GPU computes in bfloat16, as NVIDIA's do from the A100 and the RTX 30 series on, that block is all you need.
# Older cards, such as the T4 and the V100, are fast only in float16. Then there are two cliffs to stay away from.
#
# ## The lower cliff: scale the loss
#
# Backward passes gradients from layer to layer in the format that forward used. They are small, because the loss is a
# mean. Let us collect them in float32, with our rows weighted as if they were part of a batch of 262,144, which is an
# ordinary count of tokens for a language model.

# %%
SHARE = len(x) / 262_144


def all_gradients():
    model, hidden, outputs = mlp(), x, []
    for layer in model:
        hidden = layer(hidden)
        outputs.append(hidden)
    gradients = torch.autograd.grad(F.cross_entropy(hidden, y), [*outputs, *model.parameters()])
    return torch.cat([gradient.flatten() for gradient in gradients])


flowing = all_gradients()
assert ((SHARE * flowing).half() == 0).float().mean() > 0.2
views.precision.magnitudes(
    {"as they are": SHARE * flowing, "with the loss times 65,536": SHARE * flowing * 2**16},
    title="Scaling the loss slides every gradient into float16's range",
)

# %% [markdown]
# Many fall off the left, while the right of the range stands empty. So multiply the loss by a large **scale**. By the
# chain rule, every gradient is multiplied too. They arrive in `.grad`, which is float32, and there you can safely divide
# the scale out again.


# %%
def gradient_in(dtype, scale=1.0, share=SHARE):
    model = mlp()
    with torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32):
        loss = share * F.cross_entropy(model(x), y)
    (loss * scale).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()]) / scale


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


wanted = gradient_in(torch.float32)
errors = {
    "float16": error(gradient_in(torch.float16), wanted),
    "float16, scaled": error(gradient_in(torch.float16, scale=2**16), wanted),
    "bfloat16": error(gradient_in(torch.bfloat16), wanted),
}
for name, size in errors.items():
    print(f"{name:16} gradient is off by {size:.2%}")
assert errors["float16"] > 0.1 and errors["float16, scaled"] < errors["bfloat16"] < 0.03

# %% [markdown]
# **Try it.** Find the lowest and the highest scale that give a good gradient. What does the batch size do to them?


# %%
def what_if(log2_scale=0, batch=262_144):
    scale, share = 2.0**log2_scale, len(x) / batch
    got = gradient_in(torch.float16, scale, share)
    verdict = "not finite"
    if got.isfinite().all():
        verdict = f"off by {error(got, gradient_in(torch.float32, share=share)):.2%}"
    scaled = {f"scale {scale:,.0f}": flowing * share * scale}
    return views.precision.magnitudes(scaled, f"The model's gradient is {verdict}")


views.explore(what_if, log2_scale=range(0, 41, 4), batch=[256, 8192, 262_144, 4_194_304])

# %% [markdown]
# The window is wide, but it moves with the model, the batch and the stage of training. `GradScaler` finds it by trial:
#
# | call | does |
# |---|---|
# | `scaler.scale(loss)` | multiplies the loss by the current scale |
# | `scaler.step(optimizer)` | divides the gradients by it, then steps, **unless any holds an infinity or a NaN** |
# | `scaler.update()` | halves the scale after a skip, and doubles it after `growth_interval` good steps in a row |
#
# Here it starts far too high, and grows every 10 steps in place of the usual 2,000, so that you can watch.

# %%
model = mlp()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**26, growth_interval=10)
history = [scaler.get_scale()]
for xs, ys in batches(100):
    optimizer.zero_grad()
    with torch.autocast(device.type, dtype=torch.float16):
        loss = F.cross_entropy(model(xs), ys)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    history.append(scaler.get_scale())

assert loss < 1 and history[3] == 2**23 and any(a < b for a, b in itertools.pairwise(history))
assert torch.amp.GradScaler(device.type).get_growth_interval() == 2000
views.precision.scales(history, "The scaler backs off at each overflow, then tries higher again")

# %% [markdown]
# A skipped step is normal. It costs one batch, and leaves the weights and the optimizer untouched. A scale that falls
# and *keeps* falling is not normal: something makes NaN at any scale.
#
# Older code spells these `torch.cuda.amp.autocast` and `torch.cuda.amp.GradScaler`. Both are deprecated.
#
# ### What the scaler changes in your loop
#
# Between backward and the step, `.grad` is not the gradient. **Predict:** if you clip there to a norm of 1, what is the
# norm that the optimizer gets?

# %%
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler(device.type)
with torch.autocast(device.type, dtype=torch.float16):
    loss = F.cross_entropy(model(x), y)
scaler.scale(loss).backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
scaler.step(optimizer)

applied = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
print(f"the optimizer got a gradient of norm {applied:.1e}")
assert abs(applied * 65_536 - 1) < 0.01

# %% [markdown]
# One over the scale, so training all but stops. The scaler brings three rules into a loop, and the sheet uses them all.
#
# - **To clip or log gradients**, first call `scaler.unscale_(optimizer)`. It divides them early, and `scaler.step` then
#   does not divide again. You may call it once per update.
# - **When accumulating**, scale every micro-batch's loss. Unscale, step and update once per window, so that all the
#   pieces carry the same scale. Clear the gradients even after a skip.
# - **A scheduler** does not know that a step was skipped. `scaler.step` does not tell you either, but you can compare
#   `scaler.get_scale()` before and after `update()`.
#
# ## The upper cliff: a NaN in the forward pass
#
# The scaler guards backward alone. If the *loss* is NaN in float16 and sound in float32, no scale will help. Most often an
# activation has overflowed. Here is a layer that compares rows by their dot products. It works until the values grow large.


# %%
class Similarity(nn.Module):
    def forward(self, rows):
        return rows @ rows.T


head = nn.Sequential(nn.ReLU(), Similarity(), nn.Softmax(dim=1))
rows = torch.full((2, 16), 100.0, device=device)


def report(layer, inputs, output):
    print(f"{type(layer).__name__:11}largest output {output.abs().max().item():,.0f}")


hooks = [layer.register_forward_hook(report) for layer in head]
with torch.autocast(device.type, dtype=torch.float16):
    assert head(rows).isnan().all()
for hook in hooks:
    hook.remove()

# %% [markdown]
# Hooks find the **first** layer whose output is not finite, and that is the one to mend. The softmax only turned its
# infinity into NaN. The true product is 160,000. **Predict:** which of these attempts gets it?

# %%
rows = rows.half()  # as they would come from an earlier layer
with torch.autocast(device.type, dtype=torch.float16):
    attempts = {"cast to float32": rows.float() @ rows.float().T}
    with torch.autocast(device.type, enabled=False):
        attempts["autocast off"] = rows @ rows.T
        attempts["autocast off, and cast"] = rows.float() @ rows.float().T
    with bf16():
        attempts["bfloat16"] = rows @ rows.T
for name, product in attempts.items():
    print(f"{name:24}{product[0, 0].item():,.0f}")
assert [p[0, 0].item() for p in attempts.values()] == [torch.inf, torch.inf, 160_000, 159_744]

# %% [markdown]
# A cast alone fails, because autocast casts straight back. Turning autocast off alone fails, because the inputs are
# already float16. Together they make a **float32 island**, which costs memory only for what is inside it.
#
# bfloat16 is finite, and off by 256. It is a good first thing to try, but an error of even 1 changes what a softmax gives, so check the
# loss and the gradients against float32. Clamping, or `nan_to_num`, hides the symptom and keeps the wrong numbers.
#
# Look at your constants too. `1e-8` is zero in float16, and a mask of `-1e9` does not fit. `-inf` exists in all three formats,
# and `torch.finfo(dtype)` gives each one's limits.
#
# ## Is it faster?
#
# Only on hardware with fast 16-bit arithmetic. Many CPUs are several times *slower* in 16 bits. A GPU's **tensor cores**
# are much faster, if the matrices are large enough to keep them busy. They like sizes that are multiples of 8, so pad a
# vocabulary of 50,257 to 50,264. Powers of two are not needed.
#
# The cards that have bfloat16 also have **TF32**, which rounds the inputs of a float32 product to float16's precision
# and keeps float32's range. It saves time and no memory, because the tensors stay float32. It is on by default for
# convolutions, and off for matrix products. With a GPU, this cell times float32, TF32 and float16.


# %%
def one_pass(model, xs, ys, dtype):
    with torch.autocast(device.type, dtype=dtype, enabled=dtype is not None):
        loss = F.cross_entropy(model(xs), ys)
    loss.backward()


print("TF32 for convolutions:", torch.backends.cudnn.allow_tf32)
print("TF32 for matrix products:", torch.get_float32_matmul_precision() != "highest")
if device.type == "cuda":
    print("native bfloat16:", torch.cuda.is_bf16_supported(including_emulation=False))
    model, xs, ys = mlp(1024, depth=6), x.repeat(64, 1), y.repeat(64)
    for name, precision, dtype in [
        ("float32", "highest", None),
        ("TF32", "high", None),
        ("float16", "highest", torch.float16),
    ]:
        torch.set_float32_matmul_precision(precision)
        torch.cuda.reset_peak_memory_stats()
        # Timer warms up, and waits for the GPU to finish. A bare clock does neither.
        timer = benchmark.Timer("run()", globals={"run": partial(one_pass, model, xs, ys, dtype)})
        seconds = timer.timeit(10).mean
        print(f"{name:8}{seconds * 1000:7.1f} ms {format_bytes(torch.cuda.max_memory_allocated())}")
else:
    print("No GPU here, so there is nothing to time.")

# %% [markdown]
# ## Checklist
#
# - Is the peak mostly activations? If not, autocast may raise it.
# - Are the weights still float32?
# - Does the block name its dtype, and cover the forward pass and the loss, and no more?
# - With float16: do you scale, unscale before clipping, step through the scaler and update it?
# - Does the scale settle, or keep falling?
# - For a NaN loss: which layer overflows first?
# - Have you compared one gradient with float32's?
#
# **Now practise:** [sheet 05](../exercises/05_mixed_precision/ex05_mixed_precision.ipynb).
#
# **Next:** [06. Checkpointing](06_checkpointing.ipynb) does not keep the activations at all.
