"""Watch a kernel and everything that it starts, and end them together."""

import contextlib
import os
import signal
import sys
import threading
import time

import psutil

from trainfit.units import format_bytes

PAST_TIME = "ran past the time limit"
PAST_MEMORY = "went past the memory limit"
KILLED = "was killed by the system"

_INTERVAL = 0.1
_SEARCH_INTERVAL = 0.5  # looking for new descendants reads every process on the machine


class Watch:
    """Holds the descendants of this process to their limits, from a thread.

    Memory is read, not capped with an rlimit: CUDA reserves far more address space than it uses.
    """

    def __init__(self, pid: int, memory: int) -> None:
        self.ending: str | None = None  # how the kernel ended, to follow "The cell ..."
        self._kernel = psutil.Process(pid)
        self._memory = memory
        self._clock = (float("inf"), 0.0)
        self._seen: set[psutil.Process] = {self._kernel}
        self._searched = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def allow(self, seconds: float) -> None:
        self._clock = (time.monotonic() + seconds, seconds)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        ending = None
        while not ending and not self._stopping.wait(_INTERVAL):
            ending = self._crash() or self._breach()
        self.ending = ending or "was stopped"
        self._kill_all()

    def _crash(self) -> str | None:
        try:
            code = self._kernel.wait(timeout=0)
        except psutil.TimeoutExpired:
            return None
        if code is not None and code < 0:
            if code == -signal.SIGTERM or code == -signal.SIGKILL:
                return KILLED
            return f"crashed Python ({signal.strsignal(-code)})"
        return f"ended the Python process (exit code {int(code or 0)})"

    def _breach(self) -> str | None:
        deadline, seconds = self._clock
        if time.monotonic() > deadline:
            return f"{PAST_TIME} of {seconds:g} s"
        due = time.monotonic() > self._searched + _SEARCH_INTERVAL
        family = self._family() if due else self._seen
        # Resident sizes are cheap to read, but count a shared page once for each process.
        if all(sum(_size(p, exact) for p in family) > self._memory for exact in (False, True)):
            return f"{PAST_MEMORY} of {format_bytes(self._memory)}"
        return None

    def _family(self) -> set[psutil.Process]:
        # Remembered, since outside Linux an orphan is no longer a descendant.
        self._seen = {process for process in self._seen if process.is_running()}
        self._seen.update(psutil.Process().children(recursive=True))
        self._searched = time.monotonic()
        return self._seen

    def _kill_all(self) -> None:
        family = self._family()
        kill_group(self._kernel.pid)
        deadline = time.monotonic() + 10
        while family and time.monotonic() < deadline:
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family, timeout=1)
            family = self._family()


def kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def adopt_orphans() -> None:
    """On Linux, become the parent of any descendant that loses its own, so that none escapes."""
    if sys.platform == "linux":
        import ctypes

        set_child_subreaper = 36
        ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def _size(process: psutil.Process, exact: bool) -> int:
    try:
        if not exact:
            return process.memory_info().rss
        sizes = process.memory_full_info()
    except psutil.AccessDenied:
        return _size(process, exact=False) if exact else 0
    except psutil.Error:
        return 0
    return getattr(sizes, "pss", sizes.uss) + getattr(sizes, "swap", 0)
