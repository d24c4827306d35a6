"""The list of random operators, against what MXNet does."""

from mxamp._mxnet.operators import call
from mxamp.graph.randomness import is_random

import mxnet as mx
import pytest

CASES = [
    ("Dropout", {}),
    ("Dropout", {"mode": "always"}),
    ("Dropout", {"p": 0}),
    ("LeakyReLU", {"act_type": "leaky"}),
    ("_shuffle", {}),
    ("_random_normal_like", {}),
    ("_sample_exponential", {}),
    ("_npi_exponential", {"scale": None, "size": (16, 4, 3)}),
    ("_npi_gumbel", {"loc": None, "scale": 1, "size": (16, 4, 3)}),
    ("_image_random_brightness", {"min_factor": 0.5, "max_factor": 2}),
    ("gamma", {}),
]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("op", "attrs"), CASES)
def test_an_operator_is_random_if_two_calls_differ(op, attrs, training):
    x = mx.nd.random.uniform(0.1, 1, (16, 4, 3))
    with mx.autograd.pause(train_mode=training):
        first, second = (call(op, x, **attrs)[0].asnumpy() for _ in range(2))
    assert is_random(op, attrs, training) == (first != second).any()


def test_a_density_is_not_random():
    assert not is_random("_random_pdf_normal", {})
