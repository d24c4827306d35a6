"""A hook on every backward pass, and what MXNet's record of a computation tells.

`NDArray.backward`, `autograd.backward` and `autograd.grad` all end in one C function, which they
look up on each call. So replacing it also reaches code that imported them by name.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Callable, NamedTuple, Optional

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.operators import call
from mxamp._util.runtime import Patch, Replacement, runtime
from mxamp.errors import AmpError

_LIB = mx.base._LIB
_PLAIN_BACKWARD = _LIB.MXAutogradBackwardEx
_NO_SECOND_DERIVATIVE = re.compile(
    r"CachedOp does not support higher order|_backward_(amp_)?cast|_backward__mxamp"
)
_NOTHING = nullcontext()
HeadGradients = Sequence[Optional[NDArray]]  # None stands for ones


class Backward(NamedTuple):
    """One backward pass that is about to run."""

    heads: list[NDArray]
    head_gradients: HeadGradients
    inputs: list[list[str]]  # for each head, the names of the arrays that it was computed from
    writes_gradients: bool  # `autograd.grad` returns them instead
    retains_graph: bool
    creates_graph: bool
    # (head gradients, whether to keep the graph) -> what `autograd.grad` is to return
    run: Callable[[HeadGradients, bool], list[NDArray]]


class SecondDerivativeError(AmpError, mx.MXNetError):
    """Code that catches MXNet's own refusal catches this too."""

    __str__ = Exception.__str__


class FreedRecordError(AmpError, mx.MXNetError):
    __str__ = Exception.__str__


@dataclass
class _Hook:
    handler: Callable[[Backward], None] | None = None
    installations: int = 0
    # Runs a pass by the given function, as often as its faults require; see dense_gradients.py.
    repair: Callable[..., list[NDArray]] = field(init=False)


@dataclass
class _Recording:
    recording_notes: dict[Any, Any] = field(default_factory=dict)
    noted_in_installation: int = 0


_hook = runtime.process_state(_Hook)
_thread = runtime.thread_state(_Recording)


def set_handler(handler: Callable[[Backward], None]) -> None:
    _hook.handler = handler


def set_repair(repair: Callable[..., list[NDArray]]) -> None:
    _hook.repair = repair


def recording_notes() -> dict[Any, Any] | None:
    """A dict that is emptied when this thread stops recording, since weights may then change."""
    if not (runtime.is_installed(PATCH) and mx.autograd.is_recording()):
        return None
    if _thread.noted_in_installation != _hook.installations:  # pauses in between were not seen
        _thread.recording_notes, _thread.noted_in_installation = {}, _hook.installations
    return _thread.recording_notes


def autograd_modes() -> tuple[bool, bool]:
    """Whether this thread is recording, and whether it is in train mode."""
    is_recording, is_training = ctypes.c_bool(), ctypes.c_bool()
    _LIB.MXAutogradIsRecording(ctypes.byref(is_recording))
    _LIB.MXAutogradIsTraining(ctypes.byref(is_training))
    return is_recording.value, is_training.value


def unrecorded() -> AbstractContextManager[object]:
    """`autograd.pause()`, but at less cost if nothing is being recorded anyway."""
    return mx.autograd.pause() if mx.autograd.is_recording() else _NOTHING


def recorded_name(array: NDArray) -> str | None:
    """The array's name in MXNet's record of a computation; None if it is not in the record."""
    symbol = _recorded_symbol(array.handle)
    return None if symbol is None else str(symbol.name)


def has_gradient_array(name: str) -> bool:
    """MXNet names such arrays var0, var1, ... and other inputs null0, null1, ..."""
    return name.startswith("var")


def with_gradient_arrays(names: Iterable[str]) -> set[str]:
    return set(filter(methodcaller("startswith", "var"), names))


def is_differentiated(array: NDArray) -> bool:
    """Whether a backward pass may want its gradient."""
    return not (recorded_name(array) or "null").startswith("null")


def has_derivative(array: NDArray) -> bool:
    """Whether it is a leaf with a gradient, or the result of a recorded operator."""
    return (recorded_name(array) or "").startswith(("var", "node"))


def operator_number(array: NDArray) -> int | None:
    """MXNet numbers the operators that it records. None if no such operator made `array`."""
    kind, _, number = (recorded_name(array) or "").partition("_")
    return int(number) if kind == "node" else None


def next_operator_number() -> int:
    return (operator_number(_recorded_copy(mx.cpu())[1]) or 0) + 1


def _recorded_copy(ctx: Context) -> tuple[NDArray, NDArray]:
    """A new leaf, and the result of one recorded operator on it."""
    leaf = call("_zeros", shape=(1,), ctx=ctx)
    mx.autograd.mark_variables([leaf], [leaf.copy()])
    with mx.autograd.record():
        return leaf, call("_copy", leaf)


def recorded_operators(heads: Iterable[NDArray]) -> set[str]:
    """The `recorded_name` of every result that `heads` were computed from."""
    symbols = (_recorded_symbol(head.handle) for head in heads)
    graphs = (symbol.get_internals() for symbol in symbols if symbol is not None)
    return set(re.findall(r"node_\d+", " ".join(x for each in graphs for x in each.list_outputs())))


def _recorded_symbol(handle: Any) -> Any:
    symbol = mx.base.SymbolHandle()
    failed = _LIB.MXAutogradGetSymbol(handle, ctypes.byref(symbol))
    return None if failed else mx.sym.Symbol(symbol)


def _input_names(symbol: Any) -> list[str]:
    """`list_inputs`, without a Python call for each name."""
    count, names = ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    places = ctypes.byref(count), ctypes.byref(names)
    mx.base.check_call(_LIB.NNSymbolListInputNames(symbol.handle, 0, *places))
    return list(map(bytes.decode, names[: count.value]))


def free_record(heads: Sequence[NDArray]) -> None:
    """Free a retained graph. Only a backward pass does that, so this runs one with no work."""
    anchor, copy = _recorded_copy(heads[0].context)
    heads = [*heads, copy]
    flags = (ctypes.c_int(0),) * 3
    _run(_PLAIN_BACKWARD, heads, [None] * len(heads), 1, _handles([anchor]), flags)


def backward_in_predict_mode(heads: Sequence[NDArray], leaves: Sequence[NDArray]) -> None:
    """A pass that no handler sees. It is not run if it would write other gradients than theirs."""
    reached = {name for head in heads for name in mx.autograd.get_symbol(head).list_inputs()}
    written = with_gradient_arrays(reached)
    if written and written <= set(map(recorded_name, leaves)):
        _run(_PLAIN_BACKWARD, heads, [None] * len(heads), 0, None, (ctypes.c_int(0),) * 3)


def borrowed(address: int) -> NDArray:
    return mx.nd.sparse._ndarray_cls(copied_handle(address))


def copied_handle(address: int) -> ctypes.c_void_p:
    copy = ctypes.c_void_p()
    mx.base.check_call(_LIB.MXShallowCopyNDArray(ctypes.c_void_p(address), ctypes.byref(copy)))
    return copy


def _run(
    backward: Callable[..., int],
    heads: Sequence[NDArray],
    head_gradients: HeadGradients,
    wanted: int,
    variables: object,
    flags: Sequence[object],
) -> list[NDArray]:
    found, stypes = ctypes.POINTER(ctypes.c_void_p)(), ctypes.POINTER(ctypes.c_int)()
    given = len(heads), _handles(heads), _handles(head_gradients), wanted, variables
    try:
        mx.base.check_call(backward(*given, *flags, ctypes.byref(found), ctypes.byref(stypes)))
    except mx.MXNetError as error:
        if _NO_SECOND_DERIVATIVE.search(str(error)):
            raise SecondDerivativeError(
                "a second derivative, as for a gradient penalty, cannot pass through a cast, one "
                "of mxamp's operators or a hybridized block. Do not hybridize the block, and "
                "either run that pass under mxamp.autocast(enabled=False), or name the block in "
                "exclude= or --exclude."
            ) from error
        if "The any container is empty" in str(error):
            raise FreedRecordError(
                "this pass reaches a result of an earlier step whose record MXNet has freed. Call "
                "detach() on what you carry from step to step, such as a recurrent state."
            ) from error
        raise
    addresses = found[:wanted] if wanted else []  # the next call overwrites them
    return [mx.nd.sparse._ndarray_cls(ctypes.c_void_p(address)) for address in addresses]


def _hand_over(arrays: Sequence[NDArray], handles_out: Any, stypes_out: Any) -> None:
    """Fill in the two results of the C function. The caller frees the handles."""
    handles = mx.base.c_array(ctypes.c_void_p, [copied_handle(x.handle.value) for x in arrays])
    codes = [mx.nd.ndarray._STORAGE_TYPE_STR_TO_ID[array.stype] for array in arrays]
    handles_out._obj.contents = ctypes.c_void_p.from_buffer(handles)
    stypes_out._obj.contents = ctypes.c_int.from_buffer(mx.base.c_array(ctypes.c_int, codes))


def _handles(arrays: HeadGradients) -> Any:
    return (ctypes.c_void_p * len(arrays))(*[None if x is None else x.handle for x in arrays])


def _replacements() -> list[Replacement]:
    _hook.installations += 1
    plain_backward, plain_set_recording = _LIB.MXAutogradBackwardEx, _LIB.MXAutogradSetIsRecording

    def backward(count: int, heads: Any, gradients: Any, wanted: int, *rest: Any) -> int:
        _thread.recording_notes.clear()
        symbols = [_recorded_symbol(ctypes.c_void_p(head)) for head in heads]
        # MXNet refuses a head that is not recorded. A head that is computed from data alone is
        # recorded only if a layer has read that data, and a cast may have come in between. Such a
        # head adds to no gradient, so it is left out.
        kept = [i for i, symbol in enumerate(symbols) if symbol is not None]
        if not kept:
            return int(plain_backward(count, heads, gradients, wanted, *rest))
        arrays = [borrowed(heads[i]) for i in kept]
        given = [borrowed(gradients[i]) if gradients and gradients[i] else None for i in kept]

        variables, retains, creates, is_training, *places = rest
        asked = [borrowed(variables[i]) for i in range(wanted)]
        returned: list[NDArray] = []

        def differentiate(
            heads: Sequence[NDArray], given: HeadGradients, by: Sequence[NDArray], keeps_graph: bool
        ) -> list[NDArray]:
            flags = ctypes.c_int(keeps_graph), creates, is_training
            return _run(plain_backward, heads, given, len(by), _handles(by) if by else None, flags)

        def run(head_gradients: HeadGradients, keeps_graph: bool) -> list[NDArray]:
            returned[:] = _hook.repair(differentiate, whole, asked, head_gradients, keeps_graph)
            return returned

        inputs = [_input_names(symbols[i]) for i in kept]
        whole = Backward(arrays, given, inputs, not wanted, bool(retains), bool(creates), run)
        if (handler := _hook.handler) is None:
            run(given, bool(retains))
        else:
            handler(whole)
        if wanted:
            _hand_over(returned, *places)
        return 0

    def set_recording(is_recording: ctypes.c_int, before: Any) -> int:
        if not is_recording:
            _thread.recording_notes.clear()
        return int(plain_set_recording(is_recording, before))

    return [
        (_LIB, "MXAutogradBackwardEx", backward),
        (_LIB, "MXAutogradSetIsRecording", set_recording),
    ]


PATCH = Patch(_replacements)
