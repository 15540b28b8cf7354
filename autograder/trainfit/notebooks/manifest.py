"""What `trainfit start` last put in a workspace, so that it can tell the learner's work from it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainfit.errors import TrainfitError
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.layout import STATE_FOLDER

_FORMAT = 1


@dataclass
class Manifest:
    """Digests, by each file's path in the workspace."""

    files: dict[str, str] = field(default_factory=dict)  # of the release that it came from
    cells: dict[str, list[str]] = field(default_factory=dict)  # of that release's cell texts
    adopted: dict[str, str] = field(default_factory=dict)  # of answers taken from the clone

    @classmethod
    def read(cls, workspace: Path) -> "Manifest":
        """With none to read, every file that differs from the course counts as the learner's."""
        try:
            saved = json.loads(_path(workspace).read_text(encoding="utf-8"))
            if saved["format"] > _FORMAT:
                raise TrainfitError(
                    f"A newer trainfit made the workspace {workspace}. "
                    "Upgrade trainfit, or give another folder."
                )
            return cls(*(dict(saved.get(key, {})) for key in ("files", "cells", "adopted")))
        except (OSError, ValueError, KeyError, TypeError):
            return cls()

    def write(self, workspace: Path) -> None:
        text = json.dumps({"format": _FORMAT, **asdict(self)}, indent=1, sort_keys=True)
        write_atomically(_path(workspace), f"{text}\n".encode())

    def note_release(self, name: str, release: bytes) -> None:
        self.files[name], self.cells[name] = digest(release), cell_digests(release) or []


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def text_digest(text: str) -> str:
    return digest(text.encode("utf-8", "replace"))[:16]


def cell_digests(notebook: bytes) -> list[str] | None:
    """None if the file is not a notebook."""
    try:
        return [text_digest("".join(cell["source"])) for cell in json.loads(notebook)["cells"]]
    except (ValueError, KeyError, TypeError):
        return None


def _path(workspace: Path) -> Path:
    return workspace / STATE_FOLDER / "manifest.json"
