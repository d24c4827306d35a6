"""`mxamp run`, on scripts that were written for `mxnet.contrib.amp`."""

import sys
import textwrap
from contextlib import ExitStack, contextmanager

import mxamp
from mxamp.cli import main

import mxnet as mx
import numpy as np
import pytest
from support import parameter, run_python, trainer_for


def run_script(folder, source, *arguments):
    (folder / "old.py").write_text(textwrap.dedent(source))
    return run_python("-m", "mxamp", "run", folder / "old.py", *arguments)


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_run_passes_arguments_and_the_exit_status(tmp_path, monkeypatch, capsys):
    source = (
        "import sys\nfrom mxnet.contrib import amp\nprint(amp.__name__, sys.argv[1:])\nsys.exit(7)"
    )
    with pytest.raises(SystemExit, match="7"):
        run_here(tmp_path, monkeypatch, source, arguments=["-h"])
    assert capsys.readouterr().out == "mxamp ['-h']\n"


@contextmanager
def contrib_amp_restored():
    """The command changes its process for good, and other tests need MXNet's own module."""
    with ExitStack() as stack:
        for namespace in (sys.modules, vars(np), vars(mx.contrib), vars(mxamp)):
            stack.callback(restore, namespace, dict(namespace))
        yield


def restore(namespace, before):
    for name in set(namespace) - set(before):
        del namespace[name]
    namespace.update(before)


FLOAT32_SCRIPT = """
    import mxnet as mx
    from mxnet.contrib.amp import amp
    layers = [mx.gluon.nn.Dense(1, use_bias=False, prefix=name) for name in ("kept_", "low_")]
    net = mx.gluon.nn.Sequential()
    net.add(*layers)
    net.initialize(mx.init.Constant(1.0001))
    outputs = [layer(mx.nd.ones((1, 1))).asnumpy().item() for layer in layers]
    print(amp._amp_initialized, [output == 1 for output in outputs])
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e8})
    for value in (1, float("nan")):
        with mx.autograd.record():
            loss = net(mx.nd.full((1, 1), value)) * 1e-9
        loss.backward()
        trainer.step(1)
    print([round(layer.weight.data().asnumpy().item(), 2) for layer in layers])
"""


def run_here(folder, monkeypatch, source, *options, arguments=()):
    (folder / "old.py").write_text(textwrap.dedent(source))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with contrib_amp_restored():
        return main(["run", *map(str, options), str(folder / "old.py"), *arguments])


def test_the_switch_trains_a_float32_script_and_reports(tmp_path, monkeypatch, capsys):
    options = "--amp", "float16", "--exclude", "kept*", "--report", tmp_path / "run.html"
    assert run_here(tmp_path, monkeypatch, FLOAT32_SCRIPT, *options) == 0
    out, err = capsys.readouterr()
    assert out == "True [False, True]\n[0.9, 0.9]\n"
    assert "2 steps, 1 skipped" in err and "final loss scale 65536" in err and "emulated" in err
    assert "the last skip was because the" in err
    assert "low_weight" in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(("page", "cause"), [("old.py", "overwrite"), ("data.html", "data.jsonl")])
def test_a_report_leaves_other_files_alone(page, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "data.jsonl").write_text('{"text": "a sample"}')
    assert run_here(tmp_path, monkeypatch, "pass", "--report", tmp_path / page) == 2
    assert cause in capsys.readouterr().err and (tmp_path / "old.py").read_text() == "pass"
    assert (tmp_path / "data.jsonl").read_text() == '{"text": "a sample"}'


def test_an_exclusion_that_matches_nothing_is_reported_with_the_nearest(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="no layer matches 'kep_fwd'.*kept_fwd"):
        run_here(tmp_path, monkeypatch, FLOAT32_SCRIPT, "--amp", "float16", "--exclude", "kep_fwd")


def test_the_private_names_that_libraries_read_are_there(tmp_path, monkeypatch, capsys):
    source = """
        import mxnet as mx
        from mxnet.contrib import amp
        before = amp.amp._amp_initialized  # GluonNLP
        amp.init()
        (weight := mx.gluon.Parameter("w", shape=1)).initialize("ones")
        trainer = mx.gluon.Trainer([weight], "sgd")
        amp.init_trainer(trainer)
        scaler = trainer._amp_loss_scaler  # Sockeye, which saves and restores these
        scaler._scale_seq_len = 10
        scaler._loss_scale, scaler._next_loss_scale, scaler._unskipped = 8, 8, 3
        print(before, amp.amp._amp_initialized, scaler.loss_scale, scaler._unskipped)
    """
    assert run_here(tmp_path, monkeypatch, source) == 0
    assert capsys.readouterr().out == "False True 8.0 3\n"


def test_the_scale_loss_of_mxnet_itself_works_on_a_wrapped_trainer(kernel_set):
    from mxnet.contrib import amp

    weight = parameter([1])
    trainer = trainer_for(weight, scaler=mxamp.LossScaler(1024))
    trainer.set_learning_rate(0.25)
    for slope, expected in [(1, 0.75), (np.inf, 0.75), (2, 0.25)]:
        with mx.autograd.record(), amp.scale_loss(weight.data() * slope, trainer) as scaled:
            mx.autograd.backward(scaled)
        trainer.step(1)
        assert weight.data().asscalar() == expected
    assert trainer.loss_scaler.loss_scale == 512


def run_module(folder, monkeypatch, *words):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with contrib_amp_restored():
        return main(["run", *words])


@pytest.mark.parametrize(("name", "file"), [("kit.train", "train.py"), ("kit", "__main__.py")])
def test_a_module_runs_as_under_python_m(name, file, tmp_path, monkeypatch, capsys):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "__init__.py").write_text("from mxnet.contrib import amp")
    source = "import sys\nfrom . import amp\nprint(__name__, amp.__name__, *sys.argv)"
    (tmp_path / "kit" / file).write_text(source)
    assert run_module(tmp_path, monkeypatch, "--amp", "bfloat16", "-m", name, "-m", "--amp") == 0
    assert capsys.readouterr().out == f"__main__ mxamp {tmp_path / 'kit' / file} -m --amp\n"


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("absent.train", 2, "no module named absent"),
        ("kit/train.py", 2, "takes the name of a module"),
        ("json.absent", 1, "No module named json.absent"),
    ],
)
def test_a_module_that_is_not_there_is_named(name, status, cause, tmp_path, monkeypatch, capsys):
    assert run_module(tmp_path, monkeypatch, "-m", name) == status
    assert cause in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_old_numpy_code_runs_or_is_told_the_remedy(tmp_path, monkeypatch, capsys):
    source = """
        import numpy as np
        print(np.zeros(1, np.float).dtype, np.int("2"), np.object, np.asscalar(np.ones(1)))
        try:
            np.array([np.arange(2), np.arange(3)])
        except ValueError as error:
            raise RuntimeError("cannot save the buckets") from error
    """
    allows_ragged = np.lib.NumpyVersion(np.__version__) < "1.24.0"
    assert run_here(tmp_path, monkeypatch, source) == (0 if allows_ragged else 1)
    out, err = capsys.readouterr()
    assert out == "float64 2 <class 'object'> 1.0\n"
    assert ("pip install 'numpy==1.23.5'" in err) != allows_ragged


def test_a_page_that_cannot_be_written_leaves_the_exit_status(tmp_path, monkeypatch):
    source = f"import os, sys\nos.mkdir({str(tmp_path / 'run.html')!r})\nsys.exit(7)"
    with pytest.warns(RuntimeWarning, match="incomplete"), pytest.raises(SystemExit, match="7"):
        run_here(tmp_path, monkeypatch, source, "--report", tmp_path / "run.html")


OVERFLOWING_SCRIPT = """
    import sys
    from mxnet import autograd, gluon, init, nd
    net = gluon.nn.HybridSequential()
    for name, weight in [("first_", 1), ("hot_", 3e4), ("last_", 1e-5)]:
        constant = init.Constant(weight)
        net.add(gluon.nn.Dense(2, in_units=2, prefix=name, weight_initializer=constant))
        net.add(gluon.nn.LayerNorm(in_channels=2) if name == "hot_" else gluon.nn.Flatten())
    net.initialize()
    net.hybridize(sys.argv[1] == "hybridized")
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    for _ in range(4):
        with autograd.record():
            loss = gluon.loss.L2Loss()(net(nd.full((2, 2), float(sys.argv[2]))), nd.ones((2, 2)))
        loss.backward()
        trainer.step(2)
"""


@pytest.mark.parametrize("how", ["hybridized", "imperative"])
def test_after_repeated_skips_the_summary_names_the_cure(how, tmp_path, monkeypatch, capsys):
    def summary(value, *options):
        mxamp.deinit()
        options = "--amp", "float16", *options
        run_here(tmp_path, monkeypatch, OVERFLOWING_SCRIPT, *options, arguments=[how, value])
        return capsys.readouterr().err

    failed = summary("1")
    assert "4 skipped" in failed and "--exclude hot_fwd\n" in failed
    cured = summary("1", "--exclude", "hot_fwd")
    assert "0 skipped" in cured and "--exclude" not in cured
    bad_data = summary("nan")
    assert "4 skipped" in bad_data and "--exclude" not in bad_data
