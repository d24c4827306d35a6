import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from support import backward, parameter, trainer_for


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_record_has_every_skip_and_change_of_scale_before_it_is_closed(tmp_path):
    weight = parameter([1, 1], name="<b>w")
    trainer = trainer_for(weight, scaler=mxamp.LossScaler(8))
    with mxamp.Monitor(trainer, tmp_path / "run.html", every=4):
        for slope in (1, 1, np.inf, 1, 3, 1, 1):
            backward(trainer, (weight, slope))
            trainer.step(1)
        lines = lines_of(tmp_path / "run.jsonl")
    seen = [(x["step"], x["loss_scale"], x["reason"]) for x in lines]
    assert seen == [(1, 8, None), (3, 8, "gradient"), (4, 4, None), (5, 4, None)]
    samples = [x["gradients"]["<b>w"]["histogram"] for x in lines if "gradients" in x]
    assert samples == [{"3": 2}, {"3": 2}]  # 1 x 8, and 3 x 4
    page = (tmp_path / "run.html").read_text()
    assert "7 steps, 1 skipped; final loss scale 4" in page
    assert "&lt;b&gt;w" in page and "<b>" not in page


@pytest.mark.parametrize("size", [1e-9, 2e-8, 1e-7, 1e-6, 1e-2])
@pytest.mark.parametrize("auto", [False, True])
def test_the_share_lost_to_underflow_is_near_the_true_one(size, auto, tmp_path):
    net = gluon.nn.Dense(1, use_bias=False, in_units=4000, prefix="fc_")
    net.initialize()
    x = np.random.normal(size=(1, 4000)) * (np.arange(4000) % 8 > 0)  # an eighth is truly zero
    mxamp.init(auto=auto)
    trainer = trainer_for(net.weight, scaler=mxamp.LossScaler(4, dynamic=False))
    with mxamp.Monitor(None, tmp_path / "run.html"):
        with autograd.record():
            loss = net(nd.array(x * size * 2**10)) * 2**-12
        if auto:
            loss.backward()
        else:
            with mxamp.scale_loss(loss, trainer) as scaled:
                scaled.backward()
        trainer.step(1)
    (line,) = lines_of(tmp_path / "run.jsonl")
    lost = np.mean((x != 0) & (abs(x * size) <= 2**-25))
    assert line["gradients"]["fc_weight"]["underflow_share"] == pytest.approx(lost, abs=0.14)
    assert (line["gradients"]["fc_weight"]["underflow_share"] < 0.001) == (lost < 0.001)


def test_a_killed_run_keeps_its_record_and_can_be_resumed(tmp_path):
    record = tmp_path / "run.jsonl"
    shutil.copy(Path(__file__).parent / "data" / "monitor-v1.jsonl", record)
    with record.open("a") as file:
        file.write('{"format_version": 1, "trai')
    mxamp.Monitor.write_page(record)
    assert "7 steps, 1 skipped" in (tmp_path / "run.html").read_text()
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    module = mxamp.init_module(mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax")))
    module.loss_scaler.loss_scale = 8
    with mxamp.Monitor(module, tmp_path / "run.html"):
        module.fit(mx.io.NDArrayIter(nd.ones((4, 3)), nd.ones(4), 2), num_epoch=1)
    page = (tmp_path / "run.html").read_text()
    assert "2 steps, 0 skipped" in page and "fc_weight" in page


def test_bad_input_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        mxamp.Monitor(None, tmp_path / "absent" / "run.html")
    (tmp_path / "other.jsonl").write_text('{"loss": 1}\n')
    with pytest.raises(mxamp.ModelFileError, match=r"line 1 of .*other\.jsonl"):
        mxamp.Monitor.write_page(tmp_path / "other.html")
    assert not (tmp_path / "other.html").exists()


def test_a_record_that_is_torn_anywhere_can_be_resumed_again_and_again(tmp_path):
    whole = (Path(__file__).parent / "data" / "monitor-v1.jsonl").read_bytes()
    weight = parameter(1)
    for torn in [*(whole[:length] for length in (*range(22), 100, len(whole) - 1)), bytes(50)]:
        (tmp_path / "run.jsonl").write_bytes(torn)
        trainer = trainer_for(weight)
        for steps in (1, 2):
            with mxamp.Monitor(trainer, tmp_path / "run.html"):
                backward(trainer, (weight, 1))
                trainer.step(1)
            assert f"{steps} steps, 0 skipped" in (tmp_path / "run.html").read_text()


@contextmanager
def disk_full_after(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_gives_one_warning_and_the_record_goes_on_once_there_is_room(tmp_path):
    weight = parameter(1)
    trainer = trainer_for(weight)

    def train():
        for _ in range(3):
            backward(trainer, (weight, 1))
            assert trainer.step(1).applied

    with pytest.warns(RuntimeWarning, match="run.html will be incomplete") as caught:
        monitor = mxamp.Monitor(trainer, tmp_path / "run.html", every=1)
        with disk_full_after(10):
            train()
        train()
        monitor.close()
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    assert "6 steps" in (tmp_path / "run.html").read_text()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_page_that_cannot_be_written_leaves_the_programs_own_exception(tmp_path, caplog):
    with pytest.raises(KeyError, match="mine"), mxamp.Monitor(None, tmp_path / "run.html"):
        (tmp_path / "run.html").mkdir()
        raise KeyError("mine")
    assert "run.html will be incomplete" in caplog.text
