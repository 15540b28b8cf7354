"""`trainfit start`"""

from pathlib import Path

import click

from trainfit import content
from trainfit.errors import missing_extra
from trainfit.notebooks.workspace import Refresh, refresh


@click.command()
@click.argument(
    "folder", metavar="[DIR]", default="~/trainfit-workspace", type=click.Path(path_type=Path)
)
@click.option("--no-launch", is_flag=True, help="Prepare the workspace, and open nothing.")
def command(folder: Path, no_launch: bool) -> None:
    """Open the course in JupyterLab, in a workspace of your own.

    DIR (by default ~/trainfit-workspace) gets a copy of the lessons and sheets. Run this again
    to go on, or after an upgrade: a file that you have changed is never replaced.
    """
    workspace = folder.expanduser().resolve()
    result = refresh(workspace, content.root())
    _report(workspace, result)
    if no_launch:
        return
    try:
        from trainfit.notebooks.lab import launch
    except ModuleNotFoundError as error:
        raise missing_extra("JupyterLab", "notebooks") from error
    launch(workspace, result.added[0] if result.added and not result.kept else None)


def _report(workspace: Path, result: Refresh) -> None:
    click.echo(f"Your workspace is {workspace}")
    for verb, names in (("Added", result.added), ("Updated", result.updated)):
        if names:
            click.echo(f"{verb} {len(names)} notebook{'s' if len(names) > 1 else ''}.")
    for name in result.kept:
        click.echo(f"Kept your {name}")
        if name in result.behind:
            click.echo("  The course has a newer one. To get it, rename yours and start again.")
    if result == Refresh():
        click.echo("Everything is up to date.")
