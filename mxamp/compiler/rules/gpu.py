"""Where a GPU keeps float32. Each exception here is read from the operator's CUDA source."""

from __future__ import annotations

from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.registry import rule
from mxamp.compiler.rules.site import WIDE, Site
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten


@rule(
    *("_linalg_gemm", "_linalg_gemm2", "Crop", "LRN"),
    *("BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU"),
    on=Platform.GPU,
)
def _without_float16(site: Site) -> Lowering | None:
    return site.role and site.run_in(WIDE, "MXNet has no float16 kernel for it")


@rule("Convolution", "Convolution_v1", "Deconvolution", on=Platform.GPU)
def _convolution(site: Site) -> Lowering | None:
    is_safe = _uses_cudnn(site) and site.call.op != "Convolution_v1"
    if site.role and site.call.training and not is_safe:  # see convolution-inl.h
        return site.run_in(WIDE, "without cuDNN its gradients would be summed in float16")
    return None


@rule("BatchNorm", on=Platform.GPU)
def _batch_norm(site: Site) -> Lowering | None:
    if (
        site.role
        and site.call.training
        and not (_uses_cudnn(site) or site.flag("use_global_stats"))
    ):
        return site.run_in(WIDE, "without cuDNN its squares would overflow float16 at 256")
    return None


def _uses_cudnn(site: Site) -> bool:
    return site.backend.has_cudnn and not site.flag("cudnn_off")


def with_casts_apart_from_rectifiers(graph: Graph) -> Graph:
    """A GPU fuses neighbouring pointwise operators, and a fused ReLU or `clip` hides a NaN.

    A cast is pointwise too, so it would draw in one that runs by itself in float32. A copy that
    cannot be fused, and that MXNet makes in place, goes between the two (fused_op-inl.h).
    """

    def separate(_: Entry, node: Node) -> None:
        source = node.inputs[0].node if node.inputs else node
        pair = sorted((node, source), key=lambda each: each.op != "Cast")
        is_rectifier = pair[1].op in ("relu", "clip") or pair[1].attrs.get("act_type") == "relu"
        if pair[0].op == "Cast" and is_rectifier:
            copy = Node("_np_copy", f"{node.name}_apart", node.hidden_attrs, node.inputs)
            node.inputs = [Entry(copy)]

    return rewritten(graph, separate)
