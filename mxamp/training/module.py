"""`init_module`: the Stepper's adapter for Module and BucketingModule."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, count
from typing import TYPE_CHECKING, Any, TypeVar, cast

from mxamp._mxnet import Module, NDArray, mx
from mxamp._mxnet.arrays import assign, is_sparse, scaled
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.trainers import ModuleParts
from mxamp._util.agenda import Action, Agenda
from mxamp._util.callers import is_result_dropped
from mxamp._util.files import PathLike
from mxamp._util.mixins import Mixin, mix_in, original_class, overrides
from mxamp._util.signals import signals_deferred
from mxamp.casting import loss_layers, scope
from mxamp.casting.control import excluding, precision
from mxamp.casting.exclusion import Excluded, Exclusion, as_list
from mxamp.casting.frontends import executors
from mxamp.compiler.passes import loss_scaling
from mxamp.errors import AmpError
from mxamp.graph.ir import Graph
from mxamp.kernels.interface import StepChecks
from mxamp.optim.updater import GuardedUpdate, MasterUpdater
from mxamp.scaling.scaler import LossScaler
from mxamp.training import advice, reduction
from mxamp.training.overrides import tracked_updates
from mxamp.training.states import module_states
from mxamp.training.step.backward import Mark, Pass, run_passes
from mxamp.training.step.carried import follower
from mxamp.training.step.failures import errors, fail_steps
from mxamp.training.step.gradients import Gradient, Gradients, Mask, Trainable
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.stages import Idle
from mxamp.training.step.statistics import Statistics, is_statistic
from mxamp.training.step.stepper import Stepper, open_group
from mxamp.training.step.unseen import UnseenPass
from mxamp.training.wrapping import check_scaler, fit_to_precision

import numpy

AnyModule = TypeVar("AnyModule", bound=Module)
_Module: Any = mx.mod.Module if TYPE_CHECKING else object


def init_module(
    module: AnyModule, scaler: LossScaler | None = None, exclude: Excluded = ()
) -> AnyModule:
    """Give a Module or BucketingModule casting, loss scaling, skipping and master weights.

    It runs in the precision in force now, or else float16. Its symbol and checkpoints stay plain
    MXNet's.

    Args:
        module: It is changed in place: it gains `loss_scaler`, and `update` returns a `StepResult`.
        scaler: By default `LossScaler()`, or a fixed scale of 1 under bfloat16.
        exclude: Layer names or `*` patterns that stay float32, besides those in force now.

    Returns:
        `module`.

    Raises:
        AmpError: Its optimizer is on a kvstore already.
        TypeError: An argument is of another type.
        ValueError: An excluded name fits no layer.

    Example:
        >>> scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2)
        >>> module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
        >>> module = mxamp.init_module(module, mxamp.LossScaler(1024))
        >>> module.fit(mx.io.NDArrayIter(mx.nd.ones((4, 3)), mx.nd.ones(4), 2), num_epoch=1)
        >>> module.loss_scaler.steps
        2
    """
    if not isinstance(module, (mx.mod.Module, mx.mod.BucketingModule)):
        kind = type(module).__name__
        raise TypeError(f"init_module takes a Module or BucketingModule, got {kind}")
    check_scaler(scaler)
    if exclusion := Exclusion(exclude):
        if not all(isinstance(item, str) for item in as_list(exclude)):
            raise TypeError("a Module has no Blocks; exclude its layers by name")
        exclusion.nodes_in(Graph.from_symbol(ModuleParts(module).symbol()))
        if complaint := exclusion.complaint():
            raise ValueError(complaint)
    if not isinstance(module, _AmpModule):
        if ModuleParts(module).has_kvstore:
            raise AmpError("with a kvstore, call init_module() before init_optimizer() or fit()")
        mix_in(module, _AmpModule)
        cast(_AmpModule, module).start_stepper(exclusion)
    else:
        cast(_AmpModule, module).mxamp_stepper.keep_up()
        if exclusion:
            cast(_AmpModule, module).recast(exclusion)
    if scaler is not None:
        cast(_AmpModule, module).loss_scaler = scaler
    return module


class _AmpModule(Mixin, _Module):
    _errors_at_forward = 0

    def start_stepper(self, exclusion: Exclusion) -> None:
        policy = scope.current_policy()
        self._dtype, self._input_scale = policy.dtype if policy else "float16", 1.0
        self._exclusions, self._target = scope.thread.exclusions, _Target(self)
        self.mxamp_stepper = Stepper(self._target, LossScaler())
        fit_to_precision(self.mxamp_stepper.scaler, [self._dtype])
        self.recast(exclusion)
        if self.optimizer_initialized:
            module_states.install(self._parts, self._parts.updater.states)

    def recast(self, exclusion: Exclusion) -> None:
        self._exclusions += (exclusion,)
        if self.binded and self.params_initialized:
            mx.nd.waitall()  # oneDNN writes running statistics in backward, unknown to the engine
            self.get_params()  # copies the weights out of the executors, which are to be replaced
        with self.casting():
            self._parts.bind_again()

    @property
    def loss_scaler(self) -> LossScaler:
        self.mxamp_stepper.keep_up()
        return self.mxamp_stepper.scaler

    @loss_scaler.setter
    def loss_scaler(self, scaler: LossScaler) -> None:
        self.mxamp_stepper.keep_up()
        self.mxamp_stepper.scaler = scaler

    @property
    def _parts(self) -> ModuleParts:
        return ModuleParts(self)

    @contextmanager
    def casting(self) -> Iterator[None]:
        with precision(self._dtype), excluding(*self._exclusions), executors.scaling_gradients():
            yield

    def bind(self, *args: Any, **kwargs: Any) -> None:
        with self.casting():
            super().bind(*args, **kwargs)

    def switch_bucket(self, bucket_key: object, *args: Any, **kwargs: Any) -> None:
        if bucket_key in self._buckets and self._buckets[bucket_key].binded:
            super().switch_bucket(bucket_key, *args, **kwargs)
        else:
            with self.casting():
                super().switch_bucket(bucket_key, *args, **kwargs)

    def init_optimizer(
        self,
        kvstore: reduction.KVStore | str | None = "local",
        optimizer: object = "sgd",
        optimizer_params: Any = (("learning_rate", 0.01),),
        force_init: bool = False,
    ) -> None:
        if self.optimizer_initialized and not force_init:
            super().init_optimizer(None, optimizer, optimizer_params)  # warns, and does nothing
            return
        reduction.refuse_unsafe(kvstore, None, self._compression_params, optimizer)
        settings = dict(optimizer_params)
        if (workers := self._target.connect(kvstore)) is not None:
            settings.setdefault(
                "rescale_grad", 1 / (self._parts.executor_group.batch_size * workers)
            )
        super().init_optimizer(None, optimizer, settings, force_init)
        if not isinstance(self._parts.updater, MasterUpdater):  # Module.load's states made one
            module_states.install(self._parts, {})

    def forward(self, data_batch: object, is_train: bool | None = None) -> None:
        is_first = isinstance(self.mxamp_stepper.stage, Idle)
        if is_first and (self.for_training if is_train is None else is_train):
            self.mxamp_stepper.save_statistics()  # on a GPU the forward pass changes them
        self._errors_at_forward = errors.count
        super().forward(data_batch, is_train)

    def backward(self, out_grads: NDArray | Sequence[NDArray] | None = None) -> None:
        is_spoilt = errors.count != self._errors_at_forward  # the outputs may be garbage
        self._run_backward(out_grads)
        if is_spoilt:
            fail_steps([self.mxamp_stepper])

    def _run_backward(self, out_grads: NDArray | Sequence[NDArray] | None) -> None:
        advice.note_loss_scale()
        stepper, gradients, plain = self.mxamp_stepper, self._target.gradients(), super().backward
        execs, is_loss = self._parts.executor_group.execs, self._is_loss_output()
        losses = [y.copy() for each in execs for y in compress(each.outputs, is_loss)]
        name = loss_scaling.SCALE_VARIABLE
        buffers = [each.arg_dict[name] for each in execs if name in each.arg_dict]
        given = [out_grads] if isinstance(out_grads, mx.nd.NDArray) else out_grads
        attempts = count()

        def attempt(scale: float, _: bool = False) -> list[NDArray]:
            for executor in execs if next(attempts) else ():
                executor.forward(is_train=True)  # the last backward pass overwrote its values
            pairs = zip(cast(Sequence[NDArray], given or ()), is_loss)
            heads = [g if own else scaled(g, scale / _held(g), dtype_of(g)) for g, own in pairs]
            with loss_layers.scaled_by(scale, buffers):
                plain(heads if given else None)
            self._input_scale = scale
            return []

        if not stepper.is_implicit:
            group = open_group([stepper], "backward()")
            run_passes([Pass(gradients.all, [Mark(group, losses)])], partial(attempt, group.scale))
            return
        inputs = self._parts.executor_group.input_grad_arrays if self.inputs_need_grad else None
        others = [grad for grads in inputs or () for grad in grads]
        unseen = UnseenPass([stepper], gradients.all, others, losses)
        run_passes([Pass(gradients.all, [], losses)], partial(unseen.run, attempt))
        self._input_scale = 1.0

    def get_input_grads(self, merge_multi_context: bool = True) -> Any:
        def true(grad: NDArray | list[NDArray]) -> Any:
            if isinstance(grad, list):
                return [true(part) for part in grad]
            return scaled(grad, 1 / self._input_scale, dtype_of(grad))

        grads = super().get_input_grads(merge_multi_context)
        # Under grad_req='add' a script zeroes these arrays, which a copy would hide.
        return grads if self._input_scale == 1 else true(grads)

    def update(self) -> StepResult | None:
        """Reduce, check, and then update or skip."""
        stepper = self.mxamp_stepper
        is_idle = isinstance(stepper.stage, Idle) and not stepper.has_undelivered_result
        if (is_idle and not stepper.is_implicit) or not self.optimizer_initialized:
            raise AmpError("update() needs init_optimizer() and a backward() before it")
        advice.note_loss_scale()
        advice.before_step()
        stepper.is_result_dropped = is_result_dropped()
        with signals_deferred():
            if is_idle:  # stock MXNet applies whatever the gradient arrays hold
                stepper.reuse_gradients()
                self._target.split_sums()
            stepper.step(ignore_stale=True)
        return stepper.take_result()

    def save_optimizer_states(self, fname: PathLike) -> None:
        """Plain MXNet's file, with one more entry for the scaler and the master weights."""
        self.mxamp_stepper.catch_up()
        module_states.save(self._parts, self.mxamp_stepper.scaler, fname)

    def load_optimizer_states(self, fname: PathLike) -> None:
        self.mxamp_stepper.catch_up()
        module_states.load(self._parts, self.mxamp_stepper.scaler, fname)

    def _is_loss_output(self) -> list[bool]:
        module = self._parts.current
        if not hasattr(module, "mxamp_loss_outputs"):
            graph = Graph.from_symbol(module.symbol)
            layers = executors.self_driven_layers(graph)
            module.mxamp_loss_outputs = [head.node in layers for head in graph.heads]
        return list(module.mxamp_loss_outputs)


def _held(gradient: NDArray) -> float:
    """The scale in a head gradient that comes from a scaled pass of Gluon's."""
    carried = follower.start_of(None, gradient, is_marked=False)
    return carried.factor if carried else 1.0


class _Flags:
    """An executor has no fresh flags, and every one of its backward passes is seen."""

    def __init__(self, gradients: Iterable[Gradient]) -> None:
        self._gradients = list(gradients)

    def read(self) -> numpy.ndarray:
        return numpy.array([each.is_current for each in self._gradients], bool)

    def write(self, fresh: Iterable[int]) -> None:
        for each, is_fresh in zip(self._gradients, fresh):
            each.is_current = bool(is_fresh)


class _Target:
    def __init__(self, module: _AmpModule) -> None:
        self._reference = weakref.ref(module)
        self._kvstore: Any = None
        self._flags: reduction.FlagAllReduce | None = None
        self._shared: dict[tuple[str, int], Gradient] = {}  # buckets share their gradient arrays
        self._cached: dict[int, tuple[object, Gradients]] = {}  # by executor group

    @property
    def _module(self) -> Any:
        return self._reference()

    def connect(self, kvstore: reduction.KVStore | str | None) -> int | None:
        """Share the weights through `kvstore`. Returns the number of workers, if distributed."""
        group = ModuleParts(self._module).executor_group
        self._kvstore = reduction.create_kvstore(kvstore, len(group.contexts))
        is_distributed = reduction.is_distributed(self._kvstore)
        if is_distributed:
            self._flags = reduction.FlagAllReduce(
                self._kvstore, "mxamp.flags", len(group.param_names)
            )
        if self._kvstore is not None:
            items = zip(group.param_names, group.param_arrays, group.grad_arrays)
            shared = [(name, weights, is_sparse(grads[0])) for name, weights, grads in items]
            Agenda(reduction.sharing(self._kvstore, shared)).run()
        return self._kvstore.num_workers if is_distributed else None

    def weight_dtypes(self) -> list[str]:
        return []

    def callers_scale(self) -> None:
        return None

    def gradients(self, reread: bool = False) -> Gradients:
        group = ModuleParts(self._module).executor_group
        known = self._cached.get(id(group))
        if known is None or known[0] is not group.grad_arrays:  # reshaping replaces that list
            known = self._cached[id(group)] = group.grad_arrays, self._collect(group)
        return known[1]

    def _collect(self, group: Any) -> Gradients:
        entries = []
        arrays = zip(group.param_names, group.param_arrays, group.grad_arrays or ())
        for index, (name, weights, grads) in enumerate(arrays):
            if grads[0] is not None:
                adds = group.grad_req[name] == "add"
                gradients = [self._gradient((name, i), x, adds) for i, x in enumerate(grads)]
                entries.append(Trainable(name, index, weights, gradients))
        flags = _Flags(chain(*zip(*(entry.gradients for entry in entries))))
        pairs = zip(group.aux_names, group.aux_arrays)
        statistics = Statistics((n, x) for n, xs in pairs if is_statistic(n) for x in xs)
        return Gradients(entries, flags, statistics)

    def _gradient(self, key: tuple[str, int], array: NDArray, accumulates: bool) -> Gradient:
        gradient = self._shared.setdefault(key, Gradient(array, accumulates))
        gradient.array, gradient.accumulates = array, accumulates
        gradient.owners = [weakref.ref(self._module.mxamp_stepper)]
        return gradient

    def split_sums(self) -> None:
        """Each device holds the last step's sum. Leave each its share, to be summed again."""
        if self._kvstore is None:
            return
        gradients, workers = self.gradients(), self._kvstore.num_workers
        if workers > 1:
            warnings.warn(
                "update() was called with no new backward(). This worker's own gradients have been "
                "overwritten by the sum over all workers, so it sends their mean. That is exact "
                "only if every worker has left out the backward pass.",
                RuntimeWarning,
                stacklevel=3,
            )
        share = 1 / (workers * len(gradients.arrays))
        for each in gradients.all:
            values = scaled(each.values(), share, dtype_of(each.values()))
            each.keep_copy(values) if each.is_precise else assign(each.array, values)

    def sums_gradients(self) -> bool:
        return self._kvstore is not None

    def reduction(self) -> list[Action]:
        gradients, stepper = self.gradients(), self._module.mxamp_stepper
        sums: list[Action] = [
            partial(reduction.summing, self._kvstore, x.name, [g.array for g in x.gradients], -i)
            for i, x in enumerate(gradients.entries)
        ]
        return reduction.without_underflow(gradients, stepper.any_worker, sums)

    def any_worker(self, flags: numpy.ndarray) -> numpy.ndarray | None:
        return None if self._flags is None else self._flags.any(flags)

    def update(self, active: Mask, factor: float, ignore_stale: bool) -> list[Action]:
        actions = self._updates(factor)
        if self._kvstore is not None:
            optimizer = ModuleParts(self._module).updater.optimizer
            actions += reduction.equalising(optimizer, self.gradients().entries)
        return actions

    def _updates(self, factor: float) -> list[Action]:
        module, gradients = self._module, self.gradients()
        parts = ModuleParts(module)
        parts.updater.gradient_factor = factor
        parts.note_updated()
        if self._has_own_update():
            return tracked_updates([parts.updater], partial(original_class(module).update, module))
        devices = len(gradients.arrays)
        # MXNet numbers a Module's optimizer states by parameter, then by device.
        return [
            partial(parts.updater.actions, [i * devices + device for i in gradients.indices], *pair)
            for device, pair in enumerate(zip(gradients.for_update(), gradients.weights))
        ]

    def guarded_update(self, checks: StepChecks) -> GuardedUpdate | None:
        parts, gradients = ModuleParts(self._module), self.gradients()
        if len(gradients.arrays) != 1 or self._has_own_update():
            return None
        parts.note_updated()
        updater: MasterUpdater = parts.updater
        return updater.guarded_update(
            gradients.indices, gradients.arrays[0], gradients.weights[0], checks
        )

    def _has_own_update(self) -> bool:
        module = self._module
        stock = mx.mod.Module if ModuleParts(module).current is module else mx.mod.BucketingModule
        return overrides(module, stock, "update")

    def overflowed_weights(self) -> list[int]:
        gradients, updater = self.gradients(), ModuleParts(self._module).updater
        found = {index // len(gradients.arrays) for index in updater.overflowed()}
        return [i for i, index in enumerate(gradients.indices) if index in found]
