"""Whole programs under the switch compute what stock MXNet's single calls compute.

MXAMP_TEST_SEEDS=17 runs one seed alone, and MXAMP_TEST_SEEDS=3,1000-1999 many.
"""

import os
import traceback

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16

import pytest
from programs import judge
from programs.generator import Program, generate
from programs.model import Part
from programs.running import run
from programs.vocabulary import IMAGES
from support import slow_unless

QUICK, WIDE = range(0, 70, 5), range(70)
# Smaller programs would stay in float32.
FEWEST_VALUES_FOR_BFLOAT16 = 2**14


def seeds():
    if chosen := os.environ.get("MXAMP_TEST_SEEDS"):
        ranges = [[int(x) for x in each.split("-")] for each in chosen.split(",")]
        return [seed for ends in ranges for seed in range(ends[0], ends[-1] + 1)]
    return [slow_unless(seed in QUICK, seed) for seed in WIDE]


def faults_of(program, precision):
    try:
        records = run(program)
    except Exception:
        return [traceback.format_exc()]
    finally:
        mxamp.deinit()
    return judge.faults(program, records, precision)


def check(program, precision):
    mxamp.init("fastest", auto=True)
    if faults := faults_of(program, precision):
        if "could not create a primitive" in faults[0] and not onednn_bfloat16().runs:
            pytest.skip("its plan has one of MXNet's bfloat16 kernels, which need AVX-512")
        in_stock = faults_of(program, judge.FLOAT32)
        summary = f"{len(faults)} faults, and {len(in_stock)} in the same form without mxamp:"
        pytest.fail("\n".join([str(program), summary, *faults[:12]]), pytrace=False)


@pytest.mark.parametrize("seed", seeds())
def test_in_float32(seed, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    check(generate(seed), judge.FLOAT32)


@pytest.mark.parametrize("seed", seeds())
def test_in_bfloat16(seed, own_bfloat16):
    check(generate(seed, FEWEST_VALUES_FOR_BFLOAT16), judge.BFLOAT16)


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("feed", ["pinned_memory", "loader_workers"])
def test_a_batch_in_other_memory_that_has_a_gradient_is_cast(feed, grad_req, own_bfloat16):
    check(
        Program(0, IMAGES, (6, 58, 14, 14), (Part("clip"),), "calls", feed, grad_req),
        judge.BFLOAT16,
    )
