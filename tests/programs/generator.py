"""From a seed to a program: a model, the form in which it runs, and how it is fed."""

import math
from functools import cache
from random import Random
from typing import NamedTuple

import mxnet as mx
from programs.model import FREEZINGS, Model, Part, is_statistic
from programs.vocabulary import IMAGES, LAYOUTS_OF, ROWS, SEQUENCES, SIGNALS, STEPS

FORMS = (
    "calls",
    "hybridized",
    "static_alloc",
    "Module",
    "BucketingModule",
    "numpy_calls",
    "numpy_hybridized",
)
FEEDS = ("arrays", "changing_shapes", "loader_workers", "pinned_memory")
# The rules change their answers at 2**8, 2**11, 2**14, 2**15, 2**17 and 2**19 values; at 2**16,
# 2**21 and 2**24 multiplications; at 16 and 128 rows, 8 features, and 4 and 16 channels. A shape
# that lies on a threshold falls below it when the feed changes shapes.
SHAPES = {
    ROWS: [(12, 6), (16, 16), (64, 32), (16, 1024), (128, 128), (128, 384), (256, 256), (523, 250)],
    SEQUENCES: [
        *[(4, 5, 6), (4, 8, 8), (8, 9, 32), (8, 8, 256), (16, 8, 128), (32, 16, 128)],
        *[(7, 19, 130), (32, 8, 256), (4, 64, 256), (64, 32, 64), (256, 8, 256)],
    ],
    SIGNALS: [(4, 3, 10), (4, 16, 32), (8, 33, 62), (8, 64, 128), (16, 48, 200)],
    IMAGES: [
        *[(4, 3, 6, 6), (4, 8, 8, 8), (8, 4, 40, 40), (4, 16, 16, 16), (8, 15, 18, 22)],
        *[(8, 32, 16, 16), (6, 58, 14, 14), (16, 64, 4, 4), (8, 32, 32, 32), (8, 16, 64, 64)],
    ],
}
_SHARING = ("repeated", "branches", "equal_inputs", "tied")
_USES = (2, 3, 4, 5, 7, 8, 9, 12, 16, 20)
# To bound a program's time: the values of all uses of all steps, or a quarter of their weights.
_MAX_VALUES = 2**19
_COSTLY = ("attention", "masked_attention", "interleaved_attention", "lstm_cell", "gru_cell")


class Program(NamedTuple):
    seed: int
    layout: str
    shape: tuple
    parts: tuple
    form: str
    feed: str = "arrays"
    grad_req: str = "write"
    has_input_gradient: bool = True

    def __str__(self):
        settings = (f"{key}={value!r}" for key, value in self._asdict().items() if key != "parts")
        return "\n".join([", ".join(settings), *(f"  {part}" for part in self.parts)])

    def model(self):
        return Model(self.layout, self.shape, self.parts)


def _alone(step):
    layout = LAYOUTS_OF[step][0]
    return Model(layout, SHAPES[layout][0], [Part(step)])


def _has_statistics(step):
    return any(map(is_statistic, _alone(step).collect_params()))


@cache
def _has_numpy_form(step):
    mx.npx.set_np()
    try:
        _alone(step)
    except AttributeError as error:
        if "SimpleNamespace" not in str(error):
            raise
        return False
    finally:
        mx.npx.reset_np()
    return True


def _runs_in(form, step):
    if "Module" in form:
        return step not in ("cond", "while_loop")  # it cannot infer their shapes
    return "numpy" not in form or _has_numpy_form(step)


def generate(seed, fewest_values=0):
    """Consecutive seeds go through the forms, and through the vocabulary."""
    random, (lap, place) = Random(seed), divmod(seed, len(STEPS))
    featured, form = list(STEPS)[place], FORMS[(lap + place) % len(FORMS)]
    if not _runs_in(form, featured):
        form = random.choice([x for x in FORMS if _runs_in(x, featured)])
    steps = [x for x in STEPS if _runs_in(form, x)]
    layout = random.choice(LAYOUTS_OF[featured])
    shape = random.choice([x for x in SHAPES[layout] if math.prod(x) >= fewest_values])
    steps = [x for x in steps if layout in LAYOUTS_OF[x]]
    # The steps that only this layout has are its layers, which would otherwise be rare.
    odds = [3 if len(LAYOUTS_OF[x]) < len(SHAPES) else 1 for x in steps]
    budget = _MAX_VALUES // max(math.prod(shape), shape[-1] ** 2 // 4)
    chosen = [featured, *random.choices(steps, odds, k=min(random.randint(1, 4), budget))]
    random.shuffle(chosen)
    # The first layer's gradient shows what became of its result's, where the input has none.
    parts = [Part("linear")]
    for step in chosen:
        parts.append(_part(random, step, budget // (4 if step in _COSTLY else 1)))
        budget -= parts[-1].uses
    if random.random() < 0.5:
        parts.insert(random.randint(1, len(parts)), _crowded_part(random, shape))
    if random.random() < 0.3:
        parts.append(parts.pop(0))
    grad_req = random.choice(["write", "write", "add"])
    feed = random.choices(FEEDS, [4, 4, 1, 1])[0]
    return Program(seed, layout, shape, tuple(parts), form, feed, grad_req, random.random() < 0.5)


def _crowded_part(random, shape):
    """From eight users on MXNet sums gradients in place, which mxamp's operators cannot do."""
    uses = random.choice([8, 9, 20] if math.prod(shape) < 2**15 else [8])
    is_light = math.prod(shape) <= 2**16 and shape[-1] <= 256
    step = random.choice(["layer_norm", "residual_norm", "bias"] if is_light else ["bias"])
    return Part(step, random.choice(_SHARING), uses)


def _part(random, step, most_uses):
    wiring, uses = random.choice(["once", "once", "residual"]), 1
    if most_uses > 1 and random.random() < 0.4:
        wiring = random.choice(_SHARING)
        # Stock MXNet cannot build a graph with 8 lookups by indices that come from one input.
        uses = min(random.choice(_USES), most_uses, 7 if step == "embedding" else most_uses)
    # The BatchNorm in it has one set of statistics, which MXNet updates in no fixed order.
    if step == "gluon_convolutions" and wiring in ("repeated", "tied"):
        wiring = "branches"
    frozen = random.choices(list(FREEZINGS), [7, 1, 1, 1])[0]
    # Stock MXNet updates statistics in the backward pass, which skips a frozen first layer.
    if frozen == "everything" and _has_statistics(step):
        frozen = "weights"
    return Part(step, wiring, uses, frozen, random.random() < 0.15)
