"""Each optional pass does its part, and the results do not depend on it."""

import mxamp
from mxamp.compiler.switches import OPTIONAL_PASSES

import mxnet as mx
import pytest
from compiler.compiling import Formula, assert_close, normal, results
from mxnet.gluon import nn, rnn
from support import needs_operators, operators_run

pytestmark = needs_operators
# What runs only while the pass is on, and how often.
WORK = {
    "cells": ("_mxamp_rnn", 1),
    "patterns": ("_mxamp_attention", 1),
    "channels-last": ("_mxamp_convolution", 1),
    "programs": ("_mxamp_fused", 2),
    "fusion": ("_mxamp_fused", 2),
    "attention": ("_mxamp_attention", 1),
    "regions": ("_mxamp_region", 2),
}


def model():
    convolution, cell = nn.Conv1D(36, 3, padding=1), rnn.GRUCell(16)

    def function(F, x):
        x = convolution(x)
        x = F.transpose(F.tanh(x) * F.sigmoid(x), (0, 2, 1))
        x = F.batch_dot(F.softmax(F.batch_dot(x, x, transpose_b=True) / 6), x)
        return cell.unroll(
            4, F.slice_axis(x, 1, 0, 4), merge_outputs=True, begin_state=[F.zeros((4, 16))]
        )[0]

    block = Formula(function)
    for layer in (convolution, cell):
        block.register_child(layer)
    block.initialize(mx.init.Xavier())
    return block


@pytest.mark.parametrize("name", OPTIONAL_PASSES)
def test_switching_one_off(name, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    block, inputs, (op, count) = model(), [normal(4, 20, 260)], WORK[name]
    expected = results(block, inputs)
    block.hybridize()
    for off in ("", name):
        monkeypatch.setenv("MXAMP_PASSES_OFF", off)
        with mxamp.autocast("fastest"), operators_run() as ran:
            assert_close(results(block, inputs), expected, 1e-4)
        assert (ran[op] == count) == (not off)


def test_a_misspelt_pass_is_refused(monkeypatch):
    monkeypatch.setenv("MXAMP_PASSES_OFF", "cells,fuse")
    refusal = pytest.raises(mxamp.AmpError, match="names 'fuse', but the passes are cells")
    with refusal, mxamp.autocast("fastest"):
        results(model(), [normal(4, 20, 260)])
