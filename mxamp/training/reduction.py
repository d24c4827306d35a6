"""Summing gradients over devices and workers, always before they are checked."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Callable, Protocol, Union

from mxamp._mxnet import NDArray, Optimizer, mx
from mxamp._mxnet.arrays import (
    as_nd,
    assign,
    converted,
    dense,
    is_sparse,
    scaled,
    store_every_row,
    value_count,
)
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._util.agenda import Action, Agenda
from mxamp.casting import scope
from mxamp.errors import AmpError
from mxamp.kernels import scan
from mxamp.optim.rules import rule_of
from mxamp.training.step.carried import follower
from mxamp.training.step.gradients import Gradient, Gradients, Trainable

import numpy

Key = Union[int, str]
_ROOM = 7  # values up to 2**7 leave room in float16 for a sum over 256 devices


class KVStore(Protocol):
    type: str
    num_workers: int

    def broadcast(self, key: Key, value: NDArray, out: Sequence[NDArray]) -> None: ...
    def pushpull(self, key: Key, value: Sequence[NDArray], priority: int = ...) -> None: ...


def refuse_unsafe(
    kvstore: KVStore | str | None,
    update_on_kvstore: bool | None,
    compression: Mapping[str, object] | None,
    optimizer: object,
) -> None:
    if "async" in _kind(kvstore):
        raise AmpError(
            "a dist_async kvstore applies each gradient before anyone can check it. Use dist_sync."
        )
    if update_on_kvstore:
        raise AmpError(
            "update_on_kvstore=True applies an overflowed gradient before anyone can check it. "
            "Leave it unset, or pass False."
        )
    if compression and compression.get("type", "2bit") != "none":
        raise AmpError(
            "2-bit gradient compression turns infinities and NaNs into finite values, and keeps "
            "them in its residual. Remove compression_params; float16 already halves the traffic."
        )
    if any(cls.__name__ == "DistributedOptimizer" for cls in type(optimizer).__mro__):
        raise AmpError(
            "Horovod's DistributedOptimizer sums gradients inside the update, after the check, so "
            "workers would fall out of step. Use hvd.DistributedTrainer with a plain optimizer."
        )


def create_kvstore(kvstore: KVStore | str | None, device_count: int) -> KVStore | None:
    if not isinstance(kvstore, str):
        return kvstore
    is_local = kvstore.lower().startswith(("local", "device", "nccl"))
    return None if is_local and device_count == 1 else mx.kv.create(kvstore)


def is_distributed(kvstore: KVStore | None) -> bool:
    return kvstore is not None and ("dist" in kvstore.type or kvstore.num_workers > 1)


def sharing(kvstore: KVStore, items: Sequence[tuple[Key, list[NDArray], bool]]) -> list[Action]:
    """The actions that give every device the first one's weights.

    An item is a key, the weights, and whether their gradient is sparse.
    """

    def share(key: Key, weights: list[NDArray], has_sparse_grad: bool) -> list[Action]:
        if not (has_sparse_grad or _needs_stand_in(weights[0])):
            return [partial(kvstore.broadcast, key, weights[0], weights)]
        stand_ins = [_stand_in(weight) for weight in weights]
        return [
            partial(kvstore.broadcast, key, stand_ins[0], stand_ins),
            partial(_write_back, stand_ins, weights),
            *(partial(store_every_row, weight) for weight in weights),
        ]

    # Without the wait, a worker's first push can overtake its pull and become its weights.
    return [*(partial(share, *item) for item in items), mx.nd.waitall] if items else []


def summing(kvstore: KVStore, key: Key, grads: list[NDArray], priority: int) -> list[Action]:
    """The actions that leave the sum in each of `grads`."""
    if is_sparse(grads[0]) and not is_distributed(kvstore):
        on_first = [grad.as_in_context(grads[0].context) for grad in grads]
        total = call("add_n", *on_first, num_args=len(grads))
        return [partial(assign, grad, total) for grad in grads]
    if not _needs_stand_in(grads[0]):
        return [partial(kvstore.pushpull, key, grads, priority=priority)]
    stand_ins = [_stand_in(grad) for grad in grads]
    push_and_pull = partial(kvstore.pushpull, key, stand_ins, priority=priority)
    return [push_and_pull, partial(_write_back, stand_ins, grads)]


def without_underflow(
    gradients: Gradients, any_worker: Callable[[bool], bool], sums: list[Action]
) -> list[Action]:
    """`sums`, with the switch's unscaled float16 gradients scaled up while they are summed."""
    low = [x for x in gradients.float16 if value_count(x.array) and not x.is_summed]
    is_scaled = any(each.is_current and each.scale != 1 for each in low)
    if is_scaled or not (low and scope.process.is_automatic):
        return sums

    def scale_up(gradient: Gradient, values: NDArray) -> None:
        gradient.drop_copy()
        assign(gradient.array, values)

    def scale_down(gradient: Gradient, factor: float) -> list[Action]:
        return [partial(follower.keep_precise, gradient, gradient.divided(factor))]

    def plan() -> list[Action]:
        values = [each.values() for each in low]
        norm, exponent = math.sqrt(scan(values).sum_of_squares()), 0
        for bit in (16, 8, 4, 2, 1):  # the workers agree on the largest exponent that fits them all
            exponent += 0 if any_worker(not norm * 2.0 ** (exponent + bit) <= 2**_ROOM) else bit
        factor = 2.0**exponent
        ups = [partial(scale_up, x, scaled(y, factor, "float16")) for x, y in zip(low, values)]
        return [*ups, *sums, *(partial(scale_down, each, factor) for each in low)]

    return [plan]


def equalising(optimizer: Optimizer, entries: Sequence[Trainable]) -> list[Action]:
    """The actions that give every device the first one's weights after an update, if it may differ.

    Nadam's schedule advances with each call, and SGLD draws noise. Stock never notices, since its
    kvstore updates one copy.
    """
    if rule_of(optimizer) is not None:
        return []
    return [partial(assign, other, x.weights[0]) for x in entries for other in x.weights[1:]]


class FlagAllReduce:
    """Flags that every worker raises or not, and that all then see alike."""

    def __init__(
        self, kvstore: KVStore | None, key: Key, parameters: int, process_set: object = None
    ) -> None:
        self._kvstore, self._key, self._size = kvstore, key, 2 * parameters + 1
        self._options = {} if process_set is None else {"process_set": process_set}
        if kvstore is not None:
            Agenda(sharing(kvstore, [(key, [mx.nd.zeros(self._size)], False)])).run()

    def any(self, flags: numpy.ndarray) -> numpy.ndarray:
        """Up to two flags for each parameter, and one more."""
        if not len(flags):
            return flags
        raised = mx.nd.array(numpy.pad(flags, (0, self._size - len(flags))), mx.cpu(), FLOAT32)
        if self._kvstore is not None:
            self._kvstore.pushpull(self._key, [raised])
        else:
            horovod().allreduce_(raised, average=False, name=self._key, **self._options)
        return raised.asnumpy()[: len(flags)] > 0


def horovod() -> Any:
    """Horovod's MXNet module, if the program has imported it."""
    return sys.modules.get("horovod.mxnet")


def _kind(kvstore: KVStore | str | None) -> str:
    return "" if kvstore is None else kvstore if isinstance(kvstore, str) else kvstore.type


def _needs_stand_in(array: NDArray) -> bool:
    # A server sums sparse arrays only together with an update, and truncates bfloat16 sums.
    return is_sparse(array) or dtype_of(array) == "bfloat16"


def _stand_in(array: NDArray) -> NDArray:
    dtype = dtype_of(array)
    return converted(dense(array), FLOAT32 if dtype == "bfloat16" else dtype)


def _write_back(stand_ins: list[NDArray], arrays: list[NDArray]) -> None:
    for stand_in, array in zip(stand_ins, arrays):
        assign(as_nd(array), converted(stand_in, dtype_of(array)))
