"""Gluon's own losses in one call give, bit for bit, what stock MXNet's separate calls give."""

import mxamp
from mxamp.casting.hooks.small_losses import SMALL_LOSSES

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import loss
from support import python_operator_calls

SCORES, ROWS, LABELS = (6, 5), (6, 1), "labels"
CASES = [
    (loss.SoftmaxCELoss, {}, [SCORES, LABELS]),
    (loss.SoftmaxCELoss, {"weight": 0.5, "from_logits": True}, [SCORES, LABELS, ROWS]),
    (loss.SoftmaxCELoss, {"sparse_label": False, "axis": 1}, [(6, 5, 2), (6, 10)]),
    (loss.SigmoidBCELoss, {}, [ROWS, (6,)]),
    (loss.SigmoidBCELoss, {"from_sigmoid": True}, [SCORES, SCORES, ROWS, (1, 5)]),
    (loss.SigmoidBCELoss, {}, [SCORES, SCORES, ROWS, (1, 5)]),
    (loss.L1Loss, {"batch_axis": 1}, [SCORES, SCORES]),
    (loss.L2Loss, {}, [ROWS, (6,)]),
    (loss.L2Loss, {"weight": 3}, [(6,), (6,), (6,)]),
    (loss.HuberLoss, {"rho": 0.3}, [SCORES, SCORES]),
]


def arrays_of(shapes):
    dice = np.random.RandomState(0)
    return [nd.array(dice.randint(5, size=6) if x is LABELS else dice.rand(*x)) for x in shapes]


def results(block, shapes):
    arrays = arrays_of(shapes)
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        value = block(*(array * 1 for array in arrays))
    value.backward()
    return [x.asnumpy() for x in (value, block(*arrays), *arrays, *(x.grad for x in arrays))]


@pytest.mark.parametrize(("kind", "settings", "shapes"), CASES)
def test_values_and_gradients_are_stock_mxnets(kind, settings, shapes):
    block, arrays = kind(**settings), arrays_of(shapes)
    expected, calls = results(block, shapes), python_operator_calls(lambda: block(*arrays))
    mxamp.init("fastest")
    for found, want in zip(results(block, shapes), expected):
        np.testing.assert_array_equal(found, want)
    assert python_operator_calls(lambda: block(*arrays)) <= 1 < calls


@pytest.mark.parametrize("kind", SMALL_LOSSES)
def test_every_setting_of_a_loss_tells_its_graphs_apart(kind):
    block = kind()
    own = [name for name in vars(block) if name not in vars(mx.gluon.HybridBlock())]
    vars(block).update(zip(own, own))
    assert sorted(SMALL_LOSSES[kind](block)) == sorted(own)


def test_changed_settings_methods_and_hooks_count():
    mxamp.init("fastest")
    block, arrays, seen = loss.L1Loss(), [nd.ones((1, 1)), nd.zeros((1, 1))], []
    for weight in range(100):
        block._weight = weight
        assert block(*arrays).asscalar() == weight
    block._weight = None
    hook = block.register_forward_hook(lambda *call: seen.append(call[-1].asscalar()))
    block(*arrays)
    hook.detach()
    block.hybrid_forward = lambda F, x, y: x * 7
    assert seen == [1] and block(*arrays).asscalar() == 7


def test_shapes_that_do_not_fit_get_mxnets_own_error():
    mxamp.init("fastest")
    with pytest.raises(ValueError, match="Cannot reshape"):
        loss.L2Loss()(nd.ones((2, 3)), nd.ones((2, 4)))
    assert loss.L2Loss()(nd.ones((1, 3)), nd.zeros((1, 3))).asscalar() == 0.5


def test_a_keyword_argument_gets_gluons_own_error():
    mxamp.init("fastest")
    with pytest.raises(TypeError, match=r"__call__\(\) got an unexpected keyword"):
        loss.L2Loss()(nd.ones(1), nd.ones(1), sample_weight=nd.ones(1))


def test_a_derivative_can_still_be_recorded():
    mxamp.init("fastest")
    x = nd.array([[3.0]])
    x.attach_grad()
    with autograd.record():
        (slope,) = autograd.grad(loss.L2Loss()(x, nd.ones(1)), [x], create_graph=True)
    assert slope.asscalar() == 2
