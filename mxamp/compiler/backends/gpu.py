"""Real float16 on a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from mxamp.compiler.backends.interface import Backend, Platform


@dataclass(frozen=True)
class Gpu(Backend):
    has_cudnn: bool = True
    platform = Platform.GPU
    runs_on_cpu = False

    def portable(self) -> Backend:
        return self
