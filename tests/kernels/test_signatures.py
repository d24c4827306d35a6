"""A single call's plan is looked up by a signature, which must tell all that the plan reads."""

from itertools import combinations, product

import mxamp
from mxamp._mxnet.descriptions import circumstances
from mxamp.kernels import cpu_choice

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from support import needs_operators, operators_run


def with_gradient(stype="default"):
    array = nd.ones((2, 3))
    array.attach_grad(stype=stype)
    return array


def arrays():
    shapes = [(2, 3), (3, 2), (6,), (2, 3, 1), (33,), (1, 1), (1,) * 6]
    found = [nd.ones(shape) for shape in shapes]
    found += [nd.ones((2, 3), dtype=dtype) for dtype in ("float16", "float64", "int32")]
    found += [found[0].tostype("csr"), found[0].copyto(mx.Context("cpu_shared"))]
    leaf, constant = with_gradient(), nd.ones((2, 3))
    with autograd.record():
        results = [leaf * constant, nd.tanh(leaf), nd.tanh(leaf), nd.elemwise_add(leaf, leaf)]
    return [*found, nd.ones((2, 3)), leaf, with_gradient("row_sparse"), constant, *results]


def test_equal_signatures_mean_equal_circumstances(kernel_set):
    signature, pool, seen = cpu_choice()[0].signature, arrays(), {}
    for mode, train_mode in product([autograd.record, autograd.pause], [False, True]):
        with mode(train_mode):
            for inputs in [*zip(pool), *combinations(pool, 2)]:
                found = circumstances(inputs)
                assert seen.setdefault(signature(inputs), found) == found
    with autograd.record():
        assert signature(pool[-3:-2]) == signature(pool[-2:-1]) != signature(pool[-1:])


def test_a_plan_for_a_learnt_weight_does_not_serve_a_frozen_one():
    """MXNet leaves out the gradient of a frozen weight's bias."""
    mxamp.init("fastest")
    weight, bias = with_gradient(), nd.zeros(2)
    for given in (weight, weight.detach()):
        bias.attach_grad()
        with autograd.record():
            y = nd.FullyConnected(nd.ones((4, 3)), given, bias, num_hidden=2)
        y.backward()
        assert bias.grad.asnumpy().tolist() == [4, 4]


@pytest.mark.parametrize("op", [nd.mean, nd.norm])
def test_a_plan_for_float32_does_not_serve_float16(op):
    with mxamp.autocast("fastest"):
        wide, low = (op(nd.full((8192,), 10, dtype=x)).asscalar() for x in ("float32", "float16"))
    assert np.isfinite(low) and low == wide


@needs_operators
def test_each_scope_reads_the_settings_anew(monkeypatch):
    x = nd.ones((512, 512))
    for passes_off, expected in (("", 1), ("programs", 0), ("", 1)):
        monkeypatch.setenv("MXAMP_PASSES_OFF", passes_off)
        with mxamp.autocast("fastest"), operators_run() as ran:
            nd.tanh(x)
        assert ran["_mxamp_fused"] == expected
