"""Running a program, and writing down what went into each step and what came out."""

from typing import NamedTuple

import mxnet as mx
import numpy as np
from programs.forms import GluonScript, ModuleScript
from programs.model import is_statistic
from programs.vocabulary import FEATURES_LAST

_UPDATES = 2


class Record(NamedTuple):
    title: str
    values: dict  # the parameters before it
    batches: list  # pairs of data and the outputs' gradients, which inference does not have
    results: dict
    values_after: dict


def run(program):
    """Inference follows every update, where a cached copy of a weight would be stale."""
    if "numpy" in program.form:
        mx.npx.set_np()
    try:
        return list(_records(program))
    finally:
        mx.npx.reset_np()


def _records(program):
    random, model = np.random.default_rng(program.seed), program.model()
    kind = ModuleScript if program.form.endswith("Module") else GluonScript
    script = kind(program, model, model.first_values(random))
    passes = 2 if program.grad_req == "add" else 1
    shapes = _shapes(program, model, _UPDATES * (passes + 1))
    data = [random.standard_normal(shape, np.float32) for shape in shapes]
    feed = zip(data, _fed(program.feed, data))
    outputs = 1 + sum(part.is_output for part in program.parts[:-1])
    values = script.values()
    for number in range(1, _UPDATES + 1):
        batches, results = [], {}
        if program.grad_req == "add":
            script.zero_gradients()
        for i in range(passes):
            x, array = next(feed)
            batches.append((x, random.standard_normal((outputs, *x.shape), np.float32)))
            results.update(named(i, *script.forward_backward(array, batches[-1][1])))
        script.update()
        before, values = values, script.values()
        results.update(script.gradients(), **changes_of_statistics(before, values))
        yield Record(f"training step {number}", before, batches, results, values)
        x, array = next(feed)
        results = named(0, (script.deploy if number == _UPDATES else script.predict)(array))
        yield Record(f"inference {number}", values, [(x, None)], results, script.values())


def named(batch, outputs, input_gradient=None):
    results = {f"output {i} of batch {batch}": y.asnumpy() for i, y in enumerate(outputs)}
    if input_gradient is not None:
        results[f"input gradient of batch {batch}"] = input_gradient
    return results


def changes_of_statistics(before, after):
    return {name: after[name] - before[name] for name in before if is_statistic(name)}


def _shapes(program, model, count):
    """The first and the fourth are the program's, and the others smaller in turn."""
    if program.feed != "changing_shapes":
        return [program.shape] * count
    fewer = [program.shape[0] - 1, *program.shape[1:]]
    shorter = list(fewer)
    if len(shorter) > 2 and not model.has_fixed_extent:
        shorter[1 if program.layout in FEATURES_LAST else -1] -= 2
    return [tuple([program.shape, fewer, shorter][i % 3]) for i in range(count)]


def _fed(feed, data):
    if feed == "loader_workers":
        samples = mx.gluon.data.SimpleDataset(np.concatenate(data))
        batches = list(mx.gluon.data.DataLoader(samples, len(data[0]), num_workers=1))
        return [x.as_nd_ndarray() for x in batches]
    return [mx.nd.array(x, mx.cpu_pinned() if feed == "pinned_memory" else mx.cpu()) for x in data]
