"""Mark a test cell from its verdicts, never from what it displayed."""

import base64
import binascii
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbformat import NotebookNode
from nbformat.v4 import new_output

from trainfit.classroom.kernel import Run
from trainfit.classroom.limits import MAX_TEXT
from trainfit.classroom.results import CellResult
from trainfit.verdict import Outcome


def unmarked(cell: NotebookNode, outcome: Outcome, message: str) -> CellResult:
    """The result of a test cell that reached no verdict."""
    metadata = cell.metadata.nbgrader
    hidden = metadata.grade_id.endswith("_hidden")
    return CellResult(metadata.grade_id, hidden, outcome, int(metadata.points), message)


def mark(cell: NotebookNode, run: Run, verdicts: list[dict[str, Any]]) -> CellResult:
    failed = [verdict for verdict in verdicts if verdict["outcome"] != Outcome.PASSED]
    if failed:
        result = unmarked(cell, Outcome(failed[0]["outcome"]), failed[0]["message"][:MAX_TEXT])
        result = replace(result, mistake=failed[0]["mistake"])
    elif run.error:
        result = unmarked(cell, Outcome.NOT_YET, f"The test stopped with {run.error}")
    elif not verdicts:
        result = unmarked(cell, Outcome.NOT_YET, "The test ended without reaching a verdict.")
    else:
        result = unmarked(cell, Outcome.PASSED, "")
    return replace(
        result,
        device=verdicts[-1]["device"] if verdicts else None,
        margins=tuple(margin for verdict in verdicts for margin in verdict["margins"]),
        pictures=_pictures(run.outputs),
    )


def agreeing_outputs(outputs: list[NotebookNode], result: CellResult) -> list[NotebookNode]:
    """Outputs from which nbgrader reads the same mark.

    It takes any error or stderr for 0 and a final value for partial credit. Tracebacks and
    warnings also quote the test's source.
    """
    kept = [
        output
        for output in outputs
        if output.output_type == "display_data" or output.get("name") == "stdout"
    ]
    if result.outcome is not Outcome.PASSED:
        name, text = result.outcome.value, result.message
        kept.append(new_output("error", ename=name, evalue=text, traceback=[f"{name}: {text}"]))
    return kept


def _pictures(outputs: list[NotebookNode]) -> tuple[bytes, ...]:
    pictures = []
    for output in outputs:
        with suppress(KeyError, TypeError, binascii.Error):
            pictures.append(base64.b64decode(output["data"]["image/png"]))
    return tuple(pictures)
