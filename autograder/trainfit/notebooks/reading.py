"""Read any notebook that people save, and return it valid, current and free of outputs."""

import json
import re
from pathlib import Path
from typing import Any

from nbformat import NotebookNode, from_dict

from trainfit.errors import TrainfitError
from trainfit.units import MiB, format_bytes

MAX_BYTES = 50 * MiB
MAX_CELLS = 2000

_SAVE_AGAIN = "Save it again as .ipynb from Jupyter, Colab or VS Code."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF": "a PDF",
    b"\x00\x05\x16\x07": "a macOS resource fork",
    b"{\\rtf": "rich text",
    b"<": "a web page",
}


def read_bytes(path: Path) -> bytes:
    """The file's bytes. One past the size limit is refused without being loaded."""
    if path.is_dir():
        raise TrainfitError(f"{path} is a folder. Give the .ipynb file inside it.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TrainfitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    _check_size(data, str(path))
    return data


def parse_notebook(data: bytes, name: str = "The file") -> NotebookNode:
    """A format 4.5 notebook whose cell ids are unique. Errors call it `name`."""
    _check_size(data, name)
    document = _load_json(data, name)
    cells = _raw_cells(document)
    if cells is None:
        raise TrainfitError(f"{name} holds JSON, but no list of notebook cells. {_SAVE_AGAIN}")
    if len(cells) > MAX_CELLS:
        raise TrainfitError(
            f"{name} has {len(cells)} cells, and the limit is {MAX_CELLS}. Delete the spare ones."
        )
    notebook = from_dict(
        {
            "nbformat": 4,
            "nbformat_minor": 5,
            "metadata": _mapping(document.get("metadata")),
            "cells": [_cell(cell, f"Cell {n} of {name}") for n, cell in enumerate(cells, 1)],
        }
    )
    make_ids_unique(notebook.cells)
    return notebook


def make_ids_unique(cells: list[NotebookNode]) -> None:
    """Give a new id to each cell whose own is missing, malformed or held by an earlier cell."""
    reserved = {cell.id for cell in cells if isinstance(cell.get("id"), str)}
    spare = (f"added-{n}" for n in range(2 * len(cells)) if f"added-{n}" not in reserved)
    seen = set()
    for cell in cells:
        own = cell.get("id")
        if not (isinstance(own, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", own)) or own in seen:
            cell.id = next(spare)
        seen.add(cell.id)


def _check_size(data: bytes, name: str) -> None:
    if len(data) > MAX_BYTES:
        raise TrainfitError(
            f"{name} is larger than the limit of {format_bytes(MAX_BYTES)}. "
            "Clear its outputs and save it again."
        )


def _load_json(data: bytes, name: str) -> Any:
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise TrainfitError(f"{name} is {kind}, not a notebook. Give the .ipynb file itself.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what a Windows editor calls ANSI
    if not text.strip():
        raise TrainfitError(f"{name} is empty. {_SAVE_AGAIN}")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if re.search(r"^<{7} ", text, re.MULTILINE):
            problem = "holds the markers of a git merge conflict. Resolve the conflict."
        elif text.lstrip().startswith("{"):
            problem = f"is damaged or cut short ({error}). {_SAVE_AGAIN}"
        else:
            problem = f"is not a notebook. {_SAVE_AGAIN}"
        raise TrainfitError(f"{name} {problem}") from error


def _raw_cells(document: Any) -> list[Any] | None:
    if not isinstance(document, dict):
        return None
    # Before format 4, cells lay in worksheets.
    pages = [document] if "cells" in document else document.get("worksheets")
    if not isinstance(pages, list):
        return None
    if not all(isinstance(page, dict) and isinstance(page.get("cells"), list) for page in pages):
        return None
    return [cell for page in pages for cell in page["cells"]]


def _cell(raw: Any, where: str) -> dict[str, Any]:
    source = (raw.get("source") or raw.get("input") or "") if isinstance(raw, dict) else None
    if isinstance(source, list) and all(isinstance(line, str) for line in source):
        source = "".join(source)
    if not isinstance(source, str):
        raise TrainfitError(f"{where} is damaged: it holds no text. {_SAVE_AGAIN}")
    kind = raw.get("cell_type")
    metadata = _mapping(raw.get("metadata"))
    cell = {
        "cell_type": kind if kind in ("code", "raw") else "markdown",
        "id": raw.get("id") or metadata.get("id"),  # Colab keeps it in the metadata
        "metadata": metadata,
        # Half of a surrogate pair is valid JSON, but cannot be written as UTF-8.
        "source": source.replace("\r\n", "\n").encode("utf-8", "replace").decode("utf-8"),
    }
    if kind == "code":
        cell |= {"outputs": [], "execution_count": None}
    elif isinstance(raw.get("attachments"), dict):
        cell["attachments"] = {
            name: {mime: data for mime, data in bundle.items() if isinstance(data, str)}
            for name, bundle in _mapping(raw["attachments"]).items()
            if isinstance(bundle, dict)
        }
    return cell


def _mapping(value: Any, depth: int = 10) -> dict[str, Any]:
    """`value` if it is a mapping, without any nesting deep enough to overflow the stack."""
    return _pruned(value, depth) if isinstance(value, dict) else {}


def _pruned(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item, depth - 1) for key, item in value.items() if depth}
    if isinstance(value, list):
        return [_pruned(item, depth - 1) for item in value if depth]
    return value
