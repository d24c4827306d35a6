import os
import re

from mxamp.cli import main
from mxamp.compiler.backends import bfloat16_choice
from mxamp.tools import check
from mxamp.tools.check import Finding, recommendation

import pytest


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(check, "_STEPS", 3)


def test_each_precision_is_compared_with_float32(capsys):
    null_device = os.stat(os.devnull).st_ino
    assert main(["check"]) == 0
    assert os.stat(os.devnull).st_ino == null_device  # MXNet's profiler can delete it
    text = capsys.readouterr().out
    rows = re.findall(r"^(\w+) \((\w+)\) +[\d.]+x +[\d.]+x +([\d.]+)  agrees", text, re.M)
    kind = "real" if bfloat16_choice()[0] else "emulated"
    assert [row[:2] for row in rows[:2]] == [("float16", "emulated"), ("bfloat16", kind)]
    assert 0 < float(rows[0][2]) < float(rows[1][2]) and "Recommended on cpu(0): " in text


@pytest.mark.slow
def test_a_wrong_result_is_exit_code_1(capsys, monkeypatch):
    def spoil(net, dtype):
        net[2]._act_type = "tanh"
        return cast_model(net, dtype)

    cast_model = check.cast_model
    monkeypatch.setattr(check, "cast_model", spoil)
    assert main(["check"]) == 1
    text = capsys.readouterr().out
    assert "DISAGREES: the gradient's error" in text and "cpu(0): float32" in text


def test_only_what_is_real_right_and_faster_is_recommended():
    fast = Finding("bfloat16", is_real=True, problem=None, speed=1.8)
    assert recommendation([fast._replace(dtype="float16", speed=1.3), fast]).startswith("bfloat16")
    for flaw in ({"is_real": False}, {"problem": "wrong"}, {"speed": 1.02}):
        assert recommendation([fast._replace(**flaw)]).startswith("float32")
