"""`trainfit progress`"""

import json
from dataclasses import asdict

import click

from trainfit.cli._options import json_option
from trainfit.notebooks.progress import progress


@click.command()
@click.argument("folder", metavar="[DIR]", required=False)
@json_option
def command(folder: str | None, as_json: bool) -> None:
    """Show which exercises pass their visible check in your saved sheets.

    DIR is a workspace: by default the one that you are in, or else ~/trainfit-workspace.
    """
    found = progress(folder)
    click.echo(json.dumps(asdict(found)["sheets"], indent=2) if as_json else found)
