# %% [markdown]
# # 01. The training loop: five lines, and no error when they are wrong
#
# PyTorch will run the lines of a training loop in almost any order without complaint. In this lesson you will
#
# - see what each line does to the weights and the gradients, and so work out their order for yourself;
# - put schedules, evaluation and checkpoints around the loop without spoiling it;
# - learn to test a loop by watching one update, and not its loss curve.
#
# **Time:** about 25 minutes, and 50 for the sheet. No GPU is needed.
#
# In every lesson, the `assert` lines test what the text claims on your own PyTorch. You can skip them as you read.
# If you came here with an out-of-memory error, start at [lesson 03](03_out_of_memory.ipynb).

# %%
import torch
import torch.nn.functional as F
from torch import nn

import trainfit
from trainfit import views, workloads

device = trainfit.device()  # the GPU if there is one
x, y = (tensor.to(device) for tensor in workloads.spirals(rows=600))
batches = list(zip(x.split(60), y.split(60), strict=True))


def new_model():
    torch.manual_seed(0)
    layers = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    model = nn.Sequential(*layers).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.15, momentum=0.9)


def accuracy(model):
    return (model(x).argmax(dim=1) == y).float().mean().item()


# %% [markdown]
# ## A loop that runs, and learns nothing
#
# The task is to say which of three spirals a point lies on. This loop has every line that it should. Run it.

# %%
model, optimizer = new_model()
for _ in range(20):
    for xs, ys in batches:
        loss = F.cross_entropy(model(xs), ys)
        loss.backward()
        optimizer.zero_grad()
        optimizer.step()

assert accuracy(model) == accuracy(new_model()[0])
print(f"accuracy after 20 epochs: {accuracy(model):.0%}, and guessing gets 33%")

# %% [markdown]
# No error, no warning, and the accuracy of an untrained model. You might now spend an afternoon on the learning rate.
# It is quicker to watch a single update.
#
# ## What each line does
#
# The lines never pass anything to each other. `optimizer.step()` takes no loss, and `backward()` knows of no
# optimizer. They all talk through one shared place: the `.grad` of each parameter. So let us print two numbers after
# every line: the size of the gradient, and how far the weights have moved.
#
# **Predict:** which line is the first to change the weights?


# %%
def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def gradient_norm(model):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return nn.utils.get_total_norm(gradients).item() if gradients else None


def report(line):
    norm, moved = gradient_norm(model), (weights(model) - start).norm()
    print(f"{line:28} gradient {'None' if norm is None else f'{norm:.3f}':6} moved {moved:.4f}")


model, optimizer = new_model()
start, (xs, ys) = weights(model), batches[0]

optimizer.zero_grad()
report("optimizer.zero_grad()")
loss = F.cross_entropy(model(xs), ys)
report("forward and loss")
loss.backward()
report("loss.backward()")
nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
report("clip_grad_norm_(..., 0.1)")
optimizer.step()
report("optimizer.step()")
assert abs(gradient_norm(model) - 0.1) < 1e-4

# %% [markdown]
# | line | what it does |
# |---|---|
# | `zero_grad()` | **empties** `.grad`. It sets it to `None`, which frees the memory too |
# | forward and loss | records a graph of the computation, and touches neither `.grad` nor the weights |
# | `backward()` | **adds** this batch's gradient to `.grad`, and frees the graph's tensors |
# | `clip_grad_norm_()` | **shrinks** whatever is in `.grad`, if its norm is above the limit |
# | `step()` | **reads** `.grad` and moves the weights. It leaves `.grad` as it was |
#
# Now the first loop is easy to read: it fills `.grad`, empties it, and then asks the optimizer to use it. Move
# `zero_grad()` to the top, and measure again.

# %%
model, optimizer = new_model()
snapshots = {}
for epoch in range(1, 21):
    for xs, ys in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(xs), ys)
        loss.backward()
        optimizer.step()
    if epoch in (1, 4, 8, 20):
        snapshots[f"epoch {epoch}: {accuracy(model):.0%}"] = views.training.regions(model)

assert accuracy(model) > 0.95
title = "In the right order, the boundary winds into the spirals"
views.training.boundaries(snapshots, x, y, title)

# %% [markdown]
# ## Move a line, and see
#
# To try other orders, here is the same loop with its lines as a list. We clip at a norm of 0.25, low enough to matter.
#
# **Predict:** which of the five orders below train *exactly* like the usual one?


# %%
def train(order, epochs=20):
    model, optimizer = new_model()
    history = []
    for _ in range(epochs):
        total = 0.0
        for xs, ys in batches:
            for line in order.split():
                if line == "clear":
                    optimizer.zero_grad()
                elif line == "forward":
                    loss = F.cross_entropy(model(xs), ys)
                elif line == "backward":
                    loss.backward()
                elif line == "clip":
                    nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.25)
                elif line == "step":
                    optimizer.step()
            total += loss.item()  # a plain number, which holds no graph
        history.append(total / len(batches))
    return history


usual = train("clear forward backward clip step")
orders = {
    "clear last": train("forward backward clip step clear"),
    "clear before step": train("forward backward clip clear step"),
    "never clear": train("forward backward clip step"),
    "clip before backward": train("clear forward clip backward step"),
    "clip after step": train("clear forward backward step clip"),
}
unclipped = train("clear forward backward step")
for name, history in orders.items():
    twin = "the usual order" if history == usual else "no clipping" if history == unclipped else "-"
    print(f"{name:22} last loss {history[-1]:.3f}   identical to: {twin}")

assert orders["clear last"] == usual != unclipped
assert orders["clip before backward"] == orders["clip after step"] == unclipped
assert unclipped[-1] < min(usual[-1], orders["never clear"][-1])
assert not train("forward backward step")[-1] < usual[0]  # neither cleared nor clipped
shown = {"usual, or clear last": usual, "clip misplaced": unclipped}
shown |= {name: orders[name] for name in ("never clear", "clear before step")}
views.lines(
    shown,
    title="Three wrong loops, and only one looks broken",
    xlabel="epoch",
    ylabel="training loss",
)

# %% [markdown]
# - **Clearing last is fine**, bit for bit. All that matters is that `.grad` is empty when `backward()` begins.
# - **Never clearing** makes every update include the gradients of earlier batches, taken at weights that are long gone.
#   Here the clip caps the pile and hides the fault. Without the clip, this loop blows up.
# - **A misplaced clip does nothing.** Before `backward()` there is no gradient to clip, and after `step()` it is too
#   late. You find out on the day that a bad batch arrives, and the guard you relied on is not there.
#
# Look at the figure again: the *lowest* loss belongs to a loop with a bug. **A falling loss does not show that a loop
# is right.** That is why this course's checks compare gradients and weights, and never the final loss.
#
# One more thing about clipping: the norm is *global*. One call, given all the parameters, shrinks them all by the same
# factor, so the gradient keeps its direction. Clipping each tensor by itself would change the direction.
#
# **Try it.** Move the two lines that can wander. How many of the placements are right?


# %%
def what_if(clear="first", clip="after backward"):
    order = []
    before = {"first": "forward", "after forward": "backward", "after backward": "step"}
    for place, line in before.items():
        order += ["clip"] * (clip == place) + ["clear"] * (clear == place) + [line]
    order += ["clip"] * (clip == "last") + ["clear"] * (clear == "last")
    history = train(" ".join(order))
    verdict = "the same as usual" if history == usual else "NOT the same"
    return views.lines(
        {"usual order": usual, "your order": history},
        title=f"{', '.join(order)}: {verdict}",
        xlabel="epoch",
        ylabel="training loss",
    )


places = ["first", "after forward", "after backward", "last", "never"]
views.explore(what_if, clear=places, clip=places)

# %% [markdown]
# ## A scheduler counts calls
#
# A scheduler has no idea what an epoch is. Building it sets the first learning rate, and each `scheduler.step()` sets
# the next. So call it **after** `optimizer.step()`, or the first rate is never used. And call it on the clock that you
# sized it for.
#
# Here is a cosine decay over 6 epochs of 10 batches. **Predict:** if it is sized in epochs but stepped every batch,
# it reaches zero during the first epoch. What does it do after that?


# %%
def rates(length, step_every):
    _, optimizer = new_model()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=length)
    used = []
    for _ in range(6):
        for _ in batches:
            used.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            if step_every == "batch":
                scheduler.step()
        if step_every == "epoch":
            scheduler.step()
    return used


schedules = {
    "sized and stepped in updates": rates(60, "batch"),
    "sized and stepped in epochs": rates(6, "epoch"),
    "sized in epochs, stepped per batch": rates(6, "batch"),
    "sized in updates, stepped per epoch": rates(60, "epoch"),
}
assert abs(schedules["sized in epochs, stepped per batch"][12] - 0.15) < 1e-6
views.lines(
    schedules,
    title="Either clock works, unless you mix them",
    xlabel="update",
    ylabel="learning rate",
)

# %% [markdown]
# It climbs all the way back, again and again. The opposite mistake hardly decays at all. Neither "step per batch" nor
# "step per epoch" is a rule. The rule is that the two units agree, and the test is to record
# `optimizer.param_groups[0]["lr"]` at every update and look.
#
# ## Evaluation has two switches
#
# `model.eval()` and `torch.no_grad()` are often taken for two spellings of one idea. They are unrelated, and
# evaluation needs both. Let us try all four settings on a model with dropout and BatchNorm.

# %%
torch.manual_seed(0)
layers = nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 3)
net = nn.Sequential(*layers).to(device)
batch_norm = net[1]

for training in (True, False):
    for recording in (True, False):
        net.train(training)  # train(False) is eval()
        statistics = batch_norm.running_mean.clone()
        with torch.set_grad_enabled(recording):  # False is no_grad()
            first, second = net(x), net(x)
        random = not torch.equal(first, second)
        changed = not torch.equal(statistics, batch_norm.running_mean)
        assert (random, changed, first.requires_grad) == (training, training, recording)
        setting = f"{'train()' if training else 'eval()':8}{'' if recording else '+ no_grad'}"
        effects = f"random: {random!s:6} changes the model: {changed!s:6} graph: {recording}"
        print(f"{setting:19} {effects}")

# %% [markdown]
# The **mode** decides what the layers compute. In training mode dropout is random, and BatchNorm folds each batch into
# its running statistics. It does so even under `no_grad`, so validating in training mode leaks your validation data
# into the model. **`no_grad`** decides only whether a graph is recorded, and so how much memory you use.
#
# The mode also sticks. It is the flag `model.training`, and it stays until someone changes it. Forget to switch back
# after validation, and from the second epoch on you train with no dropout and frozen statistics. BatchNorm's weight
# still gets a gradient, so nothing looks stuck:

# %%
net.eval()
F.cross_entropy(net(x), y).backward()
assert batch_norm.weight.grad.norm() > 0
print(f"gradient of BatchNorm's weight in eval mode: {batch_norm.weight.grad.norm():.3f}")

# %% [markdown]
# Last, take care over the number that you report. Each batch's loss is a mean, and the last batch is usually short.
# The mean of those means gives its few samples as much say as a full batch.

# %%
losses = torch.tensor([1.0] * 64 + [4.0] * 2)  # two hard samples end up alone in the last batch
mean_of_means = torch.stack([batch.mean() for batch in losses.split(32)]).mean()
print(f"mean over samples {losses.mean():.2f}, mean of batch means {mean_of_means:.2f}")

# %% [markdown]
# `reduction="sum"` makes a loss function return the batch's total, which is safe to add up. (Older code spells that
# `size_average=False`.)
#
# ## Who holds which tensor?
#
# The remaining faults all come from one question: is this the same tensor, or a copy?
#
# **The optimizer holds the tensors that it was given,** and not the model. Replace a layer afterwards, and the
# optimizer goes on looking after the old one. **Predict:** after which of these changes does the last layer still train?


# %%
def last_layer_moves(change):
    model, optimizer = new_model()
    change(model)
    before = model[-1].weight.detach().clone()
    F.cross_entropy(model(x.to(before.dtype)), y).backward()
    optimizer.step()
    return (model[-1].weight - before).norm().item()


def swap_last_layer(model):
    model[-1] = nn.Linear(64, 3).to(device)


saved = new_model()[0].state_dict()
moves = {
    "nothing": last_layer_moves(lambda model: None),
    "model.double()": last_layer_moves(lambda model: model.double()),
    "load_state_dict(saved)": last_layer_moves(lambda model: model.load_state_dict(saved)),
    "load_state_dict(saved, assign=True)": last_layer_moves(
        lambda model: model.load_state_dict(saved, assign=True)
    ),
    "model[-1] = nn.Linear(...)": last_layer_moves(swap_last_layer),
}
assert [moved > 0 for moved in moves.values()] == [True, True, True, False, False]
views.bars(
    moves,
    title="Changed after the optimizer was built: new tensors are never trained",
    xlabel="distance that the last layer moves in one update",
)

# %% [markdown]
# Converting a model and loading weights in the usual way both keep the same parameter objects, so training goes on.
# (Convert before the first update all the same: Adam's state keeps the old dtype, and its next step raises.) Assigning
# *new* parameters is what strands them.
#
# An optimizer is simpler inside than it looks. `param_groups` is a list of dicts, each with its settings and its list
# of `"params"`. `state` is a dict from a parameter to its history, such as momentum. You may edit both, and
# `add_param_group({"params": ...})` adds a group. Building a new optimizer also works, but it starts with no history.
#
# **`state_dict()` is not a snapshot.** Its tensors share their memory with the model's:

# %%
model, optimizer = new_model()
best = model.state_dict()
bias_then = best["4.bias"].clone()

F.cross_entropy(model(x), y).backward()
optimizer.step()

assert torch.equal(best["4.bias"], model[4].bias) and not torch.equal(best["4.bias"], bias_then)
print("the 'saved' bias was", bias_then.cpu(), "\nand is now          ", best["4.bias"].cpu())

# %% [markdown]
# So a "best model" kept this way is always the last model. To keep a moment, write it to a file or copy its tensors,
# with `clone()` or `copy.deepcopy`. Do keep the whole `state_dict`, for it also holds **buffers**, such as BatchNorm's
# statistics, which `parameters()` leaves out.
#
# **`tensor.to(...)` returns a copy, and `module.to(...)` works in place.** Loaders, new tensors and new layers all
# start on the *host*, the computer's own memory, and must be moved to the *device* that the model is on. These are the
# lines that a GPU user types:

# %%
model = nn.Linear(2, 3)
if torch.cuda.is_available():
    model.to("cuda")  # a module moves in place
where = next(model.parameters()).device  # ask the model, and the code runs anywhere

batch = torch.randn(4, 2)
moved = batch.to(where)  # a tensor does not, so keep the result
print(f"model on {where}, batch on {batch.device}, moved batch on {moved.device}")
print("a copy was made:", moved is not batch)
assert (moved is batch) == (where.type == "cpu")

# %% [markdown]
# With no GPU there is nowhere to move to, so `.to` hands back the same tensor, and a forgotten move goes unnoticed
# until the code meets a real card. The sheet's checks catch it on a laptop too.
#
# ## Checklist
#
# - Is `.grad` empty when `backward()` starts, and untouched until the step, except by one global clip?
# - Does each scheduler step after the optimizer, in the unit that it was sized in?
# - Does evaluation use `eval()` *and* `no_grad()`, average over samples, and put the mode back?
# - Does the optimizer hold the parameters that the model has *now*?
# - Are the best weights a copy, with their buffers?
# - When in doubt, watch one update: print the gradient's norm, and how far the weights moved.
#
# `trainfit doctor train.py` asks these questions of a script of your own.
#
# **Now practise:** [sheet 01](../exercises/01_training_loop/ex01_training_loop.ipynb).
#
# **Next:** [02. Measuring memory](02_measuring_memory.ipynb) finds out what this loop costs.
