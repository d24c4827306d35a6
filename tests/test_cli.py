import json
import os
import pty
import subprocess
import sys
import textwrap

import mxamp
from mxamp.cli import main

import mxnet as mx
import numpy as np
import pytest
from migration.cases import mlp, save, stored_dtypes
from support import run_python


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    symbol, weights = mlp()
    weights["fc3_weight"][0, 0] = 1e5
    return save(tmp_path, symbol, weights)


def test_info(capsys, kernel_set):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for fact in (mxamp.__version__, mx.__version__, np.__version__, "cpu", f"{kernel_set} (forced"):
        assert fact in text


def test_convert_says_what_it_kept_and_why(model, capfd):
    assert (
        main(["convert", "model", "-o", "out", "--shape", "data=4,32", "--exclude", "fc0,fc1"]) == 0
    )
    out, err = capfd.readouterr()
    assert "fc3: its parameter fc3_weight reaches 100000" in out and "weak evidence" in out
    assert err == ""  # and no progress bar off a terminal
    assert [k for k, v in stored_dtypes("out").items() if v == "float16"] == [
        "fc2_weight",
        "fc2_bias",
    ]


@pytest.mark.parametrize(
    ("words", "status", "passed"),
    [("convert -o out", 0, True), ("convert -o out --tolerance 0", 1, False), ("audit", 0, False)],
)
def test_json_is_all_that_is_printed(model, capfd, words, status, passed):
    command, *rest = words.split()
    paths = [str(model.symbol), str(model.params), "--data", f"data={model.data}"]
    assert main([command, *paths, *rest, "--json", "--report", "r.html"]) == status
    report = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
    assert (report["format_version"], report["passed"]) == (1, passed)
    assert os.path.exists("out-0000.params") == passed and os.path.exists("r.html")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("convert model --data model.npy", "--output"),
        ("convert nothing -o out --data model.npy", "does not exist"),
        ("convert model -o model --data model.npy", "overwrite"),
        ("convert model -o no/out --data model.npy", "folder"),
        ("convert model -o out --shape data=4,31", "input shape"),
        ("convert model -o out --shape data=4,-1", "expected a shape"),
        ("convert model -o out --data model.npy --tolerance nan", "tolerance"),
        ("convert model -o out --data model.npy --exclude fc9", "no such layer"),
        ("audit model-0000.params model-symbol.json --data model.npy", "swapped"),
        ("audit model --data model-symbol.json", "not a .npy"),
        ("run nothing.py", "does not exist"),
    ],
)
def test_an_error_is_one_line(model, capfd, words, cause):
    before = set(os.listdir())
    assert main(words.split()) == 2
    out, err = capfd.readouterr()
    assert out == "" and err.count("\n") == 1 and cause in err and "Traceback" not in err
    assert set(os.listdir()) == before


def test_a_terminal_gets_a_progress_bar(model):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        *["-m", "mxamp", "convert", "model", "-o", "out", "--data", "model.npy", "--json"],
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, timeout=120)
    drawn = os.read(ours, 65536).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert json.loads(done.stdout)["passed"] and "%|" in drawn and "verifying" in drawn


def test_a_terminal_gets_a_failing_verdict_once(model):
    ours, theirs = pty.openpty()
    words = ["-m", "mxamp", "convert", "model", "-o", "out", "--data", "model.npy", "--tolerance=0"]
    done = subprocess.run([sys.executable, *words], stdout=theirs, stderr=theirs, timeout=120)
    drawn = os.read(ours, 65536).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert (done.returncode, drawn.count("No model was written")) == (1, 1)


def run_script(folder, source, *arguments):
    (folder / "old.py").write_text(textwrap.dedent(source))
    return run_python("-m", "mxamp", "run", folder / "old.py", *arguments)


def test_run_gives_mxamp_for_every_import(tmp_path):
    (tmp_path / "sibling.py").write_text("from mxnet.contrib import amp")
    source = """
        import importlib, sys
        import numpy as np
        import mxnet as mx
        by_attribute = mx.contrib.amp
        import mxnet.contrib.amp
        import mxnet.contrib.amp as aliased
        import mxnet.contrib.amp.amp as inner
        from mxnet.contrib import amp
        from mxnet.contrib.amp import amp as nested, unscale, lists
        from mxnet.contrib.amp import *
        from mxnet.contrib.amp.lists.symbol_fp16 import FP16_FUNCS
        import mxamp, sibling
        by_name = importlib.import_module("mxnet.contrib.amp")
        assert by_attribute is mxnet.contrib.amp is aliased is inner is mxamp
        assert amp is nested is by_name is sibling.amp is mxamp
        assert init is mxamp.init and unscale is mxamp.unscale
        assert "Convolution" in FP16_FUNCS and lists.symbol_bf16.BF16_FUNCS
        assert (np.int, np.float, np.object, np.str) == (int, float, object, str)
        if __name__ == "__main__":
            assert sys.modules["__main__"].__file__ == sys.argv[0]
            print(sys.argv[1:])
            sys.exit(7)
    """
    done = run_script(tmp_path, source, "-h", "--", "a b", "--json")
    assert (done.returncode, done.stdout) == (7, "['-h', '--', 'a b', '--json']\n"), done.stderr


def test_run_trains_an_old_script_and_shows_its_own_traceback(tmp_path):
    source = """
        import mxnet as mx
        from mxnet.contrib import amp
        from mxnet.contrib.amp.loss_scaler import LossScaler
        amp.init()
        net = mx.gluon.nn.Dense(1, use_bias=False)
        net.initialize(mx.init.One())
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25})
        amp.init_trainer(trainer)
        for _ in range(2):
            with mx.autograd.record():
                with amp.scale_loss(net(mx.nd.ones((1, 1))), trainer) as scaled:
                    mx.autograd.backward(scaled)
            trainer.step(1)
        assert isinstance(trainer._amp_loss_scaler, LossScaler)
        print(int(trainer._amp_loss_scaler.loss_scale), net.weight.data().asnumpy().item())
        raise KeyError("mine")
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout) == (1, "32768 0.75\n"), done.stderr
    assert done.stderr.endswith("KeyError: 'mine'\n") and "runpy" not in done.stderr
