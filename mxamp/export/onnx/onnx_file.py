"""Writing an ONNX file, checking it, and running it in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from mxamp._version import VERSION
from mxamp.errors import AmpError
from mxamp.export.builder import (
    IR_VERSION,
    OPSET,
    Attribute,
    Builder,
    Initializer,
    OnnxNode,
    Port,
    Subgraph,
    data_path,
)

import numpy

try:
    import onnx
    import onnxruntime
    from onnx import helper
    from onnx.reference import ReferenceEvaluator
except ImportError as error:
    raise AmpError(
        f"export needs onnx and onnxruntime ({error}). Run: pip install 'mxamp[onnx]', or in "
        "a checkout pip install '.[onnx]'"
    ) from error

# Protobuf's limit is 2 GiB, of which the nodes need a little.
MAX_EMBEDDED_BYTES = 2**31 - 2**26
# Smaller tensors stay in the model, where shape inference can read them.
_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 4096  # of external tensors, so that they can be mapped
FORMAT_KEY, FORMAT_VERSION = "mxamp_format", 1


def write(builder: Builder, path: Path) -> list[Path]:
    """Write and check the model. Returns its files: a large one has its weights in a second."""
    data_path(path).unlink(missing_ok=True)
    nodes = list(map(_node, builder.nodes))
    ports = [list(map(_port, each)) for each in (builder.inputs, builder.outputs)]
    model = helper.make_model(
        helper.make_graph(nodes, "mxnet", ports[0], ports[1]),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="mxamp",
        producer_version=VERSION,
    )
    helper.set_model_props(model, {FORMAT_KEY: str(FORMAT_VERSION)})
    is_large = sum(map(_size, builder.initializers.values())) > MAX_EMBEDDED_BYTES
    for name, each in builder.initializers.items():
        tensor = model.graph.initializer.add(
            name=name, data_type=_code(each.dtype), dims=each.values.shape
        )
        if is_large and _size(each) >= _MIN_EXTERNAL_BYTES:
            _store_outside(tensor, _bytes(each), data_path(path))
        else:
            tensor.raw_data = _bytes(each)
    path.write_bytes(model.SerializeToString())
    del model
    try:
        onnx.checker.check_model(str(path), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise AmpError(f"onnx.checker refuses the translated model: {error}") from error
    return [path, data_path(path)] if data_path(path).exists() else [path]


def write_folded(source: Path, path: Path) -> None:
    """A copy with its constants computed and BatchNorm folded, still in standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    # This fusion makes nodes whose names no longer show their layer.
    onnxruntime.InferenceSession(
        str(source), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )


def evaluate(node: OnnxNode, inputs: Sequence[numpy.ndarray]) -> numpy.ndarray:
    """The first output of one node, by onnx's own evaluator."""
    evaluator = ReferenceEvaluator(_node(node), opsets={"": OPSET})
    with numpy.errstate(all="ignore"):
        first, *_ = evaluator.run(None, dict(zip(node.inputs, inputs)))
    return numpy.asarray(first)


class Session:
    """A file in onnxruntime on the CPU, by default with the optimizations that its users get."""

    def __init__(self, path: Path, optimize: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # its errors come as exceptions
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # its exceptions share no other base
            raise AmpError(f"onnxruntime cannot load the translated model: {error}") from error

    def __call__(self, values: Mapping[str, numpy.ndarray]) -> list[numpy.ndarray]:
        feed = {
            each.name: values[each.name].astype("float16")
            if each.type == "tensor(float16)"
            else values[each.name]
            for each in self._session.get_inputs()
        }
        try:
            return list(self._session.run(None, feed))
        except Exception as error:
            raise AmpError(f"onnxruntime cannot run the translated model: {error}") from error


def _code(dtype: str) -> int:
    if dtype == "bfloat16":
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype))


def _node(node: OnnxNode) -> onnx.NodeProto:
    made = helper.make_node(node.op, node.inputs, node.outputs, name=node.outputs[0])
    made.attribute.extend(_attribute(*each) for each in node.attrs.items())
    return made


def _attribute(key: str, value: Attribute) -> onnx.AttributeProto:
    if isinstance(value, Subgraph):
        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, _code(dtype), [] if i < scalars else None)
                for i, (name, dtype) in enumerate(dtypes.items())
            ]
            for dtypes, scalars in ((value.inputs, value.scalars), (value.outputs, 0))
        )
        body = helper.make_graph(list(map(_node, value.nodes)), key, inputs, outputs)
        return helper.make_attribute(key, body)
    return helper.make_attribute(
        key, _code(value.name) if isinstance(value, numpy.dtype) else value
    )


def _port(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, _code(port.dtype), port.shape)


def _size(each: Initializer) -> int:
    return each.values.nbytes // (2 if each.dtype == "bfloat16" else 1)


def _bytes(each: Initializer) -> bytes:
    if each.dtype == "bfloat16":
        return (each.values.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes()
    return each.values.tobytes()


def _store_outside(tensor: onnx.TensorProto, content: bytes, path: Path) -> None:
    with open(path, "ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = {"location": path.name, "offset": file.tell(), "length": len(content)}
        file.write(content)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
