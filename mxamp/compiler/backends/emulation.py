"""Another backend on any CPU: computed in float32, and rounded where that one holds low values."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxamp._mxnet.arrays import Step
from mxamp.compiler.backends.interface import Backend, Platform
from mxamp.kernels import PORTABLE
from mxamp.kernels.interface import Kernels


@dataclass(frozen=True)
class Emulation(Backend):
    device: Backend
    kernels: Kernels = PORTABLE
    platform = Platform.CPU
    is_emulation = True

    @property
    def dtype(self) -> str:
        return self.device.dtype

    def portable(self) -> Backend:
        return replace(self, kernels=PORTABLE)

    def conversion(self, source: str, via: str, target: str, is_activation: bool) -> list[Step]:
        return self.kernels.conversion(source, via, target)
