"""More programs, under the variables that change how MXNet runs a graph.

MXNet reads most of them only once, so each setting has a process of its own.
"""

from itertools import count, islice
from pathlib import Path

import pytest
from programs.generator import generate
from programs.vocabulary import FEATURES_LAST
from support import ROOT, run_python

ENVIRONMENTS = {
    "sums_in_place": {"MXNET_EXEC_INPLACE_GRAD_SUM_CAP": "1"},
    "no_merging": {"MXNET_ELIMINATE_COMMON_EXPR": "0", "MXNET_EXEC_INPLACE_GRAD_SUM_CAP": "3"},
    "mirror": {"MXNET_BACKWARD_DO_MIRROR": "1"},
    "no_bulks": {
        "MXNET_EXEC_BULK_EXEC_TRAIN": "0",
        "MXNET_EXEC_BULK_EXEC_INFERENCE": "0",
        "MXNET_CPU_WORKER_NTHREADS": "3",
    },
    "naive_engine": {"MXNET_ENGINE_TYPE": "NaiveEngine", "MXNET_SUBGRAPH_BACKEND": "NONE"},
    "no_onednn": {"MXNET_MKLDNN_ENABLED": "0"},
}
_SEEDS_FOR_EACH = 3
# Under these, stock graphs get wrong gradients near convolutions and pooling.
_SPOIL_IMAGES = ("MXNET_EXEC_INPLACE_GRAD_SUM_CAP", "MXNET_BACKWARD_DO_MIRROR")


def seeds_for(name):
    spoils_images = any(variable in ENVIRONMENTS[name] for variable in _SPOIL_IMAGES)
    programs = map(generate, count(1000 + 211 * list(ENVIRONMENTS).index(name), 3))
    graphs = (x for x in programs if not x.form.endswith("calls"))
    fit = (x for x in graphs if x.layout in FEATURES_LAST or not spoils_images)
    if name == "mirror":  # stock MXNet raises an error when it mirrors an Embedding
        fit = (x for x in fit if all(part.step != "embedding" for part in x.parts))
    return [x.seed for x in islice(fit, _SEEDS_FOR_EACH)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_programs_under(name):
    env = {**ENVIRONMENTS[name], "MXAMP_TEST_SEEDS": ",".join(map(str, seeds_for(name)))}
    tests = Path(__file__).with_name("test_programs.py")
    options = "-v", "-p", "no:cacheprovider", "-k", "test_in_"
    result = run_python("-m", "pytest", *options, tests, env=env, cwd=ROOT)
    assert result.returncode == 0, f"{env}\n{result.stdout}\n{result.stderr[-2000:]}"
