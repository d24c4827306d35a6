"""One runtime owns every patch and all state, and closing it leaves MXNet as it was found."""

import ast
import ctypes
import gc
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field, is_dataclass
from importlib import import_module
from types import SimpleNamespace

import mxamp
from mxamp._util.runtime import Patch, Runtime, runtime

import mxnet as mx
import pytest
from mxnet import autograd, gluon, nd
from support import ROOT, backward, batch, convnet, parameter, train_step, trainer_for


def mxnet_state():
    """Every attribute of MXNet's modules and classes, and whatever is done to its C functions."""
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == "mxnet"]
    classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
    owners = [*modules, *(c for c in classes if c.__module__.startswith("mxnet"))]
    owners.append(sys.modules["mxnet.ndarray.numpy._op"]._api_internal)
    # Python and MXNet fill these in by themselves, on first use.
    skipped = (
        "__warningregistry__",
        "__slotnames__",
        "__annotations__",
        "_INT64_TENSOR_SIZE_ENABLED",
    )
    state = {(id(o), k): id(v) for o in owners for k, v in vars(o).items() if k not in skipped}
    # ctypes adds a function to the library when it is first called, so only changed ones count.
    for name, function in vars(mx.base._LIB).items():
        is_plain = isinstance(function, ctypes._CFuncPtr) and function.errcheck is None
        if not (name.startswith("_") or is_plain):
            state["C", name] = id(function)
    return state


def changes(before):
    after = mxnet_state()
    return {key for key in before if after.get(key) != before[key]} | (after.keys() - before.keys())


def changed_c_functions(before):
    return {name for owner, name in changes(before) if owner == "C"}


@pytest.fixture
def found():
    gc.collect()
    mxamp.deinit()
    state = mxnet_state()
    assert not [key for key in state if key[0] == "C"]
    return state


def under_the_switch():
    mxamp.init(auto=True)
    net = convnet()
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    with autograd.record():
        net(batch(0)[0]).backward()
    trainer.step(8)
    return net, trainer


def with_scale_loss():
    mxamp.init()
    net = convnet()
    trainer = mxamp.init_trainer(gluon.Trainer(net.collect_params(), "sgd"))
    train_step(net, trainer, *batch(0))
    return net, trainer


def with_a_grad_scaler():
    weight, scaler = parameter(1), mxamp.compat.GradScaler()
    trainer = gluon.Trainer([weight], "sgd")
    with autograd.record():
        scaler.scale(weight.data()).backward()
    scaler.minimize(trainer)
    return scaler, trainer


def recording_a_converted_model():
    net = convnet()
    net.hybridize()
    net(batch(0)[0])
    converted = mxamp.convert_hybrid_block(net, ctx=mx.cpu())
    with autograd.record(train_mode=False):
        converted(batch(0)[0])
    return converted


@pytest.mark.parametrize(
    "use", [under_the_switch, with_scale_loss, with_a_grad_scaler, recording_a_converted_model]
)
def test_deinit_leaves_mxnet_as_it_was_found(use, found):
    still_alive = use()
    assert "MXAutogradBackwardEx" in changed_c_functions(found)
    mxamp.deinit()
    assert still_alive and not changes(found)
    assert nd.dot(nd.array([[300]]), nd.array([[300]])).asscalar() == 90_000


def test_a_scope_takes_its_hooks_with_it(found):
    with mxamp.autocast():
        mxamp.deinit()
        assert nd.dot(nd.array([[300]]), nd.array([[300]])).asscalar() == float("inf")
    assert not changes(found)


def test_scaled_gradients_keep_the_backward_hook_until_their_step(found):
    weight = parameter(1)
    trainer = trainer_for(weight)
    backward(trainer, (weight, 1))
    mxamp.deinit()
    assert "MXAutogradBackwardEx" in changed_c_functions(found)
    trainer.step(1)
    assert not changes(found)


def is_state(value):
    """Tables of constants are never empty, and records of constants are frozen."""
    if isinstance(value, (dict, list, set)):
        return not value
    if is_dataclass(value) and not isinstance(value, type):
        return not value.__dataclass_params__.frozen
    weak = weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary
    locks = type(threading.Lock()), type(threading.RLock())
    return isinstance(value, (deque, threading.local, mxamp.LossScaler, *weak, *locks))


def test_no_module_keeps_state_outside_the_runtime():
    sources = (path.relative_to(ROOT) for path in (ROOT / "mxamp").rglob("[!_]*.py"))
    modules = [mxamp, *(import_module(".".join(path.with_suffix("").parts)) for path in sources)]
    states = {
        f"{module.__name__}.{name}": value
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("__") and is_state(value)
    }
    assert "mxamp.casting.scope.process" in states
    assert [name for name, value in states.items() if not runtime.owns(value)] == []
    trees = {path.name: ast.parse(path.read_text()) for path in (ROOT / "mxamp").rglob("*.py")}
    assert not [n for n, tree in trees.items() if ast.Global in map(type, ast.walk(tree))]


def test_patches_of_one_attribute_come_out_in_the_opposite_order():
    own, target = Runtime(), SimpleNamespace(text="plain")
    inner, outer = (
        Patch(lambda name=name: [(target, "text", f"{name}({target.text})"), (target, name, 1)])
        for name in ("inner", "outer")
    )
    own.put_beneath(outer, inner)
    own.hold(outer)
    with own.holding(outer):
        own.close()
        assert target.text == "outer(inner(plain))"
    assert vars(target) == {"text": "plain"}


def test_a_patch_that_fails_half_way_leaves_nothing():
    own, target = Runtime(), SimpleNamespace(text="plain")

    def replacements():
        yield target, "text", "patched"
        raise KeyError

    with pytest.raises(KeyError):
        own.hold(patch := Patch(replacements))
    assert target.text == "plain" and not own.is_installed(patch)


def test_each_thread_starts_from_the_defaults_of_a_thread_state():
    @dataclass
    class Names:
        names: list = field(default_factory=list)

    @dataclass
    class Clashing:
        names: int = 0

    own, seen = Runtime(), []
    state = own.thread_state(Names)
    state.names.append("main")
    thread = threading.Thread(target=lambda: seen.append(state.names))
    thread.start()
    thread.join()
    assert seen == [[]] and state.names == ["main"]
    with pytest.raises(ValueError, match="'names'"):
        own.thread_state(Clashing)
