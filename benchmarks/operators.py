"""Each operator that can be trained, forward and backward, beside stock MXNet and a plain copy."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import mxamp
from mxamp._mxnet.operators import canonical_name

import mxnet as mx
import numpy as np
from gluon_kit import Lambda
from mxnet import autograd
from operator_calls import CALLS, Call, Shape
from timing import Step, alternate, chosen

SHAPES = [(4, 16, 8, 8), (8, 32, 28, 28), (8, 64, 64, 64)]
SLOWER, FAR = 0.9, 5  # a speed against stock MXNet, and a time against the copy
CALL_MS = 0.15  # Python's time for the call of a block, which no operator can earn back


def as_block(call: Call) -> Any:
    def forward(*inputs: Any) -> tuple[Any, ...]:
        spaces = mx.sym, mx.sym._internal, mx.sym.contrib, mx.sym.linalg
        names = call.op, call.op, *(call.op.removeprefix(x) for x in ("_contrib_", "_linalg_"))
        found = next(getattr(x, name) for x, name in zip(spaces, names) if hasattr(x, name))
        return tuple(found(*inputs, **call.attrs))

    block = Lambda(forward)
    block.hybridize(inline_limit=0)  # or else MXNet would run so small a graph as single calls
    return block


def timed_call(call: Call, inputs: list[Any], scope: Callable[[], Any]) -> tuple[Step, int]:
    """The step, and how many values it has to read or write."""
    block = as_block(call)
    with scope():
        heads = [mx.nd.ones_like(y) for y in block(*inputs)]

    def step() -> None:
        with scope(), autograd.record():
            outputs = block(*inputs)
        autograd.backward(outputs, heads)
        mx.nd.waitall()

    gradients = [x.grad for x in inputs if x.grad is not None]
    return step, sum(x.size for x in [*inputs, *gradients, *heads, *heads])


def measure_call(call: Call, shape: Shape, options: Namespace) -> dict[str, float]:
    inputs = []
    for operand in call.operands(shape):
        if isinstance(operand, np.ndarray):
            inputs.append(mx.nd.array(operand, dtype="float32"))
        else:
            inputs.append(mx.nd.random.uniform(*call.values, operand))
            inputs[-1].attach_grad()
    # Both open a scope in each step, which a script under the switch does not pay for.
    stock, moved = timed_call(call, inputs, lambda: mxamp.autocast(enabled=False))
    own, _ = timed_call(call, inputs, lambda: mxamp.autocast(options.dtype))
    source, target = mx.nd.ones(moved // 2), mx.nd.ones(moved // 2)
    copy = {"copy": lambda: source.copyto(target).wait_to_read()}
    return alternate({"stock": stock, "mxamp": own, **copy}, options.repeats or 5)


def not_swept() -> list[str]:
    """Classic operators that have a backward operator of their own, but no call in the table."""
    names = mx.operator.get_all_registered_operators()
    stems = {name.removeprefix("_backward") for name in names if name.startswith("_backward_")}
    found = {canonical_name(name) for stem in stems for name in (stem, stem[1:])}
    missing = found - {None, *(canonical_name(call.op) for call in CALLS.values())}
    return sorted(name for name in missing if not name.startswith(("_np", "_mxamp", "_backward")))


def measure(options: Namespace) -> dict[str, Any]:
    print("For each shape: mxamp's milliseconds, its speed over stock, and its time over the copy")
    print(f"{'':34}", *(f"{shape!s:>24}" for shape in SHAPES))
    mxamp.init(options.dtype)
    times, slower, far = {}, [], []
    for name in chosen(options.only, CALLS):
        rows = times[name] = [measure_call(CALLS[name], shape, options) for shape in SHAPES]
        figures = [(x["mxamp"], x["stock"] / x["mxamp"], x["mxamp"] / x["copy"]) for x in rows]
        print(f"{name:34}", *("{:10.2f}{:7.2f}{:7.1f}".format(*each) for each in figures))
        if any(SLOWER * x["mxamp"] > x["stock"] + CALL_MS for x in rows):
            slower.append(name)
        if figures[-1][2] > FAR and not CALLS[name].multiplies:
            far.append(name)
    mxamp.deinit()
    lists = {
        "Slower than stock": slower,
        f"Over {FAR} times the copy at the largest size, products aside": far,
        "Not swept, besides the mx.np forms": not_swept(),
    }
    for label, names in lists.items():
        print(f"\n{label}: {', '.join(names) or 'none'}")
    return {"times": times, **lists}
