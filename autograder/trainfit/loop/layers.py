"""What a layer does differently in training mode."""

import ast
import inspect
import weakref
from typing import NamedTuple

from torch import nn

from trainfit.callsite import Line, is_user_file
from trainfit.loop import _torch, source

DROPOUT, BATCH_NORM, OWN_CODE = "dropout", "BatchNorm", "code that reads self.training"


class _Code(NamedTuple):
    reads_mode: bool = False
    rates: tuple[float | str, ...] = ()  # of its F.dropout calls: numbers, or names of attributes
    fixed_dropout: Line | None = None


_codes: weakref.WeakKeyDictionary[type, _Code] = weakref.WeakKeyDictionary()


def _read(kind: type) -> _Code:
    code = getattr(inspect.getattr_static(kind, "forward"), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return _Code()
    reads_mode = "training" in code.co_names
    rates: list[float | str] = []
    for call in source.dropout_calls(code) if any("dropout" in n for n in code.co_names) else ():
        given = dict(zip(("input", "p", "training"), call.args, strict=False))
        given |= {keyword.arg or "training": keyword.value for keyword in call.keywords}
        if "training" not in given and not reads_mode:
            return _Code(fixed_dropout=Line(code.co_filename, call.lineno, code.co_name))
        match given.get("p", ast.Constant(0.5)), given.get("training"):
            case ast.Constant(float(rate)), ast.Attribute(attr="training"):
                rates.append(rate)
            case ast.Attribute(ast.Name("self"), name), ast.Attribute(attr="training"):
                rates.append(name)
    return _Code(reads_mode, tuple(rates))


def mode_dependence(module: nn.Module) -> str | Line | None:
    """Its kind, or else the line of a dropout that no mode turns off."""
    if isinstance(module, _torch.DROPOUT):
        return DROPOUT if module.p else None
    if isinstance(module, _torch.NORM):
        return BATCH_NORM if module.track_running_stats else None
    if isinstance(module, nn.MultiheadAttention):
        return DROPOUT if module.dropout else None
    if isinstance(module, nn.RNNBase):
        return DROPOUT if module.dropout and module.num_layers > 1 else None
    code = _codes.get(type(module)) or _codes.setdefault(type(module), _read(type(module)))
    if not code.reads_mode:
        return code.fixed_dropout
    rates = (vars(module).get(rate) if isinstance(rate, str) else rate for rate in code.rates)
    return DROPOUT if any(type(rate) is float and rate > 0 for rate in rates) else OWN_CODE
