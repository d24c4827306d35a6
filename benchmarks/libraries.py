"""Libraries' models, unedited, under "fastest" beside stock MXNet. See docs/performance.md."""

import argparse
import os
import tempfile
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from side_by_side import HEADING, compare  # isort: skip (first, since it sets the threads)

from mxamp.tools.info import facts

import mxnet as mx
from library_programs import PROGRAMS, quietly


def next_step(name: str, folders: str) -> Callable[[], None]:
    """The library's own loop runs in a thread, which stops after each step of its Trainer."""
    may_go, has_stepped = threading.Semaphore(0), threading.Semaphore(0)
    plain = mx.gluon.Trainer.step

    def step(*args: object, **kwargs: object) -> object:
        result = plain(*args, **kwargs)
        mx.nd.waitall()
        has_stepped.release()
        may_go.acquire()
        return result

    def train() -> None:
        may_go.acquire()
        try:
            quietly(PROGRAMS[name], Path(tempfile.mkdtemp(dir=folders)))
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # nothing else would wake the thread that waits for a step

    mx.gluon.Trainer.step = step
    threading.Thread(target=train, daemon=True).start()
    return lambda: (may_go.release(), has_stepped.acquire())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--dtype", default="fastest")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    print("\n".join(f"{label}: {value}" for label, value in facts()))
    print(f"\n{'':32}{HEADING}")
    with tempfile.TemporaryDirectory() as folders:
        for name in options.only:
            result = compare(partial(next_step, name, folders), options.dtype, options.turns)
            print(f"{name:32}{result}", flush=True)


if __name__ == "__main__":
    main()
