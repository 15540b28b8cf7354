"""`trainfit links`"""

import click

from trainfit.cli import build
from trainfit.notebooks import repository


@click.command()
@click.argument("name", metavar="[OWNER/REPO]", required=False)
@click.option("--ref", help="The branch, tag or commit to link to.  [default: the current branch]")
@click.pass_context
def command(context: click.Context, name: str | None, ref: str | None) -> None:
    """Put "Open in Colab" links on every notebook and in the README.

    The repository must be public, on GitHub. By default it is this clone's remote.
    """
    root = build.clone_root()
    chosen = repository.choose(root, name, ref)
    repository.store(root, chosen)
    context.invoke(build.command)
    click.echo(
        f"Linked to {chosen.name} at {chosen.ref}. Commit and push, and the links will work."
    )
