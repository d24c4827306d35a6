"""MXNet on numpy 2 and Python 3.14. Each expected value is the one that numpy 1.26 gives."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import mxamp
from mxamp._mxnet.modern.names import IS_NUMPY_2

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd
from support import needs_operators, output_and_gradients, run_python

FOUR, THREE, ONE = np.int64(4), np.int32(3), np.int64(1)


def half(values):
    return nd.array(values, dtype="float16")


class OwnMetric(mx.metric.EvalMetric):
    def __init__(self):
        super().__init__("own")
        self.total = 0

    def update(self, labels, predictions):
        self.total += predictions[0].asnumpy().sum()
        self.num_inst += 1

    def get(self):
        return self.name, self.total / self.num_inst


@pytest.mark.parametrize(
    ("metric", "label", "prediction", "expected"),
    [
        ("loss", [0], [900], 900),
        ("mae", [0], [900], 900),
        ("mse", [0], [30], 900),
        ("rmse", [0], [30], 30),
        ("ce", [0] * 64, [[2**-14, 1]] * 64, 14 * math.log(2)),
        ("nll_loss", [0] * 64, [[2**-14, 1]] * 64, 14 * math.log(2)),
        (lambda label, prediction: prediction.sum(), [0], [900], 900),
        (lambda label, prediction: (prediction.sum(), label.sum()), [900], [1800], 2),
        (lambda label, prediction: prediction.astype("uint8")[0], [0], [200], 200),
        (OwnMetric, [0], [900], 900),
    ],
)
def test_a_metric_sums_float16_batches_in_float64(metric, label, prediction, expected):
    metric = metric() if metric is OwnMetric else mx.metric.create(metric)
    batch = [half(label)], [half(prediction)]
    for _ in range(150):
        metric.update(*batch)
    assert metric.get()[1] == metric.get_global()[1] == pytest.approx(expected, rel=3e-4)


def test_a_metric_keeps_small_float32_terms_after_a_large_one():
    metric = mx.metric.MAE()
    for error in [2**25] + [1] * 9:
        metric.update([nd.zeros(1)], [nd.array([error])])
    assert metric.sum_metric == 2**25 + 9 and json.dumps(metric.num_inst) == "10"


def test_a_metric_adds_a_float16_to_a_large_python_number():
    values = iter([1e6, np.float16(1)])
    metric = mx.metric.create(lambda label, prediction: next(values))
    metric.update([nd.zeros(1)] * 2, [nd.zeros(1)] * 2)
    assert metric.get()[1] == 500000.5


def test_perplexity_counts_more_words_than_float16_can():
    metric = mx.metric.Perplexity(ignore_label=1)
    metric.update([nd.zeros(1000)] * 70, [nd.full((1000, 2), 0.5, dtype="float16")] * 70)
    assert metric.num_inst == 70000 and metric.get()[1] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 60000), ("float32", 2**24), ("uint8", 200), ("int8", 127), ("int32", 2**31 - 1)],
)
def test_asscalar_keeps_its_type_and_widens_beside_python_numbers(dtype, value):
    scalar = nd.array([value], dtype=dtype).asscalar()
    assert isinstance(scalar, np.dtype(dtype).type) and np.array([scalar]).dtype == dtype
    assert repr(scalar) == repr(np.dtype(dtype).type(value))
    assert pickle.loads(pickle.dumps(scalar)) in {scalar}
    results = [sum([scalar] * 3), scalar + 1, 1 - scalar, scalar * 1000, 1 / scalar, scalar**2]
    expected = [3 * value, value + 1, 1 - value, value * 1000, 1 / value, value**2]
    assert [each.item() for each in results] == expected
    assert scalar < value + 0.5 and float(abs(-(scalar - scalar)) + 2**40 + 1) == 2**40 + 1
    assert (scalar * np.ones(1, dtype)).dtype == (scalar - scalar).dtype == dtype


def test_layerwise_rates_are_computed_in_float64():
    assert mx.optimizer.LBSGD()._get_lars(half([0]), half([0]), 0) == 0.01  # not 0 / 0
    rate = mx.optimizer.LARS(eta=1, eps=0)._get_lars(0, nd.array([1]), nd.array([3]), 1, 0)
    assert float(rate) == 1 / 3


def test_numpy_scalars_in_attributes_work_in_any_thread():
    def work():
        part = nd.slice(nd.ones((FOUR, THREE)), begin=(ONE, None), end=[THREE, ONE])
        symbol = mx.sym.reshape(mx.sym.var("x", shape=(FOUR, THREE)), shape=(THREE, FOUR))
        anchors = mx.sym.contrib.MultiBoxPrior(symbol, sizes=list(np.float32([0.1, 0.5])))
        return part.shape, symbol.infer_shape()[1], anchors.attr("sizes"), repr(FOUR)

    with ThreadPoolExecutor() as pool:
        *results, printed = pool.submit(work).result()
    assert results == [(2, 1), [(3, 4)], "[0.1, 0.5]"]
    assert printed == ("np.int64(4)" if IS_NUMPY_2 else "4")


def test_numpy_scalars_reach_data_iterators_and_optimizers(tmp_path):
    (tmp_path / "rows.csv").write_text("1,2,3\n")
    rows = mx.io.CSVIter(data_csv=str(tmp_path / "rows.csv"), data_shape=(THREE,), batch_size=ONE)
    weight = rows.next().data[0].copy()
    mx.optimizer.SGD(learning_rate=np.float64(0.5)).update(0, weight, nd.ones((1, 3)), None)
    assert weight.asnumpy().tolist() == [[0.5, 1.5, 2.5]]


@needs_operators
@pytest.mark.parametrize("hybrid", [False, True])
def test_the_rules_read_numpy_scalars_as_numbers(own_bfloat16, hybrid):
    def results(integer):
        mx.random.seed(0)
        pair = (integer(3), integer(3))
        net = gluon.nn.HybridSequential(prefix="")
        net.add(gluon.nn.Conv2D(integer(32), pair, padding=(integer(1),) * 2, prefix="conv_"))
        net.add(gluon.nn.MaxPool2D(pair))
        net.initialize()
        net.hybridize(hybrid)
        with mxamp.autocast("fastest"):
            return output_and_gradients(net, nd.random.normal(shape=(8, 32, 12, 12)))

    np.testing.assert_equal(results(np.int64), results(int))


def test_a_module_is_cast_with_numpy_scalars_in_its_shapes():
    mxamp.init("float16")
    symbol = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=ONE, no_bias=True, name="fc")
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", (FOUR, THREE))], for_training=False)
    module.init_params(mx.init.One())
    module.forward(mx.io.DataBatch([nd.full((4, 3), 1 + 2**-12)]))
    assert module.get_outputs()[0].asnumpy().tolist() == [[3]] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_mxnet_takes_from_the_old_numpy_works():
    x = mx.np.array([[3, 1], [2, 4]])
    assert mx.np.msort(x).tolist() == [[2, 1], [3, 4]]
    assert mx.np.in1d(x, mx.np.array([1, 4])).tolist() == [False, True, False, True]
    assert mx.np.trapz(x).tolist() == [2, 3] and mx.np.alltrue(x) and np.prod(x).item() == 24
    assert mx.np.allclose(x, x) and np.isneginf(mx.np.NINF)
    assert mx.np.pad(x, ((1, 0), (0, 0)), "constant").tolist() == [[0, 0], [3, 1], [2, 4]]
    assert mx.np.resize(x, (ONE, THREE)).tolist() == [[3, 1, 2]]
    assert nd.moveaxis(nd.ones((1, 2, 3)), 0, -1).shape == (2, 3, 1)
    handler = gluon.contrib.estimator.EarlyStoppingHandler(mx.metric.Loss(), mode="min")
    handler.train_begin(None)
    assert handler.best == math.inf
    header, data = mx.recordio.unpack(mx.recordio.pack((0, [1, 2], 7, 0), b"data"))
    assert (header.label.tolist(), header.id, data) == ([1, 2], 7, b"data")


@pytest.mark.filterwarnings("ignore:Conversion of an array")
def test_entropy_calibration_gives_a_threshold_that_is_a_number():
    counts, edges = np.histogram(np.linspace(-1, 1, 9000), 301)
    find = mx.contrib.quantization._get_optimal_threshold
    assert 0.8 < float(find((counts, edges, -1, 1, 1), "int8")[2]) <= 1


@pytest.mark.parametrize("loader", ["DataLoader", "DataLoaderV1"])
def test_workers_take_a_lambda(loader):
    data = gluon.data.SimpleDataset([1.0, 2.0, 3.0, 4.0]).transform(lambda x: x * 2)
    batches = getattr(gluon.data.dataloader, loader)(data, batch_size=2, num_workers=1)
    assert [batch.asnumpy().tolist() for batch in batches] == [[2, 4], [6, 8]]


@pytest.mark.slow
def test_importing_leaves_the_script_s_numpy_and_multiprocessing_alone():
    script = """
import multiprocessing, numpy, sys
def state():
    names = {name for name, value in vars(numpy).items() if not isinstance(value, type(sys))}
    return names - {"bool"}, numpy.get_printoptions(), multiprocessing.get_start_method(True)
before = state()
import mxamp
assert state() == before
assert sys.version_info < (3, 12) or "distutils.version" not in sys.modules
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_script_under_the_command_has_forked_workers_and_numpy_1_names(tmp_path):
    (tmp_path / "script.py").write_text("""
import multiprocessing, mxnet, numpy
worker = multiprocessing.Process(target=lambda: print(numpy.float_(numpy.product([2, 3]))))
worker.start()
worker.join(60)
""")
    result = run_python("-m", "mxamp", "run", tmp_path / "script.py")
    assert result.stdout == "6.0\n", result.stderr
