"""What the tests of the PyTorch export share. PyTorch never runs in the process of a test."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import mxamp

import numpy as np
import pytest

_OTHER_PYTHON = os.environ.get("MXAMP_TORCH_PYTHON")
_IS_INSTALLED = all(map(importlib.util.find_spec, ("torch", "safetensors")))
needs_torch = pytest.mark.skipif(
    not (_IS_INSTALLED or _OTHER_PYTHON), reason="needs the torch extra"
)
_START = """
import json, sys
sys.modules["mxnet"] = sys.modules["mxamp"] = None  # importing either fails
import numpy, torch, model
net = model.load()
given = [torch.from_numpy(x) for x in numpy.load("given.npz").values()]
"""


def exported(model, folder, data, **options):
    """The report and the source of an export that has to pass."""
    report = mxamp.export_torch(model, output=folder, data=data, **options)
    assert report["passed"], report["verdict"]
    return report, (folder / "model.py").read_text()


def in_torch(folder, code, *arrays):
    """The `result` of code that finds the loaded module in `net`, and the arrays in `given`."""
    np.savez(folder / "given.npz", *arrays)
    script = f"{_START}{textwrap.dedent(code)}\nprint(json.dumps(result))"
    command = [_OTHER_PYTHON or sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def assert_passes_ruff(folder):
    rules = "--select=B,C4,E,F,I,RUF,SIM,UP,W"
    command = [sys.executable, "-m", "ruff", "check", "--isolated", rules, "--line-length=100"]
    done = subprocess.run([*command, folder / "model.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
