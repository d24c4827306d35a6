"""Seeded random networks, whose channel counts fall on both sides of oneDNN's blocks."""

import random

import mxamp  # noqa: F401

import mxnet as mx
from mxnet import gluon, nd
from mxnet.gluon import nn

CHANNELS = [16, 16, 16, 32, 32, 48, 8, 24, 5]


class RandomNetwork(gluon.HybridBlock):
    """A chain of random steps, some of which also take an earlier value. `x` is a fitting batch."""

    def __init__(self, seed):
        super().__init__()
        dice = self._dice = random.Random(seed)
        mx.random.seed(seed)
        self._dims = dice.choice([2, 2, 2, 2, 1, 3])
        size = dice.choice([5, 8, 9]) if self._dims < 3 else 4
        shape = (dice.choice([2, 4, 16]), dice.choice([1, 2, 3, 4, 16]), *[size] * self._dims)
        self.x, self.steps = nd.random.normal(shape=shape), []
        values = [self.x]
        makers = [self._convolution] * 3 + [self._norm, self._activation, self._join] * 2
        makers += [self._pooling, self._other] + [self._reshaped] * 2 * (seed % 2)
        chosen = [self._convolution, *dice.choices(makers, k=dice.randint(2, 8))]
        for make in chosen + dice.choice([[], [self._dense], [self._dense, self._activation]]):
            step, sources = make([value.shape for value in values])
            if isinstance(step, gluon.Block):
                self.register_child(step)
                step.initialize(mx.init.Xavier(factor_type="in", magnitude=4))
            self.steps.append((step, sources))
            values.append(_apply(nd, step, [values[i] for i in sources]))

    def hybrid_forward(self, F, x):
        values = [x]
        for step, sources in self.steps:
            values.append(_apply(F, step, [values[i] for i in sources]))
        return values[-1]

    def _convolution(self, shapes):
        dice, channels = self._dice, shapes[-1][1]
        filters, kernel, dilation = (
            dice.choice(CHANNELS),
            dice.choice([1, 3]),
            dice.choice([1, 1, 2]),
        )
        groups = dice.choice([1, 1, 1, 2, channels])
        filters = channels if groups == channels > 2 else filters
        groups = 1 if channels % groups or filters % groups else groups
        is_transposed = dice.random() < 0.1 and groups == dilation == 1
        name = f"Conv{self._dims}D" + ("Transpose" if is_transposed else "")
        options = {"dilation": dilation, "groups": groups, "use_bias": dice.random() < 0.5}
        stride, padding = dice.choice([1, 1, 1, 2]), kernel // 2 * dilation
        return getattr(nn, name)(filters, kernel, stride, padding, **options), [-1]

    def _norm(self, shapes):
        frozen = self._dice.random() < 0.3 or min(shapes[-1][2:]) < 3
        # MXNet cannot reshape a blocked layout for BatchNorm, in float32 either.
        return (nn.BatchNorm(use_global_stats=frozen) if self._dims == 2 else nn.ELU()), [-1]

    def _activation(self, shapes):
        layers = [nn.Activation("relu"), nn.Activation("tanh"), nn.LeakyReLU(0.25), nn.GELU()]
        return self._dice.choice([*layers, lambda F, x: F.relu(x), lambda F, x: x.clip(0, 6)]), [-1]

    def _pooling(self, shapes):
        dice, kind = self._dice, self._dice.choice(["Max", "Avg"])
        if dice.random() < 0.3 or min(shapes[-1][2:]) < 3:
            return getattr(nn, f"Global{kind}Pool{self._dims}D")(), [-1]
        layer = getattr(nn, f"{kind}Pool{self._dims}D")
        return layer(3, dice.choice([1, 2]), dice.choice([0, 1]), ceil_mode=dice.random() < 0.5), [
            -1
        ]

    def _join(self, shapes):
        last = shapes[-1]
        # MXNet cannot split a blocked gradient inside a block, in float32 either.
        if self._dice.random() < 0.5 or last[1] % 16:
            other = self._dice.choice([i for i, shape in enumerate(shapes) if shape == last])
            return (lambda F, a, b: a + b), [-1, other]
        other = self._dice.choice([i for i, shape in enumerate(shapes) if shape[2:] == last[2:]])
        return (lambda F, a, b: F.concat(a, b, dim=1)), [-1, other]

    def _other(self, shapes):
        functions = [
            lambda F, x: F.swapaxes(x, 2, self._dims + 1) * 2,
            lambda F, x: F.softmax(x, axis=1),
            lambda F, x: F.add_n(*(F.LeakyReLU(x, slope=2.0**-n) for n in range(9))) / 9,
            lambda F, x: x + F.BlockGrad(x),
            lambda F, x: F.reshape_like(F.flatten(x), x),
        ]
        return self._dice.choice(functions), [-1]

    def _reshaped(self, shapes):
        """Through a view with other axes than the array behind it, and back."""
        pool = {"pool_type": self._dice.choice(["max", "avg"])}
        channels, rest = shapes[-1][1], (0,) * self._dims
        functions = [lambda F, x: F.reshape_like(F.tanh(F.reshape(x, (0, 0, -1))), x)]
        if self._dims < 3:
            ones = (1,) * (self._dims + 1)
            functions += [
                lambda F, x: F.Pooling(F.expand_dims(x, 2), ones, global_pool=True, **pool).reshape(
                    (0, -3, *rest)
                ),
                lambda F, x: F.Pooling(F.expand_dims(x, 2), ones, **pool).reshape((0, -3, *rest)),
            ]
        if channels % 2 == 0:  # ShuffleNet's
            functions.append(
                lambda F, x: F.swapaxes(x.reshape((0, -4, 2, -1, -2)), 1, 2).reshape((0, -3, -2))
            )
        return self._dice.choice(functions), [-1]

    def _dense(self, shapes):
        return nn.Dense(self._dice.choice([7, 16]), flatten=self._dice.random() < 0.7), [-1]


def _apply(F, step, inputs):
    return step(*inputs) if isinstance(step, gluon.Block) else step(F, *inputs)
