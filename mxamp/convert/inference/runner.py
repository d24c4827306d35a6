"""Running a plan: preparing its weights whenever they change, and checking it on the first call."""

from __future__ import annotations

import os
import threading
import warnings
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32
from mxamp._mxnet.dtypes import LOW, dtype_of
from mxamp._mxnet.runtime import is_built_with
from mxamp._util.messages import mxnet_cause
from mxamp.casting import levels, probe
from mxamp.casting.watching import Watch
from mxamp.compiler.passes.onednn import FUSED, fused
from mxamp.convert.inference.plan import Plan
from mxamp.graph.ir import Graph
from mxamp.graph.running import Program, to_numpy

import numpy

# Below this sum of squares in each input and weight, no ordinary network overflows float32.
_ORDINARY = 1e24


class Runner:
    """A call gives None if the model has to be run in the ordinary way.

    `read_params` gives the parameters' arrays. Only those in `handed_out`, a set that grows, can
    have been written or replaced.
    """

    def __init__(
        self, plan: Plan, read_params: Callable[[], dict[str, NDArray]], handed_out: Collection[str]
    ) -> None:
        self._plan, self._read_params, self._handed_out = plan, read_params, handed_out
        graph, params = plan.graph, read_params()
        self._params = params
        self._graph = fused(graph, {*params, *plan.constants}) if _has_onednn() else graph
        self._symbol = self._graph.to_symbol()
        self._variables = self._graph.variables
        self._constants = Graph(list(plan.constants.values()), graph.attrs)
        # The parameters of which something is kept. The graph reads the others afresh each time.
        kept = {e.node.name for n in self._graph.nodes if n.op == FUSED for e in n.inputs[1:]}
        kept.update(node.name for node in self._constants.variables)
        kept.update(params if plan.may_hide_nan else ())  # their size has to be checked
        self._watched = [k for k, array in params.items() if k in kept or dtype_of(array) in LOW]
        self._watch = Watch()
        self._prepared: dict[str, NDArray] = {}
        self._op: Any = None
        self._is_checked = self._has_failed = self._has_wild_weights = False
        self._lock = threading.Lock()  # several threads may serve one model

    def __call__(self, inputs: Mapping[str, NDArray]) -> list[NDArray] | None:
        if self._has_failed or (self._plan.may_hide_nan and _is_wild(inputs.values())):
            return None
        with self._lock:
            if self._handed_out:
                self._params = self._read_params()
                exposed = [self._params[x] for x in self._watched if x in self._handed_out]
                if self._watch.sees_change(exposed):
                    self._op = None  # a fused layer never reads its weights again
            if self._op is None:
                self._prepared = self._prepare(self._params)
                self._op = self._new_op()
                weights = {**self._params, **self._prepared}.values()
                self._has_wild_weights = self._plan.may_hide_nan and _is_wild(weights)
            if self._has_wild_weights:
                return None
            outputs = self._run(inputs) if self._is_checked else self._run_checked(inputs)
        return outputs and outputs[: self._plan.outputs]

    def review(self, watch: levels.Watch, inputs: dict[str, NDArray]) -> None:
        """Measure the values that the plan would round, if that is due."""
        if (cast := self._plan.cast) and cast.low_values:
            probe.review(cast, watch, ChainMap(inputs, self._params), inputs, train_mode=False)

    def _run(self, inputs: Mapping[str, NDArray]) -> list[NDArray]:
        values = {**self._params, **self._prepared, **_widened(inputs)}
        outputs = self._op(*[as_nd(values[node.name]) for node in self._variables])
        return outputs if isinstance(outputs, list) else [outputs]

    def _prepare(self, params: Mapping[str, NDArray]) -> dict[str, NDArray]:
        wide = _widened({name: params[name] for name in self._watched})
        # Copies, since oneDNN reorders a weight in place, which would count as a change.
        prepared = {n.name: wide[n.name].copy() for n in self._variables if n.name in wide}
        if self._plan.constants:
            prepared.update(zip(self._plan.constants, Program(self._constants)(wide)))
        return prepared

    def _new_op(self) -> mx.nd.CachedOp:
        """Only with static memory does a fused layer keep its kernel from call to call."""
        fixed = [i for i, node in enumerate(self._variables) if node.name in self._prepared]
        others = [i for i, node in enumerate(self._variables) if node.name not in self._prepared]
        flags = {"static_alloc": True, "static_shape": True}
        indices = {"data_indices": others, "param_indices": fixed}
        return mx.nd.CachedOp(self._symbol, [*flags.items(), *indices.items()])

    def _run_checked(self, inputs: Mapping[str, NDArray]) -> list[NDArray] | None:
        plan = self._plan
        params = {name: array.copy() for name, array in _widened(self._params).items()}
        expected = Program(plan.reference)({**params, **_widened(inputs)})
        wanted = [to_numpy(expected[i]).astype(float) for i in plan.checked]
        try:
            outputs = self._run(inputs)
            found = [to_numpy(outputs[i]) for i in plan.checked]
        except mx.MXNetError as error:
            self._give_up(f"fail ({mxnet_cause(error)})")
            return None
        if all(_agrees(a, b, plan.tolerance) for a, b in zip(found, wanted)):
            # Zeros, as in a warm-up call, may hide a fault.
            self._is_checked = any(to_numpy(array).any() for array in inputs.values())
            return outputs
        if any(numpy.isnan(each).any() for each in wanted):  # a fused ReLU turns NaN into 0
            return expected
        self._give_up("give other results than the plain ones")
        return None

    def _give_up(self, what: str) -> None:
        warnings.warn(
            f"this model's fused layers {what}, so it runs unfused and slower", stacklevel=2
        )
        self._has_failed, self._op, self._prepared = True, None, {}


def _is_wild(arrays: Iterable[NDArray]) -> bool:
    return not all(numpy.vdot(values, values) < _ORDINARY for values in map(to_numpy, arrays))


def _widened(arrays: Mapping[str, NDArray]) -> dict[str, NDArray]:
    return {name: at_least_float32(as_nd(array)) for name, array in arrays.items()}


def _has_onednn() -> bool:
    is_off = os.environ.get("MXNET_MKLDNN_ENABLED", "").lower() in ("0", "false")
    return is_built_with("MKLDNN") and not is_off


def _agrees(found: numpy.ndarray, wanted: numpy.ndarray, tolerance: float) -> bool:
    finite = numpy.isfinite(wanted)
    if found.shape != wanted.shape or not numpy.array_equal(numpy.isfinite(found), finite):
        return False
    error, size = (numpy.linalg.norm(x) for x in (found[finite] - wanted[finite], wanted[finite]))
    return bool(error <= tolerance * size + 1e-6)
