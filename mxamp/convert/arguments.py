"""The arguments that the `convert_*` functions share with `mxnet.contrib.amp`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Optional

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, value_count

Names = Optional[Iterable[str]]
Conditions = Optional[Iterable[Sequence[object]]]
Arrays = dict[str, NDArray]


def merged_params(arg_params: Mapping[str, NDArray], aux_params: Mapping[str, NDArray]) -> Arrays:
    for label, params in (("arg_params", arg_params), ("aux_params", aux_params)):
        if not isinstance(params, Mapping) or not all(
            isinstance(array, mx.nd.NDArray) for array in params.values()
        ):
            raise TypeError(f"{label} must be a dict from names to NDArrays")
    return {name: as_nd(array) for name, array in {**arg_params, **aux_params}.items()}


def copied_params(originals: Mapping[str, NDArray], arrays: Mapping[str, NDArray]) -> Arrays:
    """`originals` with the values in `arrays`, sharing no memory with them."""
    chosen = {name: arrays.get(name, array) for name, array in originals.items()}
    return {name: array.copy() if value_count(array) else array for name, array in chosen.items()}
