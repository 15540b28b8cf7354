# %% [markdown]
# # Sheet 03: out of memory
#
# Five exercises, about an hour, after [the lesson](../../course/03_out_of_memory.ipynb).
# Run the set-up cells first. Then, for each exercise, edit its answer cell, run it, and run the check below it.
# The first three are leaks to repair. In the last two, your code runs on a card that is too small.

# %%
import torch
import torch.nn.functional as F

from trainfit import check, expect, workloads

# %% [markdown]
# ## 1. An evaluation that grows
#
# `score_tokens(model, loader)` gives the right results, and runs out of memory on a large validation set. Repair it.
# `loader` yields `(tokens, targets)` on the host, each of shape (rows, length), and its last batch may be short.
# `model(tokens)` has shape (rows, length, vocabulary).
#
# - Return the same pair as now: the mean cross-entropy over all the tokens, as a float, and the most likely token at
#   every position, as one integer tensor of shape (all the rows, length), on any device.
# - Evaluate in eval mode, and record no graph. You may leave the model in eval mode.
# - Use about as much memory as one batch needs. Memory on the host counts too.
#
# <details><summary>Hint 1</summary>
#
# There are two leaks. One is the graph. What would still be in the list if there were no graph?
# </details>
# <details><summary>Hint 2</summary>
#
# A position has hundreds of logits and one guess. Reduce each batch to what you need before the next one begins.
# </details>


# %% starter="score_tokens"
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    outputs, total, count = [], 0, 0
    for tokens, targets in loader:
        logits = model(tokens.to(device))
        targets = targets.to(device).flatten()
        total += F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
        count += len(targets)
        outputs.append(logits)
    return total.item() / count, torch.cat(outputs).argmax(dim=-1)


# %% answer="score_tokens"
@torch.no_grad()  # eval() alone still records a graph, and `total` would keep every one
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    guesses, total, count = [], 0, 0
    for tokens, targets in loader:
        logits = model(tokens.to(device))
        targets = targets.to(device).flatten()
        total += F.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
        count += len(targets)
        # The logits are large with or without a graph, so only their argmax outlives the batch.
        guesses.append(logits.argmax(dim=-1))
    return total.item() / count, torch.cat(guesses)


# %% check="score_tokens" points=1
with check(score_tokens):
    job = workloads.leaks.Scoring(rows=64, batch_size=4)
    run = job.run(score_tokens)
    expect.leaks.same_scores(run, job.oracle(), job.logits())
    expect.no_graph(run)
    advice = "Do you need to keep every logit?"
    expect.peak_below(run, 3, of=job.one_batch(), advice=advice, mistake="outputs-kept")

# %% hidden="score_tokens" points=2
with check(score_tokens):
    for rows, batch_size in [(49, 3), (9, 8)]:
        job = workloads.leaks.Scoring(rows, batch_size, vocabulary=300, seed=rows)
        run = job.run(score_tokens)
        expect.leaks.same_scores(run, job.oracle(), job.logits())
        expect.no_graph(run)
        advice = "Do you need to keep every logit?"
        expect.peak_below(run, 3, of=job.one_batch(), advice=advice, mistake="outputs-kept")


# %% right="score_tokens"
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    losses, guesses = [], []
    with torch.inference_mode():
        for tokens, targets in loader:
            logits = model(tokens.to(device))
            each = F.cross_entropy(logits.transpose(1, 2), targets.to(device), reduction="none")
            losses.append(each.cpu())
            guesses.append(logits.softmax(dim=-1).topk(1).indices[..., 0].cpu())
    return float(torch.cat(losses).mean()), torch.cat(guesses)


# %% wrong="score_tokens" fails="check" says="does not stop autograd"
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    guesses, total = [], 0
    for tokens, targets in loader:
        logits = model(tokens.to(device))
        total += len(tokens) * F.cross_entropy(logits.mT, targets.to(device)).item()
        guesses.append(logits.argmax(dim=-1))
    return total / len(loader.dataset), torch.cat(guesses)


# %% wrong="score_tokens" fails="check" says="keep every logit"
@torch.no_grad()
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    outputs, total = [], 0
    for tokens, targets in loader:
        outputs.append(model(tokens.to(device)))
        total += len(tokens) * F.cross_entropy(outputs[-1].mT, targets.to(device)).item()
    return total / len(loader.dataset), torch.cat(outputs).argmax(dim=-1)


# %% wrong="score_tokens" fails="check" says="on the host"
@torch.no_grad()
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    outputs, total = [], 0
    for tokens, targets in loader:
        outputs.append(model(tokens.to(device)).cpu())
        total += len(tokens) * F.cross_entropy(outputs[-1].mT, targets).item()
    return total / len(loader.dataset), torch.cat(outputs).argmax(dim=-1)


# %% wrong="score_tokens" fails="hidden" says="mean of means"
@torch.no_grad()
def score_tokens(model, loader):
    device = next(model.parameters()).device
    model.eval()
    guesses, total = [], 0
    for tokens, targets in loader:
        logits = model(tokens.to(device))
        total += F.cross_entropy(logits.mT, targets.to(device)).item()
        guesses.append(logits.argmax(dim=-1))
    return total / len(loader), torch.cat(guesses)


# %% [markdown]
# ## 2. A logging hook
#
# `sample_outputs(layers, train)` logs a few numbers from some layers while `train()` runs. Its author took care to
# detach them, and it still fills the card. Repair it.
#
# - Call `train()` once. Return a list with `output[0, 0]` for every call of any of `layers`, in the order of the calls.
#   Each sample is a tensor with no graph, on any device.
# - Use about as much memory as `train()` does alone, however many steps it takes. Memory on the host counts too.
# - Leave no hook of yours behind, even if `train()` raises. Its error goes on to the caller, and other people's
#   hooks stay where they are.
#
# <details><summary>Hint 1</summary>
#
# Compare `sample.nbytes` with `sample.untyped_storage().nbytes()`.
# </details>
# <details><summary>Hint 2</summary>
#
# Keep what `register_forward_hook` returns. Which block of a `try` statement runs whatever happens?
# </details>


# %% starter="sample_outputs"
def sample_outputs(layers, train):
    samples = []

    def log(layer, inputs, output):
        samples.append(output[0, 0].detach())

    for layer in layers:
        layer.register_forward_hook(log)
    train()
    return samples


# %% answer="sample_outputs"
def sample_outputs(layers, train):
    samples = []

    def log(layer, inputs, output):
        # detach() lets go of the graph, and clone() of the storage that the slice looks into.
        samples.append(output[0, 0].detach().clone())

    handles = [layer.register_forward_hook(log) for layer in layers]
    try:
        train()
    finally:  # a hook outlives this call, and a rerun after a crash would add a second one
        for handle in handles:
            handle.remove()
    return samples


# %% check="sample_outputs" points=1
with check(sample_outputs):
    job = workloads.leaks.Sampling(steps=6)
    run = job.run(sample_outputs)
    expect.leaks.small_samples(run, job.oracle(), job.unwatched(), ratio=1.4)
    expect.leaks.hooks_removed(run)

# %% hidden="sample_outputs" points=2
with check(sample_outputs):
    job = workloads.leaks.Sampling(steps=8, rows=6, seed=1)
    run = job.run(sample_outputs)
    expect.leaks.small_samples(run, job.oracle(), job.unwatched(), ratio=1.4)
    expect.leaks.hooks_removed(run)

    run = workloads.leaks.Sampling(steps=1, crash=True).run(sample_outputs)
    expect.leaks.error_passed_on(run)
    expect.leaks.hooks_removed(run)


# %% right="sample_outputs"
def sample_outputs(layers, train):
    from contextlib import ExitStack

    samples = []
    with ExitStack() as stack:
        for layer in layers:
            hook = layer.register_forward_hook(
                lambda _, inputs, output: samples.append(output.detach()[0, 0].cpu())
            )
            stack.enter_context(hook)
        train()
    return samples


# %% wrong="sample_outputs" fails="check" says="A slice is a view"
def sample_outputs(layers, train):
    samples = []

    def log(layer, inputs, output):
        samples.append(output[0, 0].detach().contiguous())

    handles = [layer.register_forward_hook(log) for layer in layers]
    train()
    for handle in handles:
        handle.remove()
    return samples


# %% wrong="sample_outputs" fails="check" says="copy last"
def sample_outputs(layers, train):
    samples = []
    for layer in layers:
        layer.register_forward_hook(lambda _, x, y: samples.append(y[0, :8].detach().clone()[0]))
    train()
    return samples


# %% wrong="sample_outputs" fails="check" says="still carry a graph"
def sample_outputs(layers, train):
    samples = []
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, output: samples.append(output[0, 0].clone()))
    train()
    return samples


# %% wrong="sample_outputs" fails="check" says="your hook still ran"
def sample_outputs(layers, train):
    samples = []
    for layer in layers:
        layer.register_forward_hook(lambda _, x, y: samples.append(y[0, 0].detach().clone()))
    train()
    return list(samples)


# %% wrong="sample_outputs" fails="check" says="Remove only your own"
def sample_outputs(layers, train):
    samples = []
    for layer in layers:
        layer.register_forward_hook(lambda _, x, y: samples.append(y[0, 0].detach().clone()))
    train()
    for layer in layers:
        layer._forward_hooks.clear()
    return samples


# %% wrong="sample_outputs" fails="hidden" says="finally"
def sample_outputs(layers, train):
    samples = []

    def log(layer, inputs, output):
        samples.append(output[0, 0].detach().clone())

    handles = [layer.register_forward_hook(log) for layer in layers]
    train()
    for handle in handles:
        handle.remove()
    return samples


# %% [markdown]
# ## 3. A long sequence
#
# `backward_truncated(model, tokens, targets, window)` feeds a recurrent model `window` steps at a time. It once raised
# an error about going backward a second time, and somebody did as the message suggested. Repair it.
#
# `tokens` and `targets` have shape (rows, length). `model(tokens, state)` returns the logits and the next state, which
# is a tuple `(h, c)`. The first state is `None`, and so is every `.grad`.
#
# - Leave in `.grad` the gradient of the mean cross-entropy over all the tokens, **truncated**: the state's values pass
#   from each window to the next, and no gradient passes back. Take no optimizer step.
# - Use about as much memory as one window needs. The last window may be short.
#
# <details><summary>Hint 1</summary>
#
# The loss is already scaled correctly. What links the second window's graph to the first's?
# </details>
# <details><summary>Hint 2</summary>
#
# A tuple has no `detach()`, but each tensor in it does. Once they are cut loose, does any graph need retaining?
# </details>


# %% starter="backward_truncated"
def backward_truncated(model, tokens, targets, window):
    state = None
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, state = model(x, state)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")
        (loss / targets.numel()).backward(retain_graph=True)


# %% answer="backward_truncated"
def backward_truncated(model, tokens, targets, window):
    state = None
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, state = model(x, state)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")
        (loss / targets.numel()).backward()
        # The same values with no history. Either part alone would lead back into this window.
        state = tuple(part.detach() for part in state)


# %% check="backward_truncated" points=1
with check(backward_truncated):
    job = workloads.leaks.LongSequence(length=24, window=8)
    run = job.run(backward_truncated)
    advice = "Earlier graphs are still alive. Is one retained, or waiting for its backward?"
    expect.peak_below(run, 1.35, of=job.one_window(), advice=advice, mistake="graphs-kept")
    expect.same_gradients(run, job.oracle())

# %% hidden="backward_truncated" points=2
with check(backward_truncated):
    advice = "Earlier graphs are still alive. Is one retained, or waiting for its backward?"
    for length, window in [(27, 8), (3, 8)]:
        job = workloads.leaks.LongSequence(length, window, seed=length)
        run = job.run(backward_truncated)
        expect.peak_below(run, 1.35, of=job.one_window(), advice=advice, mistake="graphs-kept")
        expect.same_gradients(run, job.oracle())


# %% right="backward_truncated"
def backward_truncated(model, tokens, targets, window):
    state, length = None, tokens.shape[1]
    for start in range(0, length, window):
        if state is not None:
            state = [part.detach().clone() for part in state]
        logits, state = model(tokens[:, start : start + window], state)
        loss = F.cross_entropy(logits.transpose(1, 2), targets[:, start : start + window])
        (loss * logits.shape[1] / length).backward()


# %% wrong="backward_truncated" fails="check" says="forgets all that came before"
def backward_truncated(model, tokens, targets, window):
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, _ = model(x, None)
        (F.cross_entropy(logits.mT, y, reduction="sum") / targets.numel()).backward()


# %% wrong="backward_truncated" fails="check" says="a state from an earlier pass"
def backward_truncated(model, tokens, targets, window):
    state = None
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, (h, c) = model(x, state)
        (F.cross_entropy(logits.mT, y, reduction="sum") / targets.numel()).backward()
        state = h.detach(), c


# %% wrong="backward_truncated" fails="check" says="graphs are still alive"
def backward_truncated(model, tokens, targets, window):
    state, total = None, 0
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, (h, c) = model(x, state)
        total = total + F.cross_entropy(logits.mT, y, reduction="sum")
        state = h.detach(), c.detach()
    (total / targets.numel()).backward()


# %% wrong="backward_truncated" fails="check" says="Is one retained"
def backward_truncated(model, tokens, targets, window):
    state = None
    for x, y in zip(tokens.split(window, dim=1), targets.split(window, dim=1), strict=True):
        logits, state = model(x, state)
        loss = F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum")
        (loss / targets.numel()).backward(retain_graph=True)
        state = tuple(part.detach() for part in state)


# %% wrong="backward_truncated" fails="hidden" says="never reached your gradient"
def backward_truncated(model, tokens, targets, window):
    state = None
    for start in range(0, tokens.shape[1] - window + 1, window):
        logits, (h, c) = model(tokens[:, start : start + window], state)
        loss = F.cross_entropy(logits.mT, targets[:, start : start + window], reduction="sum")
        (loss / targets.numel()).backward()
        state = h.detach(), c.detach()


# %% [markdown]
# ## 4. The largest batch that fits
#
# Write `largest_batch(model, make_optimizer, make_batch, limit)`. It runs on a small card that holds only the model,
# and whatever does not fit raises `torch.OutOfMemoryError`. The training that you are sizing is this:
#
# ```python
# optimizer = make_optimizer(model.parameters())  # Adam
# for step in range(many):
#     x, y = make_batch(rows)  # on the device
#     optimizer.zero_grad()
#     F.cross_entropy(model(x), y).backward()
#     optimizer.step()
# ```
#
# - Return the largest `rows`, from 1 to `limit`, with which that loop runs, or 0 if there is none. Up to 10% fewer
#   is accepted. One too many is not.
# - Leave the model as you found it: the same weights and buffers, and every `.grad` `None`.
#
# <details><summary>Hint 1</summary>
#
# Write `fits(rows)` first, as a function, so that its tensors die when it returns. How many steps must it take to see
# the loop's real peak? Then bisect between a size that fits and one that does not.
# </details>
# <details><summary>Hint 2</summary>
#
# Probes train the model. `tensor.to("cpu", copy=True)` makes a copy that takes no room on the card.
# </details>


# %% starter="largest_batch"
def largest_batch(model, make_optimizer, make_batch, limit):
    raise NotImplementedError


# %% answer="largest_batch"
def largest_batch(model, make_optimizer, make_batch, limit):
    # On the host, so that the copy does not shrink the card that we are measuring.
    saved = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}

    def fits(rows):
        optimizer = make_optimizer(model.parameters())
        try:
            for _ in range(2):  # Adam's state first exists during the second step's forward pass
                x, y = make_batch(rows)
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        except torch.OutOfMemoryError:
            return False
        return True

    good, bad = 0, limit + 1
    try:
        while bad - good > 1:
            rows = (good + bad) // 2
            good, bad = (rows, bad) if fits(rows) else (good, rows)
    finally:
        model.zero_grad()
        model.load_state_dict(saved)
    return good


# %% check="largest_batch" points=1
with check(largest_batch):
    job = workloads.recovery.Search(fits=45, limit=100)
    run = job.run(largest_batch)
    expect.recovery.largest_that_fits(run, job)
    expect.recovery.model_untouched(run)

# %% hidden="largest_batch" points=2
with check(largest_batch):
    for fits, limit in [(58, 70), (40, 5), (0, 3)]:
        job = workloads.recovery.Search(fits, limit, seed=fits)
        run = job.run(largest_batch)
        expect.recovery.largest_that_fits(run, job)
        expect.recovery.model_untouched(run)


# %% right="largest_batch"
def largest_batch(model, make_optimizer, make_batch, limit):
    import bisect
    import copy

    def probe(rows):
        twin = copy.deepcopy(model)
        optimizer = make_optimizer(twin.parameters())
        x, y = make_batch(rows)
        for _ in range(2):
            loss = F.cross_entropy(twin(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def too_large(rows):
        try:
            probe(rows)
        except torch.OutOfMemoryError:
            return True
        return False

    return bisect.bisect_left(range(1, limit + 1), True, key=too_large)


# %% wrong="largest_batch" fails="check" says="Its forward pass fits"
def largest_batch(model, make_optimizer, make_batch, limit):
    for rows in range(limit, 0, -4):
        try:
            model(make_batch(rows)[0])
        except torch.OutOfMemoryError:
            continue
        return rows
    return 0


# %% wrong="largest_batch" fails="check" says="Its first step fits"
def largest_batch(model, make_optimizer, make_batch, limit):
    def fits(rows):
        model.zero_grad()
        try:
            x, y = make_batch(rows)
            F.cross_entropy(model(x), y).backward()
            make_optimizer(model.parameters()).step()
        except torch.OutOfMemoryError:
            return False
        return True

    good, bad = 0, limit + 1
    while bad - good > 1:
        rows = (good + bad) // 2
        good, bad = (rows, bad) if fits(rows) else (good, rows)
    return good


# %% wrong="largest_batch" fails="check" says="Your probes trained the model"
def largest_batch(model, make_optimizer, make_batch, limit):
    saved, optimizer = model.state_dict(), make_optimizer(model.parameters())

    def fits(rows):
        try:
            for _ in range(2):
                x, y = make_batch(rows)
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        except torch.OutOfMemoryError:
            return False
        return True

    good, bad = 0, limit + 1
    while bad - good > 1:
        rows = (good + bad) // 2
        good, bad = (rows, bad) if fits(rows) else (good, rows)
    model.load_state_dict(saved)
    return good


# %% wrong="largest_batch" fails="check" says="close the gap"
def largest_batch(model, make_optimizer, make_batch, limit):
    optimizer, rows = make_optimizer(model.parameters()), 1
    try:
        while 2 * rows <= limit:
            x, y = make_batch(2 * rows)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            rows *= 2
    except torch.OutOfMemoryError:
        pass
    return rows


# %% [markdown]
# ## 5. Recover in the middle of a step
#
# Now and then a batch is too large for the card. `step_with_retry(model, optimizer, x, y, rows=None)` is meant to
# survive that, by sending the batch through in smaller pieces and adding up their gradients. The line that adds them
# up is right ([lesson 04](../../course/04_accumulation.ipynb) explains it). The recovery has three faults.
#
# - Make exactly one update, on the mean cross-entropy of the **whole batch**. Every `.grad` starts as `None`.
# - Try the whole batch first. Each time that forward or backward runs out of memory, halve the pieces and start
#   again. A failed attempt must leave nothing on the card, so that the first size that can fit does.
# - If one row does not fit, raise `torch.OutOfMemoryError`. Let every other error through at once. In both cases,
#   take no step.
#
# The check passes only the first four arguments, so you may drop `rows`.
#
# <details><summary>Hint 1</summary>
#
# What is still on the card while the `except` block runs? Turn the recursion into a loop, and put one attempt in a
# function of its own.
# </details>
# <details><summary>Hint 2</summary>
#
# Backward starts at the last layer. If it fails half way, what is in `.grad`?
# </details>


# %% starter="step_with_retry"
def step_with_retry(model, optimizer, x, y, rows=None):
    rows = rows or len(x)
    try:
        for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
            (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
    except RuntimeError:
        if rows == 1:
            raise
        return step_with_retry(model, optimizer, x, y, rows // 2)
    optimizer.step()


# %% answer="step_with_retry"
def step_with_retry(model, optimizer, x, y):
    def attempt(rows):
        optimizer.zero_grad()  # a failed backward leaves the later layers' gradients behind
        for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
            (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()

    rows = len(x)
    while True:
        try:
            attempt(rows)
            break
        except torch.OutOfMemoryError:  # any other error is a bug, and smaller pieces hide it
            if rows == 1:
                raise
            # Only decide here. The failed attempt's tensors are freed when this block ends.
            rows //= 2
    # Outside the try: a step that failed half way has moved some weights, and cannot be repeated.
    optimizer.step()


# %% check="step_with_retry" points=1
with check(step_with_retry):
    for too_many, phase in [(16, "forward"), (32, "backward")]:
        job = workloads.recovery.Retry(rows=32, too_many=too_many, phase=phase)
        expect.recovery.recovered(job.run(step_with_retry), job)
    job = workloads.recovery.Retry(rows=8, bug=True)
    expect.recovery.gave_up(job.run(step_with_retry), job)

# %% hidden="step_with_retry" points=2
with check(step_with_retry):
    for rows, too_many, phase in [(50, 25, "backward"), (7, None, ""), (3, 3, "forward")]:
        job = workloads.recovery.Retry(rows, too_many, phase, seed=rows)
        expect.recovery.recovered(job.run(step_with_retry), job)
    for job in [workloads.recovery.Retry(4, bug=True), workloads.recovery.Retry(4, too_many=1)]:
        expect.recovery.gave_up(job.run(step_with_retry), job)


# %% right="step_with_retry"
def step_with_retry(model, optimizer, x, y, pieces=1):
    failed = False
    try:
        for xs, ys in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
            (F.cross_entropy(model(xs), ys) * len(xs) / len(x)).backward()
    except RuntimeError as error:
        if "out of memory" not in str(error) or pieces >= len(x):
            raise
        failed = True
    if failed:
        model.zero_grad()
        torch.cuda.empty_cache()
        return step_with_retry(model, optimizer, x, y, 2 * pieces)
    optimizer.step()
    optimizer.zero_grad()


# %% wrong="step_with_retry" fails="check" says="inside the `except` block"
def step_with_retry(model, optimizer, x, y, rows=None):
    rows = rows or len(x)
    optimizer.zero_grad()
    try:
        for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
            (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
    except torch.OutOfMemoryError:
        if rows == 1:
            raise
        torch.cuda.empty_cache()
        return step_with_retry(model, optimizer, x, y, rows // 2)
    optimizer.step()


# %% wrong="step_with_retry" fails="check" says="still in .grad"
def step_with_retry(model, optimizer, x, y):
    for rows in (len(x) >> halvings for halvings in range(len(x).bit_length())):
        try:
            for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
                (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
        except torch.OutOfMemoryError:
            continue
        return optimizer.step()


# %% wrong="step_with_retry" fails="check" says="you swallowed it"
def step_with_retry(model, optimizer, x, y):
    for rows in (len(x) >> halvings for halvings in range(len(x).bit_length())):
        optimizer.zero_grad()
        try:
            for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
                (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
        except RuntimeError:
            continue
        return optimizer.step()


# %% wrong="step_with_retry" fails="check" says="A skipped batch"
def step_with_retry(model, optimizer, x, y):
    try:
        F.cross_entropy(model(x), y).backward()
    except torch.OutOfMemoryError:
        return
    optimizer.step()


# %% wrong="step_with_retry" fails="check" says="Try the whole batch first"
def step_with_retry(model, optimizer, x, y):
    for xs, ys in zip(x.split(2), y.split(2), strict=True):
        (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
    optimizer.step()


# %% wrong="step_with_retry" fails="hidden" says="Not even one row fits"
def step_with_retry(model, optimizer, x, y):
    for rows in (len(x) >> halvings for halvings in range(len(x).bit_length())):
        optimizer.zero_grad()
        try:
            for xs, ys in zip(x.split(rows), y.split(rows), strict=True):
                (F.cross_entropy(model(xs), ys, reduction="sum") / len(x)).backward()
        except torch.OutOfMemoryError:
            continue
        return optimizer.step()


# %% [markdown]
# ## Done?
#
# The hidden tests try harder cases of the same tasks. Save this notebook, and run them from a terminal in its folder:
#
# ```
# trainfit grade ex03_out_of_memory.ipynb
# ```
