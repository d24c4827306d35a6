"""Casting single operator calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import (
    as_nd,
    converted,
    fill_zeros,
    is_sparse,
    run_steps,
    same_kind,
    scaled,
)
from mxamp._mxnet.dtypes import CASTABLE, FASTEST, FLOAT32, LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import dense_gradients
from mxamp._mxnet.patches.autograd import is_differentiated
from mxamp._mxnet.record import recorded_operator
from mxamp.casting import loss_layers, scope
from mxamp.casting.frontends import low_results, owners, shortcut, weights
from mxamp.casting.frontends.shared_weights import for_this_use
from mxamp.compiler import table
from mxamp.compiler.backends import backends_for
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.decisions import Decision, Form
from mxamp.compiler.lowering import Call, Lowering, Operand, Substitute, ValueType, stored
from mxamp.compiler.passes.gradient_sums import can_add
from mxamp.compiler.policy import Policy, Role, wide_positions
from mxamp.compiler.programs.fragments import DECOMPOSITIONS
from mxamp.compiler.rules import lower
from mxamp.compiler.rules.digits import NO_LAYER
from mxamp.compiler.rules.registry import FASTER_ALONE, may_need_repair
from mxamp.errors import AmpError
from mxamp.graph.ir import Entry, Graph, Node, is_set
from mxamp.kernels.operators import NATIVE_PREFIX

Run = Callable[[Sequence[NDArray], Any], Any]
_FIRST_ORDER = (
    "_CachedOp",
    "Convolution",
    "Deconvolution",
    "BatchNorm",
    "Pooling",
    "RNN",
    "Reshape",
)


def run_operator(
    op: str, inputs: Sequence[NDArray], attrs: Mapping[str, Any], out: Any, run: Run
) -> Any:
    if op in table.LOSS_LAYERS:
        run = _with_scaled_gradient(run)
    elif op == "Custom" and out is None and mx.autograd.is_recording():
        run = partial(_with_true_gradients, run)
    elif op == "reset_arrays" and any(dtype_of(array) == "bfloat16" for array in inputs):
        for array in inputs:  # this is Gluon's zero_grad, whose operator knows no bfloat16
            fill_zeros(array)
        return []
    policy = scope.policy_for_owner()
    is_recorded = out is None and mx.autograd.is_recording()
    if is_recorded and op in table.CANNOT_ADD:
        inputs = [_adding_for_it(array) for array in inputs]
    elif is_recorded and op in table.HANDS_GRADIENT_ON:
        inputs = [array if array.grad is None else _adding_for_it(array) for array in inputs]
    result = _run_watched(policy, op, attrs, run, inputs, out)
    if is_recorded and op == "FullyConnected" and weights.may_get_a_penalty(inputs, result):
        result = dense_gradients.with_probe(inputs, result)
    if policy and policy.dtype == FASTEST and out is None:
        weights.note_result(inputs, result)
    return result


def _adding_for_it(array: NDArray) -> NDArray:
    is_plain = dtype_of(array) in (FLOAT32, "float64") and not (
        is_sparse(array) or is_sparse(array.grad)
    )
    return call("_copy", array) if is_plain and owners.may_accumulate(array) else array


def _run_watched(
    policy: Policy | None,
    op: str,
    attrs: Mapping[str, Any],
    run: Run,
    inputs: Sequence[NDArray],
    out: Any,
) -> Any:
    exclusions = scope.current_exclusions()
    tap = scope.thread.tap if out is None and scope.thread.owner.is_model is not False else None
    if not (tap or (policy and (exclusions or scope.thread.observer))):
        return _run_under(policy, op, attrs, run, inputs, out)
    layer = owners.name_of_operator()
    if policy and [each for each in exclusions if each.has_name(layer)]:
        policy = scope.WIDENING
    if tap is None:
        return _run_under(policy, op, attrs, run, inputs, out, layer)
    results = []

    def run_listed(given: Sequence[NDArray]) -> list[NDArray]:
        results.append(result := _run_under(policy, op, attrs, run, given, None))
        return result if isinstance(result, list) else [result]

    is_low = policy is not None and policy.role(op, attrs) is Role.LOW
    outputs = tap(scope.Operation(layer, op, attrs, is_low, op), inputs, run_listed)
    return outputs if results and isinstance(results[0], list) else outputs[0]


def _run_under(
    policy: Policy | None,
    op: str,
    attrs: Mapping[str, Any],
    run: Run,
    inputs: Sequence[NDArray],
    out: Any,
    layer: str = "",
) -> Any:
    if not (policy or scope.process.has_bfloat16_weights) or not inputs or table.runs_as_called(op):
        return run(inputs, out)
    dtypes = [dtype_of(array) for array in inputs]
    if policy is None:
        if "bfloat16" not in dtypes:
            return run(inputs, out)
        policy = scope.WIDENING  # given bfloat16, some operators corrupt the heap
    elif op not in table.PRODUCTS and op not in policy.low and not any(x in LOW for x in dtypes):
        has_own_operators = policy.dtype in ("bfloat16", FASTEST) and out is None
        may_gain = op in FASTER_ALONE or low_results.kept_array_of(inputs) is not None
        is_watched = scope.thread.observer or may_need_repair(op, inputs)
        if not (is_watched or (has_own_operators and may_gain)):
            return run(inputs, out)
    if op in ("dot", "_np_dot") and inputs[0] is inputs[1] and inputs[0].ndim == 1:
        policy = scope.WIDENING  # a squared norm, as in gradient clipping
    if op in table.BATCH_NORMS and not set(dtypes[3:]).isdisjoint(LOW):
        refuse_low_statistics(op, attrs)
    backend = backends_for(inputs[0].context).of(policy.dtype)
    if policy.dtype != FLOAT32 and backend.dtype == "float16" and mx.autograd.is_recording():
        scope.process.has_recorded_float16 = True
    return run_cast(policy, backend, op, inputs, attrs, out, run, layer)


def attach_grad(
    plain: Callable[..., None], array: NDArray, grad_req: str = "write", *args: Any, **kwargs: Any
) -> None:
    plain(array, grad_req, *args, **kwargs)
    scope.process.has_attached_gradients = True
    # MXNet has made the gradient with `zeros_like`, which hands Python float32 for bfloat16.
    if dtype_of(array) == "bfloat16" and not is_sparse(array.grad):
        with mx.autograd.pause():
            mx.autograd.mark_variables([array], [call("zeros_like", array)], grad_req)


def refuse_low_statistics(layer: str, attrs: Mapping[str, Any]) -> None:
    """The operator would update a widened copy."""
    if mx.autograd.is_training() and not is_set(attrs, "use_global_stats"):
        raise low_statistics(layer)


def low_statistics(layer: str) -> AmpError:
    return AmpError(
        f"{layer} has running statistics in low precision, where they cannot be updated. "
        "Keep them float32: give them grad_req='null' before cast_model, or exclude the layer."
    )


def run_cast(
    policy: Policy,
    backend: Backend,
    op: str,
    inputs: Sequence[NDArray],
    attrs: Mapping[str, Any],
    out: Any,
    run: Run,
    layer: str = "",
) -> Any:
    dtypes = [dtype_of(array) for array in inputs]
    role = policy.with_dtype(backend.dtype if policy.dtype == FASTEST else policy.dtype).role(
        op, attrs
    )
    if role is not Role.LOW:
        is_into_bfloat16 = isinstance(out, mx.nd.NDArray) and dtype_of(out) == "bfloat16"
        if out is not None and not is_into_bfloat16:
            return run(_like_output(backend, op, inputs, attrs, out), out)
        if role is Role.FOLLOW and set(dtypes) == {"float16"} and table.is_exact(op, attrs):
            return run(inputs, out)  # moving float16 values works on a CPU too
    is_recording = mx.autograd.is_recording()
    is_product = role is Role.LOW or op in table.PRODUCTS
    operands = [_operand(x, dtype, is_recording, is_product) for x, dtype in zip(inputs, dtypes)]
    use = Call(op, attrs, operands, is_recording, False, mx.autograd.is_training())
    kept = low_results.kept_array_of(inputs)
    has_history = is_recording and op in table.TWICE_DIFFERENTIABLE
    if has_history and kept is None and not _is_past_first_order(inputs[0]):
        use = use._replace(may_need_second_derivative=True)
    if is_recording and op == "Dropout" and not _is_past_first_order(inputs[0]):
        use = use._replace(may_need_second_derivative=weights.follows_input_gradient(inputs[0]))

    def lowered(use: Call) -> tuple[Lowering | None, Lowering]:
        low = None
        if out is None:
            low = low_results.lowering_for(backend, policy, use, kept is not None)
        return low, low or lower(backend, policy, use)

    low, lowering = lowered(use)
    goes_by_shapes = lowering.reason != NO_LAYER and not (has_history)
    if policy.dtype == FASTEST and op in table.PRODUCTS and lowering.is_low:
        goes_by_shapes, judged = False, weights.judged(use, inputs, backend.dtype)
        if judged != use:
            use, (low, lowering) = judged, lowered(judged)
    observer, name = scope.current_observer(), layer or scope.thread.owner.prefix + op.lower()
    layers = (
        Decision(backend, policy, use, lowering, [(name, op)]).layers(Form.SINGLE)
        if observer
        else []
    )
    if observer:
        observer(layers)
    if not lowering.substitute and lowering.output == stored(FLOAT32) and {*dtypes}.isdisjoint(LOW):
        is_usual = {*dtypes} == {FLOAT32} and not any(operand.is_sparse for operand in operands)
        if policy.dtype == FASTEST and is_usual and goes_by_shapes:
            shortcut.note_left_alone(op, inputs, attrs.values(), layers)
        return run(inputs, out)
    if is_recording and not set(dtypes).isdisjoint(LOW):
        # It was lowered for the low weights that these stand for, so that every use runs alike.
        inputs = [shared_weight(backend, x) for x in inputs]
    if low and kept is not None:
        inputs = [low_results.narrowed_into(kept, inputs[0]), *inputs[1:]]
    wanted = zip(inputs, lowering.inputs)
    inputs = [cast_array(backend, x, want, lowering.is_native) for x, want in wanted]
    if lowering.substitute:
        run = partial(_run_substitute, lowering.substitute, attrs)
    result = run(inputs, None)
    if low:
        return low_results.widened(result)
    outputs = result if isinstance(result, list) else [result]
    for number, y in enumerate(() if lowering.is_native else outputs):
        want = lowering.output_type(number)
        # numpy cannot read bfloat16, and most operators cannot take it, so Python gets float32.
        if want.precision in LOW and want.storage != "float16" and dtype_of(y) in CASTABLE:
            want = stored(FLOAT32) if want.storage == "bfloat16" else want
            outputs[number] = cast_array(backend, y, want)
    if out is None:
        return outputs if isinstance(result, list) else outputs[0]
    for y, target in zip(outputs, out if isinstance(out, (list, tuple)) else [out]):
        is_narrowed = (dtype_of(y), dtype_of(target)) == (FLOAT32, "bfloat16")
        call("_copyto", converted(y, "bfloat16") if is_narrowed else y, out=target)
    return out


def _is_past_first_order(array: NDArray) -> bool:
    """Whether the operator that made it has no second derivative, so that none is lost after it."""
    op = recorded_operator(array) or ""
    is_compiled = op in DECOMPOSITIONS and op not in table.TWICE_DIFFERENTIABLE
    return is_compiled or op.startswith(NATIVE_PREFIX) or op in _FIRST_ORDER


def shared_weight(backend: Backend, array: NDArray) -> NDArray:
    if dtype_of(array) not in LOW or is_sparse(array) or array.grad is None:
        return array
    return for_this_use(array, lambda weight: cast_array(backend, weight, stored(FLOAT32)))


def _operand(array: NDArray, dtype: str, is_recording: bool, is_product: bool) -> Operand:
    shape: tuple[int, ...] = array.shape
    grad = array.grad if is_recording and is_product else None
    # Asking the record takes long, so that is done only where a product could be saved.
    is_frozen = is_product and grad is None and not (is_recording and is_differentiated(array))
    return Operand(
        dtype,
        None if 0 in shape else shape,
        has_fixed_shape=True,
        is_weight=is_product and weights.is_weight(array),
        is_sparse=is_sparse(array) or (grad is not None and is_sparse(grad)),
        is_computed=(grad is None and not is_frozen) or scope.thread.tap is not None,
        may_need_gradient=is_recording and not is_frozen,
        may_be_frozen=is_frozen,
    )


def _run_substitute(
    substitute: Substitute, attrs: Mapping[str, Any], inputs: Sequence[NDArray], out: None
) -> Any:
    def apply(op: str, *arrays: NDArray, **attrs: Any) -> NDArray:
        if op in ("Cast", "amp_cast") and mx.autograd.is_recording():
            return as_one_operator(((op, *attrs.items()),))(*arrays)
        return call(op, *arrays, **attrs) if arrays else call(op, ctx=inputs[0].context, **attrs)

    result = substitute(apply, [as_nd(x) for x in inputs], attrs)
    if isinstance(result, list):
        return [same_kind(each, inputs[0]) for each in result]
    return same_kind(result, inputs[0])


def cast_array(
    backend: Backend, array: NDArray, want: ValueType | None, before_native: bool = False
) -> NDArray:
    if want is None:
        return array
    dtype = dtype_of(array)
    steps = backend.steps(stored(dtype), want)
    if steps and is_sparse(array):
        return scaled(array, 1.0, want.storage)
    if steps and array.size == 0:
        return converted(array, want.storage)
    if (steps or before_native) and mx.autograd.is_recording():
        has_sparse_gradient = is_sparse(array.grad)
        if has_sparse_gradient:  # only MXNet's own casts take one
            steps = backend.portable().steps(stored(dtype), want)
        first_can_add = can_add(steps[0][0]) if steps else not before_native
        if not first_can_add and (has_sparse_gradient or owners.may_accumulate(array)):
            steps = [("Cast", {"dtype": dtype}), *steps]  # it does the adding for the others
    if not steps:
        return array
    # No gradient of a native operator is known to be zero, and a bare Cast allows `create_graph`.
    only_adds = before_native and steps == [("Cast", {"dtype": FLOAT32})] and dtype == FLOAT32
    if mx.autograd.is_recording() and not (only_adds or steps[-1][0].startswith(NATIVE_PREFIX)):
        result = as_one_operator(tuple((op, *attrs.items()) for op, attrs in steps))(array)
        return same_kind(result, array)
    return run_steps(array, steps)


@cache
def as_one_operator(steps: tuple[tuple[Any, ...], ...]) -> Any:
    """MXNet crashes when a recorded Cast gets a gradient known to be zero, as below BlockGrad.

    It then reads an input that it did not keep. A CachedOp takes no such short cut.
    """
    entry = Entry(Node("null", "data"))
    for number, (op, *attrs) in enumerate(steps):
        entry = Entry(Node(op, f"step{number}", dict(attrs), [entry]))
    empty_graph = Graph.from_symbol(mx.sym.var("data"))  # has the version, which loading needs
    graph = mx.nd.CachedOp(Graph([entry], empty_graph.attrs).to_symbol(), [("inline_limit", 0)])

    def run(array: NDArray) -> Any:
        # An array in shared or pinned memory breaks a graph's backward pass, for later calls too.
        # A Cast's result is in ordinary memory, and its backward pass can add to a gradient.
        is_elsewhere = array.context.device_type in ("cpu_shared", "cpu_pinned")
        return graph(call("Cast", array, dtype=dtype_of(array)) if is_elsewhere else array)

    return run


def _like_output(
    backend: Backend, op: str, inputs: Sequence[NDArray], attrs: Mapping[str, Any], out: Any
) -> Sequence[NDArray]:
    """An operator that writes into a given array (`+=`, `out=`) runs in that array's dtype."""
    dtype = dtype_of(out[0] if isinstance(out, (list, tuple)) else out)
    if dtype not in CASTABLE:
        return inputs
    wide = wide_positions(op, attrs) if dtype in LOW else ()
    return [
        cast_array(backend, x, stored(dtype)) if dtype_of(x) in CASTABLE and i not in wide else x
        for i, x in enumerate(inputs)
    ]


def _with_scaled_gradient(run: Run) -> Run:
    def scaled_run(inputs: Sequence[NDArray], out: Any) -> Any:
        if not mx.autograd.is_recording():
            return run(inputs, out)
        with loss_layers.scale_buffer(inputs[0].context) as buffer:
            return run(
                [loss_layers.by_buffer("broadcast_mul", inputs[0], buffer), *inputs[1:]], out
            )

    return scaled_run


def _with_true_gradients(run: Run, inputs: Sequence[NDArray], out: None) -> Any:
    return loss_layers.with_true_gradients(lambda given: run(given, None), inputs)
