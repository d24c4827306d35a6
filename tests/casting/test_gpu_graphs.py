"""The graphs for a GPU, by type and shape inference: they cannot run here."""

import math
from functools import partial

import mxamp
from mxamp._mxnet.descriptions import circumstances
from mxamp._mxnet.operators import canonical_name
from mxamp.casting.frontends import imperative
from mxamp.casting.frontends.executors import placed_backends
from mxamp.compiler.backends import Backends, backends_for, cpu_backends
from mxamp.compiler.backends.gpu import Gpu
from mxamp.compiler.options import Options
from mxamp.compiler.passes.gradient_sums import APART_ATTR
from mxamp.compiler.pipeline import cast_graph
from mxamp.compiler.policy import Policy, make_policy
from mxamp.compiler.single_calls import plan_call
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.rewrite import with_shapes
from mxamp.graph.shapes import infer_shapes

import mxnet as mx
import numpy as np
import pytest
from model_cases import CASES, ZOO, prepared
from mxnet import gluon, nd, sym
from mxnet.contrib import amp as stock_amp
from mxnet.gluon import nn
from support import slow_unless

GPU = Backends(Gpu(), None)
X = sym.var("x")


def for_gpu(symbol, policy=None, **options):
    return cast_graph(Graph.from_symbol(symbol), Options(policy or Policy(), GPU, **options))


def outline(graph):
    """Each operator, with the bits of its inputs and of its first output."""
    types = Graph([Entry(node) for node in graph.nodes] + graph.heads, graph.attrs).infer_types()
    return [
        f"{node.op}({','.join(types[x][-2:] for x in node.inputs)}){types[Entry(node)][-2:]}"
        for node in graph.nodes
        if node.inputs and not (node.op == "Cast" and node.inputs[0].node.is_variable)
    ]


def conv(x, **options):
    return sym.Convolution(x, kernel=(1, 1), num_filter=8, no_bias=True, **options)


def dense(x):
    return sym.FullyConnected(x, num_hidden=8, no_bias=True, flatten=False)


def residual():
    hidden = sym.Activation(sym.BatchNorm(conv(X)), "relu")
    hidden = hidden + sym.clip(conv(hidden), 0, 6)
    return sym.softmax(dense(sym.Pooling(hidden, kernel=(2, 2), pool_type="avg")))


def attention():
    q = dense(X)
    return dense(sym.batch_dot(sym.softmax(sym.batch_dot(q, q, transpose_b=True)), q))


EXPECTED = {
    residual: """Convolution(16,16)16 BatchNorm(16,32,32,32,32)16 Activation(16)16
        Convolution(16,16)16 clip(16)16 elemwise_add(16,16)16 Pooling(16)16
        FullyConnected(16,16)16 Cast(16)32 softmax(32)32""",
    attention: """FullyConnected(16,16)16 Cast(16)32 batch_dot(32,32)32 softmax(32)32
        batch_dot(32,32)32 Cast(32)16 FullyConnected(16,16)16 Cast(16)32""",
    lambda: sym.log(sym.clip(dense(X), 1e-8, 1)): (
        "FullyConnected(16,16)16 Cast(16)32 clip(32)32 log(32)32"
    ),
    lambda: sym.BatchNorm(conv(X), cudnn_off=True): (
        "Convolution(16,16)16 Cast(16)32 BatchNorm(32,32,32,32,32)32"
    ),
    lambda: conv(X, cudnn_off=True): "Convolution(32,32)32",
    lambda: sym.linalg.gemm2(
        dense(X), X
    ): "FullyConnected(16,16)16 Cast(16)32 _linalg_gemm2(32,32)32",
}


@pytest.mark.parametrize(("build", "expected"), EXPECTED.items(), ids=range(len(EXPECTED)))
def test_a_graph_is_as_written_here(build, expected):
    assert outline(for_gpu(build())) == expected.split()


@pytest.mark.parametrize("overrides", [None, ["BatchNorm"]])
def test_batch_statistics_stay_float32(overrides):
    y, mean, deviation = sym.BatchNorm(conv(X), output_mean_var=True)
    symbol = mxamp.convert_symbol(sym.Group([y, mean + 1, deviation]), target_dtype_ops=overrides)
    assert "BatchNorm(16,32,32,32,32)16" in outline(Graph.from_symbol(symbol))
    assert symbol.infer_type(x=np.float32)[1] == [np.float32] * 3


def test_without_cudnn_only_inference_convolves_in_float16():
    graph, backends = Graph.from_symbol(conv(X)), Backends(Gpu(has_cudnn=False), None)
    for training, expected in ((True, "Convolution(32,32)32"), (False, "Convolution(16,16)16")):
        cast = cast_graph(graph, Options(Policy(), backends, training=training))
        assert outline(cast)[0] == expected


def test_an_override_can_still_ask_for_float16_sums():
    policy = make_policy("float16", ["batch_dot"])
    assert "batch_dot(16,16)16" in outline(for_gpu(attention(), policy))


def test_the_gradients_of_many_users_are_summed_in_float32():
    hidden = dense(X)
    graph = for_gpu(sym.Group([dense(hidden) for _ in range(30)]))
    types, users = graph.infer_types(), [x for node in graph.nodes for x in node.inputs]
    assert max(users.count(x) for x in users if types[x] == "float16") == 7


def bytes_moved(symbol, shape):
    """What the operators of one forward pass read and write. A cast to the same type is free."""
    graph = Graph.from_symbol(symbol)
    entries = graph.used_entries()
    shapes = infer_shapes(graph, entries, {"data": shape})
    outputs = Graph(entries, graph.attrs).to_symbol()
    known = dict.fromkeys(outputs.list_inputs(), np.float32)
    types = dict(zip(entries, outputs.infer_type(**known)[1]))
    size = {x: math.prod(shapes[x]) * np.dtype(types[x]).itemsize for x in entries}
    total = 0
    for node, written in graph.used_outputs().items():
        if node.op in ("Cast", "amp_cast", "amp_multicast"):
            pairs = ((node.inputs[x.output], x) for x in written)
            total += sum(size[a] + size[b] for a, b in pairs if types[a] != types[b])
        elif node.inputs:
            total += sum(size[x] for x in (*node.inputs, *written))
    return total


class Encoder(gluon.HybridBlock):
    def __init__(self, interleaved):
        super().__init__()
        self.interleaved, self.norm1, self.norm2 = interleaved, nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.merge, self.expand, self.shrink = (
            nn.Dense(units * 768, flatten=False, in_units=inputs * 768)
            for units, inputs in ((3, 1), (1, 1), (4, 1), (1, 4))
        )

    def hybrid_forward(self, F, x):  # time, batch, width
        if self.interleaved:
            scores = F.contrib.interleaved_matmul_selfatt_qk(qkv := self.qkv(x), heads=12)
            weights = F.Dropout(F.softmax(scores), 0.1)
            context = F.contrib.interleaved_matmul_selfatt_valatt(qkv, weights, heads=12)
        else:
            parts = F.split(self.qkv(x), 3, axis=2)
            q, k, v = (each.reshape((0, -1, 64)).swapaxes(0, 1) for each in parts)
            scores = F.batch_dot(F.contrib.div_sqrt_dim(q), k, transpose_b=True)
            context = F.batch_dot(F.Dropout(F.softmax(scores), 0.1), v)
            context = context.swapaxes(0, 1).reshape((0, -1, 768))
        x = self.norm1(x + F.Dropout(self.merge(context), 0.1))
        hidden = F.LeakyReLU(self.expand(x), act_type="gelu")
        return self.norm2(x + F.Dropout(self.shrink(hidden), 0.1))


FAMILIES = [*(name for name in ZOO if "0.25" not in name), "mobilenet1.0", "mobilenetv2_1.0"]


@pytest.mark.parametrize("name", [*FAMILIES, "resnet50_v1", "encoder", "interleaved-encoder"])
def test_a_forward_pass_moves_about_as_few_bytes_as_with_stock_amp(name):
    if "encoder" in name:
        net, shape, bound = Encoder(name != "encoder"), (128, 32, 768), 1.1
    else:
        size = 299 if "inception" in name else 224
        net, shape, bound = gluon.model_zoo.vision.get_model(name), (32, 3, size, size), 1.03
    symbol = net(sym.var("data"))
    shapes = symbol.infer_shape(data=shape)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    graph = with_shapes(Graph.from_symbol(symbol), dict(zip(names, shapes[0] + shapes[2])))
    symbol = graph.to_symbol()
    ours = bytes_moved(for_gpu(symbol, dtypes={"data": "float32"}).to_symbol(), shape)
    stock = bytes_moved(stock_amp.convert_symbol(symbol, data_names=["data"]), shape)
    print(f"{ours / stock:.3f} of stock, {ours / bytes_moved(symbol, shape):.3f} of float32")
    assert ours <= bound * stock


PRODUCTS = {"FullyConnected", "Convolution", "Deconvolution", "RNN", "dot", "_np_dot"}
NEVER_FLOAT16 = {"softmax", "log_softmax", "sum", "mean", "LayerNorm", "InstanceNorm", "GroupNorm"}
NEVER_FLOAT16 |= {"batch_dot", "_npi_matmul", "_linalg_gemm2", "broadcast_add", "Embedding", "exp"}


@pytest.mark.parametrize("level", ["init", "cast_model"])
@pytest.mark.parametrize(
    "name",
    [slow_unless(not case.deep, name) for name, case in CASES.items() if case.traceable],
)
def test_every_layer_gives_a_well_typed_graph(name, level):
    net, inputs = prepared(name)
    if level == "cast_model":
        mxamp.cast_model(net)
    data, symbol = net._get_graph(*inputs)
    dtypes = {variable.name: np.dtype(x.dtype).name for variable, x in zip(data, inputs)}
    sparse = [p.name for p in net.collect_params().values() if p._grad_stype != "default"]
    graph = for_gpu(symbol, dtypes=dtypes, sparse=sparse)
    assert graph.to_symbol().list_inputs() == symbol.list_inputs()
    graphs = [graph, *(inner for node in graph.nodes for inner in node.subgraphs)]
    assert sum(map(checked_products, graphs)) > 0


def checked_products(graph):
    types, products, casts = graph.infer_types(), 0, []
    for node in (node for node in graph.nodes if not node.is_variable):
        assert canonical_name(node.op) == node.op and "mxamp" not in node.op
        input_types = {types[entry] for entry in node.inputs}
        if node.op in PRODUCTS or "interleaved" in node.op:
            products += 1
            assert input_types == {"float16"}
        elif node.op == "Cast" and "copy" not in node.attrs.get(APART_ATTR, ""):
            (source,) = node.inputs
            casts.append((source, node.attrs["dtype"]))
            assert types[source] != node.attrs["dtype"]
            assert not (source.node.op == "Cast" and node.attrs["dtype"] == "float16")
        elif node.op in NEVER_FLOAT16:
            assert "float16" not in input_types
    assert len(casts) == len(set(casts))
    assert "float16" not in {types[head] for head in graph.heads}
    return products


def test_single_calls():
    def dtypes_seen(op, *dtypes, **attrs):
        inputs = [nd.ones((1, 1), dtype=f"float{n}" if n else "int32") for n in dtypes]
        plan = plan_call(Gpu(), Policy(), op, attrs, circumstances(inputs))
        run = partial(imperative.run_plan, plan, inputs, None, lambda xs, _: list(xs))
        seen = inputs if plan.runs_as_called else run()
        return [0 if x.dtype == np.int32 else 8 * np.dtype(x.dtype).itemsize for x in seen]

    assert dtypes_seen("dot", 32, 16) == [16, 16]
    assert dtypes_seen("batch_dot", 16, 16) == [32, 32]
    assert dtypes_seen("elemwise_add", 16, 16) == [16, 16]
    assert dtypes_seen("elemwise_add", 16, 32) == [32, 32]
    assert dtypes_seen("BatchNorm", 16, 32, 32, 32, 32) == [16, 32, 32, 32, 32]
    assert dtypes_seen("pick", 16, 0) == [32, 0]
    attrs = {"mode": "gru", "state_size": 1, "num_layers": 1, "use_sequence_length": True}
    assert dtypes_seen("RNN", 32, 32, 32, 32, **attrs) == [16, 16, 16, 32]


@pytest.mark.parametrize("default", [mx.cpu(), mx.gpu()], ids=str)
def test_each_context_group_gets_operators_that_run_on_its_device(default):
    with mx.AttrScope(ctx_group="host"):
        hidden = dense(sym.var("x"))
    with mx.AttrScope(ctx_group="device"):
        hidden = dense(hidden)
    backends, groups = placed_backends(default, {"host": mx.cpu(), "device": mx.gpu()})
    options = Options(Policy(), backends, groups=groups)
    graph = cast_graph(Graph.from_symbol(dense(hidden)), options)
    types = graph.infer_types()
    for node in graph.nodes:
        group = node.attrs.get("__ctx_group__")
        assert group == "host" or "mxamp" not in node.op
        if node.op == "FullyConnected":
            assert types[node.inputs[0]] == ("float16" if group == "device" else "float32")


def test_groups_on_one_kind_of_device_share_its_backends():
    assert placed_backends(mx.cpu(), {"a": mx.cpu(1)}) == (backends_for(mx.cpu()), {})
    assert placed_backends(mx.gpu(), {"a": mx.gpu(1)})[0] != cpu_backends()
    with pytest.raises(mxamp.AmpError, match="no bfloat16 operators on a GPU"):
        backends_for(mx.gpu()).of("bfloat16")


@pytest.mark.parametrize(
    "rectify", [sym.relu, lambda x: sym.clip(x, 0, 6), lambda x: sym.Activation(x, "relu")]
)
def test_no_cast_is_fused_with_a_rectifier(rectify):
    """A GPU's fused form of each turns a NaN into a number."""
    symbol = rectify(dense(rectify(sym.LayerNorm(X))))
    graph = for_gpu(symbol, shapes={"x": (2, 8)})
    ops = [line.partition("(")[0] for line in outline(graph)]
    assert ops[2:4] == ops[-2:] == ["_np_copy", "Cast"] and len(ops) == 8
