"""Let `nbgrader generate_assignment` hand out each exercise's starter, and not a bare stub.

In a course's nbgrader_config.py:

    from trainfit.notebooks.keep_starters import release_preprocessors
    c.GenerateAssignment.preprocessors = release_preprocessors()
"""

from typing import Any

from nbformat import NotebookNode
from nbgrader.converters import GenerateAssignment
from nbgrader.preprocessors import ClearSolutions, NbGraderPreprocessor


class KeepStarters(NbGraderPreprocessor):
    """Put the starter from an answer cell's metadata where ClearSolutions left its stub."""

    def preprocess_cell(
        self, cell: NotebookNode, resources: Any, cell_index: int
    ) -> tuple[NotebookNode, Any]:
        if "starter" in cell.metadata.get("trainfit", {}):
            cell.source = cell.metadata.pop("trainfit")["starter"]
        return cell, resources


def release_preprocessors() -> list[type]:
    """nbgrader's own steps from source to release, with KeepStarters in its place."""
    steps = list(GenerateAssignment.preprocessors.default())
    steps.insert(steps.index(ClearSolutions) + 1, KeepStarters)
    return steps
