"""A graph in which onnxruntime's CPU provider has to round to float16 after each node.

That provider has few float16 kernels. It computes a whole run of such nodes in float32, which hides
an overflow that a GPU would have. It does have a float16 Identity, so one after each node ends the
run. It takes two, since a single float16 node between widened ones is widened as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from mxamp.export.builder import Builder, OnnxNode


def rounding_after_each_node(source: Builder) -> Builder:
    """Run the result without optimizations, which would take the Identity nodes out again."""
    builder = source.copy()
    builder.nodes = _separated(builder, builder.nodes)
    return builder


def _separated(builder: Builder, nodes: Sequence[OnnxNode]) -> list[OnnxNode]:
    result = []
    for node in nodes:
        bodies = {k: x._replace(nodes=_separated(builder, x.nodes)) for k, x in node.bodies.items()}
        computed = [builder.unique(name) for name in node.outputs]
        result.append(OnnxNode(node.op, node.inputs, computed, {**node.attrs, **bodies}))
        for first, last in zip(computed, node.outputs):
            between = builder.unique(last)
            result.append(OnnxNode("Identity", [first], [between], {}))
            result.append(OnnxNode("Identity", [between], [last], {}))
    return result
