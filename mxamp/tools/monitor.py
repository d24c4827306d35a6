"""`Monitor`: an observer of steps that writes the record of a run."""

from __future__ import annotations

import atexit
import logging
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import at_least_float32, stored_values
from mxamp._mxnet.operators import call
from mxamp._util.files import PathLike
from mxamp.casting import scope
from mxamp.casting.usage import Usage
from mxamp.numerics.formats import FORMATS
from mxamp.numerics.ranges import Range
from mxamp.report.run_record import (
    FORMAT_VERSION,
    GradientSample,
    Line,
    append_line,
    check_appendable,
    write_page,
)
from mxamp.scaling.schedule import checked
from mxamp.training.loop import Trained, steppers_of
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.stepper import Stepper, all_steppers

_VALUES_SAMPLED = 4096  # of each parameter
_EXPONENT_BIAS = 127


@dataclass
class _Watched:
    name: str
    steps_to_sample: int = 0
    written_scale: float | None = None
    unwritten: Line | None = None  # the latest step


class Monitor:
    """Records the loss scale, the skips, and samples of each parameter's gradient.

    It appends JSON lines to a `.jsonl` file as it goes. `close`, the end of a `with` block or the
    end of the program makes an HTML page of them. A later failure to write, as on a full disk,
    gives one `RuntimeWarning`, and the run goes on.

    Args:
        trainer: A wrapped Trainer or Module, or a list of them. None watches all of them.
        path: The page. The record has the same name, ending in `.jsonl`.
        every: Steps from one sample of the gradients to the next.

    Attributes:
        close(): Stops recording, and writes the page.
        write_page(path): A static method that makes the page of a run that was killed.

    Raises:
        AmpError: A Trainer is not wrapped.
        OSError: The record cannot be opened, or another kind of file has its name.
        ValueError: `every` is not positive.

    Example:
        >>> weight = mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer([weight], "sgd"))
        >>> with mxamp.Monitor(trainer, "run.html"):
        ...     _ = mxamp.run_step(trainer, lambda: weight.data() * 3, batch_size=1)
        >>> import json, pathlib
        >>> json.loads(pathlib.Path("run.jsonl").read_text())["gradients"]["w"]["histogram"]
        {'17': 1}
    """

    def __init__(
        self, trainer: Trained | None = None, path: PathLike = "mxamp-run.html", every: int = 100
    ) -> None:
        self._every = checked("every", every, int, lambda n: n >= 1, "a whole number, 1 or more")
        self._lists = [all_steppers.observers]
        if trainer is not None:
            steppers = steppers_of(trainer, "Monitor", takes_modules=True, share_scaler=False)
            self._lists = [stepper.observers for stepper in steppers]
        self._path, self._process = Path(path).absolute(), os.getpid()
        self._watched: weakref.WeakKeyDictionary[Stepper, _Watched] = weakref.WeakKeyDictionary()
        self._all_watched: list[_Watched] = []
        if self._path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give the page a file name")
        check_appendable(self._path.with_suffix(".jsonl"))
        self._file = open(self._path.with_suffix(".jsonl"), "a+b", buffering=0)  # noqa: SIM115
        self._has_warned = False
        for observers in self._lists:
            observers.append(self._observe)
        atexit.register(self.close)

    def close(self) -> None:
        if self._file.closed or os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        for observers in self._lists:
            observers.remove(self._observe)
        with self._failure_reported(), self._file:
            for watched in self._all_watched:
                self._write(watched)
        with self._failure_reported():
            usage = scope.process.observer  # `mxamp run` has one
            _write_page(self._path, usage if isinstance(usage, Usage) else None)

    @staticmethod
    def write_page(path: PathLike) -> None:
        _write_page(path, None)

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _failure_reported(self) -> Iterator[None]:
        """Watching a run must never end it, nor replace the exception that did."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"the report {self._path} will be incomplete: {error}"
                try:
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
                except RuntimeWarning:  # the program has made warnings errors
                    logging.getLogger("mxamp").warning(message)

    def _observe(self, stepper: Stepper, result: StepResult) -> None:
        with self._failure_reported():
            self._record(stepper, result)

    def _record(self, stepper: Stepper, result: StepResult) -> None:
        watched = self._watched.get(stepper)
        if watched is None:
            watched = self._watched[stepper] = _Watched(f"trainer {len(self._all_watched) + 1}")
            self._all_watched.append(watched)
        scales = result.loss_scale, stepper.scaler.loss_scale
        line = watched.unwritten = Line(
            format_version=FORMAT_VERSION,
            trainer=watched.name,
            step=stepper.scaler.steps,
            skipped_steps=stepper.scaler.skipped_steps,
            # A batch that no scale could save was last tried at one that the run never took up.
            loss_scale=result.loss_scale if result.applied else max(scales),
            reason=result.reason,
        )
        watched.steps_to_sample -= 1
        if result.applied and watched.steps_to_sample <= 0:
            watched.steps_to_sample = self._every
            line["dtype"] = dtype = "float16" if scope.process.has_recorded_float16 else "bfloat16"
            line["gradients"] = {
                entry.name: _sample(first.array, result.loss_scale / first.scale, dtype)
                for entry in stepper.gradients().entries
                for first in entry.gradients[:1]
            }
        if "gradients" in line or result.reason or result.loss_scale != watched.written_scale:
            self._write(watched)

    def _write(self, watched: _Watched) -> None:
        if line := watched.unwritten:
            watched.unwritten, watched.written_scale = None, line["loss_scale"]
            append_line(self._file, line)


def _write_page(path: PathLike, usage: Usage | None) -> None:
    page = Path(path).with_suffix(".html") if Path(path).suffix == ".jsonl" else Path(path)
    write_page(page.with_suffix(".jsonl"), page, usage)


def _sample(gradient: NDArray, factor: float, dtype: str) -> GradientSample:
    values = Range(dtype)
    if (stored := stored_values(gradient)).size:
        flat = at_least_float32(stored).reshape(-1)
        if (stride := flat.size // _VALUES_SAMPLED | 1) > 1:  # odd, to reach every column
            flat = call("slice", flat, begin=(0,), end=(flat.size,), step=(stride,))
        values.add(flat.asnumpy() * factor)
    summary, count = values.summary(), max(values.count, 1)
    others = int(values.exponent_counts.sum())
    zeros = values.count - others - values.non_finite
    return GradientSample(
        count=values.count,
        zero_share=zeros / count,
        underflow_share=_flushed(values, zeros, others, dtype) / count,
        histogram=summary["histogram"] if summary else {},
    )


def _flushed(values: Range, zeros: int, others: int, dtype: str) -> float:
    """A flushed value looks like any zero, so their number is judged from the smallest survivors.

    If the values are spread evenly near zero, about as many are lost as the lowest power of two
    holds. The more of all survivors lie in the lowest two, the more lie below them.
    """
    limits = FORMATS[dtype]
    lowest = limits.min_exponent - limits.bits + 1 + _EXPONENT_BIAS
    if lowest < 0:  # the format has float32's range
        return 0.0
    at_edge, near_edge = (int(values.exponent_counts[: lowest + n].sum()) for n in (1, 2))
    return zeros if near_edge == others else min(zeros, at_edge / (1 - near_edge / others))
