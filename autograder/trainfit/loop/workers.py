"""The random draws behind a first batch: in a worker, forked or spawned, or with none."""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import get_worker_info

from trainfit.callsite import Line, is_user_file
from trainfit.loop import _torch, generators
from trainfit.loop.events import Draw

_MOST_DRAWS = 6  # keeps a report short enough for workers to share one pipe
_SETS_STATE = {"set_state", "setstate", "set_rng_state", "state", "advance", "jumped"}
_MAKES_GENERATOR = {"default_rng", "RandomState", "Random", "Generator"}


def _traced(fetch: Callable[..., Any], *args: Any) -> tuple[Any, list[CodeType]]:
    """The batch, and the code that made it. Call only where no profiler is set."""
    ran: dict[CodeType, None] = {}

    def note(frame: FrameType, event: str, _: object) -> None:
        ran[frame.f_code] = None

    sys.setprofile(note)
    try:
        batch = fetch(*args)
    finally:
        sys.setprofile(None)
    return batch, [code for code in ran if code.co_filename != __file__]


def _may_reseed(ran: Iterable[CodeType]) -> bool:
    names = {name for code in ran for name in code.co_names}
    return any("seed" in name for name in names) or bool(names & (_SETS_STATE | _MAKES_GENERATOR))


def without_workers(fetch: Callable[..., Any], *args: Any) -> tuple[Any, tuple[Draw, ...]]:
    """The batch, and what its sampler and its dataset drew from the shared generators."""
    if sys.getprofile() is not None:
        return fetch(*args), ()
    before = _torch.unseen(generators.states, generators.shared())
    batch, ran = _traced(fetch, *args)
    reseeds = _may_reseed(code for code in ran if is_user_file(code.co_filename))
    return batch, tuple(
        Draw(name, before.get(name), after, reseeds, None)
        for name, after in _torch.unseen(generators.states, generators.shared()).items()
        if after != before.get(name)
    )


@dataclass
class Probe:
    """Stands in for `worker_init_fn`. Whatever goes wrong in it costs the report, and no more."""

    init: Callable[[int], None] | None
    collate: Any
    pipe: Any

    def __call__(self, worker: int) -> None:
        if self.init is not None:
            self.init(worker)
        self._worker = worker
        self._patch = contextlib.ExitStack()
        self._patch.enter_context(_torch.around_fetch(self._first_fetch))

    def _first_fetch(self, fetch: Callable[..., Any], *args: Any) -> Any:
        self._patch.close()
        if sys.getprofile() is not None:
            return fetch(*args)
        before = self._states()
        batch, ran = _traced(fetch, *args)
        with contextlib.suppress(Exception), self.pipe:
            self.pipe.send((self._worker, self._draws(before, ran)))
        return batch

    def _states(self) -> dict[str, bytes]:
        with contextlib.suppress(Exception):
            info: Any = get_worker_info()
            held = generators.held(dataset=info.dataset, collate_fn=self.collate)
            return _torch.unseen(generators.states, held | generators.shared())
        return {}

    def _draws(self, before: dict[str, bytes], ran: list[CodeType]) -> tuple[Draw, ...]:
        reseeds = _may_reseed(ran)
        own = [code for code in ran if is_user_file(code.co_filename)]
        return tuple(
            Draw(
                name, before.get(name), after, reseeds or name not in before, self._line(name, own)
            )
            for name, after in self._states().items()
            if after != before.get(name)
        )[:_MOST_DRAWS]

    def _line(self, generator: str, own: list[CodeType]) -> Line | None:
        """Where a held generator is used, or where a shared one is seeded."""
        attribute = generator.rpartition(".")[2]
        init = getattr(self.init, "__code__", None)
        for code in [*own, *([init] if init and is_user_file(init.co_filename) else [])]:
            for step in dis.get_instructions(code):
                named = step.argval if isinstance(step.argval, str) else ""
                if named == attribute or (code is init and named.endswith("seed")):
                    number = step.positions and step.positions.lineno
                    return Line(code.co_filename, number or code.co_firstlineno, code.co_name)
        return None
