"""Writes data/COMMIT. It is run once for each release, with that release installed."""

import inspect
import json
import pickle
import sys
from pathlib import Path

import mxamp

import mxnet as mx

DATA = Path(__file__).with_name("data")
X = [[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]]


def network():
    net = mx.gluon.nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(mx.gluon.nn.Dense(4, in_units=3), mx.gluon.nn.BatchNorm(in_channels=4))
        net.add(mx.gluon.nn.Dense(1, in_units=4))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    return net


def backward(net, trainer):
    with mx.autograd.record():
        loss = (net(mx.nd.array(X)) - mx.nd.array([[1], [3]])) ** 2
    with mxamp.scale_loss(loss, trainer) as scaled:
        scaled.backward()


def weights(net):
    return [p.data().astype("float32").asnumpy().tolist() for p in net.collect_params().values()]


def signatures(module):
    found = {}
    for name in module.__all__:
        item = getattr(module, name)
        kinds = reversed(item.__mro__) if inspect.isclass(item) else ()
        members = [x for kind in kinds if "mxamp" in kind.__module__ for x in vars(kind).items()]
        named = [(name, item), *((f"{name}.{k}", v) for k, v in members if k[0] != "_")]
        for label, each in named:
            is_own = inspect.isfunction(each) or inspect.isfunction(getattr(each, "__init__", None))
            parameters = inspect.signature(each).parameters.values() if is_own else ()
            found[label] = [str(p.replace(annotation=p.empty)) for p in parameters]
    return found


def main(folder):
    folder.mkdir()
    expected = {"api": {"mxamp": signatures(mxamp), "mxamp.compat": signatures(mxamp.compat)}}
    for dtype in ("float16", "bfloat16"):
        net = mxamp.cast_model(network(), dtype)
        (folder / f"block-{dtype}.pickle").write_bytes(pickle.dumps(net))
        expected[f"block-{dtype}"] = net(mx.nd.array(X)).asnumpy().tolist()

    net = mxamp.cast_model(network())
    scaler = mxamp.LossScaler(64, scale_seq_len=2)
    trainer = mx.gluon.Trainer(net.collect_params(), mxamp.AdaGrad(learning_rate=0.1))
    mxamp.init_trainer(trainer, scaler)
    for _ in range(3):
        backward(net, trainer)
        result = trainer.step(2)
    saved = {"scaler": scaler, "result": result, "training": (net, trainer)}
    saved["optimizer"] = mxamp.AdaGrad(learning_rate=0.25)
    for name, item in saved.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(item))
    expected.update(scaler=scaler.state_dict(), weights=weights(net))
    backward(net, trainer)
    (folder / "training-before-step.pickle").write_bytes(pickle.dumps((net, trainer)))
    trainer.step(2)
    expected["next_weights"] = weights(net)

    model = mxamp.convert_hybrid_block(network(), cast_optional_params=True)
    expected["converted"] = model(mx.nd.array(X)).asnumpy().tolist()
    (folder / "converted.pickle").write_bytes(pickle.dumps(model))
    (folder / "report.json").write_text(json.dumps(mxamp.audit(network(), mx.nd.array(X))))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(DATA / sys.argv[1])
