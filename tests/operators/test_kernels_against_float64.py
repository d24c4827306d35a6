"""Each native operator, called directly, against numpy in float64 over seeded odd shapes.

Gradients are checked against differences of the numpy function, so nothing is derived twice.
"""

import itertools
import math
from pathlib import Path
from typing import Callable, NamedTuple

from mxamp._mxnet.operators import call
from mxamp.compiler.lowering import Native
from mxamp.kernels import native

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from support import array, needs_operators, rounded, run_python, slow_unless, values_of

pytestmark = needs_operators
erf = np.vectorize(math.erf, otypes=[float])
# Of convolutions: groups, and each group's channels and filters.
SMALL_KINDS = [(1, 3, 5), (1, 16, 17), (1, 33, 8), (1, 64, 32), (2, 3, 4), (3, 1, 2), (19, 1, 1)]


class Case(NamedTuple):
    shapes: list
    function: Callable
    settings: dict
    fixed: tuple = ()  # further inputs, which get no gradient


def extents(dice, count, choices=(1, 1, 2, 3, 5, 8, 17, 33)):
    return [int(x) for x in dice.choice(choices, count)]


def flip(dice):
    return bool(dice.randint(2))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def dense(dice):
    *lead, units = extents(dice, dice.randint(3, 6))
    flattens = flip(dice)
    width = math.prod(lead[1:]) if flattens else lead[-1]
    shapes = [lead, (units, width), (units,)][: dice.randint(2, 4)]

    def function(x, weight, bias=0):
        return (x.reshape(len(x), -1) if flattens else x) @ weight.T + bias

    return Case(shapes, function, {"flatten": flattens})


def matmul(dice):
    *batch, m, n, k = extents(dice, dice.randint(3, 6))
    flips_a, flips_b, scale = flip(dice), flip(dice), float(dice.choice([1, 0.3]))
    shared = not flips_a and flip(dice)
    shapes = [
        batch + ([k, m] if flips_a else [m, k]),
        ([] if shared else batch) + ([n, k] if flips_b else [k, n]),
    ]

    def function(a, b):
        return (
            scale * (a.swapaxes(-1, -2) if flips_a else a) @ (b.swapaxes(-1, -2) if flips_b else b)
        )

    return Case(shapes, function, {"transpose_a": flips_a, "transpose_b": flips_b, "scale": scale})


def interleaved(dice):
    keys, queries, batch, heads, depth = extents(dice, 5, (1, 2, 3, 7))
    parts, result = int(dice.choice([2, 3])), dice.choice(["scores", "context"])
    queries = keys if parts == 3 else queries
    memory = (keys, batch, heads * parts * depth)

    def part(x, number, among):
        return x.reshape(len(x), batch * heads, among, depth)[:, :, number].swapaxes(0, 1)

    def scores(*x):
        query = part(x[0], 0, 3 if parts == 3 else 1)
        return query @ part(x[-1], parts - 2, parts).swapaxes(1, 2) / math.sqrt(depth)

    def context(x, weights):
        return (weights @ part(x, parts - 1, parts)).swapaxes(0, 1).reshape(queries, batch, -1)

    settings = {"heads": heads, "parts": parts, "result": result}
    if result == "context":
        return Case([memory, (batch * heads, queries, keys)], context, settings)
    return Case([(queries, batch, heads * depth), memory][parts - 2 :], scores, settings)


def layer_norm(dice):
    shape = extents(dice, dice.randint(0, 3)) + extents(dice, 1, (1, 5, 17, 300, 1100))

    def function(x, gamma, beta, branch=0):
        x = x + branch - np.mean(x + branch, -1, keepdims=True)
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-3) * gamma + beta

    return Case([shape, shape[-1:], shape[-1:], shape][: 3 + flip(dice)], function, {"eps": 1e-3})


def softmax(dice):
    shape = extents(dice, dice.randint(1, 4)) + extents(dice, 1, (1, 3, 17, 130))
    masking = dice.choice(["", "", "add", "where", "zero", "length"])
    is_log, scale, temperature = not masking and flip(dice), 0.7, float(dice.choice([1, 2.5]))
    mask = dice.randint(0, 2, shape).astype("float32")
    if masking == "add":
        mask = mask[tuple(slice(dice.choice([1, None])) for _ in shape[:-1])] * -3
    if masking == "length":
        mask = dice.randint(0, shape[-1] + 1, shape[:-1]).astype(dice.choice(["int32", "int64"]))

    def function(x):
        x = x * scale + (mask if masking == "add" else 0)
        x = np.where(mask, x, -9) if masking in ("where", "zero") else x
        weights = np.exp(x / temperature)
        if masking == "length":
            weights *= np.arange(shape[-1]) < mask[..., None]
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        return np.log(weights) if is_log else weights * (mask if masking == "zero" else 1)

    settings = {"masking": masking, "log": is_log, "scale": scale, "temperature": temperature}
    return Case([shape], function, {**settings, "fill": -9.0}, (mask,) if masking else ())


def dropout(dice):
    shape, rate = extents(dice, dice.randint(1, 5), (1, 3, 17, 33)), float(dice.uniform(0.01, 0.99))
    mx.random.seed(0)
    mask = values_of(nd.Dropout(nd.ones(shape), rate, mode="always"))
    return Case([shape], lambda x: x * mask, {"p": rate})


def transpose(dice):
    shape = extents(dice, dice.randint(0, 4), (1, 2, 5)) + extents(dice, 1, (1, 7, 200))
    axes = tuple(map(int, dice.permutation(len(shape))))
    return Case([shape], lambda x: x.transpose(axes), {"axes": axes})


def deconvolution(dice):
    rank, (images, groups, channels, filters) = dice.randint(1, 4), extents(dice, 4, (1, 2, 3))
    size, kernel = extents(dice, rank, (1, 2, 5)), extents(dice, rank, (1, 2, 3, 4))
    stride, dilate = extents(dice, rank, (1, 2, 3)), extents(dice, rank, (1, 1, 2))
    adjust = [int(dice.randint(s)) for s in stride]
    full = [s * (n - 1) + d * (k - 1) + 1 for n, k, s, d in zip(size, kernel, stride, dilate)]
    pad = [int(dice.randint(min(3, (n + 1) // 2))) for n in full]

    def function(x, weight, bias=0):
        x = x.reshape(images, groups, channels, *size)
        weight = weight.reshape(groups, channels, filters, *kernel)
        y = np.zeros((images, groups, filters, *np.add(full, adjust)))
        for tap in itertools.product(*map(range, kernel)):
            place = (
                slice(t * d, t * d + s * (n - 1) + 1, s)
                for t, d, s, n in zip(tap, dilate, stride, size)
            )
            y[(..., *place)] += np.einsum("ngc...,gcf->ngf...", x, weight[(..., *tap)])
        y = y[(..., *(slice(p, -p or None) for p in pad))]
        return y.reshape(images, -1, *y.shape[3:]) + np.reshape(bias, (-1, *[1] * rank))

    shapes = [(images, groups * channels, *size), (groups * channels, filters, *kernel)]
    settings = {"stride": stride, "dilate": dilate, "pad": pad, "adj": adjust, "num_group": groups}
    return Case(shapes + [(groups * filters,)] * flip(dice), function, settings)


def last(shape):
    return [shape[0], *shape[2:], shape[1]]


def taps(size, kernel, stride, dilate):
    """For each position of a kernel, the cells of a padded image that it passes over."""
    for tap in itertools.product(*map(range, kernel)):
        spans = zip(tap, size, kernel, stride, dilate)
        yield tap, [slice(t * d, n - (k - 1 - t) * d, s) for t, n, k, s, d in spans]


def convolution(dice, kinds=SMALL_KINDS, sizes=(1, 2, 5, 14, 20), kernels=(1, 2, 3, 3)):
    rank, images = dice.choice([1, 2, 2, 3]), dice.randint(1, 4)
    groups, channels, filters = kinds[dice.randint(len(kinds))]
    kernel, is_plain = extents(dice, rank, kernels), flip(dice)
    stride = [1] * rank if is_plain else extents(dice, rank, (1, 2, 3))
    dilate = [1 if k == 1 else int(dice.choice([1, 1, 2])) for k in kernel]
    reach = [d * (k - 1) + 1 for k, d in zip(kernel, dilate)]
    pad = [int(dice.randint(r // 2 + 1 if is_plain else r + 1)) for r in reach]
    size = extents(dice, rank, sizes if rank < 3 else (1, 4, 7))
    size = [max(n, r if is_plain else r - 2 * p) for n, r, p in zip(size, reach, pad)]
    takes_last, gives_last = flip(dice), flip(dice)

    def function(x, weight, bias=0):
        x = np.moveaxis(x, -1, 1) if takes_last else x
        x = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad)])
        x = x.reshape(images, groups, channels, *x.shape[2:])
        weight = weight.reshape(groups, filters, channels, *kernel)
        y = sum(
            np.einsum("ngc...,gfc->ngf...", x[(..., *cells)], weight[(..., *tap)])
            for tap, cells in taps(x.shape[3:], kernel, stride, dilate)
        )
        y = y.reshape(images, -1, *y.shape[3:]) + np.reshape(bias, (-1, *[1] * rank))
        return np.moveaxis(y, 1, -1) if gives_last else y

    data = [images, groups * channels, *size]
    shapes = [last(data) if takes_last else data, (groups * filters, channels, *kernel)]
    settings = {"stride": stride, "dilate": dilate, "pad": pad, "num_group": groups}
    settings |= {"takes_channels_last": takes_last, "gives_channels_last": gives_last}
    return Case(shapes + [(groups * filters,)] * flip(dice), function, settings)


def batch_norm(dice):
    shape = [9, *extents(dice, dice.randint(0, 3), (1, 2, 9)), *extents(dice, 1, (1, 5, 16, 300))]
    uses_batch, has_residual = flip(dice), flip(dice)
    running = [dice.randn(shape[-1]).astype("float32"), dice.rand(shape[-1]).astype("float32") + 1]
    clippings = [{}, {"low": 0.0, "rectifies": True}, {"low": -0.31, "high": 0.77}]
    clipping = clippings[dice.randint(3)]

    def function(x, gamma, beta, residual=0):
        rows = x.reshape(-1, shape[-1])
        mean, variance = (rows.mean(0), rows.var(0)) if uses_batch else np.float64(running)
        y = (x - mean) / np.sqrt(variance + 1e-3) * gamma + beta + residual
        return np.clip(y, clipping.get("low", -np.inf), clipping.get("high", np.inf))

    settings = {"statistics": "batch" if uses_batch else "running", "has_residual": has_residual}
    order = (0, 1, 2, 4, 5, 3) if has_residual else ()
    shapes = [shape, shape[-1:], shape[-1:], shape][: 3 + has_residual]
    return Case(shapes, function, {"eps": 1e-3, "order": order, **settings, **clipping}, running)


def pooling(dice):
    rank, averages, counts_padding = dice.randint(1, 4), flip(dice), flip(dice)
    shape = [dice.randint(1, 4), *extents(dice, rank, (3, 4, 9)), *extents(dice, 1, (1, 5, 33))]
    if not dice.randint(4):
        reduce, axes = np.mean if averages else np.max, tuple(range(1, rank + 1))
        return Case([shape], lambda x: reduce(x, axes, keepdims=True), {"averages": averages})
    kernel = extents(dice, rank, (1, 2, 3))
    pad, overhangs = [int(dice.randint(k)) // 2 for k in kernel], not averages and flip(dice)
    stride = [int(dice.randint(1, k - p + 1 if overhangs else 4)) for k, p in zip(kernel, pad)]

    def windows(x, fill):
        more = [
            -(n + 2 * p - k) % s * overhangs for n, k, s, p in zip(shape[1:], kernel, stride, pad)
        ]
        x = np.pad(x, [(0, 0), *zip(pad, np.add(pad, more)), (0, 0)], constant_values=fill)
        passed = taps(x.shape[1:-1], kernel, stride, [1] * rank)
        return np.stack([x[(slice(None), *cells)] for _, cells in passed])

    def function(x):
        if not averages:
            return windows(x, -np.inf).max(0)
        return windows(x, 0).sum(0) / windows(np.ones(shape), int(counts_padding)).sum(0)

    settings = {"kernel": kernel, "stride": stride, "pad": pad, "overhangs": overhangs}
    return Case(
        [shape], function, settings | {"averages": averages, "count_include_pad": counts_padding}
    )


def concat(dice):
    lead = extents(dice, dice.randint(0, 4))
    shapes = [[*lead, width] for width in extents(dice, dice.randint(1, 5))]
    return Case(shapes, lambda *parts: [np.concatenate(parts, -1)], {})


def resample(dice):
    method = str(dice.choice(["constant", "edge", "reflect", "nearest", "bilinear", "bilinear"]))
    rank, is_last = 2 if method == "bilinear" else dice.randint(2, 4), flip(dice)
    shape = extents(dice, 2, (1, 3, 17)) + extents(dice, rank, (1, 2, 5, 19))
    settings = {"method": method, "channels_last": is_last}
    if method == "nearest":
        settings["factor"] = extents(dice, rank, (1, 2, 3))
    elif method == "bilinear":
        settings |= {"size": extents(dice, 2), "align_corners": flip(dice)}
    else:
        before, after = ([int(dice.randint(n)) for n in shape[2:]] for _ in range(2))
        settings |= {"before": before, "after": after, "constant": 0.75}

    def interpolated(line, size):
        n = len(line)
        centres = (np.arange(size) + 0.5) * n / size - 0.5
        is_aligned = settings["align_corners"] or size == 1
        return np.interp(np.linspace(0, n - 1, size) if is_aligned else centres, range(n), line)

    def function(x):
        x = np.moveaxis(x, -1, 1) if is_last else x
        for axis, factor in enumerate(settings.get("factor", ()), 2):
            x = x.repeat(factor, axis)
        for axis, size in enumerate(settings.get("size", ()), 2):
            x = np.apply_along_axis(interpolated, axis, x, size)
        if "before" in settings:
            filler = {"constant_values": 0.75} if method == "constant" else {}
            x = np.pad(x, [(0, 0), (0, 0), *zip(before, after)], method, **filler)
        return np.moveaxis(x, 1, -1) if is_last else x

    return Case([last(shape) if is_last else shape], function, settings)


def shuffle(dice):
    *lead, groups, width = extents(dice, dice.randint(3, 6))
    shape = [*lead, groups * width]

    def function(x):
        return x.reshape(-1, groups, width).swapaxes(1, 2).reshape(shape)

    return Case([shape], function, {"groups": groups})


def cell_step(mode, from_input, from_state, h, c):
    if mode == "lstm":
        i, f, g, o = np.split(from_input + from_state, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    if mode == "gru":
        (r, z, n), (hr, hz, hn) = np.split(from_input, 3, -1), np.split(from_state, 3, -1)
        return h * sigmoid(z + hz) + (1 - sigmoid(z + hz)) * np.tanh(n + sigmoid(r + hr) * hn), c
    total = from_input + from_state
    return np.tanh(total) if mode == "rnn_tanh" else np.maximum(total, 0), c


def rnn(dice):
    mode = dice.choice(["lstm", "gru", "rnn_tanh", "rnn_relu"])
    steps, batch, features, width = extents(dice, 4, (1, 2, 3, 6))
    layers, directions, is_joined = int(dice.randint(1, 4)), 1 + flip(dice), flip(dice)
    passes, states, gives_states = layers * directions, 1 + (mode == "lstm"), flip(dice)
    gates = width * {"lstm": 4, "gru": 3}.get(mode, 1)
    widths = [directions * width if i >= directions else features for i in range(passes)]
    pieces = [(gates, n) for each in widths for n in (each, width)] + [(gates,)] * 2 * passes
    ends, rate = np.cumsum([math.prod(each) for each in pieces]), float(dice.choice([0, 0.3]))
    mx.random.seed(0)
    ones = nd.ones((steps, batch, directions * width))
    masks = [1, *(values_of(nd.Dropout(ones, rate, mode="always")) for _ in range(layers - 1))]

    def function(x, *rest):
        given = np.split(rest[0], ends[:-1]) if is_joined else rest
        p = [each.reshape(shape) for each, shape in zip(given, pieces)]
        last = []
        for layer in range(layers):
            x, halves = x * masks[layer], []
            for i in range(layer * directions, (layer + 1) * directions):
                h, c, outputs, order = (
                    rest[-states][i],
                    rest[-1][i],
                    [],
                    -1 if i % directions else 1,
                )
                for each in x[::order]:
                    shares = (
                        (each, h)[k] @ p[2 * i + k].T + p[2 * (passes + i) + k] for k in (0, 1)
                    )
                    h, c = cell_step(mode, *shares, h, c)
                    outputs.append(h)
                halves.append(np.stack(outputs[::order]))
                last.append((h, c))
            x = np.concatenate(halves, -1)
        return [x, *np.stack(last, 1)[: states * gives_states]]

    shapes = [(steps, batch, features), *([(ends[-1],)] if is_joined else pieces)]
    settings = {"mode": mode, "state_size": width, "num_layers": layers, "p": rate}
    settings |= {"bidirectional": directions == 2, "num_outputs": 1 + states * gives_states}
    return Case(shapes + [(passes, batch, width)] * states, function, settings | {"is_recorded": 1})


MAKERS = [dense, matmul, interleaved, layer_norm, softmax, dropout, transpose]
MAKERS += [deconvolution, rnn, convolution, batch_norm, pooling, concat, resample, shuffle]


def run(name, inputs, order=(), **settings):
    native.load().operators  # noqa: B018 (this registers them)
    order = order or tuple(range(len(inputs)))
    if "needs_gradient" in settings:
        flags = settings["needs_gradient"].ljust(len(inputs), "0")
        settings["needs_gradient"] = "".join(flags[i] for i in order)
    result = Native(name, tuple(settings.items()), order)(call, inputs, {})
    return result if isinstance(result, list) else [result]


def distinct(dice, shape):
    """Values of bfloat16 of which no two in one channel of an image are equal."""
    positions = math.prod(shape[1:-1])
    numbers = dice.rand(shape[0], positions, shape[-1]).argsort(1).reshape(shape)
    return (1 + numbers // 2 % 128 / 128) * 2.0 ** -(numbers // 256) * (-1) ** numbers


def listed(result):
    return result if isinstance(result, list) else [result]


def test_every_operator_has_cases():
    """tests/compiler has those of the operators that its passes make."""
    files = Path(native.__file__).parent.glob("csrc/operators/*.h")
    made_by_passes = {"fused", "attention", "interleaved_attention", "region", "reshape"}
    assert {file.stem for file in files} == {*made_by_passes, *(x.__name__ for x in MAKERS)}


@pytest.mark.parametrize("seed", [slow_unless(seed < 12, seed) for seed in range(120)])
@pytest.mark.parametrize("maker", MAKERS)
def test_values_and_gradients(maker, seed):
    dice = np.random.RandomState(seed)
    case, is_low = maker(dice), seed % 2
    # A ReLU's kink would turn a rounded state into a wholly different slope.
    is_low = is_low and case.settings.get("mode") != "rnn_relu"
    dtypes = [
        dice.choice(["float32", "bfloat16"]) if is_low else "float32"
        for _ in range(2 + len(case.shapes))
    ]
    values = [rounded(dice.randn(*shape) * 0.6, "bfloat16") for shape in case.shapes]
    if maker is pooling:  # where maxima tie, a difference has no one slope
        values = [distinct(dice, *case.shapes)]
    inputs = [array(x, dtype) for x, dtype in zip(values, dtypes)]
    needed = [dice.rand() < 0.8 for _ in inputs]
    for x in inputs:
        autograd.mark_variables([x], [nd.zeros_like(x)])
    fixed = [nd.array(x, dtype=x.dtype) for x in case.fixed]
    flags = "".join(str(int(each)) for each in needed)
    settings = {"out_type": dtypes[-1], "product_type": dtypes[-2], "needs_gradient": flags}
    mx.random.seed(0)
    with autograd.record():
        outputs = run(maker.__name__, inputs + fixed, **case.settings, **settings)
    expected, tolerance = listed(case.function(*values)), 2e-2 if is_low else 2e-5
    assert [y.shape for y in outputs] == [y.shape for y in expected]
    for y, want in zip(outputs, expected):
        np.testing.assert_allclose(values_of(y), want, atol=tolerance * max(abs(want).max(), 0.1))
    heads = [rounded(dice.randn(*y.shape), "bfloat16") for y in outputs]
    types = ["bfloat16" if y.dtype != np.float32 else "float32" for y in outputs]
    autograd.backward(outputs, list(map(array, heads, types)))

    def total(place, change):
        moved = [x + change * (i == place) if i == place else x for i, x in enumerate(values)]
        return sum(np.vdot(y, head) for y, head in zip(listed(case.function(*moved)), heads))

    for place in np.flatnonzero(needed):
        found = values_of(inputs[place].grad)
        # Along the gradient a wrong size shows, and along a random direction a missing part does.
        for direction in (
            found / max(found.std(), abs(found).max(), 1e-9),
            dice.randn(*found.shape),
        ):
            slope = (total(place, 1e-6 * direction) - total(place, -1e-6 * direction)) / 2e-6
            size = np.linalg.norm(found * direction) + abs(slope) + 0.1
            assert abs(np.vdot(found, direction) - slope) < 3 * tolerance * size, place


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("maker", MAKERS)
def test_a_value_that_is_not_finite_shows_wherever_it_does_in_float64(maker, dtype, bad):
    for seed in range(4):
        dice = np.random.RandomState(seed)
        case = maker(dice)
        values = [rounded(dice.randn(*shape), "bfloat16") for shape in case.shapes]
        values[0].flat[dice.randint(values[0].size)] = bad
        if case.settings.get("masking") == "length" or (maker is softmax and bad > 0):
            continue  # the reference multiplies by its mask, and subtracts no maximum
        inputs = [array(x, dtype) for x in values] + [
            nd.array(x, dtype=x.dtype) for x in case.fixed
        ]
        mx.random.seed(0)
        outputs = run(maker.__name__, inputs, **case.settings, out_type=dtype, product_type=dtype)
        with np.errstate(all="ignore"):
            expected = listed(case.function(*values))[0]
        is_lost = ~np.isfinite(expected) & np.isfinite(values_of(outputs[0]))
        assert not is_lost.any() or (
            maker is softmax and np.isnan(expected).all(-1).any() and bad < 0
        )


@pytest.mark.parametrize("size", [1, 63, 64, 65, 4097, 65536, 65537, 1_400_003])
@pytest.mark.parametrize("rate", [1e-5, 0.1, 0.5, 0.9])
def test_dropout_draws_the_masks_of_mxnet_and_leaves_its_generators_alike(size, rate):
    def draws(drop):
        mx.random.seed(size)
        return [values_of(x) for x in (drop(), drop(), nd.random.uniform(shape=300))]

    ones = nd.ones(size)
    expected = draws(lambda: nd.Dropout(ones, rate, mode="always"))
    for found, want in zip(draws(lambda: run("dropout", [ones], p=rate)[0]), expected):
        np.testing.assert_array_equal(found, want)


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_may_be_given_its_weight_with_the_channels_last(seed):
    dice = np.random.RandomState(seed)
    case = convolution(dice)
    values = [dice.randint(-2, 3, shape).astype("float32") for shape in case.shapes]
    inputs = [nd.array(np.moveaxis(x, 1, -1) if i == 1 else x) for i, x in enumerate(values)]
    settings = {"weight_is_channels_last": True, "product_type": "bfloat16", **case.settings}
    (y,) = run("convolution", inputs, **settings)
    np.testing.assert_array_equal(values_of(y), rounded(case.function(*values), "bfloat16"))


@pytest.mark.parametrize("seed", [slow_unless(seed < 24, seed) for seed in range(600)])
def test_a_float32_convolution_of_integers_is_exact_in_all_three_passes(seed):
    """These shapes take several boxes, blocks of terms and panels, and Winograd's tiles."""
    dice = np.random.RandomState(seed)
    kinds = [(1, 70, 64), (1, 40, 75), (1, 264, 40), (1, 32, 3), (1, 2, 24), (2, 40, 9), (99, 1, 1)]
    case = convolution(dice, kinds, (2, 7, 16, 23), [(3,), (1, 3), (1, 2, 4)][seed % 3])
    values = [dice.randint(-2, 3, shape).astype(float) for shape in case.shapes]
    inputs = list(map(nd.array, values))
    autograd.mark_variables(inputs, [x * np.nan for x in inputs])
    with autograd.record():
        (y,) = run("convolution", inputs, **case.settings)
    expected, head = case.function(*values), dice.randint(-2, 3, y.shape)
    np.testing.assert_array_equal(values_of(y), expected)
    y.backward(nd.array(head))
    for place, x in enumerate(inputs):  # the result is linear in each, so any step is exact
        step = dice.randint(1, 1000, x.shape)
        moved = case.function(
            *(each + step if i == place else each for i, each in enumerate(values))
        )
        assert np.vdot(values_of(x.grad), step) == np.vdot(moved - expected, head), place


def test_winograds_tiles_keep_a_nan_and_a_large_value_within_their_windows():
    x, weight = np.zeros((2, 64, 20, 20)), np.random.randn(64, 64, 3, 3)
    x[0, 5, 7, 8], x[1, 9, 12, 3] = np.nan, 1e30
    (y,) = run("convolution", [nd.array(x), nd.array(weight)], pad=(1, 1))
    reached = np.zeros(y.shape, bool)
    reached[0, :, 6:9, 7:10] = reached[1, :, 11:14, 2:5] = True
    np.testing.assert_array_equal(values_of(y) != 0, reached)


def test_functions_are_precise_over_their_whole_range():
    x = np.concatenate([np.linspace(-100, 100, 20001), np.geomspace(1e-30, 1, 500)]).astype(
        "float32"
    )
    wide = x.astype(float)
    (pair,) = run("softmax", [nd.array(np.stack([x, 0 * x], 1))])
    np.testing.assert_allclose(values_of(pair)[:, 0], sigmoid(wide), 1e-6, 2e-38)
    inputs = [nd.array(x).reshape(1, -1, 1), nd.array([1, 0, 0, 0]), nd.zeros((1, len(x), 1))]
    (tanh,) = run("rnn", inputs, mode="rnn_tanh", state_size=1, num_layers=1)
    np.testing.assert_allclose(values_of(tanh).ravel(), np.tanh(wide), 2e-6)


def test_layer_norm_is_precise_under_a_large_offset():
    x = (1e4 + np.random.randn(4, 4096)).astype("float32").astype(float)
    (y,) = run("layer_norm", [nd.array(x), nd.ones(4096), nd.zeros(4096)], eps=0.0)
    expected = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    np.testing.assert_allclose(values_of(y), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "shapes", "cause"),
    [
        ("dense", [(2, 3), (4, 5)], "weight does not fit"),
        ("matmul", [(2, 3, 4), (3, 4, 5)], "batches differ"),
        ("layer_norm", [(2, 3), (3,), (4,)], "gamma and beta"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(name, shapes, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        run(name, [nd.ones(shape) for shape in shapes])


@pytest.mark.slow
@pytest.mark.parametrize("env", [{"MXAMP_ISA": "avx2"}, {"OMP_NUM_THREADS": "3"}], ids=str)
def test_the_same_holds_with_other_instructions_and_threads(env):
    done = run_python("-m", "pytest", "-q", "-m", "not slow", __file__, env=env)
    assert done.returncode == 0, done.stdout[-2000:]
