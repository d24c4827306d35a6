"""A legacy `Module.fit` script. One line turns it into mixed precision."""

import mxamp

import digits
import mxnet as mx
import numpy as np


def accuracy(mixed: bool) -> float:
    images, test_images, labels, test_labels = digits.split()
    net = mx.sym.Convolution(mx.sym.var("data"), num_filter=32, kernel=(3, 3))
    net = mx.sym.Activation(mx.sym.BatchNorm(net), act_type="relu")
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10), name="softmax")

    module = mx.mod.Module(net)
    if mixed:
        mxamp.init_module(module, mxamp.LossScaler(init_scale=2**10))

    mx.random.seed(0)
    np.random.seed(0)
    module.fit(
        mx.io.NDArrayIter(images, labels, 64, shuffle=True),
        optimizer="sgd",
        optimizer_params={"learning_rate": 0.02, "momentum": 0.9},
        initializer=mx.init.Xavier(),
        num_epoch=15,
    )
    return module.score(mx.io.NDArrayIter(test_images, test_labels, 60), "acc")[0][1]


if __name__ == "__main__":
    print(f"float32          {accuracy(mixed=False):.2%}")
    print(f"mixed precision  {accuracy(mixed=True):.2%}")
