"""`trainfit solution`"""

import click

from trainfit import content


@click.command()
@click.argument("exercise")
def command(exercise: str) -> None:
    """Print the solution of one exercise. EXERCISE is the name that its answer defines."""
    click.echo(content.find_exercise(exercise)[1].answer.source)
