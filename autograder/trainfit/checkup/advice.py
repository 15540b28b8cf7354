"""Estimate what each of the course's techniques would take off a measured peak."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainfit.memory.usage import Phase, Point, Usage

_WORTH_SAYING = 0.05  # of the peak


@dataclass(frozen=True)
class Advice:
    technique: str
    saves_bytes: int  # an estimate
    lesson: str


class _Bytes(NamedTuple):
    """In the order of `Role`."""

    parameters: float
    gradients: float
    state: float
    activations: float
    temporaries: float


def advise(usage: Usage, *, mixed_precision: bool, checkpointed: bool) -> list[Advice]:
    """Largest saving first. The whole timeline is rescaled, since another moment may then peak."""
    found = []
    for technique, lesson, total in _techniques(usage, mixed_precision, checkpointed):
        peak = max((total(_Bytes(*point.by_role), point) for point in usage.timeline), default=0)
        if usage.peak - peak > _WORTH_SAYING * usage.peak:
            found.append(Advice(technique, round(usage.peak - peak), lesson))
    return sorted(found, key=lambda advice: -advice.saves_bytes)


def _techniques(
    usage: Usage, mixed_precision: bool, checkpointed: bool
) -> Iterator[tuple[str, str, Callable[[_Bytes, Point], float]]]:
    """Each with the total that it would leave at a point of the timeline."""
    moments = [(_Bytes(*point.by_role), point.phase) for point in usage.timeline]
    gradients = max((held.gradients for held, _ in moments), default=0)
    # Temporaries that last through an optimizer's step, such as the data, do not follow the batch.
    lasting = min((x.temporaries for x, phase in moments if phase is Phase.OPTIMIZER), default=None)
    if lasting is None:
        lasting = min((x.temporaries for x, phase in moments if phase is Phase.BACKWARD), default=0)

    def scratch(held: _Bytes, point: Point, phase: Phase) -> float:
        return max(0, held.temporaries - lasting) if point.phase is phase else 0

    def per_batch(held: _Bytes, point: Point) -> float:
        return held.activations + scratch(held, point, Phase.BACKWARD)

    yield (
        "Accumulate each batch in 4 micro-batches",
        "04_accumulation",
        lambda x, point: point.total - 0.75 * per_batch(x, point) + gradients - x.gradients,
    )
    if not checkpointed:
        yield (
            "Checkpoint the model's blocks",
            "06_checkpointing",
            lambda x, point: point.total - 0.6 * x.activations,
        )
    if not mixed_precision:
        yield (
            "Run the forward under autocast",
            "05_mixed_precision",
            # Its 16-bit copies of the weights live as long as the activations do.
            lambda x, point: (
                point.total
                - 0.4 * per_batch(x, point)
                + (0 if point.phase is Phase.OPTIMIZER else x.parameters / 2)
            ),
        )
    yield (
        "Step each parameter during backward",
        "07_large_tensors",
        lambda x, point: point.total - 0.9 * (x.gradients + scratch(x, point, Phase.OPTIMIZER)),
    )
    yield (
        "If you are fine-tuning, freeze the model and train LoRA adapters",
        "07_large_tensors",
        lambda x, point: (
            point.total - 0.95 * (x.gradients + x.state + scratch(x, point, Phase.OPTIMIZER))
        ),
    )
    yield (
        "Shard the model over 2 GPUs",
        "11_sharding",
        lambda x, point: (
            point.total
            - (x.parameters + x.gradients + x.state + scratch(x, point, Phase.OPTIMIZER)) / 2
        ),
    )
