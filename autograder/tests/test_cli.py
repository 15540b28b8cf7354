import subprocess
import sys
from importlib.metadata import version

from click.testing import CliRunner

from trainfit.cli import main


def test_help_lists_the_commands_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trainfit", "--help"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "  build " in result.stdout and "  start " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "matplotlib", "nbgrader", "nbformat", "jupyterlab"}


def test_the_version_is_the_installed_one():
    assert CliRunner().invoke(main, ["--version"]).output.split()[-1] == version("trainfit")


def test_a_helper_module_is_no_command():
    result = CliRunner().invoke(main, ["_options"])
    assert result.exit_code == 2 and "No such command" in result.output


def test_an_error_meant_for_people_has_no_traceback():
    result = CliRunner().invoke(main, ["build", "no_such_lesson"], catch_exceptions=False)
    assert result.exit_code == 1
    assert result.output.startswith("Error: There is no lesson or sheet 'no_such_lesson'")
