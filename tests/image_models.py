"""Small convolutional models, each with something between two convolutions, and their training."""

import mxnet as mx
from model_cases import Function, chain
from mxnet import autograd, nd
from mxnet.gluon import nn
from support import values_of

STATIC = {"static_alloc": True, "static_shape": True}


def convolution(channels=24, **settings):
    return nn.Conv2D(channels, 3, padding=1, **settings)


def between(function, *layers):
    return chain(convolution(), Function(function, *layers), convolution(8))


def residual(F, layers, x):
    return F.relu(layers[3](layers[2](F.relu(layers[1](layers[0](x))))) + x)


def gated(F, layers, x):
    return F.broadcast_mul(x, F.hard_sigmoid(layers[1](layers[0](x)))) * 2 + 1


def joined(F, layers, x):
    return F.concat(layers[2](layers[1](layers[0](x))), x)


def padded(F, _, x):
    x = F.pad(x, "reflect", (0, 0, 0, 0, 2, 1, 0, 3))
    return F.pad(F.UpSampling(x, scale=2, sample_type="nearest"), "edge", (0, 0, 0, 0, 1, 0, 2, 2))


def resized(F, layers, x):
    return F.contrib.BilinearResize2D(layers(x), x, mode="like") + x


def shuffled(F, layers, x):
    return layers(x).reshape((0, -4, 3, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))


def norm(**settings):
    return nn.BatchNorm(momentum=0.7, **settings)


MODELS = {
    "residual": lambda: between(residual, convolution(), norm(), convolution(), norm()),
    "relu6": lambda: between(
        lambda F, layers, x: F.clip(layers(x) * 1, 0, 6), convolution(groups=24, strides=2), norm()
    ),
    "fused-relu6": lambda: between(lambda F, layers, x: F.clip(layers(x), 0, 1), norm()),
    "fixed-gamma": lambda: between(lambda F, layers, x: layers(x), norm(scale=False)),
    "no-beta": lambda: between(lambda F, layers, x: layers(x), norm(center=False)),
    "global-statistics": lambda: between(
        lambda F, layers, x: layers(x), norm(use_global_stats=True)
    ),
    "rectified": lambda: chain(
        convolution(activation="relu"), nn.AvgPool2D(3, 2, 1), convolution(activation="relu")
    ),
    "gated": lambda: between(gated, nn.GlobalAvgPool2D(), nn.Conv2D(24, 1)),
    "u-net": lambda: between(joined, nn.MaxPool2D(), convolution(), nn.Conv2DTranspose(8, 2, 2)),
    "sum-of-three": lambda: between(lambda F, layers, x: layers[0](x) + x + x, convolution()),
    "by-channel": lambda: between(lambda F, layers, x: layers(F.softmax(x, axis=1)), nn.PReLU()),
    "padded": lambda: between(padded),
    "resized": lambda: between(resized, convolution(strides=2)),
    "shuffled": lambda: between(shuffled, convolution(groups=3, dilation=2)),
}


def prepared(name, flags, images=6, dtype="float32", channels=5):
    mx.random.seed(0)
    net, x = MODELS[name](), nd.random.normal(shape=(images, channels, 14, 12))
    net.initialize(mx.init.Xavier(magnitude=6))
    with autograd.train_mode():  # inference would reorder the weights
        net(x)
    for param in net.collect_params(".*bias|.*beta|.*gamma|.*running_mean").values():
        param.set_data(param.data() + nd.random.normal(0, 0.2, param.shape))
    net.cast(dtype)
    net.hybridize(flags is not None, **flags or {})
    return net, x.astype(dtype)


def trained(name, flags, grad_req, **settings):
    """Two passes, and then inference on the statistics that they have left."""
    net, x = prepared(name, flags, **settings)
    params = net.collect_params()
    learnt = [param for param in params.values() if param.grad_req != "null"]
    for param in learnt:
        param.grad_req = grad_req
    x.attach_grad(grad_req)
    for _ in range(2):
        with autograd.record():
            y = net(x)
            loss = y.square()
        loss.backward()
    nd.waitall()
    state = [param.data() for param in params.values() if param.grad_req == "null"]
    results = [y, net(x), *state], [x.grad, *(param.grad() for param in learnt)]
    return [list(map(values_of, each)) for each in results]
