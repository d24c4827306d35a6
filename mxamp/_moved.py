"""Pickles name each class by its module. These are the places that released pickles name."""

from __future__ import annotations

import sys
from types import ModuleType, SimpleNamespace

from mxamp._util.mixins import _blank
from mxamp.convert.block import ModelBlock
from mxamp.optim.updater import MasterUpdater
from mxamp.training.step import outcome, statistics


class _FirstModelBlock(ModelBlock):
    """Becomes a ModelBlock as it is unpickled."""

    def __setstate__(self, state: dict[str, object]) -> None:
        state["pooling_variant"] = state.pop("older_reading")
        self.__dict__.update(state, _runners={})
        object.__setattr__(self, "__class__", ModelBlock)


_MOVED: dict[str, dict[str, object]] = {
    "mxamp._mixins": {"_blank": _blank},
    "mxamp.migration.block": {"ModelBlock": _FirstModelBlock},
    # A Trainer reads the scale of its gradients from these, and drops them.
    "mxamp.training.progress": dict.fromkeys(("Loan", "Progress", "Round"), SimpleNamespace),
    "mxamp.training.updater": {"MasterUpdater": MasterUpdater},
}


def register_old_modules() -> None:
    sys.modules["mxamp.training.outcome"] = outcome
    sys.modules["mxamp.training.statistics"] = statistics
    for name, members in _MOVED.items():
        sys.modules[name] = module = ModuleType(name, __doc__)
        vars(module).update(members)
