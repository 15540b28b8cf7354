"""`trainfit reset`"""

from importlib.util import find_spec

import click

from trainfit import content
from trainfit.errors import missing_extra
from trainfit.notebooks.files import back_up, write_atomically
from trainfit.notebooks.layout import Source, nearest_workspace
from trainfit.notebooks.workspace import BACKUPS, pristine


@click.command()
@click.argument("exercise")
@click.argument("folder", metavar="[DIR]", required=False)
def command(exercise: str, folder: str | None) -> None:
    """Put one exercise's starter back in your sheet, which is backed up first.

    EXERCISE is the name that its answer defines. DIR is a workspace: by default the one that you
    are in, or else ~/trainfit-workspace.
    """
    if not find_spec("nbgrader"):
        raise missing_extra("nbgrader", "notebooks")
    from trainfit.notebooks.carry import with_starter
    from trainfit.notebooks.reading import read_bytes

    source = Source(content.find_exercise(exercise)[0].path)
    workspace = nearest_workspace(folder)
    path = workspace / source.learner_path
    work = read_bytes(path)
    reset = with_starter(work, pristine(source), exercise)
    backup = back_up(workspace / BACKUPS, path.name, work)
    write_atomically(path, reset)
    click.echo(f"Reset {exercise} in {path}\nYour sheet as it was is {backup}")
    click.echo("If the sheet is open, choose File > Reload Notebook from Disk.")
