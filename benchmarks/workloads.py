"""The shapes of the tensors that an optimizer step works on."""

import mxamp  # noqa: F401

import mxnet as mx

Shapes = list[tuple[int, ...]]


def resnet50() -> Shapes:
    net = mx.gluon.model_zoo.vision.resnet50_v1()
    net.initialize()
    net.infer_shape(mx.nd.zeros((1, 3, 224, 224)))
    return [p.shape for p in net.collect_params().values() if p.grad_req != "null"]


def bert_base() -> Shapes:
    width, norm = 768, [(768,)] * 2

    def linear(outputs: int, inputs: int) -> Shapes:
        return [(outputs, inputs), (outputs,)]

    layer = 4 * linear(width, width) + linear(3072, width) + linear(width, 3072) + 2 * norm
    return [(30522, width), (512, width), (2, width), *norm, *12 * layer, *linear(width, width)]


def tiny() -> Shapes:
    return [(64,)] * 2000


def embedding() -> Shapes:
    return [(781_250, 128)]
