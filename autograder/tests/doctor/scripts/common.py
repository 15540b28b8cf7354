"""What the scripts are built from."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD
from torch.utils.data import (
    TensorDataset,
)

SCRIPTS = []
X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)


def script(function):
    SCRIPTS.append(function)
    return function


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *middle, nn.Linear(8, 3))


def setup(*middle, lr=0.1):
    model = mlp(*middle)
    return model, SGD(model.parameters(), lr=lr)


def batches(count=10):
    return [(X[i % 5 :: 5], Y[i % 5 :: 5]) for i in range(count)]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def epochs(loader, before=lambda epoch: None, count=2):
    model, optimizer = setup()
    for epoch in range(count):
        before(epoch)
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
    return model
