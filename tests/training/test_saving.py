import os
import pickle
import signal
import tempfile
import tracemalloc
from pathlib import Path

import mxamp
from mxamp import LossScaler, ModelFileError

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from support import (
    ROOT,
    backward,
    batch,
    convnet,
    linear_loss,
    needs_plain_mxnet,
    parameter,
    run_python,
    train_step,
    trainer_for,
    value,
    weights_of,
)
from training import plain_gluon

pytestmark = pytest.mark.usefixtures("kernel_set")
DATA = Path(__file__).parent / "data"

RUN = """
import os, signal, sys
import mxamp, mxnet as mx
from support import batch, convnet, train_step
folder, start, stop = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for _ in range(start):  # layers get other numbers in their names
    mx.gluon.nn.Dense(1)
net = mxamp.cast_model(convnet(seed=start))
schedule = mx.lr_scheduler.FactorScheduler(3, 0.7, base_lr=0.01)
trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": schedule})
mxamp.init_trainer(trainer, mxamp.LossScaler(2**15, scale_seq_len=3))
if start:
    trainer.load_states(folder + "/states")
    net.load_parameters(folder + "/params")
for number in range(start, stop):
    train_step(net, trainer, *batch(number))
net.save_parameters(folder + "/params")
trainer.save_states(folder + "/states")
mxamp.save_float32(net, trainer, folder + "/masters")
print(trainer.loss_scaler.state_dict(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_killed_and_resumed_run_is_bit_identical(tmp_path):
    def run(name, *spans):
        (tmp_path / name).mkdir()
        for span in spans:
            result = run_python("-c", RUN, tmp_path / name, *span, cwd=ROOT / "tests")
            assert result.returncode == -signal.SIGKILL, result.stderr
        return (tmp_path / name / "masters").read_bytes(), result.stdout

    whole = run("whole", (0, 24))
    assert run("resumed", (0, 11), (11, 24)) == whole
    assert "'skipped_steps': 0" not in whole[1]


def stepped(trainer, slope=1.0):
    backward(trainer, *[(p, slope, ctx) for p in trainer._params for ctx in p.list_ctx()[:1]])
    trainer.step(1, ignore_stale_grad=True)
    return trainer


@pytest.mark.parametrize("saved_as", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("loaded_as", ["float16", "bfloat16", "float32"])
def test_states_move_between_precisions_kernels_and_contexts(
    saved_as, loaded_as, kernel_set, monkeypatch, tmp_path
):
    monkeypatch.setenv("MXAMP_KERNELS", "portable")
    first = trainer_for(parameter(1, saved_as), "adagrad", {"learning_rate": 0.5}, LossScaler(256))
    stepped(first, 3).save_states(tmp_path / "states")
    monkeypatch.setenv("MXAMP_KERNELS", kernel_set)
    weight = parameter(0.5, loaded_as, [mx.cpu(0), mx.cpu(1)])
    second = trainer_for(weight, "adagrad")
    second.load_states(tmp_path / "states")
    assert second.loss_scaler.loss_scale == 256
    stepped(second, 4)
    for ctx in weight.list_ctx():
        assert value(weight, ctx) == pytest.approx(0.5 - 0.5 * 4 / 5, rel=3e-3)


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd", "nag", "adam"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_states_of_stock_gluon_load(optimizer, dtype, tmp_path):
    settings = {"learning_rate": 0.0003, "multi_precision": True}
    settings.update({"momentum": 0.9} if optimizer in ("sgd", "nag") else {})
    theirs = parameter([1, 2], dtype)
    stock = gluon.Trainer([theirs], optimizer, settings)

    def stock_steps():
        for _ in range(5):
            with autograd.record():
                linear_loss(theirs, 1).backward()
            stock.step(1)

    stock_steps()
    stock.save_states(str(tmp_path / "states"))
    ours = parameter(value(theirs), dtype)
    trainer = trainer_for(ours, optimizer, scaler=LossScaler(8))
    trainer.load_states(tmp_path / "states")
    stock_steps()
    for _ in range(5):
        stepped(trainer)
    np.testing.assert_allclose(value(ours), value(theirs), rtol=1e-6)


def test_states_follow_their_layers_when_the_numbering_shifts(tmp_path):
    def trainer_of(*numbers):
        params = {f"dense{n}_w": parameter(1, name=f"dense{n}_w") for n in numbers}
        return mxamp.init_trainer(gluon.Trainer(params, "adagrad")), list(params.values())

    first, (a, b) = trainer_of(0, 1)
    backward(first, (a, 3), (b, 0))
    first.step(1)
    first.save_states(tmp_path / "states")
    second, (a, b) = trainer_of(9, 10)
    second.load_states(tmp_path / "states")
    stepped(second, 4)
    assert [*value(a), *value(b)] == pytest.approx([1 - 0.01 * 0.8, 1 - 0.01])


@pytest.mark.parametrize("writer", ["mxamp", "stock"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "other shape", "more", "fewer", "params"])
def test_a_bad_file_is_explained_and_changes_nothing(writer, damage, tmp_path):
    path = tmp_path / "states"
    params = [parameter([1, 1, 1] if damage == "other shape" else [1, 1])]
    params += [parameter(1, name="extra")] if damage == "more" else []
    other = gluon.Trainer(params, "adam")
    if writer == "mxamp":
        mxamp.init_trainer(other, LossScaler(2))
    with autograd.record():
        autograd.backward([linear_loss(param, 1) for param in params])
    other.step(1)
    other.save_states(str(path))
    if damage == "params":
        mx.nd.save(str(path), [mx.nd.ones(2)])
    elif damage in ("truncated", "empty"):
        path.write_bytes(path.read_bytes()[: 200 * (damage == "truncated")])
    ours = [parameter([1, 1], "float16", name=name) for name in "wv"[: 1 + (damage == "fewer")]]
    trainer = stepped(trainer_for(ours, "adagrad", scaler=LossScaler(8)))
    trainer.save_states(tmp_path / "before")
    cause = {"other shape": r"\(3,\)", "more": "parameters", "fewer": "parameter"}.get(
        damage, "truncated"
    )
    with pytest.raises(ModelFileError, match=cause):
        trainer.load_states(path)
    trainer.save_states(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


@pytest.mark.parametrize(
    ("place", "cause"), [(-20, "damaged"), (40, "damaged"), (6, "damaged"), (12, "newer mxamp")]
)
def test_a_changed_byte_is_noticed(place, cause, tmp_path):
    trainer = stepped(trainer_for(parameter(1)))
    trainer.save_states(tmp_path / "states")
    data = bytearray((tmp_path / "states").read_bytes())
    data[place] ^= 4
    (tmp_path / "states").write_bytes(data)
    with pytest.raises(ModelFileError, match=cause):
        trainer.load_states(tmp_path / "states")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    """Even at the end of Gluon's pickle, where what is left is a whole file to Gluon."""
    trainer = stepped(trainer_for(parameter(1), "adam"))
    trainer.save_states(tmp_path / "states")
    data = (tmp_path / "states").read_bytes()
    with open(tmp_path / "states", "rb") as file:
        pickle.load(file)
        lengths = [*range(32), *range(file.tell() - 2, file.tell() + 2), len(data) - 1]
    for length in lengths:
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            trainer.load_states(tmp_path / "cut")


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_an_array_is_in_the_file_once(stype, tmp_path):
    dtype = "float16" if stype == "default" else "float32"
    trainer = trainer_for(parameter(np.ones((500, 100)), dtype), "adam", {"multi_precision": True})
    updater = stepped(trainer, 2**-8)._updaters[0]
    updater.states[0] = before = tuple(each.tostype(stype) for each in updater.states[0])
    trainer.save_states(tmp_path / "states")
    assert (tmp_path / "states").stat().st_size < 200_000 * (2 + len(updater.masters)) + 12_000
    trainer.load_states(tmp_path / "states")
    gluons = pickle.loads((tmp_path / "states").read_bytes())[0][0]
    for found in (trainer._updaters[0].states[0], gluons[1] if updater.masters else gluons):
        for ours, theirs in zip(before, found):
            assert theirs.stype == stype and np.array_equal(ours.asnumpy(), theirs.asnumpy())


@needs_plain_mxnet
def test_plain_gluon_goes_on_from_the_states(tmp_path):
    """In a process that cannot import mxamp, as if it had taken the first steps itself."""
    for number, case in enumerate(plain_gluon.CASES):
        net = plain_gluon.network(case)
        if case.is_cast:
            mxamp.cast_model(net)
        optimizer = mxamp.AdaGrad(eps=0.5) if case.optimizer == "mxamp" else None
        trainer = plain_gluon.trainer_of(net, case._replace(on_kvstore=False), optimizer)
        mxamp.init_trainer(trainer, LossScaler(8))
        for slope in plain_gluon.SLOPES[:3]:
            backward(trainer, *[(net.weight, slope, ctx) for ctx in net.weight.list_ctx()])
            trainer.step(1)
        trainer.save_states(tmp_path / f"{number}.states")
        mxamp.save_float32(net, trainer, tmp_path / f"{number}.params")
    result = run_python(plain_gluon.__file__, tmp_path)
    assert result.stdout.split() == ["same"] * len(plain_gluon.CASES), result.stdout + result.stderr


def test_adamw_goes_on_in_a_plain_trainer(tmp_path):
    """MXNet has no such class, so this one needs mxamp."""
    ours, theirs = parameter([1, 2], "float16"), parameter([1, 2], "float16")
    wrapped = stepped(trainer_for(ours, mxamp.AdamW(0.1), scaler=LossScaler(8)), 3)
    wrapped.save_states(tmp_path / "states")
    theirs.set_data(ours.data())
    plain = gluon.Trainer([theirs], mxamp.AdamW(0.5))
    plain.load_states(str(tmp_path / "states"))
    with autograd.record():
        linear_loss(theirs, -1).backward()
    plain.step(1)
    stepped(wrapped, -1)
    np.testing.assert_array_equal(value(theirs), value(ours))


FULL_DISK = """
import resource, signal, sys
import mxamp, mxnet as mx
from support import backward, trainer_for
net = mx.gluon.nn.Dense(100, in_units=100, use_bias=False)
net.initialize()
trainer = trainer_for(net.weight, "adagrad")
backward(trainer, (net.weight, 1))
trainer.step(1)
resource.setrlimit(resource.RLIMIT_FSIZE, (39_900, 39_900))
for save in (trainer.save_states, lambda path: mxamp.save_float32(net, trainer, path)):
    try:
        save(sys.argv[1])
    except OSError:
        print("refused")
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_file_whole(tmp_path):
    (tmp_path / "file").write_text("previous")
    result = run_python("-c", FULL_DISK, tmp_path / "file", cwd=ROOT / "tests")
    assert result.stdout.split() == ["refused"] * 2, result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


@pytest.mark.parametrize("saver", ["save_states", "save_float32"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [("file", PermissionError), ("missing/file", FileNotFoundError), ("open/folder", OSError)],
)
def test_a_file_that_cannot_be_written_is_named(saver, name, kind):
    net = gluon.nn.Dense(1, in_units=1, use_bias=False)
    net.initialize()
    trainer, user = trainer_for(net.weight), os.geteuid()
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, another user can reach it
        Path(folder, "open/folder").mkdir(parents=True)
        Path(folder, "open").chmod(0o777)
        Path(folder).chmod(0o555)
        path = os.path.join(folder, name)
        os.seteuid(user or 65534)  # root can write anywhere
        try:
            with pytest.raises(kind) as caught:
                if saver == "save_states":
                    trainer.save_states(path)
                else:
                    mxamp.save_float32(net, trainer, path)
        finally:
            os.seteuid(user)
        assert os.listdir(Path(folder, "open")) == ["folder"]
    message = str(caught.value)
    assert path in message and ".tmp" not in message and "full" not in message


def test_states_are_saved_and_loaded_without_copies_in_python(tmp_path):
    """Such copies made large files slow out of proportion."""
    trainer = stepped(trainer_for(parameter(np.ones(500_000)), "adam", scaler=LossScaler(8)))
    tracemalloc.start()
    try:
        trainer.save_states(tmp_path / "states")
        trainer.load_states(tmp_path / "states")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "states").stat().st_size / 8


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_save_float32_writes_the_master_weights(dtype, tmp_path):
    net = mxamp.cast_model(convnet(), dtype)
    trainer = trainer_for(list(net.collect_params().values()), scaler=LossScaler(8))
    train_step(net, trainer, *batch(0))
    net[3].bias.set_data(mx.nd.array([1, 2, 3]))
    mxamp.save_float32(net, trainer, tmp_path / "model.params")
    plain = convnet(seed=1)
    plain.load_parameters(str(tmp_path / "model.params"))
    assert value(plain[3].bias).tolist() == [1, 2, 3]
    assert not np.array_equal(weights_of(plain), weights_of(net))
    np.testing.assert_array_equal(weights_of(mxamp.cast_model(plain, dtype)), weights_of(net))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_of_each_format_loads(version):
    """Saved after one step of slope 3 with AdaGrad(2**-13) at scale 256, from a weight of 1."""
    weight = parameter(1, "float16")
    trainer = trainer_for(weight)
    trainer.load_states(DATA / f"trainer-v{version}.states")
    assert isinstance(trainer.optimizer, mxamp.AdaGrad)
    assert (trainer.loss_scaler.loss_scale, trainer.loss_scaler.steps) == (256, 1)
    master = stepped(trainer, 4)._updaters[0].masters[0].asscalar()
    assert master == pytest.approx(1 - 2**-13 * 1.8, abs=1e-7)


def test_save_float32_needs_the_blocks_own_trainer(tmp_path):
    with pytest.raises(ValueError, match="none of this block's parameters"):
        mxamp.save_float32(convnet(), trainer_for(parameter(1)), tmp_path / "model.params")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("numpy_mode", [False, True])
def test_a_cast_model_saves_and_loads_its_parameters(dtype, numpy_mode, tmp_path):
    if numpy_mode:
        mx.npx.set_np()
    x, contexts = batch(0)[0], [mx.cpu(i) for i in range(3)]
    x = x.as_np_ndarray() if numpy_mode else x
    first, second = (mxamp.cast_model(convnet(seed, contexts), dtype) for seed in (0, 1))
    expected = first(x).asnumpy()
    first.save_parameters(str(tmp_path / "p"))
    for _ in ("deferred", "initialised"):
        second.load_parameters(str(tmp_path / "p"), contexts, cast_dtype=True)
        np.testing.assert_array_equal(second(x).asnumpy(), expected)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    weight, pipe = parameter(1), tmp_path / "pipe"
    trainer = trainer_for(weight, scaler=LossScaler(32))
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        trainer.save_states(pipe)
        (tmp_path / "copy").write_bytes(reader.read())
    other = trainer_for(weight)
    other.load_states(tmp_path / "copy")
    assert pipe.is_fifo() and other.loss_scaler.loss_scale == 32
