"""`convert_symbol`, `convert_model` and `convert_bucketing_module`."""

import mxamp
from mxamp import convert_bucketing_module, convert_model, convert_symbol, load_model

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import forward, mlp, normal, split_params, written
from support import relative_error


def output_dtypes(symbol):
    internals = symbol.get_internals()
    return dict(zip(internals.list_outputs(), internals.infer_type()[1]))


def small_cnn():
    net = mx.sym.Cast(mx.sym.var("data"), dtype="float32", name="widen")
    net = mx.sym.Convolution(net, kernel=(3, 3), num_filter=8, name="conv")
    net = mx.sym.Dropout(mx.sym.relu(mx.sym.BatchNorm(net, name="bn")))
    scores = mx.sym.FullyConnected(net, num_hidden=4, name="fc")
    halves = mx.sym.split(scores, num_outputs=2, name="halves")
    net = mx.sym.Group([mx.sym.SoftmaxOutput(scores, name="softmax"), scores, halves])
    return net, cases.random_weights(net, data=(2, 3, 8, 8))


@pytest.mark.parametrize("narrow", [False, True])
def test_convert_model_is_idempotent_and_leaves_its_arguments(narrow):
    symbol, weights = small_cnn()
    args, aux = split_params(symbol, weights)
    text, options = (
        symbol.tojson(),
        {"cast_optional_params": narrow, "excluded_sym_names": ["conv"]},
    )
    once = convert_model(symbol, args, aux, **options)
    twice = convert_model(*once, **options)
    assert once[0].tojson() == twice[0].tojson()
    assert (once[0].list_outputs(), once[0].list_inputs()) == (
        symbol.list_outputs(),
        symbol.list_inputs(),
    )
    assert once[0].list_auxiliary_states() == list(aux) == list(once[2])
    assert set(once[0].infer_type()[1]) == {np.float32}
    types = output_dtypes(once[0])
    assert (types["conv_output"], types["fc_low_output"]) == (np.float32, np.float16)
    assert once[1]["fc_weight"].dtype == (np.float16 if narrow else np.float32)
    assert once[1]["conv_weight"].dtype == once[1]["bn_gamma"].dtype == np.float32
    for name, array in {**once[1], **once[2]}.items():
        assert np.array_equal(array.asnumpy(), {**twice[1], **twice[2]}[name].asnumpy())
        array[:] = 0
    assert symbol.tojson() == text
    assert all(np.array_equal(v.asnumpy(), weights[k]) for k, v in {**args, **aux}.items())


@pytest.mark.parametrize("narrow", [False, True])
def test_convert_symbol(narrow):
    symbol, _ = small_cnn()
    once = convert_symbol(symbol, cast_optional_params=narrow)
    assert convert_symbol(once, cast_optional_params=narrow).tojson() == once.tojson()
    types = output_dtypes(once)
    assert (types["data"], types["conv_output"], types["bn_output"]) == (
        np.float32,
        np.float16,
        np.float16,
    )
    assert types["bn_gamma"] == np.float32
    assert types["conv_weight"] == (np.float16 if narrow else np.float32)
    assert (
        output_dtypes(convert_symbol(symbol, fp32_ops=["Convolution"]))["conv_output"] == np.float32
    )


@pytest.mark.parametrize("narrow", [False, True])
def test_a_finite_weight_never_becomes_inf(narrow, tmp_path):
    weight = mx.sym.transpose(mx.sym.var("w"))
    symbol = mx.sym.FullyConnected(
        mx.sym.dot(mx.sym.var("data"), weight, name="big"), num_hidden=2, name="fc"
    )
    weights = {"w": np.full((3, 3), 1e5, "f"), "fc_weight": normal(2, 3), "fc_bias": normal(2)}
    with pytest.warns(UserWarning, match="'big' in float32"):
        converted = convert_model(
            symbol, *split_params(symbol, weights), cast_optional_params=narrow
        )
    mx.model.save_checkpoint(str(tmp_path / "m"), 0, *converted)
    data = normal(2, 3) / 1e4
    output = load_model(*written(tmp_path / "m"))(mx.nd.array(data)).asnumpy()
    assert (
        0
        < relative_error(
            [output], [data @ weights["w"] @ weights["fc_weight"].T + weights["fc_bias"]]
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"excluded_sym_names": ["fc11"]}, ValueError, "the nearest are 'fc1'"),
        ({"excluded_sym_names": [3]}, TypeError, "Blocks and layer names"),
        ({"target_dtype": "int8"}, ValueError, "float16"),
        ({"fp32_ops": ["Convolutoin"]}, ValueError, "Convolution"),
        ({"data_names": ["dta"]}, ValueError, "did you mean 'data'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        convert_symbol(mlp()[0], **options)


@pytest.mark.parametrize("narrow", [False, True])
def test_a_converted_symbol_runs_on_a_cpu_under_init(narrow):
    symbol, weights = small_cnn()
    new, args, aux = convert_model(
        symbol, *split_params(symbol, weights), cast_optional_params=narrow
    )
    data = normal(2, 3, 8, 8)
    expected = forward(symbol, weights, data=data)
    mxamp.init()
    module = mx.mod.Module(new)
    module.bind([("data", data.shape)], for_training=False)
    module.set_params(args, aux)
    module.forward(mx.io.DataBatch([mx.nd.array(data)]))
    assert 0 < relative_error([each.asnumpy() for each in module.get_outputs()], expected) < 0.003


def test_a_graph_with_accented_names_can_be_cast():
    symbol = mx.sym.FullyConnected(mx.sym.var("entrée"), num_hidden=2, name="卷积")
    assert convert_symbol(symbol).list_inputs() == ["entrée", "卷积_weight", "卷积_bias"]


@pytest.mark.parametrize("narrow", [False, True])
def test_bucketing_module_converts_buckets_that_come_later(narrow):
    def generate(length):
        net = mx.sym.Embedding(mx.sym.var("data"), input_dim=50, output_dim=8, name="embed")
        net = mx.sym.FullyConnected(
            mx.sym.reshape(net, (-1, length, 8)), num_hidden=5, flatten=False, name="fc"
        )
        return net, ["data"], []

    def run(module, length):
        data = mx.nd.arange(2 * length).reshape(2, length)
        batch = mx.io.DataBatch([data], bucket_key=length, provide_data=[("data", data.shape)])
        module.forward(batch, is_train=False)
        return module.get_outputs()[0].asnumpy()

    old = mx.mod.BucketingModule(generate, default_bucket_key=6)
    old.bind([("data", (2, 6))], for_training=False)
    old.init_params(mx.init.Normal(1))
    before = run(old, 4)
    once = convert_bucketing_module(old, cast_optional_params=narrow)
    twice = convert_bucketing_module(once, cast_optional_params=narrow)
    for module in (once, twice):
        module.bind([("data", (2, 6))], for_training=False)
    for length in (4, 6, 3):
        assert 0 < relative_error([run(once, length)], [run(old, length)]) < 0.003
        assert once.symbol.list_outputs() == ["fc_output"]
        assert np.array_equal(run(twice, length), run(once, length))
        assert len(twice.symbol.get_internals()) == len(once.symbol.get_internals())
    assert once.get_params()[0]["fc_weight"].dtype == (np.float16 if narrow else np.float32)
    assert np.array_equal(run(old, 4), before)
    with pytest.raises(ValueError, match="no layer matches"):
        convert_bucketing_module(old, excluded_sym_names=["fcc"])


def test_float16_reaches_through_pooling_and_clip_but_not_into_batch_dot():
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=2)
    net = mx.sym.Pooling(net, kernel=(2, 2), pool_type="avg", name="pool")
    net = mx.sym.clip(net, 0, 6, name="clip")
    types = output_dtypes(convert_symbol(mx.sym.exp(mx.sym.batch_dot(net, net, name="product"))))
    assert types["pool_output"] == types["clip_output"] == np.float16
    assert types["product_output"] == np.float32


def test_a_sparse_weight_stays_sparse():
    symbol = mx.sym.dot(mx.sym.var("data"), mx.sym.var("rows", stype="row_sparse"))
    rows = mx.nd.array([[0, 0], [1.5, 2]]).tostype("row_sparse")
    found = convert_model(symbol, {"rows": rows}, {})[1]["rows"]
    assert found is not rows and found.stype == "row_sparse"
    assert found.asnumpy().tolist() == [[0, 0], [1.5, 2]]
