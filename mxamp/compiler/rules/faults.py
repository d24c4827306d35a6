"""Repairs of operators that give wrong gradients, or crash, in stock MXNet at any precision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.lowering import Apply, Lowering, Native
from mxamp.compiler.rules.convolution import BLOCK
from mxamp.compiler.rules.registry import repair
from mxamp.compiler.rules.site import Site
from mxamp.graph.ir import is_set

_ENCODER_DECODER = [f"_contrib_interleaved_matmul_encdec_{x}" for x in ("qk", "valatt")]


@repair("Dropout", on_gpu_too=True, alone=True)
def _second_backward_pass(site: Site, lowering: Lowering) -> Lowering | None:
    """After one backward pass it forgets that it dropped anything (dropout-inl.h)."""
    call = site.call
    drops = call.train_mode or (call.train_mode is False and site.attrs.get("mode") == "always")
    is_fit = "float" in site.operands[0].dtype and site.operands[0].may_need_gradient
    if call.training and drops and is_fit and float(site.attrs.get("p", 0.5)):
        is_for_penalty = call.may_need_second_derivative
        return lowering._replace(
            substitute=_with_slope_of_mask if is_for_penalty else _times_its_mask
        )
    return None


def _times_its_mask(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    return apply("elemwise_mul", inputs[0], apply("Dropout", apply("ones_like", *inputs), **attrs))


def _with_slope_of_mask(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """A product has no second derivative. mask * sinh(x - x) has the same slope, and has one."""
    fixed = apply("BlockGrad", *inputs)
    mask = apply("Dropout", apply("ones_like", fixed), **attrs)
    zero = apply("elemwise_add", inputs[0], apply("negative", fixed))
    shift = apply("log", apply("_div_scalar", mask, scalar=2))
    up, down = (
        apply("exp", apply("elemwise_add", x, shift)) for x in (zero, apply("negative", zero))
    )
    sinh = apply("elemwise_add", up, apply("negative", down))
    return apply("elemwise_add", apply("elemwise_mul", fixed, mask), sinh)


@repair("Concat", alone=True)
def _gradient_in_blocks(site: Site, lowering: Lowering) -> Lowering | None:
    """Its backward pass cannot cut one of oneDNN's blocks of channels in two."""
    call, shapes = site.call, site.shapes
    fits_blocks = shapes and all(len(x) != 4 or x[1] % BLOCK == 0 for x in shapes[:-1])
    may_meet_blocks = call.feeds_images or not call.in_graph
    if call.training and may_meet_blocks and int(site.attrs.get("dim", 1)) == 1 and not fits_blocks:
        return _in_plain_layout(site, lowering, data_too=False)
    return None


@repair("BatchNorm", alone=True)
def _view_of_blocks(site: Site, lowering: Lowering) -> Lowering | None:
    """It reshapes all but 2-D images, which fails on a layout that a convolution has chosen."""
    rank = len(site.operands[0].shape or ())
    may_meet_blocks = site.call.has_other_ranks_convolved or not site.call.in_graph
    if rank not in (2, 4) and may_meet_blocks and not site.flag("output_mean_var"):
        return _in_plain_layout(site, lowering, data_too=True)
    return None


def _in_plain_layout(site: Site, lowering: Lowering, data_too: bool) -> Lowering | None:
    is_float32 = all(x and x.storage == FLOAT32 for x in lowering.inputs)
    if not is_float32 or any(x.awaits_shape or x.is_sparse for x in site.operands):
        return None
    return lowering._replace(substitute=_BetweenCopies(site.call.op, data_too))


@dataclass(frozen=True)
class _BetweenCopies:
    """A slice of everything is a copy in the plain layout, in the backward pass too."""

    op: str
    data_too: bool

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        def copied(value: Any) -> Any:
            return apply("slice_axis", value, axis=0, begin=0, end=None)

        data = copied(inputs[0]) if self.data_too else inputs[0]
        return copied(apply(self.op, data, *inputs[1:], **attrs))


@repair("Convolution", alone=True)
def _weight_gradient_in_three_dimensions(site: Site, lowering: Lowering) -> Lowering | None:
    """MXNet's oneDNN gets it wrong on small padded maps, and with AVX-512 for strides."""
    is_learnt = site.call.training and site.operands[1].may_need_gradient
    is_float32 = all(x and x.storage == FLOAT32 for x in lowering.inputs)
    if not (
        len(site.numbers("kernel")) == 3 and is_learnt and is_float32 and site.is_channels_first
    ):
        return None
    window = {key: tuple(site.numbers(key)) for key in ("stride", "dilate", "pad")}
    groups = int(site.attrs.get("num_group", 1))
    own = _own(site, "convolution", num_group=groups, **window)
    return lowering._replace(substitute=own or _convolved_in_float64)


def _convolved_in_float64(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    wide = [apply("Cast", each, dtype="float64") for each in inputs]
    return apply("Cast", apply("Convolution", *wide, **attrs), dtype=FLOAT32)


@repair(*_ENCODER_DECODER, alone=True)
def _gradients_of_cross_attention(site: Site, lowering: Lowering) -> Lowering | None:
    if not (site.call.training and any(x.may_need_gradient for x in site.operands)):
        return None
    return lowering._replace(
        substitute=_scores if site.call.op.endswith("qk") else _weighted_values
    )


def _by_head(apply: Apply, x: Any, attrs: Mapping[str, Any], half: int | None = None) -> Any:
    """From (time, batch, heads * width) to (batch * heads, time, width), or half that width."""
    x = apply("Reshape", x, shape=(0, 0, int(attrs["heads"]), 1 if half is None else 2, -1))
    x = apply("slice_axis", x, axis=3, begin=half or 0, end=(half or 0) + 1)
    return apply("Reshape", apply("transpose", x, axes=(1, 2, 0, 3, 4)), shape=(-3, 0, -3))


def _scores(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    queries = apply("_contrib_div_sqrt_dim", _by_head(apply, inputs[0], attrs))
    return apply("batch_dot", queries, _by_head(apply, inputs[1], attrs, 0), transpose_b=True)


def _weighted_values(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    y = apply("batch_dot", inputs[1], _by_head(apply, inputs[0], attrs, 1))
    y = apply("Reshape", y, shape=(-4, -1, int(attrs["heads"]), 0, 0))
    return apply("Reshape", apply("transpose", y, axes=(2, 0, 1, 3)), shape=(0, 0, -3))


def _own(site: Site, name: str, **settings: object) -> _OwnInFloat32 | None:
    """Whatever the policy says, since no other kernel is right."""
    if site.backend.kernels.operators.missing_products:
        return None
    return _OwnInFloat32(Native(name, tuple(settings.items()), tuple(range(len(site.operands)))))


@dataclass(frozen=True)
class _OwnInFloat32:
    native: Native

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        # MXNet's casts can add to a gradient, and ours cannot.
        return self.native(apply, [apply("Cast", each, dtype=FLOAT32) for each in inputs], attrs)


@repair("SequenceLast", on_gpu_too=True, alone=True)
def _last_step_without_lengths(site: Site, lowering: Lowering) -> Lowering | None:
    """Its backward pass takes the lengths from scratch memory that others write meanwhile."""
    if site.call.training and not site.flag("use_sequence_length"):
        return lowering._replace(substitute=last_step)
    return None


def last_step(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    axis = int(attrs.get("axis", 0))
    return apply(
        "squeeze", apply("slice_axis", inputs[0], axis=axis, begin=-1, end=None), axis=axis
    )


@repair("CTCLoss", alone=True)
def _labels_that_do_not_fit(site: Site, lowering: Lowering) -> Lowering | None:
    """For a clip too short for its label, it gives a loss of 0 and never writes the gradient."""
    return lowering._replace(substitute=_ctc_with_infinite_loss)


def _ctc_with_infinite_loss(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Such a clip has no alignment, so its loss is infinite. Its gradient is zero."""
    data, (labels, *lengths) = inputs[0], (apply("Cast", x, dtype=FLOAT32) for x in inputs[1:])
    if is_set(attrs, "use_label_lengths"):
        counts = {"use_sequence_length": True, "axis": 1}
        is_label = apply("SequenceMask", apply("ones_like", labels), lengths.pop(), **counts)
    else:
        padding = apply("_equal_scalar", labels, scalar=-(attrs.get("blank_label") == "last"))
        is_label = apply("logical_not", apply("_np_cumsum", padding, axis=1))
    # A blank has to part two equal labels.
    nothing = apply("_mul_scalar", apply("ones_like", labels), scalar=-2)
    nothing = apply("slice_axis", nothing, axis=1, begin=0, end=1)
    before = apply("Concat", nothing, labels, num_args=2)
    repeats = apply("_equal", labels, apply("slice_axis", before, axis=1, begin=0, end=-1))
    needed = apply(
        "sum", apply("elemwise_mul", is_label, apply("_plus_scalar", repeats, scalar=1)), axis=1
    )
    column = apply("slice_axis", apply("BlockGrad", data), axis=2, begin=0, end=1)
    frames = lengths[0] if lengths else apply("sum", apply("ones_like", column), axis=(0, 2))
    fits = apply("BlockGrad", apply("_lesser_equal", needed, apply("floor", frames)))
    everywhere = apply("broadcast_like", apply("Reshape", fits, shape=(1, -1, 1)), data)
    chosen = apply("where", everywhere, data, apply("BlockGrad", data))
    loss = apply("CTCLoss", chosen, *inputs[1:], **attrs)
    return apply(
        "where", fits, loss, apply("_plus_scalar", apply("zeros_like", fits), scalar="inf")
    )
