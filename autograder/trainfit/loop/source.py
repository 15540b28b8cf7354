"""The statements round a line of the user's code, for what running it does not show."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from trainfit.callsite import Line
from trainfit.loop.events import Site

_LOOPS = (ast.For, ast.While)
_EXITS = (ast.Break, ast.Return, ast.Raise)


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")


def _tree(file: str) -> ast.AST:
    return _parse("".join(linecache.getlines(file)))


def _blocks(site: Site) -> Iterator[tuple[Line, ast.stmt]]:
    """The statements that are running at a site, innermost first, through its callers too."""
    for line in site.stack:
        around = [
            node
            for node in ast.walk(_tree(line.file))
            if isinstance(node, ast.stmt) and node.lineno <= line.number <= (node.end_lineno or 0)
        ]
        for node in reversed(around):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                break
            yield line, node


def in_own_loop(site: Site) -> bool:
    """False where a library, such as a trainer, does the looping."""
    return any(isinstance(node, _LOOPS) for _, node in _blocks(site))


def runs_to_its_end(site: Site) -> bool:
    """Whether the innermost loop is a `for` that nothing in its text can leave early."""
    blocks = [node for _, node in _blocks(site)]
    loop = next((node for node in blocks if isinstance(node, _LOOPS)), None)
    if not isinstance(loop, ast.For):
        return False
    caught = any(isinstance(node, ast.Try) and node.handlers for node in blocks)
    return not caught and not any(
        isinstance(node, _EXITS)
        or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("exit", "quit")))
        for node in ast.walk(loop)
    )


def sized_in_epochs(made_at: Site, stepped_at: Site) -> bool:
    """Whether a scheduler's size is written just as the `range` of a loop round its own loop."""
    loops = [node for _, node in _blocks(stepped_at) if isinstance(node, _LOOPS)]
    ranges = {ast.unparse(loop.iter) for loop in loops[1:] if isinstance(loop, ast.For)}
    for _, statement in islice(_blocks(made_at), 1):
        for call in ast.walk(statement):
            if isinstance(call, ast.Call):
                named = [k.value for k in call.keywords if k.arg in ("T_max", "total_iters")]
                for size in map(ast.unparse, [*call.args[1:2], *named]):
                    if ranges & {f"range({size})", f"range(1, {size} + 1)"}:
                        return True
    return False


def where_turned_off(site: Site, keyword: str) -> Site:
    """The line that passes `keyword=False`, if the site's file has just one, or else the site."""
    lines = [
        node.lineno
        for node in ast.walk(_tree(site.line.file))
        if isinstance(node, ast.keyword) and ast.unparse(node) == f"{keyword}=False"
    ]
    return Site(site.line._replace(number=lines[0])) if len(lines) == 1 else site


def outermost_with(site: Site, word: str) -> Site:
    """The outermost `with` statement round a site that mentions `word`, or else the site."""
    found = site
    for line, node in _blocks(site):
        if isinstance(node, ast.With) and any(word in ast.unparse(item) for item in node.items):
            found = Site(line._replace(number=node.lineno))
    return found
