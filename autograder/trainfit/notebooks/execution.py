"""Run a lesson's notebook in a fresh kernel of this Python, the same way on every machine."""

import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode, v4

from trainfit.notebooks.outputs import scrubber, tidy
from trainfit.settings import DEVICE_VARIABLE, SECRET_VARIABLE

_CELL_SECONDS = 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PEAK_RSS = """\
import sys as _sys
if _sys.platform == "win32":
    _peak = __import__("psutil").Process().memory_info().peak_wset
else:
    _peak = __import__("resource").getrusage(0).ru_maxrss
    _peak *= 1 if _sys.platform == "darwin" else 1024
_peak"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_rss: int


class CellFailed(Exception):
    """`line` counts from 1 within the cell, and is 1 where the traceback names none."""

    def __init__(self, index: int, line: int, traceback: str) -> None:
        super().__init__(traceback)
        self.index, self.line = index, line


class _Client(NotebookClient):
    """Notes an error that an Output widget swallows, or a broken explorer would pass unseen."""

    swallowed: dict[str, Any] | None = None

    def output(
        self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int
    ) -> NotebookNode | None:
        output = super().output(outs, msg, display_id, cell_index)
        if output is None and msg["msg_type"] == "error":
            self.swallowed = msg["content"]
        return output


def execute(notebook: NotebookNode) -> Cost:
    """Fill in the notebook's outputs, or raise CellFailed."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="trainfit-", ignore_cleanup_errors=True) as folder:
        # With no folders to search, "python3" is this Python's ipykernel, whatever is installed.
        manager = AsyncKernelManager(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            ip="127.0.0.1",
        )
        client = _Client(
            notebook,
            km=manager,
            timeout=_CELL_SECONDS,
            iopub_timeout=_CELL_SECONDS,  # by default, output that is 4 seconds late is dropped
            raise_on_iopub_timeout=True,
            record_timing=False,
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        )
        client.reset_execution_trackers()
        with client.setup_kernel(cwd=folder, env=_environment(folder), cleanup_kc=True):
            for index in range(len(notebook.cells)):
                _run_cell(client, index)
            cost = Cost(time.perf_counter() - started, _peak_rss(client))
        scrub = scrubber(Path(folder))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = tidy(cell.outputs, scrub)
    return cost


def _environment(folder: str) -> dict[str, str]:
    dropped = ("MPLBACKEND", SECRET_VARIABLE)
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        DEVICE_VARIABLE: "cpu",
        "CUDA_VISIBLE_DEVICES": "-1",
        "OMP_NUM_THREADS": "1",  # the thread count changes how sums round
        "MKL_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "IPYTHONDIR": os.path.join(folder, ".ipython"),  # no profile or start-up file of the user's
        "TMPDIR": folder,
    }


def _run_cell(client: _Client, index: int) -> None:
    count = client.code_cells_executed + 1
    try:
        client.execute_cell(client.nb.cells[index], index, execution_count=count)
        if client.swallowed:
            raise CellExecutionError.from_cell_and_msg(client.nb.cells[index], client.swallowed)
    except CellExecutionError as error:
        traceback = _COLOUR.sub("", error.traceback).rpartition("\n------------------\n")[2].strip()
        line = re.search(rf"In\[{count}\], line (\d+)", traceback)
        raise CellFailed(index, int(line[1]) if line else 1, traceback) from error
    except CellTimeoutError as error:
        raise CellFailed(index, 1, f"It ran for over {_CELL_SECONDS} seconds.") from error
    except DeadKernelError as error:
        raise CellFailed(index, 1, "The kernel died. Did it run out of RAM?") from error


def _peak_rss(client: NotebookClient) -> int:
    cells = client.nb.cells
    cells.append(v4.new_code_cell(_PEAK_RSS))
    client.execute_cell(cells[-1], len(cells) - 1)
    result = next(out for out in cells.pop().outputs if out.output_type == "execute_result")
    return int(result.data["text/plain"])
