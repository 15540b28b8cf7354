"""Write a file so that a reader, or a crash, meets the old text or the new and never half."""

import hashlib
import uuid
from pathlib import Path

from trainfit.errors import TrainfitError


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise TrainfitError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check that its folder can be written to, and that the disk has room."
        ) from error


def back_up(folder: Path, name: str, data: bytes) -> Path:
    """Save `data` in `folder`, under a name that no other version of the file gets."""
    original = Path(name)
    backup = folder / f"{original.stem}-{hashlib.sha256(data).hexdigest()[:8]}{original.suffix}"
    write_atomically(backup, data)
    return backup
