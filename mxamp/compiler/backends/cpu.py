"""A CPU, with or without real bfloat16, and a bfloat16 graph that is saved for one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxamp._mxnet.arrays import Step
from mxamp.compiler.backends.interface import Backend, Platform
from mxamp.kernels import PORTABLE
from mxamp.kernels.interface import Kernels


@dataclass(frozen=True)
class Cpu(Backend):
    kernels: Kernels = PORTABLE
    has_bfloat16: bool = True
    rounds: bool = True
    fuses: bool = False
    has_amx: bool = False
    convolves_in_bfloat16: bool = False
    convolves_in_float32: bool = False
    passes_off: frozenset[str] = frozenset()
    platform = Platform.CPU

    def portable(self) -> Backend:
        return replace(self, kernels=PORTABLE)

    def conversion(self, source: str, via: str, target: str, is_activation: bool) -> list[Step]:
        # amp_cast reads oneDNN's layouts directly, and keeps no input for the backward pass.
        if is_activation and via == "bfloat16" and source != target:
            return [("amp_cast", {"dtype": target})]
        return self.kernels.conversion(source, via, target)


class SavedBfloat16(Backend):
    """For a graph that is handed to the user, whose shapes are not known."""

    platform = Platform.SAVED
    has_bfloat16 = True

    def portable(self) -> Backend:
        return self
