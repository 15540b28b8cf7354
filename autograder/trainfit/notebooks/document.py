"""What every generated notebook shares: its metadata, its cell names and its text on disk."""

import re
from collections import Counter
from collections.abc import Iterable

import nbformat
from nbformat import NotebookNode, v4

from trainfit.sources import Cell

FORMAT = 1
_KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}


def new_notebook(cells: list[NotebookNode], **identity: str) -> NotebookNode:
    metadata = {
        "kernelspec": _KERNEL,
        "language_info": {"name": "python", "pygments_lexer": "ipython3"},
        "trainfit": {**identity, "format": FORMAT},
    }
    return v4.new_notebook(cells=cells, metadata=nbformat.from_dict(metadata))


def new_cell(cell: Cell, name: str) -> NotebookNode:
    make = v4.new_markdown_cell if cell.kind in ("markdown", "manual") else v4.new_code_cell
    return make(cell.source, id=name)


def cell_names(cells: Iterable[Cell]) -> dict[int, str]:
    """Name each cell after its first line, so that adding a cell renames no other.

    The keys are the cells' lines. The hyphen keeps these names apart from exercise ids.
    """
    seen: Counter[str] = Counter()
    names = {}
    for cell in cells:
        words = re.findall(r"[a-z0-9]+", cell.source.partition("\n")[0].lower())
        kind = "text" if cell.kind == "markdown" else "code"
        name = f"{kind}-{'-'.join(words[:6])[:48] or 'cell'}"
        seen[name] += 1
        names[cell.line] = name if seen[name] == 1 else f"{name}_{seen[name]}"
    return names


def to_bytes(notebook: NotebookNode) -> bytes:
    return (nbformat.writes(notebook) + "\n").encode("utf-8")
