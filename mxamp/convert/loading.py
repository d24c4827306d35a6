"""`load_model`: a Gluon block from any checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mxamp._mxnet import Context, mx
from mxamp._util.files import PathLike
from mxamp.checkpoint.files import read_model
from mxamp.checkpoint.model import Pooling, checked_reading
from mxamp.checkpoint.paths import locate
from mxamp.convert.block import ModelBlock
from mxamp.convert.inference.plan import is_plannable
from mxamp.convert.planning import with_float32_sums


def load_model(
    symbol_path: PathLike,
    params_path: PathLike | None = None,
    ctx: Context | Sequence[Context] | None = None,
    *,
    until: str | Iterable[str] = (),
    inference: bool = False,
    pooling: Pooling | None = None,
) -> ModelBlock:
    """Load a legacy or converted checkpoint as a Gluon block.

    For inference on a CPU it computes in float32, with BatchNorm folded and layers fused. Inside
    `autocast("bfloat16")` it runs in bfloat16, except for the layers that conversion kept in
    float32, and inside `autocast("float16")` a CPU emulates what a GPU would compute. `init`
    never changes a converted model.

    Args:
        symbol_path: The symbol file from any version of MXNet, a checkpoint prefix, or an archive.
        params_path: The parameter file; by default that of the last epoch.
        ctx: The device or devices for the parameters; by default the current context.
        until: Layers at which to cut the graph; they become its outputs.
        inference: Turn a training graph into its deployed form, without labels and their losses.
        pooling: "valid" or "full", for the pooling layers of an old graph that state neither.

    Returns:
        A SymbolBlock that takes the data inputs, in the order of its `input_names`, and needs no
        labels and no recurrent states. A float32 model can be fine-tuned; a converted one is for
        inference.

    Raises:
        ModelFileError: A file is missing, damaged or another model's.
        ValueError: `until` names no layer, or `pooling` is invalid.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=8)
        >>> net.initialize(mx.init.One())
        >>> net.hybridize()
        >>> x = mx.nd.ones((2, 8))
        >>> expected = net(x)
        >>> net.export("model")
        >>> model = mxamp.load_model("model-symbol.json", "model-0000.params")
        >>> model.input_names, model(x).shape
        (['data'], (2, 4))
    """
    model = read_model(
        *locate(symbol_path, params_path), checked_reading(until, inference, pooling)
    )
    with mx.util.np_shape(model.numpy_shapes or mx.util.is_np_shape()):
        graph = with_float32_sums(model.inference_graph)
        block = ModelBlock(graph, model.params, model.inputs, ctx, model.read_labels)
    block.numpy_shapes = model.numpy_shapes
    block.input_dtypes = {k: model.input_dtypes[k] for k in model.inputs + model.read_labels}
    if is_plannable(graph):
        block.make_fast()
    block.state_names = model.states
    variants = model.pooling_variants()[1:]
    block.pooling_variant = with_float32_sums(variants[0].inference_graph) if variants else None
    return block
