"""numpy 1's rule for scalars: a narrow one and a Python number give 64 bits.

numpy 2 gives the narrow type. A sum that starts from 0.0 and adds float16 ones then stops at 2048.
"""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import Any, Callable

import numpy

_WIDE: dict[type, Any] = {
    **dict.fromkeys((numpy.float16, numpy.float32), numpy.float64),
    **dict.fromkeys((numpy.int8, numpy.uint8, numpy.int32), numpy.int64),
}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "repr")


def _widening_class(narrow: type, wide: Any) -> type:
    """A subclass that differs only in what it gives with a Python number."""

    def method(name: str) -> Callable[..., Any]:
        as_narrow, as_wide = getattr(narrow, name), getattr(wide, name)

        def operate(self: Any, *others: object) -> Any:
            if others and type(others[0]) in (int, float):
                return as_wide(wide(self), *others)
            return _widening(as_narrow(narrow(self), *others))

        return operate

    names = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS]
    methods = {f"__{name}__": method(f"__{name}__") for name in names}
    return type(narrow.__name__, (narrow,), {**methods, "__hash__": narrow.__hash__})


_WIDENING = {narrow: _widening_class(narrow, wide) for narrow, wide in _WIDE.items()}


def _widening(scalar: Any) -> Any:
    kind = _WIDENING.get(type(scalar))
    return scalar if kind is None else kind(scalar)


def _set_total(metric: object, name: str, value: Any) -> None:
    """An attribute that held a number keeps 64 bits, so that `+=` never rounds a metric's total."""
    if isinstance(vars(metric).get(name), (int, float, numpy.int64)):
        if isinstance(value, numpy.floating) or (type(value) is float and value):
            value = numpy.float64(value)
        elif isinstance(value, numpy.integer):
            value = numpy.int64(value)
    object.__setattr__(metric, name, value)


def _convert_results(owner: object, name: str, convert: Callable[[Any], object]) -> None:
    plain = getattr(owner, name)

    @wraps(plain)
    def function(*args: object, **options: object) -> object:
        return convert(plain(*args, **options))

    setattr(owner, name, function)


def restore(mx: ModuleType) -> None:
    """Covers each place where MXNet's Python takes a scalar out of an array and computes on."""
    mx.metric.EvalMetric.__setattr__ = _set_total
    _convert_results(mx.nd.NDArray, "asscalar", _widening)
    for optimizer in (mx.optimizer.LARS, mx.optimizer.LBSGD):
        _convert_results(optimizer, "_l2norm", _widening)
    # Two of these results are arrays of one value, which numpy 2 no longer takes for a number.
    _convert_results(
        mx.contrib.quantization,
        "_get_optimal_threshold",
        lambda results: tuple(numpy.ravel(each)[0] for each in results),
    )
