"""The check against models that are wrong on purpose, and against data that would hide a fault."""

from mxamp import audit
from mxamp.checkpoint.files import read_model
from mxamp.graph.running import from_numpy
from mxamp.verify.comparison import Comparison
from mxamp.verify.data import normalise_data
from mxamp.verify.distances import changed_pick_error, worst_sample_error
from mxamp.verify.samples import prepare_samples

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import SHARED, convert, kept, mlp, normal, save
from support import rounded

TOLERANCE = 0.01
# Each makes a wrong copy of one layer's weight.
MUTATIONS = {
    "a tenth too large": lambda w, r: w * 1.1,
    "noise of a tenth": lambda w, r: w + r.normal(0, w.std() / 10, w.shape),
    "three bits of precision": lambda w, r: np.ldexp(
        np.rint(np.frexp(w)[0] * 8), np.frexp(w)[1] - 3
    ),
    "a tenth flushed to zero": lambda w, r: w * (r.random(w.shape) > 0.1),
    "units shifted by one": lambda w, r: np.roll(w, 1, axis=0),
    "inputs reversed": lambda w, r: w.reshape(len(w), -1)[:, ::-1].reshape(w.shape),
}


def disguised(disguise, symbol, weights, data):
    """The same picks, beside values that dominate one norm over all samples."""
    width = len(weights["fc3_bias"])
    if disguise == "huge sample":
        data[0, 0] = 99999
    elif disguise == "common offset":
        symbol = symbol + 1000
    elif disguise == "offset for each class":
        symbol = mx.sym.broadcast_add(symbol, mx.sym.arange(width) * 100)
    elif disguise != "none":
        symbol = mx.sym.broadcast_add(symbol, (mx.sym.arange(width) < 3) * float(disguise))
    return symbol, weights, data


def outputs_of_mutants(symbol, params, data):
    """The report's outputs for the model rounded to float16, and for each mutant."""
    model = read_model(symbol, params)
    samples = prepare_samples(model, normalise_data(data, None))
    comparison, model = Comparison(samples), samples.model
    weights = {k: v.asnumpy() for k, v in model.params.items() if k.endswith("weight")}

    def outputs(changed):
        arrays = {k: from_numpy(np.float32(v)) for k, v in changed.items()}
        return comparison.outputs(model.graph, {**model.params, **arrays})

    random = np.random.default_rng(0)
    names = random.permutation(sorted(weights))[:4]
    mutants = [outputs({k: f(weights[k], random)}) for k in names for f in MUTATIONS.values()]
    return outputs({k: rounded(v, "float16") for k, v in weights.items()}), mutants


def caught(mutants, key="error"):
    return sum(max(each[key] for each in outputs) > TOLERANCE for outputs in mutants)


@pytest.mark.parametrize(
    ("disguise", "least"),
    [
        *((each, 24) for each in ("none", "huge sample", "common offset", "1e9", "-1e9", "-1e3")),
        ("offset for each class", 16),  # there an error counts only from a tenth on
    ],
)
def test_a_corrupt_layer_is_caught_whatever_lies_beside_it(disguise, least, tmp_path):
    files = save(tmp_path, *disguised(disguise, *mlp(), normal(64, 32)))
    right, mutants = outputs_of_mutants(*files)
    print(
        f"caught {caught(mutants)}, by one norm {caught(mutants, 'relative_l2')}, of {len(mutants)}"
    )
    assert not caught([right]) and caught(mutants) >= least


@pytest.mark.slow
@pytest.mark.parametrize("entry", cases.shared_models(with_weights=True))
def test_a_corrupt_layer_of_a_real_model_is_caught(entry):
    right, mutants = outputs_of_mutants(
        *(SHARED / entry[k] for k in ("symbol", "params", "sample"))
    )
    by_one_norm = caught(mutants, "relative_l2")
    print(f"caught {caught(mutants)}, by one norm {by_one_norm}, of {len(mutants)}")
    assert not caught([right]) and caught(mutants) >= max(by_one_norm, 0.75 * len(mutants))


@pytest.mark.parametrize("disguise", ["huge sample", "common offset", "1e9"])
def test_the_search_keeps_the_layer_that_one_norm_would_let_through(disguise, tmp_path):
    """The answer is in digits of `fc3` that float16 lacks, since its inputs sum to zero."""
    data = normal(64, 32)
    data -= data.mean(axis=1, keepdims=True)
    first = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=32, no_bias=True, name="fc0")
    symbol = mx.sym.FullyConnected(first, num_hidden=8, name="fc3")
    weights = {"fc0_weight": np.eye(32, dtype="f") * 64, "fc3_bias": np.zeros(8, "f")}
    weights["fc3_weight"] = 1 + 2e-4 * normal(8, 32, seed=1)
    report = convert(save(tmp_path, *disguised(disguise, symbol, weights, data)), target="cpu")
    assert report["passed"] and kept(report) == {"fc3": "sensitive"}


def test_the_error_is_that_of_the_worst_sample_over_its_spread():
    original = normal(50, 400) + 70
    other = original.copy()
    other[7] += original[7].std() * normal(400, seed=1) / 2
    expected = np.sqrt(np.mean((other[7] - original[7]) ** 2)) / original[7].std()
    assert worst_sample_error([(original, other)]) == pytest.approx(expected, rel=0.03)
    assert worst_sample_error([(original.T, other.T)], 1) == pytest.approx(expected, rel=0.03)


def test_one_value_for_each_sample_is_held_against_the_other_samples():
    original = 1000 + normal(200, 1)
    assert worst_sample_error([(original, rounded(original, "float16"))]) > 0.1
    assert worst_sample_error([(original - 1000, rounded(original - 1000, "float16"))]) < 0.002


@pytest.mark.parametrize("width", [1, 50])
def test_noise_between_copies_of_a_sample_is_no_yardstick(width):
    first, second = normal(2, width) + 3
    copies = np.stack([first, first * (1 + 1e-4 * normal(width, seed=1))])
    assert worst_sample_error([(copies, copies[::-1])], are_copies=True) < 1e-3
    assert worst_sample_error([(copies, copies[::-1])]) > TOLERANCE
    mixed = [np.vstack([each, second]) for each in (copies, copies[::-1])]
    assert worst_sample_error([tuple(mixed)]) < TOLERANCE


@pytest.mark.parametrize(("lead", "counts"), [(0.001, False), (0.05, True)])
def test_a_changed_pick_counts_unless_it_was_a_near_tie(lead, counts):
    original = np.tile(np.float32([1, 1 - lead, 0, -1e9]), (5, 1))
    other = original.copy()
    other[3, :2] = other[3, 1::-1]
    error = changed_pick_error([(original, other)], 1)
    assert error == pytest.approx(lead, rel=0.01) and (error > TOLERANCE) == counts


@pytest.mark.parametrize(
    ("data", "bias", "lack"),
    [
        (np.zeros((4, 32)), 1, "one value throughout"),
        (normal(4, 32), -100, "constant on them"),
        (np.tile(normal(32), (4, 1)), 1, "same output for each"),
    ],
)
def test_samples_that_prove_nothing_do_not_pass_in_silence(data, bias, lack, tmp_path):
    symbol, weights = mlp(1)
    weights["fc0_bias"] += bias
    files = save(tmp_path, mx.sym.relu(symbol), weights, data)
    for check in (lambda: convert(files), lambda: audit(*files[:2], data=data)):
        with pytest.warns(UserWarning, match=f"the samples prove nothing: .*{lack}"):
            report = check()
        assert lack in report["verdict"] and lack in report["lack_of_evidence"]
    assert convert(save(tmp_path, *mlp(1)))["lack_of_evidence"] is None
