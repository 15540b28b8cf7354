"""`trainfit class`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainfit.classroom.limits import Limits
from trainfit.classroom.summary import counted, printable
from trainfit.cli._limits import memory_limit_option, time_limit_option
from trainfit.cli._options import device_option
from trainfit.errors import TrainfitError, missing_extra

if TYPE_CHECKING:
    from trainfit.classroom.course.book import Book
    from trainfit.classroom.course.folder import Course
    from trainfit.classroom.course.roster import Roster
    from trainfit.classroom.course.standings import Standing

_PATH = click.Path(path_type=Path, readable=False)
_LISTED = 20

_sheets_option = click.option(
    "--sheet",
    "sheets",
    metavar="SHEET",
    multiple=True,
    help="Only this sheet. By default, all that anybody has handed in.",
)


class _Classroom(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise missing_extra(error.name or "nbgrader", "notebooks") from error
        except UnicodeEncodeError as error:
            raise TrainfitError(
                f"The name {error.object!a} does not fit this system's encoding. "
                "Set PYTHONUTF8=1, or rename the file, and run this again."
            ) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TrainfitError(f"{error}. Put that right, and run this again.") from error


@click.group(cls=_Classroom)
def command() -> None:
    """Run a class: collect, grade and give back.

    Every command but init is run inside the course's folder. A SHEET is a name or a number.
    """


@command.command()
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option("--roster", "roster_file", metavar="CSV", type=_PATH, help="The class list.")
@click.option(
    "--sheet",
    "sheets",
    metavar="SHEET",
    multiple=True,
    help="Add this sheet, or a private sheet's .py file. A new course otherwise gets them all.",
)
def init(folder: Path, roster_file: Path | None, sheets: tuple[str, ...]) -> None:
    """Make a course folder, or bring one up to date."""
    from trainfit.classroom.course.roster import read_roster
    from trainfit.classroom.course.setup import HANDOUT, initialise

    people = read_roster(roster_file) if roster_file else None
    course, notes = initialise(folder, sheets)
    _say(*notes, f"{course.root} is a course with {counted(len(course.sheet_sources()), 'sheet')}.")
    if people:
        _enrol(course, people)
    _say(
        f"Give students {HANDOUT}, or single notebooks from release/. Keep the rest private.",
        "Next, in that folder: trainfit class collect SHEET DOWNLOAD",
    )


@command.command()
@click.argument("file", metavar="CSV", type=_PATH)
def roster(file: Path) -> None:
    """Load a class list. Nobody is removed."""
    from trainfit.classroom.course.folder import Course
    from trainfit.classroom.course.roster import read_roster

    _enrol(Course.here(), read_roster(file))


@command.command()
@click.argument("name", metavar="SHEET")
@click.argument("path", type=_PATH)
def collect(name: str, path: Path) -> None:
    """Take in a Canvas, Moodle or Gradescope download.

    PATH is a zip or a folder. In a plain one, name each notebook or its folder after its student.
    """
    from trainfit.classroom.course.folder import Course
    from trainfit.classroom.intake import collect as intake

    course = Course.here()
    sheet = course.sheet(name)
    done = intake.collect(course, sheet, path)
    _say(*(f"{m.change:<9}  {m.student}  <-  {m.file}" for m in done.matched))
    if done.skipped:
        _say("", "Not collected:", *(f"  {file}: {why}" for file, why in done.skipped))
    if done.missing:
        _say("", f"Nothing from {counted(len(done.missing), 'student')}: {', '.join(done.missing)}")
    if not done.matched:
        raise TrainfitError(f"No submission was collected from {path}.")
    changes = Counter(match.change for match in done.matched)
    _say(
        "",
        f"Collected {counted(len(done.matched), 'submission')} ({_tally(changes)}). "
        f"Left out {counted(len(done.skipped), 'file')}.",
        f"Next: trainfit class grade {sheet.name}",
    )


@command.command()
@click.argument("name", metavar="SHEET")
@device_option
@click.option(
    "--workers", metavar="N", type=click.IntRange(1), help="Graders at once. [default: all cores]"
)
@click.option(
    "--graders-per-gpu",
    metavar="N",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="They share its memory equally.",
)
@click.option("--ray", metavar="ADDRESS", help="Grade on the Ray cluster at HOST:PORT.")
@time_limit_option
@memory_limit_option
@click.option("--student", "students", metavar="ID", multiple=True, help="Only this student.")
@click.option("--force", is_flag=True, help="Also grade what has not changed.")
def grade(
    name: str, time_limit: float, memory_limit: int, graders_per_gpu: int, **options: Any
) -> None:
    """Grade what is new or has changed. It is safe to stop this and run it again."""
    from trainfit.classroom.batch.run import Options, Run

    chosen = Options(limits=Limits(time_limit, memory_limit), per_gpu=graders_per_gpu, **options)
    with _open() as (course, book):
        sheet = course.sheet(name)
        tally = Run(course, book, sheet, chosen).grade(_progress)
        [standings] = _table(course, book, [name])
    _say(
        *tally.notes, f"Graded {counted(tally.graded, 'submission')}. {tally.unchanged} unchanged."
    )
    _summarise(standings)
    if tally.failures:
        lines = (f"\n  {student}: {error}" for student, error in tally.failures.items())
        raise TrainfitError(
            printable(f"The grader failed on these. Run this again to retry.{''.join(lines)}")
        )
    _say(f"Next: trainfit class report, then class feedback {sheet.name} and class export FILE")


@command.command()
@click.argument("name", metavar="SHEET")
def feedback(name: str) -> None:
    """Write a page of feedback for each student."""
    from trainfit.classroom.course.records import Records
    from trainfit.classroom.reports.feedback import write_feedback

    with _open() as (course, book):
        sheet = course.sheet(name)
        [standings] = _table(course, book, [name])
        count = write_feedback(course, Records(course, book, sheet), sheet, standings)
    if not count:
        raise TrainfitError(f"Nothing is graded yet. Run: trainfit class grade {sheet.name}")
    _summarise(standings)
    _say(
        f"Wrote {counted(count, 'page')} to feedback/STUDENT/{sheet.name}/, "
        f"and to {course.feedback_zip(sheet.name).name}."
    )


@command.command()
@click.argument("file", type=_PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "canvas", "moodle"], case_sensitive=False),
    default="csv",
    show_default=True,
    help="csv has a row for each student and sheet. The others are for the LMS to import.",
)
@_sheets_option
def export(file: Path, form: str, sheets: tuple[str, ...]) -> None:
    """Write the grades to a CSV file."""
    from trainfit.classroom.reports import export as exporting

    _require_suffix(file, ".csv")
    with _open() as (course, book):
        table = _table(course, book, list(sheets))
    exporting.export(table, file, form)
    for standings in table:
        _summarise(standings)
    _say(f"Wrote {file}." + ("" if form == "csv" else " Only final marks are filled in."))


@command.command()
@click.argument("file", type=_PATH, required=False)
@_sheets_option
def report(file: Path | None, sheets: tuple[str, ...]) -> None:
    """Write one page about the whole class, to FILE or report.html."""
    from trainfit.classroom.reports.overview import write_report

    with _open() as (course, book):
        file = file or course.root / "report.html"
        _require_suffix(file, ".html")
        write_report(course, book, _table(course, book, list(sheets)), file)
    _say(f"Wrote {file}.")


@contextmanager
def _open() -> Iterator[tuple["Course", "Book"]]:
    from trainfit.classroom.course.book import Book
    from trainfit.classroom.course.folder import Course

    course = Course.here()
    with course.locked(), Book(course) as book:
        yield course, book


def _table(course: "Course", book: "Book", names: list[str]) -> list[list["Standing"]]:
    from trainfit.classroom.course.standings import sheets_in_use, standings
    from trainfit.classroom.course.students import Students

    sheets = [course.sheet(name) for name in names] or sheets_in_use(course)
    students = Students(course, book).by_id.values()
    if not (sheets and students):
        raise TrainfitError("Nothing has been handed in. Run: trainfit class collect SHEET PATH")
    return [list(standings(course, book, sheet, students)) for sheet in sheets]


def _enrol(course: "Course", people: "Roster") -> None:
    from trainfit.classroom.course.book import Book
    from trainfit.classroom.course.roster import enrol
    from trainfit.classroom.course.students import Students

    with course.locked(), Book(course) as book:
        new = enrol(Students(course, book), people)
    _say(*people.skipped, f"The roster has {counted(len(people.students), 'student')}, {new} new.")


@contextmanager
def _progress(count: int, graders: str) -> Iterator[Callable[[], None]]:
    _say(f"Grading {counted(count, 'submission')} with {graders}.")
    if sys.stderr.isatty():
        with click.progressbar(length=count, show_pos=True, file=sys.stderr) as bar:
            yield lambda: bar.update(1)
        return
    finished = iter(range(1, count + 1))

    def log() -> None:
        if (number := next(finished)) % -(-count // 10) == 0:
            click.echo(f"  {number}/{count}", err=True)

    yield log


def _summarise(standings: list["Standing"]) -> None:
    _say(f"{standings[0].sheet.name}: {_tally(Counter(s.status for s in standings))}.")
    unscored = [s for s in standings if s.score is None and s.message]
    _say(*(f"  {s.student.id}: {s.status}. {s.message}" for s in unscored[:_LISTED]))
    if len(unscored) > _LISTED:
        _say(f"  And {len(unscored) - _LISTED} more, which `trainfit class report` lists.")


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in counts.most_common())


def _require_suffix(file: Path, suffix: str) -> None:
    if file.suffix.lower() != suffix:  # a slip must not replace the gradebook or a notebook
        raise TrainfitError(
            f"{file} would hold {suffix[1:].upper()}. Give it a name ending {suffix}."
        )


def _say(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        click.echo(printable(line).replace("\n", " ").encode(encoding, "replace").decode(encoding))
