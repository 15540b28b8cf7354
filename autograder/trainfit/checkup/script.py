"""Run a script in this process as `python SCRIPT ARGS` would."""

import ast
import builtins
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import trainfit

_OWN_CODE = os.path.join(os.path.dirname(trainfit.__file__), "")
_INTERRUPTED = 130


def apply_early_settings(script: str) -> None:
    """Set now what the script puts in `os.environ` above its first import of a library.

    Torch reads variables such as OMP_NUM_THREADS on import, and the doctor imports it first.
    """
    try:
        statements = ast.parse(Path(script).read_bytes()).body
    except (SyntaxError, ValueError):
        return  # running it will say so
    for statement in statements:
        match statement:
            case ast.Import(names=modules):
                if any(_is_library(module.name) for module in modules):
                    return
            case ast.ImportFrom(module=name) if _is_library(name or ""):
                return
            case ast.Assign(
                [ast.Subscript(ast.Attribute(attr="environ"), ast.Constant(str(key)))],
                ast.Constant(str(value)),
            ):
                os.environ[key] = value
            case ast.Expr(
                ast.Call(
                    ast.Attribute(ast.Attribute(attr="environ"), "setdefault"),
                    [ast.Constant(str(key)), ast.Constant(str(value))],
                )
            ):
                os.environ.setdefault(key, value)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names


def run_script(script: str, arguments: Sequence[str], watched: AbstractContextManager[None]) -> int:
    """Return its exit status, having printed its traceback if it raised.

    The process stays the script's afterwards, for its exit handlers and its threads. `runpy` would
    take `__main__` back, and they could no longer pickle the script's classes.
    """
    path = os.path.abspath(script)
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = main
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        with watched:
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        error.__traceback__ = _as_without_doctor(error.__traceback__, path)
        sys.excepthook(type(error), error, error.__traceback__)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _as_without_doctor(first: TracebackType | None, path: str) -> TracebackType | None:
    entries: list[TracebackType] = []
    while first is not None:
        file = first.tb_frame.f_code.co_filename
        if (entries or file == path) and not file.startswith(_OWN_CODE):
            entries.append(first)
        first = first.tb_next
    for entry in reversed(entries):
        first = TracebackType(first, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return first
