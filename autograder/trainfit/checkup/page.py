"""A report as HTML: a section for a notebook, or a page that needs no other file."""

from html import escape

from trainfit.checkup.report import Report, line_of
from trainfit.loop import Finding
from trainfit.units import format_bytes
from trainfit.views.memory import timeline
from trainfit.views.style import ALARM, FAINT

# Styles are inline, because notebooks drop style sheets. Text takes the colour of its page.
_CELL = "padding: 0.1em 0.6em; vertical-align: top; text-align:"


def page(report: Report, script: str) -> str:
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>trainfit doctor: {escape(script)}</title>\n"
        '<body style="font: 16px/1.45 system-ui, sans-serif; max-width: 50em; margin: 2em auto; '
        f'padding: 0 1em">\n<h1>{escape(script)}</h1>\n{section(report)}\n</body>\n</html>\n'
    )


def section(report: Report) -> str:
    parts = [f"<h2>trainfit doctor: {escape(report.headline)}</h2>"]
    parts += [f"<p>{escape(caveat)}</p>" for caveat in report.caveats]
    parts += [_finding(finding) for finding in report.findings]
    if report.usage.timeline:
        parts += [f"<h3>{escape(report.peak_summary)}</h3>"]
        parts += [timeline(report.usage, "Memory over the run").html()]
        parts += [_table(heading, rows) for heading, rows in report.tables.items()]
    return "\n".join(parts)


def _finding(finding: Finding) -> str:
    line = line_of(finding)
    colour = ALARM if finding.severity == "error" else FAINT
    return (
        f'<div style="border-left: 4px solid {colour}; padding-left: 0.8em; margin: 1em 0">'
        f"<b>{finding.severity}: {escape(finding.rule)}</b> at {escape(line.place)}"
        f'<pre style="margin: 0.4em 0; white-space: pre-wrap">{escape(line.text)}</pre>'
        f"{escape(finding.message)} See lesson {escape(finding.lesson)}.</div>"
    )


def _table(heading: str, rows: list[tuple[int, str]]) -> str:
    cells = "".join(
        f'<tr><td style="{_CELL} right; white-space: nowrap; width: 6em">{format_bytes(size)}</td>'
        f'<td style="{_CELL} left">{escape(text)}</td></tr>'
        for size, text in rows
    )
    return f'<h4 style="margin-bottom: 0.3em">{escape(heading)}</h4><table>{cells}</table>'
