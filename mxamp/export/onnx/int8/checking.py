"""Searching for the layers that can be int8, and measuring the file against the float32 one."""

from __future__ import annotations

import math
import shutil
import timeit
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple

from mxamp.export.onnx import onnx_file
from mxamp.export.onnx.checking import Checked, Exporter, runner
from mxamp.export.onnx.int8.calibration import batch_axes, halves, method_for, rows_of
from mxamp.export.onnx.int8.quantizer import Feed, Method, Quantizer
from mxamp.export.trials import tried, worst
from mxamp.graph.running import to_numpy
from mxamp.numerics.ranges import Range
from mxamp.verify.comparison import Comparison, OutputResult, Runner
from mxamp.verify.layer_ranges import LayerRanges
from mxamp.verify.samples import Samples
from mxamp.verify.search import Bisection, Reason, run_budget

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.05, 200  # of the timing


class Quantized(NamedTuple):
    checked: Checked
    method: Method
    calibrated_on: int  # samples
    judged_on: int
    is_held_out: bool
    kept: dict[str, Reason]
    layer_count: int
    runs: int
    float32_bytes: int
    milliseconds: tuple[float, float] | None  # in int8, and in float32


def quantized(
    exporter: Exporter,
    plain: Checked,
    samples: Samples,
    comparison: Comparison,
    excluded: Collection[str],
    ranges: Callable[[], Mapping[str, LayerRanges]],
    tolerance: float,
    on_run: Callable[[], None],
) -> Quantized:
    """Put an int8 file in place of the float32 one that `exporter` has written and checked."""
    if len(plain.files) > 1:
        raise ValueError("int8 takes a model of at most 2 GB in float32; use --dtype float16")
    (path,) = plain.files
    method = method_for(exporter.graph, exporter.axes)
    if method == "static" and samples.random_inputs:
        raise ValueError(
            "this model's int8 file clips its values to the ranges that the samples show, so "
            "random input cannot stand in for them; give real samples with --data"
        )
    parts = halves(samples, exporter.axes) if method == "static" else None
    calibration, judged = parts or (samples, samples)
    judge, calibrating = (
        (Comparison(judged), Comparison(calibration)) if parts else (comparison,) * 2
    )
    feeds = [{k: to_numpy(v) for k, v in each.items()} for each in calibrating.with_choices()]
    # The whole model, and then its probe if it has one.
    quantizers = [Quantizer(file, method, each.layer_of) for file, each in exporter.written_files]
    files = [path.with_name(f"{path.name}.int8-{number}") for number in range(len(quantizers))]
    last: dict[frozenset[str], tuple[list[OutputResult], list[Runner]]] = {}

    def attempt(kept: Collection[str]) -> tuple[list[OutputResult], list[Runner]]:
        if (key := frozenset(kept)) not in last:
            last.clear()
            on_run()
            for quantizer, file in zip(quantizers, files):
                quantizer.write(file, kept, feeds)
            runners = [runner(onnx_file.Session(file)) for file in files]
            last[key] = judge.outputs_in(runners[0], runners[-1], tolerance), runners
        return last[key]

    layers = list(dict.fromkeys(quantizers[0].layers.values()))
    search = Bisection(lambda kept: worst(attempt(kept)[0]), tolerance)
    search.kept = dict.fromkeys(sorted(excluded), Reason("excluded", "excluded on request"))
    candidates = [name for name in layers if name not in excluded]
    search.budget = run_budget(len(candidates))
    if not search.passes():
        measured = ranges()
        candidates.sort(key=lambda name: -_coarseness(measured.get(name), method))
        search.keep_culprits(candidates)
    is_found = not set(layers) <= set(search.kept) and search.passes()
    kept = search.kept if is_found else search.closest_with(layers)
    outputs, runners = attempt(kept)
    # The float32 file has settled which axes are free. Quantizing changes no shape.
    batch = [each.dimension for each in plain.trials if each.dimension.name == "batch" and is_found]
    checks = (
        tried(judged, each, runners[0], runners[-1], tolerance, lambda _: worst(outputs))
        for each in batch
    )
    trials = list(filter(None, checks))
    passed = is_found and worst(outputs) <= tolerance and all(each.passed for each in trials)
    one_sample = rows_of(judged, 0, batch_axes(exporter.axes), range(1))
    times = _milliseconds(files[0], path, one_sample) if passed else None
    size = path.stat().st_size
    shutil.move(files[0], path)
    return Quantized(
        plain._replace(outputs=outputs, trials=trials, passed=passed),
        method,
        calibration.size * (method == "static"),
        judged.size,
        parts is not None or method == "dynamic",
        {name: reason for name, reason in search.kept.items() if name in kept},
        len(layers),
        len(search.errors),
        size,
        times,
    )


def _coarseness(ranges: LayerRanges | None, method: Method) -> float:
    """Even steps up to the largest value are coarse for the usual ones, if that is an outlier."""

    def crest(values: Range) -> float:
        summary = values.summary()
        counts = summary["histogram"].items() if summary else ()
        squares = sum(count * 4.0 ** int(exponent) for exponent, count in counts)
        return values.largest / math.sqrt(squares / values.count) if squares else 0.0

    if ranges is None:
        return 0.0
    parts = [ranges.inputs, *sorted(ranges.weights.values(), key=lambda each: each.count)[-1:]]
    return max(map(crest, parts + [ranges.outputs] * (method == "static")))


def _milliseconds(first: Path, second: Path, feed: Feed) -> tuple[float, float]:
    """The files take turns, and the best round of each counts, since other work only adds time."""
    calls = [partial(onnx_file.Session(each), feed) for each in (first, second)]
    slowest = max(timeit.timeit(call, number=1) for call in calls)
    count = min(math.ceil(_ROUND_SECONDS / slowest), _MOST_CALLS)
    rounds = [[timeit.timeit(call, number=count) for call in calls] for _ in range(_ROUNDS)]
    low, wide = (1000 * min(each) / count for each in zip(*rounds))
    return low, wide
