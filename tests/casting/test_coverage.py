"""Every case of the table, in every mode, against the same model in float32."""

import functools
import warnings

import mxamp

import mxnet as mx
import numpy as np
import pytest
from model_cases import CASES, prepared
from mxnet import autograd, gluon
from support import relative_error, slow_unless, values_of

# Relative L2 error of (outputs, gradients). A unit of rounding is 2^-11 and 2^-8. Gradients get
# more room: a rounded value can change sides of a ReLU or win another pooling window.
BOUNDS = {"float16": (3e-3, 3e-2), "bfloat16": (2e-2, 1.2e-1)}
DEEP_BOUNDS = {"float16": (1e-2, 1e-1), "bfloat16": (8e-2, 3e-1)}
DEEP = [name for name, case in CASES.items() if case.deep]
SHALLOW = [name for name in CASES if name not in DEEP]


def hybridize(net):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net.hybridize()


def outputs_and_gradients(name, net, inputs):
    mx.random.seed(2)
    with autograd.record():
        outputs = net(*inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    random, front = np.random.RandomState(3), mx.np if CASES[name].numpy_mode else mx.nd
    heads = [front.array(np.asarray(random.randn(*y.shape), "float32")) for y in outputs]
    autograd.backward(outputs, heads)
    assert all(y.dtype == np.float32 for y in outputs)
    params = [p for p in net.collect_params().values() if p.grad_req != "null"]
    assert all(p.grad().stype == p._grad_stype for p in params)
    return [values_of(y) for y in outputs], [values_of(p.grad()) for p in params]


@functools.lru_cache(maxsize=2)
def reference(name, hybrid):
    net, inputs = prepared(name)
    if hybrid:
        hybridize(net)
    if name != "SELU":
        return outputs_and_gradients(name, net, inputs)
    with mxamp.autocast("float16", exclude="*"):  # in float32, with its slope repaired
        return outputs_and_gradients(name, net, inputs)


def check(name, hybrid, level, dtype):
    expected_outputs, expected_gradients = reference(name, hybrid)
    net, inputs = prepared(name)
    if hybrid:
        hybridize(net)
    if level == "init":
        mxamp.init(dtype)
    else:
        mxamp.cast_model(net, dtype)
    outputs, gradients = outputs_and_gradients(name, net, inputs)
    output_bound, gradient_bound = (DEEP_BOUNDS if CASES[name].deep else BOUNDS)[dtype]
    assert relative_error(outputs, expected_outputs) < output_bound
    # Float32 rounding alone stays far below the lower limit: low precision was really used.
    assert 1e-5 < relative_error(gradients, expected_gradients) < gradient_bound


USES = [(False, "init"), (True, "cast_model"), (True, "init"), (False, "cast_model")]


@pytest.mark.parametrize(
    ("hybrid", "level", "dtype", "kernel_set", "bfloat16_mode"),
    [
        *((*use, "float16", "native", "emulated") for use in USES),
        *((*use, "bfloat16", "native", "real") for use in USES),
        *(slow_unless(use == USES[2], *use, "bfloat16", "native", "amx") for use in USES),
        *(slow_unless(False, *use, "bfloat16", "native", "emulated") for use in USES),
        *(slow_unless(False, *use, "float16", "portable", "emulated") for use in USES[:2]),
        *(slow_unless(False, *use, "bfloat16", "portable", "emulated") for use in USES[2:]),
        *(slow_unless(False, *use, "bfloat16", "portable", "real") for use in USES[:2]),
    ],
    indirect=["kernel_set", "bfloat16_mode"],
)
@pytest.mark.parametrize("name", SHALLOW)
def test_layer_agrees_with_float32(name, hybrid, level, dtype, kernel_set, bfloat16_mode):
    check(name, hybrid, level, dtype)


MODES = [
    (False, "init", "float16", "native", "emulated"),
    (True, "init", "bfloat16", "native", "real"),
    (True, "init", "bfloat16", "native", "amx"),
    (False, "cast_model", "bfloat16", "native", "amx"),
    (True, "cast_model", "float16", "native", "emulated"),
    (False, "cast_model", "bfloat16", "native", "real"),
    (True, "init", "float16", "portable", "emulated"),
    (True, "cast_model", "bfloat16", "native", "emulated"),
]
LARGEST = ("zoo-densenet121", "zoo-inceptionv3", "zoo-vgg11")  # seconds for each mode


@pytest.mark.parametrize(
    ("name", "hybrid", "level", "dtype", "kernel_set", "bfloat16_mode"),
    [
        slow_unless(name == "zoo-mobilenetv2_0.25", name, *mode)
        for name in DEEP
        for mode in MODES[: 3 if name in LARGEST else None]
    ],
    indirect=["kernel_set", "bfloat16_mode"],
)
def test_network_agrees_with_float32(name, hybrid, level, dtype, kernel_set, bfloat16_mode):
    check(name, hybrid, level, dtype)


def test_the_table_has_every_layer_and_loss():
    abstract = {"Block", "HybridBlock", "Loss", "RecurrentCell", "HybridRecurrentCell"}
    abstract.add("ModifierCell")
    covered = {part for name in CASES for part in name.split("-")}
    for module in (gluon.nn, gluon.rnn, gluon.loss):
        classes = [item for item in vars(module).values() if isinstance(item, type)]
        blocks = {cls.__name__ for cls in classes if issubclass(cls, gluon.Block)}
        assert blocks - abstract - covered == set()
