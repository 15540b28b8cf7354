"""`trainfit explain`"""

import json
from dataclasses import asdict
from typing import BinaryIO

import click

from trainfit.cli._options import json_option
from trainfit.errors import TrainfitError


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@json_option
def command(file: BinaryIO, as_json: bool) -> None:
    """Explain an out-of-memory error, and say what to try first.

    FILE holds the error, or a log of up to 10 MiB with the error in it. Without FILE, the text
    is read from standard input.
    """
    from trainfit.memory.messages import SIZE_LIMIT, explain

    if file.isatty():
        click.echo("Paste the error, then press Ctrl-D (on Windows: Ctrl-Z, Enter).", err=True)
    text = file.read(SIZE_LIMIT + 1)
    if not text.strip():
        raise TrainfitError("There is no text to explain. Name a file, or pipe the error in.")
    explanation = explain(text)
    click.echo(json.dumps(asdict(explanation), indent=2) if as_json else str(explanation))
