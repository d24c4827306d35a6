"""Driving onnxruntime's quantizer, layer by layer."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Callable, Literal

from mxamp.errors import AmpError
from mxamp.export.builder import OPSET
from mxamp.export.onnx import onnx_file
from mxamp.export.onnx.int8.rounding import balanced

import numpy
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

Method = Literal["static", "dynamic"]
Feed = Mapping[str, numpy.ndarray]

# For each operator that gains from int8, the place of its weight among its inputs.
_WEIGHTED: dict[Method, dict[str, int]] = {
    "static": {"Conv": 1, "Gemm": 1, "MatMul": 1},
    "dynamic": {"Gemm": 1, "MatMul": 1, "LSTM": 1, "Gather": 0},
}
# Between static layers these stay in int8 too, which saves converting there and back.
_BETWEEN = ("Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")
# Without VNNI, x86 adds two products of 8 bits in 16, which saturates. With weights of 7 bits it
# cannot: 2 * 255 * 64 is below 2**15.
_STEPS = 64
_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


class Quantizer:
    """For one float32 file. `layer_of` gives the MXNet layer that an ONNX node came from."""

    def __init__(self, source: Path, method: Method, layer_of: Callable[[str], str]) -> None:
        self._path, self._method = source.with_name(f"{source.name}.folded"), method
        onnx_file.write_folded(source, self._path)
        model = onnx.load(self._path)
        # onnxruntime lists every domain that it knows, which an older one would refuse.
        del model.opset_import[:]
        model.opset_import.add(domain="", version=OPSET)
        add_pre_process_metadata(model)
        onnx.save(model, self._path)
        graph, places = model.graph, _WEIGHTED[method]
        self._balanced: dict[str, numpy.ndarray] = {}
        self._inputs = [each.name for each in graph.input]
        self._constants = {each.name for each in graph.initializer}
        weights = {
            each.name
            for each in graph.initializer
            if each.data_type == onnx.TensorProto.FLOAT and len(each.dims) > 1
        }
        self._nodes = [(x.name, x.op_type, list(x.input), list(x.output)) for x in graph.node]
        self.layers = {  # of each node with a weight
            name: layer_of(name)
            for name, op, inputs, _ in self._nodes
            if op in places and inputs[places[op]] in weights
        }

    def write(self, path: Path, kept: Collection[str], calibration: Sequence[Feed]) -> None:
        """The layers `kept` stay in float32."""
        names = self._chosen(kept)
        try:
            if not names:  # to the quantizer, no names mean all
                shutil.copyfile(self._path, path)
            elif self._method == "dynamic":
                names += [f"{name}_MatMul" for name in names]  # as it renames a Gemm
                quantization.quantize_dynamic(
                    self._path,
                    path,
                    list(_WEIGHTED["dynamic"]),
                    nodes_to_quantize=names,
                    **_WEIGHTS,
                )
            else:
                self._write_balanced(names, path)
                quantization.quantize_static(
                    path,
                    path,
                    _Reader([{name: feed[name] for name in self._inputs} for feed in calibration]),
                    op_types_to_quantize=[*_WEIGHTED["static"], *_BETWEEN],
                    activation_type=quantization.QuantType.QUInt8,
                    nodes_to_quantize=names,
                    # The scores of a dense layer need no rounding to 256 steps.
                    extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
                    **_WEIGHTS,
                )
        except OSError:
            raise
        except Exception as error:  # its exceptions share no other base
            raise AmpError(f"onnxruntime cannot quantize the model: {error}") from error

    def _write_balanced(self, names: Collection[str], path: Path) -> None:
        model = onnx.load(self._path)
        weights = {x.input[1] for x in model.graph.node if x.op_type == "Conv" and x.name in names}
        for each in (x for x in model.graph.initializer if x.name in weights):
            if each.name not in self._balanced:
                self._balanced[each.name] = balanced(onnx.numpy_helper.to_array(each), _STEPS)
            each.CopyFrom(onnx.numpy_helper.from_array(self._balanced[each.name], each.name))
        onnx.save(model, path)

    def _chosen(self, kept: Collection[str]) -> list[str]:
        names, in_int8 = [], set[str]()
        for name, op, inputs, outputs in self._nodes:
            operands = [x for x in inputs if x and not (op == "Clip" and x in self._constants)]
            follows = self._method == "static" and op in _BETWEEN and in_int8.issuperset(operands)
            if follows or (name in self.layers and self.layers[name] not in kept):
                names.append(name)
                in_int8.update(outputs if op not in ("Gemm", "MatMul") else ())
        return names
