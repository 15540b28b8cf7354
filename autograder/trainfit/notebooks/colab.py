"""What a notebook needs on Colab: one set-up cell, a link, and a request for a GPU.

The set-up cell installs trainfit alone, so Colab's own torch and NumPy stay as they are.
"""

import base64
import io
import json
import lzma
import textwrap
import zipfile
from pathlib import Path
from typing import Any

from trainfit.errors import TrainfitError
from trainfit.notebooks.repository import Repository

SET_UP_ID, LINK_ID = "colab-set-up", "colab-link"
METADATA = {"accelerator": "GPU", "colab": {"gpuType": "T4"}}

_BADGE = "![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)"
_SET_UP = """\
# @title Set-up for Colab. Where trainfit is installed, this cell does nothing.
def _set_up_colab():
    import importlib.util, shutil, sys

    on_colab = "google.colab" in sys.modules
    if {condition}not importlib.util.find_spec("trainfit"):
{install}
    if on_colab and not shutil.which("nvidia-smi"):
        print("For a GPU, choose Runtime > Change runtime type. The CPU works too.")


_set_up_colab()"""
_NO_ADDRESS = """\
raise RuntimeError("This copy cannot fetch trainfit. Upload one made by `trainfit colab DIR`.")"""
_FROM_GITHUB = """\
import subprocess

address = "{archive}"
subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", address], check=True)
importlib.invalidate_caches()"""
_FROM_THIS_CELL = """\
import base64, io, lzma, os, tempfile, zipfile

package = "{package}"
folder = tempfile.mkdtemp(prefix="trainfit-")
zipfile.ZipFile(io.BytesIO(lzma.decompress(base64.b64decode(package)))).extractall(folder)
sys.path.insert(0, folder)
others = os.environ.get("PYTHONPATH")  # for the processes that lessons start
os.environ["PYTHONPATH"] = folder + os.pathsep + others if others else folder"""


def set_up_code(repository: Repository | None) -> str:
    install = _FROM_GITHUB.format(archive=repository.archive) if repository else _NO_ADDRESS
    return _set_up(install, condition="on_colab and ")


def link(repository: Repository, path: str) -> str:
    return f"[{_BADGE}]({repository.in_colab(path)})"


def is_colab_cell(cell: Any) -> bool:
    """By its text too, since Colab gives cells new ids."""
    text = "".join(cell["source"])
    return cell.get("id") in (SET_UP_ID, LINK_ID) or "def _set_up_colab():" in text


def self_contained(original: bytes, name: str, package: str) -> bytes:
    """The notebook, with a set-up cell that carries `package`, from `packed_package`."""
    try:
        notebook = json.loads(original)
        cell = next(c for c in notebook["cells"] if c["cell_type"] == "code" and is_colab_cell(c))
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        raise TrainfitError(f"{name} is not a lesson or a sheet that trainfit built.") from error
    cell["source"] = _set_up(_FROM_THIS_CELL.format(package=package)).splitlines(keepends=True)
    return f"{json.dumps(notebook, indent=1, sort_keys=True)}\n".encode()


def packed_package() -> str:
    """trainfit's code as a compressed zip in base 64, with no solution or hidden test."""
    package, buffer = Path(__file__).parents[1], io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(package.rglob("*.py")):
            name = path.relative_to(package.parent)
            if name.parts[1] not in ("_content", "classroom"):
                entry = zipfile.ZipInfo(name.as_posix())  # with no date, so that output repeats
                archive.writestr(entry, path.read_bytes())
    return base64.b64encode(lzma.compress(buffer.getvalue())).decode()


def _set_up(install: str, condition: str = "") -> str:
    return _SET_UP.format(condition=condition, install=textwrap.indent(install, " " * 8))
