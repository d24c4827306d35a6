"""Importing mxamp, and installing it from a wheel, an sdist and a git URL."""

import shutil
import subprocess

from mxamp.kernels import cpu_choice

import pytest
from support import ROOT, needs_operators, needs_plain_mxnet, run_python

TRAIN = """
import mxamp, mxnet as mx
from mxamp import kernels
from pathlib import Path
assert (Path(mxamp.__file__).parent / "py.typed").exists() and kernels.cuda.source()
net = mxamp.cast_model(mx.gluon.nn.Dense(1, in_units=1))
net.initialize()
trainer = mxamp.init_trainer(mx.gluon.Trainer(net.collect_params(), "adagrad"))
assert mxamp.run_step(trainer, lambda: net(mx.nd.ones((1, 1))), 1).applied
print(kernels.cpu_choice()[0].name, mxamp.__file__, kernels.cpu_choice()[0].operators)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the files that a build needs, and nothing built."""
    folder = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "mxamp", folder / "mxamp", ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def installed(target, what, env=None):
    result = run_python("-m", "pip", "install", "--no-deps", "--target", target, what, env=env)
    assert result.returncode == 0, result.stderr
    # The editable install of this checkout must not answer for what the new one lacks.
    alone = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'ditable' not in str(f)]\n"
    return lambda **env: run_python(
        "-c", alone + TRAIN, cwd=target, env={"MXAMP_KERNELS": "", **env}
    )


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_wheel_built_from_the_sdist_has_the_native_kernels(source, tmp_path):
    result = run_python("-m", "build", "--outdir", tmp_path / "dist", source)
    assert result.returncode == 0, result.stderr
    result = installed(tmp_path / "site", *tmp_path.glob("dist/*.whl"))()
    assert result.stdout.startswith(f"native {tmp_path / 'site'}"), result.stderr
    assert result.stdout.rstrip().endswith(str(cpu_choice()[0].operators))  # oneDNN is found


@pytest.mark.slow
def test_a_git_install_without_a_compiler_uses_the_portable_kernels(source, tmp_path):
    missing = {"CC": "/nonexistent/cc", "CXX": "/nonexistent/c++", "PIP_NO_CACHE_DIR": "1"}
    train = installed(tmp_path, f"git+{source.as_uri()}", missing)
    assert train().stdout.startswith(f"portable {tmp_path}")
    assert "native, but the native library was not built" in train(MXAMP_KERNELS="native").stderr


@pytest.mark.slow
@needs_plain_mxnet
def test_importing_changes_nothing_in_mxnet():
    script = """
import numpy, sys
numpy.bool = bool
import mxnet as mx
def state():
    modules = [m for name, m in sys.modules.items() if name.startswith("mxnet") and name in names]
    classes = [mx.gluon.HybridBlock, mx.gluon.Trainer, mx.gluon.Parameter, mx.nd.NDArray]
    items = [item for owner in modules + classes for item in vars(owner).items()]
    items = [(k, id(v)) for k, v in items if not isinstance(v, type(sys))]
    optimizers = dict(mx.optimizer.Optimizer.opt_registry)
    return items, optimizers, mx.operator.get_all_registered_operators()
names = set(sys.modules)
before = state()
import mxamp
assert state() == before and "mxnet.contrib.amp" not in sys.modules
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("package", "content", "advice"),
    [
        ("mxnet", "__version__ = '2.0.0'", "needs MXNet 1.9.x but found MXNet 2.0.0"),
        ("mxnet", "raise ModuleNotFoundError(name='mxnet')", "pip install --no-deps mxnet==1.9.1"),
        ("mxnet", "import ctypes; ctypes.CDLL('libcudnn.so.0')", "This is a CUDA build"),
        ("mxnet", "import ctypes; ctypes.CDLL('libarmpl_x.so')", "Arm Performance Libraries"),
        ("requests", "raise ModuleNotFoundError(name='requests')", "Run: pip install requests"),
    ],
)
def test_an_unusable_mxnet_gets_advice(package, content, advice, tmp_path):
    (tmp_path / f"{package}.py").write_text(content)
    result = run_python("-c", "import mxamp", cwd=tmp_path)
    assert advice in result.stderr.splitlines()[-1]


@needs_operators
def test_without_onednn_the_other_operators_work_and_info_says_what_is_missing():
    script = """
from importlib import metadata
def files(name):
    raise metadata.PackageNotFoundError(name)
metadata.files = files
import mxamp, mxnet as mx
from mxamp.tools.info import operator_facts
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.rnn.GRU(64, input_size=8), mx.gluon.nn.LayerNorm())
net.initialize()
net.hybridize()
with mxamp.autocast("fastest"):
    layers = mxamp.explain(net, mx.nd.ones((32, 32, 8)))["layers"]
print({x["op"]: x["kernel"] for x in layers if x["op"] in ("RNN", "LayerNorm")}, operator_facts())
"""
    result = run_python("-c", script)
    assert "{'RNN': 'MXNet', 'LayerNorm': 'mxamp layer_norm'}" in result.stdout, result.stderr
    assert "pip install onednn-cpu-gomp" in result.stdout
