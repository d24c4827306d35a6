"""The Gluon block that a list of parts describes. Every form of a program runs this one block."""

import itertools
import math
from typing import NamedTuple

import mxnet as mx
import numpy as np
from programs.numpy_operators import numpy_operators
from programs.vocabulary import FEATURES_LAST, STEPS


def _repeated(F, use, x, count):
    for _ in range(count):
        x = x + use(x) / count
    return x


def _branches(F, use, x, count):
    return F.add_n(*(use(x, i) * (1 + i / count) for i in range(count))) / count


def _equal_inputs(F, use, x, count):
    """MXNet merges the equal products, which gives one of them all the users."""
    return F.add_n(*(use(x * 0.75, i) * (1 + i / count) for i in range(count))) / count


def _tied(F, use, x, count):
    return sum((use(x * (1 - i / count / 2)) for i in range(1, count)), use(x)) / count


# How a part uses its step. `use(x, i)` applies the step with its i-th set of weights.
WIRINGS = {
    "once": lambda F, use, x, count: use(x),
    "residual": lambda F, use, x, count: (x + use(x)) * 0.75,
    "repeated": _repeated,
    "branches": _branches,
    "equal_inputs": _equal_inputs,
    "tied": _tied,
}
# Whether a parameter of this name is frozen.
FREEZINGS = {
    "nothing": lambda name: False,
    "weights": lambda name: name.endswith(("weight", "gamma")),
    "biases": lambda name: name.endswith(("bias", "beta")),
    "everything": lambda name: True,
}


class Part(NamedTuple):
    step: str
    wiring: str = "once"
    uses: int = 1
    frozen: str = "nothing"
    is_output: bool = False  # the last part always is


def is_statistic(name):
    return name.endswith(("running_mean", "running_var"))


class Scope:
    """What one use of a step knows. Uses with the same `prefix` share their weights."""

    def __init__(self, model, F, data, params, prefix, use):
        self._model, self._F, self._data, self._params = model, F, data, params
        self._prefix, self._use, self._count = prefix, use, 0
        self.rank = len(model.shape)
        self.axis = self.rank - 1 if model.layout in FEATURES_LAST else 1
        self.width = model.shape[self.axis]
        self.per_feature = [self.width if i == self.axis else 1 for i in range(self.rank)]
        self.groups = next(n for n in range(2, self.width + 1) if self.width % n == 0)

    @property
    def extent(self):
        """The length, or the height and width. A model that reads them cannot take others."""
        self._model.has_fixed_extent = True
        return [n for i, n in enumerate(self._model.shape) if i not in (0, self.axis)]

    # These two come from the data itself, so no rounding can change them.

    @property
    def labels(self):
        # The clip keeps the uses apart: a stock Module fails on 8 lookups of one computed index.
        return self._F.argmax(self._F.clip(self._data, -99, 99 + self._use), axis=self.axis)

    @property
    def signs(self):
        return self._F.sign(self._data)

    def weight(self, *shape):
        return self._parameter("weight", shape)

    def bias(self, *shape):
        return self._parameter("bias", shape)

    def gain(self, *shape):
        return self._parameter("gamma", shape)

    def statistics(self):
        """Each use has its own, since MXNet does not say in which order they are updated."""
        kinds = ("running_mean", "running_var")
        return [self._parameter(f"use{self._use}_{x}", (), differentiable=False) for x in kinds]

    def layer(self, make):
        name = self._next_name("layer")
        if not hasattr(self._model, name):
            with mx.gluon.Block(prefix=f"{name}_").name_scope():
                setattr(self._model, name, make())
        return getattr(self._model, name)

    def _next_name(self, kind):
        self._count += 1
        return f"{self._prefix}_{self._count}_{kind}"

    def _parameter(self, kind, shape, **options):
        name, model = self._next_name(kind), self._model
        if not hasattr(model, name):
            setattr(model, name, model.params.get(name, shape=shape or (self.width,), **options))
        return self._params[name] if self._params else getattr(model, name).var()


class Model(mx.gluon.HybridBlock):
    def __init__(self, layout, shape, parts):
        super().__init__(prefix="")
        self.layout, self.shape, self.parts = layout, shape, parts
        self.has_fixed_extent = False
        # A first trace makes the parameters and layers that the steps ask for.
        data = mx.sym.var("data")
        self.hybrid_forward(mx.sym, data.as_np_ndarray() if mx.npx.is_np_array() else data)

    def hybrid_forward(self, F, data, **params):
        F = numpy_operators(F) if mx.npx.is_np_array() else F
        return self.outputs(F, data, params)

    def outputs(self, F, data, params, in_steps=None):
        """`in_steps` stands in for `F` inside the steps, and also sees their results."""
        x, outputs, uses = data, [], itertools.count()
        for number, part in enumerate(self.parts):

            def use(x, weights=0, number=number, part=part):
                scope = Scope(self, F, data, params, f"part{number}_{weights}", next(uses))
                y = STEPS[part.step](in_steps or F, scope, x)
                return in_steps.identity(y) if in_steps else y

            x = WIRINGS[part.wiring](F, use, x, part.uses)
            outputs += [x] * (part.is_output or number == len(self.parts) - 1)
        return outputs

    def trained_names(self):
        return [
            name
            for name in self.collect_params()
            if not is_statistic(name)
            and not FREEZINGS[self.parts[int(name.split("_")[0][len("part") :])].frozen](name)
        ]

    def first_values(self, random):
        return {name: _drawn(random, name, x.shape) for name, x in self.collect_params().items()}


def _drawn(random, name, shape):
    """Values that keep those of the model near 1."""
    normal = random.standard_normal(shape, np.float32)
    if name.endswith("weight"):
        return normal / math.sqrt(math.prod(shape[1:]))
    return np.exp(normal * 0.2) if name.endswith(("gamma", "running_var")) else normal * 0.3
