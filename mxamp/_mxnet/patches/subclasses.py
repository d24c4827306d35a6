"""Wrapping the methods of some of MXNet's classes and of their subclasses, present and future."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial, wraps
from types import FunctionType
from typing import Callable

from mxamp._util.runtime import Patch, Replacement, runtime

Method = Callable[..., object]
_SPECIAL = ("__init__", "__call__", "__getitem__", "__iter__", "__next__")


class MethodPatch(Patch):
    """Of MXNet's own classes only the entry points are wrapped; of others, every method."""

    def __init__(
        self, entry_points: Mapping[type, Collection[str]], wrap: Callable[[Method], Method]
    ) -> None:
        super().__init__(self._all_replacements)
        self._entry_points = entry_points
        self._wrap = lru_cache(maxsize=4096)(partial(_with_signature, wrap))

    def _all_replacements(self) -> list[Replacement]:
        classes = {cls: base for base in self._entry_points for cls in _family(base)}
        found = [each for cls, base in classes.items() for each in self._methods(cls, base)]
        return found + [self._watching_for_subclasses(base) for base in self._entry_points]

    def _watching_for_subclasses(self, base: type) -> Replacement:
        def init_subclass(cls: type, /, **options: object) -> None:
            super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
            runtime.extend(self, list(self._methods(cls, base)))

        return base, "__init_subclass__", classmethod(init_subclass)

    def _methods(self, cls: type, base: type) -> Iterator[Replacement]:
        if _is_in(cls, "mxnet"):
            own = vars(cls)
            names = (name for name in self._entry_points[base] if name in own)
            yield from ((cls, name, self._wrap(own[name])) for name in names)
            return
        seen: set[str] = set()
        for source in cls.__mro__:
            # A mixin may serve a model as well, so its methods are wrapped on the subclass.
            is_wanted = source is cls or not (issubclass(source, base) or _is_in(source, "mxnet"))
            for name, member in vars(source).items() if is_wanted else ():
                if name not in seen and _is_method(name, member) and not _is_in(source, "mxamp"):
                    method = member if source is cls else _inherited(cls, name, member)
                    yield cls, name, self._wrap(method)
            seen.update(vars(source))


def _with_signature(wrap: Callable[[Method], Method], plain: Method) -> Method:
    """`getfullargspec`, by which GluonNLP registers its data sets, ignores `__wrapped__`."""
    method = wrap(plain)
    vars(method)["__signature__"] = inspect.signature(plain)
    return method


def _family(cls: type) -> list[type]:
    children: list[type] = type.__subclasses__(cls)
    return [cls, *(each for child in children for each in _family(child))]


def _is_in(cls: type, package: str) -> bool:
    return str(cls.__module__).partition(".")[0] == package


def _is_method(name: str, member: object) -> bool:
    return isinstance(member, FunctionType) and (name in _SPECIAL or not name.startswith("__"))


def _inherited(cls: type, name: str, model: Method) -> Method:
    @wraps(model)
    def method(self: object, *args: object, **kwargs: object) -> object:
        return getattr(super(cls, self), name)(*args, **kwargs)

    return method
