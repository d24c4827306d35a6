"""An exported file in onnxruntime, as its user would run it."""

import mxnet as mx
import numpy as np
import onnxruntime
from support import relative_error


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    assert len(names) == len(inputs)
    return session.run(None, dict(zip(names, map(np.ascontiguousarray, inputs))))


def worst_error(found, expected):
    assert [each.shape for each in found] == [each.shape for each in expected]
    return max(relative_error([a], [b]) for a, b in zip(found, expected))


class Wrapped(mx.gluon.HybridBlock):
    def __init__(self, compute, layer):
        super().__init__()
        self.compute, self.layer = compute, layer
        self.initialize(mx.init.Xavier())

    def hybrid_forward(self, F, *inputs):
        return self.compute(F, self.layer, *inputs)
