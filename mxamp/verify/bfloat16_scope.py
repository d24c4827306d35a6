"""The arithmetic of a model inside `autocast("bfloat16")`, whichever CPU serves it."""

from __future__ import annotations

from collections.abc import Mapping

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp.compiler import rules
from mxamp.compiler.backends import cpu_backends
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Lowering
from mxamp.compiler.options import Options
from mxamp.compiler.passes.folding import with_batch_norm_folded, without_copies
from mxamp.compiler.passes.lower import CastPass
from mxamp.compiler.pipeline import lowered
from mxamp.compiler.policy import Policy, Role
from mxamp.compiler.rules.site import ROUNDED, Site
from mxamp.convert.casts import without_added_casts
from mxamp.convert.planning import with_uncast_inputs
from mxamp.graph.ir import Graph, Node
from mxamp.graph.running import shapes_of
from mxamp.kernels import kernels_for

Arrays = Mapping[str, NDArray]


def in_bfloat16_scope(graph: Graph, params: Arrays, inputs: Arrays) -> Graph:
    """An emulation of a converted graph, as a block runs it there."""
    options = Options(
        Policy("bfloat16"),
        cpu_backends(kernels_for(mx.cpu())),
        sparse={name for name, array in params.items() if is_sparse(array)},
        training=False,
        shapes=shapes_of({**inputs, **params}),
        parameters=params,
    )
    plain = with_uncast_inputs(without_added_casts(graph), inputs)
    return lowered(plain, options, _RoundingEveryProduct).graph


def folded_in_bfloat16_scope(graph: Graph, params: Arrays, inputs: Arrays) -> Graph:
    """The same as `load_model` runs it, which folds BatchNorm into the weights that it rounds."""
    folded = with_batch_norm_folded(without_copies(without_added_casts(graph)), params)
    return in_bfloat16_scope(folded, params, inputs)


class _RoundingEveryProduct(CastPass):
    """A product that stays float32 here may go low at another batch size, or on another CPU."""

    def _lower(self, node: Node, backend: Backend, policy: Policy, call: Call) -> Lowering:
        site = Site(backend, policy, call)
        if site.role is not Role.LOW or any(operand.is_sparse for operand in call.operands):
            return super()._lower(node, backend, policy, call)
        return rules.repaired(backend, policy, call, site.run_in(ROUNDED, "it may be rounded"))
