"""Render a page. Every value is escaped, and a page can load and run nothing."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from trainfit.classroom.summary import printable

_LONGEST_CODE = 20_000


def render(template: str, **values: Any) -> bytes:
    return printable(_environment().get_template(template).render(**values)).encode()


def number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{round(value, 4):g}"


def _code(source: str) -> Markup:
    if len(source) > _LONGEST_CODE:
        source = f"{source[:_LONGEST_CODE]}\n# The rest is not shown."
    return Markup(highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))  # which escapes


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "code": _code}
    return environment
