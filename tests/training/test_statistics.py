"""A skipped or repeated batch leaves no trace in any layer's running statistics."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx
from support import trainer_for, value

nn = gluon.nn
X = [[1.0, 2], [3, 6]]


def backbone_and_head(hybrid, weight=1.0, channels=2):
    backbone, head = nn.HybridSequential(), nn.Dense(1, in_units=2)
    backbone.add(nn.Dense(2, in_units=2), nn.BatchNorm(in_channels=channels))
    backbone[0].initialize(mx.init.Constant(weight))
    backbone[1].initialize()
    head.initialize(mx.init.One())
    backbone.hybridize(hybrid)
    return backbone, head, backbone[1].running_mean


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_statistics_that_the_forward_pass_spoilt_come_back(is_loaded, is_trained, hybrid):
    """cuDNN writes them in the forward pass. A CPU does not, so the test does it."""
    backbone, head, mean = backbone_and_head(hybrid, channels=2 if is_loaded else 0)
    if not is_trained:
        backbone.collect_params().setattr("grad_req", "null")
    blocks = [head, backbone] if is_trained else [head]
    trainer = trainer_for([p for block in blocks for p in block.collect_params().values()])
    if is_loaded:
        mean.set_data(nd.array([5, 7]))
    with autograd.record():
        loss = head(backbone(nd.array(X) * np.inf))
    mean.data()[0] = np.nan
    with mxamp.scale_loss(loss, trainer) as scaled:
        scaled.backward()
    assert not trainer.step(2).applied
    assert value(mean).tolist() == ([5, 7] if is_loaded else [0, 0])


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize(("way", "weight"), [("repair", 3e4), ("retry", 1), ("switch", 1)])
def test_a_backbone_that_no_trainer_has_sees_a_repeated_batch_once(way, weight, hybrid):
    backbone, head, mean = backbone_and_head(hybrid, weight)
    mxamp.init(auto=way == "switch")
    trainer = trainer_for(list(head.collect_params().values()))

    def loss():
        return head(backbone(nd.array(X))).square() * 100

    if way == "switch":
        with autograd.record():
            loss().backward()
        result = trainer.step(2)
    else:
        result = mxamp.run_step(trainer, loss, 2, repair=way == "repair")
    nd.waitall()
    assert result.applied and result.loss_scale < 65536
    assert value(mean) == approx([0.1 * 6 * weight] * 2, rel=1e-3)
