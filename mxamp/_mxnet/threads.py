"""Giving MXNet every physical core. It fixes its largest team as it is loaded (openmp.cc)."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mxamp._util.cpu import physical_cores

# Unlike OMP_NUM_THREADS, this leaves other libraries alone, and forked workers on one thread.
_LIMIT = "MXNET_OMP_MAX_THREADS"
# With these, the user has shared the cores out, or other workers may be using them.
_OTHER_PLANS = (
    *("OMP_NUM_THREADS", _LIMIT, "MXNET_CPU_WORKER_NTHREADS"),
    *("DMLC_ROLE", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
)


@contextmanager
def every_core() -> Iterator[None]:
    """For the first import of MXNet. No child process inherits the setting."""
    if "mxnet" in sys.modules or any(name in os.environ for name in _OTHER_PLANS):
        yield
        return
    cores = physical_cores()
    os.environ[_LIMIT] = str(cores)
    try:
        yield
    finally:
        del os.environ[_LIMIT]
    # With that variable, MXNet leaves this thread's own team at all logical processors.
    sys.modules["mxnet"].base._LIB.MXSetNumOMPThreads(cores)
