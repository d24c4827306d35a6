"""Sockeye's and d2l's own training loops under the switch, beside float32."""

import importlib.util
import re

import mxamp

import mxnet as mx
import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.ecosystem
_spec = importlib.util.spec_from_file_location("programs", ROOT / "benchmarks/library_programs.py")
programs = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(programs)


def sockeye_perplexity(folder, *options):
    folder.mkdir()
    arguments = programs.sockeye_arguments(folder, width=64, updates=40)
    done = run_python("-m", "mxamp", "run", *options, "-m", "sockeye.train", *arguments)
    assert done.returncode == 0, done.stderr[-2000:]
    metrics = (folder / "model/metrics").read_text()
    return float(re.findall(r"perplexity-val=(\S+)", metrics)[-1]), done.stderr


def test_sockeye_trains(tmp_path):
    expected, _ = sockeye_perplexity(tmp_path / "float32")
    assert expected < 14  # guessing among its 14 words
    for dtype in ("fastest", "bfloat16"):
        found, summary = sockeye_perplexity(tmp_path / dtype, "--amp", dtype)
        assert "40 steps, 0 skipped" in summary
        assert found == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("dtype", ["fastest", "bfloat16", "float16"])
def test_the_recurrent_loop_of_d2l_trains(dtype, tmp_path):
    def perplexity():
        mx.random.seed(0)
        return programs.d2l_gru(tmp_path, steps=60, units=64)

    expected = perplexity()
    mxamp.init(dtype, auto=True)
    assert expected < 20 and perplexity() == pytest.approx(expected, rel=0.03)
