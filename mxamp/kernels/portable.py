"""The kernels built from MXNet's own operators. They run on every device."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.arrays import Step, cast_steps
from mxamp.kernels.interface import Kernels, Scan, Update
from mxamp.kernels.portable_scan import PortableScan
from mxamp.kernels.portable_update import PortableUpdate
from mxamp.kernels.rule import Rule, Tensor


class PortableKernels(Kernels):
    name = "portable"

    def is_gpu(self, ctx: Context) -> bool:
        """Whether to queue as few operators as possible: on a GPU each ends in a stream wait."""
        return bool(ctx.device_type == "gpu")

    def scan(self, arrays: Sequence[NDArray]) -> Scan:
        return PortableScan(arrays, self.is_gpu)

    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update:
        is_gpu = bool(tensors) and self.is_gpu(tensors[0].weight.context)
        return PortableUpdate(self, rule, tensors, is_gpu)

    def conversion(self, source: str, via: str, target: str) -> list[Step]:
        legs = [(source, via), (via, target)]
        steps = [step for a, b in legs if a != b for step in cast_steps(a, b)]
        if via == "bfloat16" and source == target and mx.is_np_shape():
            # A product may be a scalar here, and amp_cast needs at least one axis.
            return [("expand_dims", {"axis": "0"}), *steps, ("_np_squeeze", {"axis": "0"})]
        return steps
