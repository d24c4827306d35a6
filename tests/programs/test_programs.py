"""Whole programs under the switch compute what stock MXNet's single calls compute.

MXAMP_TEST_SEEDS=17 runs one seed alone, and MXAMP_TEST_SEEDS=3,1000-1999 many.
"""

import os
import re
import traceback

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16

import pytest
from programs import judge
from programs.generator import Program, generate
from programs.model import Part
from programs.running import run
from programs.vocabulary import IMAGES, SEQUENCES, STEPS
from support import slow_unless

QUICK, WIDE = (0, 5, 10, 15, 16, 20, 25, 60), range(len(STEPS))
# Smaller programs would stay in float32.
FEWEST_VALUES_FOR_BFLOAT16 = 2**14
_NO_BFLOAT16_KERNEL = re.compile(
    "could not create a primitive|(Unknown|Unsupported) type (enum )?12"
)


def seeds(stride=1):
    if chosen := os.environ.get("MXAMP_TEST_SEEDS"):
        ranges = [[int(x) for x in each.split("-")] for each in chosen.split(",")]
        return [seed for ends in ranges for seed in range(ends[0], ends[-1] + 1)]
    return [slow_unless(seed in QUICK, seed) for seed in sorted({*QUICK, *WIDE[::stride]})]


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
        if _NO_BFLOAT16_KERNEL.search(faults[0]) and not onednn_bfloat16().runs:
            pytest.skip("its plan has one of MXNet's bfloat16 kernels, which cannot run here")
        in_stock = faults_of(program, judge.FLOAT32)
        summary = f"{len(faults)} faults, and {len(in_stock)} in the same form without mxamp:"
        pytest.fail("\n".join([str(program), summary, *faults[:12]]), pytrace=False)


@pytest.mark.parametrize("seed", seeds())
def test_in_float32(seed, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    check(generate(seed), judge.FLOAT32)


@pytest.mark.parametrize("seed", seeds(stride=2))
def test_in_bfloat16(seed, own_bfloat16):
    check(generate(seed, FEWEST_VALUES_FOR_BFLOAT16), judge.BFLOAT16)


def test_inference_after_training_with_cond_and_static_alloc(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    parts = Part("linear"), Part("cond", "repeated", 2)
    check(Program(2064, SEQUENCES, (16, 8, 128), parts, "static_alloc"), judge.FLOAT32)


@pytest.mark.parametrize(
    ("feed", "grad_req"), [("pinned_memory", "write"), ("loader_workers", "add")]
)
def test_a_batch_in_other_memory_that_has_a_gradient_is_cast(feed, grad_req, own_bfloat16):
    check(
        Program(0, IMAGES, (6, 58, 14, 14), (Part("clip"),), "calls", feed, grad_req),
        judge.BFLOAT16,
    )


@pytest.mark.parametrize(("form", "first"), [("Module", "gain"), ("static_alloc", "linear")])
@pytest.mark.parametrize(
    ("shape", "part"),
    [
        ((4, 16, 16, 16), Part("linear", "tied", 20)),
        ((4, 3, 6, 6), Part("residual_norm", "branches", 4)),
        ((4, 3, 6, 6), Part("residual_norm", "equal_inputs", 4)),
    ],
)
def test_mxnets_own_convolutions_among_eight_users_or_more(shape, part, form, first, monkeypatch):
    """Stock MXNet gets these wrong."""
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    check(Program(0, IMAGES, shape, (Part(first), part), form), judge.FLOAT32)
