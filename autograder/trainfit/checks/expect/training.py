"""Expectations on schedules, evaluation and optimizers."""

import math

from trainfit.checks.diagnosis import blame
from trainfit.checks.expect.values import that
from trainfit.workloads.runs import Run


def same_schedule(run: Run, oracle: Run, advice: str = "") -> None:
    """The optimizer stepped as often as the oracle's, each time at the same learning rate."""
    got, wanted = run.notes["rates"], oracle.notes["rates"]

    def matches(other: Run) -> bool:
        theirs = other.notes["rates"]
        return len(got) == len(theirs) and all(map(_same_rate, got, theirs))

    if len(got) != len(wanted):
        measured = f"You made {len(got)} updates, and {len(wanted)} are needed."
        raise blame(measured, run, oracle, matches, "wrong-update-count")
    if not matches(oracle):
        first = [*map(_same_rate, got, wanted)].index(False)
        shown = slice(max(first - 2, 0), first + 4)
        measured = (
            f"Update {first} (counting from 0) has the wrong learning rate. "
            f"From update {shown.start} on:\n"
            f"  yours   {_row(got[shown])}\n  wanted  {_row(wanted[shown])}"
        )
        raise blame(measured, run, oracle, matches, "wrong-schedule", advice)
    steps, needed = (x.notes.get("scheduler_steps") for x in (run, oracle))
    that(
        steps == needed,
        f"The scheduler stepped {steps} times for {needed} updates, "
        "so the next epoch would start at the wrong rate.",
        "wrong-schedule",
    )


def can_train_on(run: Run) -> None:
    """After an evaluation, the model is on its device and autograd is recording."""
    that(
        not run.notes["moved"],
        "You moved the model to the host, and left it there. Move each batch to the model.",
        "model-moved",
    )
    that(
        run.notes["recording"],
        "Autograd is still off after you return, so the caller's next backward would raise.\n"
        "`with torch.no_grad():` switches it back on when the block ends.",
        "autograd-left-off",
    )
    that(
        not run.notes["frozen"],
        "You turned requires_grad off and left it off, so the model can no longer be trained.\n"
        "`with torch.no_grad():` records no graph, and changes no parameter.",
        "left-frozen",
    )


def usable_head(run: Run) -> None:
    """The answer left a head of the right shape, and returned an optimizer that can train it."""
    that("unusable" not in run.notes, run.notes.get("unusable", ""), "unusable-head")


def _same_rate(got: float, wanted: float) -> bool:
    return math.isclose(got, wanted, rel_tol=1e-4)


def _row(rates: list[float]) -> str:
    return "  ".join(f"{rate:<8.3g}" for rate in rates).rstrip()
