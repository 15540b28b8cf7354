"""Run the recorder and the rules over a block of code."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from trainfit.loop import events
from trainfit.loop.findings import Finding
from trainfit.loop.recorder import Recorder
from trainfit.loop.rules import RULES


@dataclass
class Counts:
    """Calls seen. Loss modules, recomputation and `autograd.grad` are not among them."""

    forwards: int = 0
    backwards: int = 0
    steps: int = 0
    clips: int = 0
    scheduler_steps: int = 0

    def add(self, event: events.Event) -> None:
        match event:
            case events.Forward():
                self.forwards += 1
            case events.Backward():
                self.backwards += 1
            case events.Step(nested=False):
                self.steps += 1
            case events.Clip():
                self.clips += 1
            case events.SchedulerStep():
                self.scheduler_steps += 1


@dataclass
class Recording:
    """`counts` is live. `findings` is filled when the block ends, however it ends."""

    counts: Counts = field(default_factory=Counts)
    findings: list[Finding] = field(default_factory=list)


@contextmanager
def record() -> Iterator[Recording]:
    """Watch the training that this thread does inside the block, without changing it."""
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

    try:
        with Recorder(emit).watching():
            yield recording
    finally:
        found = [finding for rule in rules for finding in rule.findings.values()]
        recording.findings = sorted(found, key=lambda finding: finding.severity != "error")
