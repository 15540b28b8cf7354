"""The `trainfit` command. Each subcommand is the `command` of a module in this folder.

Those modules import their work inside the function, so that `--help` needs no torch.
"""

import keyword
import pkgutil
from importlib import import_module
from typing import Any

import click

from trainfit import __version__
from trainfit.errors import TrainfitError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = (module.name for module in pkgutil.iter_modules(__path__))
        return sorted(name.rstrip("_") for name in modules if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = f"{cmd_name}_" if keyword.iskeyword(cmd_name) else cmd_name
        return import_module(f"{__name__}.{module}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TrainfitError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="trainfit")
def main() -> None:
    """Make PyTorch training correct, and make it fit in GPU memory."""
