"""The backends, and the choice among them: a GPU, a CPU, and the emulation of either."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from mxamp._mxnet import Context
from mxamp._mxnet.dtypes import FASTEST
from mxamp._mxnet.runtime import is_built_with, onednn_bfloat16
from mxamp.compiler.backends.cpu import Cpu, SavedBfloat16
from mxamp.compiler.backends.emulation import Emulation
from mxamp.compiler.backends.gpu import Gpu
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.switches import passes_off
from mxamp.errors import AmpError
from mxamp.kernels import PORTABLE, kernels_for
from mxamp.kernels.interface import Kernels


class Backends(NamedTuple):
    """A device's backend for each low dtype, since the scopes inside one graph may differ."""

    float16: Backend
    bfloat16: Backend | None
    fastest: Backend | None = None  # None where that is float16

    def of(self, dtype: str) -> Backend:
        if dtype == FASTEST:
            return self.fastest or self.float16
        if dtype != "bfloat16":
            return self.float16
        if self.bfloat16 is None:
            raise AmpError("MXNet 1.9 has no bfloat16 operators on a GPU; use float16 there")
        return self.bfloat16

    @property
    def has_real_bfloat16(self) -> bool:
        return isinstance(self.bfloat16, Cpu)

    def has_own_convolutions(self, dtype: str) -> bool:
        cpu = self.of(dtype if dtype == FASTEST else "bfloat16")
        return cpu.convolves_in_bfloat16 and not cpu.kernels.operators.missing_products

    def with_own_convolutions(self) -> Backends:
        """For a graph on which "fastest" would lose with MXNet's bfloat16 convolutions."""
        cpu = self.fastest
        if not (isinstance(cpu, Cpu) and cpu.has_bfloat16) or "channels-last" in cpu.passes_off:
            return self
        return (
            self if cpu.fuses else self._replace(fastest=replace(cpu, convolves_in_bfloat16=True))
        )

    def portable(self) -> Backends:
        bfloat16, fastest = (each and each.portable() for each in self[1:])
        return Backends(self.float16.portable(), bfloat16, fastest)

    def one_by_one(self) -> Backends:
        """For running each of a model's own operators by itself, on arrays that numpy can read."""
        if not self.has_real_bfloat16:
            return self._replace(fastest=self.fastest and self.fastest.portable())
        return cpu_backends()._replace(fastest=cpu_backends().bfloat16)

    def for_fusion(self) -> Backends:
        bfloat16, fastest = (replace(x, fuses=True) if isinstance(x, Cpu) else x for x in self[1:])
        return Backends(self.float16, bfloat16, fastest)


# For graphs that are handed to the user.
SAVED = Backends(Gpu(), SavedBfloat16())


def backends_for(ctx: Context) -> Backends:
    if ctx.device_type == "gpu":
        return Backends(Gpu(is_built_with("CUDNN")), None)
    return cpu_backends(
        kernels_for(ctx), bfloat16_choice()[0], onednn_bfloat16().has_amx, passes_off()
    )


@cache
def cpu_backends(
    kernels: Kernels = PORTABLE,
    real_bfloat16: bool = False,
    has_amx: bool = False,
    off: frozenset[str] = frozenset(),
) -> Backends:
    own_images = "channels-last" not in off
    has_amx = has_amx and real_bfloat16 and own_images
    cpu = Cpu(
        kernels, real_bfloat16, has_amx=has_amx, convolves_in_bfloat16=has_amx, passes_off=off
    )
    bfloat16 = cpu if real_bfloat16 else Emulation(Cpu(), kernels)
    fastest = replace(cpu, rounds=False, convolves_in_float32=own_images and not real_bfloat16)
    return Backends(Emulation(Gpu(), kernels), bfloat16, fastest)


def bfloat16_choice() -> tuple[bool, str]:
    """Whether bfloat16 is real on this CPU and not emulated, and why."""
    forced = os.environ.get("MXAMP_BFLOAT16", "")
    if forced not in ("", "real", "emulated"):
        raise AmpError(f"MXAMP_BFLOAT16 must be 'real' or 'emulated', got {forced!r}")
    support = onednn_bfloat16()
    if forced == "real" and not support.runs:
        raise AmpError(f"MXAMP_BFLOAT16=real, but {support.reason}")
    if forced:
        return forced == "real", f"forced by MXAMP_BFLOAT16; {support.reason}"
    return support.is_fast, support.reason
