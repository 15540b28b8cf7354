"""What every rule is built from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar

from trainfit.loop import events
from trainfit.loop.findings import Finding

Key = TypeVar("Key")
Value = TypeVar("Value")


class Rule:
    """One mistake. A method `on_scheduler_step` is called with each `SchedulerStep`, and so on.

    Keep state bounded, with `Recent`: a loop may run for days and make optimizers as it goes.
    """

    name: ClassVar[str]
    lesson: ClassVar[str] = "01_training_loop"

    def __init__(self) -> None:
        self.findings: dict[tuple[str, int], Finding] = {}

    def handlers(self) -> Iterator[tuple[type, Callable[[Any], None]]]:
        for method in dir(self):
            if method.startswith("on_"):
                yield getattr(events, method[3:].title().replace("_", "")), getattr(self, method)

    def report(self, site: events.Site, message: str, *, certain: bool) -> None:
        """Keep the first finding at a line, unless a certain one follows a doubtful one."""
        place = (site.line.file, site.line.number)
        known = self.findings.get(place)
        if known is None or (certain and known.severity == "note"):
            self.findings[place] = Finding(
                self.name, "error" if certain else "note", *place, message, self.lesson
            )


class Recent(dict[Key, Value]):
    """A defaultdict that forgets its oldest key when it is full."""

    def __init__(self, default: Callable[[], Value], size: int = 64) -> None:
        self._default, self._size = default, size

    def __missing__(self, key: Key) -> Value:
        if len(self) >= self._size:
            del self[next(iter(self))]
        value = self[key] = self._default()
        return value


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if re.search('(ch|s)$', noun) else 's'}"


def listed(words: Iterable[object], most: int = 4) -> str:
    shown = [str(word) for word in words]
    if len(shown) > most:
        shown[most - 1 :] = [f"{len(shown) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def named(parameters: Iterable[events.Parameter]) -> str:
    # Layers that are called on their own have no path to tell their parameters apart.
    names = Counter(sorted(parameter.name for parameter in parameters))
    return listed(name if n == 1 else f"{name} ({n} of them)" for name, n in names.items())
