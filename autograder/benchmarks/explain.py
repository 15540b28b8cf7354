"""Time `trainfit explain`, start-up included, on one message and on logs at the size limit."""

import os
import subprocess
import sys
import time

from trainfit.memory.messages import SIZE_LIMIT

MESSAGE = (
    "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; 14.50 GiB "
    "already allocated; 256.00 MiB free; 14.75 GiB reserved in total by PyTorch)\n"
)
STEP = "[rank0]: 2025-01-02 03:04:05 INFO step 1234 | loss 1.2345 | cuda memory 2.50 GiB\n"


def filled(line: str) -> str:
    return MESSAGE + line * ((SIZE_LIMIT - len(MESSAGE)) // len(line))


def seconds(text: str) -> tuple[float, float]:
    """Wall time, and CPU time where the system reports that of child processes."""
    command = [sys.executable, "-m", "trainfit", "explain"]
    start, cpu = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu


def main() -> None:
    logs = {
        "one message": MESSAGE,
        "a training log at the limit": filled(STEP),
        "nothing but errors": filled(MESSAGE),
        "one endless number": filled("1"),
        "blank lines": filled("\n"),
    }
    for name, text in logs.items():
        wall, cpu = min(seconds(text) for _ in range(3))
        print(f"{name:30}{wall:.2f} s, of which CPU {cpu:.2f} s")


if __name__ == "__main__":
    main()
