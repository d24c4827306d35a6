"""Small models with a known weakness, and plain MXNet as the reference."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

from mxamp import load_model, migrate

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from support import MXNET_IMPORTS_ALONE, ROOT, run_python

SHARED = ROOT.parent / "shared" / "legacy_models"
INDEX = json.loads((SHARED / "index.json").read_text()) if SHARED.is_dir() else []
_LARGE = ("ssh-e2e", "mobilefacedet-yolo")


def shared_models(with_weights):
    entries = [
        pytest.param(m, id=m["name"], marks=[pytest.mark.slow] if m["name"] in _LARGE else [])
        for m in INDEX
        if m["params"] or not with_weights
    ]
    absent = pytest.mark.skip(reason="../shared/legacy_models is absent")
    return entries or [pytest.param(None, marks=absent)]


class Files(NamedTuple):
    symbol: Path
    params: Path
    data: Path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def mlp(depth=4, width=32):
    """fc0 to fc{depth-1}, with orthogonal weights that keep magnitudes near one."""
    net, weights = mx.sym.var("data"), {}
    for i in range(depth):
        net = mx.sym.FullyConnected(net, num_hidden=width, name=f"fc{i}")
        if i < depth - 1:
            net = mx.sym.LeakyReLU(net, slope=0.9, name=f"act{i}")
        weights[f"fc{i}_weight"] = np.linalg.qr(normal(width, width, seed=i))[0]
        weights[f"fc{i}_bias"] = np.zeros(width, "float32")
    return net, weights


def random_weights(symbol, **shapes):
    args, _, aux = symbol.infer_shape(**shapes)
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    weights = {}
    for seed, (name, shape) in enumerate(zip(names, args + aux)):
        if name in shapes or "label" in name:
            continue
        values = normal(*shape, seed=seed)
        if name.endswith("weight"):
            weights[name] = values * np.float32(np.sqrt(1 / np.prod(shape[1:])))
        elif name.endswith(("bias", "beta", "mean")):
            weights[name] = values / 10
        else:
            weights[name] = 1 + np.abs(values) / 10
    return weights


def split_params(symbol, weights):
    aux = symbol.list_auxiliary_states()
    arrays = {k: mx.nd.array(v, dtype=v.dtype) for k, v in weights.items()}
    return {k: v for k, v in arrays.items() if k not in aux}, {k: arrays[k] for k in aux}


def save(folder, symbol, weights, data=None, name="model"):
    mx.model.save_checkpoint(str(folder / name), 0, symbol, *split_params(symbol, weights))
    np.save(folder / f"{name}.npy", normal(16, 32, seed=99) if data is None else data)
    return Files(*(folder / f"{name}{end}" for end in ("-symbol.json", "-0000.params", ".npy")))


def forward(symbol, weights, **inputs):
    args, aux = split_params(symbol, weights)
    executor = symbol.simple_bind(mx.cpu(), "null", **{k: v.shape for k, v in inputs.items()})
    executor.copy_params_from(args, aux, allow_extra_params=True)
    return [each.asnumpy() for each in executor.forward(**inputs)]


def written(prefix):
    return f"{prefix}-symbol.json", f"{prefix}-0000.params"


def stored_dtypes(prefix):
    return {k[4:]: np.dtype(v.dtype).name for k, v in mx.nd.load(written(prefix)[1]).items()}


def convert(files, **options):
    options.setdefault("data", None if "shapes" in options else files.data)
    return migrate(files.symbol, files.params, files.symbol.parent / "out", **options)


def kept(report):
    return {layer["name"]: layer["cause"] for layer in report["float32_layers"]}


def as_numpy(outputs):
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    return [each.asnumpy() for each in outputs]


def run_written(folder, data):
    return as_numpy(load_model(*written(folder / "out"))(mx.nd.array(data)))


def overflowing_weight(layer, depth):
    symbol, weights = mlp(depth)
    weights[f"fc{layer}_weight"][0, 0] = 1e5
    weights[f"fc{layer - 1}_weight"][0] *= 1e-3
    return symbol, weights


def convert_here(**options):
    """Convert what `save` has put in the current folder."""
    return migrate("model", output="out", **{"data": "model.npy", **options})


def hybrid_mlp():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(16, activation="relu"), gluon.nn.BatchNorm(), gluon.nn.Dense(3))
    return net


def dense_block():
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Dense(16, in_units=8),
        gluon.nn.BatchNorm(in_channels=16),
        gluon.nn.Dense(4, in_units=16),
    )
    net.initialize(mx.init.Xavier())
    return net, mx.nd.array(normal(5, 8))


def old_params(weights, layout):
    """The bytes that MXNet 0.9 ("legacy") and 0.11 ("v1") wrote, from a GPU."""
    content = struct.pack("<3Q", 0x112, 0, len(weights))
    for values in weights.values():
        if layout == "legacy":
            content += struct.pack(f"<I{values.ndim}I", values.ndim, *values.shape)
        else:
            content += struct.pack(f"<2I{values.ndim}q", 0xF993FAC8, values.ndim, *values.shape)
        content += struct.pack("<3i", 2, 0, 0) + values.astype("<f4").tobytes()
    content += struct.pack("<Q", len(weights))
    return content + b"".join(struct.pack("<Q", len(k)) + k.encode() for k in weights)


_PLAIN = """
import json, os, sys
import numpy as np
np.bool = bool
import mxnet as mx

for prefix, data_path, runs in json.loads(sys.argv[1]):
    os.environ.pop("MXNET_SUBGRAPH_BACKEND", None)
    if runs == "unfused":
        os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"
    symbol, args, aux = mx.model.load_checkpoint(prefix, 0)
    data = np.load(data_path)
    assert set(aux) == set(symbol.list_auxiliary_states())
    shapes = dict(zip(symbol.list_arguments(), symbol.infer_shape(data=data.shape)[0]))
    types, output_types, _ = symbol.infer_type(data="float32")
    types = dict(zip(symbol.list_arguments(), types))
    assert all((shapes[k], types[k]) == (v.shape, v.dtype) for k, v in args.items())
    assert set(output_types) == {np.float32}
    outputs = []
    if runs:
        labels = [name for name in symbol.list_arguments() if "label" in name]
        module = mx.mod.Module(symbol, label_names=labels)
        module.bind([("data", data.shape)], for_training=False)
        module.set_params(args, aux)
        module.forward(mx.io.DataBatch([mx.nd.array(data)]))
        outputs = [each.asnumpy() for each in module.get_outputs()]
    np.savez(prefix + ".npz", *outputs)
assert "mxamp" not in sys.modules
"""


def in_plain_mxnet(*jobs):
    """Load each (prefix, data path, run: True, False or "unfused") in a process without mxamp."""
    if not MXNET_IMPORTS_ALONE:
        pytest.skip("MXNet does not import here without mxamp")
    done = run_python("-c", _PLAIN, json.dumps([[str(p), str(d), r] for p, d, r in jobs]))
    assert done.returncode == 0, done.stderr
    return [list(np.load(f"{prefix}.npz").values()) for prefix, _, _ in jobs]
