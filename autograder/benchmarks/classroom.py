"""Time `trainfit class grade`.

    python autograder/benchmarks/classroom.py compare [--count 40]
    python autograder/benchmarks/classroom.py scale [--counts 50 100 200 400]

`compare` grades one class with trainfit and then with stock `nbgrader autograde`, and fails if any
test cell's score differs. `scale` shows time and memory against the size of the class. Times are of
whole commands, with their start-up. Use a machine that is otherwise idle.
"""

import argparse
import copy
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from joblib import cpu_count

from trainfit.classroom.course.book import Book
from trainfit.classroom.course.folder import Course
from trainfit.classroom.course.setup import initialise
from trainfit.notebooks.sheets import release_notebook
from trainfit.settings import DEVICE_VARIABLE, SECRET_VARIABLE
from trainfit.sources import Sheet
from trainfit.units import MiB

RIGHT = 0.7  # the chance that an answer is right
TARGET = 4


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    writer: int  # the command's own peak resident bytes
    total: int  # with its kernels, counting a shared page once


def make_class(root: Path, name: str, count: int) -> tuple[Course, Sheet]:
    """No two students have the same answers, and everyone attempts every exercise."""
    course, _ = initialise(root, [name])
    sheet = course.sheet(name)
    release, chance = release_notebook(sheet), random.Random(0)
    seen: set[tuple[str, ...]] = set()
    for _ in range(1000 * count):
        answers = tuple(
            chance.choice([e.answer, *e.right] if chance.random() < RIGHT else e.wrong).source
            for e in sheet.exercises
        )
        if answers in seen:
            continue
        seen.add(answers)
        notebook = copy.deepcopy(release)
        cells = {cell.id: cell for cell in notebook.cells}
        for exercise, answer in zip(sheet.exercises, answers, strict=True):
            cells[exercise.id].source = answer
        path = course.notebook("submitted", f"student{len(seen):04}", sheet.name)
        path.parent.mkdir(parents=True)
        nbformat.write(notebook, path)
        if len(seen) == count:
            return course, sheet
    sys.exit(f"{sheet.name} has too few right and wrong answers for {count} different students.")


def timed(course: Course, device: str, *command: str) -> Cost:
    environment = os.environ | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "OMP_NUM_THREADS": "1",
        DEVICE_VARIABLE: device,
        SECRET_VARIABLE: course.secret,
    }
    log = course.root / "benchmark.log"
    start, before, writer, total = time.perf_counter(), os.times(), 0, 0
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=course.root,
            env=environment,
            stdout=output,
            stderr=output,
        )
        own = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [p.memory_full_info() for p in (own, *own.children(recursive=True))]
                writer = max(writer, sizes[0].rss)
                total = max(total, sum(getattr(size, "pss", size.uss) for size in sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
    if process.returncode:
        sys.exit(log.read_text(encoding="utf-8", errors="replace")[-3000:])
    after = os.times()
    cpu = sum(after[2:4]) - sum(before[2:4])
    return Cost(time.perf_counter() - start, cpu, writer, total)


def scores(course: Course, sheet: Sheet) -> dict[tuple[str, str], float | None]:
    with Book(course) as book:
        students = course.students_in("submitted", sheet.name)
        entries = {student: book.entry(student, sheet.name) for student in students}
    return {
        (student, cell): mark.auto
        for student, entry in entries.items()
        for cell, mark in (entry.marks if entry else {}).items()
    }


def show(label: str, count: int, cost: Cost) -> None:
    print(
        f"| {label} | {count} | {cost.wall:.1f} | {cost.wall / count:.2f} | {cost.cpu:.1f} "
        f"| {cost.writer / MiB:.0f} | {cost.total / MiB:.0f} |",
        flush=True,
    )


def compare(folder: Path, name: str, count: int, device: str) -> None:
    ours, sheet = make_class(folder / "ours", name, count)
    stock = Course(shutil.copytree(ours.root, folder / "stock"))
    fast = timed(ours, device, "trainfit", "class", "grade", sheet.name)
    show("`trainfit class grade`", count, fast)
    slow = timed(stock, device, "nbgrader", "autograde", sheet.name, "--Execute.timeout=120")
    show("`nbgrader autograde`", count, slow)

    one, other = scores(ours, sheet), scores(stock, sheet)
    if differences := [key for key in one | other if one.get(key) != other.get(key)]:
        sys.exit(f"The scores differ: {differences}")
    failed = sum(score == 0 for score in one.values())
    print(f"\nAll {len(one)} cells have equal scores, and {failed} of them are 0.")
    print(f"{slow.wall / fast.wall:.2f} times as fast (the target on two cores is {TARGET}).")


def scale(folder: Path, name: str, counts: list[int], device: str) -> None:
    for count in counts:
        course, sheet = make_class(folder / str(count), name, count)
        command = "trainfit", "class", "grade", sheet.name
        show("first run", count, timed(course, device, *command))
        show("nothing changed", count, timed(course, device, *command))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["compare", "scale"])
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--counts", type=int, nargs="+", default=[50, 100, 200, 400])
    parser.add_argument("--sheet", default="04_accumulation")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    print(f"{options.sheet} on {options.device}, {cpu_count()} cores\n")
    print("| Run | Submissions | Wall s | s each | CPU s | Writer MiB | All MiB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        if options.mode == "compare":
            compare(Path(folder), options.sheet, options.count, options.device)
        else:
            scale(Path(folder), options.sheet, options.counts, options.device)


if __name__ == "__main__":
    main()
