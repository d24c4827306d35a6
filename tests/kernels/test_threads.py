import os

from mxamp._mxnet.runtime import default_threads
from mxamp._util import cpu
from mxamp._util.command_line import runs_fastest
from mxamp.kernels import native
from mxamp.tools.info import thread_advice

import pytest
from support import run_python


@pytest.mark.parametrize(
    ("siblings", "limits", "expected"),
    [
        (["0", "1", "2", "3"], {}, 4),
        (["0,2", "1,3", "0,2", "1,3"], {"cpu.max": "max 100000"}, 2),
        (["0", "1", "2", "3"], {"cpu.max": "250000 100000"}, 3),
        (
            ["0", "1", "2", "3"],
            {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        (
            ["0", "1", "2", "3"],
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ([], {}, 4),
    ],
)
def test_physical_cores(siblings, limits, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "processors", lambda: {0, 1, 2, 3})
    topology = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {topology.format(i): text for i, text in enumerate(siblings)}
    for name, text in (files | {f"fs/cgroup/{k}": v for k, v in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu.physical_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("cores", "chosen", "advice"),
    [
        (8, "", "4 threads on 8 cores, which leaves 4 idle: set OMP_NUM_THREADS=8"),
        (4, "", "4 threads on 4 cores"),
        (8, "3", "3 threads, as OMP_NUM_THREADS says"),
    ],
)
def test_idle_cores_are_pointed_out(cores, chosen, advice, monkeypatch):
    monkeypatch.setattr(cpu, "processors", lambda: set(range(8)))
    monkeypatch.setattr(cpu, "physical_cores", lambda: cores)
    monkeypatch.setattr(cpu, "is_x86", lambda: True)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    assert thread_advice() == f"MXNet uses {advice}"


NEW_THREADS = """
import os, signal, mxamp, mxnet as mx
from mxamp.kernels import scan
values = mx.nd.ones(2**22)
scan([values[:1]]).all_finite()
before = len(os.listdir("/proc/self/task"))
assert scan([values]).all_finite()
print(len(os.listdir("/proc/self/task")) - before, flush=True)
if os.fork() == 0:  # as a DataLoader's worker
    signal.alarm(20)
    os._exit(not scan([mx.nd.ones(2**22)]).all_finite())
assert os.wait()[1] == 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [None, "1"])
def test_the_native_kernels_take_the_cores_unless_told_otherwise(chosen, monkeypatch):
    if isinstance(native.load(), str) or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs the native kernels and two processors")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    pin = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])"
    cores = "from mxamp._util.cpu import physical_cores; print(physical_cores())"
    env = {"MXAMP_KERNELS": "native"} | ({"OMP_NUM_THREADS": chosen} if chosen else {})
    result = run_python("-c", f"{pin}\n{cores}\n{NEW_THREADS}", env=env)
    assert result.returncode == 0, result.stderr
    cores, started = map(int, result.stdout.split())
    assert started == (0 if chosen else cores - 1)


MXNETS_TEAM = """
import os, signal, mxnet as mx
def convolve():
    arrays = mx.nd.ones((64, 16, 64, 64)), mx.nd.ones((16, 16, 1, 1)), mx.nd.ones(16)
    mx.nd.Convolution(*arrays, kernel=(1, 1), num_filter=16).wait_to_read()
convolve()
print(len(os.listdir("/proc/self/task")), "MXNET_OMP_MAX_THREADS" in os.environ, flush=True)
if os.fork() == 0:  # as a DataLoader's worker
    signal.alarm(20)
    convolve()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_fastest_gives_mxnet_every_core_unless_told_otherwise(tmp_path, monkeypatch):
    if cpu.physical_cores() == default_threads():
        pytest.skip("MXNet takes every core here anyway")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (script := tmp_path / "team.py").write_text(MXNETS_TEAM)

    def threads(dtype, **env):
        done = run_python("-m", "mxamp", "run", "--amp", dtype, script, env=env)
        assert done.returncode == 0, done.stderr
        count, is_inherited = done.stdout.split()
        assert is_inherited == str("MXNET_OMP_MAX_THREADS" in env)
        return int(count)

    usual = threads("bfloat16")
    assert threads("fastest") - usual == cpu.physical_cores() - default_threads()
    assert threads("fastest", MXNET_OMP_MAX_THREADS=str(default_threads())) == usual
    assert threads("fastest", HOROVOD_RANK="0") == usual


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run --exclude a --verify --amp fastest train.py", True),
        ("run --amp=fastest -m train", True),
        ("run --amp float16 train.py --amp fastest", False),
        ("check --amp fastest", False),
    ],
)
def test_only_mxamps_own_option_counts(line, expected):
    assert runs_fastest(line.split()) is expected
