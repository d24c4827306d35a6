"""Under the switch, a float16 gradient reads true, and its small values still reach the update."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx
from support import array, parameter, rounded, value, values_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# In float16 the first row is zero, and the second has a few bits.
SLOPES = np.array([[1e-8, -2e-8], [1e-7, 3e-7], [1e-5, -2e-5]])
RATE, TWO = 1e4, [mx.cpu(0), mx.cpu(1)]


class OwnUpdate(gluon.Trainer):
    def _update(self, ignore_stale_grad=False):
        super()._update(ignore_stale_grad)


def trained(dtype, edit=None, passes=1, ctx=None, optimizer="sgd", kind=gluon.Trainer, rate=RATE):
    """The weights after two steps. In float32 the switch is off, so that is stock MXNet."""
    if dtype == "float16":
        mxamp.init("float16", auto=True)
    grad_req = "add" if passes > 1 else "write"
    weight = parameter(np.zeros(SLOPES.shape), dtype, ctx, grad_req=grad_req)
    other = parameter(0, ctx=ctx, name="other")
    trainer = kind([weight, other], optimizer, {"learning_rate": rate}, update_on_kvstore=False)
    for _ in range(2):
        for device in weight.list_ctx() * passes:
            with autograd.record():
                slopes = array(SLOPES * (1 + device.device_id), ctx=device)
                loss = (nd.cast(weight.data(device), "float32") * slopes).sum()
                (loss + other.data(device) * 1e-8).backward()
        if edit:
            edit(weight, trainer)
        trainer.update(1) if edit and ctx else trainer.step(1)
        weight.zero_grad()
    return np.concatenate([value(x, d).ravel() for d in weight.list_ctx() for x in (weight, other)])


def same_as_float32(**options):
    expected = trained("float32", **options)
    assert trained("float16", **options) == approx(expected, rel=3e-3)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": "adam", "rate": 0.01},
        {"optimizer": "signum", "rate": 0.01},
        {"passes": 3},
        {"ctx": TWO},
        {"ctx": TWO, "passes": 2},
        {"kind": OwnUpdate},
    ],
    ids=str,
)
def test_the_update_is_that_of_float32(options):
    same_as_float32(**options)


def test_the_script_reads_the_true_gradient_rounded():
    seen = []
    trained("float16", lambda weight, _: seen.append(values_of(weight.grad())))
    np.testing.assert_allclose(seen[0], rounded(SLOPES, "float16"), rtol=2e-3)


def test_the_script_reads_and_edits_the_true_sum_over_devices():
    def edit(weight, trainer):
        trainer.allreduce_grads()
        for grad in weight.list_grad():
            assert values_of(grad) == approx(SLOPES * 3, abs=6e-8)
            grad *= 0.25

    same_as_float32(edit=edit, ctx=TWO)


def clipped_by_norm(weight, _):
    weight.grad().__imul__(min(1e-5 / np.linalg.norm(SLOPES), 1))


def zeroed_with_others(weight, _):
    params = gluon.ParameterDict()
    params.update({weight.name: weight})
    params.zero_grad()


EDITS = {
    "scaled": clipped_by_norm,
    "masked": lambda w, _: w.grad().__imul__(array([[0, 1]], w.grad().dtype.__name__)),
    "clipped": lambda w, _: nd.clip(w.grad(), -1.5e-8, 1e-6, out=w.grad()),
    "clip_global_norm": lambda w, _: gluon.utils.clip_global_norm([w.grad()], 1.0),
    "zeroed": lambda w, _: w.zero_grad(),
    "zeroed with others": zeroed_with_others,
    "first row zeroed": lambda w, _: w.grad().__setitem__(0, 0),
    "second row doubled": lambda w, _: w.grad()[1].__imul__(2),
    "column zeroed": lambda w, _: w.grad().__setitem__((slice(None), 1), 0),
    "flat view": lambda w, _: w.grad().reshape(-1)[1:3].__imul__(-1),
}


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_reaches_the_values_that_read_as_zero(edit, passes):
    same_as_float32(edit=EDITS[edit], passes=passes)


def test_clip_grad_norm_sees_the_small_values():
    norms = []
    found = trained("float16", lambda _, t: norms.append(mxamp.clip_grad_norm(t, 1e-5)))
    assert norms[0] == approx(np.linalg.norm(SLOPES), rel=1e-3)
    assert found[:6] == approx(-2 * RATE * 1e-5 / norms[0] * SLOPES.ravel(), rel=3e-3)


@pytest.mark.parametrize("through", [lambda grad: grad * 1, lambda grad: grad.asnumpy()])
def test_values_that_the_script_copies_in_are_used_with_a_warning(through):
    with pytest.warns(RuntimeWarning, match="reach the update as zero"):
        found = trained(
            "float16", lambda w, _: w.grad().__setitem__(slice(None), through(w.grad()))
        )
    assert found[:6] == approx(-2 * RATE * rounded(SLOPES, "float16").ravel(), rel=3e-3)


def test_a_write_that_no_hook_sees_wins():
    def pull(weight, _):
        store = mx.kv.create("local")
        store.init(0, nd.full(SLOPES.shape, 2**-14, dtype="float16"))
        store.pull(0, out=weight.grad())

    assert trained("float16", pull)[:6] == approx([-2 * RATE * 2**-14] * 6, rel=1e-3)


def test_a_subclass_that_sums_is_shown_true_values_with_a_warning():
    class OwnSum(gluon.Trainer):
        def _allreduce_grads(self):
            assert values_of(self._params[0].grad()) == approx(SLOPES, abs=6e-8)

    with pytest.warns(RuntimeWarning, match="own _allreduce_grads"):
        assert trained("float16", kind=OwnSum)[4] == approx(-2 * RATE * 1e-5, rel=0.01)


def test_the_numpy_front_end():
    mx.npx.set_np()
    mxamp.init("float16", auto=True)
    net = mxamp.cast_model(gluon.nn.Dense(1, use_bias=False, in_units=2, weight_initializer="ones"))
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e7})
    with autograd.record():
        (net(mx.np.ones((1, 2))).astype("float32") * 1e-8).backward()
    grad = net.weight.grad()
    grad *= 2
    grad[0, 1] = 0
    trainer.step(1)
    assert value(net.weight).ravel() == approx([0.8, 1], rel=2e-3)


def test_a_sparse_gradient():
    mxamp.init("float16", auto=True)
    net = gluon.nn.Embedding(3, 1, weight_initializer="ones", sparse_grad=True)
    net.initialize()
    mxamp.cast_model(net)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e7})
    with autograd.record():
        (net(nd.array([1])).astype("float32") * 1e-8).backward()
    trainer.step(1)
    assert value(net.weight).ravel() == approx([1, 0.9, 1], rel=2e-3)


@pytest.mark.parametrize("contexts", [TWO[:1], TWO])
def test_a_module_also_when_it_updates_twice(contexts):
    mxamp.init("float16", auto=True)
    weight = mx.sym.var("w_weight", shape=(1, 1), dtype="float16").astype("float32")
    loss = mx.sym.MakeLoss(mx.sym.broadcast_mul(mx.sym.var("data"), weight))
    module = mx.mod.Module(loss, label_names=None, context=contexts)
    module.bind([("data", (2, 1))])
    module.init_params(mx.init.One())
    module.init_optimizer(optimizer_params={"learning_rate": 1e7})
    module.forward_backward(mx.io.DataBatch([nd.full((2, 1), 1e-8)]))
    for expected in (0.9, 0.8):
        module.update()
        assert module.get_params()[0]["w_weight"].asscalar() == approx(expected, rel=2e-3)
