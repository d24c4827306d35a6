"""Writes data/mxnet2*. Run it with mxnet==2.0.0b1 and numpy 1.23, in the folder `data`."""

import mxnet as mx
import numpy
from mxnet.gluon import nn


class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body, self.dense = nn.HybridSequential(), nn.Dense(3)
        self.body.add(nn.Conv2D(4, 3), nn.GroupNorm(2), nn.MaxPool2D(), nn.BatchNorm())

    def forward(self, x):
        y = mx.np.pad(self.body(x), ((0, 0), (0, 0), (1, 0), (0, 1)), constant_values=0.5)
        return self.dense(y.transpose(0, 2, 1, 3).sum(axis=1) + y.max(axis=2))


net, x = Net(), mx.np.random.normal(size=(4, 2, 8, 8))
net.initialize()
net(x)
for param in net.collect_params().values():
    param.set_data(mx.np.random.uniform(-1 + 1.5 * param.name.endswith("var"), 1, param.shape))
net.hybridize()
numpy.savez("mxnet2-run.npz", x=x.asnumpy(), y=net(x).asnumpy())
net.export("mxnet2")
