"""The list of lessons, read from their sources, and its table in the README. Needs no Jupyter."""

import re
from dataclasses import dataclass
from pathlib import Path

from trainfit.notebooks import colab, repository
from trainfit.notebooks.layout import Source, find_sources
from trainfit.sources import read_cells

_TABLE = re.compile(r"(<!-- lessons[^>]*-->\r?\n).*?(<!-- end of lessons -->)", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    name: str
    title: str  # "04. Gradient accumulation"
    subtitle: str
    minutes: str  # to read the lesson; empty if it does not say
    lesson: str  # paths, the same in the clone and in a workspace
    sheet: str | None


def entries(root: Path) -> list[Entry]:
    sources = find_sources(root)
    sheets = {source.name: source for source in sources if not source.is_lesson}
    return [_entry(source, sheets.get(source.name)) for source in sources if source.is_lesson]


def readme_with_table(root: Path) -> bytes | None:
    """The README with its lesson table up to date, or None if it has no such table."""
    path = root / "README.md"
    text = path.read_bytes().decode("utf-8") if path.is_file() else ""
    if not _TABLE.search(text):
        return None
    return _TABLE.sub(lambda match: f"{match[1]}{_table(root)}\n{match[2]}", text).encode()


def _table(root: Path) -> str:
    hosted = repository.load(root)

    def links(label: str, path: str | None) -> str:
        if path is None:
            return ""
        return f"[{label}]({path})" + (f" {colab.link(hosted, path)}" if hosted else "")

    rows = ["| Lesson | What it is about | Minutes | Exercises |", "|---|---|---|---|"]
    rows += [
        f"| {links(e.title, e.lesson)} | {e.subtitle} | {e.minutes} | {links('sheet', e.sheet)} |"
        for e in entries(root)
    ]
    if hosted is None:
        rows += ["", 'To add "Open in Colab" links for your GitHub copy, run `trainfit links`.']
    return "\n".join(rows)


def _entry(lesson: Source, sheet: Source | None) -> Entry:
    opening = read_cells(lesson.path)[0].source
    title, _, subtitle = opening.partition("\n")[0].lstrip("# ").partition(": ")
    minutes = re.search(r"\*\*Time:\*\* about (\d+) minutes", opening)
    return Entry(
        lesson.name,
        title,
        subtitle[:1].upper() + subtitle[1:],
        minutes[1] if minutes else "",
        lesson.learner_path,
        sheet.learner_path if sheet else None,
    )
