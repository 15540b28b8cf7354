"""`trainfit build`"""

from importlib.util import find_spec
from pathlib import Path

import click

from trainfit.errors import TrainfitError, missing_extra
from trainfit.notebooks.catalogue import readme_with_table
from trainfit.notebooks.files import write_atomically
from trainfit.notebooks.layout import Source, find_sources, nearest_root, stray_files
from trainfit.units import format_bytes


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--check", is_flag=True, help="Only fail on a stale, missing or stray file.")
@click.option("--execute", is_flag=True, help="Run lessons even if their code has not changed.")
def command(names: tuple[str, ...], check: bool, execute: bool) -> None:
    """Generate the notebooks from course/src and solutions/src.

    A NAME such as 04 or 04_accumulation picks that lesson and its sheet. The path of a source
    picks it alone. A lesson runs, on the CPU, only when its code has changed.
    """
    if check and execute:
        raise click.UsageError("--check runs nothing, so it cannot go with --execute.")
    root = clone_root(or_installed=check)
    sources = find_sources(root, names)

    faults = []
    for source in sources:
        try:
            if check:
                faults += _check(source)
            else:
                _build(source, execute)
        except TrainfitError as error:  # one broken source holds up no other
            faults.append(str(error))

    if not names and not faults:
        faults += _lesson_table(root, check)
    strays = _strays(root, sources if names else None)
    if check:
        faults += strays
    elif strays:
        click.echo("\n".join(strays), err=True)
    if faults:
        raise TrainfitError("\n".join(faults))
    if check:
        click.echo(f"Notebooks up to date: {sum(len(source.notebooks) for source in sources)}.")


def clone_root(or_installed: bool = False) -> Path:
    """The course to build."""
    if not find_spec("nbgrader"):
        raise missing_extra("nbgrader", "notebooks")
    root = nearest_root()
    if root.name == "_content" and not or_installed:
        raise TrainfitError("There is nothing to build here. Run this in a clone of the course.")
    return root


def _lesson_table(root: Path, check: bool) -> list[str]:
    readme, wanted = root / "README.md", readme_with_table(root)
    if wanted is None or wanted == readme.read_bytes():
        return []
    if check:
        return ["The lesson table in README.md is stale. Run: trainfit build"]
    write_atomically(readme, wanted)
    click.echo(f"{'wrote':9} README.md")
    return []


def _build(source: Source, execute: bool) -> None:
    from trainfit.notebooks.build import build

    for built in build(source, execute=execute):
        line = f"{'wrote' if built.changed else 'unchanged':9} {_shown(built.path, source.root)}"
        if built.cost:
            line += f"  ({built.cost.seconds:.1f} s, peak RSS {format_bytes(built.cost.peak_rss)})"
        if built.backup:
            line += f"  (your edits are saved in {_shown(built.backup, source.root)})"
        click.echo(line)


def _check(source: Source) -> list[str]:
    from trainfit.notebooks.build import out_of_date

    return [
        f"{_shown(path, source.root)} is {'stale' if path.exists() else 'missing'}. It is made "
        f"from {_shown(source.path, source.root)}. Run: trainfit build {source.name}"
        for path in out_of_date(source)
    ]


def _strays(root: Path, sources: list[Source] | None) -> list[str]:
    """Everywhere, or only in the folders that the given sheets have to themselves."""
    within = None
    if sources is not None:
        within = [path.parent for each in sources if not each.is_lesson for path in each.notebooks]
    return [
        f"{_shown(path, root)} is stray: no source makes it. Move it elsewhere, or delete it."
        for path in stray_files(root, within)
    ]


def _shown(path: Path, root: Path) -> str:
    return path.relative_to(root).as_posix()
