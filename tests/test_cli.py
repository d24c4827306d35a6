import json
import os
import pty
import subprocess
import sys

import mxamp
from mxamp.cli import main

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import mlp, save, stored_dtypes


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    symbol, weights = mlp()
    weights["fc3_weight"][0, 0] = 1e5
    return save(tmp_path, symbol, weights)


def test_info(capsys, kernel_set):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for fact in (mxamp.__version__, mx.__version__, np.__version__, "cpu", f"{kernel_set} (forced"):
        assert fact in text


def test_convert_says_what_it_kept_and_why(model, capfd):
    assert (
        main(["convert", "model", "-o", "out", "--shape", "data=4,32", "--exclude", "fc0,fc1"]) == 0
    )
    out, err = capfd.readouterr()
    assert "fc3: its parameter fc3_weight reaches 100000" in out and "weak evidence" in out
    assert err == ""  # and no progress bar off a terminal
    assert [k for k, v in stored_dtypes("out").items() if v == "float16"] == [
        "fc2_weight",
        "fc2_bias",
    ]


@pytest.mark.parametrize(
    ("words", "status", "passed"),
    [("convert -o out", 0, True), ("convert -o out --tolerance 0", 1, False), ("audit", 0, False)],
)
def test_json_is_all_that_is_printed(model, capfd, words, status, passed):
    command, *rest = words.split()
    paths = [str(model.symbol), str(model.params), "--data", f"data={model.data}"]
    assert main([command, *paths, *rest, "--json", "--report", "r.html"]) == status
    report = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
    assert (report["format_version"], report["passed"]) == (1, passed)
    assert os.path.exists("out-0000.params") == passed and os.path.exists("r.html")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("convert model --data model.npy", "--output"),
        ("convert nothing -o out --data model.npy", "does not exist"),
        ("convert model -o model --data model.npy", "overwrite"),
        ("convert model -o no/out --data model.npy", "folder"),
        ("convert model -o out --shape data=4,31", "input shape"),
        ("convert model -o out --shape data=4,-1", "expected a shape"),
        ("convert model -o out --data model.npy --tolerance nan", "tolerance"),
        ("convert model -o out --data model.npy --exclude fc9", "no layer matches"),
        ("audit model-0000.params model-symbol.json --data model.npy", "swapped"),
        ("audit model --data model-symbol.json", "not a .npy"),
        ("run nothing.py", "does not exist"),
    ],
)
def test_an_error_is_one_line(model, capfd, words, cause):
    before = set(os.listdir())
    assert main(words.split()) == 2
    out, err = capfd.readouterr()
    assert out == "" and err.count("\n") == 1 and cause in err and "Traceback" not in err
    assert set(os.listdir()) == before


def test_progress_and_a_failing_verdict_on_a_stream_that_is_a_terminal(model, monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        patch.setattr(sys, "stderr", terminal)
        status = main(["convert", "model", "-o", "out", "--data", "model.npy", "--tolerance=0"])
        print("the end", flush=True)
        drawn = b""
        while b"the end" not in drawn:
            drawn += os.read(ours, 65536)
    os.close(ours)
    assert (status, drawn.count(b"No model was written")) == (1, 1) and b"%|" in drawn


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(model):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        *["-m", "mxamp", "convert", "model", "-o", "out", "--data", "model.npy", "--json"],
    ]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, timeout=120)
    drawn = os.read(ours, 65536).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert json.loads(done.stdout)["passed"] and "%|" in drawn and "verifying" in drawn


@pytest.mark.slow
def test_a_terminal_gets_a_failing_verdict_once(model):
    ours, theirs = pty.openpty()
    words = ["-m", "mxamp", "convert", "model", "-o", "out", "--data", "model.npy", "--tolerance=0"]
    done = subprocess.run([sys.executable, *words], stdout=theirs, stderr=theirs, timeout=120)
    drawn = os.read(ours, 65536).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert (done.returncode, drawn.count("No model was written")) == (1, 1)
