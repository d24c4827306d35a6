"""Wrapping the Trainers and Modules that nobody passes to `init_trainer` or `init_module`."""

from __future__ import annotations

import gc
from typing import Any, Callable, cast

from mxamp._mxnet import Module, Trainer, mx
from mxamp._mxnet.dtypes import name_of
from mxamp._mxnet.patches import leaves
from mxamp._mxnet.patches.hooks import around
from mxamp._mxnet.trainers import ModuleParts, TrainerParts
from mxamp._util.files import PathLike
from mxamp._util.runtime import Patch, runtime
from mxamp.casting import control
from mxamp.casting.frontends import executors
from mxamp.casting.model import is_cast
from mxamp.training import advice
from mxamp.training.module import init_module
from mxamp.training.trainer import AmpTrainer
from mxamp.training.wrapping import wrap

Method = Callable[..., object]
_MODULES = (mx.mod.Module, mx.mod.BucketingModule)
# These keep no square of a gradient and add no epsilon, either of which float16 would lose.
_FIT_FOR_FLOAT16 = (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.Signum)


def wrap_everything() -> None:
    """Wrap the Trainers and Modules that exist now, and those that are made until `deinit`."""
    if runtime.is_installed(_AUTOMATIC):
        return
    gc.collect()
    kinds = (mx.nd.NDArray, mx.gluon.Trainer, *_MODULES)
    alive = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    modules = [each for each in alive if isinstance(each, _MODULES)]
    buckets = [x for each in modules for x in ModuleParts(each).workers if x is not each]
    for each in alive:
        if isinstance(each, mx.gluon.Trainer) and hasattr(each, "_kvstore_params"):
            _wrap_trainer(each)
        elif isinstance(each, _MODULES) and each.binded and not any(each is x for x in buckets):
            _wrap_module(each)
    runtime.hold(_AUTOMATIC)
    leaves.adopt(alive)


def _wrap_trainer(trainer: Trainer) -> None:
    if not isinstance(trainer, AmpTrainer):
        TrainerParts(trainer).update_on_worker()
        wrap(trainer).is_implicit = True


def _wrap_module(module: Module) -> Any:
    if not hasattr(module, "mxamp_stepper"):
        cast(Any, init_module(module)).mxamp_stepper.is_implicit = True
    return module


def _construct(plain: Method, trainer: Trainer, *args: object, **kwargs: object) -> None:
    plain(trainer, *args, **kwargs)
    _wrap_trainer(trainer)


def _bind(plain: Method, module: Module, *args: object, **kwargs: object) -> object:
    if executors.is_scaling_gradients():  # it is wrapped, or is a bucket of one that is
        return plain(module, *args, **kwargs)
    with _wrap_module(module).casting():
        return plain(module, *args, **kwargs)


def _wrap_if_unfit(trainer: Trainer) -> bool:
    """A plain Trainer keeps its optimizer's states in the dtype of the weights."""
    if isinstance(trainer, AmpTrainer) or "_amp_loss_scaler" in vars(trainer):
        return False
    dtypes = {name_of(param.dtype) for param in TrainerParts(trainer).params if is_cast(param)}
    if trainer.optimizer.multi_precision or isinstance(trainer.optimizer, _FIT_FOR_FLOAT16):
        dtypes.discard("float16")
    if dtypes:
        _wrap_trainer(trainer)
    return bool(dtypes)


def _reduce(plain: Method, trainer: Trainer) -> object:
    _wrap_if_unfit(trainer)
    return plain(trainer)


def _step(plain: Method, trained: Trainer | Module, *args: object, **kwargs: object) -> object:
    advice.before_step()
    if isinstance(trained, mx.gluon.Trainer):
        _wrap_if_unfit(cast(Trainer, trained))
    return plain(trained, *args, **kwargs)


def _load_states(plain: Method, trainer: Trainer, fname: PathLike) -> None:
    (AmpTrainer.load_states if _wrap_if_unfit(trainer) else plain)(cast(AmpTrainer, trainer), fname)


_AUTOMATIC = Patch(
    lambda: [
        around(mx.gluon.Trainer, "__init__", _construct),
        *(around(kind, "bind", _bind) for kind in _MODULES),
    ]
)
runtime.put_beneath(
    control.HOOKS,
    Patch(
        lambda: [
            around(mx.gluon.Trainer, "allreduce_grads", _reduce),
            around(mx.gluon.Trainer, "step", _step),
            around(mx.gluon.Trainer, "update", _step),
            around(mx.gluon.Trainer, "load_states", _load_states),
            around(mx.mod.Module, "update", _step),
        ]
    ),
)
