"""The `mxamp` command."""

from __future__ import annotations

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Callable, NoReturn

import mxamp
from mxamp._mxnet import mx
from mxamp._util.command_line import split_after_script
from mxamp._util.messages import mxnet_cause, printable
from mxamp._version import VERSION
from mxamp.checkpoint.model import checked_reading
from mxamp.checkpoint.paths import check_outputs
from mxamp.errors import AmpError
from mxamp.report.delivery import WeakEvidenceWarning
from mxamp.report.schema import Report
from mxamp.report.text import as_json, as_text, inspection_text
from mxamp.tools.audit import audit
from mxamp.tools.check import check
from mxamp.tools.export import export_onnx
from mxamp.tools.export_torch import export_torch
from mxamp.tools.info import facts, operator_facts, thread_advice
from mxamp.tools.inspection import inspect_checkpoint
from mxamp.tools.migrate import migrate
from mxamp.tools.run import check_script, run_script, switched_on

_OVER_TOLERANCE, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for_script: list[str] = []
    if words[:1] == ["run"]:
        words, for_script = split_after_script(words)
    try:
        arguments = _parser().parse_args(words)
        if arguments.command is not _prepare_run:
            return int(arguments.command(arguments))
        switch = _prepare_run(arguments)
    except SystemExit as done:  # --help and --version
        return int(done.code or 0)
    except BrokenPipeError:  # as after `| head`; keep Python from complaining at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except mx.MXNetError as error:
        return _fail(f"MXNet failed: {mxnet_cause(error)}")
    except (AmpError, OSError, ValueError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; try fewer or smaller samples")
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    with switch:  # the script's exit status and exceptions are its own
        return run_script(arguments.script, for_script, mxamp, arguments.is_module)


def _fail(message: str, status: int = _BAD_INPUT) -> int:
    print(f"mxamp: error: {printable(message)}", file=sys.stderr)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mxamp", description="Automatic mixed precision for Apache MXNet 1.9.")
    parser.add_argument("--version", action="version", version=f"mxamp {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, function: Callable[[argparse.Namespace], object], summary: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        return command

    add("info", _info, "Show versions, devices, and the kernels and threads in use.")
    add("check", _check, "Train a small network in each precision, and compare with float32.")
    convert = add("convert", _convert, "Convert a checkpoint to float16, and verify the result.")
    convert.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="PREFIX",
        help="write PREFIX-symbol.json and PREFIX-0000.params",
    )
    _add_model_arguments(convert)
    _add_model_arguments(add("audit", _audit, "Show what float16 would do to each layer."))
    export = add("export", _export, "Write a checkpoint as ONNX or PyTorch, and verify it there.")
    export.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="the ONNX file, or the folder"
    )
    export.add_argument(
        "--to",
        choices=("onnx", "torch"),
        default="onnx",
        help="torch writes a trainable model.py and model.safetensors (default: onnx)",
    )
    _add_model_arguments(export, is_export=True)
    export.add_argument(
        "--integer-inputs",
        action="store_true",
        help="an input whose samples are integers takes their dtype in the file",
    )
    export.add_argument(
        "--fixed-size",
        action="store_true",
        help="only the batch axis is dynamic, which OpenCV needs for some models",
    )
    _add_checkpoint_arguments(add("inspect", _inspect, "Describe a checkpoint; needs no data."))
    run = add("run", _prepare_run, "Run an unedited script, with mxamp for mxnet.contrib.amp.")
    run.add_argument(
        "--amp",
        choices=("fastest", "float16", "bfloat16"),
        help="train in mixed precision, whether or not the script knows of it",
    )
    run.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="LAYER",
        help="keep a layer in float32; takes * patterns; repeat, or separate names with commas",
    )
    run.add_argument(
        "--verify",
        action="store_true",
        help="at the end, run the first steps again beside stock float32, and compare",
    )
    run.add_argument("--report", metavar="FILE.html", help="record the run, and write one page")
    run.add_argument(
        "-m", action="store_true", dest="is_module", help="SCRIPT is a module, as for python -m"
    )
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", metavar="ARGS", nargs="*", default=[], help="for the script")
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser, is_export: bool = False) -> None:
    _add_checkpoint_arguments(parser)
    add = parser.add_argument
    add(
        "--data",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="preprocessed samples as .npy or .npz; repeat for more inputs or more samples",
    )
    add(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME=1,3,224,224",
        help="use random input of this shape, which is weak evidence; repeat for more inputs",
    )
    add(
        "--tolerance",
        type=float,
        default=None if is_export else 0.01,
        help=f"largest relative error (default: 0.01{'; float32 1e-4; int8 0.1' * is_export})",
    )
    dtypes = ["float16", "bfloat16"] + ["float32", "int8"] * is_export
    add(
        "--dtype",
        choices=dtypes,
        default=None if is_export else "float16",
        help=f"(default: float16{', and float32 for --to torch' * is_export})",
    )
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="LAYER",
        help="keep a layer, block or * pattern in float32; repeat, or separate with commas",
    )
    add(
        "--target",
        choices=("gpu", "cpu"),
        help="gpu computes in float16; cpu stores float16, computes in float32 and runs anywhere; "
        f"bfloat16 implies cpu (default: {'cpu' if is_export else 'gpu'})",
    )
    add("--report", metavar="FILE.html", help="also write the report as one HTML page")


def _add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "symbol", metavar="SYMBOL", help="the graph's JSON file, a checkpoint prefix, or an archive"
    )
    add("params", metavar="PARAMS", nargs="?", help="the parameter file (default: the last epoch)")
    add(
        "--until",
        action="append",
        default=[],
        metavar="LAYER",
        help="cut the graph at this layer, which becomes an output; repeat for more outputs",
    )
    add("--inference", action="store_true", help="drop the losses and labels of a training graph")
    add("--pooling", choices=("valid", "full"), help="for an old graph that states no convention")
    add("--json", action="store_true", help="print the report as JSON, and nothing else")


def _shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    name, _, extents = text.rpartition("=")
    parts = re.split(r"\s*[,x]\s*", extents.strip("()[], "))
    if not all(part.isascii() and part.isdigit() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected a shape like data=1,3,224,224, got {text!r}")
    return name or None, tuple(map(int, parts))


def _convert(arguments: argparse.Namespace) -> int:
    return _status(_report(migrate, arguments, output=arguments.output), arguments)


def _export(arguments: argparse.Namespace) -> int:
    options = {key: getattr(arguments, key) for key in ("output", "integer_inputs", "fixed_size")}
    is_torch = arguments.to == "torch"
    arguments.dtype = arguments.dtype or ("float32" if is_torch else "float16")
    return _status(
        _report(export_torch if is_torch else export_onnx, arguments, **options), arguments
    )


def _inspect(arguments: argparse.Namespace) -> int:
    reading = checked_reading(arguments.until, arguments.inference, arguments.pooling)
    with redirect_stdout(sys.stderr):
        found = inspect_checkpoint(arguments.symbol, arguments.params, reading)
    _print(as_json(found) if arguments.json else inspection_text(found))
    return 0


def _status(report: Report, arguments: argparse.Namespace) -> int:
    if report["passed"]:
        return 0
    if not arguments.json and _streams_are_joined():  # the report starts with the verdict
        return _OVER_TOLERANCE
    return _fail(report["verdict"], _OVER_TOLERANCE)


def _streams_are_joined() -> bool:
    """As on a terminal, or after `2>&1`."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # a stream that is not a file
        return False


def _audit(arguments: argparse.Namespace) -> int:
    _report(audit, arguments)
    return 0


def _report(
    function: Callable[..., Report], arguments: argparse.Namespace, **more: object
) -> Report:
    # MXNet prints some of its complaints. The verdict repeats the warning of weak evidence.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", WeakEvidenceWarning)
        report = function(
            arguments.symbol,
            arguments.params,
            data=arguments.data,
            shapes=dict(arguments.shape),
            tolerance=arguments.tolerance,
            dtype=arguments.dtype,
            exclude=[name.strip() for names in arguments.exclude for name in names.split(",")],
            target=arguments.target,
            until=arguments.until,
            inference=arguments.inference,
            pooling=arguments.pooling,
            report=arguments.report,
            progress=True,
            **more,
        )
    _print(as_json(report) if arguments.json else as_text(report))
    return report


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _prepare_run(arguments: argparse.Namespace) -> ExitStack:
    check_script(arguments.script, arguments.is_module)
    for option in ("exclude", "verify"):
        if getattr(arguments, option) and not arguments.amp:
            raise ValueError(f"--{option} needs --amp")
    if arguments.report is not None:
        check_outputs(
            [Path(arguments.report)], [] if arguments.is_module else [Path(arguments.script)]
        )
    exclude = [name.strip() for names in arguments.exclude for name in names.split(",")]
    switch = ExitStack()
    switch.enter_context(switched_on(arguments.amp, exclude, arguments.report, arguments.verify))
    return switch


def _info(_: argparse.Namespace) -> int:
    _print("\n".join(f"{label + ':':<13}{value}" for label, value in facts()))
    return 0


def _check(_: argparse.Namespace) -> int:
    _print("Training a small network in each precision; figures are against float32.")
    _print(f"{thread_advice()}.")
    _print(f"Operators: {operator_facts()}.")
    return 0 if check(_print) else _OVER_TOLERANCE
