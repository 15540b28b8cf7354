"""Estimate what each of the course's techniques would take off a measured peak."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trainfit.memory.usage import Phase, Usage

_WORTH_SAYING = 0.05  # of the peak


@dataclass(frozen=True)
class Advice:
    technique: str
    saves_bytes: int  # an estimate
    lesson: str


class _Moment(NamedTuple):
    phase: Phase
    parameters: int  # this and the rest are bytes, in the order of `Role`
    gradients: int
    state: int
    activations: int
    temporaries: int


def advise(usage: Usage, *, mixed_precision: bool, checkpointed: bool) -> list[Advice]:
    """Largest saving first. The whole timeline is rescaled, since another moment may then peak."""
    distinct = {(point.phase, point.by_role) for point in usage.timeline}
    moments = [_Moment(phase, *by_role) for phase, by_role in distinct]
    found = []
    for technique, lesson, saving in _techniques(moments, mixed_precision, checkpointed):
        peak = max((sum(moment[1:]) - saving(moment) for moment in moments), default=0)
        if usage.peak - peak > _WORTH_SAYING * usage.peak:
            found.append(Advice(technique, round(usage.peak - peak), lesson))
    return sorted(found, key=lambda advice: -advice.saves_bytes)


def _techniques(
    moments: list[_Moment], mixed_precision: bool, checkpointed: bool
) -> Iterator[tuple[str, str, Callable[[_Moment], float]]]:
    """Each with the bytes that it would save at a moment."""
    gradients = max((x.gradients for x in moments), default=0)
    # Temporaries that are always there, such as the data, do not follow the batch.
    lasting = min((x.temporaries for x in moments if x.phase is not Phase.FORWARD), default=0)

    def scratch(x: _Moment, phase: Phase) -> int:
        return x.temporaries - lasting if x.phase is phase else 0

    def per_batch(x: _Moment) -> int:
        return x.activations + scratch(x, Phase.BACKWARD)

    def for_updates(x: _Moment) -> int:
        return x.gradients + x.state + scratch(x, Phase.OPTIMIZER)

    yield (
        "Accumulate each batch in 4 micro-batches",
        "04_accumulation",
        lambda x: 0.75 * per_batch(x) - (gradients - x.gradients),
    )
    if not checkpointed:
        yield "Checkpoint the model's blocks", "06_checkpointing", lambda x: 0.6 * x.activations
    if not mixed_precision:
        yield (
            "Run the forward under autocast",
            "05_mixed_precision",
            # Its 16-bit copies of the weights live as long as the activations do.
            lambda x: 0.4 * per_batch(x) - (x.phase is not Phase.OPTIMIZER) * x.parameters / 2,
        )
    yield (
        "Step each parameter during backward",
        "07_large_tensors",
        lambda x: 0.9 * (for_updates(x) - x.state),
    )
    yield (
        "If you are fine-tuning, freeze the model and train LoRA adapters",
        "07_large_tensors",
        lambda x: 0.95 * for_updates(x),
    )
    yield (
        "Shard the model over 2 GPUs",
        "11_sharding",
        lambda x: (x.parameters + for_updates(x)) / 2,
    )
