"""The usual wrong ways to add up the gradients of a batch's pieces."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from trainfit.workloads.runs import Run, Suspect

PADDING = -100


def wrong_sums(run: Callable[..., Run], micro_batch: int, y: torch.Tensor) -> list[Suspect]:
    """Each mistake is a wrong weight on each piece's summed loss."""
    counts = [max(int((piece != PADDING).sum()), 1) for piece in y.split(micro_batch)]
    rows = [len(piece) for piece in y.split(micro_batch)]
    pieces, total = len(counts), int((y != PADDING).sum())
    unit = "rows" if y.dim() == 1 else "real tokens"
    real = [int((piece != PADDING).sum()) for piece in y.split(micro_batch)]
    sizes = f"Your pieces hold {_listing(real)} {unit}"
    last = [0.0] * (pieces - 1) + [1.0]
    whole = [float(size == micro_batch) for size in rows]
    kept = max(sum(count for count, keep in zip(real, whole, strict=True) if keep), 1)

    only_last = (
        "Only the last piece is in your gradient. Something clears or overwrites .grad between "
        "pieces, or backward runs once, after the loop."
    )
    dropped = (
        f"The last {len(y) % micro_batch} of the {len(y)} rows never reached your gradient. "
        "A piece that is not full still counts."
    )
    mean_of_means = (
        f"You took a mean of means. {sizes}, yet each piece has the same say in your gradient. "
        f"It is the {unit} that should have the same say."
    )
    mistakes = [
        (
            "unscaled-pieces",
            f"You ran {pieces} pieces, and added their gradients at full size. "
            "What does each piece's loss average over?",
            [1 / count for count in counts],
        ),
        (
            "sum-not-mean",
            f"That is the gradient of the sum over {total} {unit}, and the mean is wanted.",
            [1.0] * pieces,
        ),
        *(
            ("mean-of-means", mean_of_means, [1 / (count * divisor) for count in counts])
            for divisor in {pieces, max(len(y) // micro_batch, 1), sum(map(bool, real))}
        ),
        ("mean-of-means", mean_of_means, [micro_batch / len(y) / count for count in counts]),
        (
            "divided-by-micro-batch",
            f"You divided each piece's mean loss by micro_batch. Its weight is its share of all "
            f"the {unit}.",
            [1 / (count * micro_batch) for count in counts],
        ),
        (
            "divided-by-rows",
            f"You divided by the {len(y)} rows, and the mean is over {total} real tokens.",
            [1 / len(y)] * pieces,
        ),
        (
            "divided-in-loop",
            "You divide .grad inside the loop, so the early pieces are divided again and again.",
            [float(total) ** (index - pieces) for index in range(pieces)],
        ),
        (
            "padding-counted",
            "Each piece's mean is over its padding too: reduction='none' gives a zero there.",
            [count / (size * y[0].numel() * total) for size, count in zip(rows, real, strict=True)],
        ),
        (
            "padding-counted",
            f"You divided by all {y.numel()} positions, but only {total} hold real tokens. "
            "Padding is counted in your denominator.",
            [1 / y.numel()] * pieces,
        ),
        (
            "weighted-by-rows",
            f"You weighted each piece by its rows. {sizes}, and the mean is over those.",
            [size / len(y) / count for size, count in zip(rows, counts, strict=True)],
        ),
        (
            "divided-twice",
            f"You divided twice: each piece's loss is already a mean over its {unit}.",
            [1 / (count * total) for count in counts],
        ),
        ("pieces-discarded", only_last, [keep / total for keep in last]),
        ("pieces-discarded", only_last, [keep / counts[-1] for keep in last]),
        ("last-piece-dropped", dropped, [keep / total for keep in whole]),
        ("last-piece-dropped", dropped, [keep / kept for keep in whole]),
    ]
    return [
        Suspect(name, message, partial(run, partial(_weighted_sum, micro_batch, weights)))
        for name, message, weights in mistakes
        if not all(math.isclose(weight * total, 1) for weight in weights)
    ]


def _weighted_sum(
    micro_batch: int, weights: Sequence[float], model: nn.Module, x: torch.Tensor, y: torch.Tensor
) -> None:
    losses = F.cross_entropy(model(x).flatten(0, -2), y.flatten(), reduction="none")
    per_row = torch.tensor(weights, device=x.device).repeat_interleave(micro_batch)[: len(y)]
    (losses.view(len(y), -1).sum(dim=1) @ per_row).backward()


def _listing(numbers: Sequence[int]) -> str:
    words = [str(number) for number in numbers]
    if len(words) > 8:
        words = [*words[:3], "...", *words[-2:]]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
