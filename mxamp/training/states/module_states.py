"""A Module's `.states` file: plain MXNet's, with one more entry that plain MXNet never looks at."""

from __future__ import annotations

import pickle
from collections.abc import Mapping

from mxamp._mxnet import NDArray
from mxamp._mxnet.trainers import ModuleParts
from mxamp._util.files import PathLike, atomic_path
from mxamp.casting.frontends.executors import watch_owner
from mxamp.casting.levels import restore_watches, saved_watches
from mxamp.errors import ModelFileError
from mxamp.optim.stock_states import copied_to, join_state, split_state
from mxamp.optim.updater import MasterUpdater
from mxamp.scaling.scaler import LossScaler
from mxamp.training.states import state_file

_KEY, _VERSION = "mxamp", 1


def save(parts: ModuleParts, scaler: LossScaler, path: PathLike) -> None:
    updater = parts.updater
    states, masters = dict(updater.states), updater.masters
    if updater.optimizer.multi_precision:
        states.update({i: join_state(updater.optimizer, states[i], masters[i]) for i in masters})
    states[_KEY] = {"version": _VERSION, "scaler": scaler.state_dict(), "masters": masters}
    states[_KEY]["measured"] = saved_watches([watch_owner(parts.executor_group)])
    with atomic_path(path) as scratch, open(scratch, "wb") as file:
        pickle.dump(states, file)


def load(parts: ModuleParts, scaler: LossScaler, path: PathLike) -> None:
    states, is_trainers = state_file.read(path)
    try:
        if is_trainers or not isinstance(states, dict):
            raise ValueError("it holds no Module's optimizer states")
        extra = states.pop(_KEY, None)
        if extra and extra["version"] > _VERSION:
            raise ValueError("it needs a newer mxamp")
        install(parts, states, extra["masters"] if extra else {})
    except ValueError as error:
        raise ModelFileError(f"{path} does not fit this Module: {error}") from error
    if extra:
        scaler.load_state_dict(extra["scaler"])
        restore_watches([watch_owner(parts.executor_group)], extra.get("measured", {}))


def install(
    parts: ModuleParts, saved: Mapping[int, object], masters: Mapping[int, NDArray] | None = None
) -> None:
    """Give the Module an updater with master weights, and with these states."""
    weights = [weight for devices in parts.executor_group.param_arrays for weight in devices]
    states, masters = {}, dict(masters or {})
    for index, state in saved.items():
        if index not in range(len(weights)):
            raise ValueError(f"it has a state {index!r} for {len(weights)} weights")
        own, master = split_state(parts.optimizer, index, state, weights[index].shape)
        states[index] = copied_to(own, weights[index].context)
        if master is not None:
            masters[index] = master
    updater = MasterUpdater(parts.optimizer)
    updater.restore(states, masters)
    parts.set_updater(updater)
