"""Models in archives, and files that MXNet 2.0.0b1 wrote (see make_mxnet2_data.py)."""

import io
import tarfile
import zipfile
from pathlib import Path

import mxamp
from mxamp.checkpoint import archives
from mxamp.cli import main

import numpy as np
import pytest

DATA = Path(__file__).with_name("data")
GRAPH, PARAMS = ((DATA / f"mxnet2-{x}").read_bytes() for x in ("symbol.json", "0000.params"))
X, Y = (np.load(DATA / "mxnet2-run.npz")[key] for key in "xy")
MODEL = {"m-symbol.json": GRAPH, "m-0000.params": PARAMS}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files, mode="w:gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def changed_params(change):
    arrays = {key: change(values) for key, values in np.load(io.BytesIO(PARAMS)).items()}
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def loaded(content, tmp_path, params=None):
    (tmp_path / "model").write_bytes(content)
    return mxamp.load_model(tmp_path / "model", params)


def test_files_of_mxnet_2_give_its_outputs():
    np.testing.assert_allclose(mxamp.load_model(DATA / "mxnet2")(X).asnumpy(), Y, rtol=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        tarred({"model_algo-1": zipped({**MODEL, "manifest.json": b"{}"})}),
        zipped({**MODEL, "MAR-INF/MANIFEST.json": b"{}", "mean.npz": changed_params(abs)}),
        tarred({"./a/symbol": GRAPH, "./a/params": PARAMS, "./a/._params": b"\0\5\26\7"}, "w"),
        tarred({"../m-symbol.json": GRAPH, "../m-0010.params": PARAMS, "../m-0009.params": b""}),
        zipped({**MODEL, "m-0000.params": changed_params(abs), "m-0001.params": PARAMS}),
    ],
    ids=["sagemaker", "model server", "any names", "outside the folder", "last epoch"],
)
def test_a_model_is_found_and_nothing_is_unpacked(content, tmp_path):
    np.testing.assert_allclose(loaded(content, tmp_path)(X).asnumpy(), Y, rtol=1e-4)
    assert [each.name for each in tmp_path.iterdir()] == ["model"]


def test_several_models_are_named_and_one_can_be_chosen(tmp_path):
    content = zipped({**MODEL, "b/m-symbol.json": GRAPH, "b/m-0000.params": changed_params(abs)})
    with pytest.raises(mxamp.ModelFileError, match=r"'m-0000.params', 'b/m-0000.params'"):
        loaded(content, tmp_path)
    for name, is_first in (("m-0000.params", True), ("b/m-0000.params", False)):
        assert np.allclose(loaded(content, tmp_path, name)(X).asnumpy(), Y, 1e-4) == is_first


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tarred(MODEL)[:900], "cannot read .* as a tar or zip archive"),
        (zipped(MODEL)[:900], "cannot read .* as a tar or zip archive"),
        (tarred({"model_algo-1": PARAMS}), "no MXNet graph, but only the arrays 'model_algo-1'"),
        (tarred({"m-symbol.json": GRAPH}), "holds no parameter file"),
        (tarred({**MODEL, "m-symbol.json": GRAPH[:-9]}), "model/m-symbol.json is truncated"),
        (tarred({**MODEL, "m-0000.params": changed_params(lambda x: x.astype("O"))}), "pickle"),
        (zipped({"zeros": bytes(200_000), **MODEL}), "past the limit"),
        (tarred({"inner": zipped({"zeros": bytes(200_000)}), **MODEL}), "past the limit"),
    ],
    ids=range(8),
)
def test_a_bad_archive_gets_its_cause(content, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 100_000)
    with pytest.raises(mxamp.ModelFileError, match=cause):
        loaded(content, tmp_path)


@pytest.mark.parametrize("mode", ["w:gz", "w:bz2", "w:xz", "zip"])
def test_a_flipped_bit_never_gives_other_weights(mode, tmp_path):
    content, refused = zipped(MODEL) if mode == "zip" else tarred(MODEL, mode), 0
    expected = loaded(content, tmp_path)(X).asnumpy()
    for place in range(100, len(content), len(content) // 20):
        damaged = bytearray(content)
        damaged[place] ^= 4
        try:
            np.testing.assert_array_equal(loaded(damaged, tmp_path)(X).asnumpy(), expected)
        except mxamp.ModelFileError:
            refused += 1
    assert refused > 15


def test_each_command_takes_an_archive_and_none_overwrites_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.tar.gz").write_bytes(tarred(MODEL))
    np.save("x.npy", X)
    assert main(["inspect", "m.tar.gz"]) == 0 and "MXNet 2.0.0" in capsys.readouterr().out
    given = ["m.tar.gz", "--data", "x.npy", "--tolerance", "0.05"]
    for words in (["audit"], ["convert", "-o", "half"], ["export", "-o", "m.onnx"]):
        assert main([*words, *given]) == 0
    np.testing.assert_allclose(mxamp.load_model("half")(X).asnumpy(), Y, atol=0.01 * abs(Y).max())
    assert main(["export", "-o", "m.tar.gz", *given]) == 2
    assert "would overwrite an input" in capsys.readouterr().err
