"""The wheel, built through the sdist, carries the course."""

import os
import subprocess
import sys
import tarfile
import zipfile

from trainfit import content
from trainfit.notebooks.layout import find_sources


def hatchling(target, project, into):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", into]
    subprocess.run(command, cwd=project, check=True)
    return next(into.iterdir())


def test_start_works_from_the_wheel(tmp_path):
    root, site = content.root(), tmp_path / "site"
    with tarfile.open(hatchling("sdist", root, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "project", filter="data")
    (project,) = (tmp_path / "project").iterdir()
    with zipfile.ZipFile(hatchling("wheel", project, tmp_path / "wheel")) as wheel:
        wheel.extractall(site)

    sources = find_sources(root)
    assert sources
    for path in (path for source in sources for path in (source.path, *source.notebooks)):
        carried = site / "trainfit/_content" / path.relative_to(root)
        assert carried.read_bytes() == path.read_bytes()

    lesson = sources[0].for_learners.relative_to(root)
    (site / "trainfit/_content" / lesson).write_bytes(b"from the wheel")
    command = [sys.executable, "-m", "trainfit", "start", "work", "--no-launch"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "work" / lesson).read_bytes() == b"from the wheel"
