"""Real processes on 127.0.0.1, each with a time limit."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ROOT, slow_unless

WORKER = Path(__file__).with_name("cluster_worker.py")
UNDER_THE_SWITCH = [[True, False, True], 1 - 0.125 * (1024 + 2 + 2)]


def run_all(engine, environments):
    shared = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = []
        for env in environments:
            command = [sys.executable, WORKER, engine]
            processes.append(subprocess.Popen(command, env=shared | env, stdout=subprocess.PIPE))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs[:2])
    assert first == second
    return first


def on_parameter_server(engine):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NODE_HOST": "127.0.0.1"}
    env |= {"DMLC_PS_ROOT_PORT": str(port), "DMLC_NUM_SERVER": "1", "DMLC_NUM_WORKER": "2"}
    roles = ["worker", "worker", "server", "scheduler"]
    return run_all(engine, [env | {"DMLC_ROLE": role} for role in roles])


def check_trainer_report(report):
    assert report["steps"] == [
        [True, 8, None, [], str(2**0.5)],
        [False, 8, "gradient", ["w"], "inf"],
        [False, 4, "loss", [], str(8**0.5)],
        [False, 4, "gradient", ["w"], "inf"],
        [True, 2**15, None, []],
    ]
    assert report["weights"] == [0.75, 0.875, 1] and report["scale"] == 2**15


@pytest.mark.parametrize(
    ("engine", "kernel_set"),
    [("dist_sync", "native"), slow_unless(False, "dist_device_sync", "portable")],
    indirect=["kernel_set"],
)
def test_workers_skip_together_and_end_alike(engine, kernel_set):
    check_trainer_report(on_parameter_server(engine))


@pytest.mark.slow
def test_sparse_gradients_on_the_parameter_server():
    assert on_parameter_server("sparse") == [0.75, 0.75, 0.5, 1]


@pytest.mark.slow
def test_a_module_on_the_parameter_server():
    assert on_parameter_server("module") == [["loss", None], 1 - 0.25 * 3 / 2]


@pytest.mark.slow
def test_a_server_can_run_our_adagrad_for_a_plain_trainer():
    assert on_parameter_server("on_server") == pytest.approx(0.75)


@pytest.mark.slow
def test_the_switch_on_the_parameter_server():
    assert on_parameter_server("switch") == UNDER_THE_SWITCH


@pytest.mark.slow
def test_small_float16_gradients_survive_the_sum_under_the_switch():
    assert on_parameter_server("float16") == [-2 * 2**-8, -(2**10)]


@pytest.mark.slow
def test_a_module_that_updates_twice_under_the_switch():
    assert on_parameter_server("repeat") == 1 - 2 * 0.25 * 3 / 2


@pytest.mark.horovod
def test_horovod(kernel_set, monkeypatch):
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.http import http_server

    # Horovod's launcher would listen on every interface.
    def on_loopback(make_server):
        server = make_server(("127.0.0.1", 0))
        return server, server.server_address[1]

    monkeypatch.setattr(http_server, "find_port", on_loopback)
    server, slots = (
        http_server.RendezvousServer(),
        get_host_assignments(parse_hosts("localhost:2"), 2),
    )
    port = server.start()
    try:
        server.init(slots)
        env = {
            "GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
            "GLOO_RENDEZVOUS_PORT": port,
            "GLOO_IFACE": "lo",
        }
        env |= {"CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo", "HOSTNAME": "localhost"}
        env |= {"SIZE": 2, "LOCAL_SIZE": 2, "CROSS_RANK": 0, "CROSS_SIZE": 1}
        ranks = [env | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]
        report = run_all("horovod", [{f"HOROVOD_{k}": str(v) for k, v in e.items()} for e in ranks])
    finally:
        server.stop()
    check_trainer_report(report)
    assert report["switch"] == UNDER_THE_SWITCH
    assert "Use hvd.DistributedTrainer" in report["refusal"]
