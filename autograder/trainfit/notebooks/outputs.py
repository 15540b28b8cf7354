"""Rid a cell's outputs of whatever differs from one run, or one machine, to the next."""

import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbformat import NotebookNode, from_dict

import trainfit

_WIDGET = "application/vnd.jupyter.widget-view+json"
_CELL_FILE = re.compile(r"(<tmp>|<cwd>)[\\/]ipykernel_\d+[\\/]\d+\.py")
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]{6,}")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\n])", re.MULTILINE)  # a progress bar's earlier states


def scrubber(scratch: Path) -> Callable[[str], str]:
    """A function that takes this machine out of the text of a kernel that ran in `scratch`."""
    package = Path(trainfit.__file__).parent
    folders = {
        Path(tempfile.gettempdir()): "<tmp>",
        Path.home(): "~",
        Path(sys.base_prefix): "<python>",
        Path(sys.prefix): "<python>",
        package.parents[1]: "<trainfit>",
        Path(sysconfig.get_path("stdlib")): "<stdlib>",
        Path(sysconfig.get_path("platlib")): "<site-packages>",
        Path(sysconfig.get_path("purelib")): "<site-packages>",
        package: "trainfit",
        scratch: "<cwd>",
    }
    labels = {
        str(spelling): label
        for folder, label in folders.items()
        for spelling in (folder, folder.resolve())
        if spelling.name  # not the root of the file system
    }
    longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    # A colour code may end just before a path, but a longer path or a word may not.
    paths = re.compile(rf"(?:(?<![\w./])|(?<=\dm))(?:{longest_first})(?![\w-])")

    def scrub(text: str) -> str:
        text = paths.sub(lambda match: labels[match[0]], text)
        text = re.sub(r"(?<=<cwd>[\\/]tmp)\w{8}\b", "", text)  # tempfile's random names
        return _ADDRESS.sub("0x...", _CELL_FILE.sub("<cell>", text))

    return scrub


def tidy(outputs: list[NotebookNode], scrub: Callable[[str], str]) -> list[NotebookNode]:
    """The outputs without widgets, with streams merged, and with their text scrubbed."""
    kept: list[NotebookNode] = []
    streams: dict[str, NotebookNode] = {}  # since the last output of another kind
    for output in outputs:
        if _WIDGET in output.get("data", {}):
            continue
        if "image/png" in output.get("data", {}):
            output.data.pop("text/html", None)  # the same picture again
        if output.output_type != "stream":
            kept += [*(streams.pop(name) for name in sorted(streams, reverse=True)), output]
        elif output.name in streams:
            streams[output.name].text += output.text
        else:
            streams[output.name] = from_dict(output)
    # stdout comes before stderr: which of them the kernel flushes first is a matter of timing.
    kept += [streams[name] for name in sorted(streams, reverse=True)]
    for output in kept:
        if output.output_type == "stream":
            output.text = _OVERWRITTEN.sub("", output.text.replace("\r\n", "\n"))
    return [from_dict(_scrubbed(output, scrub)) for output in kept]


def _scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return scrub(value)
    if isinstance(value, list):
        return [_scrubbed(item, scrub) for item in value]
    if isinstance(value, dict):
        return {
            key: item if _is_base64(key, item) else _scrubbed(item, scrub)
            for key, item in value.items()
        }
    return value


def _is_base64(key: str, value: Any) -> bool:
    return isinstance(value, str) and key.startswith("image/") and "svg" not in key
