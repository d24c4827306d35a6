"""One training loop in two processes that take turns: as it is, and under the switch.

The switch wraps every Trainer of a process, so the two cannot share one.
"""

import io
import multiprocessing
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from typing import Any, NamedTuple

# MXNet reads this on import, and by default takes only half of the cores.
if "BENCH_DEFAULT_THREADS" not in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))

from mxamp.tools.run import switched_on

import numpy as np
from whole_step import peak_mb

TURN_SECONDS = 0.15


class Result(NamedTuple):
    stock_ms: float
    switch_ms: float
    speedup: float  # the median over the pairs of turns
    memory: float  # the switch's peak over stock's

    def __str__(self) -> str:
        times = f"{self.stock_ms:9.2f}{self.switch_ms:9.2f}"
        return f"{times}{self.speedup:9.2f}{self.memory:9.2f}"


HEADING = f"{'stock ms':>9}{'switch':>9}{'speed':>9}{'memory':>9}"


def serve(pipe: Any, make_step: Callable[[], Callable[[], None]], dtype: str) -> None:
    """`switched_on` is what `mxamp run --amp` does. Its summary is dropped."""
    with ExitStack() as silence, switched_on(dtype or None, (), None):
        step = make_step()
        while pipe.recv():
            times = [time.perf_counter()]
            while times[-1] - times[0] < TURN_SECONDS:
                step()
                times.append(time.perf_counter())
            pipe.send((np.median(np.diff(times)) * 1000, peak_mb()))
        silence.enter_context(redirect_stderr(io.StringIO()))


def compare(
    make_step: Callable[[], Callable[[], None]], dtype: str, turns: int, pairs: int = 1
) -> Result:
    """`make_step` is pickled, and returns a function that finishes one step.

    A process can be a tenth slower than its twin for all its life, so short steps need many pairs.
    """
    return Result(*np.median([compare_once(make_step, dtype, turns) for _ in range(pairs)], axis=0))


def compare_once(make_step: Callable[[], Callable[[], None]], dtype: str, turns: int) -> Result:
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    for each in ("", dtype):
        ours, theirs = context.Pipe()
        workers.append(context.Process(target=serve, args=(theirs, make_step, each), daemon=True))
        workers[-1].start()
        theirs.close()
        pipes.append(ours)

    def turn(pipe: Any) -> tuple[float, float]:
        time.sleep(0.02)  # lets the other's OpenMP threads stop spinning
        pipe.send(True)
        return pipe.recv()

    found = np.array([[turn(pipe) for pipe in pipes] for _ in range(turns + 2)][2:])
    for pipe, worker in zip(pipes, workers):
        pipe.send(False)
        worker.join()
    (stock, switch), peaks = found[..., 0].T, found[-1, :, 1]
    return Result(
        np.median(stock), np.median(switch), np.median(stock / switch), peaks[1] / peaks[0]
    )
