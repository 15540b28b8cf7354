"""Parameters that are not trained: mistakes, and right code that resembles them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam

from .common import batches, script, setup, update


@script
def gradient_statistics():
    model, optimizer = setup()
    for x, y in batches(4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # ?optimizer-never-steps
        model[0].weight.grad.norm()


@script
def critic_that_only_passes_gradients_on():
    (model, optimizer), (critic, unused) = setup(), setup()
    for x, _ in batches(4):
        unused.zero_grad()
        optimizer.zero_grad()
        critic(F.pad(model(x), (0, 1))).mean().backward()  # ?optimizer-never-steps
        optimizer.step()


@script
def optimizer_made_and_replaced():
    model, optimizer = setup()
    optimizer = Adam(model.parameters())
    for x, y in batches(4):
        update(optimizer, F.cross_entropy(model(x), y))


@script
def layer_added_after_the_optimizer():
    model, optimizer = setup()
    model.append(nn.Linear(3, 3))  # !parameters-not-in-optimizer
    for x, y in batches(3):
        update(optimizer, F.cross_entropy(model(x), y))


@script
def model_grown_in_stages():
    model, optimizer = setup()
    for _ in range(2):
        model.append(nn.Linear(3, 3))
        optimizer.add_param_group({"params": model[-1].parameters()})
        model.append(nn.Linear(3, 3).requires_grad_(False))
        for x, y in batches(3):
            update(optimizer, F.cross_entropy(model(x), y))


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4) for _ in range(2)]  # !parameters-not-in-optimizer
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Remade(nn.Linear):
    def forward(self, x):
        return nn.Linear(3, 3)(super().forward(x))  # !parameters-not-in-optimizer


def train(model, parameters=None):
    optimizer = SGD(parameters or model.parameters(), lr=0.1)
    for x, y in batches(3):
        update(optimizer, F.cross_entropy(model(x), y))


@script
def layers_in_a_plain_list(marks=Listed):
    train(Listed())


@script
def layer_made_in_forward(marks=Remade):
    train(Remade(4, 3))


@script
def listed_layers_that_are_registered_held_or_frozen():
    registered, held, frozen = Listed(), Listed(), Listed()
    registered.again = nn.ModuleList(registered.layers)
    train(registered)
    train(held, [*held.parameters(), *nn.ModuleList(held.layers).parameters()])
    nn.ModuleList(frozen.layers).requires_grad_(False)
    train(frozen)


@script
def lazy_layers():
    train(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))


@script
def reparametrised_after_the_optimizer():
    model, optimizer = setup()
    nn.utils.parametrizations.spectral_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    for x, y in batches(3):
        update(optimizer, F.cross_entropy(model(x), y))


@script
def backward_left_out():
    model, optimizer = setup()
    for x, y in batches(4):
        F.cross_entropy(model(x), y)  # ?graphs-built-in-validation
        optimizer.step()  # !parameters-get-no-gradient


@script
def gradients_assigned_by_hand():
    model, optimizer = setup()
    for x, y in batches(4):
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad = gradient
        optimizer.step()


@script
def evolution_strategy():
    model, optimizer = setup()
    for x, y in batches(4):
        with torch.no_grad():
            score = F.cross_entropy(model(x), y)
        for p in model.parameters():
            p.grad = score * torch.randn_like(p)
        optimizer.step()


@script
def rate_of_zero():
    model, optimizer = setup(lr=0)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # !parameters-never-change


@script
def equal_and_opposite_updates():
    bias = torch.tensor([1.5, 1.5], requires_grad=True)
    optimizer = SGD([bias], lr=2**-10)
    for _ in range(30):
        update(optimizer, bias[0] - bias[1])
