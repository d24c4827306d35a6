"""PyTorch in a process of its own, since GluonCV refuses to be imported beside it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mxamp.errors import AmpError

import numpy

INTERPRETER_VARIABLE = "MXAMP_TORCH_PYTHON"


class PyTorch:
    """Calling it has `_worker.py` do one task."""

    def __init__(self, process: subprocess.Popen[str], folder: Path) -> None:
        self._process, self.folder = process, folder

    def __call__(
        self, task: str, arrays: Mapping[str, numpy.ndarray], **options: object
    ) -> dict[str, numpy.ndarray]:
        file, process = self.folder / "arrays.npz", self._process
        assert process.stdin and process.stdout
        numpy.savez(file, *arrays.values())
        request = {"task": task, "file": str(file), "keys": list(arrays), "options": options}
        with suppress(BrokenPipeError):  # the empty answer says so
            print(json.dumps(request), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise self._ended()
        answer = json.loads(line)
        if "more than 1 value per channel" in (answer["problem"] or ""):
            raise AmpError("the gradients of this model's BatchNorm need at least two samples")
        if answer["problem"]:
            raise AmpError(f"PyTorch cannot run the translated model: {answer['problem']}")
        with numpy.load(file) as results:
            return dict(zip(answer["keys"], results.values()))

    def _ended(self) -> AmpError:
        status = self._process.wait()
        lines = (self.folder / "log").read_text(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit status {status}"
        if cause.startswith("ModuleNotFoundError"):
            return AmpError(
                f"export to PyTorch needs torch and safetensors ({cause}). Run: pip install "
                f"'mxamp[torch]', or set {INTERPRETER_VARIABLE} to a Python that has them"
            )
        return AmpError(f"the process that runs PyTorch ended: {cause}")


@contextmanager
def started_pytorch() -> Iterator[PyTorch]:
    """It starts at once, so that its imports overlap with the translation."""
    python = os.environ.get(INTERPRETER_VARIABLE) or sys.executable
    command = [python, str(Path(__file__).with_name("_worker.py"))]
    with (
        tempfile.TemporaryDirectory(prefix="mxamp-") as folder,
        open(Path(folder, "log"), "w") as log,
    ):
        try:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        except OSError as error:
            raise AmpError(
                f"cannot start {python} for PyTorch: {error.strerror}; see {INTERPRETER_VARIABLE}"
            ) from error
        with suppress(BrokenPipeError), process:
            try:
                yield PyTorch(process, Path(folder))
            finally:
                process.kill()
