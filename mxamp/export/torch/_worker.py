"""The script that runs PyTorch for the check. It imports neither mxamp nor MXNet.

Each line of its input is a request in JSON, and it answers each with a line. Arrays go through an
.npz file, so that the two processes may have different versions of Python and numpy.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any, Callable

import numpy
import torch
from safetensors.numpy import save_file

Arrays = dict[str, numpy.ndarray]
_MODELS: dict[str, Any] = {}


class _InFloat64(torch.overrides.TorchFunctionMode):
    """Whatever the model's code asks for in float32, it gets in float64."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        wide = {k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()}
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **wide)


def save(folder: str, arrays: Arrays, metadata: dict[str, str]) -> Arrays:
    save_file(
        {k: v.copy(order="C") for k, v in arrays.items()},
        Path(folder, "model.safetensors"),
        metadata,
    )
    _MODELS[folder] = runpy.run_path(os.path.join(folder, "model.py"))["load"]
    return {"version": numpy.array(str(torch.__version__))}


def run(folder: str, arrays: Arrays, inputs: list[list[str]]) -> Arrays:
    """`inputs` has the keys of each batch."""
    model, results = _MODELS[folder](), {}
    for number, keys in enumerate(inputs):
        with torch.no_grad():
            outputs = _called(model, [torch.from_numpy(arrays[key]) for key in keys])
        results.update({f"{number} {i}": each.detach().numpy() for i, each in enumerate(outputs)})
    return results


def gradients(folder: str, arrays: Arrays, inputs: list[str], heads: list[int]) -> Arrays:
    """In training mode and float64, with nothing left to chance."""
    model = _MODELS[folder]().double().train()
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Dropout, torch.nn.RReLU)):
            layer.eval()
        elif isinstance(layer, torch.nn.RNNBase):
            layer.dropout = 0.0
    torch.set_default_dtype(torch.float64)
    try:
        with _InFloat64():
            outputs = _called(model, [torch.from_numpy(arrays[key]) for key in inputs])
    finally:
        torch.set_default_dtype(torch.float32)
    loss: Any = sum((outputs[i] * torch.from_numpy(arrays[f"head{i}"])).sum() for i in heads)
    if heads and loss.requires_grad:
        loss.backward()
    return {
        key: (torch.zeros_like(param) if param.grad is None else param.grad).numpy()
        for key, param in model.named_parameters(remove_duplicate=False)
        if param.requires_grad
    }


def _called(model: Any, inputs: list[Any]) -> tuple[Any, ...]:
    outputs = model(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def serve() -> None:
    tasks: dict[str, Callable[..., Arrays]] = {"save": save, "run": run, "gradients": gradients}
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no answer
    for line in sys.stdin:
        request, problem = json.loads(line), None
        try:
            with numpy.load(request["file"]) as given:
                arrays = dict(zip(request["keys"], given.values()))
            results = tasks[request["task"]](arrays=arrays, **request["options"])
            numpy.savez(request["file"], *results.values())
        except Exception as error:  # the caller reports it
            results, problem = {}, f"{type(error).__name__}: {error}"
        print(json.dumps({"keys": list(results), "problem": problem}), file=answers, flush=True)


if __name__ == "__main__":
    serve()
