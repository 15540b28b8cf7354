"""What a rule reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A mistake at a line of the user's code. An error is certain; a note is a doubt."""

    rule: str
    severity: Literal["error", "note"]
    file: str
    line: int
    message: str
    lesson: str
