"""Whether MXNet's Python is still its own. A script may have replaced any function of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from mxamp._mxnet import mx
from mxamp._util.runtime import runtime

_OWN_FILES = f"{Path(__file__).parents[1]}/"
# MXNet generates its operators' functions from text.
_STOCK_FILES = ("<string>", f"{mx.__path__[0]}/", _OWN_FILES)
_FOR_ARRAYS = [vars(each) for each in (mx.nd, mx.nd.contrib, mx.nd.np, mx.nd.npx)]
_FOR_SYMBOLS = [vars(each) for each in (mx.sym, mx.sym.contrib, mx.sym.np, mx.sym.npx)]


@dataclass
class _LastLook:
    namespaces: list[dict[str, object]] = field(default_factory=list)
    are_stock: bool = False


_last_look = runtime.process_state(_LastLook)


def is_stock_function(function: object) -> bool:
    """Whether it, and whatever it wraps, was written for MXNet or for mxamp."""
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    is_stock = code is not None and code.co_filename.startswith(_STOCK_FILES)
    return is_stock and (inner is None or is_stock_function(inner))


def without_hooks(function: object) -> object:
    """What mxamp's hooks wrap. They are made anew each time that they are put in."""
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    is_hook = inner is not None and code is not None and code.co_filename.startswith(_OWN_FILES)
    return without_hooks(inner) if is_hook else function


def has_stock_operators() -> bool:
    """Whether each `F.name` does the same to a symbol as to an array."""
    if _last_look.namespaces != _FOR_ARRAYS + _FOR_SYMBOLS:
        functions = (
            each[name]
            for pair in zip(_FOR_ARRAYS, _FOR_SYMBOLS)
            for name in pair[0].keys() & pair[1].keys()
            for each in pair
            if callable(each[name]) and not isinstance(each[name], type)
        )
        _last_look.are_stock = all(map(is_stock_function, functions))
        _last_look.namespaces = list(map(dict, _FOR_ARRAYS + _FOR_SYMBOLS))
    return _last_look.are_stock
