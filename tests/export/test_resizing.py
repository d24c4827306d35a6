"""Nearest resizing picks MXNet's pixels at every size, not only at those that export checks."""

from mxamp import export_onnx

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from export.onnx_runs import Wrapped


def differing_shapes(compute, shapes, path):
    def numbered(shape):
        return np.arange(np.prod(shape), dtype="float32").reshape(shape)

    net = Wrapped(lambda F, _, x: compute(F, x), None)
    report = export_onnx(net, path, data=numbered(shapes[0]), dtype="float32")
    assert report["passed"], report["verdict"]
    session = onnxruntime.InferenceSession(str(path))
    return [
        x.shape
        for x in map(numbered, shapes)
        if not np.array_equal(session.run(None, {"data": x})[0], net(mx.nd.array(x)).asnumpy())
    ]


@pytest.mark.parametrize(
    "size", [{"size": (224, 224)}, {"size": (49, 75)}, {"size": 42, "keep_ratio": True}], ids=str
)
def test_a_picture(size, tmp_path):
    shapes = [(2, 448, 300, 1), *((1, n, 520 - n, 1) for n in range(20, 500))]
    resize = lambda F, x: F.image.resize(x, interp=0, **size)  # noqa: E731
    assert not differing_shapes(resize, shapes, tmp_path / "model.onnx")


@pytest.mark.parametrize("scale", [3, 7, 41])
def test_upsampling_of_several_maps(scale, tmp_path):
    def upsample(F, x):
        coarse = F.Pooling(x, kernel=(3, 1), stride=(3, 3))
        return F.UpSampling(x, coarse, scale=scale, sample_type="nearest")

    shapes = [(2, 1, 6, 9), *((1, 1, n, 3) for n in range(3, 200, 3))]
    assert not differing_shapes(upsample, shapes, tmp_path / "model.onnx")
