"""`mxamp run --verify`."""

import re
import shlex
from contextlib import nullcontext

import mxamp
from mxamp.cli import main
from mxamp.tools.run import switched_on

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function, chain
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import run_python, slow_unless

FORMS = ["hybridized", "plain", "module"]


def images():
    layers = nn.Conv2D(16, 3), nn.BatchNorm(), nn.Activation("tanh"), nn.Dropout(0.5)
    return chain(*layers, nn.Dense(4)), (8, 16, 10, 10)


def with_dropout():
    return chain(nn.Dense(32, "tanh"), nn.Dropout(0.5), nn.BatchNorm(), nn.Dense(4)), (8, 16)


def with_offset():
    """bfloat16 holds the second layer's results, which lie near 300, only to the nearest 2."""
    hot = nn.Dense(16, bias_initializer=mx.init.Constant(300), prefix="hot_")
    shift = Function(lambda F, _, x: x - 300)
    return chain(nn.Dense(16, "tanh"), hot, shift, nn.Dense(4)), (8, 16)


def chaotic():
    layers = ((nn.Dense(32), nn.BatchNorm(), nn.Activation("relu")) for _ in range(24))
    return chain(*(x for each in layers for x in each), nn.Dense(4)), (8, 16)


def recurrent():
    return chain(gluon.rnn.LSTM(32, 2, dropout=0.5, input_size=8), nn.Dense(4)), (8, 6, 8)


def train(build, form, steps=4):
    """Returns all that training has changed, and the next random numbers."""
    mx.random.seed(3)
    with mx.name.NameManager():
        net, shape = build()
        symbol = mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax")
    batches = [(nd.random.normal(shape=shape), nd.arange(8) % 4) for _ in range(steps)]
    if form == "module":
        module = mx.mod.Module(symbol)
        module.bind([("data", shape)], [("softmax_label", (8,))])
        module.init_params(mx.init.Xavier())
        module.init_optimizer()
        for x, y in batches:
            module.forward_backward(mx.io.DataBatch([x], [y]))
            module.update()
        nd.waitall()
        arrays = [x for each in module.get_params() for x in each.values()]
    else:
        net.initialize(mx.init.Xavier())
        net.hybridize(form == "hybridized")
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        for x, y in batches:
            with autograd.record():
                loss = gluon.loss.SoftmaxCELoss()(net(x), y)
            loss.backward()
            trainer.step(8)
        nd.waitall()
        arrays = [each.data() for each in net.collect_params().values()]
    return [*arrays, nd.random.uniform(shape=4)]


def verified(capsys, script, dtype="bfloat16", exclude=()):
    with switched_on(dtype, exclude, None, verify=True):
        script()
    return capsys.readouterr().err


def errors_in(text):
    return [float(x) for x in re.findall(r"worst \w+ error (\S+)", text)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "dtype", [slow_unless(x == "bfloat16", x) for x in ("bfloat16", "float16")]
)
def test_training_is_unchanged_and_both_runs_have_the_same_masks(form, dtype, capsys):
    with switched_on(dtype, (), None):
        expected = [x.asnumpy() for x in train(with_dropout, form)]
    mxamp.deinit()
    with switched_on(dtype, (), None, verify=True):
        found = train(with_dropout, form)
    for array, values in zip(found, expected):  # read after the calls have been run again
        np.testing.assert_array_equal(array.asnumpy(), values)
    text = capsys.readouterr().err
    assert "agrees with float32 in its first 3 calls" in text and "times stock" in text, text
    # A Module that repeats an overflowed pass draws new masks.
    assert "dropout off" not in text or (form, dtype) == ("module", "float16")
    assert len(errors_in(text)) == 2 and all(1e-5 < x < 0.05 for x in errors_in(text)), text


@pytest.mark.parametrize("form", [slow_unless(x == "hybridized", x) for x in FORMS])
def test_the_suggested_exclusion_cures(form, capsys):
    text = verified(capsys, lambda: train(with_offset, form))
    assert "IS TOO FAR" in text, text
    (option,) = shlex.split(re.search(r"add --exclude (.*), which", text)[1])
    assert "hot_fwd" in option and "dense" not in option
    text = verified(capsys, lambda: train(with_offset, form), exclude=option.split(","))
    assert "agrees with" in text and max(errors_in(text)) < 0.05, text


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [images, recurrent])
@pytest.mark.parametrize("dtype", ["fastest", "bfloat16"])
def test_masks_that_cannot_be_the_same_raise_no_alarm(build, form, dtype, own_bfloat16, capsys):
    text = verified(capsys, lambda: train(build, form), dtype)
    assert "agrees with" in text, text


@pytest.mark.slow
@pytest.mark.parametrize("form", ["hybridized", "module"])
def test_a_network_that_magnifies_any_noise_is_not_blamed_on_precision(form, capsys):
    text = verified(capsys, lambda: train(chaotic, form))
    assert max(errors_in(text)) > 0.5 and "CANNOT BE JUDGED" in text, text


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_hooks_are_not_called_again(is_hybridized, capsys):
    net, calls = chain(nn.Dense(4)), []
    net.initialize()
    net.hybridize(is_hybridized)
    net.register_forward_hook(lambda *_: calls.append(1))
    assert "agrees with" in verified(capsys, lambda: recorded(net))
    assert len(calls) == 1
    net(nd.ones((2, 3)))
    assert len(calls) == 2


def recorded(net, dtype="float32", scope=nullcontext):
    with scope(), autograd.record():
        loss = net(nd.ones((2, 3), dtype=dtype))
    loss.backward()


def test_it_says_what_it_could_not_verify(capsys):
    def dense(function=lambda x: x, dtype="float32"):
        net = Function(lambda F, layers, x: function(layers(x)), nn.Dense(4))
        net.cast(dtype)
        net.initialize()
        return net

    counter, once = iter(range(1000)), [1]
    for script, reason in [
        (lambda: dense()(nd.ones((2, 3))), "verified nothing"),
        (lambda: recorded(dense(lambda x: x + next(counter))), "so it keeps a state"),
        (lambda: recorded(dense(lambda x: x + once.pop())), "raised IndexError: pop from"),
        (lambda: recorded(dense(lambda x: x * np.nan)), "not finite in float32 either"),
        (lambda: recorded(dense(dtype="float16"), "float16"), "weights are not float32"),
        (lambda: recorded(dense(), scope=lambda: mxamp.autocast(enabled=False)), "casting off"),
    ]:
        text = verified(capsys, script, "float16")
        assert reason in text and "agrees" not in text, text


def test_it_needs_a_dtype(capsys):
    assert main(["run", "--verify", __file__]) == 2
    assert "--verify needs --amp" in capsys.readouterr().err


SCRIPT = """
import mxnet as mx
mx.npx.set_np()
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Embedding(9, 8), mx.gluon.nn.Dropout(0.5), mx.gluon.nn.Dense(4))
net.initialize()
net.hybridize()
net.collect_params().setattr("grad_req", "add")
with mx.autograd.record():
    loss = net(mx.np.ones((2, 3))).sum()
loss.backward()
raise SystemExit(7)
"""


@pytest.mark.slow
def test_the_command_keeps_the_exit_status(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = run_python("-m", "mxamp", "run", "--amp", "fastest", "--verify", script)
    assert done.returncode == 7 and "agrees with float32 in its first 1 call" in done.stderr
