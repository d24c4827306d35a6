"""Lets MXNet 1.9 run on numpy 2 and on Python 3.12 and later, as it does on their predecessors.

Only MXNet's modules are changed, and for good: `deinit` must not leave MXNet broken. So none of
this is a patch of the runtime.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from mxamp._mxnet.modern import attributes, forking, names, promotion


@contextmanager
def removed_names() -> Iterator[None]:
    """For the time that MXNet is being imported."""
    with names.lent_to_numpy(), names.distutils_versions():
        yield


def adapt(mx: ModuleType) -> None:
    if names.IS_NUMPY_2:
        names.give_to(mx)
        attributes.write_plainly()
        promotion.restore(mx)
    if forking.WAS_THE_DEFAULT:
        forking.use_in(sys.modules["mxnet.gluon.data.dataloader"])
