"""Options that several commands share."""

import click

from trainfit.settings import DEVICE_CHOICES, DEVICE_VARIABLE

device_option = click.option(
    "--device",
    type=click.Choice(DEVICE_CHOICES, case_sensitive=False),
    default="auto",
    envvar=DEVICE_VARIABLE,
    show_default=True,
    help="Where the checks run. auto takes the GPU if there is one.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
