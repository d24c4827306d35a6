"""Cases for the layers of neural networks."""

import numpy as np
from export.draws import case

LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


@case("FullyConnected")
def fully_connected(r, op):
    shape, size = r.shape(2), r.int(1, 4)
    attrs = {"num_hidden": size, "no_bias": r.flag(), "flatten": r.flag()}
    width = shape[-1] if attrs["flatten"] is False else int(np.prod(shape[1:]))
    return [r.normal(*shape), r.weight(size, width), r.weight(size)][
        : 3 - bool(attrs["no_bias"])
    ], attrs


@case("Convolution Convolution_v1 Deconvolution")
def convolution(r, op):
    rank = {"Convolution": r.int(1, 3), "Convolution_v1": 2, "Deconvolution": r.int(1, 2)}[op]
    groups, kernel, size = r.maybe(1, 2), r.ints(rank, 1, 3), r.ints(rank, 5, 8)
    channels, filters = (n * (groups or 1) for n in r.ints(2, 1, 3))
    attrs = {
        "kernel": kernel,
        "num_filter": filters,
        "num_group": groups,
        "stride": r.maybe(r.ints(rank, 1, 3)),
        "dilate": r.maybe(r.ints(rank, 1, 2)),
        "pad": r.maybe(r.ints(rank, 0, 2)),
        "no_bias": r.flag(),
        "layout": r.maybe(LAYOUTS[rank]),
    }
    weight, has_bias = (filters, channels // (groups or 1)), not attrs["no_bias"]
    if op == "Deconvolution":
        weight, has_bias = (channels, filters // (groups or 1)), attrs["no_bias"] is False
        strides = attrs["stride"] or (1,) * rank
        attrs["adj"] = r.maybe(tuple(r.int(0, stride - 1) for stride in strides))
        if rank == 2 and min(strides) > 1 and r.flag():
            full = (s * (n - 1) + k for s, n, k in zip(strides, size, kernel))
            # oneDNN's kernel reads `pad` even where `target_shape` overrides it.
            pad = r.ints(2, 0, 1)
            target = tuple(n - r.int(p, 2 * p) for n, p in zip(full, pad))
            attrs.update(target_shape=target, pad=pad, dilate=None)
    operands = [r.normal(2, channels, *size), r.weight(*weight, *kernel), r.weight(filters)]
    return operands[: 2 + has_bias], attrs


@case("Pooling Pooling_v1")
def pooling(r, op):
    is_old = op == "Pooling_v1"
    rank = 2 if is_old else r.int(1, 3)
    kernel = r.ints(rank, 1, 4)
    attrs = {
        "kernel": kernel,
        "pool_type": r.maybe("max", "avg", "avg", "sum", *["lp"] * (not is_old)),
        "global_pool": r.pick(None, None, False, True),
        "pooling_convention": r.maybe("valid", "full", "full"),
        "stride": r.maybe(r.ints(rank, 1, 3), r.ints(rank, 2, 3)),
        "pad": r.maybe(tuple(r.int(0, k // 2) for k in kernel)),
    }
    shape = (2, 3, *r.ints(rank, 4, 9))
    if not is_old:
        attrs["p_value"] = r.int(1, 3) if attrs["pool_type"] == "lp" else None
        attrs["count_include_pad"] = r.flag()
        attrs["layout"] = r.pick(None, None, LAYOUTS[rank], f"N{LAYOUTS[rank][2:]}C")
        if (attrs["layout"] or "").endswith("C"):
            shape = (2, *shape[2:], 3)
        if r.int(0, 9) == 0:  # MXNet runs this only without oneDNN, and reads three paddings
            attrs.update(pooling_convention="same", layout="NWC", pool_type="max", pad=(0, 0, 0))
            stride = r.maybe(r.ints(1, 1, 3))
            return [r.normal(2, 9, 3)], {**attrs, "kernel": kernel[:1], "stride": stride}
    is_exclusive = attrs["pool_type"] == "avg" and (
        rank == 3
        or attrs.get("count_include_pad") is False
        or (attrs.get("layout") or "").endswith("C")
    )
    if attrs["stride"] and (is_exclusive or (is_old and attrs["pool_type"] in (None, "max"))):
        # No window is empty, for which MXNet's kernels disagree with each other.
        limits = np.subtract(kernel, attrs["pad"] or 0)
        attrs["stride"] = tuple(np.minimum(attrs["stride"], limits).tolist())
    return [r.normal(*shape)], attrs


@case("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(r, op):
    size = r.maybe(r.int(1, 6), r.ints(2, 1, 6))
    return [r.normal(2, 3, *r.ints(2, 2, 9))], {"output_size": size}


@case("UpSampling")
def upsampling(r, op):
    scale = r.int(1, 4)
    if r.flag():
        side = 2 * scale - scale % 2
        attrs = {"scale": scale, "sample_type": "bilinear", "num_filter": 3, "num_args": 2}
        return [r.normal(2, 3, 4, 5), r.weight(3, 1, side, side)], attrs
    maps = [r.normal(2, 3, 4, 6), r.normal(2, 3, 2, 3)][: r.int(1, 2)]
    attrs = {"scale": scale, "sample_type": "nearest", "num_args": len(maps)}
    return maps, {**attrs, "multi_input_mode": r.maybe("concat", "sum")}


@case("_contrib_BilinearResize2D")
def bilinear_resize(r, op):
    rounding = [f"to_{parity}_{way}" for parity in ("even", "odd") for way in ("up", "down")]
    mode = r.maybe("size", "size", "like", "odd_scale", r.pick(*rounding))
    attrs = {"mode": mode, "align_corners": r.flag()}
    if mode == "odd_scale" or (mode in (None, "size") and r.flag()):
        attrs.update(scale_height=r.pick(0.5, 1.5, 2), scale_width=r.pick(0.7, 1, 3))
    elif mode in (None, "size"):
        attrs.update(height=r.maybe(r.int(1, 9)), width=r.maybe(r.int(1, 9)))
    return [r.normal(2, 2, *r.ints(2, 3, 8)) for _ in range(1 + (mode == "like"))], attrs


@case("Crop")
def crop(r, op):
    size, attrs = r.ints(2, 1, 4), {"offset": r.maybe(r.ints(2, 0, 2)), "center_crop": r.flag()}
    x = r.normal(2, 3, *r.ints(2, 10, 13))
    if r.flag():
        return [x, r.normal(2, 1, *size)], {"num_args": 2, **attrs}
    return [x], {"num_args": 1, "h_w": size, **attrs}


@case("Activation")
def activation(r, op):
    kind = r.pick("relu", "sigmoid", "softrelu", "softsign", "tanh")
    return [r.normal(*r.shape()) * r.pick(1, 20)], {"act_type": kind}


@case("LeakyReLU")
def leaky_relu(r, op):
    kind, shape = r.maybe("leaky", "prelu", "prelu", "elu", "selu", "gelu", "rrelu"), r.shape(2)
    slopes = [r.weight(shape[1])] if kind == "prelu" else []
    attrs = {"slope": r.maybe(0.1), "lower_bound": r.maybe(0.2), "upper_bound": r.maybe(0.5)}
    return [r.normal(*shape), *slopes], {"act_type": kind, **attrs}


@case("Embedding _contrib_SparseEmbedding")
def embedding(r, op):
    attrs = {"input_dim": 6, "output_dim": 3, "dtype": r.maybe("float32")}
    ids = r.whole(-2, 8, *r.shape(1, 3)).astype(r.pick("float32", "int32"))
    return [ids, r.weight(6, 3)], attrs


@case("BatchNorm BatchNorm_v1 _contrib_BatchNormWithReLU _contrib_SyncBatchNorm")
def batch_norm(r, op):
    shape = r.shape(2) if op == "BatchNorm" else r.shape(4)
    attrs = {"eps": r.maybe(0.1), "momentum": r.maybe(0.5), "fix_gamma": r.flag()}
    attrs.update(use_global_stats=r.flag(), output_mean_var=r.maybe(False))
    if op == "BatchNorm":
        attrs["axis"] = r.maybe(r.axis(len(shape)))
    elif "ReLU" in op:
        attrs["axis"] = r.maybe(1)
    elif "Sync" in op:
        attrs.update(key="key", ndev=r.maybe(1))
    n = shape[1 if attrs.get("axis") is None else attrs["axis"]]
    return [r.normal(*shape), *(r.weight(n) for _ in range(3)), r.positive_weight(n)], attrs


@case("LayerNorm InstanceNorm GroupNorm")
def other_norms(r, op):
    shape, attrs = (2, 6, *r.ints(r.int(1, 2), 3, 5)), {"eps": r.maybe(0.1)}
    size = 6
    if op == "LayerNorm":
        attrs.update(axis=r.maybe(r.int(1, 2), -2), output_mean_var=r.maybe(False))
        size = shape[attrs["axis"] or -1]
    elif op == "GroupNorm":
        attrs.update(num_groups=r.maybe(2, 3), output_mean_var=r.maybe(False))
        size = attrs["num_groups"] or 1
    return [r.normal(*shape), r.weight(size), r.weight(size)], attrs


@case("LRN")
def lrn(r, op):
    attrs = {"alpha": r.maybe(0.3), "beta": r.maybe(0.5), "knorm": r.maybe(1.5)}
    return [r.normal(2, r.int(1, 7), 3, 4)], {"nsize": r.pick(1, 3, 5), **attrs}


@case("L2Normalization")
def l2_normalization(r, op):
    mode = r.maybe("instance", "channel", "spatial")
    return [r.normal(*r.shape(3 if mode in ("channel", "spatial") else 2))], {
        "mode": mode,
        "eps": r.maybe(0.5),
    }


@case("softmax log_softmax softmin")
def softmax(r, op):
    shape = list(r.shape(2))
    x, axis = r.normal(*shape), r.maybe(r.axis(len(shape)))
    attrs = {"axis": axis, "temperature": r.maybe(2.5), "dtype": r.maybe("float32", "float64")}
    if op != "softmax" or not r.flag():
        return [x], {**attrs, "use_length": r.maybe(False)}
    attrs["axis"] = axis = axis and axis % len(shape)  # MXNet fails on most negative ones
    longest = shape.pop(-1 if axis is None else axis)
    return [x, r.whole(0, longest, *shape).astype("int32")], {**attrs, "use_length": True}


@case("SoftmaxActivation")
def softmax_activation(r, op):
    mode = r.maybe("instance", "channel")
    return [r.normal(*r.shape(3 if mode == "channel" else 2))], {"mode": mode}


@case(
    *(
        f"_contrib_interleaved_matmul_{a}_{b}"
        for a in ("selfatt", "encdec")
        for b in ("qk", "valatt")
    )
)
def attention(r, op):
    queries, keys, batch, heads, width = r.ints(5, 1, 4)
    if "selfatt" in op:
        operands = [r.normal(keys, batch, 3 * heads * width), r.normal(batch * heads, keys, keys)]
        return operands[: 1 if op.endswith("qk") else 2], {"heads": heads}
    pairs = r.normal(keys, batch, 2 * heads * width)
    if op.endswith("qk"):
        return [r.normal(queries, batch, heads * width), pairs], {"heads": heads}
    return [pairs, r.normal(batch * heads, queries, keys)], {"heads": heads}


@case("RNN")
def rnn(r, op):
    mode, (steps, batch, width, size) = (
        r.pick("lstm", "gru", "rnn_tanh", "rnn_relu"),
        r.ints(4, 1, 4),
    )
    attrs = {"mode": mode, "state_size": size, "num_layers": r.int(1, 3), "p": r.maybe(0.5)}
    attrs.update(bidirectional=r.flag(), state_outputs=r.flag())
    attrs["projection_size"] = r.maybe(r.int(1, size)) if mode == "lstm" else None
    if attrs["projection_size"]:  # as in Gluon; MXNet crashes otherwise
        attrs["state_outputs"] = True
    directions, gates = 1 + bool(attrs["bidirectional"]), {"lstm": 4, "gru": 3}.get(mode, 1)
    out = attrs["projection_size"] or size
    widths = [width] + [out * directions] * (attrs["num_layers"] - 1)
    projection = size * (attrs["projection_size"] or 0)
    count = sum(directions * (gates * size * (each + out + 2) + projection) for each in widths)
    states = [r.normal(len(widths) * directions, batch, n) for n in (out, size)]
    operands = [r.normal(steps, batch, width), r.weight(count) / 2, *states[: 1 + (gates == 4)]]
    attrs["use_sequence_length"] = None if attrs["projection_size"] else r.flag()
    lengths = r.whole(1, steps, batch).astype("int32")
    return operands + [lengths] * bool(attrs["use_sequence_length"]), attrs


@case("SequenceMask SequenceLast SequenceReverse")
def sequence(r, op):
    shape, axis = r.shape(3), r.maybe(0, int(op != "SequenceReverse"))
    attrs = {"axis": axis, "use_sequence_length": r.flag()}
    attrs["value"] = r.maybe(-2) if op == "SequenceMask" else None
    lengths = r.whole(1, shape[axis or 0], shape[1 - (axis or 0)])
    return [r.normal(*shape), lengths][: 1 + bool(attrs["use_sequence_length"])], attrs
