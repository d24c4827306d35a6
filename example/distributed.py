"""Data-parallel training in mixed precision on MXNet's parameter server.

`python example/distributed.py` starts a scheduler, a server and two workers on 127.0.0.1.
On a cluster, start it once for each process, with the DMLC_ variables below set to match.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import mxamp  # in a scheduler or server, this import serves until the workers end

import digits
import mxnet as mx
import numpy as np
from mxnet import gluon

BATCH = 32


def work() -> None:
    store = mx.kv.create("dist_sync")
    images, test_images, labels, test_labels = digits.split()
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, activation="relu"), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    mxamp.cast_model(net)
    trainer = gluon.Trainer(net.collect_params(), "adagrad", {"learning_rate": 0.05}, store)
    mxamp.init_trainer(trainer)
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
    for chosen in np.random.RandomState(store.rank).randint(len(images), size=(300, BATCH)):
        x, y = mx.nd.array(images[chosen]), mx.nd.array(labels[chosen])
        mxamp.run_step(trainer, lambda x=x, y=y: loss_of(net(x), y), BATCH * store.num_workers)
    accuracy = np.mean(net(mx.nd.array(test_images)).asnumpy().argmax(1) == test_labels)
    print(f"worker {store.rank}: {accuracy:.2%} at loss scale {trainer.loss_scaler.loss_scale:g}")


def launch() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",  # the scheduler's address
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",  # this process's address
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
    }
    with ExitStack() as stack:
        processes = []
        for role in ("worker", "worker", "server", "scheduler"):
            env = {**os.environ, **cluster, "DMLC_ROLE": role}
            processes.append(subprocess.Popen([sys.executable, __file__], env=env))
            stack.callback(processes[-1].kill)
        return int(any(process.wait(timeout=240) for process in processes))


if __name__ == "__main__":
    sys.exit(work() if "DMLC_ROLE" in os.environ else launch())
