"""Each rule on a loop with its mistake, and on loops that are unusual but right."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from trainfit import loop

pytestmark = pytest.mark.filterwarnings("ignore")


class Job:
    """Its methods are the lines of a loop, so a test can put them in any order."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.optimizer = SGD(self.model.parameters(), lr=0.1)
        self.x, self.y = torch.randn(40, 4), torch.randint(3, (40,))
        self.loader = DataLoader(TensorDataset(self.x, self.y), batch_size=8)
        self.zero, self.step = self.optimizer.zero_grad, self.optimizer.step
        self.train, self.eval = self.model.train, self.model.eval
        self.halves = 0

    def loss(self, rows=slice(8)):
        return F.cross_entropy(self.model(self.x[rows]), self.y[rows])

    def back(self):
        self.loss().backward()

    def half(self):
        self.halves += 1
        (self.loss(slice(self.halves, self.halves + 8)) / 2).backward()

    def wipe(self):
        for p in self.model.parameters():
            p.grad.data.zero_()

    def clip(self):
        clip_grad_norm_(self.model.parameters(), 0.01)

    def clamp(self):
        clip_grad_value_(self.model.parameters(), clip_value=0.01)

    def norm(self):
        clip_grad_norm_(self.model.parameters(), float("inf"))

    def each(self):
        for p in self.model.parameters():
            clip_grad_norm_(p, 0.01)

    def shrink(self):
        for p in self.model.parameters():
            p.grad.data.mul_(0.5)

    def epoch(self):
        for _ in self.loader:
            self.run("zero back step")

    def score(self):
        return [self.model(x).sum().item() for x, _ in self.loader]

    def validate(self):
        with torch.no_grad():
            self.score()

    def sample(self):
        with torch.no_grad():
            return [self.model(self.x) for _ in range(3)]

    def recalibrate(self):
        with torch.no_grad():
            for x, _ in self.loader:
                self.model(x)

    def freeze_norm(self):
        self.model[1].eval()

    def run(self, lines, times=1):
        for line in lines.split() * times:
            getattr(self, line)()


def found(script):
    job = Job()
    with loop.record() as recording:
        script(job)
    assert recording.failure is None
    return [f.rule + ("?" if f.severity == "note" else "") for f in recording.findings]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("zero back clip step", ""),
        ("back clamp step zero", ""),
        ("back shrink step wipe", ""),
        ("zero back step norm", ""),
        ("back step", "gradients-never-cleared"),
        ("back shrink step", "gradients-never-cleared"),
        ("back zero step", "gradients-cleared-before-step"),
        ("back wipe step", "gradients-cleared-before-step"),
        ("zero step back", "gradients-cleared-before-step"),
        ("zero clip back step", "clipping-has-no-effect"),
        ("zero back step clamp", "clipping-has-no-effect"),
        ("zero back step shrink", "clipping-has-no-effect?"),
        ("zero back each step", "clipped-per-tensor?"),
        ("zero half half clip step", ""),
        ("zero half clip half clip step", "clipped-per-micro-batch?"),
        ("zero half zero half step", "micro-batches-discarded"),
        ("zero back back step", "means-not-divided?"),
        ("zero back back shrink step", ""),
        ("train epoch eval validate", ""),
        ("train freeze_norm epoch eval validate", ""),
        ("epoch eval validate", "training-in-eval-mode"),
        ("eval epoch", "training-in-eval-mode?"),
        ("epoch validate", "validation-in-train-mode"),
        ("epoch sample", ""),
        ("epoch recalibrate", ""),
        ("zero back step validate", "validation-in-train-mode?"),
        ("train epoch eval score", "graphs-built-in-validation"),
    ],
)
def test_order_of_lines(lines, expected):
    assert found(lambda job: job.run(lines, times=3)) == expected.split()


def test_one_validation_alone():
    assert found(Job.validate) == ["validation-in-train-mode?"]


@pytest.mark.parametrize(
    ("padded", "weight", "expected"),
    [
        (False, lambda y: 1 / 3, ["mean-of-means"]),
        (False, lambda y: len(y) / 40, []),
        (True, lambda y: len(y) / 40, ["mean-of-means"]),
        (True, lambda y: (y >= 0).sum() / 35, []),
    ],
)
def test_mean_of_means_with_no_optimizer(padded, weight, expected):
    def script(job):
        if padded:
            job.y[:5] = -100
        for x, y in zip(job.x.split(16), job.y.split(16), strict=True):
            (weight(y) * F.cross_entropy(job.model(x), y)).backward()

    assert found(script) == expected


@pytest.mark.parametrize(
    ("flush", "expected"),
    [(False, "last-window-never-stepped"), (True, "short-window-underweighted?")],
)
def test_last_window(flush, expected):
    def script(job):
        for i in range(1, 6):
            job.half()
            if i % 2 == 0 or (flush and i == 5):
                job.run("step zero")

    assert found(script) == [expected]


@pytest.mark.parametrize(
    ("make", "batch", "epoch", "expected"),
    [
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 20), "step tick", "", ""),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 4), "step", "tick", ""),
        (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4), "step tick", "", ""),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 5), "step tick", "", "scheduler-too-fast?"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 4), "step tick", "", "scheduler-too-fast"),
        (lambda o: lr_scheduler.StepLR(o, 1), "step tick", "", "scheduler-too-fast"),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 20), "step", "tick", "scheduler-too-slow"),
        (lambda o: lr_scheduler.StepLR(o, 9), "tick step", "", "scheduler-before-optimizer"),
    ],
)
def test_schedules(make, batch, epoch, expected):
    def script(job):
        job.tick = make(job.optimizer).step
        for _ in range(4):
            for _ in job.loader:
                job.run("zero back " + batch)
            job.run(epoch)

    assert found(script) == expected.split()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda j: j.model.__setitem__(3, nn.Linear(8, 5)), "parameters-not-in-optimizer"),
        (lambda j: j.model.append(nn.Linear(3, 3)), "parameters-not-in-optimizer?"),
        (lambda j: j.model[0].requires_grad_(False), ""),
        (
            lambda j: j.model[0].register_forward_hook(lambda m, x, y: y.detach()),
            "parameters-get-no-gradient?",
        ),
        (lambda j: j.optimizer.param_groups[0].update(lr=0), "parameters-never-change"),
        (lambda j: j.optimizer.param_groups[0].update(lr=1e-60), "parameters-never-change"),
    ],
)
def test_parameters(change, expected):
    def script(job):
        change(job)
        job.run("epoch", times=4)

    assert found(script) == expected.split()


def gan(job):
    critic = nn.Linear(3, 1)
    optimizer = SGD(critic.parameters(), lr=0.1)
    for _ in range(3):
        fake = job.model(job.x)
        critic.zero_grad()
        F.softplus(-critic(torch.randn(7, 3))).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        optimizer.step()
        job.zero()
        F.softplus(-critic(fake)).mean().backward()
        job.step()


def lbfgs(job):
    optimizer = torch.optim.LBFGS(job.model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = job.loss()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)


def manual_sgd(job):
    for _ in range(4):
        job.model.zero_grad()
        job.back()
        for p in job.model.parameters():
            p.data -= 0.1 * p.grad


def skipped_steps(job):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=1 / 64)
    scheduler = lr_scheduler.OneCycleLR(job.optimizer, 0.1, total_steps=6)
    for _ in range(6):
        job.zero()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = job.loss()
        scaler.scale(loss).backward()
        scaler.unscale_(job.optimizer)
        job.clip()
        scaler.step(job.optimizer)
        scaler.update()
        scheduler.step()
    assert scaler.get_scale() < 2.0**20


def checkpointed(job):
    for reentrant in (True, True, False, False):
        job.zero()
        hidden = checkpoint(job.model[1:], job.model[0](job.x), use_reentrant=reentrant)
        F.cross_entropy(hidden, job.y).backward()
        job.step()


def teacher(job):
    frozen = copy.deepcopy(job.model)
    for _ in range(3):
        with torch.no_grad():
            target = frozen(job.x)
        job.zero()
        F.mse_loss(job.model(job.x), target).backward()
        job.step()


def adversarial(job):
    for _ in range(3):
        x = job.x.clone().requires_grad_()
        F.cross_entropy(job.model(x), job.y).backward()
        job.zero()
        F.cross_entropy(job.model(job.x + 0.1 * x.grad.sign()), job.y).backward()
        job.run("step zero")


def gradient_penalty(job):
    for _ in range(3):
        loss = job.loss()
        slopes = torch.autograd.grad(loss, list(job.model.parameters()), create_graph=True)
        (loss + sum(slope.square().sum() for slope in slopes)).backward()
        job.run("step zero")


@pytest.mark.parametrize(
    "script",
    [gan, lbfgs, manual_sgd, skipped_steps, checkpointed, teacher, adversarial, gradient_penalty],
)
def test_unusual_loops_are_clean(script):
    assert found(script) == []
