"""Run the recorder and the rules over a block of code."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from trainfit.loop import events
from trainfit.loop.findings import Finding
from trainfit.loop.graphs import Memory
from trainfit.loop.recorder import Recorder
from trainfit.loop.rules import RULES
from trainfit.loop.watch import Watch


@dataclass
class Counts:
    """Loss modules and recomputation are no forwards; `autograd.grad` is no backward."""

    forwards: int = 0
    backwards: int = 0
    steps: int = 0
    clips: int = 0
    scheduler_steps: int = 0
    forwards_in_16_bits: int = 0
    recomputations: int = 0  # those that were compared, which is not all in a long run
    compiled_calls: int = 0

    def add(self, event: events.Event) -> None:
        match event:
            case events.Forward(half=half):
                self.forwards += 1
                self.forwards_in_16_bits += half is not None
            case events.Backward():
                self.backwards += 1
            case events.Step(nested=False):
                self.steps += 1
            case events.Clip():
                self.clips += 1
            case events.SchedulerStep():
                self.scheduler_steps += 1
            case events.Recomputed():
                self.recomputations += 1
            case events.CompiledCall():
                self.compiled_calls += 1


@dataclass
class Recording:
    """`counts` is live. The rest is filled when the block ends, however it ends."""

    counts: Counts = field(default_factory=Counts)
    findings: list[Finding] = field(default_factory=list)
    updates: int = 0  # of the weights, by hand too; optimizers that take turns share one
    failure: str | None = None  # a traceback, if a fault of the recorder's own ended it early


@contextmanager
def record(*, memory: Memory | None = None, max_updates: int | None = None) -> Iterator[Recording]:
    """Watch the training that this thread does inside the block, without changing it.

    memory: a running meter, which lets the rules see tensors that pile up, and name their lines.
    max_updates: raise `StepLimit` in the loop when it sets out on one more update than this.
    """
    recording = Recording()
    rules = [rule() for rule in RULES]
    handlers: dict[type, list[Callable[[Any], None]]] = defaultdict(list)
    for rule in rules:
        for kind, handler in rule.handlers():
            handlers[kind].append(handler)

    def emit(event: events.Event) -> None:
        recording.counts.add(event)
        for handler in handlers[type(event)]:
            handler(event)

    watch = Watch(emit)
    recorder = Recorder(watch, memory, max_updates)
    try:
        with recorder.watching():
            yield recording
    finally:
        recording.updates, recording.failure = recorder.updates.count, watch.failure
        found = [finding for rule in rules for finding in rule.findings.values()]
        recording.findings = sorted(found, key=lambda finding: finding.severity != "error")
