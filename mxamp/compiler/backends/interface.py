"""What a device is to the lowering rules: its platform, its operators and its conversions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum

from mxamp._mxnet.arrays import Step
from mxamp._mxnet.dtypes import FLOAT32, LOW
from mxamp.compiler.lowering import ValueType, stored
from mxamp.kernels import PORTABLE
from mxamp.kernels.interface import Kernels


class Platform(Enum):
    """The table of rules has a column for each."""

    GPU = "GPU"
    CPU = "CPU"
    SAVED = "a saved bfloat16 graph"


class Backend(ABC):
    platform: Platform
    runs_on_cpu = True
    is_emulation = False
    kernels: Kernels = PORTABLE
    has_cudnn = False
    has_bfloat16 = False
    has_amx = False  # only oneDNN 3 can use it; MXNet's bfloat16 products are then the slowest
    convolves_in_bfloat16 = False  # by mxamp's kernels, on images that have their channels last
    convolves_in_float32 = False  # by mxamp's kernels, where no layer can be in bfloat16
    rounds = True  # False leaves a layer in float32 wherever low precision would not be faster
    passes_off: frozenset[str] = frozenset()
    fuses = False  # the graph is going to be fused for inference

    @property
    def dtype(self) -> str:
        return "float16" if self.platform is Platform.GPU else "bfloat16"

    @abstractmethod
    def portable(self) -> Backend:
        """The same backend on MXNet's own operators alone."""

    def conversion(self, source: str, via: str, target: str, is_activation: bool) -> list[Step]:
        """The operators that take `source` through the low dtype `via` to `target`.

        `is_activation` promises a computed value of one to five axes that is not empty, and that
        neither comes from a reshape nor goes into one.
        """
        # Unlike amp_cast, Cast survives saving and `grad_req='add'`.
        return [("Cast", {"dtype": b}) for a, b in ((source, via), (via, target)) if a != b]

    def steps(self, have: ValueType, want: ValueType, is_activation: bool = False) -> list[Step]:
        """The operators that turn a value held as `have` into `want`."""
        if have.storage == want.storage and want.precision in (FLOAT32, have.precision):
            return []
        if have.storage in LOW and want.precision not in (FLOAT32, have.storage):
            wide = stored(FLOAT32)
            return self.steps(have, wide, is_activation) + self.steps(wide, want, is_activation)
        via = have.storage if have.storage in LOW else want.precision
        return self.conversion(have.storage, via, want.storage, is_activation)


def before_reshape(steps: list[Step], has_shape: bool) -> list[Step]:
    """`steps`, safe for a gradient that is a view with other axes than its oneDNN array.

    amp_cast fails on that. A slice of everything gives it a plain copy, in the backward pass too.
    No shape is inferred backwards through a slice, so a value that awaits its shape gets a Cast.
    """
    if steps and steps[-1][0] == "amp_cast":
        whole = "slice_axis", {"axis": "0", "begin": "0", "end": "None"}
        return [*steps, whole if has_shape else ("Cast", steps[-1][1])]
    return steps
