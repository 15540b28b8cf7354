# %% [markdown]
# # 12. Tuning: spend the budget where it matters
#
# Your loop is correct and it fits. Now it has to run many times, to choose the numbers that no gradient chooses for you.
# In this lesson you will
#
# - make trials that are repeatable and cannot disturb each other;
# - search on the right scale, and stop hopeless trials early;
# - run a real search with Optuna, and another with Ray Tune;
# - tell a better setting from a luckier seed.
#
# **Time:** about 30 minutes, and an hour for the sheet. No GPU is needed. Two cells need the `tuning` extra, and tell you
# so if it is missing. The sheet does not need it.

# %%
import itertools
import math
import random
import statistics
import tempfile
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from IPython.display import display
from torch import nn

import trainfit
from trainfit import local_ray, measure, views, workloads

device = trainfit.device()
pixels, labels = workloads.digits()
splits = {"train": slice(0, 768), "validation": slice(768, 1280), "test": slice(1280, None)}


def losses_by_epoch(config, seed=0, on="validation"):
    """Train a new model for as long as you keep asking, and give its loss after each epoch."""
    torch.manual_seed(seed)
    x, y = pixels.to(device), labels.to(device)
    width = config.get("width", 32)
    model = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.SGD(
        model.parameters(), config["lr"], momentum=0.9, weight_decay=config.get("weight_decay", 0)
    )
    shuffle = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(splits["train"].stop, generator=shuffle).split(128):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = F.cross_entropy(model(x[splits[on]]), y[splits[on]]).item()
        yield loss


def trial(config, epochs=9, **options):
    return list(itertools.islice(losses_by_epoch(config, **options), epochs))


# %% [markdown]
# ## The search that went nowhere
#
# A **hyperparameter** is a number that you set before training, such as the learning rate. A **config** is one choice of
# them all, and a **trial** is one training run with it. Here is the simplest search there is: six random learning rates.

# %%
torch.manual_seed(1)
tried = []
for _ in range(6):
    tried.append(torch.rand(1).item())
    print(f"lr {tried[-1]:.4f}: validation loss {trial({'lr': tried[-1]})[-1]:.4f}")
assert len(set(tried)) == 2

# %% [markdown]
# Six trials, and only two learning rates. Each trial seeds the global generator, as a repeatable trial should. The search
# then draws its next config from that same generator, which is in the same state every time.
#
# A trial must be a **pure function of its config and its seed**. Nothing else may flow in, and only its score may flow out.
#
# | what leaks | what you see | the cure |
# |---|---|---|
# | a model or optimizer that trials share | later trials look better, whatever their config | build them inside the trial, or `copy.deepcopy` |
# | a config that the training code edits | the winner cannot be run again | hand over a copy, nested parts too |
# | a generator that nobody seeded | one config, different scores | seed torch, NumPy and `random` ([lesson 09](09_data_and_seeds.ipynb)) |
# | a generator that the trial reseeded | the same config again and again | give the search its own, or put the state back |
#
# To put the state back, torch has `with torch.random.fork_rng():`, NumPy has `np.random.get_state` and `set_state`, and Python
# has `random.getstate` and `setstate`. Here the search will own a `random.Random`, which no trial can reach.
#
# ## Search on the right scale
#
# **Predict:** the learning rate could be anywhere from 0.0001 to 10. How much of that range trains well?

# %%
rates = [10 ** (exponent / 4) for exponent in range(-16, 5)]
sweep = [trial({"lr": lr})[-1] for lr in rates]
GOOD = (0.05, 1.0)
trains_well = [lr for lr, loss in zip(rates, sweep, strict=True) if loss < 0.3]
assert GOOD[0] <= min(trains_well) < max(trains_well) <= GOOD[1]
assert sweep[0] > 2 and not sweep[-1] < 2
views.lines(
    {"loss": [loss if loss < 3 else 3 for loss in sweep]},
    x=rates,
    logx=True,
    title="One narrow valley, between too slow and unstable",
    xlabel="learning rate",
    ylabel="validation loss (cut off at 3)",
    level=("guessing", math.log(10)),
)

# %% [markdown]
# Little more than one of its five powers of ten. We will call 0.05 to 1 the *good band*. Outside it the model soon learns next
# to nothing, so tune the learning rate first. Most other hyperparameters give small gains, and only after that.
#
# The axis is logarithmic because a learning rate acts by ratios: 0.001 is to 0.01 what 0.1 is to 1. A uniform draw between
# 0.0001 and 10 lands above 1 nine times in ten. Draw the **exponent** uniformly instead, and each power of ten gets the
# same share. Do the same for weight decay. Keep a plain scale for things like a dropout rate. If the
# winner lies at an end of its range, the best value may be beyond it: widen the range and search again.
#
# ## Grid or random?
#
# Here are three ways to spend 16 trials on two hyperparameters. The good band is shaded.

# %%
rng = random.Random(0)


def draw():
    return {"lr": 10 ** rng.uniform(-4, 1), "weight_decay": 10 ** rng.uniform(-6, -3)}


grid = itertools.product([10 ** (-4 + 5 * i / 3) for i in range(4)], [1e-6, 1e-5, 1e-4, 1e-3])
searches = {
    "Grid": [{"lr": lr, "weight_decay": decay} for lr, decay in grid],
    "Random, plain scale": [draw() | {"lr": rng.uniform(1e-4, 10)} for _ in range(16)],
    "Random, log scale": [draw() for _ in range(16)],
}
assert sum(rng.uniform(1e-4, 10) > 1 for _ in range(10_000)) in range(8_800, 9_200)
good = [{c["lr"] for c in each if GOOD[0] <= c["lr"] <= GOOD[1]} for each in searches.values()]
assert len(good[2]) > max(len(good[0]), len(good[1]))
views.tuning.coverage(searches, GOOD, "Random search on a log scale tries the most good rates")

# %% [markdown]
# The grid pays for 16 trials and learns about four learning rates. If weight decay matters little, three quarters of it is
# repetition. Random search tries 16 values of *every* hyperparameter.
#
# One picture could be luck, so play the game a thousand times. Hide the best point somewhere in a square, and see which
# search comes closer.
#
# **Predict:** does random search always win?


# %%
def random_wins(dimensions_that_matter):
    target = [rng.random() for _ in range(dimensions_that_matter)]
    on_grid = itertools.product([1 / 8, 3 / 8, 5 / 8, 7 / 8], repeat=2)
    at_random = [(rng.random(), rng.random()) for _ in range(16)]

    def miss(points):
        return min(math.dist(point[:dimensions_that_matter], target) for point in points)

    return miss(at_random) < miss(on_grid)


wins = {n: statistics.fmean(random_wins(n) for _ in range(1000)) for n in (1, 2)}
assert wins[2] < 0.5 < wins[1]
print(f"random wins {wins[1]:.0%} of games when one matters, and {wins[2]:.0%} when both do")

# %% [markdown]
# No. A grid is the better cover when everything matters equally. In practice a few hyperparameters matter far more than the
# rest and you do not know which, so random search is the safer default.
#
# ## Stop the losers early
#
# Most trials are plainly hopeless after one epoch. **Successive halving** acts on that. Train every config a little, up to
# the first **rung**. Keep the best third, and train those to three times as many epochs. Repeat until one is left. The
# factor, 3 here, is called `eta`.
#
# To see what that saves and what it risks, we will pay once for all 27 epochs of 27 configs, and replay the decisions on
# the recorded curves.

# %%
rng = random.Random(0)
configs = [draw() for _ in range(27)]
curves = [trial(config, epochs=27) for config in configs]


def score(index, epoch):
    loss = curves[index][epoch - 1]
    return loss if math.isfinite(loss) else math.inf


def replay(first_rung=1, eta=3):
    """How many epochs each config would have been given."""
    reached = [first_rung] * len(configs)
    alive, rung = list(range(len(configs))), first_rung
    while rung < 27 and len(alive) > 1:
        alive = sorted(alive, key=lambda index: score(index, rung))[: max(len(alive) // eta, 1)]
        rung = min(rung * eta, 27) if len(alive) > 1 else 27
        reached = [rung if index in alive else epochs for index, epochs in enumerate(reached)]
    return reached


ranking = sorted(range(27), key=lambda index: score(index, 27))


def what_if(first_rung=1, eta=3):
    reached = replay(first_rung, eta)
    winner = min((i for i in range(27) if reached[i] == 27), key=ranking.index)
    place = ranking.index(winner) + 1
    title = f"Halving pays for {sum(reached)} of {27 * 27} epochs. Its winner ranks {place} of 27"
    return views.tuning.halving(curves, reached, title, winner)


assert sum(replay()) == 27 * 1 + 9 * 2 + 3 * 6 + 1 * 18 == 27 * 27 / 9
assert replay().index(27) in ranking[:9]
what_if()

# %% [markdown]
# A ninth of the cost, including the winner's run to the end. That sum holds only if a survivor **resumes** from its
# checkpoint: going from 3 epochs to 9 then costs 6, not 9.
#
# The risk is in the curves that cross. A low learning rate starts slowly and may finish best, and an early rung cuts it.
#
# **Try it.** How late must the first rung be to find the very best config? What does that cost?

# %%
views.explore(what_if, first_rung=[1, 2, 3, 5, 9, 14], eta=[2, 3, 4, 9])

# %% [markdown]
# You cannot know the right first rung in advance. **Hyperband** hedges: it runs several *brackets* of successive halving,
# from many configs with an early first rung to a few that are never cut.
#
# ## Trials that fail
#
# A wide search will reach configs that diverge and configs that do not fit. Neither may end the search, and neither may win
# it. **Predict:** which loss does `min` choose here?

# %%
diverged = trial({"lr": 1e6, "weight_decay": 1e-3}, epochs=3)[-1]
assert math.isnan(min([diverged, 0.3, 0.1]))
print("min:", min([diverged, 0.3, 0.1]), "  sorted:", sorted([0.3, diverged, 0.1]))

# %% [markdown]
# The NaN. Every comparison with it is false, so a NaN that comes first is never beaten, and one in the middle breaks a
# sort. That is why `score` turned it into infinity. Now a config that is too wide for its card:

# %%
try:
    with measure("4MiB"):
        trial({"lr": 0.1, "width": 8192})
except torch.OutOfMemoryError as error:
    print(error)

# %% [markdown]
# That says nothing about the config's quality, and if you score it as bad, your search is
# biased against large models. Try the same config again with a smaller micro-batch, which
# [lesson 04](04_accumulation.ipynb) showed is the same experiment. Retry *after* the `except` block and keep no exception,
# because its traceback holds the dead trial's tensors ([lesson 03](03_out_of_memory.ipynb)). Catch
# `torch.OutOfMemoryError` and nothing wider, or a typing mistake will look like a hundred bad configs.
#
# ## Learn where to look: Optuna
#
# Random search never learns. A **model-based** sampler does. TPE, the tree-structured Parzen estimator, splits the past
# trials into good and bad, and proposes configs that are likelier among the good. Model-based sampling plus Hyperband is
# the idea of **BOHB** (2018). Its original library has had no release since that year, and Optuna has both halves.

# %%
INSTALL = 'Skipped: this needs the tuning extra. Run: pip install optuna "ray[tune]==2.61.*"'


def objective(attempt):
    config = {
        "lr": attempt.suggest_float("lr", 1e-4, 10, log=True),
        "weight_decay": attempt.suggest_float("weight_decay", 1e-6, 1e-3, log=True),
    }
    for epoch, loss in zip(range(1, 28), losses_by_epoch(config), strict=False):
        attempt.report(loss, epoch)
        if not math.isfinite(loss) or attempt.should_prune():
            raise optuna.TrialPruned
    return loss


if find_spec("optuna"):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name="digits",  # Hyperband picks each trial's bracket from this name
        direction="minimize",
        sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5),
        pruner=optuna.pruners.HyperbandPruner(min_resource=3, max_resource=27, reduction_factor=3),
    )
    study.optimize(objective, n_trials=40, catch=[torch.OutOfMemoryError])

    chosen = [t.params["lr"] for t in study.trials]
    finished = [t.state == optuna.trial.TrialState.COMPLETE for t in study.trials]
    spent = sum(len(t.intermediate_values) for t in study.trials)
    assert spent < 40 * 27 and study.best_value < 0.2
    assert sum(GOOD[0] < lr < GOOD[1] for lr in chosen[-20:]) > 20 * math.log10(20) / 5
    print(f"best loss {study.best_value:.3f} at lr {study.best_params['lr']:.3f}")
    print(f"{spent} epochs spent, of the {40 * 27} that 40 whole trials would take")
    title = "After a random start, the sampler gathers around the good band"
    display(views.tuning.study(chosen, finished, GOOD, title))
else:
    print(INSTALL)

# %% [markdown]
# Each bracket needs its own start-up trials before the model takes over, so with only a dozen trials this is no better than
# random search. Give `create_study` a `storage="sqlite:///study.db"` and `load_if_exists=True`, and the study survives a crash.
#
# ## Many processes: Ray Tune
#
# Ray Tune runs trials in worker processes, on one machine or on many, and hands each its share of CPUs and GPUs. Its
# `ASHAScheduler` is successive halving that never waits for a rung to fill: a trial goes on if it is among the best *so far*.
#
# A plain `ray.init()` asks cloud metadata addresses where it is running, even with usage statistics off.
# `local_ray.started` runs a private Ray that talks only to itself, and stops it afterwards. Import `ray` inside its block.
# This is the lesson's slowest cell, because Ray has several processes to start.


# %%
def trainable(config):
    for loss in losses_by_epoch(configs[config["index"]]):
        tune.report({"loss": loss if math.isfinite(loss) else math.inf})


if all(map(find_spec, ["ray", "pyarrow", "tensorboardX"])):
    gpus = int(device.type == "cuda")
    with local_ray.started(cpus=2, gpus=gpus), tempfile.TemporaryDirectory() as folder:
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler

        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1, "gpu": gpus}),
            # To let Tune draw the configs: {"lr": tune.loguniform(1e-4, 10)} and num_samples.
            param_space={"index": tune.grid_search(list(range(8)))},
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                scheduler=ASHAScheduler(max_t=9, grace_period=1, reduction_factor=3),
                max_concurrent_trials=1,  # with more, who is stopped depends on who reports first
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=folder, verbose=0, progress_reporter=tune.CLIReporter()
            ),
        ).fit()
        rows = [
            (r.config["index"], r.metrics["training_iteration"], r.metrics["loss"]) for r in results
        ]

    for index, epochs, loss in sorted(rows):
        print(f"lr {configs[index]['lr']:7.4f}: stopped at epoch {epochs}, loss {loss:.3f}")
        assert loss > 1 or math.isclose(loss, score(index, epochs), rel_tol=0.05)
    assert len(rows) == 8 and sum(epochs for _, epochs, _ in rows) < 8 * 9
else:
    print(INSTALL)

# %% [markdown]
# Those are our first eight configs, and another process got the losses that we recorded. That is what a pure trial buys you.
# The first had no rival yet, so it ran to the end however bad it was. That is the price of never waiting.
#
# On a cluster, one line changes: `local_ray.started(...)` becomes `local_ray.connected("HOST:6379")`, which in your own
# code is `ray.init(address="HOST:6379")`. Then `storage_path` must be a place that every node can reach. A share such as
# `"gpu": 0.25` puts four trials on a card, but Ray does not limit their memory: the four peaks must fit together.
#
# ## A better config, or a luckier seed?
#
# All our trials used seed 0. Take the four best configs, and train each again with five other seeds.
#
# **Predict:** will they do as well again?

# %%
finalists = ranking[:4]
again = {i: [trial(configs[i], 27, seed=seed)[-1] for seed in range(1, 6)] for i in finalists}
searched, typical = score(finalists[0], 27), statistics.fmean(again[finalists[0]])
assert searched < typical
views.tuning.seeds(
    {f"{place}. lr {configs[i]['lr']:.3f}": again[i] for place, i in enumerate(finalists, start=1)},
    [score(i, 27) for i in finalists],
    f"The winner scored {searched:.3f} in the search, and averages {typical:.3f} on fresh seeds",
)

# %% [markdown]
# Not quite. The lowest of many noisy scores is partly the best and partly the luckiest, so expect it to be too good. And a
# learning rate at the edge of stability can do well on one seed and fail on the next. Choose
# among the finalists by their **mean over the same few seeds**.
#
# The validation set has now helped to choose, so its loss flatters the winner too. That is what the third split is for. Look
# at the test set for the winner alone, once the choice is final, and report the spread with the mean. If you choose on
# test scores, you have two validation sets and no test.

# %%
winner = min(finalists, key=lambda i: statistics.fmean(again[i]))
tested = [trial(configs[winner], 27, seed=seed, on="test")[-1] for seed in range(1, 6)]
print(
    f"lr {configs[winner]['lr']:.3f}, chosen from {len(configs)} configs: test loss "
    f"{statistics.fmean(tested):.3f}, standard deviation {statistics.stdev(tested):.3f} over 5 seeds"
)

# %% [markdown]
# That may well be *below* the validation loss. Each split is only some 500 digits, and one can be easier than another.
# The test loss need not be the higher one. It is the one that no choice has favoured.
#
# ## On a real GPU
#
# Trials in one process share one allocator. Between trials, `memory_allocated` should come back to the same figure. If it
# climbs, something is keeping an old model, and a later config will be blamed for it.

# %%
with measure() as meter:
    for config in configs[:3]:
        trial(config, epochs=1)
        report = f"held after the trial: meter {meter.current} B"
        if device.type == "cuda":
            report += f", memory_allocated {torch.cuda.memory_allocated()} B"
        print(report)
assert meter.current == 0

# %% [markdown]
# ## Checklist
#
# - Does a trial give the same score twice, whatever ran in between?
# - Are the learning rate and weight decay drawn on a log scale, and is the winner away from the edges of the range?
# - Do survivors resume, and is the first rung late enough for a slow starter?
# - Does NaN rank last? Is an out-of-memory trial retried or recorded, and does any other error stop the search?
# - Is the winner's lead larger than the spread over seeds?
# - Was the test set used only after the choice was made?
#
# **Now practise:** [sheet 12](../exercises/12_tuning/ex12_tuning.ipynb).
#
# **Next:** [13. Capstone](13_capstone.ipynb) puts the whole course to work on one broken training run.
