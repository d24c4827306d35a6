"""Libraries' models, unedited, under "fastest" beside stock MXNet. See docs/performance.md."""

import os
import tempfile
import threading
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mxamp  # noqa: F401

import mxnet as mx
from library_programs import PROGRAMS, quietly
from timing import beside_stock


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


def measure(options: Namespace) -> dict[str, Any]:
    os.environ["TQDM_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as folders:
        makers = {name: partial(next_step, name, folders) for name in PROGRAMS}
        return beside_stock(makers, options, turns=9)
