# %% [markdown]
# # 03. Out of memory: find the cause, then pick the cure
#
# Nearly every out-of-memory error (OOM) is one of two problems. Either something **leaks**, or a single step is **too big**.
# The cures have nothing in common. In this lesson you will
#
# - tell the two apart with one measurement;
# - reproduce the leaks that really leak, and acquit a famous one that does not;
# - catch an OOM and carry on, and learn the order in which to try fixes.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed.
#
# **If a job is down right now,** go straight to [the order of fixes](#The-order-in-which-to-try-fixes).

# %%
import gc
import traceback
import weakref

import torch
import torch.nn.functional as F
from IPython import get_ipython
from torch import nn

import trainfit
from trainfit import format_bytes, measure, views, workloads

device = trainfit.device()
pixels, labels = (tensor.to(device) for tensor in workloads.digits())
x, y, x_val, y_val = pixels[:512], labels[:512], pixels[512:1024], labels[512:1024]
many_x, many_y = x.repeat(8, 1), y.repeat(8)
KiB, MiB = 2**10, 2**20


def mlp(width=128):
    """With 512 rows, each of its six hidden results takes 256 KiB."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU()]
    layers += [nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)]
    return nn.Sequential(*layers).to(device)


# %% [markdown]
# ## A crash at step 5
#
# This loop trains, and notes a validation loss after each step. It runs on a pretend GPU of 8 MiB:
# `measure(budget=...)` raises a real OOM at the first tensor that does not fit. Read MiB as GiB and it could be yours.

# %%
with measure("8MiB") as crashed:
    model, history = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    try:
        for _ in range(100):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            history.append(F.cross_entropy(model(x_val), y_val))
    except torch.OutOfMemoryError as error:
        failed_line = traceback.extract_tb(error.__traceback__)[0].line
        print(f"step {len(history) + 1}, in `{failed_line}`:\n{error}")

assert len(history) == 4 and "history" not in failed_line
views.timeline(crashed, "Each step leaves something behind, until there is no room")

# %% [markdown]
# Read the message as three numbers: the **request** that failed, the card's **capacity**, and what was already
# **allocated**. Here the request is tiny and the card is full. So the line in the traceback is only the one that
# happened to ask last, and it is innocent. The useful question is who holds all the rest:

# %%
line, held = next(iter(crashed.by_line.items()))
assert held > crashed.peak / 2 and "history.append" in str(line)
print(f"{format_bytes(held)} of {format_bytes(crashed.peak)} was made by {line}")

# %% [markdown]
# `history` holds four little numbers. But a result computed from weights carries its **graph**, and the graph holds
# every activation that `backward()` would need. Nobody calls `backward()` on a validation loss, so nothing frees them.
#
# ## Leak, or too big?
#
# The test is the **floor**: the memory still in use when a step has ended. In a healthy loop it is flat. In a leaking
# loop it climbs, and a smaller batch or a larger card only postpones the crash.
#
# Let us try some suspects. Each runs one training step, and returns what the loop will keep in a list.


# %%
def trained_loss(model, retain_graph=False):
    loss = F.cross_entropy(model(x), y)
    loss.backward(retain_graph=retain_graph)
    return loss


def validation_loss(model):
    trained_loss(model)
    return F.cross_entropy(model(x_val), y_val)


def side_metric(model):
    hidden = model[:-1](x)
    F.cross_entropy(model[-1](hidden), y).backward()
    return hidden.square().mean()  # backward never came this way


def features(model):
    hidden = model[:-1](x)
    F.cross_entropy(model[-1](hidden), y).backward()
    return hidden.detach()


suspects = {
    "loss.item()": lambda model: trained_loss(model).item(),
    "the loss, after backward": trained_loss,
    "the loss, after retain_graph=True": lambda model: trained_loss(model, retain_graph=True),
    "a loss that had no backward": validation_loss,
    "a metric off to one side": side_metric,
    "features.detach()": features,
    "4 numbers of features.detach()": lambda model: features(model)[0, :4],
}

# %% [markdown]
# **Predict:** which of those seven make the floor climb?


# %%
def run(step, steps=4, budget=None):
    """Train, and keep what each step returns. Gives the meter, and the floor after each step."""
    kept, floors = [], []
    with measure(budget) as meter:
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        try:
            for _ in range(steps):
                optimizer.zero_grad()
                kept.append(step(model))
                optimizer.step()
                floors.append(meter.current)
        except torch.OutOfMemoryError:
            pass  # the meter remembers the refusal
    return meter, floors


growth = {}
for name, suspect in suspects.items():
    floors = run(suspect)[1]
    growth[name] = (floors[-1] - floors[-2]) / KiB
assert growth["loss.item()"] == 0 and growth["the loss, after backward"] == 0.5
assert sum(size >= 256 for size in growth.values()) == 5
assert growth["4 numbers of features.detach()"] == growth["features.detach()"] == 256
views.bars(
    growth,
    title="Five of the seven leak. The famous one, a loss kept after backward, does not",
    xlabel="KiB that the floor rises with each step",
    number_format="{:,.5g}",
)

# %% [markdown]
# You will read everywhere that `total += loss` fills the GPU. After an ordinary `backward()` it does not, because
# backward has already freed the activations. A list of such losses costs the smallest block, 512 bytes each, and some
# empty graph nodes in the host's memory. Use `loss.item()` anyway: it is safe in *every* case, and the tensor is not.
#
# The real leaks come in two kinds.
#
# **A graph that still owns tensors.** Backward never ran, or was told to retain the graph, or never visited that
# branch. The cure is `.item()` for a number, and `.detach()` for a tensor. Even after backward, a graph keeps any input
# that requires grad, and any tensor that a custom function stored as an attribute of its `ctx`.
# (Old code escapes the graph with `.data`, which hides in-place edits from autograd's checks. It
# also wraps tensors in `Variable`, which today adds nothing.)

# %%
with measure() as meter:
    loss = torch.ones(512, 128, device=device, requires_grad=True).square().mean()
    loss.backward()
print(
    f"after backward, this loss holds its input and that input's gradient: {meter.current:,} bytes"
)
assert meter.current == 2 * 256 * KiB + 512

# %% [markdown]
# **The tensor itself.** `detach()` drops the graph and keeps the bytes. Worse, a slice is a **view**, and keeps the whole
# of its storage alive.

# %%
hidden = torch.zeros(512, 128, device=device)
for name, sample in {"slice": hidden[0, :4], "copy": hidden[0, :4].clone()}.items():
    print(f"{name}: shows {sample.nbytes} bytes, holds {sample.untyped_storage().nbytes():,}")

# %% [markdown]
# So reduce first, and keep only a copy of what you need. `.cpu()` also takes a result off the card, but a list that
# grows on the host fills the host in the end.
#
# Such leaks like to hide in **hooks**. A forward hook is a function that a layer calls with each output. It belongs to
# the layer, so it outlives your function, and each rerun of a notebook cell adds another.

# %%
model, calls = mlp(), []
handles = [
    model[0].register_forward_hook(lambda layer, inputs, output: calls.append(output.shape))
    for rerun in range(3)
]
model(x)
print(f"one forward pass, {len(calls)} hook calls")

for handle in handles:
    handle.remove()
model(x)
assert len(calls) == 3

# %% [markdown]
# ## Evaluation
#
# `model.eval()` does not stop autograd from recording. **Predict:** does validation without `no_grad` therefore grow
# until it crashes?


# %%
def validate(keep, record_graph):
    with measure() as meter, torch.set_grad_enabled(record_graph):
        model, total = mlp().eval(), 0
        for _ in range(5):
            loss = F.cross_entropy(model(x_val), y_val)
            total += keep(loss)
    return meter


summed = validate(lambda loss: loss, record_graph=True)
numbers = validate(torch.Tensor.item, record_graph=True)
no_graph = validate(torch.Tensor.item, record_graph=False)
assert summed.peak > 5 * 1.5 * MiB and 2 * 1.5 * MiB < numbers.peak < 2.3 * 1.5 * MiB
assert no_graph.peak < numbers.peak / 4
views.timelines(
    {"total += loss": summed, "total += loss.item()": numbers, "that, under no_grad": no_graph},
    title="Five validation batches: five graphs alive, then two, then none",
)

# %% [markdown]
# Only if you keep something with a graph. *This* is where `total += loss` earns its bad name. With `.item()` memory
# levels off at two graphs, because the name `loss` holds the last batch's while the next is built. Under `no_grad`
# there is no graph, and the peak is under a quarter of that. Note that `no_grad` only prevents saving. It frees nothing
# that is already held.
#
# ## Names keep tensors alive
#
# A tensor is freed the moment that nothing refers to it. Python has no block scope, so a loop's variables live on into
# the next pass, and after the loop.


# %%
def two_phases(tidy):
    with measure() as meter:
        for _ in range(3):
            scores = torch.ones(1024, 1024, device=device)  # 4 MiB
            if tidy:
                del scores
        torch.ones(2048, 1024, device=device)  # the next phase needs 8 MiB
    return meter.peak


assert (two_phases(tidy=False), two_phases(tidy=True)) == (12 * MiB, 8 * MiB)
print(f"peak {format_bytes(two_phases(False))}, and {format_bytes(two_phases(True))} with del")

# %% [markdown]
# `del` removes one name. It frees nothing while a list, an attribute or a graph still refers to the tensor. The
# sturdier habit is to put each step in a function, whose names all die when it returns.
#
# A notebook adds references of its own. Whatever ends a cell is stored in `Out`. We can watch with a weak reference,
# which sees a tensor without keeping it alive.

# %%
big = torch.zeros(1024, 1024)
watch = weakref.ref(big)
big

# %%
del big
assert watch() is not None
print("deleted, and still alive")

big = watch()
get_ipython().run_line_magic("xdel", "big")  # in your own notebook, type: %xdel big
assert watch() is None
print("gone after %xdel, which removes the notebook's own references too")

# %% [markdown]
# A notebook also keeps the **last error**, so that `%debug` can inspect it, and an error holds the variables of every
# function that it passed through. Here we keep one ourselves.


# %%
def crash():
    scores = torch.ones(1536, 1024, device=device)  # 6 MiB
    return scores * 2


with measure("8MiB") as meter:
    try:
        crash()
    except torch.OutOfMemoryError as error:
        last_error = error
    held = meter.current
    del last_error
    gc.collect()
print(f"{format_bytes(held)} while the error is kept, and {format_bytes(meter.current)} after")
assert (held, meter.current) == (6 * MiB, 0)

# %% [markdown]
# That is why a cell that ran out of memory fails again with a smaller batch. Replace the notebook's error with a harmless
# one (run `1/0`, then `gc.collect()` in another cell), or restart the kernel.
#
# ## When the floor is flat
#
# Then nothing leaks, and the step is too big. Look at what its peak is made of. Here are two models that both overflow
# our card. One is the MLP on a large batch. The other flattens a feature map into a huge linear layer, whose weight
# has inputs times outputs elements.


# %%
def flatten_into_linear():
    image = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 32, 3, padding=1), nn.GELU(), nn.Flatten()
    head = nn.Linear(32 * 8 * 8, 256), nn.GELU(), nn.Linear(256, 10)
    return nn.Sequential(*image, *head).to(device)


def train(build, rows):
    with measure() as meter:
        model = build()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(many_x[:rows]), many_y[:rows]).backward()
            optimizer.step()
    return meter


peaks = {
    "MLP, 4,096 rows": train(mlp, 4096),
    "MLP, 1 row": train(mlp, 1),
    "huge linear, 64 rows": train(flatten_into_linear, 64),
    "huge linear, 1 row": train(flatten_into_linear, 1),
}
assert peaks["MLP, 1 row"].peak < 8 * MiB < peaks["MLP, 4,096 rows"].peak
assert peaks["huge linear, 1 row"].peak > 8 * MiB
views.roles(peaks, "A smaller batch helps only when the peak is activations", budget=8 * MiB)

# %% [markdown]
# That gives a quick test for any script: **try a batch of one** (or two, if it has `BatchNorm1d`, which cannot train on
# a single row). If that fits, the trouble is activations. If not, it is the weights with their gradients and optimizer
# state, or one enormous sample. The huge layer's cure is in the design: pool the feature map before you flatten it.
#
# Activations grow with **length** as well as with rows. A recurrent network saves tensors for every time step, because
# backward must walk through them all. **Truncated backpropagation** runs backward every few steps, and then detaches
# the state: its values go on, and its history does not.


# %%
def recurrent_peak(length, window, detach=True, retain_graph=False):
    with measure() as meter:
        cell = nn.Linear(64, 64).to(device)
        state = torch.zeros_like(x)
        for time in range(1, length + 1):
            state = torch.tanh(cell(state) + x)
            if time % window == 0:
                state.square().mean().backward(retain_graph=retain_graph)
                if detach:
                    state = state.detach()
    return meter.peak / MiB


lengths = [16, 32, 64, 128]
whole = [recurrent_peak(length, window=length) for length in lengths]
truncated = [recurrent_peak(length, window=8) for length in lengths]
assert 1.9 < whole[3] / whole[2] < 2 and truncated[0] == truncated[-1] < 8 < whole[-1]
views.lines(
    {"whole sequence": whole, "windows of 8": truncated},
    x=lengths,
    title="Memory grows with the length, until the graph is cut",
    xlabel="time steps",
    ylabel="peak, MiB",
    level=("the card", 8),
)

# %% [markdown]
# The price is that no gradient reaches further back than one window. Leave out the `detach()`, and PyTorch raises an
# error that suggests `retain_graph=True`.

# %%
complaint = ""
try:
    recurrent_peak(128, window=8, detach=False)
except RuntimeError as error:
    complaint = str(error)
print(complaint.partition(" (")[0])

retained = recurrent_peak(128, window=8, detach=False, retain_graph=True)
print(f"with retain_graph=True: {retained:.1f} MiB, against {truncated[-1]:.1f} MiB with detach()")
assert "retain_graph=True" in complaint and retained >= whole[-1]

# %% [markdown]
# **Do not take that advice.** It silences the error by keeping every window, which is the leak again.
#
# ## Catch it, and carry on
#
# An OOM is an ordinary exception, and the card is still usable afterwards. So one rare, large batch need not end a
# week's run. Here are two ways to fall back on half the rows.
#
# **Predict:** 1,500 rows fit on this card. Do both ways work?


# %%
def attempt(model, rows):
    F.cross_entropy(model(many_x[:rows]), many_y[:rows]).backward()


def retry_inside(model):
    try:
        attempt(model, 3000)
    except torch.OutOfMemoryError:
        attempt(model, 1500)


def retry_after(model):
    failed = False
    try:
        attempt(model, 3000)
    except torch.OutOfMemoryError:
        failed = True
    if failed:
        attempt(model, 1500)


def try_out(retry):
    """How it ends, and the MiB in use when its last forward pass begins."""
    ending, in_use = "fits", []
    with measure("8MiB") as meter:
        model = mlp()
        model.register_forward_pre_hook(lambda *_: in_use.append(meter.current / MiB))
        try:
            retry(model)
        except torch.OutOfMemoryError:
            ending = "fails again"
    return f"{retry.__name__}: {ending}", in_use[-1]


outcomes = dict(map(try_out, (retry_inside, retry_after)))
assert outcomes["retry_inside: fails again"] > 6 and outcomes["retry_after: fits"] < 0.2
views.bars(
    outcomes,
    title="Inside the except block, the failed attempt is still on the card",
    xlabel="MiB in use when the retry begins",
    number_format="{:.2f}",
    level=("the card", 8),
)

# %% [markdown]
# While an `except` block runs, the error is alive, and its traceback holds the failed attempt's tensors. So the first
# retry starts on a card that is nearly full. Leaving the block empties it, unless a name still refers to the error or to the
# attempt's tensors. That is why `attempt` is a function.
#
# Two more things go wrong in such handlers. A failed attempt may have done **part of its work**:

# %%
with measure("4MiB"):
    model = mlp(width=512)
    try:
        attempt(model, 8)
    except torch.OutOfMemoryError:
        written = [name for name, p in model.named_parameters() if p.grad is not None]
assert 0 < len(written) < 8
print(f"backward failed part way. Of 8 parameters, these have a gradient: {written}")

assert issubclass(torch.OutOfMemoryError, RuntimeError)
try:
    model(x[:, :10])
except RuntimeError as error:
    print(f"`except RuntimeError` also catches: {error}")

# %% [markdown]
# The next `backward()` would add to those leftovers. And an old-style `except RuntimeError` treats a plain bug as a
# lack of memory. Catch `torch.OutOfMemoryError`, and nothing wider.
#
# Our fallback also threw half the rows away. On the sheet you will repair one that loses nothing.
#
# ## How to know that it is fixed
#
# One good step proves little, because [Adam's state arrives only at its end](02_measuring_memory.ipynb). So run
# several steps and one validation, on your **longest** batch, and look for a flat floor. Do the same for each size that
# you try in a search for the largest batch.
#
# Here is the opening loop, with its validation under `no_grad`. On a GPU, `torch.cuda.memory_allocated()` reads the floor, and
# `max_memory_allocated()` the peak.

# %%
if device.type == "cuda":
    torch.cuda.reset_peak_memory_stats()
with measure("8MiB") as meter:
    model, history, floors = mlp(), [], []
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 31):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            history.append(F.cross_entropy(model(x_val), y_val).item())
        floors.append(meter.current)
        if step % 10 == 0:
            floor, peak = format_bytes(meter.current), format_bytes(meter.peak)
            print(f"step {step}: floor {floor}, peak {peak}")
            if device.type == "cuda":
                print("  CUDA:", torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
assert len(set(floors)) == 1

# %% [markdown]
# **Try it.** Choose what the loop keeps. How many more steps does twice the card buy? Which leak would get through a
# short test, and kill the real run?


# %%
def what_if(keep="features.detach()", card_MiB=6, steps=24):
    meter, floors = run(suspects[keep], steps, budget=card_MiB * MiB)
    ending = "finishes" if len(floors) == steps else f"out of memory at step {len(floors) + 1}"
    return views.timeline(meter, f"Keeping {keep}: {ending}")


views.explore(what_if, keep=suspects, card_MiB=[3, 6, 12, 24], steps=[3, 6, 12, 24, 48])

# %% [markdown]
# ## The order in which to try fixes
#
# Start with the message. Save it to a file and run `trainfit explain error.txt`, which reads the figures and names the
# likely cause ([lesson 08](08_allocator.ipynb) shows how). Then go down this table, and stop as soon as the run fits.
# The cheap fixes come first.
#
# | | if | then | it costs |
# |---|---|---|---|
# | 1 | PyTorch holds far less than the card | look in `nvidia-smi` for another process, and restart a notebook that has crashed | nothing |
# | 2 | one request is absurdly large | check the shapes on that line for an accidental broadcast, or a huge layer | nothing |
# | 3 | the floor climbs, or validation crashes | find what is kept: `no_grad`, `.item()`, copies of slices, hooks | nothing |
# | 4 | much is "reserved but unallocated" | treat [fragmentation (08)](08_allocator.ipynb) | a setting, or a new order of batches |
# | 5 | the peak is activations | use smaller batches and [accumulate their gradients (04)](04_accumulation.ipynb) | a little speed |
# | 6 | it still is | use [mixed precision (05)](05_mixed_precision.ipynb) | some care over rounding |
# | 7 | it still is, in a deep model | [checkpoint the activations (06)](06_checkpointing.ipynb) | an extra forward pass |
# | 8 | one sample does not fit, or the peak is optimizer state | [chunk the logits, tile attention, train fewer weights or offload (07)](07_large_tensors.ipynb) | changes to the code |
# | 9 | the model's own state exceeds the card | [shard it over several cards (11)](11_sharding.ipynb) | more GPUs |
#
# Shorter sequences, smaller images and a smaller model work too, but they change the experiment.
# `torch.cuda.empty_cache()` is not in the table: PyTorch empties its cache by itself before it raises.
#
# ## Checklist
#
# - Is the floor flat from the second step on? If not, no other remedy will last.
# - Does anything that outlives a step carry a graph, or look into a larger tensor?
# - Does evaluation run under `no_grad`, and keep only reduced results?
# - Is every hook removed, and every recurrent state detached?
# - Does recovery catch only `torch.OutOfMemoryError`, clear the gradients, and retry outside the `except` block?
# - Have you run several steps and a validation, on the longest batch?
#
# To find the line that leaks in a script of your own, run `trainfit doctor --steps 20 train.py`.
#
# **Now practise:** [sheet 03](../exercises/03_out_of_memory/ex03_out_of_memory.ipynb).
#
# **Next:** [04. Gradient accumulation](04_accumulation.ipynb) fits a big batch into a small memory.
