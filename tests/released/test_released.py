"""What each release offered still works, and what it pickled still loads."""

import importlib
import json
import pickle

import mxamp

import mxnet as mx
import numpy as np
import pytest
from released.make_data import DATA, X, backward, network, signatures, weights


@pytest.fixture(params=sorted(DATA.iterdir()), ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture
def load(folder):
    return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("module", ["mxamp", "mxamp.compat"])
def test_every_name_keeps_its_arguments(module, expected):
    today = signatures(importlib.import_module(module))
    for name, parameters in expected["api"][module].items():
        # A required argument may gain a default.
        kept = [x if "=" in old else x.partition("=")[0] for x, old in zip(today[name], parameters)]
        assert kept == parameters, name
        assert all("=" in added for added in today[name][len(parameters) :]), name


def test_a_scaler_an_optimizer_and_a_result(load, expected):
    assert load("scaler").state_dict() == expected["scaler"]
    assert isinstance(load("optimizer"), mxamp.AdaGrad) and load("optimizer").learning_rate == 0.25
    assert load("result") == mxamp.StepResult(True, 128, None, ())


@pytest.mark.parametrize("name", ["block-float16", "block-bfloat16", "converted"])
def test_a_block_computes_as_before(name, load, expected):
    tolerance = 2e-2 if name == "block-bfloat16" else 2e-3
    np.testing.assert_allclose(load(name)(mx.nd.array(X)).asnumpy(), expected[name], tolerance)


def test_an_old_pickle_takes_new_shapes_and_can_be_pickled_again(load):
    old = load("converted")
    x = mx.nd.ones((5, 3))
    with pytest.raises(ValueError, match="do not fit"):
        old(mx.nd.ones((5, 4)))
    assert np.array_equal(pickle.loads(pickle.dumps(old))(x).asnumpy(), old(x).asnumpy())


@pytest.mark.parametrize("name", ["training", "training-before-step"])
def test_a_trainer_goes_on_where_it_was(name, load, expected):
    net, trainer = load(name)
    assert name != "training" or weights(net) == expected["weights"]
    # MXNet pickles a gradient's values, but not that it is attached, or new.
    for param in net.collect_params().values():
        if param.grad_req != "null":
            mx.autograd.mark_variables([param.data()], [param.grad()])
            param.data()._fresh_grad = name != "training"
    if name == "training":
        backward(net, trainer)
    assert trainer.step(2) == (True, 128, None, ())
    for actual, wanted in zip(weights(net), expected["next_weights"]):
        np.testing.assert_allclose(actual, wanted, atol=2e-3)


def test_a_report_keeps_its_fields(folder):
    before = json.loads((folder / "report.json").read_text())
    today = mxamp.audit(network(), mx.nd.array(X))
    assert today["format_version"] == before["format_version"] and today.keys() >= before.keys()
    for part in ("layers", "outputs"):
        assert today[part][0].keys() >= before[part][0].keys()
