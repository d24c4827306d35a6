"""Each translator in onnxruntime against MXNet, over seeded random attributes and shapes."""

import fnmatch
import zlib
from functools import partial

from mxamp._mxnet.operators import attribute_defaults, canonical_name, registered_names
from mxamp.checkpoint.upgrade import current_version
from mxamp.compiler import table
from mxamp.export.axes import Axes
from mxamp.export.onnx.checking import written
from mxamp.export.operation import HINTS
from mxamp.export.operators.elementwise import UNARY
from mxamp.export.registry import TRANSLATORS
from mxamp.export.translation import Translation
from mxamp.export.untranslated import REASONS, reason_for
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.randomness import is_random
from mxamp.graph.rewrite import with_shapes
from mxamp.graph.running import Program, from_numpy, shapes_of
from mxamp.verify.distributions import compare_draws
from mxamp.verify.repeatable import repeatable

import mxnet as mx
import numpy as np
import pytest
from export import (  # noqa: F401
    detection_cases,
    layer_cases,
    matrix_cases,
    numpy_cases,
    random_cases,
    tensor_cases,
    vision_cases,
)
from export.draws import CASES, Draw, Weight
from support import slow_unless

CURRENT = {"mxnet_version": ["int", current_version()]}
CONTROL_FLOW = {"_foreach", "_while_loop", "_cond"}  # in test_control_flow.py
FLOAT16_ON_A_GPU = table.PRODUCTS | table.EXACT | table.ROUND_ONCE | table.SUM_IN_FLOAT32


def drawn(op, seed):
    operands, attrs = CASES[op](Draw([zlib.crc32(op.encode()), seed]), op)
    return operands, {key: str(value) for key, value in attrs.items() if value is not None}


class Single:
    """A graph of one operator, with all the outputs that it shows."""

    def __init__(self, op, operands, attrs):
        named = {f"x{i}": each for i, each in enumerate(operands)}
        self.inputs = {k: v for k, v in named.items() if not isinstance(v, Weight)}
        self.params = {k: from_numpy(v) for k, v in named.items() if k not in self.inputs}
        variables = [Entry(typed_variable(Node("null", k), v.dtype.name)) for k, v in named.items()]
        node = Node(op, "layer", attrs, variables)
        count = len(Graph([Entry(node)], CURRENT).to_symbol().get_internals()) - len(variables)
        count = 1 if op == "LeakyReLU" else count  # the second holds rrelu's slopes in training
        graph = Graph([Entry(node, i) for i in range(count)], CURRENT)
        self.node, self.graph, self.program = node, with_shapes(graph, shapes_of(self.params)), None

    def in_mxnet(self, inputs):
        idle = Entry(
            Node("_copy", "idle", {}, [Entry(Node("null", "unused"))])
        )  # a CachedOp needs one
        self.program = self.program or Program(
            repeatable(Graph([*self.graph.heads, idle], CURRENT))
        )
        values = {**self.params, **{k: from_numpy(v) for k, v in inputs.items()}}
        return [each.asnumpy() for each in self.program({**values, "unused": mx.nd.ones(1)})[:-1]]

    def exported(self, path, dynamic=True):
        """The file in onnxruntime, and the axes that it declares dynamic."""
        axes = Axes(self.graph, shapes_of(self.inputs), dynamic=dynamic)
        translation = Translation(self.graph, self.params, list(self.inputs), axes)
        return written(translation, translation.finished(axes.dimensions), path)[1], axes.dimensions


def kinds(arrays):
    return [(each.shape, each.dtype) for each in arrays]


def assert_same(found, expected, tolerance=1e-4):
    assert kinds(found) == kinds(expected)
    for a, b in zip(found, expected):
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10 * scale + 5e-6)


def resized(inputs, dimension):
    inputs = dict(inputs)
    for name, axis in dimension.axes:
        values = np.take(inputs[name], range(dimension.other), axis, mode="wrap")
        if (
            values.dtype.kind == "f" and (np.nan_to_num(values, posinf=0, neginf=0) * 4 % 1).any()
        ):  # repeated scores would be ties
            values *= np.random.default_rng(0).uniform(0.99, 1, values.shape).astype(values.dtype)
        inputs[name] = values
    return inputs


def check(op, seed, path):
    with mx.util.np_shape(op.startswith("_np")):
        check_case(op, seed, *drawn(op, seed), path)


def check_case(op, seed, operands, attrs, path):
    print(f"{op}, seed {seed}: {[each.shape for each in operands]} {attrs}")
    single = Single(op, operands, attrs)
    expected = single.in_mxnet(single.inputs)
    session, dimensions = single.exported(path)
    if is_random(op, attrs):
        runs = (partial(run, single.inputs) for run in (single.in_mxnet, session))
        assert kinds(session(single.inputs)) == kinds(expected)
        result = compare_draws(single.node, *runs)
        assert result["passed"], result
        return
    assert_same(session(single.inputs), expected)
    for dimension in dimensions:
        print(f"  with {dimension.axes} at {dimension.other}")
        inputs = resized(single.inputs, dimension)
        try:
            other = single.in_mxnet(inputs)
        except mx.MXNetError:  # some operators check their shapes only when they run
            continue
        assert_same(session(inputs), other)


def check_float16(op, seed, path):
    operands, attrs = drawn(op, seed)
    print(f"{op}, seed {seed}: {[each.shape for each in operands]} {attrs}")
    low = [x if i and op == "BatchNorm" else x.astype("float16") for i, x in enumerate(operands)]
    wide, single = Single(op, [x.astype("float32") for x in low], attrs), Single(op, low, attrs)
    found = single.exported(path, dynamic=False)[0](single.inputs)
    assert {each.dtype.name for each in found} == {"float16"}
    assert_same([each.astype("float32") for each in found], wide.in_mxnet(wide.inputs), 0.05)


def by_family(ops):
    families = {}
    for op in (op for op in ops if op not in CONTROL_FLOW):
        families.setdefault(TRANSLATORS[op].family, []).append(op)
    return [pytest.param(members, id=name) for name, members in families.items()]


@pytest.mark.parametrize("ops", by_family(TRANSLATORS))
@pytest.mark.parametrize("is_sweep", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_translation_agrees_with_mxnet_at_every_size_that_it_declares(ops, is_sweep, tmp_path):
    for op in ops:
        attrs = drawn(op, 0)[1]
        # The more attributes, the more cases. A distribution costs many runs.
        count = 1 if is_random(op, attrs) else 1 + len(attrs)
        for seed in range(count, 5 * count) if is_sweep else range(count):
            check(op, seed, tmp_path / "model.onnx")


@pytest.mark.parametrize("ops", by_family(op for op in TRANSLATORS if op in FLOAT16_ON_A_GPU))
def test_what_a_gpu_runs_in_float16_is_translated_in_float16(ops, tmp_path):
    for op in ops:
        for seed in (x for x in range(2) if not is_random(op, drawn(op, x)[1])):
            with mx.util.np_shape(op.startswith("_np")):
                check_float16(op, seed, tmp_path / "model.onnx")


def test_each_operator_of_mxnet_is_translated_or_has_its_reason():
    only_with_cuda = {"CuDNNBatchNorm", "_contrib_mrcnn_mask_target"}
    only_with_cuda |= {"_FusedOp", "_FusedOpHelper", "_FusedOpOutHelper"}
    registered = set(map(canonical_name, registered_names())) - only_with_cuda
    assert {op for op in registered if not reason_for(op)} == set(TRANSLATORS)
    patterns = " ".join(REASONS.values()).split()
    assert [each for each in patterns if not fnmatch.filter(registered, each)] == []


def refuses_or_agrees(op, operands, attrs, path):
    """False if MXNet cannot run the case, or the refusal names the layer."""
    print(f"{op}: {[(each.shape, each.dtype.name) for each in operands]} {attrs}")
    try:
        single = Single(op, operands, attrs)
        expected = single.in_mxnet(single.inputs)
    except mx.MXNetError:
        return False
    try:
        session, _ = single.exported(path, dynamic=False)
    except ValueError as refusal:
        assert "no translation to ONNX for" in str(refusal) and "'layer'" in str(refusal)
        return False
    assert_same(session(single.inputs), expected)
    return True


def family(*names):
    return [op for op, translator in TRANSLATORS.items() if translator.family in names]


@pytest.mark.parametrize(
    "dtype", [slow_unless(x == "int32", x) for x in ("int32", "int64", "uint8", "int8", "float64")]
)
def test_other_dtypes_are_right_or_refused_by_name(dtype, tmp_path):
    agreeing = set()
    for op in family("elementwise", "reductions"):
        operands, attrs = drawn(op, 0)
        operands = [(abs(each) % 3 + 1).astype(dtype) for each in operands]
        # Outside their domain these give NaN, which has no integer; the rest have ties.
        is_open = op in ("arccos", "arcsin", "arctanh", "topk", "argsort")
        if not is_open and refuses_or_agrees(op, operands, attrs, tmp_path / "model.onnx"):
            agreeing.add(op)
    assert {
        "add_n",
        "floor",
        "round",
        "abs",
        "broadcast_add",
        "broadcast_greater",
        "sum",
    } <= agreeing


def test_infinities_go_where_they_go_in_mxnet(tmp_path):
    for op in (*UNARY, "_contrib_AdaptiveAvgPooling2D"):
        x = Draw(0).uniform(0.1, 0.9, 2, 1, 5, 5)
        x[:, 0, 0, 0] = np.inf, -np.inf
        attrs = {"output_size": "(3, 2)"} if "Pooling" in op else {}
        assert refuses_or_agrees(op, [x], attrs, tmp_path / "model.onnx")


@pytest.mark.parametrize("wrong", [{"loc": "0.15"}, {"scale": "1.2"}])
def test_a_draw_from_a_close_distribution_is_told_apart(wrong):
    right, other = (Single("_random_normal", [], {"shape": "(50, 8)", **x}) for x in ({}, wrong))
    runs = [partial(each.in_mxnet, {}) for each in (right, right, other)]
    assert compare_draws(right.node, *runs[:2])["passed"]
    assert not compare_draws(right.node, *runs[1:])["passed"]


def test_the_cases_vary_every_attribute_that_is_not_refused():
    assert set(CASES) == set(TRANSLATORS) - CONTROL_FLOW
    # Unread, and so refused unless they have their default.
    # Crop and the position-sensitive poolings declare their inputs among their attributes.
    unread = {"data", "rois", "trans", "min_calib_range", "max_calib_range", "lstm_state_clip_nan"}
    misdeclared = {f"_npi_{name}": {"dim"} for name in ("concatenate", "hstack", "dstack")}
    misdeclared["_linspace"] = {"step", "repeat", "infer_range"}
    unvaried = {}
    for op in CASES:
        translator = TRANSLATORS[op]
        given = {key for seed in range(30) for key in drawn(op, seed)[1]}
        given |= misdeclared.get(op, set())
        unvaried[op] = set(attribute_defaults(op)) - {*HINTS, *translator.only, *unread, *given}
    assert {op: keys for op, keys in unvaried.items() if keys} == {}
