"""Letting a script that was written for an older numpy run on a newer one."""

from __future__ import annotations

from mxamp._mxnet.modern.names import IS_NUMPY_2, removed_by_numpy_2

import numpy

# numpy 1.24 removed the first eight, and 1.23 the last two.
_REMOVED = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, object, str)},
    "long": int,
    "unicode": str,
    "typeDict": numpy.sctypeDict,
    "asscalar": lambda array: array.item(),
    "alen": len,
}
_RENAMED_IN_NUMPY_2 = {
    **dict.fromkeys(("Infinity", "infty"), "inf"),
    **{"float_": "float64", "complex_": "complex128", "string_": "bytes_", "unicode_": "str_"},
    **{"cumproduct": "cumprod", "mat": "asmatrix", "row_stack": "vstack"},
}


def restore_aliases() -> None:
    renamed = {old: getattr(numpy, new) for old, new in _RENAMED_IN_NUMPY_2.items()}
    removed_later = {**renamed, **removed_by_numpy_2()} if IS_NUMPY_2 else {}
    for name, value in {**_REMOVED, **removed_later}.items():
        vars(numpy).setdefault(name, value)


def remedy_for(error: BaseException | None) -> str | None:
    """If a ragged array is the cause of `error`, however it was raised again."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if isinstance(error, ValueError) and "inhomogeneous shape" in str(error):
            return (
                f"numpy {numpy.__version__} refuses to make an array of sequences of unequal "
                "lengths, which 1.23 and older allow. Run: pip install 'numpy==1.23.5' (it needs "
                "Python 3.11 or older), or pass dtype=object there."
            )
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None
