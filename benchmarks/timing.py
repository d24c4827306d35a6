"""Timing contenders in turn, so that a change in the machine's load hits all of them alike."""

import io
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path
from typing import Any, NamedTuple, Optional

import numpy as np

Step = Callable[[], Any]  # has finished its work when it returns
Figures = dict[str, float]
TURN_SECONDS = 0.15
SPIN_SECONDS = 0.02  # how long the last contender's OpenMP threads may go on spinning


def chosen(wanted: Optional[list[str]], known: Collection[str]) -> list[str]:
    if wanted is None or wanted == ["all"]:
        return list(known)
    if unknown := [name for name in wanted if name not in known]:
        raise SystemExit(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    return wanted


def optional_passes() -> tuple[str, ...]:
    from mxamp.compiler.switches import OPTIONAL_PASSES

    return OPTIONAL_PASSES


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def alternate(
    steps: dict[str, Step], repeats: int, prepare: Callable[[str], object] = lambda _: None
) -> Figures:
    """Median milliseconds in this process, after warm-up. `prepare` is not timed."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats + 2):
        for name, step in steps.items():
            prepare(name)
            samples[name].append(seconds_of(step))
    return {name: float(np.median(each[2:])) * 1000 for name, each in samples.items()}


def check_agreement(results: dict[str, Any], tolerance: float) -> None:
    """Stop unless every contender has computed what the first one has."""
    (first, expected), *others = results.items()
    for name, result in others:
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        if not error < tolerance:
            raise SystemExit(f"{name} and {first} disagree: relative error {error:.3g}")


class Contender(NamedTuple):
    """It has a process of its own, since the switch wraps every Trainer of a process."""

    make_step: Callable[[], Step]  # is pickled, and its modules are imported before it is called
    dtype: Optional[str] = None  # of `mxamp run --amp`
    pass_off: str = ""


def side_by_side(
    contenders: dict[str, Contender], turns: int, pairs: int = 1
) -> dict[str, Figures]:
    """A process can be a tenth slower than its twin for all its life, hence several `pairs`.

    "speed" is that of the contender named mxamp over each, and "memory" its share of each one's.
    """
    runs = [_take_turns(contenders, turns) for _ in range(pairs)]
    return {
        name: {key: float(np.median([run[name][key] for run in runs])) for key in figures}
        for name, figures in runs[0].items()
    }


def beside_stock(makers: dict[str, Callable[[], Step]], options: Any, turns: int) -> dict[str, Any]:
    """Print a row for each unedited loop."""
    print(f"{'':32}{'stock ms':>9}{'mxamp':>9}{'speed':>9}{'memory':>9}")
    results = {}
    for name in chosen(options.only, makers):
        both = {"stock": Contender(makers[name]), "mxamp": Contender(makers[name], options.dtype)}
        results[name] = side_by_side(both, options.repeats or turns, options.pairs)
        stock, own = results[name].values()
        print(f"{name:32}{stock['ms']:9.2f}{own['ms']:9.2f}", end="")
        print(f"{stock['speed']:9.2f}{stock['memory']:9.2f}")
    return results


def _take_turns(contenders: dict[str, Contender], turns: int) -> dict[str, Figures]:
    context, pipes = multiprocessing.get_context("spawn"), {}

    def answer(name: str) -> Any:
        try:
            return pipes[name].recv()
        except EOFError:
            raise ChildProcessError(f"the process of {name} failed") from None

    def turn(name: str) -> Any:
        time.sleep(SPIN_SECONDS)
        pipes[name].send(True)
        return answer(name)

    with ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(theirs, contender))
            worker.start()
            theirs.close()
            stack.callback(_stop, worker, pipes[name])
        for name in pipes:  # nothing is timed until all have done their imports
            answer(name)
        firsts = {name: turn(name) for name in pipes}
        found = np.array([[turn(name) for name in pipes] for _ in range(turns)])
    times, peaks = dict(zip(pipes, found[..., 0].T)), dict(zip(pipes, found[-1, :, 1]))
    return {
        name: {
            **firsts[name],
            "ms": np.median(times[name]),
            "mb": peaks[name],
            "speed": np.median(times[name] / times["mxamp"]),
            "memory": peaks["mxamp"] / max(peaks[name], 1),
        }
        for name in pipes
    }


def _stop(worker: Any, pipe: Any) -> None:
    """It is asked first, so that it ends a DataLoader's workers."""
    with suppress(OSError):
        pipe.send(False)
    worker.join(10)
    worker.kill()


def _serve(pipe: Any, contender: Contender) -> None:
    multiprocessing.set_start_method("fork", force=True)  # as in a script
    if contender.pass_off:
        already = os.environ.get("MXAMP_PASSES_OFF")
        os.environ["MXAMP_PASSES_OFF"] = ",".join(filter(None, [already, contender.pass_off]))
    with ExitStack() as silence, ExitStack() as stack:
        if contender.dtype:
            from mxamp.tools.run import switched_on
            from mxamp.training.step.late import results

            stack.enter_context(switched_on(contender.dtype, (), None))
            results.listeners.append(_refuse_skip)
            stack.callback(silence.enter_context, redirect_stderr(io.StringIO()))  # its summary
        imports = _megabytes("VmRSS")
        pipe.send(None)
        if not pipe.recv():
            return
        step, start = contender.make_step(), time.perf_counter()
        result = step()
        first = {"first_s": time.perf_counter() - start}
        pipe.send(first | ({"result": result} if isinstance(result, float) else {}))
        while pipe.recv():
            times = [seconds_of(step)]
            while sum(times) < TURN_SECONDS:
                times.append(seconds_of(step))
            pipe.send((np.median(times) * 1000, _megabytes("VmHWM") - imports))


def _refuse_skip(result: Any) -> None:
    """A skipped step takes less time. Only the search for a loss scale has reason to skip."""
    if not result.applied and result.loss_scale == 1:
        raise SystemExit(f"a step was skipped: {result}")


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
