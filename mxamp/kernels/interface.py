"""What a kernel set offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import Step, run_steps
from mxamp._mxnet.descriptions import circumstances
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._util.agenda import Action
from mxamp.kernels.operators import Operators
from mxamp.kernels.rule import Hyperparameters, Rule, Tensor


class Scan(ABC):
    """Questions about a fixed list of arrays, whose contents may change. Each call waits."""

    @abstractmethod
    def all_finite(self, extra: Sequence[NDArray] = ()) -> bool:
        """Whether the arrays, and those in `extra`, hold no infinity and no NaN."""

    @abstractmethod
    def non_finite(self) -> list[int]:
        """The positions of the arrays that hold an infinity or a NaN."""

    @abstractmethod
    def sum_of_squares(self) -> float:
        """Summed in float64; not finite if any value is not."""


class Backup(NamedTuple):
    """Vectors, and one array that holds earlier values of them all, end to end."""

    arrays: Sequence[NDArray]
    sizes: Sequence[int]
    values: NDArray


class LossBatch(NamedTuple):
    losses: list[NDArray]
    # A copy of the smallest accumulating gradient, made just before the next pass. If it is all
    # zeros, the script has dropped this batch and those before it with `zero_grad`.
    witness: list[NDArray]


class StepChecks(NamedTuple):
    """What a guard needs to know of one step, besides its gradients."""

    batches: Sequence[LossBatch]  # a loss that is not finite skips the update too
    backups: Sequence[Backup]  # after a skip, each is restored if its vectors are not finite
    accumulating: Sequence[bool]  # a flag for each gradient; a skip zeroes those that accumulate


class Verdict(Protocol):
    """What a guard's latest check found."""

    array: NDArray  # the check writes it, so whatever waits for it waits for the check

    def has_begun(self) -> bool: ...

    def read(self) -> list[bool] | None:
        """Wait, and give a "not finite" flag for each gradient and then one for the losses.

        None if the check never ran, because an operator before it failed.
        """


class Guard(ABC):
    """An update that runs only if its gradients and losses are finite. Python does not wait."""

    verdict: Verdict

    @abstractmethod
    def can_make(self, checks: StepChecks) -> bool: ...

    @abstractmethod
    def actions(self, checks: StepChecks, hyperparameters: Hyperparameters) -> list[Action]:
        """One step, for an `Agenda`. The verdict of the step before must have been read."""


class Update(ABC):
    """A rule applied to a fixed list of tensors."""

    @abstractmethod
    def actions(self, hyperparameters: Hyperparameters) -> list[Action]:
        """One step, for an `Agenda`. A weight that the user has set wins over its master."""

    @abstractmethod
    def overflow_suspects(self) -> list[int]:
        """Positions that include each float16 weight that the last step left not finite. Waits."""

    def guard(self) -> Guard | None:
        """This update behind a check of its gradients, if these kernels have such a thing."""
        return None

    def note_masters_changed(self) -> None:  # noqa: B027 (most updates assume nothing about them)
        """Something else may have written to the master weights."""


class Kernels(ABC):
    name: str

    @abstractmethod
    def scan(self, arrays: Sequence[NDArray]) -> Scan: ...

    @abstractmethod
    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update: ...

    @abstractmethod
    def conversion(self, source: str, via: str, target: str) -> list[Step]:
        """The operators, with attributes, that take `source` through `via` to `target`.

        `via` is float16 or bfloat16, and each of the other two is `via` or float32.
        """

    @property
    def operators(self) -> Operators:
        return Operators.none("the native library was not built, or MXAMP_KERNELS turns it off")

    def signature(self, inputs: Sequence[NDArray]) -> Hashable:
        """A key that is equal only for calls in equal `circumstances`. It serves any device."""
        return circumstances(inputs)

    def has_failed(self, handles: Sequence[int]) -> bool | None:
        """Whether an operator that these arrays depend on has failed; None if it cannot be known.

        It waits for them, but neither raises nor clears the error.
        """
        return None

    def checksums(self, arrays: Sequence[NDArray]) -> list[int] | None:
        """A number for the contents of each dense array, if that can be had quickly. Waits.

        MXNet's own count of writes would miss those through memory that DLPack has shared.
        """
        return None

    def convert(self, array: NDArray, via: str, target: str, out: NDArray | None = None) -> NDArray:
        """Apply `conversion` to a dense array."""
        return run_steps(array, self.conversion(dtype_of(array), via, target), out)

    def adopt_weight(self, master: NDArray, weight: NDArray) -> None:
        """Where `weight` is not the rounding of `master`, the user set it: copy it there."""
        dtype = dtype_of(weight)
        wide = self.convert(weight, dtype, FLOAT32)
        unchanged = self.convert(master, dtype, FLOAT32)
        call("_equal", unchanged, wide, out=unchanged)
        call("where", unchanged, master, wide, out=master)
