"""A learner's own copy of the lessons and sheets. Needs no Jupyter.

A manifest holds the digest of each file as it was written. A file is replaced only while it still
has that digest, so nothing that the learner saved is ever written over.
"""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from trainfit.errors import TrainfitError
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.layout import find_sources, holds_sources

STATE_FOLDER = ".trainfit"
_FORMAT = 1


@dataclass
class Refresh:
    """What happened to each file, by its path in the workspace."""

    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # the learner has changed these
    behind: list[str] = field(default_factory=list)  # kept, though the course has a newer one


def refresh(workspace: Path, root: Path) -> Refresh:
    """Make the workspace from the course at `root`, or bring its untouched files up to date."""
    _refuse_unfit(workspace.resolve(), root.resolve())
    notebooks = [path for source in find_sources(root) if (path := source.for_learners).is_file()]
    if not notebooks:
        raise TrainfitError(f"{root} has no notebooks yet. Run: trainfit build")
    manifest = workspace / STATE_FOLDER / "manifest.json"
    written = _read_manifest(manifest)
    result = Refresh()
    try:
        for notebook in notebooks:
            name = notebook.relative_to(root).as_posix()
            _refresh_file(workspace, name, notebook.read_bytes(), written, result)
    finally:
        text = json.dumps({"format": _FORMAT, "files": written}, indent=1, sort_keys=True)
        write_atomically(manifest, f"{text}\n".encode())
    return result


def _refresh_file(
    workspace: Path, name: str, data: bytes, written: dict[str, str], result: Refresh
) -> None:
    target, newest = workspace / name, _digest(data)
    if not os.path.lexists(target):
        write_atomically(target, data)
        result.added.append(name)
    elif (found := _digest_on_disk(target)) != newest:
        if found is None or found != written.get(name):
            result.kept.append(name)
            if written.get(name, newest) != newest:
                result.behind.append(name)
            return
        write_atomically(target, data)
        result.updated.append(name)
    written[name] = newest


def _refuse_unfit(workspace: Path, root: Path) -> None:
    if workspace.is_relative_to(root) or holds_sources(workspace):
        raise TrainfitError(
            f"{workspace} is among the course's own files, where an update could replace your "
            "work. Give a folder outside them, or give none."
        )
    if workspace.exists() and not workspace.is_dir():
        raise TrainfitError(f"{workspace} is a file. Give a folder for the workspace.")


def _read_manifest(path: Path) -> dict[str, str]:
    """With no manifest to read, every file that differs from the course counts as the learner's."""
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format"] > _FORMAT:
            raise TrainfitError(
                f"A newer trainfit made the workspace {path.parents[1]}. "
                "Upgrade trainfit, or give another folder."
            )
        return dict(manifest["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest_on_disk(path: Path) -> str | None:
    try:
        return None if path.is_symlink() else _digest(path.read_bytes())
    except OSError:
        return None
