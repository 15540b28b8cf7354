"""A decoder-only transformer at any size, with a switch for each way of saving memory."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    hidden: int  # the width inside each MLP
    vocabulary: int
    positions: int = 0  # rows of a learnt position table, if there is one
    gated: bool = False  # a three-matrix MLP and no biases
    tied: bool = False  # the head shares the embedding's weight


MODELS = {
    "GPT-2": Shape(12, 768, 12, 3072, 50257, positions=1024, tied=True),
    "7B": Shape(32, 4096, 32, 11008, 32000, gated=True),
}


def written_out_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    length = q.shape[-2]
    future = q.new_full((length, length), -math.inf).triu(1)
    return (q / math.sqrt(q.shape[-1]) @ k.mT + future).softmax(dim=-1) @ v


class Adapted(nn.Module):
    """A linear layer beside a low-rank pair."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, shape: Shape, fused_attention: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.fused_attention = shape, fused_attention
        width, bias = shape.width, not shape.gated
        self.attention_norm = nn.LayerNorm(width, bias=bias, dtype=dtype)
        self.qkv = nn.Linear(width, 3 * width, bias, dtype=dtype)
        self.mix = nn.Linear(width, width, bias, dtype=dtype)
        self.mlp_norm = nn.LayerNorm(width, bias=bias, dtype=dtype)
        self.widen = nn.Linear(width, shape.hidden * (1 + shape.gated), bias, dtype=dtype)
        self.narrow = nn.Linear(shape.hidden, width, bias, dtype=dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.mix(self._attend(self.qkv(self.attention_norm(x))))
        return x + self.narrow(self._activate(self.widen(self.mlp_norm(x))))

    def _attend(self, qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.unflatten(2, (self.shape.heads, -1)).transpose(1, 2) for x in qkv.chunk(3, 2))
        if self.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = written_out_attention(q, k, v)
        return mixed.transpose(1, 2).flatten(2)

    def _activate(self, x: torch.Tensor) -> torch.Tensor:
        if not self.shape.gated:
            return F.gelu(x)
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


class Transformer(nn.Module):
    """Maps tokens of shape (batch, length) to logits. It has no dropout and no rotary positions."""

    def __init__(
        self,
        shape: Shape,
        *,
        fused_attention: bool = True,
        checkpointing: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.embedding = nn.Embedding(shape.vocabulary, shape.width, dtype=dtype)
        self.positions = None
        if shape.positions:
            self.positions = nn.Embedding(shape.positions, shape.width, dtype=dtype)
        self.blocks = nn.ModuleList(
            Block(shape, fused_attention, dtype) for _ in range(shape.layers)
        )
        self.norm = nn.LayerNorm(shape.width, bias=not shape.gated, dtype=dtype)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False, dtype=dtype)
        if shape.tied:
            self.embedding.weight = self.head.weight

    def features(self, tokens: torch.Tensor) -> torch.Tensor:
        """What the head reads: one vector for each token."""
        x = self.embedding(tokens)
        if self.positions is not None:
            x = x + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return self.norm(x)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(tokens))

    def adapt(self, rank: int) -> None:
        """Freeze every weight, and give each linear layer of each block a low-rank pair."""
        self.requires_grad_(False)
        for block in self.blocks:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(block, name, Adapted(layer, rank))
