"""Saving and loading a Trainer's state. A load checks everything before it changes anything."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

from mxamp._mxnet import Block, NDArray, Optimizer, Parameter, Trainer, mx
from mxamp._mxnet.arrays import as_nd, converted, dense, save_arrays, scaled
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of, name_of
from mxamp._mxnet.gluon import parameters_by_path, stored_arrays, whole_value
from mxamp._mxnet.optimizers import move_counts
from mxamp._mxnet.trainers import TrainerParts
from mxamp._util.files import PathLike, atomic_path
from mxamp.casting.levels import restore_watches, saved_watches
from mxamp.casting.model import is_cast
from mxamp.errors import AmpError, ModelFileError
from mxamp.optim.adagrad import AdaGrad
from mxamp.optim.stock_states import State, arrays_in, copied_to, join_state, split_state
from mxamp.optim.updater import MasterUpdater
from mxamp.training.diagnosing import keep_in_float32
from mxamp.training.states import state_file
from mxamp.training.step.stepper import Stepper


def save_states(trainer: Trainer, stepper: Stepper, path: PathLike) -> None:
    stepper.catch_up()
    parts = TrainerParts(trainer)
    updater = parts.updaters[0] if parts.updaters else MasterUpdater(trainer.optimizer)
    masters = {index: _float32_value(parts, index) for index in updater.masters}
    content = {
        "parameters": [(param.name, param.shape) for param in parts.params],
        "optimizer": trainer.optimizer,
        "states": updater.states,
        "masters": masters,
        "scaler": stepper.scaler.state_dict(),
        "repaired": stepper.repaired,
        "measured": saved_watches(parts.params),
    }
    plain = {i: _plain_state(parts, trainer.optimizer, i, x) for i, x in updater.states.items()}
    arrays = arrays_in([*updater.states.values(), *masters.values(), *plain.values()])
    state_file.write(path, (plain, _plain_optimizer(parts, trainer.optimizer)), content, arrays)


def load_states(trainer: Trainer, stepper: Stepper, path: PathLike) -> None:
    stepper.catch_up()
    content, is_ours = state_file.read(path)
    try:
        if is_ours:
            _load_ours(trainer, stepper, content)
        else:
            _load_stock(trainer, stepper, content)
    except ValueError as error:
        raise ModelFileError(f"{os.fspath(path)} does not fit this Trainer: {error}") from error


def adopt_stock_states(parts: TrainerParts, optimizer: Optimizer, saved: dict[Any, Any]) -> None:
    """Install states that are laid out as MXNet's own Updater has them."""
    if not isinstance(optimizer, mx.optimizer.Optimizer):
        raise ValueError("it holds no optimizer")
    states, masters = {}, {}
    for index, state in saved.items():
        if index not in range(len(parts.params)):
            raise ValueError(f"it has a state {index!r} for {len(parts.params)} parameters")
        param = parts.params[index]
        if not stored_arrays(param):
            raise ValueError(f"{param.name} has no shape yet; load the parameters first")
        try:
            states[index], master = split_state(optimizer, index, state, param.shape)
        except ValueError as error:
            raise ValueError(f"{param.name}: {error}") from None
        if master is not None:
            masters[index] = master
    _install(parts, optimizer, states, masters, {})


def save_float32(block: Block, trainer: Trainer | Sequence[Trainer], path: PathLike) -> None:
    """Write the parameters of `block` at full precision, for a plain `load_parameters`.

    Args:
        block: A Gluon block, usually after `cast_model`.
        trainer: The wrapped Trainer, or a list of them, whose master weights are written in
            place of the low-precision parameters.
        path: The file, which is replaced atomically.

    Returns:
        None.

    Raises:
        AmpError: A Trainer is not wrapped.
        OSError: The file cannot be written.
        ValueError: The Trainers hold none of the block's parameters.

    Example:
        >>> net = mxamp.cast_model(mx.gluon.nn.Dense(1, in_units=1))
        >>> net.initialize()
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer(net.collect_params(), "sgd"))
        >>> mxamp.save_float32(net, trainer, "float32.params")
        >>> mx.nd.load("float32.params")["weight"].dtype.__name__
        'float32'
    """
    trainers = trainer if isinstance(trainer, Sequence) else [trainer]
    if not isinstance(block, mx.gluon.Block):
        raise TypeError(f"save_float32 takes a Gluon Block first, got {type(block).__name__}")
    for each in trainers:
        if not isinstance(each, mx.gluon.Trainer):
            raise TypeError(f"save_float32 takes a gluon.Trainer, got {type(each).__name__}")
        if not all(isinstance(updater, MasterUpdater) for updater in TrainerParts(each).updaters):
            raise AmpError("save_float32() was called before init_trainer() for this Trainer")
    owners = {id(p): (x, i) for x in map(TrainerParts, trainers) for i, p in enumerate(x.params)}
    arrays, params = {}, parameters_by_path(block)
    if params and not any(id(param) in owners for param in params.values()):
        raise ValueError("the Trainer given to save_float32 holds none of this block's parameters")
    for name, param in params.items():
        value = whole_value(param) if name_of(param.dtype) not in LOW else param.list_data()[0]
        if dtype_of(value) in LOW:
            owner = owners.get(id(param))
            value = _float32_value(*owner) if owner else converted(dense(value), FLOAT32)
        arrays[name] = value
    with atomic_path(path) as scratch:
        save_arrays(scratch, arrays)


def _float32_value(parts: TrainerParts, index: int) -> NDArray:
    updater, weights = parts.updaters[0], stored_arrays(parts.params[index])
    if not weights:
        return updater.masters[index]
    if index in updater.masters and dtype_of(weights[0]) in LOW:
        return updater.current_master(index, weights[0])
    return converted(dense(weights[0]), FLOAT32)


def _plain_state(parts: TrainerParts, optimizer: Optimizer, index: int, state: State) -> State:
    """As plain Gluon holds it. Without mxamp, the weights of `cast_model` are float32."""
    param, weights = parts.params[index], stored_arrays(parts.params[index])
    if not weights or dtype_of(weights[0]) != "float16" or is_cast(param):
        return state
    if optimizer.multi_precision:
        return join_state(optimizer, state, _float32_value(parts, index))
    return _typed_like(state, copy.copy(optimizer).create_state(index, as_nd(weights[0])))


def _typed_like(state: State, example: State) -> State:
    if isinstance(state, (tuple, list)):
        return type(state)(map(_typed_like, state, example))
    is_same = not isinstance(state, mx.nd.NDArray) or dtype_of(state) == dtype_of(example)
    return state if is_same else scaled(state, 1.0, dtype_of(example))


def _plain_optimizer(parts: TrainerParts, optimizer: Optimizer) -> Optimizer:
    """A copy for plain Gluon, of one of MXNet's own classes if that has the same formula."""
    plain: Any = copy.copy(optimizer)
    if type(plain) is AdaGrad and plain.eps_inside_sqrt and not plain.initial_accumulator_value:
        plain.__class__, plain.float_stable_eps = mx.optimizer.AdaGrad, plain.eps
    move_counts(plain, {}, [*parts.contexts, mx.cpu()])  # a kvstore may update on the CPU
    return cast(Optimizer, plain)


def _load_ours(trainer: Trainer, stepper: Stepper, content: dict[str, Any]) -> None:
    parts, scaler = TrainerParts(trainer), stepper.scaler
    place = _match(content["parameters"], parts.params)
    copy.copy(scaler).load_state_dict(content["scaler"])
    states, masters = (
        {place[index]: value for index, value in content[part].items()}
        for part in ("states", "masters")
    )
    _install(parts, content["optimizer"], states, masters, place, may_keep=True)
    scaler.load_state_dict(content["scaler"])
    stepper.scaler_is_default = False
    now = {name: parts.params[place[i]].name for i, (name, _) in enumerate(content["parameters"])}
    keep_in_float32(trainer, _renumbered(content.get("repaired", []), now))
    restore_watches(parts.params, {place[i]: x for i, x in content.get("measured", {}).items()})


def _renumbered(layers: Sequence[str], parameters: dict[str, str]) -> list[str]:
    """The layers' names in a model whose parameters have gone from the keys to the values."""
    prefixes = {"": ""}
    for names in parameters.items() if layers else ():
        prefixes.update(zip(*(accumulate(re.findall("[^_]*_", name)) for name in names)))
    longest = (max(filter(layer.startswith, prefixes), key=len) for layer in layers)
    return [prefixes[old] + layer[len(old) :] for layer, old in zip(layers, longest)]


def _load_stock(trainer: Trainer, stepper: Stepper, content: object) -> None:
    parts, present = TrainerParts(trainer), trainer.optimizer
    is_pair = isinstance(content, tuple) and len(content) == 2
    states, optimizer = cast(tuple[Any, Any], content if is_pair else (content, present))
    if not isinstance(states, dict) or not (states or is_pair):
        raise ValueError("it holds no optimizer states")
    # Gluon does not save the number of parameters; this is the only sign of a smaller model.
    # A script that did not wrap its Trainer cannot follow the remedy, so it gets Gluon's rule.
    for index, param in enumerate(() if stepper.is_implicit else parts.params):
        if states and index not in states and param.grad_req != "null":
            raise ValueError(
                f"it has no state for {param.name}. If that parameter was frozen or unused "
                "when the file was saved, call load_states before init_trainer."
            )
    adopt_stock_states(parts, optimizer, states)


def _match(saved: list[tuple[str, Any]], params: Sequence[Parameter]) -> dict[int, int]:
    """For each saved parameter, its place among `params`."""
    if len(saved) != len(params):
        raise ValueError(f"it is for {len(saved)} parameters, and here are {len(params)}")
    # Gluon numbers layers as they are made and sorts by name, so dense9, dense10 of one run
    # come in another order than dense0, dense1 of the next. Counting order is the same in both.
    lists = [[name for name, _ in saved], [param.name for param in params]]
    orders = [sorted(range(len(names)), key=lambda i: _counting_key(names[i])) for names in lists]
    stems = [[_counting_key(names[i])[::2] for i in order] for names, order in zip(lists, orders)]
    place = dict(zip(*orders)) if stems[0] == stems[1] else {i: i for i in range(len(saved))}
    for index, (name, shape) in enumerate(saved):
        param = params[place[index]]
        if not _may_equal(shape, param.shape):
            raise ValueError(f"its {name} has shape {shape}, and {param.name} has {param.shape}")
    return place


def _counting_key(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _may_equal(a: tuple[int, ...] | None, b: tuple[int, ...] | None) -> bool:
    """A deferred parameter has extents of 0 or -1."""
    if a is None or b is None:
        return True
    return len(a) == len(b) and all(x == y or min(x, y) <= 0 for x, y in zip(a, b))


def _install(
    parts: TrainerParts,
    optimizer: Optimizer,
    states: dict[int, Any],
    masters: dict[int, NDArray],
    place: dict[int, int],
    may_keep: bool = False,
) -> None:
    """With `may_keep`, nothing else holds the arrays, and their own device needs no copies."""
    contexts, updaters = parts.contexts, []
    for ctx in contexts:
        updaters.append(MasterUpdater(optimizer))
        updaters[-1].restore(
            {index: copied_to(state, ctx, may_keep) for index, state in states.items()},
            {index: copied_to(dense(master), ctx, may_keep) for index, master in masters.items()},
        )
    if contexts:
        move_counts(optimizer, place, contexts)
    optimizer.param_dict = dict(enumerate(parts.params))
    parts.set_updaters(optimizer, updaters)
