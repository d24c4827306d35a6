"""Convolutional models under "fastest" on a CPU without bfloat16, against stock MXNet.

The reference is float64, in which MXNet has neither oneDNN's kernels nor their faults.
"""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from image_models import MODELS, STATIC, convolution, norm, prepared, trained
from model_cases import Function, chain
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, relative_error, slow_unless, values_of

pytestmark = needs_operators
IMAGES = 12  # with so many, the first convolution is large enough to gain


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")


def assert_close(found, expected, tolerance=2e-5):
    """A gradient that cancels, as a bias's does before BatchNorm, is judged beside the others."""
    largest = max(map(np.linalg.norm, expected))
    assert len(found) == len(expected)
    for got, want in zip(found, expected):
        assert np.linalg.norm(got - want) < tolerance * (np.linalg.norm(want) + 0.02 * largest)


@pytest.mark.parametrize(
    ("flags", "grad_req"),
    [({}, "write"), slow_unless(False, STATIC, "add"), slow_unless(False, None, "add")],
    ids=str,
)
@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_agree(name, flags, grad_req):
    expected = trained(name, None, grad_req, images=IMAGES, dtype="float64")
    mxamp.init("fastest")
    with operators_run() as ran:
        found = trained(name, flags, grad_req, images=IMAGES)
    # Outside a graph, a layer whose channels suit MXNet's kernel stays on it.
    assert ran["_mxamp_convolution"] and (flags is None or not ran["_backward_Convolution"])
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], 1e-4)


@pytest.mark.parametrize("name", ["residual", "relu6", "u-net", "padded", "resized", "shuffled"])
def test_the_channels_are_never_moved_between_layers(name):
    net, x = prepared(name, {}, IMAGES)
    with mxamp.autocast("fastest"), operators_run() as ran, autograd.record():
        net(x).wait_to_read()
    assert ran["_mxamp_convolution"] >= 2 and not ran["_mxamp_transpose"] + ran["Convolution"]


def passes(net, x, dtype="float32"):
    net.cast(dtype)
    x = x.astype(dtype)
    x.attach_grad()
    with autograd.record():
        y = net(x)
        loss = y.sin()
    loss.backward()
    learnt = [param for param in net.collect_params().values() if param.grad_req != "null"]
    return [values_of(each) for each in (y, x.grad, *(param.grad() for param in learnt))]


def assert_as_stock(net, shape, hybrid, operator, dtype="float64"):
    x = nd.random.normal(shape=shape)
    net.initialize(mx.init.Xavier())
    expected = passes(net, x, dtype)
    net.hybridize(hybrid)
    mxamp.init("fastest")
    with operators_run() as ran:
        found = passes(net, x)
    assert ran[operator]
    assert_close(found, expected)


LAYERS = {
    "1-D": (lambda: chain(nn.Conv1D(70, 3, dilation=2), norm(), nn.Conv1D(9, 4, 3)), (4, 60, 90)),
    "3-D": (
        lambda: chain(nn.Conv3D(21, 3, 2, 1), norm(), nn.AvgPool3D(), nn.Conv3D(4, 1)),
        (2, 11, 9, 15, 16),
    ),
    "odd": (lambda: nn.Conv2D(21, (5, 2), (1, 2), 2), (3, 19, 21, 22)),
    "text": (lambda: nn.Conv2D(21, (3, 50)), (20, 1, 40, 50)),
    "wide-transposed": (lambda: nn.Conv2DTranspose(5, 32, 16, 8), (2, 6, 7, 8)),
    "from-a-point": (lambda: nn.Conv2DTranspose(70, 4), (20, 100, 1, 1)),
}


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_other_ranks_and_windows(name, hybrid):
    make, shape = LAYERS[name]
    net = make()
    is_transposed = isinstance(net, nn.Conv2DTranspose)
    assert_as_stock(
        net, shape, hybrid, "_mxamp_deconvolution" if is_transposed else "_mxamp_convolution"
    )


def resize(**settings):
    return lambda F, _, x: F.contrib.BilinearResize2D(x, **settings)


def pad(mode, *widths, **settings):
    return lambda F, _, x: F.pad(x, mode, (0, 0, 0, 0, *widths), **settings)


RESAMPLINGS = {
    "constant": pad("constant", 1, 2, 3, 0, constant_value=-1.5),
    "edge": pad("edge", 40, 0, 1, 2),
    "reflect": pad("reflect", 30, 1, 0, 36),
    "reflect-3-D": lambda F, _, x: pad("reflect", 1, 2, 3, 0, 2, 2)(
        F, _, x.reshape((0, 2, 5, 31, 37))
    ),
    "nearest": lambda F, _, x: F.UpSampling(x, scale=3, sample_type="nearest"),
    "size": resize(height=50, width=9),
    "one-row": resize(width=37, align_corners=False),
    "scales": resize(scale_height=2.3, scale_width=0.7, align_corners=False),
}


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("name", RESAMPLINGS)
def test_padding_and_resizing_agree_with_mxnets(name, hybrid):
    assert_as_stock(Function(RESAMPLINGS[name]), (3, 10, 31, 37), hybrid, "_mxamp_resample")


@pytest.mark.parametrize("scale", [2, 3])
def test_bilinear_upsampling_learns_its_weight_as_in_mxnet(scale):
    class Upsampling(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", shape=(5, 1, *[2 * scale - scale % 2] * 2))

        def hybrid_forward(self, F, x, weight):
            settings = {"num_filter": 5, "sample_type": "bilinear", "num_args": 2}
            return F.UpSampling(x, weight, scale=scale, **settings)

    assert_as_stock(Upsampling(), (2, 5, 7, 9), True, "_mxamp_deconvolution")


@pytest.mark.parametrize(
    "function",
    [
        lambda F, _, x: x.reshape((0, -4, 3, -1, -2)).swapaxes(1, 2).reshape((0, 12, 28, -1)),
        lambda F, _, x: x.reshape((0, 0, 7, -1)).swapaxes(1, 2).reshape((0, 24, 14, 12)),
        lambda F, _, x: x.reshape((0, 3, 8, 14, 12)).swapaxes(2, 3).reshape((0, 24, 14, 12)),
    ],
)
def test_what_only_resembles_a_shuffle_keeps_its_meaning(function):
    net = chain(convolution(), norm(), Function(function))
    assert_as_stock(net, (IMAGES, 5, 14, 12), True, "_mxamp_batch_norm")


def test_small_layers_and_lone_ones_that_suit_mxnet_stay_its_own():
    assert_as_stock(chain(nn.Conv2D(7, 3), norm()), (2, 5, 9, 9), True, "Convolution")
    mxamp.deinit()
    assert_as_stock(nn.Conv2D(64, 1), (4, 64, 16, 16), False, "Convolution")


@pytest.mark.parametrize("frozen", [".*weight", ".*bias", ".*gamma|.*beta", "conv.*"])
def test_frozen_parts(frozen):
    net = chain(convolution(), norm(), convolution(), norm(), nn.Conv2DTranspose(5, 4, 2))
    net.collect_params(frozen).setattr("grad_req", "null")
    assert_as_stock(net, (IMAGES, 5, 14, 12), True, "_mxamp_deconvolution")


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_module_keeps_its_statistics_and_follows_its_mode(grad_req):
    net, x = prepared("residual", None, IMAGES)
    symbol = mx.sym.MakeLoss(mx.sym.square(net(mx.sym.var("data"))))
    values = {name: param.data() for name, param in net.collect_params().items()}
    names = symbol.list_arguments()[1:], symbol.list_auxiliary_states()

    def results():
        module = mx.mod.Module(symbol, label_names=None)
        module.bind([("data", x.shape)], grad_req=grad_req)
        module.set_params(*({name: values[name].copy() for name in each} for each in names))
        outputs = []
        for is_train, images in ((False, IMAGES), (True, IMAGES), (True, IMAGES), (False, 1)):
            module.forward(mx.io.DataBatch([x[:images]]), is_train)
            outputs.append(values_of(module.get_outputs()[0]))
            if is_train:
                module.backward()
                gradients = [values_of(each[0]) for each in module._exec_group.grad_arrays]
                nd.waitall()
        return outputs, gradients

    expected = results()
    mxamp.init("fastest")
    with operators_run() as ran:
        found = results()
    assert ran["_mxamp_batch_norm"] == 6
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], 1e-4)


def test_dropout_after_a_convolution_passes_the_gradient_where_it_keeps_the_value():
    net = chain(convolution(), nn.Dropout(0.25))
    net.initialize()
    net.hybridize()
    x = nd.random.normal(shape=(IMAGES, 5, 14, 12))
    with mxamp.autocast("fastest"), operators_run() as ran, autograd.record():
        y = net(x)
    y.backward()
    found, kept = values_of(net[0].weight.grad()), y != 0
    with autograd.record():
        expected = net[0](x) * kept / 0.75
    expected.backward()
    assert ran["_mxamp_convolution"] and abs(kept.mean().asscalar() - 0.75) < 0.01
    assert_close([values_of(y), found], [values_of(expected), values_of(net[0].weight.grad())])


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_gradient_penalty_on_the_features_works_as_in_stock(hybrid):
    body, head = chain(convolution(), nn.AvgPool2D(4), nn.Flatten()), nn.Dense(1, "sigmoid")
    chain(body, head).initialize(mx.init.Xavier())
    body.hybridize(hybrid)
    x = nd.random.normal(shape=(IMAGES, 5, 14, 12))

    def gradient(enabled):
        with mxamp.autocast("fastest", enabled), autograd.record():
            features = body(x)
            leaf = features.detach()
            leaf.attach_grad()
            (slope,) = autograd.grad(nd.sin(leaf), [leaf], create_graph=True)
            loss = (slope * slope * features).sum() + head(features).sum()
        loss.backward()
        return values_of(body[0].weight.grad())

    assert relative_error([gradient(True)], [gradient(False)]) < 1e-5


@pytest.mark.parametrize("enabled", [False, True])
def test_a_second_derivative_through_a_convolution_is_refused_as_in_stock(enabled):
    net, x = nn.Conv2D(21, 3), nd.random.normal(shape=(4, 19, 20, 20))
    net.initialize()
    x.attach_grad()
    with mxamp.autocast("fastest", enabled), autograd.record():
        (slope,) = autograd.grad(nd.sin(net(x)), [x], create_graph=True)
        penalty = slope * slope
    with pytest.raises((mx.MXNetError, mxamp.AmpError), match=r"differentiable|derivative"):
        penalty.backward()


def test_an_input_whose_gradient_is_blocked_gets_zeros():
    x = nd.ones((8, 19, 20, 20))
    x.attach_grad("add")
    with mxamp.autocast("fastest"), operators_run() as ran, autograd.record():
        y = nd.BlockGrad(nd.UpSampling(x, scale=2, sample_type="nearest"))
    y.backward()
    assert ran["_mxamp_resample"] and not values_of(x.grad).any()


def test_a_backward_pass_in_predict_mode_follows_a_forward_pass_in_it():
    def gradient(dtype):
        net, x = prepared("residual", None if dtype == "float64" else {}, IMAGES, dtype)
        x.attach_grad()
        with autograd.record(train_mode=False):
            y = net(x)
        y.backward(y.detach(), train_mode=False)
        return [values_of(x.grad)]

    expected = gradient("float64")
    mxamp.init("fastest")
    assert_close(gradient("float32"), expected)


def _enlarged(image):
    with mxamp.autocast("fastest"):
        return nd.contrib.BilinearResize2D(image, height=90, width=70)


@pytest.mark.slow
def test_the_workers_of_a_data_loader_can_resize():
    images = nd.random.normal(shape=(4, 1, 3, 120, 130))
    expected = [values_of(nd.contrib.BilinearResize2D(x, height=90, width=70)) for x in images]
    mxamp.init("fastest")
    _enlarged(images[0]).wait_to_read()  # the parent has a team of threads before it forks
    dataset = gluon.data.SimpleDataset(list(images)).transform(_enlarged)
    loader = gluon.data.DataLoader(dataset, 1, num_workers=2, timeout=30)
    assert_close([values_of(batch)[0] for batch in loader], expected)
