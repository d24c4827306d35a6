"""One process of a test cluster: prints what it saw as JSON. Its argument names the engine."""

import json
import sys

import mxamp

import mxnet as mx
import numpy as np
from support import backward, linear_loss, parameter, value

engine = sys.argv[1]
report = {}


def results_of_trainer(make_trainer, rank):
    # Workers start from different weights, and take rank 0's at the first step.
    weight = parameter(1 + rank * (engine != "horovod"), "float16")
    other = parameter(1, "float32" if engine == "horovod" else "bfloat16", name="other")
    wide = [parameter(np.ones(50_000), name=f"wide{i}") for i in range(20)]
    trainer = mxamp.init_trainer(make_trainer([weight, other, *wide]), mxamp.LossScaler(8))
    steps = []

    def step(slope, offset=0.0, with_other=True):
        pairs = [(weight, slope), *[(p, 0) for p in wide], *[(other, 1)] * with_other]
        backward(trainer, *pairs, offset=offset)
        norm = mxamp.clip_grad_norm(trainer, 1e9)
        steps.append([*trainer.step(1, ignore_stale_grad=True), str(norm)])

    step(rank, with_other=rank == 0)
    step(np.inf if rank == 1 else 1)
    step(1, offset=np.nan if rank == 0 else 0)
    step(10_000)  # 40,000 on each worker
    trainer.loss_scaler.loss_scale = 2**18
    losses = lambda: [linear_loss(p, rank * (p is weight)) for p in trainer._params]  # noqa: E731
    steps.append(mxamp.run_step(trainer, losses, 1))
    weights = [value(weight)[0], value(other)[0], float(np.mean([value(p) for p in wide]))]
    return {"steps": steps, "weights": weights, "scale": trainer.loss_scaler.loss_scale}


def results_under_the_switch(make_trainer, rank):
    """Each worker finds a scale of its own, and only one has a bad batch."""
    mxamp.init(auto=True)
    net = mx.gluon.nn.Dense(1, use_bias=False, in_units=1)
    net.initialize(mx.init.One())
    trainer, applied = make_trainer([net.weight]), []
    for slope in (1024 * rank, np.nan if rank else 1, 2):
        with mx.autograd.record():
            loss = net(mx.nd.ones((1, 1))) * slope
        loss.backward()
        applied.append(trainer.step(1).applied)
    mxamp.deinit()
    return [applied, value(net.weight).item()]


def by_name(params):
    return {param.name: param for param in params}


def run_sparse(kvstore):
    net = mx.gluon.nn.Embedding(4, 1, sparse_grad=True)
    net.initialize(mx.init.One())
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25}, kvstore)
    mxamp.init_trainer(trainer)
    for factor in (1e36 if kvstore.rank else 1, 1):
        with mx.autograd.record():
            loss = net(mx.nd.array([kvstore.rank, 2])) * factor
        with mxamp.scale_loss(loss, trainer) as scaled:
            scaled.backward()
        trainer.step(1)
    return value(net.weight).ravel().tolist()


def run_module(kvstore):
    y = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    module = mx.mod.Module(mx.sym.MakeLoss(y), label_names=None)
    mxamp.init_module(module, mxamp.LossScaler(8))
    module.bind([("data", (1, 1))])
    module.init_params(mx.init.Constant(1 + kvstore.rank))
    module.init_optimizer(kvstore, optimizer_params={"learning_rate": 0.25})
    reasons = []
    for x in (np.nan if kvstore.rank else 1, 1 + kvstore.rank):
        module.forward_backward(mx.io.DataBatch([mx.nd.array([[x]])]))
        reasons.append(module.update().reason)
    return [reasons, float(module.get_params()[0]["fc_weight"].asscalar())]


def run_switch(kvstore):
    make = lambda params: mx.gluon.Trainer(params, "sgd", {"learning_rate": 0.125}, kvstore)  # noqa: E731
    return results_under_the_switch(make, kvstore.rank)


def run_float16(kvstore):
    """True gradients that float16 cannot hold, which would give each worker its own scale."""
    mxamp.init(auto=True)
    weight = parameter([0, 0], "float16")
    trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 2**20}, kvstore)
    with mx.autograd.record():
        linear_loss(weight, [2**-28, 2**-10 * kvstore.rank]).backward()
    trainer.step(1)
    return value(weight).tolist()


def run_repeat(kvstore):
    mxamp.init("fastest", auto=True)
    y = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    module = mx.mod.Module(mx.sym.MakeLoss(y), label_names=None)
    module.bind([("data", (1, 1))])
    module.init_params(mx.init.One())
    module.init_optimizer(kvstore, optimizer_params={"learning_rate": 0.25})
    module.forward_backward(mx.io.DataBatch([mx.nd.array([[1 + kvstore.rank]])]))
    for _ in range(2):
        module.update()
    return float(module.get_params()[0]["fc_weight"].asscalar())


def run_on_server(kvstore):
    weight = parameter(1)
    trainer = mx.gluon.Trainer([weight], mxamp.AdaGrad(0.25), kvstore=kvstore)
    with mx.autograd.record():
        linear_loss(weight, 2).backward()
    trainer.step(1)
    return value(weight)[0]


if engine == "horovod":
    import horovod.mxnet as hvd

    hvd.init()

    # It averages where the parameter server sums, hence twice the rate.
    def make(params):
        return hvd.DistributedTrainer(by_name(params), "sgd", {"learning_rate": 0.25})

    report = results_of_trainer(make, hvd.rank())
    report["switch"] = results_under_the_switch(make, hvd.rank())
    try:
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD())
        mxamp.init_trainer(mx.gluon.Trainer([parameter(1)], optimizer))
    except mxamp.AmpError as error:
        report["refusal"] = str(error)
elif engine.startswith("dist"):
    store = mx.kv.create(engine)
    make = lambda params: mx.gluon.Trainer(params, "sgd", {"learning_rate": 0.125}, store)  # noqa: E731
    report = results_of_trainer(make, store.rank)
else:
    report = globals()[f"run_{engine}"](mx.kv.create("dist_sync"))
print(json.dumps(report))
