"""Tell which sheet a notebook is, whatever it is called and whatever saved it."""

import re
from collections.abc import Sequence

from nbformat import NotebookNode

from trainfit.errors import TrainfitError
from trainfit.notebooks.repair import grade_id
from trainfit.notebooks.repair_names import defined_names
from trainfit.sources import Sheet


def identify(notebook: NotebookNode, sheets: Sequence[Sheet], name: str = "The file") -> Sheet:
    """The sheet whose exercises the notebook holds most of. Its metadata settles a tie."""
    own = notebook.metadata.get("trainfit")
    claimed = own.get("sheet") if isinstance(own, dict) else None
    words = _exercise_words(notebook)
    evidence = [
        (sum(exercise.id in words for exercise in sheet.exercises), sheet.name == claimed)
        for sheet in sheets
    ]
    best = max(evidence, default=(0, False))
    if not any(best):
        if isinstance(claimed, str):
            problem = f"is the sheet {claimed!r}, not one of"
        else:
            problem = "holds no exercise of"
        known = ", ".join(sheet.name for sheet in sheets)
        raise TrainfitError(
            f"{name} {problem}: {known}. Give the notebook of an exercise sheet, "
            "and for a private sheet add --sheet PATH.py."
        )
    tied = [sheet for sheet, found in zip(sheets, evidence, strict=True) if found == best]
    if len(tied) > 1:
        raise TrainfitError(
            f"{name} could be any of: {', '.join(sheet.name for sheet in tied)}. "
            "Say which with --sheet."
        )
    return tied[0]


def _exercise_words(notebook: NotebookNode) -> set[str | None]:
    words = {grade_id(cell) for cell in notebook.cells}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            words.update(defined_names(cell.source), re.findall(r"\bcheck\((\w+)", cell.source))
    return words
