"""The names that MXNet uses, and that numpy 2 or Python 3.12 removed."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from mxamp._mxnet.modern.views import view_of

import numpy

IS_NUMPY_2 = int(numpy.__version__.split(".")[0]) >= 2


def _financial(name: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(f"numpy 1.20 removed {name}. It is in the package numpy-financial.")


def _in1d(ar1: Any, ar2: Any, *args: Any, **options: Any) -> Any:
    return numpy.isin(numpy.ravel(ar1), ar2, *args, **options)


def removed_by_numpy_2() -> dict[str, object]:
    # MXNet keys its operators by numpy's functions, so an alias has to be an object of its own.
    aliases = {"alltrue": "all", "sometrue": "any", "product": "prod", "round_": "round"}
    return {
        **{old: partial(getattr(numpy, new)) for old, new in aliases.items()},
        **{
            name: partial(_financial, name) for name in ("mirr", "npv", "pmt", "ppmt", "pv", "rate")
        },
        **{"PZERO": 0.0, "NZERO": -0.0, "NAN": numpy.nan, "NaN": numpy.nan},
        **{"Inf": numpy.inf, "PINF": numpy.inf, "NINF": -numpy.inf},
        "in1d": _in1d,
        "msort": partial(numpy.sort, axis=0),
        "trapz": vars(numpy)["trapezoid"],
    }


@contextmanager
def _lent(namespace: dict[str, Any], names: Mapping[str, object]) -> Iterator[None]:
    missing = {name: value for name, value in names.items() if name not in namespace}
    namespace.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del namespace[name]


@contextmanager
def lent_to_numpy() -> Iterator[None]:
    # Only numpy 1.24 to 1.26 lack this alias. mx.np reads it at call time too, so it has to stay.
    vars(numpy).setdefault("bool", bool)
    with _lent(vars(numpy), removed_by_numpy_2() if IS_NUMPY_2 else {}):
        yield


def _version_numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


@contextmanager
def distutils_versions() -> Iterator[None]:
    """MXNet only compares numpy's version with these classes."""
    versions = ModuleType("distutils.version")
    vars(versions).update(LooseVersion=_version_numbers, StrictVersion=_version_numbers)
    with _lent(sys.modules, {versions.__name__: versions} if sys.version_info >= (3, 12) else {}):
        yield


class _WithToString(numpy.ndarray):
    tostring = numpy.ndarray.tobytes


def give_to(mx: ModuleType) -> None:
    """The names that MXNet reads at call time."""
    own_numpy = view_of(
        numpy,
        **removed_by_numpy_2(),
        compat=SimpleNamespace(basestring=str),
        core=SimpleNamespace(numeric=vars(numpy.lib)["array_utils"]),
    )
    mx.ndarray.ndarray.np = mx.gluon.contrib.estimator.event_handler.np = own_numpy
    mx.ndarray.numpy._op._np = mx.symbol.numpy._symbol._np = own_numpy

    def asarray(*args: Any, **options: Any) -> numpy.ndarray:
        return numpy.asarray(*args, **options).view(_WithToString)

    def imencode(*args: object) -> tuple[bool, numpy.ndarray | None]:
        succeeded, encoded = cv2.imencode(*args)
        return succeeded, asarray(encoded) if succeeded else None

    mx.recordio.np = view_of(numpy, asarray=asarray)
    if (cv2 := mx.recordio.cv2) is not None:
        mx.recordio.cv2 = view_of(cv2, imencode=imencode)
