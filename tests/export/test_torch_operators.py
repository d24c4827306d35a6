"""Each operator in PyTorch against MXNet, forward and backward, on the ONNX translators' cases."""

from mxamp.export.axes import Axes
from mxamp.export.registry import TRANSLATORS
from mxamp.export.torch.checking import gradient_errors, runner, saved
from mxamp.export.torch.process import started_pytorch
from mxamp.export.torch.source import module_of
from mxamp.export.torch.translation import translated
from mxamp.graph.running import from_numpy, shapes_of

import mxnet as mx
import pytest
from export.test_operators import Single, assert_same, by_family, drawn, resized
from export.torch_runs import needs_torch

pytestmark = [needs_torch, pytest.mark.slow]
# docs/export-torch.md lists these.
NOT_TRANSLATED = {
    *("_contrib_MultiBoxDetection", "_contrib_box_nms", "_image_resize", "_npi_tril"),
    *("_linalg_det", "_linalg_trmm", "scatter_nd", "_contrib_index_copy", "_npx_nonzero"),
    *("_contrib_boolean_mask", "_contrib_ModulatedDeformableConvolution"),
    *(op for op, each in TRANSLATORS.items() if each.family in ("random", "regions")),
}
PARTLY = ("RNN", "_npi_pad", "_npi_einsum", "_contrib_BilinearResize2D")


@pytest.fixture(scope="module")
def pytorch():
    with started_pytorch() as process:
        yield process


def agrees(op, seed, pytorch):
    """False if the case is refused."""
    operands, attrs = drawn(op, seed)
    print(f"{op}, seed {seed}: {[each.shape for each in operands]} {attrs}")
    single = Single(op, operands, attrs)
    if not single.inputs:
        return True  # `forward` takes its device from an input
    axes = Axes(single.graph, shapes_of(single.inputs))
    try:
        program = translated(single.graph, single.params, list(single.inputs), axes)
    except ValueError as refusal:
        assert "no translation to PyTorch" in str(refusal) and "'layer'" in str(refusal), refusal
        return False
    module = module_of(program)
    saved(pytorch, module, pytorch.folder)
    run = runner(pytorch, module, pytorch.folder)
    for inputs in [single.inputs, *(resized(single.inputs, each) for each in axes.dimensions)]:
        try:
            expected = single.in_mxnet(inputs)
        except mx.MXNetError:  # some sizes fail only when they run
            continue
        assert_same(run([{k: from_numpy(v) for k, v in inputs.items()}])[0], expected)
    values = {**program.params, **single.inputs}
    errors = gradient_errors(pytorch, module, pytorch.folder, single.graph, values)
    assert max(errors.values(), default=0) < 1e-4, errors
    return True


@pytest.mark.parametrize("ops", by_family(x for x in TRANSLATORS if x not in NOT_TRANSLATED))
def test_an_operator_agrees_with_mxnet_at_every_size(ops, pytorch):
    for op in ops:
        with mx.util.np_shape(op.startswith("_np")):
            results = [agrees(op, seed, pytorch) for seed in range(1 + len(drawn(op, 0)[1]))]
        assert all(results) or op in PARTLY, op
