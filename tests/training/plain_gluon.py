"""Stock Gluon, without mxamp: does a run resumed from FOLDER end as one that it made alone?"""

import sys
import warnings
from typing import NamedTuple

import numpy as np

if __name__ == "__main__":
    sys.modules["mxamp"] = None  # importing it now fails
    np.bool = bool
    warnings.simplefilter("ignore")

import mxnet as mx

SLOPES = [0.5, -0.25, 1.0, 0.125, -0.5]


class Case(NamedTuple):
    optimizer: str
    dtype: str = "float32"
    multi_precision: bool = False
    devices: tuple = (0,)
    on_kvstore: bool = False
    is_cast: bool = False


CASES = [
    *(
        Case(name, *precision)
        for name in ("sgd", "nag", "adam", "adagrad", "lamb", "adamax", "mxamp")
        for precision in (("float32", False), ("float32", True), ("float16", True))
    ),
    *(Case(name, "float16") for name in ("sgd", "adam")),
    *(Case("adam", devices=(1, 2), on_kvstore=flag) for flag in (False, True)),
    Case("adam", "float16", True, (0, 1), True),
    *(Case("adam", multi_precision=flag, is_cast=True) for flag in (False, True)),
]


def network(case):
    net = mx.gluon.nn.Dense(2, in_units=2, use_bias=False, dtype=case.dtype)
    net.initialize(mx.init.One(), [mx.cpu(i) for i in case.devices])
    return net


def trainer_of(net, case, optimizer=None):
    name, settings = case.optimizer, {"momentum": 0.9} if case.optimizer in ("sgd", "nag") else {}
    if name == "mxamp":
        name, settings = "adagrad", {"eps": 0.5}
    optimizer = optimizer or mx.optimizer.create(name, **settings)
    optimizer.multi_precision = case.multi_precision
    optimizer.lr_scheduler = mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.25)
    return mx.gluon.Trainer(net.collect_params(), optimizer, update_on_kvstore=case.on_kvstore)


def trained(net, trainer, slopes):
    for slope in slopes:
        with mx.autograd.record():
            losses = [weight * slope for weight in net.weight.list_data()]
        mx.autograd.backward(losses)
        trainer.step(1)
    return net.weight.list_data()[-1].asnumpy()


if __name__ == "__main__":
    for number, case in enumerate(CASES):
        whole, resumed = network(case), network(case)
        expected = trained(whole, trainer_of(whole, case), SLOPES)
        resumed.load_parameters(
            f"{sys.argv[1]}/{number}.params", resumed.weight.list_ctx(), cast_dtype=True
        )
        trainer = trainer_of(resumed, case)
        trainer.optimizer.wd = 1.0  # the file's optimizer has to replace this one
        trainer.load_states(f"{sys.argv[1]}/{number}.states")
        found = trained(resumed, trainer, SLOPES[3:])
        # Without master weights, stock Adam rounds even its betas to float16.
        tolerance = 2e-6 if case.dtype == "float32" else 1e-3 if case.multi_precision else 1e-2
        is_same = np.allclose(found, expected, 0, tolerance)
        print("same" if is_same else f"{case}: {found} for {expected}")
